//! Looks up the tool, and evaluates the policy on its definition and on the arguments.

use std::sync::Arc;

use super::ParsedRequest;
use super::authorize::AuthorizedRequest;
use crate::catalog::{Tool, ToolDefinition};
use crate::pipeline::RequestContext;
use crate::policy::{Operation, PolicyRequest, Rule, TargetKind, ToolLookup, evaluate_request};
use crate::protocol::headers::PARAM_PREFIX;
use crate::protocol::json::Edits;
use crate::protocol::mcp::Method;
use crate::types::RequestError;
use crate::upstream::{Lookup, SessionState};

/// Only [`validate_request`] constructs one.
pub struct ValidatedRequest {
    call: ParsedRequest,
    rule: Arc<Rule>,
    listed: Option<Arc<ToolDefinition>>,
}

impl ValidatedRequest {
    pub fn call(&self) -> &ParsedRequest {
        &self.call
    }

    pub fn rule(&self) -> &Rule {
        &self.rule
    }

    pub fn tool(&self) -> Option<&Tool> {
        self.listed.as_ref()?.compiled()
    }

    /// Replaces the rule after a reload.
    pub fn set_rule(&mut self, rule: Arc<Rule>) {
        self.rule = rule;
    }

    /// Sets the JSON text of the ID that the upstream receives in place of the caller's.
    pub(super) fn set_id_alias(&mut self, alias: Option<String>) {
        if let Some(pending) = &mut self.call.pending {
            pending.alias = alias;
        }
    }
}

pub async fn validate_request(
    context: &mut RequestContext,
    authorized: AuthorizedRequest,
) -> Result<ValidatedRequest, RequestError> {
    let (mut call, rule) = authorized.into_parts();
    let mut listed = None;
    if let Some(target) = &call.target {
        let server = context.server.clone();
        let mut lookup = None;
        if target.kind == TargetKind::Tool {
            lookup = Some(
                server.upstream.catalog_cache.get_tool(&target.name, &context.caller, rule.controls.timeout).await?,
            );
        }
        let tool = match &lookup {
            None => ToolLookup::Unavailable,
            Some(Lookup::Missing(catalog)) => ToolLookup::Missing(catalog),
            Some(Lookup::Found(definition)) => {
                listed = Some(definition.clone());
                let is_pinned = server.is_pinned(&target.name, definition.definition.root(), true);
                let compiled = server.upstream.compile_tool(&target.name, definition);
                if let Ok(tool) = compiled
                    && is_pinned
                {
                    check_parameter_headers(&call, tool)?;
                }
                ToolLookup::Found { compiled, is_pinned }
            }
        };
        let request = PolicyRequest { kind: target.kind, name: &target.name, operation: get_operation(&call), tool };
        let evaluation = evaluate_request(&server.policy, &context.caller, &context.peer, &request);
        context.record.add_would_block(evaluation.would_block);
        if let Some(coerced) = &evaluation.coerced_arguments {
            context.record.set_arguments(coerced.root());
        }
        evaluation.outcome?;
        if let (Some(original), Some(coerced)) = (call.get_param("arguments"), evaluation.coerced_arguments) {
            let mut edits = Edits::default();
            edits.replace(original, coerced.into_bytes());
            call.apply_edits(context, edits)?;
        }
    }
    open_request_state(context, &mut call)?;
    Ok(ValidatedRequest { call, rule, listed })
}

fn get_operation(call: &ParsedRequest) -> Operation<'_> {
    match call.method {
        _ if call.is_invocation() => Operation::Invoke(call.get_param("arguments")),
        Some(Method::Subscribe | Method::Complete) => {
            Operation::Query(call.params().and_then(|params| params.get_path(&["context", "arguments"])))
        }
        _ => Operation::Continue,
    }
}

/// `Mcp-Param-*` headers are required in the stateless protocol. In any other they must match if they are present.
fn check_parameter_headers(call: &ParsedRequest, tool: &Tool) -> Result<(), RequestError> {
    let is_checked = match call.session_state {
        SessionState::Stateless => true,
        SessionState::Stateful(_) => call.headers.keys().any(|name| name.as_str().starts_with(PARAM_PREFIX)),
        SessionState::ProxyOwned => false,
    };
    if is_checked && call.method == Some(Method::CallTool) {
        tool.check_parameter_headers(call.get_param("arguments"), &call.headers)?;
    }
    Ok(())
}

/// The state is sealed to the arguments, so it is opened after coercion.
fn open_request_state(context: &RequestContext, call: &mut ParsedRequest) -> Result<(), RequestError> {
    let Some(sealed) = call.get_param("requestState") else { return Ok(()) };
    let mut edits = Edits::default();
    edits.replace(sealed, context.id_sealer().open_request_state(&call.fingerprint(), &sealed.to_text())?);
    call.apply_edits(context, edits)
}
