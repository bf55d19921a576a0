//! The statistics that the report shows. Their memory use does not depend on the length of the log.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::timeline::{Counts, Timeline};
use super::top_k::TopK;
use crate::audit::entry::Entry;

const MAX_LATEST_RECORDS: usize = 50;

#[derive(Default)]
pub struct Statistics {
    /// The times of the earliest record and the latest.
    pub span: Option<(SystemTime, SystemTime)>,
    pub decisions: TopK,
    pub timeline: Timeline,
    pub blocked: Breakdown,
    pub would_block: Breakdown,
    pub failed: Breakdown,
    pub findings: TopK,
    pub events: TopK,
}

/// A group of requests, counted by reason, by user and by subject.
#[derive(Default)]
pub struct Breakdown {
    pub requests: u64,
    pub reasons: TopK,
    pub users: TopK,
    pub subjects: TopK,
    /// The most recent lines, sorted by time and then by the order in which they were read.
    latest: BTreeMap<(SystemTime, u64), Vec<u8>>,
}

impl Statistics {
    pub fn add(&mut self, entry: &Entry<'_>, line: &[u8]) {
        let time = entry.time;
        let (first, last) = self.span.get_or_insert((time, time));
        *first = time.min(*first);
        *last = time.max(*last);
        match entry.event {
            "" => self.add_request(entry, line),
            // The request is counted when its outcome record is read.
            "dispatch" => {}
            event => self.events.add(event, entry.count.unwrap_or(1)),
        }
    }

    fn add_request(&mut self, entry: &Entry<'_>, line: &[u8]) {
        self.decisions.add(entry.decision, 1);
        for finding in &entry.findings {
            self.findings.add(&finding.kind, 1);
        }
        let is_blocked = entry.decision == "blocked";
        let would_block = !entry.would_block.is_empty();
        self.timeline
            .add(entry.time, Counts { requests: 1, blocked: is_blocked.into(), would_block: would_block.into() });
        if is_blocked {
            self.blocked.add(&[entry.error_type], entry, line);
        }
        if entry.decision == "failed" {
            self.failed.add(&[if entry.error_type.is_empty() { "abandoned" } else { entry.error_type }], entry, line);
        }
        if would_block {
            self.would_block.add(&entry.would_block, entry, line);
        }
    }
}

impl Breakdown {
    fn add(&mut self, reasons: &[&str], entry: &Entry<'_>, line: &[u8]) {
        self.requests += 1;
        for reason in reasons {
            self.reasons.add(reason, 1);
        }
        self.users.add(&entry.user, 1);
        self.subjects.add(&get_qualified_subject(entry), 1);
        self.latest.insert((entry.time, self.requests), line.to_vec());
        if self.latest.len() > MAX_LATEST_RECORDS {
            self.latest.pop_first();
        }
    }

    /// Returns the most recent records, newest first.
    pub fn latest(&self) -> impl Iterator<Item = Entry<'_>> {
        self.latest.values().rev().filter_map(|line| Entry::parse(line))
    }
}

/// Returns `server: subject`, since two servers may have tools with the same name.
pub fn get_qualified_subject(entry: &Entry<'_>) -> String {
    let separator = if entry.server.is_empty() || entry.subject().is_empty() { "" } else { ": " };
    format!("{}{separator}{}", entry.server, entry.subject())
}
