//! One trace per request, with the `request_id` as its trace ID. Spans contain no arguments or results.

mod export;
mod queue;

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{SpanContext, Status, TraceContextExt, TraceState, TracerProvider};
use opentelemetry::{Context, KeyValue, SpanId, TraceFlags, TraceId};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{IdGenerator, Sampler, SdkTracerProvider, SpanData, SpanProcessor};
use tracing::Subscriber;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::registry::LookupSpan;

pub use export::{ExporterError, TraceSettings, Traces};

use self::queue::{Queue, QueuedTrace};
use crate::policy::TargetKind;
use crate::types::{Decision, Phase};
use crate::types::{ErrorType, RequestId};

/// The attributes of a request that its trace and the metrics record. All strings are already masked.
pub struct RequestSummary {
    pub id: RequestId,
    pub time: SystemTime,
    pub duration: Duration,
    pub server: Option<Arc<str>>,
    pub method: Cow<'static, str>,
    pub subject: Option<(TargetKind, String)>,
    pub user: Option<Arc<str>>,
    pub decision: Decision,
    pub error_type: Option<ErrorType>,
    pub would_block: Option<ErrorType>,
}

/// The start of each phase, relative to the start of the request. A phase ends when the next one starts.
type PhaseStarts = [Option<Duration>; 4];

/// The trace of a request that is in flight.
pub(crate) struct Trace {
    /// The server span, which is the parent of the log events for this request.
    span: tracing::Span,
    /// The server span's ID. Child span IDs are derived from it, so they are known before the child spans are built.
    span_id: u64,
    phases: PhaseStarts,
}

/// The trace that the current thread is finishing. A thread-local passes it to `RequestIdGenerator`, because the SDK
/// has no other way to set a span's IDs.
#[derive(Clone, Copy)]
struct FinishedTrace {
    trace_id: TraceId,
    span_id: u64,
    time: SystemTime,
    duration: Duration,
    phases: PhaseStarts,
    is_allowed: bool,
}

thread_local!(static FINISHED_TRACE: Cell<Option<FinishedTrace>> = const { Cell::new(None) });

fn get_child_span_id(span_id: u64, phase: Phase) -> SpanId {
    SpanId::from(span_id ^ (phase as u64 + 1))
}

fn parse_traceparent(header: &[u8]) -> Option<SpanContext> {
    let mut fields = str::from_utf8(header).ok()?.split('-').skip(1);
    let (trace_id, span_id) = (fields.next()?, fields.next()?);
    if trace_id.len() != 32 || span_id.len() != 16 {
        return None;
    }
    let (trace_id, span_id) = (TraceId::from_hex(trace_id).ok()?, SpanId::from_hex(span_id).ok()?);
    Some(SpanContext::new(trace_id, span_id, TraceFlags::default(), true, TraceState::NONE))
}

impl Trace {
    pub fn new(is_exported: bool) -> Self {
        let span = if is_exported { tracing::info_span!(parent: None, "request") } else { tracing::Span::none() };
        // Child IDs differ only in the lowest bits, so setting bit 8 ensures that no ID is zero, which is invalid.
        Self { span, span_id: rand::random::<u64>() | 0x100, phases: [Some(Duration::ZERO), None, None, None] }
    }

    pub fn enter_phase(&mut self, phase: Phase, elapsed: Duration) {
        if let Some(start) = self.phases.get_mut(phase as usize) {
            start.get_or_insert(elapsed);
        }
    }

    /// Returns the `traceparent` header for the upstream request, which names the `upstream` span as the parent.
    pub fn format_traceparent(&self, id: RequestId) -> String {
        const TRACEPARENT_LENGTH: usize = 55;
        let span_id = u64::from_be_bytes(get_child_span_id(self.span_id, Phase::Upstream).to_bytes());
        let mut traceparent = String::with_capacity(TRACEPARENT_LENGTH);
        // Writing to a `String` cannot fail.
        let _ = write!(traceparent, "00-{}-{span_id:016x}-01", id.as_str());
        traceparent
    }

    /// Links this trace to the span that the caller's `traceparent` header names. An invalid header is ignored.
    pub fn link_to_caller(&self, traceparent: &[u8]) {
        if let Some(context) = parse_traceparent(traceparent) {
            self.span.add_link(context);
        }
    }

    pub fn log_warning(&self, id: RequestId, masked_message: &str) {
        tracing::warn!(parent: &self.span, request_id = %id, "{masked_message}");
    }

    pub fn finish(&mut self, request: RequestSummary) {
        let span = std::mem::replace(&mut self.span, tracing::Span::none());
        if span.is_none() {
            return;
        }
        FINISHED_TRACE.set(Some(FinishedTrace {
            trace_id: TraceId::from_bytes(request.id.to_bytes()),
            span_id: self.span_id,
            time: request.time,
            duration: request.duration,
            phases: self.phases,
            is_allowed: request.decision == Decision::Allowed && request.would_block.is_none(),
        }));
        set_span_attributes(&span.context(), request);
        drop(span);
        FINISHED_TRACE.set(None);
    }
}

/// Sets the span's name, status and attributes, following the OpenTelemetry semantic conventions for MCP.
fn set_span_attributes(context: &Context, request: RequestSummary) {
    let span = context.span();
    let mut attributes = Vec::with_capacity(10);
    attributes.push(KeyValue::new("request_id", request.id.as_str().to_owned()));
    attributes.push(KeyValue::new("callward.decision", request.decision.name()));
    if let Some(server) = request.server {
        attributes.push(KeyValue::new("callward.server", server));
    }
    if let Some(user) = request.user {
        attributes.push(KeyValue::new("enduser.id", user));
    }
    if let Some(error_type) = request.would_block {
        attributes.push(KeyValue::new("callward.would_block", error_type.name()));
    }
    if let Some(kind) = request.error_type.map(ErrorType::name) {
        attributes.extend([KeyValue::new("callward.error_type", kind), KeyValue::new("error.type", kind)]);
    }
    if matches!(request.decision, Decision::Blocked | Decision::Failed) {
        span.set_status(Status::error(request.error_type.map_or("abandoned", ErrorType::name)));
    }
    if !request.method.is_empty() {
        match request.subject {
            Some((kind @ (TargetKind::Tool | TargetKind::Prompt), name)) => {
                span.update_name([&request.method, " ", &name].concat());
                let key = if kind == TargetKind::Tool { "gen_ai.tool.name" } else { "gen_ai.prompt.name" };
                attributes.push(KeyValue::new(key, name));
                if kind == TargetKind::Tool {
                    attributes.push(KeyValue::new("gen_ai.operation.name", "execute_tool"));
                }
            }
            // A resource URI can contain personal data like an argument, so it is omitted.
            _ => span.update_name(request.method.clone()),
        }
        attributes.push(KeyValue::new("mcp.method.name", request.method));
    }
    span.set_attributes(attributes);
}

#[derive(Debug)]
struct RequestIdGenerator;

impl IdGenerator for RequestIdGenerator {
    fn new_trace_id(&self) -> TraceId {
        match FINISHED_TRACE.get() {
            Some(finished) => finished.trace_id,
            None => rand::random::<u128>().into(),
        }
    }

    fn new_span_id(&self) -> SpanId {
        match FINISHED_TRACE.get() {
            Some(finished) => finished.span_id.into(),
            None => rand::random::<u64>().into(),
        }
    }
}

#[derive(Debug)]
struct QueueingProcessor(Arc<Queue>);

impl SpanProcessor for QueueingProcessor {
    fn on_start(&self, _: &mut opentelemetry_sdk::trace::Span, _: &Context) {}

    fn on_end(&self, server_span: SpanData) {
        if let Some(finished) = FINISHED_TRACE.get() {
            self.0.push(QueuedTrace { server_span, finished });
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

impl Traces {
    /// Returns the layer that sends `tracing` spans and events to this exporter. Every request is sampled.
    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let provider = SdkTracerProvider::builder()
            .with_sampler(Sampler::AlwaysOn)
            .with_id_generator(RequestIdGenerator)
            .with_span_processor(QueueingProcessor(self.queue.clone()))
            .build();
        tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("callward"))
            .with_context_activation(false)
            .with_tracked_inactivity(false)
            .with_location(false)
            .with_threads(false)
            .with_target(false)
    }
}
