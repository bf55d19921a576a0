//! Overwrites the markup of HTML tables and of lists of tuples, so that each row is one line.

use std::borrow::Cow;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64, u8x64};

use crate::scan::detectors::{slice_from, slice_to};
use crate::simd::{BLOCK_BYTES, Block, Blocks, SetBits};

/// The number of bytes past a block that are searched for the `>` of a tag.
const LOOK_AHEAD: usize = 200;

/// Returns `text` with one row on each line. The length is unchanged, so offsets are valid in both.
pub fn normalize_table_markup(text: &[u8]) -> Cow<'_, [u8]> {
    let (mut layout, mut tags) = (Cow::Borrowed(text), TagState::default());
    let from_first = |first: Option<usize>| first.unwrap_or(text.len())..text.len();
    let (angles, brackets) = (from_first(memchr::memchr(b'<', text)), from_first(memchr::memchr2(b')', b']', text)));
    dispatch!(Level::new(), simd => for (start, block, _) in Blocks::new(simd, text, angles) {
        if (block.match_byte(b'<').any_true() || tags.is_active())
            && let Some(blanked) = tags.blank_tags(block, slice_from(text, start))
        {
            let rest = layout.to_mut().get_mut(start..).unwrap_or_default();
            match rest.first_chunk_mut() {
                Some(whole) => *whole = blanked,
                None => rest.copy_from_slice(slice_to(&blanked, rest.len())),
            }
        }
    });
    dispatch!(Level::new(), simd => for (start, block, _) in Blocks::new(simd, text, brackets) {
        let closers = block.match_any(*b")]") & Block::load_at(simd, text, start + 1, 0).match_any(*b", Vv");
        for position in SetBits(closers.to_bitmask()).map(|offset| start + offset) {
            if let Some(length) = measure_tuple_separator(slice_from(text, position)) {
                break_line(layout.to_mut().get_mut(position..position + length).unwrap_or_default());
            }
        }
    });
    layout
}

/// The state that carries over from one block to the next.
#[derive(Default)]
struct TagState {
    is_in_tag: bool,
    /// Whether the previous block ended in a tag's `>`, or in the whitespace after it.
    is_after_tag: bool,
}

impl TagState {
    #[inline(always)]
    fn is_active(&self) -> bool {
        self.is_in_tag || self.is_after_tag
    }

    /// Returns `block`, the start of `rest`, with its table tags replaced, or `None` if it has none.
    ///
    /// A row tag becomes a line break and a cell tag a `|`. The rest of each, and the whitespace after it, become
    /// spaces.
    #[inline(always)]
    fn blank_tags<S: Simd>(&mut self, block: Block<S>, rest: &[u8]) -> Option<[u8; BLOCK_BYTES]> {
        let simd = block.0.simd;
        let (second, third, fourth) =
            (Block::load_at(simd, rest, 1, 0), Block::load_at(simd, rest, 2, 0), Block::load_at(simd, rest, 3, 0));
        let opening = block.match_byte(b'<') & second.match_byte(b't');
        let short = opening & fourth.match_any(*b"> ");
        let (rows, cells) = (short & third.match_byte(b'r'), short & third.match_any(*b"dh"));
        let others = block.match_byte(b'<') & second.match_byte(b'/') & third.match_byte(b't')
            | opening & third.match_byte(b'b') & fourth.match_byte(b'o');
        let starts = (rows | cells | others).to_bitmask() | u64::from(self.is_in_tag);
        let (closers, spaces) = (block.match_byte(b'>').to_bitmask(), block.match_any(*b" \t\n\r\x0C").to_bitmask());
        let mut inside = extend_runs(starts, !closers);
        self.is_in_tag =
            inside >> 63 != 0 && slice_from(rest, BLOCK_BYTES).iter().take(LOOK_AHEAD).any(|byte| *byte == b'>');
        if !self.is_in_tag {
            inside &= u64::MAX.unbounded_shr(closers.leading_zeros());
        }
        let closed = (inside << 1 | starts) & closers;
        let after = extend_runs(closed << 1 | u64::from(self.is_after_tag), spaces);
        self.is_after_tag = (closed | after) >> 63 != 0;
        let blanks = inside | closed | after;
        let marks = rows.select(b'\n'.simd_into(simd), cells.select(b'|'.simd_into(simd), u8x64::splat(simd, b' ')));
        let bytes = mask8x64::from_bitmask(simd, blanks).select(marks, block.0);
        (blanks != 0).then_some(bytes.to_array())
    }
}

/// Returns the bits of `runs` from each bit of `starts` to the end of its run, using carry propagation.
#[inline(always)]
fn extend_runs(starts: u64, runs: u64) -> u64 {
    (runs.wrapping_add(starts & runs) ^ runs | starts) & runs
}

/// Returns the length of the `), ` or `) VALUES ` that `rest` begins with.
#[inline(always)]
fn measure_tuple_separator(rest: &[u8]) -> Option<usize> {
    let next = match rest {
        [_, b',', next @ ..] => Some(next.trim_ascii_start()).filter(|next| matches!(next, [b'(' | b'[', ..]))?,
        [b')', b' ', b'V' | b'v', _, _, _, _, b'S' | b's', next @ ..]
        | [b')', b'V' | b'v', _, _, _, _, b'S' | b's', next @ ..] => next.trim_ascii_start(),
        _ => return None,
    };
    Some(rest.len() - next.len())
}

#[inline(always)]
fn break_line(markup: &mut [u8]) {
    match markup {
        // The most common length is written directly, to avoid a call to `memset`.
        [first, second, third] => [*first, *second, *third] = *b"\n  ",
        [first, rest @ ..] => {
            *first = b'\n';
            rest.fill(b' ');
        }
        [] => {}
    }
}
