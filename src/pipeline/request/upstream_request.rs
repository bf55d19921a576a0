//! Builds the message and the headers that the upstream receives for a permitted request.

use http::{HeaderMap, HeaderValue};

use super::validate::ValidatedRequest;
use super::{Input, ParsedRequest};
use crate::pipeline::RequestContext;
use crate::protocol::headers::{
    IDEMPOTENCY_KEY, LAST_EVENT_ID, METHOD, NAME, PARAM_PREFIX, PROTOCOL_VERSION, REQUEST_ID, TRACEPARENT,
    encode_mcp_header,
};
use crate::protocol::json::{Edits, Node, quote_string};
use crate::protocol::mcp::{META_IDEMPOTENCY_KEY, Method};
use crate::protocol::rpc::canonicalize_id;
use crate::types::{Malformed, RequestError};
use crate::upstream::{Payload, SessionState, UpstreamAction, UpstreamRequest};

/// `idempotency_key` is the digest that the upstream receives. Returns `None` for a cancellation that names no request
/// of this caller.
pub fn build_upstream_request(
    context: &RequestContext,
    request: &ValidatedRequest,
    idempotency_key: Option<&str>,
) -> Result<Option<UpstreamRequest>, RequestError> {
    let call = request.call();
    let traceparent = context.record.traceparent();
    let action = match &call.input {
        Input::Message(message) => {
            let Some(edits) = build_edits(context, call, message.root(), &traceparent, idempotency_key) else {
                return Ok(None);
            };
            UpstreamAction::Post(Payload { method: call.method, body: edits.apply(message.bytes()) })
        }
        Input::Listen => UpstreamAction::Listen,
        Input::EndSession => UpstreamAction::EndSession,
    };
    let caller = Some(context.caller.clone());
    let mut upstream_request =
        UpstreamRequest::new(action, call.session_state.clone(), caller, context.memory_budget.clone());
    upstream_request.headers = build_headers(context, request, &traceparent, idempotency_key)?;
    Ok(Some(upstream_request))
}

fn build_edits(
    context: &RequestContext,
    call: &ParsedRequest,
    root: Node<'_>,
    traceparent: &str,
    idempotency_key: Option<&str>,
) -> Option<Edits> {
    let in_flight = &context.server.upstream.in_flight;
    let scope = context.to_session_scope(call.session_state.session());
    let mut edits = Edits::default();
    match (&call.pending, call.method) {
        (Some(pending), _) => {
            if let Some(alias) = &pending.alias {
                edits.set(root, &["id"], alias);
            }
            let traceparent = quote_string(traceparent);
            match idempotency_key {
                Some(key) => {
                    let members = [("traceparent", traceparent.as_str()), (META_IDEMPOTENCY_KEY, &quote_string(key))];
                    edits.set_members(root, &["params", "_meta"], &members);
                }
                None => edits.set(root, &["params", "_meta", "traceparent"], &traceparent),
            }
        }
        // A stateless client cancels by closing its connection, so this ID could only be another user's.
        (None, Some(Method::Cancelled)) if call.session_state == SessionState::Stateless => return None,
        (None, Some(Method::Cancelled)) => {
            let id = call.get_param("requestId")?;
            edits.replace(id, in_flight.resolve_cancelled_id(scope, canonicalize_id(id))?);
        }
        (None, Some(_)) => {}
        (None, None) => {
            if let Some(id) = root.get("id") {
                in_flight.complete_server_request(scope, &canonicalize_id(id));
            }
        }
    }
    Some(edits)
}

/// Of the caller's headers, only `MCP-Protocol-Version` and `Mcp-Param-*` are forwarded.
fn build_headers(
    context: &RequestContext,
    request: &ValidatedRequest,
    traceparent: &str,
    idempotency_key: Option<&str>,
) -> Result<HeaderMap, RequestError> {
    let call = request.call();
    let mut headers = HeaderMap::with_capacity(16);
    let own_headers = [
        (TRACEPARENT, Some(traceparent)),
        (IDEMPOTENCY_KEY, idempotency_key),
        (LAST_EVENT_ID, call.last_event_id.as_deref()),
        (REQUEST_ID, Some(context.record.id.as_str())),
    ];
    for (name, text) in own_headers {
        let Some(text) = text else { continue };
        let value = HeaderValue::try_from(text)
            .map_err(|_| Malformed::Message.to_error(format!("The value for {name} cannot be sent in a header.")))?;
        headers.insert(name, value);
    }
    if let Some(version) = call.headers.get(PROTOCOL_VERSION) {
        headers.insert(PROTOCOL_VERSION, version.clone());
    }
    if let Some(method) = call.method
        && !matches!(call.session_state, SessionState::Stateful(_))
    {
        add_mirrored_headers(request, method, &mut headers);
    }
    Ok(headers)
}

/// The values come from the rewritten body, in which aliases are resolved and sealed IDs are opened.
fn add_mirrored_headers(request: &ValidatedRequest, method: Method, headers: &mut HeaderMap) {
    let call = request.call();
    headers.insert(METHOD, HeaderValue::from_static(method.name()));
    if let Some(name) = method.name_parameter().and_then(|key| call.get_param(key)?.as_str()) {
        headers.insert(NAME, encode_mcp_header(&name));
    }
    if method != Method::CallTool {
        return;
    }
    for (name, value) in &call.headers {
        if name.as_str().starts_with(PARAM_PREFIX) {
            headers.append(name, value.clone());
        }
    }
    if let Some(tool) = request.tool() {
        tool.add_parameter_headers(call.get_param("arguments"), headers);
    }
}
