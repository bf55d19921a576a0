//! A histogram of requests over time, whose buckets widen as the log's time span grows.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

const MAX_BUCKETS: u64 = 120;
/// Each width divides the next, so that buckets merge exactly. After the last one, the width doubles.
const BUCKET_WIDTHS_SECONDS: [u64; 10] = [1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 24 * 3600];

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub requests: u64,
    pub blocked: u64,
    pub would_block: u64,
}

pub struct Timeline {
    width: u64,
    /// The key is the bucket's start as a Unix timestamp.
    buckets: BTreeMap<u64, Counts>,
}

impl Counts {
    fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.blocked += other.blocked;
        self.would_block += other.would_block;
    }
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width: 1, buckets: BTreeMap::new() }
    }
}

impl Timeline {
    pub fn add(&mut self, time: SystemTime, counts: Counts) {
        // `Entry` accepts no time before 1970.
        self.add_to_bucket(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(), counts);
        while self.get_bounds().is_some_and(|(first, last)| (last - first) / self.width >= MAX_BUCKETS) {
            self.width = BUCKET_WIDTHS_SECONDS.into_iter().find(|width| *width > self.width).unwrap_or(self.width * 2);
            for (timestamp, counts) in std::mem::take(&mut self.buckets) {
                self.add_to_bucket(timestamp, counts);
            }
        }
    }

    fn add_to_bucket(&mut self, timestamp: u64, counts: Counts) {
        self.buckets.entry(timestamp - timestamp % self.width).or_default().add(counts);
    }

    fn get_bounds(&self) -> Option<(u64, u64)> {
        Some((*self.buckets.first_key_value()?.0, *self.buckets.last_key_value()?.0))
    }

    pub fn width(&self) -> Duration {
        Duration::from_secs(self.width)
    }

    /// Returns the start time and the counts of every bucket from the first to the last, including empty ones.
    pub fn get_buckets(&self) -> Vec<(SystemTime, Counts)> {
        let Some((first, last)) = self.get_bounds() else { return Vec::new() };
        let mut buckets = Vec::new();
        for timestamp in (first..=last).step_by(self.width as usize) {
            let counts = self.buckets.get(&timestamp).copied().unwrap_or_default();
            buckets.push((SystemTime::UNIX_EPOCH + Duration::from_secs(timestamp), counts));
        }
        buckets
    }
}
