//! The request to an upstream, its reply, and the errors that replace a reply.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{HeaderMap, HeaderValue, StatusCode};

use crate::net::MemoryBudget;
use crate::protocol::mcp::{Method, ProtocolMode};
use crate::protocol::sse::Event;
use crate::types::{Caller, ErrorType, Executed, RequestError};

pub struct UpstreamRequest {
    pub action: UpstreamAction,
    pub session_state: SessionState,
    /// The headers for the upstream: those of MCP except the session ID, `X-Request-Id`,
    /// `traceparent` and `Idempotency-Key`.
    pub headers: HeaderMap,
    /// `None` for callward's own request, such as one for the common catalog.
    pub caller: Option<Arc<Caller>>,
    pub memory_budget: MemoryBudget,
    /// The upstream sets this once the message may have arrived.
    pub sent: AtomicBool,
}

#[derive(Clone)]
pub enum UpstreamAction {
    Post(Payload),
    /// Open the session's listening stream, or resume one by `Last-Event-ID`.
    Listen,
    EndSession,
}

/// One valid JSON-RPC message.
#[derive(Clone)]
pub struct Payload {
    /// `None` for a response.
    pub method: Option<Method>,
    pub body: Bytes,
}

#[derive(Clone, PartialEq, Eq)]
pub enum SessionState {
    Stateless,
    /// With the upstream's own session ID, once it has given one.
    Stateful(Option<HeaderValue>),
    /// A REST caller: callward's own client replaces this with one of the other two before the request is sent.
    ProxyOwned,
}

impl SessionState {
    pub fn protocol_mode(&self) -> ProtocolMode {
        if *self == Self::Stateless { ProtocolMode::Stateless } else { ProtocolMode::Stateful }
    }

    pub fn session(&self) -> Option<&HeaderValue> {
        if let Self::Stateful(session) = self { session.as_ref() } else { None }
    }
}

impl UpstreamRequest {
    pub fn new(
        verb: UpstreamAction,
        session_state: SessionState,
        caller: Option<Arc<Caller>>,
        memory_budget: MemoryBudget,
    ) -> Self {
        Self {
            action: verb,
            session_state,
            headers: HeaderMap::new(),
            caller,
            memory_budget,
            sent: AtomicBool::new(false),
        }
    }

    /// Whether the tool may have run, while there is no response.
    pub fn executed(&self) -> Executed {
        if self.sent.load(Relaxed) { Executed::Unknown } else { Executed::No }
    }
}

/// An error ends the stream. Dropping the stream before the final response cancels the request.
pub type Events = BoxStream<'static, Result<Event, RequestError>>;

/// A reply that is not yet parsed or scanned.
pub struct UpstreamReply {
    pub status: StatusCode,
    /// The session that this reply opens.
    pub session: Option<HeaderValue>,
    pub body: ReplyBody,
    /// The credentials that went with the request. They must not reach the caller.
    pub credentials: Option<Arc<[String]>>,
    /// The status of the back end behind a translated upstream, for the audit record.
    pub backend_status: Option<StatusCode>,
}

pub enum ReplyBody {
    Empty,
    /// A body that is expected to be one JSON-RPC message.
    Buffered(Bytes),
    Events(Events),
}

impl UpstreamReply {
    pub fn new(status: StatusCode, body: ReplyBody) -> Self {
        Self { status, session: None, body, credentials: None, backend_status: None }
    }

    pub fn from_json(status: StatusCode, message: Bytes) -> Self {
        Self::new(status, ReplyBody::Buffered(message))
    }

    pub fn from_status(status: StatusCode) -> Self {
        Self::new(status, ReplyBody::Empty)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReplyLimits {
    pub response_bytes: usize,
    pub json_depth: usize,
}

/// Infers from `status` alone whether the tool ran. `Executed::No` frees an idempotency key, so it is returned only
/// for a status with which a server rejects a request before its handler runs.
pub fn infer_executed_from_status(status: StatusCode) -> Executed {
    match status.as_u16() {
        301 | 307 | 308 | 401 | 403..=407 | 411 | 413..=415 | 421 | 429 | 431 => Executed::No,
        _ => Executed::Unknown,
    }
}

/// Returns what the operator has to change, if `status` indicates a configuration error.
pub fn get_status_hint(status: StatusCode) -> Option<&'static str> {
    match status.as_u16() {
        300..=399 => {
            Some("no redirect is followed; set upstream.url to the final address, with or without its last slash")
        }
        401 | 403 | 407 => Some("it requires other credentials; see upstream.headers, tls and token_exchange"),
        421 => Some("it does not accept the host name in upstream.url"),
        _ => None,
    }
}

/// The `upstream_error` for an unsuccessful `status`. Its message says whether to retry.
pub fn build_status_error(status: StatusCode, reason: String) -> RequestError {
    let mut error = upstream_error(infer_executed_from_status(status), reason).with_upstream_status(status.as_u16());
    if status == StatusCode::TOO_MANY_REQUESTS {
        error.message = "The tool server has too many requests. Try again later.".into();
    } else if error.executed == Executed::No {
        error.message = "The tool server rejected the request. Sending it again is unlikely to help.".into();
    }
    error
}

/// An `upstream_error`. `reason` goes to the audit log, masked, and never to the caller.
pub fn upstream_error(executed: Executed, reason: impl Into<String>) -> RequestError {
    let message = match executed {
        Executed::No => "The tool server is not available.",
        _ => "The tool server gave no usable answer.",
    };
    ErrorType::UpstreamError.to_error(message).with_executed(executed).with_reason(reason)
}

/// The `timeout` error for a request that got no response within `timeout`.
pub fn timeout_error(timeout: Duration) -> RequestError {
    let message = format!("The tool server gave no answer within {}.", humantime::format_duration(timeout));
    ErrorType::Timeout
        .to_error(message)
        .with_details(|details| details.timeout_reason = Some("tool_call_timeout".to_owned()))
}
