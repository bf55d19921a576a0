//! One request at the upstream: sends it, enforces its timeout, and settles its idempotency key.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use tokio::time::Instant;

use super::deadline::Deadline;
use crate::pipeline::request::{Input, Outcome, ParsedRequest, Permit};
use crate::pipeline::response::{
    FilteredResponse, RedactedMessage, UpstreamResponse, is_final_result, is_response_to, parse_envelope,
};
use crate::pipeline::sealed_ids::PendingRequest;
use crate::pipeline::{ErrorResponse, PipelineOutput, RequestContext, filter_response, read_message};
use crate::protocol::headers::PROTOCOL_VERSION;
use crate::protocol::mcp::Method;
use crate::protocol::rpc;
use crate::types::Phase;
use crate::types::{ErrorType, Executed, RequestError};
use crate::upstream::mcp_client::{HTTP_SSE_HINT, Purpose};
use crate::upstream::{
    Events, ReplyBody, SessionState, UpstreamReply, build_status_error, timeout_error, upstream_error,
};

/// The timeout of `tasks/result`, which blocks until its task ends.
const TASK_RESULT_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct UpstreamCall {
    pub context: RequestContext,
    pub permit: Box<Permit>,
    pub deadline: Deadline,
    /// The protocol mode and session at the upstream. For a REST caller they are those of callward's own client.
    pub session_state: SessionState,
    protocol_version: Option<HeaderValue>,
    /// The credentials that were sent with the request.
    credentials: Option<Arc<[String]>>,
    /// False if callward's stdio or REST transport has replied without sending the request to the tool server.
    was_sent: bool,
}

pub enum CallProgress {
    Complete(PipelineOutput),
    /// The upstream opened an event stream. `session` is the sealed ID of the session that it created, if any.
    Streaming {
        session: Option<HeaderValue>,
        events: Events,
    },
}

impl UpstreamCall {
    pub fn new(mut context: RequestContext, permit: Box<Permit>) -> Box<Self> {
        let call = permit.request.call();
        // An error on a resumed stream responds to the request that began the stream.
        if let Some(pending) = &call.pending
            && call.last_event_id.is_some()
        {
            context.rpc_request.id = Some(pending.id.clone());
            context.rpc_request.is_tool_call = pending.method == Method::CallTool;
        }
        let deadline = Deadline::new(get_timeout(&permit));
        let session_state = call.session_state.clone();
        Box::new(Self {
            context,
            permit,
            deadline,
            session_state,
            protocol_version: None,
            credentials: None,
            was_sent: false,
        })
    }

    pub fn call(&self) -> &ParsedRequest {
        self.permit.request.call()
    }

    pub async fn send_request(&mut self) -> CallProgress {
        match self.receive_reply().await {
            Ok(progress) => progress,
            Err(error) => CallProgress::Complete(PipelineOutput::Refused(self.fail_call(error).await)),
        }
    }

    async fn receive_reply(&mut self) -> Result<CallProgress, RequestError> {
        let UpstreamReply { status, session, body, credentials, backend_status } = self.dispatch_request().await?;
        self.context.record.upstream_status = Some(backend_status.unwrap_or(status).as_u16());
        self.credentials = credentials;
        let mut sealed_session = None;
        if let Some(session) = session
            && status.is_success()
            && self.call().method == Some(Method::Initialize)
        {
            sealed_session = Some(self.context.id_sealer().seal_session(&session)?);
            self.session_state = SessionState::Stateful(Some(session));
        }
        let is_listening = matches!(self.call().input, Input::Listen);
        let expects_response = self.call().pending.is_some();
        let response = match (status.as_u16(), body) {
            (200..=299, ReplyBody::Events(events)) if is_listening || expects_response => {
                return Ok(CallProgress::Streaming { session: sealed_session, events });
            }
            (200..=299, _) if is_listening => {
                return Err(upstream_error(Executed::No, "the upstream answered GET without a stream"));
            }
            (200..=299, _) if matches!(self.call().input, Input::EndSession) => {
                return self.finish_without_body(StatusCode::OK).await;
            }
            (200..=299, _) if !expects_response => return self.finish_without_body(StatusCode::ACCEPTED).await,
            (200..=299, ReplyBody::Buffered(bytes)) => self.read_response(bytes)?,
            (200..=299, _) => {
                return Err(upstream_error(
                    Executed::Unknown,
                    format!("the upstream answered {status} with no response"),
                ));
            }
            (405, _) if self.call().root().is_none() => {
                self.context.record.add_reason("the upstream does not offer this");
                return self.finish_without_body(status).await;
            }
            (400 | 404 | 405, body) => self.read_error_response(status, body)?,
            _ => return Err(build_status_error(status, format!("the upstream answered {status}"))),
        };
        let status = response.status;
        let response = self.deliver_response(response).await?;
        Ok(CallProgress::Complete(PipelineOutput::Message { status, session: sealed_session, response }))
    }

    async fn dispatch_request(&mut self) -> Result<UpstreamReply, RequestError> {
        let Some(mut upstream_request) = self.permit.prepare_request(&self.context)? else {
            self.context.record.add_reason("not forwarded: it names no open request of this caller's");
            return Ok(UpstreamReply::from_status(StatusCode::ACCEPTED));
        };
        let upstream_state = self.context.server.upstream.clone();
        self.context.record.enter_phase(Phase::Upstream);
        if upstream_request.session_state == SessionState::ProxyOwned {
            // A REST caller cannot request pages, so it gets the whole list.
            if let Some(PendingRequest { method: Method::ListTools, id, .. }) = self.call().pending.clone() {
                return self
                    .with_deadline(Box::pin(upstream_state.client.list_tools(
                        Purpose::Calls,
                        upstream_request.caller,
                        &id,
                    )))
                    .await;
            }
            let attached =
                self.with_deadline(Box::pin(upstream_state.client.attach_session(&mut upstream_request))).await;
            attached.map_err(|error| error.with_executed(Executed::No))?;
            self.session_state = upstream_request.session_state.clone();
        }
        self.protocol_version = upstream_request.headers.get(PROTOCOL_VERSION).cloned();
        if self.call().method == Some(Method::CallTool) && !self.permit.request.rule().read_only {
            self.context.record.write_dispatch().await?;
        }
        if self.context.rpc_request.is_tool_call {
            self.context.record.executed = Some(Executed::Unknown);
        }
        let reply =
            match self.with_deadline(self.permit.send_request(&upstream_state.transport, &upstream_request)).await {
                Ok(reply) => reply,
                Err(error) if error.kind == ErrorType::Timeout => {
                    return Err(error.with_executed(upstream_request.executed()));
                }
                Err(error) => return Err(error),
            };
        self.was_sent = upstream_request.executed() != Executed::No;
        if self.call().session_state == SessionState::ProxyOwned && matches!(reply.status.as_u16(), 400 | 404) {
            upstream_state.client.mark_session_stale(&self.context.caller);
        }
        Ok(reply)
    }

    async fn with_deadline<T>(
        &mut self,
        mut future: impl Future<Output = Result<T, RequestError>> + Unpin,
    ) -> Result<T, RequestError> {
        loop {
            tokio::select! {
                biased;
                outcome = &mut future => return outcome,
                previous_tick = self.deadline.wait_for_tick() => self.check_deadline(previous_tick)?,
            }
        }
    }

    /// The time since `previous_tick` counts against the timeout, unless the server was waiting for the client.
    pub fn check_deadline(&mut self, previous_tick: Instant) -> Result<(), RequestError> {
        let in_flight = &self.context.server.upstream.in_flight;
        let session = self.session_state.session();
        let pause = match self.session_state {
            SessionState::Stateful(_) => {
                in_flight.get_pause_since(self.context.to_session_scope(session), previous_tick)
            }
            _ => Duration::ZERO,
        };
        if self.deadline.schedule_tick(pause) {
            return Ok(());
        }
        // In a session, closing the connection does not cancel the request, so a notification does.
        if let Some(PendingRequest { id, alias, .. }) = &self.call().pending
            && session.is_some()
        {
            let params = format!(r#"{{"requestId":{},"reason":"timeout"}}"#, alias.as_ref().unwrap_or(id));
            let notification = rpc::build_notification(Method::Cancelled.name(), &params);
            self.send_background_message(Some(Method::Cancelled), notification);
        }
        Err(timeout_error(get_timeout(&self.permit)).with_executed(Executed::Unknown))
    }

    /// Sends callward's own message `body` in this call's session, without waiting for the reply.
    pub fn send_background_message(&self, method: Option<Method>, body: Bytes) {
        let version = self.protocol_version.clone();
        self.permit.send_background_message(&self.context, self.session_state.clone(), version, method, body);
    }

    /// Ends a request that has no JSON-RPC response. Any body from the upstream is dropped.
    async fn finish_without_body(&mut self, status: StatusCode) -> Result<CallProgress, RequestError> {
        self.context.record.write_outcome().await?;
        Ok(CallProgress::Complete(PipelineOutput::Empty(status)))
    }

    pub fn read_message(&mut self, bytes: Bytes) -> Result<RedactedMessage, RequestError> {
        read_message(&mut self.context, bytes, self.credentials.as_deref().unwrap_or(&[]))
    }

    fn read_response(&mut self, bytes: Bytes) -> Result<UpstreamResponse, RequestError> {
        self.context.record.enter_phase(Phase::Scan);
        let message = self.read_message(bytes)?;
        if !is_response_to(parse_envelope(message.document())?, self.call().pending.as_ref()) {
            return Err(upstream_error(
                Executed::Unknown,
                "the upstream's message is not the response to this request",
            ));
        }
        Ok(UpstreamResponse::from_message(message, self.session_state.clone()))
    }

    /// Preserves `status` 400, 404 or 405 even if `body` is dropped; clients use it for version and session fallback.
    fn read_error_response(&mut self, status: StatusCode, body: ReplyBody) -> Result<UpstreamResponse, RequestError> {
        let is_session_lost = status == StatusCode::NOT_FOUND && self.session_state.session().is_some();
        if is_session_lost {
            // The upstream may have restarted with other tools.
            self.context.server.upstream.catalog_cache.invalidate();
        }
        let mut executed = None;
        match body {
            ReplyBody::Buffered(bytes) => {
                // A body in JSON that is malformed, or is not an error, may come from a handler.
                if bytes.trim_ascii_start().starts_with(b"{") {
                    executed = Some(Executed::Unknown);
                }
                if let Ok(message) = self.read_message(bytes) {
                    let session_state = self.session_state.clone();
                    let pending = self.call().pending.as_ref();
                    if let Some(mut response) =
                        UpstreamResponse::from_error_body(status, message, session_state, pending)
                    {
                        if !self.was_sent {
                            response.executed = Executed::No;
                        }
                        return Ok(response);
                    }
                }
            }
            ReplyBody::Events(_) => executed = Some(Executed::Unknown),
            ReplyBody::Empty => {}
        }
        let error = if is_session_lost {
            let error = ErrorType::SessionNotFound.to_error("The session has ended. Send `initialize` again.");
            error.with_executed(executed.unwrap_or(Executed::No))
        } else {
            let hint = if self.call().method == Some(Method::Initialize) { HTTP_SSE_HINT } else { "" };
            let reason = format!("the upstream answered {status} without a JSON-RPC error{hint}");
            match executed {
                Some(executed) => upstream_error(executed, reason),
                None => build_status_error(status, reason),
            }
        };
        Err(error.with_details(|details| details.upstream_status = Some(status.as_u16())))
    }

    /// Stores `response` under the call's idempotency key, then passes it through the response pipeline.
    pub async fn deliver_response(&mut self, response: UpstreamResponse) -> Result<FilteredResponse, RequestError> {
        self.store_response(&response).await;
        let status = response.status;
        match filter_response(&mut self.context, &mut self.permit.request, response).await {
            Err(error) if !status.is_success() => {
                Err(error.with_details(|details| details.upstream_status = Some(status.as_u16())))
            }
            outcome => outcome,
        }
    }

    /// Marks the request as responded to, and settles its idempotency key with `response`.
    pub async fn store_response(&mut self, response: &UpstreamResponse) {
        self.permit.mark_responded();
        if self.permit.idempotency_lock.is_none() {
            return;
        }
        // A REST caller cannot continue a task or supply input, so such a call never gets a known outcome.
        let is_rest_caller = self.call().session_state == SessionState::ProxyOwned;
        if is_rest_caller && response.result().is_some_and(|result| !is_final_result(result)) {
            self.permit.idempotency_lock = None;
        } else if response.executed == Executed::No {
            Box::pin(self.release_key()).await;
        } else {
            let outcome = Outcome::from_response(&self.context, response);
            Box::pin(self.store_outcome(outcome, response.requires_input())).await;
        }
    }

    /// Settles the idempotency key by `error.executed`, and writes the record.
    pub async fn fail_call(&mut self, error: RequestError) -> ErrorResponse {
        if matches!(error.kind, ErrorType::UpstreamError | ErrorType::OutputSanitizationFailed) {
            let server_name = &self.context.server.name;
            self.context.record.log_warning(&format!("{server_name}: {}: {}", error.kind.name(), error.cause()));
        }
        match error.executed {
            Executed::No => Box::pin(self.release_key()).await,
            Executed::Yes => Box::pin(self.store_outcome(Outcome::Refused(error.clone()), false)).await,
            Executed::Unknown => self.permit.idempotency_lock = None,
        }
        self.context.reject_request(error).await
    }

    async fn release_key(&mut self) {
        if let Some(lock) = self.permit.idempotency_lock.take() {
            lock.release().await;
        }
    }

    async fn store_outcome(&mut self, outcome: Outcome, requires_input: bool) {
        if let Some(lock) = self.permit.idempotency_lock.take()
            && let Err(error) = lock.store_outcome(outcome, requires_input).await
        {
            self.context.record.add_reason(&format!("the outcome was not stored: {}", error.cause()));
        }
    }
}

fn get_timeout(permit: &Permit) -> Duration {
    match permit.request.call().pending_method() {
        Some(Method::TaskResult) => TASK_RESULT_TIMEOUT,
        _ => permit.request.rule().controls.timeout,
    }
}
