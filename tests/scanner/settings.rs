//! Opt-in detectors, configured patterns, and the `ignore_*` settings.

use callward::scan::Detector;

use super::*;

fn to_strings(entries: &[&str]) -> Vec<String> {
    entries.iter().map(|entry| (*entry).to_owned()).collect()
}

#[test]
fn opt_in_detectors_are_off_until_named() {
    let key = format!("{0}BEGIN {1} KEY{0}\nMIIB\nAAAA\n{0}END {1} KEY{0}", "-----", "PRIVATE");
    let token = ["eyJhbGciOiJub25lIn0", "eyJzdWIiOiJhIn0", "c2ln"].join(".");
    for (detector, text, masked, look_alike) in [
        (Detector::Email, "li.wei%40example.com", "l*****%40example.com".to_owned(), "logo@2x.png"),
        (Detector::HkId, "A123456(3)", "A****56(3)".to_owned(), "A123456(4)"),
        (Detector::TwId, "证A123456789", "证A******789".to_owned(), "A123456788"),
        (Detector::CnPassport, "E12345678", "E*****678".to_owned(), "SE12345678"),
        (
            Detector::Credential,
            &format!("ghp_{}", "a1".repeat(18)),
            "*".repeat(40),
            "risk-assessmentofthewholeportfolio",
        ),
        (Detector::Credential, &token, "*".repeat(token.len()), "eyJhbGciOiJub25lIn0"),
    ] {
        let only = || ScanSettings { detect: vec![detector], ..ScanSettings::default() };
        assert_eq!(mask_text(text), text);
        assert_eq!(mask_text_with(only(), text), masked);
        assert_eq!(scan_with(only(), &quote_string(text)).kinds(), [detector.name()]);
        assert!(
            scan_with(only(), &quote_string(&format!("{look_alike} {MOBILE} {IBAN}"))).report.is_clean(),
            "{look_alike}"
        );
    }
    let masked = mask_text_with(ScanSettings { detect: vec![Detector::Credential], ..ScanSettings::default() }, &key);
    assert!(!masked.contains("MIIB") && !masked.contains("AAAA"), "{masked}");
}

#[test]
fn a_configured_pattern_matches_encoded_text() {
    let settings =
        || ScanSettings { patterns: vec![("staff".into(), r"工号\d{4}".into())], ..ScanSettings::default() };
    let scanned =
        scan_with(settings(), &format!(r#"["\u5de5\u53f71234", "{}", "工号12"]"#, base64("see 工号1234 now")));
    assert_eq!(scanned.kinds(), ["staff", "staff"]);
    assert_eq!(scanned.masked.unwrap(), format!(r#"["******", "{}", "工号12"]"#, base64("see ****** now")));
}

#[test]
fn what_would_still_be_a_finding_when_masked_can_only_be_blocked() {
    let settings = ScanSettings { patterns: vec![("tail".into(), r"\*5678".into())], ..ScanSettings::default() };
    let scanned = scan_with(settings, &quote_string(MOBILE));
    assert_eq!((scanned.kinds(), scanned.masked.as_deref()), (vec!["cn_mobile"], None));
}

#[test]
fn a_path_from_a_finding_exempts_both_copies_of_the_data() {
    let data = format!(r#"{{"rows":[{{"a.b":{MOBILE}}},{{"a.b":{MOBILE}}}],"x_1":{MOBILE}}}"#);
    let json = format!(r#"{{"result":{{"content":[{{"text":{}}}],"structuredContent":{data}}}}}"#, quote_string(&data));
    let left = |paths: &[&str]| {
        scan_with(ScanSettings { ignore_paths: to_strings(paths), ..ScanSettings::default() }, &json).paths().len()
    };
    let all = scan(&json);
    assert_eq!(all.paths()[1], r#"result.content[0].text.rows[1]["a.b"]"#);
    assert_eq!(all.paths()[5], "result.structuredContent.x_1");
    all.paths().into_iter().for_each(|path| assert_eq!(left(&[path]), 4, "{path}"));
    assert_eq!(left(&[r#"rows[*]["a.b"]"#]), 2);
    assert_eq!(left(&["rows", "x_*"]), 0);
    assert_eq!(left(&["row", "result.x_1"]), 6);
}

#[test]
fn ignored_labels_and_values_pass_in_any_spelling() {
    let settings = || ScanSettings {
        ignore_labels: to_strings(&["locker_no"]),
        ignore_values: to_strings(&["+86 138 1234 5678"]),
        ..ScanSettings::default()
    };
    let is_clean = |json: &str| scan_with(settings(), json).report.is_clean();
    assert!(is_clean(&format!(r#"{{"lockerNo":"{RESIDENT_ID}","a":"Locker no. is {VISA}","b":"138-1234-5678"}}"#)));
    assert!(is_clean(&quote_string(&format!("n,LOCKER_NO,m\n1,{VISA},2"))));
    assert!(!is_clean(&format!(r#"{{"blocker_no":"{VISA}"}}"#)));
    assert!(!is_clean("13812345679"));
    let aliased = ScanContext { arguments: Some(br#""card as locker_no""#), ..ScanContext::default() };
    assert!(!scan_in(settings(), &aliased, &format!(r#"{{"locker_no":"{VISA}"}}"#)).report.is_clean());
}

#[test]
fn every_bad_setting_is_named() {
    let settings = ScanSettings {
        patterns: [("ok", "a"), ("open", "("), ("empty", "a*"), ("", "a")]
            .map(|(name, regex)| (name.into(), regex.into()))
            .into(),
        ignore_paths: to_strings(&["a..b", "a[x]", "*", "", "a[0].b"]),
        ignore_labels: to_strings(&["-"]),
        ignore_values: to_strings(&[" "]),
        ..ScanSettings::default()
    };
    let errors = Scanner::new(settings).unwrap_err();
    let locations: Vec<_> = errors.iter().map(|error| format!("{}{}", error.key, error.index)).collect();
    let expected = "patterns1 patterns2 patterns3 ignore_paths0 ignore_paths1 ignore_paths2 ignore_paths3 ignore_labels0 ignore_values0";
    assert_eq!(locations.join(" "), expected);
}
