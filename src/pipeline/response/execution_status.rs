//! Infers from an HTTP error whether the tool ran. `Executed::No` frees an idempotency key, so it needs proof.

use http::StatusCode;

use crate::protocol::json::Node;
use crate::protocol::rpc;
use crate::types::Executed;
use crate::upstream::infer_executed_from_status;

/// `error` is the JSON-RPC error in the body of a 400, 404 or 405. `has_request_id` is true if the body has the ID
/// of the request.
///
/// A handler can raise any error code after a side effect, and the Python, Go and Rust SDKs then derive the status
/// from that code. Such a response has the request's ID. A transport that rejects a message sends none.
pub fn infer_execution_status(status: StatusCode, error: Option<Node<'_>>, has_request_id: bool) -> Executed {
    let code = error.and_then(rpc::get_error_code);
    if status == StatusCode::NOT_FOUND && code == Some(rpc::SESSION_NOT_FOUND) {
        return Executed::No;
    }
    if has_request_id {
        return Executed::Unknown;
    }
    match code {
        Some(code) if rpc::TRANSPORT_ERRORS.contains(&code) => Executed::No,
        Some(_) => Executed::Unknown,
        None => infer_executed_from_status(status),
    }
}
