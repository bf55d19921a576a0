//! The record of one request. The stages fill it in, and it is written exactly once.

mod error_details;
mod line;
mod redacted;

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};
use std::time::{Instant, SystemTime};

use http::HeaderValue;

use self::error_details::redact_error_details;
use self::redacted::{Redacted, Redactor};
use super::Recorder;
use super::writer::SequenceNumber;
use crate::policy::TargetKind;
use crate::protocol::json::Node;
use crate::protocol::mcp::Method;
use crate::scan::get_logged_prefix;
use crate::scan::{Finding, RedactionRules};
use crate::telemetry::trace::{RequestSummary, Trace};
use crate::types::{Caller, Decision, ErrorType, Executed, Peer, Phase, RequestError, RequestId};

const MAX_ARGUMENT_BYTES: usize = 8 * 1024;
const MAX_REASON_BYTES: usize = 8 * 1024;
const MAX_FINDINGS: usize = 32;

/// Dropping a record that is not finished writes it as abandoned, so every request has one.
pub struct Record {
    recorder: Arc<Recorder>,
    pub id: RequestId,
    time: SystemTime,
    started: Instant,
    trace: Trace,
    pub server: Option<Arc<str>>,
    pub peer: Option<Arc<Peer>>,
    pub caller: Option<Arc<Caller>>,
    method: Cow<'static, str>,
    /// Not yet redacted, like `method` and `reason`: the rule that applies is known only later.
    target: Option<(TargetKind, String)>,
    pub rule: Option<Arc<str>>,
    /// Masked JSON.
    arguments: Vec<u8>,
    findings: Vec<Finding>,
    would_block: Vec<RequestError>,
    decision: Decision,
    error_type: Option<ErrorType>,
    reason: String,
    pub error_code: Option<String>,
    /// Set for calls only.
    pub executed: Option<Executed>,
    idempotency_key: Option<Redacted<'static>>,
    pub upstream_status: Option<u16>,
    /// True for a stream that has no final response. It ends normally when its caller disconnects.
    pub is_open_ended: bool,
    redaction_rules: Option<Arc<RedactionRules>>,
    was_masked: bool,
    is_written: bool,
}

impl Record {
    pub fn new(recorder: &Arc<Recorder>) -> Box<Self> {
        Box::new(Self {
            recorder: recorder.clone(),
            id: RequestId::random(),
            time: SystemTime::now(),
            started: Instant::now(),
            trace: Trace::new(recorder.traces.is_some()),
            server: None,
            peer: None,
            caller: None,
            method: "".into(),
            target: None,
            rule: None,
            arguments: Vec::new(),
            findings: Vec::new(),
            would_block: Vec::new(),
            decision: Decision::Allowed,
            error_type: None,
            reason: String::new(),
            error_code: None,
            executed: None,
            idempotency_key: None,
            upstream_status: None,
            is_open_ended: false,
            redaction_rules: None,
            was_masked: false,
            is_written: false,
        })
    }

    pub fn enter_phase(&mut self, phase: Phase) {
        self.trace.enter_phase(phase, self.started.elapsed());
    }

    /// The context under which the upstream's own spans join this trace.
    pub fn traceparent(&self) -> String {
        self.trace.format_traceparent(self.id)
    }

    /// Links this trace to the caller's.
    pub fn link_trace(&self, traceparent: &[u8]) {
        self.trace.link_to_caller(traceparent);
    }

    /// `name` is a known MCP method, or callward's own name for a request that has none.
    pub fn set_method(&mut self, name: &'static str) {
        self.method = name.into();
    }

    pub fn set_unknown_method(&mut self, name: &str) {
        self.method = get_logged_prefix(name).to_owned().into();
    }

    /// Sets the rules under which every caller-controlled field is redacted.
    pub fn set_redaction_rules(&mut self, rules: &Arc<RedactionRules>) {
        self.redaction_rules = Some(rules.clone());
    }

    fn redactor(&self) -> Redactor<'_> {
        static BUILT_IN_ONLY: LazyLock<RedactionRules> = LazyLock::new(RedactionRules::default);
        Redactor { masker: &self.recorder.masker, rules: self.redaction_rules.as_deref().unwrap_or(&BUILT_IN_ONLY) }
    }

    pub fn set_target(&mut self, kind: TargetKind, name: &str) {
        self.target = Some((kind, get_logged_prefix(name).to_owned()));
    }

    pub fn set_arguments(&mut self, arguments: Node<'_>) {
        let Redactor { masker, rules } = self.redactor();
        let mut redacted = Vec::with_capacity(arguments.raw().len().min(MAX_ARGUMENT_BYTES));
        masker.redact_arguments(arguments, rules, MAX_ARGUMENT_BYTES, &mut redacted);
        self.arguments = redacted;
    }

    /// `key` is hidden if it is also the value of a hidden member of `arguments`.
    pub fn set_idempotency_key(&mut self, key: &str, arguments: Option<Node<'_>>) {
        let redactor = self.redactor();
        let is_hidden = arguments.is_some_and(|arguments| is_hidden_value(key, arguments, redactor.rules, false));
        let redacted = if is_hidden { redactor.hide_text(key) } else { redactor.redact_text(key).into_owned() };
        self.idempotency_key = Some(redacted);
    }

    pub fn add_findings(&mut self, findings: Vec<Finding>) {
        for finding in findings {
            self.recorder.metrics.count_finding(self.server.as_ref(), &finding.kind);
            if self.findings.len() < MAX_FINDINGS && !self.findings.contains(&finding) {
                self.findings.push(finding);
            }
        }
    }

    pub fn add_would_block(&mut self, errors: impl IntoIterator<Item = RequestError>) {
        for error in errors {
            if self.would_block.iter().all(|earlier| earlier.kind != error.kind) {
                self.would_block.push(error);
            }
        }
    }

    /// Records that a value was masked or a message dropped, and the rest was delivered.
    pub fn set_masked(&mut self) {
        self.was_masked = true;
        if self.decision == Decision::Allowed {
            self.decision = Decision::Masked;
        }
    }

    pub fn is_masked(&self) -> bool {
        self.was_masked
    }

    /// Adds to `reason` without changing the decision.
    pub fn add_reason(&mut self, text: &str) {
        if !self.reason.contains(text) && self.reason.len() < MAX_REASON_BYTES {
            self.reason.extend([if self.reason.is_empty() { "" } else { "; " }, text]);
        }
    }

    pub fn set_error(&mut self, kind: ErrorType) {
        self.decision = if kind.is_failure() { Decision::Failed } else { Decision::Blocked };
        self.error_type = Some(kind);
    }

    /// Writes `message` to the process log as a warning, and adds it to this request's trace.
    pub fn log_warning(&self, message: &str) {
        self.trace.log_warning(self.id, self.redactor().redact_text(message).as_str());
    }

    /// Writes the `dispatch` record, which shows after a crash that the tool may have run.
    pub async fn write_dispatch(&mut self) -> Result<(), RequestError> {
        let ticket = {
            let mut fields = self.build_request_fields(&self.redact_names());
            fields.add_trusted("event", "dispatch");
            self.recorder.audit.append(SystemTime::now(), fields.as_bytes())
        };
        self.recorder.audit.commit(ticket).await
    }

    /// Writes the record of a request that gets its response. If this fails, the response must be withheld.
    pub async fn write_outcome(&mut self) -> Result<(), RequestError> {
        let Some(ticket) = self.append_line() else { return Ok(()) };
        self.recorder.audit.commit(ticket).await.map_err(|error| {
            // The line above may still be written later, and would then say that the caller got the response.
            self.recorder.write_event("withheld", |fields| fields.add_trusted("request_id", self.id.as_str()));
            error.with_executed(self.executed.unwrap_or_default())
        })
    }

    /// Writes the record of a request that ends with `error`, and returns `error` redacted for the caller.
    pub async fn write_error(&mut self, mut error: RequestError) -> RequestError {
        self.set_error(error.kind);
        self.add_reason(error.cause());
        self.upstream_status = self.upstream_status.or(error.upstream_status);
        if self.executed.is_some() || self.method == Method::CallTool.name() {
            self.executed = Some(error.executed);
        }
        if let Some(ticket) = self.append_line() {
            // The error is returned even if its record cannot be written.
            let _ = self.recorder.audit.commit(ticket).await;
        }
        redact_error_details(&mut error, self.redactor());
        error
    }

    fn append_line(&mut self) -> Option<SequenceNumber> {
        if std::mem::replace(&mut self.is_written, true) {
            return None;
        }
        let duration = self.started.elapsed();
        if let Some(first) = self.would_block.first().map(|error| format!("would block: {}", error.cause())) {
            self.add_reason(&first);
        }
        let names = self.redact_names();
        let ticket = self.recorder.audit.append(self.time, self.build_line(&names, duration).as_bytes());
        let method = if matches!(self.method, Cow::Borrowed(_)) {
            self.method.clone()
        } else {
            names.method.into_string().into()
        };
        let summary = RequestSummary {
            id: self.id,
            time: self.time,
            duration,
            server: self.server.clone(),
            method,
            subject: names.target.map(|(kind, name)| (kind, name.into_string())),
            user: self.get_caller_fields().map(|(user, _)| user.clone()),
            decision: self.decision,
            error_type: self.error_type,
            would_block: self.would_block.first().map(|error| error.kind),
        };
        self.recorder.metrics.count_request(&summary, self.rule.as_ref());
        self.trace.finish(summary);
        Some(ticket)
    }

    pub fn id_header(&self) -> HeaderValue {
        HeaderValue::try_from(self.id.as_str()).unwrap_or(HeaderValue::from_static(""))
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if !self.is_written && !self.is_open_ended {
            self.decision = Decision::Failed;
            self.add_reason("abandoned: the caller left or cancelled, or callward stopped, before the answer");
        }
        if self.append_line().is_some() {
            self.recorder.audit.flush_soon();
        }
    }
}

/// Whether `text` is a value at or below `node` that `rules` hide. `is_hidden` is true below a hidden key.
fn is_hidden_value(text: &str, node: Node<'_>, rules: &RedactionRules, is_hidden: bool) -> bool {
    if let Some(value) = node.as_str_or_number() {
        return is_hidden && value == text;
    }
    node.elements().any(|element| is_hidden_value(text, element, rules, is_hidden))
        || node
            .members()
            .any(|(key, value)| is_hidden_value(text, value, rules, is_hidden || rules.hides_argument(&key.to_text())))
}
