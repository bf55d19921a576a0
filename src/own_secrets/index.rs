//! Finds which of many secrets a message may contain, at a fraction of the cost of reading all of it.

use std::collections::{BTreeSet, HashMap};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::memmem;

/// The length of the substrings that the index holds.
const GRAM_BYTES: usize = 8;
/// A secret whose longest run is shorter is searched for by itself, so that it does not shorten the stride.
const MIN_INDEXED_RUN_BYTES: usize = 20;
const FILTER_BITS: u32 = 17;

/// A secret, and the longest run of ASCII letters and digits in it. No encoder escapes those characters, so a message
/// without that run does not contain the secret.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub secret: &'a str,
    pub longest_run: &'a str,
}

impl<'a> Candidate<'a> {
    pub fn new(secret: &'a str) -> Self {
        let runs = secret.split(|character: char| !character.is_ascii_alphanumeric());
        Self { secret, longest_run: runs.max_by_key(|run| run.len()).unwrap_or(secret) }
    }

    pub fn may_be_in(self, message: &[u8]) -> bool {
        memmem::find(message, self.longest_run.as_bytes()).is_some()
    }
}

/// Holds every substring of `GRAM_BYTES` of each secret's longest run. A run in a message covers one of the offsets
/// that are `stride` apart, so only those offsets are looked up.
pub struct SecretIndex {
    /// Each secret, and its base64 forms.
    secrets: Vec<String>,
    /// The indexes in `secrets` that have each substring.
    grams: HashMap<[u8; GRAM_BYTES], Vec<usize>>,
    /// One bit for the hash of each key of `grams`.
    filter: Vec<u64>,
    stride: usize,
    /// The secrets whose run is too short for `grams`, by index.
    short_runs: Vec<(usize, memmem::Finder<'static>)>,
}

impl Default for SecretIndex {
    fn default() -> Self {
        Self::new([])
    }
}

impl SecretIndex {
    pub fn new<'a>(texts: impl IntoIterator<Item = &'a String>) -> Self {
        let mut index = Self {
            secrets: Vec::new(),
            grams: HashMap::new(),
            filter: vec![0; (1 << FILTER_BITS) / 64],
            stride: usize::MAX,
            short_runs: Vec::new(),
        };
        for text in texts {
            index.add_secret(text.clone());
            // A server returns a file as base64 in a `blob`.
            for encoded in encode_at_each_alignment(text.as_bytes()) {
                if Candidate::new(&encoded).longest_run.len() >= MIN_INDEXED_RUN_BYTES {
                    index.add_secret(encoded);
                }
            }
        }
        index
    }

    fn add_secret(&mut self, secret: String) {
        let secret_index = self.secrets.len();
        let run = Candidate::new(&secret).longest_run.as_bytes();
        if run.len() < MIN_INDEXED_RUN_BYTES {
            self.short_runs.push((secret_index, memmem::Finder::new(run).into_owned()));
        } else {
            self.stride = self.stride.min(run.len() - GRAM_BYTES + 1);
            for gram in run.array_windows() {
                let (word_index, bit) = locate_filter_bit(gram);
                if let Some(word) = self.filter.get_mut(word_index) {
                    *word |= bit;
                }
                self.grams.entry(*gram).or_default().push(secret_index);
            }
        }
        self.secrets.push(secret);
    }

    /// Returns the secrets whose longest run is in `message`.
    pub fn find_candidates(&self, message: &[u8]) -> Vec<Candidate<'_>> {
        let mut indexes = BTreeSet::new();
        for gram in message.array_windows().step_by(self.stride) {
            let (word_index, bit) = locate_filter_bit(gram);
            if self.filter.get(word_index).is_none_or(|word| word & bit != 0)
                && let Some(matches) = self.grams.get(gram)
            {
                indexes.extend(matches);
            }
        }
        for (index, finder) in &self.short_runs {
            if finder.find(message).is_some() {
                indexes.insert(*index);
            }
        }
        let secrets = indexes.into_iter().filter_map(|index| self.secrets.get(index));
        secrets.map(|secret| Candidate::new(secret)).filter(|candidate| candidate.may_be_in(message)).collect()
    }
}

fn locate_filter_bit(gram: &[u8; GRAM_BYTES]) -> (usize, u64) {
    let hash = u64::from_le_bytes(*gram).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - FILTER_BITS);
    ((hash / 64) as usize, 1 << (hash % 64))
}

/// The base64 text that `bytes` has inside a longer text, for each of its three possible offsets.
fn encode_at_each_alignment(bytes: &[u8]) -> [String; 3] {
    [0, 1, 2].map(|skipped| {
        let (groups, _) = bytes.split_at(skipped.min(bytes.len())).1.as_chunks::<3>();
        STANDARD_NO_PAD.encode(groups.as_flattened())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_found_at_every_offset_in_clear_and_in_base64() {
        let secrets = ["0123456789abcdefghijABCDEFGHIJ/+xyz".to_owned(), "short-secret".to_owned()];
        let index = SecretIndex::new(&secrets);
        for offset in 0..100 {
            let padding = " ".repeat(offset);
            for secret in &secrets {
                let found = index.find_candidates(format!("{padding}{secret}").as_bytes());
                assert_eq!(found.iter().map(|candidate| candidate.secret).collect::<Vec<_>>(), [secret]);
            }
            let encoded = STANDARD_NO_PAD.encode(format!("{padding}{}\n", secrets[0]));
            assert_eq!(index.find_candidates(encoded.as_bytes()).len(), 1);
            assert!(index.find_candidates(format!("{padding}0123456789abcdefghij").as_bytes()).is_empty());
        }
    }
}
