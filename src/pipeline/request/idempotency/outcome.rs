//! The stored outcome of a call with an idempotency key.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::pipeline::RequestContext;
use crate::pipeline::response::UpstreamResponse;
use crate::types::{ErrorType, Executed, RequestError};
use crate::upstream::SessionState;

pub const OUTCOME_TTL: Duration = Duration::from_secs(3600);
/// In each `OUTCOME_TTL`, one user may store this many times `response_bytes`.
const MAX_RESPONSES_PER_USER: usize = 8;
/// An outcome of up to this size is bounded only by the rate limit.
const SMALL_OUTCOME_BYTES: usize = 16 * 1024;

/// The variant and field names are part of the stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Format 2: the response as the upstream sent it, without credentials. Each repeat filters it again.
    Response {
        status: u16,
        body: String,
        /// Whether a credential was removed from it.
        is_masked: bool,
        is_stateless: bool,
        /// The upstream's session ID, to which a short task ID in `body` is bound.
        session: Option<Vec<u8>>,
    },
    /// Format 1, which is only read: the response as the first caller got it, masked and with its IDs sealed.
    Message {
        status: u16,
        body: String,
        is_masked: bool,
    },
    Refused(RequestError),
}

impl Outcome {
    /// If `response` exceeds its user's share of the store, only the fact that the call ran is kept.
    pub fn from_response(context: &RequestContext, response: &UpstreamResponse) -> Self {
        let body = response.message.root().raw_json();
        let user_quota_bytes = context.server.services.response_bytes.saturating_mul(MAX_RESPONSES_PER_USER);
        let cost = OUTCOME_TTL.mul_f64(body.len() as f64 / user_quota_bytes as f64);
        if body.len() > SMALL_OUTCOME_BYTES
            && context.caller.quota.stored_result_bucket.try_acquire(cost, OUTCOME_TTL).is_none()
        {
            let message = "The call with this idempotency key has run, but there was no room to keep its result.";
            return Self::Refused(ErrorType::OutcomeUnknown.to_error(message).with_executed(Executed::Yes));
        }
        Self::Response {
            status: response.status.as_u16(),
            body: body.to_owned(),
            is_masked: context.record.is_masked(),
            is_stateless: response.session_state == SessionState::Stateless,
            session: response.session_state.session().map(|session| session.as_bytes().to_vec()),
        }
    }
}
