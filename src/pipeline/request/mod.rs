//! The stages that a request passes, one in each file. [`crate::pipeline`] lists them in order.

mod authorize;
mod idempotency;
mod mcp_headers;
mod parse;
mod permit;
mod rate_limit;
mod upstream_request;
mod validate;

use http::HeaderMap;

pub(super) use authorize::authorize_request;
pub(super) use idempotency::{IdempotencyLock, IdempotencyStatus, Outcome, ReleaseGuard, Repeat, check_idempotency};
pub(super) use parse::{ParsedRequest, parse_request};
pub(super) use permit::{GuardedTransport, Permit};
pub(super) use rate_limit::check_rate_limit;
pub(super) use validate::{ValidatedRequest, validate_request};

use crate::protocol::json::Document;

pub struct Request {
    pub input: Input,
    /// The caller's headers. Only those that MCP defines reach the upstream.
    pub headers: HeaderMap,
    /// False for a REST caller, for whom callward's own client negotiates the revision and keeps the session.
    pub is_mcp_client: bool,
}

pub enum Input {
    Message(Document),
    /// A GET, which opens the session's listening stream or resumes a stream.
    Listen,
    /// A DELETE.
    EndSession,
}
