//! Detects IDs, cards, mobiles and SSNs in the formats that people and programs write.

use std::ops::Range;

use super::Confidence::{self, Certain, IfLabelled, Likely};
use super::{
    Candidate, SearchOptions, checksums, ends_word, groups, leading_digits, slice_from, slice_range, slice_to,
    starts_word,
};
use crate::scan::Detector::{self, CnMobile, CnResidentId, PaymentCard, UsSsn};

pub const MAX_DIGITS: usize = 19;
/// A longer run of digits contains a valid number by chance, so a log hides it whole, as it does a credential.
const MAX_SEARCHED_DIGITS: usize = 64;

/// Adds the candidates for the digits at `start` to `candidates`, which holds those of the preceding text.
pub fn detect_at(text: &[u8], start: usize, search: SearchOptions, candidates: &mut Vec<Candidate>) {
    read_run(text, start..start + leading_digits(slice_from(text, start)), search, candidates);
}

/// Returns whether no detector can match the `length` digits that `text` begins with, in any context. This rejects nine
/// in ten long numbers.
#[inline(always)]
pub fn is_definite_non_match(text: &[u8], length: usize) -> bool {
    let Some(head) = text.first_chunk::<{ MAX_DIGITS + 1 }>() else { return false };
    // No detector matches more than `MAX_DIGITS` digits.
    let (Some(digits), Some(next)) = (head.get(..length), head.get(length)) else { return true };
    // An exponent or an ID's X may follow.
    *next < b'A'
        && match (length, head) {
            // The most common length has its own arm, in which the check compiles without branches.
            (16, _) => !checksums::passes_luhn(digits),
            (17.., _) => !checksums::passes_luhn(digits) && !checksums::has_id_form(digits),
            (..13, _) | (13, [b'8', b'6', ..]) | (15, [b'0', b'0', ..]) => false,
            _ => !checksums::passes_luhn(digits) && !checksums::is_old_resident_id(digits),
        }
}

/// Does the same as [`detect_at`], for a `run` of digits whose end is known.
#[inline(always)]
pub fn read_run(text: &[u8], run: Range<usize>, search: SearchOptions, candidates: &mut Vec<Candidate>) {
    let initial_count = candidates.len();
    if run.len() >= 9 {
        read_unbroken(text, run.clone(), search, candidates);
    } else if search.inside_words || starts_word(text, run.start) {
        groups::detect_grouped(text, run.clone(), search, candidates);
    }
    if search.inside_words && run.len() >= 11 && candidates.len() == initial_count {
        read_inside(text, run, search, candidates);
    }
}

/// Returns the confidence that `digits` are of `kind`, or `None` if they are not valid as such.
#[inline(always)]
pub fn get_confidence(kind: Detector, digits: &[u8]) -> Option<Confidence> {
    let likely_if = |initial_count: bool| if initial_count { Likely } else { IfLabelled };
    match kind {
        CnResidentId if checksums::is_resident_id(digits) => Some(Certain),
        CnResidentId => checksums::is_old_resident_id(digits)
            .then(|| likely_if(checksums::has_usual_county(digits) && !checksums::is_imei_or_amex(digits))),
        PaymentCard => (checksums::passes_luhn(digits) && digits.last().is_some_and(u8::is_ascii_digit))
            .then(|| likely_if(checksums::has_known_issuer(digits) && !checksums::is_barcode(digits))),
        CnMobile => checksums::is_mobile(digits)
            .then(|| likely_if(checksums::has_assigned_prefix(digits) && !checksums::is_byte_size(digits))),
        UsSsn => checksums::is_ssn(digits).then_some(IfLabelled),
        _ => None,
    }
}

#[inline(always)]
fn read_unbroken(text: &[u8], mut span: Range<usize>, search: SearchOptions, candidates: &mut Vec<Candidate>) {
    // Between commas, quotes or spaces, the adjacent characters need no further checks.
    let is_plain = |position: usize| text.get(position).is_none_or(|byte| *byte < b'.');
    if !is_plain(span.start.wrapping_sub(1)) || !is_plain(span.end) {
        if is_fraction(slice_to(text, span.start)) {
            if matches!(text.get(span.end), Some(b'e' | b'E')) {
                candidates.extend(read_scientific(text, span, search));
            }
            return;
        }
        span.end += usize::from(span.len() == 17 && matches!(text.get(span.end), Some(b'X' | b'x')));
        if !starts_word(text, span.start) || !ends_word(text, span.end) || has_fraction(text, span.end) {
            return;
        }
    }
    let digits = slice_range(text, span.clone());
    let mut add = |kind, span, confidence: Option<Confidence>| {
        if let (Some(confidence), true) = (confidence, search.detectors.contains(kind)) {
            candidates.push(Candidate { kind, confidence, span });
        }
    };
    match (digits.len(), digits) {
        (9, _) => add(UsSsn, span, get_confidence(UsSsn, digits)),
        (11, _) | (13, [b'8', b'6', b'1', ..]) | (15, [b'0', b'0', b'8', b'6', ..]) => {
            let span = span.end - 11..span.end;
            let base_confidence = get_confidence(CnMobile, slice_range(text, span.clone()));
            add(
                CnMobile,
                span.clone(),
                base_confidence.and_then(|base_confidence| apply_country_code(text, &span, base_confidence)),
            );
        }
        // This is a timestamp in milliseconds.
        (13, [b'1', ..]) => {}
        (13..=MAX_DIGITS, _) => {
            add(CnResidentId, span.clone(), get_confidence(CnResidentId, digits));
            add(PaymentCard, span, get_confidence(PaymentCard, digits));
        }
        _ => {}
    }
}

#[inline]
fn is_fraction(earlier: &[u8]) -> bool {
    matches!(earlier, [.., b'0'..=b'9' | b' ' | b'(' | b',' | b'-' | b'=' | b':', b'.'])
}

/// Returns whether a fraction follows `end`. `.0` does not count, since data frames append it to integers.
#[inline]
fn has_fraction(text: &[u8], end: usize) -> bool {
    matches!(slice_from(text, end), [b'.', b'1'..=b'9', ..] | [b'.', b'0', b'0'..=b'9', ..])
}

/// Detects an integer that was printed as a double with all its digits, such as `1.3812345678E10`.
#[inline(never)]
fn read_scientific(text: &[u8], fraction: Range<usize>, search: SearchOptions) -> Option<Candidate> {
    let ([b'e' | b'E', b'+', exponent @ ..] | [b'e' | b'E', exponent @ ..]) = slice_from(text, fraction.end) else {
        return None;
    };
    let span = fraction.start.checked_sub(2)?..fraction.end;
    let is_integer =
        leading_digits(exponent) == 2 && checksums::parse_digits(exponent, 0..2) as usize == fraction.len();
    if !is_integer || fraction.len() >= MAX_DIGITS || !text.get(span.start)?.is_ascii_digit() {
        return None;
    }
    let digits = super::canonicalize(slice_range(text, span.clone()));
    let kind = if digits.len() < 13 { CnMobile } else { PaymentCard };
    search.detectors.contains(kind).then_some(Candidate { kind, confidence: get_confidence(kind, &digits)?, span })
}

/// Adjusts `base_confidence` for the prefix of the mobile at `span`: `+86` makes it certain, and a bare `+` makes it a
/// North American number.
#[inline(never)]
pub fn apply_country_code(text: &[u8], span: &Range<usize>, base_confidence: Confidence) -> Option<Confidence> {
    let earlier = slice_to(text, span.start);
    let gap = earlier.iter().rev().take(3).take_while(|byte| b" -.+)".contains(byte)).count();
    match slice_to(earlier, earlier.len() - gap) {
        [.., b'+' | b'(', b'8', b'6'] | [.., b'0', b'0', b'8', b'6'] => return Some(Certain),
        [.., b'8', b'6'] => return Some(base_confidence),
        _ => {}
    }
    // A plus after a line break is a diff marker, and one after a word is a URL-encoded space.
    let is_prefix = matches!(earlier, [b'+'] | [.., b' ' | b'"' | b'\'' | b':' | b',' | b'(' | b'=' | b'>', b'+']);
    let has_exchange = span.len() == 11 && matches!(text.get(span.start + 4), Some(b'2'..=b'9'));
    (!(is_prefix && has_exchange)).then_some(base_confidence)
}

/// Adds to `candidates` every valid number inside `run`, which is not itself a valid number.
#[inline(never)]
fn read_inside(text: &[u8], run: Range<usize>, search: SearchOptions, candidates: &mut Vec<Candidate>) {
    if run.len() > MAX_SEARCHED_DIGITS {
        return candidates.push(Candidate { kind: Detector::Credential, confidence: Certain, span: run });
    }
    let limit = run.end + usize::from(matches!(text.get(run.end), Some(b'X' | b'x')));
    for start in run {
        let cards = (13..=MAX_DIGITS).map(|length| (PaymentCard, length));
        for (kind, length) in [(CnResidentId, 18), (CnResidentId, 15), (CnMobile, 11)].into_iter().chain(cards) {
            let span = start..start + length;
            if span.end <= limit
                && search.detectors.contains(kind)
                && let Some(confidence) = get_confidence(kind, slice_range(text, span.clone()))
                && (confidence > IfLabelled || kind == CnResidentId)
            {
                candidates.push(Candidate { kind, confidence, span });
            }
        }
    }
}
