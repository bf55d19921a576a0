//! Builds the servers from their settings. A reload reuses each unchanged upstream, with its caches and processes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use prometheus_client::metrics::counter::Counter;
use serde_json::{Map, Value};

use super::error::BuildError;
use super::health::AppState;
use crate::api::{VirtualServer, VirtualServerSettings, list_paths};
use crate::audit::Fields;
use crate::authn::{Authenticator, IssuerSettings};
use crate::config::{Limits, ServerConfig, StaticConfig, UpstreamSettings};
use crate::crypto::{HmacKey, Purpose};
use crate::listener::TlsSettings;
use crate::net::{MemoryBudget, MemoryLimits};
use crate::pipeline::{Server, UpstreamState};
use crate::upstream::mcp::McpServer;
use crate::upstream::mcp_client::McpClient;
use crate::upstream::rest_adapter::RestAdapter;
use crate::upstream::stdio::StdioUpstream;
use crate::upstream::{LoadError, Upstream};

/// The memory that a request may use in addition to a message of the maximum size.
const REQUEST_OVERHEAD_BYTES: usize = 1 << 20;

/// The action that a load takes for one configured server.
pub enum ServerUpdate {
    Replace(Box<ServerConfig>),
    /// The server's files are invalid or incomplete, so it keeps its last good state. A new server is not started.
    Keep(Arc<str>),
}

/// The last good state of one server.
#[derive(Clone)]
struct ServerEntry {
    server: Arc<Server>,
    virtual_server: VirtualServerSettings,
    upstream: UpstreamSettings,
    /// The hashes that the `start` and `reload` records contain.
    policy_hash: String,
    lock_hash: Option<String>,
}

pub struct ServerRegistry {
    status: Arc<AppState>,
    limits: Limits,
    /// The HMAC key for the hash of a policy with variables. It prevents a reader of the log from testing guessed values.
    hash_key: HmacKey,
    tls: TlsSettings,
    issuers: Vec<IssuerSettings>,
    servers: BTreeMap<Arc<str>, ServerEntry>,
    /// Upstreams that were replaced. Each is closed once its last call has ended.
    retired: Vec<Arc<UpstreamState>>,
}

/// Creates the upstream of the server `name`. `invalid_line_count` counts the non-MCP lines of a stdio server.
pub fn create_upstream(
    name: &Arc<str>,
    settings: UpstreamSettings,
    memory_budget: MemoryBudget,
    invalid_line_count: Counter,
) -> Result<UpstreamState, BuildError> {
    let to_build_error = |cause| BuildError::Upstream { server: name.clone(), cause };
    let (json_depth, upstream): (_, Arc<dyn Upstream>) = match settings {
        UpstreamSettings::Mcp(remote) => {
            (remote.limits.json_depth, Arc::new(McpServer::new(remote).map_err(to_build_error)?))
        }
        UpstreamSettings::Stdio(stdio) => {
            (stdio.limits.json_depth, Arc::new(StdioUpstream::new(stdio, invalid_line_count)))
        }
        UpstreamSettings::Translated(specs) => {
            (specs.remote.limits.json_depth, Arc::new(RestAdapter::new(specs).map_err(to_build_error)?))
        }
    };
    Ok(UpstreamState::new(name.clone(), upstream.clone(), McpClient::new(upstream, memory_budget, json_depth)))
}

impl ServerRegistry {
    pub fn new(status: Arc<AppState>, config: &StaticConfig, tls: TlsSettings) -> Self {
        Self {
            status,
            limits: config.limits,
            hash_key: config.audit.secret.derive_hmac_key(Purpose::LogDigest),
            tls,
            issuers: Vec::new(),
            servers: BTreeMap::new(),
            retired: Vec::new(),
        }
    }

    /// Builds all components and then activates them, so that an error changes nothing. If `shared` is `None`, the TLS
    /// settings and the issuers are unchanged. A server that is not in `updates` is removed.
    pub fn publish(
        &mut self,
        shared: Option<(TlsSettings, Vec<IssuerSettings>)>,
        updates: Vec<ServerUpdate>,
    ) -> Result<(), BuildError> {
        let (tls, issuers) = shared.unwrap_or_else(|| (self.tls.clone(), self.issuers.clone()));
        let new_tls = if tls == self.tls { None } else { Some(tls.watch()?) };
        let authenticator = match self.status.authenticator.load_full() {
            Some(current) if issuers == self.issuers => current,
            _ => Arc::new(Authenticator::new(&issuers)?),
        };
        let servers = self.build_servers(updates)?;
        let sites = servers.values().map(|entry| VirtualServer {
            server: entry.server.clone(),
            authenticator: authenticator.clone(),
            settings: entry.virtual_server.clone(),
            limits: self.limits.body,
        });
        let sites = sites.collect();

        if let Some(tls) = new_tls {
            self.status.listener.tls.store(Arc::new(tls));
        }
        self.status.authenticator.store(Some(authenticator));
        self.status.api.publish_servers(sites);
        for replaced in std::mem::replace(&mut self.servers, servers).into_values() {
            if !self.servers.values().any(|entry| Arc::ptr_eq(&entry.server.upstream, &replaced.server.upstream)) {
                self.retired.push(replaced.server.upstream.clone());
            }
        }
        self.tls = tls;
        self.issuers = issuers;
        Ok(())
    }

    fn build_servers(&self, updates: Vec<ServerUpdate>) -> Result<BTreeMap<Arc<str>, ServerEntry>, BuildError> {
        let server_count = updates.len();
        let mut servers = BTreeMap::new();
        let mut paths = HashSet::new();
        for update in updates {
            let entry = match update {
                ServerUpdate::Replace(config) => self.build_server(*config, server_count)?,
                ServerUpdate::Keep(name) if let Some(entry) = self.servers.get(&name) => entry.clone(),
                ServerUpdate::Keep(_) => continue,
            };
            for path in list_paths(&entry.virtual_server) {
                if !paths.insert(path.clone()) {
                    return Err(BuildError::PathInUse(path));
                }
            }
            servers.insert(entry.server.name.clone(), entry);
        }
        Ok(servers)
    }

    fn build_server(&self, config: ServerConfig, server_count: usize) -> Result<ServerEntry, BuildError> {
        let ServerConfig { virtual_server, upstream, rules } = config;
        let previous = self.servers.get(&rules.name);
        let memory_limits = self.build_memory_limits(previous.map(|entry| &*entry.server.memory_limits), server_count);
        let upstream_state = match previous {
            Some(entry) if entry.upstream == upstream => entry.server.upstream.clone(),
            _ => {
                let memory_budget = MemoryBudget::new(memory_limits.clone(), None);
                let invalid_line_count = self.status.services.recorder.metrics.invalid_stdio_lines.clone();
                Arc::new(create_upstream(&rules.name, upstream.clone(), memory_budget, invalid_line_count)?)
            }
        };
        let policy_hash = if rules.policy_has_variables {
            hex::encode(self.hash_key.compute_digest(&[b"policy", rules.policy.hash.as_bytes()]))
        } else {
            rules.policy.hash.clone()
        };
        let server = Server::new(
            rules.name,
            (rules.policy, rules.lock),
            upstream_state,
            self.status.services.clone(),
            memory_limits,
        );
        Ok(ServerEntry { server: Arc::new(server), virtual_server, upstream, policy_hash, lock_hash: rules.lock_hash })
    }

    /// Limits one user to half of `buffered_bytes`, and each of several servers to three quarters. A user's limit is
    /// raised, up to three quarters, to fit a message of the maximum size. The usage counter of `previous` is reused.
    fn build_memory_limits(&self, previous: Option<&MemoryLimits>, server_count: usize) -> Arc<MemoryLimits> {
        let limit = self.limits.buffered_bytes;
        let min_user_limit = (self.limits.max_message_bytes() + REQUEST_OVERHEAD_BYTES).min(limit / 4 * 3);
        Arc::new(MemoryLimits {
            process_bytes: self.status.buffered_bytes.clone(),
            process_limit: limit,
            server_bytes: match previous {
                Some(previous) => previous.server_bytes.clone(),
                None => Arc::new(AtomicUsize::new(0)),
            },
            server_limit: if server_count > 1 { limit / 4 * 3 } else { limit },
            user_limit: min_user_limit.max(limit / 2),
        })
    }

    /// Adds `policies` to a `start` or `reload` record, and `locks` if a server has a lock file.
    pub fn add_hashes(&self, fields: &mut Fields<'_>) {
        let (mut policies, mut locks) = (Map::new(), Map::new());
        for (name, entry) in &self.servers {
            policies.insert(name.to_string(), entry.policy_hash.as_str().into());
            if let Some(hash) = &entry.lock_hash {
                locks.insert(name.to_string(), hash.as_str().into());
            }
        }
        fields.add_json("policies", Value::Object(policies).to_string().as_bytes());
        if !locks.is_empty() {
            fields.add_json("locks", Value::Object(locks).to_string().as_bytes());
        }
    }

    /// Closes retired upstreams that are unused, and reloads the files of the others. Returns the name and the error
    /// of each server whose upstream failed to reload.
    pub fn maintain(&mut self) -> Vec<(Arc<str>, LoadError)> {
        for upstream_state in self.retired.extract_if(.., |upstream_state| Arc::strong_count(upstream_state) == 1) {
            tokio::spawn(async move { upstream_state.close().await });
        }
        let mut failures = Vec::new();
        for (name, entry) in &self.servers {
            if let Err(error) = entry.server.upstream.maintain() {
                failures.push((name.clone(), error));
            }
        }
        failures
    }

    pub async fn close(&self) {
        let links = self.servers.values().map(|entry| &entry.server.upstream).chain(&self.retired);
        futures_util::future::join_all(links.map(|upstream_state| upstream_state.close())).await;
    }
}
