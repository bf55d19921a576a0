//! A request that the upstream could parse differently from callward is refused.

use crate::harness::*;

async fn assert_refused(sidecar: &Sidecar, client: &Client, body: impl Into<bytes::Bytes>, status: u16) -> Reply {
    let body = body.into();
    let reply = client.post(body.clone()).await;
    assert_eq!((reply.status, reply.outcome()), (status, "invalid_request"), "{:.200}", String::from_utf8_lossy(&body));
    assert_eq!(sidecar.get_record(reply.request_id())["decision"], "blocked");
    reply
}

fn build_raw_call(params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#)
}

#[tokio::test]
async fn duplicate_and_case_variant_keys_are_refused() {
    let schema =
        json!({"type": "object", "properties": {"amount": {}, "kiosk": {}, "deep": {"properties": {"sum": {}}}}});
    let mock = Mock::start_default().await.with_tools([build_tool("pay", schema)]);
    let (sidecar, client) = start_sidecar(&mock, "tools: {pay: {anyone: true, extra_arguments: allow}}").await;
    let many_keys: String = (0..40).map(|n| format!(r#""k{n}":0,"#)).collect();
    for body in [
        build_raw_call(r#"{"name":"pay","name":"wipe"}"#),
        build_raw_call(r#"{"name":"pay","n\u0061me":"wipe"}"#),
        build_raw_call(r#"{"name":"pay","arguments":{"deep":[{"a":1,"a":2}]}}"#),
        build_raw_call(&format!(r#"{{"name":"pay","arguments":{{{many_keys}"k7":1}}}}"#)),
        build_raw_call(r#"{"name":"pay","Name":"wipe"}"#),
        build_raw_call(r#"{"name":"pay","argumentſ":{"amount":9}}"#),
        build_raw_call(r#"{"name":"pay","arguments":{"amount":1,"Amount":9}}"#),
        build_raw_call(r#"{"name":"pay","arguments":{"\u212Aiosk":1}}"#),
        build_raw_call(r#"{"name":"pay","arguments":{"deep":{"SUM":9}}}"#),
        build_raw_call(r#"{"name":"pay","arguments":{"amount":"\ud83d"}}"#),
        r#"{"jsonrpc":"2.0","id":1,"method":"ping","Method":"tools/call"}"#.into(),
    ] {
        assert_refused(&sidecar, &client, body, 400).await;
    }
    mock.assert_nothing_forwarded();
    assert_eq!(client.call_tool("pay", json!({"headers": {"Accept": "a", "accept": "b"}})).await.outcome(), "allowed");
}

#[tokio::test]
async fn batch_is_refused_in_every_revision() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let message = build_call("echo", json!({}));
    for version in ["", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"] {
        for body in [
            format!("[{message}]"),
            format!(" \r\n\t[{message},{message}]"),
            format!("{message}\n{message}"),
            "[]".into(),
        ] {
            assert_refused(&sidecar, &client.with_header("mcp-protocol-version", version), body, 400).await;
        }
    }
    mock.assert_nothing_forwarded();
}

#[tokio::test]
async fn content_type_is_parsed_and_only_utf8_json_is_accepted() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true}}").await;
    let body = build_call("echo", json!({})).to_string();
    for content_type in [
        "",
        "text/plain",
        "application/json-seq",
        "application/json; charset=utf-16",
        "application/json; charset=utf-8; charset=utf-7",
    ] {
        assert_refused(&sidecar, &client.with_header("content-type", content_type), body.clone(), 415).await;
    }
    assert_refused(&sidecar, &client.with_appended_header("content-type", "text/plain"), body.clone(), 415).await;
    assert_refused(&sidecar, &client.with_header("content-encoding", "gzip"), body.clone(), 415).await;
    let equivalent_clients = ["Application/JSON; charset=UTF-8", "application/json ;charset=\"utf-8\""]
        .map(|content_type| client.with_header("content-type", content_type));
    assert_eq!(equivalent_clients[0].call_tool("wipe", json!({})).await.outcome(), "tool_not_found");
    mock.assert_nothing_forwarded();
    for client in equivalent_clients {
        assert_eq!(client.post(format!("\u{FEFF}{body}\r\n")).await.outcome(), "allowed");
    }
    assert!(
        mock.calls()
            .iter()
            .all(|received| received.get_header("content-type") == "application/json" && received.body.starts_with('{'))
    );
}

#[tokio::test]
async fn header_and_body_mismatch_is_refused_in_every_revision() {
    let schema = json!({"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}});
    let mock = Mock::start_default().await.with_tools([build_tool("echo", schema)]);
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let (session_based, client) =
        (build_call("echo", json!({"region": "华东"})), client.with_header("mcp-param-region", "=?base64?5Y2O5Lic?="));
    for message in [session_based.clone(), to_stateless(session_based.clone())] {
        for sender in [
            client.with_header("mcp-method", "tools/list"),
            client.with_header("mcp-name", "wipe"),
            client.with_header("mcp-name", "=?base64?d2lwZQ==?="),
            client.with_header("mcp-name", "echo").with_appended_header("mcp-name", "wipe"),
            client.with_header("mcp-param-region", "west"),
        ] {
            let reply = sender.send(message.clone()).await;
            assert_eq!(
                (reply.status, &reply.json["error"]["code"], &reply.json["id"]),
                (400, &json!(-32020), &json!(1))
            );
        }
    }
    assert_eq!(
        client.with_header("mcp-protocol-version", "2025-11-25").send(to_stateless(session_based.clone())).await.json["error"]
            ["code"],
        -32020
    );
    assert_eq!(client.post(to_stateless(session_based.clone()).to_string()).await.json["error"]["code"], -32020);
    mock.assert_nothing_forwarded();
    assert_eq!(
        client
            .with_header("mcp-name", "=?base64?ZWNobw==?=")
            .with_header("mcp-param-other", "kept")
            .send(to_stateless(session_based))
            .await
            .outcome(),
        "allowed"
    );
    assert_eq!(
        (mock.calls()[0].get_header("mcp-param-region"), mock.calls()[0].get_header("mcp-param-other")),
        ("=?base64?5Y2O5Lic?=", "kept")
    );
}

#[tokio::test]
async fn missing_id_unknown_method_and_malformed_message_are_refused() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let deeply_nested =
        build_raw_call(&format!(r#"{{"name":"echo","arguments":{{"a":{}{}}}}}"#, "[".repeat(200), "]".repeat(200)));
    for body in [
        r#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"echo"}}"#,
        r#"{"jsonrpc":"2.0","id":null,"method":"tools/call","params":{"name":"echo"}}"#,
        r#"{"jsonrpc":"2.0","id":1.5,"method":"tools/call","params":{"name":"echo"}}"#,
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":["echo"]}"#,
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":["echo"]}}"#,
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","arguments":"{}"}}"#,
        r#"{"jsonrpc":"2.0","id":1,"result":{},"method":"tools/call","params":{"name":"echo"}}"#,
        r#"{"jsonrpc":"2.0","id":1,"method":"notifications/initialized"}"#,
        r#"{"jsonrpc":"2.0","id":1,"result":{}}"#,
        r#"{"id":1,"method":"ping"}"#,
        r#"{"jsonrpc":"2.0","id":1,"method":"ping",}"#,
        r#"{"jsonrpc":"2.0","id":1,"method":"ping","params":{"n":NaN}}"#,
        "",
        &deeply_nested,
    ] {
        assert_refused(&sidecar, &client, body.to_owned(), 400).await;
    }
    assert_refused(&sidecar, &client, &b"{\"jsonrpc\":\"2.0\",\"id\":\"\xFF\",\"method\":\"ping\"}"[..], 400).await;
    for (message, status) in [
        (build_request("Tools/Call", json!({"name": "echo"})), 200),
        (to_stateless(build_request("admin/run", json!({}))), 404),
        (to_stateless(build_request("ping", json!({}))), 404),
        (super::build_notification("notifications/run", json!({})), 400),
    ] {
        let reply = client.send(message).await;
        assert_eq!(
            (reply.status, reply.outcome(), &reply.json["error"]["code"]),
            (status, "method_not_found", &json!(-32601))
        );
    }
    assert_eq!(client.send_empty_request("PUT").await.status, 405);
    mock.assert_nothing_forwarded();
}

#[tokio::test]
async fn allowed_messages_are_forwarded_byte_for_byte_in_both_directions() {
    use proptest::strategy::{Strategy, ValueTree};
    let mock = Mock::start_with_call_script(|received| {
        let sent = received.body.split_once("\"odd\" :").unwrap().1.rsplit_once(",\"end\"").unwrap().0;
        Some(build_raw_reply(
            200,
            "application/json",
            format!("{{ \"result\":{{\"new\":{sent}}},\"id\":1,\"jsonrpc\":\"2.0\"}}"),
        ))
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true, output: {detect: []}}}").await;
    let (client, mut runner) = (client.with_keep_alive().await, proptest::test_runner::TestRunner::deterministic());
    for _ in 0..150 {
        let generated = crate::json_texts::any_json_text().new_tree(&mut runner).unwrap().current();
        let body = format!(
            r#"{{"x":1.0, "params":{{"_meta":{{"traceparent":"T"}},"arguments":{{"odd" :{generated},"end":0}},"name":"echo"}},"id":1,"method":"tools/call","jsonrpc":"2.0"}}"#
        );
        let reply = client.post(body.clone()).await;
        let received = mock.calls().pop().unwrap();
        assert_eq!(received.body.replacen(received.get_header("traceparent"), "T", 1), body);
        assert_eq!(reply.text, format!("{{ \"result\":{{\"new\":{generated}}},\"id\":1,\"jsonrpc\":\"2.0\"}}"));
    }
}
