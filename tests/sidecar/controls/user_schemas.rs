//! A call is validated against the schema that the server lists to its caller.

use crate::harness::*;

fn build_tools(maximum: u32) -> Value {
    let schema = json!({"type": "object", "properties": {"amount": {"type": "integer", "maximum": maximum}}});
    json!({"resultType": "complete", "tools": [build_tool("pay", schema)]})
}

async fn call_pay_tool(client: &Client, amount: u32) -> String {
    client.call_tool("pay", json!({"amount": amount})).await.outcome().to_owned()
}

#[tokio::test]
async fn arguments_are_validated_against_the_per_user_schema() {
    for (is_stateless, lists_first) in [(true, true), (true, false), (false, true), (false, false)] {
        let mock = Mock::start(move |received| match (received.method(), received.get_header("x-forwarded-user")) {
            ("server/discover", _) if !is_stateless => Some(build_raw_reply(400, "text/plain", "")),
            ("tools/list", "junior") => reply_with_result(received, build_tools(10)),
            ("tools/list", "senior") => reply_with_result(received, build_tools(1000)),
            ("tools/list", _) => reply_with_result(received, build_tools(100)),
            _ => None,
        })
        .await;
        let sidecar = Setup::new(&mock.url, OPEN_POLICY).start().await;
        for (user, maximum) in [("clerk", 100), ("junior", 10), ("senior", 1000), ("clerk", 100)] {
            let client = sidecar.create_client(user, "");
            if lists_first {
                assert_eq!(client.list_tool_names().await, ["pay"]);
            }
            let call_count = mock.calls().len();
            assert_eq!(call_pay_tool(&client, maximum + 1).await, "schema_validation_failed", "{user}");
            assert_eq!(mock.calls().len(), call_count);
            assert_eq!(call_pay_tool(&client, maximum).await, "allowed", "{user}");
        }
    }
}

#[tokio::test]
async fn schema_listed_only_in_the_caller_session_is_enforced() {
    let mock = Mock::start(|received| {
        let is_from_caller = received.headers.contains_key("x-request-id");
        (received.method() == "tools/list")
            .then(|| reply_with_result(received, build_tools(if is_from_caller { 10 } else { 100 })))?
    })
    .await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    client.list_tool_names().await;
    assert_eq!(call_pay_tool(&client, 99).await, "schema_validation_failed");
    assert!(mock.calls().is_empty());
    assert_eq!(call_pay_tool(&sidecar.create_client("other", ""), 99).await, "allowed");
}

#[tokio::test]
async fn user_with_the_shared_catalog_causes_one_list_request() {
    let mock = Mock::start_default().await;
    let sidecar = Setup::new(&mock.url, OPEN_POLICY).start().await;
    for user in ["u", "v", "u", "v", "u"] {
        assert_eq!(sidecar.create_client(user, "").call_tool("echo", json!({})).await.outcome(), "allowed");
    }
    let users: Vec<_> = mock
        .get_requests_by_method("tools/list")
        .iter()
        .map(|received| received.get_header("x-forwarded-user").to_owned())
        .collect();
    assert_eq!(users, ["", "u", "v"]);
}

#[tokio::test]
async fn explain_and_serve_agree_on_a_pinned_tool_with_invalid_schema() {
    let mock = Mock::start_default()
        .await
        .with_tools([build_tool("pay", json!({"type": "object", "properties": {"a": {"type": 7}}}))]);
    let monitored = "monitor: [schema]\ntools: {pay: {anyone: true}}";
    for (policy, expected) in [(monitored, "allowed"), (OPEN_POLICY, "tool_not_found")] {
        let setup = Setup::new(&mock.url, policy).with_config("servers.bank.lock", json!("tools.lock"));
        let config = setup.save_config();
        run_binary(&["pin", "-c", &config, "--write"]).await;
        let explained = run_binary(&["explain", "-c", &config, "--tool", "pay", "--json"]).await;
        let explained: Value = serde_json::from_str(&explained.stdout).unwrap();
        assert_eq!(explained["error_type"].as_str().unwrap_or("allowed"), expected);
        let sidecar = setup.start().await;
        assert_eq!(sidecar.create_client("u", "").call_tool("pay", json!({})).await.outcome(), expected);
    }
}

#[tokio::test]
async fn schema_monitor_mode_does_not_bypass_the_lock_file() {
    let mock = Mock::start_default().await.with_tool_names(&["pay"]);
    let setup = Setup::new(&mock.url, "monitor: [schema]\ntools: {pay: {anyone: true}}")
        .with_config("servers.bank.lock", json!("tools.lock"));
    run_binary(&["pin", "-c", &setup.save_config(), "--write"]).await;
    let mock = mock.with_tools([build_tool("pay", json!({"type": 7}))]);
    let sidecar = setup.start().await;
    assert_eq!(sidecar.create_client("u", "").call_tool("pay", json!({})).await.outcome(), "forbidden");
    mock.assert_nothing_forwarded();
}
