//! The `stdio` upstream kind: presents child processes as one Streamable HTTP server.
//!
//! `pool` selects the process for a request. `process` reads and writes its pipes, and `multiplexer` maps each of
//! its messages to a caller. `version_adapter` lets a shared process serve the stateless revision.

mod multiplexer;
mod pool;
mod process;
mod process_group;
mod session;
mod version_adapter;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::{HeaderValue, StatusCode};
use prometheus_client::metrics::counter::Counter;
use serde::Deserialize;

use self::pool::ProcessPool;
use self::process::Process;
use self::session::{Session, UserKey};
use super::credentials::is_secret_name;
use super::{
    LoadError, ReplyBody, ReplyLimits, SessionState, Upstream, UpstreamAction, UpstreamCapabilities, UpstreamReply,
    UpstreamRequest, upstream_error,
};
use crate::own_secrets::extract_secret;
use crate::protocol::handshake;
use crate::protocol::json::{Document, Edits, Node, quote_string};
use crate::protocol::mcp::{ClientFeature, Method, ProtocolMode, STATEFUL_VERSIONS};
use crate::protocol::rpc;
use crate::types::{Executed, RequestError};

#[derive(Clone, PartialEq, Eq)]
pub struct StdioSettings {
    /// The server's name, for the process log.
    pub name: Arc<str>,
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub directory: PathBuf,
    pub mode: ProcessMode,
    pub max_processes: usize,
    pub idle_timeout: Duration,
    pub limits: ReplyLimits,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessMode {
    PerUser,
    PerSession,
    Shared,
}

impl StdioSettings {
    /// The secret values in `env`, which are redacted from responses and from the child's standard error.
    fn secrets(&self) -> Vec<String> {
        self.env.iter().filter_map(|(name, value)| extract_env_secret(name, value)).collect()
    }
}

/// Returns the password if `value` is a URL. Otherwise returns `value` if `name` denotes a secret and `value` is
/// not a file path.
fn extract_env_secret(name: &str, value: &str) -> Option<String> {
    match url::Url::parse(value) {
        Ok(url) if url.has_host() => extract_secret(url.password()?),
        _ if is_secret_name(name) && !value.starts_with(['/', '.']) => extract_secret(value),
        _ => None,
    }
}

pub struct StdioUpstream {
    settings: Arc<StdioSettings>,
    secrets: Option<Arc<[String]>>,
    pool: ProcessPool,
}

/// The parsed JSON-RPC message of an [`UpstreamRequest`].
struct CallerMessage {
    document: Document,
    /// `None` for a response.
    method: Option<Method>,
}

impl CallerMessage {
    /// The ID, if the message is a request.
    fn request_id(&self) -> Option<Node<'_>> {
        if self.method.is_some() { self.document.root().get("id") } else { None }
    }

    /// The ID for a response to this message, as JSON text.
    fn response_id(&self) -> &str {
        self.request_id().map_or("null", Node::raw_json)
    }

    fn params(&self) -> Option<Node<'_>> {
        self.document.root().get("params")
    }

    fn find_param(&self, path: &[&str]) -> Option<Node<'_>> {
        self.params()?.get_path(path)
    }
}

impl StdioUpstream {
    /// Processes start on demand. `invalid_line_count` counts the output lines that are not JSON-RPC messages.
    pub fn new(settings: StdioSettings, invalid_line_count: Counter) -> Self {
        let secrets = settings.secrets();
        let settings = Arc::new(settings);
        Self {
            secrets: if secrets.is_empty() { None } else { Some(secrets.into()) },
            pool: ProcessPool::new(settings.clone(), invalid_line_count),
            settings,
        }
    }

    fn is_shared(&self) -> bool {
        self.settings.mode == ProcessMode::Shared
    }

    async fn handle_outbound(&self, upstream_request: &UpstreamRequest) -> Result<UpstreamReply, RequestError> {
        let message = self.parse_message(upstream_request)?;
        match (&upstream_request.session_state, &message) {
            (SessionState::Stateless, Some(request)) if request.request_id().is_some() => {
                self.send_stateless_request(request, upstream_request).await
            }
            (SessionState::Stateless, Some(_)) => Ok(UpstreamReply::from_status(StatusCode::ACCEPTED)),
            (SessionState::Stateful(None), Some(request)) if request.method == Some(Method::Initialize) => {
                self.open_session(request, upstream_request).await
            }
            (SessionState::Stateful(Some(session_id)), message) => {
                self.send_in_session(session_id, message.as_ref(), upstream_request).await
            }
            (_, message) => {
                let text = "There is no session. Send `initialize` first.";
                Ok(build_error_reply(StatusCode::BAD_REQUEST, message.as_ref(), text))
            }
        }
    }

    /// Returns `None` if `upstream_request` has no body.
    fn parse_message(&self, upstream_request: &UpstreamRequest) -> Result<Option<CallerMessage>, RequestError> {
        let UpstreamAction::Post(payload) = &upstream_request.action else { return Ok(None) };
        match Document::parse_with_max_depth(payload.body.clone(), self.settings.limits.json_depth + 1) {
            Ok(document) => Ok(Some(CallerMessage { document, method: payload.method })),
            Err(error) => Err(upstream_error(Executed::No, error.to_string())),
        }
    }

    async fn send_in_session(
        &self,
        session_id: &HeaderValue,
        message: Option<&CallerMessage>,
        upstream_request: &UpstreamRequest,
    ) -> Result<UpstreamReply, RequestError> {
        let Some(entry) = self.pool.get_session(session_id.as_bytes(), Instant::now()) else {
            let text = "The session has ended. Send `initialize` again.";
            return Ok(build_error_reply(StatusCode::NOT_FOUND, message, text));
        };
        match (message, &upstream_request.action) {
            (Some(message), _) => entry.process.forward_message(message, Some(&entry.session), upstream_request).await,
            (None, UpstreamAction::Listen) => {
                Ok(UpstreamReply::new(StatusCode::OK, ReplyBody::Events(entry.session.stream_events())))
            }
            (None, _) => {
                self.pool.end_session(&entry).await;
                Ok(UpstreamReply::from_status(StatusCode::OK))
            }
        }
    }

    /// Handles a client's `initialize`. A process is initialized once, and later sessions get its cached response.
    async fn open_session(
        &self,
        request: &CallerMessage,
        upstream_request: &UpstreamRequest,
    ) -> Result<UpstreamReply, RequestError> {
        let user = get_user_key(upstream_request);
        let mut features = ClientFeature::ALL.to_vec();
        features.retain(|feature| request.find_param(&["capabilities", feature.name()]).is_some());
        let process = self.pool.get_or_start_process(user, ProtocolMode::Stateful, &features, Instant::now())?;
        let replaces_roots = process.is_initialized() && features.contains(&ClientFeature::Roots);
        let response = self.initialize_process(&process, request.params(), upstream_request).await?;

        let mut edits = Edits::default();
        edits.set(response.root(), &["id"], request.response_id());
        let Some(process_version) = response.root().get_path(&["result", "protocolVersion"]) else {
            return Ok(UpstreamReply::from_json(StatusCode::OK, edits.apply(response.bytes())));
        };
        // A client that requests an older version than the process negotiated gets the version that it requested.
        if let Some(requested) = request.find_param(&["protocolVersion"]).and_then(Node::as_str)
            && STATEFUL_VERSIONS.contains(&&*requested)
            && process_version.as_str().is_some_and(|negotiated| requested < negotiated)
        {
            edits.replace(process_version, quote_string(&requested));
        }

        let session = Arc::new(Session::new(user, replaces_roots, Instant::now()));
        let session_id =
            HeaderValue::try_from(&session.id).map_err(|error| upstream_error(Executed::No, error.to_string()))?;
        self.pool.add_session(process, session);
        Ok(UpstreamReply {
            session: Some(session_id),
            ..UpstreamReply::from_json(StatusCode::OK, edits.apply(response.bytes()))
        })
    }

    /// Returns the response of `process` to `initialize`. A shared process gets no client capabilities, because a
    /// request from it could not be attributed to a user.
    async fn initialize_process(
        &self,
        process: &Arc<Process>,
        client_params: Option<Node<'_>>,
        upstream_request: &UpstreamRequest,
    ) -> Result<Document, RequestError> {
        let response = match client_params {
            Some(params) if !self.is_shared() => process.initialize_once(params.raw_json(), upstream_request).await?,
            _ => process.initialize_once(&handshake::build_initialize_params("{}"), upstream_request).await?,
        };
        if response.root().get("result").is_none() && !self.is_shared() {
            process.stop();
        }
        Ok(response)
    }

    async fn send_stateless_request(
        &self,
        request: &CallerMessage,
        upstream_request: &UpstreamRequest,
    ) -> Result<UpstreamReply, RequestError> {
        let process = self.pool.get_or_start_process(
            get_user_key(upstream_request),
            ProtocolMode::Stateless,
            &[],
            Instant::now(),
        )?;
        if self.is_shared() {
            let response = self.initialize_process(&process, None, upstream_request).await?;
            if let Some(initialize_result) = response.root().get("result") {
                return version_adapter::forward_request(&process, initialize_result, request, upstream_request).await;
            }
        }
        let reply = process.forward_message(request, None, upstream_request).await?;
        if request.method == Some(Method::Discover)
            && !self.is_shared()
            && version_adapter::get_error_code(&reply).is_some()
        {
            // The client will fall back to `initialize`, which some servers reject after `server/discover`.
            process.stop();
        }
        Ok(version_adapter::set_error_status(reply))
    }
}

fn get_user_key(upstream_request: &UpstreamRequest) -> UserKey {
    upstream_request.caller.as_ref().map(|caller| caller.key)
}

fn build_error_reply(status: StatusCode, message: Option<&CallerMessage>, text: &str) -> UpstreamReply {
    let id = message.map_or("null", CallerMessage::response_id);
    UpstreamReply::from_json(status, rpc::build_error(id, rpc::INVALID_REQUEST, text, None))
}

#[async_trait]
impl Upstream for StdioUpstream {
    async fn send(&self, upstream_request: &UpstreamRequest) -> Result<UpstreamReply, RequestError> {
        Ok(UpstreamReply { credentials: self.secrets.clone(), ..self.handle_outbound(upstream_request).await? })
    }

    fn maintain(&self) -> Result<(), LoadError> {
        self.pool.evict_idle(Instant::now());
        Ok(())
    }

    async fn close(&self) {
        self.pool.close().await;
    }

    fn capabilities(&self) -> UpstreamCapabilities {
        // Most stdio servers are session-based, and a failed `server/discover` costs a process restart.
        UpstreamCapabilities { preferred_mode: ProtocolMode::Stateful, ..UpstreamCapabilities::default() }
    }
}
