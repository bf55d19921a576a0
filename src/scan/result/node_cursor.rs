//! Tracks the location of a value in a document, and derives its label and column from that location.

use std::cell::OnceCell;
use std::hash::Hasher;

use crate::protocol::json::{Node, Type};
use crate::scan::context::{ColumnStats, JsonContext, Label, LabelCache};
use crate::scan::detectors::Candidate;
use crate::scan::hash::{self, BoundedMap};

/// The maximum number of header cells that are searched for a column's name.
const MAX_HEADER_COLUMNS: usize = 256;
/// The number of levels above a value that are searched for its label.
const MAX_LABEL_DEPTH: usize = 6;
/// An object whose first members are this many objects is a map of records.
const MIN_RECORDS_IN_MAP: usize = 8;
/// A longer string is content and not a name. Every value below a key reads it, so this also bounds the time.
const MAX_NAME_BYTES: usize = 480;
/// The keys whose value is the name of a sibling `value`.
const NAMING_KEYS: [&str; 15] = [
    "name",
    "key",
    "label",
    "field",
    "type",
    "kind",
    "title",
    "attribute",
    "attr",
    "property",
    "param",
    "column",
    "system",
    "名称",
    "类型",
];
/// The prefixes of the keys of a list of column names that is the sibling of a list of rows.
const HEADER_KEYS: [&str; 8] = ["col", "header", "head", "field", "name", "keys", "schema", "meta"];

/// The statistics of each column, keyed by [`NodeCursor::column_hash`].
pub type StatsByColumn = BoundedMap<u64, ColumnStats>;

/// The [`JsonContext`] of the value at `cursor`.
pub struct NodeContext<'a> {
    pub cursor: &'a NodeCursor<'a>,
    pub label_cache: &'a LabelCache<'a>,
    /// The statistics of the whole document, computed on first use.
    pub stats_by_column: &'a OnceCell<StatsByColumn>,
}

impl JsonContext for NodeContext<'_> {
    /// Returns the label of the nearest key or naming sibling that is specific.
    fn label(&self) -> Label {
        let get_specific_label = |name: Node<'_>| {
            let label = self.label_cache.get_name_label(get_name_bytes(name));
            label.is_specific.then_some(label)
        };
        for cursor in self.cursor.ancestors().take(MAX_LABEL_DEPTH) {
            if let Step::Member(key) = cursor.step
                && let Some(label) = get_specific_label(key)
            {
                return label;
            }
            if let Some(name) = cursor.find_naming_sibling()
                && let Some(label) = get_specific_label(name)
            {
                return label;
            }
        }
        Label::default()
    }

    fn is_mostly_benign(&self, length: usize) -> bool {
        let stats =
            self.stats_by_column.get_or_init(|| self.cursor.collect_document_stats()).get(&self.cursor.column_hash());
        stats.is_some_and(|stats| stats.is_mostly_benign(length, self.cursor.is_mixed()))
    }
}

#[derive(Clone, Copy)]
pub enum Step<'a> {
    /// The scanned value itself, or a document inside a string.
    Root,
    /// The value under this key.
    Member(Node<'a>),
    /// A key itself.
    Key,
    Item(usize),
}

/// A value and its chain of ancestors, kept on the stack.
#[derive(Clone, Copy)]
pub struct NodeCursor<'a> {
    pub node: Node<'a>,
    pub step: Step<'a>,
    pub parent: Option<&'a NodeCursor<'a>>,
}

impl<'a> NodeCursor<'a> {
    pub fn create_child(&'a self, step: Step<'a>, node: Node<'a>) -> Self {
        Self { node, step, parent: Some(self) }
    }

    /// Returns this cursor and its ancestors, innermost first.
    pub fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |cursor| cursor.parent)
    }

    fn find_naming_sibling(&self) -> Option<Node<'a>> {
        let parent = self.parent?;
        match self.step {
            Step::Member(current_key) => {
                let mut strings = parent.node.members().take(8).filter(|(_, value)| value.kind() == Type::String);
                strings
                    .find(|(key, _)| is_naming(get_name_bytes(*key)) && key.span() != current_key.span())
                    .map(|(_, value)| value)
            }
            Step::Item(column) if self.is_cell() => parent.parent?.find_column_name(parent, column),
            _ => None,
        }
    }

    /// Returns the name of `column` in this list of rows: from a sibling list, the first row, or the first item of
    /// `row`.
    fn find_column_name(&self, row: &Self, column: usize) -> Option<Node<'a>> {
        let is_header = |key: Node<'_>| HEADER_KEYS.iter().any(|word| starts_with(get_name_bytes(key), word));
        let is_name = |name: Node<'_>| {
            name.raw_string_contents().is_some_and(|text| !text.first().is_some_and(u8::is_ascii_digit))
        };
        let mut siblings = self.parent.into_iter().flat_map(|parent| parent.node.members().take(16));
        let header_member = siblings.find(|(key, value)| value.kind() == Type::Array && is_header(*key));
        let header = match header_member {
            Some((_, header)) => header,
            None => self.node.elements().next()?,
        };
        let mut name = header.elements().take(MAX_HEADER_COLUMNS).nth(column)?;
        if let Some((_, value)) = name.members().take(8).find(|(key, _)| key.eq_str("name")) {
            name = value;
        }
        if is_name(name) {
            return Some(name);
        }
        let is_pair = column == 1 && header_member.is_none() && row.node.elements().nth(2).is_none();
        row.node.elements().next().filter(|first| is_pair && is_name(*first))
    }

    /// Returns whether the value is an item of a list inside a list.
    fn is_cell(&self) -> bool {
        matches!((self.step, self.parent.map(|row| row.step)), (Step::Item(_), Some(Step::Item(_))))
    }

    /// Returns whether the values in this column may be of different kinds.
    fn is_mixed(&self) -> bool {
        match self.step {
            Step::Member(key) => key.eq_str("value"),
            _ => !self.is_cell(),
        }
    }

    /// Returns a hash that is equal for the same field of every record in the document.
    fn column_hash(&self) -> u64 {
        match (self.step, self.parent) {
            (Step::Root, _) | (_, None) => 0,
            (_, Some(parent)) => self.hash_child_column(parent.column_hash()),
        }
    }

    fn hash_child_column(&self, parent: u64) -> u64 {
        let mut hasher = hash::create_hasher();
        hasher.write_u64(parent);
        match self.step {
            Step::Member(key) if self.is_record_in_map(key) => {}
            Step::Member(key) => hasher.write(get_name_bytes(key)),
            // Writing a zero would give the same hash as writing nothing.
            Step::Item(column) if self.is_cell() && self.node.kind() != Type::Object => hasher.write_usize(column + 1),
            Step::Key => hasher.write_usize(usize::MAX),
            Step::Root | Step::Item(_) => {}
        }
        hasher.finish()
    }

    /// Returns whether `key` is a record's ID and not a field name: it has a digit, or many siblings are records too.
    fn is_record_in_map(&self, key: Node<'_>) -> bool {
        let is_record = |node: Node<'_>| node.kind() == Type::Object;
        let map_members = || self.parent.into_iter().flat_map(|map| map.node.members().take(MIN_RECORDS_IN_MAP));
        is_record(self.node)
            && (get_name_bytes(key).iter().any(u8::is_ascii_digit)
                || map_members().filter(|(_, value)| is_record(*value)).count() == MIN_RECORDS_IN_MAP)
    }

    /// Computes the statistics of all columns of the document that contains this value.
    fn collect_document_stats(&self) -> StatsByColumn {
        let mut stats_by_column = StatsByColumn::default();
        if let Some(root) = self.ancestors().find(|cursor| matches!(cursor.step, Step::Root)) {
            root.collect_stats(0, &mut stats_by_column, &mut Vec::new());
        }
        stats_by_column
    }

    fn collect_stats(&self, column: u64, stats_by_column: &mut StatsByColumn, scratch: &mut Vec<Candidate>) {
        let mut visit = |child: NodeCursor<'_>| {
            let value = child.node.raw_string_contents().unwrap_or(child.node.raw());
            if matches!(child.node.kind(), Type::Object | Type::Array) {
                child.collect_stats(child.hash_child_column(column), stats_by_column, scratch);
            } else if ColumnStats::may_count(value)
                && let Some(stats) = hash::get_or_insert(stats_by_column, child.hash_child_column(column))
            {
                stats.add(value, scratch);
            }
        };
        for (key, value) in self.node.members() {
            visit(self.create_child(Step::Key, key));
            visit(self.create_child(Step::Member(key), value));
        }
        self.node.elements().enumerate().for_each(|(index, item)| visit(self.create_child(Step::Item(index), item)));
    }
}

#[inline]
fn get_name_bytes(string: Node<'_>) -> &[u8] {
    string.raw_string_contents().filter(|name| name.len() <= MAX_NAME_BYTES).unwrap_or_default()
}

fn starts_with(name: &[u8], word: &str) -> bool {
    name.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
}

fn is_naming(key: &[u8]) -> bool {
    let Some(last) = key.last().map(u8::to_ascii_lowercase) else { return false };
    let ends_with =
        |word: &[u8]| key.get(key.len().wrapping_sub(word.len())..).is_some_and(|end| end.eq_ignore_ascii_case(word));
    NAMING_KEYS.iter().map(|word| word.as_bytes()).any(|word| word.last() == Some(&last) && ends_with(word))
}
