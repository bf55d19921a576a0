//! The last request stage: counts the request against its rate limit, and issues the permit.

use std::time::Duration;

use super::validate::ValidatedRequest;
use super::{Permit, ReleaseGuard};
use crate::pipeline::RequestContext;
use crate::policy::TargetKind;
use crate::protocol::mcp::Method;
use crate::types::Phase;
use crate::types::{Check, ErrorType, Rate, RequestError};

/// If the request is refused, the key in `guard` is released before the error is returned.
pub async fn check_rate_limit(
    context: &mut RequestContext,
    request: ValidatedRequest,
    guard: ReleaseGuard,
) -> Result<Box<Permit>, RequestError> {
    if let Err(error) = count_request(context, &request).await {
        if let Some(lock) = guard.into_lock() {
            Box::pin(lock.release()).await;
        }
        return Err(error);
    }
    Ok(Permit::new(request, guard.into_lock()))
}

async fn count_request(context: &mut RequestContext, request: &ValidatedRequest) -> Result<(), RequestError> {
    let server = context.server.clone();
    let services = &server.services;
    // A request that cannot be recorded is neither counted nor forwarded.
    services.recorder.audit.check_writable()?;
    let call = request.call();
    let rule = request.rule();
    let (Some(method), Some(target)) = (call.method, &call.target) else { return Ok(()) };
    if rule.controls.rates.is_empty() || !(call.is_invocation() || method == Method::Complete) {
        return Ok(());
    }
    // A caller can invent any number of URIs and prompt names, so those share the counter of their rule.
    let counter_name: &str =
        if target.kind == TargetKind::Tool && request.tool().is_some() { &target.name } else { &rule.name };
    let key_parts = [method.name().as_bytes(), &context.caller.key, server.name.as_bytes(), counter_name.as_bytes()];
    let keys = services.store_secrets.derive_keys(&key_parts);
    context.record.enter_phase(Phase::Store);
    let error = match services.run_store_operation(services.store.admit_call(&keys, &rule.controls.rates)).await {
        Ok(None) => return Ok(()),
        Ok(Some(retry_after)) => to_rate_limit_error(&rule.controls.rates, retry_after),
        Err(error) if services.rate_limits_fail_open => {
            context.record.add_reason("the rate limit was not checked (on_failure: allow)");
            context.record.add_would_block([error]);
            return Ok(());
        }
        Err(error) => error,
    };
    context.check_policy(|evaluator| evaluator.enforce_check(Check::RateLimit, Err(error)))
}

fn to_rate_limit_error(rates: &[Rate], retry_after: Duration) -> RequestError {
    let seconds = retry_after.as_millis().div_ceil(1000).max(1) as u64;
    let rates: Vec<_> = rates.iter().map(ToString::to_string).collect();
    let message = format!("The limit of {} is reached. Try again in {seconds} s.", rates.join(" and "));
    ErrorType::RateLimitExceeded.to_error(message).with_details(|details| details.retry_after = Some(seconds))
}
