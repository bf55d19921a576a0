//! Rate-limit counters and small records, in this process or in Redis, behind one interface. See `docs/store.md`.

mod counter;
mod embedded;
mod error;
mod redis;

use std::path::PathBuf;
use std::time::Duration;

pub use self::counter::Counter;
use self::embedded::EmbeddedStore;
pub use self::error::StoreError;
use self::redis::RedisStore;
pub use self::redis::{RedisSettings, SettingsError, Topology};
use crate::types::Rate;

/// A keyed digest that identifies an entry. Counters, durable values and volatile values have separate key spaces.
pub type Key = [u8; 32];

const MIN_DURABLE_WINDOW: Duration = Duration::from_hours(1);
const MAX_TTL: Duration = Duration::from_hours(100 * 365 * 24);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// The value survives a restart of this process.
    Durable,
    /// The value may be lost when this process exits.
    Volatile,
}

/// Returns true if the count of `rate` must survive a restart.
pub(crate) fn is_durable_rate(rate: &Rate) -> bool {
    rate.window >= MIN_DURABLE_WINDOW
}

/// The store of one process. Several Tokio runtimes may use it concurrently.
pub struct Store(Backend);

enum Backend {
    Embedded(EmbeddedStore),
    Redis(RedisStore),
}

// The futures of Redis and database operations are boxed, so that they do not enlarge the future of every call.
impl Store {
    /// Creates an embedded store. It does not access `state_dir` until a durable value or counter is used.
    pub fn from_state_dir(state_dir: PathBuf) -> Self {
        Self(Backend::Embedded(EmbeddedStore::new(state_dir)))
    }

    /// Creates a Redis store. It connects on first use, so this needs no runtime and succeeds while Redis is down.
    pub fn from_redis_settings(settings: &RedisSettings) -> Result<Self, SettingsError> {
        Ok(Self(Backend::Redis(RedisStore::new(settings)?)))
    }

    /// Counts one call against all of `rates` and returns `None`. If a rate refuses the call, counts nothing and returns
    /// the time until the call would be admitted. `keys` has the counter's key under each secret, the current one first.
    pub async fn admit_call(&self, keys: &[Key], rates: &[Rate]) -> Result<Option<Duration>, StoreError> {
        if rates.is_empty() {
            return Ok(None);
        }
        match &self.0 {
            Backend::Embedded(embedded) if rates.iter().any(is_durable_rate) => {
                Box::pin(embedded.database.admit_call(keys, rates)).await
            }
            Backend::Embedded(embedded) => embedded.admit_call_in_memory(keys, rates),
            Backend::Redis(redis) => Box::pin(redis.admit_call(keys, rates)).await,
        }
    }

    /// Works like [`Store::admit_call`], but the count is volatile whatever the window. Quotas on volatile values use this.
    pub async fn admit_volatile_call(&self, keys: &[Key], rates: &[Rate]) -> Result<Option<Duration>, StoreError> {
        match &self.0 {
            Backend::Embedded(embedded) => embedded.admit_call_in_memory(keys, rates),
            Backend::Redis(_) => self.admit_call(keys, rates).await,
        }
    }

    pub async fn get(&self, key: &Key, durability: Durability) -> Result<Option<Vec<u8>>, StoreError> {
        match (&self.0, durability) {
            (Backend::Embedded(embedded), Durability::Volatile) => Ok(embedded.volatile_values.get(key)),
            (Backend::Embedded(embedded), Durability::Durable) => Box::pin(embedded.database.get(key)).await,
            (Backend::Redis(redis), _) => Box::pin(redis.get(key, durability)).await,
        }
    }

    /// Atomically replaces `expected` with `new`, which is a value and its TTL. For both, `None` means that the key is
    /// absent. Returns true if the key held `expected` or already held `new`, so the operation is idempotent. Writing a
    /// durable value fails unless the backend confirms its durability.
    pub async fn compare_and_swap(
        &self,
        key: &Key,
        durability: Durability,
        expected: Option<&[u8]>,
        new: Option<(&[u8], Duration)>,
    ) -> Result<bool, StoreError> {
        match (&self.0, durability) {
            (Backend::Embedded(embedded), Durability::Volatile) => {
                embedded.volatile_values.compare_and_swap(key, expected, new)
            }
            (Backend::Embedded(embedded), Durability::Durable) => {
                Box::pin(embedded.database.compare_and_swap(key, expected, new)).await
            }
            (Backend::Redis(redis), _) => Box::pin(redis.compare_and_swap(key, durability, expected, new)).await,
        }
    }

    /// Sets the volatile value of `key` unconditionally.
    pub async fn insert_volatile(&self, key: &Key, value: &[u8], ttl: Duration) -> Result<(), StoreError> {
        match &self.0 {
            Backend::Embedded(embedded) => embedded.volatile_values.insert(key, value, ttl),
            Backend::Redis(redis) => Box::pin(redis.insert_volatile(key, value, ttl)).await,
        }
    }

    /// Returns an error if the store cannot count calls now.
    pub async fn check_health(&self) -> Result<(), StoreError> {
        match &self.0 {
            Backend::Embedded(_) => Ok(()),
            Backend::Redis(redis) => Box::pin(redis.check_writable()).await,
        }
    }

    /// Opens the embedded store's database file now, so that an error is reported at startup.
    pub async fn open_database(&self) -> Result<(), StoreError> {
        match &self.0 {
            Backend::Embedded(embedded) => Box::pin(embedded.database.open()).await,
            Backend::Redis(_) => Ok(()),
        }
    }

    /// Does a bounded amount of cleanup. Call it about once a second, on a Tokio runtime.
    pub fn run_maintenance(&self) {
        match &self.0 {
            Backend::Embedded(embedded) => embedded.remove_expired(),
            Backend::Redis(redis) => redis.run_maintenance(),
        }
    }
}

/// Converts `ttl` to milliseconds. It is rounded up, so that no entry expires early, and capped at [`MAX_TTL`], so that
/// adding it to a timestamp cannot overflow.
fn to_ttl_millis(ttl: Duration) -> u64 {
    ttl.as_nanos().div_ceil(1_000_000).clamp(1, MAX_TTL.as_millis()) as u64
}
