//! Extracts the clauses before and after a number in prose.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::scan::detectors::{slice_from, slice_range, slice_to};
use crate::simd::{Block, Blocks, SetBits};

const LOOK_BACK: usize = 100;
const LOOK_AHEAD: usize = 40;
/// The maximum distance, in bytes, over which a list of numbers is followed back to its label.
const LIST_LOOK_BACK: usize = 400;
/// A run of this many digits is a separate value with its own label, and so ends the clause.
const MIN_VALUE_DIGITS: usize = 5;
const MIN_ITEM_BYTES: usize = 9;
/// The maximum number of bytes that a rule for the start of a clause reads before that start.
const MAX_BOUNDARY_BYTES: usize = 5;
/// The HTML elements whose names are formatting and not labels.
const LAYOUT_TAGS: [&[u8]; 12] =
    [b"span", b"div", b"label", b"dt", b"dd", b"a", b"b", b"i", b"em", b"strong", b"code", b"font"];

fn is_word_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || !byte.is_ascii()
}

fn count_trailing(text: &[u8], class: impl Fn(&u8) -> bool) -> usize {
    text.iter().rev().take_while(|byte| class(byte)).count()
}

fn last_bytes(text: &[u8], length: usize) -> &[u8] {
    slice_from(text, text.len().saturating_sub(length))
}

/// Returns whether `byte` can be part of a vocabulary entry: a letter, a non-ASCII byte, `#` or `$`.
pub fn may_be_word(byte: &u8) -> bool {
    byte.is_ascii_alphabetic() | !byte.is_ascii() | matches!(byte, b'#' | b'$')
}

/// Returns the offset of the first byte in `span` for which [`may_be_word`] is true.
#[inline(always)]
pub fn next_word(simd: impl Simd, text: &[u8], span: Range<usize>) -> Option<usize> {
    for (position, block, in_range) in Blocks::new(simd, text, span) {
        let words = block.match_letters(b'a', b'z') | block.match_range(b'#', b'$') | block.match_range(0x80, 0xFF);
        if let Some(offset) = SetBits(words.to_bitmask() & in_range).next() {
            return Some(position + offset);
        }
    }
    None
}

/// Returns the range of bytes around `number` that the functions of this module may read.
#[inline]
pub fn get_context_range(number: &Range<usize>) -> Range<usize> {
    number.start.saturating_sub(LIST_LOOK_BACK)..number.end + LOOK_AHEAD
}

/// A clause, and the number of bytes next to its number that were read to find it.
///
/// Those bytes, with all digits treated as equal, are the cache key of the label. A new rule that reads further must
/// include the extra bytes in `read`.
pub struct Clause<'a> {
    pub text: &'a [u8],
    pub read: usize,
}

/// Returns the clause before `number`, and whether the result depends on the length of `number`.
pub fn find_leading_clause<'a>(text: &'a [u8], number: &Range<usize>) -> (Clause<'a>, bool) {
    let all = last_bytes(slice_to(text, number.start), LIST_LOOK_BACK);
    let (earlier, read_for_list, item) = strip_number_list(all, number.len());
    let Clause { text, read } = find_last_clause(last_bytes(earlier, LOOK_BACK));
    let listed = all.len() - earlier.len();
    (Clause { text, read: listed + read.max(read_for_list) }, listed > 0 || item >= MIN_ITEM_BYTES)
}

fn find_last_clause(earlier: &[u8]) -> Clause<'_> {
    let none = |words: &[u8]| Clause { text: &[], read: earlier.len() - words.len() + MAX_BOUNDARY_BYTES };
    let (mut words, [mut has_colon, mut has_equals, mut has_space], mut breaks) = (earlier, [false; 3], 0);
    while let [rest @ .., mark] = words
        && !is_word_byte(mark)
    {
        match mark {
            // A label inside a closed record does not apply after it.
            b'}' => return none(words),
            b':' => has_colon = true,
            b'=' => has_equals = true,
            b' ' => has_space = true,
            _ => breaks += usize::from(*mark == b'\n'),
        }
        words = rest;
    }
    let gap = slice_from(earlier, words.len());
    // A blank line or the end of a sentence also ends the label's scope, unless a colon follows the label.
    if breaks > 1 && !has_colon || ends_sentence(words, gap) {
        return none(words);
    }
    if has_equals && !has_space && !words.ends_with(b" value") {
        let name = count_trailing(words, |byte| is_word_byte(byte) || matches!(byte, b'_' | b'-' | b'.' | b'[' | b']'));
        return Clause { text: last_bytes(earlier, gap.len() + name), read: gap.len() + name + 1 };
    }
    let is_field = has_colon || has_equals;
    let mut head = words;
    loop {
        // No clause starts directly after a letter, unless a full stop follows it.
        if !slice_from(words, head.len()).starts_with(b".") {
            head =
                slice_to(head, head.len() - count_trailing(head, |byte| byte.is_ascii_alphabetic() || *byte == b'_'));
        }
        let ([rest @ .., _], tail) = (head, slice_from(words, head.len())) else {
            return Clause { text: earlier, read: earlier.len() + 1 };
        };
        let starts_clause = match head {
            [.., b'\n' | b'\r' | b';' | b'{'] | [.., b'!' | b'?', b' '] => true,
            [.., 0x82] if head.ends_with("。".as_bytes()) => true,
            // The `dt` of this tag must not be read as the abbreviation of "date".
            [.., b'<', b'd', b't', b'>'] => true,
            [.., b'<'] => !tail.starts_with(b"/") && !tail.contains(&b'<') && tail.len() > 6,
            [.., b','] => is_field || matches!(tail.trim_ascii_start(), [b'"' | b'\'', ..]),
            [.., b'0'..=b'9'] => {
                count_trailing(last_bytes(head, MIN_VALUE_DIGITS), u8::is_ascii_digit) == MIN_VALUE_DIGITS
            }
            [.., b'*', b'*'] => tail.first().is_some_and(u8::is_ascii_digit),
            _ => ends_sentence(head, tail),
        };
        if starts_clause {
            let text = slice_from(earlier, head.len());
            let is_one_byte = matches!(head, [.., b'\n' | b'\r' | b';' | b'{' | b',']);
            return Clause { text, read: text.len() + if is_one_byte { 1 } else { MAX_BOUNDARY_BYTES } };
        }
        head = rest;
    }
}

/// Returns the start of the markup that separates the value at `start` from its label, if there is any.
#[inline(always)]
pub fn find_markup_start(text: &[u8], start: usize) -> Option<usize> {
    let mark =
        slice_to(text, start).iter().rev().take(2 * LOOK_BACK).find(|byte| !matches!(byte, 0..=b' ' | b'"' | b'\''));
    if matches!(mark, Some(b'>' | b'[' | b':')) { read_markup(text, start) } else { None }
}

fn read_markup(text: &[u8], start: usize) -> Option<usize> {
    let earlier = last_bytes(slice_to(text, start), 2 * LOOK_BACK);
    let unquoted = earlier.strip_suffix(b"\"").or_else(|| earlier.strip_suffix(b"'")).unwrap_or(earlier);
    let rest = match unquoted.trim_ascii_end() {
        tags @ [.., b'>'] => strip_layout_tags(tags),
        section @ [.., b'['] => section.strip_suffix(b"<![CDATA["),
        other => other.strip_suffix(b"value:").and_then(strip_value_line),
    }?;
    Some(start - (earlier.len() - rest.len()))
}

/// Removes the trailing layout tags from `earlier`, back to the closing tag of the previous element.
fn strip_layout_tags(earlier: &[u8]) -> Option<&[u8]> {
    let mut rest = None;
    while let Some(open) = rest.unwrap_or(earlier).trim_ascii_end().strip_suffix(b">")
        && let Some(position) = memchr::memrchr(b'<', open)
    {
        let tag = slice_from(open, position + 1);
        let closed = tag.strip_prefix(b"/");
        if !LAYOUT_TAGS.contains(&closed.unwrap_or(tag).split(u8::is_ascii_whitespace).next()?) {
            break;
        }
        rest = Some(slice_to(open, position));
        if closed.is_some() {
            break;
        }
    }
    rest
}

/// Returns `earlier` without trailing whitespace, if its last line is the `name:` or `key:` above a `value:`.
fn strip_value_line(earlier: &[u8]) -> Option<&[u8]> {
    let above = earlier.trim_ascii_end();
    let line = last_bytes(above, count_trailing(above, |byte| *byte != b'\n')).trim_ascii_start();
    let line = line.strip_prefix(b"- ").unwrap_or(line);
    (line.starts_with(b"name:") || line.starts_with(b"key:")).then_some(above)
}

/// Returns whether a sentence ends between `head` and `tail`. A full stop after a short word, as in `Soc. Sec. no. `,
/// marks an abbreviation.
fn ends_sentence(head: &[u8], tail: &[u8]) -> bool {
    tail.starts_with(b". ") && count_trailing(last_bytes(head, 5), u8::is_ascii_alphabetic) == 5
}

fn is_list_separator(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n' | b',' | b';' | b'/' | b'\'' | b'"' | b'-')
}

/// Removes the trailing numbers of about `length` bytes from `earlier`, since the items of a list share one label.
///
/// Also returns the number of bytes read at the end of the remainder, and the length of the number there.
fn strip_number_list(mut earlier: &[u8], length: usize) -> (&[u8], usize, usize) {
    loop {
        let mut rest = slice_to(earlier, earlier.len() - count_trailing(earlier, is_list_separator));
        if matches!(rest.last(), Some(b'd' | b'r' | 0x80..)) {
            for joint in [" and", " or", "、", "和", "及", "或"] {
                rest = rest.strip_suffix(joint.as_bytes()).unwrap_or(rest);
            }
        }
        rest = rest.strip_suffix(b",").unwrap_or(rest);
        let item = count_trailing(rest, |byte| matches!(byte, b'0'..=b'9' | b'-' | b'*'));
        let is_joined = || slice_from(earlier, rest.len()).iter().any(|byte| *byte != b' ');
        if item < MIN_ITEM_BYTES || item.abs_diff(length) > length / 4 || !is_joined() {
            let last_word = count_trailing(last_bytes(rest, 3), |byte| byte.is_ascii_lowercase() || !byte.is_ascii());
            return (earlier, earlier.len() - rest.len() + item + last_word + 1, item);
        }
        earlier = slice_to(rest, rest.len() - item);
    }
}

/// Returns the clause after `number`, and whether it may describe `number` as opposed to the next value.
pub fn find_trailing_clause<'a>(text: &'a [u8], number: &Range<usize>) -> (Clause<'a>, bool) {
    let rest = slice_to(slice_from(text, number.end), LOOK_AHEAD.min(text.len().saturating_sub(number.end)));
    let end = (0..rest.len()).find(|position| ends_at(rest, *position)).unwrap_or(rest.len());
    let read = end + if matches!(rest.get(end), Some(b'!' | b'?' | 0x80..)) { 3 } else { 1 };
    (Clause { text: slice_to(rest, end), read }, !matches!(rest.get(end), Some(b'0'..=b'9' | b':' | b'=')))
}

/// Returns whether a clause ends at `position` in `text`.
#[inline(always)]
pub fn ends_at(text: &[u8], position: usize) -> bool {
    let tail = slice_from(text, position);
    matches!(tail, [b'0'..=b'9' | b',' | b'.' | b':' | b'=' | b'"' | b'\'' | b'|' | b'\t' | b'<' | b')', ..])
        || matches!(tail, [b'\n' | b'\r' | b';', ..] | [b'!' | b'?', b' ', ..])
        || tail.starts_with("。".as_bytes())
}

/// Returns the key in `key: 123`, `key="123"` or `<key>123`, where the number begins at `start`.
pub fn find_field_name(text: &[u8], start: usize) -> Option<&[u8]> {
    let earlier = last_bytes(slice_to(text, start), LOOK_BACK);
    let gap = last_bytes(earlier, count_trailing(earlier, |byte| b" \t:=>\"'*".contains(byte)));
    let words = slice_to(earlier, earlier.len() - gap.len());
    let name = last_bytes(words, count_trailing(words, |byte| is_word_byte(byte) || b"_-.".contains(byte)));
    // `td` is not a field name, since all columns of an HTML table share it.
    (gap.iter().any(|byte| b":=>".contains(byte)) && !name.is_empty() && name != b"td").then_some(name)
}

/// Returns whether the span `value` of `text` has no sentence around `number`. Only then may its key suppress it.
#[inline(always)]
pub fn is_bare(simd: impl Simd, text: &[u8], value: &Range<usize>, number: &Range<usize>) -> bool {
    let around = value.start.max(number.start.saturating_sub(LOOK_AHEAD))..value.end.min(number.end + LOOK_AHEAD);
    let is_link = || {
        slice_range(text, value.clone()).starts_with(b"http")
            && !slice_range(text, around.clone()).iter().any(|byte| b"= ".contains(byte))
    };
    !has_word(simd, text, around.start..number.start) && !has_word(simd, text, number.end..around.end) || is_link()
}

/// Returns whether `span`, which has at most 64 bytes, contains four consecutive letters or a non-ASCII byte.
#[inline(always)]
fn has_word(simd: impl Simd, text: &[u8], span: Range<usize>) -> bool {
    let Some((_, block, in_range)) = Blocks::new(simd, text, span).next() else { return false };
    (match_long_words(block, in_range) | (block.match_range(0x80, 0xFF).to_bitmask() & in_range)) != 0
}

/// Returns a bit for each start of four consecutive letters among the `in_range` bytes of `block`.
#[inline(always)]
pub fn match_long_words<S: Simd>(block: Block<S>, in_range: u64) -> u64 {
    let letters = block.match_letters(b'a', b'z').to_bitmask() & in_range;
    letters & letters >> 1 & letters >> 2 & letters >> 3
}

/// Returns whether `cell` contains a letter near `number`.
pub fn has_letters(text: &[u8], cell: &Range<usize>, number: &Range<usize>) -> bool {
    let near = cell.start.max(number.start.saturating_sub(LOOK_BACK))..cell.end.min(number.end + LOOK_AHEAD);
    slice_range(text, near).iter().any(u8::is_ascii_alphabetic)
}
