//! Caches the upstream's tool definitions, so that a call is validated against the schema that its caller is shown.
//!
//! The common catalog is read with no user. An upstream that knows who is calling is also read once for each user,
//! and again every minute for a user whose catalog differs from the common one.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::shown_tools::ShownTools;
use crate::catalog::{Catalog, SchemaOrigin, ToolDefinition};
use crate::crypto::sha256;
use crate::protocol::json::{Document, Node};
use crate::types::{Caller, ErrorType, Executed, RequestError};
use crate::upstream::mcp_client::{McpClient, Purpose};
use crate::upstream::{ReplyBody, Upstream, UpstreamCapabilities, UpstreamReply, timeout_error, upstream_error};

const SNAPSHOT_TTL: Duration = Duration::from_secs(60);
/// From this age a snapshot is refreshed in the background, so that calls to a busy server never wait for it.
const REFRESH_AGE: Duration = Duration::from_secs(45);
/// How long a user whose catalog equals the common one is assumed to keep it, unless the common one changes.
const MATCHING_USER_TTL: Duration = Duration::from_secs(3600);
/// The minimum time between two reads for unknown names.
const MIN_READ_INTERVAL: Duration = Duration::from_secs(1);
const MIN_WATCH_INTERVAL: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const DEFINITION_CACHE_CAPACITY: usize = 20_000;
const USER_CATALOG_CACHE_CAPACITY: usize = 2_000;
const MATCHING_USER_CACHE_CAPACITY: usize = 100_000;

type UserKey = [u8; 32];

pub struct CatalogCache {
    server_name: Arc<str>,
    upstream: Arc<dyn Upstream>,
    capabilities: UpstreamCapabilities,
    client: Arc<McpClient>,
    common_entry: Arc<CacheEntry>,
    user_entries: Cache<UserKey, Arc<CacheEntry>>,
    /// The users whose catalog equalled this common catalog, and when.
    matching_users: Cache<UserKey, (Weak<Catalog>, Instant)>,
    invalidation_count: AtomicU64,
    /// Each definition by its SHA-256, so that it is compiled once.
    definitions: Cache<[u8; 32], Arc<ToolDefinition>>,
    shown_tools: ShownTools,
    /// The task that listens for `list_changed`, and when it started.
    watcher: Mutex<Option<(JoinHandle<()>, Instant)>>,
}

pub enum Lookup {
    Found(Arc<ToolDefinition>),
    /// The catalog that lacks the tool.
    Missing(Arc<Catalog>),
}

#[derive(Default)]
struct CacheEntry {
    snapshot: ArcSwapOption<CatalogSnapshot>,
    /// Locked during a read. It holds the error of the last read, and its time.
    refresh_lock: Arc<tokio::sync::Mutex<Option<(RequestError, Instant)>>>,
    is_refreshing: AtomicBool,
}

struct CatalogSnapshot {
    catalog: Arc<Catalog>,
    started_at: Instant,
    revision: u64,
}

/// A cache entry, and the user for whom it is read. The common entry has none.
#[derive(Clone)]
struct Source {
    entry: Arc<CacheEntry>,
    caller: Option<Arc<Caller>>,
}

impl CatalogCache {
    pub fn new(server_name: Arc<str>, upstream: Arc<dyn Upstream>, client: Arc<McpClient>) -> Self {
        Self {
            capabilities: upstream.capabilities(),
            common_entry: Arc::default(),
            user_entries: Cache::new(USER_CATALOG_CACHE_CAPACITY),
            matching_users: Cache::new(MATCHING_USER_CACHE_CAPACITY),
            invalidation_count: AtomicU64::new(0),
            definitions: Cache::new(DEFINITION_CACHE_CAPACITY),
            shown_tools: ShownTools::new(DEFINITION_CACHE_CAPACITY),
            watcher: Mutex::default(),
            server_name,
            upstream,
            client,
        }
    }

    /// Marks every snapshot as stale.
    pub fn invalidate(&self) {
        self.invalidation_count.fetch_add(1, Relaxed);
    }

    /// Also forgets that the catalog of `caller` equalled the common one.
    pub fn invalidate_for_user(&self, caller: &Caller) {
        self.matching_users.remove(&caller.key);
        self.invalidate();
    }

    fn revision(&self) -> u64 {
        self.invalidation_count.load(Relaxed) + self.upstream.tools_revision()
    }

    fn is_current(&self, snapshot: &CatalogSnapshot) -> bool {
        snapshot.started_at.elapsed() < SNAPSHOT_TTL && snapshot.revision == self.revision()
    }

    /// Whether each user's definitions are laid over a common catalog.
    fn has_user_overlays(&self) -> bool {
        self.capabilities.knows_user && !self.capabilities.requires_caller
    }

    fn common_source(&self) -> Source {
        Source { entry: self.common_entry.clone(), caller: None }
    }

    /// The source of the catalog of `caller`.
    fn select_source(&self, caller: &Arc<Caller>) -> Source {
        if !self.capabilities.knows_user && !self.capabilities.requires_caller {
            return self.common_source();
        }
        if let Some((catalog, read_at)) = self.matching_users.get(&caller.key)
            && read_at.elapsed() < MATCHING_USER_TTL
            && let Some(common) = &*self.common_entry.snapshot.load()
            && catalog.as_ptr() == Arc::as_ptr(&common.catalog)
        {
            return self.common_source();
        }
        let Ok(entry) = self.user_entries.get_or_insert_with(&caller.key, || Ok::<_, Infallible>(Arc::default()));
        Source { entry, caller: Some(caller.clone()) }
    }

    fn find_tool(&self, snapshot: &CatalogSnapshot, name: &str, caller: &Caller) -> Option<Arc<ToolDefinition>> {
        self.shown_tools.select_definition(caller, name, snapshot.catalog.get(name))
    }

    /// Returns the definition of `name` that applies to `caller`. If no current snapshot has it, waits for a read for
    /// up to `timeout`.
    pub async fn get_tool(
        self: &Arc<Self>,
        name: &str,
        caller: &Arc<Caller>,
        timeout: Duration,
    ) -> Result<Lookup, RequestError> {
        match self.get_cached_tool(name, caller) {
            Some(tool) => Ok(Lookup::Found(tool)),
            None => Box::pin(self.fetch_tool(name, caller, timeout)).await,
        }
    }

    fn get_cached_tool(self: &Arc<Self>, name: &str, caller: &Arc<Caller>) -> Option<Arc<ToolDefinition>> {
        let source = self.select_source(caller);
        let snapshot = source.entry.snapshot.load();
        let snapshot = snapshot.as_ref().filter(|snapshot| self.is_current(snapshot))?;
        if snapshot.started_at.elapsed() > REFRESH_AGE {
            self.refresh_in_background(&source);
        }
        self.find_tool(snapshot, name, caller)
    }

    fn refresh_in_background(self: &Arc<Self>, source: &Source) {
        if source.entry.is_refreshing.swap(true, Relaxed) {
            return;
        }
        let cache = self.clone();
        let source = source.clone();
        tokio::spawn(async move {
            let mut last_error = source.entry.refresh_lock.lock().await;
            *last_error = cache.refresh_snapshot(&source).await.err().map(|error| (error, Instant::now()));
        });
    }

    /// Looks up `name` in a snapshot that has it, or else in one that is read after this call began.
    async fn fetch_tool(
        self: &Arc<Self>,
        name: &str,
        caller: &Arc<Caller>,
        timeout: Duration,
    ) -> Result<Lookup, RequestError> {
        let requested_at = Instant::now();
        let has_tool = |snapshot: &CatalogSnapshot| self.find_tool(snapshot, name, caller).is_some();
        let fetch = async {
            if !self.has_user_overlays() {
                return self.fetch_snapshot(self.select_source(caller), requested_at, timeout, has_tool).await;
            }
            // A user's catalog is built on the common one, so that one is made current first.
            self.fetch_snapshot(self.common_source(), requested_at, timeout, |_| true).await?;
            let snapshot = self.fetch_snapshot(self.select_source(caller), requested_at, timeout, |_| true).await?;
            if has_tool(&snapshot) {
                return Ok(snapshot);
            }
            let common = self.fetch_snapshot(self.common_source(), requested_at, timeout, has_tool).await?;
            self.matching_users.remove_if(&caller.key, |(_, read_at)| *read_at < common.started_at);
            self.fetch_snapshot(self.select_source(caller), common.started_at, timeout, has_tool).await
        };
        let Ok(outcome) = tokio::time::timeout(timeout, fetch).await else {
            return Err(timeout_error(timeout).with_reason("the upstream did not list its tools in time"));
        };
        let snapshot = outcome?;
        Ok(match self.find_tool(&snapshot, name, caller) {
            Some(tool) => Lookup::Found(tool),
            None => Lookup::Missing(snapshot.catalog.clone()),
        })
    }

    /// Returns the current snapshot of `source` if it `is_sufficient` or is newer than `requested_at`. Otherwise reads
    /// one, which concurrent callers share.
    async fn fetch_snapshot(
        self: &Arc<Self>,
        source: Source,
        requested_at: Instant,
        timeout: Duration,
        is_sufficient: impl Fn(&CatalogSnapshot) -> bool,
    ) -> Result<Arc<CatalogSnapshot>, RequestError> {
        let get_current = || source.entry.snapshot.load_full().filter(|snapshot| self.is_current(snapshot));
        if let Some(snapshot) = get_current().filter(|snapshot| is_sufficient(snapshot)) {
            return Ok(snapshot);
        }
        let mut last_error = source.entry.refresh_lock.clone().lock_owned().await;
        if let Some(snapshot) = get_current() {
            if snapshot.started_at >= requested_at || is_sufficient(&snapshot) {
                return Ok(snapshot);
            }
            tokio::time::sleep(MIN_READ_INTERVAL.min(timeout / 2).saturating_sub(snapshot.started_at.elapsed())).await;
        }
        if let Some((error, failed_at)) = &*last_error
            && *failed_at >= requested_at
        {
            return Err(error.clone());
        }
        // The read has its own task, so that a slow server's catalog still arrives after this caller has left.
        let cache = self.clone();
        let task = tokio::spawn(async move {
            let outcome = cache.refresh_snapshot(&source).await;
            *last_error = outcome.as_ref().err().map(|error| (error.clone(), Instant::now()));
            outcome
        });
        task.await.map_err(|_| ErrorType::InternalError.to_error("The list of tools could not be read."))?
    }

    async fn refresh_snapshot(self: &Arc<Self>, source: &Source) -> Result<Arc<CatalogSnapshot>, RequestError> {
        let started_at = Instant::now();
        let revision = self.revision();
        let catalog = match tokio::time::timeout(READ_TIMEOUT, self.read_source(source)).await {
            Ok(Ok(catalog)) => catalog,
            Ok(Err(error)) => return Err(self.report_read_error(error)),
            Err(_) => return Err(self.report_read_error(upstream_error(Executed::No, "no list of tools in time"))),
        };
        let common = self.common_entry.snapshot.load_full();
        let catalog = match common.filter(|common| is_same_catalog(&common.catalog, &catalog)) {
            Some(common) => {
                if let Some(caller) = &source.caller {
                    self.matching_users.insert(caller.key, (Arc::downgrade(&common.catalog), started_at));
                    self.user_entries.remove(&caller.key);
                }
                common.catalog.clone()
            }
            None => Arc::new(catalog),
        };
        let snapshot = Arc::new(CatalogSnapshot { catalog, started_at, revision });
        if let Some(previous) = source.entry.snapshot.swap(Some(snapshot.clone())) {
            self.shown_tools.record_changes(&previous.catalog, &snapshot.catalog, started_at);
        }
        source.entry.is_refreshing.store(false, Relaxed);
        self.start_watcher();
        Ok(snapshot)
    }

    fn report_read_error(&self, error: RequestError) -> RequestError {
        let reason = format!("cannot read the list of tools: {}", error.cause());
        tracing::warn!("{}: {reason}", self.server_name);
        if error.kind == ErrorType::Overloaded {
            error.with_executed(Executed::No)
        } else {
            upstream_error(Executed::No, reason)
        }
    }

    async fn read_source(&self, source: &Source) -> Result<Catalog, RequestError> {
        let Some(caller) = source.caller.clone().filter(|_| self.has_user_overlays()) else {
            return self.read_catalog(source.caller.clone()).await;
        };
        let mut catalog = self.parse_catalog(self.client.list_user_tools(caller).await?)?;
        // The common catalog is read with every client capability, so it can have tools that this list lacks.
        if let Some(common) = &*self.common_entry.snapshot.load() {
            for (name, tool) in common.catalog.iter() {
                catalog.entry(name.clone()).or_insert_with(|| tool.clone());
            }
        }
        Ok(catalog)
    }

    pub async fn read_catalog(&self, caller: Option<Arc<Caller>>) -> Result<Catalog, RequestError> {
        self.parse_catalog(self.client.list_tools(Purpose::Catalog, caller, "0").await?)
    }

    fn parse_catalog(&self, reply: UpstreamReply) -> Result<Catalog, RequestError> {
        let malformed = || upstream_error(Executed::No, "the list cannot be read");
        let ReplyBody::Buffered(bytes) = reply.body else { return Err(malformed()) };
        let response = Document::parse(bytes).map_err(|_| malformed())?;
        let mut catalog = Catalog::new();
        for definition in response.root().get_path(&["result", "tools"]).into_iter().flat_map(Node::elements) {
            if let (Some(name), Some((tool, _))) = (definition.get_str("name"), self.intern_definition(definition)) {
                catalog.insert(name.into_owned(), tool);
            }
        }
        Ok(catalog)
    }

    /// Also returns whether `definition` was not yet in the cache.
    fn intern_definition(&self, definition: Node<'_>) -> Option<(Arc<ToolDefinition>, bool)> {
        let digest = sha256(definition.raw());
        if let Some(cached) = self.definitions.get(&digest) {
            return Some((cached, false));
        }
        let author = if self.capabilities.operator_schemas { SchemaOrigin::Operator } else { SchemaOrigin::Upstream };
        let tool = Arc::new(ToolDefinition::new(definition, author)?);
        self.definitions.insert(digest, tool.clone());
        Some((tool, true))
    }

    /// Updates the cache from the `definition` of `name` in a list that is being sent to `caller`.
    pub fn observe_definition(
        self: &Arc<Self>,
        name: &str,
        definition: Node<'_>,
        caller: &Arc<Caller>,
    ) -> Option<Arc<ToolDefinition>> {
        let source = self.select_source(caller);
        // Before the user's own catalog is read, the common one keeps ordinary definitions out of `shown_tools`.
        let mut snapshot = source.entry.snapshot.load();
        if snapshot.is_none() {
            snapshot = self.common_entry.snapshot.load();
        }
        if let Some(snapshot) = &*snapshot
            && let Some(cached) = snapshot.catalog.get(name)
            && cached.definition.root().raw() == definition.raw()
        {
            self.shown_tools.remove_definition(caller, name);
            return Some(cached.clone());
        }
        let (tool, is_new) = self.intern_definition(definition)?;
        if is_new {
            self.invalidate_for_user(caller);
            // A later change to the tool is noticed only against a snapshot that has it.
            self.refresh_in_background(&if self.capabilities.requires_caller { source } else { self.common_source() });
        }
        self.shown_tools.insert_definition(caller, name, tool.clone(), Instant::now());
        Some(tool)
    }

    /// Listens for `list_changed`. Only a read starts the task, so a server that does not stream causes no loop.
    fn start_watcher(self: &Arc<Self>) {
        let mut watcher = self.watcher.lock();
        let is_due = match &*watcher {
            Some((task, started_at)) => task.is_finished() && started_at.elapsed() > MIN_WATCH_INTERVAL,
            None => true,
        };
        if is_due && !self.capabilities.requires_caller {
            let cache = self.clone();
            let task = tokio::spawn(async move { cache.client.watch_tools(|| cache.invalidate()).await });
            *watcher = Some((task, Instant::now()));
        }
    }

    pub fn stop_watching(&self) {
        if let Some((task, _)) = &*self.watcher.lock() {
            task.abort();
        }
    }
}

fn is_same_catalog(left: &Catalog, right: &Catalog) -> bool {
    left.len() == right.len() && left.iter().all(|(name, tool)| right.get(name).is_some_and(|other| **other == **tool))
}

#[cfg(test)]
mod tests;
