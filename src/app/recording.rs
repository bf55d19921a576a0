//! Starts the audit log, the traces, the metrics and the process log.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tracing::subscriber::SetGlobalDefaultError;
use tracing_subscriber::layer::SubscriberExt;

use crate::audit::writer::AuditLog;
use crate::audit::{Recorder, create_log_masker};
use crate::config::StaticConfig;
use crate::telemetry::log::ProcessLog;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::trace::{ExporterError, Traces};

#[derive(Debug, thiserror::Error)]
pub enum RecordingError {
    #[error("cannot start the process log: {0}")]
    ProcessLog(io::Error),
    #[error("cannot start the trace exporter: {0}")]
    Traces(#[from] ExporterError),
    #[error("cannot install the tracing subscriber: {0}")]
    Subscriber(#[from] SetGlobalDefaultError),
    #[error("cannot open the audit log {name}: {cause}")]
    AuditLog { name: String, cause: io::Error },
}

/// Also returns whether the last line of the audit log was truncated.
pub fn start_recording(config: &StaticConfig) -> Result<(Arc<Recorder>, ProcessLog, bool), RecordingError> {
    let secret = &config.audit.secret;
    let metrics = Arc::new(Metrics::new(config.admin.is_some()));
    let masker = Arc::new(create_log_masker(secret));
    let log = ProcessLog::start(masker.clone()).map_err(RecordingError::ProcessLog)?;
    let traces = match &config.tracing {
        Some(settings) => Some(Traces::start(settings, metrics.clone())?),
        None => None,
    };
    let subscriber = tracing_subscriber::registry().with(traces.as_ref().map(Traces::layer)).with(log.clone());
    tracing::subscriber::set_global_default(subscriber)?;
    let path = config.audit.audit_path.as_deref();
    let (audit, had_truncated_line) = AuditLog::open(path, secret).map_err(|cause| {
        let name = path.unwrap_or(Path::new("on standard output")).display().to_string();
        RecordingError::AuditLog { name, cause }
    })?;
    Ok((Arc::new(Recorder { audit, traces, metrics, masker }), log, had_truncated_line))
}
