//! The counters in memory. A counter is never evicted before it expires, because that would admit excess calls.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::store::{Counter, Key};
use crate::types::Rate;

/// With many small maps, workers rarely contend for a lock, and resizing or cleaning one map delays few calls.
const SHARD_COUNT: usize = 1024;
/// At one cleanup per second, all shards are cleaned in about a minute.
const SHARDS_PER_CLEANUP: usize = 16;

/// The alignment keeps two locks from sharing a cache line.
#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<HashMap<Key, Counter>>);

pub struct MemoryCounters {
    shards: Box<[Shard]>,
    /// The index, modulo [`SHARD_COUNT`], of the shard at which the next cleanup starts.
    cleanup_cursor: AtomicUsize,
    /// The origin of the counters' timestamps.
    epoch: Instant,
}

impl MemoryCounters {
    pub fn new() -> Self {
        let shards = (0..SHARD_COUNT).map(|_| Shard::default()).collect();
        Self { shards, cleanup_cursor: AtomicUsize::new(0), epoch: Instant::now() }
    }

    /// Counts a call under `key` and returns `None`, or returns the time until `rates` would admit it.
    pub fn admit_call(&self, key: &Key, rates: &[Rate]) -> Option<Duration> {
        let mut counters = self.get_shard(key).0.lock();
        // Most callers make few calls, so a new counter has capacity for only one slice per rate.
        let counter = counters.entry(*key).or_insert_with(|| Counter::with_capacity(rates.len()));
        // The clock is read under the lock, so that the timestamps of one counter never decrease.
        counter.admit_call(self.to_timestamp(Instant::now()), rates)
    }

    /// Returns the time until `rates` admit a call under `key`, without counting one.
    pub fn get_retry_after(&self, key: &Key, rates: &[Rate]) -> Option<Duration> {
        let counters = self.get_shard(key).0.lock();
        counters.get(key)?.get_retry_after(self.to_timestamp(Instant::now()), rates)
    }

    /// Removes the counters that have expired at `now` from the next [`SHARDS_PER_CLEANUP`] shards.
    pub fn remove_expired(&self, now: Instant) {
        let first_index = self.cleanup_cursor.fetch_add(SHARDS_PER_CLEANUP, Ordering::Relaxed) % SHARD_COUNT;
        let timestamp = self.to_timestamp(now);
        for shard in self.shards.iter().skip(first_index).take(SHARDS_PER_CLEANUP) {
            let mut counters = shard.0.lock();
            counters.retain(|_, counter| !counter.is_expired(timestamp));
            let capacity = counters.len() * 2;
            counters.shrink_to(capacity);
        }
    }

    #[expect(clippy::indexing_slicing, reason = "`shards` has `SHARD_COUNT` elements")]
    fn get_shard(&self, key: &Key) -> &Shard {
        let [low, high, ..] = *key;
        &self.shards[usize::from(u16::from_le_bytes([low, high])) % SHARD_COUNT]
    }

    fn to_timestamp(&self, time: Instant) -> u64 {
        time.duration_since(self.epoch).as_micros() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cleanup_of_all_shards_removes_only_expired_counters() {
        let counters = MemoryCounters::new();
        for number in 0..4000_u32 {
            let window = Duration::from_secs(if number % 4 == 0 { 86_400 } else { 1 });
            counters.admit_call(&crate::crypto::sha256(&number.to_le_bytes()), &[Rate { max_calls: 1, window }]);
        }
        for _ in 0..SHARD_COUNT / SHARDS_PER_CLEANUP {
            counters.remove_expired(Instant::now() + Duration::from_secs(2));
        }
        assert_eq!(counters.shards.iter().map(|shard| shard.0.lock().len()).sum::<usize>(), 1000);
    }
}
