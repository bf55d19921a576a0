//! Splits one line of a table into its cells.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::scan::detectors::{slice_from, slice_range, slice_to};
use crate::simd::{Block, Blocks, SetBits};

/// A line with more cells than this is treated as a list and not as a row.
pub const MAX_COLUMNS: usize = 512;
const MAX_CELL_BYTES: usize = 2048;
/// The cell of each number in a plain row is searched for separately, so the row's length is limited.
const MAX_PLAIN_ROW_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delimiter {
    Byte(u8),
    /// Two or more spaces separate the cells.
    Spaces,
    /// Each line is one value.
    None,
}

impl Delimiter {
    /// Detects the delimiter of the span `line` of `text`.
    pub fn from_line(text: &[u8], line: Range<usize>) -> Self {
        let content = line.end - slice_range(text, line.clone()).trim_ascii_start().len();
        let content = content..content + slice_range(text, content..line.end).trim_ascii_end().len();
        dispatch!(Level::new(), simd => {
            let mut counts = [0; 4];
            for (_, block, in_range) in Blocks::new(simd, text, line) {
                for (count, delimiter) in counts.iter_mut().zip(*b"\t|,;") {
                    *count += (block.match_byte(delimiter).to_bitmask() & in_range).count_ones();
                }
            }
            match counts {
                [tabs, ..] if tabs > 0 => Self::Byte(b'\t'),
                [_, bars, ..] if bars > 0 => Self::Byte(b'|'),
                [.., 0, 0] => {
                    for (start, _, in_range) in Blocks::new(simd, text, content) {
                        if match_gaps(simd, text, start) & in_range != 0 {
                            return Self::Spaces;
                        }
                    }
                    Self::None
                }
                [.., commas, semicolons] => Self::Byte(if commas > semicolons { b',' } else { b';' }),
            }
        })
    }

    /// Returns the number of empty cells that the outer borders of a row can produce.
    pub fn borders(self) -> usize {
        if self == Self::Byte(b'|') { 2 } else { 0 }
    }

    /// Replaces `cells` with the spans of the cells of the line at `start`, and returns the span of that line.
    pub fn split_line(self, text: &[u8], start: usize, cells: &mut Vec<Range<usize>>) -> Range<usize> {
        cells.clear();
        let end = dispatch!(Level::new(), simd => match self {
            Self::Byte(delimiter) => split_at(simd, delimiter, text, start, cells),
            Self::Spaces => split_aligned(simd, text, start, cells),
            Self::None => {
                let end = find_line_end(simd, text, start);
                cells.push(start..end);
                end
            }
        });
        start..end
    }
}

/// Returns a bit for each of the 64 bytes from `start` that is a space followed by a space.
#[inline(always)]
fn match_gaps(simd: impl Simd, text: &[u8], start: usize) -> u64 {
    (Block::load_at(simd, text, start, 0).match_byte(b' ') & Block::load_at(simd, text, start + 1, 0).match_byte(b' '))
        .to_bitmask()
}

#[inline(always)]
fn find_line_end(simd: impl Simd, text: &[u8], start: usize) -> usize {
    let near = SetBits(Block::load_at(simd, text, start, b'\n').match_any(*b"\n\r").to_bitmask()).next();
    near.or_else(|| memchr::memchr2(b'\n', b'\r', slice_from(text, start))).map_or(text.len(), |length| start + length)
}

#[inline(always)]
pub fn next_line(text: &[u8], end: usize) -> usize {
    end + if slice_from(text, end).starts_with(b"\r\n") { 2 } else { 1 }
}

/// The fast path for rows without quotes, whose cells are counted and not split.
pub struct PlainRows {
    pub delimiter: u8,
    pub width: usize,
    /// Without a header, a row needs a long number to distinguish it from a header.
    pub has_header: bool,
}

impl PlainRows {
    /// Returns the offset of the line break after the last plain row from `start`, or `None` if there is no such row.
    #[inline(always)]
    pub fn find_end(&self, simd: impl Simd, text: &[u8], start: usize) -> Option<usize> {
        let (mut row, mut delimiters, mut carried) = (start, 0, 0);
        'rows: for (position, block, _) in Blocks::new(simd, text, start..text.len()) {
            let (breaks, digits) = (block.match_byte(b'\n').to_bitmask(), block.match_digits().to_bitmask());
            let mut odd = (block.match_byte(b'"') | block.match_byte(b'\r')).to_bitmask();
            if odd != 0 {
                odd &= !(block.match_byte(b'\r').to_bitmask() & breaks >> 1);
            }
            let mut ends = block.match_byte(self.delimiter).to_bitmask();
            let mut content = if self.has_header {
                digits | block.match_letters(b'a', b'z').to_bitmask()
            } else {
                match_five_digit_runs(digits, digits | block.match_byte(b'-').to_bitmask(), 1)
            };
            let mut breaks = breaks & !odd & odd.wrapping_sub(1);
            while breaks != 0 {
                let in_range = breaks ^ (breaks - 1);
                let width = delimiters + (ends & in_range).count_ones() as usize + 1;
                if width != self.width || (carried | (content & in_range)) == 0 {
                    break 'rows;
                }
                (row, delimiters, carried) = (position + in_range.count_ones() as usize, 0, 0);
                (breaks, ends, content) = (breaks & !in_range, ends & !in_range, content & !in_range);
            }
            if odd != 0 || position > row + MAX_PLAIN_ROW_BYTES {
                break;
            }
            delimiters += ends.count_ones() as usize;
            carried |= content;
        }
        (row > start).then(|| row - 1 - usize::from(slice_to(text, row).ends_with(b"\r\n")))
    }
}

/// Returns the start of the plain row that contains `number`, and the column index and span of its cell.
#[inline(always)]
pub fn find_plain_cell(
    simd: impl Simd,
    text: &[u8],
    delimiter: u8,
    number: &Range<usize>,
) -> (usize, usize, Range<usize>) {
    let (mut row, mut column, mut start) = (number.start, 0, None);
    while !matches!(slice_to(text, row), [] | [.., b'\n' | b'\r']) {
        let block = Block::load_before(simd, text, row, b'\n');
        let length = (block.match_byte(b'\n') | block.match_byte(b'\r')).to_bitmask().leading_zeros();
        let ends = block.match_byte(delimiter).to_bitmask() & !u64::MAX.unbounded_shr(length);
        column += ends.count_ones() as usize;
        if start.is_none() && ends != 0 {
            start = Some(row - ends.leading_zeros() as usize);
        }
        row -= length as usize;
        if length < u64::BITS {
            break;
        }
    }
    let mut end = number.end;
    while text.get(end).is_some_and(|byte| ![delimiter, b'\n', b'\r'].contains(byte)) {
        let block = Block::load_at(simd, text, end, b'\n');
        end += (block.match_byte(delimiter) | block.match_byte(b'\n') | block.match_byte(b'\r'))
            .to_bitmask()
            .trailing_zeros() as usize;
    }
    (row, column, start.unwrap_or(row)..end)
}

/// Returns a bit for each digit that starts a run of five digits and dashes. `carry` is 1 if a run continues from the
/// previous block.
#[inline(always)]
pub fn match_five_digit_runs(digits: u64, with_dashes: u64, carry: u64) -> u64 {
    let five = with_dashes >> 1 & with_dashes >> 2 & with_dashes >> 3 & with_dashes >> 4;
    digits & !(with_dashes << 1 | carry) & five
}

/// Splits the row at `start` into `cells`, and returns its end, which is past any line breaks inside quotes.
#[inline(always)]
fn split_at(simd: impl Simd, delimiter: u8, text: &[u8], mut start: usize, cells: &mut Vec<Range<usize>>) -> usize {
    let (mut end, mut is_quoted) = (text.len(), false);
    'row: for (first, block, _) in Blocks::new(simd, text, start..text.len()) {
        // The row already has too many cells, so the rest need not be split.
        if cells.len() > MAX_COLUMNS + 1 {
            end = find_line_end(simd, text, first);
            break;
        }
        for position in SetBits((block.match_byte(delimiter) | block.match_any(*b"\"\n\r")).to_bitmask())
            .map(|offset| first + offset)
        {
            let Some(&byte) = text.get(position) else { break };
            if byte == delimiter {
                if !is_quoted {
                    cells.push(start..position);
                    start = position + 1;
                }
            } else if byte == b'"' {
                is_quoted = !is_quoted && delimiter != b'|';
            } else if !is_quoted || !closes_cell(slice_from(text, position + 1), &[delimiter]) {
                end = position;
                break 'row;
            }
        }
    }
    cells.push(start..end);
    end
}

#[inline(always)]
fn split_aligned(simd: impl Simd, text: &[u8], mut start: usize, cells: &mut Vec<Range<usize>>) -> usize {
    let end = find_line_end(simd, text, start);
    for (first, _, in_range) in Blocks::new(simd, text, start..end) {
        let gaps = match_gaps(simd, text, first) & in_range;
        for (opening, closing) in SetBits(gaps & !(gaps << 1)).zip(SetBits(gaps & !(gaps >> 1))) {
            if first + opening > start && cells.len() <= MAX_COLUMNS + 1 {
                cells.push(start..first + opening);
            }
            start = first + closing + 2;
        }
    }
    if end > start {
        cells.push(start..end);
    }
    end
}

/// Returns whether a quoted cell that spans a line break is properly closed in `rest`.
pub fn closes_cell(rest: &[u8], delimiters: &[u8]) -> bool {
    let Some(first) = memchr::memchr(b'"', rest.get(..MAX_CELL_BYTES).unwrap_or(rest)) else { return false };
    let quotes = slice_from(rest, first).iter().take(MAX_CELL_BYTES).take_while(|byte| **byte == b'"').count();
    // A pair of quotes is an escaped quote inside the cell.
    quotes % 2 == 0 || rest.get(first + quotes).is_none_or(|next| delimiters.contains(next) || b"\r\n".contains(next))
}
