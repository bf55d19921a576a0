//! OAuth token exchange (RFC 8693): exchanges the caller's token for one whose audience is the upstream.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::HeaderValue;
use quick_cache::sync::Cache;
use tokio::sync::Mutex;

use super::credentials::{CredentialError, SecretSource};
use super::{LoadError, upstream_error};
use crate::crypto::sha256;
use crate::file_watch::Watched;
use crate::net::{Destination, HttpClient};
use crate::oauth::{InvalidBearerToken, OAuthClient, OAuthError, build_bearer_header};
use crate::types::{Caller, Executed, RequestError};

const TOKEN_CACHE_CAPACITY: usize = 20_000;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 64 * 1024;
/// The lifetime of a token whose response has no `expires_in`.
const DEFAULT_LIFETIME_SECONDS: u32 = 60;
const MAX_LIFETIME_SECONDS: u32 = 86_400;
const TOKEN_EXCHANGE_GRANT: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const ACCESS_TOKEN_TYPE: &str = "urn:ietf:params:oauth:token-type:access_token";

#[derive(Clone, PartialEq)]
pub struct TokenExchangeSettings {
    pub endpoint: Destination,
    pub client_id: String,
    pub client_secret: Option<SecretSource>,
    /// Those of `audience`, `resource` and `scope` that are configured.
    pub parameters: Vec<(&'static str, String)>,
}

#[derive(Debug, thiserror::Error)]
enum ExchangeError {
    #[error(transparent)]
    OAuth(#[from] OAuthError),
    #[error("the caller's Authorization header has no bearer token")]
    InvalidSubjectToken,
    #[error("the identity provider issued an invalid access token: {0}")]
    InvalidAccessToken(#[from] InvalidBearerToken),
}

struct ExchangedToken {
    authorization: HeaderValue,
    renew_at: SystemTime,
}

/// Locked during an exchange, so that concurrent calls with one subject token share it.
type CacheEntry = Arc<Mutex<Option<ExchangedToken>>>;

pub struct TokenExchange {
    settings: TokenExchangeSettings,
    client: HttpClient,
    client_secret: Watched<Option<String>, CredentialError>,
    /// Keyed by the subject token's hash, so a token with fewer scopes cannot reuse another token's exchange result.
    cache: Cache<[u8; 32], CacheEntry>,
}

impl TokenExchange {
    pub fn new(settings: TokenExchangeSettings) -> Result<Self, LoadError> {
        let secret_source = settings.client_secret.clone();
        let secret_file = secret_source.as_ref().and_then(SecretSource::file);
        let read_secret = move || secret_source.as_ref().map(SecretSource::read).transpose();
        Ok(Self {
            client: HttpClient::new(settings.endpoint.clone())?,
            client_secret: Watched::new(secret_file, read_secret)?,
            cache: Cache::new(TOKEN_CACHE_CAPACITY),
            settings,
        })
    }

    /// Closes idle connections, and reloads changed certificate and client secret files.
    pub fn maintain(&self) -> Result<(), LoadError> {
        // Both steps run, even if the first fails.
        let secret_result = self.client_secret.refresh();
        self.client.maintain()?;
        Ok(secret_result?)
    }

    /// Removes the cached token for `caller`, so that the next call exchanges again.
    pub fn evict_token(&self, caller: &Caller) {
        self.cache.remove(&compute_cache_key(caller));
    }

    /// Returns the upstream's `Authorization` header value for `caller`, from the cache or from a new exchange.
    pub async fn get_authorization(&self, caller: &Caller) -> Result<HeaderValue, RequestError> {
        let key = compute_cache_key(caller);
        let entry = self.cache.get_or_insert_with(&key, || Ok::<_, RequestError>(CacheEntry::default()))?;
        let mut entry = entry.lock().await;
        if let Some(token) = &*entry
            && SystemTime::now() < token.renew_at
        {
            return Ok(token.authorization.clone());
        }
        match self.exchange_token(caller).await {
            Ok(token) => Ok(entry.insert(token).authorization.clone()),
            Err(error) => Err(upstream_error(Executed::No, format!("token exchange failed: {error}"))),
        }
    }

    async fn exchange_token(&self, caller: &Caller) -> Result<ExchangedToken, ExchangeError> {
        let mut grant = vec![
            ("grant_type", TOKEN_EXCHANGE_GRANT),
            ("subject_token", get_subject_token(caller)?),
            ("subject_token_type", ACCESS_TOKEN_TYPE),
            ("requested_token_type", ACCESS_TOKEN_TYPE),
        ];
        for (name, value) in &self.settings.parameters {
            grant.push((name, value));
        }
        let client_secret = Option::clone(&self.client_secret.get());
        let client = OAuthClient {
            endpoint: &self.client,
            client_id: &self.settings.client_id,
            client_secret: client_secret.as_deref(),
            timeout: REQUEST_TIMEOUT,
            max_response_bytes: MAX_RESPONSE_BYTES,
        };
        let response = client.request_token(&grant).await?;
        Ok(ExchangedToken {
            authorization: build_bearer_header(&response.access_token)?,
            renew_at: SystemTime::now() + compute_cache_ttl(response.expires_in),
        })
    }
}

fn compute_cache_key(caller: &Caller) -> [u8; 32] {
    sha256(caller.authorization.as_bytes())
}

/// A token is cached for 80% of its lifetime.
fn compute_cache_ttl(expires_in: Option<u32>) -> Duration {
    let lifetime_seconds = expires_in.unwrap_or(DEFAULT_LIFETIME_SECONDS).min(MAX_LIFETIME_SECONDS);
    Duration::from_secs(lifetime_seconds.into()) * 4 / 5
}

fn get_subject_token(caller: &Caller) -> Result<&str, ExchangeError> {
    let authorization = caller.authorization.to_str().map_err(|_| ExchangeError::InvalidSubjectToken)?;
    let (_scheme, token) = authorization.rsplit_once(' ').ok_or(ExchangeError::InvalidSubjectToken)?;
    Ok(token)
}
