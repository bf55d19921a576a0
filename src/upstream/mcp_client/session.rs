//! One session of callward's own client: negotiates the protocol mode, then sends requests in it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::HeaderValue;
use tokio::time::Instant;

use super::Purpose;
use crate::net::MemoryBudget;
use crate::protocol::handshake;
use crate::protocol::headers::{METHOD, NAME, PROTOCOL_VERSION};
use crate::protocol::json::{Document, Edits, Node, quote_string};
use crate::protocol::mcp::{
    META_CAPABILITIES, META_VERSION, Method, ProtocolMode, STATEFUL_VERSIONS, STATELESS_VERSION,
};
use crate::protocol::rpc::{self, Envelope};
use crate::types::{Caller, ErrorType, Executed, RequestError, RequestId};
use crate::upstream::{
    Payload, ReplyBody, SessionState, Upstream, UpstreamAction, UpstreamReply, UpstreamRequest, upstream_error,
};

pub const HTTP_SSE_HINT: &str = "; check the path in upstream.url. A server that has only the old HTTP+SSE transport can be run as a stdio upstream";

/// Some servers list more tools to a client that has more capabilities.
const ALL_CAPABILITIES: &str = r#"{"elicitation":{"form":{},"url":{}},"sampling":{},"roots":{}}"#;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// What all sessions with one upstream share.
pub(super) struct Transport {
    pub upstream: Arc<dyn Upstream>,
    pub memory_budget: MemoryBudget,
    pub json_depth: usize,
}

#[derive(Clone)]
pub(super) struct ClientSession {
    transport: Arc<Transport>,
    /// The JSON text of the client capabilities.
    capabilities: &'static str,
    protocol_version: HeaderValue,
    pub caller: Option<Arc<Caller>>,
    pub session_state: SessionState,
    /// The server declared `tools.listChanged`.
    pub sends_list_changed: bool,
    /// `None` if a reply suggested that the session has ended.
    pub last_used_at: Option<Instant>,
}

impl ClientSession {
    /// Tries both protocol modes. If both fail it returns the error of the session-based one, which most servers have.
    pub async fn open(
        transport: &Arc<Transport>,
        purpose: Purpose,
        caller: Option<Arc<Caller>>,
    ) -> Result<Self, RequestError> {
        let session = Self {
            transport: transport.clone(),
            capabilities: if purpose == Purpose::Catalog { ALL_CAPABILITIES } else { "{}" },
            protocol_version: HeaderValue::from_static(STATEFUL_VERSIONS[0]),
            caller,
            session_state: SessionState::Stateful(None),
            sends_list_changed: false,
            last_used_at: Some(Instant::now()),
        };
        match transport.upstream.capabilities().preferred_mode {
            ProtocolMode::Stateless => match session.clone().discover_server().await {
                Ok(session) => Ok(session),
                Err(_) => session.initialize_session().await,
            },
            ProtocolMode::Stateful => match session.clone().initialize_session().await {
                Err(error) if error.kind != ErrorType::Overloaded => session.discover_server().await.map_err(|_| error),
                outcome => outcome,
            },
        }
    }

    async fn discover_server(mut self) -> Result<Self, RequestError> {
        self.session_state = SessionState::Stateless;
        self.protocol_version = HeaderValue::from_static(STATELESS_VERSION);
        let (response, _) = self.send_request(Method::Discover, "{}").await?;
        let mut versions =
            response.root().get_path(&["result", "supportedVersions"]).into_iter().flat_map(Node::elements);
        if !versions.any(|version| version.eq_str(STATELESS_VERSION)) {
            return Err(upstream_error(
                Executed::No,
                format!("the upstream's supportedVersions lacks {STATELESS_VERSION}"),
            ));
        }
        self.sends_list_changed = declares_list_changed(&response);
        Ok(self)
    }

    async fn initialize_session(mut self) -> Result<Self, RequestError> {
        let (response, reply) =
            self.send_request(Method::Initialize, &handshake::build_initialize_params(self.capabilities)).await?;
        if let Some(version) = response.root().get_path(&["result", "protocolVersion"]).and_then(Node::as_str) {
            self.protocol_version = HeaderValue::try_from(&*version).map_err(|_| {
                upstream_error(Executed::No, "the upstream's protocolVersion is not a valid header value")
            })?;
        }
        self.sends_list_changed = declares_list_changed(&response);
        self.session_state = SessionState::Stateful(reply.session);
        let body = handshake::build_initialized_notification();
        self.send(UpstreamAction::Post(Payload { method: Some(Method::Initialized), body })).await?;
        Ok(self)
    }

    /// Adds the headers and the `_meta` entries that this session's protocol mode requires.
    pub fn add_protocol_metadata(&self, request: &mut UpstreamRequest) -> Result<(), RequestError> {
        request.session_state = self.session_state.clone();
        let UpstreamRequest { action: verb, headers, .. } = request;
        if !matches!(verb, UpstreamAction::Post(Payload { method: Some(Method::Initialize), .. })) {
            headers.insert(PROTOCOL_VERSION, self.protocol_version.clone());
        }
        match verb {
            UpstreamAction::Post(Payload { method: Some(method), body })
                if self.session_state == SessionState::Stateless =>
            {
                headers.insert(METHOD, HeaderValue::from_static(method.name()));
                let message = Document::parse_with_max_depth(body.clone(), self.transport.json_depth)
                    .map_err(|error| ErrorType::InternalError.to_error(format!("The request has {error}.")))?;
                let members =
                    [(META_VERSION, &*quote_string(STATELESS_VERSION)), (META_CAPABILITIES, self.capabilities)];
                let mut edits = Edits::default();
                edits.set_members(message.root(), &["params", "_meta"], &members);
                *body = edits.apply(message.bytes());
            }
            _ => {
                headers.remove(METHOD);
                headers.remove(NAME);
            }
        }
        Ok(())
    }

    /// Any successful status counts, since some servers do not implement `ping`.
    pub async fn is_alive(&self) -> bool {
        let Ok(reply) = self.send(build_request(Method::Ping, "{}")).await else { return false };
        drop(self.read_response(reply.body).await);
        reply.status.is_success()
    }

    /// Returns the response, which has a `result`, and the reply without its body.
    pub async fn send_request(&self, method: Method, params: &str) -> Result<(Document, UpstreamReply), RequestError> {
        let mut reply = self.send(build_request(method, params)).await?;
        let body = std::mem::replace(&mut reply.body, ReplyBody::Empty);
        let error_code = match self.read_response(body).await? {
            Some(response) if response.root().get("result").is_some() => return Ok((response, reply)),
            Some(response) => response.root().get("error").and_then(rpc::get_error_code),
            None => None,
        };
        // The server's error message is not scanned, so only its status and code are logged.
        let mut reason = format!("the upstream answered {} with {}", method.name(), reply.status);
        match error_code {
            Some(code) => reason += &format!(" and the error {code}"),
            None => reason += " and no result",
        }
        if method == Method::Initialize && matches!(reply.status.as_u16(), 404 | 405) {
            reason += HTTP_SSE_HINT;
        }
        Err(upstream_error(Executed::No, reason))
    }

    /// Returns the response in `body`, if it has one. Requests that precede it on a stream are declined.
    async fn read_response(&self, body: ReplyBody) -> Result<Option<Document>, RequestError> {
        let mut events = match body {
            ReplyBody::Empty => return Ok(None),
            ReplyBody::Buffered(bytes) => return Ok(self.parse_message(bytes)),
            ReplyBody::Events(events) => events,
        };
        while let Some(event) = events.next().await {
            let Some(message) = event?.data.and_then(|bytes| self.parse_message(bytes)) else { continue };
            match Envelope::parse(message.root()) {
                Ok(Envelope::Request { id, method, .. }) => self.decline_request(id, method).await,
                Ok(Envelope::Result { .. } | Envelope::Error { .. }) => return Ok(Some(message)),
                Ok(Envelope::Notification { .. }) | Err(_) => {}
            }
        }
        Ok(None)
    }

    pub fn parse_message(&self, bytes: Bytes) -> Option<Document> {
        Document::parse_with_max_depth(bytes, self.transport.json_depth).ok()
    }

    pub async fn decline_request(&self, id: Node<'_>, method: Node<'_>) {
        drop(
            self.send(UpstreamAction::Post(Payload {
                method: None,
                body: handshake::build_decline_response(id, method),
            }))
            .await,
        );
    }

    pub async fn send(&self, action: UpstreamAction) -> Result<UpstreamReply, RequestError> {
        let memory_budget = self.transport.memory_budget.clone();
        let mut request = UpstreamRequest::new(action, self.session_state.clone(), self.caller.clone(), memory_budget);
        self.add_protocol_metadata(&mut request)?;
        self.transport.upstream.send(&request).await
    }

    pub async fn close(self) {
        if self.session_state.session().is_some() {
            drop(tokio::time::timeout(CLOSE_TIMEOUT, self.send(UpstreamAction::EndSession)).await);
        }
    }
}

fn declares_list_changed(response: &Document) -> bool {
    response.root().get_path(&["result", "capabilities", "tools", "listChanged"]).and_then(Node::as_bool) == Some(true)
}

pub(super) fn build_request(method: Method, params: &str) -> UpstreamAction {
    let body = rpc::build_request(&quote_string(RequestId::random().as_str()), method.name(), params);
    UpstreamAction::Post(Payload { method: Some(method), body })
}
