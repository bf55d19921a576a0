//! The pipeline. Every request from either API passes `check_request`. Every message from an upstream passes
//! `read_message` and then `filter_response`; `forward` calls both.
//!
//! A request arrives here authenticated. Before that, these checks have run, in this order:
//!
//! 1. `listener/`: the connection limits, and the client certificate's chain and revocation.
//! 2. `api/handler.rs`: `Origin`, the certificate's expiry, the HTTP method, the token (`authn/`) and the user's quota.
//! 3. `api/body.rs`: the body's size, nesting depth and JSON syntax.
//!
//! The comment above each stage names its file, in `request/` or `response/`, and its checks.

mod context;
mod forward;
mod output;
mod request;
mod response;
mod sealed_ids;
mod server;
mod upstream_state;

use bytes::Bytes;

pub use context::{Reauthenticator, RequestContext};
pub use output::{ErrorResponse, EventData, EventFields, PipelineOutput, RpcRequestInfo, StreamItem};
pub use request::{Input, Request};
pub use response::{CREDENTIAL_REMOVED, FilteredResponse};
pub use server::{Server, Services};
pub use upstream_state::UpstreamState;

use self::request::{IdempotencyStatus, Permit, Repeat, ValidatedRequest};
use self::response::{RedactedMessage, UpstreamResponse};
use crate::types::RequestError;

/// Checks `request`, obtains its response if it is permitted, and filters that response.
pub async fn process_request(mut context: RequestContext, request: Request) -> PipelineOutput {
    match check_request(&mut context, request).await {
        Ok(Admission::Forward(permit)) => forward::forward_request(context, permit).await,
        Ok(Admission::Repeat(repeat)) => Box::pin(forward::repeat_outcome(context, repeat)).await,
        Err(error) => PipelineOutput::Refused(context.reject_request(error).await),
    }
}

enum Admission {
    Forward(Box<Permit>),
    /// The call has already run under this idempotency key.
    Repeat(Box<Repeat>),
}

/// The request stages. Each returns a type that only it constructs, and that the next one requires.
async fn check_request(context: &mut RequestContext, request: Request) -> Result<Admission, RequestError> {
    // parse.rs: the JSON-RPC envelope, ambiguous keys, the MCP headers, the method, and the session's owner.
    let request = request::parse_request(context, request)?;
    // authorize.rs: the task's owner, and the rule's scopes, roles and certificate names.
    let request = request::authorize_request(context, request)?;
    // validate.rs, through `policy::evaluate_request`: the tool exists and matches the lock file, and its arguments
    // satisfy the input schema and the `when` condition.
    let request = request::validate_request(context, request).await?;
    // idempotency/: locks the call's key, or finds its stored outcome.
    let lock = match request::check_idempotency(context, &request).await? {
        IdempotencyStatus::First(lock) => lock,
        IdempotencyStatus::Repeat(outcome) => {
            return Ok(Admission::Repeat(Box::new(Repeat { request, outcome: *outcome })));
        }
    };
    // rate_limit.rs: the audit log is writable, and the rate limits admit the call. Only a `Permit` can be forwarded;
    // forward/upstream_call.rs first writes the `dispatch` record of a call that is not `read_only`.
    let permit = request::check_rate_limit(context, request, lock).await?;
    Ok(Admission::Forward(permit))
}

/// The first stages of every message from an upstream. `credentials` are those that were sent with the request.
fn read_message(
    context: &mut RequestContext,
    bytes: Bytes,
    credentials: &[String],
) -> Result<RedactedMessage, RequestError> {
    // parse.rs: the JSON syntax and depth, and keys that a client could read differently.
    let message = response::parse_message(context, bytes)?;
    // redact_credentials.rs: removes `credentials` and callward's own secrets.
    response::redact_credentials(context, message, credentials)
}

/// The other response stages, for a JSON reply, an event, a resumed stream, a task's result and a stored outcome.
async fn filter_response(
    context: &mut RequestContext,
    request: &mut ValidatedRequest,
    mut response: UpstreamResponse,
) -> Result<FilteredResponse, RequestError> {
    let executed = response.executed;
    // reauthorize.rs: the caller still has access if the policy was reloaded.
    response::reauthorize(context, request, executed)?;
    // filter_lists.rs: removes the list entries that the caller may not use.
    response::filter_lists(context, request, &mut response)?;
    // client_features.rs: the policy allows what the server asks of the client.
    let action = response::check_client_features(context, request, &response)?;
    // validate.rs: the output schema. `validate_masked_output` enforces the result.
    let validation = response::validate_output(request, &response);
    // protocol_fields.rs: sets the fields that callward owns.
    let mut edits = response::prepare_protocol_fields(request, &response);
    // seal_ids.rs: binds task IDs and `requestState` to the caller.
    response::seal_ids(context, request, &response, &mut edits);
    // audit.rs: adds the upstream's error to the record.
    response::record_upstream_error(context, request, &response);
    // scan.rs: masks or blocks sensitive data.
    let scanned = response::scan_response(context, request, response, action, edits)?;
    // validate.rs: the result satisfies the output schema, before and after masking.
    response::validate_masked_output(context, request, &scanned, validation)?;
    // audit.rs: writes the record. Only this stage constructs a `FilteredResponse`.
    response::audit_response(context, scanned, executed).await
}
