//! Validates a tool's result against its output schema, both as the upstream sent it and as the caller would get it.

use super::scan::ScanOutput;
use super::{UpstreamResponse, is_final_result};
use crate::catalog::Schema;
use crate::pipeline::RequestContext;
use crate::pipeline::request::ValidatedRequest;
use crate::protocol::json::{Document, Node, Type};
use crate::protocol::mcp::{Method, ProtocolMode};
use crate::types::{Check, ErrorType, Executed, RequestError};

/// The outcome for the unmasked result. It is enforced after the scan, since its error could quote a sensitive key.
#[must_use]
pub struct Validation {
    outcome: Result<(), RequestError>,
    protocol_mode: ProtocolMode,
}

pub fn validate_output(request: &ValidatedRequest, response: &UpstreamResponse) -> Validation {
    let protocol_mode = response.session_state.protocol_mode();
    Validation { outcome: validate_message(request, &response.message, protocol_mode), protocol_mode }
}

/// Enforces `unmasked`, and validates `scanned` too if it was masked.
pub fn validate_masked_output(
    context: &mut RequestContext,
    request: &ValidatedRequest,
    scanned: &ScanOutput,
    unmasked: Validation,
) -> Result<(), RequestError> {
    let outcome = match scanned.masked_document() {
        None => unmasked.outcome,
        Some(masked) => match (validate_message(request, masked, unmasked.protocol_mode), unmasked.outcome) {
            (Ok(()), Ok(())) => Ok(()),
            (Ok(()), Err(_)) => Err(to_validation_error("A value that would be masked is invalid.")),
            (Err(error), Err(_)) => Err(error),
            (Err(error), Ok(())) => {
                let message =
                    "The result was withheld: it holds sensitive data, and masking that would break its schema.";
                let withheld = ErrorType::OutputSanitizationFailed.to_error(message).with_executed(Executed::Yes);
                return Err(withheld.with_reason(format!("once masked: {error}")));
            }
        },
    };
    let check = if context.server.policy.is_monitored(Check::Output) { Check::Output } else { Check::Schema };
    context.check_policy(|evaluator| evaluator.enforce_check(check, outcome))
}

fn validate_message(
    request: &ValidatedRequest,
    message: &Document,
    protocol_mode: ProtocolMode,
) -> Result<(), RequestError> {
    let Some(schema) = request.tool().and_then(|tool| tool.output.as_ref()) else { return Ok(()) };
    let result = match request.call().pending_method() {
        Some(Method::CallTool | Method::TaskResult) => message.root().get("result"),
        Some(Method::GetTask) => message.root().get("result").and_then(|task| task.get_non_null("result")),
        _ => None,
    };
    match result {
        // `"result": null` beside an error is no result.
        Some(_) if message.root().get_non_null("error").is_some() => Ok(()),
        Some(result) if is_final_result(result) && !is_tool_error(result) => {
            validate_result(schema, result, protocol_mode)
        }
        _ => Ok(()),
    }
}

pub fn is_tool_error(result: Node<'_>) -> bool {
    result.get("isError").and_then(Node::as_bool) == Some(true)
}

fn validate_result(schema: &Schema, result: Node<'_>, protocol_mode: ProtocolMode) -> Result<(), RequestError> {
    let Some(content) = result.get("structuredContent") else {
        return Err(to_validation_error("It has no structured content."));
    };
    let Err(violation) = schema.validate(content) else { return Ok(()) };
    // Legacy revisions allow only an object here, so SDKs wrap any other value as `{"result": value}`.
    if protocol_mode == ProtocolMode::Stateful
        && let Some(wrapped) = content.get("result")
        && wrapped.kind() != Type::Object
        && content.members().count() == 1
        && schema.validate(wrapped).is_ok()
    {
        return Ok(());
    }
    let mut error = to_validation_error(&violation.message);
    error.details = violation.details.clone();
    Err(error)
}

fn to_validation_error(cause: &str) -> RequestError {
    let message = format!("The result was withheld, since it breaks the tool's output schema. {cause}");
    ErrorType::OutputValidationFailed.to_error(message).with_executed(Executed::Yes)
}
