//! Audit records for refused connections. An unauthenticated client can cause them, so their rate is limited.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::audit::{Record, Recorder};
use crate::authn::unauthenticated_error;
use crate::types::Peer;

/// The number of failed handshakes that get an individual record between two calls of `write_summary`.
const MAX_RECORDS_PER_INTERVAL: u64 = 10;

pub struct HandshakeAudit {
    recorder: Arc<Recorder>,
    failures_since_summary: AtomicU64,
}

impl HandshakeAudit {
    pub fn new(recorder: Arc<Recorder>) -> Self {
        Self { recorder, failures_since_summary: AtomicU64::new(0) }
    }

    pub async fn record_handshake_failure(&self, address: SocketAddr, reason: String) {
        self.recorder.metrics.failed_handshakes.inc();
        if self.failures_since_summary.fetch_add(1, Relaxed) < MAX_RECORDS_PER_INTERVAL {
            self.write_record("tls/handshake", Arc::new(Peer::without_certificate(address)), reason).await;
        }
    }

    /// Records that an open connection is closed because the certificate of `peer` no longer verifies.
    pub async fn record_reverification_failure(&self, peer: Arc<Peer>, reason: String) {
        self.write_record("tls/review", peer, reason).await;
    }

    async fn write_record(&self, method: &'static str, peer: Arc<Peer>, reason: String) {
        let mut record = Record::new(&self.recorder);
        record.set_method(method);
        record.peer = Some(peer);
        record.write_error(unauthenticated_error(reason)).await;
    }

    /// Writes one event with the number of failed handshakes that got no individual record.
    pub fn write_summary(&self) {
        let unrecorded_count = self.failures_since_summary.swap(0, Relaxed).saturating_sub(MAX_RECORDS_PER_INTERVAL);
        if unrecorded_count > 0 {
            self.recorder.write_event("handshakes_failed", |fields| fields.add_number("count", unrecorded_count));
        }
    }
}
