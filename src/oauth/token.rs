//! Form requests to an authorization server (RFC 6749), for every grant type.

use std::borrow::Cow;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, StatusCode};
use url::form_urlencoded::{Serializer, byte_serialize};

use crate::net::{HttpClient, SendError};
use crate::protocol::headers::{FORM, JSON};
use crate::protocol::json::{Document, Node};

#[derive(Debug, thiserror::Error)]
pub enum OAuthError {
    #[error("the identity provider is not reachable: {0}")]
    Unreachable(#[from] SendError),
    #[error("the identity provider is not available: it returned {0}")]
    Unavailable(StatusCode),
    /// The message omits `description`, in which a provider can quote the request and its tokens.
    #[error("the identity provider returned {status} with the error {code}")]
    Rejected { status: StatusCode, code: String, description: Option<String> },
    #[error("the identity provider returned {0} without an OAuth response")]
    InvalidResponse(StatusCode),
    #[error("the identity provider's response has no access_token")]
    MissingAccessToken,
    #[error("the client credentials are not a valid header value")]
    InvalidClientCredentials,
}

impl OAuthError {
    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Unavailable(_))
    }
}

/// A registered client at one endpoint of an authorization server.
pub struct OAuthClient<'a> {
    pub endpoint: &'a HttpClient,
    pub client_id: &'a str,
    /// With a secret, the client uses HTTP Basic authentication. Without one, it sends `client_id` in the form.
    pub client_secret: Option<&'a str>,
    pub timeout: Duration,
    pub max_response_bytes: usize,
}

pub struct TokenResponse {
    pub access_token: String,
    pub token_type: Option<String>,
    pub refresh_token: Option<String>,
    /// The lifetime of `access_token` in seconds.
    pub expires_in: Option<u32>,
}

impl OAuthClient<'_> {
    /// Requests a token. `grant` has `grant_type` and the parameters of that grant.
    pub async fn request_token(&self, grant: &[(&str, &str)]) -> Result<TokenResponse, OAuthError> {
        TokenResponse::from_json(self.post_form(grant).await?.root())
    }

    /// Posts `parameters` with the client's credentials, and returns the JSON body of a successful response.
    pub async fn post_form(&self, parameters: &[(&str, &str)]) -> Result<Document, OAuthError> {
        let request = self.build_request(parameters)?;
        let response = self.endpoint.fetch(request, self.max_response_bytes, self.timeout).await?;
        parse_response(response.status(), response.into_body())
    }

    fn build_request(&self, parameters: &[(&str, &str)]) -> Result<Request<Bytes>, OAuthError> {
        let mut form = Serializer::new(String::new());
        form.extend_pairs(parameters);
        if self.client_secret.is_none() {
            form.append_pair("client_id", self.client_id);
        }
        let mut request = self.endpoint.build_request(Method::POST, form.finish().into());
        let headers = request.headers_mut();
        headers.insert(CONTENT_TYPE, FORM);
        headers.insert(ACCEPT, JSON);
        if let Some(client_secret) = self.client_secret {
            headers.insert(AUTHORIZATION, build_basic_header(self.client_id, client_secret)?);
        }
        Ok(request)
    }
}

impl TokenResponse {
    fn from_json(response: Node<'_>) -> Result<Self, OAuthError> {
        let get_string = |key| response.get_str(key).map(Cow::into_owned);
        let access_token = match get_string("access_token") {
            Some(token) if !token.is_empty() => token,
            _ => return Err(OAuthError::MissingAccessToken),
        };
        Ok(Self {
            access_token,
            token_type: get_string("token_type"),
            refresh_token: get_string("refresh_token"),
            expires_in: get_seconds(response, "expires_in"),
        })
    }
}

/// Checks `error` at any `status`, because some providers return OAuth errors with status 200.
fn parse_response(status: StatusCode, body: Bytes) -> Result<Document, OAuthError> {
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        return Err(OAuthError::Unavailable(status));
    }
    let Ok(document) = Document::parse(body) else { return Err(OAuthError::InvalidResponse(status)) };
    if let Some(code) = document.root().get_str("error")
        && !code.is_empty()
    {
        let description = document.root().get_str("error_description").map(Cow::into_owned);
        return Err(OAuthError::Rejected { status, code: code.into_owned(), description });
    }
    if !status.is_success() {
        return Err(OAuthError::InvalidResponse(status));
    }
    Ok(document)
}

/// Returns the number of seconds under `key`, capped at `u32::MAX`. Some providers send it as a string.
pub fn get_seconds(response: Node<'_>, key: &str) -> Option<u32> {
    let seconds: u64 = response.get(key)?.as_str_or_number()?.parse().ok()?;
    Some(u32::try_from(seconds).unwrap_or(u32::MAX))
}

/// RFC 6749, section 2.3.1, requires form encoding of both values before Base64.
fn build_basic_header(client_id: &str, client_secret: &str) -> Result<HeaderValue, OAuthError> {
    let encode = |value: &str| byte_serialize(value.as_bytes()).collect::<String>();
    let credentials = STANDARD.encode(format!("{}:{}", encode(client_id), encode(client_secret)));
    let mut header =
        HeaderValue::try_from(format!("Basic {credentials}")).map_err(|_| OAuthError::InvalidClientCredentials)?;
    header.set_sensitive(true);
    Ok(header)
}

#[derive(Debug, thiserror::Error)]
#[error("expected one bare token of visible ASCII characters, with no spaces")]
pub struct InvalidBearerToken;

/// Returns the `Authorization` header value for `token`.
pub fn build_bearer_header(token: &str) -> Result<HeaderValue, InvalidBearerToken> {
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(InvalidBearerToken);
    }
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| InvalidBearerToken)?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_token(status: u16, body: &'static str) -> Result<TokenResponse, OAuthError> {
        TokenResponse::from_json(parse_response(StatusCode::from_u16(status).unwrap(), body.into())?.root())
    }

    #[test]
    fn expires_in_is_a_number_or_a_string() {
        for (body, expected) in [
            (r#"{"access_token":"t","expires_in":60}"#, Some(60)),
            (r#"{"access_token":"t","expires_in":"60","error":""}"#, Some(60)),
            (r#"{"access_token":"t","expires_in":99999999999}"#, Some(u32::MAX)),
            (r#"{"access_token":"t"}"#, None),
        ] {
            assert_eq!(parse_token(200, body).unwrap().expires_in, expected, "{body}");
        }
    }

    #[test]
    fn errors_are_classified_and_omit_the_description() {
        for (status, body, expected_message, is_transient) in [
            (503, r#"{"error":"invalid_grant"}"#, "it returned 503 Service Unavailable", true),
            (429, "", "it returned 429 Too Many Requests", true),
            (400, r#"{"error":"invalid_grant","error_description":"secret"}"#, "the error invalid_grant", false),
            (200, r#"{"error":"slow_down"}"#, "the error slow_down", false),
            (302, r#"{"access_token":"t"}"#, "without an OAuth response", false),
            (200, "<html>", "without an OAuth response", false),
            (200, r#"{"access_token":""}"#, "no access_token", false),
        ] {
            let error = parse_token(status, body).err().unwrap();
            assert!(error.to_string().ends_with(expected_message), "{error}");
            assert_eq!(error.is_transient(), is_transient, "{error}");
        }
    }

    #[test]
    fn basic_credentials_are_form_encoded() {
        let expected = format!("Basic {}", STANDARD.encode("a%3Ab:c+d%25"));
        assert_eq!(build_basic_header("a:b", "c d%").unwrap(), expected);
    }
}
