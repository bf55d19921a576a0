//! The requests that a route builds, and its conversion of responses.

use callward::types::{ErrorType, Executed};
use percent_encoding::percent_decode_str;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use super::adapter::{API_KEY, TestAdapter};
use super::backend::JSON;

#[test]
fn body_template_preserves_raw_values_and_omits_absent_ones() {
    let body = json!({
        "amount": "{args.amount}", "gone": "{args.absent}", "label": "{{{args.amount}}} for {token.sub}",
        "level": "{token.level}", "list": ["{args.absent}", "{args.lines[1].id}", true], "note": "{args.note}",
        "partly": "x{args.absent}", "unit": "{token['https://example.com/unit']}",
    });
    let (server, backend) =
        TestAdapter::with_route(&["amount", "absent", "lines", "note"], json!({"request": "PUT /a", "body": body}));
    server.call(r#"{"amount":19.90,"lines":[{},{"id":9007199254740993}],"note":"{token.sub} \"午餐\""}"#).unwrap();
    let seen = backend.take_single_request();
    assert_eq!((seen.line.as_str(), &seen.headers["content-type"]), ("PUT /v1/a", &JSON.parse().unwrap()));
    let expected = concat!(
        r#"{"amount":19.90,"label":"{19.90} for E-7","level":3,"list":[9007199254740993,true],"#,
        r#""note":"{token.sub} \"午餐\"","unit":"r&d"}"#,
    );
    assert_eq!(seen.body, expected);
}

#[test]
fn without_a_body_the_other_arguments_go_in_the_query_or_form_the_body() {
    let arguments = r#"{"id":7,"tags":["a b",1.50],"page":null}"#;
    for (route, line, body) in [
        (
            json!({"request": "GET /订单/{args.id}?by={token.sub}"}),
            "GET /v1/%E8%AE%A2%E5%8D%95/7?by=E-7&tags=a%20b&tags=1.50",
            "",
        ),
        (json!({"request": "DELETE /a/{args.id}?p={args.page}&all", "body": null}), "DELETE /v1/a/7?all", ""),
        (json!({"request": "PATCH /a/{args.id}/"}), "PATCH /v1/a/7/", r#"{"tags":["a b",1.50],"page":null}"#),
        (json!({"request": "POST /a", "body": "{args}"}), "POST /v1/a", arguments),
    ] {
        let (server, backend) = TestAdapter::with_route(&["id", "tags", "page"], route);
        server.call(arguments).unwrap();
        let seen = backend.take_single_request();
        assert_eq!((seen.line.as_str(), seen.body.as_str()), (line, body));
    }
}

#[test]
fn undeclared_argument_is_not_added_to_the_query() {
    let (server, backend) = TestAdapter::with_route(&[], json!({"request": "GET /a?by={token.sub}"}));
    server.call(json!({"by": "E-8"})).unwrap();
    assert_eq!(backend.take_single_request().line, "GET /v1/a?by=E-7");
}

#[test]
fn missing_claim_refuses_the_call_wherever_it_is_named() {
    for route in [
        json!({"request": "GET /a?by={token.employee}"}),
        json!({"request": "GET /a?by={token.blank}"}),
        json!({"request": "POST /a", "body": {"by": "{token.employee}"}}),
        json!({"request": "POST /a", "headers": {"X-By": "{token.employee}"}}),
        json!({"request": "POST /a", "result": {"by": "{token.employee}"}}),
    ] {
        let (server, backend) = TestAdapter::with_route(&[], route);
        let refusal = server.call("{}").unwrap_err();
        assert_eq!((refusal.kind, refusal.executed), (ErrorType::Forbidden, Executed::No));
        backend.assert_no_requests();
    }
}

#[test]
fn path_query_and_header_injection_is_refused() {
    let route = json!({"request": "GET /a/{args.id}/b?q={args.q}", "headers": {"X-Note": "n={args.note}"}});
    let (server, backend) = TestAdapter::with_route(&["id", "q", "note"], route);
    let ids = ["", ".", "..", "../x", "a/b", "a\\b", "%2e%2e", "%252E.", "a%2Fb", "..;x", " ..", "a\0", "a\r\nb"];
    let ids = ids.map(|id| json!(id)).into_iter().chain([json!(null), json!(["a"]), json!({})]);
    let others = [("q", json!({})), ("q", json!([["a"]])), ("note", json!("a\r\nX-Admin: 1")), ("note", json!("a "))];
    for (field, value) in ids.map(|id| ("id", id)).chain(others) {
        let mut arguments = json!({"id": "1"});
        arguments[field] = value;
        let refusal = server.call(&arguments).unwrap_err();
        assert_eq!((refusal.kind, refusal.executed), (ErrorType::SchemaValidationFailed, Executed::No), "{arguments}");
        assert_eq!(refusal.details.field.as_deref(), Some(field));
    }
    assert_eq!(server.call("{}").unwrap_err().details.rule.as_deref(), Some("required"));
    backend.assert_no_requests();

    server.call(json!({"id": "v1.2 100%?#", "q": "a&b=c+d", "note": "午餐"})).unwrap();
    let seen = backend.take_single_request();
    assert_eq!(seen.line, "GET /v1/a/v1.2%20100%25%3F%23/b?q=a%26b%3Dc%2Bd");
    assert_eq!(seen.headers["x-note"].as_bytes(), "n=午餐".as_bytes());
    assert_eq!(seen.headers["x-api-key"], API_KEY);
}

#[test]
fn concatenated_values_cannot_form_a_dot_segment() {
    let (server, backend) = TestAdapter::with_route(&["a", "b"], json!({"request": "GET /x/{args.a}{args.b}"}));
    assert!(server.call(json!({"a": ".%2", "b": "e"})).is_err());
    backend.assert_no_requests();
}

#[test]
fn encoded_slashes_allow_a_slash_but_no_dot_segment() {
    let (server, backend) =
        TestAdapter::with_route(&["id"], json!({"request": "GET /a/{args.id}", "encoded_slashes": true}));
    for id in ["g/../p", "/p", "g/"] {
        assert!(server.call(json!({"id": id})).is_err(), "{id}");
    }
    server.call(json!({"id": "g/p"})).unwrap();
    assert_eq!(backend.take_single_request().line, "GET /v1/a/g%2Fp");
}

#[test]
fn no_string_escapes_its_path_segment_or_query_value() {
    let (server, backend) =
        TestAdapter::with_route(&["id", "q"], json!({"request": "GET /a/{args.id}/b?q={args.q}&end=1"}));
    let piece = prop_oneof![r"[./\\?#&=;%+ {}\x00\r\n]", "%(2[eEfF5]|5c|00)", "[a-z中é]{1,2}", r"\.\.", "(?s)."];
    let text = || prop::collection::vec(piece.clone(), 0..4).prop_map(|pieces| pieces.concat());
    let config = Config { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let sent = std::cell::Cell::new(0);
    let property = |(id, q): (String, String)| {
        if server.call(json!({"id": id, "q": q})).is_err() {
            prop_assert!(backend.take().is_empty());
            prop_assert!(id.is_empty() || !id.chars().all(char::is_alphanumeric));
            return Ok(());
        }
        sent.set(sent.get() + 1);
        let line = backend.take_single_request().line;
        let url = url::Url::parse(&line.replace("GET ", &backend.url)).unwrap();
        // FastAPI decodes the path before it splits it.
        let path = percent_decode_str(url.path()).decode_utf8().unwrap();
        prop_assert_eq!(path.split(['/', '\\']).collect::<Vec<_>>(), ["", "v1", "a", &id, "b"]);
        let query: Vec<_> = url.query_pairs().into_owned().collect();
        prop_assert_eq!(query, [("q".to_owned(), q), ("end".to_owned(), "1".to_owned())]);
        Ok(())
    };
    TestRunner::new(config).run(&(text(), text()), property).unwrap();
    assert!(sent.get() > 120, "only {} cases reached the backend", sent.get());
}

#[test]
fn result_contains_only_the_fields_of_its_template() {
    let result = json!({"id": "{body.id}", "gone": "{body.absent}", "state": "NEW", "total": "{body.sum.total}"});
    let (server, backend) = TestAdapter::with_route(&[], json!({"request": "GET /a", "result": result}));
    backend.set_response(200, JSON, r#"{"id":"{args}","secret":1,"sum":{"total":0.10}}"#);
    assert_eq!(server.call("{}").unwrap()["content"][0]["text"], r#"{"id":"{args}","state":"NEW","total":0.10}"#);
    for body in ["", "null"] {
        backend.set_response(200, "text/plain", body);
        assert_eq!(server.call("{}").unwrap(), json!({"resultType": "complete", "content": []}));
    }

    let (server, backend) = TestAdapter::with_route(&[], json!({"request": "DELETE /a", "result": {"deleted": true}}));
    backend.set_response(204, JSON, "");
    assert_eq!(server.call("{}").unwrap()["structuredContent"], json!({"deleted": true}));
    backend.set_response(404, JSON, "");
    assert_eq!(server.call("{}").unwrap()["isError"], true);
}

#[test]
fn route_with_result_returns_only_the_message_field_of_an_error() {
    const STATUS_ONLY: &str = "The tool answered 409 Conflict.";
    let (limited, limited_backend) =
        TestAdapter::with_route(&[], json!({"request": "GET /a", "result": {"id": "{body.id}"}}));
    let (unlimited, unlimited_backend) = TestAdapter::with_route(&[], json!({"request": "GET /a"}));
    for (body, expected) in [
        (r#"{"id":1,"salary":9000}"#, STATUS_ONLY),
        (r#"[{"salary":9000}]"#, STATUS_ONLY),
        (r#"{"detail":[{"input":{"salary":9000}}]}"#, STATUS_ONLY),
        (r#"{"message":"","error":{"salary":9000}}"#, STATUS_ONLY),
        (r#""salary 9000""#, STATUS_ONLY),
        ("<record><salary>9000</salary></record>", STATUS_ONLY),
        ("id,salary\n1,9000", STATUS_ONLY),
        (r#"{"message":"Duplicate","salary":9000}"#, "Duplicate"),
        (r#"{"error":{"message":"Duplicate","salary":9000}}"#, "Duplicate"),
    ] {
        limited_backend.set_response(409, JSON, body);
        let content = json!([{"type": "text", "text": expected}]);
        assert_eq!(limited.call("{}").unwrap(), json!({"resultType": "complete", "content": content, "isError": true}));

        // Without a `result`, a body that has no message field is still the error text.
        unlimited_backend.set_response(409, JSON, body);
        assert_eq!(unlimited.call("{}").unwrap().to_string().contains("9000"), expected == STATUS_ONLY, "{body}");
    }
}

#[test]
fn errors_are_mapped_by_status_and_body() {
    let errors =
        json!([{"status": 200, "body_matches": "余额不足", "code": "refused"}, {"status": 503, "code": "refused"}]);
    let (server, backend) = TestAdapter::with_route(&[], json!({"request": "POST /a", "errors": errors}));
    for (status, body, is_mapped) in [
        (200, r#"{"msg":"余额不足"}"#, true),
        (200, r#"{"msg":"\u4f59\u989d\u4e0d\u8db3"}"#, true),
        (200, r#"{"msg":"成功"}"#, false),
        (400, r#"{"msg":"余额不足"}"#, false),
        (503, "<html>closed</html>", true),
    ] {
        backend.set_response(status, JSON, body);
        let result = server.call("{}").unwrap();
        assert_eq!(result["_meta"]["callward/error"]["code"] == "refused", is_mapped, "{status} {body}");
        assert_eq!(result["content"][0]["text"] == "It was refused.", is_mapped);
    }
}

#[test]
fn invalid_json_response_is_an_upstream_error() {
    let (mapped, mapped_backend) =
        TestAdapter::with_route(&[], json!({"request": "GET /a", "result": {"id": "{body.id}"}}));
    let (plain, plain_backend) = TestAdapter::with_route(&[], json!({"request": "GET /a"}));
    for (body, is_text) in [
        ("ERROR: no funds", true),
        ("[INFO] done", true),
        (r#"{"id":"E-1","amo"#, false),
        (r#" [{"id":"E-1","rate":NaN}]"#, false),
    ] {
        mapped_backend.set_response(200, JSON, body);
        plain_backend.set_response(200, JSON, body);
        let refusal = mapped.call("{}").unwrap_err();
        assert!(refusal.kind == ErrorType::UpstreamError && refusal.executed != Executed::No, "{body}");
        assert_eq!(plain.call("{}").is_ok_and(|result| result["content"][0]["text"] == body), is_text, "{body}");
    }
}
