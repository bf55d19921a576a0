//! Holds the current tools, and reloads them when a spec file changes or a spec URL is fetched.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;

use super::RestAdapterSettings;
use super::sources::{self, FetchedSpecs, SpecLoadError};
use super::toolset::Toolset;
use crate::file_watch::{FileWatcher, load_and_watch};
use crate::types::{Executed, RequestError};
use crate::upstream::load_error::{LoadError, join_messages};
use crate::upstream::upstream_error;

const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub struct SpecCache {
    settings: RestAdapterSettings,
    /// `None` until every spec has been read once.
    toolset: ArcSwapOption<Toolset>,
    revision: AtomicU64,
    state: Mutex<CacheState>,
    /// Held during a fetch, so that concurrent requests share one fetch.
    fetch_lock: tokio::sync::Mutex<()>,
}

struct CacheState {
    watcher: FileWatcher,
    fetched: FetchedSpecs,
    /// `None` if no spec has a URL.
    next_fetch: Option<Instant>,
    last_fetch_error: Option<String>,
    unreported_errors: Vec<SpecLoadError>,
}

impl CacheState {
    fn is_fetch_due(&self, now: Instant) -> bool {
        self.next_fetch.is_some_and(|due| due <= now)
    }
}

fn load_toolset(settings: &RestAdapterSettings, fetched: &FetchedSpecs) -> Result<Option<Toolset>, SpecLoadError> {
    Toolset::load(settings, fetched).map_err(SpecLoadError::Invalid)
}

impl SpecCache {
    pub fn new(settings: RestAdapterSettings) -> Result<Self, SpecLoadError> {
        let fetched = sources::read_cache(&settings);
        let (toolset, watcher) =
            load_and_watch(sources::list_watched_files(&settings), || load_toolset(&settings, &fetched))?;
        let state = CacheState {
            watcher,
            fetched,
            next_fetch: sources::list_destinations(&settings).next().map(|_| Instant::now()),
            last_fetch_error: None,
            unreported_errors: Vec::new(),
        };
        let spec_cache = Self {
            settings,
            toolset: ArcSwapOption::empty(),
            revision: AtomicU64::new(0),
            state: Mutex::new(state),
            fetch_lock: tokio::sync::Mutex::default(),
        };
        spec_cache.publish_toolset(toolset);
        Ok(spec_cache)
    }

    pub fn current(&self) -> Option<Arc<Toolset>> {
        self.toolset.load_full()
    }

    pub fn revision(&self) -> u64 {
        self.revision.load(SeqCst)
    }

    /// Returns the current tools. If there are none yet, it fetches the specs first.
    pub async fn get_toolset(&self) -> Result<Arc<Toolset>, RequestError> {
        if let Some(toolset) = self.current() {
            return Ok(toolset);
        }
        Box::pin(self.fetch_if_due()).await;
        let cause = || self.state.lock().last_fetch_error.clone().unwrap_or_else(|| "a spec is not fetched yet".into());
        self.current().ok_or_else(|| upstream_error(Executed::No, cause()))
    }

    /// Reloads changed files and starts a fetch that is due. Returns each error once, and keeps the last valid tools.
    pub fn maintain(self: &Arc<Self>) -> Result<(), LoadError> {
        let files = sources::list_watched_files(&self.settings);
        let state = &mut *self.state.lock();
        match state.watcher.load_if_changed(files, || load_toolset(&self.settings, &state.fetched)) {
            Some(Ok(toolset)) => self.publish_toolset(toolset),
            Some(Err(error)) => state.unreported_errors.push(error),
            None => {}
        }
        if state.is_fetch_due(Instant::now()) && self.fetch_lock.try_lock().is_ok() {
            let spec_cache = self.clone();
            tokio::spawn(async move { spec_cache.fetch_if_due().await });
        }
        let errors = std::mem::take(&mut state.unreported_errors);
        if errors.is_empty() { Ok(()) } else { Err(LoadError::Specs(errors)) }
    }

    /// Must be called with `state` locked, so that an older toolset never replaces a newer one.
    fn publish_toolset(&self, toolset: Option<Toolset>) {
        if let Some(toolset) = toolset {
            self.toolset.store(Some(Arc::new(toolset)));
            self.revision.fetch_add(1, SeqCst);
        }
    }

    async fn fetch_if_due(&self) {
        let _guard = self.fetch_lock.lock().await;
        if !self.state.lock().is_fetch_due(Instant::now()) {
            return;
        }
        let mut fetched = self.state.lock().fetched.clone();
        let mut errors = Vec::new();
        for destination in sources::list_destinations(&self.settings) {
            match sources::fetch_spec(destination).await {
                Ok(bytes) => _ = fetched.insert(destination.url.clone(), bytes),
                Err(error) => errors.push(error),
            }
        }
        let mut state = self.state.lock();
        if let Err(error) = self.apply_fetched_specs(fetched, &mut state) {
            errors.push(error);
        }
        if errors.is_empty() {
            state.next_fetch = Some(Instant::now() + REFRESH_INTERVAL);
            state.last_fetch_error = None;
            return;
        }
        state.next_fetch = Some(Instant::now() + RETRY_INTERVAL);
        let message = join_messages(&errors);
        if state.last_fetch_error.as_ref() != Some(&message) {
            state.unreported_errors.extend(errors);
            state.last_fetch_error = Some(message);
        }
    }

    /// Publishes and caches `fetched` if its specs are valid.
    fn apply_fetched_specs(&self, fetched: FetchedSpecs, state: &mut CacheState) -> Result<(), SpecLoadError> {
        if fetched == state.fetched {
            return Ok(());
        }
        // The toolset is built from the spec files too.
        let files = sources::list_watched_files(&self.settings);
        let Some(toolset) = state.watcher.load_if_complete(files, || load_toolset(&self.settings, &fetched)) else {
            return Err(SpecLoadError::IncompleteFile);
        };
        self.publish_toolset(toolset?);
        state.fetched = fetched;
        sources::write_cache(&self.settings.cache_dir, &state.fetched)
    }
}
