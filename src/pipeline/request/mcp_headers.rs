//! Checks the headers that mirror the body. The policy is applied to the body, but a server may route by a header.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::protocol::headers::{METHOD, NAME, PROTOCOL_VERSION, decode_mcp_header};
use crate::protocol::json::Node;
use crate::protocol::mcp::{META_VERSION, Method, ProtocolMode, STATELESS_VERSION};
use crate::protocol::rpc::Envelope;
use crate::types::{Malformed, RequestError};

/// Returns an error if the header `name` occurs more than once.
pub fn get_single_header<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Result<Option<&'a HeaderValue>, RequestError> {
    let mut values = headers.get_all(name).iter();
    match (values.next(), values.next()) {
        (value, None) => Ok(value),
        _ => Err(Malformed::Header.to_error(format!("The {name} header is sent more than once."))),
    }
}

pub fn detect_protocol_mode(headers: &HeaderMap, params: Option<Node<'_>>) -> ProtocolMode {
    let is_stateless_header = headers.get(PROTOCOL_VERSION).is_some_and(|version| version == STATELESS_VERSION);
    if is_stateless_header || get_body_version(params).is_some() {
        ProtocolMode::Stateless
    } else {
        ProtocolMode::Stateful
    }
}

fn get_body_version(params: Option<Node<'_>>) -> Option<Node<'_>> {
    params?.get_path(&["_meta", META_VERSION])
}

/// The headers are required on a stateless request. On any other message they must match if they are present.
pub fn check_mirrored_headers(
    headers: &HeaderMap,
    mode: ProtocolMode,
    envelope: Envelope<'_>,
) -> Result<(), RequestError> {
    let method = envelope.method();
    let params = envelope.params();
    let is_required = mode == ProtocolMode::Stateless && matches!(envelope, Envelope::Request { .. });
    check_header(headers, &PROTOCOL_VERSION, get_body_version(params), is_required)?;
    check_header(headers, &METHOD, method, is_required)?;
    // For a method with no name parameter, `Mcp-Name` is not forwarded.
    if let Some(method) = method.and_then(|name| Method::from_name(&name.as_str()?))
        && let Some(key) = method.name_parameter()
    {
        check_header(headers, &NAME, params.and_then(|params| params.get(key)), is_required)?;
    }
    Ok(())
}

fn check_header(
    headers: &HeaderMap,
    name: &HeaderName,
    body_value: Option<Node<'_>>,
    is_required: bool,
) -> Result<(), RequestError> {
    let is_match = match (get_single_header(headers, name)?, body_value) {
        (Some(header), Some(value)) if name == NAME => {
            decode_mcp_header(header).is_some_and(|text| value.eq_str(&text))
        }
        (Some(header), Some(value)) => header.to_str().is_ok_and(|text| value.eq_str(text)),
        // A session-based request has its version only in the header.
        (Some(_), None) => name == PROTOCOL_VERSION,
        (None, Some(_)) => !is_required,
        (None, None) => true,
    };
    if !is_match {
        return Err(Malformed::Header.to_error(format!("The {name} header is missing or does not match the body.")));
    }
    Ok(())
}
