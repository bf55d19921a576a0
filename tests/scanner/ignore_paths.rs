//! What an entry of `ignore_paths` exempts.

use callward::scan::{LabelPolicy, names_only_envelope};
use serde_json::{Value, json};

use super::*;

fn is_exempt_in(pattern: &str, message: &Value, context: &ScanContext<'_>, labels: LabelPolicy) -> bool {
    assert!(!scan(&message.to_string()).report.is_clean(), "{message}");
    let settings = ScanSettings { ignore_paths: vec![pattern.to_owned()], labels, ..ScanSettings::default() };
    scan_in(settings, context, &message.to_string()).report.is_clean()
}

fn is_exempt(pattern: &str, message: &Value) -> bool {
    is_exempt_in(pattern, message, &ScanContext::default(), LabelPolicy::Auto)
}

fn build_result(data: &Value) -> Value {
    json!({"result": {"content": [{"type": "text", "text": data.to_string()}], "structuredContent": data}})
}

fn build_messages() -> Vec<Value> {
    let data = json!({"rows": [{"card": VISA}]});
    vec![
        json!({"result": {"content": [{"type": "text", "text": format!("card {VISA}")}]}}),
        json!({"result": {"content": [{"type": "text", "text": data.to_string()}]}}),
        json!({"result": {"content": [{"type": "resource", "resource": {"uri": "a:b", "text": VISA}}]}}),
        json!({"result": {"structuredContent": data}}),
        json!({"result": {"contents": [{"uri": "a:b", "text": VISA}]}}),
        json!({"result": {"messages": [{"content": {"type": "text", "text": VISA}}]}}),
        json!({"error": {"message": VISA}}),
        json!({"error": {"data": data}}),
        json!({"params": {"data": data}}),
    ]
}

#[test]
fn a_pattern_that_names_only_the_envelope_exempts_nothing() {
    let patterns = "result content text contents resource messages message error data params structuredContent \
        result.* result.content content[*] content[0].text content[*].text result.content[*].text text.* \
        result.structuredContent structuredContent.* result.*.* [*] [0]";
    for pattern in patterns.split(' ') {
        assert!(names_only_envelope(pattern), "{pattern}");
    }
    for pattern in patterns.split(' ').chain(["res*", "*ontent", "te*"]) {
        for message in build_messages() {
            assert!(!is_exempt(pattern, &message), "{pattern} exempts {message}");
        }
    }
    assert!(!names_only_envelope("result.structuredContent.rows") && !names_only_envelope("locker"));
}

#[test]
fn a_path_copied_from_a_finding_exempts_it() {
    for message in build_messages().into_iter().chain([json!({"result": {"structuredContent": {"a": {VISA: 1}}}})]) {
        assert!(is_exempt(scan(&message.to_string()).paths()[0], &message), "{message}");
    }
}

#[test]
fn a_data_field_may_have_the_name_of_an_envelope_key() {
    for key in ["result", "content", "text"] {
        assert!(is_exempt(key, &build_result(&json!({key: VISA}))));
        assert!(!is_exempt(key, &build_result(&json!({key: VISA, "card": VISA}))));
    }
}

#[test]
fn a_key_from_the_arguments_is_trusted_only_under_labels_trust() {
    let query = br#"{"sql": "select card_no as \u006cocker, card_no as \"2024\"", "max_rows": 5}"#;
    let aliased = ScanContext { arguments: Some(query), ..ScanContext::default() };
    let unknown = ScanContext { arguments_unknown: true, ..ScanContext::default() };
    let unrelated = ScanContext { arguments: Some(br#"{"max_rows": 5}"#), ..ScanContext::default() };
    for (pattern, key) in [
        ("locker", "locker"),
        ("rows[*].locker", "locker"),
        ("lock*", "locker"),
        ("result.structuredContent.rows[0].locker", "locker"),
        ("2024", "2024"),
    ] {
        let message = build_result(&json!({"rows": [{key: VISA}]}));
        assert!(is_exempt_in(pattern, &message, &unrelated, LabelPolicy::Auto), "{pattern}");
        for context in [&aliased, &unknown] {
            assert!(!is_exempt_in(pattern, &message, context, LabelPolicy::Auto), "{pattern}");
            assert!(!is_exempt_in(pattern, &message, context, LabelPolicy::Ignore), "{pattern}");
            assert!(is_exempt_in(pattern, &message, context, LabelPolicy::Trust), "{pattern}");
        }
    }
}
