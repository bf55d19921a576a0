//! SSE streams: per-event delivery, backpressure, timeouts, cancellation and policy reloads.

use super::{build_notification, build_response, build_server_request};
use crate::harness::*;

async fn start_streaming_mock() -> Mock {
    Mock::start(|received| {
        ["GET", "tools/call", "subscriptions/listen"].contains(&received.method()).then(Mock::open_manual_stream)?
    })
    .await
}

#[tokio::test]
async fn each_progress_event_reaches_the_client_before_the_next_is_sent() {
    let mock = start_streaming_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    for client in [client.clone(), client.with_http2()] {
        let (mut stream, upstream) =
            (client.open_stream(build_call("echo", json!({}))).await, mock.wait_for_stream().await);
        for step in 0..5 {
            upstream.send_notification("notifications/progress", json!({"progressToken": "t", "progress": step})).await;
            assert_eq!(stream.next_message().await.unwrap()["params"]["progress"], step);
        }
        upstream.send(upstream.request.build_response(build_text_result("done"))).await;
        assert_eq!(stream.next_message().await.unwrap()["id"], 1);
        assert!(stream.next_message().await.is_none(), "the response ends the stream");
    }
}

#[tokio::test]
async fn slow_client_applies_backpressure_to_the_upstream() {
    let mock = start_streaming_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let (mut stream, upstream) = (client.open_get_stream().await, mock.wait_for_stream().await);
    let event =
        format!("data: {}\n\n", build_notification("notifications/message", json!({"data": "word ".repeat(20_000)})));
    let mut sent_count = 0;
    while tokio::time::timeout(std::time::Duration::from_secs(2), upstream.send_bytes(event.clone())).await.is_ok() {
        sent_count += 1;
        assert!(sent_count < 1000, "callward accepted 100 MB while the client read nothing");
    }
    for _ in 0..sent_count {
        assert!(stream.next_message().await.is_some());
    }
}

#[tokio::test]
async fn idle_listening_stream_ignores_the_call_timeout_and_receives_keep_alives() {
    let mock = start_streaming_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, &format!("defaults: {{timeout: 4s}}\n{OPEN_POLICY}")).await;
    let (get_stream, get_upstream) = (client.open_get_stream().await, mock.wait_for_stream().await);
    let listen =
        to_stateless(build_request("subscriptions/listen", json!({"notifications": {"toolsListChanged": true}})));
    for (mut stream, upstream) in
        [(get_stream, get_upstream), (client.open_stream(listen).await, mock.wait_for_stream().await)]
    {
        assert_eq!(stream.next_event().await, Some(Default::default()), "expected a keep-alive comment");
        upstream.send_notification("notifications/tools/list_changed", json!({})).await;
        assert_eq!(stream.next_message().await.unwrap()["method"], "notifications/tools/list_changed");
    }
}

#[tokio::test]
async fn timeout_or_empty_stream_returns_an_error_with_the_request_id() {
    let mock = Mock::start_with_call_script(|received| match received.json["id"].as_str() {
        Some("silent") => Some(Mock::delay_response(600_000, build_raw_reply(200, "text/plain", ""))),
        Some("empty") => Some(build_sse_reply(&[])),
        _ => Mock::open_manual_stream(),
    })
    .await;
    let (sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true, timeout: 4s}}").await;
    let client = client.initialize().await;
    let assert_call_ends_with = async |id: &str, outcome: &str| {
        let mut message = build_call("echo", json!({}));
        message["id"] = json!(id);
        let reply = client.send(message).await;
        assert_eq!(
            (&reply.json["id"], reply.outcome(), &reply.refusal()["executed"]),
            (&json!(id), outcome, &json!("unknown"))
        );
        assert_eq!(reply.refusal()["details"]["timeout_reason"] == "tool_call_timeout", outcome == "timeout");
        assert_eq!(sidecar.get_record(reply.request_id())["decision"], "failed");
    };
    tokio::join!(
        assert_call_ends_with("silent", "timeout"),
        assert_call_ends_with("open", "timeout"),
        assert_call_ends_with("empty", "upstream_error")
    );
    wait_until("two cancellations at the upstream", async || {
        mock.get_requests_by_method("notifications/cancelled").len() == 2
    })
    .await;
    assert_eq!(mock.calls().len(), 3);
}

#[tokio::test]
async fn timeout_is_paused_during_a_pending_server_request() {
    let mock = start_streaming_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true, timeout: 4s}}").await;
    let client = client.initialize().await;
    let (mut stream, upstream) =
        (client.open_stream(build_call("echo", json!({}))).await, mock.wait_for_stream().await);
    upstream.send(build_server_request("q", "elicitation/create", json!({"message": "Pay?"}))).await;
    stream.next_message().await;
    sleep_ms(6000).await;
    upstream.send_notification("notifications/message", json!({"data": "still here"})).await;
    assert_eq!(stream.next_message().await.unwrap()["params"]["data"], "still here");
    client.send(build_response(&json!("q"), json!({"action": "accept"}))).await;
    assert_eq!(stream.next_message().await.unwrap()["result"]["_meta"]["callward/refusal"]["error_type"], "timeout");
}

#[tokio::test]
async fn cancellation_is_forwarded_in_the_same_upstream_session() {
    let mock = start_streaming_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let client = client.initialize().await;
    let (_stream, upstream) = (client.open_stream(build_call("echo", json!({}))).await, mock.wait_for_stream().await);
    client.send(build_notification("notifications/cancelled", json!({"requestId": 1}))).await;
    let cancelled = &mock.get_requests_by_method("notifications/cancelled")[0];
    assert_eq!(
        (&cancelled.json["params"]["requestId"], cancelled.get_header("mcp-session-id")),
        (&json!(1), upstream.request.get_header("mcp-session-id"))
    );
}

#[tokio::test]
async fn policy_reload_sends_list_changed_and_closes_unauthorized_streams() {
    let mock = start_streaming_mock().await.with_tool_names(&["echo", "other"]);
    let (sidecar, client) = start_sidecar(&mock, "tools: {echo: {scopes: [read]}, other: {scopes: [gone]}}").await;
    let mut get_stream = client.open_get_stream().await;
    let mut listen = client
        .open_stream(to_stateless(build_request(
            "subscriptions/listen",
            json!({"notifications": {"toolsListChanged": true}}),
        )))
        .await;
    let (mut call_stream, mut revoked_stream) = (
        client.open_stream(build_call("echo", json!({}))).await,
        sidecar.create_client("user-2", "gone").open_get_stream().await,
    );
    sidecar.reload(|setup| setup.write("policy.yaml", "tools: {other: {scopes: [read]}}")).await;
    assert_eq!(get_stream.next_message().await.unwrap()["method"], "notifications/tools/list_changed");
    assert_eq!(listen.next_message().await.unwrap()["params"]["_meta"]["io.modelcontextprotocol/subscriptionId"], 1);
    assert_eq!(call_stream.next_message().await.unwrap()["error"]["data"]["executed"], "unknown");
    assert!(revoked_stream.next_message().await.is_none());
}
