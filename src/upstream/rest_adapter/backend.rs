//! Sends one tool call as one HTTP request in the backend's format.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{Method, Request, StatusCode};
use url::Url;

use super::backend_response::{BackendResponse, ErrorExposure};
use super::rest::{Route, TemplateValues};
use super::spec::ToolSpec;
use super::tool_result::CallOutcome;
use super::toolset::BoundTool;
use crate::protocol::headers::{IDEMPOTENCY_KEY, JSON, REQUEST_ID, TRACEPARENT};
use crate::protocol::json::{Node, quote_string};
use crate::types::{Executed, RequestError};
use crate::upstream::http_transport::HttpTransport;
use crate::upstream::{UpstreamRequest, upstream_error};

/// The request format of a tool.
pub enum Binding {
    Invoke,
    Call,
    Route(Box<Route>),
}

pub struct BackendResult {
    /// An MCP tool result, as JSON.
    pub result: String,
    pub status: StatusCode,
    pub credentials: Option<Arc<[String]>>,
}

pub async fn call_tool(
    remote: &HttpTransport,
    BoundTool { spec, binding }: &BoundTool,
    arguments: Node<'_>,
    upstream_request: &UpstreamRequest,
) -> Result<BackendResult, RequestError> {
    let values = TemplateValues::new(arguments, upstream_request.caller.as_deref());
    let base = remote.client.url();
    let arguments = arguments.raw_json();
    let mut request = match binding {
        Binding::Invoke => build_post_request(
            base,
            "invoke",
            format!(r#"{{"tool_id":{},"arguments":{arguments}}}"#, quote_string(&spec.name)),
        )?,
        Binding::Call => {
            let tool = quote_string(&spec.group);
            let function = quote_string(&spec.name);
            build_post_request(
                base,
                "call",
                format!(r#"{{"tool":{tool},"function":{function},"parameters":{arguments}}}"#),
            )?
        }
        Binding::Route(route) => route.build_request(&values)?,
    };
    add_standard_headers(&mut request, upstream_request);

    let (response, credentials) = remote.send(request, upstream_request).await?;
    let (head, body) = response.into_parts();
    let backend_response =
        BackendResponse::new(&head, remote.read_body(body, upstream_request).await?, remote.limits.json_depth);
    let outcome = match binding {
        Binding::Invoke => parse_invoke_response(&backend_response, spec)?,
        Binding::Call => parse_call_response(&backend_response, spec)?,
        Binding::Route(route) => route.convert_response(&backend_response, spec, values)?,
    };
    Ok(BackendResult { result: outcome.into_result(spec.returns), status: head.status, credentials })
}

fn build_post_request(base: &Url, endpoint: &str, body: String) -> Result<Request<Bytes>, RequestError> {
    let (separator, query) = match base.query() {
        Some(query) => ("?", query),
        None => ("", ""),
    };
    let target = [base.path().trim_end_matches('/'), "/", endpoint, separator, query].concat();
    let request = Request::builder().method(Method::POST).uri(target).body(body.into());
    request.map_err(|error| upstream_error(Executed::No, format!("upstream.url cannot be requested: {error}")))
}

fn add_standard_headers(request: &mut Request<Bytes>, upstream_request: &UpstreamRequest) {
    let has_body = !request.body().is_empty();
    let headers = request.headers_mut();
    headers.entry(ACCEPT).or_insert(JSON);
    if has_body {
        headers.entry(CONTENT_TYPE).or_insert(JSON);
    }
    for name in [REQUEST_ID, TRACEPARENT, IDEMPOTENCY_KEY] {
        if let Some(value) = upstream_request.headers.get(&name) {
            headers.insert(name, value.clone());
        }
    }
}

/// Parses an `invoke` response: an envelope with a `result`, or with `"mcp_type": "error"` and any status.
fn parse_invoke_response<'a>(
    backend_response: &'a BackendResponse,
    spec: &'a ToolSpec,
) -> Result<CallOutcome<'a>, RequestError> {
    let Some(envelope) = backend_response.json() else { return backend_response.default_outcome(spec.returns) };
    // FastAPI puts the content of a handler's exception under `detail`.
    let error = match envelope.get("detail") {
        Some(detail) if !backend_response.status.is_success() => detail,
        _ => envelope,
    };
    let is_type = |name| error.get("mcp_type").is_some_and(|kind| kind.eq_str(name));
    if is_type("error") || !backend_response.status.is_success() {
        let declared = ["error_type", "code"].iter().find_map(|key| spec.find_error(&error.get_str(key)?));
        return match declared {
            Some(error) => Ok(CallOutcome::Declared(error)),
            None => backend_response.convert_undeclared_error(ErrorExposure::WholeBody),
        };
    }
    match envelope.get("result") {
        Some(result) => Ok(CallOutcome::from_node(result)),
        None if is_type("response") => Ok(CallOutcome::Empty),
        None => {
            Err(backend_response
                .build_refusal(Executed::Unknown, "its JSON has no `result`; is `invoke` the right kind?"))
        }
    }
}

/// Parses a `call` response: the bare result, or `{"detail": {"code", "message"}}`.
fn parse_call_response<'a>(
    backend_response: &'a BackendResponse,
    spec: &'a ToolSpec,
) -> Result<CallOutcome<'a>, RequestError> {
    match backend_response.json().and_then(|body| spec.find_error(&body.get("detail")?.get_str("code")?)) {
        Some(error) => Ok(CallOutcome::Declared(error)),
        None => backend_response.default_outcome(spec.returns),
    }
}
