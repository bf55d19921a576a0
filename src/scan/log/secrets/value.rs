//! Finds the end of a secret whose start is known. Where the syntax is ambiguous, the longer reading is taken.

use std::ops::Range;

use crate::scan::detectors::{slice_from, slice_to};

/// The HTTP authentication schemes that precede a credential.
const SCHEMES: [&str; 4] = ["bearer ", "basic ", "digest ", "token "];
/// The maximum length of the name in a `name=` that ends the previous value.
const MAX_FIELD_NAME_BYTES: usize = 40;

/// How far a value extends. Except in a `Line` or `SqlRows`, a value that starts with a quote ends at the closing quote.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueSyntax {
    /// To the next whitespace or `&name=`.
    Word,
    /// To the next `name=` field, or else to the end of the line and over any lines that are indented further.
    Phrase,
    /// To the end of the line.
    Line,
    /// The value of a quoted key: to the matching bracket, or else to the next comma or closing bracket.
    Literal,
    /// To the closing XML tag.
    ElementText,
    /// To the end of a word that may be written in groups of digits.
    Digits,
    /// To the `);` that ends an SQL statement, or else to the end of the text.
    SqlRows,
}

/// Returns the span of the value that starts at `start` in `text`, without quotes, or `None` if it is empty.
pub fn find_value(text: &[u8], start: usize, syntax: ValueSyntax) -> Option<Range<usize>> {
    let rest = slice_from(text, start);
    let span = match (syntax, rest) {
        (ValueSyntax::Line, _) => start..start + measure_line(rest),
        (ValueSyntax::SqlRows, _) => start..start + measure_sql_rows(rest),
        (ValueSyntax::ElementText, _) => start..start + measure_element_text(rest),
        (_, [quote @ (b'"' | b'\''), quoted @ ..]) => start + 1..start + 1 + measure_quoted(quoted, *quote),
        (ValueSyntax::Literal, _) | (ValueSyntax::Word, [b'[' | b'{', ..]) => start..start + measure_literal(rest),
        (ValueSyntax::Word, _) => start..start + measure_word(rest),
        (ValueSyntax::Phrase, _) => start..start + measure_phrase(text, start),
        (ValueSyntax::Digits, _) => start..start + measure_digits(rest),
    };
    (!span.is_empty()).then_some(span)
}

fn measure_line(text: &[u8]) -> usize {
    memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len())
}

/// Returns the length of `text` up to a closing tag on its first line, or else of that line.
fn measure_element_text(text: &[u8]) -> usize {
    let is_end = |offset: &usize| matches!(slice_from(text, *offset), [b'<', b'/', ..] | [b'\n' | b'\r', ..]);
    let indentation = text.len() - text.trim_ascii_start().len();
    (indentation..text.len()).find(is_end).unwrap_or(text.len())
}

/// Returns the length of `text` up to the closing `quote`. A backslash escapes a quote, and so does doubling it.
fn measure_quoted(text: &[u8], quote: u8) -> usize {
    let mut length = 0;
    while let Some(&byte) = text.get(length) {
        if byte == b'\\' || byte == quote && text.get(length + 1) == Some(&quote) {
            length += 2;
        } else if byte == quote {
            break;
        } else {
            length += 1;
        }
    }
    length.min(text.len())
}

fn measure_literal(text: &[u8]) -> usize {
    let (mut length, mut depth) = (0, 0usize);
    while let Some(&byte) = text.get(length) {
        match byte {
            b'"' | b'\'' => length += 1 + measure_quoted(slice_from(text, length + 1), byte),
            b'[' | b'{' => depth += 1,
            b']' | b'}' | b',' | b'\n' | b'\r' if depth == 0 => break,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        length += 1;
    }
    length.min(text.len())
}

fn measure_sql_rows(text: &[u8]) -> usize {
    let mut length = 0;
    loop {
        match slice_from(text, length) {
            [] => return text.len(),
            [b')', b';', ..] => return length + 1,
            [quote @ (b'"' | b'\''), quoted @ ..] => length += 1 + measure_quoted(quoted, *quote),
            _ => {}
        }
        length += 1;
    }
}

fn measure_word(text: &[u8]) -> usize {
    let has_scheme =
        |scheme: &&str| text.get(..scheme.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(scheme.as_bytes()));
    let mut length = match SCHEMES.into_iter().find(has_scheme) {
        Some(scheme) => text.len() - slice_from(text, scheme.len()).trim_ascii_start().len(),
        None => 0,
    };
    while let Some(&byte) = text.get(length) {
        if byte.is_ascii_whitespace() || byte == b'&' && starts_with_field(slice_from(text, length + 1)) {
            break;
        }
        length += 1;
    }
    length
}

fn measure_phrase(text: &[u8], start: usize) -> usize {
    let rest = slice_from(text, start);
    // After `name: ` the line is one value. After `name=` further fields may follow it.
    let has_fields = slice_to(text, start).ends_with(b"=");
    let mut length = 0;
    while let Some(&byte) = rest.get(length) {
        if matches!(byte, b'\n' | b'\r') {
            return length + measure_continuation_lines(text, start + length);
        }
        if has_fields && matches!(byte, b'&' | b';' | b' ') && starts_with_field(slice_from(rest, length + 1)) {
            break;
        }
        length += 1;
    }
    length
}

/// Returns the length of the lines after `line_end` that are indented further than the line that ends there.
fn measure_continuation_lines(text: &[u8], line_end: usize) -> usize {
    let is_line_break = |byte: &u8| matches!(byte, b'\n' | b'\r');
    let line_start = slice_to(text, line_end).iter().rposition(is_line_break).map_or(0, |offset| offset + 1);
    // In YAML a list marker is part of the indentation of the key after it, and a list may align with its key.
    let measure_indentation = |line: &[u8]| line.iter().take_while(|byte| matches!(byte, b' ' | b'\t' | b'-')).count();
    let key_indentation = measure_indentation(slice_from(text, line_start));
    let (mut length, mut offset) = (0, 0);
    for line in slice_from(text, line_end).split(is_line_break) {
        offset += line.len();
        if !line.trim_ascii().is_empty() {
            if measure_indentation(line) <= key_indentation {
                break;
            }
            length = offset;
        }
        offset += 1;
    }
    length
}

fn measure_digits(text: &[u8]) -> usize {
    let mut length = 0;
    loop {
        match slice_from(text, length) {
            [b' ', b'0'..=b'9', ..] | [b'!'..=b'+' | b'-'..=b'~', ..] => length += 1,
            _ => return length,
        }
    }
}

/// Returns whether `text` starts with `name=` and a value, as opposed to base64 that ends in padding.
fn starts_with_field(text: &[u8]) -> bool {
    let is_name_byte = |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.');
    let name_length = text.iter().take(MAX_FIELD_NAME_BYTES).take_while(is_name_byte).count();
    name_length > 0
        && matches!(slice_from(text, name_length), [b'=', next, ..] if *next != b'=' && !next.is_ascii_whitespace())
}
