//! The `--since` and `--until` options.

use std::time::{Duration, SystemTime};

#[derive(clap::Args, Clone, Copy, Default)]
pub struct TimeRange {
    /// Only records at or after this time: a date (2026-03-01), a time (2026-03-01T09:30, in UTC unless it ends in an
    /// offset such as +08:00), or a duration before now (90m, 24h, 7d)
    #[arg(long, value_name = "WHEN", value_parser = TimeRange::parse_time)]
    pub since: Option<SystemTime>,
    /// Only records before this time, in the same forms as --since
    #[arg(long, value_name = "WHEN", value_parser = TimeRange::parse_time)]
    pub until: Option<SystemTime>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("expected a date (2026-03-01), a time (2026-03-01T09:30:00+08:00) or a duration before now (24h)")]
pub struct InvalidTime;

impl TimeRange {
    pub fn contains(&self, time: SystemTime) -> bool {
        self.since.is_none_or(|since| time >= since) && self.until.is_none_or(|until| time < until)
    }

    pub fn parse_time(text: &str) -> Result<SystemTime, InvalidTime> {
        let text = text.trim();
        match humantime::parse_duration(text) {
            // A duration that exceeds the clock's range reaches back before every record.
            Ok(age) => Ok(SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH)),
            Err(_) => parse_date_time(&text.to_ascii_uppercase()).ok_or(InvalidTime),
        }
    }
}

/// Parses RFC 3339 in which the time, the seconds, the UTC offset and the offset's colon are optional.
fn parse_date_time(text: &str) -> Option<SystemTime> {
    let (date, time) = text.split_once(['T', ' ']).unwrap_or((text, "00:00"));
    let (time, zone) = time.split_at_checked(time.find(['Z', '+', '-']).unwrap_or(time.len()))?;
    let seconds = if time.len() == "00:00".len() { ":00" } else { "" };
    let local_time = humantime::parse_rfc3339(&format!("{date}T{time}{seconds}Z")).ok()?;
    match zone.split_at_checked(1) {
        None | Some(("Z", "")) => Some(local_time),
        Some(("+", offset)) => local_time.checked_sub(parse_utc_offset(offset)?),
        Some(("-", offset)) => local_time.checked_add(parse_utc_offset(offset)?),
        Some(_) => None,
    }
}

/// Parses `HH:MM` or `HHMM`.
fn parse_utc_offset(text: &str) -> Option<Duration> {
    let (hours, minutes) = text.split_once(':').or_else(|| text.split_at_checked(2))?;
    let (hours, minutes): (u64, u64) = (hours.parse().ok()?, minutes.parse().ok()?);
    if hours >= 24 || minutes >= 60 {
        return None;
    }
    Some(Duration::from_mins(hours * 60 + minutes))
}
