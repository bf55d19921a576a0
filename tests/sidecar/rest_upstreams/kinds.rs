//! Each backend kind, called through a running callward process in each call style.

use serde_json::{Value, json};

use super::adapter::API_KEY;
use super::backend::{Backend, JSON};
use super::helpers::{CALL_STYLES, CallOutcome, CallStyle, TestSidecar};

const KINDS: [&str; 3] = ["invoke", "call", "rest"];
const PAGE: &str = "<!DOCTYPE html><html><body>Traceback: db-7.internal</body></html>";

/// `free` declares no result, `typed` an object and `listed` an array.
fn spec() -> Value {
    let parameters =
        json!({"properties": {"amount": {"type": "number", "multipleOf": 0.01}, "note": {"type": "string"}}});
    let errors = json!([{"code": "over_budget", "description": "Internal.", "user_facing_message": "预算不足。"}]);
    let function =
        |name, returns| json!({"name": name, "parameters": parameters, "returns": returns, "errors": errors});
    let functions = [
        function("free", json!({})),
        function("typed", json!({"type": "object"})),
        function("listed", json!({"type": "array"})),
    ];
    json!({"name": "books", "aliases": ["账本"], "functions": functions})
}

fn start(kind: &str) -> (TestSidecar, Backend) {
    let backend = Backend::start();
    let mut upstream = json!({"kind": kind, "url": format!("{}/base", backend.url), "headers": {"X-Api-Key": API_KEY}, "specs": ["specs"]});
    if kind == "rest" {
        let route = json!({"request": "POST /rest", "errors": [{"status": 402, "code": "over_budget"}]});
        upstream["routes"] = json!({"free": route, "typed": route, "listed": route});
    }
    (TestSidecar::start(upstream, &format!("\u{FEFF}{:#}", spec()).replace('\n', "\r\n")), backend)
}

/// Wraps `result` in the response format of the backend `kind`.
fn build_success_body(kind: &str, result: &str) -> String {
    if kind == "invoke" { format!(r#"{{"mcp_type":"response","result":{result}}}"#) } else { result.to_owned() }
}

fn build_refusal(kind: &str, executed: &str) -> CallOutcome {
    CallOutcome::Refused { kind: kind.into(), executed: executed.into() }
}

#[test]
fn arguments_and_results_are_forwarded_byte_for_byte() {
    let (arguments, result) =
        (r#"{"note":"午餐 {token.sub}","amount":19.90}"#, r#"{"z":9007199254740993,"a":0.10,"名":"值"}"#);
    for kind in KINDS {
        let (server, backend) = start(kind);
        let body = match kind {
            "invoke" => format!(r#"{{"tool_id":"typed","arguments":{arguments}}}"#),
            "call" => format!(r#"{{"tool":"books","function":"typed","parameters":{arguments}}}"#),
            _ => arguments.to_owned(),
        };
        for (style, windows) in CALL_STYLES.into_iter().flat_map(|style| [(style, false), (style, true)]) {
            let saved = |text: String| if windows { format!("\u{FEFF}\r\n{text}\r\n") } else { text };
            backend.set_response(200, JSON, saved(build_success_body(kind, result)));
            let reply = server.post(
                style,
                "typed",
                &saved(style.body("账本", "typed", arguments)),
                &[("idempotency-key", &format!("{style:?}{windows}"))],
            );
            assert_eq!(reply.parse_outcome(), CallOutcome::Json(result.into()), "{kind} {style:?}");

            let seen = backend.take_single_request();
            assert_eq!((seen.line, &seen.body), (format!("POST /base/{kind}"), &body));
            let mut names: Vec<_> = seen.headers.keys().map(|name| name.as_str()).collect();
            names.sort();
            let expected = "accept accept-encoding content-length content-type host idempotency-key traceparent \
                user-agent x-api-key x-forwarded-issuer x-forwarded-user x-request-id";
            assert_eq!(names.join(" "), expected);
            assert_eq!(seen.headers["x-request-id"], reply.request_id);
        }
    }
}

#[test]
fn multiple_of_is_validated_in_decimal() {
    let (server, backend) = start("rest");
    for style in CALL_STYLES {
        assert_eq!(server.call(style, "free", r#"{"amount":19.999}"#), build_refusal("schema_validation_failed", "no"));
        backend.assert_no_requests();
        for arguments in [r#"{"amount":19.99}"#, r#"{"amount":0.07}"#, r#"{"amount":1100.10}"#] {
            assert_eq!(server.call(style, "free", arguments), CallOutcome::Json("{}".into()));
            assert_eq!(backend.take_single_request().body, arguments);
        }
    }
}

#[test]
fn backend_response_has_the_same_outcome_for_every_kind_and_api() {
    let (invalid, blocked) =
        (build_refusal("output_validation_failed", "yes"), build_refusal("output_sanitization_failed", "yes"));
    let (unknown, not_run) = (build_refusal("upstream_error", "unknown"), build_refusal("upstream_error", "no"));
    let failed = |message: &str| CallOutcome::Failed(message.into());
    for kind in KINDS {
        let (server, backend) = start(kind);
        let declared = r#"{"mcp_type":"error","error_type":"over_budget","message":"Traceback"}"#;
        let declared =
            if kind == "invoke" { declared } else { r#"{"detail":{"code":"over_budget","message":"Traceback"}}"# };
        let (null, list, twice) = (
            build_success_body(kind, "null"),
            build_success_body(kind, "[1.0]"),
            build_success_body(kind, r#"{"a":1,"a":2}"#),
        );
        let card = build_success_body(kind, r#"{"card":"4111 1111 1111 1111"}"#);
        let cases = [
            ("free", 200, "text/plain", "完成", CallOutcome::Text(vec!["完成".into()])),
            ("free", 200, "text/html", "OK", CallOutcome::Text(vec!["OK".into()])),
            ("free", 204, JSON, "", CallOutcome::Text(Vec::new())),
            ("free", 200, JSON, &null, CallOutcome::Text(Vec::new())),
            ("free", 200, JSON, &list, CallOutcome::Json("[1.0]".into())),
            ("listed", 200, "text/html", &list, CallOutcome::Json("[1.0]".into())),
            ("listed", 200, JSON, &null, invalid.clone()),
            ("typed", 200, JSON, &null, invalid.clone()),
            ("typed", 200, JSON, &list, invalid.clone()),
            ("typed", 200, JSON, &twice, invalid.clone()),
            ("typed", 200, "text/plain", "done", invalid.clone()),
            ("typed", 204, JSON, "", invalid.clone()),
            ("free", 200, JSON, &twice, build_refusal("upstream_error", "yes")),
            ("typed", 200, JSON, &card, blocked.clone()),
            ("typed", 400, JSON, r#"{"detail":"card 4111 1111 1111 1111 is closed"}"#, blocked.clone()),
            (
                "typed",
                402,
                JSON,
                declared,
                CallOutcome::Declared { code: "over_budget".into(), message: "预算不足。".into() },
            ),
            ("typed", 404, JSON, r#"{"detail":"No such entry"}"#, failed("No such entry")),
            ("typed", 409, "text/plain", "Locked", failed("Locked")),
            ("typed", 400, JSON, &format!(r#"{{"message":"bad {API_KEY}"}}"#), failed("bad [credential removed]")),
            ("free", 200, "text/html", PAGE, unknown.clone()),
            ("free", 404, "text/html", PAGE, not_run.clone()),
            ("free", 502, "text/html", PAGE, unknown.clone()),
            ("free", 500, JSON, r#"{"detail":"Traceback"}"#, unknown.clone()),
            ("free", 401, JSON, r#"{"detail":"Traceback"}"#, not_run.clone()),
            ("free", 307, JSON, "", not_run.clone()),
            ("free", 303, JSON, "", unknown.clone()),
        ];
        for (tool, status, media_type, body, expected) in cases {
            backend.set_response(status, media_type, body);
            for style in CALL_STYLES {
                let reply = server.post(style, tool, &style.body("books", tool, "{}"), &[]);
                assert_eq!(reply.parse_outcome(), expected, "{kind} {style:?} {tool} {status} {body}");
                assert!(!reply.body.contains("Traceback") && !reply.body.contains("1111 1111"), "{}", reply.body);
                backend.take_single_request();
            }
        }
    }
}

#[test]
fn invoke_server_can_report_an_error_under_status_200() {
    let (server, backend) = start("invoke");
    backend.set_response(200, JSON, r#"{"mcp_type":"error","error_type":"other","message":"Not today"}"#);
    assert_eq!(server.call(CallStyle::Modern, "free", "{}"), CallOutcome::Failed("Not today".into()));
    backend.set_response(200, JSON, r#"{"status":"no envelope"}"#);
    assert_eq!(server.call(CallStyle::Modern, "free", "{}"), build_refusal("upstream_error", "unknown"));
}

#[test]
fn new_spec_is_loaded_without_a_restart_and_an_invalid_one_is_logged() {
    let (server, backend) = start("call");
    assert_eq!(server.call(CallStyle::Invoke, "added", "{}"), build_refusal("tool_not_found", "no"));
    backend.assert_no_requests();

    server.sidecar.setup.write("specs/added.json", r#"{"tool_id":"added"}"#);
    server
        .wait_until("the new tool", || server.call(CallStyle::Invoke, "added", "{}") == CallOutcome::Json("{}".into()));

    server.sidecar.setup.write("specs/added.json", r#"{"tool_id":"#);
    server.wait_until("the error in the log", || {
        server.sidecar.log().contains("added.json: JSON that ends too soon at line 1, column 12")
    });
    assert_eq!(server.call(CallStyle::Legacy, "added", "{}"), CallOutcome::Json("{}".into()));
}

#[test]
fn spec_url_is_fetched_at_startup() {
    let host = Backend::start();
    host.set_response(200, JSON, spec().to_string());
    let upstream = json!({"kind": "call", "url": host.url, "specs": [format!("{}/books-v1.json", host.url)]});
    let server = TestSidecar::start(upstream, "");
    server.wait_until("the fetch", || host.take().iter().any(|seen| seen.line == "GET /books-v1.json"));
}
