//! The request, response and error bodies of the REST API.

use crate::harness::*;

#[tokio::test]
async fn capabilities_are_filtered_by_policy_and_supported_tools() {
    let mock = Mock::start_default().await.with_tool_names(&["a", "b", "hidden"]);
    mock.state.tools.lock()[0]["title"] = json!(format!("Card {CARD}"));
    let (sidecar, client) = start_sidecar(&mock, "tools: {a: {anyone: true}, b: {scopes: [read]}}").await;
    let unfiltered = client.with_path("/mcp/capabilities").send_empty_request("GET").await;
    let first = json!({"tool_id": "a", "name": "Card 411111******1111", "description": "A tool for tests.", "input_schema": {"type": "object"}, "output_schema": {}});
    assert_eq!(
        (&unfiltered.json["capabilities"][0], unfiltered.json["capabilities"].as_array().unwrap().len()),
        (&first, 2)
    );
    assert_eq!(sidecar.get_record(unfiltered.request_id())["method"], "tools/list");
    let filtered =
        client.with_path("/mcp/capabilities?supported_tools=b%2Chidden").send_empty_request("GET").await.json;
    assert_eq!((&filtered["capabilities"][0]["tool_id"], &filtered["capabilities"][1]), (&json!("b"), &Value::Null));
    let anonymous =
        client.with_header("authorization", "").with_path("/mcp/capabilities").send_empty_request("GET").await;
    assert_eq!(
        (anonymous.status, &anonymous.json["mcp_type"], anonymous.get_header("www-authenticate").is_empty()),
        (401, &json!("error"), false)
    );
}

#[tokio::test]
async fn results_are_byte_exact_and_request_bodies_may_have_bom_and_crlf() {
    let mock = Mock::start_with_call_script(|received| {
        let arguments = received.body.split_once(r#""arguments":"#)?.1.split_once(r#","_meta""#)?.0;
        let body = format!(
            r#"{{"jsonrpc":"2.0","id":{},"result":{{"content":[],"structuredContent":{arguments}}}}}"#,
            received.json["id"]
        );
        arguments.contains("sum").then(|| build_raw_reply(200, "application/json", body))
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let arguments = r#"{"sum":19.90,"city":"哈尔滨"}"#;
    let body_with_bom = format!(
        "\u{FEFF}{{\r\n  \"mcp_version\": \"1.0.0\",\r\n\r\n  \"tool_id\": \"echo\",\r\n  \"arguments\": {arguments}\r\n}}\r\n"
    );
    let reply = client.with_path("/mcp/invoke").post(body_with_bom).await;
    assert!(reply.text.ends_with(&format!(r#""tool_id":"echo","result":{arguments}}}"#)), "{}", reply.text);
    assert_eq!(
        (&reply.json["mcp_version"], &reply.json["mcp_type"], &reply.json["request_id"]),
        (&json!("1.0.0"), &json!("response"), &json!(reply.request_id()))
    );
    assert!(humantime::parse_rfc3339(reply.json["timestamp"].as_str().unwrap()).is_ok());
    assert_eq!(
        client
            .with_path("/mcp/call")
            .post(format!(r#"{{"tool":"bank","function":"echo","parameters":{arguments}}}"#))
            .await
            .text,
        arguments
    );
    assert_eq!(
        client.invoke_tool("echo", json!({})).await.json["result"],
        json!({"content": [{"type": "text", "text": "{}"}]})
    );
}

#[tokio::test]
async fn errors_contain_field_suggestions_and_retry_after() {
    let mock = Mock::start_default().await;
    let (sidecar, client) =
        start_sidecar(&mock, "tools: {echo: {anyone: true, rate_limit: 1/hour, input_schema: {required: [city]}}}")
            .await;
    assert_eq!(client.invoke_tool("ech", json!({})).await.json["did_you_mean"], json!(["echo"]));
    let missing = client.invoke_tool("echo", json!({})).await.json;
    assert_eq!(
        (&missing["details"]["field"], &missing["did_you_mean"], &missing["executed"]),
        (&json!("city"), &json!([]), &json!("no"))
    );
    for body in [
        r#"{"arguments":{}}"#,
        r#"{"tool_id":"echo","Tool_ID":"wipe"}"#,
        r#"{"tool_id":"echo","arguments":[]}"#,
        r#"[{"tool_id":"echo"}]"#,
        "{",
    ] {
        let reply = client.with_path("/mcp/invoke").post(body).await;
        assert_eq!(
            (reply.status, &sidecar.get_record(reply.request_id())["error_type"]),
            (400, &json!("invalid_request")),
            "{body}"
        );
    }
    let unknown_server =
        client.with_path("/mcp/call").send(json!({"tool": "crm", "function": "echo", "parameters": {"city": 1}})).await;
    assert_eq!(
        (unknown_server.status, &unknown_server.json["detail"]["request_id"]),
        (404, &json!(unknown_server.request_id()))
    );
    assert_eq!(client.with_path("/mcp/invoke").send_empty_request("GET").await.get_header("allow"), "POST");
    mock.assert_nothing_forwarded();
    client.invoke_tool("echo", json!({"city": 1})).await;
    assert!(
        client.invoke_tool("echo", json!({"city": 1})).await.get_header("retry-after").parse::<u32>().unwrap() > 3000
    );
}

#[tokio::test]
async fn session_based_upstream_gets_one_session_per_user_and_elicitation_is_declined() {
    let elicitation =
        json!({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": {"message": "Sure?"}});
    let mock = Mock::start(move |received| match received.method() {
        "server/discover" => Some(build_raw_reply(400, "text/plain", "")),
        "tools/call" => Some(build_sse_reply(&[
            elicitation.clone(),
            received.build_response(build_text_result(received.get_header("mcp-session-id"))),
        ])),
        _ => None,
    })
    .await;
    let sidecar = Setup::new(&mock.url, OPEN_POLICY).start().await;
    let get_session_id = async |user| {
        sidecar
            .create_client(user, "")
            .with_header("mcp-session-id", "forged")
            .invoke_tool("echo", json!({}))
            .await
            .json["result"]
            .to_string()
    };
    let (first, second) = (get_session_id("u").await, get_session_id("v").await);
    assert!(first.contains("upstream-session") && first != second && first == get_session_id("u").await);
    wait_until("three declined elicitations", async || {
        mock.requests().iter().filter(|received| received.json["id"] == "q").count() == 3
    })
    .await;
}

#[tokio::test]
async fn mcp_protocol_version_header_is_ignored() {
    let mock = Mock::start(|received| {
        (received.method() == "server/discover").then(|| build_raw_reply(400, "text/plain", ""))
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    assert_eq!(
        client.with_header("mcp-protocol-version", "2026-07-28").invoke_tool("echo", json!({})).await.outcome(),
        "allowed"
    );
    let received = &mock.calls()[0];
    assert_eq!(
        (received.get_header("mcp-protocol-version"), received.get_header("mcp-session-id").is_empty()),
        ("2025-11-25", false)
    );
}

#[tokio::test]
async fn arguments_under_the_key_of_the_other_endpoint_are_refused() {
    let mock = Mock::start_default().await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    for (path, body, expected_hint) in [
        ("/mcp/invoke", json!({"tool_id": "echo", "parameters": {"amount": 1}}), "under `arguments`"),
        ("/mcp/call", json!({"tool": "bank", "function": "echo", "arguments": {"amount": 1}}), "under `parameters`"),
    ] {
        let reply = client.with_path(path).send(body).await;
        assert!(reply.status == 400 && reply.text.contains(expected_hint), "{reply:?}");
    }
    mock.assert_nothing_forwarded();
}

#[tokio::test]
async fn retry_reports_the_same_execution_status_as_the_first_call() {
    let mock = Mock::start_with_call_script(|received| match received.tool() {
        "task" => reply_with_result(received, json!({"task": {"taskId": "1"}})),
        _ => {
            Some(build_json_reply(200, &json!({"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, "message": "no"}})))
        }
    })
    .await
    .with_tool_names(&["task", "fail"]);
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let client = client.with_header("idempotency-key", "k");
    for (tool, outcome) in [("task", "upstream_error"), ("fail", "tool_execution_failed")] {
        client.call_tool(tool, json!({})).await;
        let retry = client.invoke_tool(tool, json!({})).await;
        assert_eq!((retry.outcome(), &retry.json["executed"]), (outcome, &json!("unknown")));
        assert_eq!(sidecar.get_record(retry.request_id())["executed"], "unknown");
    }
    assert_eq!(mock.calls().len(), 2);
}
