//! Detects a log that was written with an unknown secret, in which a search by digest would find nothing.

use crate::audit::chain::{NO_PREVIOUS, compute_mac, split_line};
use crate::audit::entry::Entry;
use crate::crypto::{HmacKey, Purpose, Secret};

pub struct ChainKeys(Vec<HmacKey>);

impl ChainKeys {
    pub fn new(secrets: &[Secret]) -> Self {
        Self(secrets.iter().map(|secret| secret.derive_hmac_key(Purpose::AuditChain)).collect())
    }

    /// Returns true if `line` starts a chain or a file, and none of the keys signed it. Other records cannot be
    /// verified alone, and need not be, since a process uses one secret.
    pub fn lack_signing_key(&self, entry: &Entry<'_>, line: &[u8]) -> bool {
        let previous = if entry.seq == 1 { Some(NO_PREVIOUS) } else { entry.get_previous_mac() };
        let Some(previous) = previous else { return false };
        let Some((signed, mac)) = split_line(line) else { return false };
        self.0.iter().all(|key| compute_mac(key, &previous, signed) != mac)
    }
}
