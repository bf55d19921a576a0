//! Upstreams that start late, restart, change their tools, have unusual schemas or deviate from the specification.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::build_notification;
use crate::harness::*;

/// Rejects `server/discover`, as a server that supports only session-based revisions does.
fn reject_discovery(received: &RecordedRequest) -> Option<axum::response::Response> {
    (received.method() == "server/discover").then(|| {
        build_json_reply(
            400,
            &json!({"jsonrpc": "2.0", "id": null, "error": {"code": -32000, "message": "no session"}}),
        )
    })
}

#[tokio::test]
async fn upstream_may_start_late_and_restart_with_different_tools() {
    let port = find_free_port();
    let sidecar = Setup::new(&format!("http://127.0.0.1:{port}/mcp"), OPEN_POLICY).start().await;
    let client = sidecar.create_client("u", "");
    let before_start = client.call_tool("echo", json!({})).await;
    assert_eq!((before_start.outcome(), &before_start.refusal()["executed"]), ("upstream_error", &json!("no")));

    let first = Mock::start_on_port(port, reject_discovery).await;
    let old_session = client.initialize().await;
    assert_eq!(
        (
            old_session.call_tool("echo", json!({})).await.outcome(),
            client.invoke_tool("echo", json!({})).await.outcome()
        ),
        ("allowed", "allowed")
    );
    let old_session_ids: Vec<_> = first
        .requests()
        .iter()
        .map(|received| received.get_header("mcp-session-id").to_owned())
        .filter(|id| !id.is_empty())
        .collect();
    drop(first);

    let second = Mock::start_on_port(port, move |received| match received.method() {
        _ if old_session_ids.iter().any(|id| id == received.get_header("mcp-session-id")) => {
            Some(build_raw_reply(404, "text/plain", "Not Found"))
        }
        "initialize" => Some(reply_with_result(received, json!({"protocolVersion": "2025-11-25"})).unwrap()),
        _ => reject_discovery(received),
    })
    .await
    .with_tool_names(&["echo", "new"]);
    let expired = old_session.call_tool("echo", json!({})).await;
    assert_eq!((expired.status, expired.outcome()), (404, "session_not_found"));
    assert_eq!(client.initialize().await.call_tool("new", json!({})).await.outcome(), "allowed");
    wait_until("the REST API's session to be renewed", async || {
        client.invoke_tool("new", json!({})).await.status == 200
    })
    .await;
    assert!(second.calls().len() <= 4, "no call is sent twice");
}

#[tokio::test]
async fn catalog_is_refreshed_on_list_changed() {
    let mock = Mock::start(|received| match received.method() {
        "server/discover" => reply_with_result(
            received,
            json!({"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {"listChanged": true}}}),
        ),
        "subscriptions/listen" => Mock::open_manual_stream(),
        _ => None,
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
    *mock.state.tools.lock() = vec![build_tool("echo", json!({"type": "object", "required": ["new"]}))];
    let subscription = mock.wait_for_stream().await;
    subscription.send_notification("notifications/tools/list_changed", json!({})).await;
    // The timeout is shorter than the maximum age of the catalog, so only the notification can cause the refresh.
    let refresh = async {
        wait_until("the new schema", async || client.call_tool("echo", json!({})).await.outcome() != "allowed").await
    };
    tokio::time::timeout(TEST_TIMEOUT / 2, refresh).await.unwrap();
}

#[tokio::test]
async fn rejected_get_is_not_retried_and_internal_sessions_are_reused_and_closed() {
    let mock = Mock::start(|received| match received.method() {
        "initialize" => {
            let mut reply = reply_with_result(
                received,
                json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {"listChanged": true}}}),
            )?;
            reply.headers_mut().insert("mcp-session-id", received.json["id"].as_str()?.parse().ok()?);
            Some(reply)
        }
        _ => reject_discovery(received),
    })
    .await;
    let (mut sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    for name in ["second", "third"] {
        mock.state.tools.lock().push(build_tool(name, json!({"type": "object"})));
        assert_eq!(client.invoke_tool(name, json!({})).await.outcome(), "allowed");
    }
    mock.state.tools.lock()[0]["inputSchema"]["required"] = json!(["new"]);
    client.list_tool_names().await;
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "schema_validation_failed");
    assert!(mock.calls().iter().all(|received| received.get_header("mcp-protocol-version") == "2025-06-18"));
    assert_eq!(
        (mock.get_requests_by_method("GET").len(), mock.get_requests_by_method("initialize").len()),
        (1, 2),
        "expected one session for the catalog and one for the user"
    );
    assert_eq!(client.send_empty_request("GET").await.status, 405);
    sidecar.stop().await;
    assert_eq!(mock.get_requests_by_method("DELETE").len(), 2);
}

#[tokio::test]
async fn per_user_tool_is_callable_only_by_that_user() {
    let mock = Mock::start(|received| {
        (received.method() == "tools/list" && received.get_header("x-forwarded-user") == "user-1")
            .then(|| reply_with_result(received, json!({"tools": [build_tool("own", json!({"required": ["a"]}))]})))?
    })
    .await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    assert_eq!(client.list_tool_names().await, ["own"]);
    assert_eq!(client.call_tool("own", json!({})).await.outcome(), "schema_validation_failed");
    assert_eq!(sidecar.create_client("user-2", "").call_tool("own", json!({"a": 1})).await.outcome(), "tool_not_found");
    assert_eq!((client.call_tool("own", json!({"a": 1})).await.outcome(), mock.calls().len()), ("allowed", 1));
}

#[tokio::test]
async fn notification_is_accepted_on_any_2xx_status() {
    let mock = Mock::start(|received| {
        Some(build_raw_reply(
            received.json["params"]["status"].as_u64()? as u16,
            "application/json",
            received.json["params"]["body"].as_str()?.to_owned(),
        ))
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    for (status, body) in [(200, "null"), (204, ""), (202, CARD)] {
        let reply =
            client.send(build_notification("notifications/initialized", json!({"status": status, "body": body}))).await;
        assert_eq!((reply.status, reply.text.as_str()), (202, ""));
    }
}

#[tokio::test]
async fn redirect_and_http_sse_endpoint_are_reported_and_not_followed() {
    let redirect_target = Mock::start_default().await;
    let target = format!("{}/", redirect_target.url);
    let mock = Mock::start(move |received| match (received.path.as_str(), received.http_method.as_str()) {
        ("/sse", "GET") => {
            Some(build_raw_reply(200, "text/event-stream", format!("event: endpoint\ndata: {target}\n\n")))
        }
        ("/sse", _) => Some(build_raw_reply(405, "text/plain", "Method Not Allowed")),
        _ => Some(http::Response::builder().status(307).header("location", &target).body("".into()).unwrap()),
    })
    .await;
    for (path, expected_hint) in [("/mcp", "/mcp/: no redirect is followed; set upstream.url"), ("/sse", "HTTP+SSE")] {
        let sidecar = Setup::new(&mock.url.replace("/mcp", path), OPEN_POLICY).start().await;
        let client = sidecar.create_client("u", "");
        for reply in
            [client.send(build_request("initialize", json!({}))).await, client.call_tool("echo", json!({})).await]
        {
            assert!(reply.outcome() == "upstream_error" && reply.get_header("location").is_empty());
            assert!(sidecar.get_record(reply.request_id())["reason"].to_string().contains(expected_hint));
        }
        sidecar.wait_for_log(expected_hint).await;
        assert!(!client.send_empty_request("GET").await.text.contains(&redirect_target.port.to_string()));
    }
    assert!(redirect_target.requests().is_empty());
}

#[tokio::test]
async fn idle_connection_is_closed_before_the_upstream_keep_alive_timeout() {
    // This proxy closes a connection when a request arrives after 2 s of idle time, as a server does whose keep-alive
    // timeout has just expired.
    let (mock, socket) = (Mock::start_default().await, tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (url, port) = (format!("http://{}/mcp", socket.local_addr().unwrap()), mock.port);
    tokio::spawn(async move {
        while let Ok((outer, _)) = socket.accept().await {
            let inner = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            let ((mut from_callward, mut to_callward), (mut from_mock, mut to_mock)) =
                (outer.into_split(), inner.into_split());
            tokio::spawn(async move { tokio::io::copy(&mut from_mock, &mut to_callward).await });
            tokio::spawn(async move {
                let (mut buffer, mut last) = (vec![0; 65_536], None::<std::time::Instant>);
                while let Ok(count @ 1..) = from_callward.read(&mut buffer).await
                    && last.replace(std::time::Instant::now()).is_none_or(|last| last.elapsed().as_secs() < 2)
                {
                    to_mock.write_all(&buffer[..count]).await.unwrap();
                }
            });
        }
    });
    let sidecar = Setup::new(&url, OPEN_POLICY).start().await;
    let client = sidecar.create_client("u", "").with_keep_alive().await;
    for idle_ms in [0, 2100, 2100] {
        sleep_ms(idle_ms).await;
        assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
    }
    assert_eq!(mock.calls().len(), 3);
}

#[tokio::test]
async fn tool_removed_by_the_upstream_is_removed_from_the_user_catalog() {
    let mock = Mock::start_default().await.with_tool_names(&["pay"]);
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    assert_eq!(client.list_tool_names().await, ["pay"]);
    wait_until("callward's own tools/list request", async || mock.get_requests_by_method("tools/list").len() > 1).await;
    *mock.state.tools.lock() = Vec::new();
    for name in ["anything", "pay"] {
        assert_eq!(client.call_tool(name, json!({})).await.outcome(), "tool_not_found");
    }
    assert!(mock.calls().is_empty());
}

#[tokio::test]
async fn invalid_value_in_a_union_is_refused_without_collecting_all_errors() {
    let build_branch =
        |op| json!({"type": "object", "properties": {"op": {"const": op}, "of": {"$ref": "#/$defs/filter"}}});
    let schema = json!({
        "type": "object",
        "properties": {
            "filter": {"$ref": "#/$defs/filter"},
            "ids": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
        },
        "$defs": {"filter": {"anyOf": [build_branch("and"), build_branch("or"), {"type": "string"}]}},
    });
    let mock = Mock::start_default().await.with_tools([build_tool("search", schema)]);
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let build_nested_filter = |leaf| (0..60).fold(leaf, |inner, _| json!({"op": "and", "of": inner}));
    for (arguments, field) in [
        (json!({"filter": build_nested_filter(json!(1))}), "filter"),
        (json!({"ids": vec![1; 100_000]}), "ids"),
        (json!({"ids": ["a", 1]}), "ids.1"),
    ] {
        let reply = client.call_tool("search", arguments).await;
        assert_eq!(reply.outcome(), "schema_validation_failed");
        assert_eq!(reply.refusal()["details"]["field"], field);
    }
    mock.assert_nothing_forwarded();
    client.call_tool("search", json!({"filter": build_nested_filter(json!("x"))})).await;
    assert_eq!(mock.calls().len(), 1);
}

#[tokio::test]
async fn schema_error_omits_sensitive_enum_values() {
    let schema = json!({"type": "object", "properties": {"card": {"enum": [CARD]}, "kind": {"enum": ["debit"]}}});
    let mock = Mock::start_default().await.with_tools([build_tool("pay", schema)]);
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    for reply in
        [client.call_tool("pay", json!({"card": "x"})).await, client.invoke_tool("pay", json!({"card": "x"})).await]
    {
        assert_eq!(reply.outcome(), "schema_validation_failed");
        assert!(!reply.text.contains(&CARD[..6]), "{}", reply.text);
    }
    assert!(client.call_tool("pay", json!({"kind": "x"})).await.text.contains("debit"));
}

#[tokio::test]
async fn repeated_empty_cursor_ends_pagination() {
    let page = json!({"tools": [build_tool("echo", json!({"type": "object"}))], "nextCursor": ""});
    let mock = Mock::start(move |received| {
        reply_with_result(received, page.clone()).filter(|_| received.method() == "tools/list")
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    assert_eq!(client.call_tool("echo", json!({})).await.content(), "{}");
    let listed = client.with_path("/mcp/capabilities").send_empty_request("GET").await;
    assert_eq!(listed.json["capabilities"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn unanswered_initialize_times_out_and_counts_toward_max_processes() {
    let upstream = json!({"kind": "stdio", "command": ["sleep", "600"], "process": "per_session", "max_processes": 1});
    let policy = format!("defaults: {{timeout: 1s}}\n{OPEN_POLICY}");
    let sidecar = Setup::new("", &policy).with_config("servers.bank.upstream", upstream).start().await;
    let initialize_request = build_request("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": {}}));
    let send_initialize =
        async |user| sidecar.create_client(user, "read").send(initialize_request.clone()).await.outcome().to_owned();
    assert_eq!(send_initialize("user-1").await, "timeout");
    assert_eq!(send_initialize("user-2").await, "overloaded");
}
