//! The last stage: writes the audit record, and only then releases the response.

use bytes::Bytes;

use super::UpstreamResponse;
use super::scan::ScanOutput;
use super::validate::is_tool_error;
use crate::pipeline::RequestContext;
use crate::pipeline::request::ValidatedRequest;
use crate::protocol::mcp::{META_ERROR, Method};
use crate::protocol::rpc;
use crate::types::{ErrorType, Executed, RequestError};

/// A response that has passed every stage, and whose record is written. Only `audit_response` constructs one.
pub struct FilteredResponse {
    body: Bytes,
    executed: Executed,
    is_masked: bool,
}

impl FilteredResponse {
    pub fn executed(&self) -> Executed {
        self.executed
    }

    pub fn is_masked(&self) -> bool {
        self.is_masked
    }

    pub fn into_body(self) -> Bytes {
        self.body
    }
}

/// Adds to the record the error that the upstream itself reported in `response`, if any.
pub fn record_upstream_error(context: &mut RequestContext, request: &ValidatedRequest, response: &UpstreamResponse) {
    let error_code = match (response.error(), response.result()) {
        (Some(error), _) => rpc::get_error_code(error).map(|code| code.to_string()),
        (None, Some(result)) if is_tool_error(result) => {
            result.get_path(&["_meta", META_ERROR]).and_then(|error| error.get_str("code")).map(String::from)
        }
        _ if response.status.is_success() => return,
        _ => None,
    };
    let is_tool_response = matches!(request.call().pending_method(), Some(Method::CallTool | Method::TaskResult));
    if is_tool_response && response.status.is_success() {
        context.record.set_error(ErrorType::ToolExecutionFailed);
    } else {
        context.record.set_error(ErrorType::UpstreamError);
    }
    context.record.error_code = error_code;
}

pub async fn audit_response(
    context: &mut RequestContext,
    scanned: ScanOutput,
    executed: Executed,
) -> Result<FilteredResponse, RequestError> {
    let body = scanned.into_message().into_bytes();
    if context.rpc_request.is_tool_call {
        context.record.executed = Some(executed);
    }
    context.record.write_outcome().await?;
    Ok(FilteredResponse { body, executed, is_masked: context.record.is_masked() })
}
