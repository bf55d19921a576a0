//! `callward connect`: forwards MCP messages between stdio and callward's Streamable HTTP endpoint.
//!
//! `dispatcher` starts one task for each input line. `session` sends the messages of the session-based revisions,
//! and `stateless` those of the stateless revision. Both read responses through `transport`.

mod dispatcher;
mod error;
mod error_response;
mod http_client;
mod mcp_headers;
mod request;
mod session;
mod stateless;
mod stdio;
mod transport;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::dispatcher::Dispatcher;
use self::error_response::build_failure_response;
use self::http_client::McpHttpClient;
use self::request::ClientRequest;
use self::session::SessionClient;
use self::stateless::StatelessClient;
use self::stdio::{StdoutWriter, spawn_stdin_reader};
use self::transport::Transport;
use super::endpoint::{Endpoint, EndpointError, build_http_client};
use super::login_store::LoginStoreError;
use super::terminal::print_to_stderr;
use super::token_source::TokenSource;
use crate::protocol::json::{Document, JsonError};
use crate::protocol::mcp::{Method, ProtocolMode};

// Both limits exceed callward's defaults, so that callward's own limits apply.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
const MAX_JSON_DEPTH: usize = 1024;

const CERTIFICATE_RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub struct BridgeSettings {
    pub endpoint: Endpoint,
    pub token_file: Option<PathBuf>,
    /// The maximum time that a request may go without receiving data.
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Endpoint(#[from] EndpointError),
    #[error(transparent)]
    LoginStore(#[from] LoginStoreError),
}

/// The state that the tasks of all messages share.
struct Bridge {
    transport: Arc<Transport>,
    session: SessionClient,
    stateless: StatelessClient,
}

/// Runs until standard input has ended and every request has its response, or until `shutdown` completes.
pub async fn run_bridge(settings: BridgeSettings, shutdown: impl Future<Output = ()>) -> Result<(), StartError> {
    let BridgeSettings { endpoint, token_file, timeout } = settings;
    let client = McpHttpClient {
        http: build_http_client(endpoint.url.as_str(), endpoint.tls())?,
        token_source: TokenSource::new(&endpoint, token_file)?,
        timeout,
    };
    let transport = Arc::new(Transport::new(client, StdoutWriter::spawn()));
    let bridge = Arc::new(Bridge {
        session: SessionClient::new(Arc::clone(&transport)),
        stateless: StatelessClient::new(Arc::clone(&transport)),
        transport: Arc::clone(&transport),
    });
    tokio::select! {
        () = Dispatcher::new(&bridge).run(spawn_stdin_reader()) => {}
        () = bridge.session.run_listener() => {}
        () = reload_certificates(&transport.client) => {}
        () = transport.stdout.closed() => {}
        () = shutdown => {}
    }
    bridge.session.delete_session().await;
    transport.client.token_source.wait_for_renewal().await;
    Ok(())
}

impl Bridge {
    /// Writes exactly one response to `request`, unless this future is dropped.
    async fn handle_request(&self, request: Arc<ClientRequest>) {
        let result = match (request.protocol_mode(), request.method()) {
            (ProtocolMode::Stateless, _) => self.stateless.send_request(&request).await,
            (ProtocolMode::Stateful, Some(Method::Initialize)) => self.session.initialize_session(&request).await,
            (ProtocolMode::Stateful, _) => self.session.send_request(&request).await,
        };
        let response = match result {
            Ok(response) => response.bytes().clone(),
            Err(error) => {
                print_to_stderr(&format!("request {} failed: {error}", request.id));
                build_failure_response(&request.id, &error)
            }
        };
        self.transport.stdout.write_message(response).await;
    }
}

/// Reloads changed certificate files. It never returns.
async fn reload_certificates(client: &McpHttpClient) {
    loop {
        if let Err(error) = client.http.maintain() {
            print_to_stderr(&format!("the previous certificate stays in use: {error}"));
        }
        tokio::time::sleep(CERTIFICATE_RELOAD_INTERVAL).await;
    }
}

fn parse_message(json: Bytes) -> Result<Document, JsonError> {
    Document::parse_with_max_depth(json, MAX_JSON_DEPTH)
}
