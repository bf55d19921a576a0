//! Decodes a text one layer of encoding at a time, and maps masks back to the encoded form.

pub mod base64;
pub mod unescape;

use std::cell::LazyCell;

use super::detectors::{Candidate, CandidateScanner, EncodingHint, SearchOptions};
use super::mask::Masks;
use base64::Base64Run;
use unescape::Layer;

/// The maximum number of layers of JSON in strings, escapes and base64. Deeper content cannot be scanned.
pub const MAX_DEPTH: usize = 8;

/// Decides what to mask in the text of each decoded layer.
pub trait LayerVisitor {
    fn search_options(&self) -> SearchOptions;

    /// Returns whether [`LayerVisitor::mask_patterns`] can find anything.
    fn has_patterns(&self) -> bool;

    /// Masks the pattern matches in `text`. It is called for every layer, since a pattern may match any of them.
    fn mask_patterns(&mut self, text: &[u8], masks: &mut Masks);

    /// Consumes `candidate_scanner` and returns the candidates to mask. It has no side effects, so the result may be
    /// discarded.
    fn select_candidates(&self, text: &[u8], candidate_scanner: &mut CandidateScanner<'_>) -> Vec<Candidate>;

    fn mask_number(&mut self, text: &[u8], selected: Candidate, masks: &mut Masks);

    /// Returns the masks for `text` if it is JSON and this visitor scans JSON by its structure.
    fn visit_json(&mut self, text: &[u8], depth: usize) -> Option<Masks>;

    fn report_depth_exceeded(&mut self);
}

/// Returns the masks for `text`, which is nested in `depth` layers.
pub fn scan_layers(visitor: &mut impl LayerVisitor, text: &[u8], depth: usize) -> Masks {
    let structured = if depth < MAX_DEPTH { visitor.visit_json(text, depth + 1) } else { None };
    structured.unwrap_or_else(|| read_text(visitor, text, depth))
}

fn read_text(visitor: &mut impl LayerVisitor, text: &[u8], depth: usize) -> Masks {
    let (mut candidate_scanner, mut masks) =
        (CandidateScanner::new(text, 0, visitor.search_options()), Masks::default());
    visitor.mask_patterns(text, &mut masks);
    let has_backslash = LazyCell::new(|| memchr::memchr(b'\\', text).is_some());
    let has_layer = |candidate_scanner: &CandidateScanner<'_>| {
        let needs_labels = visitor.has_patterns() || !candidate_scanner.numbers.is_empty();
        let hides_labels = || candidate_scanner.encoding_hint > EncodingHint::None || *has_backslash;
        depth < MAX_DEPTH
            && (candidate_scanner.encoding_hint == EncodingHint::Numbers || needs_labels && hides_labels())
    };
    let unescaped = |candidate_scanner: &CandidateScanner<'_>| {
        if has_layer(candidate_scanner) { Layer::Escapes.remove(text) } else { None }
    };
    // The candidates of an escaped text are discarded, so escapes are looked for before many are collected.
    candidate_scanner.read_initial_batch();
    let (mut plain, mut selected) = (unescaped(&candidate_scanner), None);
    if plain.is_none() {
        // If the candidates exceed one batch, they are classified while they are read.
        if !candidate_scanner.read_batch() {
            selected = Some(visitor.select_candidates(text, &mut candidate_scanner));
        }
        plain = unescaped(&candidate_scanner);
    }
    if let Some(plain) = plain {
        drop((selected, candidate_scanner));
        masks.append(Layer::Escapes.restore_masks(text, read_text(visitor, &plain, depth + 1)));
        return masks;
    }
    if depth >= MAX_DEPTH
        && (candidate_scanner.encoding_hint == EncodingHint::Numbers || !candidate_scanner.encoded.is_empty())
    {
        visitor.report_depth_exceeded();
        return masks;
    }
    // An invisible character may split one number or separate two, so the text is scanned both with and without it.
    if has_layer(&candidate_scanner)
        && let Some(joined) = Layer::Invisible.remove(text)
    {
        masks.append(Layer::Invisible.restore_masks(text, read_text(visitor, &joined, depth + 1)));
    }
    if !candidate_scanner.numbers.is_empty() {
        for number in selected.unwrap_or_else(|| visitor.select_candidates(text, &mut candidate_scanner)) {
            visitor.mask_number(text, number, &mut masks);
        }
    }
    let plaintext_mask_starts = if candidate_scanner.encoded.is_empty() { Vec::new() } else { masks.starts() };
    let mut read_to = 0;
    for &start in &candidate_scanner.encoded {
        if start >= read_to
            && let Some(encoded) = Base64Run::from_offset(text, start)
        {
            read_to = encoded.end();
            let inner = read_encoded(visitor, &encoded, depth);
            let next_plaintext_mask =
                plaintext_mask_starts.get(plaintext_mask_starts.partition_point(|position| *position < start));
            // Re-encoding could shift a plaintext finding inside this run away from its mask, so the whole run is
            // masked.
            if !inner.is_empty() && next_plaintext_mask.is_some_and(|position| *position < read_to) {
                masks.mask_value(text, start..read_to, None);
            } else {
                masks.append(inner);
            }
        }
    }
    masks
}

pub fn read_encoded(visitor: &mut impl LayerVisitor, encoded: &Base64Run<'_>, depth: usize) -> Masks {
    encoded.restore_masks(scan_layers(visitor, encoded.content(), depth + 1))
}

/// Returns whether `text` may contain JSON, an escape or a look-alike character. The prefilter detects base64.
pub fn may_have_layer(text: &[u8]) -> bool {
    looks_like_json(text) || text.iter().any(|byte| unescape::FIRST_BYTES.contains(byte))
}

pub fn looks_like_json(text: &[u8]) -> bool {
    let text = text.trim_ascii();
    // A Python `repr` is excluded, because the parser would validate all of its UTF-8 before rejecting it.
    let is_python = matches!(text, [b'[', b'(' | b'\'', ..] | [b'[', b'{', b'\'', ..] | [b'{', b'\'', ..]);
    matches!(text, [b'{', .., b'}'] | [b'[', .., b']'] | [b'"', .., b'"']) && !is_python
}
