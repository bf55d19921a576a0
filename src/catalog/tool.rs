//! One tool, as a server lists it.

use std::sync::OnceLock;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};
use serde_json::Value;

use super::{Schema, SchemaError, SchemaOrigin};
use crate::protocol::headers::{PARAM_PREFIX, decode_mcp_header, encode_mcp_header};
use crate::protocol::json::{Document, Node, Type};
use crate::types::{Malformed, RequestError};

/// The reason for which a tool definition does not compile.
#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    #[error("it has no inputSchema object")]
    MissingInputSchema,
    #[error("its {key} is broken: {cause}")]
    InvalidSchema { key: &'static str, cause: SchemaError },
    #[error("the x-mcp-header of `{0}` is not a unique header name")]
    InvalidParameterHeader(String),
}

/// A definition from a list. Its schemas are compiled when they are first needed.
pub struct ToolDefinition {
    pub definition: Document,
    author: SchemaOrigin,
    compiled: OnceLock<Result<Tool, ToolError>>,
}

pub struct Tool {
    pub input: Schema,
    pub output: Option<Schema>,
    /// Each `Mcp-Param-*` header with the path of the argument that it mirrors.
    parameter_headers: Vec<(HeaderName, Vec<String>)>,
}

impl PartialEq for ToolDefinition {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.definition.bytes() == other.definition.bytes()
    }
}

impl ToolDefinition {
    /// Copies the definition, so that it does not keep its whole page alive.
    pub fn new(definition: Node<'_>, author: SchemaOrigin) -> Option<Self> {
        let definition = Document::parse(Bytes::copy_from_slice(definition.raw())).ok()?;
        Some(Self { definition, author, compiled: OnceLock::new() })
    }

    /// The tool, if [`ToolDefinition::compile_tool`] has compiled it.
    pub fn compiled(&self) -> Option<&Tool> {
        self.compiled.get()?.as_ref().ok()
    }

    /// Compiles the schemas on the first call. If that fails, `on_broken` is called once with the error.
    pub fn compile_tool(&self, on_broken: impl FnOnce(&ToolError)) -> Result<&Tool, &ToolError> {
        let compile = || Tool::compile(self.definition.root(), self.author).inspect_err(on_broken);
        self.compiled.get_or_init(compile).as_ref()
    }
}

impl Tool {
    pub fn compile(definition: Node<'_>, author: SchemaOrigin) -> Result<Self, ToolError> {
        let schema = |key| definition.get_non_null(key).map(Node::to_value);
        let compile = |key, schema: &Value| {
            Schema::compile(schema, author).map_err(|cause| ToolError::InvalidSchema { key, cause })
        };
        let input = schema("inputSchema").filter(Value::is_object).ok_or(ToolError::MissingInputSchema)?;
        let mut parameter_headers = Vec::new();
        collect_parameter_headers(&input, &mut Vec::new(), &mut parameter_headers)?;
        Ok(Self {
            input: compile("inputSchema", &input)?,
            output: schema("outputSchema").map(|output| compile("outputSchema", &output)).transpose()?,
            parameter_headers,
        })
    }

    /// Each header that mirrors an argument, with that argument if it is given.
    fn get_mirrored_arguments<'a>(
        &'a self,
        arguments: Option<Node<'a>>,
    ) -> impl Iterator<Item = (&'a HeaderName, Option<Node<'a>>)> {
        self.parameter_headers.iter().map(move |(header, path)| {
            let value = path.iter().fold(arguments, |node, key| node?.get(key));
            (header, value.filter(|value| value.kind() != Type::Null))
        })
    }

    /// Sets the `Mcp-Param-*` headers that mirror `arguments`.
    pub fn add_parameter_headers(&self, arguments: Option<Node<'_>>, headers: &mut HeaderMap) {
        for (header, value) in self.get_mirrored_arguments(arguments) {
            match value {
                Some(value) => headers.insert(header, encode_mcp_header(&value.to_text())),
                None => headers.remove(header),
            };
        }
    }

    /// Returns an error if an `Mcp-Param-*` header is missing or differs from its argument.
    pub fn check_parameter_headers(
        &self,
        arguments: Option<Node<'_>>,
        headers: &HeaderMap,
    ) -> Result<(), RequestError> {
        let is_match = |header: &HeaderName, value: Option<Node<'_>>| {
            let sent: Vec<_> = headers.get_all(header).iter().map(decode_mcp_header).collect();
            match (value, sent.as_slice()) {
                (None, []) => true,
                (Some(value), [Some(sent)]) => match value.as_number_literal() {
                    Some(number) => sent.parse::<f64>().ok() == number.parse().ok(),
                    None => value.eq_str(sent) || value.as_bool().is_some_and(|value| value.to_string() == *sent),
                },
                _ => false,
            }
        };
        match self.get_mirrored_arguments(arguments).find(|(header, value)| !is_match(header, *value)) {
            Some((header, _)) => {
                Err(Malformed::Header.to_error(format!("The {header} header does not match the body.")))
            }
            None => Ok(()),
        }
    }
}

fn collect_parameter_headers(
    schema: &Value,
    path: &mut Vec<String>,
    parameter_headers: &mut Vec<(HeaderName, Vec<String>)>,
) -> Result<(), ToolError> {
    for (name, property) in schema.get("properties").and_then(Value::as_object).into_iter().flatten() {
        path.push(name.clone());
        if let Some(suffix) = property.get("x-mcp-header") {
            let suffix = suffix.as_str().filter(|suffix| !suffix.is_empty());
            let header = suffix.and_then(|suffix| HeaderName::try_from(format!("{PARAM_PREFIX}{suffix}")).ok());
            let header = header.filter(|header| parameter_headers.iter().all(|(other, _)| other != header));
            parameter_headers
                .push((header.ok_or_else(|| ToolError::InvalidParameterHeader(name.clone()))?, path.clone()));
        }
        collect_parameter_headers(property, path, parameter_headers)?;
        path.pop();
    }
    Ok(())
}
