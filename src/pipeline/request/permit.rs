//! The proof that a request has passed every stage. The upstream can be reached only through it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;

use super::IdempotencyLock;
use super::upstream_request::build_upstream_request;
use super::validate::ValidatedRequest;
use crate::pipeline::RequestContext;
use crate::protocol::headers::PROTOCOL_VERSION;
use crate::protocol::mcp::Method;
use crate::types::RequestError;
use crate::upstream::{
    InFlightGuard, LoadError, Payload, SessionState, Upstream, UpstreamAction, UpstreamReply, UpstreamRequest,
};

const BACKGROUND_MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);

/// The connection to an upstream. Its field is private to this file, so only a [`Permit`] can send on it.
pub struct GuardedTransport(Arc<dyn Upstream>);

impl GuardedTransport {
    pub fn new(upstream: Arc<dyn Upstream>) -> Self {
        Self(upstream)
    }

    pub fn maintain(&self) -> Result<(), LoadError> {
        self.0.maintain()
    }

    pub async fn close(&self) {
        self.0.close().await;
    }

    pub fn has_alias(&self, name: &str) -> bool {
        self.0.has_alias(name)
    }
}

/// Only the last request stage constructs one.
pub struct Permit {
    pub request: ValidatedRequest,
    /// The lock on the call's idempotency key, until it is settled.
    pub idempotency_lock: Option<Box<IdempotencyLock>>,
    /// Reserves the request's JSON-RPC ID at the upstream.
    in_flight: Option<InFlightGuard>,
}

impl Permit {
    pub(super) fn new(request: ValidatedRequest, idempotency_lock: Option<Box<IdempotencyLock>>) -> Box<Self> {
        Box::new(Self { request, idempotency_lock, in_flight: None })
    }

    /// Reserves the request's ID and builds its message. Returns `None` if there is nothing to send.
    pub fn prepare_request(&mut self, context: &RequestContext) -> Result<Option<UpstreamRequest>, RequestError> {
        let call = self.request.call();
        if let (Some(_), SessionState::Stateful(session), Some(pending)) =
            (call.root(), &call.session_state, &call.pending)
        {
            let has_own_output_rule =
                !self.request.rule().controls.has_same_output_rule(&context.server.policy.defaults.controls);
            let scope = context.to_session_scope(session.as_ref());
            let in_flight = &context.server.upstream.in_flight;
            let guard = in_flight.register_request(scope, &pending.id, context.record.id, has_own_output_rule);
            self.request.set_id_alias(guard.alias.clone());
            self.in_flight = Some(guard);
        }
        let idempotency_key = self.idempotency_lock.as_ref().map(|lock| lock.upstream_key());
        build_upstream_request(context, &self.request, idempotency_key)
    }

    /// Sends `request` at most once.
    pub fn send_request<'a>(
        &self,
        transport: &'a GuardedTransport,
        request: &'a UpstreamRequest,
    ) -> impl Future<Output = Result<UpstreamReply, RequestError>> + Unpin + use<'a> {
        transport.0.send(request)
    }

    /// Sends callward's own message `body` on behalf of this request, without waiting for the reply.
    pub fn send_background_message(
        &self,
        context: &RequestContext,
        session_state: SessionState,
        protocol_version: Option<HeaderValue>,
        method: Option<Method>,
        body: Bytes,
    ) {
        let action = UpstreamAction::Post(Payload { method, body });
        let mut request =
            UpstreamRequest::new(action, session_state, Some(context.caller.clone()), context.memory_budget.clone());
        if let Some(version) = protocol_version {
            request.headers.insert(PROTOCOL_VERSION, version);
        }
        let upstream = context.server.upstream.transport.0.clone();
        tokio::spawn(async move {
            drop(tokio::time::timeout(BACKGROUND_MESSAGE_TIMEOUT, upstream.send(&request)).await);
        });
    }

    /// Lets the request's ID be reused as soon as the permit is dropped.
    pub fn mark_responded(&mut self) {
        if let Some(guard) = &mut self.in_flight {
            guard.may_arrive_later = false;
        }
    }
}
