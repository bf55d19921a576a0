//! A JSON-RPC request from the client.

use crate::protocol::json::{Document, Node};
use crate::protocol::mcp::{META_VERSION, Method, ProtocolMode};

pub struct ClientRequest {
    /// The request's ID as JSON text.
    pub id: String,
    pub message: Document,
}

impl ClientRequest {
    pub fn method(&self) -> Option<Method> {
        Method::from_name(&self.message.root().get_str("method")?)
    }

    pub fn protocol_mode(&self) -> ProtocolMode {
        if self.get_meta(META_VERSION).is_some() { ProtocolMode::Stateless } else { ProtocolMode::Stateful }
    }

    pub fn get_param(&self, key: &str) -> Option<Node<'_>> {
        self.message.root().get_path(&["params", key])
    }

    pub fn get_meta(&self, key: &str) -> Option<Node<'_>> {
        self.message.root().get_path(&["params", "_meta", key])
    }
}
