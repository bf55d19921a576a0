//! The audit log: one [`Record`] per request, the writer and its chain, and the commands that read a log.

pub mod chain;
mod duplicates;
mod entry;
mod error;
mod fields;
mod input;
mod record;
mod recorder;
pub mod report;
pub mod search;
mod time_range;
pub mod verify;
pub mod writer;

pub use error::Error;
pub use fields::Fields;
pub use record::Record;
pub use recorder::{Recorder, create_log_masker};
pub use time_range::TimeRange;

/// Formats `count` and `noun`, as in `1 record` or `12,345 records`.
fn format_count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}
