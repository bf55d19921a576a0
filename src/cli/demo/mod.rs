//! `callward demo`: a sample bank, callward in front of it, and real calls that demonstrate each control.

mod bank;
mod environment;
mod scenarios;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use tokio::net::TcpListener;

use self::bank::Bank;
use self::environment::Environment;
use self::scenarios::run_scenarios;
use super::{Failure, block_on, build_curl_command, listen_for_termination, print_line, quote_for_shell};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  callward demo\n  callward demo --serve")]
pub struct Args {
    /// Keep running, and print `curl` commands to try.
    #[arg(long)]
    serve: bool,
    /// Run only the sample bank server, unprotected, at this address.
    #[arg(long, value_name = "ADDRESS", conflicts_with = "serve")]
    bank: Option<SocketAddr>,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    block_on(async {
        let shutdown = listen_for_termination()?;
        match args.bank {
            Some(address) => serve_bank(address, shutdown).await?,
            None => run_demo(args.serve, shutdown).await?,
        }
        Ok(ExitCode::SUCCESS)
    })
}

async fn serve_bank(address: SocketAddr, shutdown: impl Future<Output = ()>) -> Result<(), Failure> {
    let listener = TcpListener::bind(address).await.map_err(|error| format!("cannot listen on {address}: {error}"))?;
    print_line(&format!("The sample bank is at http://{}/mcp", listener.local_addr()?))?;
    tokio::select! {
        result = Arc::<Bank>::default().serve(listener) => Ok(result?),
        () = shutdown => Ok(()),
    }
}

/// Runs the scenarios. If `is_interactive`, prints example commands instead and serves until `shutdown`.
async fn run_demo(is_interactive: bool, shutdown: impl Future<Output = ()>) -> Result<(), Failure> {
    let (environment, app) = Environment::start().await?;
    let demo = async {
        if !is_interactive {
            return run_scenarios(&environment).await;
        }
        print_example_commands(&environment)?;
        std::future::pending().await
    };
    let mut result = Ok(());
    let completion = async {
        tokio::select! {
            demo_result = demo => result = demo_result,
            () = shutdown => {}
        }
    };
    app.run_until(completion).await;
    result
}

fn print_example_commands(environment: &Environment) -> Result<(), Failure> {
    let curl = build_curl_command(environment.directory());
    let url = &environment.url;
    let token = environment.issue_token("accounts:read crm:read")?;
    let build_command = |name: &str, arguments: &str| {
        let message = format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{name}","arguments":{arguments}}}}}"#
        );
        format!("{curl} -H 'Content-Type: application/json' -d '{message}' {url}")
    };
    let [permitted, masked, blocked] = [
        build_command("get_stock_price", r#"{"symbol":"ACME"}"#),
        build_command("get_customer", r#"{"customer_id":"C-1"}"#),
        build_command("export_cards", "{}"),
    ];
    let quote_path = |name| quote_for_shell(&environment.get_path(name).to_string_lossy());
    print_line(&format!(
        "callward is up at {url}. Try these in another terminal, and press Ctrl-C here to stop.\n\n\
         TOKEN={token}\n\n# The tools that this token may use\n{curl} {url}/capabilities\n\n\
         # Permitted\n{permitted}\n\n# Masked\n{masked}\n\n# Blocked\n{blocked}\n\n\
         # The records\ncallward audit search -c {}\n\nThe policy reloads when you edit it: {}",
        quote_path("callward.yaml"),
        quote_path("bank.yaml"),
    ))?;
    Ok(())
}
