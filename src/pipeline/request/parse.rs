//! Parses a request, and rejects one that another JSON parser could read differently.

use http::HeaderMap;
use serde_json::json;

use super::mcp_headers::{check_mirrored_headers, detect_protocol_mode, get_single_header};
use super::{Input, Request};
use crate::crypto::sha256;
use crate::pipeline::sealed_ids::{PendingRequest, Target};
use crate::pipeline::{RequestContext, RpcRequestInfo};
use crate::policy::TargetKind;
use crate::protocol::headers::{LAST_EVENT_ID, SESSION_ID, TRACEPARENT};
use crate::protocol::json::{Document, Edits, Node, Type};
use crate::protocol::mcp::{
    META_CAPABILITIES, META_IDEMPOTENCY_KEY, META_RELATED_TASK, META_VERSION, Method, ProtocolMode,
};
use crate::protocol::rpc::{Envelope, canonicalize_id, has_case_variant_key};
use crate::types::{ErrorType, Malformed, RequestError};
use crate::upstream::SessionState;

/// The keys of `params` that callward or a server acts on.
const PARAMS_KEYS: &[&str] = &[
    "name",
    "arguments",
    "_meta",
    "uri",
    "ref",
    "task",
    "taskId",
    "requestState",
    "inputResponses",
    "notifications",
    "requestId",
    "cursor",
];
/// The same for the objects in `params`.
const NESTED_KEYS: [(&str, &[&str]); 3] = [
    (
        "_meta",
        &[META_VERSION, META_CAPABILITIES, META_RELATED_TASK, META_IDEMPOTENCY_KEY, "traceparent", "progressToken"],
    ),
    ("ref", &["type", "name", "uri"]),
    ("notifications", &["resourceSubscriptions", "taskIds"]),
];

pub struct ParsedRequest {
    pub input: Input,
    pub headers: HeaderMap,
    pub session_state: SessionState,
    /// `None` unless the input is a JSON-RPC request or notification.
    pub method: Option<Method>,
    /// The request whose response is expected. On a resumed stream it is the request that opened the stream.
    pub pending: Option<PendingRequest>,
    pub target: Option<Target>,
    /// The upstream's own ID of the event after which a stream is resumed.
    pub last_event_id: Option<String>,
}

pub fn parse_request(context: &mut RequestContext, request: Request) -> Result<ParsedRequest, RequestError> {
    let Request { input, headers, is_mcp_client } = request;
    let session_state = if is_mcp_client { SessionState::Stateful(None) } else { SessionState::ProxyOwned };
    let mut call =
        ParsedRequest { input, headers, session_state, method: None, pending: None, target: None, last_event_id: None };
    match &call.input {
        Input::Message(_) => parse_message(context, &mut call)?,
        Input::Listen => context.record.set_method("GET"),
        Input::EndSession => context.record.set_method("DELETE"),
    }
    if let Some(traceparent) = get_traceparent(&call) {
        context.record.link_trace(traceparent);
    }
    // `initialize` creates a session, so the client's previous one is ignored.
    if let SessionState::Stateful(session) = &mut call.session_state
        && let Some(sealed) = get_single_header(&call.headers, &SESSION_ID)?
        && call.method != Some(Method::Initialize)
    {
        *session = Some(context.id_sealer().open_session(sealed)?);
    }
    if let (Input::Listen, Some(sealed)) = (&call.input, get_single_header(&call.headers, &LAST_EVENT_ID)?) {
        let resumption = context.id_sealer().open_event(call.session_state.session(), sealed)?;
        call.last_event_id = Some(resumption.event_id);
        call.pending = resumption.pending;
        call.target = resumption.target;
    }
    Ok(call)
}

fn get_traceparent(call: &ParsedRequest) -> Option<&[u8]> {
    match call.get_param("_meta").and_then(|meta| meta.get("traceparent")?.raw_string_contents()) {
        Some(traceparent) => Some(traceparent),
        None => Some(call.headers.get(TRACEPARENT)?.as_bytes()),
    }
}

/// The record and `context.rpc_request` are filled in before any check, so that an error names its request.
fn parse_message(context: &mut RequestContext, call: &mut ParsedRequest) -> Result<(), RequestError> {
    let Input::Message(document) = &call.input else { return Ok(()) };
    let envelope = Envelope::parse(document.root())
        .map_err(|error| Malformed::Message.to_error(format!("The message {error}.")))?;
    let (method_name, id) = match envelope {
        Envelope::Request { id, method, .. } => (method.as_str(), Some(canonicalize_id(id))),
        Envelope::Notification { method, .. } => (method.as_str(), None),
        Envelope::Result { .. } | Envelope::Error { .. } => (None, None),
    };
    let method = method_name.as_deref().and_then(Method::from_name);
    let params = envelope.params();
    match (method, &method_name) {
        (Some(method), _) => context.record.set_method(method.name()),
        (None, Some(name)) => context.record.set_unknown_method(name),
        (None, None) => context.record.set_method("response"),
    }
    let is_mcp_client = call.session_state != SessionState::ProxyOwned;
    let mode = if is_mcp_client { detect_protocol_mode(&call.headers, params) } else { ProtocolMode::Stateful };
    context.rpc_request = RpcRequestInfo {
        id: id.clone(),
        is_tool_call: method == Some(Method::CallTool),
        is_stateless: mode == ProtocolMode::Stateless,
    };
    let target = parse_target(method, params);
    if let Some(target) = &target {
        context.record.set_target(target.kind, &target.name);
    }

    check_unambiguous(document, params)?;
    if is_mcp_client {
        check_mirrored_headers(&call.headers, mode, envelope)?;
    }
    if method_name.is_some() {
        check_method(method, mode, id.is_some(), target.is_some())?;
    } else if mode == ProtocolMode::Stateless {
        return Err(Malformed::Message.to_error("A client sends no responses in this revision."));
    }
    if mode == ProtocolMode::Stateless {
        call.session_state = SessionState::Stateless;
    }
    if let (Some(method), Some(id)) = (method, id) {
        call.pending = Some(PendingRequest { method, id, alias: None });
    }
    call.method = method;
    call.target = target;
    Ok(())
}

/// `method` is `None` if its name is unknown.
fn check_method(
    method: Option<Method>,
    mode: ProtocolMode,
    has_id: bool,
    has_target: bool,
) -> Result<(), RequestError> {
    use Method::{CallTool, Complete, GetPrompt, ReadResource, Subscribe, Unsubscribe};
    let Some(method) = method.filter(|method| method.exists_in(mode)) else {
        return Err(ErrorType::MethodNotFound.to_error("There is no such method."));
    };
    if method.is_notification() == has_id {
        return Err(Malformed::Message.to_error("A request needs an id, and a notification must have none."));
    }
    if !has_target && matches!(method, CallTool | GetPrompt | ReadResource | Subscribe | Unsubscribe | Complete) {
        return Err(Malformed::Params.to_error("The request does not name its tool, resource or prompt."));
    }
    Ok(())
}

fn parse_target(method: Option<Method>, params: Option<Node<'_>>) -> Option<Target> {
    let params = params?;
    let (kind, owner) = match method? {
        Method::CallTool => (TargetKind::Tool, params),
        Method::GetPrompt => (TargetKind::Prompt, params),
        Method::ReadResource | Method::Subscribe | Method::Unsubscribe => (TargetKind::Resource, params),
        Method::Complete => {
            let reference = params.get("ref")?;
            // A server could read a reference with both keys as either kind.
            if reference.get("name").is_some() && reference.get("uri").is_some() {
                return None;
            }
            match &*reference.get_str("type")? {
                "ref/prompt" => (TargetKind::Prompt, reference),
                "ref/resource" => (TargetKind::Resource, reference),
                _ => return None,
            }
        }
        _ => return None,
    };
    let name = owner.get_str(if kind == TargetKind::Resource { "uri" } else { "name" })?;
    Some(Target { kind, name: name.into_owned() })
}

fn check_unambiguous(document: &Document, params: Option<Node<'_>>) -> Result<(), RequestError> {
    if document.has_lone_surrogate() {
        return Err(
            Malformed::Json.to_error("The message has half of a surrogate pair, which parsers read differently.")
        );
    }
    let Some(params) = params else { return Ok(()) };
    let has_nested_variant =
        NESTED_KEYS.iter().any(|(key, keys)| params.get(key).is_some_and(|object| has_case_variant_key(object, keys)));
    if has_nested_variant || has_case_variant_key(params, PARAMS_KEYS) {
        return Err(Malformed::Message.to_error("The message has a key that differs only by case from a protocol key."));
    }
    for key in ["arguments", "_meta", "inputResponses"] {
        if params.get_non_null(key).is_some_and(|value| value.kind() != Type::Object) {
            return Err(Malformed::Params.to_error(format!("`{key}` must be an object.")));
        }
    }
    Ok(())
}

impl ParsedRequest {
    pub fn root(&self) -> Option<Node<'_>> {
        match &self.input {
            Input::Message(document) => Some(document.root()),
            Input::Listen | Input::EndSession => None,
        }
    }

    pub fn params(&self) -> Option<Node<'_>> {
        self.root()?.get("params")
    }

    /// Returns `None` if the parameter `key` is missing or null.
    pub fn get_param(&self, key: &str) -> Option<Node<'_>> {
        self.params()?.get_non_null(key)
    }

    /// The method of the request whose response is expected.
    pub fn pending_method(&self) -> Option<Method> {
        Some(self.pending.as_ref()?.method)
    }

    /// Whether the request calls a tool, reads a resource or gets a prompt.
    pub fn is_invocation(&self) -> bool {
        matches!(self.method, Some(Method::CallTool | Method::ReadResource | Method::GetPrompt))
    }

    /// Whether this is a later round of a multi round-trip call.
    pub fn is_continuation(&self) -> bool {
        self.get_param("requestState").is_some() || self.get_param("inputResponses").is_some()
    }

    /// A digest of the target and the arguments that ignores key order, white space and escapes. It is stored.
    pub fn fingerprint(&self) -> [u8; 32] {
        let mut canonical = json!(self.target).to_string().into_bytes();
        match self.get_param("arguments") {
            Some(arguments) => arguments.write_canonical(&mut canonical),
            None => canonical.extend_from_slice(b"{}"),
        }
        sha256(&canonical)
    }

    /// Applies `edits` to the message, so that later stages and the upstream read the same bytes.
    pub fn apply_edits(&mut self, context: &RequestContext, edits: Edits) -> Result<(), RequestError> {
        if let Input::Message(document) = &mut self.input
            && !edits.is_empty()
        {
            *document =
                Document::parse_with_max_depth(edits.apply(document.bytes()), context.server.services.json_depth)
                    .map_err(|error| {
                        Malformed::Params.to_error(format!("After rewriting, the request has {error}."))
                    })?;
        }
        Ok(())
    }
}
