//! Checks what a response or a task's state asks of the client against the policy's `client_features`.

use super::{UpstreamResponse, is_final_result};
use crate::pipeline::RequestContext;
use crate::pipeline::request::ValidatedRequest;
use crate::policy::Action;
use crate::protocol::json::{Node, Type};
use crate::protocol::mcp::ClientFeature;
use crate::protocol::rpc::{self, has_case_variant_key};
use crate::types::{ErrorType, Executed, RequestError};
use crate::upstream::{SessionState, upstream_error};

/// Returns the output action for `response`.
///
/// A description of the server is masked, so that an example number hides no tool. A request for input is never
/// masked, since it would mislead the user: a finding blocks it.
pub fn check_client_features(
    context: &mut RequestContext,
    request: &ValidatedRequest,
    response: &UpstreamResponse,
) -> Result<Action, RequestError> {
    let mut requests_input = false;
    if let Some(result) = response.result() {
        if request.call().session_state == SessionState::ProxyOwned && !is_final_result(result) {
            return Err(upstream_error(
                Executed::Unknown,
                "the tool needs a client that speaks MCP to finish this call",
            ));
        }
        requests_input =
            check_input_requests(context, result).map_err(|error| error.with_executed(Executed::Unknown))?;
    } else if let Some(error) = response.error() {
        requests_input =
            check_url_elicitation(context, error).map_err(|error| error.with_executed(response.executed))?;
    }
    let action = match request.call().pending_method() {
        Some(method) if !method.is_descriptive() => request.rule().controls.action,
        _ => Action::Mask,
    };
    Ok(if requests_input && action == Action::Mask { Action::Block } else { action })
}

/// `body` is a result or a task's state. Returns whether it requests any input.
pub fn check_input_requests(context: &mut RequestContext, body: Node<'_>) -> Result<bool, RequestError> {
    let mut requests_input = false;
    for (key, value) in body.members() {
        if is_key(key, "error") {
            requests_input |= check_url_elicitation(context, value)?;
        }
    }
    let Some(requests) = body.get_non_null("inputRequests") else { return Ok(requests_input) };
    let malformed = || ErrorType::Forbidden.to_error("The server's `inputRequests` is malformed.");
    if requests.kind() != Type::Object {
        return Err(malformed());
    }
    for (_, request) in requests.members() {
        let Some(method) = request.get("method") else { return Err(malformed()) };
        if has_case_variant_key(request, &["method"]) {
            return Err(malformed());
        }
        context.check_policy(|evaluator| evaluator.check_server_request(method))?;
        requests_input = true;
    }
    Ok(requests_input)
}

/// Returns whether the JSON-RPC `error` is an elicitation: by its code, or by `data.elicitations`.
fn check_url_elicitation(context: &mut RequestContext, error: Node<'_>) -> Result<bool, RequestError> {
    let is_elicitation = error.members().any(|(key, value)| {
        if is_key(key, "code") {
            return value.to_text().parse() == Ok(f64::from(rpc::URL_ELICITATION_REQUIRED));
        }
        is_key(key, "data") && value.members().any(|(key, _)| is_key(key, "elicitations"))
    });
    if is_elicitation {
        context.check_policy(|evaluator| evaluator.check_client_feature(ClientFeature::Elicitation))?;
    }
    Ok(is_elicitation)
}

/// Some clients match keys case-insensitively.
fn is_key(key: Node<'_>, name: &str) -> bool {
    key.eq_str(name) || key.is_case_variant_of(name)
}
