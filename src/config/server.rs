//! The `servers` section.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use url::Url;

use super::upstream::{UpstreamSection, read_upstream};
use super::{Field, Limits, Part, Table, UpstreamSettings, policy, services, suggest_names};
use crate::api::{VirtualServerSettings, list_paths};
use crate::authn::Audience;
use crate::catalog::{Catalog, LockFile, LockFileError, SchemaOrigin};
use crate::crypto::sha256;
use crate::file_watch::{ReadError, read_text_file};
use crate::policy::Policy;
use crate::upstream::stdio::StdioSettings;

const SERVERS_EXAMPLE: &str = "servers: {bank: {public_url: \"https://tools.example.com/mcp\", \
    upstream: {url: \"http://127.0.0.1:3001/mcp\"}, policy: bank.yaml}}";

pub struct ServerConfig {
    pub virtual_server: VirtualServerSettings,
    pub upstream: UpstreamSettings,
    pub rules: ServerRules,
}

/// The inputs of a policy decision that are available without contacting the upstream.
pub struct ServerRules {
    pub name: Arc<str>,
    pub policy: Policy,
    /// If true, `policy.hash` covers the values of variables, and must be published only as an HMAC.
    pub policy_has_variables: bool,
    pub lock: Option<LockFile>,
    /// The SHA-256 of the lock file, in hex.
    pub lock_hash: Option<String>,
    /// The tools, if specs or the lock file define them.
    pub catalog: Option<Catalog>,
}

/// The settings that `callward pin` requires of one server.
pub struct PinTarget {
    pub name: Arc<str>,
    pub upstream: UpstreamSettings,
    pub lock_file: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum LockReadError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("{} is not a valid lock file: {cause}; restore it, or delete it and pin again", path.display())]
    Invalid { path: PathBuf, cause: LockFileError },
}

/// Reads the servers in full, and checks them against each other.
pub struct ServerReader<'a, 'settings> {
    issuer_names: &'settings [String],
    state_dir: &'settings Path,
    limits: &'settings Limits,
    used_paths: HashSet<String>,
    used_audiences: HashSet<String>,
    /// Each stdio command with its field, including those of servers that have errors.
    pub commands: Vec<(Field<'a>, StdioSettings)>,
}

impl<'a, 'settings> ServerReader<'a, 'settings> {
    pub fn new(issuer_names: &'settings [String], state_dir: &'settings Path, limits: &'settings Limits) -> Self {
        let (used_paths, used_audiences) = (HashSet::new(), HashSet::new());
        Self { issuer_names, state_dir, limits, used_paths, used_audiences, commands: Vec::new() }
    }

    /// Returns the name and the result of each server.
    pub fn read_servers(&mut self, root: &Table<'a>) -> Vec<(Arc<str>, Part<ServerConfig>)> {
        let loader = root.field.file.loader;
        read_each_server(root, |table, name| Some((name.clone(), loader.read_part(|| self.read_server(table, name)))))
    }

    fn read_server(&mut self, table: &Table<'a>, name: Arc<str>) -> Option<ServerConfig> {
        let (upstream, spec_catalog) = match read_upstream(table, &name, self.state_dir, self.limits.reply) {
            Some(UpstreamSection { settings, catalog }) => (Some(settings), catalog),
            None => (None, None),
        };
        if let Some(UpstreamSettings::Stdio(stdio)) = &upstream {
            self.commands.push((table.field.find_descendant(&["upstream".into(), "command".into()]), stdio.clone()));
        }
        let rules = read_rules(table, name, spec_catalog);
        let virtual_server = read_site(table, self.issuer_names, rules.as_ref().map(|rules| &rules.policy));
        table.reject_unknown_keys();

        let (virtual_server, url_field) = (virtual_server?, table.get("public_url")?);
        for path in list_paths(&virtual_server) {
            if !self.used_paths.insert(path.clone()) {
                return url_field.report_error(
                    format!("another server has the path {path}, and requests are routed by path only"),
                    "give each server its own path, such as /bank/mcp",
                );
            }
        }
        for audience in &virtual_server.audience.names {
            if !self.used_audiences.insert(audience.clone()) {
                url_field.report_warning(
                    format!("another server accepts the same audience `{audience}`, so one token is valid for both"),
                    "give each server its own `audiences`",
                );
                break;
            }
        }
        Some(ServerConfig { virtual_server, upstream: upstream?, rules: rules? })
    }
}

/// Calls `read_server` with the mapping and the name of each server, and returns the valid results.
fn read_each_server<'a, T>(root: &Table<'a>, mut read_server: impl FnMut(&Table<'a>, Arc<str>) -> Option<T>) -> Vec<T> {
    let Some(field) = root.get_required("servers", SERVERS_EXAMPLE) else { return Vec::new() };
    let servers = field.read_entries();
    if servers.is_empty() && field.is_table() {
        field.report_error::<()>("`servers` is empty", format!("write `{SERVERS_EXAMPLE}`"));
    }
    servers.into_iter().filter_map(|server| read_server(&server.read_table()?, server.name.into())).collect()
}

/// Reads only the rules of each server.
pub fn read_all_rules(root: &Table<'_>) -> Vec<ServerRules> {
    let state_dir = services::read_state_dir(root);
    let diagnostics = &root.field.file.loader.diagnostics;
    read_each_server(root, |table, name| {
        // The upstream is read only for its specs. Its diagnostics are discarded unless they prevent reading those,
        // because secrets are usually absent in CI.
        let diagnostic_count = diagnostics.borrow().len();
        let upstream = read_upstream(table, &name, &state_dir, Limits::default().reply);
        let has_specs = table.field.find_descendant(&["upstream".into(), "specs".into()]).name == "specs";
        if upstream.is_some() || !has_specs {
            diagnostics.borrow_mut().truncate(diagnostic_count);
        }
        read_rules(table, name, upstream.and_then(|upstream| upstream.catalog))
    })
}

pub fn read_pin_targets(root: &Table<'_>) -> Vec<PinTarget> {
    let state_dir = services::read_state_dir(root);
    let limits = Limits::read(root);
    read_each_server(root, |table, name| {
        let upstream = read_upstream(table, &name, &state_dir, limits.reply)?.settings;
        Some(PinTarget { name, upstream, lock_file: table.get("lock").and_then(Field::read_path) })
    })
}

pub fn read_lock(path: &Path) -> Result<LockFile, LockReadError> {
    let (lock, _) = read_lock_with_hash(path)?;
    Ok(lock)
}

fn read_lock_with_hash(path: &Path) -> Result<(LockFile, String), LockReadError> {
    let contents = read_text_file(path)?;
    let lock = LockFile::parse(&contents).map_err(|cause| LockReadError::Invalid { path: path.to_owned(), cause })?;
    Ok((lock, hex::encode(sha256(contents.as_bytes()))))
}

/// Reads `lock` and `policy`. The policy is checked against `spec_catalog`, or else against the lock file.
fn read_rules(table: &Table<'_>, name: Arc<str>, spec_catalog: Option<Catalog>) -> Option<ServerRules> {
    let (mut lock, mut lock_hash, mut catalog) = (None, None, spec_catalog);
    if let Some(field) = table.get("lock")
        && let Some((_, (lock_file, hash))) =
            field.read_file("write it with `callward pin --write`", read_lock_with_hash)
    {
        catalog.get_or_insert_with(|| lock_file.to_catalog(SchemaOrigin::Upstream));
        lock = Some(lock_file);
        lock_hash = Some(hash);
    }
    let field = table.get_required("policy", "policy: policies/bank.yaml")?;
    let result = field.file.loader.parse_file(&field.read_path()?, |root| {
        let policy = policy::read_policy(root, catalog.as_ref());
        Some((policy, !root.field.file.variables.borrow().is_empty()))
    });
    let (policy, policy_has_variables) =
        field.check_result(result, "paths are relative to this file; policies/bank.yaml is an example")??;
    Some(ServerRules { name, policy, policy_has_variables, lock, lock_hash, catalog })
}

fn read_site(table: &Table<'_>, issuer_names: &[String], policy: Option<&Policy>) -> Option<VirtualServerSettings> {
    let public_url =
        table.get_required("public_url", "public_url: https://tools.example.com/mcp").and_then(read_public_url);
    let issuers = read_trusted_issuers(table, issuer_names);
    let allowed_origins = table.read_optional_list("allowed_origins", read_origin);
    let scope_refusal = table.get("scope_refusal").and_then(Field::read_enum).unwrap_or_default();
    let advertised_scopes = match (table.get("advertised_scopes"), policy) {
        (Some(field), _) => field.read_list(policy::read_scope),
        (None, Some(policy)) => policy.scopes(),
        // The policy has an error, which fails this server.
        (None, None) => Vec::new(),
    };
    let mut audience_names = table.read_optional_list("audiences", Field::read_non_empty_string);
    let (public_url, resource) = public_url?;
    audience_names.insert(0, resource.clone());
    let audience = Audience { names: audience_names, issuers: issuers? };
    Some(VirtualServerSettings { public_url, resource, audience, allowed_origins, scope_refusal, advertised_scopes })
}

/// Returns the parsed URL, and the string without normalization, which is the resource identifier that `aud` must match.
fn read_public_url(field: Field<'_>) -> Option<(Url, String)> {
    let url = field.read_url(["https"])?;
    let path = url.path();
    if url.query().is_some() || url.fragment().is_some() || path.contains("//") || path.starts_with("/.well-known") {
        return field.report_error(
            "`public_url` must have no query, fragment or `//`, and its path must not start with /.well-known",
            "for example, https://tools.example.com/mcp",
        );
    }
    Some((url, field.read_non_empty_string()?))
}

/// Reads a server's `issuers`, which is optional if `issuer_names` has one entry.
fn read_trusted_issuers(table: &Table<'_>, issuer_names: &[String]) -> Option<Vec<String>> {
    let Some(field) = table.get("issuers") else {
        if issuer_names.len() > 1 {
            return table.field.report_error(
                format!(
                    "server `{}` has no `issuers`, but {} issuers are configured",
                    table.field.name,
                    issuer_names.len()
                ),
                "add `issuers: [...]` with those that it trusts",
            );
        }
        return Some(issuer_names.to_vec());
    };
    Some(field.read_non_empty_list(|item| {
        let name = item.read_non_empty_string()?;
        if !issuer_names.contains(&name) {
            let help = suggest_names(&name, issuer_names.iter().map(String::as_str));
            return item.report_error(format!("`{name}` is not in the top-level `issuers`"), help);
        }
        Some(name)
    }))
}

fn read_origin(field: Field<'_>) -> Option<String> {
    let origin = field.read_non_empty_string()?;
    if !origin.contains("://") || origin.contains('*') || origin.matches('/').count() != 2 {
        return field.report_error(
            format!("`allowed_origins`: expected a scheme, a host and an optional port, found `{origin}`"),
            "for example, https://app.example.com, with no path or wildcard",
        );
    }
    Some(origin.to_ascii_lowercase())
}
