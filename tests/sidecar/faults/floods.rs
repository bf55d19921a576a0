//! Floods of handshakes, resets and refused calls affect only their sender, and produce records of bounded size.

use std::io;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::helpers::*;
use crate::harness::*;

#[tokio::test]
async fn a_flood_of_failed_handshakes_is_counted_and_summarised() {
    const HANDSHAKE_COUNT: usize = 400;
    let mock = Mock::start_default().await;
    let (mut sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let fail = async |_| {
        let mut socket = TcpStream::connect(("127.0.0.1", sidecar.port)).await.unwrap();
        socket.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        read_until_closed(socket).await
    };
    for _ in 0..4 {
        tokio::join!(join_all((0..HANDSHAKE_COUNT / 4).map(&fail)), assert_serves(&client));
    }
    assert_eq!(sidecar.sum_metric(&["callward_failed_handshakes_total"]).await, HANDSHAKE_COUNT as f64);
    sidecar.stop().await;
    let audit = sidecar.audit_records();
    let single = audit.iter().filter(|record| record["method"] == "tls/handshake").count();
    let summarised: u64 = audit.iter().filter_map(|record| record["count"].as_u64()).sum();
    assert!(summarised > 0 && single + summarised as usize == HANDSHAKE_COUNT, "{single} and {summarised}");
}

const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;

fn encode_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Sends `frames` and a PING, and waits for the PING's acknowledgement.
async fn send_frames(socket: &mut TlsStream<TcpStream>, frames: impl Iterator<Item = Vec<u8>>) -> io::Result<()> {
    socket.write_all(&frames.chain([encode_frame(PING, 0, 0, &[0; 8])]).flatten().collect::<Vec<_>>()).await?;
    socket.flush().await?;
    let mut head = [0; 9];
    while head[3..5] != [PING, 1] {
        socket.read_exact(&mut head).await?;
        socket.read_exact(&mut vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize]).await?;
    }
    Ok(())
}

/// Opens and resets streams, `batch` at a time, and asserts that callward closes the connection.
async fn assert_resets_end_the_connection(batch: u32, send: impl AsyncFn(&mut TlsStream<TcpStream>, Resets) -> bool) {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let mut socket = client.with_http2().connect_tls().await.unwrap();
    socket
        .write_all(&[b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &encode_frame(SETTINGS, 0, 0, &[])[..]].concat())
        .await
        .unwrap();
    // HPACK: POST, https, the path, the content type and the token, whose length takes three bytes.
    let token = format!("Bearer {}", sidecar.setup.issue_token("user-1", "read"));
    let length = [0x7f, 0x80 | (token.len() - 127) as u8, ((token.len() - 127) >> 7) as u8];
    let fields = [b"\x83\x87\x04\x04/mcp\x0f\x10\x10application/json\x0f\x08", &length[..], token.as_bytes()].concat();
    let mut streams = (1..).step_by(2);
    wait_until("the connection to be closed", async || {
        let pair =
            |stream| [encode_frame(HEADERS, 4, stream, &fields), encode_frame(RESET, 0, stream, &8_u32.to_be_bytes())];
        !send(&mut socket, streams.by_ref().take(batch as usize).map(pair).collect()).await
    })
    .await;
    wait_for_gauge(&sidecar, "buffered_bytes", 0).await;
    mock.assert_nothing_forwarded();
    assert_serves(&client).await;
}

/// For each stream, the frame that opens it and the one that resets it.
type Resets = Vec<[Vec<u8>; 2]>;

#[tokio::test]
async fn a_flood_of_immediate_resets_ends_its_connection() {
    assert_resets_end_the_connection(500, async |socket, resets| {
        send_frames(socket, resets.into_iter().flatten()).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn flood_of_delayed_resets_closes_the_connection() {
    assert_resets_end_the_connection(100, async |socket, resets| {
        let (opening, resetting): (Vec<_>, Vec<_>) = resets.into_iter().map(Into::into).unzip();
        send_frames(socket, opening.into_iter()).await.is_ok()
            && send_frames(socket, resetting.into_iter()).await.is_ok()
    })
    .await;
}

async fn assert_refusals_are_throttled(configure_client: fn(&Client) -> Client, tool: &str) {
    const BATCH_SIZE: usize = 100;
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true}}").await;
    let (flooder, mut sent) = (configure_client(&client).with_http2().with_keep_alive().await, 0);
    wait_until("refusals to be slowed", async || {
        join_all((0..BATCH_SIZE).map(|_| flooder.call_tool(tool, json!({})))).await;
        sent += BATCH_SIZE;
        sidecar.sum_metric(&["callward_slowed_refusals_total"]).await > 0.0
    })
    .await;
    assert!(sent >= 1000, "slowed after only {sent}");
    assert_eq!(sidecar.setup.read("audit.jsonl").matches(r#""decision":"blocked""#).count(), sent);
    mock.assert_nothing_forwarded();

    let slowed = sidecar.sum_metric(&["callward_slowed_refusals_total"]).await;
    assert_serves(&client).await;
    assert_eq!(create_other_client(&sidecar).call_tool("no_such_tool", json!({})).await.outcome(), "tool_not_found");
    assert_eq!(sidecar.sum_metric(&["callward_slowed_refusals_total"]).await, slowed);
}

#[tokio::test]
async fn a_flood_of_forbidden_calls_is_slowed_and_recorded() {
    assert_refusals_are_throttled(Client::clone, "no_such_tool").await;
}

#[tokio::test]
async fn a_flood_with_no_token_is_slowed_and_recorded() {
    assert_refusals_are_throttled(|client| client.with_header("authorization", ""), "echo").await;
}

#[tokio::test]
async fn a_flood_on_an_unknown_path_is_slowed_and_recorded() {
    assert_refusals_are_throttled(|client| client.with_path("/nowhere"), "echo").await;
}

#[tokio::test]
async fn no_part_of_a_refused_request_makes_its_record_large() {
    let strict = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let mock = Mock::start_default().await.with_tools([build_tool("echo", strict)]);
    let (sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true}}").await;
    let (long, header) = ("word\u{1} ".repeat(20_000), "word-".repeat(6000));
    let many: serde_json::Map<_, _> = (0..5000).map(|key| (format!("key{key}"), json!(MOBILE))).collect();
    for (client, message) in [
        (client.clone(), build_call(&long, json!({}))),
        (client.clone(), build_call("echo", json!({"a": long}))),
        (client.clone(), build_call("echo", json!({&long: 1}))),
        (client.clone(), build_call("echo", many.into())),
        (client.clone(), build_request(&long, json!({}))),
        (client.clone(), build_request("resources/read", json!({"uri": long}))),
        (client.with_header("idempotency-key", &header), build_call("echo", json!({"a": "text"}))),
        (client.with_header("origin", &header), build_call("echo", json!({}))),
        (client.with_header("mcp-session-id", &header), build_call("echo", json!({}))),
        (client.with_token(&header), build_call("echo", json!({}))),
        (client.with_path(&format!("/{header}")), build_call("echo", json!({}))),
    ] {
        let record = sidecar.get_record(client.send(message).await.request_id());
        assert!(record["decision"] == "blocked" && record.to_string().len() < 20_000, "{record:.2000}");
    }
    mock.assert_nothing_forwarded();
}

#[tokio::test]
async fn caller_input_adds_no_metric_series() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let (client, mut series) = (client.with_keep_alive().await, Vec::new());
    for round in 0..10 {
        let client = client.with_token(&sidecar.setup.issue_token(&format!("user-{round}"), "read"));
        assert_serves(&client).await;
        client.call_tool(&format!("made_up_{round}"), json!({})).await;
        client.send(build_request(&format!("made/up/{round}"), json!({}))).await;
        call_echo(&client.with_path(&format!("/made-up-{round}"))).await;
        series.push(sidecar.fetch_admin("/metrics").await.1.lines().count());
    }
    assert_eq!(series.first(), series.last());
}
