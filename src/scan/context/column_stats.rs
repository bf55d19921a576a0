//! Counts the valid and invalid numbers of a column. Every card passes Luhn, but only one order number in ten does.

use std::ops::Range;

use super::table::strip_cell_prefix;
use crate::scan::Detector;
use crate::scan::detectors::{
    Candidate, Confidence, SearchOptions, checksums, iban, leading_digits, numbers, slice_from, slice_range, slice_to,
};

/// Numbers shorter than `MIN_LENGTH` are not counted. Numbers longer than `MAX_LENGTH` are counted at that length.
const MIN_LENGTH: usize = 8;
const MAX_LENGTH: usize = 23;

#[derive(Clone, Default)]
pub struct ColumnStats {
    /// The number of values that look like a finding.
    valid: u32,
    /// The number of other numeric values, by length.
    invalid: [u32; MAX_LENGTH + 1],
    all_invalid: u32,
}

impl ColumnStats {
    #[inline]
    pub fn may_count(value: &[u8]) -> bool {
        value.len() >= MIN_LENGTH && value.iter().take(5).any(u8::is_ascii_digit)
    }

    #[inline]
    pub fn looks_personal(candidate: &Candidate) -> bool {
        candidate.confidence > Confidence::IfLabelled || candidate.kind == Detector::CnResidentId
    }

    /// Counts the number in the span `cell` of `text`, if there is one.
    pub fn add_cell(&mut self, text: &[u8], cell: Range<usize>, found: &mut Vec<Candidate>) {
        let value = strip_cell_prefix(slice_range(text, cell.clone()));
        // Fast path: most cells of such a column are one long number that no detector matches.
        let rest = slice_from(text, cell.end - value.len());
        let digits = leading_digits(rest);
        if (MIN_LENGTH..=numbers::MAX_DIGITS).contains(&digits)
            && rest.get(digits) != Some(&b'-')
            && numbers::is_definite_non_match(rest, digits)
        {
            self.count_invalid(digits);
        } else if Self::may_count(value) {
            self.add(value, found);
        }
    }

    /// Counts the number that `value` begins with, after any prefix such as `SO`. `found` is a reusable scratch buffer.
    pub fn add(&mut self, value: &[u8], found: &mut Vec<Candidate>) {
        let start = value.iter().take(4).take_while(|byte| !byte.is_ascii_digit()).count();
        found.clear();
        numbers::detect_at(value, start, SearchOptions::ANY, found);
        if start == 2 {
            found.extend(iban::detect_iban(value, 0, SearchOptions::ANY));
        }
        if found.iter().any(Self::looks_personal) {
            self.valid += 1;
        } else {
            self.add_invalid(slice_from(value, start));
        }
    }

    fn add_invalid(&mut self, number: &[u8]) {
        let digits = leading_digits(number);
        let rest = slice_from(number, digits)
            .iter()
            .take(MAX_LENGTH)
            .take_while(|byte| byte.is_ascii_digit() || **byte == b'-');
        let raw = MAX_LENGTH.min(digits + rest.count());
        let is_date = digits == 4 && raw == 10;
        // A resident ID with a wrong check digit is not evidence of business data.
        let is_personal = checksums::has_id_form(slice_to(number, raw));
        if raw >= MIN_LENGTH && !is_date && !is_personal {
            self.count_invalid(raw);
        }
    }

    fn count_invalid(&mut self, length: usize) {
        if let Some(count) = self.invalid.get_mut(length) {
            *count += 1;
            self.all_invalid += 1;
        }
    }

    pub fn invalid_count(&self) -> u32 {
        self.all_invalid
    }

    /// Returns whether most values, and at least two, are numbers that no detector matches.
    ///
    /// If `is_mixed`, the column may hold different fields of one record, so only numbers of `length` bytes count.
    pub fn is_mostly_benign(&self, length: usize, is_mixed: bool) -> bool {
        let invalid = if is_mixed { self.invalid.get(length).copied().unwrap_or(0) } else { self.invalid_count() };
        invalid >= 2 && invalid > self.valid
    }
}
