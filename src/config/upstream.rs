//! A server's `upstream` section.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use serde::Deserialize;

use super::tls::read_client_tls;
use super::{Field, Table};
use crate::catalog::Catalog;
use crate::net::Destination;
use crate::own_secrets::{OwnSecretSource, extract_secret};
use crate::protocol::headers::is_reserved_header;
use crate::upstream::ReplyLimits;
use crate::upstream::credentials::{CallerCredentials, CredentialSettings, SecretSource, is_secret_header};
use crate::upstream::http_transport::HttpTransportSettings;
use crate::upstream::rest_adapter::{BackendKind, RestAdapterSettings, SpecSource, list_spec_files};
use crate::upstream::stdio::StdioSettings;
use crate::upstream::token_exchange::TokenExchangeSettings;

/// This many processes of 60 to 90 MB each fit a small pod.
const DEFAULT_MAX_PROCESSES: usize = 32;
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// The reserved headers that callward sets on some messages only.
const PER_MESSAGE_HEADERS: [&str; 2] = ["content-type", "last-event-id"];

#[derive(Clone, PartialEq)]
pub enum UpstreamSettings {
    Mcp(HttpTransportSettings),
    Stdio(StdioSettings),
    Translated(RestAdapterSettings),
}

pub struct UpstreamSection {
    pub settings: UpstreamSettings,
    /// The tools, if local specs define them.
    pub catalog: Option<Catalog>,
}

impl From<UpstreamSettings> for UpstreamSection {
    fn from(settings: UpstreamSettings) -> Self {
        Self { settings, catalog: None }
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum UpstreamKind {
    Mcp,
    Stdio,
    Invoke,
    Call,
    Rest,
}

/// Reads the `upstream` section in `server_table`.
pub fn read_upstream(
    server_table: &Table<'_>,
    server_name: &Arc<str>,
    state_dir: &Path,
    limits: ReplyLimits,
) -> Option<UpstreamSection> {
    let table =
        server_table.get_required("upstream", "upstream: {url: \"http://127.0.0.1:3001/mcp\"}")?.read_table()?;
    // The valid keys depend on `kind`, so an invalid `kind` returns before the check for unknown keys.
    let kind = match table.get("kind") {
        Some(field) => field.read_enum()?,
        None if table.contains_key("command") => UpstreamKind::Stdio,
        None => UpstreamKind::Mcp,
    };
    let section = match kind {
        UpstreamKind::Mcp => read_http_transport(&table, limits).map(|http| UpstreamSettings::Mcp(http).into()),
        UpstreamKind::Stdio => {
            read_stdio(&table, server_name, limits).map(|stdio| UpstreamSettings::Stdio(stdio).into())
        }
        UpstreamKind::Invoke | UpstreamKind::Call | UpstreamKind::Rest => {
            read_rest_adapter(&table, kind, state_dir, limits)
        }
    };
    table.reject_unknown_keys();
    section
}

fn read_http_transport(table: &Table<'_>, limits: ReplyLimits) -> Option<HttpTransportSettings> {
    let allow_plaintext = table.read_unsafe_flag("unsafe_plaintext", "calls and results cross the network unencrypted");
    let socket = table.get("socket").and_then(Field::read_path);
    let url_field = table.get_required("url", "url: http://127.0.0.1:3001/mcp");
    let url = url_field.and_then(|field| field.read_http_url(allow_plaintext || socket.is_some()));
    let tls = read_client_tls(table.get("tls"));
    if let (Some(tls_field), Some(url)) = (table.get("tls"), &url)
        && url.scheme() == "http"
    {
        tls_field.report_error::<()>("`tls` is set, but `url` starts with http://", "use https://, or remove `tls`");
    }
    let headers = table.read_optional_entries("headers").into_iter().filter_map(read_header).collect();
    let per_user = read_per_user_credential(table);
    let destination = Destination { url: url?, socket, tls, proxy: None };
    Some(HttpTransportSettings { destination, credentials: CredentialSettings { headers, per_user }, limits })
}

fn read_per_user_credential(table: &Table<'_>) -> Option<CallerCredentials> {
    let forwards_token = table
        .read_unsafe_flag("unsafe_forward_token", "the upstream receives callers' tokens, and can impersonate them");
    match table.get("token_exchange") {
        Some(field) if forwards_token => field
            .report_error("`token_exchange` and `unsafe_forward_token` are mutually exclusive", "remove one of them"),
        Some(field) => Some(CallerCredentials::Exchange(Box::new(field.read_section(read_token_exchange)?))),
        None if forwards_token => Some(CallerCredentials::ForwardToken),
        None => None,
    }
}

fn read_header(field: Field<'_>) -> Option<(HeaderName, SecretSource)> {
    let name = parse_header_name(field);
    let source = read_secret_source(field)?;
    if let Ok(value) = source.read()
        && HeaderValue::try_from(value).is_err()
    {
        let message = format!("the value of `{}` is not a valid header value", field.name);
        return field.report_error(message, "remove its line breaks and control characters");
    }
    if is_secret_header(field.name, &source) {
        add_own_secret(field, &source);
    }
    Some((name?, source))
}

fn parse_header_name(field: Field<'_>) -> Option<HeaderName> {
    let message = match HeaderName::try_from(field.name) {
        Ok(name) if is_reserved_header(name.as_str()) || PER_MESSAGE_HEADERS.contains(&name.as_str()) => {
            format!("`{}` is a header that callward sets itself", field.name)
        }
        Ok(name) => return Some(name),
        Err(_) => format!("`{}` is not a valid header name", field.name),
    };
    field.reject_key(message, "use another name, such as Authorization");
    None
}

fn add_own_secret(field: Field<'_>, source: &SecretSource) {
    let own_source = match source {
        SecretSource::Text(text) | SecretSource::Environment(text) => extract_secret(text).map(OwnSecretSource::Text),
        SecretSource::File { path, .. } => Some(OwnSecretSource::SecretFile(path.clone())),
    };
    if let Some(own_source) = own_source {
        field.file.loader.add_secret(own_source);
    }
}

/// Reads a string, which is usually `${NAME}`, or the mapping `{file, prefix}`.
fn read_secret_source(field: Field<'_>) -> Option<SecretSource> {
    if field.is_table() {
        return field.read_section(read_file_source);
    }
    let value = field.read_non_empty_string()?;
    if field.as_raw_str() == Some(value.as_str()) {
        Some(SecretSource::Text(value))
    } else {
        Some(SecretSource::Environment(value))
    }
}

fn read_file_source(table: &Table<'_>) -> Option<SecretSource> {
    let prefix = table.get("prefix").and_then(Field::read_string).unwrap_or_default();
    let field = table.get_required("file", "file: secrets/token")?;
    let path = field.read_path()?;
    field.file.loader.add_dependency(&path);
    let source = SecretSource::File { path, prefix };
    field.check_result(source.read(), "put the secret in that file")?;
    Some(source)
}

fn read_token_exchange(table: &Table<'_>) -> Option<TokenExchangeSettings> {
    let allow_plaintext = table.read_unsafe_flag("unsafe_plaintext", "callers' tokens cross the network unencrypted");
    let url_field = table.get_required("url", "url: https://idp.example.com/token");
    let url = url_field.and_then(|field| field.read_http_url(allow_plaintext));
    let client_id = table.get_required("client_id", "client_id: callward").and_then(Field::read_non_empty_string);
    let client_secret = table.get("client_secret").and_then(read_secret_source);
    if let Some(source) = &client_secret {
        add_own_secret(table.field, source);
    }
    let mut parameters = Vec::new();
    for key in ["audience", "resource"] {
        if let Some(value) = table.get(key).and_then(Field::read_non_empty_string) {
            parameters.push((key, value));
        }
    }
    if let Some(scopes) = table.read_strings("scopes") {
        parameters.push(("scope", scopes.join(" ")));
    }
    let tls = read_client_tls(table.get("tls"));
    let proxy = table.get("proxy").and_then(|field| field.read_url(["http"]));
    Some(TokenExchangeSettings {
        endpoint: Destination { tls, proxy, ..url?.into() },
        client_id: client_id?,
        client_secret,
        parameters,
    })
}

fn read_stdio(table: &Table<'_>, server_name: &Arc<str>, limits: ReplyLimits) -> Option<StdioSettings> {
    let command_field = table.get_required("command", "command: [npx, my-server]");
    let mut env = Vec::new();
    for entry in table.read_optional_entries("env") {
        if let Some(value) = entry.read_string() {
            env.push((entry.name.to_owned(), value));
        }
    }
    let directory =
        table.get("directory").and_then(Field::read_path).unwrap_or_else(|| table.field.file.directory().join("."));
    let command = command_field.map(|field| read_command(field, &directory));
    let mode = match table.get("process") {
        Some(field) => field.read_enum(),
        None => table.field.report_error(
            "`process` is missing",
            "add `process: per_user` to keep users' state apart, `per_session`, or `shared` for data that is common to \
             all users; see docs/upstreams.md",
        ),
    };
    let max_processes =
        table.get("max_processes").and_then(|field| field.read_integer(1..=10_000)).unwrap_or(DEFAULT_MAX_PROCESSES);
    let idle_timeout = table.get("idle_timeout").and_then(Field::read_duration).unwrap_or(DEFAULT_IDLE_TIMEOUT);
    Some(StdioSettings {
        name: server_name.clone(),
        command: command?,
        env,
        directory,
        mode: mode?,
        max_processes,
        idle_timeout,
        limits,
    })
}

/// Reads the program and its arguments, and warns if the program is probably a whole command line.
fn read_command(field: Field<'_>, directory: &Path) -> Vec<String> {
    let command = field.read_non_empty_list(Field::read_string);
    if let Some(program) = command.first()
        && program.contains(' ')
        && !directory.join(program).exists()
    {
        field.report_warning(
            "no shell splits this string, so all of it is the program's name",
            "write a list: [npx, -y, my-server]",
        );
    }
    command
}

/// Reads an upstream of the kind `invoke`, `call` or `rest`, and checks its local specs.
fn read_rest_adapter(
    table: &Table<'_>,
    kind: UpstreamKind,
    state_dir: &Path,
    limits: ReplyLimits,
) -> Option<UpstreamSection> {
    let remote = read_http_transport(table, limits);
    let dialect = match kind {
        UpstreamKind::Rest => table
            .get_required("routes", "routes: {my_tool: {request: GET /api/things}}")
            .map(|routes| BackendKind::Rest(routes.to_json())),
        UpstreamKind::Call => Some(BackendKind::Call),
        _ => Some(BackendKind::Invoke),
    };
    let specs = table.get_required("specs", "specs: [specs/]")?.read_non_empty_list(|field| {
        if field.read_non_empty_string()?.contains("://") {
            let url = field.read_http_url(table.read_flag("unsafe_plaintext"))?;
            let upstream = &remote.as_ref()?.destination;
            // A spec with the upstream's origin is fetched with the upstream's TLS and socket settings.
            let is_same_origin = url.origin() == upstream.url.origin();
            Some(SpecSource::Url(if is_same_origin { Destination { url, ..upstream.clone() } } else { url.into() }))
        } else {
            read_spec_path(field)
        }
    });
    let settings =
        RestAdapterSettings { remote: remote?, dialect: dialect?, specs, cache_dir: state_dir.join("specs") };
    match settings.check() {
        Ok(catalog) => Some(UpstreamSection { settings: UpstreamSettings::Translated(settings), catalog }),
        Err(errors) => {
            for error in errors {
                table.field.find_descendant(&error.path).report_error::<()>(error.message, error.help);
            }
            None
        }
    }
}

/// Reads the path of a spec or of a directory of specs, and watches each of its files.
fn read_spec_path(field: Field<'_>) -> Option<SpecSource> {
    let path = field.read_path()?;
    field.file.loader.add_dependency(&path);
    for spec_file in list_spec_files(&path) {
        field.file.loader.add_dependency(&spec_file);
    }
    Some(SpecSource::Path(path))
}
