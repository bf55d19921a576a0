//! The state of one authenticated request, which every stage receives.

use std::sync::Arc;

use async_trait::async_trait;
use http::HeaderValue;

use super::sealed_ids::IdSealer;
use super::{ErrorResponse, RpcRequestInfo, Server};
use crate::audit::Record;
use crate::net::{MemoryBudget, Reservation};
use crate::policy::PolicyEvaluator;
use crate::types::{Caller, Peer, RequestError};
use crate::upstream::SessionScope;

/// Gives a request that is already open access to the current configuration.
#[async_trait]
pub trait Reauthenticator: Send + Sync {
    /// Verifies the caller's token again, under the current configuration of the server `server_name`.
    async fn reauthenticate(&self, server_name: &str, caller: &Caller, peer: &Peer) -> Result<(), RequestError>;

    /// Returns the server `server_name` as it is configured now.
    fn get_server(&self, server_name: &str) -> Result<Arc<Server>, RequestError>;

    fn is_shutting_down(&self) -> bool;
}

pub struct RequestContext {
    pub server: Arc<Server>,
    pub caller: Arc<Caller>,
    pub peer: Arc<Peer>,
    pub record: Box<Record>,
    pub reauthenticator: Arc<dyn Reauthenticator>,
    pub memory_budget: MemoryBudget,
    /// The request's fixed overhead, which counts against `buffered_bytes` until the request ends.
    pub overhead_reservation: Reservation,
    pub rpc_request: RpcRequestInfo,
}

impl RequestContext {
    /// Runs `checks` on the server's policy, and records the errors that `monitor` did not enforce.
    pub(super) fn check_policy<T>(&mut self, checks: impl FnOnce(&mut PolicyEvaluator<'_>) -> T) -> T {
        let mut evaluator = PolicyEvaluator::new(&self.server.policy, &self.caller, &self.peer);
        let outcome = checks(&mut evaluator);
        self.record.add_would_block(evaluator.would_block);
        outcome
    }

    pub(super) fn id_sealer(&self) -> IdSealer<'_> {
        IdSealer::new(&self.server, &self.caller)
    }

    pub(super) fn to_session_scope<'a>(&'a self, session: Option<&'a HeaderValue>) -> SessionScope<'a> {
        SessionScope { session, user_key: &self.caller.key }
    }

    /// Writes the record of the request, which ends with `error`.
    pub async fn reject_request(&mut self, error: RequestError) -> ErrorResponse {
        ErrorResponse { error: Box::pin(self.record.write_error(error)).await, request: self.rpc_request.clone() }
    }
}
