//! A view of one value inside a [`Document`].

use std::borrow::Cow;
use std::ops::Range;

use serde_json::{Number, Value};

use super::string::{UNICODE_ESCAPE_BYTES, fold_case, unescape_string, write_quoted};
use super::{Document, Entry};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// A value, or the key of an object member, which is a string.
///
/// Only this module creates nodes, always from an index that the reader wrote, and the reader has validated the bytes.
/// The lookups below therefore cannot fail. They have no fallback value, because an empty value would pass every check:
/// a violated invariant panics, which ends the task before it forwards the message.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    document: &'a Document,
    index: u32,
}

impl<'a> Node<'a> {
    pub(super) fn new(document: &'a Document, index: u32) -> Self {
        Self { document, index }
    }

    #[inline]
    #[expect(clippy::indexing_slicing, reason = "`index` refers to an entry of `document`")]
    fn entry(self) -> Entry {
        self.document.entries[self.index as usize]
    }

    pub fn document(self) -> &'a Document {
        self.document
    }

    #[inline]
    #[expect(clippy::indexing_slicing, reason = "every entry starts within the document")]
    pub fn kind(self) -> Type {
        match self.document.bytes[self.entry().start as usize] {
            b'"' => Type::String,
            b'{' => Type::Object,
            b'[' => Type::Array,
            b't' | b'f' => Type::Boolean,
            b'n' => Type::Null,
            _ => Type::Number,
        }
    }

    #[inline]
    fn is_container(self) -> bool {
        matches!(self.kind(), Type::Object | Type::Array)
    }

    /// Returns the closing bracket of a container, or `self` for a scalar.
    #[inline]
    fn last_token(self) -> Self {
        if self.is_container() { Self::new(self.document, self.entry().extent) } else { self }
    }

    /// Returns the byte range of the value in the document, including quotes and brackets.
    #[inline]
    pub fn span(self) -> Range<usize> {
        self.entry().start as usize..self.last_token().entry().end()
    }

    /// Returns the bytes of the value exactly as they are in the document.
    #[inline]
    #[expect(clippy::indexing_slicing, reason = "the span of every value is within the document")]
    pub fn raw(self) -> &'a [u8] {
        &self.document.bytes[self.span()]
    }

    /// Returns [`Node::raw`] as a `str`.
    pub fn raw_json(self) -> &'a str {
        as_validated_str(self.raw())
    }

    /// Returns the bytes between the quotes of a string, with escape sequences intact, or `None` for any other type.
    #[inline]
    #[expect(clippy::indexing_slicing, reason = "the span of a string includes both quotes")]
    pub fn raw_string_contents(self) -> Option<&'a [u8]> {
        if self.kind() != Type::String {
            return None;
        }
        Some(&self.document.bytes[self.entry().string_contents()])
    }

    /// Returns whether this is a string that contains an escape sequence.
    #[inline]
    pub fn has_escapes(self) -> bool {
        self.entry().is_escaped()
    }

    /// Returns the unescaped contents of a string, or `None` for any other type.
    pub fn as_str(self) -> Option<Cow<'a, str>> {
        let raw = self.raw_string_contents()?;
        Some(if self.has_escapes() { Cow::Owned(unescape_string(raw)) } else { Cow::Borrowed(as_validated_str(raw)) })
    }

    /// Returns whether this is a string whose unescaped contents equal `text`.
    #[inline]
    pub fn eq_str(self, text: &str) -> bool {
        match self.raw_string_contents() {
            Some(raw) if self.has_escapes() => {
                raw.len() <= UNICODE_ESCAPE_BYTES * text.len() && unescape_string(raw) == text
            }
            raw => raw == Some(text.as_bytes()),
        }
    }

    /// Returns whether this is a string that differs from `text`, but only by case.
    pub fn is_case_variant_of(self, text: &str) -> bool {
        match self.raw_string_contents() {
            Some(raw) if !self.has_escapes() && raw.is_ascii() && text.is_ascii() => {
                raw.eq_ignore_ascii_case(text.as_bytes()) && raw != text.as_bytes()
            }
            _ => self.as_str().is_some_and(|string| string != text && fold_case(&string).eq(fold_case(text))),
        }
    }

    pub fn as_bool(self) -> Option<bool> {
        if self.kind() == Type::Boolean { Some(self.raw() == b"true") } else { None }
    }

    /// Returns the literal of a number, or `None` for any other type.
    pub fn as_number_literal(self) -> Option<&'a str> {
        if self.kind() == Type::Number { Some(self.raw_json()) } else { None }
    }

    /// Returns the unescaped contents of a string or the literal of a number.
    pub fn as_str_or_number(self) -> Option<Cow<'a, str>> {
        self.as_str().or_else(|| self.as_number_literal().map(Cow::Borrowed))
    }

    /// Returns the unescaped contents of a string or key, or the raw JSON of any other value.
    pub fn to_text(self) -> Cow<'a, str> {
        self.as_str().unwrap_or_else(|| self.raw_json().into())
    }

    /// Iterates over the direct children if this is a container of `container_type`. An object yields keys and values.
    #[inline]
    fn iter_children(self, container_type: Type) -> Elements<'a> {
        let end_index = if self.kind() == container_type { self.entry().extent } else { 0 };
        Elements { next: Self::new(self.document, self.index + 1), end_index }
    }

    /// Iterates over the items of an array. The iterator is empty for any other type.
    #[inline]
    pub fn elements(self) -> Elements<'a> {
        self.iter_children(Type::Array)
    }

    /// Iterates over the keys and values of an object. The iterator is empty for any other type.
    #[inline]
    pub fn members(self) -> Members<'a> {
        Members(self.iter_children(Type::Object))
    }

    /// Returns the value of the member `key`, or `None` if it is missing or this is not an object.
    #[inline]
    pub fn get(self, key: &str) -> Option<Self> {
        self.members().find(|(name, _)| name.eq_str(key)).map(|(_, value)| value)
    }

    /// Returns the value of the member `key`, unless it is missing or `null`.
    #[inline]
    pub fn get_non_null(self, key: &str) -> Option<Self> {
        self.get(key).filter(|value| value.kind() != Type::Null)
    }

    /// Returns the value at the path `keys` through nested objects.
    pub fn get_path(self, keys: &[&str]) -> Option<Self> {
        keys.iter().try_fold(self, |node, key| node.get(key))
    }

    /// Returns the value of the member `key` if it is a string.
    pub fn get_str(self, key: &str) -> Option<Cow<'a, str>> {
        self.get(key)?.as_str()
    }

    /// Appends a canonical form to `output` that does not depend on key order, white space or escape sequences.
    /// Number literals are copied unchanged. The form is not JSON: it is hashed into stored idempotency records, so it
    /// must not change.
    pub fn write_canonical(self, output: &mut Vec<u8>) {
        match self.kind() {
            Type::String => write_quoted(output, &self.to_text()),
            Type::Null | Type::Boolean | Type::Number => output.extend_from_slice(self.raw()),
            Type::Array => {
                output.push(b'[');
                for item in self.elements() {
                    item.write_canonical(output);
                    output.push(b',');
                }
                output.push(b']');
            }
            Type::Object => {
                let mut members: Vec<_> = self.members().collect();
                members.sort_by_cached_key(|(key, _)| key.to_text());
                output.push(b'{');
                for child in members.into_iter().flat_map(|(key, value)| [key, value]) {
                    child.write_canonical(output);
                    output.push(b',');
                }
                output.push(b'}');
            }
        }
    }

    /// Copies the value into a `serde_json` tree, for cold paths. Integers that exceed 64 bits become doubles.
    pub fn to_value(self) -> Value {
        match self.kind() {
            Type::Null => Value::Null,
            Type::Boolean => Value::Bool(self.raw() == b"true"),
            Type::Number => match self.raw_json().parse() {
                Ok(number) => Value::Number(number),
                // `serde_json` rounds less precisely than the reader, and rejects some numbers close to `f64::MAX`.
                Err(_) => Value::Number(parse_double(self.raw_json())),
            },
            Type::String => Value::String(self.to_text().into_owned()),
            Type::Array => self.elements().map(Self::to_value).collect(),
            Type::Object => self.members().map(|(key, value)| (key.to_text(), value.to_value())).collect(),
        }
    }
}

/// Converts `bytes`, which are a value or the contents of a string in a [`Document`].
#[inline]
#[expect(clippy::expect_used, reason = "a document is UTF-8, and its values start and end at ASCII characters")]
fn as_validated_str(bytes: &[u8]) -> &str {
    simdutf8::basic::from_utf8(bytes).expect("the JSON reader has validated UTF-8")
}

/// Parses `literal` to the nearest double. It must be a number from a [`Document`]; any other text may panic.
#[expect(clippy::expect_used, reason = "the JSON reader rejects numbers outside the range of a double")]
pub fn parse_double(literal: &str) -> Number {
    literal.parse().ok().and_then(Number::from_f64).expect("the JSON reader has validated the number")
}

/// An iterator over the items of an array.
#[derive(Clone)]
pub struct Elements<'a> {
    /// The next item. It is not a valid node once its index has reached `end_index`.
    next: Node<'a>,
    end_index: u32,
}

impl<'a> Iterator for Elements<'a> {
    type Item = Node<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Node<'a>> {
        let node = self.next;
        if node.index >= self.end_index {
            return None;
        }
        self.next.index = node.last_token().index + 1;
        Some(node)
    }
}

/// An iterator over the keys and values of an object.
#[derive(Clone)]
pub struct Members<'a>(Elements<'a>);

impl<'a> Iterator for Members<'a> {
    type Item = (Node<'a>, Node<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        Some((self.0.next()?, self.0.next()?))
    }
}
