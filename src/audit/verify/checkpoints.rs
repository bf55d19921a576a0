//! Checkpoints are chain heads that were stored separately. The logs must contain the record that each one names.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use super::chain::{Chain, SignedRecord, format_seq_range};
use super::result::{Location, Verification};
use crate::audit::Error;
use crate::audit::chain::Mac;
use crate::audit::input::Input;

#[derive(Default)]
pub struct Checkpoints {
    /// The checkpoints that no record has matched yet, by chain ID and then by `seq` and MAC.
    unmatched: BTreeMap<String, BTreeMap<(u64, Mac), Location>>,
    count: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Checkpoint<'a> {
    chain: &'a str,
    seq: u64,
    mac: &'a str,
}

/// Accepts only a line that is a checkpoint and nothing else. Other lines may quote text from a caller or an upstream,
/// which could otherwise forge a checkpoint and make verification fail.
fn parse_checkpoint(line: &[u8]) -> Option<(&str, (u64, Mac))> {
    let Checkpoint { chain, seq, mac } = serde_json::from_slice(line).ok()?;
    Some((chain, (seq, hex::FromHex::from_hex(mac).ok()?)))
}

impl Checkpoints {
    /// Reads `files`. Their indexes start at `log_count`, so that their diagnostics sort after those of the logs.
    pub fn read(files: &[PathBuf], log_count: usize) -> Result<Self, Error> {
        let mut checkpoints = Self::default();
        for (file_index, path) in (log_count..).zip(files) {
            let mut input = Input::open(path)?;
            let mut location = Location::new(file_index, &input.name);
            let mut has_checkpoint = false;
            while let Some(line) = input.next_line()? {
                let Some((chain, head)) = parse_checkpoint(line.text) else { continue };
                location.line = line.number;
                has_checkpoint = true;
                let duplicate =
                    checkpoints.unmatched.entry(chain.to_owned()).or_default().insert(head, location.clone());
                checkpoints.count += u64::from(duplicate.is_none());
            }
            if !has_checkpoint {
                return Err(Error::NoCheckpoints(input.name));
            }
        }
        Ok(checkpoints)
    }

    pub fn match_record(&mut self, record: &SignedRecord<'_>) {
        if let Some(heads) = self.unmatched.get_mut(record.entry.chain) {
            heads.remove(&(record.entry.seq, record.mac));
        }
    }

    pub fn add_diagnostics(self, chains: &BTreeMap<String, Chain>, verification: &mut Verification) {
        verification.checkpoints = self.count;
        for (id, heads) in &self.unmatched {
            let Some(((seq, _), checkpoint)) = heads.last_key_value() else { continue };
            match chains.get(id).and_then(Chain::get_last_record) {
                None => verification
                    .add_problem(checkpoint, format!("missing: all of chain {id}, which reached record {seq}")),
                Some((last, location)) if last < *seq => {
                    let missing = format_seq_range(last + 1, *seq);
                    let problem =
                        format!("cut off after this line: {missing} of chain {id}, by the checkpoint at {checkpoint}");
                    verification.add_problem(location, problem);
                }
                Some(_) => {
                    let problem = format!("the logs do not contain record {seq} of chain {id} with this MAC");
                    verification.add_problem(checkpoint, problem);
                }
            }
        }
    }
}
