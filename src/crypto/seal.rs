//! Authenticated encryption of values that only callward reads. A value opens only in the context it was sealed for.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::{Purpose, Secret, encode_length, sha256};

/// The last byte of a sealed value.
const FORMAT_VERSION: u8 = 1;

/// Seals values with AES-256-GCM-SIV, which remains secure when a nonce repeats. The nonce is derived from the context,
/// so equal values in equal contexts give equal ciphertexts. Clients depend on that to compare IDs.
pub struct Sealer {
    current_key: LessSafeKey,
    /// These keys only open values.
    previous_keys: Vec<LessSafeKey>,
}

impl Sealer {
    /// `secrets` yields the current secret, then the previous ones.
    ///
    /// # Panics
    /// Panics if `secrets` is empty.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> Self {
        let mut keys = secrets.into_iter().map(derive_sealing_key);
        let current_key = keys.next().expect("`secrets` starts with the current secret");
        Self { current_key, previous_keys: keys.collect() }
    }

    /// Returns the ciphertext of `value`, its tag and `FORMAT_VERSION`.
    pub fn seal(&self, context: &[&[u8]], value: &[u8]) -> Vec<u8> {
        let context_hash = hash_context(context);
        let mut sealed = Vec::with_capacity(value.len() + MAX_TAG_LEN + size_of_val(&FORMAT_VERSION));
        sealed.extend_from_slice(value);
        self.current_key
            .seal_in_place_append_tag(derive_nonce(&context_hash), Aad::from(context_hash), &mut sealed)
            .expect("`value` is shorter than the 64 GiB limit of AES-GCM-SIV");
        sealed.push(FORMAT_VERSION);
        sealed
    }

    /// Returns `None` if `sealed` was modified, or was sealed for another `context` or with an unknown secret.
    pub fn open(&self, context: &[&[u8]], sealed: &[u8]) -> Option<Vec<u8>> {
        let ciphertext = sealed.strip_suffix(&[FORMAT_VERSION])?;
        let context_hash = hash_context(context);
        for key in std::iter::once(&self.current_key).chain(&self.previous_keys) {
            let mut buffer = ciphertext.to_vec();
            if let Ok(value) = key.open_in_place(derive_nonce(&context_hash), Aad::from(context_hash), &mut buffer) {
                let length = value.len();
                buffer.truncate(length);
                return Some(buffer);
            }
        }
        None
    }

    /// Returns the result of [`Sealer::seal`] in base64url, which is valid in a header, a JSON string and an event ID.
    pub fn seal_text(&self, context: &[&[u8]], value: &[u8]) -> String {
        URL_SAFE_NO_PAD.encode(self.seal(context, value))
    }

    pub fn open_text(&self, context: &[&[u8]], sealed: &[u8]) -> Option<Vec<u8>> {
        self.open(context, &URL_SAFE_NO_PAD.decode(sealed).ok()?)
    }
}

fn derive_sealing_key(secret: &Secret) -> LessSafeKey {
    let key: [u8; 32] = secret.derive_key(Purpose::Seal);
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &key).expect("AES-256 takes a key of 32 bytes"))
}

/// Hashes the parts of `context`, each prefixed with its length.
fn hash_context(context: &[&[u8]]) -> [u8; 32] {
    let mut encoded = Vec::with_capacity(128);
    for part in context {
        encoded.extend_from_slice(&encode_length(part));
        encoded.extend_from_slice(part);
    }
    sha256(&encoded)
}

fn derive_nonce(context_hash: &[u8; 32]) -> Nonce {
    let prefix = context_hash.first_chunk::<NONCE_LEN>().expect("a nonce is shorter than 32 bytes");
    Nonce::assume_unique_for_key(*prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn value_opens_only_in_its_context_and_with_the_secret_that_sealed_it() {
        let [old, new] = b"ab".map(|byte| Secret::new(&[byte; 32]).unwrap());
        let rotating = Sealer::new([&new, &old]);
        let sealed = Sealer::new([&old]).seal(&[b"a", b"b"], b"value");
        assert_eq!(rotating.open(&[b"a", b"b"], &sealed).unwrap(), b"value");
        assert_eq!(rotating.open(&[b"ab"], &sealed), None);
        assert_eq!(Sealer::new([&new]).open(&[b"a", b"b"], &sealed), None);
        assert_eq!(rotating.seal(&[], b"value"), Sealer::new([&new]).seal(&[], b"value"));
    }

    #[test]
    #[should_panic(expected = "the current secret")]
    fn sealer_cannot_be_created_without_a_secret() {
        Sealer::new([]);
    }
}
