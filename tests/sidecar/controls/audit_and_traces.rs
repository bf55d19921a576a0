//! The audit records and spans of a request, and the sensitive values that they must not contain.

use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;

use super::configure_store;
use crate::harness::redis::Redis;
use crate::harness::*;

#[tokio::test]
async fn sensitive_values_are_absent_from_logs_spans_metrics_and_redis() {
    let (collector, redis) = (Collector::start().await, Redis::start());
    let mock = Mock::start_with_call_script(|received| match received.tool() {
        "fail" => Some(build_json_reply(
            200,
            &json!({"jsonrpc": "2.0", "id": 1, "error": {"code": -1, "message": received.arguments().to_string()}}),
        )),
        "crash" => Some(build_raw_reply(500, "text/html", received.arguments().to_string())),
        _ => reply_with_result(received, json!({"content": [], "structuredContent": received.arguments()})),
    })
    .await;
    let closed_schema_tool = build_tool("closed", json!({"type": "object", "properties": {"n": {"type": "integer"}}}));
    mock.state.tools.lock().extend(
        ["fail", "crash", "open"]
            .map(|name| build_tool(name, json!({"type": "object"})))
            .into_iter()
            .chain([closed_schema_tool]),
    );
    let policy = "tools: {'*': {anyone: true}, open: {anyone: true, output: {action: allow}, log: [memo]}}";
    let setup = configure_store(Setup::new(&mock.url, policy), Some(&redis))
        .with_config("tracing.otlp_endpoint", json!(collector.url));
    let mut sidecar = setup.start().await;
    let (token, password) = (sidecar.setup.issue_token(MOBILE, "read"), "tr0ub4dor-quince");
    let client = sidecar.create_client("", "").with_token(&token);
    let sensitive_values = [CARD, RESIDENT_ID, MOBILE, &format!("password={password}"), &token].map(str::to_owned);
    for (n, value) in sensitive_values.iter().enumerate() {
        let arguments =
            json!({"note": format!("见{value} 。"), value.as_str(): 1, "nested": [{"Password": password}], "n": value});
        for name in ["echo", "open", "fail", "crash", "closed"] {
            client.with_header("idempotency-key", &format!("{value:.60} {n}")).call_tool(name, arguments.clone()).await;
        }
        client.send(build_request(value, json!({}))).await;
        client.send(build_request("resources/read", json!({"uri": format!("db://rows?{value}")}))).await;
        client.with_header("origin", value).call_tool("echo", json!({})).await;
        client
            .with_path("/mcp/invoke")
            .send(json!({"tool_id": "open", "arguments": arguments, "context_id": value, "save_as": "a"}))
            .await;
    }
    futures_util::future::join_all(sensitive_values.iter().map(|name| client.call_tool(name, json!({})))).await;
    let redacted = client.call_tool("open", json!({"memo": "an ordinary word", "city": "Harbin"})).await;
    assert_eq!(sidecar.get_record(redacted.request_id())["arguments"]["city"], "Harbin");

    let metrics = sidecar.fetch_admin("/metrics").await.1;
    sidecar.stop().await;
    assert!(collector.spans().len() > 100 && redis.dump().len() > 1000 && sidecar.log().contains("WARN"));
    let spans: Vec<u8> = collector.batches.lock().iter().flat_map(|(_, batch)| batch.to_vec()).collect();
    let outputs = [
        ("audit", sidecar.setup.read("audit.jsonl").into()),
        ("log", sidecar.log().into()),
        ("metrics", metrics.into()),
        ("spans", spans),
        ("redis", redis.dump()),
    ];
    for (output_name, bytes) in outputs {
        for value in
            [CARD, RESIDENT_ID, MOBILE, password, "an ordinary word"].into_iter().chain(token.split('.').skip(1))
        {
            let text = String::from_utf8_lossy(&bytes);
            assert!(
                !text.contains(value),
                "{value} is in the {output_name}: {:?}",
                text.lines().find(|line| line.contains(value))
            );
        }
    }
}

#[tokio::test]
async fn audit_record_has_all_fields_and_follows_a_dispatch_record_unless_read_only() {
    let mock = Mock::start_default().await.with_tool_names(&["pay", "look"]);
    let (sidecar, client) =
        start_sidecar(&mock, "tools: {pay: {scopes: [read]}, look: {anyone: true, read_only: true}}").await;
    let client =
        client.with_token(&sidecar.setup.issue_token_with_claims("user-1", "read write", json!({"jti": "t-1"})));
    client.call_tool("look", json!({})).await;
    let reply = client.call_tool("pay", json!({"card": CARD})).await;
    let id = reply.request_id();
    assert!(id.len() == 32 && id.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')) && &id[12..13] == "4");

    let log = sidecar.audit_records();
    let events: Vec<_> =
        log.iter().map(|record| record.get("event").unwrap_or(&record["decision"]).as_str().unwrap()).collect();
    assert_eq!(events, ["start", "allowed", "dispatch", "blocked"]);
    let mut record = sidecar.get_record(id).as_object().unwrap().clone();
    for variable_field in ["chain", "time", "address", "duration_ms", "mac", "reason"] {
        assert!(record.remove(variable_field).is_some(), "{variable_field}");
    }
    assert!(record.remove("arguments").unwrap()["card"].as_str().unwrap().starts_with("411111******1111 #"));
    let expected = json!({
        "v": 1, "seq": 4, "request_id": id, "server": "bank", "method": "tools/call", "tool": "pay", "user": "user-1", "issuer": ISSUER,
        "scopes": ["read", "write"], "token_id": "t-1", "client": "agent.test", "decision": "blocked", "error_type": "output_sanitization_failed",
        "rule": "pay", "executed": "yes", "findings": [{"kind": "payment_card", "path": "result.content[0].text.card"}], "upstream_status": 200,
    });
    assert_eq!(Value::Object(record), expected);
    assert_eq!(run_binary(&["audit", "verify", "-c", &sidecar.setup.save_config()]).await.code, 0);
}

#[tokio::test]
async fn request_is_recorded_after_client_disconnect() {
    let mock = Mock::start_with_call_script(|_| Mock::open_manual_stream()).await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let stream = client.open_stream(to_stateless(build_call("echo", json!({})))).await;
    let (id, upstream) = (stream.request_id(), mock.wait_for_stream().await);
    drop(stream);
    let record = sidecar.wait_for_record(|record| record["request_id"] == id && record["decision"] == "failed").await;
    assert_eq!(record["executed"], "unknown");
    wait_until("the upstream connection to close", async || upstream.is_closed()).await;
}

#[tokio::test]
async fn trace_id_equals_request_id_and_caller_context_becomes_a_link() {
    let (mock, collector) = (Mock::start_default().await, Collector::start().await);
    let sidecar = Setup::new(&mock.url, "tools: {echo: {scopes: [read]}}")
        .with_config("tracing.otlp_endpoint", json!(collector.url))
        .start()
        .await;
    let caller_trace_id = "0af7651916cd43dd8448eb211c80319c";
    let client = sidecar
        .create_client("u", "read")
        .with_header("traceparent", &format!("00-{caller_trace_id}-b7ad6b7169203331-00"))
        .with_header("x-request-id", caller_trace_id);
    let (allowed, blocked) =
        (client.call_tool("echo", json!({})).await, client.call_tool("echo", json!({"a": CARD})).await);

    let (server, children) = collector.wait_for_trace(allowed.request_id()).await;
    assert_eq!((server.otlp.name.as_str(), server.otlp.kind()), ("tools/call echo", SpanKind::Server));
    for (key, value) in [
        ("request_id", allowed.request_id()),
        ("enduser.id", "u"),
        ("gen_ai.tool.name", "echo"),
        ("callward.decision", "allowed"),
        ("service.name", "callward"),
    ] {
        assert_eq!(server.attributes[key], value);
    }
    assert_eq!(hex::encode(&server.otlp.links[0].trace_id), caller_trace_id);
    let mut names: Vec<_> = children
        .iter()
        .filter(|child| child.otlp.parent_span_id == server.otlp.span_id)
        .map(|child| &child.otlp.name)
        .collect();
    names.sort();
    assert_eq!(names, ["checks", "scan", "store", "upstream"]);
    let upstream_span = children.iter().find(|child| child.otlp.name == "upstream").unwrap();
    let (received, context) =
        (&mock.calls()[0], format!("00-{}-{}-01", allowed.request_id(), hex::encode(&upstream_span.otlp.span_id)));
    assert_eq!(
        (received.get_header("x-request-id"), received.get_header("traceparent")),
        (allowed.request_id(), &*context)
    );
    assert_eq!(received.json["params"]["_meta"]["traceparent"], context);

    let (server, _) = collector.wait_for_trace(blocked.request_id()).await;
    assert_eq!(
        (&*server.attributes["callward.decision"], &*server.attributes["callward.error_type"]),
        ("blocked", "output_sanitization_failed")
    );
    assert_eq!(server.otlp.status.unwrap().code(), StatusCode::Error);
    assert!(server.otlp.events[0].name.contains("withheld"), "expected the warning as a span event");
    assert_eq!(sidecar.sum_metric(&["callward_requests_total", "decision=\"blocked\"", "rule=\"echo\""]).await, 1.0);
    assert_eq!(sidecar.sum_metric(&["callward_findings_total", "payment_card"]).await, 1.0);
}

#[tokio::test]
async fn standard_otel_environment_variables_are_applied() {
    let (mock, collector) = (Mock::start_default().await, Collector::start().await);
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url.as_str()),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=bank"),
        ("OTEL_SERVICE_NAME", "custom-name"),
        ("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment=test"),
        ("OTEL_TRACES_SAMPLER", "always_off"),
    ];
    let sidecar = variables
        .into_iter()
        .fold(Setup::new(&mock.url, OPEN_POLICY), |setup, (name, value)| setup.with_env(name, value))
        .start()
        .await;
    let (server, _) = collector
        .wait_for_trace(
            sidecar
                .create_client("u", "")
                .with_header("authorization", "")
                .send_empty_request("GET")
                .await
                .request_id(),
        )
        .await;
    assert_eq!(
        (&*server.attributes["service.name"], &*server.attributes["deployment.environment"]),
        ("custom-name", "test")
    );
    assert_eq!(collector.batches.lock()[0].0["x-tenant"], "bank");
}
