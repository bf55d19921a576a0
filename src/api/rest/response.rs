//! Converts the pipeline's output to the one plain result that a REST caller gets.

use bytes::Bytes;
use futures_util::StreamExt;
use http::StatusCode;

use crate::pipeline::{PipelineOutput, StreamItem};
use crate::protocol::json::{Document, Node, Type};
use crate::protocol::mcp::{META_ERROR, META_WRAPPED};
use crate::types::{ErrorType, Executed, RequestError};
use crate::upstream::upstream_error;

const DEFAULT_ERROR_MESSAGE: &str = "The tool failed.";

/// A filtered JSON-RPC response.
pub struct RpcResponse {
    status: StatusCode,
    message: Document,
    executed: Executed,
    pub is_masked: bool,
}

impl RpcResponse {
    /// Notifications that precede the response on a stream are dropped.
    pub async fn from_output(output: PipelineOutput, json_depth: usize) -> Result<Self, RequestError> {
        let no_response = || upstream_error(Executed::Unknown, "no response");
        let (status, response) = match output {
            PipelineOutput::Message { status, response, .. } => (status, response),
            PipelineOutput::Refused(error) => return Err(error.error),
            PipelineOutput::Empty(_) => return Err(no_response()),
            PipelineOutput::Stream { mut items, .. } => loop {
                match items.next().await.ok_or_else(no_response)? {
                    StreamItem::Final { response, .. } => break (StatusCode::OK, response),
                    StreamItem::Refused(error) => return Err(error.error),
                    StreamItem::Event { .. } => {}
                }
            },
        };
        let executed = response.executed();
        let is_masked = response.is_masked();
        let message = Document::parse_with_max_depth(response.into_body(), json_depth).map_err(|_| no_response())?;
        Ok(Self { status, message, executed, is_masked })
    }

    pub fn result(&self) -> Result<Node<'_>, RequestError> {
        if !self.status.is_success() {
            let message = format!("The tool server rejected the request with status {}.", self.status.as_u16());
            return Err(ErrorType::UpstreamError.to_error(message).with_executed(self.executed));
        }
        let root = self.message.root();
        if let Some(error) = root.get_non_null("error") {
            let message = error.get_str("message").unwrap_or(DEFAULT_ERROR_MESSAGE.into());
            return Err(ErrorType::ToolExecutionFailed.to_error(message).with_executed(self.executed));
        }
        root.get("result").ok_or_else(|| upstream_error(Executed::Unknown, "no result"))
    }

    /// Returns the tool's structured content, or else `{"content": …}`. The JSON is in three parts, to avoid a copy.
    pub fn into_tool_result(self) -> Result<[Bytes; 3], RequestError> {
        let result = self.result()?;
        if result.get("isError").and_then(Node::as_bool) == Some(true) {
            return Err(to_tool_error(result));
        }
        let slice_node = |node: Node<'_>| self.message.bytes().slice(node.span());
        let Some(structured) = result.get_non_null("structuredContent") else {
            return Ok([r#"{"content":"#.into(), result.get("content").map_or("[]".into(), slice_node), "}".into()]);
        };
        let value = match structured.get("result") {
            Some(inner) if is_wrapped(result) => inner,
            _ => structured,
        };
        Ok([Bytes::new(), slice_node(value), Bytes::new()])
    }
}

fn to_tool_error(result: Node<'_>) -> RequestError {
    let blocks = result.get("content").into_iter().flat_map(Node::elements);
    let texts: Vec<_> = blocks.filter_map(|block| block.get_str("text")).collect();
    let message = if texts.is_empty() { DEFAULT_ERROR_MESSAGE.to_owned() } else { texts.join("\n") };
    let error = ErrorType::ToolExecutionFailed.to_error(message).with_executed(Executed::Yes);
    match result.get_path(&["_meta", META_ERROR]).and_then(|declared| declared.get_str("code")) {
        Some(code) => error.with_details(|details| details.code = Some(code.into_owned())),
        None => error,
    }
}

/// Whether the value of `owner`, a result or a tool, was wrapped in an object for MCP.
fn is_wrapped(owner: Node<'_>) -> bool {
    owner.get_path(&["_meta", META_WRAPPED]).and_then(Node::as_bool) == Some(true)
}

/// Returns the JSON text of the schema of the result that this API gives for `tool`.
pub fn get_output_schema(tool: Node<'_>) -> &str {
    let Some(schema) = tool.get("outputSchema").filter(|schema| schema.kind() == Type::Object) else { return "{}" };
    match schema.get_path(&["properties", "result"]) {
        Some(inner) if is_wrapped(tool) => inner.raw_json(),
        _ => schema.raw_json(),
    }
}
