//! Masks the personal numbers, secrets and pattern matches in one string.

use std::cell::LazyCell;
use std::ops::Range;

use super::secrets::SecretMatcher;
use super::{HIDDEN, MAX_TAGS, RedactionRules, structure};
use crate::scan::Detector;
use crate::scan::decode::{self, LayerVisitor};
use crate::scan::detectors::patterns::Pattern;
use crate::scan::detectors::{Candidate, CandidateScanner, SearchOptions, canonicalize, slice_range};
use crate::scan::mask::Masks;
use crate::scan::settings::Detectors;

const SEARCH: SearchOptions = SearchOptions { detectors: Detectors::ALL, inside_words: true };
/// The minimum number of bytes that [`mask_prefix`] reads past the truncation point.
const LOOKAHEAD_BYTES: usize = 4096;

pub struct MaskedText {
    pub text: String,
    /// The masked values in canonical form, without duplicates.
    pub values: Vec<Vec<u8>>,
}

/// Masks `text`. Returns `None` if it contains nothing to mask.
#[inline]
pub fn mask_text(text: &str, rules: Option<&RedactionRules>) -> Option<MaskedText> {
    match rules {
        Some(rules) => mask_with_patterns(text, &rules.patterns, Some(rules)),
        None => mask_with_patterns(text, &[], None),
    }
}

/// Masks `text` for a caller that keeps only the first `kept_bytes` of the result, or of `text` if that is `None`.
///
/// The search stops at the first whitespace that lies [`LOOKAHEAD_BYTES`] past those bytes. A built-in detector
/// never needs more, so a value that crosses the truncation point is still masked.
pub fn mask_prefix(text: &str, rules: &RedactionRules, kept_bytes: usize) -> Option<MaskedText> {
    let min_length = kept_bytes.saturating_add(LOOKAHEAD_BYTES);
    // A configured pattern can match any length of text, and JSON has to be parsed whole.
    if text.len() > min_length
        && rules.patterns.is_empty()
        && !decode::looks_like_json(text.as_bytes())
        && let Some(gap) = text.bytes().skip(min_length).position(|byte| byte.is_ascii_whitespace())
    {
        let (prefix, _) = text.split_at(min_length + gap);
        let masked = mask_text(prefix, Some(rules))?;
        // Masking can shorten a text, which would move the end of `prefix` into the kept bytes.
        if masked.text.len() > kept_bytes + LOOKAHEAD_BYTES / 2 {
            return Some(masked);
        }
    }
    mask_text(text, Some(rules))
}

/// Masks `text`, including the matches of `patterns`. The `log` entries of `rules` apply to JSON inside `text`.
#[inline]
pub fn mask_with_patterns(text: &str, patterns: &[Pattern], rules: Option<&RedactionRules>) -> Option<MaskedText> {
    // A number needs a digit and a named secret a separator. Base64 and API keys need length, or capitals.
    let is_plain_word = match text.len() {
        ..15 => text.bytes().all(|byte| byte.is_ascii_alphabetic() || matches!(byte, b'_' | b'-'..=b'/')),
        15..24 => text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'_' | b'/')),
        _ => false,
    };
    if is_plain_word && patterns.is_empty() { None } else { search_and_mask(text.as_bytes(), patterns, rules) }
}

fn search_and_mask(text: &[u8], patterns: &[Pattern], rules: Option<&RedactionRules>) -> Option<MaskedText> {
    let Some(secrets) = SecretMatcher::get() else {
        return Some(MaskedText { text: HIDDEN.to_owned(), values: Vec::new() });
    };
    let is_plain =
        patterns.is_empty() && !text.iter().any(|byte| matches!(byte, b'\\' | 0xEF)) && !decode::looks_like_json(text);
    if is_plain && CandidateScanner::new(text, 0, SEARCH).find_next_candidate(0).is_none() && !secrets.may_match(text) {
        return None;
    }
    let mut visitor = LogVisitor { secrets: &secrets, patterns, rules, values: Vec::new(), is_too_deep: false };
    let masks = decode::scan_layers(&mut visitor, text, 0);
    if visitor.is_too_deep {
        return Some(MaskedText { text: HIDDEN.to_owned(), values: visitor.values });
    }
    if masks.is_empty() {
        return None;
    }
    Some(MaskedText { text: String::from_utf8_lossy(&masks.apply_to(text)).into_owned(), values: visitor.values })
}

/// Returns the values that the detectors find in `text`, and `text` itself, in canonical form.
pub fn collect_values(text: &str, rules: Option<&RedactionRules>) -> Vec<Vec<u8>> {
    let mut values = match mask_text(text, rules) {
        Some(masked) => masked.values,
        None => Vec::new(),
    };
    add_value(&mut values, text.as_bytes());
    values
}

/// Adds the canonical form of `value` to `values`, unless it is empty or present, or `values` is full.
pub fn add_value(values: &mut Vec<Vec<u8>>, value: &[u8]) {
    if values.len() < MAX_TAGS {
        let value = canonicalize(value);
        if !value.is_empty() && !values.contains(&value) {
            values.push(value);
        }
    }
}

struct LogVisitor<'a> {
    secrets: &'a SecretMatcher,
    patterns: &'a [Pattern],
    rules: Option<&'a RedactionRules>,
    values: Vec<Vec<u8>>,
    is_too_deep: bool,
}

impl LogVisitor<'_> {
    fn mask_value(&mut self, text: &[u8], span: Range<usize>, kind: Option<Detector>, masks: &mut Masks) {
        add_value(&mut self.values, slice_range(text, span.clone()));
        masks.mask_value(text, span, kind);
    }
}

impl LayerVisitor for LogVisitor<'_> {
    fn search_options(&self) -> SearchOptions {
        SEARCH
    }

    fn has_patterns(&self) -> bool {
        true
    }

    fn mask_patterns(&mut self, text: &[u8], masks: &mut Masks) {
        for span in structure::find_hidden_values(text, self.rules, 0) {
            self.mask_value(text, span, None, masks);
        }
        for span in self.secrets.find_named_values(text) {
            let value = slice_range(text, span.clone());
            // An unquoted secret is masked to the end of its line, but often only its first word is the secret.
            if let Some(word_end) = value.iter().position(u8::is_ascii_whitespace) {
                add_value(&mut self.values, slice_range(value, 0..word_end));
            }
            self.mask_value(text, span, None, masks);
        }
        let ibans = LazyCell::new(|| select_ibans(&collect_candidates(&mut CandidateScanner::new(text, 0, SEARCH))));
        for pattern in self.secrets.patterns.iter().chain(self.patterns) {
            let is_document_number =
                matches!(pattern.detector, Some(Detector::HkId | Detector::TwId | Detector::CnPassport));
            for span in pattern.find_matches(text, true) {
                if !(is_document_number && is_inside_any(&span, &ibans)) {
                    self.mask_value(text, span, pattern.detector, masks);
                }
            }
        }
    }

    fn select_candidates(&self, _: &[u8], candidate_scanner: &mut CandidateScanner<'_>) -> Vec<Candidate> {
        let mut candidates = collect_candidates(candidate_scanner);
        // Parts of an IBAN often pass as other numbers, whose masks would overwrite the IBAN's mask.
        let ibans = select_ibans(&candidates);
        candidates.retain(|candidate| candidate.kind == Detector::Iban || !is_inside_any(&candidate.span, &ibans));
        candidates
    }

    fn mask_number(&mut self, text: &[u8], candidate: Candidate, masks: &mut Masks) {
        self.mask_value(text, candidate.span, Some(candidate.kind), masks);
    }

    fn visit_json(&mut self, _: &[u8], _: usize) -> Option<Masks> {
        None
    }

    fn report_depth_exceeded(&mut self) {
        self.is_too_deep = true;
    }
}

fn collect_candidates(candidate_scanner: &mut CandidateScanner<'_>) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    candidate_scanner.for_each_number(|candidate| candidates.push(candidate.clone()));
    candidates
}

fn select_ibans(candidates: &[Candidate]) -> Vec<Range<usize>> {
    candidates.iter().filter(|candidate| candidate.kind == Detector::Iban).map(|iban| iban.span.clone()).collect()
}

/// Returns whether one of `containers`, which are sorted by start, contains `span`.
fn is_inside_any(span: &Range<usize>, containers: &[Range<usize>]) -> bool {
    let (earlier, _) = containers.split_at(containers.partition_point(|container| container.start <= span.start));
    earlier.last().is_some_and(|container| span.end <= container.end)
}
