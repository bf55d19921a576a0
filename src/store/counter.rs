//! The sliding-window counter behind rate limits. `redis/admit.lua` implements the same algorithm, and a property test
//! compares the two.
//!
//! Calls are grouped into slices of a tenth of the window, and a slice counts until its *last* call is a whole window
//! old. A call therefore never expires early, and expires at most a tenth of a window late.

use std::time::Duration;

use crate::types::Rate;

const SLICES_PER_WINDOW: u64 = 10;
/// The first byte of an encoded counter.
const ENCODING_VERSION: u8 = 1;

/// The recent calls under one key. All times are microseconds on one clock.
#[derive(Clone, Default)]
pub struct Counter {
    /// The slices of each window are ordered from oldest to newest. Slices of a window that is no longer configured
    /// remain until they expire, because a reload may configure it again.
    slices: Vec<Slice>,
}

#[derive(Clone)]
struct Slice {
    window: u64,
    expiry: u64,
    call_count: u64,
}

/// A [`Rate`] in the units of a [`Counter`].
pub(super) struct Limit {
    pub window: u64,
    pub max_calls: u64,
}

/// Returns the strictest of `rates` for each window, so that a call is counted once per window.
pub(super) fn select_limits(rates: &[Rate]) -> impl Iterator<Item = Limit> {
    // Among equal rates, the first one is selected.
    let is_strictest = move |(index, rate): &(usize, &Rate)| {
        let mut same_window = rates.iter().enumerate().filter(|(_, other)| other.window == rate.window);
        same_window.all(|(other_index, other)| (rate.max_calls, *index) <= (other.max_calls, other_index))
    };
    let to_limit =
        |(_, rate): (_, &Rate)| Limit { window: rate.window.as_micros() as u64, max_calls: rate.max_calls.into() };
    rates.iter().enumerate().filter(is_strictest).map(to_limit)
}

impl Counter {
    pub(super) fn with_capacity(slice_count: usize) -> Self {
        Self { slices: Vec::with_capacity(slice_count) }
    }

    /// Counts a call at `now` and returns `None`, or returns the time until `rates` would admit it.
    pub fn admit_call(&mut self, now: u64, rates: &[Rate]) -> Option<Duration> {
        let retry_after = self.get_retry_after(now, rates);
        if retry_after.is_none() {
            self.add_call(now, rates);
        }
        retry_after
    }

    /// Returns the time until all of `rates` admit a call, or `None` if they admit one at `now`.
    pub(super) fn get_retry_after(&self, now: u64, rates: &[Rate]) -> Option<Duration> {
        select_limits(rates).filter_map(|limit| self.check_limit(now, &limit)).max().map(Duration::from_micros)
    }

    /// Counts a call at `now` without checking `rates`.
    pub(super) fn add_call(&mut self, now: u64, rates: &[Rate]) {
        self.slices.retain(|slice| slice.expiry > now);
        for limit in select_limits(rates) {
            self.add_call_to_window(now, limit.window);
        }
    }

    /// Moves calls that are later than `now` to `now`, and returns true if there were any. Such calls exist after the
    /// clock has gone back, and would otherwise count for longer than their window.
    pub(super) fn clamp_future_calls(&mut self, now: u64) -> bool {
        let mut has_changed = false;
        for slice in &mut self.slices {
            let max_expiry = now.saturating_add(slice.window);
            if slice.expiry > max_expiry {
                slice.expiry = max_expiry;
                has_changed = true;
            }
        }
        has_changed
    }

    /// Returns the time from `now` until the last slice expires.
    pub(super) fn get_ttl(&self, now: u64) -> Duration {
        Duration::from_micros(self.slices.iter().map(|slice| slice.expiry).fold(now, u64::max) - now)
    }

    pub(super) fn is_expired(&self, now: u64) -> bool {
        self.slices.iter().all(|slice| slice.expiry <= now)
    }

    /// Returns [`ENCODING_VERSION`], then `window`, `expiry` and `call_count` of each slice as big-endian integers.
    pub(super) fn encode(&self) -> Vec<u8> {
        let fields = self.slices.iter().flat_map(|slice| [slice.window, slice.expiry, slice.call_count]);
        std::iter::once(ENCODING_VERSION).chain(fields.flat_map(u64::to_be_bytes)).collect()
    }

    /// Reverses [`Counter::encode`]. Returns `None` if `encoded` has another version or an invalid length.
    pub(super) fn decode(encoded: &[u8]) -> Option<Self> {
        let (fields, []) = encoded.strip_prefix(&[ENCODING_VERSION])?.as_chunks::<8>() else { return None };
        let (slices, []) = fields.as_chunks::<3>() else { return None };
        let decode_slice = |fields: &[[u8; 8]; 3]| {
            let [window, expiry, call_count] = fields.map(u64::from_be_bytes);
            Slice { window, expiry, call_count }
        };
        Some(Self { slices: slices.iter().map(decode_slice).collect() })
    }

    /// Returns the time until `limit` admits a call, or `None` if it admits one at `now`. The calls are summed from the
    /// newest slice backwards, and the slice at which the sum reaches `limit.max_calls` must expire first.
    fn check_limit(&self, now: u64, limit: &Limit) -> Option<u64> {
        if limit.max_calls == 0 {
            return Some(limit.window);
        }
        let mut call_count = 0;
        for slice in self.slices.iter().rev().filter(|slice| slice.window == limit.window && slice.expiry > now) {
            call_count += slice.call_count;
            if call_count >= limit.max_calls {
                return Some(slice.expiry - now);
            }
        }
        None
    }

    fn add_call_to_window(&mut self, now: u64, window: u64) {
        let expiry = now + window;
        let slice_start = expiry - expiry % window.div_ceil(SLICES_PER_WINDOW).max(1);
        match self.slices.iter_mut().rfind(|slice| slice.window == window) {
            Some(newest) if newest.expiry >= slice_start => {
                newest.expiry = newest.expiry.max(expiry);
                newest.call_count += 1;
            }
            _ => self.slices.push(Slice { window, expiry, call_count: 1 }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encoding_is_stable_and_invalid_encodings_are_rejected() {
        let mut counter = Counter::default();
        counter.add_call(1, &[Rate { max_calls: 5, window: Duration::from_micros(16) }]);
        let encoded = counter.encode();
        assert_eq!(hex::encode(&encoded), "01000000000000001000000000000000110000000000000001");
        assert_eq!(Counter::decode(&encoded).unwrap().encode(), encoded);
        for invalid in [&[], &[2], &encoded[..24], &encoded[..17]] as [&[u8]; 4] {
            assert!(Counter::decode(invalid).is_none(), "{invalid:?}");
        }
    }
}
