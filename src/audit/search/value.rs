//! Finds a value in a record, either by the digest that masking appended or as plain text.

use aho_corasick::AhoCorasick;
use regex::bytes::Regex;

use crate::audit::Error;
use crate::protocol::json::{Document, Node};
use crate::scan::LogMasker;

/// The fields that can contain a caller's input. In other fields, `42` would match a `seq` or a duration.
const CALLER_FIELDS: [&str; 7] = ["arguments", "resource", "tool", "prompt", "user", "idempotency_key", "reason"];

pub struct ValueFinder {
    digests: AhoCorasick,
    /// Matches the value at any position. It is a fast prefilter for `whole_word`.
    substring: Regex,
    /// Matches the value unless it is part of a longer word or number: `acct-1` does not match `acct-10`.
    whole_word: Regex,
}

impl ValueFinder {
    pub fn new(value: &str, maskers: &[LogMasker]) -> Result<Self, Error> {
        let value = value.trim();
        if value.is_empty() {
            return Err(Error::EmptyValue);
        }
        let is_word_character = |character: char| character.is_ascii_alphanumeric();
        let before = if value.starts_with(is_word_character) { "(?:^|[^0-9A-Za-z])" } else { "" };
        let after = if value.ends_with(is_word_character) { "(?:$|[^0-9A-Za-z])" } else { "" };
        let literal = format!("(?i:{})", regex::escape(value));
        // The patterns are literals, so only a size limit can make their compilation fail.
        let too_long = || Error::ValueTooLong { byte_count: value.len() };
        let digests = maskers.iter().flat_map(|masker| masker.get_search_tags(value));
        Ok(Self {
            digests: AhoCorasick::new(digests).map_err(|_| too_long())?,
            substring: Regex::new(&literal).map_err(|_| too_long())?,
            whole_word: Regex::new(&format!("{before}{literal}{after}")).map_err(|_| too_long())?,
        })
    }

    pub fn matches_line(&self, line: &[u8]) -> bool {
        // A line with JSON escapes can contain the value in another byte sequence.
        let may_contain_plaintext = || self.substring.is_match(line) || memchr::memchr(b'\\', line).is_some();
        self.digests.is_match(line) || may_contain_plaintext() && self.matches_plaintext(line)
    }

    fn matches_plaintext(&self, line: &[u8]) -> bool {
        match Document::parse(line.to_vec()) {
            Ok(record) => {
                CALLER_FIELDS.iter().filter_map(|key| record.root().get(key)).any(|node| self.matches_node(node))
            }
            // The strict parser rejects duplicate keys. The whole line is then searched, so that no match is missed.
            Err(_) => self.whole_word.is_match(line),
        }
    }

    fn matches_node(&self, node: Node<'_>) -> bool {
        let text = node.as_str_or_number();
        text.is_some_and(|text| self.whole_word.is_match(text.as_bytes()))
            || node.elements().any(|item| self.matches_node(item))
            || node.members().any(|(key, value)| self.matches_node(key) || self.matches_node(value))
    }
}
