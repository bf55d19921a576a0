//! The JSON-RPC envelope.

use bytes::Bytes;

use super::json::{Node, Type, quote_string};
use super::mcp::META_SUBSCRIPTION;

pub const PARSE_ERROR: i32 = -32700;
pub const INVALID_REQUEST: i32 = -32600;
pub const METHOD_NOT_FOUND: i32 = -32601;
pub const INVALID_PARAMS: i32 = -32602;
pub const INTERNAL_ERROR: i32 = -32603;
/// The TypeScript SDK's code for an unknown session, which it sends with status 404.
pub const SESSION_NOT_FOUND: i32 = -32001;
pub const HEADER_MISMATCH: i32 = -32020;
pub const UNSUPPORTED_VERSION: i32 = -32022;
pub const URL_ELICITATION_REQUIRED: i32 = -32042;
/// The codes with which a transport rejects a message. -32000 is the TypeScript SDK's, for a bad request.
pub const TRANSPORT_ERRORS: [i32; 7] =
    [PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, HEADER_MISMATCH, UNSUPPORTED_VERSION, -32000, SESSION_NOT_FOUND];
/// callward's code for an error that the protocol has no code for.
pub const REFUSED: i32 = -31000;

/// An ID is echoed in replies and sealed into event IDs, so its size is bounded.
const MAX_ID_BYTES: usize = 512;

const ENVELOPE_KEYS: &[&str] = &["jsonrpc", "id", "method", "params", "result", "error"];

/// Each message completes the sentence "The message …".
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum EnvelopeError {
    #[error("is a batch; send one message at a time")]
    Batch,
    #[error("is not a JSON object")]
    NotAnObject,
    #[error("has a key that differs only by case from a JSON-RPC key")]
    CaseVariantKey,
    #[error(r#"lacks "jsonrpc": "2.0""#)]
    MissingVersion,
    #[error("has an id that is not a string or an integer of at most {MAX_ID_BYTES} bytes")]
    InvalidId,
    #[error("has params that are not an object")]
    InvalidParams,
    #[error("has a method that is not a string")]
    InvalidMethod,
    #[error("is not exactly one of a request, a notification, a result and an error")]
    AmbiguousType,
}

/// One message, in either direction.
#[derive(Clone, Copy)]
pub enum Envelope<'a> {
    Request {
        id: Node<'a>,
        method: Node<'a>,
        params: Option<Node<'a>>,
    },
    Notification {
        method: Node<'a>,
        params: Option<Node<'a>>,
    },
    Result {
        id: Node<'a>,
        result: Node<'a>,
    },
    /// Its ID is absent when the sender could not read the request's.
    Error {
        id: Option<Node<'a>>,
        error: Node<'a>,
    },
}

impl<'a> Envelope<'a> {
    pub fn parse(root: Node<'a>) -> Result<Self, EnvelopeError> {
        match root.kind() {
            Type::Object => {}
            Type::Array => return Err(EnvelopeError::Batch),
            _ => return Err(EnvelopeError::NotAnObject),
        }
        let [version, id, method, params, result, error] =
            get_members(root, ENVELOPE_KEYS).ok_or(EnvelopeError::CaseVariantKey)?;
        if !version.is_some_and(|version| version.eq_str("2.0")) {
            return Err(EnvelopeError::MissingVersion);
        }
        let is_non_null = |node: &Node<'_>| node.kind() != Type::Null;
        let params = params.filter(is_non_null);
        let error = error.filter(is_non_null);
        let (id, result) =
            if error.is_some() { (id.filter(is_non_null), result.filter(is_non_null)) } else { (id, result) };
        if id.is_some_and(|id| !is_valid_id(id)) {
            return Err(EnvelopeError::InvalidId);
        }
        if params.is_some_and(|params| params.kind() != Type::Object) {
            return Err(EnvelopeError::InvalidParams);
        }
        match (id, method, result, error) {
            (_, Some(method), ..) if method.kind() != Type::String => Err(EnvelopeError::InvalidMethod),
            (Some(id), Some(method), None, None) => Ok(Self::Request { id, method, params }),
            (None, Some(method), None, None) => Ok(Self::Notification { method, params }),
            (Some(id), None, Some(result), None) => Ok(Self::Result { id, result }),
            (id, None, None, Some(error)) => Ok(Self::Error { id, error }),
            _ => Err(EnvelopeError::AmbiguousType),
        }
    }

    pub fn id(self) -> Option<Node<'a>> {
        match self {
            Self::Request { id, .. } | Self::Result { id, .. } => Some(id),
            Self::Error { id, .. } => id,
            Self::Notification { .. } => None,
        }
    }

    pub fn method(self) -> Option<Node<'a>> {
        match self {
            Self::Request { method, .. } | Self::Notification { method, .. } => Some(method),
            Self::Result { .. } | Self::Error { .. } => None,
        }
    }

    pub fn params(self) -> Option<Node<'a>> {
        match self {
            Self::Request { params, .. } | Self::Notification { params, .. } => params,
            _ => None,
        }
    }
}

fn is_valid_id(id: Node<'_>) -> bool {
    let is_integer = id.kind() == Type::Number && id.raw().iter().all(|byte| matches!(byte, b'-' | b'0'..=b'9'));
    id.raw().len() <= MAX_ID_BYTES && (is_integer || id.kind() == Type::String)
}

/// Returns the JSON text of `id` with canonical escapes, so that equal IDs are equal strings.
pub fn canonicalize_id(id: Node<'_>) -> String {
    if id.has_escapes() { quote_string(&id.to_text()) } else { id.raw_json().to_owned() }
}

/// Returns the values of the first `N` of `keys`, or `None` if `object` has a key that differs only by case from any
/// of `keys`.
pub fn get_members<'a, const N: usize>(object: Node<'a>, keys: &[&str]) -> Option<[Option<Node<'a>>; N]> {
    let mut values = [None; N];
    for (key, value) in object.members() {
        match keys.iter().position(|name| key.eq_str(name)) {
            Some(index) => {
                if let Some(entry) = values.get_mut(index) {
                    *entry = Some(value);
                }
            }
            None if keys.iter().any(|name| key.is_case_variant_of(name)) => return None,
            None => {}
        }
    }
    Some(values)
}

/// Whether `object` has a key that differs only by case from one of `keys`.
pub fn has_case_variant_key(object: Node<'_>, keys: &[&str]) -> bool {
    get_members::<0>(object, keys).is_none()
}

/// The code of an error object.
pub fn get_error_code(error: Node<'_>) -> Option<i32> {
    error.get("code")?.as_number_literal()?.parse().ok()
}

// In the functions below, `id`, `params`, `result` and `data` are JSON texts.

pub fn build_request(id: &str, method: &str, params: &str) -> Bytes {
    [r#"{"jsonrpc":"2.0","id":"#, id, r#","method":"#, &quote_string(method), r#","params":"#, params, "}"]
        .concat()
        .into()
}

pub fn build_notification(method: &str, params: &str) -> Bytes {
    format!(r#"{{"jsonrpc":"2.0","method":{},"params":{params}}}"#, quote_string(method)).into()
}

/// The notification that `list` has changed. `subscription_id` is the ID of a `subscriptions/listen` request.
pub fn build_list_changed(list: &str, subscription_id: Option<&str>) -> Bytes {
    let params = match subscription_id {
        Some(id) => format!(r#"{{"_meta":{{"{META_SUBSCRIPTION}":{id}}}}}"#),
        None => "{}".to_owned(),
    };
    build_notification(&format!("notifications/{list}/list_changed"), &params)
}

pub fn build_result(id: &str, result: &str) -> Bytes {
    [r#"{"jsonrpc":"2.0","id":"#, id, r#","result":"#, result, "}"].concat().into()
}

pub fn build_error(id: &str, code: i32, message: &str, data: Option<&str>) -> Bytes {
    let message = quote_string(message);
    let data = match data {
        Some(data) => format!(r#","data":{data}"#),
        None => String::new(),
    };
    format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{{"code":{code},"message":{message}{data}}}}}"#).into()
}
