//! Routes a request to the primary that has its key. A request is resent only after a server has replied that it did
//! not run it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use redis::Value;
use tokio::time::{Instant, timeout_at};

use super::cluster::{self, ALL_SLOTS, SlotRange};
use super::connection::{Address, ConnectOptions, Connection};
use super::durability::{FailoverSource, confirm_writes};
use super::error::{NodeError, TopologyError};
use super::node::{Node, RETRY_BACKOFF};
use super::request::Request;
use super::sentinel::Sentinels;
use crate::store::StoreError;

/// This allows for consecutive `MOVED`, `ASK` and `NOSCRIPT` replies, with a margin.
const MAX_ATTEMPTS: usize = 6;
/// The minimum time between two log lines about unconfirmed writes.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct RouterConfig {
    pub source: TopologySource,
    /// The options for the servers that hold data.
    pub options: ConnectOptions,
}

/// The source of the primaries' addresses.
pub enum TopologySource {
    Static(Address),
    Sentinel(Sentinels),
    Cluster { seeds: Vec<Address> },
}

pub struct Router {
    source: TopologySource,
    options: ConnectOptions,
    /// The primaries, ordered by slot.
    primaries: ArcSwap<Vec<(SlotRange, Arc<Node>)>>,
    nodes: Mutex<BTreeMap<Address, Arc<Node>>>,
    /// This is locked during a topology refresh, so that only one runs at a time.
    last_refresh: Arc<tokio::sync::Mutex<Option<Refresh>>>,
    last_log_time: Mutex<Option<Instant>>,
}

/// A reply, with the node and connection that it came from.
struct Response {
    reply: Value,
    node: Arc<Node>,
    connection: Arc<Connection>,
}

/// A completed topology refresh.
struct Refresh {
    end_time: Instant,
    result: Result<(), StoreError>,
}

impl Router {
    pub fn new(RouterConfig { source, options }: RouterConfig) -> Self {
        Self {
            source,
            options,
            primaries: ArcSwap::default(),
            nodes: Mutex::default(),
            last_refresh: Arc::default(),
            last_log_time: Mutex::default(),
        }
    }

    pub async fn send_request(self: &Arc<Self>, request: &Request) -> Result<Value, StoreError> {
        Ok(self.route_request(request).await?.reply)
    }

    /// Sends a call of `swap.lua`, and fails if it wrote a value that Redis may lose. The write is not reverted.
    pub async fn send_durable_swap(self: &Arc<Self>, mut request: Request) -> Result<Value, StoreError> {
        request.is_durable = true;
        let Response { reply, node, connection } = self.route_request(&request).await?;
        if reply != Value::Int(1) {
            return Ok(reply);
        }
        let failover_source = match &self.source {
            TopologySource::Static(_) => FailoverSource::External,
            TopologySource::Sentinel(sentinels) => FailoverSource::Sentinel(sentinels),
            TopologySource::Cluster { .. } => FailoverSource::Cluster,
        };
        if let Err(cause) = confirm_writes(&connection, failover_source).await {
            self.spawn_topology_refresh();
            let error = node.build_error(NodeError::Durability(cause));
            self.log_unconfirmed_write(&error);
            return Err(error);
        }
        Ok(reply)
    }

    pub fn run_maintenance(self: &Arc<Self>) {
        if let Some(tls) = &self.options.tls
            && let Err(error) = tls.refresh()
        {
            tracing::warn!(%error, "the changed TLS files for Redis cannot be loaded; the previous ones remain in use");
        }
        for node in self.nodes.lock().values() {
            node.close_idle_connections();
        }
        if let TopologySource::Sentinel(sentinels) = &self.source {
            sentinels.close_idle_connections();
            // A replaced primary may keep accepting writes, which are later lost, without returning any error.
            self.spawn_topology_refresh();
        }
    }

    fn log_unconfirmed_write(&self, error: &StoreError) {
        let mut last_log_time = self.last_log_time.lock();
        if last_log_time.is_none_or(|time| time.elapsed() >= LOG_INTERVAL) {
            *last_log_time = Some(Instant::now());
            tracing::error!("calls with an idempotency key are refused: {error}");
        }
    }

    async fn route_request(self: &Arc<Self>, request: &Request) -> Result<Response, StoreError> {
        let deadline = Instant::now() + request.timeout();
        let node = match self.get_cached_primary(&request.key) {
            Some(node) => node,
            None => Box::pin(self.discover_primary(&request.key, deadline)).await?,
        };
        let result = self.send_with_redirections(request, node, deadline).await;
        if result.is_err() {
            self.spawn_topology_refresh();
        }
        result
    }

    /// Sends `request` to `node`, and resends it after a `MOVED`, `ASK` or `NOSCRIPT` reply.
    async fn send_with_redirections(
        self: &Arc<Self>,
        request: &Request,
        mut node: Arc<Node>,
        deadline: Instant,
    ) -> Result<Response, StoreError> {
        let mut eval_command = None;
        let mut is_asking = false;
        for _ in 0..MAX_ATTEMPTS {
            let command = eval_command.as_ref().unwrap_or(&request.command);
            let error = match node.send_command(request.connection_class(), command, is_asking, deadline).await? {
                (Value::ServerError(error), _) => error,
                (reply, connection) => return Ok(Response { reply, node, connection }),
            };
            match error.code() {
                "NOSCRIPT" => eval_command = request.to_eval_command(),
                "MOVED" | "ASK" if self.is_cluster() => {
                    let Some(target) = cluster::parse_redirection(&error, &node.address) else {
                        return Err(node.build_error(NodeError::Server(error)));
                    };
                    node = self.get_or_create_node(target);
                    is_asking = error.code() == "ASK";
                    if !is_asking {
                        self.spawn_topology_refresh();
                    }
                }
                "MOVED" | "ASK" => return Err(node.build_error(NodeError::UnexpectedRedirection)),
                _ => return Err(node.build_error(NodeError::Server(error))),
            }
        }
        Err(node.build_error(NodeError::TooManyRedirections { attempt_count: MAX_ATTEMPTS }))
    }

    fn is_cluster(&self) -> bool {
        matches!(self.source, TopologySource::Cluster { .. })
    }

    fn get_cached_primary(&self, key: &[u8]) -> Option<Arc<Node>> {
        let slot = if self.is_cluster() { cluster::compute_slot(key) } else { 0 };
        let primaries = self.primaries.load();
        match primaries.get(primaries.partition_point(|(slots, _)| *slots.end() < slot)) {
            Some((slots, node)) if slots.contains(&slot) => Some(Arc::clone(node)),
            _ => None,
        }
    }

    /// Waits until `deadline` for a topology refresh, and returns the primary for `key`.
    async fn discover_primary(self: &Arc<Self>, key: &[u8], deadline: Instant) -> Result<Arc<Node>, StoreError> {
        self.spawn_topology_refresh();
        let last_refresh = timeout_at(deadline, self.last_refresh.lock()).await;
        if let Some(node) = self.get_cached_primary(key) {
            return Ok(node);
        }
        match last_refresh.as_deref() {
            Ok(Some(Refresh { result: Err(error), .. })) => Err(error.clone()),
            Ok(_) => Err(TopologyError::UnassignedSlot.into()),
            Err(_) => Err(TopologyError::LookupTimeout.into()),
        }
    }

    fn get_or_create_node(&self, address: Address) -> Arc<Node> {
        let create_node = |address: &Address| Arc::new(Node::new(address.clone(), self.options.clone()));
        Arc::clone(self.nodes.lock().entry(address).or_insert_with_key(create_node))
    }

    /// Starts a topology refresh, unless one is running or ended less than [`RETRY_BACKOFF`] ago.
    fn spawn_topology_refresh(self: &Arc<Self>) {
        let Ok(mut last_refresh) = Arc::clone(&self.last_refresh).try_lock_owned() else { return };
        if last_refresh.as_ref().is_some_and(|refresh| refresh.end_time.elapsed() < RETRY_BACKOFF) {
            return;
        }
        let router = Arc::clone(self);
        tokio::spawn(async move {
            let result = router.refresh_topology().await;
            *last_refresh = Some(Refresh { end_time: Instant::now(), result });
        });
    }

    /// Replaces `self.primaries`. An error leaves them unchanged, because they may be healthy while the sentinels are not.
    async fn refresh_topology(&self) -> Result<(), StoreError> {
        let mut addresses = match &self.source {
            TopologySource::Static(address) => vec![(ALL_SLOTS, address.clone())],
            TopologySource::Sentinel(sentinels) => vec![(ALL_SLOTS, sentinels.query_primary().await?)],
            TopologySource::Cluster { seeds } => cluster::query_primaries(&self.list_cluster_nodes(seeds)).await?,
        };
        addresses.sort_by_key(|(slots, _)| *slots.start());
        self.nodes.lock().retain(|known_address, _| addresses.iter().any(|(_, address)| address == known_address));
        let primaries = addresses.into_iter().map(|(slots, address)| (slots, self.get_or_create_node(address)));
        self.primaries.store(Arc::new(primaries.collect()));
        Ok(())
    }

    /// Returns `seeds` and the known nodes in random order, so that an unresponsive or stale node is not always first.
    fn list_cluster_nodes(&self, seeds: &[Address]) -> Vec<Arc<Node>> {
        for seed in seeds {
            self.get_or_create_node(seed.clone());
        }
        let mut nodes: Vec<_> = self.nodes.lock().values().cloned().collect();
        nodes.shuffle(&mut rand::rng());
        nodes
    }
}
