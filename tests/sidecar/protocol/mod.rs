//! callward forwards every MCP feature, and no message bypasses the pipeline.

mod ambiguity;
mod conformance;
mod nonconforming_upstreams;
mod output_filter;
mod own_secrets;
mod ownership;
mod protocol_fields;
mod python_sdk_server;
mod real_peers;
mod stdio;
mod streams;

use crate::harness::{Value, json};

fn build_notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
}

/// Returns a request from a server to the client.
fn build_server_request(id: &str, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
}

fn build_response(id: &Value, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "result": result})
}
