//! Fetches an issuer's key set from a URL, which is configured or comes from the issuer's metadata.

use std::time::Duration;

use http::StatusCode;
use url::Url;

use super::jwks::{KeySet, KeySetError};
use crate::net::{Destination, is_loopback};
use crate::oauth::{DiscoveryError, IssuerMetadata, fetch_document};

const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
    #[error("{path} returned {status}")]
    Status { path: String, status: StatusCode },
    #[error("the response is not a JWKS: {0}")]
    InvalidKeySet(#[from] KeySetError),
    #[error("its metadata has no https jwks_uri")]
    NoJwksUri,
}

pub(super) enum JwksEndpoint {
    Url(Destination),
    Discovery { issuer: Destination, allow_plaintext: bool },
}

impl JwksEndpoint {
    pub async fn fetch_keys(&self, issuer_name: &str) -> Result<KeySet, FetchError> {
        let destination = match self {
            Self::Url(destination) => destination.clone(),
            Self::Discovery { issuer, allow_plaintext } => {
                let metadata = IssuerMetadata::fetch(issuer_name, issuer, FETCH_TIMEOUT).await?;
                let url = get_jwks_url(&metadata, &issuer.url, *allow_plaintext).ok_or(FetchError::NoJwksUri)?;
                Destination { url, ..issuer.clone() }
            }
        };
        let path = destination.url.path().to_owned();
        let response = fetch_document(destination, FETCH_TIMEOUT).await?;
        if response.status() != StatusCode::OK {
            return Err(FetchError::Status { path, status: response.status() });
        }
        Ok(KeySet::parse(response.body())?)
    }
}

/// Returns the `jwks_uri` of `metadata`. An `http` URL requires `allow_plaintext`, or that both hosts are loopback.
fn get_jwks_url(metadata: &IssuerMetadata, issuer_url: &Url, allow_plaintext: bool) -> Option<Url> {
    let url = Url::parse(&metadata.get_endpoint("jwks_uri")?).ok()?;
    match url.scheme() {
        "https" => Some(url),
        "http" if allow_plaintext || (is_loopback(&url) && is_loopback(issuer_url)) => Some(url),
        _ => None,
    }
}
