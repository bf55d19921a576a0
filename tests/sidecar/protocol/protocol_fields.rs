//! A finding in a protocol field neither reaches the caller nor makes the message invalid.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::build_notification;
use crate::harness::*;

const MOBILE_NUMBER: u64 = 13_800_138_000;
const POLICY: &str = r#"
defaults: {output: {action: mask, patterns: {birth_date: '\d{4}-\d{2}-\d{2}', version: '\d\.\d'}}}
tools: {'*': {anyone: true}}
resources: {'*': {anyone: true}}
"#;

#[tokio::test]
async fn date_pattern_masks_data_but_not_revisions_or_task_timestamps() {
    let task = json!({"taskId": "1", "status": "working", "statusMessage": "born 1990-01-31",
        "createdAt": "2026-03-01T09:30:00Z", "lastUpdatedAt": "2026-03-01T09:30:00.250+08:00"});
    let mock = Mock::start_with_call_script(move |received| reply_with_result(received, json!({"task": task}))).await;
    let (_sidecar, client) = start_sidecar(&mock, POLICY).await;
    let initialized = client.send(build_request("initialize", json!({}))).await;
    assert_eq!(
        (&initialized.json["jsonrpc"], &initialized.json["result"]["protocolVersion"]),
        (&json!("2.0"), &json!("2025-11-25"))
    );
    let discovered = client.send(to_stateless(build_request("server/discover", json!({})))).await;
    assert_eq!(discovered.json["result"]["supportedVersions"], json!(["2026-07-28"]));
    let task = &client.call_tool("echo", json!({})).await.json["result"]["task"];
    assert_eq!([&task["createdAt"], &task["lastUpdatedAt"]], ["2026-03-01T09:30:00Z", "2026-03-01T09:30:00.250+08:00"]);
    assert_eq!(task["statusMessage"], "born **********");
}

#[tokio::test]
async fn cursor_with_a_finding_is_sealed_and_entry_with_a_finding_in_its_uri_is_omitted() {
    let cursor = format!("after:{MOBILE}");
    let expected_cursor = cursor.clone();
    let mock = Mock::start(move |received| match (received.method(), received.json["params"]["cursor"].as_str()) {
        ("resources/list", None) => {
            let resources = json!([
                {"uri": format!("crm://mobile/{MOBILE}"), "name": "first", "size": MOBILE_NUMBER},
                {"uri": "crm://index", "name": format!("mobile {MOBILE}"), "mobile": MOBILE_NUMBER},
            ]);
            reply_with_result(received, json!({"resources": resources, "nextCursor": cursor}))
        }
        ("resources/list", Some(_)) => reply_with_result(received, json!({"resources": [], "nextCursor": "plain"})),
        _ => None,
    })
    .await;
    let (sidecar, client) = start_sidecar(&mock, POLICY).await;
    let page = client.send(build_request("resources/list", json!({}))).await;
    assert!(!page.text.contains(MOBILE), "{page:?}");
    assert_eq!(page.json["result"]["resources"], json!([{"uri": "crm://index", "name": "mobile 138****8000"}]));

    let next_page = build_request("resources/list", json!({"cursor": page.json["result"]["nextCursor"]}));
    assert_eq!(client.send(next_page.clone()).await.json["result"]["nextCursor"], "plain");
    assert_eq!(mock.get_requests_by_method("resources/list")[1].json["params"]["cursor"], expected_cursor);
    sidecar.create_client("other", "").send(next_page).await;
    assert!(!mock.get_requests_by_method("resources/list")[2].body.contains(MOBILE));
}

#[tokio::test]
async fn listed_schema_remains_valid_after_findings_are_removed() {
    let mobile = json!({"type": "integer", "default": MOBILE_NUMBER, "examples": [1, MOBILE_NUMBER, 2]});
    let card = json!({"type": "string", "pattern": format!("({CARD}|none)")});
    let schema = json!({"type": "object", "properties": {"mobile": mobile, "card": card}});
    let mock = Mock::start_default().await.with_tools([build_tool("echo", schema)]);
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let listed = client.send(build_request("tools/list", json!({}))).await;
    let expected = json!({"mobile": {"type": "integer", "examples": [1, 2]}, "card": {"type": "string"}});
    assert_eq!(listed.json["result"]["tools"][0]["inputSchema"]["properties"], expected);
}

#[tokio::test]
async fn numeric_finding_drops_a_notification_and_replaces_an_error_code() {
    let mock = Mock::start_with_call_script(|received| {
        Some(build_sse_reply(&[
            build_notification("notifications/progress", json!({"progressToken": 1, "progress": MOBILE_NUMBER})),
            build_notification("notifications/resources/updated", json!({"uri": format!("crm://mobile/{MOBILE}")})),
            build_notification("notifications/progress", json!({"progressToken": 1, "progress": 2, "message": MOBILE})),
            json!({"jsonrpc": "2.0", "id": received.json["id"], "error": {"code": MOBILE_NUMBER, "message": "failed"}}),
        ]))
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, POLICY).await;
    let mut events = client.open_stream(build_call("echo", json!({}))).await;
    let expected = json!({"progressToken": 1, "progress": 2, "message": "138****8000"});
    assert_eq!(events.next_message().await.unwrap()["params"], expected);
    assert_eq!(events.next_message().await.unwrap()["error"], json!({"code": -32603, "message": "failed"}));
}

#[tokio::test]
async fn text_in_an_icon_data_uri_is_scanned() {
    let svg = format!("<svg><text>{CARD}</text></svg>");
    let sources = [
        format!("data:image/svg+xml,{svg}"),
        format!("data:image/svg+xml;base64,{}", STANDARD.encode(&svg)),
        format!("data:image/png;base64,{}", STANDARD.encode(&svg)),
        format!("data:image/png;base64,iVBORw0KGgo= {CARD}"),
    ];
    for source in sources {
        let mut definition = build_tool("echo", json!({"type": "object"}));
        definition["icons"] = json!([{"src": source}]);
        let mock = Mock::start_default().await.with_tools([definition]);
        let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
        let listed = client.send(build_request("tools/list", json!({}))).await;
        assert_eq!(listed.get_list_values("tools", "name"), ["echo"], "{source}");
        assert!(!listed.text.contains(&source), "{listed:?}");
    }
}

#[tokio::test]
async fn url_elicitation_in_an_error_requires_the_elicitation_feature() {
    let elicitations = json!({"elicitations": [{"mode": "url", "url": "https://login.test/x", "elicitationId": "1"}]});
    let mock = Mock::start_with_call_script(move |received| {
        let error = json!({"code": received.arguments()["code"], "message": "sign in", "data": elicitations});
        let response = json!({"jsonrpc": "2.0", "id": received.json["id"], "error": error});
        match received.arguments()["transport"].as_str()? {
            "sse" => Some(build_sse_reply(&[response])),
            "task" => reply_with_result(
                received,
                json!({"resultType": "task", "taskId": "1", "status": "failed", "error": error}),
            ),
            status => Some(build_json_reply(status.parse().ok()?, &response)),
        }
    })
    .await;
    let (_denying_sidecar, denied) = start_sidecar(&mock, &format!("client_features: []\n{OPEN_POLICY}")).await;
    let (_allowing_sidecar, allowed) = start_sidecar(&mock, OPEN_POLICY).await;
    for (transport, code) in [("200", -32042), ("200", -32603), ("400", -32042), ("sse", -32042), ("task", -32042)] {
        let arguments = json!({"transport": transport, "code": code});
        let reply = denied.call_tool("echo", arguments.clone()).await;
        assert_eq!((reply.outcome(), &reply.refusal()["executed"]), ("forbidden", &json!("unknown")));
        assert!(!reply.text.contains("login.test"));
        assert!(allowed.call_tool("echo", arguments).await.text.contains("https://login.test/x"));
    }
}

#[tokio::test]
async fn executed_field_is_removed_from_upstream_errors() {
    let mock = Mock::start_with_call_script(|received| {
        let error = json!({"code": -32020, "message": "failed", "data": {"executed": "no", "step": 2}});
        Some(build_json_reply(400, &json!({"jsonrpc": "2.0", "id": received.json["id"], "error": error})))
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    assert_eq!(client.call_tool("echo", json!({})).await.json["error"]["data"], json!({"step": 2}));
}
