//! Decodes escapes, and normalizes look-alike and invisible characters.

use std::ops::{ControlFlow, Range};

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64};

use crate::protocol::json::{decode_unicode_escape, find_common_escapes};
use crate::scan::detectors::{
    Confidence, EncodingHint, SearchOptions, iban, numbers, slice_from, slice_range, slice_to,
};
use crate::scan::mask::Masks;
use crate::simd::{BLOCK_BYTES, Block, Blocks, SetBits, low_bits_mask};

/// The first bytes of escapes and look-alike characters.
pub const FIRST_BYTES: [u8; 7] = [b'\\', b'%', b'&', 0xC2, 0xE2, 0xE3, 0xEF];
/// Blocks overlap by one byte, so that a two-byte escape is entirely within one of them.
const STEP: usize = BLOCK_BYTES - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layer {
    /// The escapes of a JSON string literal, and nothing else.
    JsonString,
    /// Backslash escapes, percent-encoding, character references, full-width forms, odd spaces and dashes.
    Escapes,
    /// Zero-width characters, and the NULs of UTF-16 that was read as bytes.
    Invisible,
}

/// The decoded form of one escape or character of the source.
#[derive(Clone, Copy)]
enum DecodedUnit {
    Byte(u8),
    Char(char),
    Nothing,
}

impl DecodedUnit {
    /// Returns a buffer with the bytes of this unit, and their count.
    #[inline]
    fn to_utf8(self) -> ([u8; 4], usize) {
        let mut bytes = [0; 4];
        match self {
            Self::Byte(byte) => ([byte; 4], 1),
            Self::Char(character) => {
                let length = character.encode_utf8(&mut bytes).len();
                (bytes, length)
            }
            Self::Nothing => (bytes, 0),
        }
    }
}

impl Layer {
    /// Returns `source` with this layer decoded, or `None` if that changes nothing.
    pub fn remove(self, source: &[u8]) -> Option<Vec<u8>> {
        // Each arm is inlined with a constant layer, so each layer gets a specialised loop.
        dispatch!(Level::new(), simd => match self {
            Self::JsonString => Self::JsonString.remove_by_blocks(simd, source),
            Self::Escapes => Self::Escapes.remove_by_blocks(simd, source),
            Self::Invisible => Self::Invisible.remove_by_blocks(simd, source),
        })
    }

    #[inline(always)]
    fn remove_by_blocks(self, simd: impl Simd, source: &[u8]) -> Option<Vec<u8>> {
        let mut output = Unescaper { source, copied: 0, bytes: Vec::new(), length: 0 };
        for start in (0..source.len()).step_by(STEP) {
            let block = Block::load_at(simd, source, start, b' ');
            let unread = !low_bits_mask(output.copied.saturating_sub(start));
            let first_byte_bits = self.first_bytes(block) & low_bits_mask(STEP);
            let common = find_common_escapes(block, first_byte_bits & block.match_byte(b'\\').to_bitmask());
            if (first_byte_bits & unread) != common {
                for position in SetBits(first_byte_bits).map(|offset| start + offset) {
                    if position >= output.copied
                        && let Some((length, decoded)) = self.decode_at(source, position)
                    {
                        output.replace_span(position..position + length, decoded);
                    }
                }
            } else if common != 0 || self == Self::JsonString && output.copied > 0 {
                // Escapes are frequent in a JSON string, so copying every block is faster than branching.
                let in_range = unread & low_bits_mask(STEP.min(source.len() - start));
                output.take_block(block, start, in_range, common);
            }
        }
        if output.copied == 0 {
            return None;
        }
        output.copy_to(source.len());
        output.bytes.truncate(output.length);
        Some(output.bytes)
    }

    /// Maps `masks` for the result of [`Layer::remove`] to the corresponding spans of `source`.
    pub fn restore_masks(self, source: &[u8], masks: Masks) -> Masks {
        if masks.is_empty() {
            return masks;
        }
        let mut masks = masks.into_sorted();
        let mut offsets =
            masks.iter_mut().flat_map(|(span, _)| [(&mut span.start, false), (&mut span.end, true)]).peekable();
        // The length of the source minus that of the decoded text, before the current change.
        let mut shift = 0;
        self.for_each_change(source, |span, decoded| {
            let (start, length) = (span.start - shift, decoded.to_utf8().1);
            while let Some((offset, _)) =
                offsets.next_if(|(position, is_end)| **position < start + length || *is_end && **position == start)
            {
                *offset += shift;
            }
            shift += span.len() - length;
            if offsets.peek().is_some() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        offsets.for_each(|(offset, _)| *offset += shift);
        let mut restored = Masks::default();
        for (span, mut replacement) in masks {
            if self == Self::JsonString {
                let escape = |byte: u8| matches!(byte, b'"' | b'\\').then_some(b'\\').into_iter().chain([byte]);
                replacement = replacement.into_iter().flat_map(escape).collect();
            }
            restored.add_replacement(span, replacement);
        }
        restored
    }

    /// Calls `visit` with each span of `source` that this layer changes, until it returns `Break`.
    fn for_each_change(self, source: &[u8], mut visit: impl FnMut(Range<usize>, DecodedUnit) -> ControlFlow<()>) {
        let mut unread = 0;
        dispatch!(Level::new(), simd => for (start, block, _) in Blocks::new(simd, source, 0..source.len()) {
            for position in SetBits(self.first_bytes(block)).map(|offset| start + offset) {
                if position >= unread
                    && let Some((length, decoded)) = self.decode_at(source, position)
                {
                    unread = position + length;
                    if visit(position..unread, decoded).is_break() {
                        return;
                    }
                }
            }
        });
    }

    /// Returns a bit for each byte of `block` at which a change could begin.
    #[inline(always)]
    fn first_bytes<S: Simd>(self, block: Block<S>) -> u64 {
        match self {
            Self::JsonString => block.match_byte(b'\\').to_bitmask(),
            Self::Escapes => block.match_any(FIRST_BYTES).to_bitmask(),
            Self::Invisible => block.match_any([0, 0xC2, 0xE2, 0xEF]).to_bitmask(),
        }
    }

    /// Returns the length and the decoded form of the change at `position`, if there is one.
    #[inline(always)]
    fn decode_at(self, source: &[u8], position: usize) -> Option<(usize, DecodedUnit)> {
        let character = || first_char(slice_from(source, position));
        let folded = |character: char| Some((character.len_utf8(), DecodedUnit::Byte(to_ascii_equivalent(character)?)));
        let dropped = |character: char| is_invisible(character).then_some((character.len_utf8(), DecodedUnit::Nothing));
        match self {
            Self::JsonString => parse_backslash_escape(slice_from(source, position)),
            Self::Escapes => parse_escape(source, position).or_else(|| folded(character()?)),
            Self::Invisible => dropped(character()?),
        }
    }
}

/// The decoded form of the first `copied` bytes of `source`.
struct Unescaper<'a> {
    source: &'a [u8],
    copied: usize,
    /// The output buffer. Decoding never lengthens a text, so it has the length of `source` plus one block.
    bytes: Vec<u8>,
    length: usize,
}

impl Unescaper<'_> {
    /// Appends the first `length` bytes of `chunk`. All of `chunk` is written, since a fixed-size copy is faster.
    #[inline(always)]
    fn append_chunk(&mut self, chunk: &[u8], length: usize) {
        if let Some(room) = self.bytes.get_mut(self.length..self.length + chunk.len()) {
            room.copy_from_slice(chunk);
        }
        self.length += length;
    }

    /// Appends the source up to `end` unchanged. The caller must then advance `copied`.
    #[inline(always)]
    fn copy_to(&mut self, end: usize) {
        if self.bytes.is_empty() {
            self.bytes = vec![0; self.source.len() + BLOCK_BYTES];
        }
        if self.copied < end {
            match slice_from(self.source, self.copied).first_chunk::<BLOCK_BYTES>() {
                Some(chunk) if end - self.copied <= BLOCK_BYTES => self.append_chunk(chunk, end - self.copied),
                _ => self.append_chunk(slice_range(self.source, self.copied..end), end - self.copied),
            }
        }
    }

    #[inline(always)]
    fn replace_span(&mut self, span: Range<usize>, decoded: DecodedUnit) {
        let (bytes, length) = decoded.to_utf8();
        self.copy_to(span.start);
        self.append_chunk(&bytes, length);
        self.copied = span.end;
    }

    /// Appends the `in_range` bytes of the `block` at `start`, decoding the `common` escapes in one vector operation.
    #[inline(always)]
    fn take_block<S: Simd>(&mut self, block: Block<S>, start: usize, in_range: u64, common: u64) {
        let (simd, mut bytes) = (block.0.simd, block.0);
        let escaped = mask8x64::from_bitmask(simd, common << 1);
        for (letter, control) in [(b'n', b'\n'), (b'r', b'\r'), (b't', b'\t')] {
            bytes = (escaped & block.match_byte(letter)).select(control.simd_into(simd), bytes);
        }
        let kept = in_range & !common | common << 1;
        self.copy_to(start);
        self.append_chunk(bytes.compress(mask8x64::from_bitmask(simd, kept)).as_array(), kept.count_ones() as usize);
        self.copied = start + STEP + (common >> (STEP - 1)) as usize;
    }
}

/// Returns what the escape or look-alike character at `position`, if there is one, could conceal.
#[inline(always)]
pub fn detect_encoding_hint(text: &[u8], position: usize) -> EncodingHint {
    // Fast path for common punctuation: 、。《》 and curly quotes, then ！（），：；？
    match slice_from(text, position) {
        [0xE3, 0x80, 0x81..0xC0, ..] | [0xE2, 0x80, 0x98..=0x9F, ..] => EncodingHint::None,
        [0xEF, 0xBC, 0x81 | 0x88 | 0x89 | 0x8C | 0x9A | 0x9B | 0x9F, ..] => EncodingHint::Labels,
        _ => detect_rare_encoding_hint(text, position),
    }
}

#[inline(never)]
fn detect_rare_encoding_hint(text: &[u8], position: usize) -> EncodingHint {
    let (character, length, is_escape) = match parse_escape(text, position) {
        Some((length, DecodedUnit::Char(character))) => (character, length, true),
        Some(_) => return EncodingHint::Numbers,
        None => match first_char(slice_from(text, position)) {
            Some(character) => (character, character.len_utf8(), false),
            None => return EncodingHint::None,
        },
    };
    let neighbours = [slice_to(text, position).last(), text.get(position + length)];
    let touches = |class: fn(&u8) -> bool| neighbours.into_iter().flatten().any(class);
    let hides_number = match to_ascii_equivalent(character) {
        // An escape ends in a letter or digit, which would otherwise be read as part of the following word.
        _ if is_escape
            && (character.is_ascii() || text.get(position + length).is_some_and(u8::is_ascii_alphanumeric)) =>
        {
            true
        }
        Some(b' ' | b'-' | b'.' | b'+') => touches(u8::is_ascii_digit),
        Some(output) => output.is_ascii_alphanumeric() || b"%&\\/_".contains(&output),
        None if is_invisible(character) => touches(u8::is_ascii_alphanumeric),
        None if is_escape => false,
        None => return EncodingHint::None,
    };
    if hides_number { EncodingHint::Numbers } else { EncodingHint::Labels }
}

/// Returns the character of up to three bytes that `text` starts with.
#[inline]
fn first_char(text: &[u8]) -> Option<char> {
    let low = |byte: u8| u32::from(byte & 0x3F);
    match *text {
        [byte @ ..0x80, ..] => Some(byte.into()),
        [first @ 0xC2..=0xDF, second @ 0x80..0xC0, ..] => char::from_u32(low(first) << 6 | low(second)),
        [first @ 0xE1..=0xEF, second @ 0x80..0xC0, third @ 0x80..0xC0, ..] => {
            char::from_u32(low(first & 0x0F) << 12 | low(second) << 6 | low(third))
        }
        _ => None,
    }
}

/// Returns the ASCII character that `character` looks like.
#[inline]
fn to_ascii_equivalent(character: char) -> Option<u8> {
    match character {
        '\u{FF01}'..='\u{FF5E}' => u8::try_from(u32::from(character) - 0xFEE0).ok(),
        '\u{A0}' | '\u{2000}'..='\u{200A}' | '\u{202F}' | '\u{205F}' | '\u{3000}' => Some(b' '),
        '\u{2010}'..='\u{2015}' | '\u{2212}' | '\u{FE58}' | '\u{FE63}' => Some(b'-'),
        '\u{B7}' | '\u{30FB}' => Some(b'.'),
        '│' | '┃' | '║' | '┆' => Some(b'|'),
        _ => None,
    }
}

#[inline]
fn is_invisible(character: char) -> bool {
    matches!(character, '\0' | '\u{AD}' | '\u{200B}'..='\u{200F}' | '\u{202A}'..='\u{202E}' | '\u{2060}'..='\u{2069}')
        || matches!(character, '\u{FE00}'..='\u{FE0F}' | '\u{FEFF}')
}

/// Returns the length and the decoded form of the escape at `position`.
#[inline]
fn parse_escape(text: &[u8], position: usize) -> Option<(usize, DecodedUnit)> {
    match slice_from(text, position) {
        rest @ [b'\\', ..] => parse_backslash_escape(rest),
        [b'%', rest @ ..] => {
            let byte = u8::try_from(parse_hex(rest, 2)?).ok()?;
            (!is_wildcard(text, position)).then_some((3, DecodedUnit::Byte(byte)))
        }
        [b'&', rest @ ..] => {
            parse_character_reference(rest).map(|(length, character)| (length + 1, DecodedUnit::Char(character)))
        }
        _ => None,
    }
}

#[inline]
fn parse_hex(text: &[u8], length: usize) -> Option<u32> {
    text.get(..length)?.iter().try_fold(0, |value, digit| Some(value << 4 | char::from(*digit).to_digit(16)?))
}

#[inline(always)]
fn parse_backslash_escape(text: &[u8]) -> Option<(usize, DecodedUnit)> {
    let [_, letter, rest @ ..] = text else { return None };
    let byte = match letter {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'f' => 0x0C,
        b'"' | b'\'' | b'\\' | b'/' => *letter,
        b'x' => return Some((4, DecodedUnit::Byte(u8::try_from(parse_hex(rest, 2)?).ok()?))),
        b'U' => return Some((10, DecodedUnit::Char(char::from_u32(parse_hex(rest, 8)?)?))),
        b'u' => return parse_unicode_escape(text),
        _ => return None,
    };
    Some((2, DecodedUnit::Byte(byte)))
}

/// Parses `text`, which starts with `\u`. A lone surrogate decodes to U+FFFD.
fn parse_unicode_escape(text: &[u8]) -> Option<(usize, DecodedUnit)> {
    let (code, length) = decode_unicode_escape(text)?;
    Some((length, DecodedUnit::Char(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))))
}

/// Parses `text`, which follows `&`, as an HTML or XML character reference that can be part of a number.
fn parse_character_reference(text: &[u8]) -> Option<(usize, char)> {
    let (digits, radix) = match text {
        [b'#', b'x' | b'X', digits @ ..] => (digits, 16),
        [b'#', digits @ ..] => (digits, 10),
        _ => {
            let names = [("nbsp;", ' '), ("thinsp;", ' '), ("ndash;", '-'), ("shy;", '\u{AD}'), ("amp;#", '&')];
            let (name, character) = names.into_iter().find(|(name, _)| text.starts_with(name.as_bytes()))?;
            return Some((name.trim_end_matches('#').len(), character));
        }
    };
    let length = digits.iter().take(8).position(|byte| *byte == b';')?;
    let code = u32::from_str_radix(str::from_utf8(slice_to(digits, length)).ok()?, radix).ok()?;
    Some((text.len() - digits.len() + length + 1, char::from_u32(code)?))
}

/// Returns whether the `%` at `percent` is an SQL wildcard. In `LIKE '%4111111111111111%'`, `%41` is not an `A`.
fn is_wildcard(text: &[u8], percent: usize) -> bool {
    let (start, mut found) = (percent + 1, Vec::new());
    // `%20` to `%2F` are punctuation that often precedes numbers in URLs, so they need stronger evidence.
    let min_confidence = if text.get(start) == Some(&b'2') { Confidence::Certain } else { Confidence::Likely };
    match slice_from(text, start) {
        [b'0'..=b'9', b'0'..=b'9', b'0'..=b'9', ..] => numbers::detect_at(text, start, SearchOptions::ANY, &mut found),
        [b'A'..=b'F', b'A'..=b'F', b'0'..=b'9', ..] => found.extend(iban::detect_iban(text, start, SearchOptions::ANY)),
        _ => {}
    }
    found.iter().any(|candidate| candidate.confidence >= min_confidence)
}

#[cfg(test)]
mod tests {
    use super::Layer;

    /// `restore_masks` uses `for_each_change`, which must therefore agree with `remove` byte for byte.
    #[test]
    fn removing_by_blocks_makes_the_same_changes_as_one_by_one() {
        let pieces = ["\\", "\\\\", "\\n", "\\\"", "\\/", "t", "\\u53f7", "%31", "１", "\u{200B}", ""];
        for layer in [Layer::JsonString, Layer::Escapes, Layer::Invisible] {
            for (lead, offset) in
                ["", "\\r"].into_iter().flat_map(|lead| (52..66).chain([125]).map(move |position| (lead, position)))
            {
                for choice in 0..2 * 11usize.pow(3) {
                    let [a, b, c] = [2, 22, 242].map(|cursor| pieces[choice / cursor % 11]);
                    let source = format!("{lead}{}{a}{b}{c}{}", "a".repeat(offset), "z".repeat(choice % 2 * 70));
                    let (source, mut expected, mut copied) = (source.as_bytes(), Vec::new(), 0);
                    layer.for_each_change(source, |span, decoded| {
                        let (bytes, length) = decoded.to_utf8();
                        expected.extend([&source[copied..span.start], &bytes[..length]].concat());
                        copied = span.end;
                        std::ops::ControlFlow::Continue(())
                    });
                    expected.extend(&source[copied..]);
                    assert_eq!(layer.remove(source), (copied > 0).then_some(expected), "{}", source.escape_ascii());
                }
            }
        }
    }
}
