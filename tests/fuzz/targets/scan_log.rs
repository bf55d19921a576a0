//! Logged arguments are one line of valid JSON of bounded size, and no log text holds a planted number.
#![no_main]

use std::sync::LazyLock;

use callward::crypto::sha256;
use callward::protocol::json::Document;
use callward::scan::LogMasker;
use callward_fuzz::input::{PLANTED, document, expand, has_planted};

/// Room for the value that crosses the limit, and for closing what is open at the greatest depth.
const OVERRUN_BYTES: usize = 4096;

static MASKER: LazyLock<LogMasker> = LazyLock::new(|| LogMasker::new(sha256));

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&limit, data)) = data.split_first() else { return };
    let (limit, text) = (usize::from(limit) * 8, expand(data));
    let is_planted = !has_planted(data, &text);
    let text = text.replacen('@', &format!("_{PLANTED}"), 1);
    assert!(!is_planted || !MASKER.mask_text(&text).contains(PLANTED), "{text:?}");

    let mut line = Vec::new();
    MASKER.redact_arguments(
        document(&text).root(),
        &callward::scan::RedactionRules::new(["a.b"], None),
        limit,
        &mut line,
    );
    let line = String::from_utf8(line).unwrap();
    assert!(line.len() <= limit + OVERRUN_BYTES && !line.contains(['\n', '\r']), "{line}");
    assert!(!is_planted || !line.contains(PLANTED), "{line}");
    assert!(Document::parse(line.clone()).is_ok(), "{line}");
});
