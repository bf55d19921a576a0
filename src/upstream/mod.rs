//! The tool servers. Every kind of upstream presents the interface of an MCP server on Streamable HTTP.

mod catalog_cache;
pub mod credentials;
pub mod http_transport;
mod in_flight;
mod load_error;
pub mod mcp;
pub mod mcp_client;
mod message;
pub mod rest_adapter;
mod shown_tools;
pub mod stdio;
pub mod token_exchange;

use async_trait::async_trait;

pub use catalog_cache::{CatalogCache, Lookup};
pub use in_flight::{InFlightGuard, InFlightRequests, SessionScope};
pub use load_error::LoadError;
pub use message::{
    Events, Payload, ReplyBody, ReplyLimits, SessionState, UpstreamAction, UpstreamReply, UpstreamRequest,
    build_status_error, get_status_hint, infer_executed_from_status, timeout_error, upstream_error,
};

use crate::protocol::mcp::ProtocolMode;
use crate::types::RequestError;

#[async_trait]
pub trait Upstream: Send + Sync {
    /// Sends `upstream_request` at most once. In an error, `executed` says whether it may have arrived.
    async fn send(&self, upstream_request: &UpstreamRequest) -> Result<UpstreamReply, RequestError>;

    /// Reloads changed files and releases idle resources. It is called about once a second, on a Tokio runtime.
    /// An error is logged and counted as a failed reload.
    fn maintain(&self) -> Result<(), LoadError>;

    /// Ends the child processes and sessions that would outlive this process.
    async fn close(&self) {}

    fn capabilities(&self) -> UpstreamCapabilities {
        UpstreamCapabilities::default()
    }

    /// Whether a spec of this server has `name`, the `tool` of a `/call` request, as its name or alias.
    fn has_alias(&self, _name: &str) -> bool {
        false
    }

    /// A counter that the upstream increments when it detects that its tools have changed.
    fn tools_revision(&self) -> u64 {
        0
    }
}

/// The properties of an upstream that callward's own client and the catalog cache depend on.
#[derive(Clone, Copy)]
pub struct UpstreamCapabilities {
    /// The protocol mode to try first.
    pub preferred_mode: ProtocolMode,
    /// The operator wrote the schemas, so their `format` is asserted.
    pub operator_schemas: bool,
    /// It accepts only users' own credentials, so it has no common catalog.
    pub requires_caller: bool,
    /// It is told who is calling, so it may list different tools to each user.
    pub knows_user: bool,
}

impl Default for UpstreamCapabilities {
    fn default() -> Self {
        Self {
            preferred_mode: ProtocolMode::Stateless,
            operator_schemas: false,
            requires_caller: false,
            knows_user: false,
        }
    }
}
