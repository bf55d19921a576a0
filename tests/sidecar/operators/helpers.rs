//! Helpers that run callward commands and create their input files.

use std::path::{Path, PathBuf};

use tokio::process::Command;

use crate::harness::*;

/// No offline command connects to it.
pub const UPSTREAM: &str = "http://127.0.0.1:3001/mcp";

pub fn get_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read_repository_file(path: &str) -> String {
    std::fs::read_to_string(get_repository_path(path)).unwrap()
}

pub fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// Creates a setup with `policy` and the sample bank's lock file.
pub fn create_bank_setup(policy: &str) -> Setup {
    let setup = Setup::new(UPSTREAM, policy).with_config("servers.bank.lock", json!("tools.lock"));
    setup.write("tools.lock", read_repository_file("policies/bank.lock"));
    setup.save_config();
    setup
}

/// Runs callward in the directory of `setup`, which contains `callward.yaml`.
pub async fn run_callward(setup: &Setup, arguments: &[&str]) -> CommandOutput {
    let mut command = Command::new(get_binary_path());
    CommandOutput::from_command(command.args(arguments).envs(setup.env.clone()).current_dir(setup.directory())).await
}

/// Returns a command that runs `script` in `directory`, with `callward` on its `PATH`.
pub fn build_shell_command(directory: &Path, script: &str) -> Command {
    let binary_directory = Path::new(get_binary_path()).parent().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(directory).env("no_proxy", "*").kill_on_drop(true);
    shell.env("PATH", format!("{}:{}", binary_directory.display(), std::env::var("PATH").unwrap()));
    shell
}

/// Runs `check`, and formats each diagnostic as `severity file:line: message; help`.
pub async fn run_check(setup: &Setup) -> Vec<String> {
    let output = run_callward(setup, &["check", "--json"]).await;
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(output.code, if report["valid"] == true { 0 } else { 2 });
    let format_diagnostic = |diagnostic: &Value| {
        let [severity, file, message, help] =
            ["severity", "file", "message", "help"].map(|key| diagnostic[key].as_str().unwrap());
        format!("{severity} {file}:{}: {message}; {help}", diagnostic["line"])
    };
    report["problems"].as_array().unwrap().iter().map(format_diagnostic).collect()
}

/// Returns the JSON Schema of `config` or `policy`, as the binary prints it.
pub async fn fetch_schema(kind: &str) -> Value {
    serde_json::from_str(&run_binary(&["schema", kind]).await.stdout).unwrap()
}

/// Returns `value` and each of its descendants, with its JSON pointer.
pub fn list_json_pointers(value: &Value) -> Vec<(String, &Value)> {
    let children: Vec<_> = match value {
        Value::Object(members) => members.iter().map(|(key, child)| (encode_pointer_segment(key), child)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(index, child)| (format!("/{index}"), child)).collect(),
        _ => Vec::new(),
    };
    let descendants = children.into_iter().flat_map(|(first, child)| {
        list_json_pointers(child).into_iter().map(move |(rest, value)| (format!("{first}{rest}"), value))
    });
    [(String::new(), value)].into_iter().chain(descendants).collect()
}

/// Encodes `key` as one segment of a JSON pointer.
pub fn encode_pointer_segment(key: &str) -> String {
    format!("/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// Writes a placeholder for each file that `config` references and `setup` lacks.
pub fn write_placeholder_files(setup: &Setup, config: &Value) {
    for name in list_json_pointers(config).into_iter().filter_map(|(_, value)| value.as_str()) {
        let contents = match name.rsplit_once('.').map(|(_, extension)| extension) {
            _ if name.starts_with("specs/") => read_repository_file(&format!("policies/expenses/{name}")),
            _ if name.starts_with("secrets/") => "an example".into(),
            Some("pem") => setup.read("server.pem"),
            Some("key") => setup.read("server.key"),
            Some("yaml") => OPEN_POLICY.into(),
            Some("lock") => read_repository_file("policies/bank.lock"),
            _ => continue,
        };
        if !name.starts_with('/') && !setup.get_path(name).exists() {
            setup.write(name, contents);
        }
    }
}

#[track_caller]
pub fn assert_contains_all(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}
