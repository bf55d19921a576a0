//! `callward login`: signs in with the OAuth device flow, for `callward connect`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::{Failure, block_on, sanitize_error};
use crate::desktop::Endpoint;
use crate::desktop::login::{LoginSettings, run_login};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  callward login https://tools.example.com/mcp --client-id callward-desktop \\\n    \
    --cert laptop.pem --key laptop.key --ca ca.pem\n\nIt then prints the configuration for your MCP client."
)]
pub struct Args {
    #[command(flatten)]
    endpoint: Endpoint,
    /// The ID of a public client at the identity provider
    #[arg(long, value_name = "ID")]
    client_id: String,
    /// A scope to request; may be repeated. Default: the scopes that callward advertises, and offline_access
    #[arg(long)]
    scope: Vec<String>,
    /// The identity provider to use, if callward accepts several
    #[arg(long, value_name = "URL")]
    issuer: Option<String>,
    /// The CA that issued the identity provider's certificate. Default: the system's roots
    #[arg(long, value_name = "FILE")]
    issuer_ca: Option<PathBuf>,
    /// Omit the `resource` parameter, for a provider that rejects it (Entra ID)
    #[arg(long)]
    no_resource: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let Args { endpoint, client_id, scope, issuer, issuer_ca, no_resource } = args;
    let settings = LoginSettings { endpoint, client_id, scopes: scope, issuer, issuer_ca, send_resource: !no_resource };
    block_on(async { run_login(settings).await.map_err(sanitize_error) })?;
    Ok(ExitCode::SUCCESS)
}
