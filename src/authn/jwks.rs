//! A JSON Web Key Set, filtered to the keys that may verify a token.

use std::path::Path;

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey, Header, Validation};
use serde_json::Value;

use super::error::{JwksError, TokenError};
use crate::crypto::sha256;
use crate::file_watch::read_text_file;
use crate::protocol::json::{Document, JsonError};

const RSA_ALGORITHMS: [Algorithm; 6] =
    [Algorithm::RS256, Algorithm::RS384, Algorithm::RS512, Algorithm::PS256, Algorithm::PS384, Algorithm::PS512];
const PUBLIC_KEY_MEMBERS: [&str; 6] = ["kty", "crv", "n", "e", "x", "y"];

/// A hash of a key, its algorithms and its `kid`. The `kid` alone is not enough, because an issuer can reuse it.
pub(super) type KeyFingerprint = [u8; 32];

#[derive(Debug, thiserror::Error)]
pub enum KeySetError {
    #[error("it has {0}")]
    InvalidJson(JsonError),
    #[error("it has no `keys` list")]
    MissingKeys,
}

#[derive(Default)]
pub struct KeySet(Vec<VerificationKey>);

struct VerificationKey {
    id: Option<String>,
    fingerprint: KeyFingerprint,
    algorithms: Vec<Algorithm>,
    decoding_key: DecodingKey,
}

impl KeySet {
    /// Skips encryption keys, symmetric keys and keys of unknown types.
    pub(super) fn parse(json: &[u8]) -> Result<Self, KeySetError> {
        let document = Document::parse(json.to_vec()).map_err(KeySetError::InvalidJson)?;
        let keys = document.root().get("keys").ok_or(KeySetError::MissingKeys)?;
        Ok(Self(keys.elements().filter_map(|key| VerificationKey::from_jwk(key.to_value())).collect()))
    }

    pub fn read(path: &Path) -> Result<Self, JwksError> {
        Self::parse(read_text_file(path)?.as_bytes())
            .map_err(|cause| JwksError::InvalidFile { path: path.to_owned(), cause })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn contains(&self, fingerprint: &KeyFingerprint) -> bool {
        self.0.iter().any(|key| key.fingerprint == *fingerprint)
    }

    /// Returns the fingerprint of the key that signed `token`. It does not validate the claims.
    pub(super) fn verify_signature(&self, token: &[u8], header: &Header) -> Result<KeyFingerprint, TokenError> {
        let mut validation = Validation::new(header.alg);
        validation.validate_exp = false;
        validation.validate_aud = false;
        validation.required_spec_claims.clear();
        let mut last_error = TokenError::UnknownKey { algorithm: header.alg, key_id: header.kid.clone() };
        for key in &self.0 {
            let matches_id = key.id.is_none() || header.kid.is_none() || key.id == header.kid;
            if !matches_id || !key.algorithms.contains(&header.alg) {
                continue;
            }
            match jsonwebtoken::decode::<serde::de::IgnoredAny>(token, &key.decoding_key, &validation) {
                Ok(_) => return Ok(key.fingerprint),
                Err(error) => last_error = TokenError::InvalidSignature(error),
            }
        }
        Err(last_error)
    }
}

impl VerificationKey {
    /// Returns `None` if `jwk` is not a supported public key for signatures.
    fn from_jwk(mut jwk: Value) -> Option<Self> {
        let get_string = |member| jwk.get(member).and_then(Value::as_str);
        if get_string("use").is_some_and(|key_use| key_use != "sig") {
            return None;
        }
        if let Some(operations) = jwk.get("key_ops")
            && !operations.as_array()?.iter().any(|operation| operation == "verify")
        {
            return None;
        }
        let mut algorithms = match (get_string("kty")?, get_string("crv")) {
            ("RSA", _) => RSA_ALGORITHMS.to_vec(),
            ("EC", Some("P-256")) => vec![Algorithm::ES256],
            ("EC", Some("P-384")) => vec![Algorithm::ES384],
            ("OKP", Some("Ed25519")) => vec![Algorithm::EdDSA],
            _ => return None,
        };
        if let Some(declared) = get_string("alg")
            && declared != "Ed25519"
        {
            algorithms.retain(|algorithm| declared.parse().ok() == Some(*algorithm));
        }
        if algorithms.is_empty() {
            return None;
        }
        let id = get_string("kid").map(str::to_owned);
        jwk.as_object_mut()?.retain(|member, _| PUBLIC_KEY_MEMBERS.contains(&member.as_str()));
        let fingerprint = sha256(format!("{jwk}{algorithms:?}{id:?}").as_bytes());
        let decoding_key = DecodingKey::from_jwk(&serde_json::from_value::<Jwk>(jwk).ok()?).ok()?;
        Some(Self { id, fingerprint, algorithms, decoding_key })
    }
}
