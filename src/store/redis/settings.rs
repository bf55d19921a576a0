//! The addresses and credentials of the Redis servers, and their validation.

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use url::Url;

use super::connection::{Address, ConnectOptions, Credentials};
use super::node::Node;
use super::router::{RouterConfig, TopologySource};
use super::sentinel::Sentinels;
use crate::file_watch::Watched;
use crate::net::{ClientTls, TlsError};

const DEFAULT_PORT: u16 = 6379;
const DEFAULT_SENTINEL_PORT: u16 = 26379;

#[derive(Clone, PartialEq)]
pub struct RedisSettings {
    pub topology: Topology,
    pub tls: ClientTls,
    /// The username for the servers that hold data. It overrides one in a URL.
    pub username: Option<String>,
    /// The password for the servers that hold data. It overrides one in a URL.
    pub password: Option<String>,
    /// If true, durable writes succeed without a confirmation of their durability.
    pub unsafe_volatile: bool,
}

/// The scheme `rediss://` enables TLS, also for the servers that sentinels or cluster nodes report.
#[derive(Clone, PartialEq)]
pub enum Topology {
    Single(Url),
    /// Credentials in `urls` apply only to the sentinels.
    Sentinel {
        urls: Vec<Url>,
        master: String,
    },
    Cluster(Vec<Url>),
}

/// No message quotes a URL, because a URL may contain a password.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("list at least one Redis URL")]
    NoUrls,
    #[error("a Redis URL looks like `redis://HOST:PORT`, or `rediss://HOST:PORT` for TLS")]
    InvalidUrl,
    #[error("a Redis URL takes no `?` or `#` part; in a password, percent-encode them")]
    QueryOrFragment,
    #[error("use `rediss://` for all Redis URLs or for none")]
    MixedSchemes,
    #[error("`tls` is set, but `redis://` is not encrypted: write `rediss://`")]
    TlsWithPlaintextScheme,
    #[error("the path of a Redis URL is a database number, such as `/2`")]
    InvalidDatabase,
    #[error("with Sentinel or Cluster, leave the database number out of the URL")]
    UnsupportedDatabase,
    #[error("`master` must be the name under which the sentinels monitor the primary")]
    EmptyMasterName,
    #[error("all nodes of a cluster use the same credentials: set them with `username` and `password`")]
    MixedCredentials,
    #[error(transparent)]
    TlsFiles(#[from] TlsError),
}

impl RedisSettings {
    /// Validates the settings and reads the TLS files, without connecting.
    pub fn validate(&self) -> Result<(), SettingsError> {
        self.build_router_config()?;
        Ok(())
    }

    pub(super) fn build_router_config(&self) -> Result<RouterConfig, SettingsError> {
        let urls = match &self.topology {
            Topology::Single(url) => std::slice::from_ref(url),
            Topology::Sentinel { urls, .. } | Topology::Cluster(urls) => urls,
        };
        let first_url = urls.first().ok_or(SettingsError::NoUrls)?;
        for url in urls {
            self.validate_url(url, first_url.scheme())?;
        }
        let tls = if first_url.scheme() == "rediss" { Some(self.watch_tls_files()?) } else { None };

        let mut url_credentials = parse_credentials(first_url);
        let source = match &self.topology {
            Topology::Single(url) => TopologySource::Static(parse_address(url, DEFAULT_PORT)?),
            Topology::Sentinel { master, .. } => {
                if master.is_empty() {
                    return Err(SettingsError::EmptyMasterName);
                }
                let mut nodes = Vec::new();
                for url in urls {
                    let options = ConnectOptions { tls: tls.clone(), credentials: parse_credentials(url), database: 0 };
                    nodes.push(Node::new(parse_address(url, DEFAULT_SENTINEL_PORT)?, options));
                }
                // The sentinels' credentials are not sent to the servers that hold data.
                url_credentials = Credentials::default();
                TopologySource::Sentinel(Sentinels::new(nodes, master.clone()))
            }
            Topology::Cluster(_) => {
                if urls.iter().any(|url| parse_credentials(url) != url_credentials) {
                    return Err(SettingsError::MixedCredentials);
                }
                let seeds = urls.iter().map(|url| parse_address(url, DEFAULT_PORT)).collect::<Result<_, _>>()?;
                TopologySource::Cluster { seeds }
            }
        };
        let credentials = self.override_credentials(url_credentials);
        Ok(RouterConfig { source, options: ConnectOptions { tls, credentials, database: parse_database(first_url)? } })
    }

    fn validate_url(&self, url: &Url, expected_scheme: &str) -> Result<(), SettingsError> {
        if !matches!(url.scheme(), "redis" | "rediss") || url.host_str().is_none_or(str::is_empty) {
            Err(SettingsError::InvalidUrl)
        } else if url.query().is_some() || url.fragment().is_some() {
            Err(SettingsError::QueryOrFragment)
        } else if url.scheme() != expected_scheme {
            Err(SettingsError::MixedSchemes)
        } else if url.scheme() == "redis" && self.tls != ClientTls::default() {
            Err(SettingsError::TlsWithPlaintextScheme)
        } else if parse_database(url)? != 0 && !matches!(self.topology, Topology::Single(_)) {
            Err(SettingsError::UnsupportedDatabase)
        } else {
            Ok(())
        }
    }

    fn watch_tls_files(&self) -> Result<Arc<Watched<rustls::ClientConfig, TlsError>>, SettingsError> {
        let tls = self.tls.clone();
        Ok(Arc::new(Watched::new(tls.files(), move || tls.load())?))
    }

    /// Replaces the fields of `credentials` for which `self` has a value.
    fn override_credentials(&self, mut credentials: Credentials) -> Credentials {
        if let Some(username) = &self.username {
            credentials.username = Some(username.clone().into_bytes());
        }
        if let Some(password) = &self.password {
            credentials.password = Some(password.clone().into_bytes());
        }
        credentials
    }
}

fn parse_credentials(url: &Url) -> Credentials {
    let decode = |encoded: &str| if encoded.is_empty() { None } else { Some(percent_decode_str(encoded).collect()) };
    Credentials { username: decode(url.username()), password: url.password().and_then(decode) }
}

fn parse_address(url: &Url, default_port: u16) -> Result<Address, SettingsError> {
    let host = url.host_str().ok_or(SettingsError::InvalidUrl)?;
    Ok(Address::new(host, url.port().unwrap_or(default_port)))
}

fn parse_database(url: &Url) -> Result<u32, SettingsError> {
    match url.path().trim_start_matches('/') {
        "" => Ok(0),
        number => number.parse().map_err(|_| SettingsError::InvalidDatabase),
    }
}
