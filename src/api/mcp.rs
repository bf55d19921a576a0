//! The MCP API, over Streamable HTTP.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method};

use super::error_response::{ErrorRenderer, build_json_response};
use crate::pipeline::{ErrorResponse, Input, PipelineOutput, Request, RequestContext, StreamItem, process_request};
use crate::protocol::headers::{EVENT_STREAM, SESSION_ID};
use crate::protocol::json::Document;
use crate::protocol::sse::Event;

/// `message` is the body of a POST.
pub async fn handle_mcp(
    context: RequestContext,
    renderer: &ErrorRenderer,
    head: Parts,
    message: Option<Document>,
) -> Result<Response, ErrorResponse> {
    let input = match message {
        Some(message) => Input::Message(message),
        None if head.method == Method::DELETE => Input::EndSession,
        None => Input::Listen,
    };
    let request = Request { input, headers: head.headers, is_mcp_client: true };
    let (mut response, session) = match process_request(context, request).await {
        PipelineOutput::Refused(error) => return Err(error),
        PipelineOutput::Message { status, session, response } => {
            (build_json_response(status, response.into_body()), session)
        }
        PipelineOutput::Stream { session, items } => (build_stream_response(items, renderer.clone()), session),
        PipelineOutput::Empty(status) => {
            let mut response = Response::new(Body::empty());
            *response.status_mut() = status;
            (response, None)
        }
    };
    if let Some(session) = session {
        response.headers_mut().insert(SESSION_ID, session);
    }
    Ok(response)
}

fn build_stream_response(items: BoxStream<'static, StreamItem>, renderer: ErrorRenderer) -> Response {
    let chunks = items.flat_map(move |item| {
        let event = match item {
            StreamItem::Event { fields, data } => fields.into_event(data.into_bytes()),
            StreamItem::Final { fields, response } => fields.into_event(Some(response.into_body())),
            StreamItem::Refused(error) => Event::from_message(renderer.render_mcp_body(&error)),
        };
        let chunks = event.encode().into_iter().filter(|chunk| !chunk.is_empty());
        futures_util::stream::iter(chunks.map(Ok::<_, Infallible>))
    });
    let mut response = Response::new(Body::from_stream(chunks));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, EVENT_STREAM);
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store, no-transform"));
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}
