//! A rotated audit log and its checkpoints.

use super::{create_setup, get_fixture_path, read_fixture};
use crate::harness::*;

/// Runs `callward audit` with `arguments` on both stored files.
async fn run_audit_command(arguments: &[&str]) -> CommandOutput {
    let setup = create_setup("http://127.0.0.1:1/mcp");
    let mut command = tokio::process::Command::new(get_binary_path());
    command.current_dir(get_fixture_path("")).arg("audit").args(arguments);
    let output =
        CommandOutput::from_command(command.args(["-c", &setup.save_config(), "audit.jsonl", "audit.1.jsonl"])).await;
    assert_eq!((output.code, output.stderr.as_str()), (0, ""), "{}", output.stdout);
    output
}

#[tokio::test]
async fn the_log_verifies_against_its_checkpoints() {
    let verify = run_audit_command(&["verify", "--checkpoint", "checkpoints.jsonl"]).await;
    assert_eq!(verify.stdout, "Intact: 10 records in 1 chain, matching 2 checkpoints.\n");
}

#[tokio::test]
async fn masked_values_are_found() {
    for value in [MOBILE, CARD] {
        assert!(!read_fixture("audit.1.jsonl").contains(value));
        let search = run_audit_command(&["search", "--value", value, "--decision", "allowed"]).await;
        let record: Value = serde_json::from_str(&search.stdout).unwrap();
        assert_eq!((&record["user"], &record["tool"]), (&json!("user-1"), &json!("echo")));
    }
    assert_eq!(run_audit_command(&["search", "--value", "13900138000"]).await.stdout, "");
}

#[tokio::test]
async fn the_report_shows_the_blocked_call() {
    let page = run_audit_command(&["report", "--checkpoint", "checkpoints.jsonl"]).await.stdout;
    for expected in ["Intact: 10 records", "output_sanitization_failed", "user-2"] {
        assert!(page.contains(expected), "{expected}");
    }
}

#[tokio::test]
async fn a_new_chain_is_appended_to_the_log() {
    let mock = Mock::start_default().await;
    let setup = create_setup(&mock.url);
    let stored = read_fixture("audit.1.jsonl") + &read_fixture("audit.jsonl");
    setup.write("audit.jsonl", &stored);
    setup.clone().start().await.stop().await;
    assert!(setup.read("audit.jsonl").starts_with(&stored));
    let verify = run_binary(&["audit", "verify", "-c", &setup.save_config()]).await;
    assert!(verify.stdout.starts_with("Intact: 12 records in 2 chains"), "{}", verify.stdout);
}
