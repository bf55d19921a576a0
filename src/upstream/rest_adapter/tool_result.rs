//! The outcome of a call, and its conversion to an MCP tool result.

use std::borrow::Cow;

use super::schemas::ReturnType;
use super::spec::DeclaredError;
use crate::protocol::json::{Node, quote_string};
use crate::protocol::mcp::{META_ERROR, META_WRAPPED};

pub enum CallOutcome<'a> {
    /// JSON with the backend's original formatting and number literals.
    Json(Cow<'a, str>),
    Text(&'a str),
    Empty,
    Declared(&'a DeclaredError),
    /// An undeclared error, with a message from the backend.
    Failed(Cow<'a, str>),
}

impl<'a> CallOutcome<'a> {
    pub fn from_node(value: Node<'a>) -> Self {
        Self::Json(value.raw_json().into())
    }

    /// Returns the tool result as JSON. A success without the declared result has no `structuredContent`, so the
    /// pipeline withholds it.
    pub fn into_result(self, returns: ReturnType) -> String {
        match self {
            Self::Json(json) if json == "null" => build_result(None, &[]),
            Self::Json(json) => match (returns, json.starts_with('{')) {
                (ReturnType::Object | ReturnType::Undeclared, true) => build_result(Some(&json), &[STRUCTURED, &json]),
                (ReturnType::Object, false) => build_result(Some(&json), &[]),
                (ReturnType::Wrapped | ReturnType::Undeclared, _) => {
                    let wrapped = [r#"{"result":"#, &json, "}"].concat();
                    build_result(Some(&wrapped), &[STRUCTURED, &wrapped, r#","_meta":{""#, META_WRAPPED, r#"":true}"#])
                }
            },
            Self::Text(text) => build_result(Some(text), &[]),
            Self::Empty => build_result(None, &[]),
            Self::Declared(DeclaredError { code, message }) => {
                let meta = format!(r#","_meta":{{"{META_ERROR}":{{"code":{}}}}}"#, quote_string(code));
                build_result(Some(message), &[IS_ERROR, &meta])
            }
            Self::Failed(message) => build_result(Some(&message), &[IS_ERROR]),
        }
    }
}

const STRUCTURED: &str = r#","structuredContent":"#;
const IS_ERROR: &str = r#","isError":true"#;

/// Always includes `resultType`, because a stored result may be replayed in any revision, and session-based clients
/// ignore it.
fn build_result(text: Option<&str>, extra_members: &[&str]) -> String {
    let text = text.map(quote_string);
    let mut parts = vec![r#"{"resultType":"complete","content":["#];
    if let Some(text) = &text {
        parts.extend([r#"{"type":"text","text":"#, text, "}"]);
    }
    parts.push("]");
    parts.extend(extra_members);
    parts.push("}");
    parts.concat()
}
