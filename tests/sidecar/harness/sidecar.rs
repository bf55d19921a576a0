//! Starts the `callward` binary, and reads its log, audit records and metrics.

use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use callward::net::HttpClient;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Client, Setup, TEST_TIMEOUT, wait_for_value};

/// Returns the path of the binary under test. `CALLWARD_TEST_BINARY` names another one, such as an earlier release.
pub fn get_binary_path() -> &'static str {
    static PATH: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("CALLWARD_TEST_BINARY").ok());
    PATH.as_deref().unwrap_or(env!("CARGO_BIN_EXE_callward"))
}

/// A `callward serve` process. Dropping this kills it.
pub struct Sidecar {
    pub setup: Setup,
    pub port: u16,
    admin_port: Option<u16>,
    pub child: Child,
    log_file: String,
}

pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs the binary with `arguments` until it exits.
pub async fn run_binary(arguments: &[&str]) -> CommandOutput {
    CommandOutput::from_command(tokio::process::Command::new(get_binary_path()).args(arguments)).await
}

impl Sidecar {
    /// Starts callward, and waits until it listens. `wrapper` is a command that `exec`s the binary, such as `prlimit`.
    pub async fn start(setup: Setup, wrapper: &[&str]) -> Self {
        let (config, log_file) = (setup.save_config(), format!("stderr-{}.log", rand::random::<u32>()));
        let command_line: Vec<_> = wrapper.iter().copied().chain([get_binary_path(), "serve", "-c", &config]).collect();
        let mut command = Command::new(command_line[0]);
        command.args(&command_line[1..]).envs(setup.env.clone()).stdin(Stdio::null()).stdout(Stdio::piped());
        let child = command.stderr(std::fs::File::create(setup.get_path(&log_file)).unwrap()).spawn().unwrap();
        let mut sidecar = Self { setup, port: 0, admin_port: None, child, log_file };
        let parse_port =
            |log: &str, prefix: &str| log.split_once(prefix)?.1.split_once('\n')?.0.rsplit(':').next()?.parse().ok();
        sidecar.port = wait_for_value("callward to listen", async || {
            assert!(sidecar.child.try_wait().unwrap().is_none(), "callward did not start:\n{}", sidecar.log());
            parse_port(&sidecar.log(), "INFO listening address=")
        })
        .await;
        sidecar.admin_port = parse_port(&sidecar.log(), "admin listening address=");
        sidecar
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}/mcp", self.port)
    }

    pub fn create_client(&self, user: &str, scopes: &str) -> Client {
        Client::new(&self.setup, self.port).with_token(&self.setup.issue_token(user, scopes))
    }

    /// Returns what the process has written to standard error.
    pub fn log(&self) -> String {
        self.setup.read(&self.log_file)
    }

    pub async fn wait_for_log(&self, text: &str) {
        wait_for_value(&format!("`{text}` in the log"), async || self.log().contains(text).then_some(())).await;
    }

    pub fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().unwrap()
    }

    /// Returns the records of the audit log, without an incomplete last line.
    pub fn audit_records(&self) -> Vec<Value> {
        let log = self.setup.read(self.setup.config["audit"]["path"].as_str().unwrap());
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Returns the decision record of `request_id`. Panics unless there is exactly one.
    pub fn get_record(&self, request_id: &str) -> Value {
        let predicate = |record: &Value| record["request_id"] == request_id && record.get("decision").is_some();
        let records: Vec<_> = self.audit_records().into_iter().filter(predicate).collect();
        assert_eq!(records.len(), 1, "records of {request_id}: {records:?}");
        records[0].clone()
    }

    pub async fn wait_for_record(&self, predicate: impl Fn(&Value) -> bool) -> Value {
        wait_for_value("an audit record", async || self.audit_records().into_iter().find(&predicate)).await
    }

    /// Requests `path` from the admin listener, and returns the status and body.
    pub async fn fetch_admin(&self, path: &str) -> (u16, String) {
        let url = format!("http://127.0.0.1:{}{path}", self.admin_port.unwrap());
        let client = HttpClient::new(url::Url::parse(&url).unwrap().into()).unwrap();
        let reply =
            client.fetch(client.build_request(http::Method::GET, "".into()), 1 << 24, TEST_TIMEOUT).await.unwrap();
        (reply.status().as_u16(), String::from_utf8(reply.body().to_vec()).unwrap())
    }

    /// Returns the sum of the metric samples whose line contains all of `substrings`.
    pub async fn sum_metric(&self, substrings: &[&str]) -> f64 {
        let (_, text) = self.fetch_admin("/metrics").await;
        let samples = text
            .lines()
            .filter(|line| !line.starts_with('#') && substrings.iter().all(|substring| line.contains(substring)));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Runs `change`, which edits files, and waits for the reload that follows.
    pub async fn reload(&self, change: impl FnOnce(&Setup)) {
        let count_reloads = || self.log().matches("the configuration is reloaded").count();
        let previous_count = count_reloads();
        change(&self.setup);
        wait_for_value("a reload", async || (count_reloads() > previous_count).then_some(())).await;
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub async fn wait_for_exit_code(&mut self) -> Option<i32> {
        wait_for_value("callward to exit", async || self.child.try_wait().unwrap()).await.code()
    }

    /// Sends SIGTERM, and asserts that the exit code is 0.
    pub async fn stop(&mut self) {
        self.send_signal(Signal::TERM);
        assert_eq!(self.wait_for_exit_code().await, Some(0), "{}", self.log());
    }

    /// Sends SIGKILL, and waits for the process to exit.
    pub fn kill(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let get_last_lines =
                |text: String| text.lines().rev().take(12).map(|line| format!("{line:.700}\n")).collect::<String>();
            eprintln!(
                "the end of the log, newest first:\n{}{}",
                get_last_lines(self.log()),
                get_last_lines(self.setup.read("audit.jsonl"))
            );
        }
    }
}

impl CommandOutput {
    /// Runs `command` until it exits, and returns its exit code and output.
    pub async fn from_command(command: &mut tokio::process::Command) -> Self {
        let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
        let output = tokio::time::timeout(TEST_TIMEOUT * 2, output)
            .await
            .expect("timed out waiting for the command to exit")
            .unwrap();
        let decode = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap_or(-1), stdout: decode(output.stdout), stderr: decode(output.stderr) }
    }
}
