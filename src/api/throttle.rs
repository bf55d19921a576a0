//! Delays the responses to a caller that sends a flood of refused requests, since each costs an audit record.

use std::sync::Arc;
use std::time::Duration;

use super::virtual_server::VirtualServer;
use crate::crypto::sha256;
use crate::types::{Peer, UserQuota};

/// The number of refusals in a burst that are not delayed.
const BURST_SIZE: u32 = 1000;
/// The burst refills at one refusal for each such interval.
const REFILL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_DELAY: Duration = Duration::from_secs(1);

/// If `user_quota` is `None`, the refusal is counted against the thumbprint of the certificate of `peer`.
pub async fn throttle_refusal(virtual_server: &VirtualServer, peer: &Peer, user_quota: Option<Arc<UserQuota>>) {
    let quota = match user_quota {
        Some(quota) => quota,
        None => virtual_server.authenticator.get_user_quota(sha256(peer.thumbprint.as_bytes())),
    };
    let burst = REFILL_INTERVAL * BURST_SIZE;
    let delay = match quota.refusal_bucket.try_acquire(REFILL_INTERVAL, burst + MAX_DELAY) {
        Some(level) if level <= burst => return,
        Some(level) => level - burst,
        None => MAX_DELAY,
    };
    virtual_server.server.services.recorder.metrics.throttled_refusals.inc();
    tokio::time::sleep(delay).await;
}
