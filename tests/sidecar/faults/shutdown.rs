//! On SIGTERM, readiness fails, in-flight calls finish, and all records are written before the process exits.

use callward::app::MAX_SHUTDOWN_OVERHEAD;
use callward::config::Limits;
use rustix::process::Signal;
use tokio::task::JoinSet;

use super::helpers::*;
use crate::harness::*;

async fn begin_shutdown(sidecar: &Sidecar) {
    sidecar.send_signal(Signal::TERM);
    wait_until("readiness to fail", async || sidecar.fetch_admin("/readyz").await.0 == 503).await;
}

#[tokio::test]
async fn in_flight_calls_finish_and_their_spans_are_flushed() {
    let (mock, collector) = (start_upstream().await, Collector::start().await);
    let setup = Setup::new(&mock.url, UNLIMITED_POLICY)
        .with_config("tracing", json!({"otlp_endpoint": collector.url}))
        .with_config("limits", json!({"shutdown_timeout": "10m"}))
        .with_env("OTEL_BSP_SCHEDULE_DELAY", &FOREVER_MS.to_string());
    let mut sidecar = setup.start().await;
    let (client, mut open) = (sidecar.create_client("user-1", "read"), Vec::new());
    for client in [client.clone(), client.with_http2()] {
        open.push((client.open_stream(build_call("stream", json!({}))).await, mock.wait_for_stream().await));
    }
    let _idle = (client.with_keep_alive().await, client.with_http2().with_keep_alive().await);

    begin_shutdown(&sidecar).await;
    wait_until("the port to close", async || client.connect_tls().await.is_err()).await;
    let mut ids = Vec::new();
    for (events, stream) in open {
        stream.finish(build_text_result("done")).await;
        let reply = events.try_collect().await.unwrap();
        assert_eq!(reply.content(), "done");
        ids.push(reply.request_id().to_owned());
    }
    assert_eq!(sidecar.wait_for_exit_code().await, Some(0));
    for id in ids {
        assert_eq!(sidecar.get_record(&id)["decision"], "allowed");
        collector.wait_for_trace(&id).await;
    }
    assert_eq!(sidecar.audit_records().last().unwrap()["event"], "stop");
    assert_log_verifies(&sidecar.setup).await;
}

#[tokio::test]
async fn shutdown_waits_for_a_response_that_is_being_read() {
    let mock = start_upstream().await;
    let (mut sidecar, client) =
        start_with_limits(&mock, json!({"shutdown_timeout": "10m", "body_timeout": "10m"})).await;
    let large = build_call("large", json!({"bytes": 8 * MIB}));
    let unread = [client.open_stream(large.clone()).await, client.with_http2().open_stream(large).await];
    let idle = client.connect_tls().await.unwrap();
    begin_shutdown(&sidecar).await;
    // Each connection is checked once a second, so this spans at least two checks.
    tokio::join!(read_until_closed(idle), sleep_ms(2500));
    for events in unread {
        assert_eq!(events.try_collect().await.unwrap().content(), "done");
    }
    assert_eq!(sidecar.wait_for_exit_code().await, Some(0));
}

#[tokio::test]
async fn listening_stream_does_not_block_shutdown() {
    let mock = Mock::start(|seen| (seen.http_method == "GET").then(Mock::open_manual_stream)?).await;
    let (mut sidecar, client) = start_with_limits(&mock, json!({"shutdown_timeout": "10m"})).await;
    let events = client.initialize().await.open_get_stream().await;
    sidecar.stop().await;
    assert_eq!(sidecar.get_record(&events.request_id())["decision"], "allowed");
}

#[tokio::test]
async fn calls_past_shutdown_timeout_are_cancelled_and_recorded() {
    let (mock, mut calls) = (start_upstream().await, JoinSet::new());
    let (mut sidecar, client) = start_with_limits(&mock, json!({"shutdown_timeout": "1s"})).await;
    // A call with an idempotency key continues after its connection closes.
    for client in [client.clone(), client.with_http2(), client.with_header("idempotency-key", "order-1")] {
        spawn_call(&mut calls, &client, "stuck");
    }
    wait_until("three calls at the upstream", async || mock.calls().len() == 3).await;
    sidecar.stop().await;
    for seen in mock.calls() {
        let record = sidecar.get_record(seen.get_header("x-request-id"));
        assert_eq!((&record["decision"], &record["executed"]), (&json!("failed"), &json!("unknown")));
    }
    assert_eq!(sidecar.audit_records().last().unwrap()["event"], "stop");
}

#[test]
fn the_longest_shutdown_fits_the_grace_period_of_each_deployment() {
    let seconds = |file: &str, key: &str| -> u64 {
        let text = std::fs::read_to_string(format!("{}/deploy/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        text.split_once(key)
            .unwrap()
            .1
            .split(|character: char| !character.is_ascii_digit())
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    let pod = |key| seconds("kubernetes/deployment.yaml", key);
    for grace in [
        seconds("systemd/callward.service", "TimeoutStopSec="),
        seconds("compose/compose.yaml", "stop_grace_period: "),
        pod("terminationGracePeriodSeconds: ") - pod("preStop: {sleep: {seconds: "),
    ] {
        assert!(
            (Limits::default().shutdown_timeout + MAX_SHUTDOWN_OVERHEAD).as_secs() < grace,
            "{grace} s is too short"
        );
    }
}
