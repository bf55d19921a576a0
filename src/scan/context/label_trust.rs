//! Decides which labels may suppress a finding. A label that the caller chose (`select card_no as order_no`) may not.

use std::cell::{OnceCell, RefCell};

use super::NormalizedText;
use crate::scan::decode::{MAX_DEPTH, unescape::Layer};
use crate::scan::hash::{BoundedMap, MAX_ENTRIES};
use crate::scan::{LabelPolicy, ScanContext};

/// The total number of argument bytes that are searched. Past it, every new phrase is treated as the caller's.
const MAX_SEARCHED_BYTES: usize = 1 << 28;

pub struct LabelTrust<'a> {
    /// The entries of `ignore_labels`, normalized.
    pub ignored: &'a [Vec<u8>],
    labels: LabelPolicy,
    context: &'a ScanContext<'a>,
    arguments: OnceCell<Vec<u8>>,
    search_cache: RefCell<BoundedMap<Vec<u8>, bool>>,
}

impl<'a> LabelTrust<'a> {
    pub fn new(labels: LabelPolicy, ignored: &'a [Vec<u8>], context: &'a ScanContext<'a>) -> Self {
        Self { ignored, labels, context, arguments: OnceCell::new(), search_cache: RefCell::default() }
    }

    /// Returns whether the normalized built-in `phrase` may suppress a finding.
    pub fn accepts_suppression(&self, phrase: &[u8]) -> bool {
        self.labels != LabelPolicy::Ignore && self.accepts_phrase(phrase)
    }

    /// Returns whether `phrase`, a normalized entry of `ignore_labels`, may suppress a finding.
    pub fn accepts_phrase(&self, phrase: &[u8]) -> bool {
        self.labels == LabelPolicy::Trust || !self.context.arguments_unknown && !self.is_in_arguments(phrase)
    }

    /// Returns whether `key`, from an entry of `ignore_paths`, may exempt a value. It may contain `*`.
    pub fn accepts_key(&self, key: &str) -> bool {
        key.split('*').filter(|literal| !literal.is_empty()).any(|literal| {
            let mut phrase = NormalizedText::new(literal.as_bytes()).text;
            phrase.retain(|byte| !matches!(byte, b':' | b','));
            if !phrase.is_empty() {
                return self.accepts_phrase(&phrase);
            }
            // A key without letters, such as `2024`, is searched for as it is written.
            let is_in = |arguments| memchr::memmem::find(arguments, literal.as_bytes()).is_some();
            self.labels == LabelPolicy::Trust
                || !self.context.arguments_unknown && !self.context.arguments.is_some_and(is_in)
        })
    }

    fn is_in_arguments(&self, phrase: &[u8]) -> bool {
        let Some(raw) = self.context.arguments else { return false };
        let mut search_cache = self.search_cache.borrow_mut();
        search_cache.get(phrase).copied().unwrap_or_else(|| {
            let arguments = self.arguments.get_or_init(|| normalize_arguments(raw));
            if search_cache.len() >= MAX_ENTRIES
                || search_cache.len().saturating_mul(arguments.len()) > MAX_SEARCHED_BYTES
            {
                return true;
            }
            let is_in_arguments = memchr::memmem::find(arguments, phrase).is_some();
            search_cache.insert(phrase.to_vec(), is_in_arguments);
            is_in_arguments
        })
    }
}

/// Normalizes `arguments` as labels are normalized, once for each layer of escapes.
fn normalize_arguments(arguments: &[u8]) -> Vec<u8> {
    let layers = std::iter::successors(Some(arguments.to_vec()), |text| {
        Layer::Escapes.remove(text).or_else(|| Layer::Invisible.remove(text))
    });
    // Every layer is kept, because unescaping `\ref` would remove a letter.
    let letters = layers.take(MAX_DEPTH + 2).flat_map(|text| NormalizedText::new(&text).text);
    letters.filter(|byte| !matches!(byte, b':' | b',')).collect()
}
