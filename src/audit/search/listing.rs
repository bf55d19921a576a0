//! Formats a record for a terminal.

use anstyle::{AnsiColor, Style};

use crate::audit::entry::Entry;
use crate::protocol::json::Document;
use crate::types::escape_control_characters;

/// The fields that are shown below the first line, if the record has them.
const DETAIL_FIELDS: [&str; 10] = [
    "request_id",
    "error_type",
    "would_block",
    "reason",
    "executed",
    "arguments",
    "findings",
    "count",
    "version",
    "policies",
];

pub fn format_record(entry: &Entry<'_>, line: &[u8]) -> String {
    let outcome = if entry.event.is_empty() { entry.decision } else { entry.event };
    let style = get_outcome_style(outcome);
    let time = humantime::format_rfc3339_millis(entry.time);
    let mut text = format!("{time}  {style}{:<8}{style:#}", escape_control_characters(outcome));
    for name in [&*entry.user, &entry.server, entry.subject()] {
        if !name.is_empty() {
            text += &format!("  {}", escape_control_characters(name));
        }
    }
    // The strict parser rejects duplicate keys, which masking can produce. Such a record is shown unparsed.
    let Ok(record) = Document::parse(line.to_vec()) else {
        return text + &format_field("record", &String::from_utf8_lossy(line));
    };
    for key in DETAIL_FIELDS {
        if let Some(value) = record.root().get(key) {
            text += &format_field(key, &value.to_text());
        }
    }
    text
}

fn format_field(key: &str, value: &str) -> String {
    let style = Style::new().dimmed();
    format!("\n    {style}{key:<12}{style:#}{}", escape_control_characters(value))
}

fn get_outcome_style(outcome: &str) -> Style {
    match outcome {
        "allowed" => AnsiColor::Green.on_default(),
        "masked" => AnsiColor::Cyan.on_default(),
        "blocked" => AnsiColor::Red.on_default().bold(),
        "failed" => AnsiColor::Yellow.on_default(),
        _ => Style::new(),
    }
}
