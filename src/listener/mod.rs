//! Accepts connections: TLS with client certificates, the connection limit and the worker threads.

mod admin;
mod connection;
mod connection_limit;
mod connection_monitor;
mod connection_stats;
mod connection_timeouts;
mod fd_limits;
mod handshake_audit;
mod socket;
mod tls;
mod trust;
mod workers;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};

pub use admin::{Health, NotReady, serve_admin};
pub use tls::{ServerTlsError, Tls, TlsSettings};
pub use workers::Workers;

use self::connection_limit::ConnectionLimiter;
use self::fd_limits::FdLimits;
use self::handshake_audit::HandshakeAudit;
use self::trust::TrustWarning;
use crate::api::Api;
use crate::audit::Recorder;
use crate::file_watch::Watched;

/// The delay after a failed `accept`.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// The maximum number of concurrent HTTP/2 streams on one connection.
const MAX_STREAMS: u32 = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ConnectionLimits {
    pub connections: usize,
    pub handshake_timeout: Duration,
    pub header_timeout: Duration,
    /// The maximum time for which a client may read none of a pending response.
    pub write_timeout: Duration,
}

pub struct Listener {
    pub tls: ArcSwap<Watched<Tls, ServerTlsError>>,
    api: Arc<Api>,
    limits: ConnectionLimits,
    max_handshakes: usize,
    connection_limiter: Arc<ConnectionLimiter>,
    handshake_audit: HandshakeAudit,
    logged_warnings: Mutex<Vec<TrustWarning>>,
    shutdown_tracker: watch::Sender<()>,
}

impl Listener {
    /// Each connection holds a receiver of `shutdown_tracker`, so that a shutdown can wait for all of them to close.
    pub fn new(
        tls: Watched<Tls, ServerTlsError>,
        api: Arc<Api>,
        recorder: Arc<Recorder>,
        limits: ConnectionLimits,
        shutdown_tracker: watch::Sender<()>,
    ) -> Self {
        let fd_limits = FdLimits::from_process_limit(limits.connections);
        Self {
            tls: ArcSwap::from_pointee(tls),
            api,
            limits,
            max_handshakes: fd_limits.max_handshakes,
            connection_limiter: Arc::new(ConnectionLimiter::new(&fd_limits, recorder.metrics.connections.clone())),
            handshake_audit: HandshakeAudit::new(recorder),
            logged_warnings: Mutex::default(),
            shutdown_tracker,
        }
    }

    /// Reloads changed TLS files and writes the handshake summary. It must be called about once a second.
    pub fn maintain(&self) -> Result<(), ServerTlsError> {
        self.handshake_audit.write_summary();
        let result = self.tls.load().refresh();
        self.log_new_warnings();
        result
    }

    /// Logs each warning about a CA or a CRL once, when it begins to apply.
    fn log_new_warnings(&self) {
        let warnings = self.tls.load().get().list_warnings(SystemTime::now());
        let mut logged = self.logged_warnings.lock();
        for warning in warnings.iter().filter(|warning| !logged.contains(warning)) {
            tracing::warn!("{}; {}", warning.message, warning.help);
        }
        *logged = warnings;
    }

    /// Accepts connections on `socket` until the future is dropped. Each connection stays on one of `workers`, so a
    /// request never moves between threads.
    pub async fn accept(self: Arc<Self>, socket: TcpListener, workers: Workers) {
        // Oldest first. Dropping a sender aborts its handshake.
        let mut handshakes = VecDeque::<oneshot::Sender<()>>::new();
        let mut is_failing = false;
        for worker in workers.cycle() {
            let accepted = socket.accept().await.and_then(|(stream, address)| Ok((stream.into_std()?, address)));
            if handshakes.len() >= self.max_handshakes || accepted.is_err() {
                handshakes.retain(|handshake| !handshake.is_closed());
            }
            match accepted {
                Ok((stream, address)) => {
                    handshakes.drain(..handshakes.len().saturating_sub(self.max_handshakes - 1));
                    let (eviction_sender, evicted) = oneshot::channel();
                    handshakes.push_back(eviction_sender);
                    worker.spawn(connection::serve_connection(
                        self.clone(),
                        stream,
                        canonicalize_address(address),
                        evicted,
                    ));
                    is_failing = false;
                }
                Err(error) => {
                    if !is_failing {
                        is_failing = true;
                        tracing::error!("cannot accept connections: {error}");
                    }
                    // The usual cause is that file descriptors are exhausted, and pending handshakes hold some.
                    handshakes.drain(..handshakes.len() / 2);
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }
}

/// Converts an IPv4-mapped IPv6 `address` to IPv4.
fn canonicalize_address(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
