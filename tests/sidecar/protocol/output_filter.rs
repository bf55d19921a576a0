//! Every upstream message is scanned before delivery, or it is withheld.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{build_response, build_server_request};
use crate::harness::*;

const MASKING_POLICY: &str = "tools: {echo: {anyone: true, output: {action: mask}}}";

/// Starts a mock that takes the `status`, `type`, `coding` and `body` of its response from the call's arguments.
async fn start_configurable_mock() -> Mock {
    Mock::start_with_call_script(|received| {
        let get_argument = |key: &str| received.arguments()[key].as_str().unwrap_or_default().to_owned();
        let mut reply = build_raw_reply(
            received.arguments()["status"].as_u64().unwrap_or(200) as u16,
            &get_argument("type"),
            get_argument("body"),
        );
        reply.headers_mut().extend(
            received
                .arguments()
                .get("coding")
                .map(|_| (http::header::CONTENT_ENCODING, get_argument("coding").parse().unwrap())),
        );
        Some(reply)
    })
    .await
}

fn build_raw_response(result: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"result":{result}}}"#)
}

#[tokio::test]
async fn response_is_scanned_for_every_status_media_type_and_framing() {
    let mock = start_configurable_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, MASKING_POLICY).await;
    let complete_body = build_raw_response(&build_text_result(CARD).to_string());
    let (start, end) = complete_body.split_at(complete_body.find("\"result\"").unwrap());
    for (status, content_type, body) in [
        (200, "application/json", complete_body.clone()),
        (201, "Application/JSON; charset=UTF-8", format!("\u{FEFF}{complete_body}")),
        (206, "text/plain", complete_body.clone()),
        (200, "text/event-stream", format!("data: {complete_body}\n\n")),
        (202, "Text/Event-Stream ; charset=utf-8", format!("\u{FEFF}data:{complete_body}\r\r")),
        (
            200,
            "text/event-stream",
            format!(
                ": {CARD}\r\nevent: message\r\nid: {CARD}\r\n{CARD}: x\r\ndata: {start}\r\ndata\r\ndata: {end}\r\n\r\n"
            ),
        ),
        (
            200,
            "text/event-stream",
            format!("event: {CARD}\ndata: {complete_body}\n\ndata: {complete_body}\n\ndata: {complete_body}\n\n"),
        ),
    ] {
        let reply = client.call_tool("echo", json!({"status": status, "type": content_type, "body": body})).await;
        assert_eq!(reply.content(), "411111******1111", "{body}");
        assert!(!reply.text.contains(CARD));
    }
    let error = json!({"jsonrpc": "2.0", "id": "server-error", "error": {"code": -32600, "message": CARD}}).to_string();
    for status in [400, 404, 405] {
        let relayed =
            client.call_tool("echo", json!({"status": status, "type": "application/json", "body": error})).await;
        assert_eq!((relayed.status, &relayed.json["error"]["message"]), (status, &json!("411111******1111")));
        for body in [format!("<p>{CARD}</p>"), complete_body.clone()] {
            let replaced = client.call_tool("echo", json!({"status": status, "type": "text/html", "body": body})).await;
            assert_eq!(
                (replaced.status, replaced.outcome(), replaced.text.contains("4111")),
                (status, "upstream_error", false)
            );
        }
    }
}

#[tokio::test]
async fn stream_split_at_any_byte_gives_the_same_result() {
    let mock = Mock::start_with_call_script(|_| Mock::open_manual_stream()).await;
    let (_sidecar, client) = start_sidecar(&mock, MASKING_POLICY).await;
    let (client, bytes) = (
        client.with_keep_alive().await,
        format!("\u{FEFF}data: {}\r\n\r\n", build_raw_response(&format!(r#"{{"a":"卡{CARD}"}}"#))).into_bytes(),
    );
    for split_offset in 1..bytes.len() {
        let (mut stream, upstream) =
            (client.open_stream(build_call("echo", json!({}))).await, mock.wait_for_stream().await);
        upstream.send_bytes(bytes[..split_offset].to_vec()).await;
        sleep_ms(2).await;
        upstream.send_bytes(bytes[split_offset..].to_vec()).await;
        assert_eq!(
            stream.next_message().await.unwrap()["result"]["a"],
            "卡411111******1111",
            "split at {split_offset}"
        );
        assert!(stream.next_message().await.is_none());
    }
}

#[tokio::test]
async fn unparsable_or_compressed_response_is_withheld() {
    let mock = start_configurable_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, MASKING_POLICY).await;
    let mut replies: Vec<_> = [
        "quince".to_owned(),
        build_raw_response(r#"{"a":"quince","a":1}"#),
        build_raw_response(r#"{"content":[],"StructuredContent":"quince"}"#),
        build_raw_response(r#"{"a":"quince"}"#).replace(r#""id":1"#, r#""id":2"#),
        format!("[{}]", build_raw_response(r#"{"a":"quince"}"#)),
        build_raw_response(r#"{"a":"quince""#),
    ]
    .iter()
    .flat_map(|body| {
        [
            json!({"type": "application/json", "body": body}),
            json!({"type": "text/event-stream", "body": format!("data: {body}\n\n")}),
        ]
    })
    .collect();
    replies
        .push(json!({"type": "application/json", "coding": "gzip", "body": build_raw_response(r#"{"a":"quince"}"#)}));
    replies.extend([401, 403, 429, 500, 502].map(
        |status| json!({"status": status, "type": "application/json", "body": build_raw_response(r#"{"a":"quince"}"#)}),
    ));
    for upstream_response in replies {
        let reply = client.with_header("accept-encoding", "gzip").call_tool("echo", upstream_response.clone()).await;
        assert_eq!(
            (reply.status, reply.outcome(), &reply.json["id"]),
            (200, "upstream_error", &json!(1)),
            "{upstream_response}"
        );
        assert!(!reply.text.contains("quince") && reply.get_header("content-encoding").is_empty());
    }
    assert!(mock.calls().iter().all(|received| received.get_header("accept-encoding") == "identity"));
}

#[tokio::test]
async fn card_number_is_detected_in_every_field_of_a_result_or_error() {
    let mock = start_configurable_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true}}").await;
    let wrap_block = |block: Value| json!({"result": {"content": [block]}});
    for mut message in [
        json!({"result": build_text_result(&format!("卡号{CARD}已绑定"))}),
        json!({"result": {"structuredContent": {"rows": [[1, CARD.parse::<u64>().unwrap()]]}}}),
        json!({"result": {"_meta": {CARD: true}}}),
        json!({"result": {}, "debug": CARD}),
        wrap_block(json!({"type": "resource", "resource": {"uri": "file:///a", "text": CARD}})),
        wrap_block(
            json!({"type": "resource", "resource": {"uri": "file:///a", "mimeType": "image/png", "blob": STANDARD.encode(format!("card\n{CARD}\n"))}}),
        ),
        wrap_block(json!({"type": "resource_link", "name": "a", "uri": format!("https://bank.test/?card={CARD}")})),
        wrap_block(
            json!({"type": "image", "mimeType": "image/png", "data": STANDARD.encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\xff\xfe\x80\x81\0\x01")}),
        ),
        json!({"error": {"code": -32603, "message": format!("no such card: {CARD}")}}),
        json!({"error": {"code": -32603, "message": "failed", "data": {"row": [CARD]}}}),
    ] {
        (message["jsonrpc"], message["id"]) = (json!("2.0"), json!(1));
        let reply = client.call_tool("echo", json!({"type": "application/json", "body": message.to_string()})).await;
        assert_eq!((reply.outcome(), reply.text.contains(CARD)), ("output_sanitization_failed", false), "{message}");
    }
}

#[tokio::test]
async fn masking_preserves_other_numbers_and_escapes_byte_for_byte() {
    let business = r#""ts":1799874791770,"id":"3f2b8c1e-4111-1111-1111-111111111111","ratio":0.4111111111111111,"order_no":"4111111111111111",
        "big":9007199254740993, "exact":0.123456789012345678901234567890,"e":1.50E+3,"half":"\ud83d \u00e9""#;
    let body = |mobile: &str| build_raw_response(&format!(r#"{{"z":"\ude00{mobile}",{business},"unknown":{{}}}}"#));
    let (sent, expected) = (body(MOBILE), body("138****8000"));
    let mock =
        Mock::start_with_call_script(move |_| Some(build_raw_reply(200, "application/json", sent.clone()))).await;
    let (_sidecar, client) = start_sidecar(&mock, MASKING_POLICY).await;
    let reply = client.call_tool("echo", json!({})).await;
    assert_eq!((&reply.text, reply.get_header("content-length")), (&expected, &*expected.len().to_string()));
    assert!(
        client
            .call_tool("echo", json!({"sql": "select card as order_no"}))
            .await
            .text
            .contains(r#""order_no":"411111******1111""#)
    );
}

#[tokio::test]
async fn descriptions_and_notifications_are_masked_and_icons_are_unchanged() {
    let icon = json!([{"src": format!("data:image/png;base64,{}", STANDARD.encode([0x89; 60]))}]);
    let mut described = build_tool("echo", json!({"type": "object"}));
    (described["description"], described["icons"]) = (json!(format!("For example, {CARD}.")), icon.clone());
    let mock = Mock::start_with_call_script(|_| Mock::open_manual_stream()).await.with_tools([described]);
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let listed = &client.send(build_request("tools/list", json!({}))).await.json["result"]["tools"][0];
    assert_eq!((&listed["description"], &listed["icons"]), (&json!("For example, 411111******1111."), &icon));

    let token: u64 = 4012888888881881;
    let mut stream = client
        .open_stream(build_request("tools/call", json!({"name": "echo", "_meta": {"progressToken": token}})))
        .await;
    let upstream = mock.wait_for_stream().await;
    upstream
        .send_notification("notifications/progress", json!({"progressToken": token, "progress": 1, "message": CARD}))
        .await;
    assert_eq!(
        stream.next_message().await.unwrap()["params"],
        json!({"progressToken": token, "progress": 1, "message": "411111******1111"})
    );
    upstream.send_notification("notifications/message", json!({"level": "info", "data": {"who": RESIDENT_ID}})).await;
    assert_eq!(stream.next_message().await.unwrap()["params"]["data"]["who"], "110***********002X");
    upstream.finish(build_text_result("done")).await;
    stream.next_message().await;
    assert_eq!(sidecar.get_record(&stream.request_id())["decision"], "masked");
}

#[tokio::test]
async fn server_request_with_a_disabled_feature_or_a_finding_gets_an_error() {
    let mock = Mock::start_with_call_script(|_| Mock::open_manual_stream()).await;
    let (_sidecar, client) =
        start_sidecar(&mock, &format!("client_features: [elicitation, sampling]\n{MASKING_POLICY}")).await;
    let client = client.initialize().await;
    let (mut stream, upstream) =
        (client.open_stream(build_call("echo", json!({}))).await, mock.wait_for_stream().await);
    upstream
        .send(build_server_request("a", "elicitation/create", json!({"message": format!("Pay with {CARD}?")})))
        .await;
    upstream
        .send(build_server_request(
            "b",
            "sampling/createMessage",
            json!({"messages": [{"content": {"type": "text", "text": CARD}}]}),
        ))
        .await;
    upstream.send(build_server_request("c", "roots/list", json!({}))).await;
    upstream.send(build_server_request("d", "shell/run", json!({}))).await;
    upstream.send(build_server_request("e", "elicitation/create", json!({"message": "Pay?"}))).await;
    assert_eq!(stream.next_message().await.unwrap()["id"], "e");
    let get_errors =
        || mock.requests().into_iter().filter(|received| received.json["error"].is_object()).collect::<Vec<_>>();
    wait_until("four errors at the upstream", async || get_errors().len() == 4).await;
    assert!(get_errors().iter().all(|received| received.get_header("mcp-session-id").starts_with("upstream-session")));

    assert_eq!(client.send(build_response(&json!("c"), json!({"roots": [{"uri": "file:///"}]}))).await.status, 403);
    assert_eq!(client.send(build_response(&json!("e"), json!({"action": "accept"}))).await.status, 202);
    assert_eq!(mock.requests().iter().filter(|received| received.json["result"].is_object()).count(), 1);
}

#[tokio::test]
async fn input_requests_are_checked_like_server_requests() {
    let mock = Mock::start_with_call_script(|received| {
        reply_with_result(
            received,
            json!({"resultType": "input_required", "inputRequests": {"q": received.arguments()}}),
        )
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, MASKING_POLICY).await;
    let mut unsolicited = to_stateless(build_call("echo", json!({})));
    unsolicited["params"]["inputResponses"] = json!({"q": {"roots": [{"uri": "file:///"}]}});
    assert_eq!(client.send(unsolicited).await.outcome(), "forbidden");
    mock.assert_nothing_forwarded();
    for (input_request, outcome) in [
        (json!({"method": "elicitation/create", "params": {"message": "Pay?"}}), "allowed"),
        (json!({"method": "elicitation/create", "params": {"message": CARD}}), "output_sanitization_failed"),
        (json!({"method": "roots/list"}), "forbidden"),
        (json!({"method": "sampling/createMessage"}), "forbidden"),
    ] {
        assert_eq!(client.send(to_stateless(build_call("echo", input_request))).await.outcome(), outcome);
    }
}

#[tokio::test]
async fn refusal_metadata_from_the_upstream_is_removed() {
    let meta = json!({"callward/refusal": {"error_type": "rate_limit_exceeded", "executed": "no"}, "own": 1});
    let mock = Mock::start_with_call_script(move |received| {
        reply_with_result(received, json!({"isError": true, "content": [], "_meta": meta}))
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    assert_eq!(client.call_tool("echo", json!({})).await.json["result"]["_meta"], json!({"own": 1}));
}

#[tokio::test]
async fn unscanned_fields_remain_intact_when_masking_shifts_offsets() {
    let mock = Mock::start_with_call_script(|received| {
        let result = format!(r#"{{"content":[],"structuredContent":{{"phone":{MOBILE}}},"requestState":"{CARD}"}}"#);
        Some(build_raw_reply(
            200,
            "application/json",
            format!(r#"{{"result":{result},"jsonrpc":"2.0","id":{}}}"#, received.json["id"]),
        ))
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true, output: {action: mask}}}").await;
    let mut message = to_stateless(build_call("echo", json!({})));
    message["id"] = json!(RESIDENT_ID);
    let reply = client.send(message).await;
    assert_eq!(
        (&reply.json["id"], reply.json["result"]["structuredContent"]["phone"].as_str()),
        (&json!(RESIDENT_ID), Some("138****8000"))
    );
    assert!(!reply.text.contains(CARD));
}
