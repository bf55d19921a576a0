//! Counters for windows of an hour or more, which are records in the database file.

use std::time::Duration;

use super::database::{DatabaseError, Records};
use super::memory_counters::MemoryCounters;
use crate::crypto::sha256;
use crate::store::{Counter, Key, is_durable_rate};
use crate::types::Rate;

/// Counts one call against all of `rates` and returns `None`, or returns the time until they would admit it. Long
/// windows are counted in `records` under each of `keys`, and short windows in `memory_counters` under `current_key`.
pub fn admit_call(
    records: &mut Records,
    memory_counters: &MemoryCounters,
    current_key: &Key,
    keys: &[Key],
    rates: &[Rate],
) -> Result<Option<Duration>, DatabaseError> {
    let (long_rates, short_rates): (Vec<Rate>, Vec<Rate>) = rates.iter().copied().partition(is_durable_rate);
    let now = records.now_millis() * 1000;
    let mut counters = load_counters(records, keys, now)?;

    let long_retry_after = counters.iter().filter_map(|(_, counter)| counter.get_retry_after(now, &long_rates)).max();
    if let Some(long_retry_after) = long_retry_after {
        return Ok(Some(match memory_counters.get_retry_after(current_key, &short_rates) {
            Some(short_retry_after) => short_retry_after.max(long_retry_after),
            None => long_retry_after,
        }));
    }
    if !short_rates.is_empty()
        && let Some(short_retry_after) = memory_counters.admit_call(current_key, &short_rates)
    {
        return Ok(Some(short_retry_after));
    }
    for (record_key, counter) in &mut counters {
        counter.add_call(now, &long_rates);
        save_counter(records, record_key, counter, now)?;
    }
    Ok(None)
}

/// Returns each counter with the key of its record. A missing counter is created as a copy of the first that exists,
/// which carries the count over to a new secret.
fn load_counters(records: &mut Records, keys: &[Key], now: u64) -> Result<Vec<(Key, Counter)>, DatabaseError> {
    let mut counters = Vec::with_capacity(keys.len());
    let mut missing_keys = Vec::new();
    for key in keys {
        // The prefix separates counters from durable values, which share the table.
        let record_key = sha256(&[b"counter".as_slice(), key].concat());
        let Some(encoded) = records.get(&record_key)? else {
            missing_keys.push(record_key);
            continue;
        };
        let mut counter = Counter::decode(&encoded).ok_or(DatabaseError::InvalidCounter)?;
        // The result is saved even if the call is refused. Otherwise each retry would move the calls forward again.
        if counter.clamp_future_calls(now) {
            save_counter(records, &record_key, &counter, now)?;
        }
        counters.push((record_key, counter));
    }
    let initial = match counters.first() {
        Some((_, counter)) => counter.clone(),
        None => Counter::default(),
    };
    for record_key in missing_keys {
        if !initial.is_expired(now) {
            save_counter(records, &record_key, &initial, now)?;
        }
        counters.push((record_key, initial.clone()));
    }
    Ok(counters)
}

fn save_counter(records: &mut Records, record_key: &Key, counter: &Counter, now: u64) -> Result<(), DatabaseError> {
    records.insert(record_key, &counter.encode(), counter.get_ttl(now))
}
