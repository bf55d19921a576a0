//! Signs access tokens for development and tests.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::KeyPair;
use serde_json::{Value, json};

use crate::crypto::sha256;

/// An ECDSA P-256 key.
pub struct TokenSigner(KeyPair);

impl TokenSigner {
    pub fn generate() -> Result<Self, rcgen::Error> {
        super::generate_key_pair().map(Self)
    }

    pub fn from_pem(pem: &str) -> Result<Self, rcgen::Error> {
        KeyPair::from_pem(pem).map(Self)
    }

    pub fn pem(&self) -> String {
        self.0.serialize_pem()
    }

    fn key_id(&self) -> String {
        URL_SAFE_NO_PAD.encode(sha256(self.0.public_key_raw()))
    }

    pub fn jwk(&self) -> Value {
        // The raw public key is a format byte, then the 32-byte coordinates x and y.
        let mut coordinates =
            self.0.public_key_raw().rchunks_exact(32).map(|coordinate| URL_SAFE_NO_PAD.encode(coordinate));
        let y = coordinates.next();
        let x = coordinates.next();
        json!({"kty": "EC", "crv": "P-256", "use": "sig", "kid": self.key_id(), "x": x, "y": y})
    }

    /// Builds the standard claims of an access token that is valid from now for `lifetime`.
    pub fn build_claims(issuer: &str, audience: &str, user: &str, scopes: &str, lifetime: Duration) -> Value {
        let now = time::OffsetDateTime::now_utc().unix_timestamp();
        let expires_at = now.saturating_add_unsigned(lifetime.as_secs());
        json!({"iss": issuer, "aud": audience, "sub": user, "scope": scopes, "iat": now, "exp": expires_at})
    }

    pub fn sign(&self, claims: &Value) -> Result<String, jsonwebtoken::errors::Error> {
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(self.key_id());
        header.typ = Some("at+jwt".into());
        jsonwebtoken::encode(&header, claims, &EncodingKey::from_ec_pem(self.pem().as_bytes())?)
    }
}
