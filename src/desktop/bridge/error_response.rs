//! The JSON-RPC errors that the bridge builds itself, so that every request gets a response.

use bytes::Bytes;
use serde_json::{Value, json};

use super::error::BridgeError;
use crate::desktop::terminal::sanitize_for_terminal;
use crate::protocol::rpc;
use crate::types::Executed;

/// Builds the response to the request `id`, which failed with `error`.
pub fn build_failure_response(id: &str, error: &BridgeError) -> Bytes {
    let executed = error.executed();
    let outcome = match executed {
        Executed::No => "It did not run.",
        _ => "It may have run; check before you repeat it.",
    };
    let cause = sanitize_for_terminal(&error.to_string());
    let message = format!("callward could not complete the request: {cause}. {outcome}");
    rpc::build_error(id, rpc::REFUSED, &message, Some(&json!({"executed": executed}).to_string()))
}

/// Builds the response to a `line` that is not a valid message. `reason` completes the sentence "The message …".
/// A lenient parser recovers the request IDs where it can, so that the client does not wait for those requests.
pub fn build_invalid_message_response(line: &[u8], code: i32, reason: &str) -> Bytes {
    let build_error = |id: Option<&Value>| json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": format!("The message {reason}.")}});
    let response = match serde_json::from_slice(line) {
        Ok(Value::Array(batch)) if !batch.is_empty() => {
            batch.iter().map(|message| build_error(get_request_id(message))).collect()
        }
        Ok(message) => build_error(get_request_id(&message)),
        Err(_) => build_error(None),
    };
    response.to_string().into()
}

fn get_request_id(message: &Value) -> Option<&Value> {
    match (message.get("method"), message.get("id")) {
        (Some(_), Some(id @ (Value::String(_) | Value::Number(_)))) => Some(id),
        _ => None,
    }
}
