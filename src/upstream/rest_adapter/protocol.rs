//! The methods of an MCP server that has only tools and no sessions, for the session-based and stateless revisions.

use http::StatusCode;

use super::{RestAdapter, backend};
use crate::net::SMALL_BODY_BYTES;
use crate::protocol::headers::PROTOCOL_VERSION;
use crate::protocol::json::{Document, Node, Type, empty_object, quote_string};
use crate::protocol::mcp::{IMPLEMENTATION, META_VERSION, Method, ProtocolMode, STATEFUL_VERSIONS, STATELESS_VERSION};
use crate::protocol::rpc::{self, Envelope};
use crate::types::{ErrorType, Executed, Malformed, RequestError};
use crate::upstream::{Payload, UpstreamReply, UpstreamRequest};

const CAPABILITIES: &str = r#""capabilities":{"tools":{}}"#;
/// Specs can change at any time without a notification.
const NOT_CACHEABLE: &str = r#""resultType":"complete","ttlMs":0,"cacheScope":"private""#;

/// The nesting levels that the pipeline may add under `_meta` after it has checked the depth limit.
const ADDED_DEPTH: usize = 8;

impl RestAdapter {
    pub(super) async fn handle_message(
        &self,
        payload: &Payload,
        upstream_request: &UpstreamRequest,
    ) -> Result<UpstreamReply, RequestError> {
        let depth = self.remote.limits.json_depth.saturating_add(ADDED_DEPTH);
        let message = Document::parse_with_max_depth(payload.body.clone(), depth).map_err(invalid_message_error)?;
        let Envelope::Request { id, params, .. } = Envelope::parse(message.root()).map_err(invalid_message_error)?
        else {
            return Ok(UpstreamReply::from_status(StatusCode::ACCEPTED));
        };
        let id = id.raw_json();
        let protocol_mode = upstream_request.session_state.protocol_mode();
        let method = payload.method.filter(|method| method.exists_in(protocol_mode));
        if method != Some(Method::Initialize)
            && let Some(reply) = reject_unsupported_version(id, params, upstream_request)
        {
            return Ok(reply);
        }
        let result = match (method, protocol_mode) {
            (Some(Method::CallTool), _) => return self.handle_tool_call(id, params, upstream_request).await,
            (Some(Method::ListTools), _) if params.is_some_and(|params| params.get_str("cursor").is_some()) => {
                let error = rpc::build_error(id, rpc::INVALID_PARAMS, "Unknown cursor: the list has one page", None);
                return Ok(UpstreamReply::from_json(StatusCode::OK, error));
            }
            (Some(Method::ListTools), ProtocolMode::Stateful) => {
                format!(r#"{{"tools":{}}}"#, self.spec_cache.get_toolset().await?.list)
            }
            (Some(Method::ListTools), ProtocolMode::Stateless) => {
                format!(r#"{{"tools":{},{NOT_CACHEABLE}}}"#, self.spec_cache.get_toolset().await?.list)
            }
            (Some(Method::Initialize), _) => build_initialize_result(params),
            (Some(Method::Discover), ProtocolMode::Stateless) => build_discover_result(),
            (Some(Method::Ping), _) => "{}".to_owned(),
            _ => {
                // In a session-based revision, 404 would mean that the session has expired.
                let status =
                    if protocol_mode == ProtocolMode::Stateless { StatusCode::NOT_FOUND } else { StatusCode::OK };
                return Ok(UpstreamReply::from_json(
                    status,
                    rpc::build_error(id, rpc::METHOD_NOT_FOUND, "Method not found", None),
                ));
            }
        };
        Ok(UpstreamReply::from_json(StatusCode::OK, rpc::build_result(id, &result)))
    }

    async fn handle_tool_call(
        &self,
        id: &str,
        params: Option<Node<'_>>,
        upstream_request: &UpstreamRequest,
    ) -> Result<UpstreamReply, RequestError> {
        let toolset = self.spec_cache.get_toolset().await?;
        let Some(tool) = params.and_then(|params| toolset.get(&params.get_str("name")?)) else {
            return Err(ErrorType::ToolNotFound.to_error("There is no such tool."));
        };
        let given = params.and_then(|params| params.get_non_null("arguments"));
        let arguments = given.or_else(empty_object);
        let Some(arguments) = arguments.filter(|arguments| arguments.kind() == Type::Object) else {
            return Err(Malformed::Params.to_error("The arguments are not an object."));
        };
        let backend_result = backend::call_tool(&self.remote, tool, arguments, upstream_request).await?;
        let mut message = rpc::build_result(id, &backend_result.result);
        if message.len() > SMALL_BODY_BYTES {
            let mut reservation = upstream_request.memory_budget.create_reservation();
            reservation.grow_to(message.len()).await.map_err(|refusal| refusal.with_executed(Executed::Yes))?;
            message = reservation.attach_to(message);
        }
        let credentials = backend_result.credentials;
        let backend_status = Some(backend_result.status);
        Ok(UpstreamReply { credentials, backend_status, ..UpstreamReply::from_json(StatusCode::OK, message) })
    }
}

fn build_initialize_result(params: Option<Node<'_>>) -> String {
    let [newest, ..] = STATEFUL_VERSIONS;
    let requested = params.and_then(|params| params.get("protocolVersion"));
    let version =
        STATEFUL_VERSIONS.into_iter().find(|version| requested.is_some_and(|requested| requested.eq_str(version)));
    format!(r#"{{"protocolVersion":"{}",{CAPABILITIES},"serverInfo":{IMPLEMENTATION}}}"#, version.unwrap_or(newest))
}

fn build_discover_result() -> String {
    let meta = format!(r#""_meta":{{"io.modelcontextprotocol/serverInfo":{IMPLEMENTATION}}}"#);
    format!(r#"{{"supportedVersions":["{STATELESS_VERSION}"],{CAPABILITIES},{NOT_CACHEABLE},{meta}}}"#)
}

fn reject_unsupported_version(
    id: &str,
    params: Option<Node<'_>>,
    upstream_request: &UpstreamRequest,
) -> Option<UpstreamReply> {
    const MESSAGE: &str = "Unsupported protocol version";
    let error = match upstream_request.session_state.protocol_mode() {
        ProtocolMode::Stateless => {
            let requested =
                params?.get("_meta")?.get_str(META_VERSION).filter(|requested| requested != STATELESS_VERSION)?;
            let data = format!(r#"{{"supported":["{STATELESS_VERSION}"],"requested":{}}}"#, quote_string(&requested));
            rpc::build_error(id, rpc::UNSUPPORTED_VERSION, MESSAGE, Some(&data))
        }
        ProtocolMode::Stateful => {
            upstream_request
                .headers
                .get(PROTOCOL_VERSION)
                .filter(|requested| STATEFUL_VERSIONS.iter().all(|supported| requested != supported))?;
            rpc::build_error(id, rpc::INVALID_REQUEST, MESSAGE, None)
        }
    };
    Some(UpstreamReply::from_json(StatusCode::BAD_REQUEST, error))
}

fn invalid_message_error(error: impl std::fmt::Display) -> RequestError {
    ErrorType::InternalError
        .to_error("The request could not be translated.")
        .with_reason(format!("invalid message: {error}"))
}
