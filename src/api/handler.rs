//! The checks on every HTTP request before the pipeline: origin, certificate expiry, method, token and body limits.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use http::header::{ALLOW, AUTHORIZATION, ORIGIN};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};

use super::body::read_json_body;
use super::endpoint::Endpoint;
use super::error_response::{ApiStyle, ErrorRenderer, build_json_response};
use super::throttle::throttle_refusal;
use super::virtual_server::VirtualServer;
use super::{cors, mcp, rest};
use crate::audit::{Record, Recorder};
use crate::authn::unauthenticated_error;
use crate::net::{MemoryBudget, Reservation, track_body_memory};
use crate::pipeline::{ErrorResponse, Reauthenticator, RequestContext, RpcRequestInfo};
use crate::protocol::headers::REQUEST_ID;
use crate::types::{Caller, Malformed, Peer, RequestError};

/// What an open request counts against `buffered_bytes`, apart from its bodies.
const REQUEST_OVERHEAD_BYTES: usize = 16 * 1024;

enum Admission {
    /// The request needs no token, and this is its response.
    Anonymous(Response),
    Authenticated {
        caller: Arc<Caller>,
        memory_budget: MemoryBudget,
        overhead_reservation: Reservation,
    },
}

pub async fn handle_request(
    endpoint: Endpoint,
    reauthenticator: Arc<dyn Reauthenticator>,
    virtual_server: Arc<VirtualServer>,
    request: Request,
) -> Response {
    let (mut head, body) = request.into_parts();
    let server = &virtual_server.server;
    let Some(peer) = head.extensions.remove::<Arc<Peer>>() else {
        let error = unauthenticated_error("the connection has no client certificate");
        return Box::pin(reject_unrouted(&server.services.recorder, None, error)).await;
    };
    let mut record = Record::new(&server.services.recorder);
    record.server = Some(server.name.clone());
    record.peer = Some(peer.clone());
    record.set_redaction_rules(server.policy.get_redaction_rules(None));
    let request_id_header = record.id_header();
    let renderer = ErrorRenderer {
        request_id: record.id,
        api_style: endpoint.api_style(),
        virtual_server: Some(virtual_server.clone()),
        has_token: head.headers.contains_key(AUTHORIZATION),
    };
    let origin = head.headers.get(ORIGIN).filter(|origin| virtual_server.settings.is_origin_allowed(origin)).cloned();

    let mut user_quota = None;
    let outcome = match admit_request(endpoint, &virtual_server, &head, &peer, &mut record).await {
        Ok(Admission::Anonymous(response)) => Ok(response),
        Ok(Admission::Authenticated { caller, memory_budget, overhead_reservation }) => {
            user_quota = Some(caller.quota.clone());
            let context = RequestContext {
                server: server.clone(),
                caller,
                peer: peer.clone(),
                record,
                reauthenticator,
                memory_budget,
                overhead_reservation,
                rpc_request: RpcRequestInfo::default(),
            };
            dispatch_request(endpoint, context, &virtual_server, &renderer, head, body).await
        }
        Err(error) => Err(Box::pin(record.write_error(error)).await.into()),
    };
    let mut response = match outcome {
        Ok(response) => {
            response.map(|body| track_body_memory(body, || MemoryBudget::new(server.memory_limits.clone(), user_quota)))
        }
        Err(error) => {
            if !error.error.kind.is_failure() {
                Box::pin(throttle_refusal(&virtual_server, &peer, user_quota)).await;
            }
            renderer.render_response(&error)
        }
    };
    if response.status() == StatusCode::METHOD_NOT_ALLOWED {
        response.headers_mut().insert(ALLOW, HeaderValue::from_static(endpoint.allowed_methods()));
    }
    response.headers_mut().insert(REQUEST_ID, request_id_header);
    if let Some(origin) = origin {
        cors::allow_origin(response.headers_mut(), origin);
    }
    response
}

async fn admit_request(
    endpoint: Endpoint,
    virtual_server: &VirtualServer,
    head: &Parts,
    peer: &Peer,
    record: &mut Record,
) -> Result<Admission, RequestError> {
    let settings = &virtual_server.settings;
    let origin = head.headers.get(ORIGIN);
    if let Some(origin) = origin
        && !settings.is_origin_allowed(origin)
    {
        let reason = format!("the Origin {} is not in allowed_origins", String::from_utf8_lossy(origin.as_bytes()));
        return Err(Malformed::Origin.to_error("Requests from this Origin are not allowed.").with_reason(reason));
    }
    if SystemTime::now() >= peer.expires_at {
        return Err(unauthenticated_error("the client certificate has expired"));
    }
    let allowed_methods = endpoint.allowed_methods();
    if head.method == Method::OPTIONS && origin.is_some() {
        record.set_method("OPTIONS");
        Box::pin(record.write_outcome()).await?;
        return Ok(Admission::Anonymous(cors::build_preflight_response(allowed_methods, &head.headers)));
    }
    if !allowed_methods.split(", ").any(|method| head.method == method) {
        return Err(Malformed::Verb.to_error(format!("This path accepts only {allowed_methods}.")));
    }
    if endpoint == Endpoint::Metadata {
        record.set_method("metadata");
        Box::pin(record.write_outcome()).await?;
        return Ok(Admission::Anonymous(build_json_response(StatusCode::OK, settings.render_metadata().into())));
    }
    let caller = virtual_server.authenticator.authenticate(&head.headers, &settings.audience, peer).await?;
    record.caller = Some(caller.clone());
    let memory_budget = MemoryBudget::new(virtual_server.server.memory_limits.clone(), Some(caller.quota.clone()));
    let mut overhead_reservation = memory_budget.create_reservation();
    overhead_reservation.grow_to(REQUEST_OVERHEAD_BYTES).await?;
    Ok(Admission::Authenticated { caller, memory_budget, overhead_reservation })
}

async fn dispatch_request(
    endpoint: Endpoint,
    mut context: RequestContext,
    virtual_server: &VirtualServer,
    renderer: &ErrorRenderer,
    head: Parts,
    body: Body,
) -> Result<Response, ErrorResponse> {
    let mut message = None;
    if head.method == Method::POST {
        match read_json_body(&head.headers, body, virtual_server, &context.memory_budget).await {
            Ok(document) => message = Some(document),
            Err(error) => return Err(context.reject_request(error).await),
        }
    }
    match (endpoint, message) {
        (Endpoint::Invoke, Some(body)) => Box::pin(rest::handle_invoke(context, body, head.headers)).await,
        (Endpoint::Call, Some(body)) => Box::pin(rest::handle_call(context, body, head.headers)).await,
        (Endpoint::Capabilities, _) => Box::pin(rest::handle_capabilities(context, head)).await,
        (_, message) => mcp::handle_mcp(context, renderer, head, message).await,
    }
}

/// Records and renders `error` for a request that reached no server.
pub async fn reject_unrouted(recorder: &Arc<Recorder>, peer: Option<Arc<Peer>>, error: RequestError) -> Response {
    let mut record = Record::new(recorder);
    record.peer = peer;
    let renderer =
        ErrorRenderer { request_id: record.id, api_style: ApiStyle::Mcp, virtual_server: None, has_token: false };
    let mut response = renderer.render_response(&record.write_error(error).await.into());
    response.headers_mut().insert(REQUEST_ID, record.id_header());
    response
}
