//! Strings with placeholders such as `{args.id}`. A template is parsed at load time, so braces in a value are never
//! expanded.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::time::SystemTime;

use crate::catalog::build_violation_error;
use crate::protocol::json::{Document, Node, Type};
use crate::types::{Caller, ErrorType, RequestError};
use crate::upstream::rest_adapter::diagnostic::{DiagnosticSink, suggest_name};

const SOURCES: [(&str, Source); 4] =
    [("args", Source::Arguments), ("token", Source::Token), ("body", Source::Body), ("now", Source::Now)];
const SYNTAX_HELP: &str =
    "write a placeholder as {args.name}, {token.claim}, {body.field} or {now}, and a brace as {{ or }}";

const PATH_HELP: &str = "name a whole list, as in {body.items}, or one item, as in {body.items[0].id}; \
    quote a key that has such characters, as in {body['a*b']}";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Arguments,
    Token,
    /// The backend's response body.
    Body,
    Now,
}

/// The value that a placeholder refers to.
#[derive(Clone)]
pub struct Reference {
    pub source: Source,
    pub path: Vec<String>,
}

#[derive(Clone)]
pub enum TemplatePart {
    Literal(String),
    Value(Reference),
}

#[derive(Clone, Default)]
pub struct Template(pub Vec<TemplatePart>);

/// The values that the templates of one route may refer to, and the references parsed so far.
pub struct TemplateScope<'a> {
    /// `None` if the tool's spec is not loaded yet.
    pub arguments: Option<&'a [String]>,
    pub has_body: bool,
    pub references: Vec<Reference>,
}

/// The values of the placeholders for one call.
pub struct TemplateValues<'a> {
    pub arguments: Node<'a>,
    token: Option<Node<'a>>,
    body: Option<Node<'a>>,
    now: OnceLock<Option<Document>>,
}

impl<'a> TemplateValues<'a> {
    pub fn new(arguments: Node<'a>, caller: Option<&'a Caller>) -> Self {
        Self { arguments, token: caller.map(|caller| caller.claims.payload.root()), body: None, now: OnceLock::new() }
    }

    pub fn with_body(self, body: Option<Node<'a>>) -> Self {
        Self { body, ..self }
    }

    pub fn get(&self, reference: &Reference) -> Option<Node<'_>> {
        let now = || Document::parse(format!("\"{}\"", humantime::format_rfc3339_seconds(SystemTime::now()))).ok();
        let root = match reference.source {
            Source::Arguments => self.arguments,
            Source::Token => self.token?,
            Source::Body => self.body?,
            Source::Now => self.now.get_or_init(now).as_ref()?.root(),
        };
        reference.path.iter().try_fold(root, |node, step| get_child(node, step))
    }
}

fn get_child<'a>(node: Node<'a>, step: &str) -> Option<Node<'a>> {
    match node.kind() {
        Type::Array => node.elements().nth(step.parse().ok()?),
        _ => node.get(step),
    }
}

impl Reference {
    /// Parses the text between the braces: a source, followed by steps of the form `.name`, `[0]` or `["any.name"]`.
    fn parse(raw: &str, scope: &TemplateScope<'_>, report: &mut DiagnosticSink<'_>) -> Option<Self> {
        let (name, path) = match split_steps(raw.trim()) {
            Ok(steps) => steps,
            Err(error @ PathError::Syntax) => return report.reject(format!("`{{{raw}}}` {error}"), SYNTAX_HELP),
            Err(error @ PathError::Expression) => return report.reject(format!("`{{{raw}}}` {error}"), PATH_HELP),
        };
        let Some((_, source)) = SOURCES.into_iter().find(|(candidate, _)| *candidate == name) else {
            let is_argument =
                scope.arguments.is_some_and(|declared| declared.iter().any(|candidate| candidate == name));
            let help = if is_argument { format!("did you mean `{{args.{raw}}}`?") } else { SYNTAX_HELP.to_owned() };
            return report.reject(format!("`{{{raw}}}` has an unknown source"), help);
        };
        match (source, path.first(), scope.arguments) {
            (Source::Arguments, Some(argument), Some(declared)) if !declared.contains(argument) => report.reject(
                format!("the tool's spec declares no argument `{argument}`"),
                suggest_name(argument, declared.iter().map(String::as_str)),
            ),
            (Source::Body, ..) if !scope.has_body => {
                report.reject("`body` is the backend's response, so only `result` can use it", "did you mean `args`?")
            }
            (Source::Token, None, _) => report.reject("`{token}` names no claim", "name one, as in {token.sub}"),
            (Source::Now, Some(_), _) => report.reject("`now` has no fields", "write {now}"),
            _ => Some(Self { source, path }),
        }
    }

    /// Returns the first step of the path that names a field of an array in `root`. An empty array does not count,
    /// because some backends serialize an empty object that way.
    pub fn find_field_of_list(&self, root: Node<'_>) -> Option<&str> {
        let mut node = root;
        for step in &self.path {
            if node.kind() == Type::Array && step.parse::<usize>().is_err() && node.elements().next().is_some() {
                return Some(step);
            }
            node = get_child(node, step)?;
        }
        None
    }

    /// Returns the refusal for a value of this placeholder that violates `rule`. `accepted` describes a valid value.
    pub fn refuse(&self, rule: &str, accepted: &str) -> RequestError {
        let name = self.path.join(".");
        match self.source {
            Source::Token => {
                ErrorType::Forbidden.to_error(format!("This tool needs the token's claim `{name}` to be {accepted}."))
            }
            _ => build_violation_error(&name, rule, accepted),
        }
    }

    /// Formats `value` for a URL or a header.
    pub fn format_scalar<'a>(&self, value: Node<'a>) -> Result<Cow<'a, str>, RequestError> {
        match value.kind() {
            Type::String | Type::Number | Type::Boolean => Ok(value.to_text()),
            _ => Err(self.refuse("type", "a string, a number or a boolean")),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum PathError {
    #[error("is not a placeholder")]
    Syntax,
    /// As a plain key it would match nothing, and the value would be silently omitted.
    #[error("has a wildcard, slice, filter, negative index or operator, which placeholders do not support")]
    Expression,
}

fn split_steps(raw: &str) -> Result<(&str, Vec<String>), PathError> {
    fn split_name(text: &str) -> (&str, &str) {
        text.split_at(text.find(['.', '[']).unwrap_or(text.len()))
    }
    let (source, mut rest) = split_name(raw);
    let mut path = Vec::new();
    while !rest.is_empty() {
        let step;
        if let Some(dotted) = rest.strip_prefix('.') {
            (step, rest) = split_name(dotted);
            check_unquoted_key(step)?;
        } else {
            let key;
            (key, rest) = rest.strip_prefix('[').and_then(|open| open.split_once(']')).ok_or(PathError::Syntax)?;
            step = parse_bracketed_key(key.trim())?;
        }
        if step.is_empty() {
            return Err(PathError::Syntax);
        }
        path.push(step.to_owned());
    }
    Ok((source, path))
}

fn parse_bracketed_key(key: &str) -> Result<&str, PathError> {
    for quote in ['"', '\''] {
        if let Some(name) = key.strip_prefix(quote).and_then(|rest| rest.strip_suffix(quote)) {
            return if name.contains(quote) { Err(PathError::Expression) } else { Ok(name) };
        }
    }
    if key.contains("..") {
        return Err(PathError::Expression);
    }
    check_unquoted_key(key).map(|()| key)
}

/// A colon before a letter is part of a name, as in the claim `cognito:groups`.
fn check_unquoted_key(key: &str) -> Result<(), PathError> {
    let has_operator = key.contains(['*', '?', '|', '&', '!', '=', '<', '>', '+', '(', ')', ',', '"', '\'', '{', ']'])
        || [" - ", " / ", " or ", " and "].iter().any(|operator| key.contains(operator))
        || key.split(':').skip(1).any(|rest| !rest.starts_with(char::is_alphabetic));
    if has_operator || key.starts_with('-') || key.trim() != key { Err(PathError::Expression) } else { Ok(()) }
}

impl Template {
    pub fn parse(raw: &str, scope: &mut TemplateScope<'_>, report: &mut DiagnosticSink<'_>) -> Option<Self> {
        let mut template = Self::default();
        let mut rest = raw;
        let mut is_valid = true;
        while let Some((literal, braced)) = rest.find(['{', '}']).and_then(|at| rest.split_at_checked(at)) {
            template.push_literal(literal);
            let doubled = |brace: &'static str| Some((brace, braced.strip_prefix(brace)?.strip_prefix(brace)?));
            if let Some((brace, after)) = doubled("{").or_else(|| doubled("}")) {
                template.push_literal(brace);
                rest = after;
                continue;
            }
            let Some((inside, after)) = braced.strip_prefix('{').and_then(|open| open.split_once('}')) else {
                return report.reject("a brace is unmatched", SYNTAX_HELP);
            };
            match Reference::parse(inside, scope, report) {
                Some(reference) => {
                    scope.references.push(reference.clone());
                    template.0.push(TemplatePart::Value(reference));
                }
                None => is_valid = false,
            }
            rest = after;
        }
        template.push_literal(rest);
        if is_valid { Some(template) } else { None }
    }

    pub fn push_literal(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(TemplatePart::Literal(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.0.push(TemplatePart::Literal(text.to_owned())),
        }
    }

    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        self.0.iter().filter_map(|part| if let TemplatePart::Value(reference) = part { Some(reference) } else { None })
    }

    /// Returns the placeholder if the template consists of nothing else.
    pub fn sole_reference(&self) -> Option<&Reference> {
        match self.0.as_slice() {
            [TemplatePart::Value(reference)] => Some(reference),
            _ => None,
        }
    }

    /// Renders the template, calling `write` to append each value. Returns `None` if a value is absent or `null`.
    pub fn render<E>(
        &self,
        values: &TemplateValues<'_>,
        mut write: impl FnMut(&mut String, &Reference, Node<'_>) -> Result<(), E>,
    ) -> Result<Option<String>, E> {
        let mut text = String::new();
        for part in &self.0 {
            match part {
                TemplatePart::Literal(literal) => text.push_str(literal),
                TemplatePart::Value(reference) => {
                    match values.get(reference).filter(|value| value.kind() != Type::Null) {
                        Some(value) => write(&mut text, reference, value)?,
                        None => return Ok(None),
                    }
                }
            }
        }
        Ok(Some(text))
    }
}
