//! SIMD comparisons of 64-byte blocks, for the passes that read every byte of a message.
//!
//! A `simd` parameter is the token for the widest vectors of this processor, which `dispatch!` detects at run time.
//! Only code that is inlined into a `dispatch!` can use them, hence the many `inline(always)` attributes.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64, u8x16, u8x32, u8x64};

pub const BLOCK_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub struct Block<S: Simd>(pub u8x64<S>);

impl<S: Simd> Block<S> {
    /// Loads the bytes of `text` from `start`. Those past its end are `filler`.
    #[inline(always)]
    pub fn load_at(simd: S, text: &[u8], start: usize, filler: u8) -> Self {
        Self(match text.get(start..start.wrapping_add(BLOCK_BYTES)) {
            Some(bytes) => u8x64::from_slice(simd, bytes),
            None => u8x64::from_slice(simd, &pad_block(text.get(start..).unwrap_or_default(), 0, filler)),
        })
    }

    /// Loads the bytes of `text` before `end`, the last in the highest lane. Those before its start are `filler`.
    #[inline(always)]
    pub fn load_before(simd: S, text: &[u8], end: usize, filler: u8) -> Self {
        let earlier = text.get(..end).unwrap_or_default();
        Self(match earlier.last_chunk::<BLOCK_BYTES>() {
            Some(bytes) => u8x64::from_slice(simd, bytes),
            None => u8x64::from_slice(simd, &pad_block(earlier, BLOCK_BYTES - earlier.len(), filler)),
        })
    }

    #[inline(always)]
    pub fn match_byte(self, byte: u8) -> mask8x64<S> {
        self.0.simd_eq(byte)
    }

    /// Matches any of `bytes`. One table lookup covers all that differ in their low four bits; it is built at compile
    /// time.
    #[inline(always)]
    pub fn match_any<const N: usize>(self, bytes: [u8; N]) -> mask8x64<S> {
        let simd = self.0.simd;
        // An unused slot holds the complement of its index, which no byte with those low bits can equal.
        let mut table: [u8; 16] = std::array::from_fn(|low| !(low as u8));
        let mut others = mask8x64::splat(simd, false);
        for byte in bytes {
            match table.get_mut(usize::from(byte & 15)) {
                Some(slot) if *slot == !(byte & 15) => *slot = byte,
                _ => others |= self.match_byte(byte),
            }
        }
        let table = u8x64::block_splat(u8x16::from_slice(simd, &table));
        others | table.swizzle_dyn_within_blocks(self.0 & 15).simd_eq(self.0)
    }

    #[inline(always)]
    pub fn match_range(self, low: u8, high: u8) -> mask8x64<S> {
        (self.0 - low).simd_le(high - low)
    }

    #[inline(always)]
    pub fn match_digits(self) -> mask8x64<S> {
        self.match_range(b'0', b'9')
    }

    /// Matches the letters from `low` to `high`, in either case.
    #[inline(always)]
    pub fn match_letters(self, low: u8, high: u8) -> mask8x64<S> {
        Self(self.0 | 0x20).match_range(low, high)
    }
}

/// An iterator over the blocks that cover a span, each with its offset and a bitset of its bytes inside the span.
pub struct Blocks<'a, S> {
    simd: S,
    text: &'a [u8],
    span: Range<usize>,
}

impl<'a, S: Simd> Blocks<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, text: &'a [u8], span: Range<usize>) -> Self {
        Self { simd, text, span }
    }
}

impl<S: Simd> Iterator for Blocks<'_, S> {
    type Item = (usize, Block<S>, u64);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let Range { start, end } = self.span;
        if start >= end {
            return None;
        }
        self.span.start += BLOCK_BYTES;
        Some((start, Block::load_at(self.simd, self.text, start, b' '), low_bits_mask(end - start)))
    }
}

#[cold]
#[inline(never)]
fn pad_block(part: &[u8], position: usize, filler: u8) -> [u8; BLOCK_BYTES] {
    let mut bytes = [filler; BLOCK_BYTES];
    bytes.get_mut(position..position + part.len()).unwrap_or_default().copy_from_slice(part);
    bytes
}

/// Returns a mask of the lowest `count` bits, or of all bits if `count` is 64 or more.
#[inline(always)]
pub fn low_bits_mask(count: usize) -> u64 {
    if count < BLOCK_BYTES { !(u64::MAX << count) } else { u64::MAX }
}

/// An iterator over the indexes of the set bits, lowest first.
pub struct SetBits(pub u64);

impl Iterator for SetBits {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let index = std::num::NonZeroU64::new(self.0)?.trailing_zeros();
        self.0 &= self.0 - 1;
        Some(index as usize)
    }
}

/// Returns a bit for each digit among the first 32 bytes of `text`. The baseline level needs no run-time dispatch.
#[inline(always)]
pub fn digit_bits(text: &[u8]) -> u64 {
    let Some(head) = text.first_chunk::<32>() else {
        return text.iter().rev().fold(0, |bits, byte| bits << 1 | u64::from(byte.is_ascii_digit()));
    };
    dispatch!(Level::baseline(), simd => {
        (u8x32::from_slice(simd, head) - b'0').simd_le(9).to_bitmask()
    })
}

/// Returns the number of digits that `text` starts with.
#[inline(always)]
pub fn leading_digits(text: &[u8]) -> usize {
    match digit_bits(text).trailing_ones() {
        count @ ..32 => count as usize,
        _ => text.iter().take_while(|byte| byte.is_ascii_digit()).count(),
    }
}
