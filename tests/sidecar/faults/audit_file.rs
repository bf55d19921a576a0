//! The audit file is deleted, moved, replaced or truncated without SIGHUP. Every answered call keeps its record.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::audit_log::{POLICY, assert_nothing_is_forwarded, start_with_audit};
use super::helpers::*;
use crate::harness::*;

const LOG: &str = "audit.jsonl";

pub async fn send_call(client: &Client) -> String {
    let reply = call_echo(client).await;
    assert_eq!(reply.outcome(), "allowed", "{}", reply.text);
    reply.request_id().to_owned()
}

async fn run_audit_command(setup: &Setup, arguments: &[&str], logs: &[&str]) -> CommandOutput {
    let mut command = tokio::process::Command::new(get_binary_path());
    command.current_dir(setup.directory()).arg("audit").args(arguments).args(["-c", &setup.save_config()]).args(logs);
    CommandOutput::from_command(&mut command).await
}

/// `logs` verify together, and `audit search` finds exactly one outcome for each of `request_ids`.
pub async fn assert_recorded_once(setup: &Setup, logs: &[&str], request_ids: &[String]) {
    let search = run_audit_command(setup, &["search", "--decision", "allowed"], logs).await;
    let parse_id = |line| serde_json::from_str::<Value>(line).unwrap()["request_id"].as_str().unwrap().to_owned();
    let found: Vec<String> = search.stdout.lines().map(parse_id).collect();
    assert_eq!(found.iter().collect::<HashSet<_>>(), request_ids.iter().collect(), "{}", search.stderr);
    assert_eq!(found.len(), request_ids.len());
    assert_logs_verify(setup, logs).await;
}

pub fn truncate_log(setup: &Setup, length: usize) {
    fs::File::options().write(true).open(setup.get_path(LOG)).unwrap().set_len(length as u64).unwrap();
}

#[tokio::test]
async fn a_deleted_log_is_restored_whole() {
    let (_mock, mut sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let mut request_ids = vec![send_call(&client).await];
    sidecar.stop().await;
    sidecar = sidecar.setup.clone().start().await;
    let client = client.with_port(sidecar.port);
    for _ in 0..2 {
        fs::remove_file(sidecar.setup.get_path(LOG)).unwrap();
        request_ids.push(send_call(&client).await);
    }
    sidecar.kill();
    assert_recorded_once(&sidecar.setup, &[LOG], &request_ids).await;
    let verify = run_audit_command(&sidecar.setup, &["verify"], &[]).await;
    assert_eq!(verify.stdout.matches("written again (cause: deleted)").count(), 2, "{}", verify.stdout);
}

#[tokio::test]
async fn a_deleted_log_is_restored_while_no_call_arrives() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let request_id = send_call(&client).await;
    fs::remove_file(sidecar.setup.get_path(LOG)).unwrap();
    sidecar.wait_for_record(|record| record["event"] == "restored").await;
    assert_recorded_once(&sidecar.setup, &[LOG], &[request_id]).await;
}

#[tokio::test]
async fn a_moved_log_is_followed_by_a_new_file() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let mut request_ids = vec![send_call(&client).await];
    fs::rename(sidecar.setup.get_path(LOG), sidecar.setup.get_path("old.jsonl")).unwrap();
    request_ids.push(send_call(&client).await);
    sidecar.get_record(&request_ids[1]);
    assert_eq!(sidecar.audit_records()[0]["event"], "reopen");
    assert_log_verifies(&sidecar.setup).await;
    assert_recorded_once(&sidecar.setup, &["old.jsonl", LOG], &request_ids).await;
}

#[tokio::test]
async fn a_log_that_is_replaced_by_an_older_copy_is_completed() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let mut request_ids = vec![send_call(&client).await];
    let copy = sidecar.setup.read(LOG);
    sidecar.setup.write("copy.jsonl", &copy);
    request_ids.push(send_call(&client).await);
    sidecar.setup.write(LOG, copy);
    request_ids.push(send_call(&client).await);
    assert_recorded_once(&sidecar.setup, &[LOG], &request_ids).await;
    // A move to another file system leaves such a copy too.
    assert_recorded_once(&sidecar.setup, &[LOG, "copy.jsonl"], &request_ids).await;
}

#[tokio::test]
async fn log_replaced_by_an_edited_copy_is_saved_and_the_edit_is_detected() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let earlier_id = send_call(&client).await;
    sidecar.setup.write(LOG, sidecar.setup.read(LOG).replace("user-1", "user-2"));
    sidecar.get_record(&send_call(&client).await);
    assert_recorded_once(&sidecar.setup, &["audit.jsonl.recovered-1"], &[earlier_id]).await;
    let verify = run_audit_command(&sidecar.setup, &["verify"], &[LOG, "audit.jsonl.recovered-1"]).await;
    assert!(verify.code == 1 && verify.stdout.contains("does not match its MAC"), "{}", verify.stdout);
}

#[tokio::test]
async fn copytruncate_loses_no_record_between_the_copy_and_the_truncation() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let mut request_ids = Vec::new();
    // The second copy ends within a line, as one that is made during a write can.
    for (copy_name, omitted_bytes) in [("first.jsonl", 0), ("second.jsonl", 30)] {
        request_ids.push(send_call(&client).await);
        let content = sidecar.setup.read(LOG);
        sidecar.setup.write(copy_name, &content[..content.len() - omitted_bytes]);
        request_ids.push(send_call(&client).await);
        truncate_log(&sidecar.setup, 0);
        request_ids.push(send_call(&client).await);
    }
    assert_recorded_once(&sidecar.setup, &[LOG, "first.jsonl", "second.jsonl"], &request_ids).await;
    assert_recorded_once(&sidecar.setup, &["first.jsonl", "second.jsonl", LOG], &request_ids).await;
}

#[tokio::test]
async fn log_that_is_truncated_and_deleted_between_two_checks_is_restored() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let mut request_ids = vec![send_call(&client).await];
    truncate_log(&sidecar.setup, 0);
    fs::remove_file(sidecar.setup.get_path(LOG)).unwrap();
    request_ids.push(send_call(&client).await);
    assert_recorded_once(&sidecar.setup, &[LOG], &request_ids).await;
}

#[tokio::test]
async fn log_truncated_within_a_line_is_completed() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let mut request_ids = vec![send_call(&client).await, send_call(&client).await];
    truncate_log(&sidecar.setup, sidecar.setup.read(LOG).len() / 2);
    request_ids.push(send_call(&client).await);
    assert_recorded_once(&sidecar.setup, &[LOG], &request_ids).await;
}

#[tokio::test]
async fn truncation_of_evicted_records_is_detected_without_the_copy() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": LOG})).await;
    let mut request_ids = Vec::new();
    while fs::metadata(sidecar.setup.get_path(LOG)).unwrap().len() < 7 * MIB as u64 {
        let reply = client.call_tool("echo", json!({"padding": vec!["word ".repeat(100); 15]})).await;
        request_ids.push(reply.request_id().to_owned());
    }
    sidecar.setup.write("copy.jsonl", sidecar.setup.read(LOG));
    request_ids.push(send_call(&client).await);
    truncate_log(&sidecar.setup, 0);
    request_ids.push(send_call(&client).await);
    assert_recorded_once(&sidecar.setup, &[LOG, "copy.jsonl"], &request_ids).await;
    let alone = run_audit_command(&sidecar.setup, &["verify"], &[LOG]).await;
    assert!(alone.code == 1 && alone.stdout.contains("missing before this line: records 1 to"), "{}", alone.stdout);

    // The first record that was written again overlaps the copy, and is still checked.
    sidecar.setup.write("edited.jsonl", sidecar.setup.read(LOG).replacen("user-1", "user-2", 1));
    let edited = run_audit_command(&sidecar.setup, &["verify"], &["copy.jsonl", "edited.jsonl"]).await;
    assert!(edited.code == 1 && edited.stdout.contains("edited.jsonl:1: problem"), "{}", edited.stdout);
}

#[tokio::test]
async fn without_its_directory_nothing_is_forwarded_until_the_log_can_be_restored() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "look"]);
    let setup = Setup::new(&mock.url, POLICY).with_config("audit.path", json!("link/logs/audit.jsonl"));
    fs::create_dir_all(setup.get_path("volume/logs")).unwrap();
    symlink("volume", setup.get_path("link")).unwrap();
    let sidecar = setup.start().await;
    let client = sidecar.create_client("user-1", "read");
    let mut request_ids = vec![send_call(&client).await];

    // No directory can be created under a dangling link, not even by root.
    symlink("other-volume", sidecar.setup.get_path("new-link")).unwrap();
    fs::rename(sidecar.setup.get_path("new-link"), sidecar.setup.get_path("link")).unwrap();
    fs::remove_dir_all(sidecar.setup.get_path("volume")).unwrap();
    assert_eq!(call_echo(&client).await.outcome(), "audit_unavailable");
    assert_nothing_is_forwarded(&mock, &sidecar, &client).await;

    fs::create_dir(sidecar.setup.get_path("other-volume")).unwrap();
    wait_until("readiness", async || sidecar.fetch_admin("/readyz").await.0 == 200).await;
    request_ids.push(send_call(&client).await);
    assert_recorded_once(&sidecar.setup, &["other-volume/logs/audit.jsonl"], &request_ids).await;
}

#[tokio::test]
async fn a_deleted_file_on_standard_output_stops_forwarding() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "look"]);
    let setup = Setup::new(&mock.url, POLICY).with_config("audit", Value::Null);
    let log_path = setup.get_path(LOG);
    let sidecar = Sidecar::start(setup, &["sh", "-c", r#"exec "$@" >"$0""#, log_path.to_str().unwrap()]).await;
    let client = sidecar.create_client("user-1", "read");
    assert_serves(&client).await;
    fs::remove_file(log_path).unwrap();
    assert_eq!(call_echo(&client).await.outcome(), "audit_unavailable");
    assert_nothing_is_forwarded(&mock, &sidecar, &client).await;
}

#[tokio::test]
async fn under_load_no_change_to_the_file_loses_a_record() {
    let (_mock, mut sidecar, _) = start_with_audit(json!({"path": LOG})).await;
    let setup = &sidecar.setup.clone();
    let request_ids = Mutex::new(Vec::new());
    let is_done = AtomicBool::new(false);
    let send_calls = async |user_index| {
        let client = sidecar.create_client(&format!("user-{user_index}"), "read").with_keep_alive().await;
        while !is_done.load(Relaxed) {
            let request_id = send_call(&client).await;
            request_ids.lock().push(request_id);
        }
    };
    let mut logs = vec![LOG.to_owned()];
    let change_file = async {
        for round in 0..9 {
            let call_count = request_ids.lock().len();
            wait_until("more calls", async || request_ids.lock().len() > call_count + 20).await;
            let other_name = format!("{round}.jsonl");
            match round % 3 {
                0 => fs::remove_file(setup.get_path(LOG)).unwrap(),
                1 => fs::rename(setup.get_path(LOG), setup.get_path(&other_name)).unwrap(),
                _ => {
                    fs::copy(setup.get_path(LOG), setup.get_path(&other_name)).unwrap();
                    truncate_log(setup, 0);
                }
            }
            if setup.get_path(&other_name).exists() {
                logs.push(other_name);
            }
        }
        is_done.store(true, Relaxed);
    };
    tokio::join!(join_all((0..8).map(send_calls)), change_file);
    sidecar.stop().await;
    assert_recorded_once(setup, &logs.iter().map(String::as_str).collect::<Vec<_>>(), &request_ids.into_inner()).await;
}
