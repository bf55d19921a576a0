//! Finds candidates: the parts of a text that have the form of a finding, regardless of context.

mod candidates;
pub mod checksums;
mod groups;
pub mod iban;
pub mod numbers;
pub mod patterns;
mod prefilter;

use std::ops::Range;

use super::settings::{Detector, Detectors};
pub use crate::simd::leading_digits;
pub use candidates::{CandidateScanner, EncodingHint, find_long_numbers};

/// How strongly the form of a number alone indicates personal data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confidence {
    /// It is a finding only under a label of its kind.
    IfLabelled,
    /// It is a finding unless its label or its column suppresses it.
    Likely,
    Certain,
}

#[derive(Clone, Debug)]
pub struct Candidate {
    pub kind: Detector,
    pub confidence: Confidence,
    /// The span of the number with its separators, without a country code.
    pub span: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct SearchOptions {
    pub detectors: Detectors,
    /// Whether to search inside longer words and numbers too, as logs do.
    pub inside_words: bool,
}

impl SearchOptions {
    /// Searches for every kind, as whole words.
    pub const ANY: Self = Self { detectors: Detectors::ALL, inside_words: false };
}

/// Returns the bytes of `span` in `text`, or an empty slice if `span` is out of bounds.
///
/// This and the next two functions serve lookahead and lookbehind, which often pass the end of the text. They must
/// not select the text that is to be scanned, since an empty slice has no findings.
#[inline]
pub fn slice_range(text: &[u8], span: Range<usize>) -> &[u8] {
    text.get(span).unwrap_or_else(empty_slice)
}

/// Returns the bytes of `text` before `position`, or an empty slice if `position` is out of bounds.
#[inline]
pub fn slice_to(text: &[u8], position: usize) -> &[u8] {
    text.get(..position).unwrap_or_else(empty_slice)
}

/// Returns the bytes of `text` from `position`, or an empty slice if `position` is out of bounds.
#[inline]
pub fn slice_from(text: &[u8], position: usize) -> &[u8] {
    text.get(position..).unwrap_or_else(empty_slice)
}

/// The hint compiles a bounds check to a predicted branch. A conditional move would delay every dependent load.
#[inline(always)]
fn empty_slice<'a>() -> &'a [u8] {
    std::hint::cold_path();
    &[]
}

/// Returns whether `text` ends in an escape such as `\n`, whose letter is not part of a word.
#[inline]
pub fn ends_in_escape(text: &[u8]) -> bool {
    matches!(text, [.., b'\\', b'n' | b'r' | b't' | b'f' | b'b'])
}

/// Returns whether a word starts at `position`. Words are ASCII only, since Chinese puts no space around a number.
#[inline]
pub fn starts_word(text: &[u8], position: usize) -> bool {
    let earlier = slice_to(text, position);
    !earlier.last().is_some_and(u8::is_ascii_alphanumeric) || ends_in_escape(earlier)
}

#[inline]
pub fn ends_word(text: &[u8], position: usize) -> bool {
    !text.get(position).is_some_and(u8::is_ascii_alphanumeric)
}

/// Returns the letters and digits of `value` in upper case, so that all formats of one value compare equal.
pub fn canonicalize(value: &[u8]) -> Vec<u8> {
    value.iter().filter(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii()).map(u8::to_ascii_uppercase).collect()
}
