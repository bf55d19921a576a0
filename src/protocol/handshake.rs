//! The messages that callward sends when it is itself the MCP client.

use bytes::Bytes;

use super::json::Node;
use super::mcp::{IMPLEMENTATION, Method, STATEFUL_VERSIONS};
use super::rpc;

/// Builds the response to a server's request that no client will receive. Only `ping` succeeds.
pub fn build_decline_response(id: Node<'_>, method: Node<'_>) -> Bytes {
    if method.eq_str("ping") {
        return rpc::build_result(id.raw_json(), "{}");
    }
    rpc::build_error(id.raw_json(), rpc::METHOD_NOT_FOUND, "no client can receive this request", None)
}

/// Builds the `params` of callward's own `initialize`. `capabilities` is JSON text.
pub fn build_initialize_params(capabilities: &str) -> String {
    let version = STATEFUL_VERSIONS[0];
    format!(r#"{{"protocolVersion":"{version}","capabilities":{capabilities},"clientInfo":{IMPLEMENTATION}}}"#)
}

pub fn build_initialized_notification() -> Bytes {
    rpc::build_notification(Method::Initialized.name(), "{}")
}
