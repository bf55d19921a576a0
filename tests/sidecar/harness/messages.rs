//! Builders for the requests that tests send, and for the definitions and responses that mocks return.

use axum::body::Body;
use axum::response::Response;
use serde_json::{Value, json};

use super::RecordedRequest;

/// Returns a JSON-RPC request with the ID 1, in the form of the session-based revisions.
pub fn build_request(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
}

pub fn build_call(tool: &str, arguments: Value) -> Value {
    build_request("tools/call", json!({"name": tool, "arguments": arguments}))
}

/// Adds the `_meta` fields of the stateless revision to `request`. [`super::Client::send`] adds the matching headers.
pub fn to_stateless(mut request: Value) -> Value {
    request["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"] = json!("2026-07-28");
    request["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"] = json!({});
    request
}

pub fn build_tool(name: &str, input_schema: Value) -> Value {
    json!({"name": name, "description": "A tool for tests.", "inputSchema": input_schema})
}

pub fn build_text_result(text: &str) -> Value {
    json!({"resultType": "complete", "content": [{"type": "text", "text": text}]})
}

pub fn build_raw_reply(status: u16, content_type: &str, body: impl Into<Body>) -> Response {
    Response::builder().status(status).header("content-type", content_type).body(body.into()).unwrap()
}

pub fn build_json_reply(status: u16, body: &Value) -> Response {
    build_raw_reply(status, "application/json", body.to_string())
}

pub fn build_sse_reply(messages: &[Value]) -> Response {
    build_raw_reply(
        200,
        "text/event-stream",
        messages.iter().map(|message| format!("data: {message}\n\n")).collect::<String>(),
    )
}

/// Returns a JSON response to `request` that contains `result`, as the return value of a mock's script.
pub fn reply_with_result(request: &RecordedRequest, result: Value) -> Option<Response> {
    Some(build_json_reply(200, &request.build_response(result)))
}
