//! The `tracing` section and the standard `OTEL_*` environment variables.

use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use super::tls::read_client_tls;
use super::{Field, Table};
use crate::net::{ClientTls, Destination};
use crate::telemetry::trace::TraceSettings;

const TRACES_PATH: &str = "/v1/traces";
const DEFAULT_TIMEOUT_MS: usize = 10_000;
const DEFAULT_DELAY_MS: usize = 1000;
const DEFAULT_QUEUE_SPANS: usize = 65_536;
const DEFAULT_BATCH_SPANS: usize = 1024;

/// An environment variable that is set and not empty.
struct Variable {
    name: String,
    value: String,
}

/// Reads the trace settings. Keys of the `tracing` section take precedence over variables. Returns `None` if tracing
/// is disabled.
///
/// The exporter itself reads the variables for headers, compression and the resource.
pub fn read_trace_settings(root: &Table<'_>) -> Option<TraceSettings> {
    let section = root.get("tracing");
    // A variable has no location in the file, so its diagnostics are reported at this field.
    let field = section.unwrap_or(root.field);
    let (mut endpoint, mut tls_field) = (None, None);
    if let Some(table) = section.and_then(Field::read_table) {
        endpoint = table.get("otlp_endpoint").and_then(|url| url.read_http_url(true));
        tls_field = table.get("tls");
        table.reject_unknown_keys();
    }
    let url = match endpoint {
        Some(base_url) => append_traces_path(base_url),
        None => read_endpoint_variables(field)?,
    };
    if variable_equals("OTEL_SDK_DISABLED", "true") || variable_equals("OTEL_TRACES_EXPORTER", "none") {
        return None;
    }
    if let Some(Variable { name, value }) = get_exporter_variable("PROTOCOL")
        && value == "grpc"
    {
        let message = format!("{name} is grpc, but callward supports only OTLP/HTTP");
        return field.report_error(message, "set it to http/protobuf, and use port 4318");
    }
    let tls = if tls_field.is_some() { read_client_tls(tls_field) } else { read_tls_variables(field) };
    let timeout_ms = parse_positive_integer(field, get_exporter_variable("TIMEOUT"), DEFAULT_TIMEOUT_MS);
    let delay_ms = parse_positive_integer(field, get_variable("OTEL_BSP_SCHEDULE_DELAY"), DEFAULT_DELAY_MS);
    Some(TraceSettings {
        collector: Destination { tls, ..url.into() },
        timeout: Duration::from_millis(timeout_ms as u64),
        schedule_delay: Duration::from_millis(delay_ms as u64),
        max_queued_spans: parse_positive_integer(field, get_variable("OTEL_BSP_MAX_QUEUE_SIZE"), DEFAULT_QUEUE_SPANS),
        max_batch_spans: parse_positive_integer(
            field,
            get_variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE"),
            DEFAULT_BATCH_SPANS,
        ),
    })
}

fn get_variable(name: &str) -> Option<Variable> {
    match std::env::var(name) {
        Ok(value) if !value.is_empty() => Some(Variable { name: name.to_owned(), value }),
        _ => None,
    }
}

/// Returns `OTEL_EXPORTER_OTLP_TRACES_{suffix}`, or `OTEL_EXPORTER_OTLP_{suffix}` if that is unset.
fn get_exporter_variable(suffix: &str) -> Option<Variable> {
    get_variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"))
        .or_else(|| get_variable(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
}

fn variable_equals(name: &str, expected: &str) -> bool {
    get_variable(name).is_some_and(|variable| variable.value.eq_ignore_ascii_case(expected))
}

/// Returns the collector's URL. The variable for traces is a complete URL, and the general one is a base URL.
fn read_endpoint_variables(field: Field<'_>) -> Option<Url> {
    if let Some(variable) = get_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") {
        return parse_endpoint(field, &variable);
    }
    let base_url = parse_endpoint(field, &get_variable("OTEL_EXPORTER_OTLP_ENDPOINT")?)?;
    Some(append_traces_path(base_url))
}

fn parse_endpoint(field: Field<'_>, variable: &Variable) -> Option<Url> {
    match Url::parse(&variable.value) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Some(url),
        _ => field.report_error(
            format!("{} is not an http or https URL", variable.name),
            "set it to the collector's OTLP/HTTP address",
        ),
    }
}

/// Appends `TRACES_PATH` to `base_url`, unless it already ends with it.
fn append_traces_path(mut base_url: Url) -> Url {
    let base_path = base_url.path().trim_end_matches('/').trim_end_matches(TRACES_PATH);
    base_url.set_path(&format!("{base_path}{TRACES_PATH}"));
    base_url
}

fn read_tls_variables(field: Field<'_>) -> ClientTls {
    let identity = match (get_exporter_variable("CLIENT_CERTIFICATE"), get_exporter_variable("CLIENT_KEY")) {
        (Some(certificate), Some(key)) => Some((PathBuf::from(certificate.value), PathBuf::from(key.value))),
        (Some(variable), None) | (None, Some(variable)) => {
            field.report_warning(
                format!(
                    "{} is ignored, because a client certificate requires both a certificate and a key",
                    variable.name
                ),
                "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY",
            );
            None
        }
        (None, None) => None,
    };
    ClientTls { ca: get_exporter_variable("CERTIFICATE").map(|ca| PathBuf::from(ca.value)), identity }
}

/// Returns `default` if `variable` is unset. An invalid value is ignored with a warning.
fn parse_positive_integer(field: Field<'_>, variable: Option<Variable>, default: usize) -> usize {
    let Some(Variable { name, value }) = variable else { return default };
    match value.parse() {
        Ok(integer) if integer > 0 => integer,
        _ => {
            let message =
                format!("{name}: expected a positive integer, found `{value}`, so the default {default} applies");
            field.report_warning(message, "correct or unset the variable");
            default
        }
    }
}
