//! `callward pin`: compares each server's live tool definitions with its lock file, and updates that file.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tracing_subscriber::layer::SubscriberExt;

use super::{ConfigFile, EXIT_FINDINGS, Failure, block_on, print_line, select_server};
use crate::app::create_upstream;
use crate::catalog::{Catalog, LockChange, LockFile};
use crate::config::{Loader, UpstreamSettings, read_lock};
use crate::desktop::read_token_file;
use crate::net::MemoryBudget;
use crate::protocol::json::Document;
use crate::scan::LogMasker;
use crate::telemetry::log::ProcessLog;
use crate::types::escape_control_characters;
use crate::types::{Caller, Claims};

/// This allows for a server that is downloaded at its first start, as with `npx`.
const LIST_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  callward pin -c callward.yaml\n  callward pin -c callward.yaml --write\n\nExits 1 if a tool differs."
)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Accept the live definitions.
    #[arg(long)]
    write: bool,
    /// Only this server.
    #[arg(long)]
    server: Option<String>,
    /// A user's token, for a server that accepts only per-user credentials.
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Print the changes as JSON.
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let servers = Loader::default().load_pin_targets(&args.config.path)?;
    let mut selected = match &args.server {
        Some(name) => vec![select_server(&servers, |server| &server.name, Some(name))?],
        None => servers.iter().collect(),
    };
    selected.retain(|server| server.lock_file.is_some());
    if selected.is_empty() {
        return Err("no lock file is configured; add `lock: tools.lock` to the server".into());
    }
    let caller = args.token_file.as_deref().map(load_caller).transpose()?;

    let mut json_report = BTreeMap::new();
    let mut lines = Vec::new();
    let mut has_changes = false;
    for server in selected {
        let Some(path) = server.lock_file.as_deref() else { continue };
        let name = &server.name;
        let pinned = if path.exists() { read_lock(path)? } else { LockFile::default() };
        let live = LockFile::from_catalog(&fetch_catalog(name, server.upstream.clone(), caller.clone())?);
        let changes = pinned.list_changes(&live);
        has_changes |= !changes.is_empty();
        for line in changes.iter().flat_map(describe_change) {
            lines.push(escape_control_characters(&format!("{name}: {line}")));
        }
        if changes.is_empty() {
            lines.push(format!("{name}: all {} tools are as pinned", live.tool_names().count()));
        } else if args.write {
            lines.push(format!("{name}: accepted, and written to {}", path.display()));
        } else {
            lines.push(format!("{name}: new and changed tools are hidden and blocked until you run this with --write"));
        }
        json_report.insert(name, serde_json::to_value(&changes)?);
        if args.write && pinned != live {
            replace_file(path, &live.to_file_contents())
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
    }
    print_line(&if args.json { serde_json::to_string(&json_report)? } else { lines.join("\n") })?;
    Ok(if has_changes && !args.write { EXIT_FINDINGS.into() } else { ExitCode::SUCCESS })
}

/// Lists the tools of a running `upstream`. A stdio server's standard error is masked and written to standard error.
pub fn fetch_catalog(
    name: &Arc<str>,
    upstream: UpstreamSettings,
    caller: Option<Arc<Caller>>,
) -> Result<Catalog, Failure> {
    let log = ProcessLog::start(Arc::new(LogMasker::new(|_| [0; 32])))?;
    let _subscriber_guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(log.clone()));
    let catalog = block_on(async {
        let upstream_state = create_upstream(name, upstream, MemoryBudget::unlimited(), Default::default())?;
        let catalog = tokio::time::timeout(LIST_TIMEOUT, upstream_state.read_catalog(caller)).await;
        upstream_state.close().await;
        let catalog = catalog
            .map_err(|_| format!("the server `{name}` did not list its tools in {} seconds", LIST_TIMEOUT.as_secs()))?;
        Ok(catalog.map_err(|refusal| format!("cannot list the tools of the server `{name}`: {refusal}"))?)
    });
    log.flush();
    catalog
}

/// Builds a caller for the token in the file at `path`. Only the upstream or its identity provider verifies the token.
fn load_caller(path: &Path) -> Result<Arc<Caller>, Failure> {
    let claims = Claims::for_offline_evaluation("callward-pin", Vec::new(), Vec::new(), Document::parse("{}")?);
    Ok(Arc::new(Caller::new(claims, read_token_file(path)?, |_| Arc::default())))
}

fn describe_change(change: &LockChange<'_>) -> Vec<String> {
    let format_value = |value: &Option<&Value>| value.map_or("(nothing)".to_owned(), Value::to_string);
    match change {
        LockChange::Added { tool, live } => vec![format!("+ {tool} is new: {}", Value::Object((*live).clone()))],
        LockChange::Removed { tool } => vec![format!("- {tool} is gone")],
        LockChange::Changed { tool, member, pinned, live } => {
            vec![
                format!("~ {tool} has another {member}"),
                format!("    pinned: {}", format_value(pinned)),
                format!("    live:   {}", format_value(live)),
            ]
        }
    }
}

/// Replaces the file at `path` atomically, so that a running callward never reads a partial file.
fn replace_file(path: &Path, contents: &str) -> std::io::Result<()> {
    let directory = match path.parent() {
        Some(parent) if !parent.is_empty() => parent,
        _ => Path::new("."),
    };
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(contents.as_bytes())?;
    file.as_file().set_permissions(std::fs::Permissions::from_mode(0o644))?;
    file.persist(path)?;
    Ok(())
}
