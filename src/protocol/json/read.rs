//! Validates a JSON text and builds its index in a single pass.

use std::borrow::Cow;
use std::collections::HashSet;

use bytes::Bytes;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x32};

use super::string::{UNICODE_ESCAPE_BYTES, find_common_escapes, parse_unicode_escape, unescape_string};
use super::{Document, Entry};
use crate::simd::{BLOCK_BYTES, Block};

/// In an object with at most this many keys, duplicates are found by pairwise comparison, which is faster than hashing.
const MAX_SMALL_OBJECT_KEYS: usize = 64;

/// A number literal of at most this length and without an exponent is always within the range of a double.
const MAX_ALWAYS_FINITE_LENGTH: usize = 300;

/// Why a JSON text was rejected, and where. It never quotes the text, which may be sensitive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{kind} at byte {offset}")]
pub struct JsonError {
    pub kind: JsonErrorKind,
    pub offset: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum JsonErrorKind {
    #[error("invalid UTF-8")]
    Encoding,
    #[error("invalid JSON")]
    Syntax,
    #[error("JSON that ends too soon")]
    Truncated,
    #[error("a duplicate key")]
    DuplicateKey,
    #[error("nesting deeper than the json_depth limit")]
    TooDeep,
    #[error("a number too large for a double")]
    NumberRange,
    #[error("a text of 2 GiB or more")]
    TooLong,
}

type ReadResult<T = ()> = Result<T, JsonErrorKind>;

pub(super) fn parse_document(bytes: Bytes, max_depth: usize) -> Result<Document, JsonError> {
    // Every offset must fit in an `Entry` beside the flag.
    if bytes.len() >= Entry::ESCAPED_FLAG as usize {
        return Err(JsonError { kind: JsonErrorKind::TooLong, offset: 0 });
    }
    if let Err(error) = simdutf8::compat::from_utf8(&bytes) {
        return Err(JsonError { kind: JsonErrorKind::Encoding, offset: error.valid_up_to() });
    }
    let mut reader = Reader {
        bytes: &bytes,
        offset: 0,
        // A large index is reserved in advance: unused capacity takes no physical memory, but reallocated copies do.
        entries: Vec::with_capacity(if bytes.len() > 1 << 20 { bytes.len() / 4 } else { 64 }),
        open_keys: Vec::with_capacity(16),
        has_lone_surrogate: false,
    };
    match reader.read_document(max_depth) {
        Ok(()) => Ok(Document { entries: reader.entries, has_lone_surrogate: reader.has_lone_surrogate, bytes }),
        Err(JsonErrorKind::Syntax) if reader.offset >= bytes.len() => {
            Err(JsonError { kind: JsonErrorKind::Truncated, offset: bytes.len() })
        }
        Err(kind) => Err(JsonError { kind, offset: reader.offset }),
    }
}

/// A recursive-descent parser. Each `read_*` method consumes one production and appends its entries.
struct Reader<'a> {
    bytes: &'a [u8],
    /// The offset of the next unread byte or, after a failure, of the error.
    offset: usize,
    entries: Vec<Entry>,
    /// The keys of every object that is still open, innermost last.
    open_keys: Vec<Entry>,
    has_lone_surrogate: bool,
}

impl<'a> Reader<'a> {
    fn read_document(&mut self, max_depth: usize) -> ReadResult {
        self.read_value(max_depth)?;
        if self.peek_token().is_some() { Err(JsonErrorKind::Syntax) } else { Ok(()) }
    }

    #[inline]
    fn peek_byte(&self) -> Option<u8> {
        self.bytes.get(self.offset).copied()
    }

    /// Skips white space, and returns the next byte without consuming it.
    #[inline]
    fn peek_token(&mut self) -> Option<u8> {
        while matches!(self.peek_byte()?, b' ' | b'\t' | b'\r' | b'\n') {
            self.offset += 1;
        }
        self.peek_byte()
    }

    /// Skips white space, consumes `token` if it is the next byte, and returns whether it was.
    #[inline]
    fn consume_token(&mut self, token: u8) -> bool {
        let is_present = self.peek_token() == Some(token);
        self.offset += usize::from(is_present);
        is_present
    }

    /// Appends an entry that spans from `start` to the current offset.
    #[inline]
    fn push_entry(&mut self, start: usize, flags: u32) -> Entry {
        let entry = Entry { start: start as u32, extent: self.offset as u32 | flags };
        self.entries.push(entry);
        entry
    }

    #[inline(always)]
    fn read_value(&mut self, remaining_depth: usize) -> ReadResult {
        match self.peek_token() {
            Some(b'"') => self.read_string().map(drop),
            Some(b'{') => self.read_container(remaining_depth, b'}'),
            Some(b'[') => self.read_container(remaining_depth, b']'),
            Some(b't') => self.read_keyword(b"true"),
            Some(b'f') => self.read_keyword(b"false"),
            Some(b'n') => self.read_keyword(b"null"),
            _ => self.read_number(),
        }
    }

    #[inline(never)]
    fn read_container(&mut self, remaining_depth: usize, closing_bracket: u8) -> ReadResult {
        let remaining_depth = remaining_depth.checked_sub(1).ok_or(JsonErrorKind::TooDeep)?;
        let opening_index = self.entries.len();
        let first_key = self.open_keys.len();
        self.push_entry(self.offset, 0);
        self.offset += 1;
        if !self.consume_token(closing_bracket) {
            loop {
                if closing_bracket == b'}' {
                    self.read_key()?;
                }
                self.read_value(remaining_depth)?;
                if !self.consume_token(b',') {
                    break;
                }
            }
            if !self.consume_token(closing_bracket) {
                return Err(JsonErrorKind::Syntax);
            }
        }
        if let Some(key) = self.find_duplicate_key(first_key) {
            self.offset = key.start as usize;
            return Err(JsonErrorKind::DuplicateKey);
        }
        self.open_keys.truncate(first_key);
        let closing_index = self.entries.len() as u32;
        self.push_entry(self.offset - 1, 0);
        if let Some(entry) = self.entries.get_mut(opening_index) {
            entry.extent = closing_index;
        }
        Ok(())
    }

    #[inline]
    fn read_key(&mut self) -> ReadResult {
        if self.peek_token() != Some(b'"') {
            return Err(JsonErrorKind::Syntax);
        }
        let key = self.read_string()?;
        self.open_keys.push(key);
        if self.consume_token(b':') { Ok(()) } else { Err(JsonErrorKind::Syntax) }
    }

    /// Returns the first duplicate among the `open_keys` from `first_key` on, which belong to the innermost object.
    #[expect(clippy::indexing_slicing, reason = "the keys from `first_key` on are strings that this reader consumed")]
    fn find_duplicate_key(&self, first_key: usize) -> Option<Entry> {
        let keys = &self.open_keys[first_key..];
        let get_raw_key = |key: &Entry| &self.bytes[key.string_contents()];
        if keys.len() <= MAX_SMALL_OBJECT_KEYS && !keys.iter().any(|key| key.is_escaped()) {
            // A 256-bit filter on a hash of the length and the last two bytes avoids most comparisons.
            let mut seen_hashes = [0u64; 4];
            for (key_index, key) in keys.iter().enumerate() {
                let name = get_raw_key(key);
                let hash = name.iter().rev().take(2).fold(name.len(), |hash, byte| hash * 11 + usize::from(*byte));
                let (word, bit) = (&mut seen_hashes[hash / 64 % 4], 1 << (hash % 64));
                if *word & bit != 0 && keys.iter().take(key_index).any(|earlier_key| get_raw_key(earlier_key) == name) {
                    return Some(*key);
                }
                *word |= bit;
            }
            return None;
        }
        let mut seen_keys: HashSet<Cow<'a, [u8]>> = HashSet::with_capacity(keys.len());
        let decode_key = |key: &Entry| {
            if key.is_escaped() {
                Cow::Owned(unescape_string(get_raw_key(key)).into_bytes())
            } else {
                Cow::Borrowed(get_raw_key(key))
            }
        };
        keys.iter().find(|key| !seen_keys.insert(decode_key(key))).copied()
    }

    /// Reads a string. The fast path handles the common case of fewer than 32 bytes without an escape.
    #[inline(always)]
    fn read_string(&mut self) -> ReadResult<Entry> {
        let start = self.offset;
        self.offset += 1;
        if let Some(prefix) = self.bytes.get(self.offset..).and_then(<[u8]>::first_chunk::<32>) {
            let length = find_special_byte(prefix);
            if prefix.get(length) == Some(&b'"') {
                self.offset += length + 1;
                return Ok(self.push_entry(start, 0));
            }
        }
        self.read_long_string(start)
    }

    #[inline(never)]
    fn read_long_string(&mut self, start: usize) -> ReadResult<Entry> {
        dispatch!(Level::new(), simd => self.read_string_blocks(simd, start))
    }

    #[inline(always)]
    fn read_string_blocks(&mut self, simd: impl Simd, start: usize) -> ReadResult<Entry> {
        let (mut flags, mut block_start) = (0, self.offset);
        loop {
            // The block is padded with NUL, a control byte, so an unterminated string fails at the end of input.
            let (mut special_bits, common_escape_bits) =
                classify_block(Block::load_at(simd, self.bytes, block_start, 0));
            let mut next_block_start = block_start + BLOCK_BYTES;
            while special_bits != 0 {
                let bit_index = special_bits.trailing_zeros();
                self.offset = block_start + bit_index as usize;
                match self.peek_byte() {
                    Some(b'"') => {
                        self.offset += 1;
                        flags |= if common_escape_bits.trailing_zeros() < bit_index { Entry::ESCAPED_FLAG } else { 0 };
                        return Ok(self.push_entry(start, flags));
                    }
                    Some(b'\\') => self.read_escape()?,
                    _ => return Err(JsonErrorKind::Syntax),
                }
                flags = Entry::ESCAPED_FLAG;
                // Clears the bits of the escape, which may extend into the next block.
                special_bits &= u64::MAX.unbounded_shl((self.offset - block_start) as u32);
                next_block_start = next_block_start.max(self.offset);
            }
            flags |= if common_escape_bits != 0 { Entry::ESCAPED_FLAG } else { 0 };
            block_start = next_block_start;
        }
    }

    #[inline]
    fn read_escape(&mut self) -> ReadResult {
        self.offset += 1;
        match self.peek_byte() {
            Some(b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't') => self.offset += 1,
            Some(b'u') => {
                let unit = parse_unicode_escape(self.bytes, self.offset - 1).ok_or(JsonErrorKind::Syntax)?;
                self.offset += 5;
                match unit {
                    0xD800..0xDC00 if matches!(parse_unicode_escape(self.bytes, self.offset), Some(0xDC00..0xE000)) => {
                        self.offset += UNICODE_ESCAPE_BYTES
                    }
                    0xD800..0xE000 => self.has_lone_surrogate = true,
                    _ => {}
                }
            }
            _ => return Err(JsonErrorKind::Syntax),
        }
        Ok(())
    }

    /// Reads `keyword`, which is `true`, `false` or `null`.
    fn read_keyword(&mut self, keyword: &[u8]) -> ReadResult {
        let start = self.offset;
        if self.bytes.get(start..start + keyword.len()) != Some(keyword) {
            return Err(JsonErrorKind::Syntax);
        }
        self.offset += keyword.len();
        self.push_entry(start, 0);
        Ok(())
    }

    #[inline]
    fn read_number(&mut self) -> ReadResult {
        let start = self.offset;
        self.offset += usize::from(self.peek_byte() == Some(b'-'));
        if self.peek_byte() == Some(b'0') {
            self.offset += 1;
        } else {
            self.consume_digits()?;
        }
        if self.peek_byte() == Some(b'.') {
            self.offset += 1;
            self.consume_digits()?;
        }
        let has_exponent = matches!(self.peek_byte(), Some(b'e' | b'E'));
        if has_exponent {
            self.offset += 1;
            self.offset += usize::from(matches!(self.peek_byte(), Some(b'+' | b'-')));
            self.consume_digits()?;
        }
        let may_overflow = has_exponent || self.offset - start > MAX_ALWAYS_FINITE_LENGTH;
        if may_overflow && !self.bytes.get(start..self.offset).is_some_and(is_finite_double) {
            self.offset = start;
            return Err(JsonErrorKind::NumberRange);
        }
        self.push_entry(start, 0);
        Ok(())
    }

    /// Consumes one or more decimal digits.
    #[inline]
    fn consume_digits(&mut self) -> ReadResult {
        let start = self.offset;
        while self.peek_byte().is_some_and(|byte| byte.is_ascii_digit()) {
            self.offset += 1;
        }
        if self.offset == start { Err(JsonErrorKind::Syntax) } else { Ok(()) }
    }
}

fn is_finite_double(literal: &[u8]) -> bool {
    let Ok(literal) = str::from_utf8(literal) else { return false };
    literal.parse().is_ok_and(f64::is_finite)
}

/// Returns two bitmasks for `block`, which must not start inside an escape. The first has the quotes, backslashes and
/// control bytes that need individual handling. The second has the starts of common escapes, which need none.
#[inline(always)]
fn classify_block<S: Simd>(block: Block<S>) -> (u64, u64) {
    let special_bits = (block.match_range(0, 0x1F) | block.match_any(*b"\"\\")).to_bitmask();
    let common_escape_bits = find_common_escapes(block, block.match_byte(b'\\').to_bitmask());
    (special_bits & !(common_escape_bits | common_escape_bits << 1), common_escape_bits)
}

/// Returns the offset of the first quote, backslash or control byte in `bytes`, or 32 if there is none.
#[inline(always)]
fn find_special_byte(bytes: &[u8; 32]) -> usize {
    let special_bits = dispatch!(Level::baseline(), simd => {
        let lanes = u8x32::from_slice(simd, bytes);
        (lanes.simd_le(0x1F) | lanes.simd_eq(b'"') | lanes.simd_eq(b'\\')).to_bitmask()
    });
    (special_bits as u32).trailing_zeros() as usize
}
