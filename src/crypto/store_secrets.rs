//! Derives the keys of store entries, and encrypts their values, under every configured secret.
//!
//! During a rotation, two replicas may have only one secret in common. An entry is therefore written once for each
//! secret, using only that secret, so that every replica that can derive the key of a copy can also open it.

use std::ops::Deref;

use super::{HmacKey, Purpose, Sealer, Secret};

/// The keys that one secret derives for the store.
pub struct StoreSecret {
    pub hmac_key: HmacKey,
    pub sealer: Sealer,
}

/// The current secret, then the previous ones, without duplicates.
pub struct StoreSecrets(Vec<StoreSecret>);

/// One entry's store key under each secret, in the order of [`StoreSecrets`].
pub enum StoreKeys {
    /// This variant avoids an allocation on every call when there is no previous secret.
    Single([[u8; 32]; 1]),
    Multiple(Vec<[u8; 32]>),
}

impl StoreSecrets {
    pub fn new(current: &Secret, previous: &[Secret]) -> Self {
        let mut distinct = vec![current];
        for secret in previous {
            if !distinct.contains(&secret) {
                distinct.push(secret);
            }
        }
        let derive_keys = |secret: &Secret| StoreSecret {
            hmac_key: secret.derive_hmac_key(Purpose::StoreKey),
            sealer: Sealer::new([secret]),
        };
        Self(distinct.into_iter().map(derive_keys).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &StoreSecret> {
        self.0.iter()
    }

    /// Returns keyed digests of `parts`, so that the store learns no user, tool or idempotency key.
    pub fn derive_keys(&self, parts: &[&[u8]]) -> StoreKeys {
        match self.0.as_slice() {
            [secret] => StoreKeys::Single([secret.hmac_key.compute_digest(parts)]),
            secrets => {
                StoreKeys::Multiple(secrets.iter().map(|secret| secret.hmac_key.compute_digest(parts)).collect())
            }
        }
    }
}

impl Deref for StoreKeys {
    type Target = [[u8; 32]];

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Single(keys) => keys,
            Self::Multiple(keys) => keys,
        }
    }
}
