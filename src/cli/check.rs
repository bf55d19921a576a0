//! `callward check`

use std::io::Write;
use std::process::ExitCode;

use serde_json::json;

use super::{ConfigFile, EXIT_ERROR, Failure, print_line};
use crate::config::Loader;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  callward check -c callward.yaml\n\nExits 0 if `serve` would accept the files, and 2 if not."
)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Print the problems as JSON.
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let loader = Loader::default();
    let config = loader.load_config(&args.config.path);
    let diagnostics = loader.diagnostics();
    let exit_code = if config.is_ok() { ExitCode::SUCCESS } else { EXIT_ERROR.into() };
    if args.json {
        print_line(&json!({"valid": config.is_ok(), "problems": diagnostics}).to_string())?;
        return Ok(exit_code);
    }
    write!(anstream::stderr(), "{}", diagnostics.render())?;
    let path = args.config.path.display();
    let error_count = diagnostics.errors().count();
    let warnings = format_count(diagnostics.0.len() - error_count, "warning");
    let summary = match &config {
        Ok(config) => {
            let rule_count = config.servers.iter().map(|server| server.rules.policy.rules().count()).sum();
            let servers = format_count(config.servers.len(), "server");
            format!("{path} is valid: {servers}, {}, {warnings}", format_count(rule_count, "rule"))
        }
        Err(_) => format!("{path} is not valid: {}, {warnings}", format_count(error_count, "error")),
    };
    print_line(&summary)?;
    Ok(exit_code)
}

/// Returns `count` followed by `noun` in the singular or the plural.
fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
