//! This replica's state for one upstream. It outlives a policy reload, and none of it grants access.

use std::sync::Arc;

use quick_cache::sync::Cache;

use super::request::GuardedTransport;
use super::sealed_ids::Target;
use crate::catalog::{Catalog, Tool, ToolDefinition, ToolError};
use crate::types::{Caller, RequestError};
use crate::upstream::mcp_client::McpClient;
use crate::upstream::{CatalogCache, InFlightRequests, LoadError, Upstream};

const TASK_CACHE_CAPACITY: usize = 50_000;

pub struct UpstreamState {
    server_name: Arc<str>,
    pub(super) transport: GuardedTransport,
    pub(super) client: Arc<McpClient>,
    pub(super) catalog_cache: Arc<CatalogCache>,
    pub(super) in_flight: InFlightRequests,
    /// The target of the call that created each task, for messages that name only a task ID.
    pub(super) task_targets: Cache<[u8; 32], Target>,
}

impl UpstreamState {
    pub fn new(server_name: Arc<str>, upstream: Arc<dyn Upstream>, client: McpClient) -> Self {
        let client = Arc::new(client);
        Self {
            catalog_cache: Arc::new(CatalogCache::new(server_name.clone(), upstream.clone(), client.clone())),
            transport: GuardedTransport::new(upstream),
            in_flight: InFlightRequests::default(),
            task_targets: Cache::new(TASK_CACHE_CAPACITY),
            server_name,
            client,
        }
    }

    /// Expires idle state and reloads changed files. Call it about once a second.
    pub fn maintain(&self) -> Result<(), LoadError> {
        self.in_flight.remove_expired();
        self.client.close_idle_sessions();
        self.transport.maintain()
    }

    /// Ends callward's own sessions, then the upstream's processes.
    pub async fn close(&self) {
        self.catalog_cache.stop_watching();
        self.client.close().await;
        self.transport.close().await;
    }

    /// Whether `name`, the `tool` of a `/call` request, identifies this server.
    pub fn has_name(&self, name: &str) -> bool {
        name == &*self.server_name || self.transport.has_alias(name)
    }

    /// Reads the upstream's tools, bypassing the cache.
    pub async fn read_catalog(&self, caller: Option<Arc<Caller>>) -> Result<Catalog, RequestError> {
        self.catalog_cache.read_catalog(caller).await
    }

    /// Compiles the schemas of the tool `name`, and logs a compilation error once.
    pub(super) fn compile_tool<'a>(
        &self,
        name: &str,
        definition: &'a ToolDefinition,
    ) -> Result<&'a Tool, &'a ToolError> {
        definition
            .compile_tool(|error| tracing::warn!("{}: the tool {name} is hidden, since {error}", self.server_name))
    }
}
