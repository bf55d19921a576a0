use std::time::Duration;

use callward::audit::TimeRange;
use callward::audit::report::{Options, render_report};
use serde_json::{Value, json};

use crate::helpers::{Process, create_secret, parse_time, write_files};

fn render_page(log: &str, options: &Options) -> String {
    render_report(&write_files(&[log]).paths, &[create_secret()], &[], options).unwrap()
}

fn create_log(records: impl IntoIterator<Item = Value>) -> String {
    let mut process = Process::new(&create_secret());
    records.into_iter().map(|fields| process.write_record(fields)).collect()
}

fn create_blocked_record(user: &str, tool: &str) -> Value {
    json!({"decision": "blocked", "error_type": "forbidden", "server": "bank", "user": user, "tool": tool})
}

/// Returns the text of `page`, with each sequence of tags and white space replaced by one space.
fn extract_text(page: &str) -> String {
    regex::Regex::new(r"(<[^>]*>|\s)+").unwrap().replace_all(page, " ").into_owned()
}

#[track_caller]
fn assert_contains_phrases(page: &str, phrases: &[&str]) {
    let text = extract_text(page.split_once("</style>").unwrap().1);
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no `{phrase}` in: {text}"));
}

#[test]
fn report_counts_each_request_once_by_reason_user_and_tool() {
    let log = create_log([
        json!({"event": "start"}),
        json!({"event": "dispatch", "user": "user-1", "tool": "pay"}),
        json!({"decision": "allowed", "user": "user-3", "tool": "pay", "would_block": ["rate_limit_exceeded"]}),
        json!({"decision": "masked", "findings": [{"kind": "iban", "path": "a"}]}),
        json!({"decision": "failed", "error_type": "timeout"}),
        create_blocked_record("user-1", "pay"),
        create_blocked_record("user-2", "pay"),
        create_blocked_record("user-2", "close"),
        json!({"event": "handshakes_failed", "count": 1200}),
    ]);
    assert_contains_phrases(
        &render_page(&log, &Options::default()),
        &[
            "Intact: 9 records",
            "6 requests 1 allowed 1 masked 3 blocked 1 failed 1 would block",
            "By reason forbidden 3 By user user-2 2 user-1 1 By tool bank: pay 2 bank: close 1",
            "By reason rate_limit_exceeded 1 By user user-3 1",
            "By reason timeout 1",
            "Findings by kind iban 1 Events handshakes_failed 1,200 start 1",
        ],
    );
    let time_range = TimeRange { since: Some(parse_time("2026-03-01T00:00:06Z")), until: None };
    assert_contains_phrases(
        &render_page(&log, &Options { time_range, jaeger: None }),
        &["Intact: 9 records", "2 requests 0 allowed"],
    );
}

#[test]
fn report_shows_a_failed_verification() {
    let log =
        create_log([json!({"event": "start"}), create_blocked_record("user-1", "pay")]).replace("user-1", "user-2");
    assert_contains_phrases(&render_page(&log, &Options::default()), &["NOT INTACT", ":2: problem: record 2"]);
}

#[test]
fn requests_link_to_their_traces() {
    let log = create_log([json!({"decision": "blocked", "request_id": "6f1c0e0b8f0a4c1d9b7e2a5d3c4f8e90"})]);
    let options = Options { jaeger: "https://traces.example.com/jaeger/".parse().ok(), ..Options::default() };
    let link = r#"href="https://traces.example.com/jaeger/trace/6f1c0e0b8f0a4c1d9b7e2a5d3c4f8e90""#;
    assert!(render_page(&log, &options).contains(link));
    let offline = render_page(&log, &Options::default());
    assert!(["href", "src=", "url(", "<script"].iter().all(|outside| !offline.contains(outside)), "{offline}");
}

#[test]
fn report_escapes_every_field() {
    let text = "'><script>x</script>&amp;\u{202e}";
    let with = |key: &str, value: &str| {
        let fields = ["request_id", "server", "method", "tool", "user", "error_type", "reason"];
        let mut record: Value = fields.into_iter().map(|field| (field, text)).collect();
        (record["would_block"], record["findings"]) = (json!([text]), json!([{"kind": text}]));
        (record["user"], record[key]) = (json!(format!("\"{text}")), json!(value));
        record
    };
    let log = create_log([with("decision", "blocked"), with("decision", "failed"), with("event", text)]);
    let edited = log.replacen(r#""chain":""#, &format!(r#""chain":"{text}"#), 1);
    let options = Options { jaeger: "http://localhost:16686".parse().ok(), ..Options::default() };
    let page = render_page(&(log + &edited), &options);
    assert!(page.contains("&#34;&#39;&#62;&#60;script&#62;x&#60;/script&#62;&#38;amp;"), "{page}");
    assert!(["<script", "'>", "&amp;", "\u{202e}"].iter().all(|raw| !page.contains(raw)), "{page}");
}

#[test]
fn report_size_is_bounded_and_frequent_names_are_kept() {
    let tool = |index: usize| if index.is_multiple_of(10) { "pay".to_owned() } else { format!("guess-{index}") };
    let page = render_page(
        &create_log((0..10_000).map(|index| create_blocked_record("user-1", &tool(index)))),
        &Options::default(),
    );
    assert_contains_phrases(
        &page,
        &["By user user-1 10,000", "By tool bank: pay 1,000", "too low", "The latest 50 of 10,000"],
    );
    assert!(page.len() < 50_000, "{}", page.len());
}

#[test]
fn merged_chart_buckets_count_every_request() {
    let mut process = Process::new(&create_secret());
    let mut log = String::new();
    for _ in 0..200 {
        log += &process.write_record(create_blocked_record("user-1", "pay"));
        process.now += Duration::from_hours(1);
    }
    let page = render_page(&log, &Options::default());
    assert_contains_phrases(&page, &["Blocked over time. Each bar is 3h; the tallest is 3."]);
    let section = page.split_once(r#"<section class="blocked">"#).unwrap().1;
    let bar = regex::Regex::new(r#"title="[^"]*: (\d+)""#).unwrap();
    assert_eq!(bar.captures_iter(section).map(|found| found[1].parse::<u64>().unwrap()).sum::<u64>(), 200);
}
