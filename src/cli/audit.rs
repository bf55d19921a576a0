//! `callward audit`: verifies, searches and summarises audit logs.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::{ConfigFile, EXIT_FINDINGS, Failure};
use crate::audit::search::{self, Format, Query};
use crate::audit::{self, report, verify};
use crate::config::Loader;
use crate::crypto::Secret;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  callward audit verify -c callward.yaml
  callward audit search -c callward.yaml --decision blocked --since 24h
  callward audit report -c callward.yaml > report.html")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check that no record was edited, added, removed or moved. If one was, name the first such line and exit 1
    #[command(after_help = "Examples:
  callward audit verify -c callward.yaml
  callward audit verify -c callward.yaml audit.jsonl audit.jsonl.1 <(zcat audit.jsonl.2.gz)
  callward audit verify -c callward.yaml --checkpoint stderr.log")]
    Verify {
        #[command(flatten)]
        sources: Sources,
        #[command(flatten)]
        checkpoints: Checkpoints,
        /// Print the result as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print the records that meet every condition given
    #[command(after_help = "Examples:
  callward audit search -c callward.yaml --decision blocked --since 24h
  callward audit search -c callward.yaml --request-id 6f1c0e0b8f0a4c1d9b7e2a5d3c4f8e90
  callward audit search -c callward.yaml --value '138 0013 8000' | jq -r .user")]
    Search {
        #[command(flatten)]
        sources: Sources,
        #[command(flatten)]
        query: Query,
        /// Print the log's unchanged lines, which is the default when the output is not a terminal
        #[arg(long)]
        json: bool,
    },
    /// Print one self-contained HTML page: what was blocked, when, why, and for whom
    #[command(after_help = "Examples:
  callward audit report -c callward.yaml > report.html
  callward audit report -c callward.yaml --since 7d --jaeger http://localhost:16686 > week.html")]
    Report {
        #[command(flatten)]
        sources: Sources,
        #[command(flatten)]
        checkpoints: Checkpoints,
        #[command(flatten)]
        options: report::Options,
    },
}

#[derive(clap::Args)]
struct Sources {
    #[command(flatten)]
    config: ConfigFile,
    /// Log files, in any order; - is standard input. Default: `audit.path` if it is set, otherwise standard input
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
}

#[derive(clap::Args)]
struct Checkpoints {
    /// A copy of callward's standard error; the logs must match each checkpoint in it. May be repeated
    #[arg(long = "checkpoint", value_name = "FILE")]
    files: Vec<PathBuf>,
}

impl Args {
    fn sources(&self) -> &Sources {
        let (Command::Verify { sources, .. } | Command::Search { sources, .. } | Command::Report { sources, .. }) =
            &self.command;
        sources
    }
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let evidence = Loader::default().load_audit_config(&args.sources().config.path)?;
    let secrets = &[vec![evidence.secret], evidence.previous_secrets].concat();
    let logs = match (args.sources().logs.as_slice(), evidence.audit_path) {
        ([], Some(log)) => vec![log],
        ([], None) if io::stdin().is_terminal() => {
            return Err(audit::Error::NoLog.into());
        }
        ([], None) => vec!["-".into()],
        (paths, _) => paths.to_vec(),
    };
    let (output_result, exit_code) = match args.command {
        Command::Verify { checkpoints, json, .. } => {
            let verification = verify::verify(&logs, secrets, &checkpoints.files)?;
            let text =
                if json { verification.to_json().map_err(audit::Error::Json)? } else { verification.to_string() };
            (print_line(&text), if verification.is_intact() { ExitCode::SUCCESS } else { EXIT_FINDINGS.into() })
        }
        Command::Search { query, json, .. } => (print_matches(&logs, secrets, &query, json), ExitCode::SUCCESS),
        Command::Report { checkpoints, options, .. } => {
            (print_line(&report::render_report(&logs, secrets, &checkpoints.files, &options)?), ExitCode::SUCCESS)
        }
    };
    match output_result {
        Ok(()) => Ok(exit_code),
        // A reader such as `head` closes the pipe early, which is not a failure.
        Err(audit::Error::Write(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(exit_code),
        Err(error) => Err(error.into()),
    }
}

fn print_line(text: &str) -> Result<(), audit::Error> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn print_matches(logs: &[PathBuf], secrets: &[Secret], query: &Query, json: bool) -> Result<(), audit::Error> {
    let is_terminal = io::stdout().is_terminal();
    let (format, mut output): (_, Box<dyn Write>) = if !is_terminal {
        (Format::JsonLines, Box::new(BufWriter::with_capacity(64 << 10, io::stdout())))
    } else if json {
        (Format::JsonLines, Box::new(io::stdout()))
    } else {
        (Format::Listing, Box::new(anstream::stdout()))
    };
    let result = search::search_logs(logs, secrets, query, format, &mut output)?;
    output.flush()?;
    for warning in &result.warnings {
        writeln!(io::stderr(), "{warning}")?;
    }
    if is_terminal {
        writeln!(io::stderr(), "{}", result.summary())?;
    }
    Ok(())
}
