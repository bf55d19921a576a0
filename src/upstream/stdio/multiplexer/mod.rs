//! Maps each message from a process to its caller. A message that cannot be attributed to one user is dropped.
//!
//! Many callers share a process, so each request gets a unique *wire ID*: a number that replaces the caller's
//! request ID and progress token. This module does no I/O.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use memchr::memmem;
use tokio::sync::mpsc;

use super::CallerMessage;
use super::session::Session;
use crate::net::MemoryBudget;
use crate::protocol::handshake;
use crate::protocol::json::{Document, Edits, Node};
use crate::protocol::mcp::{META_SUBSCRIPTION, Method};
use crate::protocol::rpc::{self, Envelope, canonicalize_id};
use crate::types::{Executed, RequestError};
use crate::upstream::upstream_error;

/// The capacity of the list of abandoned requests, and of the list of the server's pending requests.
const HISTORY_CAPACITY: usize = 1024;
const FIRST_WIRE_ID: u64 = 1;
/// The number of leading bytes of an invalid line that are searched for the keys of a response.
const RESPONSE_PREFIX_BYTES: usize = 64;

/// A message for a caller, with the caller's own IDs restored.
pub struct RoutedMessage {
    pub bytes: Bytes,
    /// Whether this is the response, which is the last message for its request.
    pub is_response: bool,
}

pub type Delivery = Result<RoutedMessage, RequestError>;

/// What the reader of a process must do with one line, after it has released the multiplexer's lock.
pub enum Action {
    /// The message was queued for a session, or dropped.
    Nothing,
    /// Send `delivery` to the caller of the request `wire_id`.
    Deliver { wire_id: u64, sender: mpsc::Sender<Delivery>, memory_budget: MemoryBudget, delivery: Delivery },
    /// Write this response to the process.
    Respond(Bytes),
}

/// A request to which the process has not responded.
pub struct PendingRequest {
    /// The caller's request ID, as JSON text.
    pub caller_id: String,
    /// The caller's progress token, as JSON text.
    pub progress_token: Option<String>,
    pub session: Option<Arc<Session>>,
    pub sender: mpsc::Sender<Delivery>,
    pub memory_budget: MemoryBudget,
}

impl PendingRequest {
    fn is_in_session(&self, session: &Session) -> bool {
        self.session.as_ref().is_some_and(|own_session| own_session.id == session.id)
    }

    fn build_delivery(&self, wire_id: u64, delivery: Delivery) -> Action {
        Action::Deliver { wire_id, sender: self.sender.clone(), memory_budget: self.memory_budget.clone(), delivery }
    }
}

/// A request whose caller has disconnected, but can still send `notifications/cancelled`.
struct AbandonedRequest {
    session_id: String,
    caller_id: String,
    wire_id: u64,
}

/// A request from the server, and the only session that may respond to it.
#[derive(PartialEq)]
struct ServerRequest {
    id: String,
    session_id: String,
}

/// The field by which a message from the process refers to a request.
#[derive(Clone, Copy, PartialEq)]
enum Reference {
    ResponseId,
    SubscriptionId,
    ProgressToken,
}

pub struct Multiplexer {
    is_shared: bool,
    is_closed: bool,
    next_wire_id: u64,
    /// When a request last started or ended.
    last_used: Instant,
    pending: BTreeMap<u64, PendingRequest>,
    abandoned: VecDeque<AbandonedRequest>,
    server_requests: VecDeque<ServerRequest>,
    sessions: HashMap<String, Arc<Session>>,
}

impl Multiplexer {
    pub fn new(is_shared: bool, now: Instant) -> Self {
        Self {
            is_shared,
            is_closed: false,
            next_wire_id: FIRST_WIRE_ID,
            last_used: now,
            pending: BTreeMap::new(),
            abandoned: VecDeque::new(),
            server_requests: VecDeque::new(),
            sessions: HashMap::new(),
        }
    }

    pub fn last_used(&self) -> Instant {
        self.last_used
    }

    /// Whether a request is pending. callward's own subscription in the stateless revision does not count.
    pub fn is_busy(&self) -> bool {
        self.pending.values().any(|request| request.memory_budget.has_caller() || request.session.is_some())
    }

    /// Whether the first request to the process is still pending.
    pub fn is_starting(&self) -> bool {
        self.pending.contains_key(&FIRST_WIRE_ID)
    }

    pub fn has_pending_request(&self, session: &Session) -> bool {
        self.pending.values().any(|request| request.is_in_session(session))
    }

    pub fn has_sessions(&self) -> bool {
        !self.sessions.is_empty()
    }

    pub fn add_session(&mut self, session: Arc<Session>) {
        self.sessions.insert(session.id.clone(), session);
    }

    pub fn remove_session(&mut self, session: &Session) {
        self.sessions.remove(&session.id);
    }

    /// Returns the wire ID for `request`, or `None` if the process has ended.
    pub fn register_request(&mut self, request: PendingRequest, now: Instant) -> Option<u64> {
        if self.is_closed {
            return None;
        }
        let wire_id = self.next_wire_id;
        self.next_wire_id += 1;
        self.last_used = now;
        self.pending.insert(wire_id, request);
        Some(wire_id)
    }

    /// Returns true if the request was still pending.
    pub fn remove_request(&mut self, wire_id: u64, now: Instant) -> bool {
        self.last_used = now;
        self.pending.remove(&wire_id).is_some()
    }

    /// Removes a request whose caller has disconnected, and keeps its IDs for a later cancellation.
    pub fn abandon_request(&mut self, wire_id: u64) {
        if let Some(PendingRequest { caller_id, session: Some(session), .. }) = self.pending.remove(&wire_id) {
            push_bounded(&mut self.abandoned, AbandonedRequest { session_id: session.id.clone(), caller_id, wire_id });
        }
    }

    /// Ends all pending requests and sessions, and refuses new requests.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.pending.clear();
        for (_, session) in self.sessions.drain() {
            session.close();
        }
    }

    /// Records a subscription change of `session`. Returns true if `request` must not be forwarded, because it would
    /// change process state on which other sessions depend.
    pub fn intercept_request(&self, request: &CallerMessage, session: &Session) -> bool {
        let get_uri = || request.find_param(&["uri"]).and_then(Node::as_str);
        match request.method {
            Some(Method::Subscribe) if let Some(uri) = get_uri() => {
                session.add_subscription(&uri);
                false
            }
            Some(Method::Unsubscribe) if let Some(uri) = get_uri() => {
                session.remove_subscription(&uri);
                self.sessions.values().any(|other| other.has_subscription(&uri))
            }
            Some(Method::SetLogLevel) => self.is_shared,
            _ => false,
        }
    }

    /// Returns a caller's notification or response as the process should receive it, or `None` to drop it.
    pub fn translate_one_way(&mut self, message: &CallerMessage, session: &Session) -> Option<Bytes> {
        let bytes = message.document.bytes();
        match message.method {
            Some(Method::Initialized) if session.replaces_roots && !self.is_shared => {
                Some(rpc::build_notification(Method::RootsChanged.name(), "{}"))
            }
            // callward sent this notification itself, directly after `initialize`.
            Some(Method::Initialized) => None,
            Some(Method::Cancelled) => {
                let caller_id = message.find_param(&["requestId"])?;
                let mut edits = Edits::default();
                edits.replace(caller_id, self.find_wire_id(&canonicalize_id(caller_id), session)?.to_string());
                Some(edits.apply(bytes))
            }
            Some(_) if self.is_shared => None,
            Some(_) => Some(bytes.clone()),
            None => {
                let id = canonicalize_id(message.document.root().get("id")?);
                let expected = ServerRequest { id, session_id: session.id.clone() };
                let index = self.server_requests.iter().position(|request| *request == expected)?;
                self.server_requests.remove(index);
                Some(bytes.clone())
            }
        }
    }

    /// Returns the wire ID of the pending or abandoned request `caller_id` of `session`.
    fn find_wire_id(&self, caller_id: &str, session: &Session) -> Option<u64> {
        for (wire_id, request) in &self.pending {
            if request.caller_id == caller_id && request.is_in_session(session) {
                return Some(*wire_id);
            }
        }
        for request in self.abandoned.iter().rev() {
            if request.caller_id == caller_id && request.session_id == session.id {
                return Some(request.wire_id);
            }
        }
        None
    }

    /// Routes `message` from the process. `envelope` is its parsed form.
    pub fn route_message(&mut self, message: &Document, envelope: Envelope<'_>, now: Instant) -> Action {
        match envelope {
            Envelope::Result { id, .. } | Envelope::Error { id: Some(id), .. } => {
                let action = self.route_by_reference(message, id, Reference::ResponseId);
                if let Some(wire_id) = parse_wire_id(id) {
                    self.remove_request(wire_id, now);
                }
                action
            }
            Envelope::Error { id: None, .. } => Action::Nothing,
            Envelope::Request { id, method, .. } => self.route_server_request(message, id, method),
            Envelope::Notification { method, params } => self.route_notification(message, method, params),
        }
    }

    /// Forwards a server's request to a session of the process's user. callward itself responds to `ping`, and to a
    /// request that no session can receive.
    fn route_server_request(&mut self, message: &Document, id: Node<'_>, method: Node<'_>) -> Action {
        if !method.eq_str("ping")
            && let Some((Some(session_id), action)) = self.route_unsolicited_message(message)
        {
            push_bounded(&mut self.server_requests, ServerRequest { id: canonicalize_id(id), session_id });
            return action;
        }
        Action::Respond(handshake::build_decline_response(id, method))
    }

    fn route_notification(&self, message: &Document, method: Node<'_>, params: Option<Node<'_>>) -> Action {
        let find_param = |path: &[&str]| params?.get_path(path);
        if let Some(subscription_id) = find_param(&["_meta", META_SUBSCRIPTION]) {
            return self.route_by_reference(message, subscription_id, Reference::SubscriptionId);
        }
        if method.eq_str("notifications/progress") {
            let Some(token) = find_param(&["progressToken"]) else { return Action::Nothing };
            return self.route_by_reference(message, token, Reference::ProgressToken);
        }

        let Some(method) = method.as_str() else { return Action::Nothing };
        let uri = find_param(&["uri"]).and_then(Node::as_str);
        // The response pipeline passes a task's status only to the owner of that task.
        let is_broadcast = method.ends_with("/list_changed") || method == "notifications/tasks/status";
        let updated_uri = if method == "notifications/resources/updated" { uri.as_deref() } else { None };
        let mut has_recipient = false;
        for session in self.sessions.values() {
            if is_broadcast || updated_uri.is_some_and(|uri| session.matches_update(uri)) {
                session.enqueue_message(message.bytes());
                has_recipient = true;
            }
        }
        // A notification about a resource goes only to its subscribers.
        if has_recipient || uri.is_some_and(|uri| !uri.is_empty()) {
            return Action::Nothing;
        }
        match self.route_unsolicited_message(message) {
            Some((_, action)) => action,
            None => Action::Nothing,
        }
    }

    /// Routes `message` to the request whose wire ID is in `field`, and restores the caller's value in `field`.
    fn route_by_reference(&self, message: &Document, field: Node<'_>, reference: Reference) -> Action {
        let Some(wire_id) = parse_wire_id(field) else { return Action::Nothing };
        let Some(request) = self.pending.get(&wire_id) else { return Action::Nothing };
        let caller_value = match reference {
            Reference::ResponseId | Reference::SubscriptionId => Some(&request.caller_id),
            Reference::ProgressToken => request.progress_token.as_ref(),
        };
        let mut edits = Edits::default();
        if let Some(caller_value) = caller_value {
            edits.replace(field, caller_value.as_str());
        }
        let is_response = reference == Reference::ResponseId;
        request.build_delivery(wire_id, Ok(RoutedMessage { bytes: edits.apply(message.bytes()), is_response }))
    }

    /// Routes a message that refers to no request: to the newest pending request, or else to the most recently used
    /// session, preferring one with a listener. Returns the recipient's session ID with the action. Returns `None` if
    /// there is no recipient, which is always so for a shared process.
    fn route_unsolicited_message(&self, message: &Document) -> Option<(Option<String>, Action)> {
        if self.is_shared {
            return None;
        }
        if let Some((wire_id, request)) = self.pending.last_key_value() {
            let session_id = request.session.as_ref().map(|session| session.id.clone());
            let message = RoutedMessage { bytes: message.bytes().clone(), is_response: false };
            return Some((session_id, request.build_delivery(*wire_id, Ok(message))));
        }
        let session =
            self.sessions.values().max_by_key(|session| (session.has_listener(), *session.last_used.lock()))?;
        if session.enqueue_message(message.bytes()) { Some((Some(session.id.clone()), Action::Nothing)) } else { None }
    }

    /// Handles an invalid `line`. If it starts like a response and exactly one request is pending, that request
    /// fails. `error` completes the sentence "The upstream's message …".
    pub fn fail_pending_request(&self, line: &[u8], error: impl Display) -> Action {
        match self.pending.first_key_value() {
            Some((wire_id, request)) if self.pending.len() == 1 && starts_like_response(line) => {
                let refusal = upstream_error(Executed::Unknown, format!("the upstream's message {error}"));
                request.build_delivery(*wire_id, Err(refusal))
            }
            _ => Action::Nothing,
        }
    }
}

/// Accepts a string too, because some servers return a numeric ID as a string.
fn parse_wire_id(field: Node<'_>) -> Option<u64> {
    field.raw_json().trim_matches('"').parse().ok()
}

fn starts_like_response(line: &[u8]) -> bool {
    let prefix = line.get(..RESPONSE_PREFIX_BYTES).unwrap_or(line);
    line.starts_with(b"{")
        && (memmem::find(prefix, b"\"jsonrpc\"").is_some() || memmem::find(prefix, b"\"result\"").is_some())
}

/// Appends `item`, and evicts the oldest item if `history` is full.
fn push_bounded<T>(history: &mut VecDeque<T>, item: T) {
    if history.len() == HISTORY_CAPACITY {
        history.pop_front();
    }
    history.push_back(item);
}
