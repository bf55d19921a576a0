//! Parses a route from the configuration, and validates it against its tool's spec.

use http::{Method, StatusCode};
use regex::bytes::Regex;
use serde_json::{Map, Value};

use super::headers::Headers;
use super::json_template::JsonTemplate;
use super::target::UriTemplate;
use super::template::{Reference, Source, Template, TemplateScope};
use super::{Body, ErrorRule, Route};
use crate::types::format_regex_error;
use crate::upstream::http_transport::HttpTransportSettings;
use crate::upstream::rest_adapter::diagnostic::{DiagnosticSink, suggest_name};
use crate::upstream::rest_adapter::spec::ToolSpec;

const ROUTE_KEYS: &[&str] = &["request", "headers", "body", "result", "errors", "encoded_slashes"];
const ERROR_KEYS: &[&str] = &["status", "body_matches", "code"];
const METHODS: [Method; 5] = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];

impl Route {
    /// Reports all diagnostics, not only the first. If `tool` is `None`, only the syntax of the route is validated.
    pub fn compile(
        raw: &Value,
        tool: Option<&ToolSpec>,
        remote: &HttpTransportSettings,
        report: &mut DiagnosticSink<'_>,
    ) -> Option<Self> {
        let raw = parse_mapping(raw, ROUTE_KEYS, report)?;
        let declared = tool.map(|tool| tool.arguments.as_slice());
        let mut scope = TemplateScope { arguments: declared, has_body: false, references: Vec::new() };

        let mut request = parse_request_line(raw, remote, &mut scope, report);
        let headers = match raw.get("headers") {
            Some(headers) => Headers::parse(headers, &remote.credentials, &mut scope, &mut report.at_key("headers")),
            None => Some(Headers::default()),
        };
        let body = match raw.get("body") {
            Some(Value::Null) => Some(Body::None),
            Some(body) => JsonTemplate::parse(body, &mut scope, &mut report.at_key("body")).map(Body::Template),
            None => request
                .as_mut()
                .map(|(method, target)| assign_unused_arguments(method, target, &scope, &mut report.at_key("request"))),
        };
        scope.has_body = true;
        let result =
            raw.get("result").map(|result| JsonTemplate::parse(result, &mut scope, &mut report.at_key("result")));
        let errors = match raw.get("errors") {
            Some(errors) => parse_error_rules(errors, tool, &mut report.at_key("errors")),
            None => Some(Vec::new()),
        };

        let result = match result {
            Some(template) => Some(template?),
            None => None,
        };
        let (method, target) = request?;
        Some(Self {
            method,
            target,
            headers: headers?,
            body: body?,
            result,
            body_references: scope
                .references
                .iter()
                .filter(|reference| reference.source == Source::Body)
                .cloned()
                .collect(),
            errors: errors?,
            claims: scope.references.into_iter().filter(|reference| reference.source == Source::Token).collect(),
        })
    }
}

fn parse_mapping<'a>(raw: &'a Value, keys: &[&str], report: &mut DiagnosticSink<'_>) -> Option<&'a Map<String, Value>> {
    let Some(mapping) = raw.as_object() else {
        return report.reject("this is not a mapping", format!("its keys are: {}", keys.join(", ")));
    };
    for key in mapping.keys().filter(|key| !keys.contains(&key.as_str())) {
        report.at_key(key).add(format!("unknown key `{key}`"), suggest_name(key, keys.iter().copied()));
    }
    Some(mapping)
}

fn parse_request_line(
    route: &Map<String, Value>,
    remote: &HttpTransportSettings,
    scope: &mut TemplateScope<'_>,
    report: &mut DiagnosticSink<'_>,
) -> Option<(Method, UriTemplate)> {
    const HELP: &str = "write GET, POST, PUT, PATCH or DELETE, then a path, as in `request: GET /orders/{args.id}`";
    let allows_slashes = match route.get("encoded_slashes") {
        Some(Value::Bool(flag)) => *flag,
        Some(_) => {
            report.at_key("encoded_slashes").add("this is not a boolean", "write true or false");
            false
        }
        None => false,
    };
    let Some(line) = route.get("request") else { return report.reject("the route has no `request`", HELP) };
    let report = &mut report.at_key("request");
    let Some((method, path)) = line.as_str().and_then(split_request_line) else {
        return report.reject("this is not a method and a path", HELP);
    };
    let template = Template::parse(path, scope, report)?;
    Some((method, UriTemplate::parse(&remote.destination.url, &template, allows_slashes, report)?))
}

fn split_request_line(line: &str) -> Option<(Method, &str)> {
    let (name, path) = line.trim().split_once(' ')?;
    let method = METHODS.into_iter().find(|method| method.as_str().eq_ignore_ascii_case(name))?;
    let path = path.trim_start();
    if path.starts_with('/') { Some((method, path)) } else { None }
}

/// Handles a route without a `body`: the unused arguments go in the query for GET and DELETE, and otherwise form the
/// body.
fn assign_unused_arguments(
    method: &Method,
    target: &mut UriTemplate,
    scope: &TemplateScope<'_>,
    report: &mut DiagnosticSink<'_>,
) -> Body {
    let used_arguments = scope.references.iter().filter(|reference| reference.source == Source::Arguments);
    let name = |reference: &Reference| reference.path.first().cloned();
    if !matches!(*method, Method::GET | Method::DELETE) {
        // An object stays in the body if only one of its fields is used elsewhere.
        return Body::ArgumentsExcept(
            used_arguments.filter(|reference| reference.path.len() == 1).filter_map(name).collect(),
        );
    }
    let used_arguments: Vec<_> = used_arguments.filter_map(name).collect();
    for argument in scope.arguments.unwrap_or_default().iter().filter(|argument| !used_arguments.contains(argument)) {
        target.add_argument(argument, report);
    }
    Body::None
}

fn parse_error_rules(raw: &Value, tool: Option<&ToolSpec>, report: &mut DiagnosticSink<'_>) -> Option<Vec<ErrorRule>> {
    let Some(rules) = raw.as_array() else {
        return report.reject("`errors` is not a list", "write each entry as `- {status: 402, code: its_code}`");
    };
    let rules: Vec<_> =
        rules.iter().enumerate().map(|(index, rule)| parse_error_rule(rule, tool, &mut report.at_key(index))).collect();
    rules.into_iter().collect()
}

fn parse_error_rule(raw: &Value, tool: Option<&ToolSpec>, report: &mut DiagnosticSink<'_>) -> Option<ErrorRule> {
    let raw = parse_mapping(raw, ERROR_KEYS, report)?;
    let status = raw.get("status").and_then(parse_status);
    if status.is_none() {
        report.add("this entry has no valid `status`", "give a number from 200 to 599");
    }
    let body_matches = raw.get("body_matches").map(|regex| parse_regex(regex, &mut report.at_key("body_matches")));
    let code = match (raw.get("code").and_then(Value::as_str), tool) {
        (None, _) => report.reject("this entry has no `code`", "name one of the `errors` in the tool's spec"),
        (Some(code), Some(tool)) if tool.find_error(code).is_none() => report.at_key("code").reject(
            format!("the tool's spec declares no error `{code}`"),
            suggest_name(code, tool.errors.iter().map(|error| error.code.as_str())),
        ),
        (Some(code), _) => Some(code.to_owned()),
    };
    let body_matches = match body_matches {
        Some(regex) => Some(regex?),
        None => None,
    };
    Some(ErrorRule { status: status?, body_matches, code: code? })
}

fn parse_status(value: &Value) -> Option<StatusCode> {
    match u16::try_from(value.as_u64()?) {
        Ok(status @ 200..600) => StatusCode::from_u16(status).ok(),
        _ => None,
    }
}

fn parse_regex(raw: &Value, report: &mut DiagnosticSink<'_>) -> Option<Regex> {
    match raw.as_str().map(Regex::new) {
        Some(Ok(pattern)) => Some(pattern),
        Some(Err(error)) => {
            let cause = format_regex_error(&error);
            report.reject(format!("this is not a regular expression: {cause}"), "escape ( [ { * + ? with a backslash")
        }
        None => report.reject("this is not a string", "put the regular expression in quotes"),
    }
}
