//! Real servers and SDK clients, which `tests/run` installs. See `tests/peers/README.md`.

use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

use super::{Sidecar, TEST_TIMEOUT};

/// Returns the path of the launcher `name`, such as `node` or `python`.
pub fn get_launcher_path(name: &str) -> String {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-tools");
    let path = format!("{}/bin/{name}", std::env::var("CALLWARD_TEST_TOOLS").unwrap_or(default.into()));
    assert!(Path::new(&path).exists(), "{path} is missing: run the tests with tests/run");
    path
}

pub fn get_peer_script_path(name: &str) -> String {
    format!("{}/tests/peers/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A server process. Dropping this closes its standard input, which makes it exit.
pub struct Peer {
    pub port: u16,
    output: Lines<BufReader<ChildStdout>>,
    _child: Child,
}

impl Peer {
    pub async fn start(launcher: &str, script: &str, arguments: &[&str]) -> Self {
        Self::start_with_env(launcher, script, arguments, &[]).await
    }

    pub async fn start_with_env(launcher: &str, script: &str, arguments: &[&str], env: &[(&str, &str)]) -> Self {
        let mut command = Command::new(get_launcher_path(launcher));
        command.arg(get_peer_script_path(script)).args(arguments).envs(env.iter().copied());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut peer = Self { port: 0, output: BufReader::new(child.stdout.take().unwrap()).lines(), _child: child };
        peer.port = peer.next_port().await;
        peer
    }

    /// Reads the next line of standard output, and returns the port number at its end.
    pub async fn next_port(&mut self) -> u16 {
        let line = timeout(TEST_TIMEOUT * 2, self.output.next_line())
            .await
            .expect("timed out waiting for the peer to print its port")
            .unwrap()
            .expect("the peer exited before it printed its port");
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub fn base_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        self.base_url() + "/mcp"
    }

    /// Runs `script` with `input` on standard input until it exits, and returns its standard output.
    pub async fn run(launcher: &str, script: &str, arguments: &[&str], input: &str) -> String {
        let mut command = Command::new(get_launcher_path(launcher));
        command
            .arg(get_peer_script_path(script))
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        let output = timeout(TEST_TIMEOUT * 3, child.wait_with_output())
            .await
            .expect("timed out waiting for the script to exit")
            .unwrap();
        assert!(output.status.success(), "{script} failed: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

/// The client of an official SDK, and its protocol negotiation mode.
#[derive(Clone, Copy, Debug)]
pub struct Sdk {
    pub name: &'static str,
    launcher: &'static str,
    script: &'static str,
    version: &'static str,
    /// `legacy` uses a session-based revision. `auto` tries the stateless revision first.
    pub negotiation_mode: &'static str,
}

pub const SDKS: [Sdk; 4] = [
    Sdk { name: "typescript 1", launcher: "node", script: "client.mjs", version: "1", negotiation_mode: "legacy" },
    Sdk { name: "typescript 2", launcher: "node", script: "client.mjs", version: "2", negotiation_mode: "auto" },
    Sdk { name: "python 1", launcher: "python-mcp1", script: "client.py", version: "", negotiation_mode: "legacy" },
    Sdk { name: "python 2", launcher: "python", script: "client.py", version: "", negotiation_mode: "auto" },
];

impl Sdk {
    /// Runs `steps` in one session with `sidecar`, and returns the outcome of each.
    pub async fn run(self, sidecar: &Sidecar, token: &str, steps: Value) -> Vec<Value> {
        let get_path = |name| sidecar.setup.get_path(name);
        self.run_plan(json!({
            "url": sidecar.url(), "token": token, "ca": get_path("ca.pem"), "cert": get_path("client.pem"), "key": get_path("client.key"),
            "capabilities": ["elicitation", "sampling"], "steps": steps,
        }))
        .await
    }

    pub async fn run_plan(self, mut plan: Value) -> Vec<Value> {
        plan["negotiation_mode"] = json!(self.negotiation_mode);
        let arguments: Vec<_> = [self.version].into_iter().filter(|version| !version.is_empty()).collect();
        serde_json::from_str(&Peer::run(self.launcher, self.script, &arguments, &plan.to_string()).await).unwrap()
    }
}
