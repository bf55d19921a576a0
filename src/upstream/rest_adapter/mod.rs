//! The `invoke`, `call` and `rest` upstream kinds: a stateless MCP server in front of a backend that does not implement
//! MCP.
//!
//! `spec_cache` holds the tools that the specs describe, `protocol` implements the MCP methods, `backend` converts a
//! call to an HTTP request, and `tool_result` converts the response to a tool result.

mod backend;
mod backend_response;
pub mod diagnostic;
mod protocol;
pub mod rest;
mod schemas;
mod sources;
mod spec;
mod spec_cache;
mod tool_result;
mod toolset;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use http::StatusCode;

pub use diagnostic::SpecDiagnostic;
pub use sources::{SpecLoadError, list_spec_files};

use super::http_transport::{HttpTransport, HttpTransportSettings};
use super::{LoadError, Upstream, UpstreamAction, UpstreamCapabilities, UpstreamReply, UpstreamRequest};
use crate::catalog::Catalog;
use crate::net::Destination;
use crate::types::RequestError;
use spec_cache::SpecCache;
use toolset::Toolset;

#[derive(Clone, PartialEq)]
pub enum BackendKind {
    Invoke,
    Call,
    /// Holds the unparsed `routes` mapping of the configuration.
    Rest(serde_json::Value),
}

#[derive(Clone, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a configuration has only a few")]
pub enum SpecSource {
    /// A file or a directory.
    Path(PathBuf),
    Url(Destination),
}

#[derive(Clone, PartialEq)]
pub struct RestAdapterSettings {
    pub remote: HttpTransportSettings,
    pub dialect: BackendKind,
    pub specs: Vec<SpecSource>,
    /// The directory in which fetched specs are cached for the next start.
    pub cache_dir: PathBuf,
}

impl RestAdapterSettings {
    /// Validates the specs and routes without network access. Returns `None` if a spec URL has no cached copy.
    pub fn check(&self) -> Result<Option<Catalog>, Vec<SpecDiagnostic>> {
        Ok(Toolset::load(self, &sources::read_cache(self))?.map(|toolset| toolset.catalog()))
    }
}

pub struct RestAdapter {
    remote: HttpTransport,
    spec_cache: Arc<SpecCache>,
}

impl RestAdapter {
    /// Does not require a Tokio runtime or network access.
    pub fn new(settings: RestAdapterSettings) -> Result<Self, LoadError> {
        Ok(Self {
            remote: HttpTransport::new(settings.remote.clone())?,
            spec_cache: Arc::new(SpecCache::new(settings).map_err(|error| LoadError::Specs(vec![error]))?),
        })
    }
}

#[async_trait]
impl Upstream for RestAdapter {
    async fn send(&self, upstream_request: &UpstreamRequest) -> Result<UpstreamReply, RequestError> {
        match &upstream_request.action {
            UpstreamAction::Post(payload) => self.handle_message(payload, upstream_request).await,
            UpstreamAction::Listen | UpstreamAction::EndSession => {
                Ok(UpstreamReply::from_status(StatusCode::METHOD_NOT_ALLOWED))
            }
        }
    }

    fn maintain(&self) -> Result<(), LoadError> {
        match (self.remote.maintain(), self.spec_cache.maintain()) {
            // Each error is returned only once, so both must be included.
            (Err(first), Err(second)) => Err(LoadError::Both(Box::new(first), Box::new(second))),
            (first, second) => first.and(second),
        }
    }

    /// The tools come from the specs, so listing them requires no caller credentials.
    fn capabilities(&self) -> UpstreamCapabilities {
        UpstreamCapabilities { operator_schemas: true, ..UpstreamCapabilities::default() }
    }

    fn has_alias(&self, name: &str) -> bool {
        self.spec_cache.current().is_some_and(|toolset| toolset.has_alias(name))
    }

    fn tools_revision(&self) -> u64 {
        self.spec_cache.revision()
    }
}
