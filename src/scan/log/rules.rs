//! The part of log redaction that a policy configures.

use std::collections::HashSet;

use super::secrets::is_secret_name;
use crate::scan::Scanner;
use crate::scan::detectors::patterns::Pattern;

/// The `log` entries and the patterns of one rule, or of all rules of a policy.
#[derive(Clone, Debug, Default)]
pub struct RedactionRules {
    /// The `log` entries other than `*`, in lower case.
    hidden_paths: HashSet<String>,
    /// The length in bytes of the longest entry of `hidden_paths`.
    max_path_bytes: usize,
    /// Whether a `log` entry is `*`.
    pub(super) hides_all: bool,
    /// Distinct patterns. They share their compiled expressions with the scanners that they came from.
    pub(super) patterns: Vec<Pattern>,
}

impl RedactionRules {
    /// Combines `hidden_arguments`, which are `log` entries, with the patterns and opt-in detectors of `scanners`.
    pub fn new<'a>(
        hidden_arguments: impl IntoIterator<Item = &'a str>,
        scanners: impl IntoIterator<Item = &'a Scanner>,
    ) -> Self {
        let mut rules = Self::default();
        for entry in hidden_arguments {
            if entry == "*" {
                rules.hides_all = true;
            } else {
                let path = normalize_entry(entry);
                rules.max_path_bytes = rules.max_path_bytes.max(path.len());
                rules.hidden_paths.insert(path);
            }
        }
        let mut seen_patterns = HashSet::new();
        for scanner in scanners {
            for pattern in &scanner.patterns {
                if seen_patterns.insert(pattern.source()) {
                    rules.patterns.push(pattern.clone());
                }
            }
        }
        rules
    }

    /// Returns whether a `log` entry or a secret key name hides the whole value of the top-level argument `name`.
    pub fn hides_argument(&self, name: &str) -> bool {
        self.hides_path(&name.to_lowercase()) || is_secret_name(name)
    }

    /// Returns whether there is a `log` entry other than `*`.
    pub(super) fn has_hidden_paths(&self) -> bool {
        !self.hidden_paths.is_empty()
    }

    /// Returns whether `path`, a list of lower-case keys joined by dots, ends in a `log` entry.
    pub(super) fn hides_path(&self, path: &str) -> bool {
        if self.hides_all || path.len() <= self.max_path_bytes && self.hidden_paths.contains(path) {
            return true;
        }
        for (dot_offset, _) in path.rmatch_indices('.') {
            let (_, suffix) = path.split_at(dot_offset + 1);
            if suffix.len() > self.max_path_bytes {
                break;
            }
            if self.hidden_paths.contains(suffix) {
                return true;
            }
        }
        false
    }
}

/// Converts a `log` entry to the form of [`RedactionRules::hides_path`].
///
/// Paths pass through arrays without an index, so an entry that is written as in `ignore_paths`, such as
/// `$.items[*].note` or `card.*`, would otherwise match nothing.
fn normalize_entry(entry: &str) -> String {
    let entry = entry.strip_prefix("$.").unwrap_or(entry);
    entry.replace("[*]", "").trim_end_matches(".*").to_lowercase()
}
