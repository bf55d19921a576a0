//! Decides from the labels and columns around a candidate whether it is a finding.

mod adjacent_labels;
mod classifier;
mod clause;
mod column_stats;
mod findings;
mod label;
mod label_cache;
mod label_trust;
mod line;
mod row;
mod table;
mod table_markup;
mod tokenizer;

use std::ops::Range;

use super::detectors::{Candidate, Confidence};
pub use classifier::classify_candidates;
pub use column_stats::ColumnStats;
pub use label::Label;
use label::Verdict;
pub use label_cache::LabelCache;
pub use label_trust::LabelTrust;
pub use tokenizer::NormalizedText;

/// The information that the enclosing JSON provides about a text.
pub trait JsonContext {
    /// Returns the label of the key that the text is stored under.
    fn label(&self) -> Label;

    /// Returns whether the same field of the other records is mostly benign, for a number of `length` bytes.
    fn is_mostly_benign(&self, length: usize) -> bool;
}

/// Returns whether the key or the column suppresses `candidate`, which is a whole JSON value.
#[inline]
pub fn is_suppressed(candidate: &Candidate, json_context: &impl JsonContext) -> bool {
    match (json_context.label().get_verdict(candidate, true), candidate.confidence) {
        (Verdict::Finding, _) => false,
        (Verdict::Suppressed, _) => true,
        (Verdict::Inconclusive, Confidence::IfLabelled) => true,
        (Verdict::Inconclusive, Confidence::Likely) => json_context.is_mostly_benign(candidate.span.len()),
        (Verdict::Inconclusive, Confidence::Certain) => false,
    }
}

/// Returns whether an entry of `ignore_labels` applies to `span`, which a pattern matched in `text`.
pub fn is_ignored(
    text: &[u8],
    span: &Range<usize>,
    label_cache: &LabelCache<'_>,
    json_context: &impl JsonContext,
) -> bool {
    !label_cache.trust.ignored.is_empty()
        && (label_cache.get_clause_label(clause::find_leading_clause(text, span).0.text).is_ignored
            || json_context.label().is_ignored)
}
