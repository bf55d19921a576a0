//! Tool aliases, lossless type coercion and plain-text arguments.

use crate::harness::*;

#[tokio::test]
async fn alias_shares_the_rule_and_rate_limit_of_its_tool() {
    let mock = Mock::start_default().await;
    let (sidecar, client) =
        start_sidecar(&mock, "tools: {echo: {scopes: [read], aliases: [repeat], rate_limit: 2/hour}}").await;
    assert_eq!(sidecar.create_client("u", "").call_tool("repeat", json!({})).await.outcome(), "insufficient_scope");
    let by_alias = client.send(to_stateless(build_call("repeat", json!({})))).await;
    assert_eq!((mock.calls()[0].tool(), mock.calls()[0].get_header("mcp-name")), ("echo", "echo"));
    assert_eq!(sidecar.get_record(by_alias.request_id())["tool"], "echo");
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
    assert_eq!(client.call_tool("repeat", json!({})).await.outcome(), "rate_limit_exceeded");
    assert_eq!((mock.calls().len(), client.list_tool_names().await), (2, vec!["echo".to_owned()]));
}

#[tokio::test]
async fn coercion_is_lossless_and_precedes_all_checks() {
    let schema = json!({"type": "object", "properties": {
        "n": {"type": "integer", "maximum": 500},
        "price": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}},
        "at": {"type": "string", "format": "date-time"},
        "either": {"type": ["string", "integer"]},
    }});
    let mock =
        Mock::start_default().await.with_tools([build_tool("coerced", schema.clone()), build_tool("strict", schema)]);
    let (_sidecar, client) = start_sidecar(
        &mock,
        "tools: {coerced: {anyone: true, coerce: true, when: args.n != 13}, strict: {anyone: true}}",
    )
    .await;
    assert_eq!(client.call_tool("strict", json!({"n": "123"})).await.outcome(), "schema_validation_failed");
    for lossy in ["0123", " 123", "1.5", "+1", "1e2", "12345678901234567890", "501", "true", ""] {
        assert_eq!(
            client.call_tool("coerced", json!({"n": lossy})).await.outcome(),
            "schema_validation_failed",
            "{lossy}"
        );
    }
    assert_eq!(client.call_tool("coerced", json!({"n": "13"})).await.outcome(), "forbidden");
    mock.assert_nothing_forwarded();
    client
        .call_tool(
            "coerced",
            json!({"n": "123", "price": "19.90", "flags": ["true"], "at": "2027-01-02T09:30:00+0800", "either": "7"}),
        )
        .await;
    assert!(
        mock.calls()[0]
            .body
            .contains(r#"{"at":"2027-01-02T09:30:00+08:00","either":"7","flags":[true],"n":123,"price":19.90}"#)
    );
}

#[tokio::test]
async fn plain_text_accepts_any_script_and_refuses_markup() {
    let mock = Mock::start_default().await;
    let (_sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true, plain_text: [note]}}").await;
    for markup in [
        "<b>x</b>",
        "a; rm x",
        "$(id)",
        "`id`",
        "a | b",
        "a && b",
        "' or 1",
        "a\nb",
        "a\u{202e}b",
        "{{x}}",
        "[a](b)",
        "a\\b",
        "a\0",
    ] {
        let reply = client.call_tool("echo", json!({"note": markup})).await;
        assert_eq!(
            (reply.outcome(), &reply.refusal()["details"]["field"]),
            ("schema_validation_failed", &json!("note")),
            "{markup}"
        );
    }
    assert_eq!(
        client.call_tool("echo", json!({"note": ["fine", {"deep": "<b>"}]})).await.outcome(),
        "schema_validation_failed"
    );
    mock.assert_nothing_forwarded();
    for prose in [
        "差旅报销：北京（两晚），已确认。",
        "It's 3.5 km, isn't it? Yes (roughly)!",
        "São Paulo - Zürich",
        "नमस्ते दुनिया",
        "",
    ] {
        assert_eq!(
            client.call_tool("echo", json!({"note": prose, "other": "<b>"})).await.outcome(),
            "allowed",
            "{prose}"
        );
    }
}
