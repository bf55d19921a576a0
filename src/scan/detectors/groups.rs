//! Detects numbers that are printed in groups of digits.

use std::ops::Range;

use super::Confidence::{self, Certain, IfLabelled, Likely};
use super::numbers::{MAX_DIGITS, apply_country_code, get_confidence};
use super::{Candidate, SearchOptions, checksums, ends_word, leading_digits, slice_from, slice_range, slice_to};
use crate::scan::Detector::{self, CnMobile, CnResidentId, PaymentCard, UsSsn};
use crate::simd::digit_bits;

/// The number of preceding candidates that can affect the interpretation of a number.
pub const LOOK_BACK: usize = 8;

/// The printed group sizes, longest first, each with its detector and the maximum confidence that it gives.
const GROUPINGS: &[(&[usize], Detector, Confidence)] = &[
    (&[6, 8, 4], CnResidentId, Certain),
    (&[6, 4, 4, 4], CnResidentId, Certain),
    (&[6, 4, 2, 2, 4], CnResidentId, Certain),
    (&[3, 3, 4, 4, 4], CnResidentId, Certain),
    (&[4, 4, 4, 4, 2], CnResidentId, Certain),
    (&[6, 6, 3], CnResidentId, IfLabelled),
    (&[4, 4, 4, 4, 3], PaymentCard, Certain),
    (&[4, 4, 4, 4, 2], PaymentCard, Certain),
    (&[4, 4, 4, 4, 1], PaymentCard, Certain),
    (&[4, 4, 4, 7], PaymentCard, Likely),
    (&[6, 13], PaymentCard, Likely),
    (&[4, 4, 4, 4], PaymentCard, Certain),
    (&[4, 6, 5], PaymentCard, Certain),
    (&[4, 6, 4], PaymentCard, Certain),
    (&[4, 4, 4, 3], PaymentCard, Certain),
    (&[4, 4, 4, 2], PaymentCard, Certain),
    (&[4, 4, 4, 1], PaymentCard, Certain),
    (&[4, 4, 5], PaymentCard, Likely),
    (&[4, 3, 3, 3], PaymentCard, Likely),
    (&[3, 4, 4], CnMobile, Certain),
    (&[3, 3, 5], CnMobile, IfLabelled),
    (&[3, 8], CnMobile, IfLabelled),
    (&[7, 4], CnMobile, IfLabelled),
    (&[3, 2, 4], UsSsn, Likely),
];

/// Adds to `candidates` those for the digit groups that start with the group `first`.
#[inline(always)]
pub fn detect_grouped(text: &[u8], first: Range<usize>, search: SearchOptions, candidates: &mut Vec<Candidate>) {
    let start = match slice_range(text, first.clone()) {
        [b'8', b'6', b'1', _, _] | [b'0', b'0', b'8', b'6', b'1', _, _] => first.end - 3,
        _ => first.start,
    };
    let (mut digits, mut position) = (digit_bits(slice_from(text, start)), start);
    let [(first, separator), (second, next_separator), (third, _)] = [(); 3].map(|()| {
        let size = digits.trailing_ones();
        let gap = (digits >> size).trailing_zeros().min(3);
        let separator = text.get(position + size as usize);
        (digits, position) = (digits >> (size + gap), position + (size + gap) as usize);
        (size, separator)
    });
    // This check rejects decimal numbers.
    let may_be_printed = match [first, second, third] {
        [6, 13, _] | [3, 8, _] | [7, 4, _] => {
            separator != Some(&b'.') || separator == next_separator || search.inside_words
        }
        [3, 2, 4] | [3 | 4 | 6, 3..=8, 2..=7] => separator == next_separator,
        _ => false,
    };
    if may_be_printed {
        read_groups(text, start, search, candidates);
    }
}

/// Short runs of digits with the same separator between them.
#[derive(Default)]
struct DigitGroups<'a> {
    separator: &'a [u8],
    count: usize,
    sizes: [usize; 5],
    ends: [usize; 5],
}

impl<'a> DigitGroups<'a> {
    #[inline]
    fn from_offset(text: &'a [u8], mut position: usize) -> Self {
        let mut groups = Self::default();
        for (size, end) in groups.sizes.iter_mut().zip(&mut groups.ends) {
            *size = leading_digits(slice_from(text, position));
            if *size == 0 {
                break;
            }
            *size += usize::from(groups.count >= 2 && matches!(text.get(position + *size), Some(b'X' | b'x')));
            *end = position + *size;
            groups.count += 1;
            let separator = parse_separator(slice_from(text, *end));
            if separator.is_empty() || groups.count > 1 && !separator.iter().eq(groups.separator) {
                break;
            }
            (groups.separator, position) = (separator, *end + separator.len());
        }
        groups
    }

    /// Returns the candidates that these groups, which begin at `start`, start with.
    fn find_candidates(&self, text: &[u8], start: usize) -> impl Iterator<Item = Candidate> {
        let sizes = self.sizes.get(..self.count).unwrap_or_default();
        GROUPINGS.iter().filter(move |(grouping, ..)| sizes.iter().take(grouping.len()).eq(*grouping)).filter_map(
            move |&(grouping, kind, max_confidence)| {
                let span = start..*self.ends.get(grouping.len() - 1)?;
                let (mut digits, mut length) = ([0; MAX_DIGITS], 0);
                let raw = slice_range(text, span.clone()).iter().filter(|byte| byte.is_ascii_alphanumeric());
                for (slot, digit) in digits.iter_mut().zip(raw) {
                    (*slot, length) = (*digit, length + 1);
                }
                let confidence = match (kind, get_confidence(kind, slice_to(&digits, length))?) {
                    (UsSsn, _) if self.separator == b"-" || span.len() == text.len() => max_confidence,
                    (CnMobile, Likely) => apply_country_code(text, &span, max_confidence)?,
                    (CnMobile, base_confidence) => apply_country_code(text, &span, base_confidence)?,
                    (_, IfLabelled) => IfLabelled,
                    _ => max_confidence,
                };
                Some(Candidate { kind, confidence, span })
            },
        )
    }
}

#[inline]
fn parse_separator(text: &[u8]) -> &[u8] {
    let length = match text {
        [b' ', b'-', b' ', ..] => 3,
        [b' ', b' ', ..] => 2,
        [b' ' | b'-' | b'.' | b'+', ..] => 1,
        _ => 0,
    };
    slice_to(text, length)
}

#[inline(never)]
fn read_groups(text: &[u8], start: usize, search: SearchOptions, candidates: &mut Vec<Candidate>) {
    let groups = DigitGroups::from_offset(text, start);
    if groups.count < 2 {
        return;
    }
    let follows_another = candidates
        .iter()
        .rev()
        .take(LOOK_BACK)
        .any(|earlier| earlier.confidence > IfLabelled && earlier.span.end + groups.separator.len() == start);
    let initial_count = candidates.len();
    for mut candidate in groups.find_candidates(text, start) {
        // `16:13:40.146  1702  2555` is a time and two process IDs.
        let is_decimal = if groups.separator == b"." {
            groups.count == 2
        } else {
            matches!(slice_to(text, start), [.., b'0'..=b'9', b'0'..=b'9', b'.'])
                && !slice_to(text, start).ends_with(b"86.")
        };
        let is_decimal = is_decimal && !search.inside_words;
        let is_whole = ends_word(text, candidate.span.end) || search.inside_words;
        if is_whole && !is_decimal && search.detectors.contains(candidate.kind) {
            if is_in_series(text, &candidate, groups.separator, follows_another) {
                candidate.confidence = IfLabelled;
            }
            candidates.push(candidate);
        }
    }
    // A card with its expiry month can also be read as a longer card of no known issuer.
    candidates
        .get_mut(initial_count..)
        .unwrap_or_default()
        .sort_by_key(|candidate| std::cmp::Reverse(candidate.confidence));
}

/// Returns whether `candidate` is only part of a longer code or of a series of measurements.
fn is_in_series(text: &[u8], candidate: &Candidate, separator: &[u8], follows_another: bool) -> bool {
    let is_spaced = separator.iter().all(|byte| *byte == b' ');
    let is_neighbour = |size: usize| if is_spaced { matches!(size, 3 | 4) } else { size > 0 };
    let (mut earlier, mut left) = (slice_to(text, candidate.span.start), 0);
    while left < 2
        && !follows_another
        && let Some(rest) = earlier.strip_suffix(separator)
    {
        let size = rest.iter().rev().take(5).take_while(|byte| byte.is_ascii_digit()).count();
        if !is_neighbour(size) || candidate.kind == CnMobile && rest.ends_with(b"86") && size.is_multiple_of(2) {
            break;
        }
        (earlier, left) = (slice_to(rest, rest.len() - size), left + 1);
    }
    let mut right = 0;
    if slice_from(text, candidate.span.end).starts_with(separator) {
        let start = candidate.span.end + separator.len();
        let next = DigitGroups::from_offset(text, start);
        let month_and_year =
            (checksums::parse_digits(text, start..start + 2), checksums::parse_digits(text, start + 2..start + 4));
        let is_expiry = matches!((next.sizes, month_and_year), ([4, ..], (1..=12, 15..=50)));
        let is_explained = candidate.kind == PaymentCard && is_expiry && left == 0
            || next.find_candidates(text, start).any(|following| following.confidence > IfLabelled);
        if !is_explained {
            let limit = if next.separator == separator { 2 } else { 1 };
            right = next.sizes.iter().take(limit).take_while(|size| is_neighbour(**size)).count();
        }
    }
    // One adjacent number after a space may be a year, a room or a CVV. After a dash it is part of the same code.
    candidate.kind != CnResidentId && left + right >= if is_spaced { 2 } else { 1 }
}
