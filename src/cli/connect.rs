//! `callward connect`: a stdio MCP server that forwards to a server behind callward.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::{Failure, block_on, listen_for_termination, sanitize_error};
use crate::desktop::Endpoint;
use crate::desktop::bridge::{BridgeSettings, run_bridge};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  callward connect https://tools.example.com/mcp --cert laptop.pem --key laptop.key --ca ca.pem\n\n\
    An MCP client starts this as its stdio server. Run `callward login` first, or give --token-file."
)]
pub struct Args {
    #[command(flatten)]
    endpoint: Endpoint,
    /// A file with a bare token, read for every request, instead of `callward login`
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The maximum time that a request may go without receiving data
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

pub fn run(Args { endpoint, token_file, timeout }: Args) -> Result<ExitCode, Failure> {
    block_on(async {
        run_bridge(BridgeSettings { endpoint, token_file, timeout }, listen_for_termination()?)
            .await
            .map_err(sanitize_error)?;
        Ok(ExitCode::SUCCESS)
    })
}
