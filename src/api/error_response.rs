//! Renders an error as an HTTP response, in the style of the API that was called.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::virtual_server::{ScopeRefusal, VirtualServer};
use crate::pipeline::ErrorResponse;
use crate::protocol::headers::JSON;
use crate::protocol::mcp::META_REFUSAL;
use crate::protocol::rpc;
use crate::types::{ErrorType, Executed, Malformed, RequestError, RequestId};

pub const REST_VERSION: &str = "1.0.0";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ApiStyle {
    Mcp,
    /// `/invoke` and `/capabilities`.
    Invoke,
    Call,
}

/// What is needed to render an error for one request.
#[derive(Clone)]
pub struct ErrorRenderer {
    pub request_id: RequestId,
    pub api_style: ApiStyle,
    pub virtual_server: Option<Arc<VirtualServer>>,
    pub has_token: bool,
}

pub fn build_json_response(status: StatusCode, body: Bytes) -> Response {
    let mut response = Response::new(Body::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub fn format_timestamp() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

/// The status in the REST API, and in the MCP API for the errors that are HTTP errors there.
fn get_http_status(error_type: ErrorType) -> StatusCode {
    use ErrorType::*;
    match error_type {
        Unauthenticated => StatusCode::UNAUTHORIZED,
        InsufficientScope | Forbidden | InvalidRequest(Malformed::Origin) => StatusCode::FORBIDDEN,
        MethodNotFound | SessionNotFound | ToolNotFound | ToolIdTypo | InvalidRequest(Malformed::Path) => {
            StatusCode::NOT_FOUND
        }
        InvalidRequest(Malformed::Verb) => StatusCode::METHOD_NOT_ALLOWED,
        InvalidRequest(Malformed::TooSlow) => StatusCode::REQUEST_TIMEOUT,
        InvalidRequest(Malformed::TooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
        InvalidRequest(Malformed::MediaType) => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        InvalidRequest(_) | SchemaValidationFailed | IdempotencyKeyRequired | ToolExecutionFailed => {
            StatusCode::BAD_REQUEST
        }
        IdempotencyConflict | OutcomeUnknown => StatusCode::CONFLICT,
        RateLimitExceeded => StatusCode::TOO_MANY_REQUESTS,
        OutputSanitizationFailed | OutputValidationFailed | UpstreamError => StatusCode::BAD_GATEWAY,
        StoreUnavailable | AuditUnavailable | Overloaded => StatusCode::SERVICE_UNAVAILABLE,
        Timeout => StatusCode::GATEWAY_TIMEOUT,
        InternalError => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

fn get_rpc_code(error_type: ErrorType) -> i32 {
    use ErrorType::*;
    match error_type {
        InvalidRequest(Malformed::Json) => rpc::PARSE_ERROR,
        InvalidRequest(Malformed::Header) => rpc::HEADER_MISMATCH,
        InvalidRequest(Malformed::Params) | ToolNotFound | ToolIdTypo => rpc::INVALID_PARAMS,
        InvalidRequest(_) => rpc::INVALID_REQUEST,
        MethodNotFound => rpc::METHOD_NOT_FOUND,
        _ => rpc::REFUSED,
    }
}

/// The message of `error`, and a sentence that tells a model whether the tool ran.
fn render_message(error: &RequestError, is_tool_call: bool) -> String {
    let execution_note = match error.executed {
        // The message is the tool's own.
        _ if error.kind == ErrorType::ToolExecutionFailed => "",
        Executed::No if is_tool_call => " The tool did not run.",
        Executed::No => " Nothing ran.",
        Executed::Yes if is_tool_call => " The tool ran; do not repeat the call.",
        Executed::Unknown if is_tool_call => " The tool may have run; find out before you repeat the call.",
        Executed::Yes | Executed::Unknown => "",
    };
    [&error.message, execution_note].concat()
}

impl ErrorRenderer {
    pub fn render_response(&self, response: &ErrorResponse) -> Response {
        let error = &response.error;
        let (status, body) = match self.api_style {
            ApiStyle::Mcp => (self.get_mcp_status(response), self.render_mcp_body(response)),
            ApiStyle::Invoke => (get_http_status(error.kind), self.render_invoke_body(error).to_string().into()),
            ApiStyle::Call => (get_http_status(error.kind), self.render_call_body(error).to_string().into()),
        };
        let mut response = build_json_response(status, body);
        if status == StatusCode::OK {
            return response;
        }
        if let Some(seconds) = error.details.retry_after {
            response.headers_mut().insert(RETRY_AFTER, seconds.into());
        }
        if let Some(challenge) = self.build_challenge(error) {
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
        }
        response
    }

    fn build_challenge(&self, error: &RequestError) -> Option<HeaderValue> {
        let settings = &self.virtual_server.as_ref()?.settings;
        match error.kind {
            ErrorType::Unauthenticated => {
                settings.build_challenge(self.has_token.then_some("invalid_token"), &settings.advertised_scopes)
            }
            ErrorType::InsufficientScope => {
                settings.build_challenge(Some("insufficient_scope"), &error.details.required_scopes)
            }
            _ => None,
        }
    }

    /// The status is 200 wherever MCP allows it, since some clients end their session on an HTTP error.
    fn get_mcp_status(&self, response: &ErrorResponse) -> StatusCode {
        let ErrorResponse { error, request } = response;
        // Clients use the upstream's 400, 404 and 405 for version fallback and session recovery.
        if let Some(Ok(status)) = error.details.upstream_status.map(StatusCode::from_u16) {
            return status;
        }
        let is_http_error = match error.kind {
            ErrorType::Unauthenticated | ErrorType::InvalidRequest(_) | ErrorType::SessionNotFound => true,
            ErrorType::InsufficientScope => {
                let server = self.virtual_server.as_ref();
                server.is_none_or(|server| server.settings.scope_refusal == ScopeRefusal::Challenge)
            }
            // In a session, a 404 would mean that the session has ended.
            ErrorType::MethodNotFound if !request.is_stateless && request.id.is_none() => {
                return StatusCode::BAD_REQUEST;
            }
            ErrorType::MethodNotFound => request.is_stateless,
            _ => false,
        };
        if is_http_error || request.id.is_none() { get_http_status(error.kind) } else { StatusCode::OK }
    }

    pub fn render_mcp_body(&self, response: &ErrorResponse) -> Bytes {
        let ErrorResponse { error, request } = response;
        let id = request.id.as_deref().unwrap_or("null");
        let code = get_rpc_code(error.kind);
        let text = format!("{} (request_id {})", render_message(error, request.is_tool_call), self.request_id);
        let data = json!({
            "error_type": error.kind.name(),
            "request_id": self.request_id.as_str(),
            "executed": error.executed,
            "details": error.details,
        });
        if request.is_tool_call && code == rpc::REFUSED && self.get_mcp_status(response) == StatusCode::OK {
            let content = json!([{"type": "text", "text": text}]);
            let result =
                json!({"resultType": "complete", "isError": true, "content": content, "_meta": {META_REFUSAL: data}});
            return rpc::build_result(id, &result.to_string());
        }
        rpc::build_error(id, code, &text, Some(&data.to_string()))
    }

    fn render_invoke_body(&self, error: &RequestError) -> Value {
        json!({
            "mcp_version": REST_VERSION,
            "mcp_type": "error",
            "request_id": self.request_id.as_str(),
            "timestamp": format_timestamp(),
            "error_type": error.kind.name(),
            "message": render_message(error, true),
            "executed": error.executed,
            "details": error.details,
            "did_you_mean": error.details.did_you_mean,
        })
    }

    fn render_call_body(&self, error: &RequestError) -> Value {
        let code = match (&error.details.code, error.kind) {
            (Some(declared), _) => declared.clone(),
            (None, ErrorType::SchemaValidationFailed) => "mcp_invalid_parameter".to_owned(),
            (None, error_type) => format!("mcp_{}", error_type.name()),
        };
        json!({"detail": {
            "code": code,
            "message": render_message(error, true),
            "request_id": self.request_id.as_str(),
            "executed": error.executed,
        }})
    }
}
