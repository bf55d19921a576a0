//! Discovers the endpoints for a login: from callward's resource metadata (RFC 9728), then from the issuer's metadata.

use http::StatusCode;

use super::endpoint::{Endpoint, EndpointError, build_destination, parse_secure_url};
use super::provider::REQUEST_TIMEOUT;
use crate::net::ClientTls;
use crate::oauth::{DiscoveryError, IssuerMetadata, build_well_known_url, fetch_document, get_string_array};
use crate::protocol::json::Document;

#[derive(Debug, thiserror::Error)]
pub enum MetadataError {
    #[error(transparent)]
    Endpoint(#[from] EndpointError),
    #[error("{0}; check the URL, --ca, --cert and --key")]
    ResourceUnreachable(DiscoveryError),
    #[error("{url} returned {status} and no resource metadata; check the path in the URL")]
    NoResourceMetadata { url: String, status: StatusCode },
    #[error("the resource metadata lists no identity provider in authorization_servers")]
    NoIssuer,
    #[error("choose an identity provider with --issuer, from: {}", .0.join(", "))]
    IssuerNotSelected(Vec<String>),
    #[error("{0}; a provider with a private CA needs --issuer-ca")]
    IssuerUnreachable(DiscoveryError),
    #[error(transparent)]
    InvalidIssuerMetadata(DiscoveryError),
    #[error("the metadata of {issuer} has no {key}; enable its device authorization grant")]
    MissingEndpoint { issuer: String, key: &'static str },
}

/// The metadata that callward publishes for one server.
pub struct ResourceMetadata {
    pub resource: String,
    pub issuers: Vec<String>,
    pub scopes: Vec<String>,
}

/// The part of an issuer's metadata that the device flow uses.
pub struct DeviceFlowMetadata {
    pub device_endpoint: String,
    pub token_endpoint: String,
    pub scopes: Vec<String>,
}

impl ResourceMetadata {
    pub async fn fetch(endpoint: &Endpoint) -> Result<Self, MetadataError> {
        let url = build_well_known_url(&endpoint.url, "oauth-protected-resource");
        let destination = build_destination(url.as_str(), endpoint.tls())?;
        let response =
            fetch_document(destination, REQUEST_TIMEOUT).await.map_err(MetadataError::ResourceUnreachable)?;
        let status = response.status();
        if status.is_success()
            && let Ok(metadata) = Document::parse(response.into_body())
            && let Some(resource) = metadata.root().get_str("resource")
        {
            return Ok(Self {
                resource: resource.into_owned(),
                issuers: get_string_array(metadata.root(), "authorization_servers"),
                scopes: get_string_array(metadata.root(), "scopes_supported"),
            });
        }
        Err(MetadataError::NoResourceMetadata { url: url.into(), status })
    }

    /// Returns `requested` if the metadata lists it. If `requested` is `None`, returns the only listed issuer.
    pub fn select_issuer<'a>(&'a self, requested: Option<&'a str>) -> Result<&'a str, MetadataError> {
        match (requested, self.issuers.as_slice()) {
            (_, []) => Err(MetadataError::NoIssuer),
            (None, [issuer]) => Ok(issuer),
            (Some(requested), issuers) if issuers.iter().any(|issuer| issuer == requested) => Ok(requested),
            (_, issuers) => Err(MetadataError::IssuerNotSelected(issuers.to_vec())),
        }
    }
}

impl DeviceFlowMetadata {
    pub async fn fetch(issuer: &str, tls: &ClientTls) -> Result<Self, MetadataError> {
        let destination = build_destination(issuer, tls.clone())?;
        let metadata = match IssuerMetadata::fetch(issuer, &destination, REQUEST_TIMEOUT).await {
            Ok(metadata) => metadata,
            Err(error @ DiscoveryError::Fetch { .. }) => return Err(MetadataError::IssuerUnreachable(error)),
            Err(error) => return Err(MetadataError::InvalidIssuerMetadata(error)),
        };
        let require_endpoint = |key| {
            let url = if tls.identity.is_some() { metadata.get_mtls_endpoint(key) } else { metadata.get_endpoint(key) };
            let Some(url) = url else { return Err(MetadataError::MissingEndpoint { issuer: issuer.to_owned(), key }) };
            Ok(String::from(parse_secure_url(&url)?))
        };
        Ok(Self {
            device_endpoint: require_endpoint("device_authorization_endpoint")?,
            token_endpoint: require_endpoint("token_endpoint")?,
            scopes: metadata.supported_scopes(),
        })
    }
}
