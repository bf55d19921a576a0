//! A caller can list and use only the tools, resources and prompts that a rule allows.

use crate::harness::*;

#[tokio::test]
async fn scopes_restrict_listed_and_callable_tools() {
    let mock = Mock::start_default().await.with_tool_names(&[
        "price",
        "balance",
        "report_day",
        "report_pay",
        "report_pay_all",
        "wipe",
    ]);
    let policy = "
tools:
  price: {anyone: true}
  balance: {scopes: [read, accounts]}
  'report_*': {scopes: [read]}
  'report_pay*': {scopes: [payroll]}
  report_pay: {scopes: [read]}
  missing: {anyone: true}";
    let (sidecar, client) = start_sidecar(&mock, policy).await;
    for (tool, status, outcome) in [
        ("balance", 403, "insufficient_scope"),
        ("report_pay_all", 403, "insufficient_scope"),
        ("wipe", 200, "tool_not_found"),
        ("missing", 200, "tool_not_found"),
        ("balanse", 200, "tool_not_found"),
        ("Price", 200, "tool_id_typo"),
        ("report_dya", 200, "tool_id_typo"),
    ] {
        let reply = client.call_tool(tool, json!({})).await;
        assert_eq!(
            (reply.status, reply.outcome(), &reply.refusal()["executed"]),
            (status, outcome, &json!("no")),
            "{tool}"
        );
        assert_eq!(reply.json["error"]["code"], if status == 200 { -32602 } else { -31000 });
        assert_eq!(sidecar.get_record(reply.request_id())["decision"], "blocked");
    }
    mock.assert_nothing_forwarded();
    assert_eq!(client.call_tool("pricee", json!({})).await.refusal()["details"]["did_you_mean"], json!(["price"]));
    let list = client.send(to_stateless(build_request("tools/list", json!({})))).await;
    assert_eq!(list.get_list_values("tools", "name"), ["price", "report_day", "report_pay"]);
    assert_eq!(list.json["result"]["cacheScope"], "private");
    assert_eq!(sidecar.create_client("u", "").list_tool_names().await, ["price"]);
    assert_eq!(sidecar.get_record(client.call_tool("report_day", json!({})).await.request_id())["rule"], "report_*");
}

#[tokio::test]
async fn allowed_tools_are_reachable_across_pages_when_the_first_is_filtered_empty() {
    let mock = Mock::start(|received| {
        let (names, next) = match received.json["params"]["cursor"].as_str() {
            None => (["wipe_1", "wipe_2"], json!("")),
            Some("") => (["wipe_3", "ok_1"], json!("last")),
            Some(_) => (["ok_2", "wipe_4"], Value::Null),
        };
        let page = json!({"tools": names.map(|name| build_tool(name, json!({"type": "object"}))), "nextCursor": next});
        (received.method() == "tools/list").then(|| reply_with_result(received, page))?
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, "tools: {'ok_*': {anyone: true}}").await;
    assert_eq!(client.call_tool("ok_2", json!({})).await.outcome(), "allowed");
    let (mut params, mut pages) = (json!({}), Vec::new());
    while pages.is_empty() || params["cursor"].is_string() {
        let page = client.send(build_request("tools/list", params)).await;
        params = json!({"cursor": page.json["result"]["nextCursor"]});
        pages.push(page.get_list_values("tools", "name"));
    }
    assert_eq!(pages, [vec![], vec!["ok_1"], vec!["ok_2"]]);
    assert_eq!(
        client.with_path("/mcp/capabilities").send_empty_request("GET").await.json["capabilities"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[tokio::test]
async fn resources_prompts_and_completion_are_checked_against_their_own_rules() {
    let mock = Mock::start(|received| match received.method() {
        "resources/list" => reply_with_result(received, json!({"resources": [{"uri": "file:///reports/a"}, {"uri": "file:///reports/secret/b"}, {"uri": "file:///etc/x"}]})),
        "resources/templates/list" => reply_with_result(received, json!({"resourceTemplates": [{"uriTemplate": "file:///reports/{name}"}, {"uriTemplate": "file:///{path}"}]})),
        "prompts/list" => reply_with_result(received, json!({"prompts": [{"name": "summarize"}, {"name": "echo"}]})),
        _ => None,
    })
    .await;
    let policy = "
tools: {echo: {anyone: true}}
resources: {'file:///reports/*': {scopes: [read]}, 'file:///reports/secret/*': {scopes: [secret]}}
prompts: {summarize: {anyone: true}}";
    let (_sidecar, client) = start_sidecar(&mock, policy).await;
    let build_requests = |uri: &str, prompt: &str| {
        [
            build_request("resources/read", json!({"uri": uri})),
            build_request("resources/subscribe", json!({"uri": uri})),
            build_request("completion/complete", json!({"ref": {"type": "ref/resource", "uri": uri}})),
            to_stateless(build_request(
                "subscriptions/listen",
                json!({"notifications": {"resourceSubscriptions": ["file:///reports/a", uri]}}),
            )),
            build_request("prompts/get", json!({"name": prompt})),
            build_request("completion/complete", json!({"ref": {"type": "ref/prompt", "name": prompt}})),
        ]
    };
    for message in build_requests("file:///etc/x", "echo") {
        assert_eq!(client.send(message).await.outcome(), "forbidden");
    }
    assert_eq!(
        client.send(build_request("resources/read", json!({"uri": "file:///reports/secret/b"}))).await.status,
        403
    );
    let ambiguous_reference = json!({"ref": {"type": "ref/prompt", "name": "summarize", "uri": "file:///etc/x"}});
    assert_eq!(
        client.send(build_request("completion/complete", ambiguous_reference)).await.outcome(),
        "invalid_request"
    );
    mock.assert_nothing_forwarded();
    for message in build_requests("file:///reports/a", "summarize") {
        assert_eq!(client.send(message).await.outcome(), "allowed");
    }
    let list = async |method| client.send(build_request(method, json!({}))).await;
    assert_eq!(list("resources/list").await.get_list_values("resources", "uri"), ["file:///reports/a"]);
    assert_eq!(
        list("resources/templates/list").await.get_list_values("resourceTemplates", "uriTemplate"),
        ["file:///reports/{name}"]
    );
    assert_eq!(list("prompts/list").await.get_list_values("prompts", "name"), ["summarize"]);
}

#[tokio::test]
async fn path_traversal_and_encodings_cannot_escape_a_resource_prefix() {
    let mock = Mock::start_default().await;
    let policy = "
resources:
  'file:///reports/*': {anyone: true}
  'file:///reports/secret/*': {scopes: [secret]}
  'file:///reports/pay.csv': {scopes: [secret]}
  'file:///logs/*.txt': {anyone: true}";
    let (_sidecar, client) = start_sidecar(&mock, policy).await;
    let read_resource = async |uri: String| {
        client.send(build_request("resources/read", json!({"uri": uri}))).await.outcome().to_owned()
    };
    for path in [
        "../etc/passwd",
        "a/../../etc",
        "%2e%2e/etc",
        "%2E%2E%2Fetc",
        "%252e%252e/etc",
        ".%2e/etc",
        "..\\etc",
        "..%5cetc",
        ".\t./etc",
        "..;x/etc",
        "..",
        "%c0%ae%c0%ae/etc",
        "./secret/a",
        "/secret/a",
        "%73ecret/a",
        "secret%2fa",
        "pay.csv?x",
        "pay.csv#x",
        "pay.csv/",
        "pay%2ecsv",
    ] {
        assert_ne!(read_resource(format!("file:///reports/{path}")).await, "allowed", "{path}");
    }
    assert_eq!(read_resource("file:///logs/keys.pem?.txt".into()).await, "forbidden");
    mock.assert_nothing_forwarded();
    for path in ["a..b.csv", "%E6%8A%A5%E8%A1%A8.csv", "2026/q1.csv?rows=5", "100%.txt", ".hidden"] {
        assert_eq!(read_resource(format!("file:///reports/{path}")).await, "allowed", "{path}");
    }
}

#[tokio::test]
async fn servers_have_separate_paths_policies_audiences_and_sessions() {
    let (bank, crm) = (Mock::start_default().await, Mock::start_default().await.with_tool_names(&["echo", "find"]));
    let crm_config =
        json!({"public_url": "https://tools.test/crm/mcp", "upstream": {"url": crm.url}, "policy": "crm.yaml"});
    let setup = Setup::new(&bank.url, OPEN_POLICY).with_config("servers.crm", crm_config);
    setup.write("crm.yaml", "tools: {find: {anyone: true}}");
    let sidecar = setup.start().await;
    let bank_client = sidecar.create_client("u", "");
    let crm_client = bank_client.with_path("/crm/mcp").with_token(&sidecar.setup.issue_token_with_claims(
        "u",
        "",
        json!({"aud": "https://tools.test/crm/mcp"}),
    ));
    assert_eq!(
        (
            bank_client.with_path("/crm/mcp").call_tool("find", json!({})).await.status,
            crm_client.with_path("/mcp").call_tool("echo", json!({})).await.status
        ),
        (401, 401)
    );
    assert_eq!(crm_client.call_tool("echo", json!({})).await.outcome(), "tool_not_found");
    assert_eq!(
        crm_client
            .with_header("mcp-session-id", bank_client.initialize().await.session_id())
            .call_tool("find", json!({}))
            .await
            .status,
        404
    );
    let unknown_path = bank_client.with_path("/crm/../mcp").call_tool("echo", json!({})).await;
    assert_eq!(
        (unknown_path.status, &sidecar.get_record(unknown_path.request_id())["decision"]),
        (404, &json!("blocked"))
    );
    crm.assert_nothing_forwarded();
    assert_eq!(sidecar.get_record(crm_client.call_tool("find", json!({})).await.request_id())["server"], "crm");
    assert_eq!((bank.calls().len(), crm.calls().len()), (0, 1));
}
