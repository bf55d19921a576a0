//! Filters the messages that a server sends without a request: notifications, and its own requests to the client.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderValue;

use super::client_features::check_input_requests;
use super::protocol_fields::prepare_server_message_fields;
use super::scan::scan_message;
use super::seal_ids::TaskIdSealer;
use super::{RedactedMessage, ScannedMessage};
use crate::pipeline::RequestContext;
use crate::pipeline::request::ValidatedRequest;
use crate::policy::{Action, Rule, TargetKind};
use crate::protocol::json::{Node, quote_string};
use crate::protocol::mcp::TOOLS_CHANGED;
use crate::protocol::rpc::{self, canonicalize_id};
use crate::types::RequestError;

pub enum ServerRequestAction {
    /// Send this message to the client.
    Forward(ScannedMessage),
    /// Send this error response to the server.
    Decline(Bytes),
}

/// Returns `None` if the notification is not for this caller, or cannot be masked. `session` is the upstream's.
pub fn filter_notification(
    context: &mut RequestContext,
    request: &ValidatedRequest,
    session: Option<&HeaderValue>,
    message: RedactedMessage,
) -> Option<ScannedMessage> {
    let message = message.into_document();
    let call = request.call();
    let params = message.root().get_non_null("params");
    let get_param = |key| params?.get_non_null(key);
    let mut edits = prepare_server_message_fields(call, message.root());
    let mut task_rule = None;
    let mut action = Action::Mask;
    match &*message.root().get_str("method")? {
        TOOLS_CHANGED => context.server.upstream.catalog_cache.invalidate_for_user(&context.caller),
        "notifications/resources/updated" => {
            let uri = get_param("uri")?.as_str()?;
            if !context.check_policy(|evaluator| evaluator.is_visible(TargetKind::Resource, &uri)) {
                return None;
            }
        }
        "notifications/tasks" | "notifications/tasks/status" => {
            let rule = get_task_rule(context, session, get_param("taskId")?)?;
            if get_param("result").is_some() || get_param("error").is_some() {
                action = rule.controls.action;
            }
            if check_input_requests(context, params?).ok()? {
                action = Action::Block;
            }
            TaskIdSealer::new(context, call, session).seal_known_task(get_param("taskId"), &mut edits);
            task_rule = Some(rule);
        }
        "notifications/subscriptions/acknowledged" => {
            for id in params?.get_path(&["notifications", "taskIds"]).into_iter().flat_map(Node::elements) {
                TaskIdSealer::new(context, call, session).seal_known_task(Some(id), &mut edits);
            }
        }
        "notifications/cancelled" => {
            if let Some(id) = get_param("requestId") {
                context
                    .server
                    .upstream
                    .in_flight
                    .complete_server_request(context.to_session_scope(session), &canonicalize_id(id));
            }
        }
        method if !method.starts_with("notifications/") => return None,
        _ => {}
    }
    if let Some(params) = params {
        TaskIdSealer::new(context, call, session).seal_related_task(params, &mut edits);
    }
    let rule = task_rule.as_deref().unwrap_or(request.rule());
    match scan_message(context, call, rule, message, action, edits) {
        Ok(scanned) => Some(scanned.into_message()),
        Err(error) => {
            record_dropped_message(context, "a notification", &error);
            None
        }
    }
}

/// The rule of the call that created the task `id`, if the task is this caller's and the rule still allows the caller.
fn get_task_rule(context: &mut RequestContext, session: Option<&HeaderValue>, id: Node<'_>) -> Option<Arc<Rule>> {
    let target = context.id_sealer().get_task_target(session, &id.as_str()?)?;
    context.check_policy(|evaluator| evaluator.check_access(target.kind, &target.name).cloned()).ok()
}

/// `id` and `method` are those of `message`, and `session` is the upstream's.
pub fn filter_server_request(
    context: &mut RequestContext,
    request: &ValidatedRequest,
    session: Option<&HeaderValue>,
    message: &RedactedMessage,
    id: Node<'_>,
    method: Node<'_>,
) -> ServerRequestAction {
    let message = message.document();
    let call = request.call();
    let mut edits = prepare_server_message_fields(call, message.root());
    if let Some(params) = message.root().get("params") {
        TaskIdSealer::new(context, call, session).seal_related_task(params, &mut edits);
    }
    if session.is_none() {
        edits.replace_value(id, quote_string(&context.id_sealer().seal_server_request_id(id.raw())));
    }
    let outcome = match context.check_policy(|evaluator| evaluator.check_server_request(method)) {
        Ok(()) => scan_message(context, call, request.rule(), message.clone(), Action::Block, edits),
        Err(error) => Err(error),
    };
    match outcome {
        Ok(scanned) => {
            if !method.eq_str("ping") {
                context
                    .server
                    .upstream
                    .in_flight
                    .register_server_request(context.to_session_scope(session), &canonicalize_id(id));
            }
            ServerRequestAction::Forward(scanned.into_message())
        }
        Err(error) => {
            record_dropped_message(context, "a request to the client", &error);
            let text = format!("callward did not pass this request to the client: {}", error.kind.name());
            ServerRequestAction::Decline(rpc::build_error(id.raw_json(), rpc::REFUSED, &text, None))
        }
    }
}

fn record_dropped_message(context: &mut RequestContext, description: &str, error: &RequestError) {
    context.record.set_masked();
    context.record.add_reason(&format!("{description} was dropped: {}", error.cause()));
}
