//! The two identities of a request: the client, from its certificate, and the caller, from the bearer token.

use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use http::HeaderValue;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::LeakyBucket;
use crate::protocol::json::Document;

/// The client of a connection, as identified by its verified certificate.
pub struct Peer {
    pub address: SocketAddr,
    /// The certificate's DNS and URI names, including SPIFFE IDs, or its common name if it has neither.
    pub names: Vec<String>,
    /// The SHA-256 of the certificate in base64url, as in the `cnf` claim of a certificate-bound token.
    pub thumbprint: String,
    pub expires_at: SystemTime,
    /// The masked and serialized audit fields of this client, cached on first use.
    pub audit_fields: OnceLock<Vec<u8>>,
}

impl Peer {
    /// Returns a client at `address` that has not presented a valid certificate.
    pub fn without_certificate(address: SocketAddr) -> Self {
        Self {
            address,
            names: Vec::new(),
            thumbprint: String::new(),
            expires_at: SystemTime::UNIX_EPOCH,
            audit_fields: OnceLock::new(),
        }
    }
}

/// The claims of a verified token.
pub struct Claims {
    pub issuer: String,
    pub user: String,
    pub scopes: Vec<String>,
    pub roles: Vec<String>,
    pub token_id: Option<String>,
    pub expires_at: SystemTime,
    /// The complete payload of the token.
    pub payload: Document,
}

impl Claims {
    /// Returns unverified claims without an issuer, for commands that do not receive a token.
    pub fn for_offline_evaluation(user: &str, scopes: Vec<String>, roles: Vec<String>, all: Document) -> Self {
        Self {
            issuer: String::new(),
            user: user.to_owned(),
            scopes,
            roles,
            token_id: None,
            expires_at: SystemTime::now(),
            payload: all,
        }
    }
}

/// The resource usage of one caller, across all of their tokens and connections.
#[derive(Default)]
pub struct UserQuota {
    /// The bytes of messages that are currently buffered in memory.
    pub buffered_bytes: AtomicUsize,
    /// Limits the rate of refused requests, each of which writes an audit record.
    pub refusal_bucket: LeakyBucket,
    /// Limits the total size of the results in idempotency records.
    pub stored_result_bucket: LeakyBucket,
}

/// An authenticated user.
pub struct Caller {
    pub claims: Claims,
    /// The SHA-256 of the issuer and the user name. Two callers are the same user exactly if their keys are equal.
    pub key: [u8; 32],
    pub quota: Arc<UserQuota>,
    /// The `Authorization` header with the bearer token, marked as sensitive.
    pub authorization: HeaderValue,
    pub forwarded_user: HeaderValue,
    pub forwarded_issuer: HeaderValue,
    /// The masked user name, and the masked and serialized audit fields of this caller, cached on first use.
    pub audit_fields: OnceLock<(Arc<str>, Vec<u8>)>,
}

impl Caller {
    /// Creates a caller. `get_account` receives the [`Caller::key`] and returns the usage that all tokens of this
    /// user share.
    pub fn new(
        claims: Claims,
        mut authorization: HeaderValue,
        get_account: impl FnOnce([u8; 32]) -> Arc<UserQuota>,
    ) -> Self {
        let key = compute_user_key(&claims.issuer, &claims.user);
        authorization.set_sensitive(true);
        Self {
            key,
            quota: get_account(key),
            authorization,
            forwarded_user: encode_header_value(&claims.user),
            forwarded_issuer: encode_header_value(&claims.issuer),
            claims,
            audit_fields: OnceLock::new(),
        }
    }

    /// Returns a caller without a token, for offline policy evaluation.
    pub fn for_offline_evaluation(claims: Claims) -> Self {
        Self::new(claims, HeaderValue::from_static(""), |_| Arc::default())
    }
}

/// Hashes `issuer` and `user`. The length prefix keeps pairs with the same concatenation distinct.
fn compute_user_key(issuer: &str, user: &str) -> [u8; SHA256_OUTPUT_LEN] {
    let mut hasher = Context::new(&SHA256);
    hasher.update(&(issuer.len() as u64).to_be_bytes());
    hasher.update(issuer.as_bytes());
    hasher.update(user.as_bytes());
    let mut key = [0; SHA256_OUTPUT_LEN];
    key.copy_from_slice(hasher.finish().as_ref());
    key
}

/// Percent-encodes the spaces, control characters and non-ASCII bytes of `text`, and also `%`, so that the encoding
/// is reversible.
#[expect(clippy::expect_used, reason = "the encoded text is visible ASCII, which every header value may contain")]
fn encode_header_value(text: &str) -> HeaderValue {
    const ESCAPED_BYTES: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    HeaderValue::try_from(utf8_percent_encode(text, ESCAPED_BYTES).to_string())
        .expect("visible ASCII is a valid header value")
}
