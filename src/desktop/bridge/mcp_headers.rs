//! The `Mcp-*` headers in which a request of the stateless revision repeats parts of its body.

use std::collections::HashMap;

use http::HeaderMap;
use parking_lot::Mutex;

use super::request::ClientRequest;
use crate::catalog::{SchemaOrigin, ToolDefinition};
use crate::protocol::headers::{METHOD, NAME, PROTOCOL_VERSION, encode_mcp_header};
use crate::protocol::json::{Document, Node};
use crate::protocol::mcp::{META_VERSION, Method};

/// The tool definitions received so far, by name. Their schemas select the arguments for `Mcp-Param-*` headers.
#[derive(Default)]
pub struct ToolCache(Mutex<HashMap<String, ToolDefinition>>);

impl ToolCache {
    /// Adds or replaces the tools in a `tools/list` response.
    pub fn add_tools(&self, response: &Document) {
        let Some(definitions) = response.root().get_path(&["result", "tools"]) else { return };
        let mut tools = self.0.lock();
        for definition in definitions.elements() {
            if let Some(name) = definition.get_str("name")
                && let Some(tool) = ToolDefinition::new(definition, SchemaOrigin::Upstream)
            {
                tools.insert(name.into_owned(), tool);
            }
        }
    }

    pub fn build_headers(&self, request: &ClientRequest) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(version) = request.get_meta(META_VERSION).and_then(Node::as_str) {
            headers.insert(PROTOCOL_VERSION, encode_mcp_header(&version));
        }
        if let Some(method) = request.message.root().get_str("method") {
            headers.insert(METHOD, encode_mcp_header(&method));
        }
        let Some(name_key) = request.method().and_then(Method::name_parameter) else { return headers };
        let Some(name) = request.get_param(name_key).and_then(Node::as_str) else { return headers };
        headers.insert(NAME, encode_mcp_header(&name));
        // An invalid definition adds no headers. callward refuses a call to such a tool and reports the cause.
        if request.method() == Some(Method::CallTool)
            && let Some(definition) = self.0.lock().get(&*name)
            && let Ok(tool) = definition.compile_tool(|_| {})
        {
            tool.add_parameter_headers(request.get_param("arguments"), &mut headers);
        }
        headers
    }
}
