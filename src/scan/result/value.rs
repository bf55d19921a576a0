//! Reads one string, key or number of a result, and records what is found in it.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::node_cursor::{NodeContext, NodeCursor, StatsByColumn, Step};
use super::path::{Path, Segment};
use super::{ScanState, binary};
use crate::protocol::json::{DEFAULT_MAX_DEPTH, Document, Node};
use crate::scan::context;
use crate::scan::decode::base64::{Base64Run, is_text};
use crate::scan::decode::{self, LayerVisitor, unescape::Layer};
use crate::scan::detectors::{Candidate, CandidateScanner, SearchOptions, canonicalize, slice_from, slice_range};
use crate::scan::mask::Masks;
use crate::scan::{BinaryPolicy, Detector, Finding, Scanner, Unscannable, log};

/// The maximum number of findings in a report. Further findings are still masked.
const MAX_FINDINGS: usize = 100;
/// A longer key is content and not a name, and appears as `*` in paths.
const MAX_PATH_KEY_BYTES: usize = 80;

/// Returns the masks for the value at `cursor`, relative to its document's bytes.
pub fn scan_value(
    scan: &mut ScanState<'_>,
    cursor: &NodeCursor<'_>,
    stats_by_column: &OnceCell<StatsByColumn>,
    depth: usize,
) -> Masks {
    let (node, mut masks) = (cursor.node, Masks::default());
    let raw = node.raw_string_contents();
    let text = match raw {
        Some(raw) if node.has_escapes() => Layer::JsonString.remove(raw).map(Bytes::from),
        _ => None,
    };
    let json_context = NodeContext { cursor, label_cache: scan.label_cache, stats_by_column };
    let mut value =
        ValueVisitor { scan, json_context, buffer: text.as_ref().unwrap_or(node.document().bytes()), path: None };
    if let Some(raw) = raw {
        let inner = value.read_string(text.as_deref().unwrap_or(raw), depth);
        drop(text);
        masks.append_at(node.span().start + 1, Layer::JsonString.restore_masks(raw, inner).merge_if_dense(raw));
    } else {
        let inner = decode::scan_layers(&mut value, node.raw(), depth);
        if !inner.is_empty() {
            masks.add_replacement(node.span(), [b"\"", inner.apply_to(node.raw()).as_slice(), b"\""].concat());
        }
    }
    masks
}

struct ValueVisitor<'v, 'a> {
    scan: &'v mut ScanState<'a>,
    json_context: NodeContext<'v>,
    /// The buffer that holds the value's text, so that nested JSON is parsed without a copy.
    buffer: &'v Bytes,
    /// The value's path, computed on first use.
    path: Option<ValuePath>,
}

#[derive(Clone)]
enum ValuePath {
    Reported(Rc<str>),
    /// An entry of `ignore_paths` covers the value.
    Ignored,
}

impl ValueVisitor<'_, '_> {
    fn read_string(&mut self, text: &[u8], depth: usize) -> Masks {
        let payload_start = if depth == 0 { binary::find_payload_start(self.json_context.cursor, text) } else { None };
        let Some(start) = payload_start else {
            return decode::scan_layers(self, text, depth);
        };
        let payload = Base64Run::from_remainder(text, start);
        let mut masks = Masks::default();
        match &payload {
            Some(payload) if is_text(payload.content()) => masks = decode::read_encoded(self, payload, depth),
            _ if self.scan.scanner.binary == BinaryPolicy::Block => self.record_unscannable("binary content"),
            _ => {}
        }
        // Text that is not base64 is scanned literally, and so is a short value, since digits are valid base64 too.
        let is_literal = payload.is_none() || masks.is_empty() && slice_from(text, start).len() <= 64;
        masks.append(decode::scan_layers(self, if is_literal { text } else { slice_range(text, 0..start) }, depth));
        masks
    }

    fn get_path(&mut self) -> ValuePath {
        let (scanner, cursor, trust) = (self.scan.scanner, self.json_context.cursor, &self.scan.label_cache.trust);
        let path = self.path.get_or_insert_with(|| {
            let path = build_path(cursor, scanner);
            if scanner.ignore_paths.iter().any(|pattern| pattern.covers_path(&path, trust)) {
                ValuePath::Ignored
            } else {
                ValuePath::Reported(path.to_string().into())
            }
        });
        path.clone()
    }

    fn record_unscannable(&mut self, why: &'static str) {
        if self.scan.unscannable.is_none()
            && let ValuePath::Reported(path) = self.get_path()
        {
            self.scan.unscannable = Some(Unscannable { path: path.to_string(), reason: why });
        }
    }

    /// Records and masks the finding at `span`, unless `ignore_values` or `ignore_paths` exempts it.
    fn record_finding(&mut self, text: &[u8], span: Range<usize>, kind: FindingKind<'_>, masks: &mut Masks) {
        let scanner = self.scan.scanner;
        if !scanner.ignore_values.is_empty()
            && scanner.ignore_values.contains(&canonicalize(slice_range(text, span.clone())))
        {
            return;
        }
        let has_room = self.scan.findings.len() < MAX_FINDINGS;
        if has_room || !scanner.ignore_paths.is_empty() {
            let ValuePath::Reported(path) = self.get_path() else { return };
            if has_room && !self.scan.findings.iter().rev().any(|known| known.kind == *kind.name && known.path == *path)
            {
                self.scan.findings.push(Finding { kind: kind.name.clone(), path: path.to_string() });
            }
        }
        masks.mask_value(text, span, kind.detector);
    }
}

/// Returns the path of the value at `cursor`, including the segments inside nested JSON.
fn build_path(cursor: &NodeCursor<'_>, scanner: &Scanner) -> Path {
    let (mut segments, mut nested_length) = (Vec::new(), 0);
    for ancestor in cursor.ancestors() {
        match ancestor.step {
            Step::Root if ancestor.parent.is_some() => nested_length = segments.len(),
            Step::Root => {}
            Step::Member(key) => segments.push(Segment::Key(format_path_key(key, scanner))),
            Step::Key => segments.push(Segment::Key("*".to_owned())),
            Step::Item(index) => segments.push(Segment::Index(Some(index))),
        }
    }
    segments.reverse();
    let message_length = segments.len() - nested_length;
    Path::new(segments, message_length)
}

/// Returns `key` as a path shows it: `*` if it is too long or sensitive.
fn format_path_key(key: Node<'_>, scanner: &Scanner) -> String {
    // An escape takes up to six bytes, so this check avoids decoding a key that is certainly too long.
    if key.raw().len() <= 6 * MAX_PATH_KEY_BYTES
        && let Some(name) = key.as_str()
        && name.len() <= MAX_PATH_KEY_BYTES
        && !log::is_sensitive(&name, scanner)
    {
        return name.into_owned();
    }
    "*".to_owned()
}

struct FindingKind<'k> {
    name: &'k Cow<'static, str>,
    detector: Option<Detector>,
}

impl LayerVisitor for ValueVisitor<'_, '_> {
    fn search_options(&self) -> SearchOptions {
        self.scan.scanner.search
    }

    fn has_patterns(&self) -> bool {
        !self.scan.scanner.patterns.is_empty()
    }

    fn mask_patterns(&mut self, text: &[u8], masks: &mut Masks) {
        let scanner = self.scan.scanner;
        for pattern in &scanner.patterns {
            for span in pattern.find_matches(text, false) {
                if !context::is_ignored(text, &span, self.scan.label_cache, &self.json_context) {
                    self.record_finding(
                        text,
                        span,
                        FindingKind { name: &pattern.kind, detector: pattern.detector },
                        masks,
                    );
                }
            }
        }
    }

    fn select_candidates(&self, text: &[u8], candidate_scanner: &mut CandidateScanner<'_>) -> Vec<Candidate> {
        context::classify_candidates(text, candidate_scanner, self.scan.label_cache, &self.json_context)
    }

    fn mask_number(&mut self, text: &[u8], Candidate { kind, span, .. }: Candidate, masks: &mut Masks) {
        self.record_finding(text, span, FindingKind { name: &kind.name().into(), detector: Some(kind) }, masks);
    }

    fn visit_json(&mut self, text: &[u8], depth: usize) -> Option<Masks> {
        if !decode::looks_like_json(text) {
            return None;
        }
        let is_in_buffer = self.buffer.as_ptr_range().contains(&text.as_ptr());
        let bytes = if is_in_buffer { self.buffer.slice_ref(text) } else { Bytes::copy_from_slice(text) };
        let document = Document::parse_with_max_depth(bytes, DEFAULT_MAX_DEPTH).ok()?;
        Some(self.scan.scan_document(&self.json_context.cursor.create_child(Step::Root, document.root()), &[], depth))
    }

    fn report_depth_exceeded(&mut self) {
        self.record_unscannable("encodings nested too deeply");
    }
}
