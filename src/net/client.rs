//! An HTTP/1.1 client for one destination, with a pool of connections for each worker thread.

use std::error::Error as _;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{HOST, InvalidHeaderValue, USER_AGENT};
use http::{HeaderValue, Request, Response, Uri};
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;
use hyper::body::Incoming;
use parking_lot::Mutex;
use url::{Position, Url};

use super::connector::{ConnectError, Connector, Destination, Sender};
use super::{BodyError, MemoryBudget, TlsError, get_thread_index, read_body};
use crate::types::format_error_chain;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Shorter than the keep-alive timeout of common servers (2 s or more), so that a server does not close a connection
/// while a request is being written to it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

const POOL_COUNT: usize = 32;

const DEFAULT_USER_AGENT: HeaderValue = HeaderValue::from_static(concat!("callward/", env!("CARGO_PKG_VERSION")));

/// Idle connections and the time at which each became idle, oldest first.
type Pool = Arc<Mutex<Vec<(Sender, Instant)>>>;

/// A failure to create an [`HttpClient`].
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    InvalidHost(#[from] InvalidHeaderValue),
    #[error("the URL's path is not valid")]
    InvalidPath,
    #[error(transparent)]
    Tls(#[from] TlsError),
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("cannot connect to {host}: {cause}")]
    Connect { host: String, cause: ConnectError },
    #[error("{}", format_error_chain(.0))]
    Http(hyper::Error),
    #[error("{0}")]
    Body(BodyError),
    #[error("the request timed out after {0:?}")]
    Timeout(Duration),
}

pub struct HttpClient {
    connector: Connector,
    host: HeaderValue,
    target: Uri,
    pools: [Pool; POOL_COUNT],
}

impl HttpClient {
    pub fn new(destination: Destination) -> Result<Self, ClientError> {
        let url = &destination.url;
        let host = HeaderValue::try_from(&url[Position::BeforeHost..Position::AfterPort])?;
        let target = url[Position::BeforePath..Position::AfterQuery].parse().map_err(|_| ClientError::InvalidPath)?;
        Ok(Self { connector: Connector::new(destination)?, host, target, pools: Default::default() })
    }

    pub fn url(&self) -> &Url {
        &self.connector.destination.url
    }

    /// Builds a request for the path and query of the destination's URL.
    pub fn build_request(&self, method: http::Method, body: Bytes) -> Request<Bytes> {
        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() = self.target.clone();
        request
    }

    /// Closes expired idle connections and reloads changed certificates. It must be called about once a second.
    pub fn maintain(&self) -> Result<(), TlsError> {
        for pool in &self.pools {
            pool.lock().retain(|(_, idle_since)| idle_since.elapsed() < IDLE_TIMEOUT);
        }
        match &self.connector.tls {
            Some(tls) => tls.refresh(),
            None => Ok(()),
        }
    }

    /// Sends `request` at most once. `sent` is true whenever the server may have received it, including when this
    /// future is dropped.
    pub async fn send(&self, request: Request<Bytes>, sent: &AtomicBool) -> Result<Response<ResponseBody>, SendError> {
        let mut request = request.map(Full::new);
        request.headers_mut().entry(HOST).or_insert_with(|| self.host.clone());
        request.headers_mut().entry(USER_AGENT).or_insert(DEFAULT_USER_AGENT);
        #[expect(clippy::indexing_slicing, reason = "the index is a remainder of the length")]
        let pool = self.pools[get_thread_index() % POOL_COUNT].clone();
        loop {
            let (mut sender, is_reused) = match take_idle_connection(&pool) {
                Some(sender) => (sender, true),
                None => (Box::pin(self.connect()).await?, false),
            };
            sent.store(true, Relaxed);
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => return Ok(response.map(|body| ResponseBody::new(body, sender, pool))),
                Err(error) => error,
            };
            // hyper returns the request only if it has written no byte of it.
            let unsent = error.take_message();
            let is_handshake_failure = !is_reused && is_client_certificate_alert(error.error());
            sent.store(unsent.is_none() && !is_handshake_failure, Relaxed);
            match unsent {
                Some(unsent) if is_reused => request = unsent,
                _ => return Err(SendError::Http(error.into_error())),
            }
        }
    }

    /// Sends `request` and reads a response of up to `max_bytes`, which does not count against the memory limit.
    pub async fn fetch(
        &self,
        request: Request<Bytes>,
        max_bytes: usize,
        timeout: Duration,
    ) -> Result<Response<Bytes>, SendError> {
        let sent = AtomicBool::new(false);
        let exchange = async {
            let (head, body) = self.send(request, &sent).await?.into_parts();
            let body = read_body(body, max_bytes, &MemoryBudget::unlimited()).await.map_err(SendError::Body)?;
            Ok(Response::from_parts(head, body))
        };
        tokio::time::timeout(timeout, exchange).await.map_err(|_| SendError::Timeout(timeout))?
    }

    async fn connect(&self) -> Result<Sender, SendError> {
        let cause = match tokio::time::timeout(CONNECT_TIMEOUT, self.connector.open_connection()).await {
            Ok(Ok(sender)) => return Ok(sender),
            Ok(Err(error)) => error,
            Err(_) => ConnectError::Timeout(CONNECT_TIMEOUT),
        };
        Err(SendError::Connect { host: self.url()[Position::BeforeHost..Position::AfterPort].to_owned(), cause })
    }
}

/// In TLS 1.3 the client sends its request before the server has verified the client certificate. These alerts fail the
/// handshake, so a server that sends one has not read the request.
fn is_client_certificate_alert(error: &hyper::Error) -> bool {
    use rustls::AlertDescription::*;
    let tls_error = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref());
    matches!(
        tls_error,
        Some(rustls::Error::AlertReceived(
            CertificateRequired
                | BadCertificate
                | UnsupportedCertificate
                | CertificateRevoked
                | CertificateExpired
                | CertificateUnknown
                | UnknownCA
                | DecryptError
        ))
    )
}

/// Removes the most recently used connection from `pool`. If it has expired, so have all older ones.
fn take_idle_connection(pool: &Pool) -> Option<Sender> {
    let mut idle = pool.lock();
    let newest_index = idle.iter().rposition(|(sender, _)| sender.is_ready() || sender.is_closed())?;
    let (sender, idle_since) = idle.remove(newest_index);
    if idle_since.elapsed() >= IDLE_TIMEOUT {
        idle.drain(..newest_index);
        return None;
    }
    Some(sender)
}

/// A response body. Reading it to the end returns its connection to the pool, and dropping it earlier closes the
/// connection.
pub struct ResponseBody {
    body: Incoming,
    connection: Option<(Sender, Pool)>,
}

impl ResponseBody {
    fn new(body: Incoming, sender: Sender, pool: Pool) -> Self {
        let mut body = Self { body, connection: Some((sender, pool)) };
        if body.is_end_stream() {
            body.release_connection();
        }
        body
    }

    fn release_connection(&mut self) {
        if let Some((sender, pool)) = self.connection.take() {
            pool.lock().push((sender, Instant::now()));
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if frame.is_none() || self.body.is_end_stream() {
            self.release_connection();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
