//! Selects the rule for a request and checks the caller against it. Also opens the sealed IDs in the request, which
//! succeeds only for the user to whom they were issued.

use std::sync::Arc;

use super::ParsedRequest;
use crate::pipeline::RequestContext;
use crate::pipeline::sealed_ids::Target;
use crate::policy::{Rule, TargetKind};
use crate::protocol::json::{Edits, Node, Type, quote_string};
use crate::protocol::mcp::{META_RELATED_TASK, Method};
use crate::protocol::rpc::has_case_variant_key;
use crate::types::{Malformed, RequestError};

/// Only [`authorize_request`] constructs one.
pub struct AuthorizedRequest {
    call: ParsedRequest,
    rule: Arc<Rule>,
}

impl AuthorizedRequest {
    pub(super) fn into_parts(self) -> (ParsedRequest, Arc<Rule>) {
        (self.call, self.rule)
    }
}

pub fn authorize_request(
    context: &mut RequestContext,
    mut call: ParsedRequest,
) -> Result<AuthorizedRequest, RequestError> {
    let mut edits = Edits::default();
    if let Some(target) = resolve_target(context, &call, &mut edits)? {
        call.target = Some(target);
    }
    let rule = match &call.target {
        Some(target) => {
            record_request(context, &call, target);
            context.check_policy(|evaluator| evaluator.check_access(target.kind, &target.name).cloned())?
        }
        None => context.server.policy.defaults.clone(),
    };
    if let Some(root) = call.root() {
        authorize_subscriptions(context, &call, &mut edits)?;
        authorize_client_responses(context, &call, root, &mut edits)?;
        open_related_task(context, &call, root, &mut edits)?;
        open_cursor(context, &call, &mut edits);
    }
    call.apply_edits(context, edits)?;
    Ok(AuthorizedRequest { call, rule })
}

/// Returns the real target if the request names a task or a tool's alias.
fn resolve_target(
    context: &RequestContext,
    call: &ParsedRequest,
    edits: &mut Edits,
) -> Result<Option<Target>, RequestError> {
    if call.method.is_some_and(Method::has_task_id) {
        let Some(sealed) = call.get_param("taskId") else {
            return Err(Malformed::Params.to_error("The request has no `taskId`."));
        };
        return open_task(context, call, sealed, edits).map(Some);
    }
    if let Some(Target { kind: TargetKind::Tool, name }) = &call.target
        && let Some(real_name) = context.server.policy.aliases.get(name)
        && let Some(name_node) = call.get_param("name")
    {
        edits.replace(name_node, quote_string(real_name));
        return Ok(Some(Target { kind: TargetKind::Tool, name: real_name.clone() }));
    }
    Ok(None)
}

/// Runs before the access check, so that the record of a refused request has its arguments.
fn record_request(context: &mut RequestContext, call: &ParsedRequest, target: &Target) {
    let policy = &context.server.policy;
    let rule = policy.find_rule(target.kind, &target.name);
    context.record.set_redaction_rules(policy.get_redaction_rules(rule.map(Arc::as_ref)));
    context.record.set_target(target.kind, &target.name);
    context.record.rule = rule.map(|rule| rule.name.clone());
    if let Some(arguments) = call.get_param("arguments") {
        context.record.set_arguments(arguments);
    }
}

/// Replaces `sealed` with the upstream's task ID, and returns the target of the call that created the task.
fn open_task(
    context: &RequestContext,
    call: &ParsedRequest,
    sealed: Node<'_>,
    edits: &mut Edits,
) -> Result<Target, RequestError> {
    let (task_id, target) = context.id_sealer().open_task(call.session_state.session(), &sealed.to_text())?;
    edits.replace(sealed, quote_string(&task_id));
    Ok(target)
}

/// Authorizes each resource and task that a `subscriptions/listen` request names.
fn authorize_subscriptions(
    context: &mut RequestContext,
    call: &ParsedRequest,
    edits: &mut Edits,
) -> Result<(), RequestError> {
    if call.method != Some(Method::Listen) {
        return Ok(());
    }
    let Some(filter) = call.get_param("notifications") else { return Ok(()) };
    let get_list = |key| match filter.get_non_null(key) {
        Some(list) if list.kind() != Type::Array => Err(Malformed::Params.to_error(format!("`{key}` must be a list."))),
        list => Ok(list.into_iter().flat_map(Node::elements)),
    };
    let mut targets = Vec::new();
    for uri in get_list("resourceSubscriptions")? {
        let uri = uri.as_str().ok_or_else(|| Malformed::Params.to_error("A resource's URI must be a string."))?;
        targets.push(Target { kind: TargetKind::Resource, name: uri.into_owned() });
    }
    for sealed in get_list("taskIds")? {
        targets.push(open_task(context, call, sealed, edits)?);
    }
    context.check_policy(|evaluator| {
        for target in &targets {
            let rule = evaluator.check_access(target.kind, &target.name)?;
            // A task's condition was evaluated on the arguments of the call that created it.
            if target.kind == TargetKind::Resource {
                evaluator.check_condition(rule, None)?;
            }
        }
        Ok(())
    })
}

/// Checks a client's response, or the `inputResponses` of a request, against `client_features`.
fn authorize_client_responses(
    context: &mut RequestContext,
    call: &ParsedRequest,
    root: Node<'_>,
    edits: &mut Edits,
) -> Result<(), RequestError> {
    for (_, response) in call.get_param("inputResponses").into_iter().flat_map(Node::members) {
        context.check_policy(|evaluator| evaluator.check_client_result(response))?;
    }
    if let Some(result) = root.get("result") {
        context.check_policy(|evaluator| evaluator.check_client_result(result))?;
    }
    if call.method.is_none() && call.session_state.session().is_none() {
        let sealed = root.get("id").ok_or_else(|| Malformed::Message.to_error("The response has no id."))?;
        edits.replace(sealed, context.id_sealer().open_server_request_id(&sealed.to_text())?);
    }
    Ok(())
}

fn open_related_task(
    context: &RequestContext,
    call: &ParsedRequest,
    root: Node<'_>,
    edits: &mut Edits,
) -> Result<(), RequestError> {
    let body = root.get("params").or(root.get("result"));
    let Some(related) = body.and_then(|body| body.get_path(&["_meta", META_RELATED_TASK])) else { return Ok(()) };
    if has_case_variant_key(related, &["taskId"]) {
        return Err(Malformed::Message.to_error("The message has a key that differs only by case from `taskId`."));
    }
    let Some(sealed) = related.get("taskId") else { return Ok(()) };
    match open_task(context, call, sealed, edits) {
        Err(error) if call.pending.is_some() => Err(error),
        // A response or a notification may refer to a task that the client runs, whose ID is not sealed.
        Err(_) | Ok(_) => Ok(()),
    }
}

/// Restores a cursor that was sealed because it held a finding.
fn open_cursor(context: &RequestContext, call: &ParsedRequest, edits: &mut Edits) {
    if call.method.and_then(Method::list_keys).is_some()
        && let Some(sealed) = call.get_param("cursor")
        && let Some(cursor) = context.id_sealer().open_cursor(&sealed.to_text())
    {
        edits.replace(sealed, cursor);
    }
}
