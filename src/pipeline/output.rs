//! The output of the pipeline. Its types admit no byte from an upstream that has not been filtered.

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{HeaderValue, StatusCode};

use super::response::{FilteredResponse, ScannedMessage};
use crate::protocol::sse::Event;
use crate::types::RequestError;

/// `session` is the sealed ID of the session that the request created, if any.
pub enum PipelineOutput {
    /// The request has no JSON-RPC response: it is a notification, a client's response or the end of a session.
    Empty(StatusCode),
    Message {
        status: StatusCode,
        session: Option<HeaderValue>,
        response: FilteredResponse,
    },
    Stream {
        session: Option<HeaderValue>,
        items: BoxStream<'static, StreamItem>,
    },
    Refused(ErrorResponse),
}

pub enum StreamItem {
    Event {
        fields: EventFields,
        data: EventData,
    },
    /// The response, which ends the stream.
    Final {
        fields: EventFields,
        response: FilteredResponse,
    },
    /// An error in place of the response.
    Refused(ErrorResponse),
}

#[derive(Default)]
pub struct EventFields {
    /// The sealed event ID.
    pub id: Option<String>,
    pub retry: Option<u64>,
}

impl EventFields {
    pub fn into_event(self, data: Option<Bytes>) -> Event {
        Event { id: self.id, retry: self.retry, name: None, data }
    }
}

pub enum EventData {
    Absent,
    /// An empty `data` field, with which a server gives the client an event ID before any message.
    Empty,
    Message(ScannedMessage),
}

impl EventData {
    pub fn into_bytes(self) -> Option<Bytes> {
        match self {
            Self::Absent => None,
            Self::Empty => Some(Bytes::new()),
            Self::Message(message) => Some(message.into_bytes()),
        }
    }
}

pub struct ErrorResponse {
    pub error: RequestError,
    pub request: RpcRequestInfo,
}

/// For an error that occurs before the JSON-RPC message is parsed, or in the REST API.
impl From<RequestError> for ErrorResponse {
    fn from(error: RequestError) -> Self {
        Self { error, request: RpcRequestInfo::default() }
    }
}

/// What an error response needs to know of the JSON-RPC request, as far as it could be parsed.
#[derive(Clone, Default)]
pub struct RpcRequestInfo {
    /// The JSON text of the request's ID.
    pub id: Option<String>,
    pub is_tool_call: bool,
    pub is_stateless: bool,
}
