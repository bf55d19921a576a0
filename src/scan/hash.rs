//! Size-limited hash maps for keys and labels, which are looked up once for each number in a table.

use std::collections::HashMap;

use foldhash::SharedSeed;
use foldhash::fast::{FoldHasher, RandomState};

/// The maximum size of a map, since a result can have any number of distinct keys.
pub const MAX_ENTRIES: usize = 1 << 14;

pub type BoundedMap<Key, Value> = HashMap<Key, Value, RandomState>;

/// Returns the value for `key`, inserting a default, or `None` if `key` is new and `map` is full.
#[inline]
pub fn get_or_insert<Key: Eq + std::hash::Hash, Value: Default>(
    map: &mut BoundedMap<Key, Value>,
    key: Key,
) -> Option<&mut Value> {
    if map.len() < MAX_ENTRIES { Some(map.entry(key).or_default()) } else { map.get_mut(&key) }
}

/// Returns a hasher whose seed is random for each process, so that colliding keys cannot be prepared.
#[inline]
pub fn create_hasher() -> FoldHasher<'static> {
    FoldHasher::with_seed(0, SharedSeed::global_random())
}
