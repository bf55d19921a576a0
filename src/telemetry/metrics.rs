//! Prometheus metrics. Every label value comes from the configuration or from a fixed list, never from a caller.

use std::sync::Arc;

use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::trace::RequestSummary;
use crate::types::ErrorType;

const DURATION_BUCKETS_SECONDS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];

type Labels<const N: usize> = [(&'static str, String); N];
type Histograms<L> = Family<L, Histogram, fn() -> Histogram>;

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct RequestLabels {
    server: String,
    rule: String,
    decision: &'static str,
    error_type: &'static str,
}

pub struct Metrics {
    /// `None` if no admin listener is configured. Requests are then not counted.
    registry: Option<Registry>,
    requests: Family<RequestLabels, Counter>,
    would_block: Family<Labels<2>, Counter>,
    findings: Family<Labels<2>, Counter>,
    durations: Histograms<Labels<1>>,
    reload_failures: Family<Labels<1>, Counter>,
    pub store_duration: Histogram,
    pub store_failures: Counter,
    pub dropped_spans: Counter,
    pub export_failures: Counter,
    pub failed_handshakes: Counter,
    pub throttled_refusals: Counter,
    pub invalid_stdio_lines: Counter,
    pub connections: Gauge,
    pub buffered_bytes: Gauge,
    pub audit_writable: Gauge,
    pub certificate_expiry: Gauge,
}

impl Metrics {
    pub fn new(is_enabled: bool) -> Self {
        let mut metrics = Self {
            registry: None,
            requests: Family::default(),
            would_block: Family::default(),
            findings: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS_SECONDS)),
            reload_failures: Family::default(),
            store_duration: Histogram::new(DURATION_BUCKETS_SECONDS),
            store_failures: Counter::default(),
            dropped_spans: Counter::default(),
            export_failures: Counter::default(),
            failed_handshakes: Counter::default(),
            throttled_refusals: Counter::default(),
            invalid_stdio_lines: Counter::default(),
            connections: Gauge::default(),
            buffered_bytes: Gauge::default(),
            audit_writable: Gauge::default(),
            certificate_expiry: Gauge::default(),
        };
        // These series are created at zero, so that PromQL's `increase()` detects the first failure.
        for part in ["configuration", "certificates", "keys", "upstream", "audit"] {
            drop(metrics.reload_failures.get_or_create(&[("part", part.to_owned())]));
        }
        if is_enabled {
            metrics.registry = Some(metrics.create_registry());
        }
        metrics
    }

    fn create_registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("callward");
        registry.register("requests", "Requests, by decision", self.requests.clone());
        registry.register("would_block", "Requests that monitor mode let through", self.would_block.clone());
        registry.register("findings", "Findings of the output scan", self.findings.clone());
        registry.register("request_duration_seconds", "Time from request to record", self.durations.clone());
        registry.register("reload_failures", "Reloads and key fetches that failed", self.reload_failures.clone());
        registry.register("store_duration_seconds", "Time of a store operation", self.store_duration.clone());
        registry.register("store_failures", "Store operations that failed", self.store_failures.clone());
        registry.register("dropped_spans", "Spans that were never exported", self.dropped_spans.clone());
        registry.register("export_failures", "Failed attempts to export spans", self.export_failures.clone());
        registry.register("failed_handshakes", "TLS handshakes that failed", self.failed_handshakes.clone());
        registry.register(
            "slowed_refusals",
            "Refusals that were delayed, during a flood",
            self.throttled_refusals.clone(),
        );
        registry.register(
            "stray_lines",
            "Lines from stdio servers that were not MCP",
            self.invalid_stdio_lines.clone(),
        );
        registry.register("connections", "Open client connections", self.connections.clone());
        registry.register(
            "buffered_bytes",
            "Bytes that count against the buffered_bytes limit",
            self.buffered_bytes.clone(),
        );
        registry.register("audit_writable", "1 while the audit log can be written", self.audit_writable.clone());
        registry.register(
            "certificate_expiry_timestamp_seconds",
            "When the server certificate expires",
            self.certificate_expiry.clone(),
        );
        registry
    }

    pub fn is_enabled(&self) -> bool {
        self.registry.is_some()
    }

    /// Returns all metrics in the OpenMetrics text format.
    pub fn render(&self) -> String {
        let mut text = String::new();
        if let Some(registry) = &self.registry {
            // Writing to memory cannot fail.
            let _ = prometheus_client::encoding::text::encode(&mut text, registry);
        }
        text
    }

    pub(crate) fn count_request(&self, request: &RequestSummary, rule: Option<&Arc<str>>) {
        if !self.is_enabled() {
            return;
        }
        let server = escape_label(request.server.as_ref());
        if let Some(kind) = request.would_block {
            self.would_block.get_or_create(&[("server", server.clone()), ("error_type", kind.name().into())]).inc();
        }
        self.durations.get_or_create(&[("server", server.clone())]).observe(request.duration.as_secs_f64());
        let decision = request.decision.name();
        let error_type = request.error_type.map_or("", ErrorType::name);
        self.requests.get_or_create(&RequestLabels { server, rule: escape_label(rule), decision, error_type }).inc();
    }

    pub(crate) fn count_finding(&self, server: Option<&Arc<str>>, kind: &str) {
        self.findings.get_or_create(&[("server", escape_label(server)), ("kind", escape_label(Some(&kind)))]).inc();
    }

    pub fn count_reload_failure(&self, part: &'static str) {
        self.reload_failures.get_or_create(&[("part", part.to_owned())]).inc();
    }
}

/// Replaces quotes, backslashes and line feeds, which the encoder does not escape. `None` is the empty label.
fn escape_label(value: Option<&impl AsRef<str>>) -> String {
    match value {
        Some(value) => value.as_ref().replace(['"', '\\', '\n'], "_"),
        None => String::new(),
    }
}
