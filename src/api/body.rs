//! Reads and parses the JSON body of a request, within the configured limits.

use axum::body::Body;
use futures_util::FutureExt;
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

use super::virtual_server::{BodyLimits, VirtualServer};
use crate::net::{BodyError, MemoryBudget, read_body};
use crate::protocol::headers::MediaType;
use crate::protocol::json::Document;
use crate::types::{Malformed, RequestError};

pub async fn read_json_body(
    headers: &HeaderMap,
    body: Body,
    virtual_server: &VirtualServer,
    memory_budget: &MemoryBudget,
) -> Result<Document, RequestError> {
    let is_compressed = headers.get_all(CONTENT_ENCODING).iter().any(|coding| coding != "identity");
    if MediaType::from_headers(headers) != MediaType::Json || is_compressed {
        return Err(Malformed::MediaType.to_error("The body must be application/json in UTF-8, and not compressed."));
    }
    let BodyLimits { request_bytes, body_timeout } = virtual_server.limits;
    let mut read = std::pin::pin!(read_body(body, request_bytes, memory_budget));
    // Most bodies arrive with their headers, and need no timer.
    let outcome = match read.as_mut().now_or_never() {
        Some(outcome) => outcome,
        None => Box::pin(tokio::time::timeout(body_timeout, read)).await.map_err(|_| {
            let limit = humantime::format_duration(body_timeout);
            Malformed::TooSlow.to_error(format!("The body did not arrive within the body_timeout limit of {limit}."))
        })?,
    };
    let bytes = outcome.map_err(|error| match error {
        BodyError::TooLarge(limit) => Malformed::TooLarge.to_error(format!("The body is larger than {limit} bytes.")),
        BodyError::Truncated(_) => Malformed::Json.to_error("The body is truncated."),
        BodyError::Overloaded(error) => error,
    })?;
    Document::parse_with_max_depth(bytes, virtual_server.server.services.json_depth)
        .map_err(|error| Malformed::Json.to_error(format!("The body has {error}.")))
}
