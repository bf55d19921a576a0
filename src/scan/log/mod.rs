//! Redacts what is written to logs. Masking too much is harmless there, so no label suppresses a finding.

mod arguments;
mod pem;
mod rules;
mod secrets;
mod structure;
mod text;
pub mod truncate;

use std::borrow::Cow;

use super::Scanner;
use crate::protocol::json::Node;
pub use pem::PemBodyFilter;
pub use rules::RedactionRules;
use secrets::SecretMatcher;
use text::{MaskedText, collect_values, mask_text};

/// The replacement for a value that is hidden whole.
const HIDDEN: &str = "***";
/// The maximum number of digests after one string.
const MAX_TAGS: usize = 64;
/// The number of digest bytes in a tag.
const TAG_DIGEST_BYTES: usize = 6;
/// The length of a tag in a log: a space, `#`, and two letters for each digest byte.
const TAG_BYTES: usize = 2 + 2 * TAG_DIGEST_BYTES;

type KeyedDigest = dyn Fn(&[u8]) -> [u8; 32] + Send + Sync;

/// Masks log text. Each masked value leaves a tag such as `#kfbpadoemcig` at the end of its string, for searching.
pub struct LogMasker {
    keyed_digest: Box<KeyedDigest>,
}

impl LogMasker {
    /// Creates a masker that derives its tags from `keyed_digest`.
    pub fn new(keyed_digest: impl Fn(&[u8]) -> [u8; 32] + Send + Sync + 'static) -> Self {
        // Compiles the expressions now, so that the first request does not wait for them.
        SecretMatcher::get();
        Self { keyed_digest: Box::new(keyed_digest) }
    }

    /// Masks the personal numbers and secrets in `text`.
    #[inline]
    pub fn mask_text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.append_tags(text, mask_text(text, None))
    }

    /// Masks `text` as [`LogMasker::mask_text`] does, and also the matches of the patterns in `rules`.
    #[inline]
    pub fn redact_text<'a>(&self, text: &'a str, rules: &RedactionRules) -> Cow<'a, str> {
        self.append_tags(text, mask_text(text, Some(rules)))
    }

    /// Appends `arguments` to `out`, redacted under `rules`, as one line of JSON of about `max_bytes` at most.
    pub fn redact_arguments(&self, arguments: Node<'_>, rules: &RedactionRules, max_bytes: usize, out: &mut Vec<u8>) {
        arguments::write_arguments(self, arguments, rules, max_bytes, out);
    }

    /// Returns the replacement for `text` as a value that a `log` entry hides: `***` and its digests.
    pub fn hide_text(&self, text: &str) -> String {
        HIDDEN.to_owned() + &self.format_tags(&collect_values(text, None))
    }

    /// Returns the tags that `value`, in any spelling, leaves in a log where it was masked.
    pub fn get_search_tags(&self, value: &str) -> Vec<String> {
        collect_values(value, None).iter().map(|value| self.format_tag(value)).collect()
    }

    #[inline]
    fn append_tags<'a>(&self, original: &'a str, masked: Option<MaskedText>) -> Cow<'a, str> {
        match masked {
            Some(masked) => Cow::Owned(masked.text + &self.format_tags(&masked.values)),
            None => Cow::Borrowed(original),
        }
    }

    /// Encodes the digest of `value` in the letters `a` to `p`, so that no tag looks like a number.
    fn format_tag(&self, value: &[u8]) -> String {
        let mut tag = String::from("#");
        for byte in (self.keyed_digest)(value).into_iter().take(TAG_DIGEST_BYTES) {
            tag.push(char::from(b'a' + (byte >> 4)));
            tag.push(char::from(b'a' + (byte & 0x0F)));
        }
        tag
    }

    fn format_tags(&self, values: &[Vec<u8>]) -> String {
        let mut tags = String::new();
        for value in values.iter().take(MAX_TAGS) {
            tags.push(' ');
            tags.push_str(&self.format_tag(value));
        }
        tags
    }
}

/// Returns whether a log would mask any part of `text` under the patterns of `scanner`.
pub(super) fn is_sensitive(text: &str, scanner: &Scanner) -> bool {
    text::mask_with_patterns(text, &scanner.patterns, None).is_some()
}
