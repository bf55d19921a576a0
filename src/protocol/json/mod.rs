//! A strict JSON parser that preserves the original bytes.
//!
//! A [`Document`] is parsed once into a flat index of byte offsets. Checks read it through [`Node`]s. Changes are
//! [`Edits`] that are spliced into the original bytes, so key order and number literals are preserved.

mod edit;
mod node;
mod read;
mod string;

use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;

pub use edit::Edits;
pub use node::{Elements, Members, Node, Type, parse_double};
pub use read::{JsonError, JsonErrorKind};
pub(crate) use string::{decode_unicode_escape, find_common_escapes};
pub use string::{quote_string, unescape_string, write_quoted};

use super::BYTE_ORDER_MARK;

/// The default limit on the nesting depth of arrays and objects.
pub const DEFAULT_MAX_DEPTH: usize = 128;

/// A valid JSON text in UTF-8, without duplicate keys and without numbers outside the range of a double.
#[derive(Clone)]
pub struct Document {
    bytes: Bytes,
    /// The index of `bytes`. It is never empty, and neither field changes after parsing.
    entries: Vec<Entry>,
    has_lone_surrogate: bool,
}

/// The location of one value or key. Entries are in document order: the entry of a container is followed by those of
/// its contents, and then by one for its closing bracket.
#[derive(Clone, Copy)]
struct Entry {
    /// The byte offset of the first character.
    start: u32,
    /// For a container, the index of its closing entry. Otherwise the end offset, with [`Entry::ESCAPED_FLAG`].
    extent: u32,
}

impl Entry {
    /// Set in `extent` for a string that contains an escape sequence.
    const ESCAPED_FLAG: u32 = 1 << 31;

    fn end(self) -> usize {
        (self.extent & !Self::ESCAPED_FLAG) as usize
    }

    /// Returns the byte range between the quotes of a string.
    fn string_contents(self) -> Range<usize> {
        self.start as usize + 1..self.end() - 1
    }

    fn is_escaped(self) -> bool {
        self.extent & Self::ESCAPED_FLAG != 0
    }
}

impl Document {
    /// Parses `bytes` with the default depth limit.
    pub fn parse(bytes: impl Into<Bytes>) -> Result<Self, JsonError> {
        Self::parse_with_max_depth(bytes.into(), DEFAULT_MAX_DEPTH)
    }

    /// Parses `bytes`, in which containers may nest `max_depth` levels deep. A leading byte-order mark is removed.
    pub fn parse_with_max_depth(mut bytes: Bytes, max_depth: usize) -> Result<Self, JsonError> {
        if bytes.starts_with(BYTE_ORDER_MARK) {
            bytes = bytes.slice(BYTE_ORDER_MARK.len()..);
        }
        read::parse_document(bytes, max_depth)
    }

    pub fn root(&self) -> Node<'_> {
        Node::new(self, 0)
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Frees the index and returns the bytes.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    /// Returns whether any string contains an unpaired surrogate, which parsers decode in different ways.
    pub fn has_lone_surrogate(&self) -> bool {
        self.has_lone_surrogate
    }
}

/// Returns `{}`, which replaces omitted arguments. The result is always `Some`, since the constant is valid JSON.
pub fn empty_object<'a>() -> Option<Node<'a>> {
    static EMPTY: LazyLock<Option<Document>> = LazyLock::new(|| Document::parse("{}").ok());
    EMPTY.as_ref().map(Document::root)
}
