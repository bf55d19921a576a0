//! The command line: one file for each command.

mod audit;
mod cases;
mod check;
mod claims;
mod connect;
mod demo;
mod explain;
mod init;
mod login;
mod pin;
mod scan;
mod serve;
mod test;
mod token;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Diagnostics;
use crate::desktop::sanitize_for_terminal;
use crate::dev::Failure;
use crate::types::escape_control_characters;
use crate::types::find_similar_names;

/// The exit code of a command that ran and found a problem, such as a failed case, a changed tool or a broken chain.
const EXIT_FINDINGS: u8 = 1;
/// The exit code of a command that could not run to completion.
const EXIT_ERROR: u8 = 2;

const EXAMPLES: &str = "Examples:
  callward demo                                          Demonstrate every control
  callward init guard --url http://127.0.0.1:3001/mcp    Write a configuration for your server
  callward serve -c guard/callward.yaml                  Run it";

/// A policy sidecar for MCP tool servers: mTLS, scopes, rate limits, output scanning, audit and traces.
#[derive(Parser)]
#[command(name = "callward", version, after_help = EXAMPLES)]
enum Command {
    /// Demonstrate each control on a sample bank server. Needs no other software.
    Demo(demo::Args),
    /// List the tools of a running server, and write a configuration and a policy for it.
    Init(init::Args),
    /// Enforce the policies in front of the configured servers.
    Serve(serve::Args),
    /// List every problem in the configuration and its policies, offline.
    Check(check::Args),
    /// Print a token from the development key that `init` generated.
    Token(token::Args),
    /// Show how the live tools differ from the lock file, or accept them.
    Pin(pin::Args),
    /// Run policy test cases, offline.
    Test(test::Args),
    /// Show one decision and the rule that made it, offline.
    Explain(explain::Args),
    /// Find or mask ID, card and mobile numbers in JSON or text.
    #[command(
        after_help = "Examples:\n  callward scan result.json\n  callward scan --mask < notes.txt\n\nExits 1 if it finds something."
    )]
    Scan(scan::Args),
    /// Verify, search or report on audit logs.
    Audit(audit::Args),
    /// Sign in with the device flow, for `connect`.
    Login(login::Args),
    /// Bridge a desktop MCP client's stdio to a server behind callward.
    Connect(connect::Args),
    /// Print a completion script for a shell.
    #[command(after_help = "Example:\n  source <(callward completions bash)")]
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
    /// Print the JSON Schema of a kind of file, for editors.
    #[command(after_help = "Example:\n  callward schema policy > policy.schema.json\n\n\
        Then begin the policy with `# yaml-language-server: $schema=policy.schema.json`.")]
    Schema {
        /// The kind of file.
        file: FileKind,
    },
}

#[derive(Clone, clap::ValueEnum)]
enum FileKind {
    Config,
    Policy,
}

#[derive(clap::Args)]
struct ConfigFile {
    /// The configuration file.
    #[arg(short = 'c', long = "config", value_name = "FILE", default_value = "callward.yaml")]
    path: PathBuf,
}

pub fn run() -> ExitCode {
    // The Redis client uses the process's default provider. Installing fails only if one is already installed.
    drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
    match dispatch_command(Command::parse()) {
        Ok(exit_code) => exit_code,
        Err(error) => {
            drop(write!(anstream::stderr(), "{}", render_error(&error)));
            EXIT_ERROR.into()
        }
    }
}

fn render_error(error: &Failure) -> String {
    if let Some(problems) = error.downcast_ref::<Diagnostics>() {
        return problems.render();
    }
    // A reader such as `head` closes the pipe on purpose, which needs no message.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return String::new();
    }
    format!("error: {}\n", escape_control_characters(&error.to_string()))
}

fn dispatch_command(command: Command) -> Result<ExitCode, Failure> {
    match command {
        Command::Demo(args) => demo::run(args),
        Command::Init(args) => init::run(args),
        Command::Serve(args) => serve::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Token(args) => token::run(args),
        Command::Pin(args) => pin::run(&args),
        Command::Test(args) => test::run(&args),
        Command::Explain(args) => explain::run(args),
        Command::Scan(args) => scan::run(args),
        Command::Login(args) => login::run(args),
        Command::Connect(args) => connect::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "callward", &mut script);
            print_result(&String::from_utf8_lossy(&script))
        }
        Command::Schema { file: FileKind::Config } => print_result(include_str!("../config/config.schema.json")),
        Command::Schema { file: FileKind::Policy } => print_result(include_str!("../config/policy.schema.json")),
    }
}

/// Writes `text` and one line break to standard output. Colour codes are removed unless that is a terminal.
fn print_line(text: &str) -> std::io::Result<()> {
    writeln!(anstream::stdout(), "{}", text.trim_end_matches('\n'))
}

/// Prints `text` as the last step of a successful command.
fn print_result(text: &str) -> Result<ExitCode, Failure> {
    print_line(text)?;
    Ok(ExitCode::SUCCESS)
}

/// Runs `future` on a new single-threaded runtime.
fn block_on<T>(future: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(future);
    // Dropping the runtime would wait for its blocking tasks, so a hanging DNS lookup would delay the exit.
    runtime.shutdown_background();
    result
}

/// Sanitizes an error of `login` or `connect`, which can quote text from a server.
fn sanitize_error(error: impl std::error::Error) -> Failure {
    sanitize_for_terminal(&error.to_string()).into()
}

/// Installs handlers for SIGTERM and SIGINT, and returns a future that completes at the first such signal.
fn listen_for_termination() -> Result<impl Future<Output = ()>, Failure> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[derive(Debug, thiserror::Error)]
enum ServerSelectionError {
    #[error("there are several servers; name one of: {}", .0.join(", "))]
    Ambiguous(Vec<String>),
    #[error("there is no server {name}; did you mean {suggestion}?")]
    Misspelled { name: String, suggestion: String },
    #[error("there is no server {name}; there are: {}", known_names.join(", "))]
    Unknown { name: String, known_names: Vec<String> },
}

/// Returns the server named `requested_name`. If that is `None`, returns the only server.
fn select_server<'a, T>(
    servers: &'a [T],
    get_name: impl Fn(&'a T) -> &'a str,
    requested_name: Option<&str>,
) -> Result<&'a T, ServerSelectionError> {
    let list_names = || servers.iter().map(|server| get_name(server).to_owned()).collect();
    let name = match (requested_name, servers) {
        (Some(name), _) => name,
        (None, [server]) => return Ok(server),
        (None, _) => return Err(ServerSelectionError::Ambiguous(list_names())),
    };
    if let Some(server) = servers.iter().find(|server| get_name(server) == name) {
        return Ok(server);
    }
    Err(match find_similar_names(name, servers.iter().map(&get_name)).first() {
        Some(&suggestion) => ServerSelectionError::Misspelled { name: name.into(), suggestion: suggestion.into() },
        None => ServerSelectionError::Unknown { name: name.into(), known_names: list_names() },
    })
}

/// Quotes `word` for a POSIX shell, unless all of its characters are safe without quotes.
fn quote_for_shell(word: &str) -> String {
    let is_safe =
        !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:=@,+".contains(&byte));
    if is_safe { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// Returns the start of a `curl` command that presents the development client certificate in `directory`.
fn build_curl_command(directory: &std::path::Path) -> String {
    let quote_path = |name| quote_for_shell(&directory.join("certs").join(name).to_string_lossy());
    format!(
        "curl -sS --cacert {} --cert {} --key {} -H \"Authorization: Bearer $TOKEN\"",
        quote_path("ca.pem"),
        quote_path("client.pem"),
        quote_path("client.key")
    )
}
