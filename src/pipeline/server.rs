//! One configured server, and the services that all servers share.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use quick_cache::sync::Cache;
use tokio::sync::watch;

use super::UpstreamState;
use crate::audit::Recorder;
use crate::catalog::LockFile;
use crate::crypto::{Sealer, Secret, StoreSecrets, sha256};
use crate::net::MemoryLimits;
use crate::own_secrets::OwnSecrets;
use crate::policy::Policy;
use crate::protocol::json::Node;
use crate::store::{Store, StoreError};
use crate::types::{ErrorType, RequestError};
use crate::upstream::ReplyLimits;

const LOCK_CHECK_CACHE_CAPACITY: usize = 4096;

pub struct Services {
    pub recorder: Arc<Recorder>,
    pub store: Store,
    /// `on_failure: allow`: a call passes when its rate limit cannot be checked.
    pub rate_limits_fail_open: bool,
    pub sealer: Sealer,
    pub json_depth: usize,
    pub response_bytes: usize,
    /// A shutdown waits until every receiver of this channel is dropped.
    pub shutdown_barrier: watch::Sender<()>,
    pub store_secrets: StoreSecrets,
    /// The secrets of this process, which must never appear in a response.
    pub own_secrets: OwnSecrets,
}

impl Services {
    pub fn new(
        recorder: Arc<Recorder>,
        store: Store,
        limits_fail_open: bool,
        (secret, previous): (&Secret, &[Secret]),
        ReplyLimits { json_depth, response_bytes }: ReplyLimits,
        own_secrets: OwnSecrets,
    ) -> Self {
        Self {
            recorder,
            store,
            rate_limits_fail_open: limits_fail_open,
            sealer: Sealer::new([secret].into_iter().chain(previous)),
            json_depth,
            response_bytes,
            shutdown_barrier: watch::Sender::new(()),
            store_secrets: StoreSecrets::new(secret, previous),
            own_secrets,
        }
    }

    /// Runs the store's `operation`, updates its metrics, and converts its error.
    pub async fn run_store_operation<T>(
        &self,
        operation: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, RequestError> {
        let metrics = &self.recorder.metrics;
        let started = metrics.is_enabled().then(Instant::now);
        let outcome = operation.await;
        if let Some(started) = started {
            metrics.store_duration.observe(started.elapsed().as_secs_f64());
        }
        outcome.map_err(|error| {
            metrics.store_failures.inc();
            ErrorType::StoreUnavailable.to_error("callward's store is not available.").with_reason(error.to_string())
        })
    }
}

/// A reload replaces it as a whole.
pub struct Server {
    pub name: Arc<str>,
    pub policy: Policy,
    pub lock: Option<LockFile>,
    pub upstream: Arc<UpstreamState>,
    pub services: Arc<Services>,
    pub memory_limits: Arc<MemoryLimits>,
    /// The result of [`Server::is_pinned`], by the SHA-256 of the definition and `is_complete`.
    lock_checks: Cache<([u8; 32], bool), bool>,
}

impl Server {
    pub fn new(
        name: Arc<str>,
        (policy, lock): (Policy, Option<LockFile>),
        upstream_state: Arc<UpstreamState>,
        services: Arc<Services>,
        share: Arc<MemoryLimits>,
    ) -> Self {
        Self {
            name,
            policy,
            lock,
            upstream: upstream_state,
            services,
            memory_limits: share,
            lock_checks: Cache::new(LOCK_CHECK_CACHE_CAPACITY),
        }
    }

    /// Whether `definition` matches the lock file, if there is one. The first mismatch gets an audit record.
    /// `is_complete` is false for a definition in a caller's list, in which servers omit members for older clients.
    pub(super) fn is_pinned(&self, name: &str, definition: Node<'_>, is_complete: bool) -> bool {
        let Some(lock) = &self.lock else { return true };
        let compare = || {
            let is_pinned = if is_complete {
                lock.matches_exactly(name, definition)
            } else {
                lock.matches_subset(name, definition)
            };
            if !is_pinned {
                tracing::warn!(
                    "{}: the tool {name} is not as pinned, and is blocked until `callward pin --write`",
                    self.name
                );
                self.services.recorder.write_event("definition_changed", |fields| {
                    fields.add_trusted("server", &self.name);
                    fields.add_masked("tool", name);
                });
            }
            Ok::<_, Infallible>(is_pinned)
        };
        let Ok(is_pinned) = self.lock_checks.get_or_insert_with(&(sha256(definition.raw()), is_complete), compare);
        is_pinned
    }
}
