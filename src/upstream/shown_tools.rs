//! The definitions that a user was shown in a list, where they differ from the cached catalog. A server can list
//! other tools or schemas to one session than to callward's own.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::Equivalent;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::catalog::{Catalog, ToolDefinition};
use crate::protocol::json::Node;
use crate::types::Caller;

const SHOWN_TOOL_TTL: Duration = Duration::from_secs(3600);

pub struct ShownTools {
    /// By user key and tool name, with the time of the list.
    definitions: Cache<([u8; 32], String), (Arc<ToolDefinition>, Instant)>,
    /// When a tool last changed in a cached catalog, or was removed from one.
    changed_at: Cache<String, Instant>,
}

/// A key of `definitions` that needs no allocation.
#[derive(Hash)]
struct BorrowedKey<'a>(&'a [u8; 32], &'a str);

impl Equivalent<([u8; 32], String)> for BorrowedKey<'_> {
    fn equivalent(&self, (user_key, name): &([u8; 32], String)) -> bool {
        self.0 == user_key && self.1 == name
    }
}

impl ShownTools {
    pub fn new(capacity: usize) -> Self {
        Self { definitions: Cache::new(capacity), changed_at: Cache::new(capacity) }
    }

    pub fn insert_definition(&self, caller: &Caller, name: &str, tool: Arc<ToolDefinition>, now: Instant) {
        self.definitions.insert((caller.key, name.to_owned()), (tool, now));
    }

    pub fn remove_definition(&self, caller: &Caller, name: &str) {
        self.definitions.remove(&BorrowedKey(&caller.key, name));
    }

    /// Supersedes what was shown before `now` of each tool that differs between `previous` and `current`.
    pub fn record_changes(&self, previous: &Catalog, current: &Catalog, now: Instant) {
        for (name, tool) in previous {
            if current.get(name) != Some(tool) {
                self.changed_at.insert(name.clone(), now);
            }
        }
    }

    /// The definition of `name` that applies to `caller`: the one shown if its input schema differs from `cached`.
    /// Otherwise `cached` applies, since servers omit members such as `outputSchema` for older clients.
    pub fn select_definition(
        &self,
        caller: &Caller,
        name: &str,
        cached: Option<&Arc<ToolDefinition>>,
    ) -> Option<Arc<ToolDefinition>> {
        let Some((shown, shown_at)) = self.definitions.get(&BorrowedKey(&caller.key, name)) else {
            return cached.cloned();
        };
        let is_expired = shown_at.elapsed() >= SHOWN_TOOL_TTL;
        let is_superseded = self.changed_at.get(name).is_some_and(|changed_at| changed_at > shown_at);
        let has_same_schema = cached.is_some_and(|cached| get_input_schema(cached) == get_input_schema(&shown));
        if is_expired || is_superseded || has_same_schema {
            self.remove_definition(caller, name);
            return cached.cloned();
        }
        Some(shown)
    }
}

fn get_input_schema(tool: &ToolDefinition) -> Option<&[u8]> {
    tool.definition.root().get("inputSchema").map(Node::raw)
}
