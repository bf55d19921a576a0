//! Applies a policy that was reloaded while the request was in flight.

use std::sync::Arc;

use crate::pipeline::request::ValidatedRequest;
use crate::pipeline::{RequestContext, Server};
use crate::types::{Check, ErrorType, Executed, RequestError};

/// Moves `context` and `request` to the server's current policy, or fails if that policy denies the request.
/// `executed` goes into the error.
pub fn reauthorize(
    context: &mut RequestContext,
    request: &mut ValidatedRequest,
    executed: Executed,
) -> Result<(), RequestError> {
    apply_current_policy(context, request).map_err(|error| error.with_executed(executed))
}

fn apply_current_policy(context: &mut RequestContext, request: &mut ValidatedRequest) -> Result<(), RequestError> {
    let current = context.reauthenticator.get_server(&context.server.name)?;
    if Arc::ptr_eq(&current, &context.server) {
        return Ok(());
    }
    let previous = std::mem::replace(&mut context.server, current);
    let call = request.call();
    let rule = match &call.target {
        Some(target) => {
            let rule = context.check_policy(|evaluator| evaluator.check_access(target.kind, &target.name).cloned())?;
            if call.is_invocation() {
                context.check_policy(|evaluator| evaluator.check_condition(&rule, call.get_param("arguments")))?;
            }
            rule
        }
        None => {
            if has_any_access(context, &previous) && !has_any_access(context, &context.server) {
                let error = ErrorType::Forbidden.to_error("No rule of the current policy allows this caller.");
                context.check_policy(|evaluator| evaluator.enforce_check(Check::Access, Err(error)))?;
            }
            context.server.policy.defaults.clone()
        }
    };
    request.set_rule(rule);
    Ok(())
}

fn has_any_access(context: &RequestContext, server: &Server) -> bool {
    server.policy.rules().any(|rule| rule.access.allows_caller(&context.caller, &context.peer))
}
