//! The fields of a record that `verify`, `search` and `report` read.

use std::borrow::Cow;
use std::time::SystemTime;

use serde::{Deserialize, Deserializer};

use crate::audit::chain::{Head, Mac};

/// The writer omits empty fields, so a missing field is read as empty. Unknown fields are ignored.
#[derive(Deserialize)]
pub struct Entry<'a> {
    pub chain: &'a str,
    pub seq: u64,
    #[serde(deserialize_with = "deserialize_time")]
    pub time: SystemTime,
    #[serde(default)]
    pub event: &'a str,
    #[serde(default)]
    pub previous: &'a str,
    #[serde(default)]
    pub after_torn_line: bool,
    #[serde(default)]
    pub count: Option<u64>,
    #[serde(default, borrow)]
    pub cause: Cow<'a, str>,
    #[serde(default)]
    pub after_seq: u64,
    #[serde(default)]
    pub after_mac: &'a str,
    #[serde(default)]
    pub request_id: &'a str,
    #[serde(default, borrow)]
    pub server: Cow<'a, str>,
    #[serde(default, borrow)]
    pub method: Cow<'a, str>,
    #[serde(default, borrow)]
    pub tool: Cow<'a, str>,
    #[serde(default, borrow)]
    pub resource: Cow<'a, str>,
    #[serde(default, borrow)]
    pub prompt: Cow<'a, str>,
    #[serde(default, borrow)]
    pub user: Cow<'a, str>,
    #[serde(default)]
    pub decision: &'a str,
    #[serde(default)]
    pub error_type: &'a str,
    #[serde(default, borrow)]
    pub reason: Cow<'a, str>,
    #[serde(default)]
    pub would_block: Vec<&'a str>,
    #[serde(default)]
    pub findings: Vec<Finding<'a>>,
}

#[derive(Deserialize)]
pub struct Finding<'a> {
    #[serde(borrow)]
    pub kind: Cow<'a, str>,
}

impl<'a> Entry<'a> {
    /// Returns `None` if `line` is not a record. It accepts duplicate keys, which masking can produce in `arguments`.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let entry: Self = serde_json::from_str(simdutf8::basic::from_utf8(line).ok()?).ok()?;
        if entry.chain.is_empty() || entry.seq == 0 {
            return None;
        }
        Some(entry)
    }

    /// Returns the MAC of the preceding record, if this is a `reopen` record.
    pub fn get_previous_mac(&self) -> Option<Mac> {
        if self.event != "reopen" {
            return None;
        }
        hex::FromHex::from_hex(self.previous).ok()
    }

    /// Returns `after_seq` and `after_mac` of a `restored` record: the record before the first rewritten one.
    pub fn get_restoration_start(&self) -> Option<Head> {
        if self.event != "restored" {
            return None;
        }
        Some(Head { seq: self.after_seq, mac: hex::FromHex::from_hex(self.after_mac).ok()? })
    }

    /// Returns the name of the tool, resource or prompt, or the method if the request has none.
    pub fn subject(&self) -> &str {
        [&self.tool, &self.resource, &self.prompt].into_iter().find(|name| !name.is_empty()).unwrap_or(&self.method)
    }
}

/// Parses `v` from the first bytes of `line`, which is the only part that a later format must keep.
pub fn parse_version(line: &[u8]) -> Option<u64> {
    let digits = line.strip_prefix(br#"{"v":"#)?.split(|byte| *byte == b',').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

fn deserialize_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
    humantime::parse_rfc3339(<&str>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}
