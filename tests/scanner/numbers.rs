//! The formats of numbers, and their masks.

use super::*;

#[test]
fn masks_keep_the_shape() {
    for (text, masked) in [
        (MOBILE, "138****5678"),
        ("+86 138-1234-5678", "+86 138-****-5678"),
        ("+86138 1234 5678", "+86138 **** 5678"),
        ("008613812345678", "0086138****5678"),
        ("卡号4111111111111111已绑定", "卡号411111******1111已绑定"),
        ("4111 1111 1111 1111 12/28 123", "4111 11** **** 1111 12/28 123"),
        ("4111 1111 1111 1111 1228 123", "4111 11** **** 1111 1228 123"),
        ("4111 - 1111 - 1111 - 1111", "4111 - 11** - **** - 1111"),
        ("4111 1111 1111 1111 5555 5555 5555 4444", "4111 11** **** 1111 5555 55** **** 4444"),
        ("3782 822463 10005", "3782 82**** *0005"),
        (RESIDENT_ID, "110***********0185"),
        ("110105 19491231 002x", "110*** ******** 002x"),
        ("身份证110105800313018", "身份证110********3018"),
        ("536-22-8174", "***-**-8174"),
        (IBAN, "DE89**************3000"),
        ("PK02ABCD0000004711220815", "PK02****************0815"),
        ("HN79ABCD00000000004711220815", "HN79********************0815"),
        ("to GB82 WEST 1234 5698 7654 32 by Friday", "to GB82 **** **** **** **54 32 by Friday"),
        ("１３８１２３４５６７８", "１３８****５６７８"),
        ("13812345678.0", "138****5678.0"),
        ("1.3812345678E10", "1.38****5678E10"),
    ] {
        assert_eq!(mask_text(text), masked);
    }
}

#[test]
fn look_alikes_pass() {
    assert_clean(&[
        "4111111111111112",
        "110105198003130186",
        "110105198002300189",
        "DE89370400440532013001",
        "666-22-8174 536-00-8174 536-22-0000 936-22-8174",
        "12812345678",
        "17179869184",
        "4507020891404",
        "16:13:40.146  1702  2555 D",
        "0.4111111111111111",
        "13812345678.25",
        "1799874791770",
        "2026-03-12T09:30:00Z",
        "a<visa> <visa>f",
        "41111111-1111-1111-8111-111111111111",
        "978-536-22-8174",
        "+13125551234",
        "9120 4417 4111 1111 1111 1111 8830 7215",
        "138****5678",
    ]);
}

#[test]
fn a_plus_sign_of_a_diff_or_a_url_hides_no_mobile() {
    assert_found(&["@@ -1 +1 @@\n+<mobile>", "?q=li+<mobile>", "?q=4111+1111+1111+1111"]);
}

#[test]
fn a_masked_number_literal_becomes_a_string_and_others_keep_their_spelling() {
    let json = r#"{"a":13812345678, "b":9007199254740993,"c":"[13812345678, 1.50]"}"#;
    assert_eq!(
        scan(json).masked.unwrap(),
        r#"{"a":"138****5678", "b":9007199254740993,"c":"[\"138****5678\", 1.50]"}"#
    );
}

#[test]
fn masked_keys_stay_distinct_and_out_of_paths() {
    let scanned = scan(r#"{"13812345678":{"card":"4111111111111111"},"13899995678":2,"138****5678~2":3}"#);
    assert_eq!(scanned.paths(), ["*", "*.card"]);
    assert_eq!(
        scanned.masked.unwrap(),
        r#"{"138****5678":{"card":"411111******1111"},"138****5678~3":2,"138****5678~2":3}"#
    );
}

#[test]
fn the_list_of_findings_is_capped_and_the_masks_are_not() {
    let scanned = scan(&format!("[{}]", [MOBILE; 150].join(",")));
    assert_eq!(scanned.report.findings.len(), 100);
    assert_eq!(scanned.masked.unwrap().matches("138****5678").count(), 150);
}

#[test]
fn skipped_values_are_not_read_although_masks_before_them_move_them() {
    let json = format!(r#"{{"a":{MOBILE},"id":{MOBILE},"b":{MOBILE}}}"#);
    let id = Document::parse(json.clone()).unwrap().root().get("id").unwrap().span();
    let context = ScanContext { skipped_spans: std::slice::from_ref(&id), ..ScanContext::default() };
    let masked = scan_in(ScanSettings::default(), &context, &json).masked.unwrap();
    assert_eq!(masked, format!(r#"{{"a":"138****5678","id":{MOBILE},"b":"138****5678"}}"#));
}
