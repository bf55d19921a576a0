//! Verifies the records of one chain, which may be spread over several files.

use std::collections::BTreeSet;
use std::time::SystemTime;

use super::result::{Location, Verification};
use crate::audit::chain::{Head, Mac, NO_PREVIOUS, compute_mac, split_line};
use crate::audit::entry::Entry;
use crate::crypto::HmacKey;

/// A parsed record, with its MAC and the bytes that the MAC covers.
pub struct SignedRecord<'a> {
    pub entry: &'a Entry<'a>,
    pub location: &'a Location,
    pub mac: Mac,
    signed: &'a [u8],
}

pub struct Chain {
    id: String,
    /// The index of the signing key. A process uses one key, so a retired secret cannot extend a later chain.
    key_index: Option<usize>,
    segments: Vec<Segment>,
    has_stop_record: bool,
    /// For each `restored` record, the record before the first one that was written again.
    restoration_starts: Vec<Head>,
}

/// The time of a chain's last activity, and the location of its last record.
pub struct ChainEnd {
    pub time: SystemTime,
    location: Location,
}

/// The records of a chain that one file contains.
struct Segment {
    /// This record is verified after all files are read, when its predecessor is known.
    first: FirstRecord,
    head: Head,
    last_location: Location,
    /// The latest time of a record other than `reopen`.
    last_activity: Option<SystemTime>,
}

struct FirstRecord {
    location: Location,
    head: Head,
    signed: Vec<u8>,
    time: SystemTime,
    /// The `previous` field, if this is a `reopen` record.
    previous_mac: Option<Mac>,
}

/// The reason why a record does not follow its predecessor.
#[derive(Debug, thiserror::Error)]
enum SequenceError {
    #[error("record {seq} of chain {id} comes after record {previous_seq}: it was repeated or moved")]
    OutOfOrder { id: String, seq: u64, previous_seq: u64 },
    #[error("missing before this line: {} of chain {id}", format_seq_range(*.first_seq, *.last_seq))]
    Gap { id: String, first_seq: u64, last_seq: u64 },
    #[error("record {seq} of chain {id} does not match its MAC: it was edited or added")]
    MacMismatch { id: String, seq: u64 },
    #[error(
        "record {seq} of chain {id} does not match its MAC: it was edited or added, or its secret is neither \
         `secret_file` nor one of `previous_secret_files`"
    )]
    NoMatchingKey { id: String, seq: u64 },
}

impl<'a> SignedRecord<'a> {
    /// Returns `None` if `line` does not end in a MAC.
    pub fn new(entry: &'a Entry<'a>, line: &'a [u8], location: &'a Location) -> Option<Self> {
        let (signed, mac) = split_line(line)?;
        Some(Self { entry, location, mac, signed })
    }

    fn head(&self) -> Head {
        Head { seq: self.entry.seq, mac: self.mac }
    }
}

impl Segment {
    fn new(record: &SignedRecord<'_>) -> Self {
        let first = FirstRecord {
            location: record.location.clone(),
            head: record.head(),
            signed: record.signed.into(),
            time: record.entry.time,
            previous_mac: record.entry.get_previous_mac(),
        };
        let mut segment =
            Self { first, head: record.head(), last_location: record.location.clone(), last_activity: None };
        segment.update_last_activity(record.entry);
        segment
    }

    /// Ignores `reopen` records, because replicas that are rotated together write them at slightly different times.
    fn update_last_activity(&mut self, entry: &Entry<'_>) {
        if entry.event != "reopen" {
            // The time of a request is its arrival, which may precede the first record of the file.
            self.last_activity = self.last_activity.max(Some(entry.time.max(self.first.time)));
        }
    }
}

impl Chain {
    pub fn new(record: &SignedRecord<'_>) -> Self {
        Self {
            id: record.entry.chain.to_owned(),
            key_index: None,
            segments: vec![Segment::new(record)],
            has_stop_record: record.entry.event == "stop",
            restoration_starts: Vec::new(),
        }
    }

    /// Verifies `record` against its predecessor in the same file, or starts a new segment with it.
    pub fn add_record(&mut self, record: &SignedRecord<'_>, keys: &[HmacKey], verification: &mut Verification) {
        self.has_stop_record |= record.entry.event == "stop";
        if let Some(start) = record.entry.get_restoration_start() {
            self.restoration_starts.push(start);
        }
        let segment = match self.segments.last_mut() {
            Some(segment) if segment.last_location.file_index == record.location.file_index => segment,
            _ => {
                self.segments.push(Segment::new(record));
                return;
            }
        };
        // An invalid record also becomes the head, so that one edit is reported once and not for every later line.
        let previous = std::mem::replace(&mut segment.head, record.head());
        segment.last_location.line = record.location.line;
        segment.update_last_activity(record.entry);
        if let Err(error) = self.verify_record(previous, record.head(), record.signed, keys) {
            verification.add_problem(record.location, error.to_string());
        }
    }

    /// Sorts the segments and verifies the first record of each. Two segments may overlap only if one of them is in
    /// `restored_files`, the files with a `restored` record. `earliest_end` is the end of the chain that ended first.
    pub fn join_segments(
        &mut self,
        keys: &[HmacKey],
        earliest_end: Option<&ChainEnd>,
        restored_files: &BTreeSet<usize>,
        verification: &mut Verification,
    ) {
        let is_restored = |segment: &Segment| restored_files.contains(&segment.last_location.file_index);
        let mut segments = std::mem::take(&mut self.segments);
        segments.sort_by_key(|segment| (segment.first.head.seq, segment.head.seq));
        // Of the segments verified so far, the one with the highest `seq`.
        let mut furthest: Option<&Segment> = None;
        for segment in &segments {
            let first = &segment.first;
            let previous = match furthest {
                None => self.check_chain_start(first, earliest_end, verification),
                Some(earlier)
                    if first.head.seq <= earlier.head.seq && (is_restored(segment) || is_restored(earlier)) =>
                {
                    // With no known predecessor, `earlier.head` makes the overlap an `OutOfOrder` error.
                    self.find_predecessor(first, &segments).unwrap_or(earlier.head)
                }
                Some(earlier) => earlier.head,
            };
            if let Err(error) = self.verify_record(previous, first.head, &first.signed, keys) {
                verification.add_problem(&first.location, error.to_string());
            }
            if furthest.is_none_or(|earlier| earlier.head.seq < segment.head.seq) {
                furthest = Some(segment);
            }
        }
        self.segments = segments;
        if !self.has_stop_record
            && let Some((seq, location)) = self.get_last_record()
        {
            let cause = "its process is still running, or was killed, or its later records are in another file";
            verification.add_note(location, format!("chain {} ends at record {seq} with no `stop`: {cause}", self.id));
        }
    }

    /// Finds the record before `first` when an earlier segment also contains `first`. Two records with the same `seq`
    /// and valid MACs are identical, so the overlapping records need no comparison.
    fn find_predecessor(&self, first: &FirstRecord, segments: &[Segment]) -> Option<Head> {
        let seq = first.head.seq - 1;
        if let Some(mac) = first.previous_mac {
            return Some(Head { seq, mac });
        }
        if seq == 0 {
            return Some(Head { seq, mac: NO_PREVIOUS });
        }
        let segment_ends = segments.iter().map(|segment| segment.head);
        self.restoration_starts.iter().copied().chain(segment_ends).find(|head| head.seq == seq)
    }

    /// Returns whether a file contains record `seq` because it was written again, as after a `copytruncate`.
    pub fn is_rewritten(&self, seq: u64) -> bool {
        self.segments.iter().any(|segment| {
            let first_seq = segment.first.head.seq;
            (first_seq..=segment.head.seq).contains(&seq)
                && self.restoration_starts.iter().any(|start| start.seq == first_seq - 1)
        })
    }

    /// Reports the records that are missing before `first`, the chain's lowest record, and returns its predecessor.
    fn check_chain_start(
        &self,
        first: &FirstRecord,
        earliest_end: Option<&ChainEnd>,
        verification: &mut Verification,
    ) -> Head {
        let Some(mac) = first.previous_mac else { return Head { seq: 0, mac: NO_PREVIOUS } };
        let seq = first.head.seq - 1;
        let missing = format!("{} of chain {}", format_seq_range(1, seq), self.id);
        // Omitting the oldest files is normal. Omitting a file that is newer than a given one leaves a gap.
        match earliest_end {
            Some(ChainEnd { time, location }) if *time < first.time => {
                let message = format!(
                    "missing: {missing}, although an older chain is present (it ends at {location}). Pass the files \
                     in between; if that chain is another replica's, verify it separately"
                );
                verification.add_problem(&first.location, message);
            }
            _ => verification.add_note(&first.location, format!("not verified: {missing}, which precede this file")),
        }
        Head { seq, mac }
    }

    /// Checks that `record`, whose MAC covers `signed`, directly follows `previous`.
    fn verify_record(
        &mut self,
        previous: Head,
        record: Head,
        signed: &[u8],
        keys: &[HmacKey],
    ) -> Result<(), SequenceError> {
        let seq = record.seq;
        if seq <= previous.seq {
            return Err(SequenceError::OutOfOrder { id: self.id.clone(), seq, previous_seq: previous.seq });
        }
        if seq - previous.seq > 1 {
            return Err(SequenceError::Gap { id: self.id.clone(), first_seq: previous.seq + 1, last_seq: seq - 1 });
        }
        let is_signing_key = |key: &HmacKey| compute_mac(key, &previous.mac, signed) == record.mac;
        if let Some(index) = self.key_index {
            if !keys.get(index).is_some_and(is_signing_key) {
                return Err(SequenceError::MacMismatch { id: self.id.clone(), seq });
            }
            return Ok(());
        }
        self.key_index = keys.iter().position(is_signing_key);
        if self.key_index.is_none() {
            return Err(SequenceError::NoMatchingKey { id: self.id.clone(), seq });
        }
        Ok(())
    }

    /// Returns the highest `seq` and its location.
    pub fn get_last_record(&self) -> Option<(u64, &Location)> {
        let segment = self.segments.iter().max_by_key(|segment| segment.head.seq)?;
        Some((segment.head.seq, &segment.last_location))
    }

    /// Returns `None` if the chain has only `reopen` records.
    pub fn get_end(&self) -> Option<ChainEnd> {
        let time = self.segments.iter().filter_map(|segment| segment.last_activity).max()?;
        let (_, location) = self.get_last_record()?;
        Some(ChainEnd { time, location: location.clone() })
    }
}

pub fn format_seq_range(first: u64, last: u64) -> String {
    if first == last { format!("record {first}") } else { format!("records {first} to {last}") }
}
