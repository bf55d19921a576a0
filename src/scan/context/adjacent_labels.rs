//! Finds the labels before and after a number. Records repeat their text, so most labels come from a cache.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Label, LabelCache, Verdict, clause};
use crate::scan::detectors::{Candidate, Confidence};
use crate::simd::{BLOCK_BYTES, Block};

/// The number of cached labels on each side of a number.
const CACHE_CAPACITY: usize = 4;

/// A label, and the location of the bytes that determined it.
#[derive(Clone, Copy)]
struct CachedLabel {
    /// The start of the earlier number for a leading label, or its end for a trailing label.
    number_offset: usize,
    /// The length of that number, if the label depends on it because the number may continue a list.
    length: Option<usize>,
    read: usize,
    label: Label,
}

pub struct AdjacentLabels<'a> {
    text: &'a [u8],
    label_cache: &'a LabelCache<'a>,
    /// The offset of the first word at or after the context range of the previous number.
    next_word: Option<usize>,
    /// The cached labels, most recent first.
    leading: [Option<CachedLabel>; CACHE_CAPACITY],
    trailing: [Option<CachedLabel>; CACHE_CAPACITY],
}

impl<'a> AdjacentLabels<'a> {
    pub fn new(text: &'a [u8], label_cache: &'a LabelCache<'a>) -> Self {
        Self { text, label_cache, next_word: None, leading: [None; CACHE_CAPACITY], trailing: [None; CACHE_CAPACITY] }
    }

    /// Classifies `candidate` by the words next to it. Candidates must be passed in order of position.
    #[inline(always)]
    pub fn get_verdict(&mut self, simd: impl Simd, candidate: &Candidate, may_suppress: bool) -> Verdict {
        let span = &candidate.span;
        if span.len() == self.text.len() || self.is_among_numbers(simd, span) {
            return Verdict::Inconclusive;
        }
        let mut verdict = self.get_leading_label(simd, span).get_verdict(candidate, may_suppress);
        if verdict == Verdict::Inconclusive
            && let Some(start) = clause::find_markup_start(self.text, span.start)
        {
            verdict = self.get_leading_label(simd, &(start..start + span.len())).get_verdict(candidate, may_suppress);
        }
        // A unit overrides a label that is the only evidence for a number: "SSN check took 536228174 ns".
        if verdict == Verdict::Inconclusive
            || verdict == Verdict::Finding && candidate.confidence == Confidence::IfLabelled
        {
            verdict = self.get_trailing_label(simd, span).get_verdict(candidate, true).or(verdict);
        }
        verdict
    }

    /// Returns whether the context range of `number` contains no word, as in a long list or table of numbers.
    #[inline(always)]
    fn is_among_numbers(&mut self, simd: impl Simd, number: &Range<usize>) -> bool {
        let context_range = clause::get_context_range(number);
        if self.next_word.is_none_or(|position| position < context_range.start) {
            // A word just before the number is also within the context range of the next few numbers.
            self.next_word =
                match clause::next_word(simd, self.text, number.start.saturating_sub(BLOCK_BYTES)..number.start) {
                    None => {
                        clause::next_word(simd, self.text, context_range.start..self.text.len()).or(Some(usize::MAX))
                    }
                    near => near,
                };
        }
        self.next_word >= Some(context_range.end)
    }

    #[inline(always)]
    fn get_leading_label(&mut self, simd: impl Simd, number: &Range<usize>) -> Label {
        let block = Block::load_before(simd, self.text, number.start, 0);
        for cached in self.leading.iter().map_while(Option::as_ref) {
            if match_equivalent_bytes(block, Block::load_before(simd, self.text, cached.number_offset, 0))
                .leading_ones() as usize
                >= cached.read
                && cached.length.is_none_or(|length| length == number.len())
            {
                return cached.label;
            }
        }
        self.read_leading(number)
    }

    #[inline(always)]
    fn get_trailing_label(&mut self, simd: impl Simd, number: &Range<usize>) -> Label {
        if clause::ends_at(self.text, number.end) {
            return Label::default();
        }
        let block = Block::load_at(simd, self.text, number.end, 0);
        for cached in self.trailing.iter().map_while(Option::as_ref) {
            if match_equivalent_bytes(block, Block::load_at(simd, self.text, cached.number_offset, 0)).trailing_ones()
                as usize
                >= cached.read
            {
                return cached.label;
            }
        }
        self.read_trailing(number)
    }

    #[inline(never)]
    fn read_leading(&mut self, number: &Range<usize>) -> Label {
        let (clause, follows_item) = clause::find_leading_clause(self.text, number);
        let length = follows_item.then_some(number.len());
        let label = self.label_cache.get_clause_label(clause.text);
        insert_cached_label(
            &mut self.leading,
            CachedLabel { number_offset: number.start, length, read: clause.read, label },
        );
        label
    }

    #[inline(never)]
    fn read_trailing(&mut self, number: &Range<usize>) -> Label {
        let (clause, may_describe_number) = clause::find_trailing_clause(self.text, number);
        let label = self.label_cache.get_trailing_label(clause.text, may_describe_number);
        insert_cached_label(
            &mut self.trailing,
            CachedLabel { number_offset: number.end, length: None, read: clause.read, label },
        );
        label
    }
}

#[inline]
fn insert_cached_label(latest: &mut [Option<CachedLabel>; CACHE_CAPACITY], cached: CachedLabel) {
    // A block that extends past the start of the text is slow to load, so such a label is not cached.
    if cached.read <= BLOCK_BYTES && cached.number_offset >= BLOCK_BYTES {
        let [first, second, third, _] = *latest;
        *latest = [Some(cached), first, second, third];
    }
}

/// Returns a bit for each byte that is equal in both blocks or a digit in both. NUL padding never matches.
#[inline(always)]
fn match_equivalent_bytes<S: Simd>(one: Block<S>, other: Block<S>) -> u64 {
    (one.0.simd_eq(other.0) & !one.match_byte(0) | one.match_digits() & other.match_digits()).to_bitmask()
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch};
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::super::LabelTrust;
    use super::*;
    use crate::scan::{LabelPolicy, ScanContext};

    fn arbitrary_text() -> impl Strategy<Value = String> {
        let pieces = "ssn|order|id|x|ms|value|Sec|thing| and| or|、|。|号| | |, |,|. |! |\n|;|{|}|=|: |'|-|**|<dt>|<|>|7|1234|123456789";
        let piece = proptest::sample::select(pieces.split('|').collect::<Vec<_>>());
        prop::collection::vec(piece, 0..4).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #![proptest_config(Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_remembered_label_is_the_one_that_reading_gives(
            (near_before, near_after) in (arbitrary_text(), arbitrary_text()),
            records in prop::collection::vec((arbitrary_text(), 9..17usize, arbitrary_text()), 2..8),
        ) {
            let (mut text, mut numbers) = (" ".repeat(BLOCK_BYTES), Vec::new());
            for (far_before, length, far_after) in records {
                text.extend(["ssn ", &far_before, &near_before]);
                numbers.push(text.len()..text.len() + length);
                text.extend([&"5".repeat(length), &near_after, &far_after].map(String::as_str));
            }
            let context = ScanContext::default();
            let label_cache = LabelCache::new(LabelTrust::new(LabelPolicy::Auto, &[], &context));
            let mut adjacent = AdjacentLabels::new(text.as_bytes(), &label_cache);
            for number in &numbers {
                let labels = dispatch!(Level::new(), simd => (adjacent.get_leading_label(simd, number), adjacent.get_trailing_label(simd, number)));
                let (after, may_describe_number) = clause::find_trailing_clause(text.as_bytes(), number);
                let read = (
                    Label::from_clause(clause::find_leading_clause(text.as_bytes(), number).0.text, &label_cache.trust),
                    Label::from_trailing_clause(after.text, may_describe_number, &label_cache.trust),
                );
                prop_assert_eq!(labels, read, "{:?} in {:?}", number, text);
            }
        }
    }
}
