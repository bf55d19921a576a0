//! Derives every key that callward uses from the configured secret. This module does no I/O.
//!
//! The operations here fail only on invalid lengths, which the types and constants rule out, or if AWS-LC itself is
//! broken. Such a failure panics, as AWS-LC's own HMAC and digest functions do. It never yields a substitute value.
#![expect(clippy::expect_used, reason = "each `expect` states why it cannot fail, and a fallback would be unsafe")]

mod seal;
mod store_secrets;

use aws_lc_rs::{digest, hkdf, hmac};

pub use seal::Sealer;
pub use store_secrets::{StoreKeys, StoreSecret, StoreSecrets};

pub const MIN_SECRET_BYTES: usize = 32;
const HKDF_SALT: &[u8] = b"callward 1";

/// The contents of a secret file.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Vec<u8>);

/// The use of a derived key.
#[derive(Clone, Copy)]
pub enum Purpose {
    AuditChain,
    LogDigest,
    StoreKey,
    Seal,
}

impl Purpose {
    /// Returns the HKDF `info` parameter. Stored data depends on these labels, so they must not change.
    fn label(self) -> &'static [u8] {
        match self {
            Self::AuditChain => b"audit chain",
            Self::LogDigest => b"log digest",
            Self::StoreKey => b"store key",
            Self::Seal => b"seal",
        }
    }
}

impl Secret {
    /// Returns `None` if the secret is shorter than [`MIN_SECRET_BYTES`]. If `contents` is UTF-8, a byte-order mark and
    /// surrounding whitespace are removed, so that saving the file in an editor does not change the secret.
    pub fn new(contents: &[u8]) -> Option<Self> {
        let secret = match str::from_utf8(contents) {
            Ok(text) => text.trim_start_matches('\u{FEFF}').trim().as_bytes(),
            Err(_) => contents,
        };
        if secret.len() < MIN_SECRET_BYTES {
            return None;
        }
        Some(Self(secret.to_vec()))
    }

    pub fn derive_hmac_key(&self, purpose: Purpose) -> HmacKey {
        HmacKey(hmac::Key::new(hmac::HMAC_SHA256, &self.derive_key(purpose)))
    }

    fn derive_key(&self, purpose: Purpose) -> [u8; 32] {
        let pseudorandom_key = hkdf::Salt::new(hkdf::HKDF_SHA256, HKDF_SALT).extract(&self.0);
        let mut key = [0; 32];
        pseudorandom_key
            .expand(&[purpose.label()], hkdf::HKDF_SHA256)
            .and_then(|output| output.fill(&mut key))
            .expect("`key` has the length of one HKDF-SHA256 block");
        key
    }
}

/// An HMAC-SHA256 key that was derived for one [`Purpose`].
#[derive(Clone)]
pub struct HmacKey(hmac::Key);

impl HmacKey {
    /// Returns the HMAC of `parts`. Each part is prefixed with its length, so different lists give different inputs.
    pub fn compute_digest(&self, parts: &[&[u8]]) -> [u8; 32] {
        let mut context = hmac::Context::with_key(&self.0);
        for part in parts {
            context.update(&encode_length(part));
            context.update(part);
        }
        context.sign().as_ref().try_into().expect("an HMAC-SHA256 tag has 32 bytes")
    }
}

/// Returns the unkeyed SHA-256 digest of `bytes`.
pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest::digest(&digest::SHA256, bytes).as_ref().try_into().expect("a SHA-256 digest has 32 bytes")
}

fn encode_length(part: &[u8]) -> [u8; 4] {
    (part.len() as u32).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "not a secret: it only opens the test fixtures";

    /// The expected values were computed with Python's `hmac` module.
    #[test]
    fn derived_keys_match_an_independent_implementation() {
        let secret = Secret::new(SECRET.as_bytes()).unwrap();
        for (purpose, expected) in [
            (Purpose::AuditChain, "6e5004bf06e5fdbadf1cf92565403319c7c8440d055bce4dc04dd50fef8fef14"),
            (Purpose::LogDigest, "09e316dcab6600fe2c10be7d0da5bc6c5237a1affd36b4e67dd881f993fbf04a"),
            (Purpose::StoreKey, "7b518c0036597821c3b2326cbc922bfbac1b68b4b803a71cec61263e970d2d83"),
            (Purpose::Seal, "7ddf28429f92e1b30ba77bca30cddbbfe92f5e589a621e6972c3076cd649ee12"),
        ] {
            assert_eq!(hex::encode(secret.derive_hmac_key(purpose).compute_digest(&[b"a", b"bc"])), expected);
        }
    }

    #[test]
    fn byte_order_mark_and_whitespace_are_not_part_of_the_secret() {
        assert!(Secret::new(format!("\u{FEFF}{SECRET}\r\n").as_bytes()) == Secret::new(SECRET.as_bytes()));
        assert!(Secret::new(format!("{:40}", "x".repeat(MIN_SECRET_BYTES - 1)).as_bytes()).is_none());
        assert!(Secret::new(&[0xFF; MIN_SECRET_BYTES]).is_some());
    }
}
