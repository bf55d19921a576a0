//! Detects a record that an earlier file also contained, which occurs after the log was truncated or restored.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::entry::Entry;

/// Memory grows with the number of chains, files and gaps, not with the number of records.
#[derive(Default)]
pub struct SeenRecords {
    chains: BTreeMap<String, SeenRanges>,
}

#[derive(Default)]
struct SeenRanges {
    /// The last `seq` of each range in the earlier files, by its first. The ranges are disjoint.
    earlier_files: BTreeMap<u64, u64>,
    /// Ascending and disjoint.
    current_file: Vec<RangeInclusive<u64>>,
}

impl SeenRecords {
    /// Returns false if an earlier file held a record with the `chain` and `seq` of `entry`.
    pub fn insert(&mut self, entry: &Entry<'_>) -> bool {
        match self.chains.get_mut(entry.chain) {
            Some(ranges) => ranges.insert(entry.seq),
            None => self.chains.entry(entry.chain.to_owned()).or_default().insert(entry.seq),
        }
    }

    pub fn end_file(&mut self) {
        for ranges in self.chains.values_mut() {
            ranges.earlier_files.extend(ranges.current_file.drain(..).map(RangeInclusive::into_inner));
        }
    }
}

impl SeenRanges {
    fn insert(&mut self, seq: u64) -> bool {
        if self.earlier_files.range(..=seq).next_back().is_some_and(|(_, last)| seq <= *last) {
            return false;
        }
        match self.current_file.last_mut() {
            // An out-of-order record is not treated as a duplicate, and is not added to the ranges.
            Some(range) if seq <= *range.end() => {}
            Some(range) if seq - 1 == *range.end() => *range = *range.start()..=seq,
            _ => self.current_file.push(seq..=seq),
        }
        true
    }
}
