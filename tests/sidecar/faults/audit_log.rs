//! An audit log that cannot be written stops all forwarding, and no response is sent without its record.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;
use std::time::SystemTime;

use callward::audit::writer::AuditLog;
use callward::crypto::Secret;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::Signal;

use super::helpers::*;
use crate::harness::*;

pub const POLICY: &str =
    "{defaults: {rate_limit: none}, tools: {echo: {anyone: true}, look: {anyone: true, read_only: true}}}";

pub async fn start_with_audit(audit: Value) -> (Mock, Sidecar, Client) {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "look"]);
    let sidecar = Setup::new(&mock.url, POLICY).with_config("audit", audit).start().await;
    let client = sidecar.create_client("user-1", "read").with_keep_alive().await;
    (mock, sidecar, client)
}

/// Sets a file size limit that allows only 40 bytes of the next line.
async fn start_with_full_disk() -> (Mock, Sidecar, Client) {
    let (mock, sidecar, client) = start_with_audit(json!({"path": "audit.jsonl"})).await;
    // The limit also applies to standard error, so the audit log must be the longer file.
    client.call_tool("echo", json!({"padding": "word ".repeat(1000)})).await;
    set_resource_limit(&sidecar, &format!("--fsize={}:", sidecar.setup.read("audit.jsonl").len() + 40));
    (mock, sidecar, client)
}

async fn free_disk_space(sidecar: &Sidecar) {
    set_resource_limit(sidecar, "--fsize=unlimited:");
    wait_until("readiness", async || sidecar.fetch_admin("/readyz").await.0 == 200).await;
}

pub async fn assert_nothing_is_forwarded(mock: &Mock, sidecar: &Sidecar, client: &Client) {
    let before = mock.forwarded_requests().len();
    for message in
        [build_call("echo", json!({})), build_call("look", json!({})), build_request("tools/list", json!({}))]
    {
        let reply = client.send(message).await;
        assert_eq!((reply.outcome(), &reply.refusal()["executed"]), ("audit_unavailable", &json!("no")));
    }
    assert_eq!(mock.forwarded_requests().len(), before);
    assert_eq!((sidecar.fetch_admin("/healthz").await.0, sidecar.fetch_admin("/readyz").await.0), (200, 503));
    assert_eq!(sidecar.sum_metric(&["callward_audit_writable "]).await, 0.0);
}

/// Sends calls with large records until one is refused with `audit_unavailable`.
async fn call_until_audit_unavailable(client: &Client) {
    let arguments = json!({"padding": "word ".repeat(1000)});
    wait_until("a refusal", async || {
        client.call_tool("echo", arguments.clone()).await.outcome() == "audit_unavailable"
    })
    .await;
}

#[tokio::test]
async fn a_full_disk_stops_forwarding_until_there_is_room() {
    let (mock, sidecar, client) = start_with_full_disk().await;
    let first = call_echo(&client).await;
    assert_eq!(mock.calls().len(), 1, "a call went out without its dispatch record");
    assert_nothing_is_forwarded(&mock, &sidecar, &client).await;

    free_disk_space(&sidecar).await;
    assert_serves(&client).await;
    assert_refused(&sidecar, &first, "audit_unavailable", "no");
    assert_eq!(sidecar.audit_records().len(), sidecar.setup.read("audit.jsonl").lines().count(), "a line is torn");
    assert_log_verifies(&sidecar.setup).await;
}

#[tokio::test]
async fn a_result_whose_record_cannot_be_written_is_withheld() {
    let (_mock, sidecar, client) = start_with_full_disk().await;
    let reply = client.call_tool("look", json!({"city": "Harbin"})).await;
    assert_eq!((reply.outcome(), &reply.refusal()["executed"]), ("audit_unavailable", &json!("yes")));
    assert!(!reply.text.contains("Harbin"));

    free_disk_space(&sidecar).await;
    sidecar.wait_for_record(|it| it["event"] == "withheld" && it["request_id"] == reply.request_id()).await;
}

fn move_log_away(sidecar: &Sidecar) {
    std::fs::rename(sidecar.setup.get_path("audit.jsonl"), sidecar.setup.get_path("old.jsonl")).unwrap();
}

async fn send_sighup(sidecar: &Sidecar) {
    sidecar.reload(|_| sidecar.send_signal(Signal::HUP)).await;
}

#[tokio::test]
async fn sighup_does_not_reopen_an_unmoved_log_with_a_partial_line() {
    let (_mock, sidecar, client) = start_with_full_disk().await;
    let refused = call_echo(&client).await;
    send_sighup(&sidecar).await;
    free_disk_space(&sidecar).await;
    send_sighup(&sidecar).await;
    assert_serves(&client).await;
    assert_refused(&sidecar, &refused, "audit_unavailable", "no");
    assert!(sidecar.audit_records().iter().all(|record| record["event"] != "reopen"));
    assert!(!sidecar.log().contains("reloading the audit failed"), "{}", sidecar.log());
    assert_log_verifies(&sidecar.setup).await;
}

#[tokio::test]
async fn rotating_a_full_log_splits_no_line_and_loses_no_record() {
    let (_mock, sidecar, client) = start_with_full_disk().await;
    let refused = call_echo(&client).await;
    assert!(!sidecar.setup.read("audit.jsonl").ends_with('\n'));
    move_log_away(&sidecar);
    send_sighup(&sidecar).await;
    free_disk_space(&sidecar).await;
    assert_serves(&client).await;
    assert_refused(&sidecar, &refused, "audit_unavailable", "no");
    assert!(sidecar.setup.read("old.jsonl").ends_with('\n'));
    assert_logs_verify(&sidecar.setup, &["old.jsonl", "audit.jsonl"]).await;
}

#[tokio::test]
async fn torn_line_in_a_reopened_file_sets_after_torn_line() {
    let (_mock, sidecar, client) = start_with_audit(json!({"path": "audit.jsonl"})).await;
    move_log_away(&sidecar);
    sidecar.setup.write("audit.jsonl", r#"{"v":1,"chain":"abc"#);
    send_sighup(&sidecar).await;
    assert_serves(&client).await;
    assert_eq!(sidecar.audit_records()[0]["after_torn_line"], true);
    assert_logs_verify(&sidecar.setup, &["old.jsonl", "audit.jsonl"]).await;
}

#[tokio::test]
async fn first_checkpoint_is_written_before_the_process_is_ready() {
    let (_mock, mut sidecar, _) = start_with_audit(json!({"path": "audit.jsonl"})).await;
    sidecar.kill();
    let checkpoints: Vec<Value> = sidecar.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let start = &sidecar.audit_records()[0];
    assert_eq!(checkpoints, [json!({"chain": start["chain"], "seq": 1, "mac": start["mac"]})]);
}

/// Uses `AuditLog` directly, since filling its queue through the API would take thousands of calls.
#[test]
fn records_that_do_not_fit_in_memory_during_an_outage_are_counted() {
    const RECORD_COUNT: u64 = 64;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    let pipe = std::fs::OpenOptions::new().read(true).write(true).open(&path).unwrap();
    let (log, _) = AuditLog::open(Some(&path), &Secret::new(&[b'k'; 32]).unwrap()).unwrap();
    let members = format!(r#","padding":"{}""#, "a".repeat(MIB));
    (0..RECORD_COUNT).for_each(|_| _ = log.append(SystemTime::now(), members.as_bytes()));

    let (mut lines, mut kept, mut lost) = (BufReader::new(pipe).lines(), 0, 0);
    let reader = std::thread::spawn(move || {
        while kept + lost < RECORD_COUNT {
            match lines.next().unwrap().unwrap() {
                line if line.len() > MIB => kept += 1,
                line => lost += serde_json::from_str::<Value>(&line).unwrap()["count"].as_u64().unwrap(),
            }
        }
        (kept, lost)
    });
    crate::harness::redis::wait_until_blocking("every record is written or counted", || reader.is_finished());
    let (kept, lost) = reader.join().unwrap();
    assert!(kept + lost == RECORD_COUNT && (16..=32).contains(&kept), "{kept} kept, {lost} lost");
}

#[tokio::test]
async fn after_kill_9_under_load_every_answer_and_every_call_is_on_record() {
    let (mock, mut sidecar, _) = start_with_audit(json!({"path": "audit.jsonl"})).await;
    let answered = Arc::new(Mutex::new(Vec::new()));
    for round in 1..=3 {
        let callers = (0..8).map(|user| {
            let (client, answered) = (sidecar.create_client(&format!("user-{user}"), "read"), answered.clone());
            tokio::spawn(async move {
                while let Ok(reply) = client.try_post(build_call("echo", json!({})).to_string()).await {
                    answered.lock().push(reply.request_id().to_owned());
                }
            })
        });
        let callers: Vec<_> = callers.collect();
        wait_until("load", async || answered.lock().len() >= round * 60).await;
        sidecar.kill();
        join_all(callers).await;
        sidecar = sidecar.setup.clone().start().await;
    }
    let audit = sidecar.audit_records();
    let ids_with = |key: &str| -> HashSet<_> {
        audit.iter().filter(|record| !record[key].is_null()).filter_map(|it| it["request_id"].as_str()).collect()
    };
    let (decided, dispatched) = (ids_with("decision"), ids_with("event"));
    assert!(answered.lock().iter().all(|id| decided.contains(id.as_str())));
    assert!(mock.calls().iter().all(|seen| dispatched.contains(seen.get_header("x-request-id"))));
    assert_log_verifies(&sidecar.setup).await;
}

#[tokio::test]
async fn a_blocked_standard_output_stops_forwarding_until_it_is_read() {
    let (mock, mut sidecar, client) = start_with_audit(Value::Null).await;
    call_until_audit_unavailable(&client).await;
    assert_nothing_is_forwarded(&mock, &sidecar, &client).await;

    let mut output = sidecar.take_stdout();
    let reader = std::thread::spawn(move || {
        let mut log = String::new();
        output.read_to_string(&mut log).map(|_| log).unwrap()
    });
    wait_until_serving(&client).await;
    sidecar.stop().await;
    sidecar.setup.write("audit.jsonl", reader.join().unwrap());
    assert_log_verifies(&sidecar.setup).await;
}

#[tokio::test]
async fn blocked_stdout_does_not_block_shutdown() {
    let (_mock, mut sidecar, client) = start_with_audit(Value::Null).await;
    call_until_audit_unavailable(&client).await;
    sidecar.stop().await;
    assert!(sidecar.log().contains("the last audit records are lost"), "{}", sidecar.log());
}

#[tokio::test]
async fn a_closed_standard_output_stops_forwarding() {
    let (mock, mut sidecar, client) = start_with_audit(Value::Null).await;
    drop(sidecar.take_stdout());
    call_until_audit_unavailable(&client).await;
    assert_nothing_is_forwarded(&mock, &sidecar, &client).await;
}
