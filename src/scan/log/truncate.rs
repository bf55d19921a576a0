//! Limits the length of a text in a log, without exposing a value that the limit would cut.

use std::borrow::Cow;

use super::LogMasker;

const MAX_TEXT_BYTES: usize = 1024;
/// Masking reads this far past `MAX_TEXT_BYTES`, so that a value that crosses that offset is still recognised.
const MASKING_MARGIN: usize = 4096;

/// Returns `text` masked by the built-in detectors, and truncated to `MAX_TEXT_BYTES`.
pub fn mask_and_truncate<'t>(masker: &LogMasker, text: &'t str) -> Cow<'t, str> {
    truncate_masked(text, |text| masker.mask_text(text))
}

/// The part of `text` that [`truncate_masked`] reads, and one more character to show whether `text` is longer.
pub fn get_logged_prefix(text: &str) -> &str {
    text.split_at(text.ceil_char_boundary(MAX_TEXT_BYTES + MASKING_MARGIN + 1)).0
}

/// Applies `mask` to the start of `text`, and truncates the result to `MAX_TEXT_BYTES`.
pub fn truncate_masked<'t>(text: &'t str, mask: impl Fn(&str) -> Cow<'_, str>) -> Cow<'t, str> {
    if text.len() <= MAX_TEXT_BYTES {
        return mask(text);
    }
    let (prefix, rest) = text.split_at(text.floor_char_boundary(MAX_TEXT_BYTES + MASKING_MARGIN));
    let mut masked = mask(prefix).into_owned();
    // Masking can shorten the text, which would expose a value that is cut at the end of `prefix`.
    let safe_length = if rest.is_empty() { masked.len() } else { masked.len().saturating_sub(128) };
    masked.truncate(masked.floor_char_boundary(safe_length.min(MAX_TEXT_BYTES)));
    (masked + "…").into()
}
