//! Volatile values in memory. At capacity a write fails, because an eviction could remove a lease that is in use.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::is_swap_allowed;
use crate::store::{Key, StoreError, to_ttl_millis};

const CAPACITY_BYTES: usize = 256 << 20;
/// This part of the capacity is reserved for small values, so that saved results cannot exhaust the memory for leases.
const RESERVED_BYTES: usize = 16 << 20;
const MAX_SMALL_VALUE_BYTES: usize = 256;
/// The approximate size of an entry without its value.
const ENTRY_OVERHEAD_BYTES: usize = 192;
const MAX_REMOVALS_PER_CLEANUP: usize = 10_000;
/// Each insertion removes more than one expired entry, so that removal keeps up with any write rate.
const MAX_REMOVALS_PER_INSERT: usize = 2;

#[derive(Default)]
pub struct VolatileValues(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_key: BTreeMap<Key, Entry>,
    by_expiry: BTreeSet<(Instant, Key)>,
    used_bytes: usize,
}

struct Entry {
    /// The value is reference-counted, so that it can be copied after the lock is released.
    value: Arc<[u8]>,
    expiry: Instant,
}

impl VolatileValues {
    pub fn get(&self, key: &Key) -> Option<Vec<u8>> {
        let value = Arc::clone(self.0.lock().get(key, Instant::now())?);
        Some(value.to_vec())
    }

    pub fn insert(&self, key: &Key, value: &[u8], ttl: Duration) -> Result<(), StoreError> {
        let now = Instant::now();
        let entry = Entry::new(value, ttl, now);
        self.0.lock().insert(key, entry, now)
    }

    pub fn compare_and_swap(
        &self,
        key: &Key,
        expected: Option<&[u8]>,
        new: Option<(&[u8], Duration)>,
    ) -> Result<bool, StoreError> {
        let now = Instant::now();
        let new_entry = new.map(|(value, ttl)| Entry::new(value, ttl, now));
        let mut entries = self.0.lock();
        let current = entries.get(key, now).map(AsRef::as_ref);
        if !is_swap_allowed(current, expected, new.map(|(value, _)| value)) {
            return Ok(false);
        }
        match new_entry {
            Some(entry) => entries.insert(key, entry, now)?,
            None => entries.remove(key),
        }
        Ok(true)
    }

    pub fn remove_expired(&self) {
        self.0.lock().remove_expired(MAX_REMOVALS_PER_CLEANUP, Instant::now());
    }
}

impl Entry {
    fn new(value: &[u8], ttl: Duration, now: Instant) -> Self {
        Self { value: value.into(), expiry: now + Duration::from_millis(to_ttl_millis(ttl)) }
    }

    fn size_in_bytes(&self) -> usize {
        self.value.len() + ENTRY_OVERHEAD_BYTES
    }
}

impl Entries {
    /// Returns the value of `key`, unless it has expired at `now`.
    fn get(&self, key: &Key, now: Instant) -> Option<&Arc<[u8]>> {
        match self.by_key.get(key) {
            Some(entry) if entry.expiry > now => Some(&entry.value),
            _ => None,
        }
    }

    fn insert(&mut self, key: &Key, entry: Entry, now: Instant) -> Result<(), StoreError> {
        self.remove_expired(MAX_REMOVALS_PER_INSERT, now);
        let is_small = entry.value.len() <= MAX_SMALL_VALUE_BYTES;
        let capacity = if is_small { CAPACITY_BYTES } else { CAPACITY_BYTES - RESERVED_BYTES };
        let replaced_bytes = match self.by_key.get(key) {
            Some(replaced) => replaced.size_in_bytes(),
            None => 0,
        };
        if self.used_bytes - replaced_bytes + entry.size_in_bytes() > capacity {
            return Err(StoreError::MemoryFull { capacity_mib: CAPACITY_BYTES >> 20 });
        }
        self.remove(key);
        self.used_bytes += entry.size_in_bytes();
        self.by_expiry.insert((entry.expiry, *key));
        self.by_key.insert(*key, entry);
        Ok(())
    }

    fn remove(&mut self, key: &Key) {
        if let Some(entry) = self.by_key.remove(key) {
            self.by_expiry.remove(&(entry.expiry, *key));
            self.used_bytes -= entry.size_in_bytes();
        }
    }

    fn remove_expired(&mut self, max_removals: usize, now: Instant) {
        for _ in 0..max_removals {
            match self.by_expiry.first() {
                Some(&(expiry, key)) if expiry <= now => self.remove(&key),
                _ => break,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entry_expires_at_its_latest_ttl_and_releases_its_memory() {
        let start = Instant::now();
        let mut entries = Entries::default();
        for ttl in [Duration::from_secs(1), Duration::from_secs(5)] {
            entries.insert(&[1; 32], Entry::new(b"value", ttl, start), start).unwrap();
        }
        for (elapsed_millis, is_present) in [(1000, true), (4999, true), (5000, false)] {
            let now = start + Duration::from_millis(elapsed_millis);
            assert_eq!(entries.get(&[1; 32], now).is_some(), is_present, "{elapsed_millis}");
            entries.remove_expired(1, now);
            assert_eq!(entries.used_bytes, if is_present { 5 + ENTRY_OVERHEAD_BYTES } else { 0 });
        }
    }
}
