//! Seals the task IDs and the `requestState` in a message to the caller, so that no other user can present them.

use http::HeaderValue;

use super::UpstreamResponse;
use super::edits::MessageEdits;
use crate::pipeline::RequestContext;
use crate::pipeline::request::{ParsedRequest, ValidatedRequest};
use crate::pipeline::sealed_ids::{IdSealer, Target};
use crate::protocol::json::{Node, quote_string};
use crate::protocol::mcp::{META_RELATED_TASK, Method};

pub fn seal_ids(
    context: &RequestContext,
    request: &ValidatedRequest,
    response: &UpstreamResponse,
    edits: &mut MessageEdits,
) {
    let call = request.call();
    let (Some(method), Some(result)) = (call.pending_method(), response.result()) else { return };
    if response.has_sealed_ids {
        return;
    }
    let sealer = TaskIdSealer::new(context, call, response.session_state.session());
    if method == Method::ListTasks {
        for task in result.get("tasks").into_iter().flat_map(Node::elements) {
            sealer.seal_known_task(task.get("taskId"), edits);
        }
    }
    // The task in a result belongs to this call, even if an earlier call's task had the same ID.
    sealer.seal_task(result.get_path(&["task", "taskId"]), call.target.as_ref(), edits);
    sealer.seal_related_task(result, edits);
    if method.has_task_id() || result.get("resultType").is_some_and(|result_type| result_type.eq_str("task")) {
        sealer.seal_task(result.get("taskId"), call.target.as_ref(), edits);
        if let Some(task_result) = result.get("result") {
            sealer.seal_related_task(task_result, edits);
        }
    }
    if let Some(state) = result.get_non_null("requestState") {
        edits.replace_value(
            state,
            quote_string(&context.id_sealer().seal_request_state(&call.fingerprint(), state.raw())),
        );
    }
}

/// IdSealer task IDs for one caller, in the upstream's `session`.
pub struct TaskIdSealer<'a> {
    id_sealer: IdSealer<'a>,
    call: &'a ParsedRequest,
    session: Option<&'a HeaderValue>,
}

impl<'a> TaskIdSealer<'a> {
    pub fn new(context: &'a RequestContext, call: &'a ParsedRequest, session: Option<&'a HeaderValue>) -> Self {
        Self { id_sealer: context.id_sealer(), call, session }
    }

    /// `body` is a result or a message's `params`.
    pub fn seal_related_task(&self, body: Node<'_>, edits: &mut MessageEdits) {
        self.seal_known_task(body.get_path(&["_meta", META_RELATED_TASK, "taskId"]), edits);
    }

    /// IdSealer `id` to the call that created its task, if this replica has seen that call, and else to the present one.
    pub fn seal_known_task(&self, id: Option<Node<'_>>, edits: &mut MessageEdits) {
        let Some(id) = id else { return };
        let creator = self.id_sealer.get_task_target(self.session, &id.to_text());
        self.seal_task(Some(id), creator.as_ref().or(self.call.target.as_ref()), edits);
    }

    /// With no `target`, `id` stays unsealed, and no request can use it.
    fn seal_task(&self, id: Option<Node<'_>>, target: Option<&Target>, edits: &mut MessageEdits) {
        if let (Some(id), Some(target)) = (id, target) {
            edits.replace_value(id, quote_string(&self.id_sealer.seal_task(self.session, &id.to_text(), target)));
        }
    }
}
