//! The store of a single replica. Short windows and volatile values are in memory. Long windows and durable values are
//! in one database file.

mod clock;
mod database;
mod durable_counters;
mod memory_counters;
mod volatile_values;
mod writer_thread;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::database::DatabaseError;
use self::memory_counters::MemoryCounters;
use self::volatile_values::VolatileValues;
use self::writer_thread::DatabaseHandle;
use super::{Key, StoreError};
use crate::types::Rate;

pub(super) struct EmbeddedStore {
    memory_counters: Arc<MemoryCounters>,
    pub volatile_values: VolatileValues,
    pub database: DatabaseHandle,
}

impl EmbeddedStore {
    pub fn new(state_dir: PathBuf) -> Self {
        let memory_counters = Arc::new(MemoryCounters::new());
        let database = DatabaseHandle::new(state_dir, Arc::clone(&memory_counters));
        Self { memory_counters, volatile_values: VolatileValues::default(), database }
    }

    /// Uses only the first of `keys`, because the secrets do not change while the process runs.
    pub fn admit_call_in_memory(&self, keys: &[Key], rates: &[Rate]) -> Result<Option<Duration>, StoreError> {
        let Some(key) = keys.first() else { return Err(StoreError::MissingKey) };
        Ok(self.memory_counters.admit_call(key, rates))
    }

    pub fn remove_expired(&self) {
        self.memory_counters.remove_expired(Instant::now());
        self.volatile_values.remove_expired();
        self.database.schedule_cleanup();
    }
}

/// Returns true if [`super::Store::compare_and_swap`] succeeds on a key whose value is `current`.
fn is_swap_allowed(current: Option<&[u8]>, expected: Option<&[u8]>, new: Option<&[u8]>) -> bool {
    current == expected || current == new
}
