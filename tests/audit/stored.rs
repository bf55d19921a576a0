//! Logs are kept for years. If a test here fails, fix the code: `version-1.jsonl` is never written again.

use std::path::PathBuf;

use aws_lc_rs::{hkdf, hmac};
use callward::audit::search::{Format, Query, search_logs};
use callward::audit::verify::verify;
use callward::crypto::Secret;

const SECRET: &[u8] = b"a throwaway secret that only these tests use";
const LOG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/audit/version-1.jsonl");

#[test]
fn a_version_1_log_still_verifies() {
    let verification = verify(&[PathBuf::from(LOG)], &[Secret::new(SECRET).unwrap()], &[]).unwrap();
    assert!(verification.is_intact() && verification.records == 5 && verification.notes.is_empty(), "{verification}");
}

#[test]
fn masked_values_in_a_version_1_log_still_match() {
    let by_value = Query { value: Some("13800138000".into()), ..Query::default() };
    let by_user = Query { user: Some("13900139000".into()), ..Query::default() };
    for query in [by_value, by_user] {
        let secrets = [Secret::new(SECRET).unwrap()];
        let found = search_logs(&[PathBuf::from(LOG)], &secrets, &query, Format::JsonLines, &mut Vec::new()).unwrap();
        assert_eq!(found.match_count, 1);
    }
}

/// Computes the MACs from the formula in `docs/auditing.md`, without callward's code.
#[test]
fn version_1_macs_follow_the_documented_formula() {
    let master = hkdf::Salt::new(hkdf::HKDF_SHA256, b"callward 1").extract(SECRET);
    let key = hmac::Key::from(master.expand(&[b"audit chain"], hmac::HMAC_SHA256).unwrap());
    let with_length = |part: &[u8]| [&(part.len() as u32).to_be_bytes(), part].concat();
    let mut previous = vec![0; 32];
    for line in std::fs::read_to_string(LOG).unwrap().lines() {
        let (signed, end) = line.rsplit_once(r#","mac":""#).unwrap();
        previous = hmac::sign(&key, &[with_length(&previous), with_length(signed.as_bytes())].concat()).as_ref().into();
        assert_eq!(end, hex::encode(&previous) + r#""}"#);
    }
}
