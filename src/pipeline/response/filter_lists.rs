//! Removes the entries of a list that the caller may not use.

use super::{UpstreamResponse, parse_message};
use crate::pipeline::RequestContext;
use crate::pipeline::request::ValidatedRequest;
use crate::policy::{PolicyEvaluator, TargetKind};
use crate::protocol::json::{Edits, Node, Type};
use crate::protocol::mcp::{ListKeys, Method};
use crate::protocol::rpc::has_case_variant_key;
use crate::types::{Check, Executed, RequestError};
use crate::upstream::upstream_error;

/// The cursor is kept, even on a page that becomes empty.
pub fn filter_lists(
    context: &RequestContext,
    request: &ValidatedRequest,
    response: &mut UpstreamResponse,
) -> Result<(), RequestError> {
    let Some(method) = request.call().pending_method() else { return Ok(()) };
    let Some(ListKeys { list_key, name_key }) = method.list_keys() else { return Ok(()) };
    let Some(list) = response.result().and_then(|result| result.get_non_null(list_key)) else { return Ok(()) };
    if list.kind() != Type::Array {
        return Err(upstream_error(Executed::No, format!("`{list_key}` is not a list")));
    }
    let evaluator = PolicyEvaluator::new(&context.server.policy, &context.caller, &context.peer);
    let mut edits = Edits::default();
    edits.retain_elements(list, |entry| {
        let Some(name) = entry.get_str(name_key) else { return false };
        if has_case_variant_key(entry, &[name_key]) {
            return false;
        }
        match method {
            Method::ListTools => evaluator.is_visible(TargetKind::Tool, &name) && is_tool_usable(context, &name, entry),
            Method::ListPrompts => evaluator.is_visible(TargetKind::Prompt, &name),
            Method::ListTasks => {
                let target = context.id_sealer().get_task_target(response.session_state.session(), &name);
                target.is_some_and(|target| evaluator.is_visible(target.kind, &target.name))
            }
            _ => evaluator.is_visible(TargetKind::Resource, &name),
        }
    });
    if !edits.is_empty() {
        response.message = parse_message(context, edits.apply(response.message.bytes()))?;
    }
    Ok(())
}

/// Whether the schemas in `definition` compile, and it matches the lock file.
fn is_tool_usable(context: &RequestContext, name: &str, definition: Node<'_>) -> bool {
    let server = &context.server;
    let tool = server.upstream.catalog_cache.observe_definition(name, definition, &context.caller);
    let compiles = tool.is_some_and(|tool| server.upstream.compile_tool(name, &tool).is_ok());
    (compiles || server.policy.is_monitored(Check::Schema))
        && (server.is_pinned(name, definition, false) || server.policy.is_monitored(Check::Access))
}
