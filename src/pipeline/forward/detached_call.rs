//! Runs a call with an idempotency key in its own task, so that its outcome is stored even if the caller disconnects.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::{mpsc, oneshot};

use super::run_call;
use super::upstream_call::UpstreamCall;
use crate::pipeline::{ErrorResponse, PipelineOutput, StreamItem};
use crate::types::{ErrorType, Executed};

/// A caller that reads no event for this long is treated as disconnected.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run_detached(call: Box<UpstreamCall>) -> PipelineOutput {
    let reply_to = call.context.rpc_request.clone();
    let shutdown_guard = call.context.server.services.shutdown_barrier.subscribe();
    let (output_sender, output_receiver) = oneshot::channel();
    tokio::spawn(async move {
        let _shutdown_guard = shutdown_guard;
        let (session, mut items) = match run_call(call).await {
            PipelineOutput::Stream { session, items } => (session, items),
            output => return drop(output_sender.send(output)),
        };
        let (item_sender, mut item_receiver) = mpsc::channel(1);
        let forwarded = futures_util::stream::poll_fn(move |context| item_receiver.poll_recv(context)).boxed();
        drop(output_sender.send(PipelineOutput::Stream { session, items: forwarded }));
        while let Some(item) = items.next().await {
            let is_last = !matches!(item, StreamItem::Event { .. });
            if item_sender.send_timeout(item, READ_TIMEOUT).await.is_err() || is_last {
                break;
            }
        }
        drop(item_sender);
        while items.next().await.is_some() {}
    });
    match output_receiver.await {
        Ok(output) => output,
        Err(_) => {
            let error = ErrorType::InternalError.to_error("The call ended without an outcome.");
            PipelineOutput::Refused(ErrorResponse { error: error.with_executed(Executed::Unknown), request: reply_to })
        }
    }
}
