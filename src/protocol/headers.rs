//! The HTTP headers of MCP and of callward.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};

pub const PROTOCOL_VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
pub const METHOD: HeaderName = HeaderName::from_static("mcp-method");
pub const NAME: HeaderName = HeaderName::from_static("mcp-name");
pub const PARAM_PREFIX: &str = "mcp-param-";
pub const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const FORWARDED_USER: HeaderName = HeaderName::from_static("x-forwarded-user");
pub const FORWARDED_ISSUER: HeaderName = HeaderName::from_static("x-forwarded-issuer");
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
pub const FORM: HeaderValue = HeaderValue::from_static("application/x-www-form-urlencoded");
pub const EVENT_STREAM: HeaderValue = HeaderValue::from_static("text/event-stream");
pub const JSON_OR_EVENT_STREAM: HeaderValue = HeaderValue::from_static("application/json, text/event-stream");

/// The headers of an upstream request that control its framing or identify the request and its caller.
const RESERVED_HEADERS: [&str; 9] = [
    "accept-encoding",
    "connection",
    "content-length",
    "idempotency-key",
    "traceparent",
    "transfer-encoding",
    "x-forwarded-issuer",
    "x-forwarded-user",
    "x-request-id",
];

// These delimit a base64-encoded `Mcp-Name` or `Mcp-Param-*` value.
const BASE64_PREFIX: &str = "=?base64?";
const BASE64_SUFFIX: &str = "?=";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MediaType {
    Json,
    EventStream,
    /// Any other type, a missing, repeated or invalid `Content-Type`, or a charset other than UTF-8.
    Other,
}

impl MediaType {
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let mut values = headers.get_all(CONTENT_TYPE).iter();
        match (values.next(), values.next()) {
            (Some(value), None) if value == JSON => Self::Json,
            (Some(value), None) if value == EVENT_STREAM => Self::EventStream,
            (Some(value), None) => Self::parse(value).unwrap_or(Self::Other),
            _ => Self::Other,
        }
    }

    fn parse(value: &HeaderValue) -> Option<Self> {
        // HTTP allows white space before a semicolon, but the `mime` parser rejects it.
        let segments: Vec<_> = value.to_str().ok()?.split(';').map(str::trim).filter(|text| !text.is_empty()).collect();
        let media: mime::Mime = segments.join(";").parse().ok()?;
        let is_utf8 = media.params().all(|(name, value)| name != mime::CHARSET || value == "utf-8" || value == "utf8");
        match media.essence_str() {
            "application/json" if is_utf8 => Some(Self::Json),
            "text/event-stream" if is_utf8 => Some(Self::EventStream),
            _ => None,
        }
    }
}

/// Returns whether callward sets the header `name` on upstream requests, so that the configuration must not.
/// `name` is in lower case.
pub fn is_reserved_header(name: &str) -> bool {
    RESERVED_HEADERS.contains(&name) || name.starts_with("mcp-")
}

/// Decodes an `Mcp-Name` or `Mcp-Param-*` value. Returns `None` for non-ASCII bytes, or invalid base64 or UTF-8.
pub fn decode_mcp_header(value: &HeaderValue) -> Option<Cow<'_, str>> {
    let text = value.to_str().ok()?;
    match text.strip_circumfix(BASE64_PREFIX, BASE64_SUFFIX) {
        Some(encoded) => String::from_utf8(STANDARD.decode(encoded).ok()?).ok().map(Cow::Owned),
        None => Some(text.into()),
    }
}

/// Encodes `text` as an `Mcp-Name` or `Mcp-Param-*` value, in base64 if a header cannot carry it verbatim.
pub fn encode_mcp_header(text: &str) -> HeaderValue {
    let is_header_safe = text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        && text.trim() == text
        && !(text.starts_with(BASE64_PREFIX) && text.ends_with(BASE64_SUFFIX));
    let value = if is_header_safe {
        HeaderValue::try_from(text)
    } else {
        HeaderValue::try_from([BASE64_PREFIX, &STANDARD.encode(text), BASE64_SUFFIX].concat())
    };
    // Both forms are printable ASCII, so the conversion cannot fail. An empty header would differ from the body, and
    // the receiver would reject the request.
    value.unwrap_or(HeaderValue::from_static(""))
}
