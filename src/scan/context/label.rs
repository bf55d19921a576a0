//! Derives from a key, a column header or a clause what kind of value a number is.

use super::LabelTrust;
use super::tokenizer::{NormalizedText, Word, WordClass};
use crate::scan::Detector;
use crate::scan::detectors::{Candidate, Confidence, slice_range};

/// The maximum distances from a number at which a word counts, in half words. A Chinese character is half a word.
const MAX_SUPPRESSION_DISTANCE: usize = 1;
const MAX_KEY_SUPPRESSION_DISTANCE: usize = 2;
const MAX_SUPPORT_DISTANCE: usize = 14;
const MAX_TRAILING_SUPPORT_DISTANCE: usize = 6;

/// What a label says about one candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Finding,
    Suppressed,
    Inconclusive,
}

impl Verdict {
    /// Returns this verdict if it is conclusive, and otherwise `fallback`.
    #[inline]
    pub fn or(self, fallback: Self) -> Self {
        if self == Self::Inconclusive { fallback } else { self }
    }
}

/// The meaning of a key, a column header or a clause.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Label {
    /// One bit for each [`WordClass`] that applies to the number.
    classes: u32,
    /// Whether trusted words describe the number as business data.
    suppresses: bool,
    /// Whether the label ends in a trusted entry of `ignore_labels`.
    pub is_ignored: bool,
    /// Whether the suppression comes only from a key such as `chrome_id`, which may hold a mobile as a login, but no
    /// card.
    suppresses_only_cards: bool,
    /// Whether the label has a specific word. Generic keys such as `value` and `id` defer to their parent key.
    pub is_specific: bool,
}

impl Label {
    /// Computes the label of the key or column header `name`.
    pub fn from_name(name: &[u8], trust: &LabelTrust<'_>) -> Self {
        Self::from_leading_words(name.last_chunk::<128>().map_or(name, |end| end), trust, true)
    }

    /// Computes the label of `clause`, which precedes a number.
    pub fn from_clause(clause: &[u8], trust: &LabelTrust<'_>) -> Self {
        Self::from_leading_words(clause, trust, false)
    }

    /// Computes the label of `source`. The word nearest the number takes precedence: a `card transaction` is a
    /// transaction and an `order phone` a phone.
    fn from_leading_words(source: &[u8], trust: &LabelTrust<'_>, is_name: bool) -> Self {
        let normalized = NormalizedText::new(source);
        let words = normalized.words();
        let is_ignored =
            find_ignored_suffix(&normalized, &words, trust.ignored).is_some_and(|entry| trust.accepts_phrase(entry));
        // A row index, as in `{"ssn": {"0": …}}`, is not a specific name.
        let is_specific =
            is_ignored || !words.iter().all(|word| is_generic(word) || word.class == WordClass::Separator);
        let (mut label, mut suppression) = (Self { is_ignored, is_specific, ..Self::default() }, None);
        // `order_total_due` still describes an order, but `order_pickup_number` is a different number.
        let ends_in_number = words.last().is_some_and(|word| word.class == WordClass::Number);
        let max_distance =
            if is_name && !ends_in_number { MAX_KEY_SUPPRESSION_DISTANCE } else { MAX_SUPPRESSION_DISTANCE };
        // A tag is treated as a key: an `<item>` or a `<span>` can contain anything.
        let mut is_statement = is_name || source.trim_ascii_end().ends_with(b">");
        // In "the card for this order is …", "order" only qualifies "card".
        let (mut may_be_qualifier, mut is_qualifier) = (false, false);
        let (mut distance, mut may_suppress, mut number_word_end) = (0, true, None);
        for word in words.iter().rev() {
            let is_suppression = match word.class {
                WordClass::Business => distance <= max_distance,
                WordClass::Entity => distance == 0 && (number_word_end.is_some() || !is_statement),
                WordClass::Unit => distance == 0 || is_name && distance <= max_distance,
                _ => false,
            };
            match word.class {
                _ if is_suppression && may_suppress => {
                    suppression = Some(word.span.start..number_word_end.unwrap_or(word.span.end));
                    (may_suppress, may_be_qualifier) = (false, is_statement && number_word_end.is_none());
                    // An entity word without an ID suffix is overridden by a preceding personal label: "identity no. on
                    // file …".
                    is_qualifier = word.class == WordClass::Entity && number_word_end.is_none();
                }
                WordClass::Card
                | WordClass::Mobile
                | WordClass::Ssn
                | WordClass::Resident
                | WordClass::Identity
                | WordClass::Account
                    if suppression.is_none() || is_qualifier =>
                {
                    label.classes |= get_class_bit(word.class);
                    (suppression, may_suppress) = (None, false);
                }
                WordClass::Ambiguous if distance == 0 && suppression.is_none() => {
                    label.classes |= get_class_bit(WordClass::Identity)
                }
                WordClass::Connective => {
                    is_qualifier |= may_be_qualifier;
                    // The number in "send the invoice to …" is not an invoice, but that in "a total of …" is a total.
                    may_suppress &=
                        slice_range(&normalized.text, word.span.clone()) == b"of" || is_name && distance > 0;
                }
                WordClass::Copula => is_statement = true,
                _ => {}
            }
            may_suppress &= !matches!(word.class, WordClass::Person | WordClass::FreeText | WordClass::Separator);
            number_word_end = matches!(word.class, WordClass::Number | WordClass::Id).then_some(word.span.end);
            distance += get_word_distance(word, &normalized);
            if distance > MAX_SUPPORT_DISTANCE {
                break;
            }
        }
        if let [.., entity, id] = words.as_slice()
            && is_name
            && (entity.class, id.class) == (WordClass::Other, WordClass::Id)
            && suppression.is_none()
            && label.classes == 0
        {
            suppression = Some(entity.span.start..id.span.end);
            label.suppresses_only_cards = true;
        }
        label.suppresses =
            suppression.is_some_and(|phrase| trust.accepts_suppression(slice_range(&normalized.text, phrase)));
        label
    }

    /// Computes the label of `clause`, which follows a number: a unit, or a phrase such as "… is her SSN".
    pub fn from_trailing_clause(clause: &[u8], may_describe_number: bool, trust: &LabelTrust<'_>) -> Self {
        let (normalized, mut label, mut distance) = (NormalizedText::new(clause), Self::default(), 0);
        for word in normalized.words() {
            match word.class {
                WordClass::Unit if word.span.start == 0 => {
                    label.suppresses = trust.accepts_suppression(slice_range(&normalized.text, word.span));
                    break;
                }
                WordClass::Card | WordClass::Mobile | WordClass::Ssn | WordClass::Resident | WordClass::Identity
                    if may_describe_number =>
                {
                    label.classes |= get_class_bit(word.class);
                }
                WordClass::Ambiguous if may_describe_number && word.span.end == normalized.text.len() => {
                    label.classes |= get_class_bit(WordClass::Identity)
                }
                WordClass::Business | WordClass::Entity | WordClass::Separator => break,
                _ => {}
            }
            distance += get_word_distance(&word, &normalized);
            if distance > MAX_TRAILING_SUPPORT_DISTANCE {
                break;
            }
        }
        label
    }

    /// Classifies `candidate`. Built-in words suppress it only if `may_suppress`; `ignore_labels` always do.
    #[inline]
    pub fn get_verdict(&self, candidate: &Candidate, may_suppress: bool) -> Verdict {
        if self.is_ignored {
            Verdict::Suppressed
        } else if self.classes != 0 && self.confirms_candidate(candidate) {
            Verdict::Finding
        } else {
            let applies = candidate.confidence < Confidence::Certain
                && (!self.suppresses_only_cards || candidate.kind == Detector::PaymentCard);
            if may_suppress && self.suppresses && applies { Verdict::Suppressed } else { Verdict::Inconclusive }
        }
    }

    fn has_any_class(&self, classes: &[WordClass]) -> bool {
        classes.iter().any(|class| self.classes & get_class_bit(*class) != 0)
    }

    /// Returns whether this label names the kind of `candidate`.
    fn confirms_candidate(&self, candidate: &Candidate) -> bool {
        let is_own = match candidate.kind {
            Detector::PaymentCard => self.has_any_class(&[WordClass::Card]),
            Detector::CnMobile => self.has_any_class(&[WordClass::Mobile]),
            Detector::UsSsn => self.has_any_class(&[WordClass::Ssn, WordClass::Identity]),
            Detector::CnResidentId => self.has_any_class(&[WordClass::Resident, WordClass::Identity, WordClass::Ssn]),
            _ => false,
        };
        is_own || candidate.confidence > Confidence::IfLabelled && self.has_any_class(&[WordClass::Account])
    }
}

fn get_class_bit(class: WordClass) -> u32 {
    1 << class as u32
}

fn is_generic(word: &Word) -> bool {
    matches!(word.class, WordClass::Id | WordClass::Number | WordClass::Filler | WordClass::Copula)
}

/// Returns the distance, in half words, that `word` adds between the number and the words beyond it.
fn get_word_distance(word: &Word, normalized: &NormalizedText) -> usize {
    match word.class {
        _ if is_generic(word) => 0,
        WordClass::Connective => 1,
        WordClass::Other if word.span.len() == 3 && !slice_range(&normalized.text, word.span.clone()).is_ascii() => 1,
        _ => 2,
    }
}

/// Returns the entry of `ignored` that `words` end in, disregarding trailing generic words.
fn find_ignored_suffix<'a>(normalized: &NormalizedText, words: &[Word], ignored: &'a [Vec<u8>]) -> Option<&'a [u8]> {
    let generic = words.iter().rev().take_while(|word| is_generic(word)).count();
    let ends = || words.iter().rev().take(generic + 1).map(|word| word.span.end);
    let ends_in = |entry: &[u8], end: usize| {
        slice_range(&normalized.text, 0..end).ends_with(entry) && normalized.is_boundary(end - entry.len())
    };
    ignored.iter().find(|entry| ends().any(|end| ends_in(entry, end))).map(Vec::as_slice)
}
