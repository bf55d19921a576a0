//! Acquires an idempotency key, or waits for the outcome of the call that holds it.
//!
//! The record is written before the call is sent, and its holder renews a short lease while the call runs. A record
//! with no outcome and no lease means that the holder crashed or timed out, so the tool may have run.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::lock::{IdempotencyLock, LEASE_TTL, LockTarget, ReleaseGuard};
use super::outcome::Outcome;
use super::record::{IdempotencyRecord, derive_lease_key, to_lock_error};
use crate::pipeline::Services;
use crate::store::Durability::{Durable, Volatile};
use crate::store::Key;
use crate::types::{ErrorType, Executed, RequestError};

/// The holder may be on another replica, so its record is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// One user's key for one tool.
pub struct IdempotencyKey(Arc<LockTarget>);

pub enum IdempotencyStatus {
    /// The call may run. The guard holds the lock on its key, if it has one.
    First(ReleaseGuard),
    /// An earlier call with the key ended with this outcome.
    Repeat(Box<Outcome>),
}

impl IdempotencyKey {
    /// `key_parts` identify the user, the server, the tool and the caller's key. `fingerprint` is that of the arguments.
    pub fn new(services: Arc<Services>, key_parts: &[&[u8]], fingerprint: [u8; 32]) -> Self {
        let keys = services.store_secrets.derive_keys(key_parts);
        Self(Arc::new(LockTarget { services, keys, fingerprint: hex::encode(fingerprint) }))
    }

    /// Waits for up to `timeout` for a call that is still running. `is_continuation` is true for a later round of a
    /// multi round-trip call.
    pub async fn acquire_lock(
        self,
        is_continuation: bool,
        timeout: Duration,
    ) -> Result<IdempotencyStatus, RequestError> {
        let LockTarget { services, keys, fingerprint } = &*self.0;
        let deadline = Instant::now() + timeout + LEASE_TTL;
        let mut holder_without_lease = None;
        loop {
            let copies =
                try_join_all(keys.iter().map(|key| services.run_store_operation(services.store.get(key, Durable))))
                    .await?;
            let (key, holder) = match self.select_record(&copies)? {
                Some((_, record)) if record.fingerprint != *fingerprint => {
                    let message = "This idempotency key was used with other arguments.";
                    return Err(ErrorType::IdempotencyConflict.to_error(message));
                }
                Some((_, IdempotencyRecord { outcome: Some(outcome), requires_input, .. }))
                    if !(requires_input && is_continuation) =>
                {
                    return Ok(IdempotencyStatus::Repeat(Box::new(outcome)));
                }
                Some((key, IdempotencyRecord { outcome: None, holder, .. })) => (key, holder),
                previous_round => {
                    let upstream_key = self.choose_upstream_key(previous_round)?;
                    // The write has its own task, so that it completes or is undone even if the caller disconnects.
                    let task = tokio::spawn(IdempotencyLock::try_acquire(self.0.clone(), copies, upstream_key));
                    match task.await.map_err(|_| to_lock_error())?? {
                        Some(guard) => return Ok(IdempotencyStatus::First(guard)),
                        None => continue,
                    }
                }
            };
            if holder_without_lease.as_ref() == Some(&holder) || Instant::now() > deadline {
                let message = "An earlier call with this idempotency key has no known outcome, so it is not run again.";
                return Err(ErrorType::OutcomeUnknown.to_error(message).with_executed(Executed::Unknown));
            }
            match services.run_store_operation(services.store.get(&derive_lease_key(&key, &holder), Volatile)).await? {
                Some(_) => sleep(POLL_INTERVAL).await,
                // The holder may just have stored its outcome, so the record is read once more.
                None => holder_without_lease = Some(holder),
            }
        }
    }

    /// Opens `copies`, which are in the order of the target's keys, and returns the one that applies with its key.
    /// Among equal ranks the current secret's copy is selected, since a replica with one secret writes that one.
    fn select_record(&self, copies: &[Option<Vec<u8>>]) -> Result<Option<(Key, IdempotencyRecord)>, RequestError> {
        let mut records = Vec::new();
        for (key, copy) in self.0.keys.iter().zip(copies) {
            if let Some(sealed) = copy {
                records.push((*key, IdempotencyRecord::open(&self.0.services.sealer, key, sealed)?));
            }
        }
        Ok(records.into_iter().min_by_key(|(_, record)| record.rank()))
    }

    /// All rounds of one call send the same key, even if the current secret changes between them.
    fn choose_upstream_key(&self, previous_round: Option<(Key, IdempotencyRecord)>) -> Result<String, RequestError> {
        match previous_round {
            Some((key, record)) => Ok(record.upstream_key.unwrap_or_else(|| hex::encode(key))),
            None => self.0.keys.first().map(hex::encode).ok_or_else(to_lock_error),
        }
    }
}
