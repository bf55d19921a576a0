//! `callward init`

use std::fmt::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::pin::fetch_catalog;
use super::{Failure, build_curl_command, print_result, quote_for_shell};
use crate::catalog::{Catalog, LockFile};
use crate::config::{
    DEVELOPMENT_ISSUER, EXPOSURE_HELP, ExposureError, Loader, PinTarget, ProtectedPaths, UpstreamSettings,
};
use crate::dev::write_credentials;
use crate::protocol::json::{Node, quote_string};
use crate::types::escape_control_characters;

const GENERATED_FILES: [&str; 5] = ["callward.yaml", "policy.yaml", "tools.lock", "secret.key", "certs"];
/// The files that `serve` later creates in the same directory.
const RUNTIME_FILES: [&str; 2] = ["audit.jsonl", "state"];
/// The maximum length of the description in the comment above a rule.
const MAX_SUMMARY_CHARACTERS: usize = 100;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  callward init guard --url http://127.0.0.1:3001/mcp\n  \
    callward init guard -- npx -y @modelcontextprotocol/server-filesystem /srv/share")]
pub struct Args {
    /// The output directory.
    directory: PathBuf,
    /// The URL of a Streamable HTTP server.
    #[arg(long, required_unless_present = "command", conflicts_with = "command")]
    url: Option<String>,
    /// The address that callward will listen on. The development issuer needs a loopback address.
    #[arg(long, default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// The command that starts a stdio server.
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
enum InitError {
    #[error("{} exists already; choose a new directory", .0.display())]
    FileExists(PathBuf),
    #[error("--listen is {0}, but the development issuer works on loopback only; listen on 127.0.0.1 or [::1]")]
    NotLocalhost(SocketAddr),
    #[error("--listen requires a fixed port, because the audience of tokens contains it; try 127.0.0.1:8443")]
    EphemeralPort,
    #[error("{}; write it like --url http://127.0.0.1:3001/mcp, or with https:// for another host", .0.join("; "))]
    InvalidUpstream(Vec<String>),
    #[error("the generated configuration has no server")]
    NoServer,
    #[error("{0}; {EXPOSURE_HELP}")]
    Exposure(#[from] ExposureError),
    #[error("cannot write to {}: {cause}", directory.display())]
    Write { directory: PathBuf, cause: Failure },
}

/// The generated rule for one tool.
struct ToolRule<'a> {
    name: &'a str,
    definition: Node<'a>,
    scope: String,
    /// If false, the rule is commented out.
    is_enabled: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    check_arguments(&args)?;
    // Nothing is written to the output directory until the server has listed its tools.
    let config_yaml = render_config(&args)?;
    let temporary_directory = tempfile::tempdir()?;
    let draft_path = temporary_directory.path().join("callward.yaml");
    std::fs::write(&draft_path, &config_yaml)?;
    let server = load_server(&draft_path, &args.directory)?;
    let catalog = fetch_catalog(&server.name, server.upstream, None)?;
    let rules = build_rules(&catalog);

    let files = [
        ("callward.yaml", config_yaml),
        ("policy.yaml", render_policy(&rules)?),
        ("tools.lock", LockFile::from_catalog(&catalog).to_file_contents()),
    ];
    write_files(&args.directory, &files)
        .map_err(|cause| InitError::Write { directory: args.directory.clone(), cause })?;
    print_result(&render_next_steps(&args.directory, args.listen, &rules))
}

fn check_arguments(args: &Args) -> Result<(), InitError> {
    for name in GENERATED_FILES {
        let path = args.directory.join(name);
        if path.exists() {
            return Err(InitError::FileExists(path));
        }
    }
    // The development certificate is valid for these two addresses only.
    if args.listen.ip() != Ipv4Addr::LOCALHOST && args.listen.ip() != Ipv6Addr::LOCALHOST {
        return Err(InitError::NotLocalhost(args.listen));
    }
    if args.listen.port() == 0 {
        return Err(InitError::EphemeralPort);
    }
    Ok(())
}

/// Loads the server of the configuration at `draft_path`. Rejects a command that exposes `output_directory`.
fn load_server(draft_path: &Path, output_directory: &Path) -> Result<PinTarget, InitError> {
    let mut servers = Loader::default().load_pin_targets(draft_path).map_err(|diagnostics| {
        InitError::InvalidUpstream(diagnostics.errors().map(|error| error.message.clone()).collect())
    })?;
    let server = servers.pop().ok_or(InitError::NoServer)?;
    if let UpstreamSettings::Stdio(stdio) = &server.upstream {
        let private = GENERATED_FILES.iter().chain(&RUNTIME_FILES).map(|name| output_directory.join(name)).collect();
        ProtectedPaths { files: Vec::new(), private }.check_command(stdio)?;
    }
    Ok(server)
}

fn write_files(directory: &Path, files: &[(&str, String)]) -> Result<(), Failure> {
    write_credentials(directory)?;
    for (name, contents) in files {
        std::fs::write(directory.join(name), contents)?;
    }
    // `directory` may belong to a project that already has a `.gitignore`, so the entries are appended.
    let mut gitignore = std::fs::File::options().append(true).create(true).open(directory.join(".gitignore"))?;
    Ok(std::io::Write::write_all(&mut gitignore, b"\n# callward\n*.key\naudit.jsonl\nstate/\n")?)
}

/// Quotes `value` as a YAML string, and escapes `${` so that no variable is expanded.
fn quote_yaml_value(value: &str) -> String {
    quote_string(&value.replace("${", "$${"))
}

/// Quotes `name` as a YAML key, and escapes each character that a terminal would interpret.
fn quote_yaml_key(name: &str) -> String {
    let escape_character = |character: char| {
        let is_control = escape_control_characters(&character.to_string()).len() > character.len_utf8();
        if is_control { format!("\\u{:04x}", character as u32) } else { character.into() }
    };
    quote_string(name).chars().map(escape_character).collect()
}

fn render_config(args: &Args) -> Result<String, std::io::Error> {
    let upstream = match &args.url {
        Some(url) => format!("url: {}", quote_yaml_value(url)),
        None => format!(
            "kind: stdio
      command: [{}]
      directory: {}
      process: per_user               # keeps users' state apart; `shared` if all users work on the same data",
            args.command.iter().map(|argument| quote_yaml_value(argument)).collect::<Vec<_>>().join(", "),
            quote_yaml_value(&std::env::current_dir()?.to_string_lossy()),
        ),
    };
    let listen = args.listen;
    Ok(format!(
        "listen: \"{listen}\"
secret_file: secret.key               # the same on every replica
tls:                                  # development certificates; replace them for production
  cert: certs/server.pem
  key: certs/server.key
  client_ca: certs/ca.pem
issuers:
  - issuer: {DEVELOPMENT_ISSUER}   # `callward token` signs for it; it works on loopback only
    jwks: certs/jwks.json
audit: {{path: audit.jsonl}}
# redis: {{url: \"redis://127.0.0.1:6379\"}}              # limits that hold across replicas
# tracing: {{otlp_endpoint: \"http://127.0.0.1:4318\"}}   # traces, for Jaeger
# admin: {{listen: \"127.0.0.1:9464\"}}                   # health and metrics
servers:
  tools:
    public_url: https://{listen}/mcp
    upstream:
      {upstream}
    policy: policy.yaml
    lock: tools.lock                  # a tool that changes is blocked until `callward pin --write`
"
    ))
}

/// Returns one rule for each tool in `catalog`, with the enabled rules first.
fn build_rules(catalog: &Catalog) -> Vec<ToolRule<'_>> {
    let mut rules = Vec::new();
    for (name, tool) in catalog {
        let definition = tool.definition.root();
        let is_read_only = definition.get_path(&["annotations", "readOnlyHint"]).and_then(Node::as_bool) == Some(true);
        // A `*` in a name would be read as a wildcard, and allow other tools too.
        let is_enabled = is_read_only && !name.contains('*');
        rules.push(ToolRule { name, definition, scope: build_scope(name), is_enabled });
    }
    rules.sort_by_key(|rule| (!rule.is_enabled, rule.name));
    rules
}

/// Returns `tool:NAME`. A name with other characters than letters, digits and `_-./` is URL-encoded.
fn build_scope(tool_name: &str) -> String {
    if tool_name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte)) {
        return format!("tool:{tool_name}");
    }
    let encoded_name: String = url::form_urlencoded::byte_serialize(tool_name.as_bytes()).collect();
    format!("tool:{encoded_name}")
}

fn render_policy(rules: &[ToolRule<'_>]) -> Result<String, std::fmt::Error> {
    let mut yaml = String::from(
        "# Nothing is allowed unless a rule allows it, and a result with an ID or card number in it is withheld.\n\
         # Each tool has a scope of its own. Tools that the server does not mark read-only are commented out.\n\
         tools:\n",
    );
    for ToolRule { name, definition, scope, is_enabled } in rules {
        let description = definition.get_str("description").unwrap_or_default();
        let first_line = description.trim().lines().next().unwrap_or_default();
        let summary: String = first_line.chars().take(MAX_SUMMARY_CHARACTERS).collect();
        let key = quote_yaml_key(name);
        let (comment_prefix, read_only) = if *is_enabled { ("", ", read_only: true") } else { ("# ", "") };
        writeln!(yaml, "\n  # {}", escape_control_characters(&summary))?;
        writeln!(yaml, "  {comment_prefix}{key}: {{scopes: [{}]{read_only}}}", quote_string(scope))?;
    }
    Ok(yaml)
}

fn has_required_arguments(definition: Node<'_>) -> bool {
    definition.get_path(&["inputSchema", "required"]).is_some_and(|required| required.elements().next().is_some())
}

fn render_next_steps(directory: &Path, listen: SocketAddr, rules: &[ToolRule<'_>]) -> String {
    let quote_path = |name| quote_for_shell(&directory.join(name).to_string_lossy());
    let config = quote_path("callward.yaml");
    let curl = build_curl_command(directory);
    let url = format!("https://{listen}/mcp");
    let enabled_rules: Vec<_> = rules.iter().filter(|rule| rule.is_enabled).collect();
    // Only a `list…` tool is suggested, because other tools without arguments may export data or the environment.
    let example =
        enabled_rules.iter().find(|rule| rule.name.starts_with("list") && !has_required_arguments(rule.definition));
    let scope_option = match example.or(enabled_rules.last()) {
        Some(rule) => format!(" --scope {}", quote_for_shell(&rule.scope)),
        None => String::new(),
    };
    let request = match example {
        Some(rule) => {
            let body = quote_for_shell(&escape_control_characters(&format!(
                r#"{{"tool_id":{},"arguments":{{}}}}"#,
                quote_string(rule.name)
            )));
            format!("{curl} -H 'Content-Type: application/json' -d {body} {url}/invoke")
        }
        None => format!("{curl} {url}/capabilities"),
    };
    format!(
        "Wrote {}. The server has {} tools: {} marked read-only are allowed, and the rest are commented out in {}.\n\n\
         Start callward:\n\n  callward serve -c {config}\n\nThen, in another terminal:\n\n  \
         TOKEN=$(callward token -c {config} --user tester{scope_option})\n  {request}\n\n\
         A result with an ID, card or mobile number in it is withheld, unless its rule has `output: {{action: mask}}`.\n\
         MCP clients connect to {url}, with the same certificate and token.",
        directory.display(),
        rules.len(),
        enabled_rules.len(),
        quote_path("policy.yaml"),
    )
}
