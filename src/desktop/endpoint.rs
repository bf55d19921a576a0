//! The URL and TLS options of `login` and `connect`, and the rule that forbids plaintext HTTP outside loopback.

use std::path::PathBuf;

use url::Url;

use crate::net::{ClientError, ClientTls, Destination, HttpClient, is_loopback};

/// A server's MCP endpoint at callward, and the TLS files with which this machine connects to it.
#[derive(clap::Args)]
pub struct Endpoint {
    /// The server's URL at callward, such as `https://tools.example.com/mcp`
    pub(super) url: Url,
    /// This machine's client certificate (PEM)
    #[arg(long, value_name = "FILE", requires = "key")]
    pub(super) cert: Option<PathBuf>,
    /// The certificate's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub(super) key: Option<PathBuf>,
    /// The CA that issued callward's certificate. Default: the system's roots
    #[arg(long, value_name = "FILE")]
    pub(super) ca: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum EndpointError {
    #[error("{url} is not a URL: {source}")]
    InvalidUrl { url: String, source: url::ParseError },
    #[error("{0} is not https; plain HTTP is accepted for loopback only")]
    Plaintext(String),
    #[error(transparent)]
    HttpClient(#[from] ClientError),
}

impl Endpoint {
    pub(super) fn tls(&self) -> ClientTls {
        let identity = match (&self.cert, &self.key) {
            (Some(cert), Some(key)) => Some((cert.clone(), key.clone())),
            _ => None,
        };
        ClientTls { ca: self.ca.clone(), identity }
    }
}

/// Parses a URL that may receive a token or a password: HTTPS, or HTTP on loopback.
pub fn parse_secure_url(raw_url: &str) -> Result<Url, EndpointError> {
    let url = Url::parse(raw_url).map_err(|source| EndpointError::InvalidUrl { url: raw_url.to_owned(), source })?;
    match url.scheme() {
        "https" => Ok(url),
        "http" if is_loopback(&url) => Ok(url),
        _ => Err(EndpointError::Plaintext(url.into())),
    }
}

/// Every destination of `login` and `connect` is built here, so that each passes [`parse_secure_url`].
pub fn build_destination(url: &str, tls: ClientTls) -> Result<Destination, EndpointError> {
    Ok(Destination { tls, ..parse_secure_url(url)?.into() })
}

pub fn build_http_client(url: &str, tls: ClientTls) -> Result<HttpClient, EndpointError> {
    HttpClient::new(build_destination(url, tls)?).map_err(EndpointError::HttpClient)
}
