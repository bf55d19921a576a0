//! The keys for callward's own dependencies: its secrets, the audit log, the store and the admin listener.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::tls::{read_client_tls, warn_if_world_readable};
use super::{AuditConfig, Field, Table};
use crate::crypto::{MIN_SECRET_BYTES, Secret};
use crate::file_watch::ReadError;
use crate::store::{RedisSettings, Topology};

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum OnFailure {
    Refuse,
    Allow,
}

#[derive(Debug, thiserror::Error)]
enum SecretFileError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("{} has fewer than {MIN_SECRET_BYTES} bytes", .0.display())]
    TooShort(PathBuf),
}

pub struct RedisSection {
    pub settings: RedisSettings,
    /// Whether rate limits are skipped while Redis is unavailable (`on_failure: allow`).
    pub limits_fail_open: bool,
}

pub fn read_audit_config(root: &Table<'_>) -> Option<AuditConfig> {
    let secret = root.get_required("secret_file", "secret_file: secret.key").and_then(read_secret_file);
    let previous_secrets = root.read_optional_list("previous_secret_files", read_secret_file);
    let audit_path = root.get("audit").and_then(|field| field.read_section(read_audit_path));
    Some(AuditConfig { secret: secret?, previous_secrets, audit_path })
}

fn read_secret_file(field: Field<'_>) -> Option<Secret> {
    let help = "generate one with `openssl rand -hex 32`, and use the same file on every replica";
    let (path, secret) = field.read_file(help, load_secret)?;
    warn_if_world_readable(field, &path);
    Some(secret)
}

fn load_secret(path: &Path) -> Result<Secret, SecretFileError> {
    let contents = std::fs::read(path).map_err(|cause| ReadError::Io { path: path.to_owned(), cause })?;
    Secret::new(&contents).ok_or_else(|| SecretFileError::TooShort(path.to_owned()))
}

/// Reads `audit.path`. A missing directory is only a warning, because a service manager may create it at startup.
fn read_audit_path(table: &Table<'_>) -> Option<PathBuf> {
    let field = table.get("path")?;
    let path = field.read_path()?;
    if let Some(directory) = path.parent()
        && !directory.is_empty()
        && !directory.exists()
    {
        field.report_warning(
            format!("the directory {} does not exist", directory.display()),
            "create it before callward starts",
        );
    }
    Some(path)
}

pub fn read_state_dir(root: &Table<'_>) -> PathBuf {
    root.get("state_dir").and_then(Field::read_path).unwrap_or_else(|| root.field.file.directory().join("state"))
}

pub fn read_redis(table: &Table<'_>) -> Option<RedisSection> {
    let topology = read_topology(table);
    let username = table.get("username").and_then(Field::read_non_empty_string);
    let password = table.get("password").and_then(Field::read_non_empty_string);
    let tls = read_client_tls(table.get("tls"));
    let limits_fail_open = table.get("on_failure").and_then(Field::read_enum) == Some(OnFailure::Allow);
    let unsafe_volatile = table.read_unsafe_flag(
        "unsafe_volatile",
        "a call with an idempotency key can run twice after Redis evicts its record, restarts or fails over",
    );
    let settings = RedisSettings { topology: topology?, tls, username, password, unsafe_volatile };
    table.field.check_result(settings.validate(), "see docs/store.md")?;
    Some(RedisSection { settings, limits_fail_open })
}

fn read_topology(table: &Table<'_>) -> Option<Topology> {
    let allow_plaintext =
        table.read_unsafe_flag("unsafe_plaintext", "anyone on the network path can reset limits and idempotency keys");
    let read_url =
        |field: Field<'_>| field.check_encryption(field.read_url(["rediss", "redis"])?, "redis", allow_plaintext);
    match (table.get("url"), table.get("sentinel"), table.get("cluster")) {
        (Some(url), None, None) => read_url(url).map(Topology::Single),
        (None, None, Some(cluster)) => Some(Topology::Cluster(cluster.read_non_empty_list(read_url))),
        (None, Some(sentinel), None) if !sentinel.is_table() => sentinel.report_type_error(
            "a mapping with `urls` and `master`",
            "{urls: [rediss://sentinel-0:26379], master: mymaster}",
        ),
        (None, Some(sentinel), None) => sentinel.read_section(|table| {
            let urls = table
                .get_required("urls", "urls: [rediss://sentinel-0:26379]")
                .map(|urls| urls.read_non_empty_list(read_url));
            let master = table.get_required("master", "master: mymaster").and_then(Field::read_non_empty_string);
            Some(Topology::Sentinel { urls: urls?, master: master? })
        }),
        _ => table.field.report_error(
            "`redis` requires exactly one of `url`, `sentinel` and `cluster`",
            "write `url: redis://127.0.0.1:6379`",
        ),
    }
}

/// Reads the `admin` section, whose address must differ from `main_address`.
pub fn read_admin_address(field: Field<'_>, main_address: Option<SocketAddr>) -> Option<SocketAddr> {
    let address = field.read_section(|table| table.get_required("listen", "listen: 127.0.0.1:9464")?.read_address())?;
    if Some(address) == main_address && address.port() != 0 {
        return field
            .report_error(format!("`admin.listen` and `listen` are both {address}"), "use another port, such as 9464");
    }
    Some(address)
}
