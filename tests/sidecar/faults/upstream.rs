//! The upstream is down, slow, or sends an endless or truncated response. No call is sent twice, and `executed` is
//! accurate.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::Body;
use futures_util::{StreamExt, stream};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::helpers::*;
use crate::harness::*;

const JSON: &str = "application/json";
const EVENTS: &str = "text/event-stream";
const SHORT_TIMEOUT_POLICY: &str = "tools: {echo: {anyone: true}, broken: {anyone: true, timeout: 2s}}";

fn create_endless_body(chunk: String, milliseconds: u64) -> Body {
    Body::from_stream(stream::repeat(chunk).then(move |chunk| async move {
        sleep_ms(milliseconds).await;
        Ok::<_, io::Error>(chunk)
    }))
}

fn create_aborted_body(start: &'static str) -> Body {
    let cut = async {
        sleep_ms(50).await;
        Err(io::Error::other("cut"))
    };
    Body::from_stream(stream::iter([Ok(start)]).chain(stream::once(cut)))
}

/// Calls a tool that responds with `body`. Asserts that the call fails with `error_type` and releases its memory.
async fn assert_call_fails_with(error_type: &str, content_type: &'static str, body: fn() -> Body) {
    let mock = Mock::start_with_call_script(move |seen| {
        (seen.tool() == "broken").then(|| build_raw_reply(200, content_type, body()))
    });
    let mock = mock.await.with_tool_names(&["echo", "broken"]);
    let policy = if error_type == "timeout" { SHORT_TIMEOUT_POLICY } else { UNLIMITED_POLICY };
    let sidecar =
        start_with_resource_limits(Setup::new(&mock.url, policy).with_config("limits", json!({"response_bytes": MIB})))
            .await;
    let client = sidecar.create_client("user-1", "read");
    assert_serves(&client).await;

    let reply = client.call_tool("broken", json!({})).await;
    assert_refused(&sidecar, &reply, error_type, "unknown");
    assert!(!reply.text.contains("half"), "{}", reply.text);
    assert_serves(&client).await;
    assert_eq!(mock.calls().iter().filter(|seen| seen.tool() == "broken").count(), 1);
    wait_for_gauge(&sidecar, "buffered_bytes", 0).await;
}

#[tokio::test]
async fn slow_response_times_out() {
    assert_call_fails_with("timeout", JSON, || create_endless_body(" ".into(), 50)).await;
}

#[tokio::test]
async fn keep_alives_do_not_extend_the_timeout() {
    assert_call_fails_with("timeout", EVENTS, || create_endless_body(": still here\n\n".into(), 50)).await;
}

#[tokio::test]
async fn endless_progress_does_not_extend_the_timeout() {
    assert_call_fails_with("timeout", EVENTS, || {
        let params = json!({"progressToken": 1, "progress": 1});
        let progress = json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params});
        create_endless_body(format!("data: {progress}\n\n"), 5)
    })
    .await;
}

#[tokio::test]
async fn an_endless_body_ends_at_the_response_limit() {
    assert_call_fails_with("upstream_error", JSON, || create_endless_body("half".repeat(16_384), 1)).await;
}

#[tokio::test]
async fn an_endless_line_of_a_stream_ends_at_the_response_limit() {
    assert_call_fails_with("upstream_error", EVENTS, || create_endless_body("half".repeat(16_384), 1)).await;
}

#[tokio::test]
async fn an_event_of_endless_lines_ends_at_the_response_limit() {
    assert_call_fails_with("upstream_error", EVENTS, || {
        create_endless_body(format!("data: {}\n", "half".repeat(16_384)), 1)
    })
    .await;
}

#[tokio::test]
async fn no_part_of_a_cut_body_is_passed_on() {
    assert_call_fails_with("upstream_error", JSON, || {
        create_aborted_body(r#"{"jsonrpc":"2.0","id":1,"result":{"half":1}}"#)
    })
    .await;
}

#[tokio::test]
async fn truncated_event_is_not_forwarded() {
    assert_call_fails_with("upstream_error", EVENTS, || {
        create_aborted_body(r#"data: {"jsonrpc":"2.0","id":1,"result":{"half"#)
    })
    .await;
}

#[tokio::test]
async fn a_stream_that_ends_with_no_response_is_an_error() {
    assert_call_fails_with("upstream_error", EVENTS, || ": goodbye\n\n".into()).await;
}

#[tokio::test]
async fn a_reply_that_nests_too_deep_is_withheld() {
    assert_call_fails_with("upstream_error", JSON, || {
        format!(r#"{{"jsonrpc":"2.0","id":1,"result":{{"half":{}{}}}}}"#, "[".repeat(100_000), "]".repeat(100_000))
            .into()
    })
    .await;
}

#[tokio::test]
async fn unresponsive_upstream_times_out() {
    let mock = start_upstream().await;
    let (sidecar, client) = start_sidecar(&mock, &SHORT_TIMEOUT_POLICY.replace("broken", "stuck")).await;
    assert_serves(&client).await;
    let reply = client.call_tool("stuck", json!({})).await;
    assert_refused(&sidecar, &reply, "timeout", "unknown");
    assert_eq!(mock.calls().len(), 2);
}

#[tokio::test]
async fn calls_did_not_run_while_the_upstream_is_down_and_pass_once_it_is_back() {
    let mock = Mock::start_default().await;
    let (port, (sidecar, client)) = (mock.port, start_sidecar(&mock, UNLIMITED_POLICY).await);
    assert_serves(&client).await;
    drop(mock);
    // A call that races with the closing connection correctly reports `unknown`, so the test retries.
    let reply = wait_for_value("a refused connection", async || {
        Some(call_echo(&client).await).filter(|reply| reply.refusal()["executed"] == "no")
    });
    assert_refused(&sidecar, &reply.await, "upstream_error", "no");
    assert_eq!(sidecar.fetch_admin("/readyz").await.0, 200);

    let mock = Mock::start_on_port(port, |_| None).await;
    assert_serves(&client).await;
    assert_eq!(mock.calls().len(), 1);
}

#[tokio::test]
async fn process_starts_while_the_upstream_is_down() {
    let port = find_free_port();
    let sidecar = Setup::new(&format!("http://127.0.0.1:{port}/mcp"), UNLIMITED_POLICY).start().await;
    let client = sidecar.create_client("user-1", "read");
    assert_refused(&sidecar, &call_echo(&client).await, "upstream_error", "no");
    let mock = Mock::start_on_port(port, |_| None).await;
    wait_until_serving(&client).await;
    assert_eq!(mock.calls().len(), 1);
}

/// Starts callward with one worker, and therefore one connection pool. `serve` handles each upstream connection.
async fn start_with_tcp_upstream<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> (Sidecar, Client)
where
    F: Future<Output = ()> + Send + 'static,
{
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let setup = Setup::new(&format!("http://{}/mcp", socket.local_addr().unwrap()), UNLIMITED_POLICY);
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    let sidecar = setup.with_config("workers", json!(1)).start().await;
    let client = sidecar.create_client("user-1", "read");
    (sidecar, client)
}

#[tokio::test]
async fn a_call_is_not_sent_again_when_its_connection_closes_as_it_is_used() {
    let (mock, arrivals) = (Mock::start_default().await, Arc::new(AtomicUsize::new(0)));
    let (port, counted) = (mock.port, arrivals.clone());
    let (sidecar, client) = start_with_tcp_upstream(move |mut proxy_socket| {
        let counted = counted.clone();
        async move {
            let mut mock_socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            let ((mut requests, mut proxy_writer), (mut replies, mut mock_writer)) =
                (proxy_socket.split(), mock_socket.split());
            let forward = async {
                let mut buffer = vec![0; 65_536];
                while let Ok(count @ 1..) = requests.read(&mut buffer).await {
                    if String::from_utf8_lossy(&buffer[..count]).contains("hang up") {
                        counted.fetch_add(1, SeqCst);
                        return;
                    }
                    tokio::io::copy(&mut &buffer[..count], &mut mock_writer).await.unwrap();
                }
            };
            tokio::select! { () = forward => {}, _ = tokio::io::copy(&mut replies, &mut proxy_writer) => {} }
        }
    })
    .await;
    for round in 1..=5 {
        assert_serves(&client).await;
        assert_refused(
            &sidecar,
            &client.call_tool("echo", json!({"then": "hang up"})).await,
            "upstream_error",
            "unknown",
        );
        assert_eq!(arrivals.load(SeqCst), round);
    }
}

#[tokio::test]
async fn a_stuck_server_does_not_starve_another() {
    let (stuck, healthy) = (start_upstream().await, Mock::start_default().await);
    let other = json!({
        "public_url": "https://tools.test/other", "audiences": [AUDIENCE],
        "upstream": {"url": healthy.url}, "policy": "policy.yaml",
    });
    let limits = json!({"buffered_bytes": MIB, "request_bytes": 65_536, "response_bytes": 65_536});
    let setup =
        Setup::new(&stuck.url, UNLIMITED_POLICY).with_config("servers.other", other).with_config("limits", limits);
    let (sidecar, mut calls) = (setup.start().await, JoinSet::new());
    // Together these users would fill the whole limit, at 16 KiB a call.
    for user in 0..8 {
        let client = sidecar.create_client(&format!("user-{user}"), "read").with_http2().with_keep_alive().await;
        (0..10).for_each(|_| spawn_call(&mut calls, &client, "stuck"));
    }
    assert_eq!(calls.join_next().await.unwrap().unwrap().unwrap().outcome(), "overloaded");
    assert_serves(&sidecar.create_client("user-0", "read").with_path("/other")).await;
}
