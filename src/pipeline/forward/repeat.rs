//! Responds to an idempotent repeat. The stored response passes the response pipeline under the current policy.

use http::{HeaderValue, StatusCode};

use crate::pipeline::request::{Outcome, Repeat};
use crate::pipeline::response::{UpstreamResponse, parse_message};
use crate::pipeline::{PipelineOutput, RequestContext, filter_response, read_message};
use crate::protocol::json::Edits;
use crate::types::{ErrorType, Executed, RequestError};
use crate::upstream::SessionState;

pub async fn repeat_outcome(mut context: RequestContext, repeat: Box<Repeat>) -> PipelineOutput {
    let Repeat { mut request, outcome } = *repeat;
    context.record.add_reason("a repeat: the stored outcome was used, and the tool did not run again");
    let output = async {
        let response = load_response(&mut context, outcome)?;
        let status = response.status;
        let response = filter_response(&mut context, &mut request, response).await?;
        Ok(PipelineOutput::Message { status, session: None, response })
    };
    match output.await {
        Ok(output) => output,
        Err(error) => PipelineOutput::Refused(context.reject_request(error).await),
    }
}

fn load_response(context: &mut RequestContext, outcome: Outcome) -> Result<UpstreamResponse, RequestError> {
    let invalid =
        || ErrorType::InternalError.to_error("The stored outcome cannot be read.").with_executed(Executed::Yes);
    let (status, body, is_masked, session_state, has_sealed_ids) = match outcome {
        Outcome::Refused(error) => return Err(error),
        Outcome::Message { status, body, is_masked } => (status, body, is_masked, SessionState::Stateful(None), true),
        Outcome::Response { status, body, is_masked, is_stateless: true, .. } => {
            (status, body, is_masked, SessionState::Stateless, false)
        }
        Outcome::Response { status, body, is_masked, session, .. } => {
            let session = session.map(HeaderValue::try_from).transpose().map_err(|_| invalid())?;
            (status, body, is_masked, SessionState::Stateful(session), false)
        }
    };
    if is_masked {
        context.record.set_masked();
    }

    // The repeat has its own request ID, and may use another protocol revision.
    let stored = parse_message(context, body.into()).map_err(|_| invalid())?;
    let mut edits = Edits::default();
    edits.set(stored.root(), &["id"], context.rpc_request.id.as_deref().ok_or_else(invalid)?);
    if let Some(result) = stored.root().get_non_null("result")
        && context.rpc_request.is_stateless
        && result.get("resultType").is_none()
    {
        edits.set(result, &["resultType"], r#""complete""#);
    }
    let message = read_message(context, edits.apply(&stored.into_bytes()), &[]).map_err(|_| invalid())?;
    let mut response = UpstreamResponse::from_message(message, session_state);
    response.status = StatusCode::from_u16(status).map_err(|_| invalid())?;
    response.has_sealed_ids = has_sealed_ids;
    if !response.status.is_success() {
        response.executed = Executed::Unknown;
    }
    Ok(response)
}
