//! Official SDK clients, on session-based and stateless revisions, with unmodified upstreams.

use futures_util::future::join_all;

use crate::harness::*;

fn build_call_step(name: &str, arguments: Value) -> Value {
    json!({"op": "call", "name": name, "arguments": arguments})
}

fn get_text(outcome: &Value) -> &str {
    outcome["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("expected a text block, got {outcome}"))
}

#[tokio::test]
async fn sdk_clients_list_call_and_continue_after_each_error_type() {
    let bank = Peer::start("python", "bank.py", &[]).await;
    let policy = "
tools:
  get_stock_price: {anyone: true}
  get_bank_balance: {scopes: [read], rate_limit: 1/hour}
  get_customer: {scopes: [read], output: {action: mask}}
  export_cards: {scopes: [read]}
  slow: {anyone: true, timeout: 3s}
  wire_money: {scopes: [pay]}
  count_up: {anyone: true}
  calls_seen: {anyone: true}";
    let setup = Setup::new(&bank.url(), policy);
    let (challenging, sidecar) = (
        setup.create_replica("challenging").start().await,
        setup.with_config("servers.bank.scope_refusal", json!("result")).start().await,
    );
    let (price, balance) = (
        build_call_step("get_stock_price", json!({"symbol": "ACME"})),
        build_call_step("get_bank_balance", json!({"account_id": "A-1"})),
    );
    let refused = [
        (balance.clone(), "rate_limit_exceeded"),
        (build_call_step("get_stock_price", json!({"symbol": 5})), "schema_validation_failed"),
        (build_call_step("export_cards", json!({})), "output_sanitization_failed"),
        (build_call_step("wire_money", json!({"amount": 5})), "insufficient_scope"),
        (build_call_step("slow", json!({"seconds": 30})), "timeout"),
        (build_call_step("close_bank", json!({})), "tool_not_found"),
    ];
    let mut steps = vec![
        json!({"op": "list_tools"}),
        balance,
        build_call_step("get_customer", json!({"customer_id": "C-1"})),
        build_call_step("count_up", json!({})),
    ];
    steps.extend(
        refused
            .iter()
            .map(|(refused_step, _)| refused_step.clone())
            .chain([price.clone(), build_call_step("calls_seen", json!({}))]),
    );
    join_all(SDKS.map(async |sdk| {
        let outcomes = sdk.run(&sidecar, &sidecar.setup.issue_token(sdk.name, "read"), json!(steps)).await;
        let context = format!("{}: {outcomes:#?}", sdk.name);
        assert_eq!(outcomes[0]["protocol_version"] == "2026-07-28", sdk.negotiation_mode == "auto", "{context}");
        assert!(
            outcomes[0].to_string().contains("get_customer") && !outcomes[0].to_string().contains("wire_money"),
            "{context}"
        );
        assert!(outcomes[1]["result"].is_object() && outcomes[1]["result"]["isError"] != true, "{context}");
        assert!(outcomes[2]["result"]["structuredContent"].to_string().contains("138****8000"), "{context}");
        assert!(outcomes[3]["progress"].as_array().unwrap().len() > 1, "{context}");
        for (outcome, (_, error_type)) in outcomes[4..].iter().zip(&refused) {
            let errors = [&outcome["result"]["_meta"]["callward/refusal"], &outcome["error"]["data"]];
            assert!(errors.iter().any(|error| error["error_type"] == *error_type), "{error_type} for {context}");
        }
        assert!(
            get_text(&outcomes[10]).len() > 1
                && !outcomes[11].to_string().contains("wire_money")
                && !context.contains(CARD),
            "{context}"
        );

        // mcp 1.x ends its session on any HTTP error, which is what `scope_refusal: result` is for.
        let outcomes = sdk
            .run(
                &challenging,
                &sidecar.setup.issue_token(sdk.name, ""),
                json!([build_call_step("wire_money", json!({"amount": 5})), price]),
            )
            .await;
        assert!(
            outcomes[0]["error"].is_object() && (outcomes[1]["result"].is_object() || sdk.name == "python 1"),
            "{}: {outcomes:?}",
            sdk.name
        );
    }))
    .await;
}

/// Runs `steps` with each SDK against `upstream` through callward, asserts that none fails, and calls `check_outcomes`.
async fn run_with_each_sdk(upstream: Value, steps: Value, check_outcomes: impl Fn(&[Value])) {
    let policy = "
client_features: [elicitation, sampling]
defaults: {timeout: 120s}
tools: {'*': {anyone: true}}
resources: {'*': {anyone: true}}
prompts: {'*': {anyone: true}}";
    let mut sidecar = Setup::new("", policy).with_config("servers.bank.upstream", upstream).start().await;
    for sdk in SDKS {
        let outcomes = sdk.run(&sidecar, &sidecar.setup.issue_token("u", ""), steps.clone()).await;
        assert!(
            outcomes.iter().all(|outcome| outcome["error"].is_null() && outcome["result"]["isError"] != true),
            "{}: {outcomes:#?}",
            sdk.name
        );
        check_outcomes(&outcomes);
    }
    sidecar.stop().await;
}

#[tokio::test]
async fn server_everything_works_over_http_and_stdio() {
    let server = Peer::start("node", "everything.mjs", &[]).await;
    let steps = json!([
        {"op": "list_tools"},
        build_call_step("echo", json!({"message": "你好"})),
        build_call_step("trigger-long-running-operation", json!({"duration": 0.2, "steps": 2})),
        build_call_step("trigger-sampling-request", json!({"prompt": "hello"})),
        build_call_step("get-structured-content", json!({"location": "Chicago"})),
        {"op": "list_resources"},
        {"op": "read_resource", "uri": "demo://resource/dynamic/text/1"},
        {"op": "get_prompt", "name": "args-prompt", "arguments": {"city": "Harbin"}},
        {"op": "complete", "ref": {"type": "ref/prompt", "name": "completable-prompt"}, "argument": {"name": "department", "value": "E"}},
    ]);
    let check_outcomes = |outcomes: &[Value]| {
        assert_eq!(get_text(&outcomes[1]), "Echo: 你好");
        assert!(
            !outcomes[2]["progress"].as_array().unwrap().is_empty()
                && outcomes[3]["used_capabilities"].as_array().unwrap().len() == 1
        );
        assert!(outcomes[7].to_string().contains("Harbin") && outcomes[8].to_string().contains("Engineering"));
    };
    run_with_each_sdk(json!({"url": server.url()}), steps.clone(), check_outcomes).await;
    run_with_each_sdk(
        json!({"kind": "stdio", "command": [get_launcher_path("server-everything")], "process": "per_user"}),
        steps,
        check_outcomes,
    )
    .await;
}

#[tokio::test]
async fn server_filesystem_works_as_one_shared_process() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("note.txt");
    let steps = json!([{"op": "list_tools"}, build_call_step("write_file", json!({"path": file, "content": "第一行"})), build_call_step("read_text_file", json!({"path": file}))]);
    let upstream = json!({"kind": "stdio", "command": [get_launcher_path("server-filesystem"), directory.path()], "process": "shared"});
    run_with_each_sdk(upstream, steps, |outcomes| assert_eq!(get_text(&outcomes[2]), "第一行")).await;
}

#[tokio::test]
async fn fastmcp_server_works_over_http_and_stdio() {
    let server = Peer::start("python", "notes.py", &[]).await;
    let steps = json!([
        build_call_step("add", json!({"a": 2, "b": 3})),
        build_call_step("count_up", json!({})),
        {"op": "read_resource", "uri": "notes://note/first"},
        {"op": "get_prompt", "name": "summarize", "arguments": {"topic": "rates"}},
        {"op": "list_tools"},
    ]);
    let check_outcomes = |outcomes: &[Value]| {
        assert!(get_text(&outcomes[0]) == "5" && !outcomes[1]["progress"].as_array().unwrap().is_empty())
    };
    run_with_each_sdk(json!({"url": server.url()}), steps.clone(), check_outcomes).await;
    run_with_each_sdk(json!({"kind": "stdio", "command": [get_launcher_path("python"), get_peer_script_path("notes.py"), "--stdio"], "process": "per_user"}), steps, check_outcomes).await;
}

#[tokio::test]
async fn default_python_server_works_with_a_public_host_name_and_the_rest_api() {
    let bank = Peer::start("python", "bank.py", &[]).await;
    let sidecar = Setup::new(&bank.url(), OPEN_POLICY)
        .with_config("servers.bank.allowed_origins", json!(["https://app.example.com"]))
        .start()
        .await;
    let client = sidecar
        .create_client("u", "")
        .with_header("host", "tools.example.com")
        .with_header("origin", "https://app.example.com");
    let in_session = client.initialize().await.with_http2().with_keep_alive().await;
    let replies =
        join_all((0..20).map(|n| in_session.call_tool("get_stock_price", json!({"symbol": format!("S{n}")})))).await;
    assert!(
        replies
            .iter()
            .enumerate()
            .all(|(n, reply)| reply.json["id"] == 1 && reply.content().contains(&format!("S{n}"))),
        "{replies:?}"
    );
    assert!(
        client.invoke_tool("get_stock_price", json!({"symbol": "ACME"})).await.json["result"]
            .to_string()
            .contains("ACME")
    );
}
