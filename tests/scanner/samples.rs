//! Replies recorded from real servers, over synthetic data.

use super::*;

#[test]
fn every_recorded_reply_gets_its_verdict() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scanner/samples");
    let files: Vec<_> = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() >= 6);
    for file in files {
        let sample = Document::parse(std::fs::read(&file).unwrap()).unwrap();
        let field = |key| sample.root().get(key).unwrap();
        let context = ScanContext { arguments: Some(field("arguments").raw()), ..ScanContext::default() };
        let scanned = scan_in(ScanSettings::default(), &context, field("result").raw_json());
        assert_eq!(scanned.report.findings.is_empty(), field("expect").eq_str("clean"), "{}", file.display());
        let readable = scanned.masked.unwrap().replace("\\u0000", "");
        assert!(!readable.contains(CARD) && !readable.contains("13809139099"), "{}", file.display());
    }
}
