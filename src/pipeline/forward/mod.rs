//! Obtains the response to a permitted request: from the upstream, or from the store for an idempotent repeat.

mod deadline;
mod detached_call;
mod repeat;
mod sse_proxy;
mod upstream_call;

pub(super) use repeat::repeat_outcome;

use self::upstream_call::UpstreamCall;
use super::request::Permit;
use super::{PipelineOutput, RequestContext};

pub(super) async fn forward_request(context: RequestContext, permit: Box<Permit>) -> PipelineOutput {
    let has_idempotency_key = permit.idempotency_lock.is_some();
    let call = UpstreamCall::new(context, permit);
    if has_idempotency_key { Box::pin(detached_call::run_detached(call)).await } else { run_call(call).await }
}

async fn run_call(mut call: Box<UpstreamCall>) -> PipelineOutput {
    match call.send_request().await {
        upstream_call::CallProgress::Complete(output) => output,
        upstream_call::CallProgress::Streaming { session, events } => {
            PipelineOutput::Stream { session, items: Box::pin(sse_proxy::start_proxy(call, events)).await }
        }
    }
}
