//! The `callward audit` commands, on logs that the real binary wrote. `tests/audit` tests the details.

use std::fs::{self, File};
use std::process::Command;

use rustix::process::Signal;

use crate::harness::*;

const LOG: &str = "audit.jsonl";

async fn create_setup() -> (Mock, Setup) {
    let mock = Mock::start_default().await.with_tool_names(&["echo"]);
    let setup = Setup::new(&mock.url, "tools: {echo: {anyone: true, read_only: true, extra_arguments: allow}}");
    (mock, setup)
}

/// The command runs in the setup's directory, so that `arguments` can use relative file names.
fn build_audit_command(setup: &Setup, arguments: &str) -> Command {
    let mut command = Command::new(get_binary_path());
    command.arg("audit").args(arguments.split(' ')).args(["-c", &setup.save_config()]).current_dir(setup.directory());
    command
}

/// The command must exit with `code` and print each of `phrases`. Returns all that it printed.
#[track_caller]
fn assert_output(setup: &Setup, arguments: &str, code: i32, phrases: &[&str]) -> String {
    let output = build_audit_command(setup, arguments).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{text}");
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{text}");
    text
}

/// Returns the field `key` of each matching record.
fn search_field(setup: &Setup, arguments: &str, key: &str) -> Vec<Value> {
    let text = assert_output(setup, &format!("search {arguments}"), 0, &[]);
    text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[key].take()).collect()
}

async fn send_call(sidecar: &Sidecar) {
    sidecar.create_client("user-1", "read").call_tool("echo", json!({})).await;
}

/// Stops the process, and saves its standard error in `file`.
async fn stop_and_save_stderr(mut sidecar: Sidecar, file: &str) {
    sidecar.stop().await;
    sidecar.setup.write(file, sidecar.log());
}

async fn serve_one_call(setup: &Setup, stderr_file: &str) {
    let sidecar = setup.clone().start().await;
    send_call(&sidecar).await;
    stop_and_save_stderr(sidecar, stderr_file).await;
}

#[tokio::test]
async fn a_log_verifies_across_restarts_and_a_crash_until_it_is_edited() {
    let (_mock, setup) = create_setup().await;
    serve_one_call(&setup, "first.err").await;
    let mut crashing = setup.clone().start().await;
    send_call(&crashing).await;
    crashing.kill();
    // A kill seldom lands inside a write, so the torn line is added here.
    setup.write(LOG, setup.read(LOG) + r#"{"v":1,"chain":"abc"#);
    serve_one_call(&setup, "third.err").await;
    let verify = "verify --checkpoint first.err --checkpoint third.err";
    assert_output(&setup, verify, 0, &["Intact", "in 3 chains", "no `stop`", "torn by a crash"]);

    setup.write(LOG, setup.read(LOG).replacen("user-1", "user-2", 1));
    assert_output(&setup, verify, 1, &["NOT INTACT: 1 problem", "audit.jsonl:2: problem"]);
    let result: Value = serde_json::from_str(&assert_output(&setup, "verify --json", 1, &[])).unwrap();
    assert_eq!((&result["intact"], &result["problems"][0]["line"]), (&json!(false), &json!(2)));
}

#[tokio::test]
async fn checkpoints_on_stderr_detect_a_truncated_or_removed_chain() {
    let (_mock, setup) = create_setup().await;
    serve_one_call(&setup, "first.err").await;
    let first = setup.read(LOG);
    serve_one_call(&setup, "second.err").await;
    setup.write(LOG, &first);
    assert_output(&setup, "verify --checkpoint first.err", 0, &["Intact"]);
    assert_output(&setup, "verify --checkpoint second.err", 1, &["missing: all of chain"]);
    setup.write(LOG, first.trim_end().rsplit_once('\n').unwrap().0);
    assert_output(&setup, "verify --checkpoint first.err", 1, &["cut off after this line"]);
}

#[tokio::test]
async fn rotated_files_verify_together_and_a_missing_one_is_detected() {
    let (_mock, setup) = create_setup().await;
    let sidecar = setup.clone().start().await;
    for moved in ["oldest", "middle"] {
        send_call(&sidecar).await;
        fs::rename(setup.get_path(LOG), setup.get_path(moved)).unwrap();
        sidecar.send_signal(Signal::HUP);
        sidecar.wait_for_record(|record| record["event"] == "reopen").await;
    }
    stop_and_save_stderr(sidecar, "serve.err").await;
    assert_output(&setup, "verify audit.jsonl oldest middle --checkpoint serve.err", 0, &["Intact", "in 1 chain"]);
    assert_output(&setup, "verify", 0, &["not verified: records 1 to"]);
    assert_output(&setup, "verify oldest audit.jsonl", 1, &["audit.jsonl:1: problem: missing before this line"]);
}

#[tokio::test]
async fn two_replicas_interleave_in_one_stream() {
    let (_mock, setup) = create_setup().await;
    let (a, b) =
        (setup.clone().start().await, setup.create_replica("b").with_config("audit.path", json!(LOG)).start().await);
    for replica in [&a, &b, &a, &b] {
        send_call(replica).await;
    }
    stop_and_save_stderr(a, "a.err").await;
    stop_and_save_stderr(b, "b.err").await;
    // With no log in the configuration, standard input is read.
    let mut verify = build_audit_command(
        &setup.clone().with_config("audit", Value::Null),
        "verify --checkpoint a.err --checkpoint b.err",
    );
    let output = verify.stdin(File::open(setup.get_path(LOG)).unwrap()).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("in 2 chains"), "{output:?}");
}

#[tokio::test]
async fn a_customer_is_found_and_the_log_verifies_across_a_new_secret() {
    let (_mock, setup) = create_setup().await;
    let look_up = async |user, number| {
        let mut sidecar = setup.clone().start().await;
        sidecar.create_client(user, "read").call_tool("echo", json!({"phone": number})).await;
        // This number has the same masked form, and a different digest.
        sidecar.create_client("user-3", "read").call_tool("echo", json!({"phone": "13811118000"})).await;
        sidecar.stop().await;
    };
    look_up("user-1", MOBILE).await;
    setup.write("old.key", setup.read("secret.key"));
    setup.write("secret.key", hex::encode(rand::random::<[u8; 32]>()));
    look_up("user-2", "138 0013 8000").await;
    assert_output(&setup, "verify", 1, &["audit.jsonl:1: problem", "previous_secret_files"]);

    let setup = setup.with_config("previous_secret_files", json!(["old.key"]));
    assert_output(&setup, "verify", 0, &["Intact", "in 2 chains"]);
    assert!(!setup.read(LOG).contains(MOBILE));
    assert_eq!(search_field(&setup, "--value 138-0013-8000", "user"), ["user-1", "user-2"]);
}

#[tokio::test]
async fn a_blocked_call_is_found_and_reported() {
    let (_mock, setup) = create_setup().await;
    let mut sidecar = setup.clone().start().await;
    send_call(&sidecar).await;
    let reply = sidecar.create_client(MOBILE, "read").call_tool("close_account", json!({})).await;
    sidecar.stop().await;
    let id = reply.request_id();
    assert_eq!(search_field(&setup, &format!("--request-id {id}"), "error_type"), ["tool_not_found"]);
    assert_eq!(search_field(&setup, "--decision blocked --since 1d", "request_id"), [id]);
    assert_eq!(search_field(&setup, &format!("--user {MOBILE} --tool close_account"), "request_id"), [id]);
    assert_output(
        &setup,
        "report --jaeger http://localhost:16686",
        0,
        &["<b>1</b> blocked", &format!("16686/trace/{id}")],
    );
    assert_output(&setup, "search nowhere.jsonl", 2, &["cannot read nowhere.jsonl"]);
}

#[tokio::test]
async fn closed_stdout_does_not_change_the_exit_code() {
    let (_mock, setup) = create_setup().await;
    serve_one_call(&setup, "serve.err").await;
    setup.write(LOG, setup.read(LOG) + "an added line\n");
    for (command, code) in [("search", 0), ("report", 0), ("verify", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = build_audit_command(&setup, command).stdout(writer).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
    }
}
