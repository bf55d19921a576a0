//! The queue of traces that wait for export. When it is full, the traces of allowed calls are dropped first. The SDK's
//! batch processor has no such priority, which is why it is not used.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use opentelemetry::trace::{SpanContext, SpanKind, Status, TraceState};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{FinishedTrace, get_child_span_id};
use crate::telemetry::metrics::Metrics;
use crate::types::Phase;

/// A trace has one server span and at most one child span for each phase.
pub const SPANS_PER_TRACE: usize = 5;

const PHASES: [(Phase, &str, SpanKind); 4] = [
    (Phase::Checks, "checks", SpanKind::Internal),
    (Phase::Store, "store", SpanKind::Internal),
    (Phase::Upstream, "upstream", SpanKind::Client),
    (Phase::Scan, "scan", SpanKind::Internal),
];

pub struct QueuedTrace {
    pub server_span: SpanData,
    pub(super) finished: FinishedTrace,
}

impl QueuedTrace {
    fn span_count(&self) -> u64 {
        1 + self.finished.phases.iter().flatten().count() as u64
    }

    /// Builds the child spans from the recorded times. It runs on the exporter's thread, not in the request.
    pub fn append_spans(self, spans: &mut Vec<SpanData>) {
        let Self { mut server_span, finished } = self;
        let mut end = finished.time + finished.duration;
        server_span.span_kind = SpanKind::Server;
        server_span.start_time = finished.time;
        server_span.end_time = end;
        let parent = &server_span.span_context;
        for ((phase, name, span_kind), start) in PHASES.into_iter().zip(finished.phases).rev() {
            let Some(start_time) = start.map(|start| finished.time + start) else { continue };
            let id = get_child_span_id(finished.span_id, phase);
            spans.push(SpanData {
                span_context: SpanContext::new(parent.trace_id(), id, parent.trace_flags(), false, TraceState::NONE),
                parent_span_id: parent.span_id(),
                parent_span_is_remote: false,
                span_kind,
                name: name.into(),
                start_time,
                end_time: std::mem::replace(&mut end, start_time),
                attributes: Vec::new(),
                dropped_attributes_count: 0,
                events: SpanEvents::default(),
                links: SpanLinks::default(),
                status: Status::Unset,
                instrumentation_scope: server_span.instrumentation_scope.clone(),
            });
        }
        spans.push(server_span);
    }
}

pub struct Queue {
    pending: Mutex<PendingTraces>,
    capacity: usize,
    pub batch_size: usize,
    /// Notified when the queue contains `batch_size` traces.
    pub ready: Notify,
    pub metrics: Arc<Metrics>,
}

#[derive(Default)]
struct PendingTraces {
    allowed: VecDeque<QueuedTrace>,
    not_allowed: VecDeque<QueuedTrace>,
}

impl Queue {
    /// `capacity` and `batch_size` are numbers of traces, not of spans.
    pub fn new(capacity: usize, batch_size: usize, metrics: Arc<Metrics>) -> Self {
        Self { pending: Mutex::default(), capacity, batch_size, ready: Notify::new(), metrics }
    }

    pub fn push(&self, trace: QueuedTrace) {
        let PendingTraces { allowed, not_allowed } = &mut *self.pending.lock();
        if trace.finished.is_allowed {
            allowed.push_back(trace)
        } else {
            not_allowed.push_back(trace)
        }
        let length = allowed.len() + not_allowed.len();
        if length > self.capacity
            && let Some(dropped) = allowed.pop_front().or_else(|| not_allowed.pop_back())
        {
            self.metrics.dropped_spans.inc_by(dropped.span_count());
        }
        if length == self.batch_size {
            self.ready.notify_one();
        }
    }

    pub fn len(&self) -> usize {
        let pending = self.pending.lock();
        pending.allowed.len() + pending.not_allowed.len()
    }

    /// Removes up to `batch_size` traces, those of calls that were not allowed first.
    pub fn take_batch(&self) -> Vec<QueuedTrace> {
        let PendingTraces { allowed, not_allowed } = &mut *self.pending.lock();
        let not_allowed_count = not_allowed.len().min(self.batch_size);
        let allowed_count = allowed.len().min(self.batch_size - not_allowed_count);
        not_allowed.drain(..not_allowed_count).chain(allowed.drain(..allowed_count)).collect()
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Queue").finish_non_exhaustive()
    }
}
