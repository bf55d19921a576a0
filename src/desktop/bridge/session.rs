//! Messages of the session-based revisions (up to 2025-11-25). A stdio client does not know about HTTP sessions, so
//! the bridge opens, reopens and deletes them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::sync::{Mutex, watch};

use super::error::BridgeError;
use super::http_client::HttpResponse;
use super::request::ClientRequest;
use super::transport::Transport;
use crate::desktop::terminal::print_to_stderr;
use crate::protocol::handshake;
use crate::protocol::headers::{PROTOCOL_VERSION, SESSION_ID};
use crate::protocol::json::{Document, Node, quote_string};
use crate::protocol::mcp::Method;
use crate::protocol::rpc;
use crate::types::RequestId;

const DELETE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SessionClient {
    transport: Arc<Transport>,
    session: watch::Sender<Session>,
    /// Held while a lost session is replaced, so that concurrent requests share one new session.
    reopen_lock: Mutex<()>,
}

#[derive(Default)]
struct Session {
    /// The negotiated protocol version, and the session ID if the server assigned one.
    headers: HeaderMap,
    /// Whether `notifications/initialized` was sent. Only then is the listening stream opened.
    is_initialized: bool,
    /// The client's `initialize` request, which is sent again to reopen the session.
    initialize_request: Option<Arc<ClientRequest>>,
}

impl SessionClient {
    pub fn new(transport: Arc<Transport>) -> Self {
        Self { transport, session: watch::Sender::default(), reopen_lock: Mutex::default() }
    }

    fn current_headers(&self) -> HeaderMap {
        self.session.borrow().headers.clone()
    }

    /// Sends the client's `initialize`. If it succeeds, its session replaces the current one.
    pub async fn initialize_session(&self, request: &Arc<ClientRequest>) -> Result<Document, BridgeError> {
        let (response, headers) = self.send_initialize(request).await?;
        if headers.contains_key(PROTOCOL_VERSION) {
            self.delete_session().await;
            let initialize_request = Some(Arc::clone(request));
            self.session.send_replace(Session { headers, is_initialized: false, initialize_request });
        }
        Ok(response)
    }

    /// Sends the client's `notifications/initialized`.
    pub async fn complete_handshake(&self, notification: Bytes) {
        self.send_one_way(notification).await;
        self.session.send_modify(|session| session.is_initialized = session.initialize_request.is_some());
    }

    /// Sends `request` and returns its response. If the session has ended, it is sent once more in a new session.
    pub async fn send_request(&self, request: &ClientRequest) -> Result<Document, BridgeError> {
        let client = &self.transport.client;
        let mut headers = self.current_headers();
        let mut http_response = client.post_message(&headers, request.message.bytes()).await?;
        if self.is_session_lost(&headers, &http_response).await {
            headers = self.reopen_session(&headers).await.map_err(|error| BridgeError::SessionLost(error.into()))?;
            http_response = client.post_message(&headers, request.message.bytes()).await?;
        }
        self.transport.read_response(&request.id, http_response, Some(&headers)).await
    }

    /// Sends a notification or a response. It has no JSON-RPC response, so a failure can only be logged.
    pub async fn send_one_way(&self, message: Bytes) {
        if let Err(error) = self.post_one_way(&self.current_headers(), &message).await {
            print_to_stderr(&format!("a message was not delivered: {error}"));
        }
    }

    /// Deletes the current session. Errors are ignored, because a server may refuse and let the session expire.
    pub async fn delete_session(&self) {
        let headers = self.current_headers();
        if headers.contains_key(SESSION_ID) {
            let body = Bytes::new();
            let request = self.transport.client.send(http::Method::DELETE, &headers, &body);
            let _ = tokio::time::timeout(DELETE_TIMEOUT, request).await;
        }
    }

    /// Keeps the listening stream of the current session open, for server messages outside any request. It never
    /// returns.
    pub async fn run_listener(&self) {
        let mut sessions = self.session.subscribe();
        loop {
            let (is_initialized, headers) = {
                let session = sessions.borrow_and_update();
                (session.is_initialized, session.headers.clone())
            };
            if is_initialized {
                tokio::select! {
                    () = self.transport.forward_listening_stream(&headers) => {}
                    _ = sessions.changed() => continue,
                }
            }
            // This cannot fail, because `self` owns the sender.
            let _ = sessions.changed().await;
        }
    }

    async fn post_one_way(&self, headers: &HeaderMap, message: &Bytes) -> Result<(), BridgeError> {
        let response = self.transport.client.post_message(headers, message).await?;
        if response.status.is_success() { Ok(()) } else { Err(response.to_error()) }
    }

    /// Whether `response` shows that the session in `headers` had ended before the request could run.
    async fn is_session_lost(&self, headers: &HeaderMap, response: &HttpResponse) -> bool {
        if !headers.contains_key(SESSION_ID)
            || response.status != StatusCode::NOT_FOUND
            || response.error_code() == Some(rpc::METHOD_NOT_FOUND)
        {
            return false;
        }
        if response.executed().is_some() {
            return response.is_marked_unexecuted();
        }
        // This 404 is the upstream's, from its transport or from a tool handler. Only the transport also rejects a
        // `ping` with the same error.
        let ping = rpc::build_request(&quote_string(RequestId::random().as_str()), Method::Ping.name(), "{}");
        match self.transport.client.post_message(headers, &ping).await {
            Ok(probe) => probe.status == StatusCode::NOT_FOUND && probe.error_code() == response.error_code(),
            Err(_) => false,
        }
    }

    /// Returns the response to `request` and the headers of the new session. The headers have a protocol version
    /// only if `initialize` succeeded.
    async fn send_initialize(&self, request: &ClientRequest) -> Result<(Document, HeaderMap), BridgeError> {
        let mut headers = HeaderMap::new();
        let http_response = self.transport.client.post_message(&headers, request.message.bytes()).await?;
        if let Some(session_id) = http_response.headers.get(SESSION_ID) {
            headers.insert(SESSION_ID, session_id.clone());
        }
        let response = self.transport.read_response(&request.id, http_response, Some(&headers)).await?;
        if let Some(version) = response.root().get_path(&["result", "protocolVersion"]).and_then(Node::as_str)
            && let Ok(version) = HeaderValue::from_str(&version)
        {
            headers.insert(PROTOCOL_VERSION, version);
        }
        Ok((response, headers))
    }

    /// Repeats the client's handshake without forwarding its response, and returns the headers of the new session.
    /// If another request has already replaced the session of `lost_headers`, returns the current headers.
    async fn reopen_session(&self, lost_headers: &HeaderMap) -> Result<HeaderMap, BridgeError> {
        let _guard = self.reopen_lock.lock().await;
        let request = match &*self.session.borrow() {
            Session { headers, initialize_request: Some(request), .. } if headers == lost_headers => {
                Arc::clone(request)
            }
            current => return Ok(current.headers.clone()),
        };
        let (response, headers) = self.send_initialize(&request).await?;
        if headers.get(PROTOCOL_VERSION) != lost_headers.get(PROTOCOL_VERSION) {
            return Err(match response.root().get_path(&["error", "message"]).and_then(Node::as_str) {
                Some(message) => BridgeError::InitializeRejected(message.into_owned()),
                None => BridgeError::ProtocolVersionChanged,
            });
        }
        self.post_one_way(&headers, &handshake::build_initialized_notification()).await?;
        print_to_stderr("the server lost the session and its state; a new session is open");
        let session = Session { headers: headers.clone(), is_initialized: true, initialize_request: Some(request) };
        self.session.send_replace(session);
        Ok(headers)
    }
}
