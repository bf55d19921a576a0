//! Serves one connection: the TLS handshake, then its requests.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::Either;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::connection_limit::AcquireResult;
use super::connection_monitor::ConnectionMonitor;
use super::connection_stats::{ConnectionStats, RequestGuard};
use super::socket::TrackedSocket;
use super::tls::{Tls, describe_tls_error};
use super::{Listener, MAX_STREAMS};
use crate::authn::parse_peer;
use crate::types::{ErrorType, Peer};

/// The maximum time for which input is discarded before a socket is closed.
const LINGER_TIMEOUT: Duration = Duration::from_millis(500);
const HTTP2_PING_INTERVAL: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 64 * 1024;

#[derive(Debug, thiserror::Error)]
enum HandshakeError {
    #[error("{}", describe_io_error(.0))]
    Failed(std::io::Error),
    #[error("the TLS handshake exceeded the handshake_timeout limit of {0:?}")]
    TimedOut(Duration),
    #[error("the TLS handshake was aborted: more than {0} handshakes are pending, or file descriptors are exhausted")]
    Evicted(usize),
}

fn describe_io_error(error: &std::io::Error) -> String {
    match error.get_ref().and_then(|source| source.downcast_ref()) {
        Some(tls_error) => describe_tls_error(tls_error),
        None => error.to_string(),
    }
}

/// `evicted` completes if the accept loop aborts the handshake. Futures that run once are boxed, which keeps the state
/// of an open connection small.
pub async fn serve_connection(
    listener: Arc<Listener>,
    stream: std::net::TcpStream,
    address: SocketAddr,
    evicted: oneshot::Receiver<()>,
) {
    let Ok(stream) = stream.set_nodelay(true).and_then(|()| TcpStream::from_std(stream)) else { return };
    let stats = Arc::<ConnectionStats>::default();
    let tls = Arc::clone(&listener.tls.load().get());
    let socket = TrackedSocket { stream, stats: stats.clone() };
    let Some(mut stream) = Box::pin(accept_tls(&listener, &tls, socket, address, evicted)).await else { return };
    let session = stream.get_ref().1;
    let Some(chain) = session.peer_certificates().map(<[_]>::to_vec) else { return };
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    let Some(peer) = parse_peer(&chain, address).map(Arc::new) else { return };
    let acquire = Box::pin(listener.connection_limiter.acquire_permit(&peer.thumbprint, Instant::now()));
    let (permit, _queue_slot) = match acquire.await {
        AcquireResult::Acquired(permit) => (Some(permit), None),
        AcquireResult::TimedOut(queue_slot) => (None, Some(queue_slot)),
        AcquireResult::QueueFull => return,
    };

    let shutdown_guard = listener.shutdown_tracker.subscribe();
    let has_permit = permit.is_some();
    let service = service_fn(|request| {
        let guard = RequestGuard::new(&stats);
        let response = if has_permit {
            Either::Left(listener.api.handle_request(peer.clone(), request))
        } else {
            Either::Right(Box::pin(refuse_as_overloaded(listener.clone(), peer.clone())))
        };
        response.map(|response| Ok::<_, Infallible>(guard.attach_to(response)))
    });
    let mut monitor = ConnectionMonitor::new(&listener, &stats, &peer, chain, tls, permit, is_http2);
    let io = TokioIo::new(&mut *stream);
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(HTTP2_PING_INTERVAL);
        builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEADER_BYTES as u32);
        let connection = Box::pin(builder.serve_connection(io, service));
        monitor.drive_connection(connection, http2::Connection::graceful_shutdown).await;
    } else {
        let mut builder = http1::Builder::new();
        builder.header_read_timeout(None).max_buf_size(MAX_HEADER_BYTES).keep_alive(has_permit);
        let connection = Box::pin(builder.serve_connection(io, service));
        monitor.drive_connection(connection, http1::Connection::graceful_shutdown).await;
    }
    drop((monitor, shutdown_guard));
    Box::pin(close_gracefully(stream.into_inner().0.stream)).await;
}

/// Runs the TLS handshake on `socket`. On a failure, it writes the audit record and returns `None`.
async fn accept_tls(
    listener: &Listener,
    tls: &Tls,
    socket: TrackedSocket,
    address: SocketAddr,
    mut evicted: oneshot::Receiver<()>,
) -> Option<Box<TlsStream<TrackedSocket>>> {
    let stats = socket.stats.clone();
    let handshake_timeout = listener.limits.handshake_timeout;
    let handshake = TlsAcceptor::from(tls.config.clone()).accept(socket).into_fallible();
    let (error, socket) = tokio::select! {
        result = timeout(handshake_timeout, handshake) => match result {
            Ok(Ok(stream)) => return Some(Box::new(stream)),
            Ok(Err((error, socket))) => (HandshakeError::Failed(error), Some(socket)),
            Err(_) => (HandshakeError::TimedOut(handshake_timeout), None),
        },
        _ = &mut evicted => (HandshakeError::Evicted(listener.max_handshakes), None),
    };
    // A TCP health check sends no bytes, and is not recorded as a failed authentication.
    if stats.has_received_bytes.load(Relaxed) {
        listener.handshake_audit.record_handshake_failure(address, error.to_string()).await;
    }
    if let Some(socket) = socket {
        futures_util::future::select(Box::pin(close_gracefully(socket.stream)), evicted).await;
    }
    None
}

async fn refuse_as_overloaded(listener: Arc<Listener>, peer: Arc<Peer>) -> axum::response::Response {
    let refusal =
        ErrorType::Overloaded.to_error("callward is overloaded.").with_reason("the connections limit is reached");
    listener.api.reject_request(Some(peer), refusal).await
}

/// Discards the remaining input first. Closing with unread bytes sends a TCP reset, and the client could lose the last
/// response.
async fn close_gracefully(mut stream: TcpStream) {
    let _ = stream.shutdown().await;
    let _ = timeout(LINGER_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}
