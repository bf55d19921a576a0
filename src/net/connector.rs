//! Opens a connection: TCP, a Unix socket or a proxy tunnel, followed by TLS for an `https` URL.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::Request;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http_body_util::Full;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::pki_types::{InvalidDnsNameError, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use url::{Host, Url};

use super::server_verifier::ServerVerifier;
use super::{TlsError, pem};
use crate::file_watch::Watched;
use crate::types::format_error_chain;

pub(super) type Sender = SendRequest<Full<Bytes>>;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("{}", format_error_chain(.0))]
    Io(#[from] std::io::Error),
    #[error("{}", format_error_chain(.0))]
    Http(#[from] hyper::Error),
    #[error("the URL has no host or no port")]
    InvalidUrl,
    #[error("the host is not a valid TLS server name")]
    InvalidServerName(#[from] InvalidDnsNameError),
    #[error("the CONNECT request for the proxy is invalid")]
    InvalidProxyRequest(#[from] http::Error),
    #[error("the proxy returned {0}")]
    ProxyStatus(http::StatusCode),
    #[error("timed out after {0:?}")]
    Timeout(std::time::Duration),
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// The URL of a server and the settings for connecting to it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub url: Url,
    /// A Unix socket to connect to instead of the host of `url`.
    pub socket: Option<PathBuf>,
    pub tls: ClientTls,
    /// An HTTP proxy to tunnel through.
    pub proxy: Option<Url>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClientTls {
    /// If it is `None`, the system's root certificates are used.
    pub ca: Option<PathBuf>,
    /// The paths of the client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl From<Url> for Destination {
    fn from(url: Url) -> Self {
        Self { url, socket: None, tls: ClientTls::default(), proxy: None }
    }
}

/// Formats `url` without its user information and query, which can contain secrets.
pub fn redact_url(url: &Url) -> String {
    url.origin().ascii_serialization() + url.path()
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        // For a non-special scheme such as `redis`, the parser returns an IPv4 address as a domain.
        Some(Host::Domain(name)) => name == "localhost" || name.parse().is_ok_and(|ip: Ipv4Addr| ip.is_loopback()),
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

impl ClientTls {
    pub fn files(&self) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(self.ca.clone());
        if let Some((certificate, key)) = &self.identity {
            files.extend([certificate.clone(), key.clone()]);
        }
        files
    }

    pub fn load(&self) -> Result<ClientConfig, TlsError> {
        let builder =
            ClientConfig::builder_with_provider(super::get_crypto_provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(TlsError::ProtocolVersions)?;
        let builder = match &self.ca {
            // rustls marks every custom verifier as dangerous. This one runs the standard verifier and adds a check.
            Some(path) => builder.dangerous().with_custom_certificate_verifier(Arc::new(ServerVerifier::load(path)?)),
            None => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                builder.with_root_certificates(roots)
            }
        };
        let Some((cert, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        builder
            .with_client_auth_cert(pem::read_certificates(cert)?, pem::read_private_key(key)?)
            .map_err(|cause| TlsError::from_key_pair(cert, key, cause))
    }
}

pub(super) struct Connector {
    pub destination: Destination,
    /// `None` for an `http` URL.
    pub tls: Option<Watched<ClientConfig, TlsError>>,
}

impl Connector {
    pub fn new(destination: Destination) -> Result<Self, TlsError> {
        if destination.url.scheme() != "https" {
            return Ok(Self { destination, tls: None });
        }
        let settings = destination.tls.clone();
        let tls = Watched::new(settings.files(), move || settings.load())?;
        Ok(Self { destination, tls: Some(tls) })
    }

    pub async fn open_connection(&self) -> Result<Sender, ConnectError> {
        let Destination { url, socket, proxy, .. } = &self.destination;
        let socket: Box<dyn Socket> = match (socket, proxy) {
            (Some(path), _) => Box::new(UnixStream::connect(path).await?),
            (None, Some(proxy)) => Box::new(open_tunnel(proxy, url).await?),
            (None, None) => Box::new(connect_tcp(url).await?),
        };
        let Some(tls) = &self.tls else { return start_http(socket).await };
        let server_name = ServerName::try_from(get_host(url)?.to_owned())?;
        let connector = tokio_rustls::TlsConnector::from(Arc::clone(&tls.get()));
        start_http(Box::new(connector.connect(server_name, socket).await?)).await
    }
}

/// Returns the host of `url` without the brackets of an IPv6 address.
fn get_host(url: &Url) -> Result<&str, ConnectError> {
    Ok(url.host_str().ok_or(ConnectError::InvalidUrl)?.trim_matches(['[', ']']))
}

fn get_port(url: &Url) -> Result<u16, ConnectError> {
    url.port_or_known_default().ok_or(ConnectError::InvalidUrl)
}

async fn connect_tcp(url: &Url) -> Result<TcpStream, ConnectError> {
    let socket = TcpStream::connect((get_host(url)?, get_port(url)?)).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Spawns the task that drives an HTTP/1.1 connection on `socket`.
async fn start_http(socket: Box<dyn Socket>) -> Result<Sender, ConnectError> {
    let (sender, connection) = Builder::new().handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// Opens a `CONNECT` tunnel to `target`. The user information in `proxy` is sent as Basic credentials.
async fn open_tunnel(proxy: &Url, target: &Url) -> Result<impl Socket + use<>, ConnectError> {
    let authority = format!("{}:{}", target.host_str().ok_or(ConnectError::InvalidUrl)?, get_port(target)?);
    let mut request = Request::connect(&authority).header(HOST, &authority);
    if !proxy.username().is_empty() {
        let user_info = format!("{}:{}", proxy.username(), proxy.password().unwrap_or_default());
        let credentials = STANDARD.encode(percent_decode_str(&user_info).collect::<Vec<_>>());
        request = request.header(PROXY_AUTHORIZATION, format!("Basic {credentials}"));
    }
    let mut sender = start_http(Box::new(connect_tcp(proxy).await?)).await?;
    let response = sender.send_request(request.body(Full::default())?).await?;
    if !response.status().is_success() {
        return Err(ConnectError::ProxyStatus(response.status()));
    }
    Ok(TokioIo::new(hyper::upgrade::on(response).await?))
}
