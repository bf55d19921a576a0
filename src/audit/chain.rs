//! The audit log's line format, and the HMAC chain that binds each record to the preceding one.

use std::io::Write;
use std::time::SystemTime;

use crate::crypto::HmacKey;

pub const FORMAT_VERSION: u64 = 1;

pub type Mac = [u8; 32];

/// The value that replaces the preceding MAC for the first record of a chain.
pub const NO_PREVIOUS: Mac = [0; 32];

const MAC_PREFIX: &[u8] = b",\"mac\":\"";
const LINE_END: &[u8] = b"\"}";

/// The `seq` and the MAC of a record, which the next record of its chain depends on.
#[derive(Clone, Copy)]
pub struct Head {
    pub seq: u64,
    pub mac: Mac,
}

/// The sequence of records that one process writes.
pub struct Chain {
    id: String,
    key: HmacKey,
    /// The last record. Its `seq` is 0 while the chain is empty.
    head: Head,
}

impl Chain {
    pub fn new(key: HmacKey) -> Self {
        // The ID has no digits, so that no detector matches it.
        let id = std::iter::repeat_with(|| rand::random_range('a'..='z')).take(16).collect();
        Self { id, key, head: Head { seq: 0, mac: NO_PREVIOUS } }
    }

    /// Appends the next line to `output`, and returns its `seq`. `members` is a sequence of `,"key":value`.
    pub fn append_line(&mut self, time: SystemTime, members: &[u8], output: &mut Vec<u8>) -> u64 {
        let seq = self.head.seq + 1;
        let start = output.len();
        let time = humantime::format_rfc3339_millis(time);
        // Writing to a `Vec` cannot fail.
        let _ = write!(output, r#"{{"v":{FORMAT_VERSION},"chain":"{}","seq":{seq},"time":"{time}""#, self.id);
        output.extend_from_slice(members);
        let (_, signed) = output.split_at(start);
        self.head = Head { seq, mac: compute_mac(&self.key, &self.head.mac, signed) };
        let mut mac_hex = [0; 2 * size_of::<Mac>()];
        // This fails only if `mac_hex` has the wrong length.
        let _ = hex::encode_to_slice(self.head.mac, &mut mac_hex);
        for part in [MAC_PREFIX, &mac_hex, LINE_END, b"\n"] {
            output.extend_from_slice(part);
        }
        seq
    }

    pub fn get_head(&self) -> Head {
        self.head
    }

    /// Returns the chain's head as one line of JSON, to be stored separately from the log.
    pub fn format_checkpoint(&self) -> String {
        format!(r#"{{"chain":"{}","seq":{},"mac":"{}"}}"#, self.id, self.head.seq, hex::encode(self.head.mac))
    }
}

/// Returns the MAC of a line. `signed` is its text before `,"mac"`, and `previous` is the MAC of the preceding record.
pub fn compute_mac(key: &HmacKey, previous: &Mac, signed: &[u8]) -> Mac {
    key.compute_digest(&[previous, signed])
}

/// Splits `line`, which has no line ending, into its signed part and its MAC.
pub fn split_line(line: &[u8]) -> Option<(&[u8], Mac)> {
    let (rest, mac_hex) = line.strip_suffix(LINE_END)?.split_last_chunk::<64>()?;
    let mac = hex::FromHex::from_hex(mac_hex).ok()?;
    Some((rest.strip_suffix(MAC_PREFIX)?, mac))
}
