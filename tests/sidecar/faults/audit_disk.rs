//! File operations on the audit log hang or fail. `disk_faults.c` injects the faults into the real binary.

use std::fs;
use std::process::Command;

use futures_util::future::join_all;
use rustix::process::Signal;

use super::audit_file::{assert_recorded_once, send_call, truncate_log};
use super::audit_log::{POLICY, assert_nothing_is_forwarded};
use super::helpers::*;
use crate::harness::*;

fn preload_disk_faults(setup: Setup) -> Setup {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sidecar/faults/disk_faults.c");
    let library = setup.get_path("disk_faults.so").display().to_string();
    let status = Command::new("gcc").args(["-shared", "-fPIC", "-o", &library, source, "-ldl"]).status();
    assert!(status.unwrap().success());
    let directory = setup.directory().display().to_string();
    setup.with_env("LD_PRELOAD", &library).with_env("DISK_FAULTS", &directory)
}

/// With one worker, a blocked worker would block every call.
async fn start_with_disk_faults() -> (Mock, Sidecar, Client) {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "look"]);
    let sidecar = preload_disk_faults(Setup::new(&mock.url, POLICY).with_config("workers", json!(1))).start().await;
    let client = sidecar.create_client("user-1", "read");
    assert_serves(&client).await;
    (mock, sidecar, client)
}

async fn wait_for_readiness(sidecar: &Sidecar, expected_status: u16) {
    wait_until("the status of /readyz", async || sidecar.fetch_admin("/readyz").await.0 == expected_status).await;
}

async fn clear_fault(sidecar: &Sidecar, fault: &str) {
    fs::remove_file(sidecar.setup.get_path(fault)).unwrap();
    wait_for_readiness(sidecar, 200).await;
}

#[tokio::test]
async fn a_hanging_write_refuses_the_calls_that_wait_for_it() {
    let (mock, sidecar, client) = start_with_disk_faults().await;
    sidecar.setup.write("hang-write", "");
    let replies = join_all((0..4).map(|_| call_echo(&client))).await;
    assert_eq!(mock.calls().len(), 1, "a call was forwarded without its dispatch record");
    assert_nothing_is_forwarded(&mock, &sidecar, &client).await;

    clear_fault(&sidecar, "hang-write").await;
    assert_serves(&client).await;
    for reply in &replies {
        assert_refused(&sidecar, reply, "audit_unavailable", "no");
    }
    assert_log_verifies(&sidecar.setup).await;
}

#[tokio::test]
async fn a_hanging_or_failing_sync_stops_forwarding_and_loses_no_record() {
    for fault in ["hang-sync", "fail-sync"] {
        let (mock, sidecar, client) = start_with_disk_faults().await;
        sidecar.setup.write(fault, "");
        let unsynced = client.call_tool("look", json!({})).await;
        wait_for_readiness(&sidecar, 503).await;
        assert_nothing_is_forwarded(&mock, &sidecar, &client).await;

        clear_fault(&sidecar, fault).await;
        assert_serves(&client).await;
        sidecar.get_record(unsynced.request_id());
        assert!(!sidecar.setup.read("audit.jsonl").contains('\0'), "{fault}");
        assert_log_verifies(&sidecar.setup).await;
    }
}

#[tokio::test]
async fn unsynced_records_go_to_the_new_file_when_a_failing_file_is_moved_away() {
    let (_mock, sidecar, client) = start_with_disk_faults().await;
    sidecar.setup.write("fail-sync", "");
    let unsynced = client.call_tool("look", json!({})).await;
    wait_for_readiness(&sidecar, 503).await;
    fs::rename(sidecar.setup.get_path("audit.jsonl"), sidecar.setup.get_path("old.jsonl")).unwrap();
    wait_until("the new file", async || !sidecar.setup.read("audit.jsonl").is_empty()).await;
    clear_fault(&sidecar, "fail-sync").await;
    assert_serves(&client).await;
    sidecar.get_record(unsynced.request_id());
    sidecar.wait_for_record(|record| record["event"] == "restored" && record["cause"] == "sync_failed").await;
}

#[tokio::test]
async fn second_truncation_during_a_repair_loses_no_record() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "look"]);
    let sidecar = preload_disk_faults(Setup::new(&mock.url, POLICY)).start().await;
    let client = sidecar.create_client("user-1", "read");
    let mut request_ids = vec![send_call(&client).await, send_call(&client).await, send_call(&client).await];
    sidecar.setup.write("hang-write", "");
    truncate_log(&sidecar.setup, sidecar.setup.read("audit.jsonl").len() / 2);
    // The writer thread has checked the file's length, and its first write of the repair blocks.
    sidecar.wait_for_log("the audit log was truncated").await;
    truncate_log(&sidecar.setup, 0);
    clear_fault(&sidecar, "hang-write").await;
    request_ids.push(send_call(&client).await);
    assert_recorded_once(&sidecar.setup, &["audit.jsonl"], &request_ids).await;
}

#[tokio::test]
async fn a_hanging_stat_or_open_blocks_neither_a_reload_nor_the_admin_endpoints() {
    for fault in ["hang-stat", "hang-open"] {
        let (mock, sidecar, client) = start_with_disk_faults().await;
        sidecar.setup.write(fault, "");
        fs::rename(sidecar.setup.get_path("audit.jsonl"), sidecar.setup.get_path("old.jsonl")).unwrap();
        sidecar.send_signal(Signal::HUP);
        wait_for_readiness(&sidecar, 503).await;
        assert_nothing_is_forwarded(&mock, &sidecar, &client).await;

        clear_fault(&sidecar, fault).await;
        assert_serves(&client).await;
        assert_logs_verify(&sidecar.setup, &["old.jsonl", "audit.jsonl"]).await;
    }
}

#[tokio::test]
async fn sigterm_stops_the_process_and_no_checkpoint_names_an_unsynced_record() {
    for fault in ["hang-write", "hang-sync", "fail-sync"] {
        let (_mock, mut sidecar, _) = start_with_disk_faults().await;
        sidecar.setup.write(fault, "");
        sidecar.stop().await;
        let log = sidecar.log();
        assert!(log.contains("the last audit records are lost"), "{fault}: {log}");
        assert_eq!(log.matches(r#"{"chain":"#).count(), 1, "{fault}: {log}");
    }
}

#[tokio::test]
async fn a_checkpoint_is_kept_while_the_process_log_drops_messages() {
    let mock = Mock::start_with_call_script(|seen| reply_with_result(seen, build_text_result(CARD))).await;
    let mut sidecar = preload_disk_faults(Setup::new(&mock.url, POLICY)).start().await;
    sidecar.setup.write("hang-stderr", "");
    // Each blocked result logs a warning. Together they overflow the queue of 4,096 messages.
    let send_calls = async |user_index| {
        let client = sidecar.create_client(&format!("user-{user_index}"), "read").with_keep_alive().await;
        for _ in 0..530 {
            assert_eq!(call_echo(&client).await.outcome(), "output_sanitization_failed");
        }
    };
    join_all((0..8).map(send_calls)).await;
    sidecar.send_signal(Signal::TERM);
    wait_until("the stop record", async || sidecar.setup.read("audit.jsonl").contains(r#""event":"stop""#)).await;
    // The last checkpoint follows the sync of `stop`, and the process then waits a second for standard error.
    sleep_ms(200).await;
    fs::remove_file(sidecar.setup.get_path("hang-stderr")).unwrap();
    assert_eq!(sidecar.wait_for_exit_code().await, Some(0));
    let stop = sidecar.audit_records().pop().unwrap();
    assert!(sidecar.log().contains(stop["mac"].as_str().unwrap()), "the last checkpoint is missing");
}
