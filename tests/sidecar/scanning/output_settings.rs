//! `ignore_paths`, `patterns` and `detect`.

use crate::harness::*;

const BLOCKED: &str = "output_sanitization_failed";

/// Runs `callward check` on `policy`, and returns what it printed.
async fn check_policy(policy: &str) -> String {
    let setup = Setup::new("http://127.0.0.1:1/mcp", policy);
    let output = run_binary(&["check", "-c", &setup.save_config()]).await;
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
    output.stdout + &output.stderr
}

#[tokio::test]
async fn ignore_paths_does_not_match_the_envelope() {
    let mock = Mock::start_default().await;
    let policy = "tools: {echo: {anyone: true, output: {ignore_paths: [result, content, text]}}}";
    let (_sidecar, client) = start_sidecar(&mock, policy).await;
    assert_eq!(client.call_tool("echo", json!({"card": CARD})).await.outcome(), BLOCKED);
    assert_eq!(check_policy(policy).await.matches("only keys of the MCP envelope").count(), 3);
}

#[tokio::test]
async fn ignore_paths_accepts_a_recorded_path_but_not_a_key_that_the_caller_chose() {
    let mock = Mock::start_with_call_script(|request| {
        let data = json!({"rows": [{"locker": CARD}]});
        reply_with_result(
            request,
            json!({"content": [{"type": "text", "text": data.to_string()}], "structuredContent": data}),
        )
    })
    .await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let blocked = client.call_tool("echo", json!({})).await;
    let path = sidecar.get_record(blocked.request_id())["findings"][0]["path"].clone();
    let policy = json!({"tools": {"echo": {"anyone": true, "output": {"ignore_paths": [path]}}}});
    let (_sidecar, client) = start_sidecar(&mock, &policy.to_string()).await;
    assert_eq!(client.call_tool("echo", json!({"max_rows": 1})).await.outcome(), "allowed");
    assert_eq!(client.call_tool("echo", json!({"sql": "select card_no as locker"})).await.outcome(), BLOCKED);
}

#[tokio::test]
async fn a_rule_adds_its_patterns_to_the_defaults_and_replaces_one_by_name() {
    let mock = Mock::start_default().await.with_tool_names(&["named", "listed"]);
    let policy = "
        defaults: {output: {patterns: {staff: 'EMP-[0-9]+', order: 'ORD-[0-9]+'}}}
        tools:
          named: {anyone: true, output: {patterns: {order: 'PO-[0-9]+'}}}
          listed: {anyone: true, output: {patterns: ['PO-[0-9]+']}}";
    let (_sidecar, client) = start_sidecar(&mock, policy).await;
    for (tool, value, expected) in [
        ("named", "EMP-1", BLOCKED),
        ("named", "PO-1", BLOCKED),
        ("named", "ORD-1", "allowed"),
        ("listed", "EMP-1", BLOCKED),
        ("listed", "PO-1", BLOCKED),
        ("listed", "ORD-1", BLOCKED),
    ] {
        assert_eq!(client.call_tool(tool, json!({"value": value})).await.outcome(), expected, "{tool} {value}");
    }
}

#[tokio::test]
async fn detect_accepts_default_and_check_names_the_omitted_detectors() {
    let omitting = check_policy("tools: {echo: {anyone: true, output: {detect: [email, iban]}}}").await;
    assert!(omitting.contains("cn_resident_id, payment_card, cn_mobile, us_ssn\n"), "{omitting}");

    let mock = Mock::start_default().await;
    let policy = "tools: {echo: {anyone: true, output: {detect: [default, email]}}}";
    assert!(!check_policy(policy).await.contains("turns off"));
    let (_sidecar, client) = start_sidecar(&mock, policy).await;
    for value in [CARD, "li@example.com"] {
        assert_eq!(client.call_tool("echo", json!({"value": value})).await.outcome(), BLOCKED);
    }
}
