//! Seals the upstream's IDs to a user and a server.
//!
//! The upstream sees only callward's credentials, so it cannot keep one user's sessions, streams or tasks from another.
//! A sealed ID opens on any replica. The purpose strings and the order of the fields are part of the stored format.

use http::HeaderValue;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use super::Server;
use crate::crypto::sha256;
use crate::policy::TargetKind;
use crate::protocol::mcp::Method;
use crate::types::{Caller, ErrorType, Malformed, RequestError};

const CURSOR_PREFIX: &str = "callward.";
/// A shorter task ID may be sequential, and name another task in another session.
const MIN_UNIQUE_TASK_ID_BYTES: usize = 16;

/// The tool, resource or prompt that a request is for.
#[derive(Clone, PartialEq, Eq, Deserialize)]
pub struct Target {
    pub kind: TargetKind,
    pub name: String,
}

/// A request whose response is expected.
#[derive(Clone, Deserialize)]
pub struct PendingRequest {
    pub method: Method,
    /// The JSON text of the caller's ID.
    pub id: String,
    /// The JSON text of the ID that the upstream received, if it differs.
    pub alias: Option<String>,
}

/// The content of a sealed event ID: the upstream's ID, and the request that opened the stream.
#[derive(Deserialize)]
pub struct Resumption {
    pub event_id: String,
    pub pending: Option<PendingRequest>,
    pub target: Option<Target>,
}

impl Serialize for Target {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.kind, &self.name).serialize(serializer)
    }
}

impl Serialize for PendingRequest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.method, &self.id, &self.alias).serialize(serializer)
    }
}

impl Serialize for Resumption {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.event_id, &self.pending, &self.target).serialize(serializer)
    }
}

/// In every method, `session` is the upstream's own session ID.
pub struct IdSealer<'a> {
    server: &'a Server,
    caller: &'a Caller,
}

impl<'a> IdSealer<'a> {
    pub fn new(server: &'a Server, caller: &'a Caller) -> Self {
        Self { server, caller }
    }

    /// The result opens only with the same `purpose` and `scope`, for the same user and server.
    fn seal_bytes(&self, purpose: &str, scope: &[u8], value: &[u8]) -> String {
        let associated_data = [purpose.as_bytes(), self.server.name.as_bytes(), &self.caller.key, scope];
        self.server.services.sealer.seal_text(&associated_data, value)
    }

    fn open_bytes(&self, purpose: &str, scope: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let associated_data = [purpose.as_bytes(), self.server.name.as_bytes(), &self.caller.key, scope];
        self.server.services.sealer.open_text(&associated_data, sealed)
    }

    fn open_json<T: DeserializeOwned>(&self, purpose: &str, scope: &[u8], sealed: &[u8]) -> Option<T> {
        serde_json::from_slice(&self.open_bytes(purpose, scope, sealed)?).ok()
    }

    pub fn seal_session(&self, session: &HeaderValue) -> Result<HeaderValue, RequestError> {
        HeaderValue::try_from(self.seal_bytes("session", &[], session.as_bytes()))
            .map_err(|_| ErrorType::InternalError.to_error("The sealed session ID is not a valid header value."))
    }

    pub fn open_session(&self, sealed: &HeaderValue) -> Result<HeaderValue, RequestError> {
        if let Some(bytes) = self.open_bytes("session", &[], sealed.as_bytes())
            && let Ok(session) = HeaderValue::try_from(bytes)
        {
            return Ok(session);
        }
        let error = ErrorType::SessionNotFound.to_error("There is no such session. Send `initialize` again.");
        Err(error.with_reason("the session ID was not issued to this user for this server"))
    }

    pub fn seal_event(&self, session: Option<&HeaderValue>, resumption: &Resumption) -> String {
        self.seal_bytes("event", get_session_scope(session), json!(resumption).to_string().as_bytes())
    }

    pub fn open_event(&self, session: Option<&HeaderValue>, sealed: &HeaderValue) -> Result<Resumption, RequestError> {
        self.open_json("event", get_session_scope(session), sealed.as_bytes())
            .ok_or_else(|| Malformed::Message.to_error("The Last-Event-ID was not issued to you in this session."))
    }

    /// `target` is that of the call that created the task.
    pub fn seal_task(&self, session: Option<&HeaderValue>, task_id: &str, target: &Target) -> String {
        self.server.upstream.task_targets.insert(self.hash_task_id(session, task_id), target.clone());
        self.seal_bytes("task", get_task_scope(session, task_id), json!([task_id, target]).to_string().as_bytes())
    }

    /// Returns the upstream's task ID, and the target of the call that created the task.
    pub fn open_task(&self, session: Option<&HeaderValue>, sealed: &str) -> Result<(String, Target), RequestError> {
        let not_found = || Malformed::Params.to_error("The task ID was not issued to you.");
        let open_in = |scope| self.open_json::<(String, Target)>("task", scope, sealed.as_bytes());
        let (task_id, target) = open_in(get_session_scope(session)).or_else(|| open_in(&[])).ok_or_else(not_found)?;
        // After a restart, the server may have given this ID to a task of another call.
        let key = self.hash_task_id(session, &task_id);
        let latest_target =
            self.server.upstream.task_targets.get_or_insert_with(&key, || Ok::<_, RequestError>(target.clone()))?;
        if latest_target != target {
            return Err(not_found());
        }
        Ok((task_id, target))
    }

    /// Returns the target of the call that created this caller's task `task_id`, if this replica has seen it.
    pub fn get_task_target(&self, session: Option<&HeaderValue>, task_id: &str) -> Option<Target> {
        self.server.upstream.task_targets.get(&self.hash_task_id(session, task_id))
    }

    fn hash_task_id(&self, session: Option<&HeaderValue>, task_id: &str) -> [u8; 32] {
        sha256(&[&self.caller.key, get_task_scope(session, task_id), b"\n", task_id.as_bytes()].concat())
    }

    /// `fingerprint` identifies the request's target and arguments. `state` is JSON text.
    pub fn seal_request_state(&self, fingerprint: &[u8; 32], state: &[u8]) -> String {
        self.seal_bytes("state", fingerprint, state)
    }

    pub fn open_request_state(&self, fingerprint: &[u8; 32], sealed: &str) -> Result<Vec<u8>, RequestError> {
        self.open_bytes("state", fingerprint, sealed.as_bytes())
            .ok_or_else(|| Malformed::Params.to_error("The requestState was not issued to you for this call."))
    }

    /// `cursor` is the JSON text of a list's `nextCursor`.
    pub fn seal_cursor(&self, cursor: &[u8]) -> String {
        CURSOR_PREFIX.to_owned() + &self.seal_bytes("cursor", &[], cursor)
    }

    /// Returns `None` if `sealed` was not issued to this user. It may then be the upstream's own cursor.
    pub fn open_cursor(&self, sealed: &str) -> Option<Vec<u8>> {
        self.open_bytes("cursor", &[], sealed.strip_prefix(CURSOR_PREFIX)?.as_bytes())
    }

    /// `id` is the JSON text of the ID of a server's request, which no session binds to its user.
    pub fn seal_server_request_id(&self, id: &[u8]) -> String {
        self.seal_bytes("ask", &[], id)
    }

    pub fn open_server_request_id(&self, sealed: &str) -> Result<Vec<u8>, RequestError> {
        self.open_bytes("ask", &[], sealed.as_bytes()).ok_or_else(|| {
            Malformed::Message.to_error("The response's id is not that of a request that was sent to you.")
        })
    }
}

fn get_session_scope(session: Option<&HeaderValue>) -> &[u8] {
    session.map_or(&[], HeaderValue::as_bytes)
}

/// A short task ID is valid only in the session that created it.
fn get_task_scope<'a>(session: Option<&'a HeaderValue>, task_id: &str) -> &'a [u8] {
    if task_id.len() < MIN_UNIQUE_TASK_ID_BYTES { get_session_scope(session) } else { &[] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealed_values_keep_their_stored_form() {
        let stored = r#"["7",["tools/call","1","2"],["tool","get_customer"]]"#;
        let resumption: Resumption = serde_json::from_str(stored).unwrap();
        let pending = resumption.pending.as_ref().unwrap();
        assert_eq!((pending.id.as_str(), pending.alias.as_deref()), ("1", Some("2")));
        assert_eq!(json!(resumption).to_string(), stored);
    }
}
