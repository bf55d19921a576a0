//! The credentials that an upstream receives instead of the caller's token.

use std::path::PathBuf;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::LoadError;
use super::token_exchange::{TokenExchange, TokenExchangeSettings};
use crate::file_watch::{OpenForWriting, ReadError, Watched, read_text_file};
use crate::own_secrets::extract_secret;
use crate::types::{Caller, RequestError};

/// No message quotes a value, because it may be a secret.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    OpenForWriting(#[from] OpenForWriting),
    #[error("{} is empty", .0.display())]
    EmptyFile(PathBuf),
    #[error("the value of {0} contains characters that are not valid in a header")]
    InvalidHeaderValue(HeaderName),
}

/// The source of a header value or a client secret.
#[derive(Clone, PartialEq, Eq)]
pub enum SecretSource {
    /// A literal in the configuration.
    Text(String),
    /// A value in which a `${NAME}` has been substituted.
    Environment(String),
    /// A file that is reloaded when it changes.
    File { path: PathBuf, prefix: String },
}

impl SecretSource {
    pub fn read(&self) -> Result<String, CredentialError> {
        match self {
            Self::Text(text) | Self::Environment(text) => Ok(text.clone()),
            Self::File { path, prefix } => match read_text_file(path)?.trim() {
                "" => Err(CredentialError::EmptyFile(path.clone())),
                secret => Ok([prefix, secret].concat()),
            },
        }
    }

    pub fn file(&self) -> Option<PathBuf> {
        if let Self::File { path, .. } = self { Some(path.clone()) } else { None }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct CredentialSettings {
    pub headers: Vec<(HeaderName, SecretSource)>,
    pub per_user: Option<CallerCredentials>,
}

#[derive(Clone, PartialEq)]
pub enum CallerCredentials {
    Exchange(Box<TokenExchangeSettings>),
    ForwardToken,
}

struct StaticHeaders {
    headers: Vec<(HeaderName, HeaderValue)>,
    secrets: Option<Arc<[String]>>,
}

pub struct Credentials {
    static_headers: Watched<StaticHeaders, CredentialError>,
    exchange: Option<TokenExchange>,
    forwards_token: bool,
}

impl Credentials {
    pub fn new(settings: CredentialSettings) -> Result<Self, LoadError> {
        let CredentialSettings { headers, per_user } = settings;
        let files: Vec<_> = headers.iter().filter_map(|(_, source)| source.file()).collect();
        let (exchange, forwards_token) = match per_user {
            Some(CallerCredentials::Exchange(settings)) => (Some(TokenExchange::new(*settings)?), false),
            Some(CallerCredentials::ForwardToken) => (None, true),
            None => (None, false),
        };
        Ok(Self { static_headers: Watched::new(files, move || read_headers(&headers))?, exchange, forwards_token })
    }

    pub fn maintain(&self) -> Result<(), LoadError> {
        let headers_result = self.static_headers.refresh().map_err(LoadError::Credential);
        match &self.exchange {
            Some(exchange) => headers_result.and(exchange.maintain()),
            None => headers_result,
        }
    }

    pub fn is_per_caller(&self) -> bool {
        self.forwards_token || self.exchange.is_some()
    }

    /// Adds the credentials to `headers`, and returns their secret parts.
    pub async fn add_headers(
        &self,
        headers: &mut HeaderMap,
        caller: Option<&Caller>,
    ) -> Result<Option<Arc<[String]>>, RequestError> {
        let secrets = {
            let static_headers = self.static_headers.get();
            for (name, value) in &static_headers.headers {
                headers.insert(name, value.clone());
            }
            static_headers.secrets.clone()
        };
        let authorization = match (caller, &self.exchange) {
            (Some(caller), Some(exchange)) => Box::pin(exchange.get_authorization(caller)).await?,
            (Some(caller), None) if self.forwards_token => caller.authorization.clone(),
            _ => return Ok(secrets),
        };
        let mut all_secrets = secrets.as_deref().unwrap_or_default().to_vec();
        if let Some(token) = extract_secret(&String::from_utf8_lossy(authorization.as_bytes())) {
            all_secrets.push(token);
        }
        headers.insert(AUTHORIZATION, authorization);
        Ok(Some(all_secrets.into()))
    }

    /// Evicts the exchanged token of `caller` after the upstream has rejected it, so that the next call gets a new one.
    pub fn evict_token(&self, caller: Option<&Caller>) {
        if let Some(exchange) = &self.exchange
            && let Some(caller) = caller
        {
            exchange.evict_token(caller);
        }
    }
}

fn read_headers(sources: &[(HeaderName, SecretSource)]) -> Result<StaticHeaders, CredentialError> {
    let mut headers = Vec::new();
    let mut secrets = Vec::new();
    for (name, source) in sources {
        let text = source.read()?;
        let mut value = HeaderValue::try_from(&text).map_err(|_| CredentialError::InvalidHeaderValue(name.clone()))?;
        value.set_sensitive(true);
        headers.push((name.clone(), value));
        if is_secret_header(name.as_str(), source)
            && let Some(secret) = extract_secret(&text)
        {
            secrets.push(secret);
        }
    }
    let secrets = if secrets.is_empty() { None } else { Some(secrets.into()) };
    Ok(StaticHeaders { headers, secrets })
}

/// Returns true if the value of the header `name` is secret. A literal tenant or region is not, and often appears in
/// results.
pub fn is_secret_header(name: &str, source: &SecretSource) -> bool {
    match source {
        SecretSource::Text(text) => is_secret_name(name) || has_random_token(text),
        SecretSource::Environment(_) | SecretSource::File { .. } => true,
    }
}

/// Returns true if `name`, of a header or an environment variable, indicates a secret value.
pub fn is_secret_name(name: &str) -> bool {
    const KEYWORDS: [&str; 9] =
        ["KEY", "TOKEN", "SECRET", "PASS", "CREDENTIAL", "AUTH", "COOKIE", "SESSION", "SIGNATURE"];
    KEYWORDS.iter().any(|keyword| name.to_uppercase().contains(keyword))
}

/// Returns true if `text` has a run of 16 or more characters that mixes letters and digits, unlike a word or a date.
fn has_random_token(text: &str) -> bool {
    let is_mixed = |run: &str| run.bytes().any(|byte| byte.is_ascii_digit()) && run.bytes().any(|byte| byte > b'9');
    text.split(|character: char| !character.is_ascii_alphanumeric()).any(|run| run.len() >= 16 && is_mixed(run))
}
