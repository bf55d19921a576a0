//! The worked examples under `policies/`, from their own files.

use serde_json::{Value, json};

use super::backend::{Backend, JSON};
use super::helpers::{CALL_STYLES, CallOutcome, CallStyle, ExpensesApi, TestSidecar};
use crate::harness::SDKS;

fn build_claim(reference: &str, amount: f64, receipt: &str) -> Value {
    json!({"claim_ref": reference, "amount": amount, "receipt_url": receipt, "notes": "出租车，机场"})
}

fn parse_result(actual: CallOutcome) -> Value {
    let CallOutcome::Json(json) = actual else { panic!("no result: {actual:?}") };
    serde_json::from_str(&json).unwrap()
}

fn build_refusal(kind: &str) -> CallOutcome {
    CallOutcome::Refused { kind: kind.into(), executed: "no".into() }
}

#[test]
fn weather_example_serves_its_tool() {
    let backend = Backend::start();
    let mut server = TestSidecar::example("weather", &backend.url);
    server.set_token("u-1", "weather:read", &[]);
    for style in CALL_STYLES {
        let forecast = r#"{"city":"北京","temperature":21.50,"condition":"晴"}"#;
        backend.set_response(200, JSON, format!(r#"{{"mcp_type":"response","result":{forecast}}}"#));
        assert_eq!(
            server.call(style, "query_weather", r#"{"city":"北京","days":"3"}"#),
            CallOutcome::Json(forecast.into())
        );
        let seen = backend.take_single_request();
        assert_eq!(seen.line, "POST /mcp/invoke");
        assert_eq!(seen.body, r#"{"tool_id":"get_weather","arguments":{"city":"北京","days":3}}"#);

        assert_eq!(server.call(style, "get_weather", r#"{"city":"$(id)"}"#), build_refusal("schema_validation_failed"));
        backend.assert_no_requests();

        backend.set_response(404, JSON, r#"{"detail":{"mcp_type":"error","error_type":"unknown_city"}}"#);
        let actual = server.call(style, "get_weather", r#"{"city":"Atlantis"}"#);
        assert!(matches!(&actual, CallOutcome::Declared { code, .. } if code == "unknown_city"), "{actual:?}");
        backend.take_single_request();
    }
}

#[test]
fn expense_example_enforces_its_policy_on_a_fastapi_application() {
    let api = ExpensesApi::start();
    let mut server = TestSidecar::example("expenses", &api.url);
    server.set_token("E-7", "expenses:submit", &[]);
    let taxi = build_claim("c-1", 19.99, "https://files.example.com/1.pdf");
    let first = parse_result(server.call(CallStyle::Call, "submit_expense", &taxi));
    assert_eq!((&first["expense_id"], &first["status"]), (&json!("EXP-1"), &json!("PENDING")));
    for style in CALL_STYLES {
        assert_eq!(parse_result(server.call(style, "submit_expense", &taxi)), first, "a retry by {style:?}");
        let mut forged = build_claim("c-2", 5.0, "https://files.example.com/2.pdf");
        forged["employeeId"] = json!("E-8");
        assert_eq!(server.call(style, "submit_expense", forged), build_refusal("schema_validation_failed"));
        assert_eq!(server.call(style, "approve_expense", json!({"expense_id": "EXP-1"})), build_refusal("forbidden"));
    }
    let [submitted] = api.seen().try_into().unwrap();
    let body =
        r#"{"amount":19.99,"employeeId":"E-7","notes":"出租车，机场","receiptUrl":"https://files.example.com/1.pdf"}"#;
    assert_eq!(submitted["body"], body);

    for (claim, expected) in [
        (build_claim("c-3", 10_000.01, "https://files.example.com/3.pdf"), "mcp_insufficient_balance"),
        (build_claim("c-4", 5.0, "ftp://files.example.com/4.pdf"), "mcp_invalid_receipt"),
    ] {
        let actual = server.call(CallStyle::Call, "submit_expense", claim);
        assert!(matches!(&actual, CallOutcome::Declared { code, .. } if code == expected), "{actual:?}");
    }

    server.set_token("F-1", "", &["finance"]);
    let requests = api.seen().len();
    for id in ["EXP-1/approve", "..", ""] {
        assert_eq!(
            server.call(CallStyle::Invoke, "get_expense", json!({"expense_id": id})),
            build_refusal("schema_validation_failed")
        );
    }
    assert_eq!(api.seen().len(), requests);
    assert_eq!(
        server.call(CallStyle::Invoke, "get_expense", json!({"expense_id": "EXP-1?x#"})),
        CallOutcome::Failed("No such expense".into())
    );
    let approved = parse_result(server.call(CallStyle::Modern, "approve_expense", json!({"expense_id": "EXP-1"})));
    assert_eq!(approved, json!({"expense_id": "EXP-1", "status": "APPROVED", "approved_by": "F-1"}));
    let shown = parse_result(server.call(CallStyle::Legacy, "get_expense", json!({"expense_id": "EXP-1"})));
    assert_eq!(
        shown,
        json!({"expense_id": "EXP-1", "employee": "E-7", "amount": 19.99, "status": "APPROVED", "notes": "出租车，机场"})
    );
}

#[test]
fn official_clients_call_the_fastapi_application() {
    let api = ExpensesApi::start();
    let mut server = TestSidecar::example("expenses", &api.url);
    server.set_token("E-7", "expenses:submit", &[]);
    for (index, sdk) in SDKS.into_iter().enumerate() {
        let submit = |amount| {
            let arguments = build_claim(&format!("c-{index}-{amount}"), amount, "https://files.example.com/1.pdf");
            json!({"op": "call", "name": "submit_expense", "arguments": arguments})
        };
        let outcomes = server.run_client(sdk, json!([{"op": "list_tools"}, submit(19.99), submit(20_000.0)]));
        let [list, accepted, declined] = [0, 1, 2].map(|step| &outcomes[step]["result"]);
        assert_eq!(list["tools"].as_array().map(Vec::len), Some(1), "{}: {outcomes}", sdk.name);
        assert_eq!(accepted["structuredContent"]["expense_id"], format!("EXP-{}", index + 1), "{outcomes}");
        assert_eq!(declined["isError"], true);
        assert!(declined["content"][0]["text"].as_str().unwrap().starts_with("This claim is over the budget."));
        assert_eq!(outcomes[1]["protocol_version"] == "2026-07-28", sdk.negotiation_mode != "legacy");
    }
}

#[test]
fn examples_pass_their_policy_tests() {
    for name in ["weather", "expenses"] {
        let directory = format!("{}/policies/{name}", env!("CARGO_MANIFEST_DIR"));
        let mut command = std::process::Command::new(crate::harness::get_binary_path());
        let output =
            command.args(["test", "-c", "callward.yaml", "cases.yaml"]).current_dir(directory).output().unwrap();
        let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && printed.contains("6 passed"), "{name}: {printed}");
    }
}
