//! The stored form of an idempotency record, and of the lease of the call that holds it.

use serde::{Deserialize, Serialize};

use super::outcome::Outcome;
use crate::crypto::{Sealer, sha256};
use crate::store::Key;
use crate::types::{ErrorType, Executed, RequestError};

/// Format 2 adds [`Outcome::Response`]. A record without one is written as format 1, which every release reads.
const MAX_FORMAT_VERSION: u32 = 2;

/// The field names are part of the stored format.
#[derive(Serialize, Deserialize)]
pub struct IdempotencyRecord {
    #[serde(rename = "v")]
    pub format_version: u32,
    /// The fingerprint of the call's arguments, in hex.
    pub fingerprint: String,
    /// A random ID of the call that wrote the record, from which the key of its lease is derived.
    pub holder: String,
    /// `None` while the call runs.
    pub outcome: Option<Outcome>,
    /// The outcome is `input_required`, so the call's next round may run.
    #[serde(rename = "is_open")]
    pub requires_input: bool,
    /// The key that the upstream received. If it is absent, that was the record's own store key.
    #[serde(default)]
    pub upstream_key: Option<String>,
}

impl IdempotencyRecord {
    /// Copies differ if a replica lacks one of the secrets, or is still writing. The one with the lowest rank applies.
    pub fn rank(&self) -> u8 {
        match (&self.outcome, self.requires_input) {
            (Some(_), false) => 0,
            (None, _) => 1,
            (Some(_), true) => 2,
        }
    }

    /// Opens `sealed`, which the store has under `key`.
    pub fn open(sealer: &Sealer, key: &Key, sealed: &[u8]) -> Result<Self, RequestError> {
        if let Some(plaintext) = sealer.open(&[b"idempotency", key], sealed)
            && let Ok(record) = serde_json::from_slice::<Self>(&plaintext)
            && (1..=MAX_FORMAT_VERSION).contains(&record.format_version)
        {
            return Ok(record);
        }
        let message = "The record of an earlier call with this idempotency key cannot be read.";
        let error = ErrorType::OutcomeUnknown.to_error(message).with_executed(Executed::Unknown);
        Err(error.with_reason("the stored entry has another secret or a newer format"))
    }

    pub fn seal(&self, sealer: &Sealer, key: &Key) -> Result<Vec<u8>, RequestError> {
        let plaintext = serde_json::to_vec(self).map_err(|error| to_lock_error().with_reason(error.to_string()))?;
        Ok(sealer.seal(&[b"idempotency", key], &plaintext))
    }
}

pub fn get_format_version(outcome: Option<&Outcome>) -> u32 {
    if matches!(outcome, Some(Outcome::Response { .. })) { MAX_FORMAT_VERSION } else { 1 }
}

pub fn derive_lease_key(record_key: &Key, holder: &str) -> Key {
    sha256(&[record_key, holder.as_bytes()].concat())
}

pub fn to_lock_error() -> RequestError {
    ErrorType::InternalError.to_error("The idempotency key could not be locked.")
}
