//! The reasons why a request through the bridge gets no MCP response.

use std::time::Duration;

use http::StatusCode;

use crate::desktop::token_source::TokenError;
use crate::net::{BodyError, SendError, SseReadError};
use crate::protocol::sse::EventTooLarge;
use crate::types::Executed;
use crate::upstream::infer_executed_from_status;

#[derive(Debug, thiserror::Error)]
pub enum BridgeError {
    #[error(transparent)]
    Token(#[from] TokenError),
    /// The connection failed before callward could have received the request.
    #[error(transparent)]
    NotSent(NetworkError),
    #[error(transparent)]
    Network(#[from] NetworkError),
    #[error("callward returned {status}{} and no MCP response", format_detail(message.as_deref()))]
    NoMcpResponse { status: StatusCode, message: Option<String> },
    #[error("the stream ended before the response")]
    StreamEnded,
    #[error("the stream was interrupted: {0}")]
    StreamInterrupted(Box<Self>),
    #[error("the stream cannot be resumed: {0}")]
    StreamNotResumable(Box<Self>),
    #[error("the session has ended and cannot be reopened: {0}")]
    SessionLost(Box<Self>),
    #[error("initialize failed: {0}")]
    InitializeRejected(String),
    #[error("the server now uses another protocol version; restart the client")]
    ProtocolVersionChanged,
}

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error(transparent)]
    Send(#[from] SendError),
    #[error(transparent)]
    Body(#[from] BodyError),
    #[error(transparent)]
    EventStream(#[from] SseReadError),
    #[error(transparent)]
    EventTooLarge(#[from] EventTooLarge),
    #[error("no data arrived for {} (--timeout)", humantime::format_duration(*.0))]
    Timeout(Duration),
}

impl BridgeError {
    /// Whether the client's request may have run.
    pub fn executed(&self) -> Executed {
        match self {
            Self::Token(_) | Self::NotSent(_) | Self::SessionLost(_) => Executed::No,
            Self::NoMcpResponse { status, .. } if status.is_client_error() => infer_executed_from_status(*status),
            _ => Executed::Unknown,
        }
    }
}

fn format_detail(message: Option<&str>) -> String {
    match message {
        Some(message) => format!(" ({message})"),
        None => String::new(),
    }
}
