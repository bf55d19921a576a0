//! Classifies a line of text as a header, a list item, a border or prose.

use std::cell::LazyCell;
use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::clause;
use super::row::{Delimiter, closes_cell, match_five_digit_runs, next_line};
use crate::scan::detectors::{slice_from, slice_range};
use crate::simd::{BLOCK_BYTES, Block, SetBits, low_bits_mask};

const MAX_ITEM_BYTES: usize = 64;
const MAX_LETTERS_IN_ITEM: u32 = 3;

/// Returns whether at least half of `cells` are names and none has a long number. A title that a spreadsheet padded
/// with commas has too few names.
pub fn is_header(text: &[u8], cells: &[Range<usize>]) -> bool {
    let (Some(first), Some(last)) = (cells.first(), cells.last()) else { return false };
    if dispatch!(Level::new(), simd => has_long_number(simd, text, first.start..last.end)) {
        return false;
    }
    let cells = || cells.iter().map(|cell| slice_range(text, cell.clone()));
    let is_name = |cell: &&[u8]| cell.iter().any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii());
    let is_edge = |cell: Option<&[u8]>| usize::from(cell.is_some_and(|cell| cell.trim_ascii().is_empty()));
    let inner = cells().len().saturating_sub(is_edge(cells().next()) + is_edge(cells().next_back()));
    cells().filter(is_name).count() * 2 >= inner.max(1)
}

#[inline(always)]
fn has_long_number(simd: impl Simd, text: &[u8], line: Range<usize>) -> bool {
    const STEP: usize = BLOCK_BYTES - 4;
    let mut carry = 0;
    for start in line.clone().step_by(STEP) {
        let block = Block::load_at(simd, text, start, 0);
        let digits = block.match_digits().to_bitmask();
        let both = (digits | block.match_byte(b'-').to_bitmask()) & low_bits_mask(line.end - start);
        if match_five_digit_runs(digits, both, carry) != 0 {
            return true;
        }
        carry = both >> (STEP - 1) & 1;
    }
    false
}

pub fn is_list_item(text: &[u8], line: Range<usize>) -> bool {
    let has_form = line.len() <= MAX_ITEM_BYTES
        && dispatch!(Level::new(), simd => {
            let (block, in_range) = (Block::load_at(simd, text, line.start, 0), low_bits_mask(line.len()));
            (block.match_letters(b'a', b'z').to_bitmask() & in_range).count_ones() <= MAX_LETTERS_IN_ITEM
                && block.match_range(0x80, 0xFF).to_bitmask() & in_range == 0
                && block.match_digits().to_bitmask() & in_range != 0
        });
    has_form && {
        let raw = slice_range(text, line.clone());
        let start = line.end - raw.trim_ascii_start().len();
        let item = raw.trim_ascii().strip_suffix(b",").map_or(line, |item| start..start + item.len());
        Delimiter::from_line(text, item) == Delimiter::None
    }
}

/// Returns whether `line` is blank or only a table border.
#[inline]
pub fn is_empty_row(line: &[u8]) -> bool {
    let is_border =
        |byte: &u8| matches!(byte, b'\t' | b'\r' | b' ' | b'"' | b'+'..=b'-' | b':'..=b'>' | b'|' | 0xE2 | 0x80..0xC0);
    // The first condition rejects most data rows quickly.
    !line.last().is_some_and(u8::is_ascii_alphanumeric) && line.iter().all(is_border)
}

/// Returns the last line of the last prose paragraph that begins in `span` or at its end.
///
/// Prose belongs to no table unless it is inside a quoted cell, which can only start after `unread`.
#[inline(always)]
pub fn find_last_prose_line(simd: impl Simd, text: &[u8], unread: usize, span: Range<usize>) -> Option<Range<usize>> {
    let first_quote =
        LazyCell::new(|| memchr::memchr(b'"', slice_range(text, unread..span.end)).map(|position| unread + position));
    let may_be_quoted = |start: usize| {
        start > unread
            && first_quote.is_some_and(|position| position < start)
            && closes_cell(slice_from(text, start), b"\t,;")
    };
    let (first, mut end) = (span.start.saturating_sub(1), span.end);
    while end > first {
        let start = end.saturating_sub(BLOCK_BYTES).max(first);
        let mut breaks =
            Block::load_at(simd, text, start, 0).match_byte(b'\n').to_bitmask() & low_bits_mask(end - start);
        while let Some(offset) = breaks.checked_ilog2() {
            if let Some(line) = parse_prose_line(simd, text, start + offset as usize + 1)
                && !may_be_quoted(line.start)
            {
                return Some(find_last_paragraph_line(simd, text, line));
            }
            breaks ^= 1 << offset;
        }
        end = start;
    }
    None
}

/// Returns the last of the consecutive prose lines that follow `line`.
#[inline(always)]
fn find_last_paragraph_line(simd: impl Simd, text: &[u8], mut line: Range<usize>) -> Range<usize> {
    while let Some(next) = parse_prose_line(simd, text, next_line(text, line.end)) {
        line = next;
    }
    line
}

/// Returns the span of the line at `start` if it is prose: it has a word, and neither a delimiter nor a quote.
#[inline(always)]
fn parse_prose_line(simd: impl Simd, text: &[u8], start: usize) -> Option<Range<usize>> {
    let (mut position, mut words) =
        (start + slice_from(text, start).iter().take_while(|byte| **byte == b' ').count(), 0);
    loop {
        let block = Block::load_at(simd, text, position, b'\n');
        let spaces = block.match_byte(b' ').to_bitmask();
        let stops = block.match_any(*b"\n\r\t|,;\"").to_bitmask() | (spaces & spaces >> 1);
        // The last byte is read again with the next block, to detect two spaces across the block boundary.
        let length = SetBits(stops).next().unwrap_or(BLOCK_BYTES - 1);
        // These are the lead bytes of Chinese characters. Other non-ASCII characters may be box drawing.
        words |= (clause::match_long_words(block, u64::MAX) | block.match_range(0xE4, 0xE9).to_bitmask())
            & low_bits_mask(length);
        position += length;
        if stops != 0 {
            return (words != 0 && matches!(text.get(position), None | Some(b'\n' | b'\r'))).then_some(start..position);
        }
    }
}
