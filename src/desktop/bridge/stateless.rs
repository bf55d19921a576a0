//! Requests of the stateless revision (2026-07-28).

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Map, Value};

use super::error::BridgeError;
use super::mcp_headers::ToolCache;
use super::parse_message;
use super::request::ClientRequest;
use super::transport::Transport;
use crate::protocol::json::{Document, JsonError, Node};
use crate::protocol::mcp::{META_CAPABILITIES, META_VERSION, Method};
use crate::protocol::rpc;

const MAX_TOOL_PAGES: usize = 100;

pub struct StatelessClient {
    transport: Arc<Transport>,
    tools: ToolCache,
}

impl StatelessClient {
    pub fn new(transport: Arc<Transport>) -> Self {
        Self { transport, tools: ToolCache::default() }
    }

    /// Sends `request` and returns its response. If callward refuses a tool call for a missing or stale
    /// `Mcp-Param-*` header, the call is sent once more with headers from a new tool list.
    pub async fn send_request(&self, request: &ClientRequest) -> Result<Document, BridgeError> {
        let client = &self.transport.client;
        let headers = self.tools.build_headers(request);
        let mut http_response = client.post_message(&headers, request.message.bytes()).await?;
        if request.method() == Some(Method::CallTool)
            && http_response.status == StatusCode::BAD_REQUEST
            && http_response.error_code() == Some(rpc::HEADER_MISMATCH)
        {
            self.refresh_tools(request).await;
            let new_headers = self.tools.build_headers(request);
            if http_response.is_marked_unexecuted() && new_headers != headers {
                http_response = client.post_message(&new_headers, request.message.bytes()).await?;
            }
        }
        let response = self.transport.read_response(&request.id, http_response, None).await?;
        if request.method() == Some(Method::ListTools) {
            self.tools.add_tools(&response);
        }
        Ok(response)
    }

    /// Reads all pages of `tools/list` into the cache. It stops at the first failure without reporting it, because
    /// the client then receives the original error of `call`.
    async fn refresh_tools(&self, call: &ClientRequest) {
        let mut cursor = None;
        for _ in 0..MAX_TOOL_PAGES {
            let Ok(request) = build_list_request(call, cursor) else { return };
            let Ok(page) = self.fetch_tool_page(&request).await else { return };
            self.tools.add_tools(&page);
            match page.root().get_path(&["result", "nextCursor"]).map(Node::to_value) {
                Some(next_cursor @ Value::String(_)) => cursor = Some(next_cursor),
                _ => return,
            }
        }
    }

    async fn fetch_tool_page(&self, request: &ClientRequest) -> Result<Document, BridgeError> {
        let headers = self.tools.build_headers(request);
        let http_response = self.transport.client.post_message(&headers, request.message.bytes()).await?;
        self.transport.read_response(&request.id, http_response, None).await
    }
}

/// Builds a `tools/list` request with the ID, protocol version and client capabilities of `call`.
fn build_list_request(call: &ClientRequest, cursor: Option<Value>) -> Result<ClientRequest, JsonError> {
    let mut meta = Map::new();
    for key in [META_VERSION, META_CAPABILITIES] {
        if let Some(value) = call.get_meta(key) {
            meta.insert(key.to_owned(), value.to_value());
        }
    }
    let mut params = Map::new();
    params.insert("_meta".into(), meta.into());
    if let Some(cursor) = cursor {
        params.insert("cursor".into(), cursor);
    }
    let message = rpc::build_request(&call.id, Method::ListTools.name(), &Value::Object(params).to_string());
    Ok(ClientRequest { id: call.id.clone(), message: parse_message(message)? })
}
