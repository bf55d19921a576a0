//! Checks an open connection once a second: its certificate chain, its timeouts and its permit.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use rustls::pki_types::CertificateDer;
use tokio::time::timeout;

use super::Listener;
use super::connection_limit::ConnectionPermit;
use super::connection_stats::ConnectionStats;
use super::connection_timeouts::{ConnectionAction, ConnectionTimeouts};
use super::tls::{Tls, describe_tls_error};
use crate::pipeline::Reauthenticator;
use crate::types::Peer;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The maximum time between two verifications of a chain, in case the wall clock steps backwards.
const REVERIFY_INTERVAL: Duration = Duration::from_secs(60);

pub struct ConnectionMonitor<'a> {
    listener: &'a Listener,
    stats: &'a ConnectionStats,
    peer: &'a Arc<Peer>,
    chain: Vec<CertificateDer<'static>>,
    /// The TLS configuration under which `chain` was last verified.
    verified_with: Weak<Tls>,
    verified_at: Instant,
    /// The next time at which a CA expires, or a CRL takes effect or becomes stale.
    next_trust_change: Option<SystemTime>,
    /// `None` for a connection that only receives an `overloaded` error.
    permit: Option<ConnectionPermit>,
    timeouts: ConnectionTimeouts,
}

impl<'a> ConnectionMonitor<'a> {
    pub fn new(
        listener: &'a Listener,
        stats: &'a ConnectionStats,
        peer: &'a Arc<Peer>,
        chain: Vec<CertificateDer<'static>>,
        tls: Arc<Tls>,
        permit: Option<ConnectionPermit>,
        is_http2: bool,
    ) -> Self {
        let now = Instant::now();
        // The handshake verified `chain` at an unknown time, so this assumes the earliest possible one.
        let next_trust_change =
            tls.get_next_trust_change(&chain, SystemTime::now() - listener.limits.handshake_timeout);
        Self {
            listener,
            stats,
            peer,
            chain,
            verified_with: Arc::downgrade(&tls),
            verified_at: now,
            next_trust_change,
            permit,
            timeouts: ConnectionTimeouts::new(listener.limits, is_http2, now),
        }
    }

    /// Polls `connection` until it ends or a check closes it. `start_drain` is called at most once.
    pub async fn drive_connection<C: Future>(
        &mut self,
        mut connection: Pin<Box<C>>,
        start_drain: impl Fn(Pin<&mut C>),
    ) {
        let mut is_draining = false;
        while timeout(CHECK_INTERVAL, connection.as_mut()).await.is_err() {
            let now = Instant::now();
            if let Err(error) = self.reverify_chain_if_due(now, SystemTime::now()) {
                let reason = describe_tls_error(&error);
                Box::pin(self.listener.handshake_audit.record_reverification_failure(self.peer.clone(), reason)).await;
                return;
            }
            match self.check_connection(now) {
                ConnectionAction::Close => return,
                ConnectionAction::Drain if !is_draining => {
                    is_draining = true;
                    start_drain(connection.as_mut());
                }
                ConnectionAction::Drain | ConnectionAction::Continue => {}
            }
        }
    }

    fn reverify_chain_if_due(&mut self, now: Instant, wall_time: SystemTime) -> Result<(), rustls::Error> {
        let tls = self.listener.tls.load().get();
        let is_due = !std::ptr::eq(self.verified_with.as_ptr(), Arc::as_ptr(&tls))
            || wall_time >= self.peer.expires_at
            || self.next_trust_change.is_some_and(|time| wall_time >= time)
            || now - self.verified_at > REVERIFY_INTERVAL;
        if !is_due {
            return Ok(());
        }
        self.next_trust_change = tls.get_next_trust_change(&self.chain, wall_time);
        self.verified_with = Arc::downgrade(&tls);
        self.verified_at = now;
        tls.reverify_chain(&self.chain)
    }

    fn check_connection(&mut self, now: Instant) -> ConnectionAction {
        let action = self.timeouts.check_timeouts(self.stats, self.listener.api.is_shutting_down(), now);
        if action == ConnectionAction::Close {
            return action;
        }
        let Some(permit) = &mut self.permit else {
            let has_received_request = self.stats.requests_started.load(Relaxed) > 0;
            return if has_received_request { ConnectionAction::Drain } else { action };
        };
        if permit.should_evict(self.stats.is_idle(), now) { ConnectionAction::Close } else { action }
    }
}
