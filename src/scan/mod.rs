//! Finds and masks personal numbers in results and in logs, without I/O.
//!
//! `detectors` finds candidates, `decode` removes encodings, and `context` classifies candidates by their labels and
//! columns. `result` and `log` build on these three. `docs/scanning.md` describes the rules.

mod context;
mod decode;
mod detectors;
mod hash;
mod log;
mod mask;
mod result;
mod settings;

use std::borrow::Cow;
use std::ops::Range;

use serde::Serialize;

use crate::protocol::json::{Document, Edits};
use context::{LabelCache, LabelTrust, NormalizedText};
pub use decode::{MAX_DEPTH, base64::is_text};
use detectors::patterns::Pattern;
use detectors::{CandidateScanner, SearchOptions};
pub use log::truncate::{get_logged_prefix, mask_and_truncate, truncate_masked};
pub use log::{LogMasker, PemBodyFilter, RedactionRules};
use result::ScanState;
use result::path::PathPattern;
pub use result::path::names_only_envelope;
use settings::Detectors;
pub use settings::{BinaryPolicy, Detector, InvalidSetting, LabelPolicy, ScanSettings, SettingError};

/// What a scan needs to know about the call.
#[derive(Default)]
pub struct ScanContext<'a> {
    /// The JSON text of the call's arguments. A label that appears in them suppresses no finding.
    pub arguments: Option<&'a [u8]>,
    /// Whether the call had arguments that are not available. Under [`LabelPolicy::Auto`], no label then suppresses a
    /// finding.
    pub arguments_unknown: bool,
    /// The sorted spans of the values that are not scanned.
    pub skipped_spans: &'a [Range<usize>],
}

#[derive(Debug)]
pub struct ScanReport {
    /// The first hundred findings, without duplicates of a kind and path.
    pub findings: Vec<Finding>,
    pub unscannable: Option<Unscannable>,
    pub masking: PendingMasks,
}

/// The masks for a document. Only [`Scanner::apply_masks`] can apply them, so masked output is always scanned again.
#[derive(Clone, Debug)]
pub struct PendingMasks(Option<Edits>);

impl PendingMasks {
    /// Returns whether a mask changes a byte of `span`.
    pub fn overlaps(&self, span: Range<usize>) -> bool {
        self.0.as_ref().is_some_and(|edits| edits.overlaps(span))
    }
}

impl ScanReport {
    pub fn is_clean(&self) -> bool {
        self.findings.is_empty() && self.unscannable.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub kind: Cow<'static, str>,
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Unscannable {
    pub path: String,
    pub reason: &'static str,
}

/// The validated and compiled form of [`ScanSettings`].
#[derive(Clone, Debug)]
pub struct Scanner {
    search: SearchOptions,
    patterns: Vec<Pattern>,
    ignore_paths: Vec<PathPattern>,
    /// The entries of `ignore_labels`, normalized as labels are.
    ignore_labels: Vec<Vec<u8>>,
    /// The entries of `ignore_values`, in canonical form.
    ignore_values: Vec<Vec<u8>>,
    labels: LabelPolicy,
    binary: BinaryPolicy,
}

impl Default for Scanner {
    fn default() -> Self {
        Self {
            search: SearchOptions { detectors: Detectors::from_list(&Detector::DEFAULT), inside_words: false },
            patterns: Vec::new(),
            ignore_paths: Vec::new(),
            ignore_labels: Vec::new(),
            ignore_values: Vec::new(),
            labels: LabelPolicy::default(),
            binary: BinaryPolicy::default(),
        }
    }
}

impl Scanner {
    pub fn new(settings: ScanSettings) -> Result<Self, Vec<SettingError>> {
        let mut errors = Vec::new();
        let built_in = parse_entries("detect", &settings.detect, &mut errors, |detector| {
            Pattern::built_in(*detector).ok_or(InvalidSetting::BrokenDetector(*detector))
        });
        let configured = parse_entries("patterns", &settings.patterns, &mut errors, |(name, source)| {
            Pattern::from_source(name, source)
        });
        let scanner = Self {
            search: SearchOptions { detectors: Detectors::from_list(&settings.detect), inside_words: false },
            patterns: built_in.into_iter().flatten().chain(configured).collect(),
            ignore_paths: parse_entries("ignore_paths", &settings.ignore_paths, &mut errors, |path| {
                PathPattern::parse(path)
            }),
            ignore_labels: parse_entries("ignore_labels", &settings.ignore_labels, &mut errors, |label| {
                parse_ignored_label(label)
            }),
            ignore_values: parse_entries("ignore_values", &settings.ignore_values, &mut errors, |value| {
                parse_ignored_value(value)
            }),
            labels: settings.labels,
            binary: settings.binary,
        };
        if errors.is_empty() { Ok(scanner) } else { Err(errors) }
    }

    pub fn scan_document(&self, document: &Document, context: &ScanContext<'_>) -> ScanReport {
        let label_cache = LabelCache::new(LabelTrust::new(self.labels, &self.ignore_labels, context));
        let mut scan = ScanState::new(self, &label_cache);
        let masks = scan.run(document.root(), context.skipped_spans);
        let mut edits = Edits::default();
        for (span, replacement) in masks.into_sorted() {
            edits.splice(span, replacement);
        }
        let masking = PendingMasks(scan.unscannable.is_none().then_some(edits));
        ScanReport { findings: scan.findings, unscannable: scan.unscannable, masking }
    }

    /// Applies `masking` and the `further` edits to `document`. Returns `None` if the result must be blocked.
    ///
    /// A mask can change the context of adjacent values, so the result is scanned again. The original is dropped first,
    /// since the index of a large table is as large as its text.
    pub fn apply_masks(
        &self,
        document: Document,
        masking: PendingMasks,
        mut further: Edits,
        context: &ScanContext<'_>,
    ) -> Option<Document> {
        further.append(masking.0?);
        if further.is_empty() {
            return Some(document);
        }
        let mut skip = context.skipped_spans.to_vec();
        skip.dedup();
        let text = further.apply_and_move_spans(&document.into_bytes(), &mut skip);
        // The original passed the depth limit, and masks add no nesting.
        let masked = Document::parse_with_max_depth(text, usize::MAX).ok()?;
        self.scan_document(&masked, &ScanContext { skipped_spans: &skip, ..*context }).is_clean().then_some(masked)
    }
}

/// Parses `entries`, the list under `key`, with `parse`. The error of each invalid entry is added to `errors`.
fn parse_entries<Entry, Parsed>(
    key: &'static str,
    entries: &[Entry],
    errors: &mut Vec<SettingError>,
    parse: impl Fn(&Entry) -> Result<Parsed, InvalidSetting>,
) -> Vec<Parsed> {
    let mut parsed_entries = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        match parse(entry) {
            Ok(parsed) => parsed_entries.push(parsed),
            Err(cause) => errors.push(SettingError { key, index, cause }),
        }
    }
    parsed_entries
}

fn parse_ignored_label(label: &str) -> Result<Vec<u8>, InvalidSetting> {
    let normalized = NormalizedText::new(label.as_bytes()).text;
    let has_word = normalized.iter().any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii());
    if has_word { Ok(normalized) } else { Err(InvalidSetting::LabelWithoutWord) }
}

fn parse_ignored_value(value: &str) -> Result<Vec<u8>, InvalidSetting> {
    // The span of a finding excludes a mobile's country code, so the ignored value must exclude it too.
    let mut candidate_scanner = CandidateScanner::new(value.as_bytes(), 0, SearchOptions::ANY);
    candidate_scanner.read_batch();
    let mobile = candidate_scanner
        .numbers
        .iter()
        .find(|number| number.kind == Detector::CnMobile && !value.contains(char::is_alphabetic));
    let canonical =
        detectors::canonicalize(detectors::slice_from(value.as_bytes(), mobile.map_or(0, |mobile| mobile.span.start)));
    if canonical.is_empty() { Err(InvalidSetting::EmptyValue) } else { Ok(canonical) }
}
