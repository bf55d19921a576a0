//! One pipelined connection to a Redis server. The runtime that opened it drives its I/O.

use std::fmt;
use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, RedisConnectionInfo, RedisResult, Value};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_rustls::TlsConnector;

use super::durability::Confirmations;
use super::error::NodeError;
use crate::file_watch::Watched;
use crate::net::TlsError;

const MAX_UNSENT_COMMANDS: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.trim_matches(['[', ']']).to_owned(), port }
    }

    /// Returns the address of a peer that the server at `self` reported. An empty `host` means the server's own host.
    pub fn resolve_peer_address(&self, host: &str, port: u16) -> Self {
        Self::new(if host.is_empty() { &self.host } else { host }, port)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(formatter, "[{host}]:{port}") } else { write!(formatter, "{host}:{port}") }
    }
}

#[derive(Clone)]
pub struct ConnectOptions {
    pub tls: Option<Arc<Watched<ClientConfig, TlsError>>>,
    pub credentials: Credentials,
    pub database: u32,
}

#[derive(Clone, Default, PartialEq)]
pub struct Credentials {
    pub username: Option<Vec<u8>>,
    pub password: Option<Vec<u8>>,
}

pub struct Connection {
    multiplexer: MultiplexedConnection,
    driver: JoinHandle<()>,
    pub confirmations: Confirmations,
}

impl Connection {
    pub async fn open(address: &Address, options: &ConnectOptions) -> Result<Self, NodeError> {
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        socket.set_nodelay(true)?;
        let connection = match &options.tls {
            Some(tls) => {
                let name = ServerName::try_from(address.host.clone()).map_err(|_| NodeError::InvalidServerName)?;
                let connector = TlsConnector::from(Arc::clone(&tls.get()));
                Self::from_stream(connector.connect(name, socket).await?).await?
            }
            None => Self::from_stream(socket).await?,
        };
        connection.send_credentials(&options.credentials).await?;
        if options.database != 0 {
            connection.run_setup_command(redis::cmd("SELECT").arg(options.database)).await?;
        }
        // The kernel accepts connections for a stalled server, which would run commands long after they timed out.
        connection.run_setup_command(&redis::cmd("PING")).await?;
        Ok(connection)
    }

    async fn from_stream(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> RedisResult<Self> {
        let info = RedisConnectionInfo::default().set_skip_set_lib_name();
        let config =
            AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(MAX_UNSENT_COMMANDS);
        let (multiplexer, driver) = MultiplexedConnection::new_with_config(&info, stream, config).await?;
        Ok(Self { multiplexer, driver: tokio::spawn(driver), confirmations: Confirmations::default() })
    }

    async fn send_credentials(&self, credentials: &Credentials) -> Result<(), NodeError> {
        if *credentials == Credentials::default() {
            return Ok(());
        }
        let mut command = redis::cmd("AUTH");
        // `AUTH` requires a password argument, which may be empty for a user with `nopass`.
        command.arg(credentials.username.as_deref()).arg(credentials.password.as_deref().unwrap_or_default());
        match self.send_command(&command, false).await? {
            Value::ServerError(error) => Err(NodeError::Authentication { code: error.code().to_owned() }),
            _ => Ok(()),
        }
    }

    async fn run_setup_command(&self, command: &Cmd) -> Result<(), NodeError> {
        match self.send_command(command, false).await? {
            Value::ServerError(error) => Err(NodeError::Server(error)),
            _ => Ok(()),
        }
    }

    /// Sends `command` and returns the reply, which may be a [`Value::ServerError`]. If `is_asking`, it is preceded by
    /// `ASKING`, as an `ASK` redirection requires.
    pub async fn send_command(&self, command: &Cmd, is_asking: bool) -> RedisResult<Value> {
        let mut multiplexer = self.multiplexer.clone();
        if !is_asking {
            return multiplexer.send_packed_command(command).await;
        }
        let mut pipeline = redis::pipe();
        pipeline.cmd("ASKING").add_command(command.clone());
        let mut replies = Box::pin(multiplexer.send_packed_commands(&pipeline, 0, 2)).await?;
        replies.pop().ok_or_else(|| std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into())
    }

    pub fn is_open(&self) -> bool {
        !self.driver.is_finished()
    }

    /// Fails every pending command and frees the connection's buffers.
    pub fn close(&self) {
        self.driver.abort();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}
