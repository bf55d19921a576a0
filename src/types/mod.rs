//! The types and helpers that all other modules share. This module does no I/O.

mod decision;
mod error;
mod identity;
mod leaky_bucket;
mod rate;
mod request_id;
mod terminal;

pub use decision::{Decision, Phase};
pub use error::{Check, ErrorDetails, ErrorType, Executed, Malformed, RequestError};
pub use identity::{Caller, Claims, Peer, UserQuota};
pub use leaky_bucket::LeakyBucket;
pub use rate::{ParseRateError, Rate};
pub use request_id::RequestId;
pub use terminal::escape_control_characters;

/// Formats `error` and its chain of sources on one line. A source whose message is already included is skipped.
pub fn format_error_chain(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    for source in std::iter::successors(error.source(), |source| source.source()) {
        let source_message = source.to_string();
        if !message.contains(&source_message) {
            message.extend([": ", &source_message]);
        }
    }
    message
}

/// Returns the cause of `error` on one line, without the lines in which the `regex` crate quotes the pattern.
pub fn format_regex_error(error: &regex::Error) -> String {
    let message = error.to_string();
    let last_line = message.lines().next_back().unwrap_or(&message);
    last_line.trim_start_matches("error: ").to_owned()
}

/// Returns whether `name` matches `pattern`, in which `*` matches any sequence of characters, including the empty one.
pub fn is_glob_match(pattern: &str, name: &str) -> bool {
    let Some((prefix, tail)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = tail.rsplit_once('*').unwrap_or(("", tail));
    let Some(remainder) = name.strip_prefix(prefix) else { return false };
    let Some(mut remainder) = remainder.strip_suffix(suffix) else { return false };
    for literal in middle.split('*') {
        let Some((_, after_literal)) = remainder.split_once(literal) else { return false };
        remainder = after_literal;
    }
    true
}

/// Returns the `candidates` whose edit distance from `name` is at most 2, the most similar first.
pub fn find_similar_names<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    const MAX_EDIT_DISTANCE: usize = 2;
    let character_count = name.chars().count();
    let mut similar_names: Vec<_> = candidates
        .into_iter()
        .filter(|candidate| candidate.chars().count().abs_diff(character_count) <= MAX_EDIT_DISTANCE)
        .map(|candidate| (strsim::osa_distance(name, candidate), candidate))
        .filter(|(distance, _)| *distance <= MAX_EDIT_DISTANCE)
        .collect();
    similar_names.sort_unstable();
    similar_names.into_iter().map(|(_, candidate)| candidate).collect()
}
