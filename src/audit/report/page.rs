//! The data of `templates/audit_report.html`.
//!
//! The template escapes every value for HTML. Strings from a log also pass through `escape_control_characters`, so that a
//! bidirectional formatting character cannot reorder the displayed text.

use std::time::SystemTime;

use askama::Template;
use indicatif::HumanCount;
use url::Url;

use super::statistics::{Breakdown, Statistics, get_qualified_subject};
use super::timeline::{Counts, Timeline};
use super::top_k::TopK;
use crate::audit::entry::Entry;
use crate::audit::format_count;
use crate::audit::verify::Verification;
use crate::types::escape_control_characters;

const MAX_RANKING_ROWS: usize = 10;

#[derive(Template)]
#[template(path = "audit_report.html")]
pub struct Page<'a> {
    verification: &'a Verification,
    time_span: String,
    totals: Vec<(&'static str, HumanCount)>,
    request_chart: Option<Chart>,
    blocked: Section,
    would_block: Section,
    failed: Section,
    findings_and_events: [Ranking; 2],
}

/// The part of the page about one group of requests.
struct Section {
    chart: Option<Chart>,
    rankings: [Ranking; 3],
    request_count: String,
    latest: Vec<RequestRow>,
}

/// A histogram of one count over time.
struct Chart {
    caption: String,
    bars: Vec<Bar>,
    first_time: String,
    last_time: String,
}

/// The most frequent names of a `TopK`.
struct Ranking {
    title: &'static str,
    bars: Vec<Bar>,
    /// The sum of the counts that are not in `bars`.
    other_count: HumanCount,
    max_undercount: HumanCount,
}

struct Bar {
    label: String,
    count: HumanCount,
    /// The length relative to the longest bar.
    percent: u64,
}

struct RequestRow {
    time: String,
    user: String,
    subject: String,
    error_types: String,
    reason: String,
    id: String,
    trace_url: Option<Url>,
}

impl<'a> Page<'a> {
    /// With `jaeger_url`, each listed request links to its trace.
    pub fn new(statistics: &Statistics, verification: &'a Verification, jaeger_url: Option<&Url>) -> Self {
        let Statistics { span, decisions, timeline, blocked, would_block, failed, findings, events } = statistics;
        let mut totals = vec![("requests", HumanCount(decisions.total))];
        for decision in ["allowed", "masked", "blocked", "failed"] {
            totals.push((decision, HumanCount(decisions.get_count(decision))));
        }
        totals.push(("would block", HumanCount(would_block.requests)));
        let blocked_chart = Chart::new("Blocked", timeline, |counts| counts.blocked);
        let would_block_chart = Chart::new("Would block", timeline, |counts| counts.would_block);
        Self {
            verification,
            time_span: match *span {
                Some((first, last)) => format!("{} to {} UTC", format_time(first), format_time(last)),
                None => "No records in the requested time range".to_owned(),
            },
            totals,
            request_chart: Chart::new("Requests", timeline, |counts| counts.requests),
            blocked: Section::new(blocked, blocked_chart, |entry| entry.error_type.to_owned(), jaeger_url),
            would_block: Section::new(would_block, would_block_chart, |entry| entry.would_block.join(", "), jaeger_url),
            failed: Section::new(failed, None, |entry| entry.error_type.to_owned(), jaeger_url),
            findings_and_events: [Ranking::new("Findings by kind", findings), Ranking::new("Events", events)],
        }
    }
}

impl Section {
    fn new(
        breakdown: &Breakdown,
        chart: Option<Chart>,
        get_error_types: fn(&Entry<'_>) -> String,
        jaeger_url: Option<&Url>,
    ) -> Self {
        let mut latest = Vec::new();
        for entry in breakdown.latest() {
            latest.push(RequestRow {
                time: format_time(entry.time),
                user: escape_control_characters(&entry.user),
                subject: escape_control_characters(&get_qualified_subject(&entry)),
                error_types: escape_control_characters(&get_error_types(&entry)),
                reason: escape_control_characters(&entry.reason),
                id: escape_control_characters(entry.request_id),
                trace_url: jaeger_url.and_then(|url| build_trace_url(url, entry.request_id)),
            });
        }
        let rankings = [
            Ranking::new("By reason", &breakdown.reasons),
            Ranking::new("By user", &breakdown.users),
            Ranking::new("By tool", &breakdown.subjects),
        ];
        Self { chart, rankings, request_count: format_count(breakdown.requests, "request"), latest }
    }
}

impl Chart {
    /// Returns `None` if `get_count` is zero for every bucket.
    fn new(title: &str, timeline: &Timeline, get_count: fn(&Counts) -> u64) -> Option<Self> {
        let buckets = timeline.get_buckets();
        let max_count = buckets.iter().map(|(_, counts)| get_count(counts)).max()?;
        if max_count == 0 {
            return None;
        }
        let width = humantime::format_duration(timeline.width());
        let bars = buckets.iter().map(|(start, counts)| Bar::new(format_time(*start), get_count(counts), max_count));
        Some(Self {
            caption: format!("{title} over time. Each bar is {width}; the tallest is {}.", HumanCount(max_count)),
            bars: bars.collect(),
            first_time: format_time(buckets.first()?.0),
            last_time: format_time(buckets.last()?.0),
        })
    }
}

impl Ranking {
    fn new(title: &'static str, names: &TopK) -> Self {
        let mut bars = Vec::new();
        let mut max_count = 1;
        let mut other_count = names.total;
        // The names are sorted by descending count, so the first one sets `max_count`.
        for (name, count) in names.get_most_frequent(MAX_RANKING_ROWS) {
            max_count = count.max(max_count);
            other_count = other_count.saturating_sub(count);
            bars.push(Bar::new(escape_control_characters(name), count, max_count));
        }
        Self { title, bars, other_count: HumanCount(other_count), max_undercount: HumanCount(names.max_undercount) }
    }
}

impl Bar {
    /// `max_count` must not be zero. The length is rounded up, so that a count of 1 is always visible.
    fn new(label: String, count: u64, max_count: u64) -> Self {
        Self { label, count: HumanCount(count), percent: count.saturating_mul(100).div_ceil(max_count) }
    }
}

fn build_trace_url(jaeger_url: &Url, request_id: &str) -> Option<Url> {
    let mut url = jaeger_url.clone();
    url.path_segments_mut().ok()?.pop_if_empty().extend(["trace", request_id]);
    Some(url)
}

/// Formats `time` in UTC, as in `2026-03-01 09:30:00`.
fn format_time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', "")
}
