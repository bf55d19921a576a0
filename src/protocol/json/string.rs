//! JSON string literals: unescaping, quoting and case folding.

use fearless_simd::prelude::*;

use crate::simd::Block;

/// The length of a `\uXXXX` escape, which is the longest encoding of one byte of a string.
pub(super) const UNICODE_ESCAPE_BYTES: usize = 6;

/// Returns the bits of the bitmask `backslashes` that start `\"`, `\/`, `\n`, `\r` or `\t` in `block`. These are nearly
/// all escapes in practice. A backslash that follows another is excluded, because it may be the end of `\\`.
#[inline(always)]
pub(crate) fn find_common_escapes<S: Simd>(block: Block<S>, backslashes: u64) -> u64 {
    backslashes & !(backslashes << 1) & block.match_any(*b"\"/nrt").to_bitmask() >> 1
}

/// Returns the UTF-16 code unit of the `\uXXXX` escape at `offset`, or `None` if there is no such escape.
#[inline]
pub(super) fn parse_unicode_escape(bytes: &[u8], offset: usize) -> Option<u32> {
    let digits = bytes.get(offset..offset + UNICODE_ESCAPE_BYTES)?.strip_prefix(b"\\u")?;
    digits.iter().try_fold(0, |unit, digit| Some(unit * 16 + char::from(*digit).to_digit(16)?))
}

/// Decodes the escape sequences in `raw`, which is the contents of a string literal. An unpaired surrogate becomes
/// U+FFFD, as do invalid UTF-8 and a trailing backslash, neither of which occurs in a parsed document.
pub fn unescape_string(mut raw: &[u8]) -> String {
    let mut text = Vec::with_capacity(raw.len());
    while let Some(backslash_offset) = memchr::memchr(b'\\', raw) {
        let (literal, remainder) = raw.split_at(backslash_offset);
        text.extend_from_slice(literal);
        let (code_point, escape_length) = decode_escape(remainder);
        let character = char::from_u32(code_point).unwrap_or(char::REPLACEMENT_CHARACTER);
        text.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        (_, raw) = remainder.split_at(escape_length);
    }
    text.extend_from_slice(raw);
    String::from_utf8(text).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

/// Returns the code point and the length of the `\uXXXX` escape or the surrogate pair that `bytes` starts with. An
/// unpaired surrogate is returned unchanged.
#[inline]
pub(crate) fn decode_unicode_escape(bytes: &[u8]) -> Option<(u32, usize)> {
    let unit = parse_unicode_escape(bytes, 0)?;
    if let high @ 0xD800..0xDC00 = unit
        && let Some(low @ 0xDC00..0xE000) = parse_unicode_escape(bytes, UNICODE_ESCAPE_BYTES)
    {
        return Some((0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00), 2 * UNICODE_ESCAPE_BYTES));
    }
    Some((unit, UNICODE_ESCAPE_BYTES))
}

/// Returns the code point and the length of the escape sequence that `bytes` starts with.
#[inline]
fn decode_escape(bytes: &[u8]) -> (u32, usize) {
    if let Some(decoded) = decode_unicode_escape(bytes) {
        return decoded;
    }
    match bytes.get(1) {
        Some(b'b') => (0x08, 2),
        Some(b'f') => (0x0C, 2),
        Some(b'n') => (0x0A, 2),
        Some(b'r') => (0x0D, 2),
        Some(b't') => (0x09, 2),
        Some(&byte) => (byte.into(), 2),
        None => (char::REPLACEMENT_CHARACTER.into(), 1),
    }
}

/// Appends `text` to `output` as a JSON string literal.
pub fn write_quoted(output: &mut Vec<u8>, text: &str) {
    // Writing a string to memory cannot fail.
    let _ = serde_json::to_writer(output, text);
}

/// Returns `text` as a JSON string literal.
pub fn quote_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Folds the case of `key`. Two keys fold to the same characters if a case-insensitive parser, such as Go's or .NET's,
/// treats them as equal.
pub fn fold_case(key: &str) -> impl Iterator<Item = char> {
    // The pass through upper case unifies characters that share an upper-case form, such as `ſ` and `s`.
    // Those parsers fold U+0130 to `i`, whereas `to_lowercase` expands it to two characters.
    key.chars()
        .map(|character| if character == '\u{130}' { 'i' } else { character })
        .flat_map(char::to_lowercase)
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
}
