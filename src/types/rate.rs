//! The value of a `rate_limit` key, such as `10/minute`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// The name of each unit, and its length in seconds.
const UNITS: [(&str, u64); 4] = [("second", 1), ("minute", 60), ("hour", 3_600), ("day", 86_400)];

/// A limit of `calls` in any interval of length `window`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub max_calls: u32,
    pub window: Duration,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a count above zero and a unit, such as `10/minute` (second, minute, hour or day)")]
pub struct ParseRateError;

impl FromStr for Rate {
    type Err = ParseRateError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (calls, unit) = text.split_once('/').ok_or(ParseRateError)?;
        let Ok(calls @ 1..) = calls.trim().parse() else { return Err(ParseRateError) };
        let (_, seconds) = UNITS.iter().find(|(name, _)| *name == unit.trim()).ok_or(ParseRateError)?;
        Ok(Self { max_calls: calls, window: Duration::from_secs(*seconds) })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|(_, seconds)| *seconds == self.window.as_secs()) {
            Some((unit, _)) => write!(formatter, "{}/{unit}", self.max_calls),
            None => write!(formatter, "{}/{:?}", self.max_calls, self.window),
        }
    }
}
