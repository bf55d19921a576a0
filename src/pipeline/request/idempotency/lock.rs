//! The lock on an idempotency key. It ends with a stored outcome, a release, or an unknown outcome.
//!
//! During a secret rotation the record has one copy for each secret. The lock needs all of them, so two replicas that
//! share any secret exclude each other.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::outcome::{OUTCOME_TTL, Outcome};
use super::record::{IdempotencyRecord, derive_lease_key, get_format_version};
use crate::crypto::StoreKeys;
use crate::pipeline::Services;
use crate::store::Durability::{Durable, Volatile};
use crate::store::Key;
use crate::types::RequestError;

pub const LEASE_TTL: Duration = Duration::from_secs(5);
const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const UNKNOWN_OUTCOME_TTL: Duration = Duration::from_secs(7 * 86_400);
const RELEASE_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RELEASE_RETRIES: usize = 60;

/// The record that a lock is for.
pub struct LockTarget {
    pub services: Arc<Services>,
    /// The record's key under each secret, starting with the current one.
    pub keys: StoreKeys,
    /// The fingerprint of the call's arguments, in hex.
    pub fingerprint: String,
}

/// One copy of the record, before and after the lock replaced it.
struct Replacement {
    key: Key,
    previous: Option<Vec<u8>>,
    written: Vec<u8>,
}

/// The right to run a call. Dropping it leaves the outcome unknown.
pub struct IdempotencyLock {
    target: Arc<LockTarget>,
    holder: String,
    upstream_key: String,
    /// The copies that this lock has written, or may have.
    replacements: Vec<Replacement>,
    _leases: Vec<DropGuard>,
}

/// Holds a lock until its call is sent. Dropping it releases the key, as when the caller disconnects during the checks.
#[derive(Default)]
pub struct ReleaseGuard(Option<Box<IdempotencyLock>>);

impl ReleaseGuard {
    pub fn into_lock(mut self) -> Option<Box<IdempotencyLock>> {
        self.0.take()
    }
}

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        if let Some(lock) = self.0.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(lock.release());
        }
    }
}

impl IdempotencyLock {
    /// Replaces `copies`, the values that were read under `target.keys`. Returns `None` if another call did so first.
    pub(super) async fn try_acquire(
        target: Arc<LockTarget>,
        copies: Vec<Option<Vec<u8>>>,
        upstream_key: String,
    ) -> Result<Option<ReleaseGuard>, RequestError> {
        let services = target.services.clone();
        let holder = hex::encode(rand::random::<[u8; 16]>());
        let leases =
            try_join_all(target.keys.iter().map(|key| hold_lease(&services, derive_lease_key(key, &holder)))).await?;
        let mut lock = Self { target, holder, upstream_key, replacements: Vec::new(), _leases: leases };
        let mut replacements = Vec::new();
        for ((key, written), previous) in lock.seal_copies(None, false)?.into_iter().zip(copies) {
            replacements.push(Replacement { key, previous, written });
        }
        // All replicas write in one order, so that one of two concurrent calls gets every copy.
        replacements.sort_by_key(|replacement| replacement.key);
        match lock.write_copies(replacements).await {
            Ok(true) => Ok(Some(ReleaseGuard(Some(Box::new(lock))))),
            Ok(false) => Ok(None),
            Err(error) => {
                tokio::spawn(lock.release());
                Err(error)
            }
        }
    }

    /// Returns false, with every copy restored, if one of `replacements` no longer has its previous value.
    async fn write_copies(&mut self, replacements: Vec<Replacement>) -> Result<bool, RequestError> {
        let services = self.target.services.clone();
        for replacement in replacements {
            let Replacement { key, previous, written } = &replacement;
            let swap = services.store.compare_and_swap(
                key,
                Durable,
                previous.as_deref(),
                Some((written, UNKNOWN_OUTCOME_TTL)),
            );
            let outcome = services.run_store_operation(swap).await;
            if matches!(outcome, Ok(false)) {
                self.restore_copies().await?;
                return Ok(false);
            }
            // A write that failed may still have been applied.
            self.replacements.push(replacement);
            outcome?;
        }
        Ok(true)
    }

    /// The digest that the upstream receives. With the caller's own key, one user could fetch another's result.
    pub fn upstream_key(&self) -> &str {
        &self.upstream_key
    }

    /// Returns the record's key and sealed value under each secret, in the order of `target.keys`.
    fn seal_copies(&self, outcome: Option<Outcome>, requires_input: bool) -> Result<Vec<(Key, Vec<u8>)>, RequestError> {
        let LockTarget { services, keys, fingerprint } = &*self.target;
        let record = IdempotencyRecord {
            format_version: get_format_version(outcome.as_ref()),
            fingerprint: fingerprint.clone(),
            holder: self.holder.clone(),
            outcome,
            requires_input,
            upstream_key: Some(self.upstream_key.clone()),
        };
        let mut copies = Vec::new();
        for (secret, key) in services.store_secrets.iter().zip(keys.iter()) {
            copies.push((*key, record.seal(&secret.sealer, key)?));
        }
        Ok(copies)
    }

    /// Replaces each locked copy with the value that `get_value` returns for it. A failure does not stop the others.
    async fn replace_copies<'a>(
        &'a self,
        get_value: impl Fn(&'a Replacement) -> Option<&'a [u8]>,
    ) -> Result<(), RequestError> {
        let services = &self.target.services;
        let mut swaps = Vec::new();
        for replacement in &self.replacements {
            let value = get_value(replacement).map(|value| (value, OUTCOME_TTL));
            swaps.push(services.run_store_operation(services.store.compare_and_swap(
                &replacement.key,
                Durable,
                Some(&replacement.written),
                value,
            )));
        }
        for outcome in join_all(swaps).await {
            outcome?;
        }
        Ok(())
    }

    async fn restore_copies(&self) -> Result<(), RequestError> {
        self.replace_copies(|replacement| replacement.previous.as_deref()).await
    }

    /// Restores the record, since the tool did not run. If the store fails, this is retried in the background.
    pub async fn release(self) {
        if self.restore_copies().await.is_ok() {
            return;
        }
        tokio::spawn(async move {
            for _ in 0..MAX_RELEASE_RETRIES {
                sleep(RELEASE_RETRY_INTERVAL).await;
                if self.restore_copies().await.is_ok() {
                    break;
                }
            }
        });
    }

    /// If the store fails here, a repeat gets `outcome_unknown`.
    pub async fn store_outcome(self, outcome: Outcome, requires_input: bool) -> Result<(), RequestError> {
        let copies = self.seal_copies(Some(outcome), requires_input)?;
        self.replace_copies(|replacement| {
            copies.iter().find(|(key, _)| *key == replacement.key).map(|(_, sealed)| sealed.as_slice())
        })
        .await
    }
}

/// Writes a lease under `key`, and renews it until the guard is dropped.
async fn hold_lease(services: &Arc<Services>, key: Key) -> Result<DropGuard, RequestError> {
    const LEASE_VALUE: &[u8] = b"1";
    services.run_store_operation(services.store.insert_volatile(&key, LEASE_VALUE, LEASE_TTL)).await?;
    let services = services.clone();
    let cancellation = CancellationToken::new();
    let guard = cancellation.clone().drop_guard();
    tokio::spawn(async move {
        while cancellation.run_until_cancelled(sleep(LEASE_RENEWAL_INTERVAL)).await.is_some() {
            // If the lease expires, a repeat gets `outcome_unknown` early and still does not run.
            let _ = services.store.insert_volatile(&key, LEASE_VALUE, LEASE_TTL).await;
        }
        let _ = services.store.compare_and_swap(&key, Volatile, Some(LEASE_VALUE), None).await;
    });
    Ok(guard)
}
