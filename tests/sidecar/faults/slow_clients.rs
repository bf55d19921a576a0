//! The connection of a client that sends or reads too slowly is closed, and its memory is released.

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::helpers::*;
use crate::harness::*;

/// Sends `start` and then one byte every 100 ms. Returns what was received before the connection was closed.
async fn send_slowly(socket: impl AsyncRead + AsyncWrite, start: impl AsRef<[u8]>) -> String {
    let (reader, mut writer) = tokio::io::split(socket);
    writer.write_all(start.as_ref()).await.unwrap();
    let write_loop = async {
        while writer.write_all(b"a").await.is_ok() {
            sleep_ms(100).await;
        }
        std::future::pending().await
    };
    tokio::select! { text = read_until_closed(reader) => text, never = write_loop => never }
}

#[tokio::test]
async fn a_slow_handshake_is_closed_and_recorded() {
    let mock = Mock::start_default().await;
    let (sidecar, _) = start_with_limits(&mock, json!({"handshake_timeout": "1s"})).await;
    let tls_record_header = [22, 3, 1, 16, 0];
    send_slowly(TcpStream::connect(("127.0.0.1", sidecar.port)).await.unwrap(), tls_record_header).await;
    let record = sidecar.wait_for_record(|record| record["method"] == "tls/handshake").await;
    assert!(record["reason"].as_str().unwrap().contains("handshake_timeout"), "{record}");
}

#[tokio::test]
async fn slow_headers_are_closed() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_with_limits(&mock, json!({"header_timeout": "1s"})).await;
    let endless_header = "POST /mcp HTTP/1.1\r\nx-slow: ";
    let after_a_request = format!("GET /nowhere HTTP/1.1\r\nhost: tools.test\r\n\r\n{endless_header}");
    let http2_frame = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\x10\0\x01\x04\0\0\0\x01";
    tokio::join!(
        async { read_until_closed(client.connect_tls().await.unwrap()).await },
        async { send_slowly(client.connect_tls().await.unwrap(), endless_header).await },
        async { send_slowly(client.connect_tls().await.unwrap(), after_a_request).await },
        async { send_slowly(client.with_http2().connect_tls().await.unwrap(), http2_frame).await },
    );
    wait_for_gauge(&sidecar, "connections", 0).await;
    mock.assert_nothing_forwarded();
}

#[tokio::test]
async fn a_slow_body_is_refused_and_closed() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_with_limits(&mock, json!({"body_timeout": "1s"})).await;
    send_slowly(client.connect_tls().await.unwrap(), client.format_request_head(100_000) + &" ".repeat(50_000)).await;
    let record = sidecar.wait_for_record(|record| record["error_type"] == "invalid_request").await;
    assert!(record["reason"].as_str().unwrap().contains("body_timeout"), "{record}");
    wait_for_gauge(&sidecar, "buffered_bytes", 0).await;
    mock.assert_nothing_forwarded();
}

async fn assert_an_unread_reply_is_dropped(select_protocol: fn(&Client) -> Client) {
    let mock = start_upstream().await;
    let (sidecar, client) = start_with_limits(&mock, json!({"body_timeout": "2s"})).await;
    let unread = select_protocol(&client).open_stream(build_call("large", json!({"bytes": 8 * MIB}))).await;
    wait_for_gauge(&sidecar, "buffered_bytes", 0).await;
    wait_for_gauge(&sidecar, "connections", 0).await;
    assert!(unread.try_collect().await.is_err());
}

#[tokio::test]
async fn a_reply_that_is_never_read_is_dropped_on_http1() {
    assert_an_unread_reply_is_dropped(Client::clone).await;
}

#[tokio::test]
async fn a_reply_that_is_never_read_is_dropped_on_http2() {
    assert_an_unread_reply_is_dropped(Client::with_http2).await;
}

async fn assert_unread_stream_applies_backpressure(select_protocol: fn(&Client) -> Client) {
    let mock = start_upstream().await;
    let (sidecar, client) = start_with_limits(&mock, json!({"body_timeout": "2s"})).await;
    let (unread, stream) =
        (select_protocol(&client).open_stream(build_call("stream", json!({}))).await, mock.wait_for_stream().await);
    let notification = r#""jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":1,"progress":1}"#;
    let (event, mut sent) = (format!("data: {{{}{notification}}}\n\n", " ".repeat(MIB / 4)), 0);
    while !stream.is_closed() {
        tokio::time::timeout(TEST_TIMEOUT, stream.send_bytes(event.clone())).await.expect("the stream stays open");
        sent += event.len();
        assert!(sent < 100 * MIB, "far more was taken than sockets can hold");
    }
    let id = unread.request_id();
    let record = sidecar.wait_for_record(|record| record["request_id"] == id && record["decision"] == "failed").await;
    assert_eq!(record["executed"], "unknown");
    wait_for_gauge(&sidecar, "buffered_bytes", 0).await;
}

#[tokio::test]
async fn a_stream_that_is_never_read_is_ended_on_http1() {
    assert_unread_stream_applies_backpressure(Client::clone).await;
}

#[tokio::test]
async fn a_stream_that_is_never_read_is_ended_on_http2() {
    assert_unread_stream_applies_backpressure(Client::with_http2).await;
}

#[tokio::test]
async fn client_timeouts_do_not_apply_while_waiting_for_the_upstream() {
    let mock = start_upstream().await;
    let (_sidecar, client) = start_with_limits(&mock, json!({"body_timeout": "2s", "header_timeout": "2s"})).await;
    let mut open = Vec::new();
    for client in [client.clone(), client.with_http2()] {
        open.push((client.open_stream(build_call("stream", json!({}))).await, mock.wait_for_stream().await));
    }
    sleep_ms(4500).await;
    for (events, stream) in open {
        stream.finish(build_text_result("done")).await;
        assert_eq!(events.try_collect().await.unwrap().content(), "done");
    }
}
