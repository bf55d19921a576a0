//! A backend's HTTP response, and its interpretation when no spec or route overrides it.

use std::borrow::Cow;

use bytes::Bytes;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use http::response::Parts;
use regex::bytes::Regex;

use super::schemas::ReturnType;
use super::tool_result::CallOutcome;
use crate::protocol::json::{Document, JsonErrorKind, Node, Type, unescape_string};
use crate::types::{Executed, RequestError};
use crate::upstream::{build_status_error, get_status_hint, upstream_error};

/// The paths at which common frameworks put an error message.
const MESSAGE_PATHS: &[&[&str]] = &[
    &["detail", "message"],
    &["error", "message"],
    &["message"],
    &["detail"],
    &["error_description"],
    &["msg"],
    &["error"],
];

pub struct BackendResponse {
    pub status: StatusCode,
    bytes: Bytes,
    body: Body,
}

/// The parts of an undeclared error response that the caller may receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ErrorExposure {
    /// The message field, or the whole body if it has none.
    WholeBody,
    /// Only the message field. This applies to a route whose `result` limits the fields that are returned.
    MessageField,
}

/// The type of a body is detected from its content, because some servers label JSON and plain text as `text/html`.
enum Body {
    Empty,
    Json(Document),
    Text(String),
    Html,
    /// Invalid UTF-8, invalid JSON, or JSON that parsers interpret differently.
    Invalid(JsonErrorKind),
}

impl BackendResponse {
    pub fn new(head: &Parts, bytes: Bytes, max_depth: usize) -> Self {
        let body = match Document::parse_with_max_depth(bytes.clone(), max_depth).map_err(|error| error.kind) {
            Ok(document) if document.root().kind() == Type::Null => Body::Empty,
            Ok(document) => Body::Json(document),
            Err(error_kind) => {
                let text = String::from_utf8_lossy(&bytes);
                match (text.trim_start_matches('\u{FEFF}'), error_kind) {
                    (text, _) if text.trim().is_empty() => Body::Empty,
                    (text, _) if is_html(head, text) => Body::Html,
                    (text, JsonErrorKind::Syntax | JsonErrorKind::Truncated) if !starts_like_json(text) => {
                        Body::Text(text.to_owned())
                    }
                    _ => Body::Invalid(error_kind),
                }
            }
        };
        Self { status: head.status, bytes, body }
    }

    /// Returns the body if it is JSON other than `null`.
    pub fn json(&self) -> Option<Node<'_>> {
        if let Body::Json(document) = &self.body { Some(document.root()) } else { None }
    }

    /// Matches `pattern` against the raw body and then against unescaped JSON, because many servers write non-ASCII
    /// characters as `\uXXXX`.
    pub fn matches_body(&self, pattern: &Regex) -> bool {
        if pattern.is_match(&self.bytes) {
            return true;
        }
        let Some(json) = self.json().map(Node::raw) else { return false };
        json.contains(&b'\\') && pattern.is_match(unescape_string(json).as_bytes())
    }

    /// Returns the body of a 2xx response as the result, and treats any other status as an undeclared error.
    pub fn default_outcome(&self, returns: ReturnType) -> Result<CallOutcome<'_>, RequestError> {
        match &self.body {
            _ if !self.status.is_success() => self.convert_undeclared_error(ErrorExposure::WholeBody),
            Body::Json(document) => Ok(CallOutcome::from_node(document.root())),
            Body::Text(text) => Ok(CallOutcome::Text(text)),
            Body::Html => Err(self.build_refusal(Executed::Unknown, "its body is an HTML page")),
            Body::Invalid(error_kind) if returns == ReturnType::Undeclared => {
                Err(self.build_refusal(Executed::Yes, &format!("its body has {error_kind}")))
            }
            Body::Empty | Body::Invalid(_) => Ok(CallOutcome::Empty),
        }
    }

    /// Returns a tool error if the caller can correct the cause, and a refusal if only the operator can.
    pub fn convert_undeclared_error(&self, exposure: ErrorExposure) -> Result<CallOutcome<'_>, RequestError> {
        let cause = match (self.status.as_u16(), &self.body) {
            _ if let Some(advice) = get_status_hint(self.status) => advice,
            // A tool error would be stored as the idempotent outcome of a call that never ran.
            (429, _) => "it is rate limiting requests",
            (..200 | 500.., _) => "it failed with an error that is not declared",
            (_, Body::Html) => "its body is an HTML page",
            (_, Body::Invalid(_)) => "its body is not valid UTF-8 or JSON",
            _ => return Ok(CallOutcome::Failed(self.get_error_message(exposure))),
        };
        Err(build_status_error(self.status, self.format_reason(cause)))
    }

    /// Returns the text of a tool error. It is never truncated, because the scanner would miss half of a number.
    fn get_error_message(&self, exposure: ErrorExposure) -> Cow<'_, str> {
        if let Some(message) = self.json().and_then(find_message_field) {
            return message;
        }
        match (&self.body, exposure) {
            (Body::Json(document), ErrorExposure::WholeBody) => match document.root().as_str() {
                Some(text) if !text.is_empty() => text,
                _ => document.root().raw_json().into(),
            },
            (Body::Text(text), ErrorExposure::WholeBody) => text.into(),
            _ => format!("The tool answered {}.", self.status).into(),
        }
    }

    pub fn build_refusal(&self, executed: Executed, cause: &str) -> RequestError {
        upstream_error(executed, self.format_reason(cause)).with_upstream_status(self.status.as_u16())
    }

    fn format_reason(&self, cause: &str) -> String {
        format!("the backend returned {}: {cause}", self.status)
    }
}

/// Returns true if `text` starts like JSON and is therefore truncated or invalid. `[INFO] done` and `{name} was saved`
/// are plain text.
fn starts_like_json(text: &str) -> bool {
    let is_opening = |character: char| character.is_whitespace() || matches!(character, '[' | '{');
    let (opening, rest) = text.split_at(text.find(|character| !is_opening(character)).unwrap_or(text.len()));
    !opening.trim().is_empty() && (rest.is_empty() || rest.starts_with('"'))
}

fn is_html(head: &Parts, text: &str) -> bool {
    let has_prefix = |text: &[u8], start: &str| {
        text.get(..start.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(start.as_bytes()))
    };
    let text = text.trim_start().as_bytes();
    let is_labelled = head.headers.get(CONTENT_TYPE).is_some_and(|label| has_prefix(label.as_bytes(), "text/html"));
    // A script that fails midway appends its HTML error to its earlier output.
    (is_labelled && (has_prefix(text, "<") || memchr::memmem::find(text, b"</").is_some()))
        || ["<!doctype html", "<html"].iter().any(|start| has_prefix(text, start))
}

/// Returns the first non-empty string at one of `MESSAGE_PATHS` in `body`.
fn find_message_field(body: Node<'_>) -> Option<Cow<'_, str>> {
    MESSAGE_PATHS.iter().filter_map(|path| body.get_path(path)?.as_str()).find(|message| !message.is_empty())
}
