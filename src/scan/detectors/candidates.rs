//! Turns the hits of the prefilter into candidates.

use fearless_simd::{Level, Simd, dispatch};

use super::prefilter::{DigitFilter, Prefilter, PrefilterHit};
use super::{Candidate, SearchOptions, groups, iban, numbers};
use crate::scan::decode::{base64, unescape};

/// The number of candidates that are buffered at a time. A table can have millions.
const BATCH_SIZE: usize = 512;
const INITIAL_BATCH_SIZE: usize = 4;

/// What the escapes and look-alike characters in a text may conceal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EncodingHint {
    None,
    /// They may conceal a label, but not a number.
    Labels,
    Numbers,
}

/// Reads a text incrementally, and collects its candidates and encoded parts.
pub struct CandidateScanner<'a> {
    text: &'a [u8],
    pub search: SearchOptions,
    prefilter: Prefilter<'a>,
    /// The latest candidates, in order. Two candidates for the same digits overlap, the more confident one first.
    pub numbers: Vec<Candidate>,
    /// The start offsets of base64 that decodes to text.
    pub encoded: Vec<usize>,
    pub encoding_hint: EncodingHint,
}

impl<'a> CandidateScanner<'a> {
    /// Creates a scanner for `text` from `start`, without reading anything.
    #[inline]
    pub fn new(text: &'a [u8], start: usize, search: SearchOptions) -> Self {
        let prefilter = Prefilter::new(
            text,
            start,
            if search.inside_words { DigitFilter::InsideWords } else { DigitFilter::Possible },
        );
        Self { text, search, prefilter, numbers: Vec::new(), encoded: Vec::new(), encoding_hint: EncodingHint::None }
    }

    /// Reads until [`BATCH_SIZE`] candidates are buffered. Returns whether the text ended first.
    pub fn read_batch(&mut self) -> bool {
        self.read_until(|candidate_scanner| candidate_scanner.numbers.len() >= BATCH_SIZE)
    }

    /// Reads far enough to tell, for most texts, whether a layer has to be decoded first.
    pub fn read_initial_batch(&mut self) {
        self.read_until(|candidate_scanner| {
            candidate_scanner.numbers.len() >= INITIAL_BATCH_SIZE
                || candidate_scanner.encoding_hint == EncodingHint::Numbers
        });
    }

    #[inline(never)]
    fn read_until(&mut self, is_enough: impl Fn(&Self) -> bool) -> bool {
        dispatch!(Level::new(), simd => {
            while !is_enough(self) {
                let Some((position, hit)) = self.prefilter.next() else { return true };
                self.examine_hit(simd, position, hit);
            }
            false
        })
    }

    /// Calls `visit` with the buffered candidates, and then with those in the rest of the text.
    #[inline(always)]
    pub fn for_each_number(&mut self, mut visit: impl FnMut(&Candidate)) {
        let mut visited = 0;
        loop {
            let has_ended = self.read_batch();
            for candidate in self.numbers.iter().skip(visited) {
                visit(candidate);
            }
            if has_ended {
                return;
            }
            self.numbers.drain(..self.numbers.len().saturating_sub(groups::LOOK_BACK));
            visited = self.numbers.len();
        }
    }

    /// Returns the first offset from `start` with a candidate or an encoding, and discards the earlier results.
    ///
    /// The text may be raw JSON, including its escapes.
    pub fn find_next_candidate(&mut self, start: usize) -> Option<usize> {
        self.numbers.clear();
        self.encoded.clear();
        self.encoding_hint = EncodingHint::None;
        self.prefilter.skip_to(start);
        dispatch!(Level::new(), simd => loop {
            let (position, hit) = self.prefilter.next()?;
            self.examine_hit(simd, position, hit);
            if !self.numbers.is_empty() || !self.encoded.is_empty() || self.encoding_hint == EncodingHint::Numbers {
                return Some(position);
            }
        })
    }

    #[inline(always)]
    fn examine_hit(&mut self, simd: impl Simd, position: usize, hit: PrefilterHit) {
        let (text, search) = (self.text, self.search);
        match hit {
            PrefilterHit::Digits(count) => {
                numbers::read_run(text, position..position + count as usize, search, &mut self.numbers)
            }
            PrefilterHit::Iban => self.numbers.extend(iban::detect_iban(text, position, search)),
            PrefilterHit::Base64 => self.encoded.extend(base64::find_text_start(simd, text, position)),
            PrefilterHit::Escape => {
                self.encoding_hint = self.encoding_hint.max(unescape::detect_encoding_hint(text, position))
            }
        }
    }
}

/// Returns the start offset of each long number in `text`, valid or not.
pub fn find_long_numbers(text: &[u8]) -> impl Iterator<Item = usize> {
    Prefilter::new(text, 0, DigitFilter::All)
        .filter(|(_, hit)| matches!(hit, PrefilterHit::Digits(_)))
        .map(|(position, _)| position)
}
