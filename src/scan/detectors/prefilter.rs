//! The SIMD pass over every byte, which reports the few offsets at which a candidate or an encoding could begin.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u64x8};

use super::{leading_digits, numbers, slice_from};
use crate::simd::{BLOCK_BYTES, Block, SetBits, low_bits_mask};

/// The distance between 64-byte windows. They overlap, so that a hit can depend on the next sixteen bytes.
const STEP: usize = 48;
/// The number of windows that are processed at once, as the lanes of one vector.
const LANES: usize = 8;
const CLASSES: usize = 7;

#[derive(Clone, Copy)]
pub enum PrefilterHit {
    /// A run of this many digits: nine or more, or what may be the first group of a printed number.
    Digits(u32),
    /// Two letters and two digits, and then a separator or eleven more word characters.
    Iban,
    /// Fifteen base64 characters, which is the encoded length of the shortest number.
    Base64,
    /// The first byte of what may be an escape, or a look-alike or invisible character.
    Escape,
}

/// Selects the runs of digits that are reported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DigitFilter {
    /// Runs that begin a word, unless no detector can match them.
    Possible,
    /// All runs that begin a word.
    All,
    InsideWords,
}

/// An iterator over the hits in a text, in order.
pub struct Prefilter<'a> {
    text: &'a [u8],
    numbers: DigitFilter,
    /// The offset of the next window.
    unread: usize,
    /// The byte classes of the previous window.
    previous: [u64; CLASSES],
    /// The hits in the windows that were read last. The first `yielded` of them have been returned.
    hits: Vec<(usize, PrefilterHit)>,
    yielded: usize,
}

impl<'a> Prefilter<'a> {
    /// Creates a prefilter for `text` from `start`, which must not be inside a word.
    #[inline]
    pub fn new(text: &'a [u8], start: usize, numbers: DigitFilter) -> Self {
        Self { text, numbers, unread: start, previous: [0; CLASSES], hits: Vec::new(), yielded: 0 }
    }

    /// Skips the hits before `position`, which must not be inside a word.
    #[inline]
    pub fn skip_to(&mut self, position: usize) {
        if position > self.unread {
            (self.unread, self.previous) = (position, [0; CLASSES]);
        }
        self.yielded += self.hits.iter().skip(self.yielded).take_while(|(cursor, _)| *cursor < position).count();
    }

    #[inline(never)]
    fn refill_hits(&mut self) {
        self.hits.clear();
        self.yielded = 0;
        dispatch!(Level::new(), simd => while self.hits.is_empty() && self.unread < self.text.len() {
            // For a short text, zeroing the large matrices would take longer than the scan.
            if self.text.len() - self.unread <= LANES * STEP {
                self.read_windows::<{ LANES + 1 }>(simd);
            } else {
                self.read_windows::<{ 4 * LANES + 1 }>(simd);
            }
        });
    }

    /// Collects the hits of up to `ROWS - 1` windows. Several short loops are much faster than one long loop, and the
    /// second processes eight windows at once.
    #[inline(always)]
    fn read_windows<const ROWS: usize>(&mut self, simd: impl Simd) {
        let (text, first) = (self.text, self.unread);
        let count = (text.len() - first).div_ceil(STEP).min(ROWS - 1);
        self.unread += count * STEP;
        // Row 0 holds the previous window.
        let (mut classes, mut last) = (BitsetMatrix::<CLASSES, ROWS>::new(), self.previous);
        classes.set_row(0, last);
        for window in 0..count {
            last = classify_bytes(Block::load_at(simd, text, first + window * STEP, b'"'));
            classes.set_row(window + 1, last);
        }
        self.previous = last;

        let (mut hit_bits, mut with_long, mut with_hits) = (BitsetMatrix::<5, ROWS>::new(), 0, 0);
        for row in (0..count).step_by(LANES) {
            let lanes @ [digits, iban, base64, escape, long] =
                find_hits(classes.get_lanes(simd, row), classes.get_lanes(simd, row + 1), self.numbers);
            hit_bits.set_lanes(row, lanes);
            with_long |= long.simd_ne(0).to_bitmask() << row;
            with_hits |= (digits | iban | base64 | escape).simd_ne(0).to_bitmask() << row;
        }

        for window in SetBits(with_long) {
            let ([digit, ..], [mut digits, .., long]) = (classes.get_row(window + 1), hit_bits.get_row(window));
            let start = first + window * STEP;
            for offset in SetBits(long) {
                let length = count_digits_at(text, start, digit, offset);
                digits |=
                    u64::from(!numbers::is_definite_non_match(slice_from(text, start + offset), length)) << offset;
            }
            hit_bits.set_row(window, [digits]);
            with_hits |= u64::from(digits != 0) << window;
        }

        for window in SetBits(with_hits) {
            let ([digit, ..], [digits, iban, base64, escape, _]) =
                (classes.get_row(window + 1), hit_bits.get_row(window));
            let start = first + window * STEP;
            for offset in SetBits(digits | iban | base64 | escape) {
                let has = |bits: u64| bits >> offset & 1 != 0;
                let position = start + offset;
                // These three hits start on different bytes, but base64 can start with a digit or a letter.
                if has(digits) {
                    self.hits
                        .push((position, PrefilterHit::Digits(count_digits_at(text, start, digit, offset) as u32)));
                } else if has(iban) {
                    self.hits.push((position, PrefilterHit::Iban));
                } else if has(escape) {
                    self.hits.push((position, PrefilterHit::Escape));
                }
                if has(base64) {
                    self.hits.push((position, PrefilterHit::Base64));
                }
            }
        }
    }
}

impl Iterator for Prefilter<'_> {
    type Item = (usize, PrefilterHit);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.yielded >= self.hits.len() && self.unread < self.text.len() {
            self.refill_hits();
        }
        let hits = *self.hits.get(self.yielded)?;
        self.yielded += 1;
        Some(hits)
    }
}

/// Returns the length of the digit run at `offset` in the window at `start`, whose digit bitset is `digit`.
#[inline(always)]
fn count_digits_at(text: &[u8], start: usize, digit: u64, offset: usize) -> usize {
    let count = (digit >> offset).trailing_ones() as usize;
    if offset + count < BLOCK_BYTES { count } else { leading_digits(slice_from(text, start + offset)) }
}

/// Returns a bitset over the bytes of `block` for each class that [`find_hits`] uses.
#[inline(always)]
fn classify_bytes<S: Simd>(block: Block<S>) -> [u64; CLASSES] {
    let coded = Block(block.0 | 0x20).match_any(*b"ux/").to_bitmask();
    let odd = block.match_any([b'%', b'&', 0, 0xC2, 0xE2, 0xE3, 0xEF]).to_bitmask();
    [
        block.match_digits().to_bitmask(),
        block.match_letters(b'a', b'z').to_bitmask(),
        block.match_any(*b"+-/_").to_bitmask(),
        block.match_byte(b'.').to_bitmask(),
        block.match_byte(b'1').to_bitmask(),
        block.match_any(*b"+- .").to_bitmask(),
        block.match_byte(b'\\').to_bitmask() & coded >> 1 | odd,
    ]
}

/// Returns a bitset for each [`PrefilterHit`] over the first [`STEP`] bytes of eight windows. The last bitset has the
/// numbers that are hits only if they pass a checksum.
#[inline(always)]
fn find_hits<S: Simd>(
    previous: [u64x8<S>; CLASSES],
    window: [u64x8<S>; CLASSES],
    numbers: DigitFilter,
) -> [u64x8<S>; 5] {
    let [digit, letter, base64_sign, dot, one, separator, escape] = window;
    let [earlier_digit, earlier_letter, earlier_sign, earlier_dot, ..] = previous;
    let (word, earlier_word) = (digit | letter, earlier_digit | earlier_letter);
    let long_word = match_runs(word | base64_sign, 15);
    let encoded = long_word & !shift_from_previous(word | base64_sign, earlier_word | earlier_sign, 1);
    // One letter may precede a word, since it may belong to an escape such as `\n`.
    let may_start = !(shift_from_previous(word, earlier_word, 1) & shift_from_previous(word, earlier_word, 2))
        | if numbers == DigitFilter::InsideWords { u64::MAX } else { 0 };
    let first_digit = may_start & digit & !shift_from_previous(digit, earlier_digit, 1);
    let (nine, thirteen) = (match_runs(digit, 9), match_runs(digit, 13));
    let group = digit & !shift_from_previous(digit, earlier_digit, 1) & match_runs(digit, 3);
    // Every grouping has a second group of three digits or more, which dates lack,
    // and a group of four or more, which IP addresses and rows of small numbers lack.
    let grouped = group
        & match_runs(digit | separator, 11)
        & any_bit_within(group >> 1, 11)
        & any_bit_within(match_runs(digit, 4), 13);
    let (mut digits, mut long) = (first_digit & (nine | grouped), u64x8::splat(digit.simd, 0));
    if numbers == DigitFilter::Possible {
        // An exponent can turn a fraction into an integer, and it may lie past the end of the window.
        let has_exponent = match_digits_before(digit, letter | 1 << (BLOCK_BYTES - 1));
        let is_fraction = nine
            & shift_from_previous(dot, earlier_dot, 1)
            & shift_from_previous(digit, earlier_digit, 2)
            & !has_exponent;
        // No detector matches ten or twelve digits, and thirteen that start with 1 are a timestamp in milliseconds.
        let is_other = match_runs(digit, 10) & !(word >> 10)
            | match_runs(digit, 12) & !(word >> 12)
            | one & thirteen & !(word >> 13);
        digits &= !(is_fraction | is_other);
        (digits, long) = (digits & !thirteen, digits & thirteen);
    }
    let iban = may_start & match_runs(letter, 2) & match_runs(digit, 2) >> 2 & (long_word | separator >> 4);
    let is_number = nine & !match_digits_before(digit, letter | base64_sign);
    let in_range = low_bits_mask(STEP);
    [digits & in_range, iban & in_range, encoded & !is_number & in_range, escape & in_range, long & in_range]
}

/// Shifts `bits` forward by `back` bytes, filling in from `earlier`, the bitset of the previous window.
#[inline(always)]
fn shift_from_previous<S: Simd>(bits: u64x8<S>, earlier: u64x8<S>, back: u32) -> u64x8<S> {
    bits << back | earlier >> (STEP as u32 - back) & low_bits_mask(back as usize)
}

/// Returns the positions from which up to 32 digits lead to a bit of `ends`.
#[inline(always)]
fn match_digits_before<S: Simd>(digit: u64x8<S>, ends: u64x8<S>) -> u64x8<S> {
    let (mut found, mut run) = (digit & ends >> 1, digit);
    for step in [1, 2, 4, 8, 16] {
        found |= run & found >> step;
        run &= run >> step;
    }
    found
}

/// Returns the positions at which `length` consecutive bits of `bits` are set.
#[inline(always)]
fn match_runs<S: Simd>(mut bits: u64x8<S>, length: u32) -> u64x8<S> {
    let mut covered = 1;
    while covered < length {
        let step = covered.min(length - covered);
        bits &= bits >> step;
        covered += step;
    }
    bits
}

/// Returns the positions at which any of `length` consecutive bits of `bits` is set.
#[inline(always)]
fn any_bit_within<S: Simd>(bits: u64x8<S>, length: u32) -> u64x8<S> {
    !match_runs(!bits, length)
}

/// Bitsets with a row for each window, stored by column so that eight rows load as one vector.
struct BitsetMatrix<const COLUMNS: usize, const ROWS: usize>([[u64; ROWS]; COLUMNS]);

impl<const COLUMNS: usize, const ROWS: usize> BitsetMatrix<COLUMNS, ROWS> {
    #[inline(always)]
    fn new() -> Self {
        Self([[0; ROWS]; COLUMNS])
    }

    #[inline(always)]
    fn get_row(&self, row: usize) -> [u64; COLUMNS] {
        self.0.each_ref().map(|column| column.get(row).copied().unwrap_or(0))
    }

    /// Sets the first `N` columns of `row` to `values`.
    #[inline(always)]
    fn set_row<const N: usize>(&mut self, row: usize, values: [u64; N]) {
        for (column, value) in self.0.iter_mut().zip(values) {
            if let Some(slot) = column.get_mut(row) {
                *slot = value;
            }
        }
    }

    #[inline(always)]
    fn get_lanes<S: Simd>(&self, simd: S, first_row: usize) -> [u64x8<S>; COLUMNS] {
        let mut lanes = [u64x8::splat(simd, 0); COLUMNS];
        for (column, lanes) in self.0.iter().zip(&mut lanes) {
            if let Some(rows) = column.get(first_row..first_row + LANES) {
                *lanes = u64x8::from_slice(simd, rows);
            }
        }
        lanes
    }

    #[inline(always)]
    fn set_lanes<S: Simd>(&mut self, first_row: usize, lanes: [u64x8<S>; COLUMNS]) {
        for (column, lanes) in self.0.iter_mut().zip(lanes) {
            if let Some(rows) = column.get_mut(first_row..first_row + LANES) {
                lanes.store_slice(rows);
            }
        }
    }
}
