//! The access token for the bridge's requests: from a file, or from the stored login with automatic renewal.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use http::HeaderValue;
use tokio::sync::Mutex;

use super::endpoint::Endpoint;
use super::login_store::{LoginStore, LoginStoreError};
use super::provider::{ProviderError, Tokens, get_unix_time};
use super::terminal::print_to_stderr;
use crate::file_watch::{ReadError, read_text_file};
use crate::net::ClientTls;
use crate::oauth::{InvalidBearerToken, build_bearer_header};

/// The delay before the next renewal attempt, if renewal failed and the token has not expired.
const RENEWAL_RETRY_SECONDS: i64 = 15;

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error(transparent)]
    UnreadableFile(#[from] ReadError),
    #[error("{}: {source}", path.display())]
    InvalidFile { path: PathBuf, source: InvalidBearerToken },
    #[error(transparent)]
    Store(#[from] LoginStoreError),
    #[error("the login has expired; run `{login_command}`")]
    Expired { login_command: String },
    #[error("the login cannot be renewed: {source}; run `{login_command}`")]
    RenewalRejected { source: ProviderError, login_command: String },
    #[error("the login cannot be renewed: {0}")]
    RenewalFailed(ProviderError),
    #[error("the identity provider issued an invalid access token: {0}")]
    InvalidAccessToken(#[from] InvalidBearerToken),
    #[error("the renewal task failed: {0}")]
    RenewalTask(#[from] tokio::task::JoinError),
}

/// Both sources are read for every request, so a new token or login needs no restart.
pub enum TokenSource {
    File(PathBuf),
    Login(Arc<LoginTokenSource>),
}

pub struct LoginTokenSource {
    store: LoginStore,
    tls: ClientTls,
    renewal_lock: Arc<Mutex<()>>,
}

impl TokenSource {
    pub fn new(endpoint: &Endpoint, token_file: Option<PathBuf>) -> Result<Self, LoginStoreError> {
        if let Some(path) = token_file {
            return Ok(Self::File(path));
        }
        let store = LoginStore::new(&endpoint.url)?;
        Ok(Self::Login(Arc::new(LoginTokenSource { store, tls: endpoint.tls(), renewal_lock: Arc::default() })))
    }

    /// Returns the `Authorization` header value. If callward has just returned 401 for `rejected`, a stored login
    /// with that token is renewed.
    pub async fn get_authorization(&self, rejected: Option<&HeaderValue>) -> Result<HeaderValue, TokenError> {
        match self {
            Self::File(path) => read_token_file(path),
            Self::Login(login) => login.get_authorization(rejected).await,
        }
    }

    /// The sentence that is appended to an error about an invalid token or a missing scope.
    pub fn rejection_hint(&self) -> String {
        match self {
            Self::File(path) => format!("Check the token in {}.", path.display()),
            Self::Login(login) => {
                format!("The stored login does not authorize this request; run `{}`.", login.store.login_command())
            }
        }
    }

    /// Waits for a renewal in progress. Its new refresh token would be lost if the process exited before the save.
    pub async fn wait_for_renewal(&self) {
        if let Self::Login(login) = self {
            drop(login.renewal_lock.lock().await);
        }
    }
}

impl LoginTokenSource {
    async fn get_authorization(self: &Arc<Self>, rejected: Option<&HeaderValue>) -> Result<HeaderValue, TokenError> {
        let tokens = self.store.load()?.tokens;
        if let Some(header) = get_usable_header(&tokens, tokens.renew_at, rejected) {
            return Ok(header);
        }
        // Renewal runs in its own task, so that cancelling the request cannot stop it before the tokens are saved.
        let source = Arc::clone(self);
        let rejected = rejected.cloned();
        let guard = Arc::clone(&self.renewal_lock).lock_owned().await;
        let renewal = tokio::spawn(async move {
            let _guard = guard;
            source.renew_tokens(rejected.as_ref()).await
        });
        renewal.await?
    }

    /// Holds the file lock throughout, because a provider that receives a refresh token twice revokes the login.
    async fn renew_tokens(&self, rejected: Option<&HeaderValue>) -> Result<HeaderValue, TokenError> {
        let guard = self.store.lock().await?;
        let mut login = self.store.load()?;
        // Another process may have renewed the tokens while this one waited for the lock.
        if let Some(header) = get_usable_header(&login.tokens, login.tokens.renew_at, rejected) {
            return Ok(header);
        }
        let Some(refresh_token) = login.tokens.refresh_token.clone() else {
            return get_usable_header(&login.tokens, login.tokens.expires_at, rejected)
                .ok_or_else(|| TokenError::Expired { login_command: self.store.login_command() });
        };
        let grant = [("grant_type", "refresh_token"), ("refresh_token", &refresh_token)];
        match login.provider.request_tokens(&self.tls, &grant).await {
            Ok(tokens) => {
                login.tokens = tokens;
                login.tokens.refresh_token.get_or_insert(refresh_token);
            }
            Err(error) if get_usable_header(&login.tokens, login.tokens.expires_at, rejected).is_some() => {
                print_to_stderr(&TokenError::RenewalFailed(error).to_string());
                login.tokens.renew_at = login.tokens.expires_at.min(get_unix_time() + RENEWAL_RETRY_SECONDS);
            }
            Err(source) if source.error_code().is_some() => {
                return Err(TokenError::RenewalRejected { source, login_command: self.store.login_command() });
            }
            Err(error) => return Err(TokenError::RenewalFailed(error)),
        }
        guard.save(&login)?;
        Ok(build_bearer_header(&login.tokens.access_token)?)
    }
}

/// Returns the `Authorization` header value for the bare token in the file at `path`.
pub fn read_token_file(path: &Path) -> Result<HeaderValue, TokenError> {
    let contents = read_text_file(path)?;
    build_bearer_header(contents.trim()).map_err(|source| TokenError::InvalidFile { path: path.to_owned(), source })
}

/// Returns the header for the access token, unless it is malformed, equals `rejected`, or the Unix time
/// `valid_until` has passed.
fn get_usable_header(tokens: &Tokens, valid_until: i64, rejected: Option<&HeaderValue>) -> Option<HeaderValue> {
    match build_bearer_header(&tokens.access_token) {
        Ok(header) if get_unix_time() < valid_until && Some(&header) != rejected => Some(header),
        _ => None,
    }
}
