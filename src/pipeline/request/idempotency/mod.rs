//! Acquires the idempotency key of a call, or finds the outcome of the earlier call that has it.

mod key;
mod lock;
mod outcome;
mod record;
#[cfg(test)]
mod tests;

pub use key::IdempotencyStatus;
pub use lock::{IdempotencyLock, ReleaseGuard};
pub use outcome::Outcome;

use self::key::IdempotencyKey;
use super::ParsedRequest;
use super::mcp_headers::get_single_header;
use super::validate::ValidatedRequest;
use crate::pipeline::RequestContext;
use crate::policy::Idempotency;
use crate::protocol::headers::IDEMPOTENCY_KEY;
use crate::protocol::json::Node;
use crate::protocol::mcp::{META_IDEMPOTENCY_KEY, Method};
use crate::types::Phase;
use crate::types::{ErrorType, Malformed, RequestError};

const MAX_KEY_BYTES: usize = 255;

/// A request that has passed validation, and the outcome of the earlier call with its idempotency key.
pub struct Repeat {
    pub request: ValidatedRequest,
    pub outcome: Outcome,
}

pub async fn check_idempotency(
    context: &mut RequestContext,
    request: &ValidatedRequest,
) -> Result<IdempotencyStatus, RequestError> {
    let call = request.call();
    let (Some(key), Some(tool)) = (parse_key(call, &request.rule().idempotency)?, &call.target) else {
        return Ok(IdempotencyStatus::First(ReleaseGuard::default()));
    };
    context.record.enter_phase(Phase::Store);
    context.record.set_idempotency_key(&key, call.get_param("arguments"));
    let server = &context.server;
    let key_parts =
        [b"idempotency", &context.caller.key[..], server.name.as_bytes(), tool.name.as_bytes(), key.as_bytes()];
    let key = IdempotencyKey::new(server.services.clone(), &key_parts, call.fingerprint());
    Box::pin(key.acquire_lock(call.is_continuation(), request.rule().controls.timeout)).await
}

/// The key is the argument that `setting` names, or else the header, or else the `_meta` entry.
fn parse_key(call: &ParsedRequest, setting: &Idempotency) -> Result<Option<String>, RequestError> {
    if call.method != Some(Method::CallTool) {
        return Ok(None);
    }
    let meta_node = call.get_param("_meta").and_then(|meta| meta.get(META_IDEMPOTENCY_KEY));
    let meta_key = meta_node.and_then(Node::as_str_or_number);
    // The header's specification puts the key in quotes, but most clients do not.
    let header = get_single_header(&call.headers, &IDEMPOTENCY_KEY)?;
    let header_text = header.map(|value| String::from_utf8_lossy(value.as_bytes()));
    let header_key = header_text.as_deref().map(|text| text.trim_matches('"'));
    if header_key.is_some() && meta_node.is_some() && header_key != meta_key.as_deref() {
        return Err(Malformed::Header.to_error("The Idempotency-Key header does not match the key in `_meta`."));
    }
    let mut key = header_key.or(meta_key.as_deref()).map(str::to_owned);
    match setting {
        Idempotency::Optional if header.is_none() && meta_node.is_none() => return Ok(None),
        Idempotency::Optional | Idempotency::Required => {}
        Idempotency::Argument(name) => {
            if let Some(value) =
                call.get_param("arguments").and_then(|arguments| arguments.get(name)?.as_str_or_number())
                && !value.is_empty()
            {
                key = Some(value.into_owned());
            }
        }
    }
    match key {
        Some(key) if (1..=MAX_KEY_BYTES).contains(&key.len()) => Ok(Some(key)),
        _ => Err(to_key_required_error(setting)),
    }
}

fn to_key_required_error(setting: &Idempotency) -> RequestError {
    let location = match setting {
        Idempotency::Argument(name) => format!("the argument `{name}`"),
        _ => format!("the Idempotency-Key header or `_meta[\"{META_IDEMPOTENCY_KEY}\"]`"),
    };
    ErrorType::IdempotencyKeyRequired.to_error(format!(
        "This call needs an idempotency key. Set {location} to a string of at most {MAX_KEY_BYTES} bytes that is new for each operation."
    ))
}
