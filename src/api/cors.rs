//! The CORS headers for the browser origins in `allowed_origins`.

use axum::body::Body;
use axum::response::Response;
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_REQUEST_HEADERS, VARY,
};
use http::{HeaderMap, HeaderValue, StatusCode};

const EXPOSED_HEADERS: &str = "mcp-session-id, mcp-protocol-version, www-authenticate, x-request-id, retry-after";

pub fn build_preflight_response(allowed_methods: &'static str, request_headers: &HeaderMap) -> Response {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = StatusCode::NO_CONTENT;
    response.headers_mut().insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static(allowed_methods));
    // Every requested header is allowed, since only known ones are forwarded.
    if let Some(names) = request_headers.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

pub fn allow_origin(response_headers: &mut HeaderMap, origin: HeaderValue) {
    response_headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response_headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED_HEADERS));
    response_headers.insert(VARY, HeaderValue::from_static("origin"));
}
