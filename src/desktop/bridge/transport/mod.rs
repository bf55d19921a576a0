//! Reads JSON-RPC messages from HTTP responses, and forwards the server's requests and notifications to the client.

mod resume;

use std::collections::HashSet;
use std::time::Instant;

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use tokio::sync::watch;

use self::resume::ResumeState;
use super::error::{BridgeError, NetworkError};
use super::http_client::{HttpBody, HttpResponse, McpHttpClient};
use super::stdio::StdoutWriter;
use super::{MAX_MESSAGE_BYTES, parse_message};
use crate::desktop::terminal::print_to_stderr;
use crate::net::{ResponseBody, SseBody};
use crate::protocol::headers::LAST_EVENT_ID;
use crate::protocol::json::{Document, Node};
use crate::protocol::rpc::{self, Envelope};

/// The client errors after which a stream is requested again, as it is after any server error.
const TRANSIENT_STATUSES: [StatusCode; 3] =
    [StatusCode::UNAUTHORIZED, StatusCode::CONFLICT, StatusCode::TOO_MANY_REQUESTS];

pub struct Transport {
    pub client: McpHttpClient,
    pub stdout: StdoutWriter,
    /// The IDs of the server's requests to which the client has not responded.
    pub pending_server_requests: watch::Sender<HashSet<String>>,
}

/// How one connection of an event stream ended.
enum StreamOutcome {
    /// The expected response arrived.
    Response(Document),
    /// The server closed the connection without an error.
    Closed,
    /// Another connection may succeed.
    TransientError(BridgeError),
    PermanentError(BridgeError),
}

impl Transport {
    pub fn new(client: McpHttpClient, stdout: StdoutWriter) -> Self {
        Self { client, stdout, pending_server_requests: watch::Sender::default() }
    }

    /// Reads the response to the request `id`. With `session_headers`, an interrupted stream is resumed.
    pub async fn read_response(
        &self,
        id: &str,
        http_response: HttpResponse,
        session_headers: Option<&HeaderMap>,
    ) -> Result<Document, BridgeError> {
        if let HttpBody::EventStream(body) = http_response.body {
            return self.read_response_stream(id, body, session_headers).await;
        }
        let hint = if http_response.is_token_error() { Some(self.client.token_source.rejection_hint()) } else { None };
        if let HttpBody::Json(message) = &http_response.body
            && let Some(response) = match_response(id, message, hint.as_deref())
        {
            return Ok(response);
        }
        Err(http_response.to_error())
    }

    /// Forwards events until the response to `id` arrives. A retry sends a GET for the stream, never the request.
    async fn read_response_stream(
        &self,
        id: &str,
        body: ResponseBody,
        session_headers: Option<&HeaderMap>,
    ) -> Result<Document, BridgeError> {
        let mut state = ResumeState::new(Instant::now());
        let mut outcome = self.forward_events(body, &mut state, Some(id)).await;
        loop {
            let error = match outcome {
                StreamOutcome::Response(response) => return Ok(response),
                StreamOutcome::Closed => BridgeError::StreamEnded,
                StreamOutcome::TransientError(error) => {
                    state.record_failure();
                    BridgeError::StreamInterrupted(error.into())
                }
                StreamOutcome::PermanentError(error) => return Err(BridgeError::StreamNotResumable(error.into())),
            };
            let Some(session_headers) = session_headers else { return Err(error) };
            if !state.can_resume(self.client.timeout, Instant::now()) {
                return Err(error);
            }
            tokio::time::sleep(state.reconnect_delay()).await;
            outcome = self.connect_stream(session_headers, &mut state, Some(id)).await;
        }
    }

    /// Forwards a session's listening stream, and reconnects it. Returns if the server offers no such stream or no
    /// longer has the session.
    pub async fn forward_listening_stream(&self, session_headers: &HeaderMap) {
        let mut state = ResumeState::new(Instant::now());
        loop {
            match self.connect_stream(session_headers, &mut state, None).await {
                StreamOutcome::Response(_) | StreamOutcome::Closed => state.reset_failures(),
                StreamOutcome::TransientError(_) => state.record_failure(),
                // The server may have discarded only that event, so the next attempt omits `Last-Event-ID`.
                StreamOutcome::PermanentError(_) if state.last_event_id.is_some() => state.last_event_id = None,
                StreamOutcome::PermanentError(_) => return,
            }
            tokio::time::sleep(state.reconnect_delay()).await;
        }
    }

    /// Sends a GET for the stream at the position of `state`, and forwards its events.
    async fn connect_stream(
        &self,
        session_headers: &HeaderMap,
        state: &mut ResumeState,
        expected_id: Option<&str>,
    ) -> StreamOutcome {
        let mut headers = session_headers.clone();
        if let Some(event_id) = &state.last_event_id {
            headers.insert(LAST_EVENT_ID, event_id.clone());
        }
        match self.client.send(Method::GET, &headers, &Bytes::new()).await {
            Ok(HttpResponse { body: HttpBody::EventStream(body), .. }) => {
                self.forward_events(body, state, expected_id).await
            }
            Ok(response) if response.status.is_server_error() || TRANSIENT_STATUSES.contains(&response.status) => {
                StreamOutcome::TransientError(response.to_error())
            }
            Ok(response) => StreamOutcome::PermanentError(response.to_error()),
            Err(error) => StreamOutcome::TransientError(error),
        }
    }

    /// Forwards the messages of one connection until it ends or the response to `expected_id` arrives.
    async fn forward_events(
        &self,
        body: ResponseBody,
        state: &mut ResumeState,
        expected_id: Option<&str>,
    ) -> StreamOutcome {
        let mut events = SseBody::new(body, MAX_MESSAGE_BYTES);
        loop {
            let event = match events.next_buffered_event() {
                Ok(Some(event)) => event,
                Ok(None) => match self.read_chunk(&mut events).await {
                    Ok(true) => continue,
                    Ok(false) => return StreamOutcome::Closed,
                    Err(error) => return StreamOutcome::TransientError(error.into()),
                },
                Err(error) => {
                    return StreamOutcome::PermanentError(NetworkError::EventTooLarge(error).into());
                }
            };
            state.record_event(&event, Instant::now());
            if event.name.is_none()
                && let Some(data) = event.data
                && !data.is_empty()
                && let Some(response) = self.forward_message(data, expected_id).await
            {
                return StreamOutcome::Response(response);
            }
        }
    }

    /// Waits for more bytes of `events`. Returns false at the end of the body.
    async fn read_chunk(&self, events: &mut SseBody) -> Result<bool, NetworkError> {
        let read = async { events.read_frame().await.map_err(NetworkError::EventStream) };
        self.client.with_timeout(read).await
    }

    /// Writes a request or notification to the client. Returns the response to `expected_id`, and drops any other.
    async fn forward_message(&self, data: Bytes, expected_id: Option<&str>) -> Option<Document> {
        let message = match parse_message(data) {
            Ok(message) => message,
            Err(error) => {
                print_to_stderr(&format!("dropped an event that is not JSON: {error}"));
                return None;
            }
        };
        match Envelope::parse(message.root()) {
            Ok(Envelope::Request { id, .. }) => {
                self.pending_server_requests.send_if_modified(|ids| ids.insert(rpc::canonicalize_id(id)));
            }
            Ok(Envelope::Notification { .. }) => {}
            Ok(Envelope::Result { .. } | Envelope::Error { .. }) => {
                return match_response(expected_id?, &message, None);
            }
            Err(reason) => {
                print_to_stderr(&format!("dropped an event that {reason}"));
                return None;
            }
        }
        self.stdout.write_message(message.bytes().clone()).await;
        None
    }
}

/// Returns `message` if it is the response to the request `id`. `hint` is appended to an error's message.
fn match_response(id: &str, message: &Document, hint: Option<&str>) -> Option<Document> {
    let envelope = Envelope::parse(message.root()).ok()?;
    let has_expected_id = envelope.id().is_some_and(|actual| rpc::canonicalize_id(actual) == id);
    match envelope {
        Envelope::Result { .. } | Envelope::Error { .. } if has_expected_id && hint.is_none() => Some(message.clone()),
        // An error from before the request was parsed has no ID. The client needs one to match it to the request.
        Envelope::Error { id: actual, error } if has_expected_id || actual.is_none() => {
            let original = error.get_str("message");
            let sentences: Vec<&str> = [original.as_deref(), hint].into_iter().flatten().collect();
            let data = error.get("data").map(Node::raw_json);
            parse_message(rpc::build_error(id, rpc::get_error_code(error)?, &sentences.join(" "), data)).ok()
        }
        _ => None,
    }
}
