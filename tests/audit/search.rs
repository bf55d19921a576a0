use std::time::{Duration, SystemTime};

use callward::audit::TimeRange;
use callward::audit::create_log_masker;
use callward::audit::search::{Format, Query, search_logs};
use callward::protocol::json::Document;
use clap::Parser;
use serde_json::json;

use crate::helpers::{Process, create_other_secret, create_secret, parse_time, write_files};

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    query: Query,
}

fn run_search(log: &str, options: &[&str], format: Format) -> String {
    let Options { query } = Options::try_parse_from([&["search"], options].concat()).unwrap();
    let mut out = Vec::new();
    search_logs(&write_files(&[log]).paths, &[create_secret(), create_other_secret()], &query, format, &mut out)
        .unwrap();
    String::from_utf8(out).unwrap()
}

/// Asserts that the search prints exactly the lines whose indexes are in `expected`.
#[track_caller]
fn assert_search_matches(lines: &[String], options: &[&str], expected: &[usize]) {
    let expected: String = expected.iter().map(|index| &*lines[*index]).collect();
    assert_eq!(run_search(&lines.concat(), options, Format::JsonLines), expected);
}

#[test]
fn search_requires_every_condition() {
    let id = "6f1c0e0b8f0a4c1d9b7e2a5d3c4f8e90";
    let mut process = Process::new(&create_secret());
    let lines = [
        json!({"event": "start"}),
        json!({"event": "dispatch", "request_id": id, "user": "user-1", "tool": "pay"}),
        json!({"decision": "allowed", "request_id": id, "user": "user-1", "tool": "pay", "server": "bank"}),
        json!({"decision": "blocked", "user": "user-10", "tool": "pay", "arguments": {"user": "user-1"}}),
        json!({"decision": "failed", "user": "user-1", "resource": "file:///a", "would_block": ["forbidden"]}),
    ]
    .map(|fields| process.write_record(fields));
    assert_search_matches(&lines, &[], &[0, 1, 2, 3, 4]);
    assert_search_matches(&lines, &["--request-id", id], &[1, 2]);
    assert_search_matches(&lines, &["--request-id", "6F1C0E0B-8F0A-4C1D-9B7E-2A5D3C4F8E90"], &[1, 2]);
    assert_search_matches(&lines, &["--user", "user-1"], &[1, 2, 4]);
    assert_search_matches(&lines, &["--tool", "pay", "--decision", "blocked,failed"], &[3]);
    assert_search_matches(&lines, &["--tool", "file:///a"], &[4]);
    assert_search_matches(&lines, &["--server", "bank"], &[2]);
    assert_search_matches(&lines, &["--would-block"], &[4]);
    assert_search_matches(&lines, &["--since", "2026-03-01T00:00:01Z", "--until", "2026-03-01T00:00:03Z"], &[1, 2]);
    assert!(Options::try_parse_from(["search", "--request-id", "6f1c"]).is_err());
}

#[test]
fn masked_names_match_their_plaintext() {
    let mut process = Process::new(&create_secret());
    let lines =
        [(create_secret(), "13800138000"), (create_other_secret(), "13800138000"), (create_secret(), "13900139111")]
            .map(|(secret, name)| create_log_masker(&secret).mask_text(name).into_owned())
            .map(|masked| process.write_record(json!({"user": masked, "tool": masked})));
    assert!(!lines.concat().contains("13800138000"));
    assert_search_matches(&lines, &["--user", "13800138000"], &[0, 1]);
    assert_search_matches(&lines, &["--tool", "13800138000"], &[0, 1]);
}

#[test]
fn tool_masked_by_a_policy_pattern_matches_by_its_digest() {
    let mut process = Process::new(&create_secret());
    let names =
        [(create_secret(), "crm://cust-7"), (create_other_secret(), "crm://cust-7"), (create_secret(), "crm://cust-8")];
    let lines = names.map(|(secret, name)| {
        let digest = create_log_masker(&secret).get_search_tags(name).pop().unwrap();
        process.write_record(json!({"resource": format!("crm://*** {digest}")}))
    });
    assert_search_matches(&lines, &["--tool", "crm://cust-7"], &[0, 1]);
    assert_search_matches(&lines, &["--tool", "crm://cust-9"], &[]);
}

#[test]
fn masked_value_matches_in_any_format_and_under_a_previous_secret() {
    let mut process = Process::new(&create_secret());
    let lines = [
        (create_secret(), json!({"card": "4111111111111111"})),
        (create_other_secret(), json!({"note": "refund to 4111 1111 1111 1111, please"})),
        // This card has the same masked form, and a different digest.
        (create_secret(), json!({"card": "4111110000021111"})),
        (create_secret(), json!({"customer": "cust-7"})),
    ]
    .map(|(secret, arguments)| {
        let (arguments, mut masked) = (Document::parse(arguments.to_string()).unwrap(), Vec::new());
        create_log_masker(&secret).redact_arguments(
            arguments.root(),
            &callward::scan::RedactionRules::new(["customer"], None),
            8192,
            &mut masked,
        );
        process.write_members(&format!(r#""arguments":{}"#, String::from_utf8(masked).unwrap()))
    });
    assert!(["4111111111111111", "1111 1111", "cust-7"].iter().all(|value| !lines.concat().contains(value)));
    for spelling in ["4111111111111111", "4111-1111-1111-1111", " ４１１１１１１１１１１１１１１１ "] {
        assert_search_matches(&lines, &["--value", spelling], &[0, 1]);
    }
    assert_search_matches(&lines, &["--value", "cust-7"], &[3]);
}

#[test]
fn plaintext_value_matches_whole_words_in_caller_fields_only() {
    let mut process = Process::new(&create_secret());
    let lines = [
        r#""arguments":{"account":"acct-1"}"#,
        r#""arguments":{"account":"acct-10","amount":2}"#,
        r#""arguments":{"notes":["see\nACCT-1, \u5ba2\u6237\u7532"]}"#,
        r#""resource":"bank://acct-1/statement","arguments":{"name":"给客户甲转账"}"#,
        r#""arguments":{"***":"acct-1","***":0}"#,
    ]
    .map(|members| process.write_members(members));
    assert_search_matches(&lines, &["--value", "acct-1"], &[0, 2, 3, 4]);
    assert_search_matches(&lines, &["--value", "客户甲"], &[2, 3]);
    assert_search_matches(&lines, &["--value", "2"], &[1]);
    assert_search_matches(&lines, &["--value", "3"], &[]);
    assert_search_matches(&lines, &["--value", "acct.1"], &[]);
}

#[test]
fn time_options_accept_a_date_a_time_or_a_duration() {
    for (input, expected) in [
        ("2026-03-01", "2026-03-01T00:00:00Z"),
        ("2026-03-01 09:30", "2026-03-01T09:30:00Z"),
        ("2026-03-01t09:30:15.250z", "2026-03-01T09:30:15.250Z"),
        ("2026-03-01T09:30:00+08:00", "2026-03-01T01:30:00Z"),
        ("2026-03-01T09:30-0530", "2026-03-01T15:00:00Z"),
    ] {
        assert_eq!(TimeRange::parse_time(input), Ok(parse_time(expected)), "{input}");
    }
    for invalid in ["01/03/2026", "2026-02-30", "2026-03-01T09:30+25:00", "24", "yesterday", ""] {
        assert!(TimeRange::parse_time(invalid).is_err(), "{invalid}");
    }
    let (before, week_ago, after) = (SystemTime::now(), TimeRange::parse_time("7d").unwrap(), SystemTime::now());
    assert!((before..=after).contains(&(week_ago + Duration::from_hours(7 * 24))));
}

#[test]
fn listing_escapes_control_characters() {
    let escape_sequences = "a\u{1b}]0;title\u{7}\nb\u{202e}";
    let fields = json!({"decision": "blocked", "user": escape_sequences, "tool": escape_sequences, "reason": escape_sequences, "arguments": [escape_sequences]});
    let listing = run_search(&Process::new(&create_secret()).write_record(fields), &[], Format::Listing);
    assert_eq!(listing.lines().count(), 3, "{listing}");
    assert!(listing.contains("blocked") && listing.contains(r"a\u{1b}]0;title"), "{listing}");
    assert!(!listing.contains("\u{1b}]") && !listing.contains(['\u{7}', '\u{202e}']), "{listing}");
}

#[test]
fn unreadable_lines_produce_a_warning_or_an_error() {
    let run = |log: &[u8]| {
        search_logs(&write_files(&[log]).paths, &[], &Query::default(), Format::JsonLines, &mut Vec::new())
    };
    let log = Process::new(&create_secret()).write_call() + "INFO listening\n{\"v\":1,";
    let outcome = run(log.as_bytes()).unwrap();
    assert_eq!(outcome.match_count, 1);
    assert!(outcome.warnings[0].contains(":2: skipped 2 unreadable lines"), "{outcome:?}");
    assert!(run(b"\x1f\x8b\x08\x00").unwrap_err().to_string().contains("zcat"));
}

#[test]
fn value_search_fails_without_the_secret_of_the_log() {
    let mut process = Process::new(&create_other_secret());
    let logs = write_files(&[process.write_run(1).concat(), process.write_reopen() + &process.write_call()]);
    for path in logs.paths.chunks(1) {
        let outcome = |options: [&str; 2], secrets: &[_]| {
            let Options { query } = Options::try_parse_from([&["search"][..], &options].concat()).unwrap();
            search_logs(path, secrets, &query, Format::JsonLines, &mut Vec::new()).map_err(|error| error.to_string())
        };
        assert!(outcome(["--value", "13800138000"], &[create_secret()]).unwrap_err().contains("previous_secret_files"));
        assert!(outcome(["--value", "13800138000"], &[create_secret(), create_other_secret()]).is_ok());
        assert!(outcome(["--decision", "blocked"], &[create_secret()]).is_ok());
    }
}
