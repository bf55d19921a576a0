//! Distinguishes a line that a crash truncated (a torn write) from one that was truncated later.
//!
//! A torn line is the last of its file, or is followed by a record with `after_torn_line`. It never counts as a record,
//! so if its chain continues, the chain has a gap.

use std::collections::BTreeMap;

use serde::de::{Deserialize, IgnoredAny};

use super::chain::Chain;
use super::result::{Location, Verification};
use crate::audit::entry::Entry;

const RECORD_PREFIX: &str = r#"{"v":1,"chain":""#;

#[derive(Default)]
pub struct TruncatedLines {
    /// The previous line, if it is truncated. The next line decides whether a crash can explain that.
    pending: Option<TruncatedLine>,
    confirmed: Vec<TruncatedLine>,
}

struct TruncatedLine {
    location: Location,
    /// The chain ID and `seq`, if the line is long enough to contain them.
    record: Option<(String, u64)>,
}

/// Returns whether `line` is an incomplete prefix of a record.
pub fn is_record_prefix(line: &[u8]) -> bool {
    // After a power failure, a file system may return zeros for data that was not synced.
    let content = line.split(|byte| *byte == 0).next().unwrap_or_default();
    let is_incomplete_json = |text: &[u8]| {
        IgnoredAny::deserialize(&mut serde_json::Deserializer::from_slice(text)).is_err_and(|error| error.is_eof())
    };
    // A number that ends in its decimal point is a syntax error and not an EOF error, so a digit is appended.
    content.iter().zip(RECORD_PREFIX.as_bytes()).all(|(byte, expected)| byte == expected)
        && (content.len() < line.len() || is_incomplete_json(content) || is_incomplete_json(&[content, b"0"].concat()))
}

fn parse_chain_and_seq(line: &[u8]) -> Option<(String, u64)> {
    let text = line.utf8_chunks().next()?.valid();
    let (chain, rest) = text.strip_prefix(RECORD_PREFIX)?.split_once(r#"","seq":"#)?;
    Some((chain.to_owned(), rest.split_once(',')?.0.parse().ok()?))
}

impl TruncatedLines {
    pub fn set_pending(&mut self, line: &[u8], location: &Location) {
        self.pending = Some(TruncatedLine { location: location.clone(), record: parse_chain_and_seq(line) });
    }

    /// Classifies the pending line. `entry` is the record on the next line, or `None` if that line is not a record.
    pub fn resolve_pending(&mut self, entry: Option<&Entry<'_>>, verification: &mut Verification) {
        let Some(line) = self.pending.take() else { return };
        if entry.is_some_and(|entry| entry.after_torn_line) {
            self.confirmed.push(line);
        } else {
            verification.add_problem(
                &line.location,
                "this record is truncated or damaged, and no restart after a crash follows it",
            );
        }
    }

    pub fn end_file(&mut self) {
        if let Some(line) = self.pending.take() {
            self.confirmed.push(line);
        }
    }

    pub fn add_diagnostics(self, chains: &BTreeMap<String, Chain>, verification: &mut Verification) {
        for TruncatedLine { location, record } in self.confirmed {
            if let Some((id, seq)) = record
                && let Some(chain) = chains.get(&id)
            {
                if chain.is_rewritten(seq) {
                    let message = "this line is truncated, and its record was written again in another file";
                    verification.add_note(&location, message);
                    continue;
                }
                if chain.get_last_record().is_some_and(|(last_seq, _)| last_seq.saturating_add(1) != seq) {
                    let message = "this record is truncated, and not by a crash: its chain does not end here";
                    verification.add_problem(&location, message);
                    continue;
                }
            }
            verification.add_note(&location, "this line was torn by a crash, or is still being written; it is ignored");
        }
    }
}
