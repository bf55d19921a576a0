//! The masking of text and arguments for logs.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};

use callward::scan::LogMasker;

use super::*;

pub fn create_masker() -> LogMasker {
    LogMasker::new(|value| {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        hasher.finish().to_le_bytes().repeat(4).try_into().unwrap()
    })
}

/// Returns the masked form of `json`, and asserts that it is strict JSON on one line.
pub fn log_arguments(json: &str, hide: &[&str], also: Option<&Scanner>, max_bytes: usize) -> String {
    let (mut out, hide) = (Vec::new(), hide.iter().map(|name| (*name).to_owned()).collect::<Vec<_>>());
    create_masker().redact_arguments(
        Document::parse(json.to_owned()).unwrap().root(),
        &callward::scan::RedactionRules::new(hide.iter().map(String::as_str), also),
        max_bytes,
        &mut out,
    );
    let line = String::from_utf8(out).unwrap();
    assert!(Document::parse(line.clone()).is_ok() && !line.contains('\n'), "{line}");
    line
}

#[test]
fn clean_text_and_arguments_stay_as_they_are() {
    for text in ["alice", "get_bank_balance", "the token is expired", "2026-03-12T09:30:00Z", "查询余额"] {
        assert!(matches!(create_masker().mask_text(text), Cow::Borrowed(same) if same == text), "{text}");
    }
    let json = "{\"shipping\": [1.50, null],\n \"note\": \"a\\nb\"}";
    assert_eq!(log_arguments(json, &[], None, 4096), r#"{"shipping":[1.50,null],"note":"a\nb"}"#);
}

#[test]
fn neither_a_label_nor_a_word_around_it_keeps_a_value_in_clear() {
    for (text, secret) in [
        ("order_no=4111111111111111", "4111111111111111"),
        ("x9941111111111111119y", "4111111111111111"),
        ("tool_a13812345678b", MOBILE),
        ("ibanDE89370400440532013000x", IBAN),
        ("536228174", "536228174"),
        ("hkid A123456(3)", "123456"),
        ("login failed: password=hunter2&user=li", "hunter2"),
        (r#"{"apiKey": "two words"}"#, "words"),
        ("密码：hunter2", "hunter2"),
        ("db --password hunter2", "hunter2"),
        ("Authorization: Basic bGk6cHc=", "bGk6cHc"),
        ("sent Bearer abc.def", "abc.def"),
        ("redis://li:hunter2@db/0", "hunter2"),
        ("next=%3Ftoken%3Dhunter2", "hunter2"),
    ] {
        let masked = create_masker().mask_text(text);
        assert!(!masked.contains(secret), "{masked}");
        assert!(masked.contains(" #"), "{masked}");
    }
}

#[test]
fn secret_keys_and_listed_arguments_are_hidden_whole() {
    let json = r#"{"userPin":"k1","CVV":2,"支付密码":{"a":["k3"]},"h":[{"name":"X-Api-Key","value":"k4"}],"to":{"city":"k5","zip":"z"},"memo":"k6"}"#;
    let line = log_arguments(json, &["to.city", "memo"], None, 4096);
    assert!(!line.contains(|character: char| character.is_ascii_digit()) && line.contains(r#""zip":"z""#), "{line}");
    assert!(log_arguments(r#"{"a":"b"}"#, &["*"], None, 4096).starts_with(r#"{"a":"*** #"#));
}

#[test]
fn the_rule_s_own_patterns_are_masked_too() {
    let settings = ScanSettings { patterns: vec![("staff".into(), "EMP-[a-z]+".into())], ..ScanSettings::default() };
    assert!(
        log_arguments(r#"["EMP-li"]"#, &[], Some(&Scanner::new(settings).unwrap()), 4096).starts_with(r#"["****** #"#)
    );
}

#[test]
fn a_value_can_be_looked_up_in_any_spelling() {
    let holds = |line: &str, value| create_masker().get_search_tags(value).iter().any(|tag| line.contains(tag));
    let encoded = quote_string(&base64(format!("call {MOBILE}")));
    for (json, hide) in [
        (r#"{"a":13812345678}"#, "none"),
        (r#"{"a":"tel 138-1234-5678"}"#, "a"),
        (r#"{"13812345678":1}"#, "none"),
        (&encoded, "none"),
    ] {
        let line = log_arguments(json, &[hide], None, 4096);
        assert!(
            holds(&line, "+86 138 1234 5678") && holds(&line, "１３８１２３４５６７８") && !holds(&line, "13812345679"),
            "{line}"
        );
    }
    assert!(holds(&log_arguments(r#"{"name":"Li Wei"}"#, &["name"], None, 4096), "li wei"));
}

#[test]
fn long_arguments_are_truncated_after_masking() {
    let json = format!(r#"{{"a":["{}"],"b":[{}]}}"#, format!("号 {VISA} ").repeat(50), ["1"; 500].join(","));
    for max_bytes in (0..1500).step_by(37) {
        let line = log_arguments(&json, &[], None, max_bytes);
        assert!(line.len() < max_bytes + 150 && line.contains("[cut]") && !line.contains("4111111"), "{line}");
    }
}

#[test]
fn a_number_on_the_last_line_of_masked_base64_does_not_move_out_from_under_its_mask() {
    use base64::Engine;
    let escaped: String = "4111111111111111".bytes().map(|byte| format!("%{byte:02X}")).collect();
    let content = format!("{:<300}", [escaped.as_str(); 4].join(" "));
    let text = base64::engine::general_purpose::STANDARD.encode(content) + "\n/_440301199003074511";
    assert!(!create_masker().mask_text(&text).contains("440301199003074511"));
}
