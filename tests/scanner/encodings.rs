//! Escapes, base64, binary content and hostile sizes.

use std::sync::mpsc;
use std::time::Duration;

use callward::scan::{BinaryPolicy, Detector, LogMasker, MAX_DEPTH};

use super::*;

#[test]
fn masks_go_back_through_escapes() {
    for (text, masked) in [
        (r"b'\xe5\x8d\xa113812345678'", r"b'\xe5\x8d\xa1138****5678'"),
        (r"'\u53f7\u00313812345678\n'", r"'\u53f7\u003138****5678\n'"),
        ("q=%2B86%20138%201234%205678", "q=%2B86%20138%20****%205678"),
        ("LIKE '%4111111111111111%'", "LIKE '%411111******1111%'"),
        ("138&nbsp;&#49;234&#x20;5678", "138&nbsp;****&#x20;5678"),
        ("13\u{200B}812345678", "13\u{200B}8****5678"),
        ("name\u{0}13812345678\u{0}next", "name\u{0}138****5678\u{0}next"),
    ] {
        assert_eq!(mask_text(text), masked);
    }
}

#[test]
fn masks_go_back_into_base64_as_it_was_written() {
    let wrapped = |text: String| {
        text.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap()).collect::<Vec<_>>().join("\r\n")
    };
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let gbk = |number: &str| [b"\xD0\xD5\xC3\xFB,".repeat(10).as_slice(), number.as_bytes()].concat();
    let styles: [&dyn Fn(&str) -> String; 7] = [
        &|number| base64(number),
        &|number| format!("see https://example.com/files/{}?x=1", base64(format!("to {number}"))),
        &|number| base64(format!("a???>>>{number}?")).replace('+', "-").replace('/', "_").replace('=', ""),
        &|number| wrapped(base64(format!("{}{number} and more text", "x ".repeat(26)))),
        &|number| base64(utf16(&format!("\u{FEFF}手机号{number}"))),
        &|number| base64(gbk(number)),
        &|number| base64(base64(format!(r#"{{"a":"{number}"}}"#))),
    ];
    for style in styles {
        assert_eq!(mask_text(&style(MOBILE)), style("138****5678"));
    }
}

#[test]
fn a_lone_surrogate_is_scanned_through_and_kept() {
    assert_eq!(scan(r#""\ud83d13812345678\udc00""#).masked.unwrap(), r#""\ud83d138****5678\udc00""#);
    assert!(scan(r#""\ud83dabc""#).report.is_clean());
}

#[test]
fn encodings_past_the_depth_limit_cannot_be_scanned() {
    let nested = |depth| quote_string(&(0..depth).fold(format!("call {MOBILE}"), |text, _| base64(text)));
    assert_eq!(scan(&nested(MAX_DEPTH)).kinds(), ["cn_mobile"]);
    let too_deep = scan(&nested(MAX_DEPTH + 1));
    assert!(too_deep.report.unscannable.is_some() && too_deep.masked.is_none());
    assert!(scan(&quote_string(&format!("%{}31", "25".repeat(MAX_DEPTH)))).report.unscannable.is_some());
}

#[test]
fn binary_content_is_classified_by_its_bytes() {
    let png = base64(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01");
    let allow = || ScanSettings { binary: BinaryPolicy::Allow, ..ScanSettings::default() };
    for (json, path) in [
        (format!(r#"[{{"type":"image","data":"{png}"}}]"#), "[0].data"),
        (r#"{"d\u0061ta":"AAAA","Type":"audio"}"#.to_owned(), "data"),
        (format!(r#"{{"uri":"a.txt","mimeType":"text/plain","blob":"{png}"}}"#), "blob"),
        (format!(r#"{{"uri":"a","blob":"{}"}}"#, base64("%PDF-1.4 only ASCII")), "blob"),
        (r#"{"uri":"a","blob":"not base64!"}"#.to_owned(), "blob"),
        (format!(r#"{{"avatar":"data:image/png;base64,{png}"}}"#), "avatar"),
    ] {
        let scanned = scan(&json);
        assert_eq!(scanned.report.unscannable.map(|content| content.path).as_deref(), Some(path), "{json}");
        assert!(scanned.masked.is_none());
        assert!(scan_with(allow(), &json).report.is_clean());
    }
    let text_as_image = |text: &str| format!(r#"{{"type":"image","data":"{}"}}"#, base64(text));
    assert_eq!(scan_with(allow(), &text_as_image(MOBILE)).masked.unwrap(), text_as_image("138****5678"));
    assert_clean(&[
        &text_as_image("<svg/>"),
        &format!(r#"{{"signature":"{png}"}}"#),
        r#"{"blob":"57271fa64b94abfd18e8"}"#,
    ]);
}

/// Quadratic work on any of these would take hours.
#[test]
fn repetitive_input_does_not_hang() {
    let (done, finished) = mpsc::channel();
    std::thread::spawn(move || {
        let all = || ScanSettings { detect: [Detector::DEFAULT, Detector::OPT_IN].concat(), ..ScanSettings::default() };
        let masker = LogMasker::new(|_| [0; 32]);
        let pieces = [
            "password: ",
            "pwd=a&",
            "token ",
            "pin 1",
            "mysql ",
            "x://a:http://a:1/",
            "'token':[",
            "1",
            "1 ",
            "4111-",
            "4111111111111112,",
            "13812345678 ",
            "%25",
            "\\",
            "MTIz/",
            "DE89",
            "\u{200B}1",
            "<td>",
            "eyJ-xoxb-aaaaaaaaaa_",
        ];
        for piece in pieces {
            let text = piece.repeat(100_000 / piece.len()) + " 536228174";
            scan_with(all(), &quote_string(&text));
            masker.mask_text(&text);
        }
        let keys: Vec<_> = (0..5000).map(|n| format!(r#""138{n:04}5678":{n}"#)).collect();
        done.send(scan(&format!("{{{}}}", keys.join(","))).masked.is_some())
    });
    assert_eq!(finished.recv_timeout(Duration::from_secs(300)), Ok(true));
}
