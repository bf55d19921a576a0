//! Rate-limit counters in Redis.
//!
//! During a secret rotation a counter has one key for each secret. A call is counted under all of them, so any two
//! replicas that share a secret also share a count. The keys may be on different cluster nodes, so a single script
//! cannot update them atomically.

use std::sync::LazyLock;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::{FromRedisValue, Value};

use super::request::{Request, Script};
use super::{RedisStore, build_swap_request, format_key};
use crate::store::counter::select_limits;
use crate::store::{Key, StoreError};
use crate::types::Rate;

static ADMIT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("admit.lua")));
static READ_COUNTER: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("read_counter.lua")));
static REFUND: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("refund.lua")));

/// An empty MessagePack list.
const EMPTY_COUNTER: &[u8] = &[0x90];
/// The time by which a key outlives its last slice, as in `admit.lua`.
const TTL_MARGIN: Duration = Duration::from_secs(1);

/// The state of a counter before a call is counted.
struct Snapshot {
    key: Key,
    /// The time of the read, in microseconds on the clock of the server that has `key`.
    read_time: u64,
    /// The time until the last slice in `value` expires.
    ttl: Duration,
    value: Option<Vec<u8>>,
}

impl RedisStore {
    pub async fn admit_call(&self, keys: &[Key], rates: &[Rate]) -> Result<Option<Duration>, StoreError> {
        match keys {
            [] => Err(StoreError::MissingKey),
            [key] => self.admit_under_key(key, rates).await,
            _ => Box::pin(self.admit_under_all_keys(keys, rates)).await,
        }
    }

    async fn admit_under_key(&self, key: &Key, rates: &[Rate]) -> Result<Option<Duration>, StoreError> {
        let mut request = Request::from_script(&ADMIT, format_counter_key(key));
        for limit in select_limits(rates) {
            request.command.arg(limit.window).arg(limit.max_calls);
        }
        match self.router.send_request(&request).await? {
            Value::Int(0) => Ok(None),
            Value::Int(retry_after) => Ok(Some(Duration::from_micros(retry_after.unsigned_abs()))),
            _ => Err(StoreError::UnexpectedReply { operation: "admit.lua" }),
        }
    }

    async fn admit_under_all_keys(&self, keys: &[Key], rates: &[Rate]) -> Result<Option<Duration>, StoreError> {
        let mut snapshots = try_join_all(keys.iter().map(|key| self.read_counter(key))).await?;
        self.create_missing_counters(&snapshots, rates).await?;
        // All replicas use one order, so that concurrent calls cannot each take the last call under a different key.
        snapshots.sort_by_key(|snapshot| snapshot.key);
        for (index, snapshot) in snapshots.iter().enumerate() {
            if let Some(retry_after) = self.admit_under_key(&snapshot.key, rates).await? {
                try_join_all(snapshots.iter().take(index).map(|counted| self.refund_call(counted, rates))).await?;
                return Ok(Some(retry_after));
            }
        }
        Ok(None)
    }

    async fn read_counter(&self, key: &Key) -> Result<Snapshot, StoreError> {
        let reply = self.router.send_request(&Request::from_script(&READ_COUNTER, format_counter_key(key))).await?;
        let Ok((read_time, ttl, value)) = FromRedisValue::from_redis_value(reply) else {
            return Err(StoreError::UnexpectedReply { operation: "read_counter.lua" });
        };
        Ok(Snapshot { key: *key, read_time, ttl: Duration::from_micros(ttl), value })
    }

    /// Creates each missing counter as a copy of the first that exists, which carries the count over to a new secret.
    /// If none exists they are created empty, so that no concurrent call copies a call that is only partly counted.
    async fn create_missing_counters(&self, snapshots: &[Snapshot], rates: &[Rate]) -> Result<(), StoreError> {
        let initial = snapshots.iter().find_map(|snapshot| snapshot.value.as_deref()).unwrap_or(EMPTY_COUNTER);
        // After a reload, the copied counter may have slices of a longer window than any in `rates`.
        let stored_ttl = snapshots.iter().map(|snapshot| snapshot.ttl).fold(Duration::ZERO, Duration::max);
        let ttl = rates.iter().map(|rate| rate.window).fold(stored_ttl, Duration::max) + TTL_MARGIN;
        for snapshot in snapshots.iter().filter(|snapshot| snapshot.value.is_none()) {
            let request = build_swap_request(format_counter_key(&snapshot.key), None, Some((initial, ttl)));
            self.router.send_request(&request).await?;
        }
        Ok(())
    }

    /// Removes a call that was counted under `snapshot.key` and then refused under another key.
    async fn refund_call(&self, snapshot: &Snapshot, rates: &[Rate]) -> Result<(), StoreError> {
        let mut request = Request::from_script(&REFUND, format_counter_key(&snapshot.key));
        request.command.arg(snapshot.read_time);
        for limit in select_limits(rates) {
            request.command.arg(limit.window);
        }
        self.router.send_request(&request).await?;
        Ok(())
    }
}

fn format_counter_key(key: &Key) -> Vec<u8> {
    format_key("rate:", key)
}
