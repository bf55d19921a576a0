//! The size and depth limits, and the `buffered_bytes` limit that all requests share.

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

use super::helpers::*;
use crate::harness::*;

#[tokio::test]
async fn a_request_passes_at_the_size_limit_and_not_past_it() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_with_limits(&mock, json!({"request_bytes": 10_000})).await;
    let create_body_of_size = |bytes: usize| format!("{:bytes$}", build_call("echo", json!({})).to_string());
    for client in [client.clone(), client.with_http2()] {
        let reply = client.post(create_body_of_size(10_001)).await;
        assert_eq!((reply.status, &sidecar.get_record(reply.request_id())["decision"]), (413, &json!("blocked")));
    }
    let chunked = client.format_request_head(0).replace("content-length: 0", "transfer-encoding: chunked");
    for request in
        [client.format_request_head(1 << 40), format!("{chunked}{:x}\r\n{}\r\n", 10_001, create_body_of_size(10_001))]
    {
        let mut socket = client.connect_tls().await.unwrap();
        socket.write_all(request.as_bytes()).await.unwrap();
        assert!(read_until_closed(socket).await.starts_with("HTTP/1.1 413"));
    }
    mock.assert_nothing_forwarded();
    assert_eq!(client.post(create_body_of_size(10_000)).await.outcome(), "allowed");
}

#[tokio::test]
async fn oversized_headers_are_refused() {
    let mock = Mock::start_default().await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    for client in [client.clone(), client.with_http2()] {
        let reply = client
            .with_header("x-padding", &"a".repeat(200_000))
            .try_post(build_call("echo", json!({})).to_string())
            .await;
        assert!(reply.ok().is_none_or(|reply| reply.status == 431));
    }
    mock.assert_nothing_forwarded();
    assert_serves(&client).await;
}

#[tokio::test]
async fn a_request_passes_at_the_depth_limit_and_not_past_it() {
    let mock = Mock::start(|seen| {
        let done = json!({"jsonrpc": "2.0", "id": 1, "result": build_text_result("done")});
        seen.body.contains("[[[").then(|| build_json_reply(200, &done))
    });
    let mock = mock.await;
    let (_sidecar, client) = start_with_limits(&mock, json!({"json_depth": 512})).await;
    // The message, its params and the arguments are three levels.
    let create_body_of_depth = |depth: usize| {
        let nested = "[".repeat(depth - 3) + &"]".repeat(depth - 3);
        build_call("echo", json!({"a": "nested"})).to_string().replace(r#""nested""#, &nested)
    };
    for depth in [513, 500_000] {
        assert_eq!(client.post(create_body_of_depth(depth)).await.outcome(), "invalid_request");
    }
    mock.assert_nothing_forwarded();
    assert_eq!(client.post(create_body_of_depth(512)).await.content(), "done");
}

#[tokio::test]
async fn a_reply_with_a_declared_length_past_the_limit_is_refused() {
    let mock = start_upstream().await;
    let (sidecar, client) = start_with_limits(&mock, json!({"response_bytes": 100_000})).await;
    assert_eq!(client.call_tool("large", json!({"bytes": 99_000})).await.content(), "done");
    assert_refused(&sidecar, &client.call_tool("large", json!({"bytes": 100_000})).await, "upstream_error", "unknown");
}

#[tokio::test]
async fn one_users_open_calls_leave_memory_for_others() {
    let (mock, mut calls) = (start_upstream().await, JoinSet::new());
    let limits = json!({"buffered_bytes": MIB, "request_bytes": 65_536, "response_bytes": 65_536});
    let (sidecar, client) = start_with_limits(&mock, limits).await;
    let client = client.with_http2().with_keep_alive().await;
    (0..80).for_each(|_| spawn_call(&mut calls, &client, "stuck"));

    let refused = calls.join_next().await.unwrap().unwrap().unwrap();
    assert_eq!((refused.outcome(), &refused.refusal()["executed"]), ("overloaded", &json!("no")));
    assert!(mock.calls().iter().all(|seen| seen.get_header("x-request-id") != refused.request_id()));
    assert_serves(&sidecar.create_client("user-2", "read")).await;

    calls.shutdown().await;
    wait_for_gauge(&sidecar, "buffered_bytes", 0).await;
    assert_serves(&client).await;
}

#[tokio::test]
async fn one_users_unfinished_bodies_leave_memory_for_others() {
    let mock = Mock::start_default().await;
    let limits = json!({"buffered_bytes": 4 * MIB, "request_bytes": MIB, "response_bytes": MIB, "body_timeout": "10m"});
    let (sidecar, client) = start_with_limits(&mock, limits).await;
    let mut senders = JoinSet::new();
    for _ in 0..8 {
        let (mut socket, request) =
            (client.connect_tls().await.unwrap(), client.format_request_head(MIB) + &" ".repeat(MIB - 1));
        senders.spawn(async move { (socket.write_all(request.as_bytes()).await, socket) });
    }
    sidecar.wait_for_record(|record| record["error_type"] == "overloaded").await;
    mock.assert_nothing_forwarded();
    assert_serves(&sidecar.create_client("user-2", "read")).await;
    drop(senders);
    wait_for_gauge(&sidecar, "buffered_bytes", 0).await;
}

/// The HTTP/2 stream window is 1 KiB, so callward buffers the rest of the response until the test reads it.
async fn open_with_small_window(sidecar: &Sidecar, path: &str, message: &Value) -> http::Response<Incoming> {
    let socket = TokioIo::new(sidecar.create_client("user-1", "read").with_http2().connect_tls().await.unwrap());
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let (mut sender, connection) = builder.initial_stream_window_size(1024).handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let request = http::Request::post(format!("https://tools.test{path}"))
        .header("authorization", format!("Bearer {}", sidecar.setup.issue_token("user-1", "read")))
        .header("content-type", "application/json")
        .header("accept", "application/json, text/event-stream");
    sender.send_request(request.body(message.to_string()).unwrap()).await.unwrap()
}

/// A masked or converted response is a copy, which the reservation for the upstream's response does not cover.
#[tokio::test]
async fn unread_response_counts_once_against_buffered_bytes() {
    const SIZE: usize = MIB / 4;
    let mock = Mock::start_with_call_script(|seen| {
        let mut result = build_text_result(&seen.arguments()["first"].as_str()?.replace("card", CARD));
        result["structuredContent"] = json!({"text": "padding"});
        let response = seen.build_response(result).to_string().replace("padding", &"word ".repeat(SIZE / 5));
        if seen.arguments()["is_stream"].is_null() {
            return Some(build_raw_reply(200, "application/json", response));
        }
        Some(build_raw_reply(200, "text/event-stream", format!("data: {response}\n\n")))
    });
    let mock = mock.await;
    let policy = "tools: {echo: {anyone: true, output: {action: mask}}}";
    let sidecar = Setup::new(&mock.url, policy).with_config("limits", json!({"body_timeout": "10m"})).start().await;
    for (path, message) in [
        ("/mcp", build_call("echo", json!({"first": "word"}))),
        ("/mcp", build_call("echo", json!({"first": "card"}))),
        ("/mcp", build_call("echo", json!({"first": "card", "is_stream": true}))),
        ("/mcp/invoke", json!({"tool_id": "echo", "arguments": {"first": "word"}})),
    ] {
        let unread = open_with_small_window(&sidecar, path, &message).await;
        let id = unread.headers()["x-request-id"].to_str().unwrap();
        sidecar.wait_for_record(|record| record["request_id"] == id && record["executed"] == "yes").await;
        let counted = async || sidecar.sum_metric(&["callward_buffered_bytes "]).await as usize;
        wait_until(&format!("{message} to count"), async || (SIZE / 2..SIZE * 3 / 2).contains(&counted().await)).await;
        assert!(unread.collect().await.unwrap().to_bytes().len() > SIZE);
        wait_for_gauge(&sidecar, "buffered_bytes", 0).await;
    }
}
