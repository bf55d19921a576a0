//! The identity provider of a login, and the tokens that it issued. Both are stored in the login file.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::endpoint::{EndpointError, build_http_client};
use crate::net::{ClientTls, HttpClient};
use crate::oauth::{OAuthClient, OAuthError, TokenResponse};
use crate::protocol::json::Document;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// A token is renewed when a quarter of its lifetime remains, or this many seconds if that is less. The margin
/// exists because callward closes a stream when its token expires.
const MAX_RENEWAL_MARGIN_SECONDS: i64 = 300;

#[derive(Serialize, Deserialize)]
pub struct Provider {
    pub token_endpoint: String,
    pub client_id: String,
    /// The server's resource indicator (RFC 8707), which becomes the token's audience.
    pub resource: Option<String>,
    pub ca: Option<PathBuf>,
}

/// `renew_at` and `expires_at` are Unix times in seconds.
#[derive(Serialize, Deserialize)]
pub struct Tokens {
    pub access_token: String,
    pub refresh_token: Option<String>,
    pub renew_at: i64,
    pub expires_at: i64,
}

#[derive(Debug, thiserror::Error)]
pub enum ProviderError {
    #[error(transparent)]
    Endpoint(#[from] EndpointError),
    #[error("{}", describe_for_user(.0))]
    OAuth(#[from] OAuthError),
    #[error("the identity provider issued a token of type {0}; expected Bearer")]
    UnsupportedTokenType(String),
}

impl ProviderError {
    /// The OAuth error code, if the provider rejected the request.
    pub fn error_code(&self) -> Option<&str> {
        match self {
            Self::OAuth(OAuthError::Rejected { code, .. }) => Some(code),
            _ => None,
        }
    }

    /// Whether the same request may succeed later. A certificate file can be unreadable while it is being renewed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Endpoint(error) => matches!(error, EndpointError::HttpClient(_)),
            Self::OAuth(error) => error.is_transient(),
            Self::UnsupportedTokenType(_) => false,
        }
    }
}

/// Adds the provider's `error_description`, which concerns only this user's own request.
fn describe_for_user(error: &OAuthError) -> String {
    match error {
        OAuthError::Rejected { description: Some(description), .. } => format!("{error} ({description})"),
        _ => error.to_string(),
    }
}

impl Provider {
    /// Posts `parameters` to `url`, which is an endpoint of this provider.
    pub async fn post_form(
        &self,
        url: &str,
        tls: &ClientTls,
        parameters: &[(&str, &str)],
    ) -> Result<Document, ProviderError> {
        let endpoint = self.build_endpoint_client(url, tls)?;
        Ok(self.build_oauth_client(&endpoint).post_form(&self.add_resource(parameters)).await?)
    }

    pub async fn request_tokens(&self, tls: &ClientTls, grant: &[(&str, &str)]) -> Result<Tokens, ProviderError> {
        let requested_at = get_unix_time();
        let endpoint = self.build_endpoint_client(&self.token_endpoint, tls)?;
        let response = self.build_oauth_client(&endpoint).request_token(&self.add_resource(grant)).await?;
        Tokens::from_response(response, requested_at)
    }

    /// Uses the provider's CA and the client certificate of `tls`, to which the provider can bind tokens (RFC 8705).
    fn build_endpoint_client(&self, url: &str, tls: &ClientTls) -> Result<HttpClient, EndpointError> {
        build_http_client(url, ClientTls { ca: self.ca.clone(), ..tls.clone() })
    }

    fn build_oauth_client<'a>(&'a self, endpoint: &'a HttpClient) -> OAuthClient<'a> {
        OAuthClient {
            endpoint,
            client_id: &self.client_id,
            client_secret: None,
            timeout: REQUEST_TIMEOUT,
            max_response_bytes: MAX_RESPONSE_BYTES,
        }
    }

    fn add_resource<'a>(&'a self, parameters: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let mut parameters = parameters.to_vec();
        if let Some(resource) = &self.resource {
            parameters.push(("resource", resource));
        }
        parameters
    }
}

impl Tokens {
    fn from_response(response: TokenResponse, requested_at: i64) -> Result<Self, ProviderError> {
        if let Some(token_type) = response.token_type
            && !token_type.eq_ignore_ascii_case("bearer")
        {
            return Err(ProviderError::UnsupportedTokenType(token_type));
        }
        // A token without `expires_in` is used until callward rejects it.
        let lifetime = i64::from(response.expires_in.unwrap_or(u32::MAX));
        let expires_at = requested_at + lifetime;
        Ok(Self {
            access_token: response.access_token,
            refresh_token: response.refresh_token,
            renew_at: expires_at - (lifetime / 4).min(MAX_RENEWAL_MARGIN_SECONDS),
            expires_at,
        })
    }
}

pub fn get_unix_time() -> i64 {
    time::OffsetDateTime::now_utc().unix_timestamp()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_tokens(token_type: &str, expires_in: u32) -> Result<Tokens, ProviderError> {
        let response = TokenResponse {
            access_token: "token".into(),
            token_type: Some(token_type.into()),
            refresh_token: None,
            expires_in: Some(expires_in),
        };
        Tokens::from_response(response, 1000)
    }

    #[test]
    fn renewal_margin_is_a_quarter_of_the_lifetime_up_to_five_minutes() {
        for (expires_in, expected) in [(0, (1000, 1000)), (60, (1045, 1060)), (3600, (4300, 4600))] {
            let tokens = build_tokens("bearer", expires_in).unwrap();
            assert_eq!((tokens.renew_at, tokens.expires_at), expected);
        }
    }

    #[test]
    fn token_type_other_than_bearer_is_rejected() {
        assert!(matches!(build_tokens("DPoP", 60), Err(ProviderError::UnsupportedTokenType(_))));
    }
}
