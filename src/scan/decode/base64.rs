//! Decodes base64 that contains text: in either alphabet, padded or not, on one line or wrapped.

use std::ops::Range;

use ::base64::Engine;
use ::base64::alphabet::STANDARD;
use ::base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::scan::detectors::{ends_in_escape, slice_from, slice_range, slice_to};
use crate::scan::mask::Masks;
use crate::simd::{Blocks, SetBits};

/// The number of decoded bytes that determine whether a whole run is decoded.
const SAMPLE_BYTES: usize = 48;
/// The maximum length of a URL path that may precede base64 within one run.
const MAX_PATH_PREFIX_BYTES: usize = 96;
const MIN_RUN_BYTES: usize = 15;
/// Encoders wrap at 60, 64 or 76 characters.
const MIN_WRAPPED_LINE_BYTES: usize = 40;
const NOT_BASE64: u8 = 0xFF;

const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new()
        .with_encode_padding(false)
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The six-bit value of each character of either alphabet.
static SEXTETS: [u8; 256] = {
    let mut table = [NOT_BASE64; 256];
    let (mut rest, mut byte) = (table.as_mut_slice(), 0u8);
    while let [slot, tail @ ..] = rest {
        *slot = match byte {
            b'A'..=b'Z' => byte - b'A',
            b'a'..=b'z' => byte - b'a' + 26,
            b'0'..=b'9' => byte - b'0' + 52,
            b'+' | b'-' => 62,
            b'/' | b'_' => 63,
            _ => NOT_BASE64,
        };
        (rest, byte) = (tail, byte.wrapping_add(1));
    }
    table
};

#[inline]
fn decode_sextet(character: u8) -> u8 {
    SEXTETS.get(usize::from(character)).copied().unwrap_or(NOT_BASE64)
}

fn run_length(text: &[u8]) -> usize {
    dispatch!(Level::new(), simd => read_run(simd, text, 0).0)
}

/// Returns the end of the base64 characters at `start`, and whether they are only hex digits and dashes.
#[inline(always)]
fn read_run(simd: impl Simd, text: &[u8], start: usize) -> (usize, bool) {
    let mut is_hex = true;
    for (position, block, _) in Blocks::new(simd, text, start..text.len()) {
        let characters = block.match_digits() | block.match_letters(b'a', b'z') | block.match_any(*b"+-/_");
        let hex = block.match_digits() | block.match_letters(b'a', b'f') | block.match_byte(b'-');
        let length = characters.to_bitmask().trailing_ones();
        is_hex &= hex.to_bitmask().trailing_ones() == length;
        if length < u64::BITS {
            return (position + length as usize, is_hex);
        }
    }
    (text.len(), is_hex)
}

/// Returns the offset at which encoded text begins in the base64 characters that start at `run`.
#[inline(always)]
pub fn find_text_start(simd: impl Simd, text: &[u8], run: usize) -> Option<usize> {
    let (end, is_hex) = read_run(simd, text, run);
    // This is a hash or a UUID. The base64 of three digits always has a non-hex character, and that of words almost
    // always.
    if is_hex {
        return None;
    }
    let mut fallback_start = None;
    let mut is_start = |start: usize| {
        let characters = slice_range(text, start..end);
        let is_text = decodes_to_text(characters);
        // Hex digits can decode to text by chance, so a later start is preferred.
        if is_text && starts_with_hex(characters) {
            fallback_start.get_or_insert(start);
            return false;
        }
        is_text
    };
    if is_start(run) {
        return Some(run);
    }
    // The run may start with the letter of `\n`, the sign of a diff line, or a path.
    let has_lead = ends_in_escape(slice_to(text, run + 1)) || matches!(text.get(run), Some(b'+' | b'-'));
    if has_lead && is_start(run + 1) {
        return Some(run + 1);
    }
    for (position, block, in_range) in Blocks::new(simd, text, run..end.min(run + MAX_PATH_PREFIX_BYTES)) {
        let mut starts = SetBits(block.match_byte(b'/').to_bitmask() & in_range).map(|slash| position + slash + 1);
        if let Some(start) = starts.find(|start| is_start(*start)) {
            return Some(start);
        }
    }
    match fallback_start {
        Some(start) if !read_run(simd, text, start).1 => Some(start),
        _ => None,
    }
}

#[inline(never)]
fn decodes_to_text(run: &[u8]) -> bool {
    may_be_text(run) && begins_like_text(run)
}

fn starts_with_hex(run: &[u8]) -> bool {
    run.iter().take(MIN_RUN_BYTES).all(|character| character.is_ascii_hexdigit() || *character == b'-')
}

/// A branch-free prefilter that is true whenever [`begins_like_text`] is, and for few identifiers and hashes.
#[inline(always)]
fn may_be_text(run: &[u8]) -> bool {
    let Some(head) = run.first_chunk::<12>() else { return false };
    // Decodes the first seven bytes and half of the eighth.
    let bytes = head.iter().take(10).fold(0, |bits, character| bits << 6 | u64::from(decode_sextet(*character))) << 4;
    let high = bytes & 0x8080_8080_8080_8080;
    let (of_two, of_three) = (high & bytes << 1, high & bytes << 1 & bytes << 2);
    let continuations = of_two >> 8 | of_three >> 16 | (of_three & bytes << 3) >> 24;
    let may_be_utf8 = continuations == high & !of_two;
    may_be_utf8 | (run.len() >= SAMPLE_BYTES / 3 * 4) | may_be_utf16(run)
}

/// Returns whether the start of `run` decodes to text. Identifiers and hashes soon decode to a control byte.
#[inline(never)]
fn begins_like_text(run: &[u8]) -> bool {
    let (mut sample, mut length) = ([0; SAMPLE_BYTES], 0);
    for (quad, slot) in run.as_chunks::<4>().0.iter().zip(sample.as_chunks_mut::<3>().0) {
        let [a, b, c, d] = quad.map(decode_sextet);
        if a | b | c | d == NOT_BASE64 {
            break;
        }
        *slot = [a << 2 | b >> 4, b << 4 | c >> 2, c << 6 | d];
        length += 3;
        if slot.iter().any(|byte| is_control(*byte)) {
            return begins_like_utf16(run);
        }
    }
    // A full sample may be in a legacy encoding such as GBK. A shorter one must be UTF-8 or UTF-16.
    length == SAMPLE_BYTES
        || length >= MIN_RUN_BYTES / 4 * 3
            && (str::from_utf8(slice_to(&sample, length)).err().is_none_or(|error| error.error_len().is_none())
                || begins_like_utf16(run))
}

/// Returns whether `run` may encode a byte-order mark, or a NUL in one of its first two bytes.
#[inline(always)]
fn may_be_utf16(run: &[u8]) -> bool {
    matches!(run, [b'/', b'/' | b'v', ..] | [b'A', ..] | [_, _, b'A' | b'B', ..])
}

fn begins_like_utf16(run: &[u8]) -> bool {
    may_be_utf16(run) && {
        let mut head = [0; 12];
        LENIENT.decode_slice(slice_to(run, 16), &mut head) == Ok(head.len())
            && Utf16::detect_byte_order(&head).is_some()
    }
}

#[inline]
fn is_control(byte: u8) -> bool {
    matches!(byte, 0..=0x08 | 0x0E..=0x1A | 0x1C..=0x1F)
}

/// Returns whether `bytes` are text in some encoding. About one byte in ten of compressed data is a control byte.
pub fn is_text(bytes: &[u8]) -> bool {
    if let Some(text) = Utf16::detect_byte_order(bytes).and_then(|order| order.decode(bytes)) {
        return is_text(text.as_bytes());
    }
    let controls = bytes.iter().filter(|byte| is_control(**byte)).count();
    let is_utf8 = simdutf8::basic::from_utf8(bytes).is_ok();
    // A PDF can be all ASCII and still contain text in encoded streams.
    !bytes.starts_with(b"%PDF-")
        && if is_utf8 { controls * 20 <= bytes.len() } else { controls == 0 && bytes.len() >= 16 }
}

#[derive(Clone, Copy)]
enum Utf16 {
    Little,
    Big,
}

impl Utf16 {
    fn detect_byte_order(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0xFF, 0xFE, ..] | [9..=0x7E, 0, 9..=0x7E, 0, 9..=0x7E, 0, ..] => Some(Self::Little),
            [0xFE, 0xFF, ..] | [0, 9..=0x7E, 0, 9..=0x7E, 0, 9..=0x7E, ..] => Some(Self::Big),
            _ => None,
        }
    }

    fn decode(self, bytes: &[u8]) -> Option<String> {
        let (pairs, []) = bytes.as_chunks::<2>() else { return None };
        let unit = if matches!(self, Self::Little) { u16::from_le_bytes } else { u16::from_be_bytes };
        char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
    }

    fn encode(self, text: &[u8]) -> Vec<u8> {
        let pair = if matches!(self, Self::Little) { u16::to_le_bytes } else { u16::to_be_bytes };
        String::from_utf8_lossy(text).encode_utf16().flat_map(pair).collect()
    }
}

/// One run of base64 and its decoded content.
pub struct Base64Run<'a> {
    source: &'a [u8],
    /// The spans of the lines in `source`. The last one includes the padding.
    lines: Vec<Range<usize>>,
    content: Vec<u8>,
    utf16: Option<Utf16>,
}

impl<'a> Base64Run<'a> {
    /// Decodes the run at `start` in `source`, including further lines for as long as they look wrapped.
    pub fn from_offset(source: &'a [u8], start: usize) -> Option<Self> {
        let mut line = start..start + run_length(slice_from(source, start));
        let (width, mut lines) = (line.len(), Vec::new());
        while line.len() == width && width >= MIN_WRAPPED_LINE_BYTES && width.is_multiple_of(4) {
            let gap = slice_from(source, line.end).iter().take_while(|byte| byte.is_ascii_whitespace()).count();
            let next = line.end + gap..line.end + gap + run_length(slice_from(source, line.end + gap));
            let is_prose = source.get(next.end) == Some(&b' ') || next.len() % 4 == 1;
            if next.is_empty()
                || next.len() > width
                || is_prose
                || !slice_range(source, line.end..next.start).contains(&b'\n')
            {
                break;
            }
            lines.push(std::mem::replace(&mut line, next));
        }
        // A single leftover character encodes no whole byte.
        line.end -= usize::from(line.len() % 4 == 1);
        lines.push(line);
        Self::decode(source, lines)
    }

    /// Decodes all of `source` from `start`, if that is only base64 and whitespace.
    pub fn from_remainder(source: &'a [u8], mut start: usize) -> Option<Self> {
        let mut lines = Vec::new();
        loop {
            start += slice_from(source, start).iter().take_while(|byte| byte.is_ascii_whitespace()).count();
            let line = start..start + run_length(slice_from(source, start));
            if line.is_empty() {
                let is_end = slice_from(source, start).iter().all(|byte| *byte == b'=' || byte.is_ascii_whitespace());
                return if is_end { Self::decode(source, lines) } else { None };
            }
            start = line.end;
            lines.push(line);
        }
    }

    fn decode(source: &'a [u8], mut lines: Vec<Range<usize>>) -> Option<Self> {
        let mut characters = Vec::new();
        for line in &lines {
            characters.extend(slice_range(source, line.clone()).iter().map(|character| match character {
                b'-' => b'+',
                b'_' => b'/',
                other => *other,
            }));
        }
        let bytes = LENIENT.decode(characters).ok()?;
        if let Some(last) = lines.last_mut() {
            last.end += slice_from(source, last.end).iter().take(2).take_while(|character| **character == b'=').count();
        }
        Some(match Utf16::detect_byte_order(&bytes).and_then(|order| Some((order, order.decode(&bytes)?))) {
            Some((order, text)) => Self { source, lines, content: text.into_bytes(), utf16: Some(order) },
            None => Self { source, lines, content: bytes, utf16: None },
        })
    }

    pub fn content(&self) -> &[u8] {
        &self.content
    }

    pub fn end(&self) -> usize {
        self.lines.last().map_or(0, |line| line.end)
    }

    /// Converts `masks` for the content into masks for the source, preserving its alphabet, padding and line breaks.
    pub fn restore_masks(&self, masks: Masks) -> Masks {
        if masks.is_empty() {
            return masks;
        }
        let masked = masks.apply_to(&self.content);
        let mut characters = match self.utf16 {
            Some(order) => LENIENT.encode(order.encode(&masked)),
            None => LENIENT.encode(masked),
        };
        let raw = || self.lines.iter().flat_map(|line| slice_range(self.source, line.clone()));
        if raw().any(|character| matches!(character, b'-' | b'_')) {
            characters = characters.replace('+', "-").replace('/', "_");
        }
        // The segments of a JWT are never padded, even where their length is a multiple of four.
        if raw().count().is_multiple_of(4) && self.source.get(self.end()) != Some(&b'.') {
            characters.push_str(&"=".repeat(characters.len().next_multiple_of(4) - characters.len()));
        }
        let (mut restored, mut rest) = (Masks::default(), characters.as_bytes());
        for line in &self.lines {
            let length = if line.end == self.end() { rest.len() } else { line.len().min(rest.len()) };
            restored.add_replacement(line.clone(), slice_to(rest, length).to_vec());
            rest = slice_from(rest, length);
        }
        restored
    }
}
