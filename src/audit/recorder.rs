//! The destinations of a record: the audit log, traces and metrics.

use std::sync::Arc;

use super::Fields;
use super::writer::AuditLog;
use crate::crypto::{Purpose, Secret};
use crate::scan::LogMasker;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::trace::Traces;

/// The audit log, trace exporter and metrics that all requests share.
pub struct Recorder {
    pub audit: Arc<AuditLog>,
    pub traces: Option<Traces>,
    pub metrics: Arc<Metrics>,
    pub masker: Arc<LogMasker>,
}

impl Recorder {
    /// Writes a record with `event` set to `name`, without waiting for it. `add_fields` adds its other fields.
    pub fn write_event(&self, name: &str, add_fields: impl FnOnce(&mut Fields<'_>)) {
        let mut fields = Fields::new(&self.masker);
        fields.add_trusted("event", name);
        add_fields(&mut fields);
        self.audit.append(std::time::SystemTime::now(), fields.as_bytes());
        self.audit.flush_soon();
    }
}

/// Creates a masker whose digests are keyed by `secret`.
pub fn create_log_masker(secret: &Secret) -> LogMasker {
    let digester = secret.derive_hmac_key(Purpose::LogDigest);
    LogMasker::new(move |value| digester.compute_digest(&[value]))
}
