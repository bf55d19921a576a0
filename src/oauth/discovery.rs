//! Issuer metadata discovery (OpenID Connect Discovery and RFC 8414).

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT;
use http::{Method, Response, StatusCode};
use url::Url;

use crate::net::{Destination, HttpClient, redact_url};
use crate::protocol::headers::JSON;
use crate::protocol::json::{Document, Node};

const MAX_DOCUMENT_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DiscoveryError {
    #[error("cannot fetch {url}: {cause}")]
    Fetch { url: String, cause: String },
    #[error("{issuer} publishes no metadata: {}", attempts.join(", "))]
    NoMetadata { issuer: String, attempts: Vec<String> },
    #[error("the metadata of {expected} names another issuer, `{actual}`; the two must match exactly")]
    IssuerMismatch { expected: String, actual: String },
}

/// A metadata document whose `issuer` is the expected one.
pub struct IssuerMetadata(Document);

impl IssuerMetadata {
    /// Fetches the metadata of `issuer` from the OpenID Connect location, or else from the RFC 8414 location.
    /// `destination` has the URL of `issuer` and the TLS and proxy settings. `timeout` applies to each request.
    pub async fn fetch(issuer: &str, destination: &Destination, timeout: Duration) -> Result<Self, DiscoveryError> {
        let mut attempts = Vec::new();
        for url in list_metadata_urls(&destination.url) {
            let response = fetch_document(Destination { url: url.clone(), ..destination.clone() }, timeout).await?;
            if response.status() != StatusCode::OK {
                attempts.push(format!("{} returned {}", url.path(), response.status()));
                continue;
            }
            match Document::parse(response.into_body()) {
                Ok(document) => return Self::from_document(document, issuer),
                Err(error) => attempts.push(format!("{} returned {error}", url.path())),
            }
        }
        Err(DiscoveryError::NoMetadata { issuer: issuer.to_owned(), attempts })
    }

    fn from_document(document: Document, expected: &str) -> Result<Self, DiscoveryError> {
        let actual = document.root().get_str("issuer");
        if actual.as_deref() == Some(expected) {
            return Ok(Self(document));
        }
        let actual = actual.as_deref().unwrap_or("(none)").to_owned();
        Err(DiscoveryError::IssuerMismatch { expected: expected.to_owned(), actual })
    }

    /// Returns the URL under `key`, such as `jwks_uri` or `token_endpoint`.
    pub fn get_endpoint(&self, key: &str) -> Option<Cow<'_, str>> {
        self.0.root().get_str(key)
    }

    /// Returns the URL under `key` for a client that has a certificate. A provider may request certificates only at
    /// its `mtls_endpoint_aliases` (RFC 8705).
    pub fn get_mtls_endpoint(&self, key: &str) -> Option<Cow<'_, str>> {
        match self.0.root().get_path(&["mtls_endpoint_aliases", key]).and_then(Node::as_str) {
            Some(alias) => Some(alias),
            None => self.get_endpoint(key),
        }
    }

    pub fn supported_scopes(&self) -> Vec<String> {
        get_string_array(self.0.root(), "scopes_supported")
    }
}

/// Sends a GET request for a JSON document. Each call builds a new client, which reads the current CA file.
pub async fn fetch_document(destination: Destination, timeout: Duration) -> Result<Response<Bytes>, DiscoveryError> {
    let url = redact_url(&destination.url);
    let to_error = |cause: String| DiscoveryError::Fetch { url: url.clone(), cause };
    let client = HttpClient::new(destination).map_err(|error| to_error(error.to_string()))?;
    let mut request = client.build_request(Method::GET, Bytes::new());
    request.headers_mut().insert(ACCEPT, JSON);
    client.fetch(request, MAX_DOCUMENT_BYTES, timeout).await.map_err(|error| to_error(error.to_string()))
}

/// Inserts `/.well-known/{name}` between the host and the path of `base`, as RFC 8414 and RFC 9728 specify.
pub fn build_well_known_url(base: &Url, name: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("/.well-known/{name}{}", base.path().trim_end_matches('/')));
    url
}

/// Returns the strings in the optional array `key` of `metadata`.
pub fn get_string_array(metadata: Node<'_>, key: &str) -> Vec<String> {
    let Some(array) = metadata.get(key) else { return Vec::new() };
    array.elements().filter_map(Node::as_str).map(Cow::into_owned).collect()
}

/// OpenID Connect appends its well-known path to the path of `issuer`, whereas RFC 8414 prepends it.
fn list_metadata_urls(issuer: &Url) -> [Url; 2] {
    let mut openid_url = issuer.clone();
    openid_url.set_path(&format!("{}/.well-known/openid-configuration", issuer.path().trim_end_matches('/')));
    [openid_url, build_well_known_url(issuer, "oauth-authorization-server")]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_urls_follow_both_specifications() {
        for (issuer, path) in [("", ""), ("/", ""), ("/realms/a", "/realms/a"), ("/realms/a/", "/realms/a")] {
            let issuer = Url::parse(&format!("https://idp.example{issuer}")).unwrap();
            let expected = [
                format!("https://idp.example{path}/.well-known/openid-configuration"),
                format!("https://idp.example/.well-known/oauth-authorization-server{path}"),
            ];
            assert_eq!(list_metadata_urls(&issuer).map(String::from), expected);
        }
    }

    #[test]
    fn issuer_must_match_exactly() {
        for (json, is_accepted) in [
            (r#"{"issuer":"https://idp.example"}"#, true),
            (r#"{"issuer":"https://idp.example/"}"#, false),
            (r#"{"issuer":["https://idp.example"]}"#, false),
            ("{}", false),
        ] {
            let result = IssuerMetadata::from_document(Document::parse(json).unwrap(), "https://idp.example");
            assert_eq!(result.is_ok(), is_accepted, "{json}");
        }
    }
}
