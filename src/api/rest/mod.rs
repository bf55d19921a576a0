//! The REST API. Each request is converted to an MCP message, and the pipeline's output back to plain JSON.

mod placeholders;
mod request;
mod response;
mod saved_results;

use std::borrow::Cow;

use axum::response::Response;
use http::request::Parts;
use http::{HeaderMap, StatusCode};

use self::placeholders::expand_placeholders;
use self::request::{build_message, build_tool_call, parse_fields, parse_required_string, parse_tool_name};
use self::response::{RpcResponse, get_output_schema};
use self::saved_results::SavedResults;
use super::error_response::{REST_VERSION, build_json_response, format_timestamp};
use crate::pipeline::{ErrorResponse, Input, Request, RequestContext, process_request};
use crate::protocol::json::{Document, Node, Type, quote_string};
use crate::protocol::mcp::Method;
use crate::types::{ErrorType, RequestError};

struct Invocation {
    message: Document,
    tool_name: String,
    saved_results: Option<SavedResults>,
}

/// `POST /invoke`
pub async fn handle_invoke(
    mut context: RequestContext,
    body: Document,
    headers: HeaderMap,
) -> Result<Response, ErrorResponse> {
    let request_id = context.record.id;
    let Invocation { message, tool_name, saved_results } = match parse_invoke(&mut context, &body).await {
        Ok(invocation) => invocation,
        Err(error) => return Err(context.reject_request(error).await),
    };
    let response = send_message(context, message, headers).await?;
    let is_masked = response.is_masked;
    let result = response.into_tool_result()?;
    let mut envelope = format!(
        r#"{{"mcp_version":"{REST_VERSION}","mcp_type":"response","request_id":"{request_id}","timestamp":"{}","tool_id":{}"#,
        format_timestamp(),
        quote_string(&tool_name),
    );
    // The tool has run, so its result is delivered even if it cannot be saved.
    if let Some(saved_results) = saved_results
        && let Err(error) = saved_results.save_result(&result.concat(), is_masked).await
    {
        envelope.extend([r#","save_error":"#, &quote_string(&error.message)]);
    }
    let [prefix, value, suffix] = &result;
    let body = [envelope.as_bytes(), br#","result":"#, prefix, value, suffix, b"}"].concat();
    Ok(build_json_response(StatusCode::OK, body.into()))
}

async fn parse_invoke(context: &mut RequestContext, body: &Document) -> Result<Invocation, RequestError> {
    let [tool_id, arguments, context_id, save_as] =
        parse_fields(context, body, ["tool_id", "arguments", "context_id", "save_as"])?;
    let tool_name = parse_tool_name(context, tool_id, "tool_id")?;
    let saved_results = SavedResults::from_request(context, context_id, save_as)?;
    let arguments = match (&saved_results, arguments) {
        (Some(saved_results), Some(arguments)) => {
            Some(Cow::Owned(expand_placeholders(saved_results, arguments).await?))
        }
        (None, Some(arguments)) => Some(Cow::Borrowed(arguments.raw_json())),
        (_, None) => None,
    };
    Ok(Invocation { message: build_tool_call(context, &tool_name, arguments.as_deref())?, tool_name, saved_results })
}

/// `POST /call`
pub async fn handle_call(
    mut context: RequestContext,
    body: Document,
    headers: HeaderMap,
) -> Result<Response, ErrorResponse> {
    let message = match parse_call(&mut context, &body) {
        Ok(message) => message,
        Err(error) => return Err(context.reject_request(error).await),
    };
    let result = send_message(context, message, headers).await?.into_tool_result()?;
    Ok(build_json_response(StatusCode::OK, result.concat().into()))
}

fn parse_call(context: &mut RequestContext, body: &Document) -> Result<Document, RequestError> {
    let [server_name, function, parameters] = parse_fields(context, body, ["tool", "function", "parameters"])?;
    let tool_name = parse_tool_name(context, function, "function")?;
    if !context.server.upstream.has_name(&parse_required_string(server_name, "tool")?) {
        return Err(ErrorType::ToolNotFound.to_error("`tool` does not name this server.").with_field("tool"));
    }
    build_tool_call(context, &tool_name, parameters.map(Node::raw_json))
}

/// `GET /capabilities`
pub async fn handle_capabilities(mut context: RequestContext, head: Parts) -> Result<Response, ErrorResponse> {
    let mut requested_names = Vec::new();
    for (key, names) in url::form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes()) {
        if key == "supported_tools" {
            requested_names.extend(names.split(',').map(|name| name.trim().to_owned()));
        }
    }
    let response = match build_message(&context, Method::ListTools, "{}") {
        Ok(message) => send_message(context, message, head.headers).await?,
        Err(error) => return Err(context.reject_request(error).await),
    };
    let mut capabilities = Vec::new();
    for tool in response.result()?.get("tools").into_iter().flat_map(Node::elements) {
        if let Some(name) = tool.get("name")
            && (requested_names.is_empty() || requested_names.iter().any(|requested| name.eq_str(requested)))
        {
            capabilities.push(render_capability(name, tool));
        }
    }
    let body = format!(r#"{{"capabilities":[{}]}}"#, capabilities.join(","));
    Ok(build_json_response(StatusCode::OK, body.into()))
}

fn render_capability(name: Node<'_>, tool: Node<'_>) -> String {
    let title = match tool.get("title").or(tool.get_path(&["annotations", "title"])) {
        Some(title) if title.kind() == Type::String => title,
        _ => name,
    };
    format!(
        r#"{{"tool_id":{},"name":{},"description":{},"input_schema":{},"output_schema":{}}}"#,
        name.raw_json(),
        title.raw_json(),
        tool.get("description").map_or(r#""""#, Node::raw_json),
        tool.get("inputSchema").map_or("{}", Node::raw_json),
        get_output_schema(tool),
    )
}

async fn send_message(
    context: RequestContext,
    message: Document,
    headers: HeaderMap,
) -> Result<RpcResponse, RequestError> {
    let json_depth = context.server.services.json_depth;
    let request = Request { input: Input::Message(message), headers, is_mcp_client: false };
    RpcResponse::from_output(process_request(context, request).await, json_depth).await
}
