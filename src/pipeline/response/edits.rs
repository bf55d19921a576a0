//! The edits that the stages make to a message. They are applied together with the masks, in one copy.

use std::ops::Range;

use crate::protocol::json::{Edits, Node};

#[derive(Default)]
pub struct MessageEdits {
    pub edits: Edits,
    /// The byte ranges that the scan skips.
    exempt_spans: Vec<Range<usize>>,
}

impl MessageEdits {
    /// Excludes `node` from the scan. It must be the caller's own value, or of a form that cannot hold a finding.
    pub fn exempt_value(&mut self, node: Node<'_>) {
        self.exempt_spans.push(node.span());
    }

    /// Replaces `node` with `json`. The upstream's value does not reach the caller, so it is not scanned.
    pub fn replace_value(&mut self, node: Node<'_>, json: impl Into<Vec<u8>>) {
        self.exempt_value(node);
        self.edits.replace(node, json);
    }

    pub fn sort_exempt_spans(&mut self) -> &[Range<usize>] {
        self.exempt_spans.sort_by_key(|span| span.start);
        &self.exempt_spans
    }
}
