//! A route's path and query. A value cannot escape its path segment or query parameter.

use std::borrow::Cow;

use http::Uri;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use url::Url;

use super::template::{Reference, Source, Template, TemplatePart, TemplateValues};
use crate::protocol::json::{Node, Type};
use crate::types::{Malformed, RequestError};
use crate::upstream::rest_adapter::diagnostic::DiagnosticSink;

/// The characters that are encoded in a value: all except RFC 3986's unreserved characters.
const VALUE_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The characters that are encoded in the literal parts of a route: only those that are invalid in a URL.
const LITERAL_ENCODE_SET: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'<').add(b'>').add(b'\\').add(b'^').add(b'`').add(b'{').add(b'}');

/// How many times a chain of proxies and frameworks is assumed to decode a path.
const MAX_DECODINGS: usize = 4;

pub struct UriTemplate {
    /// The path segments, starting with the path of the base URL.
    segments: Vec<Template>,
    query: Vec<QueryParameter>,
    allows_slashes: bool,
}

struct QueryParameter {
    /// The name, including its `=` if it has one.
    name: String,
    value: Template,
}

impl UriTemplate {
    pub fn parse(base: &Url, raw: &Template, allows_slashes: bool, report: &mut DiagnosticSink<'_>) -> Option<Self> {
        let (path, query) = split_once(&encode_literals(raw), '?');
        let mut segments = split(path, '/');
        segments.first_mut()?.push_literal(base.path().trim_end_matches('/'));
        let base_query = base.query().map(|query| Template(vec![TemplatePart::Literal(query.to_owned())]));
        let mut parameters = Vec::new();
        for parameter in base_query.into_iter().chain(query).flat_map(|query| split(query, '&')) {
            let (name, value) = split_once(&parameter, '=');
            let name = match name.0.as_slice() {
                [] => continue,
                [TemplatePart::Literal(name)] => [name.as_str(), if value.is_some() { "=" } else { "" }].concat(),
                _ => return report.reject("a query name cannot hold a placeholder", "write ?name={args.name}"),
            };
            parameters.push(QueryParameter { name, value: value.unwrap_or_default() });
        }
        Some(Self { segments, query: parameters, allows_slashes })
    }

    /// Adds `argument={args.argument}` to the query, or reports a diagnostic if the query already has that name.
    pub fn add_argument(&mut self, argument: &str, report: &mut DiagnosticSink<'_>) {
        let name = format!("{}=", utf8_percent_encode(argument, VALUE_ENCODE_SET));
        if self.query.iter().any(|parameter| parameter.name.eq_ignore_ascii_case(&name)) {
            let message = format!("the argument `{argument}` would be added to the query, which already has that name");
            return report.add(message, "rename the argument, or add `body: null` to send only what the route names");
        }
        let reference = Reference { source: Source::Arguments, path: vec![argument.to_owned()] };
        self.query.push(QueryParameter { name, value: Template(vec![TemplatePart::Value(reference)]) });
    }

    pub fn render(&self, values: &TemplateValues<'_>) -> Result<Uri, RequestError> {
        let segments = self.segments.iter().map(|segment| self.render_segment(segment, values));
        let mut target = segments.collect::<Result<Vec<_>, _>>()?.join("/");
        let mut separator = "?";
        for parameter in &self.query {
            for value in parameter.render(values)? {
                target.extend([std::mem::replace(&mut separator, "&"), &parameter.name, &value]);
            }
        }
        Uri::try_from(target).map_err(|_| Malformed::Params.to_error("The arguments are too long for this tool's URL."))
    }

    fn render_segment(&self, segment: &Template, values: &TemplateValues<'_>) -> Result<String, RequestError> {
        let is_missing = |value: Node<'_>| value.kind() == Type::Null || value.eq_str("");
        if let Some(reference) = segment.references().find(|reference| values.get(reference).is_none_or(is_missing)) {
            return Err(reference.refuse("required", "a value that is not empty"));
        }
        let Some(filled) = segment.render(values, write_encoded)? else {
            return Err(Malformed::Params.to_error("A value for this tool's URL path is missing."));
        };
        match segment.references().next() {
            Some(reference) if !is_safe_segment(&filled, self.allows_slashes) => {
                let accepted = if self.allows_slashes {
                    "a path without control characters and without empty, `.` or `..` parts"
                } else {
                    "a name without slashes or control characters, other than `.` and `..`"
                };
                Err(reference.refuse("path_segment", accepted))
            }
            _ => Ok(filled),
        }
    }
}

impl QueryParameter {
    /// Returns no value if the placeholder is absent, and one value for each element if it is an array.
    fn render(&self, values: &TemplateValues<'_>) -> Result<Vec<String>, RequestError> {
        if let Some(reference) = self.value.sole_reference()
            && let Some(array) = values.get(reference)
            && array.kind() == Type::Array
        {
            let encode =
                |element| Ok(utf8_percent_encode(&reference.format_scalar(element)?, VALUE_ENCODE_SET).to_string());
            return array.elements().map(encode).collect();
        }
        Ok(Vec::from_iter(self.value.render(values, write_encoded)?))
    }
}

fn write_encoded(text: &mut String, reference: &Reference, value: Node<'_>) -> Result<(), RequestError> {
    text.extend(utf8_percent_encode(&reference.format_scalar(value)?, VALUE_ENCODE_SET));
    Ok(())
}

/// Checks the fully decoded form of `encoded`. Encoding alone is not enough, because FastAPI and Flask decode `%2F`
/// before routing, and a proxy may decode again.
fn is_safe_segment(encoded: &str, allows_slashes: bool) -> bool {
    let mut text = encoded.as_bytes().to_vec();
    for _ in 0..=MAX_DECODINGS {
        if let Cow::Owned(decoded) = percent_decode(&text).into() {
            text = decoded;
            continue;
        }
        let parts = text.split(|byte| matches!(byte, b'/' | b'\\'));
        return !text.iter().any(u8::is_ascii_control)
            && (allows_slashes || parts.clone().count() == 1)
            && !parts.clone().any(is_empty_or_dots);
    }
    false
}

/// Java servers ignore the text after a semicolon, and some servers trim spaces.
fn is_empty_or_dots(part: &[u8]) -> bool {
    matches!(part.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii(), b"" | b"." | b"..")
}

fn encode_literals(template: &Template) -> Template {
    let encode = |part: &TemplatePart| match part {
        TemplatePart::Literal(text) => TemplatePart::Literal(utf8_percent_encode(text, LITERAL_ENCODE_SET).to_string()),
        value => value.clone(),
    };
    Template(template.0.iter().map(encode).collect())
}

/// Splits at the first `separator` outside a placeholder.
fn split_once(template: &Template, separator: char) -> (Template, Option<Template>) {
    let mut before = Template::default();
    let mut parts = template.0.iter();
    while let Some(part) = parts.next() {
        if let TemplatePart::Literal(text) = part
            && let Some((end, start)) = text.split_once(separator)
        {
            let mut after = Template::default();
            before.push_literal(end);
            after.push_literal(start);
            after.0.extend(parts.cloned());
            return (before, Some(after));
        }
        before.0.push(part.clone());
    }
    (before, None)
}

fn split(template: Template, separator: char) -> Vec<Template> {
    let mut parts = Vec::new();
    let mut rest = Some(template);
    while let Some((part, after)) = rest.map(|rest| split_once(&rest, separator)) {
        parts.push(part);
        rest = after;
    }
    parts
}
