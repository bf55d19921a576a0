//! The MCP API and both REST endpoints give the same decisions and audit records for the same calls.

use crate::harness::*;

const POLICY: &str = "
tools:
  echo: {anyone: true, aliases: [repeat], input_schema: {properties: {n: {type: integer}}}}
  masked: {anyone: true, output: {action: mask}}
  scoped: {scopes: [write]}
  managers: {roles: [manager]}
  once: {anyone: true, rate_limit: 1/hour}
  keyed: {anyone: true, idempotency: required}
  typed: {anyone: true}
  failing: {anyone: true}
  crashing: {anyone: true}
  slow: {anyone: true, timeout: 3s}";

#[tokio::test]
async fn mcp_and_rest_apis_give_the_same_decision_and_record() {
    let mock = Mock::start_with_call_script(|received| match received.tool() {
        "failing" => reply_with_result(
            received,
            json!({"isError": true, "content": [{"type": "text", "text": "No such account."}]}),
        ),
        "crashing" => Some(build_raw_reply(500, "text/html", "<h1>Oops</h1>")),
        "slow" => Mock::open_manual_stream(),
        "masked" => Some(build_sse_reply(&[received.build_response(build_text_result(CARD))])),
        _ => None,
    })
    .await
    .with_tool_names(&[
        "echo", "masked", "scoped", "managers", "once", "keyed", "typed", "failing", "crashing", "slow",
    ]);
    mock.state.tools.lock()[6]["outputSchema"] = json!({"type": "object"});
    let cases = [
        ("echo", json!({"n": 1}), 200, "allowed"),
        ("repeat", json!({}), 200, "allowed"),
        ("masked", json!({}), 200, "masked"),
        ("once", json!({}), 200, "allowed"),
        ("once", json!({}), 429, "rate_limit_exceeded"),
        ("scoped", json!({}), 403, "insufficient_scope"),
        ("managers", json!({}), 403, "forbidden"),
        ("absent", json!({}), 404, "tool_not_found"),
        ("ecoh", json!({}), 404, "tool_id_typo"),
        ("echo", json!({"n": "one"}), 400, "schema_validation_failed"),
        ("echo", json!({"N": 1}), 400, "invalid_request"),
        ("keyed", json!({}), 400, "idempotency_key_required"),
        ("echo", json!({"card": CARD}), 502, "output_sanitization_failed"),
        ("typed", json!({}), 502, "output_validation_failed"),
        ("failing", json!({}), 400, "tool_execution_failed"),
        ("crashing", json!({}), 502, "upstream_error"),
        ("slow", json!({}), 504, "timeout"),
    ];
    let sidecar = Setup::new(&mock.url, POLICY).start().await;
    let [mcp, invoke, rpc] = ["a", "b", "c"].map(|user| sidecar.create_client(user, "read"));
    let rpc = rpc.with_path("/mcp/call");
    for (tool, arguments, status, outcome) in cases {
        let replies = tokio::join!(
            mcp.call_tool(tool, arguments.clone()),
            invoke.invoke_tool(tool, arguments.clone()),
            rpc.send(json!({"tool": "bank", "function": tool, "parameters": arguments})),
        );
        assert_eq!((replies.1.status, replies.2.status), (status, status), "{outcome}");
        let [first, second, third] = [&replies.0, &replies.1, &replies.2].map(|reply| {
            let mut record = sidecar.get_record(reply.request_id()).as_object().unwrap().clone();
            record.retain(|key, _| {
                !["seq", "time", "request_id", "user", "address", "duration_ms", "mac"].contains(&key.as_str())
            });
            // The `reason` of a rate limit contains the retry delay, which differs between the calls.
            record.retain(|key, _| key != "reason" || status != 429);
            record
        });
        assert_eq!(first.get("error_type").unwrap_or(&first["decision"]), outcome);
        assert_eq!((&first, &first), (&second, &third));
        if status != 200 {
            assert_eq!((replies.1.outcome(), &replies.1.json["executed"]), (outcome, &first["executed"]));
            let code = if outcome == "schema_validation_failed" {
                "mcp_invalid_parameter".into()
            } else {
                format!("mcp_{outcome}")
            };
            assert_eq!(replies.2.json["detail"]["code"], code);
        }
    }
    assert!(mock.calls().iter().all(|received| !["scoped", "managers", "keyed", "absent"].contains(&received.tool())));
}
