//! Caches labels, since the same keys and phrases recur in every record.

use std::cell::RefCell;

use super::clause::may_be_word;
use super::{Label, LabelTrust};
use crate::scan::decode::unescape::Layer;
use crate::scan::hash::{BoundedMap, MAX_ENTRIES};

/// Only this many bytes at the end of a key or header are read.
const MAX_NAME_BYTES: usize = 480;

type LabelMap = RefCell<BoundedMap<Vec<u8>, Label>>;

pub struct LabelCache<'a> {
    pub trust: LabelTrust<'a>,
    names: LabelMap,
    clauses: LabelMap,
    /// The trailing labels, indexed by whether they may describe the preceding number.
    trailing: [LabelMap; 2],
    /// A scratch buffer for the cache key of a clause with digits.
    shape: RefCell<Vec<u8>>,
}

impl<'a> LabelCache<'a> {
    pub fn new(trust: LabelTrust<'a>) -> Self {
        Self {
            trust,
            names: LabelMap::default(),
            clauses: LabelMap::default(),
            trailing: Default::default(),
            shape: RefCell::default(),
        }
    }

    /// Returns the label of the key or column header `raw`, which may contain escapes.
    #[inline]
    pub fn get_name_label(&self, raw: &[u8]) -> Label {
        let raw = raw.last_chunk::<MAX_NAME_BYTES>().map_or(raw, |end| end);
        get_or_compute(&self.names, raw, || {
            Label::from_name(Layer::Escapes.remove(raw).as_deref().unwrap_or(raw), &self.trust)
        })
    }

    /// Returns the label of `clause`, which precedes a number.
    pub fn get_clause_label(&self, clause: &[u8]) -> Label {
        let is_digit_or_word = |(digit, word), byte: &u8| (digit | byte.is_ascii_digit(), word | may_be_word(byte));
        let read = || Label::from_clause(clause, &self.trust);
        match clause.iter().fold((false, false), is_digit_or_word) {
            (_, false) => Label::default(),
            (false, true) => get_or_compute(&self.clauses, clause, read),
            // The digits do not affect the label, so each run becomes `0` and the rows of a table share few cache
            // entries.
            (true, true) => {
                let mut shape = self.shape.borrow_mut();
                shape.clear();
                shape.extend(clause.iter().map(|byte| if byte.is_ascii_digit() { b'0' } else { *byte }));
                shape.dedup_by(|later, earlier| (*later, *earlier) == (b'0', b'0'));
                get_or_compute(&self.clauses, &shape, read)
            }
        }
    }

    /// Returns the label of `clause`, which follows a number.
    #[inline]
    pub fn get_trailing_label(&self, clause: &[u8], may_describe_number: bool) -> Label {
        if !clause.iter().any(may_be_word) {
            return Label::default();
        }
        let [only_units, naming] = &self.trailing;
        get_or_compute(if may_describe_number { naming } else { only_units }, clause, || {
            Label::from_trailing_clause(clause, may_describe_number, &self.trust)
        })
    }
}

#[inline]
fn get_or_compute(cache: &LabelMap, text: &[u8], read: impl FnOnce() -> Label) -> Label {
    let mut cache = cache.borrow_mut();
    cache.get(text).copied().unwrap_or_else(|| {
        let label = read();
        if cache.len() < MAX_ENTRIES {
            cache.insert(text.to_vec(), label);
        }
        label
    })
}
