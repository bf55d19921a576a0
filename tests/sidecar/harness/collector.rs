//! An OTLP/HTTP collector that records and decodes the exported spans.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use bytes::Bytes;
use http::HeaderMap;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1 as otlp;
use parking_lot::Mutex;
use prost::Message;
use tokio::task::JoinSet;

use super::wait_for_value;

pub struct Collector {
    pub url: String,
    pub batches: Arc<Mutex<Vec<(HeaderMap, Bytes)>>>,
    _tasks: JoinSet<()>,
}

#[derive(Debug)]
pub struct Span {
    pub otlp: otlp::Span,
    /// The string attributes of the span and of its resource.
    pub attributes: HashMap<String, String>,
}

impl Collector {
    pub async fn start() -> Self {
        Self::start_on_port(0).await
    }

    pub async fn start_on_port(port: u16) -> Self {
        let socket = tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let (url, batches) = (format!("http://{}", socket.local_addr().unwrap()), Arc::<Mutex<Vec<_>>>::default());
        let (mut tasks, received) = (JoinSet::new(), batches.clone());
        let router = Router::new().route(
            "/v1/traces",
            post(async move |headers: HeaderMap, body: Bytes| received.lock().push((headers, body))),
        );
        tasks.spawn(async { axum::serve(socket, router).await.unwrap() });
        Self { url, batches, _tasks: tasks }
    }

    pub fn spans(&self) -> Vec<Span> {
        let get_string_attribute = |attribute: &KeyValue| match attribute.value.clone()?.value? {
            any_value::Value::StringValue(text) => Some((attribute.key.clone(), text)),
            _ => None,
        };
        let (mut spans, batches) = (Vec::new(), self.batches.lock().clone());
        for group in
            batches.into_iter().flat_map(|(_, body)| ExportTraceServiceRequest::decode(body).unwrap().resource_spans)
        {
            let resource = group.resource.unwrap_or_default().attributes;
            for otlp in group.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                spans.push(Span {
                    attributes: resource.iter().chain(&otlp.attributes).filter_map(get_string_attribute).collect(),
                    otlp,
                });
            }
        }
        spans
    }

    /// Waits for the trace of `request_id`, and returns its server span and the child spans.
    pub async fn wait_for_trace(&self, request_id: &str) -> (Span, Vec<Span>) {
        wait_for_value("a trace", async || {
            let trace_spans = self.spans().into_iter().filter(|span| hex::encode(&span.otlp.trace_id) == request_id);
            let (mut roots, children): (Vec<_>, Vec<_>) =
                trace_spans.partition(|span| span.otlp.parent_span_id.is_empty());
            Some((roots.pop()?, children))
        })
        .await
    }
}
