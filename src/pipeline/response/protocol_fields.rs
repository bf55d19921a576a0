//! Sets the protocol fields that callward owns, and exempts from the scan those that cannot hold a finding.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::edits::MessageEdits;
use super::icons::exempt_icons;
use super::{UpstreamResponse, is_response_to};
use crate::pipeline::request::{ParsedRequest, ValidatedRequest};
use crate::protocol::json::Node;
use crate::protocol::mcp::{META_REFUSAL, META_SUBSCRIPTION, Method};
use crate::protocol::rpc::{self, Envelope};
use crate::types::Executed;

/// A protocol revision: a date from the year of the first one.
static REVISION: LazyLock<Result<Regex, regex::Error>> =
    LazyLock::new(|| Regex::new(r"\A20(2[4-9]|3[0-9])-[01][0-9]-[0-3][0-9]\z"));
/// An RFC 3339 timestamp in the same years.
static TIMESTAMP: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    Regex::new(r"\A20[23][0-9]-[01][0-9]-[0-3][0-9]T([0-9]{2}:){2}[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][0-9]{2}:[0-9]{2})?\z")
});

pub fn prepare_protocol_fields(request: &ValidatedRequest, response: &UpstreamResponse) -> MessageEdits {
    let call = request.call();
    let mut edits = MessageEdits::default();
    exempt_jsonrpc_version(response.message.root(), &mut edits);
    restore_request_id(call, response.message.root(), &mut edits);
    if let Some(error) = response.error()
        && rpc::get_error_code(error) == Some(rpc::UNSUPPORTED_VERSION)
    {
        exempt_matching(error.get_path(&["data", "supported"]), &REVISION, &mut edits);
        exempt_matching(error.get_path(&["data", "requested"]), &REVISION, &mut edits);
    }
    // A client resends a call if `data.executed` is "no", which only callward may state.
    if let Some(data) = response.error().and_then(|error| error.get("data"))
        && data.get("executed").is_some_and(|executed| executed.eq_str(Executed::No.name()))
    {
        edits.edits.retain_members(data, |key| !key.eq_str("executed"));
    }
    let Some(result) = response.result() else { return edits };

    // Clients trust this key as callward's own statement of whether the tool ran.
    if let Some(meta) = result.get("_meta") {
        edits.edits.retain_members(meta, |key| !key.eq_str(META_REFUSAL));
    }
    // A result depends on its caller, so no cache may serve it to another.
    if let Some(scope) = result.get("cacheScope")
        && !scope.eq_str("private")
    {
        edits.replace_value(scope, r#""private""#);
    }
    match call.pending_method() {
        Some(Method::Initialize) => exempt_matching(result.get("protocolVersion"), &REVISION, &mut edits),
        Some(Method::Discover) => exempt_matching(result.get("supportedVersions"), &REVISION, &mut edits),
        Some(Method::ReadResource) => {
            for content in result.get("contents").into_iter().flat_map(Node::elements) {
                exempt_echo(content.get("uri"), call.get_param("uri").map(Node::raw), &mut edits);
            }
        }
        _ => {}
    }
    exempt_task_timestamps(result, &mut edits);
    exempt_icons(call.pending_method(), result, &mut edits);
    edits
}

/// The same for a notification or a server's request, whose envelope is `root`.
pub fn prepare_server_message_fields(call: &ParsedRequest, root: Node<'_>) -> MessageEdits {
    let mut edits = MessageEdits::default();
    exempt_jsonrpc_version(root, &mut edits);
    let Some(params) = root.get("params") else { return edits };
    let progress_token = call.get_param("_meta").and_then(|meta| meta.get("progressToken"));
    exempt_echo(params.get("progressToken"), progress_token.map(Node::raw), &mut edits);
    let request_id = call.pending.as_ref().map(|pending| pending.id.as_bytes());
    exempt_echo(params.get_path(&["_meta", META_SUBSCRIPTION]), request_id, &mut edits);
    exempt_task_timestamps(params, &mut edits);
    exempt_icons(None, params, &mut edits);
    edits
}

/// Gives the response the caller's request ID, if the upstream received an alias or sent none.
fn restore_request_id(call: &ParsedRequest, root: Node<'_>, edits: &mut MessageEdits) {
    let Some(pending) = &call.pending else { return };
    let Ok(envelope) = Envelope::parse(root) else { return };
    if !is_response_to(envelope, Some(pending)) {
        return;
    }
    match envelope.id() {
        Some(id) if pending.alias.is_some() => edits.replace_value(id, pending.id.as_str()),
        Some(id) => edits.exempt_value(id),
        None => edits.edits.set(root, &["id"], &pending.id),
    }
}

fn exempt_jsonrpc_version(root: Node<'_>, edits: &mut MessageEdits) {
    exempt_echo(root.get("jsonrpc"), Some(br#""2.0""#), edits);
}

/// Exempts `value` if its JSON text is `known`, which the caller has already.
fn exempt_echo(value: Option<Node<'_>>, known: Option<&[u8]>, edits: &mut MessageEdits) {
    if let Some(value) = value
        && Some(value.raw()) == known
    {
        edits.exempt_value(value);
    }
}

/// `body` is a task's state, or has one under `task`, or several under `tasks`.
fn exempt_task_timestamps(body: Node<'_>, edits: &mut MessageEdits) {
    let listed = body.get("tasks").into_iter().flat_map(Node::elements);
    for task in listed.chain(body.get("task")).chain([body]) {
        if task.get("taskId").is_some() {
            exempt_matching(task.get("createdAt"), &TIMESTAMP, edits);
            exempt_matching(task.get("lastUpdatedAt"), &TIMESTAMP, edits);
        }
    }
}

/// Exempts the string `value`, or each string in the array `value`, if it matches `pattern`.
fn exempt_matching(value: Option<Node<'_>>, pattern: &Result<Regex, regex::Error>, edits: &mut MessageEdits) {
    let (Some(value), Ok(pattern)) = (value, pattern) else { return };
    for candidate in value.elements().chain([value]) {
        if candidate.raw_string_contents().is_some_and(|text| pattern.is_match(text)) {
            edits.exempt_value(candidate);
        }
    }
}
