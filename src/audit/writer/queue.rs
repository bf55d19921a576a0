//! Records that are chained but not yet taken by the writer thread.

use std::time::SystemTime;

use crate::audit::chain::{Chain, Head, split_line};

/// How many bytes of records wait here while the log cannot be written. Later records are only counted.
const MAX_QUEUED_BYTES: usize = 16 << 20;
const MAX_IDLE_CAPACITY: usize = 256 << 10;

pub struct Queue {
    chain: Chain,
    lines: Vec<u8>,
    /// The record before the first of `lines`.
    previous: Head,
    lost_count: u64,
}

/// Consecutive records, as whole lines.
pub struct Batch {
    pub lines: Vec<u8>,
    /// The record before the first of `lines`.
    pub previous: Head,
    pub last_seq: u64,
}

impl Queue {
    pub fn new(chain: Chain) -> Self {
        Self { previous: chain.get_head(), chain, lines: Vec::new(), lost_count: 0 }
    }

    /// Returns the record's `seq`, or `None` if the queue is full.
    pub fn append(&mut self, time: SystemTime, members: &[u8]) -> Option<u64> {
        if self.lines.len() > MAX_QUEUED_BYTES {
            self.lost_count += 1;
            return None;
        }
        Some(self.chain.append_line(time, members, &mut self.lines))
    }

    /// Appends a record about the log itself, even if the queue is full. `members` is a sequence of `,"key":value`.
    pub fn append_event(&mut self, event: &str, members: &str) {
        let members = format!(r#","event":"{event}"{members}"#);
        self.chain.append_line(SystemTime::now(), members.as_bytes(), &mut self.lines);
    }

    /// Appends the first record of a new file. It names the MAC before it, so that the file can be verified alone.
    pub fn append_reopen(&mut self, is_after_truncated_line: bool) {
        let flag = if is_after_truncated_line { r#","after_torn_line":true"# } else { "" };
        self.append_event("reopen", &format!(r#","previous":"{}"{flag}"#, hex::encode(self.chain.get_head().mac)));
    }

    pub fn take_batch(&mut self) -> Option<Batch> {
        if self.lost_count > 0 {
            let count = std::mem::take(&mut self.lost_count);
            self.append_event("lost", &format!(r#","count":{count}"#));
        }
        if self.lines.is_empty() {
            return None;
        }
        // The copy has no spare capacity, which matters since batches are retained, and `lines` need not grow again.
        let lines = self.lines.clone();
        self.lines.clear();
        self.lines.shrink_to(MAX_IDLE_CAPACITY);
        let previous = std::mem::replace(&mut self.previous, self.chain.get_head());
        Some(Batch { lines, previous, last_seq: self.chain.get_head().seq })
    }

    pub fn get_last_seq(&self) -> u64 {
        self.chain.get_head().seq
    }

    /// Returns the last `seq` and its checkpoint line.
    pub fn get_checkpoint(&self) -> (u64, String) {
        (self.chain.get_head().seq, self.chain.format_checkpoint())
    }
}

impl Batch {
    /// Removes and returns the lines that end within the first `byte_count` bytes.
    pub fn take_complete_lines(&mut self, byte_count: usize) -> Self {
        let previous = self.previous;
        let mut lines = Vec::new();
        for line in self.lines.split_inclusive(|byte| *byte == b'\n') {
            if lines.len() + line.len() > byte_count {
                break;
            }
            let Some((_, mac)) = split_line(line.trim_ascii_end()) else { break };
            self.previous = Head { seq: self.previous.seq + 1, mac };
            lines.extend_from_slice(line);
        }
        self.lines.drain(..lines.len());
        Self { lines, previous, last_seq: self.previous.seq }
    }
}
