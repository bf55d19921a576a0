//! Reads the configuration and its policies into validated, immutable settings. One load reports every error.

mod confusables;
mod diagnostic;
mod exposure;
mod field;
mod issuers;
mod limits;
mod loader;
mod output;
mod policy;
mod policy_lint;
mod reload;
mod secrets;
mod server;
mod services;
mod tls;
mod traces;
mod upstream;
mod yaml;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

pub use diagnostic::{Diagnostic, Diagnostics};
pub use exposure::{EXPOSURE_HELP, ExposureError, ProtectedPaths};
pub use field::{Field, Table, suggest_names};
pub use issuers::DEVELOPMENT_ISSUER;
pub use limits::Limits;
pub use loader::Loader;
pub use policy::read_scope;
pub use reload::{ConfigParts, Part, SharedSettings};
pub use server::{LockReadError, PinTarget, ServerConfig, ServerRules, read_lock};
pub use upstream::UpstreamSettings;

use crate::authn::IssuerSettings;
use crate::crypto::{Secret, sha256};
use crate::listener::TlsSettings;
use crate::own_secrets::OwnSecretSource;
use crate::store::RedisSettings;
use crate::telemetry::trace::TraceSettings;

const MAX_WORKERS: usize = 256;
/// A container often sees all cores of a large host, so the default number of workers is capped.
const MAX_DEFAULT_WORKERS: usize = 4;

pub struct Config {
    pub static_config: StaticConfig,
    pub tls: TlsSettings,
    pub issuers: Vec<IssuerSettings>,
    pub servers: Vec<ServerConfig>,
    /// The sources of callward's own secrets, which must never appear in a response.
    pub own_secrets: Vec<OwnSecretSource>,
    /// The SHA-256 of the configuration file, without the files that it references.
    pub file_hash: [u8; 32],
}

/// The settings that only a restart can change.
pub struct StaticConfig {
    pub listen: SocketAddr,
    pub workers: usize,
    pub audit: AuditConfig,
    pub redis: Option<RedisSettings>,
    pub limits_fail_open: bool,
    pub tracing: Option<TraceSettings>,
    pub admin: Option<SocketAddr>,
    pub state_dir: PathBuf,
    pub limits: Limits,
}

/// The settings that the `audit` commands require.
pub struct AuditConfig {
    pub secret: Secret,
    pub previous_secrets: Vec<Secret>,
    /// `None` selects standard output.
    pub audit_path: Option<PathBuf>,
}

impl StaticConfig {
    /// Returns the keys whose values differ between `self` and `other`.
    pub fn list_changed_keys(&self, other: &Self) -> Vec<&'static str> {
        let keys = [
            ("listen", self.listen != other.listen),
            ("workers", self.workers != other.workers),
            ("secret_file", self.audit.secret != other.audit.secret),
            ("previous_secret_files", self.audit.previous_secrets != other.audit.previous_secrets),
            ("audit", self.audit.audit_path != other.audit.audit_path),
            ("redis", self.redis != other.redis || self.limits_fail_open != other.limits_fail_open),
            ("tracing", self.tracing != other.tracing),
            ("admin", self.admin != other.admin),
            ("state_dir", self.state_dir != other.state_dir),
            ("limits", self.limits != other.limits),
        ];
        keys.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).collect()
    }
}

impl Loader {
    /// Loads the whole configuration.
    pub fn load_config(&self, path: &Path) -> Result<Config, Diagnostics> {
        self.read(path, |root| read_parts(root, None)?.into_config(self))
    }

    /// Loads only the secrets and the path of the audit log, so that an auditor needs no access to the TLS key.
    pub fn load_audit_config(&self, path: &Path) -> Result<AuditConfig, Diagnostics> {
        self.read(path, services::read_audit_config)
    }

    /// Loads only each server's rules, so that policy tests in CI need no certificate or secret.
    pub fn load_rules(&self, path: &Path) -> Result<Vec<ServerRules>, Diagnostics> {
        self.read(path, |root| Some(server::read_all_rules(root)))
    }

    /// Loads only each server's upstream and the path of its lock file, which need not exist yet.
    pub fn load_pin_targets(&self, path: &Path) -> Result<Vec<PinTarget>, Diagnostics> {
        self.read(path, |root| Some(server::read_pin_targets(root)))
    }
}

/// Reads the whole configuration. On a reload, `running` has the settings of the running process.
fn read_parts(root: &Table<'_>, running: Option<&StaticConfig>) -> Option<ConfigParts> {
    if root.contains_key("tools") && !root.contains_key("servers") {
        return root.field.report_error(
            "this is a policy, not a configuration",
            "select the configuration file that references it under `policy`",
        );
    }
    let loader = root.field.file.loader;
    let state_dir = services::read_state_dir(root);
    let limits = Limits::read(root);
    let mut issuer_names = Vec::new();
    let shared = loader.read_part(|| {
        let listen = root.get_required("listen", "listen: 127.0.0.1:8443").and_then(Field::read_address);
        let static_config = read_static_config(root, listen, state_dir.clone(), limits);
        let tls_field = root.get_required("tls", "tls: {cert: server.pem, key: server.key, client_ca: ca.pem}");
        let tls = tls_field.and_then(tls::read_listener_tls);
        let issuers = issuers::read_issuers(root, listen);
        issuer_names = issuers.names;
        let static_config = static_config?;
        secrets::add_shared_secrets(root, &static_config, &issuers.settings);
        Some(SharedSettings { static_config, tls: tls?, issuers: issuers.settings })
    });
    let mut server_reader = match running {
        Some(running) => server::ServerReader::new(&issuer_names, &running.state_dir, &running.limits),
        None => server::ServerReader::new(&issuer_names, &state_dir, &limits),
    };
    let servers = server_reader.read_servers(root);
    root.reject_unknown_keys();

    let own_secrets = loader.secrets.take();
    let private = own_secrets.iter().filter_map(OwnSecretSource::get_path).cloned().collect();
    let mut protected = ProtectedPaths { files: loader.dependencies.borrow().clone(), private };
    if let Some(shared) = &shared.value {
        protected.add_output_paths(&shared.static_config);
    }
    if let Some(running) = running {
        protected.add_output_paths(running);
    }
    // This error fails the whole reload, because a server that kept its last good state would also keep its access.
    for (field, stdio) in server_reader.commands {
        field.check_result(protected.check_command(&stdio), EXPOSURE_HELP);
    }
    Some(ConfigParts { shared, servers, own_secrets, file_hash: sha256(root.field.file.text.as_bytes()) })
}

fn read_static_config(
    root: &Table<'_>,
    listen: Option<SocketAddr>,
    state_dir: PathBuf,
    limits: Limits,
) -> Option<StaticConfig> {
    let workers = root.get("workers").and_then(|field| field.read_integer(1..=MAX_WORKERS));
    let audit_config = services::read_audit_config(root);
    let (redis, limits_fail_open) = match root.get("redis").and_then(|field| field.read_section(services::read_redis)) {
        Some(section) => (Some(section.settings), section.limits_fail_open),
        None => (None, false),
    };
    let tracing = traces::read_trace_settings(root);
    let admin = root.get("admin").and_then(|field| services::read_admin_address(field, listen));
    Some(StaticConfig {
        listen: listen?,
        workers: workers.unwrap_or_else(get_default_worker_count),
        audit: audit_config?,
        redis,
        limits_fail_open,
        tracing,
        admin,
        state_dir,
        limits,
    })
}

fn get_default_worker_count() -> usize {
    match std::thread::available_parallelism() {
        Ok(core_count) => core_count.get().min(MAX_DEFAULT_WORKERS),
        Err(_) => 1,
    }
}
