//! Verifies that logs contain exactly the records that callward wrote.
//!
//! While a file is read, each record is verified against the preceding record of its chain. The result is one segment
//! for each chain in each file. The segments of a chain are then sorted and joined, so the files may be given in any
//! order.

mod chain;
mod checkpoints;
mod result;
mod truncated_lines;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

pub use result::{Diagnostic, Verification};

use self::chain::{Chain, SignedRecord};
use self::checkpoints::Checkpoints;
use self::result::Location;
use self::truncated_lines::TruncatedLines;
use super::Error;
use super::duplicates::SeenRecords;
use super::entry::Entry;
use super::input::Input;
use crate::crypto::{HmacKey, Purpose, Secret};

/// Verifies `logs`, each chain of which must be signed with one of `secrets`, against `checkpoint_files`.
pub fn verify(logs: &[PathBuf], secrets: &[Secret], checkpoint_files: &[PathBuf]) -> Result<Verification, Error> {
    verify_and_visit(logs, secrets, checkpoint_files, |_, _| {})
}

/// Like `verify`, and also calls `visit` once for each distinct record and its line.
pub(super) fn verify_and_visit(
    logs: &[PathBuf],
    secrets: &[Secret],
    checkpoint_files: &[PathBuf],
    mut visit: impl FnMut(&Entry<'_>, &[u8]),
) -> Result<Verification, Error> {
    let mut verifier = Verifier {
        keys: secrets.iter().map(|secret| secret.derive_hmac_key(Purpose::AuditChain)).collect(),
        checkpoints: Checkpoints::read(checkpoint_files, logs.len())?,
        chains: BTreeMap::new(),
        seen_records: SeenRecords::default(),
        restored_files: BTreeSet::new(),
        truncated_lines: TruncatedLines::default(),
        verification: Verification::default(),
    };
    for (file_index, path) in logs.iter().enumerate() {
        verifier.read_file(Input::open(path)?, file_index, &mut visit)?;
    }
    Ok(verifier.finish())
}

struct Verifier {
    keys: Vec<HmacKey>,
    checkpoints: Checkpoints,
    chains: BTreeMap<String, Chain>,
    seen_records: SeenRecords,
    /// The indexes of the files that hold a `restored` record.
    restored_files: BTreeSet<usize>,
    truncated_lines: TruncatedLines,
    verification: Verification,
}

impl Verifier {
    fn read_file(
        &mut self,
        mut input: Input,
        file_index: usize,
        visit: &mut impl FnMut(&Entry<'_>, &[u8]),
    ) -> Result<(), Error> {
        let mut location = Location::new(file_index, &input.name);
        self.verification.files.push(input.name.clone());
        while let Some(line) = input.next_line()? {
            location.line = line.number;
            let entry = line.parse_entry()?;
            self.truncated_lines.resolve_pending(entry.as_ref(), &mut self.verification);
            match entry.as_ref().and_then(|entry| SignedRecord::new(entry, line.text, &location)) {
                Some(record) => {
                    self.add_record(&record);
                    if self.seen_records.insert(record.entry) {
                        self.verification.records += 1;
                        visit(record.entry, line.text);
                    }
                }
                None if truncated_lines::is_record_prefix(line.text) => {
                    self.truncated_lines.set_pending(line.text, &location)
                }
                None => self
                    .verification
                    .add_problem(&location, "this line is not an audit record: it was added or damaged"),
            }
        }
        self.truncated_lines.end_file();
        self.seen_records.end_file();
        Ok(())
    }

    fn add_record(&mut self, record: &SignedRecord<'_>) {
        self.checkpoints.match_record(record);
        match self.chains.get_mut(record.entry.chain) {
            Some(chain) => chain.add_record(record, &self.keys, &mut self.verification),
            None => drop(self.chains.insert(record.entry.chain.to_owned(), Chain::new(record))),
        }
        if let ("lost", Some(count)) = (record.entry.event, record.entry.count) {
            let records = super::format_count(count, "record");
            self.verification.add_note(record.location, format!("{records} could not be written before this line"));
        }
        if record.entry.event == "restored" {
            self.restored_files.insert(record.location.file_index);
            let cause = &record.entry.cause;
            self.verification
                .add_note(record.location, format!("records before this line were written again (cause: {cause})"));
        }
    }

    fn finish(mut self) -> Verification {
        let earliest_chain_end = self.chains.values().filter_map(Chain::get_end).min_by_key(|end| end.time);
        for chain in self.chains.values_mut() {
            chain.join_segments(&self.keys, earliest_chain_end.as_ref(), &self.restored_files, &mut self.verification);
        }
        self.truncated_lines.add_diagnostics(&self.chains, &mut self.verification);
        self.checkpoints.add_diagnostics(&self.chains, &mut self.verification);
        self.verification.chains = self.chains.len() as u64;
        self.verification
    }
}
