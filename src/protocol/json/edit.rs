//! Edits that are spliced into a document's bytes. All other bytes stay unchanged.

use std::cmp::Reverse;
use std::ops::Range;

use bytes::Bytes;

use super::string::quote_string;
use super::{Node, Type};

/// Replacements of byte ranges. An edit inside a range that another one respans is dropped.
#[derive(Debug, Default, Clone)]
pub struct Edits(Vec<(Range<usize>, Vec<u8>)>);

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn splice(&mut self, span: Range<usize>, replacement: impl Into<Vec<u8>>) {
        self.0.push((span, replacement.into()));
    }

    /// Whether an edit changes a byte of `span`. The edits must have been added in order, and must not overlap.
    pub fn overlaps(&self, span: Range<usize>) -> bool {
        let index = self.0.partition_point(|(edited, _)| edited.end <= span.start);
        self.0.get(index).is_some_and(|(edited, _)| edited.start < span.end)
    }

    pub fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    /// Respans `node` with the JSON text `json`.
    pub fn replace(&mut self, node: Node<'_>, json: impl Into<Vec<u8>>) {
        self.splice(node.span(), json);
    }

    /// Sets the value at `path` below `object`, and creates any missing object on that path.
    /// Two calls must not add keys to the same empty or missing object: use [`Edits::set_members`] for that.
    pub fn set(&mut self, object: Node<'_>, path: &[&str], json: &str) {
        if let Some((key, parents)) = path.split_last() {
            self.set_members(object, parents, &[(key, json)]);
        }
    }

    /// Sets several members of the object at `path` below `node`.
    pub fn set_members(&mut self, node: Node<'_>, path: &[&str], members: &[(&str, &str)]) {
        if node.kind() != Type::Object {
            return self.replace(node, format!("{{{}}}", format_nested(path, members)));
        }
        let added = match path.split_first() {
            Some((key, rest)) => match node.get(key) {
                Some(child) => return self.set_members(child, rest, members),
                None => format_nested(path, members),
            },
            None => {
                let mut missing = Vec::new();
                for &(key, json) in members {
                    match node.get(key) {
                        Some(value) => self.replace(value, json),
                        None => missing.push((key, json)),
                    }
                }
                format_nested(&[], &missing)
            }
        };
        if !added.is_empty() {
            let end = node.span().end - 1;
            let comma = if node.members().next().is_some() { "," } else { "" };
            self.splice(end..end, [comma, &added].concat());
        }
    }

    /// Removes the items of `array` for which `keep` returns false.
    pub fn retain_elements<'a>(&mut self, array: Node<'a>, mut keep: impl FnMut(Node<'a>) -> bool) {
        self.remove_entries(array.elements().map(|item| (item.span(), keep(item))));
    }

    /// Removes the members of `object` for whose key `keep` returns false.
    pub fn retain_members<'a>(&mut self, object: Node<'a>, mut keep: impl FnMut(Node<'a>) -> bool) {
        self.remove_entries(object.members().map(|(key, value)| (key.span().start..value.span().end, keep(key))));
    }

    /// Removes each entry with the comma before it. The first entry that is kept also loses that comma.
    fn remove_entries(&mut self, entries: impl Iterator<Item = (Range<usize>, bool)>) {
        let mut previous_end = None;
        let mut any_kept = false;
        for (span, keep) in entries {
            match (keep, previous_end) {
                (false, from) => self.splice(from.unwrap_or(span.start)..span.end, []),
                (true, Some(from)) if !any_kept => self.splice(from..span.start, []),
                (true, _) => {}
            }
            any_kept |= keep;
            previous_end = Some(span.end);
        }
    }

    /// The edited text. With no edits it is `original` itself, not a copy.
    pub fn apply(self, original: &Bytes) -> Bytes {
        self.apply_and_move_spans(original, &mut [])
    }

    /// Also updates `spans`, which must be sorted and disjoint, to the offsets of their values in the result.
    pub fn apply_and_move_spans(mut self, original: &Bytes, spans: &mut [Range<usize>]) -> Bytes {
        if self.is_empty() {
            return original.clone();
        }
        // Of two edits to one range a removal wins, since the adjacent comma is removed too.
        self.0.sort_by_key(|(span, text)| (span.start, !span.is_empty(), Reverse(span.end), !text.is_empty()));
        let growth: usize = self.0.iter().map(|(span, text)| text.len().saturating_sub(span.len())).sum();
        let mut edited = Vec::with_capacity(original.len() + growth);
        let mut copied = 0;
        let mut offsets = spans.iter_mut().flat_map(|span| [&mut span.start, &mut span.end]).peekable();
        for (span, replacement) in &self.0 {
            while let Some(offset) = offsets.next_if(|offset| **offset <= span.start) {
                *offset = edited.len() + offset.saturating_sub(copied);
            }
            if span.start >= copied {
                edited.extend_from_slice(get_unedited(original, copied..span.start));
                edited.extend_from_slice(replacement);
            }
            copied = copied.max(span.end);
        }
        for offset in offsets {
            *offset = edited.len() + offset.saturating_sub(copied);
        }
        edited.extend_from_slice(get_unedited(original, copied..original.len()));
        edited.into()
    }
}

/// A span of another document could be out of range. Its bytes are then left out, so no unmasked byte is copied.
fn get_unedited(original: &[u8], span: Range<usize>) -> &[u8] {
    original.get(span).unwrap_or(&[])
}

/// Returns `"a":{"b":{members}}` for the path `a`, `b`.
fn format_nested(path: &[&str], members: &[(&str, &str)]) -> String {
    let mut text = String::with_capacity(96);
    for key in path {
        text.extend([&quote_string(key), ":{"]);
    }
    for (index, (key, json)) in members.iter().enumerate() {
        text.extend([if index == 0 { "" } else { "," }, &quote_string(key), ":", json]);
    }
    text.extend(path.iter().map(|_| '}'));
    text
}
