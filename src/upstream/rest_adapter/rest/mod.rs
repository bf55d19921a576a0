//! The `rest` kind: a route maps a tool's arguments to an HTTP request, and the response to a result or a declared
//! error.

mod compile;
mod headers;
pub mod json_template;
pub mod target;
pub mod template;

use bytes::Bytes;
use http::{Method, Request, StatusCode};
use regex::bytes::Regex;

pub use template::TemplateValues;

use super::backend_response::{BackendResponse, ErrorExposure};
use super::spec::ToolSpec;
use super::tool_result::CallOutcome;
use crate::protocol::json::{Node, Type};
use crate::types::{Executed, RequestError};
use headers::Headers;
use json_template::JsonTemplate;
use target::UriTemplate;
use template::Reference;

pub struct Route {
    method: Method,
    target: UriTemplate,
    headers: Headers,
    body: Body,
    result: Option<JsonTemplate>,
    /// The placeholders in `result` that read the backend's response.
    body_references: Vec<Reference>,
    errors: Vec<ErrorRule>,
    /// Every claim that a template names.
    claims: Vec<Reference>,
}

enum Body {
    None,
    Template(JsonTemplate),
    /// All arguments except these, which are used in the URL or in a header.
    ArgumentsExcept(Vec<String>),
}

struct ErrorRule {
    status: StatusCode,
    body_matches: Option<Regex>,
    code: String,
}

impl Route {
    pub fn build_request(&self, values: &TemplateValues<'_>) -> Result<Request<Bytes>, RequestError> {
        // Omitting the value that identifies the caller could make the backend act on every user's data.
        let is_missing = |claim: &&Reference| {
            values.get(claim).is_none_or(|value| value.kind() == Type::Null || matches!(value.raw(), b"\"\"" | b"[]"))
        };
        if let Some(claim) = self.claims.iter().find(is_missing) {
            return Err(claim.refuse("required", "a value that is not empty"));
        }
        let body = match &self.body {
            Body::None => None,
            Body::Template(template) => template.render(values),
            Body::ArgumentsExcept(used_arguments) => Some(remove_members(values.arguments, used_arguments)),
        };
        let mut request = Request::new(body.map(Bytes::from).unwrap_or_default());
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = self.target.render(values)?;
        self.headers.render_into(values, request.headers_mut())?;
        Ok(request)
    }

    pub fn convert_response<'a>(
        &self,
        backend_response: &'a BackendResponse,
        spec: &'a ToolSpec,
        values: TemplateValues<'a>,
    ) -> Result<CallOutcome<'a>, RequestError> {
        let applies = |rule: &&ErrorRule| {
            rule.status == backend_response.status
                && rule.body_matches.as_ref().is_none_or(|pattern| backend_response.matches_body(pattern))
        };
        if let Some(error) = self.errors.iter().find(applies).and_then(|rule| spec.find_error(&rule.code)) {
            return Ok(CallOutcome::Declared(error));
        }
        let Some(template) = &self.result else { return backend_response.default_outcome(spec.returns) };
        if !backend_response.status.is_success() {
            return backend_response.convert_undeclared_error(ErrorExposure::MessageField);
        }
        let default_outcome = backend_response.default_outcome(spec.returns)?;
        // Without this check, the constants of `template` would be returned as if the backend had sent a result.
        if !self.body_references.is_empty() && backend_response.json().is_none() {
            return match default_outcome {
                CallOutcome::Text(_) => {
                    Err(backend_response.build_refusal(Executed::Unknown, "its body is text, and `result` needs JSON"))
                }
                _ => Ok(CallOutcome::Empty),
            };
        }
        if let Some(field) =
            self.body_references.iter().find_map(|path| path.find_field_of_list(backend_response.json()?))
        {
            return Err(
                backend_response.build_refusal(Executed::Yes, &format!("`result` reads the field `{field}` of a list"))
            );
        }
        match template.render(&values.with_body(backend_response.json())) {
            Some(json) => Ok(CallOutcome::Json(json.into())),
            None => Ok(CallOutcome::Empty),
        }
    }
}

fn remove_members(object: Node<'_>, keys: &[String]) -> String {
    let retained = object.members().filter(|(key, _)| !keys.iter().any(|other| key.eq_str(other)));
    let members: Vec<_> = retained.map(|(key, value)| [key.raw_json(), ":", value.raw_json()].concat()).collect();
    format!("{{{}}}", members.join(","))
}
