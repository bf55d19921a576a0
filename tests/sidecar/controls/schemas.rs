//! Validation of arguments against the input schema, and of results against the output schema.

use crate::harness::*;

#[tokio::test]
async fn schema_error_names_field_and_rule_without_the_value() {
    let payee = json!({"type": "object", "properties": {"name": {"type": "string"}}});
    let schema = json!({
        "type": "object", "required": ["amount"], "$defs": {"Payee": payee},
        "properties": {
            "amount": {"type": "number", "multipleOf": 0.01},
            "currency": {"enum": ["CNY", "USD"]},
            "payee": {"anyOf": [{"$ref": "#/$defs/Payee"}, {"type": "null"}]},
            "lines": {"type": "array", "items": {"$ref": "#/$defs/Payee"}},
            "labels": {"type": "object", "additionalProperties": {"type": "string"}},
            "extra": {"type": "object"},
            "code": {"type": "string", "pattern": "^(?!0)\\d+$"},
            "mail": {"type": "string", "format": "email"},
            "day": {"type": "string"},
        },
    });
    let mock = Mock::start_default().await.with_tools([
        build_tool("pay", schema.clone()),
        build_tool("loose", schema),
        build_tool("bare", json!({"type": "object", "properties": {}})),
    ]);
    let policy = "
tools:
  pay: {anyone: true, input_schema: {properties: {amount: {maximum: 500}, day: {format: date}}}}
  loose: {anyone: true, extra_arguments: allow}
  bare: {anyone: true}";
    let (_sidecar, client) = start_sidecar(&mock, policy).await;
    for (arguments, field, rule) in [
        (json!({}), "amount", "required"),
        (json!({"amount": "quince"}), "amount", "type"),
        (json!({"amount": 1.001}), "amount", "multipleOf"),
        (json!({"amount": 501}), "amount", "maximum"),
        (json!({"amount": 1, "currency": "quince"}), "currency", "enum"),
        (json!({"amount": 1, "code": "012"}), "code", "pattern"),
        (json!({"amount": 1, "day": "quince"}), "day", "format"),
        (json!({"amount": 1, "payee": {"name": ["quince"]}}), "payee.name", "type"),
        (json!({"amount": 1, "admin": "quince"}), "admin", "extra_arguments"),
        (json!({"amount": 1, "payee": {"admin": "quince"}}), "payee.admin", "extra_arguments"),
        (json!({"amount": 1, "lines": [{}, {"admin": "quince"}]}), "lines.1.admin", "extra_arguments"),
    ] {
        let reply = client.call_tool("pay", arguments).await;
        let details = &reply.refusal()["details"];
        assert_eq!(
            (reply.status, reply.outcome(), &details["field"], &details["rule"]),
            (200, "schema_validation_failed", &json!(field), &json!(rule))
        );
        assert!(
            !reply.text.contains("quince")
                && reply.content().contains("Accepted: ")
                && reply.content().contains("did not run")
        );
        assert_eq!(
            (&reply.json["result"]["isError"], &reply.json["result"]["resultType"]),
            (&json!(true), &json!("complete"))
        );
    }
    assert_eq!(client.call_tool("bare", json!({"any": 1})).await.outcome(), "schema_validation_failed");
    assert_eq!(
        client.send(build_request("tools/call", json!({"name": "pay"}))).await.outcome(),
        "schema_validation_failed"
    );
    assert!(!client.call_tool("pay", json!({"amount": 1, CARD: 1})).await.text.contains(CARD));
    mock.assert_nothing_forwarded();
    let valid_arguments = json!({"amount": 19.99, "payee": null, "labels": {"a": "b"}, "extra": {"a": {"b": 1}}, "code": "12", "mail": "not asserted"});
    assert_eq!(client.call_tool("pay", valid_arguments).await.outcome(), "allowed");
    assert_eq!(client.call_tool("loose", json!({"amount": 1, "admin": true})).await.outcome(), "allowed");
    assert_eq!(client.send(build_request("tools/call", json!({"name": "bare"}))).await.outcome(), "allowed");
}

#[tokio::test]
async fn draft_07_and_2020_12_schemas_both_validate() {
    let pair = json!([{"type": "string"}, {"type": "integer"}]);
    let draft_07_schema = json!({"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": {"pair": {"items": pair}}});
    let mock = Mock::start_default().await.with_tools([
        build_tool("old", draft_07_schema),
        build_tool("new", json!({"type": "object", "properties": {"pair": {"prefixItems": pair}}})),
    ]);
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    for name in ["old", "new"] {
        assert_eq!(client.call_tool(name, json!({"pair": [1, "a"]})).await.outcome(), "schema_validation_failed");
        assert_eq!(client.call_tool(name, json!({"pair": ["a", 1]})).await.outcome(), "allowed");
    }
    assert_eq!(mock.calls().len(), 2);
}

#[tokio::test]
async fn results_are_validated_against_output_schema_and_errors_are_only_scanned() {
    let mut typed = build_tool("typed", json!({"type": "object"}));
    typed["outputSchema"] =
        json!({"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}});
    let mock = Mock::start_with_call_script(|received| reply_with_result(received, received.arguments().clone()))
        .await
        .with_tools([typed]);
    let (sidecar, client) = start_sidecar(&mock, "tools: {typed: {anyone: true, output: {action: mask}}}").await;
    for (upstream_result, outcome) in [
        (json!({"structuredContent": {"n": 1}}), "allowed"),
        (json!({"structuredContent": {"n": 1, "s": CARD}}), "allowed"),
        (json!({"structuredContent": {"n": "one"}}), "output_validation_failed"),
        (json!({"structuredContent": null}), "output_validation_failed"),
        (build_text_result("no structure"), "output_validation_failed"),
        (json!({"structuredContent": {"n": CARD.parse::<u64>().unwrap()}}), "output_sanitization_failed"),
    ] {
        let reply = client.call_tool("typed", upstream_result).await;
        assert_eq!(reply.outcome(), outcome);
        assert!(!reply.text.contains(CARD) && (outcome == "allowed" || reply.content().contains("ran; do not repeat")));
    }
    let failure = client
        .call_tool(
            "typed",
            json!({"isError": true, "content": [{"type": "text", "text": format!("card {CARD} is locked")}]}),
        )
        .await;
    assert_eq!(failure.content(), "card 411111******1111 is locked");
    let record = sidecar.get_record(failure.request_id());
    assert_eq!((&record["decision"], &record["error_type"]), (&json!("failed"), &json!("tool_execution_failed")));
}

#[tokio::test]
async fn tool_with_invalid_schema_is_hidden_and_logged_and_remote_ref_is_not_fetched() {
    let schema_host = Mock::start_default().await;
    let remote = json!({"type": "object", "properties": {"a": {"$ref": schema_host.url}}});
    let mock = Mock::start_default().await.with_tools([
        build_tool("odd", json!({"type": "thing"})),
        build_tool("remote", remote),
        build_tool("echo", json!({"type": "object"})),
    ]);
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    assert_eq!(client.list_tool_names().await, ["echo"]);
    for name in ["odd", "remote"] {
        assert_eq!(client.call_tool(name, json!({})).await.outcome(), "tool_not_found");
        sidecar.wait_for_log(&format!("the tool {name} is hidden, since its inputSchema is broken")).await;
    }
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
    assert_eq!((mock.calls().len(), schema_host.requests().len()), (1, 0));
}

#[tokio::test]
async fn upstream_schema_is_evaluated_with_sdk_semantics() {
    let properties = json!({
        "name": {"pattern": r"^\w+$"},
        "file": {"pattern": r"\A[\w-.]+\Z"},
        "long": {"pattern": r"^[\w.-]{1,64}@[^\W\d]+$"},
        "path": {"pattern": r"^\\w$"},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["unlisted"]});
    let mock = Mock::start_default().await.with_tools([build_tool("save", schema)]);
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let get_outcome = async |key: &str, value: &str| {
        client.call_tool("save", json!({"unlisted": 1, key: value})).await.outcome().to_owned()
    };
    for (key, value) in [("name", "张 三"), ("file", "a/b"), ("long", "a b@c"), ("path", "w"), ("other", "a")] {
        assert_eq!(get_outcome(key, value).await, "schema_validation_failed", "{key}");
    }
    mock.assert_nothing_forwarded();
    for (key, value) in
        [("name", "张三"), ("name", "José"), ("file", "报表-1.txt"), ("long", "a.b-1@c"), ("path", r"\w")]
    {
        assert_eq!(get_outcome(key, value).await, "allowed", "{key}");
    }
}
