//! Parses the body of a REST request, and builds the MCP message for it.

use crate::pipeline::RequestContext;
use crate::policy::TargetKind;
use crate::protocol::json::{Document, Node, Type, quote_string};
use crate::protocol::mcp::Method;
use crate::protocol::rpc::{self, get_members};
use crate::types::{Malformed, RequestError};

/// The keys under which clients commonly put a tool's arguments.
const ARGUMENT_KEYS: [&str; 5] = ["arguments", "parameters", "args", "params", "input"];

/// Returns the values of `keys` in `body`. A null counts as missing.
pub fn parse_fields<'a, const N: usize>(
    context: &mut RequestContext,
    body: &'a Document,
    keys: [&str; N],
) -> Result<[Option<Node<'a>>; N], RequestError> {
    context.record.set_method(Method::CallTool.name());
    let root = body.root();
    if root.kind() != Type::Object || body.has_lone_surrogate() {
        return Err(Malformed::Message.to_error("The body must be one JSON object, with no half of a surrogate pair."));
    }
    let Some(values) = get_members::<N>(root, &keys) else {
        return Err(Malformed::Message.to_error(format!("A key differs only by case from one of {}.", keys.join(", "))));
    };
    // With its arguments under another key, the tool would run without them.
    let expected_key = if keys.contains(&"arguments") { "arguments" } else { "parameters" };
    let has_members = |key: &str| root.get(key).is_some_and(|value| value.members().next().is_some());
    if !has_members(expected_key)
        && let Some(found_key) = ARGUMENT_KEYS.into_iter().find(|key| has_members(key))
    {
        let message = format!("This path takes the tool's arguments under `{expected_key}`, not `{found_key}`.");
        return Err(Malformed::Params.to_error(message).with_field(expected_key));
    }
    Ok(values.map(|value| value.filter(|value| value.kind() != Type::Null)))
}

/// `value` is that of the key `field`.
pub fn parse_required_string(value: Option<Node<'_>>, field: &str) -> Result<String, RequestError> {
    match value.and_then(Node::as_str) {
        Some(text) if !text.is_empty() => Ok(text.into_owned()),
        _ => Err(Malformed::Params.to_error(format!("`{field}` must be a non-empty string.")).with_field(field)),
    }
}

/// Also sets the name in the record, so that a later error names its tool.
pub fn parse_tool_name(
    context: &mut RequestContext,
    value: Option<Node<'_>>,
    field: &str,
) -> Result<String, RequestError> {
    let name = parse_required_string(value, field)?;
    context.record.set_target(TargetKind::Tool, &name);
    Ok(name)
}

/// `arguments` is JSON text.
pub fn build_tool_call(
    context: &RequestContext,
    tool_name: &str,
    arguments: Option<&str>,
) -> Result<Document, RequestError> {
    let params = [r#"{"name":"#, &quote_string(tool_name), r#","arguments":"#, arguments.unwrap_or("{}"), "}"].concat();
    build_message(context, Method::CallTool, &params)
}

/// `params` is JSON text. The message's ID is the `request_id`.
pub fn build_message(context: &RequestContext, method: Method, params: &str) -> Result<Document, RequestError> {
    let request = rpc::build_request(&quote_string(context.record.id.as_str()), method.name(), params);
    Document::parse_with_max_depth(request, context.server.services.json_depth)
        .map_err(|error| Malformed::Json.to_error(format!("The arguments have {}.", error.kind)))
}
