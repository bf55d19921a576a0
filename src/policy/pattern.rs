//! Wildcard patterns, and the lookup of the one rule that applies to a name.

use std::collections::HashMap;
use std::sync::Arc;

use super::Rule;
use crate::types::is_glob_match;

/// A name in which `*` matches any sequence of characters, including the empty one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pattern(String);

/// The text before the first `*` of a pattern and after its last `*`.
struct WildcardSegments<'a> {
    prefix: &'a str,
    suffix: &'a str,
}

impl Pattern {
    pub fn new(source: &str) -> Self {
        Self(source.to_owned())
    }

    /// Returns whether any of `patterns` matches any of `names`.
    pub fn matches_any(patterns: &[Self], names: &[String]) -> bool {
        patterns.iter().any(|pattern| names.iter().any(|name| pattern.matches(name)))
    }

    pub fn matches(&self, name: &str) -> bool {
        is_glob_match(&self.0, name)
    }

    /// Returns `None` if the pattern has no `*`.
    fn split_at_wildcards(&self) -> Option<WildcardSegments<'_>> {
        let (prefix, _) = self.0.split_once('*')?;
        let (_, suffix) = self.0.rsplit_once('*')?;
        Some(WildcardSegments { prefix, suffix })
    }

    fn character_count(&self) -> usize {
        self.0.chars().count()
    }

    /// Returns whether some name matches both wildcard patterns. Only prefixes and suffixes can conflict, because a
    /// name can contain both middle segments, one after the other.
    fn overlaps_with(&self, other: &Self) -> bool {
        let (Some(left), Some(right)) = (self.split_at_wildcards(), other.split_at_wildcards()) else { return false };
        (left.prefix.starts_with(right.prefix) || right.prefix.starts_with(left.prefix))
            && (left.suffix.ends_with(right.suffix) || right.suffix.ends_with(left.suffix))
    }
}

/// The rules for tools, for resources or for prompts. An exact name takes precedence, then the longest pattern.
#[derive(Default)]
pub struct RuleSet {
    exact: HashMap<String, Arc<Rule>>,
    /// Sorted by character count, longest first.
    patterns: Vec<(Pattern, Arc<Rule>)>,
}

impl RuleSet {
    /// Adds `rule` under `name`, which may be a pattern. The error is the name of an existing rule that matches some
    /// of the same names with equal precedence.
    pub fn add(&mut self, name: &str, rule: Arc<Rule>) -> Result<(), Arc<str>> {
        if !name.contains('*') {
            return match self.exact.insert(name.to_owned(), rule) {
                Some(conflicting_rule) => Err(conflicting_rule.name.clone()),
                None => Ok(()),
            };
        }
        let pattern = Pattern::new(name);
        let character_count = pattern.character_count();
        let index = self.patterns.partition_point(|(other, _)| other.character_count() > character_count);
        for (other_pattern, other_rule) in self.patterns.iter().skip(index) {
            if other_pattern.character_count() < character_count {
                break;
            }
            if other_pattern.overlaps_with(&pattern) {
                return Err(other_rule.name.clone());
            }
        }
        self.patterns.insert(index, (pattern, rule));
        Ok(())
    }

    /// Returns the rule with the highest precedence that matches `name`.
    pub fn find_rule(&self, name: &str) -> Option<&Arc<Rule>> {
        if let Some(rule) = self.exact.get(name) {
            return Some(rule);
        }
        self.patterns.iter().find(|(pattern, _)| pattern.matches(name)).map(|(_, rule)| rule)
    }

    pub fn exact_names(&self) -> impl Iterator<Item = &str> {
        self.exact.keys().map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.exact.values().chain(self.patterns.iter().map(|(_, rule)| rule))
    }
}
