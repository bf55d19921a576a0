//! Caller-controlled text in the only form that a record accepts.

use std::borrow::Cow;

use crate::scan::{LogMasker, RedactionRules};
use crate::scan::{mask_and_truncate, truncate_masked};

/// Text that is masked and truncated. Only a [`Redactor`] constructs one from a caller's text.
#[derive(Clone)]
pub struct Redacted<'a>(Cow<'a, str>);

impl Redacted<'_> {
    /// A constant of the program needs no masking.
    pub fn from_static(text: &'static str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn into_string(self) -> String {
        self.0.into_owned()
    }

    pub fn into_owned(self) -> Redacted<'static> {
        Redacted(self.into_string().into())
    }
}

/// Masks text with the built-in detectors and, once the request's server is known, with its policy's `rules`.
#[derive(Clone, Copy)]
pub struct Redactor<'a> {
    pub masker: &'a LogMasker,
    pub rules: &'a RedactionRules,
}

impl Redactor<'_> {
    pub fn redact_text<'t>(self, text: &'t str) -> Redacted<'t> {
        Redacted(truncate_masked(text, |text| self.masker.redact_text(text, self.rules)))
    }

    /// If a policy's pattern masks a part of `name`, the digest of the whole name is appended. `audit search` does not
    /// know the patterns, and finds the name by that digest.
    pub fn redact_name<'t>(self, name: &'t str) -> Redacted<'t> {
        let redacted = self.redact_text(name);
        if redacted.as_str() == name || redacted.as_str() == mask_and_truncate(self.masker, name) {
            return redacted;
        }
        match self.masker.get_search_tags(name).pop() {
            Some(digest) if !redacted.as_str().ends_with(&digest) => {
                Redacted(format!("{} {digest}", redacted.0).into())
            }
            _ => redacted,
        }
    }

    /// Leaves only the digest of `text`.
    pub fn hide_text(self, text: &str) -> Redacted<'static> {
        Redacted(self.masker.hide_text(text).into())
    }

    /// Whether any part of `text` would be masked.
    pub fn is_sensitive(self, text: &str) -> bool {
        matches!(self.masker.redact_text(text, self.rules), Cow::Owned(_))
    }
}
