//! The errors of loading an issuer's keys and of validating a token.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use humantime::format_rfc3339_seconds;
use jsonwebtoken::Algorithm;

use super::MAX_TOKEN_BYTES;
use super::jwks::KeySetError;
use super::jwks_fetch::FetchError;
use crate::file_watch::{OpenForWriting, ReadError};
use crate::protocol::json::JsonError;

#[derive(Debug, thiserror::Error)]
pub enum JwksError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    OpenForWriting(#[from] OpenForWriting),
    #[error("{} is not a JWKS: {cause}", path.display())]
    InvalidFile { path: PathBuf, cause: KeySetError },
    #[error("cannot fetch the keys of {issuer}: {cause}")]
    Fetch { issuer: String, cause: Box<FetchError> },
}

/// The reason for which a token is refused. It goes to the audit record, never to the caller.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("there is no Authorization header")]
    MissingHeader,
    #[error("there are several Authorization headers")]
    DuplicateHeader,
    #[error("the Authorization header is not a Bearer token")]
    NotBearer,
    #[error("the token exceeds the limit of {} bytes", MAX_TOKEN_BYTES)]
    TooLarge,
    #[error(
        "the token is opaque or encrypted, not a signed JWT; have the provider issue JWT access tokens for this \
         server's audience"
    )]
    NotJwt,
    #[error("the token's header is malformed, or its alg is not supported")]
    InvalidHeader,
    #[error("the token's typ is {0}; expected an access token")]
    WrongHeaderType(String),
    #[error("the claim typ is {0}; expected an access token")]
    WrongClaimType(String),
    #[error("the token's claims are not base64url")]
    InvalidBase64,
    #[error("the token's claims have {0}")]
    InvalidJson(JsonError),
    #[error("the issuer has no {algorithm:?} signing key with the ID {}", key_id.as_deref().unwrap_or("(none)"))]
    UnknownKey { algorithm: Algorithm, key_id: Option<String> },
    #[error("the signature does not verify ({0})")]
    InvalidSignature(jsonwebtoken::errors::Error),
    /// The signature check failed while the issuer's keys may be out of date.
    #[error("{error}; {refresh_error}")]
    StaleKeys { error: Box<TokenError>, refresh_error: Arc<JwksError> },
    #[error("the claim iss is missing or not a string")]
    MissingIssuer,
    #[error("the claim iss is {actual}; expected one of [{}]", expected.join(", "))]
    WrongIssuer { actual: String, expected: Vec<String> },
    #[error("the claim aud is [{}]; expected one of [{}]", actual.join(", "), expected.join(", "))]
    WrongAudience { actual: Vec<String>, expected: Vec<String> },
    #[error("the claim {0} is missing or empty")]
    MissingUser(String),
    #[error("users_only refuses a machine token: {0}")]
    ServiceAccount(&'static str),
    #[error("the claim cnf binds the token to something other than a certificate")]
    UnsupportedBinding,
    #[error("require_bound_tokens is set, and the claim cnf is missing")]
    MissingBinding,
    #[error("the claim cnf binds the token to another client certificate")]
    WrongCertificate,
    #[error("the claim {0} is not a time in seconds")]
    InvalidTime(&'static str),
    #[error("the claim exp is missing")]
    MissingExpiry,
    #[error("the token expired: the claim exp is {}", format_rfc3339_seconds(*.0))]
    Expired(SystemTime),
    #[error("the token is not valid yet: the claim {claim} is {}", format_rfc3339_seconds(*time))]
    NotYetValid { claim: &'static str, time: SystemTime },
}
