//! Scans a JSON value: traverses it, reads the strings and numbers that the prefilter reports, and collects masks.

mod binary;
mod keys;
mod node_cursor;
pub mod path;
mod value;

use std::cell::OnceCell;
use std::ops::Range;

use super::context::{self, LabelCache};
use super::decode;
use super::detectors::{CandidateScanner, leading_digits, slice_from};
use super::mask::Masks;
use super::{BinaryPolicy, Finding, Scanner, Unscannable};
use crate::protocol::json::{Node, Type};
use node_cursor::{NodeContext, NodeCursor, StatsByColumn, Step};

/// The results of one scan so far, in the document and in the documents nested in its strings.
pub struct ScanState<'a> {
    scanner: &'a Scanner,
    label_cache: &'a LabelCache<'a>,
    pub findings: Vec<Finding>,
    pub unscannable: Option<Unscannable>,
}

impl<'a> ScanState<'a> {
    pub fn new(scanner: &'a Scanner, label_cache: &'a LabelCache<'a>) -> Self {
        Self { scanner, label_cache, findings: Vec::new(), unscannable: None }
    }

    /// Scans `node`, except for the spans in `skip`, and returns masks relative to its document's bytes.
    pub fn run(&mut self, node: Node<'_>, skip: &[Range<usize>]) -> Masks {
        self.scan_document(&NodeCursor { node, step: Step::Root, parent: None }, skip, 0)
    }

    fn scan_document(&mut self, root: &NodeCursor<'_>, skip: &[Range<usize>], depth: usize) -> Masks {
        let Some(bytes) = root.node.document().bytes().get(..root.node.span().end) else {
            // The parser does not produce such a span. If it did, an empty text would scan as clean.
            self.unscannable = Some(Unscannable { path: "$".to_owned(), reason: "a value extends past its document" });
            return Masks::default();
        };
        let looks_for_binary = depth == 0 && self.scanner.binary == BinaryPolicy::Block;
        let mut walk = DocumentWalker {
            candidate_scanner: CandidateScanner::new(bytes, root.node.span().start, self.scanner.search),
            has_patterns: !self.scanner.patterns.is_empty(),
            scan: self,
            bytes,
            skip,
            depth,
            looks_for_binary,
            next_candidate_offset: 0,
            stats_by_column: OnceCell::new(),
            masks: Masks::default(),
        };
        walk.advance_to_candidate(root.node.span().start);
        walk.visit_node(root);
        walk.masks
    }
}

/// The state of the traversal of one document.
struct DocumentWalker<'w, 'a> {
    scan: &'w mut ScanState<'a>,
    bytes: &'w [u8],
    skip: &'w [Range<usize>],
    /// The number of encoding layers that the document is nested in.
    depth: usize,
    looks_for_binary: bool,
    /// Whether the scanner has patterns. The prefilter does not cover them, so every value is then visited.
    has_patterns: bool,
    /// The offset of the next candidate or encoding. No value before it needs to be read.
    next_candidate_offset: usize,
    /// The scanner that holds the candidates at `next_candidate_offset`.
    candidate_scanner: CandidateScanner<'w>,
    stats_by_column: OnceCell<StatsByColumn>,
    masks: Masks,
}

impl DocumentWalker<'_, '_> {
    #[inline(never)]
    fn advance_to_candidate(&mut self, start: usize) {
        self.next_candidate_offset = self.candidate_scanner.find_next_candidate(start).unwrap_or(usize::MAX);
    }

    /// Returns whether the string or number at `cursor`, which ends at `end`, has to be read in full.
    #[inline(always)]
    fn needs_reading(&self, cursor: &NodeCursor<'_>, end: usize) -> bool {
        self.next_candidate_offset < end && !self.is_suppressed_number(cursor)
            || self.has_patterns && self.may_match(cursor.node)
    }

    /// Returns whether the value at `cursor` is only the digits of the current candidates, and all are suppressed.
    #[inline(never)]
    fn is_suppressed_number(&self, cursor: &NodeCursor<'_>) -> bool {
        let (span, quotes) = (cursor.node.span(), usize::from(cursor.node.kind() == Type::String));
        let inside = span.start + quotes..span.end - quotes;
        let json_context =
            NodeContext { cursor, label_cache: self.scan.label_cache, stats_by_column: &self.stats_by_column };
        let numbers = &self.candidate_scanner.numbers;
        !numbers.is_empty()
            && leading_digits(slice_from(self.bytes, inside.start)) == inside.len()
            && numbers.iter().all(|number| number.span == inside && context::is_suppressed(number, &json_context))
    }

    #[inline(never)]
    fn may_match(&self, node: Node<'_>) -> bool {
        let raw = node.raw_string_contents().unwrap_or(node.raw());
        decode::may_have_layer(raw) || self.scan.scanner.patterns.iter().any(|pattern| pattern.may_be_in(raw))
    }

    fn is_skipped(&self, span: &Range<usize>) -> bool {
        let next = self.skip.partition_point(|skipped| skipped.end < span.end);
        self.skip.get(next).is_some_and(|skipped| skipped.start <= span.start)
    }

    #[inline(always)]
    fn visit_node(&mut self, cursor: &NodeCursor<'_>) {
        let (node, span) = (cursor.node, cursor.node.span());
        if self.next_candidate_offset >= span.end && !self.looks_for_binary && !self.has_patterns {
            return;
        }
        let kind = node.kind();
        let is_read = match kind {
            Type::Object | Type::Array => true,
            Type::String => {
                self.needs_reading(cursor, span.end)
                    || node.raw_string_contents().is_none_or(|raw| binary::may_be_payload(cursor, raw))
            }
            Type::Number => self.needs_reading(cursor, span.end),
            Type::Null | Type::Boolean => false,
        };
        if is_read && !self.is_skipped(&span) {
            match kind {
                Type::Object => self.visit_object(cursor),
                Type::Array => self.visit_array(cursor),
                _ => {
                    let masks = self.scan_scalar(cursor);
                    self.masks.append(masks);
                }
            }
        }
        if self.next_candidate_offset < span.end {
            self.advance_to_candidate(span.end);
        }
    }

    #[inline(never)]
    fn visit_array(&mut self, cursor: &NodeCursor<'_>) {
        for (index, item) in cursor.node.elements().enumerate() {
            self.visit_node(&cursor.create_child(Step::Item(index), item));
        }
    }

    #[inline(never)]
    fn visit_object(&mut self, cursor: &NodeCursor<'_>) {
        let mut masked_keys = Vec::new();
        for (key, value) in cursor.node.members() {
            let (key_cursor, end) = (cursor.create_child(Step::Key, key), key.span().end);
            if self.needs_reading(&key_cursor, end) {
                let masks = self.scan_scalar(&key_cursor);
                if !masks.is_empty() {
                    masked_keys.push((key, masks));
                }
            }
            if self.next_candidate_offset < end {
                self.advance_to_candidate(end);
            }
            self.visit_node(&cursor.create_child(Step::Member(key), value));
        }
        if !masked_keys.is_empty() {
            keys::mask_keys_distinctly(cursor.node, masked_keys, &mut self.masks);
        }
    }

    /// Returns the masks for the string, key or number at `cursor`, relative to the document's bytes.
    #[inline(never)]
    fn scan_scalar(&mut self, cursor: &NodeCursor<'_>) -> Masks {
        value::scan_value(self.scan, cursor, &self.stats_by_column, self.depth)
    }
}
