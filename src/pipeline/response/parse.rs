//! Parses a message from the upstream, and rejects one that a client could parse differently.

use bytes::Bytes;
use http::StatusCode;

use super::RedactedMessage;
use super::execution_status::infer_execution_status;
use crate::pipeline::RequestContext;
use crate::pipeline::sealed_ids::PendingRequest;
use crate::protocol::json::{Document, Node, Type};
use crate::protocol::rpc::{Envelope, canonicalize_id, has_case_variant_key};
use crate::types::{Executed, RequestError};
use crate::upstream::{SessionState, upstream_error};

/// The keys of `result` or `params` that a stage reads.
const BODY_KEYS: &[&str] = &[
    "tools",
    "resources",
    "resourceTemplates",
    "prompts",
    "tasks",
    "task",
    "taskId",
    "uri",
    "result",
    "resultType",
    "structuredContent",
    "isError",
    "inputRequests",
    "requestState",
    "cacheScope",
    "_meta",
];

/// The upstream's response to the caller's request, before the output policy is applied.
pub struct UpstreamResponse {
    /// 200, or the 400, 404 or 405 that came with an error.
    pub status: StatusCode,
    pub message: Document,
    /// The protocol mode and session in which the upstream responded.
    pub session_state: SessionState,
    pub executed: Executed,
    /// True for an outcome in stored format 1, whose task IDs and `requestState` were sealed before it was stored.
    pub has_sealed_ids: bool,
}

impl UpstreamResponse {
    /// `message` must be a JSON-RPC result or error, which [`is_response_to`] checks.
    pub fn from_message(message: RedactedMessage, session_state: SessionState) -> Self {
        let message = message.into_document();
        let is_error = message.root().get_non_null("error").is_some();
        let executed = if is_error { Executed::Unknown } else { Executed::Yes };
        Self { status: StatusCode::OK, message, session_state, executed, has_sealed_ids: false }
    }

    /// The body of a 400, 404 or 405 need not be JSON-RPC. Returns `None` if a client could take `message` for a
    /// result or a request.
    pub fn from_error_body(
        status: StatusCode,
        message: RedactedMessage,
        session_state: SessionState,
        pending: Option<&PendingRequest>,
    ) -> Option<Self> {
        let message = message.into_document();
        let root = message.root();
        let has_key = |key| root.get_non_null(key).is_some() || has_case_variant_key(root, &[key]);
        if root.kind() != Type::Object || has_key("result") || has_key("method") {
            return None;
        }
        let has_request_id = root.get_non_null("id").is_some_and(|id| is_request_id(id, pending));
        let executed = infer_execution_status(status, root.get_non_null("error"), has_request_id);
        Some(Self { status, message, session_state, executed, has_sealed_ids: false })
    }

    pub fn result(&self) -> Option<Node<'_>> {
        self.message.root().get_non_null("result")
    }

    pub fn error(&self) -> Option<Node<'_>> {
        self.message.root().get_non_null("error")
    }

    /// Whether the result is `input_required`, so that the call continues in another round.
    pub fn requires_input(&self) -> bool {
        let result_type = self.result().and_then(|result| result.get("resultType"));
        result_type.is_some_and(|result_type| result_type.eq_str("input_required"))
    }
}

pub fn parse_message(context: &RequestContext, bytes: Bytes) -> Result<Document, RequestError> {
    Document::parse_with_max_depth(bytes, context.server.services.json_depth)
        .map_err(|error| upstream_error(Executed::Unknown, format!("the upstream's message has {error}")))
}

pub fn parse_envelope(message: &Document) -> Result<Envelope<'_>, RequestError> {
    let to_error = |cause: &str| upstream_error(Executed::Unknown, format!("the upstream's message {cause}"));
    let envelope = Envelope::parse(message.root()).map_err(|error| to_error(&error.to_string()))?;
    let body = match envelope {
        Envelope::Result { result, .. } => Some(result),
        _ => envelope.params(),
    };
    if body.is_some_and(|body| has_case_variant_key(body, BODY_KEYS)) {
        return Err(to_error("has a key that differs only by case from a protocol key"));
    }
    Ok(envelope)
}

/// Whether `envelope` is the response to `pending`. An error with no ID counts, since it can belong to no other.
pub fn is_response_to(envelope: Envelope<'_>, pending: Option<&PendingRequest>) -> bool {
    match envelope {
        Envelope::Result { id, .. } | Envelope::Error { id: Some(id), .. } => is_request_id(id, pending),
        Envelope::Error { id: None, .. } => pending.is_some(),
        Envelope::Request { .. } | Envelope::Notification { .. } => false,
    }
}

/// Whether `id` is the ID under which the upstream received `pending`.
fn is_request_id(id: Node<'_>, pending: Option<&PendingRequest>) -> bool {
    let Some(pending) = pending else { return false };
    let expected = pending.alias.as_ref().unwrap_or(&pending.id);
    id.raw() == expected.as_bytes() || canonicalize_id(id) == *expected
}

/// Whether `result` ends its call, unlike a task or an `input_required` result.
pub fn is_final_result(result: Node<'_>) -> bool {
    let is_task = result.get_path(&["task", "taskId"]).is_some() && result.get("content").is_none();
    !is_task && result.get("resultType").is_none_or(|result_type| result_type.eq_str("complete"))
}
