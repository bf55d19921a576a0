//! The `mcp` kind: a server on Streamable HTTP.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use http::header::{ACCEPT, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, Method, StatusCode};

use super::http_transport::{HttpTransport, HttpTransportSettings};
use super::{
    Events, LoadError, ReplyBody, Upstream, UpstreamAction, UpstreamCapabilities, UpstreamReply, UpstreamRequest,
    build_status_error, get_status_hint, upstream_error,
};
use crate::net::{MemoryBudget, ResponseBody, SseBody};
use crate::protocol::headers::{EVENT_STREAM, JSON, JSON_OR_EVENT_STREAM, MediaType, SESSION_ID};
use crate::protocol::sse::Event;
use crate::types::{Executed, RequestError};

pub struct McpServer(HttpTransport);

impl McpServer {
    pub fn new(settings: HttpTransportSettings) -> Result<Self, LoadError> {
        HttpTransport::new(settings).map(Self)
    }
}

#[async_trait]
impl Upstream for McpServer {
    async fn send(&self, upstream_request: &UpstreamRequest) -> Result<UpstreamReply, RequestError> {
        let (method, body, accept) = match &upstream_request.action {
            UpstreamAction::Post(payload) => (Method::POST, payload.body.clone(), JSON_OR_EVENT_STREAM),
            UpstreamAction::Listen => (Method::GET, Bytes::new(), EVENT_STREAM),
            UpstreamAction::EndSession => (Method::DELETE, Bytes::new(), JSON_OR_EVENT_STREAM),
        };
        let mut headers = upstream_request.headers.clone();
        headers.insert(ACCEPT, accept);
        if !body.is_empty() {
            headers.insert(CONTENT_TYPE, JSON);
        }
        if let Some(session) = upstream_request.session_state.session() {
            headers.insert(SESSION_ID, session.clone());
        }
        let mut request = self.0.client.build_request(method, body);
        *request.headers_mut() = headers;

        let (response, credentials) = self.0.send(request, upstream_request).await?;
        let (head, body) = response.into_parts();
        check_status(head.status, &head.headers)?;
        let body = match MediaType::from_headers(&head.headers) {
            MediaType::EventStream => ReplyBody::Events(stream_events(
                body,
                self.0.limits.response_bytes,
                upstream_request.memory_budget.clone(),
            )),
            // The media type is ignored: the pipeline accepts a body only if it parses as JSON-RPC.
            _ => match self.0.read_body(body, upstream_request).await? {
                bytes if bytes.is_empty() => ReplyBody::Empty,
                bytes => ReplyBody::Buffered(bytes),
            },
        };
        // The ID is copied, since the parsed header would keep the connection's whole read buffer alive.
        let session = head.headers.get(SESSION_ID).and_then(|session| session.as_bytes().try_into().ok());
        Ok(UpstreamReply { session, credentials, ..UpstreamReply::new(head.status, body) })
    }

    fn maintain(&self) -> Result<(), LoadError> {
        self.0.maintain()
    }

    fn capabilities(&self) -> UpstreamCapabilities {
        UpstreamCapabilities {
            requires_caller: self.0.requires_caller(),
            knows_user: true,
            ..UpstreamCapabilities::default()
        }
    }
}

/// Returns an error with a hint for the operator if `status` indicates a configuration error.
fn check_status(status: StatusCode, headers: &HeaderMap) -> Result<(), RequestError> {
    let Some(advice) = get_status_hint(status) else { return Ok(()) };
    // The query of a redirect can hold a credential, so it is not logged.
    let reason = match headers.get(LOCATION).and_then(|value| value.to_str().ok()?.split('?').next()) {
        Some(location) => format!("the upstream answered {status} and redirects to {location}: {advice}"),
        None => format!("the upstream answered {status}: {advice}"),
    };
    Err(build_status_error(status, reason))
}

/// Reads no more of the body than the consumer has asked for, which gives back-pressure.
fn stream_events(body: ResponseBody, max_bytes: usize, memory_budget: MemoryBudget) -> Events {
    let state = (SseBody::new(body, max_bytes), memory_budget);
    let next = |(mut body, memory_budget)| async move {
        Ok(next_event(&mut body, &memory_budget).await?.map(|event| (event, (body, memory_budget))))
    };
    futures_util::stream::try_unfold(state, next).boxed()
}

async fn next_event(body: &mut SseBody, memory_budget: &MemoryBudget) -> Result<Option<Event>, RequestError> {
    let mut reservation = memory_budget.create_reservation();
    loop {
        if let Some(mut event) =
            body.next_buffered_event().map_err(|error| upstream_error(Executed::Unknown, error.to_string()))?
        {
            event.data = event.data.map(|data| reservation.attach_to(data));
            return Ok(Some(event));
        }
        reservation.grow_to(body.buffered_bytes()).await.map_err(|error| error.with_executed(Executed::Unknown))?;
        if !body.read_frame().await.map_err(|error| upstream_error(Executed::Unknown, error.to_string()))? {
            return Ok(None);
        }
    }
}
