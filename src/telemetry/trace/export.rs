//! Exports spans to a collector over OTLP/HTTP, on a dedicated thread.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use opentelemetry_http::HttpError;
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SpanExporter;
use tokio::sync::{mpsc, oneshot};

use super::queue::{Queue, SPANS_PER_TRACE};
use crate::net::{ClientError, Destination, HttpClient};
use crate::telemetry::metrics::Metrics;

const MAX_RESPONSE_BYTES: usize = 1 << 20;
const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq)]
pub struct TraceSettings {
    /// The collector's URL, including the path for traces.
    pub collector: Destination,
    pub timeout: Duration,
    pub schedule_delay: Duration,
    pub max_queued_spans: usize,
    pub max_batch_spans: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ExporterError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Otlp(#[from] opentelemetry_otlp::ExporterBuildError),
    #[error(transparent)]
    Thread(#[from] std::io::Error),
}

pub struct Traces {
    pub(super) queue: Arc<Queue>,
    flushes: mpsc::Sender<oneshot::Sender<()>>,
}

impl Traces {
    pub fn start(settings: &TraceSettings, metrics: Arc<Metrics>) -> Result<Self, ExporterError> {
        let client = HttpClient::new(settings.collector.clone())?;
        let mut exporter = opentelemetry_otlp::SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(settings.collector.url.as_str())
            .with_http_client(Collector { client, timeout: settings.timeout, metrics: metrics.clone() })
            .build()?;
        exporter.set_resource(&detect_resource());

        let capacity = settings.max_queued_spans.div_ceil(SPANS_PER_TRACE);
        let queue =
            Arc::new(Queue::new(capacity, settings.max_batch_spans.div_ceil(SPANS_PER_TRACE).min(capacity), metrics));
        let (flushes, flush_requests) = mpsc::channel(1);
        let export_loop = run_exporter(exporter, queue.clone(), settings.schedule_delay, flush_requests);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("traces".into()).spawn(move || runtime.block_on(export_loop))?;
        Ok(Self { queue, flushes })
    }

    /// Returns when the queue is empty. It does not return while the collector is down, so callers need a timeout.
    pub async fn flush(&self) {
        let (reply_sender, reply_receiver) = oneshot::channel();
        if self.flushes.send(reply_sender).await.is_ok() {
            let _ = reply_receiver.await;
        }
    }
}

/// Reads `OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES`. The default service name is `callward`.
fn detect_resource() -> Resource {
    let detected = Resource::builder().build();
    match detected.get(&"service.name".into()) {
        Some(name) if !name.as_str().starts_with("unknown_service") => detected,
        _ => Resource::builder().with_service_name("callward").build(),
    }
}

async fn run_exporter(
    exporter: impl SpanExporter,
    queue: Arc<Queue>,
    delay: Duration,
    mut flushes: mpsc::Receiver<oneshot::Sender<()>>,
) {
    loop {
        let (mut min_trace_count, flush) = tokio::select! {
            () = queue.ready.notified() => (queue.batch_size, None),
            () = tokio::time::sleep(delay) => (1, None),
            Some(flush) = flushes.recv() => (1, Some(flush)),
        };

        while queue.len() >= min_trace_count {
            let mut spans = Vec::with_capacity(queue.batch_size.min(queue.len()) * SPANS_PER_TRACE);
            for trace in queue.take_batch() {
                trace.append_spans(&mut spans);
            }
            let span_count = spans.len() as u64;
            if exporter.export(spans).await.is_err() {
                queue.metrics.dropped_spans.inc_by(span_count);
            }
            // After the first export, only a flush sends a partial batch.
            min_trace_count = if flush.is_some() { 1 } else { queue.batch_size };
        }
        if let Some(reply_sender) = flush {
            let _ = reply_sender.send(());
        }
    }
}

struct Collector {
    client: HttpClient,
    timeout: Duration,
    metrics: Arc<Metrics>,
}

impl std::fmt::Debug for Collector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Collector").finish_non_exhaustive()
    }
}

#[async_trait]
impl opentelemetry_http::HttpClient for Collector {
    /// Retries with exponential backoff until the collector responds. Meanwhile `Queue` drops traces when it is full.
    async fn send_bytes(&self, batch: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let mut backoff = INITIAL_BACKOFF;
        loop {
            if let Err(error) = self.client.maintain() {
                tracing::warn!("cannot reload the collector's certificates: {error}");
            }
            let mut request = self.client.build_request(batch.method().clone(), batch.body().clone());
            *request.headers_mut() = batch.headers().clone();
            let result = self.client.fetch(request, MAX_RESPONSE_BYTES, self.timeout).await;
            let cause = match &result {
                Ok(response) if response.status().is_success() => return Ok(result?),
                Ok(response) => format!("the collector answered {}", response.status()),
                Err(error) => error.to_string(),
            };
            self.metrics.export_failures.inc();
            if backoff == INITIAL_BACKOFF {
                tracing::warn!("cannot export spans: {cause}");
            }
            // The OTLP specification defines only 429, 502, 503 and 504 as retryable.
            if result.as_ref().is_ok_and(|response| !matches!(response.status().as_u16(), 429 | 502..=504)) {
                return Ok(result?);
            }
            tokio::time::sleep(backoff).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }
}
