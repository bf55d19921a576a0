//! Scans a message for sensitive data, and masks or blocks it. Every byte from an upstream to a caller passes here.

use bytes::Bytes;

use super::UpstreamResponse;
use super::edits::MessageEdits;
use super::repair_fields::repair_protocol_fields;
use crate::pipeline::RequestContext;
use crate::pipeline::request::{ParsedRequest, ValidatedRequest};
use crate::policy::{Action, Rule};
use crate::protocol::json::{Document, Node};
use crate::protocol::mcp::Method;
use crate::protocol::rpc;
use crate::scan::{ScanContext, ScanReport};
use crate::types::{Check, ErrorType, Executed, RequestError};

/// A message that has passed the scan. Only this module constructs one.
pub struct ScannedMessage(Bytes);

impl ScannedMessage {
    /// callward's own notification that `list` (`tools`, `resources` or `prompts`) has changed. `subscription_id` is
    /// the JSON text of the caller's request ID.
    pub fn from_list_change(list: &'static str, subscription_id: Option<&str>) -> Self {
        Self(rpc::build_list_changed(list, subscription_id))
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }
}

/// The outcome of a scan that did not block the message.
pub struct ScanOutput(Output);

enum Output {
    Unmasked(Bytes),
    /// The index is kept, so that the masked result can be validated.
    Masked(Document),
}

impl ScanOutput {
    pub fn masked_document(&self) -> Option<&Document> {
        match &self.0 {
            Output::Unmasked(_) => None,
            Output::Masked(document) => Some(document),
        }
    }

    pub fn into_message(self) -> ScannedMessage {
        match self.0 {
            Output::Unmasked(bytes) => ScannedMessage(bytes),
            Output::Masked(document) => ScannedMessage(document.into_bytes()),
        }
    }
}

pub fn scan_response(
    context: &mut RequestContext,
    request: &ValidatedRequest,
    response: UpstreamResponse,
    action: Action,
    edits: MessageEdits,
) -> Result<ScanOutput, RequestError> {
    let outcome = scan_message(context, request.call(), request.rule(), response.message, action, edits);
    outcome.map_err(|error| error.with_executed(response.executed))
}

/// Scans all of `message` with the scanner of `rule`, and applies `edits` and any masks.
pub fn scan_message(
    context: &mut RequestContext,
    call: &ParsedRequest,
    rule: &Rule,
    message: Document,
    action: Action,
    mut edits: MessageEdits,
) -> Result<ScanOutput, RequestError> {
    let scanner = &rule.controls.scanner;
    let report = scanner.scan_document(&message, &build_scan_context(call, edits.sort_exempt_spans()));
    if !report.is_clean() {
        let error = to_sanitization_error(&report, action);
        context.record.add_findings(report.findings);
        match action {
            Action::Allow => {}
            Action::Mask if !context.server.policy.is_monitored(Check::Output) => {
                if !repair_protocol_fields(context, call.pending_method(), message.root(), &report.masking, &mut edits)
                {
                    return Err(error);
                }
                let own_edits = std::mem::take(&mut edits.edits);
                let scan_context = build_scan_context(call, edits.sort_exempt_spans());
                let Some(masked) = scanner.apply_masks(message, report.masking, own_edits, &scan_context) else {
                    return Err(error);
                };
                context.record.set_masked();
                return Ok(ScanOutput(Output::Masked(masked)));
            }
            Action::Mask if report.unscannable.is_none() => context.record.add_reason("would mask"),
            Action::Mask | Action::Block => {
                context.check_policy(|evaluator| evaluator.enforce_check(Check::Output, Err(error)))?
            }
        }
    }
    // `into_bytes` frees the index before `apply` copies the text.
    Ok(ScanOutput(Output::Unmasked(edits.edits.apply(&message.into_bytes()))))
}

fn build_scan_context<'a>(call: &'a ParsedRequest, skip: &'a [std::ops::Range<usize>]) -> ScanContext<'a> {
    let caller_input = match call.method {
        Some(Method::CallTool | Method::GetPrompt) if !call.is_continuation() => call.get_param("arguments"),
        _ => call.params(),
    };
    // The arguments behind a resumed stream, a task or a listening stream are not available.
    let arguments_unknown = call.method.is_none_or(|method| method.has_task_id() || method == Method::Listen);
    ScanContext { arguments: caller_input.map(Node::raw), arguments_unknown, skipped_spans: skip }
}

fn to_sanitization_error(report: &ScanReport, action: Action) -> RequestError {
    let mut kinds: Vec<_> = report.findings.iter().map(|finding| finding.kind.as_ref()).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let error_type = ErrorType::OutputSanitizationFailed;
    let error = match &report.unscannable {
        Some(content) if kinds.is_empty() || action == Action::Mask => error_type
            .to_error("The result was withheld, since it has content that cannot be scanned.")
            .with_reason(format!("content that cannot be scanned at {}: {}", content.path, content.reason)),
        _ => error_type
            .to_error(format!("The result was withheld, since it holds sensitive data ({}).", kinds.join(", ")))
            .with_details(|details| details.kinds = kinds.into_iter().map(str::to_owned).collect()),
    };
    error.with_executed(Executed::Yes)
}
