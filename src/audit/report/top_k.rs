//! Counts the most frequent names in bounded memory. Callers choose tool names, so their number is unbounded.

use std::cmp::Reverse;
use std::collections::HashMap;

/// Counts are exact up to this many names. At the limit, the less frequent half is evicted.
const MAX_NAMES: usize = 4096;
/// Longer names are truncated to this length before they are counted.
const MAX_NAME_BYTES: usize = 256;

#[derive(Default)]
pub struct TopK {
    counts: HashMap<Box<str>, u64>,
    pub total: u64,
    /// The upper bound on how much any count is too low because of evictions.
    pub max_undercount: u64,
}

impl TopK {
    pub fn add(&mut self, name: &str, count: u64) {
        let (name, _) = name.split_at(name.floor_char_boundary(MAX_NAME_BYTES));
        self.total = self.total.saturating_add(count);
        if let Some(existing_count) = self.counts.get_mut(name) {
            *existing_count = existing_count.saturating_add(count);
            return;
        }
        if self.counts.len() >= MAX_NAMES {
            self.evict_rare_names();
        }
        self.counts.insert(name.into(), count);
    }

    fn evict_rare_names(&mut self) {
        let mut counts: Vec<u64> = self.counts.values().copied().collect();
        let (_, &mut median, _) = counts.select_nth_unstable(MAX_NAMES / 2);
        self.counts.retain(|_, count| *count > median);
        self.max_undercount = self.max_undercount.saturating_add(median);
    }

    pub fn get_count(&self, name: &str) -> u64 {
        self.counts.get(name).copied().unwrap_or(0)
    }

    pub fn get_most_frequent(&self, max_count: usize) -> Vec<(&str, u64)> {
        let mut names: Vec<_> = self.counts.iter().map(|(name, count)| (&**name, *count)).collect();
        names.sort_unstable_by_key(|&(name, count)| (Reverse(count), name));
        names.truncate(max_count);
        names
    }
}
