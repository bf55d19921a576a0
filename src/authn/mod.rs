//! Authentication: a certificate identifies a [`Peer`], and a bearer token identifies a [`Caller`].

mod certificate;
mod claims;
mod error;
mod issuer;
mod jwks;
mod jwks_cache;
mod jwks_fetch;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use quick_cache::Weighter;
use quick_cache::sync::Cache;

pub(crate) use certificate::{parse_expiry, parse_names, parse_peer};
pub use error::{JwksError, TokenError};
pub use issuer::IssuerSettings;
pub use jwks::KeySet;
pub use jwks_cache::KeyLocation;

use self::issuer::{Issuer, TokenConstraints, UnverifiedToken};
use crate::types::{Caller, ErrorType, Peer, RequestError, UserQuota};

const MAX_TOKEN_BYTES: usize = 16 * 1024;
const TOKEN_CACHE_BYTES: u64 = 64 << 20;
const ESTIMATED_TOKEN_COUNT: usize = 20_000;
const ACCOUNT_CACHE_CAPACITY: usize = 100_000;

/// The audiences and issuers that one server accepts.
#[derive(Clone, PartialEq, Eq)]
pub struct Audience {
    /// A token's `aud` must have one of these.
    pub names: Vec<String>,
    pub issuers: Vec<String>,
}

pub struct Authenticator {
    issuers: Vec<Issuer>,
    /// Tokens with a verified signature. Their signing key and constraints are checked again on each request.
    verified_tokens: Cache<Box<[u8]>, Arc<VerifiedToken>, TokenWeighter>,
    accounts: Cache<[u8; 32], Arc<UserQuota>>,
}

struct VerifiedToken {
    caller: Arc<Caller>,
    constraints: TokenConstraints,
}

#[derive(Clone)]
struct TokenWeighter;

impl Weighter<Box<[u8]>, Arc<VerifiedToken>> for TokenWeighter {
    /// An entry stores two copies of `token` and two of its claims.
    fn weight(&self, token: &Box<[u8]>, _: &Arc<VerifiedToken>) -> u64 {
        4 * token.len() as u64 + 1024
    }
}

/// Returns the refusal for a failed authentication. `reason` goes only to the audit record.
pub fn unauthenticated_error(reason: impl Into<String>) -> RequestError {
    ErrorType::Unauthenticated.to_error("A valid access token is required.").with_reason(reason)
}

impl Authenticator {
    pub fn new(issuers: &[IssuerSettings]) -> Result<Self, JwksError> {
        Ok(Self {
            issuers: issuers.iter().cloned().map(Issuer::new).collect::<Result<_, _>>()?,
            verified_tokens: Cache::with_weighter(ESTIMATED_TOKEN_COUNT, TOKEN_CACHE_BYTES, TokenWeighter),
            accounts: Cache::new(ACCOUNT_CACHE_CAPACITY),
        })
    }

    /// Returns the account for `key`, which identifies a caller or, for unauthenticated requests, a certificate.
    pub fn get_user_quota(&self, key: [u8; 32]) -> Arc<UserQuota> {
        let Ok(account) = self.accounts.get_or_insert_with(&key, || Ok::<_, Infallible>(Arc::default()));
        account
    }

    pub async fn authenticate(
        &self,
        headers: &HeaderMap,
        audience: &Audience,
        peer: &Peer,
    ) -> Result<Arc<Caller>, RequestError> {
        let mut values = headers.get_all(AUTHORIZATION).iter();
        let result = match (values.next(), values.next()) {
            (Some(authorization), None) => self.validate_token(authorization, audience, peer).await,
            (None, _) => Err(TokenError::MissingHeader),
            (Some(_), Some(_)) => Err(TokenError::DuplicateHeader),
        };
        result.map_err(|error| unauthenticated_error(error.to_string()))
    }

    /// Validates the token in `authorization`. The error is the reason for the audit record.
    pub async fn validate_token(
        &self,
        authorization: &HeaderValue,
        audience: &Audience,
        peer: &Peer,
    ) -> Result<Arc<Caller>, TokenError> {
        let token = parse_bearer_token(authorization)?;
        let verified = match self.verified_tokens.get(token) {
            Some(cached) if self.issuers.iter().any(|issuer| issuer.has_signing_key(&cached.constraints)) => cached,
            _ => Box::pin(self.verify_and_cache(token)).await?,
        };
        verified.constraints.validate(&verified.caller.claims, audience, peer, SystemTime::now())?;
        Ok(verified.caller.clone())
    }

    async fn verify_and_cache(&self, raw_token: &[u8]) -> Result<Arc<VerifiedToken>, TokenError> {
        let token = UnverifiedToken::parse(raw_token)?;
        let issuer_name = token.issuer()?;
        let Some(issuer) = self.issuers.iter().find(|issuer| issuer.name() == issuer_name) else {
            let expected = self.issuers.iter().map(|issuer| issuer.name().to_owned()).collect();
            return Err(TokenError::WrongIssuer { actual: issuer_name, expected });
        };
        let (claims, constraints) = issuer.verify(raw_token, token).await?;
        // The header is copied, because the original would keep the read buffer of its connection allocated.
        let authorization =
            HeaderValue::try_from([b"Bearer ", raw_token].concat()).map_err(|_| TokenError::NotBearer)?;
        let caller = Arc::new(Caller::new(claims, authorization, |key| self.get_user_quota(key)));
        let verified = Arc::new(VerifiedToken { caller, constraints });
        self.verified_tokens.insert(raw_token.into(), verified.clone());
        Ok(verified)
    }

    /// Refreshes the key sets and returns the errors since the last call. It must be called about once a second.
    pub fn maintain(&self) -> Vec<Arc<JwksError>> {
        self.issuers.iter().filter_map(|issuer| issuer.maintain().err()).collect()
    }

    /// Returns true if any issuer has keys. An outage of one provider must not affect the callers of another.
    pub fn is_ready(&self) -> bool {
        self.issuers.iter().any(Issuer::has_keys)
    }
}

fn parse_bearer_token(authorization: &HeaderValue) -> Result<&[u8], TokenError> {
    match authorization.as_bytes().split_at_checked("Bearer ".len()) {
        Some((_, token)) if token.len() > MAX_TOKEN_BYTES => Err(TokenError::TooLarge),
        Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"Bearer ") => Ok(token.trim_ascii()),
        _ => Err(TokenError::NotBearer),
    }
}
