//! Masks values while preserving their format.

use std::ops::Range;

use super::Detector;
use super::detectors::{slice_from, slice_range};

/// Replacements in one text. Unlike JSON edits they may overlap, when two detectors match the same characters.
#[derive(Default)]
pub struct Masks(Vec<(Range<usize>, Vec<u8>)>);

impl Masks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the sorted start offsets of the masks.
    pub fn starts(&self) -> Vec<usize> {
        let mut starts: Vec<_> = self.0.iter().map(|(span, _)| span.start).collect();
        starts.sort_unstable();
        starts
    }

    pub fn add_replacement(&mut self, span: Range<usize>, replacement: Vec<u8>) {
        self.0.push((span, replacement));
    }

    pub fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    /// Appends `other`, whose spans are relative to `offset`.
    pub fn append_at(&mut self, offset: usize, other: Self) {
        self.0.extend(other.0.into_iter().map(|(span, with)| (span.start + offset..span.end + offset, with)));
    }

    /// Makes the spans relative to `offset`, which must not be past the start of any mask.
    pub fn relative_to(self, offset: usize) -> Self {
        Self(self.0.into_iter().map(|(span, with)| (span.start - offset..span.end - offset, with)).collect())
    }

    /// Masks `span` in `text`, except for the characters that `kind` may show. Without a `kind`, none are shown.
    pub fn mask_value(&mut self, text: &[u8], span: Range<usize>, kind: Option<Detector>) {
        let value = slice_range(text, span.clone());
        let (head, tail) = match kind {
            Some(Detector::PaymentCard) => (6, 4),
            Some(Detector::CnResidentId | Detector::CnMobile) => (3, 4),
            Some(Detector::UsSsn) => (0, 4),
            Some(Detector::Iban) => (4, 4),
            Some(Detector::HkId | Detector::TwId | Detector::CnPassport) => (1, 3),
            Some(Detector::Email) => {
                let local = memchr::memchr(b'@', value).unwrap_or(value.len());
                let hidden = span.start + usize::from(local > 1)..span.start + local;
                return self.replace_with_stars(text, hidden, |_| true);
            }
            Some(Detector::Credential) | None => {
                return self.replace_with_stars(text, span, |byte| !byte.is_ascii_whitespace());
            }
        };
        let characters =
            || span.clone().zip(value).filter(|(_, byte)| byte.is_ascii_alphanumeric()).map(|(position, _)| position);
        if let (Some(first), Some(last)) = (characters().nth(head), characters().nth_back(tail)) {
            self.replace_with_stars(text, first..last + 1, u8::is_ascii_alphanumeric);
        }
    }

    /// Replaces each character in `span` whose bytes satisfy `hidden` with one `*`.
    fn replace_with_stars(&mut self, text: &[u8], span: Range<usize>, hidden: fn(&u8) -> bool) {
        let mut start = span.start;
        for run in slice_range(text, span).split(|byte| !hidden(byte)) {
            if !run.is_empty() {
                let characters = run.iter().filter(|byte| !matches!(byte, 0x80..0xC0)).count();
                self.add_replacement(start..start + run.len(), vec![b'*'; characters]);
            }
            start += run.len() + 1;
        }
    }

    /// Returns the masks sorted and without overlaps. Replacements that overlap and differ merge into one run of `*`.
    pub fn into_sorted(mut self) -> Vec<(Range<usize>, Vec<u8>)> {
        self.0.sort_by_key(|(span, _)| span.start);
        self.0.dedup_by(|later, earlier| {
            let overlaps = later.0.start < earlier.0.end;
            if overlaps && later != earlier {
                earlier.0.end = earlier.0.end.max(later.0.end);
                if earlier.1.first() != Some(&b'*') {
                    earlier.1.clear();
                }
                earlier.1.resize(earlier.0.len(), b'*');
            }
            overlaps
        });
        self.0
    }

    /// Merges the masks into one replacement of `text` if there are many, which bounds their memory by its length.
    pub fn merge_if_dense(self, text: &[u8]) -> Self {
        let is_dense = self.0.len() > 1 && self.0.len() * size_of::<(Range<usize>, Vec<u8>)>() > text.len() / 4;
        if is_dense { Self(vec![(0..text.len(), self.apply_to(text))]) } else { self }
    }

    pub fn apply_to(self, text: &[u8]) -> Vec<u8> {
        let (mut masked, mut copied) = (Vec::with_capacity(text.len()), 0);
        for (span, replacement) in self.into_sorted() {
            masked.extend_from_slice(slice_range(text, copied..span.start));
            masked.extend(replacement);
            copied = span.end;
        }
        masked.extend_from_slice(slice_from(text, copied));
        masked
    }
}
