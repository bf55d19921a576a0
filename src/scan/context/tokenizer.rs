//! Splits a key or a clause into the words of the vocabulary.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{Anchored, automaton::Automaton, nfa::contiguous::NFA};

use crate::scan::detectors::{slice_from, slice_range};

const VOCABULARY: &str = include_str!("vocabulary.txt");

/// An entry of this length is recognised as the suffix of an unknown word, as in `homephone`.
const MIN_SUFFIX_MATCH_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordClass {
    Card,
    Mobile,
    Ssn,
    Resident,
    /// Either an SSN or a resident ID.
    Identity,
    /// An `Identity` only directly next to the number: `social`, but not `social_spending`.
    Ambiguous,
    /// Personal data, which does not confirm that a number of no known issuer is a card.
    Account,
    Person,
    Business,
    /// Business data only if a word such as `id` follows, or if it directly precedes the number in a sentence.
    Entity,
    Unit,
    /// A free-text field, which can contain anything.
    FreeText,
    Id,
    Number,
    Filler,
    Connective,
    /// `is`, or a colon.
    Copula,
    /// A comma or another number.
    Separator,
    Other,
}

impl WordClass {
    fn from_heading(heading: &str) -> Option<Self> {
        Some(match heading {
            "[card]" => Self::Card,
            "[mobile]" => Self::Mobile,
            "[ssn]" => Self::Ssn,
            "[resident]" => Self::Resident,
            "[identity]" => Self::Identity,
            "[ambiguous]" => Self::Ambiguous,
            "[account]" => Self::Account,
            "[person]" => Self::Person,
            "[business]" => Self::Business,
            "[entity]" => Self::Entity,
            "[unit]" => Self::Unit,
            "[free_text]" => Self::FreeText,
            "[id]" => Self::Id,
            "[number]" => Self::Number,
            "[filler]" => Self::Filler,
            "[connective]" => Self::Connective,
            "[copula]" => Self::Copula,
            "[other]" => Self::Other,
            _ => return None,
        })
    }
}

#[derive(Clone)]
pub struct Word {
    pub class: WordClass,
    /// The span of the word in [`NormalizedText::text`].
    pub span: Range<usize>,
}

/// A text in lower case without separators between its words, so that all key styles compare equal.
pub struct NormalizedText {
    pub text: Vec<u8>,
    /// For each byte, whether a word begins there.
    word_starts: Vec<bool>,
    /// The sorted start offsets of capitalised words such as `Wei`.
    capitalised: Vec<usize>,
}

impl NormalizedText {
    pub fn new(source: &[u8]) -> Self {
        let mut normalized = Self {
            text: Vec::with_capacity(source.len()),
            word_starts: Vec::with_capacity(source.len()),
            capitalised: Vec::new(),
        };
        let mut previous = b' ';
        for (position, &byte) in source.iter().enumerate() {
            match byte {
                b'a'..=b'z' => normalized.push(&[byte], !previous.is_ascii_alphabetic()),
                b'A'..=b'Z' => {
                    // The N of `IDNumber` starts a word, but that of `SSNs` does not.
                    let opens_word = matches!(source.get(position + 1..position + 3), Some([b'a'..=b'z', b'a'..=b'z']))
                        || matches!(source.get(position + 1), Some(b'a'..=b'r' | b't'..=b'z'));
                    if !previous.is_ascii_alphabetic() && source.get(position + 1).is_some_and(u8::is_ascii_lowercase) {
                        normalized.capitalised.push(normalized.text.len());
                    }
                    normalized.push(&[byte.to_ascii_lowercase()], !previous.is_ascii_uppercase() || opens_word);
                }
                0x80.. | b'#' => normalized.push(&[byte], !matches!(byte, 0x80..0xC0)),
                // The `$` of `$value` or `$in` is not a currency.
                b'$' if source.get(position + 1).is_some_and(u8::is_ascii_alphabetic) => {}
                b'$' => normalized.push(b"usd", true),
                b':' | b'=' => normalized.push(b":", true),
                b',' => normalized.push(b",", true),
                b'0'..=b'9' if previous == b' ' => normalized.push(b",", true),
                _ => {}
            }
            previous = byte;
        }
        normalized
    }

    fn push(&mut self, bytes: &[u8], starts_word: bool) {
        for (index, byte) in bytes.iter().enumerate() {
            self.text.push(*byte);
            self.word_starts.push(starts_word && index == 0);
        }
    }

    pub fn is_boundary(&self, position: usize) -> bool {
        self.word_starts.get(position).copied().unwrap_or(true)
    }

    fn next_boundary(&self, after: usize) -> usize {
        (after + 1..self.text.len()).find(|position| self.is_boundary(*position)).unwrap_or(self.text.len())
    }

    /// Splits the whole text into words. Those that are not in the vocabulary get [`WordClass::Other`].
    pub fn words(&self) -> Vec<Word> {
        let (mut words, mut position) = (Vec::new(), 0);
        while let Some(&first) = self.text.get(position) {
            let end = self.next_boundary(position);
            // When capitalised, Wei, Yuan and Ms refer to people and not to units.
            let is_name =
                |word: &Word| word.class == WordClass::Unit && self.capitalised.binary_search(&position).is_ok();
            let word = self.find_longest_entry(position).filter(|word| !is_name(word)).unwrap_or_else(|| match first {
                b':' => Word { class: WordClass::Copula, span: position..end },
                b',' => Word { class: WordClass::Separator, span: position..end },
                _ => {
                    let mut tails = (position + 1..(end + 1).saturating_sub(MIN_SUFFIX_MATCH_BYTES)).take(16);
                    let suffix_word = tails
                        .find(|tail| self.find_longest_entry(*tail).is_some_and(|word| is_reliable_suffix(&word, end)));
                    Word { class: WordClass::Other, span: position..suffix_word.unwrap_or(end) }
                }
            });
            position = word.span.end;
            words.push(word);
        }
        words
    }

    /// Returns the longest entry at `start` that ends at a word boundary or at the second half of a compound.
    fn find_longest_entry(&self, start: usize) -> Option<Word> {
        let mut longest = None;
        for_each_entry(&self.text, start, |class, mut end| {
            if !self.is_boundary(end)
                && slice_range(&self.text, end..self.next_boundary(end)) == b"s"
                && end - start > 2
            {
                end += 1;
            }
            if self.is_boundary(end) || self.is_compound(start..end) {
                longest = Some(Word { class, span: start..end });
            }
        });
        longest
    }

    /// Returns whether the entry at `head` is the first half of a compound such as `cardno` or `orderamount`.
    fn is_compound(&self, head: Range<usize>) -> bool {
        let mut is_compound = false;
        for_each_entry(&self.text, head.end, |class, end| {
            let is_suffix =
                matches!(class, WordClass::Number | WordClass::Id) && head.len() >= 3 && self.is_boundary(end);
            is_compound |= is_suffix || head.len() >= 4 && end - head.end >= 3 && class != WordClass::Filler;
        });
        is_compound
    }
}

/// Returns whether `suffix_word` is long enough to count inside an unknown word. A suppressing entry needs a suffix or
/// three more letters: `outtradeno` contains `trade`, but `please` does not contain `lease`.
fn is_reliable_suffix(suffix_word: &Word, word_end: usize) -> bool {
    let is_suppression = matches!(suffix_word.class, WordClass::Business | WordClass::Entity | WordClass::Unit);
    suffix_word.span.len()
        >= MIN_SUFFIX_MATCH_BYTES + if is_suppression && suffix_word.span.end >= word_end { 3 } else { 0 }
}

/// Calls `visit` with the class and end of each entry that begins at `start`, shortest first.
fn for_each_entry(text: &[u8], start: usize, mut visit: impl FnMut(WordClass, usize)) {
    static ENTRIES: LazyLock<(Option<NFA>, Vec<WordClass>)> = LazyLock::new(|| {
        let (texts, classes): (Vec<_>, Vec<_>) = parse_vocabulary().unzip();
        (NFA::builder().prefilter(false).build(texts).ok(), classes)
    });
    let (Some(trie), classes) = &*ENTRIES else { return };
    let Ok(mut state) = trie.start_state(Anchored::Yes) else { return };
    for (length, byte) in (1..).zip(slice_from(text, start)) {
        state = trie.next_state(Anchored::Yes, state, *byte);
        if trie.is_dead(state) {
            return;
        }
        // A state lists its own entry first, and then the shorter entries that end at the same byte.
        if trie.is_match(state)
            && let entry = trie.match_pattern(state, 0)
            && trie.pattern_len(entry) == length
            && let Some(class) = classes.get(entry.as_usize())
        {
            visit(*class, start + length);
        }
    }
}

fn parse_vocabulary() -> impl Iterator<Item = (Vec<u8>, WordClass)> {
    let mut class = WordClass::Other;
    VOCABULARY.lines().filter(|line| !line.is_empty() && !line.starts_with("# ")).flat_map(move |line| {
        let heading = WordClass::from_heading(line);
        class = heading.unwrap_or(class);
        line.split(", ")
            .filter(move |_| heading.is_none())
            .map(move |entry| (NormalizedText::new(entry.as_bytes()).text, class))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    #[test]
    fn every_heading_is_known_and_every_entry_is_found_with_its_one_class() {
        let headings = super::VOCABULARY.lines().filter(|line| line.starts_with('['));
        headings.for_each(|line| assert!(super::WordClass::from_heading(line).is_some(), "{line}"));
        let mut classes = HashMap::new();
        for (entry, class) in super::parse_vocabulary() {
            let name = String::from_utf8(entry).unwrap();
            assert!(!name.is_empty());
            assert_eq!(*classes.entry(name.clone()).or_insert(class), class, "{name}");
            let mut longest = None;
            super::for_each_entry(name.as_bytes(), 0, |class, end| longest = Some((class, end)));
            assert_eq!(longest, Some((class, name.len())), "{name}");
        }
    }
}
