//! Every field of a record that a caller controls is redacted under its rule, or under all rules if none matched.

use crate::harness::*;

const POLICY: &str = r#"
tools:
  pay: {anyone: true, idempotency: {argument: payment_token}}
  transfer: {anyone: true, log: [note]}
  staff: {anyone: true, output: {patterns: {staff_no: 'EMP-\d{6}'}}}
resources:
  "staff://*": {anyone: true, output: {patterns: {staff_no: 'EMP-\d{6}'}}}
"#;

#[tokio::test]
async fn redacted_values_are_absent_from_every_audit_field() {
    let mock = Mock::start_default().await.with_tool_names(&["pay", "transfer", "staff"]);
    let (sidecar, client) = start_sidecar(&mock, POLICY).await;
    let cases = [
        ("tok-swordfish", client.clone(), build_call("pay", json!({"payment_token": "tok-swordfish"}))),
        (
            "rent-for-may",
            client.with_header("idempotency-key", "rent-for-may"),
            build_call("transfer", json!({"note": "rent-for-may"})),
        ),
        ("EMP-100001", client.with_header("idempotency-key", "EMP-100001"), build_call("staff", json!({}))),
        ("EMP-100002", client.clone(), build_request("resources/read", json!({"uri": "staff://EMP-100002"}))),
        ("EMP-100003", client.clone(), build_request("resources/read", json!({"uri": "stafff://EMP-100003"}))),
        ("a private remark", client.clone(), build_call("tranfser", json!({"note": "a private remark"}))),
        ("EMP-100004", client.clone(), build_call("stafff", json!({"id": "EMP-100004"}))),
        ("EMP-100005", client.clone(), build_call("EMP-100005", json!({}))),
        ("EMP-100006", client.clone(), build_request("EMP-100006", json!({}))),
        ("EMP-100007", client.with_header("origin", "https://EMP-100007.test"), build_call("staff", json!({}))),
    ];
    let config = sidecar.setup.save_config();
    for (value, client, message) in cases {
        let reply = client.send(message).await;
        sidecar.get_record(reply.request_id());
        let logs = sidecar.setup.read("audit.jsonl") + &sidecar.log();
        assert!(!logs.contains(value), "{value} is in {logs}");
        let search_output = run_binary(&["audit", "search", "-c", &config, "--value", value]).await;
        assert!(search_output.stdout.contains(reply.request_id()), "{value} is not found by its digest");
    }
}
