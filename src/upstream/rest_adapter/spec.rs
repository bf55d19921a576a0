//! Parses a tool spec, which is either one tool with a `tool_id` or a named group of `functions`.

use std::sync::Arc;

use bytes::Bytes;

use super::diagnostic::DiagnosticSink;
use super::schemas::{self, ReturnType};
use crate::catalog::{SchemaOrigin, ToolDefinition};
use crate::protocol::json::{Document, JsonErrorKind, Node, Type, quote_string};
use crate::protocol::mcp::META_WRAPPED;
use crate::types::find_similar_names;

/// The keys that describe a tool in one form of spec.
struct SpecKeys {
    name: &'static str,
    title: &'static str,
    input: &'static str,
    output: &'static str,
}

const SINGLE_TOOL_KEYS: SpecKeys =
    SpecKeys { name: "tool_id", title: "name", input: "input_schema", output: "output_schema" };
const FUNCTION_KEYS: SpecKeys = SpecKeys { name: "name", title: "title", input: "parameters", output: "returns" };

#[derive(Default)]
pub struct Spec {
    /// The spec's name, followed by its aliases.
    pub names: Vec<String>,
    pub tools: Vec<ToolSpec>,
    /// Whether a tool is missing from `tools` because it is invalid.
    pub is_incomplete: bool,
}

pub struct ToolSpec {
    pub name: String,
    /// The name of its spec, which the `call` dialect sends as `tool`.
    pub group: String,
    /// The tool's MCP definition.
    pub listed: Arc<ToolDefinition>,
    pub arguments: Vec<String>,
    pub returns: ReturnType,
    pub errors: Vec<DeclaredError>,
}

pub struct DeclaredError {
    pub code: String,
    pub message: String,
}

impl Spec {
    pub fn parse(bytes: Bytes, report: &mut DiagnosticSink<'_>) -> Self {
        let invalid_spec = Self { is_incomplete: true, ..Self::default() };
        let Some(document) = parse_document(bytes, report) else { return invalid_spec };
        let root = document.root();
        let (spec_keys, entries): (_, Vec<_>) = match (root.get(SINGLE_TOOL_KEYS.name), root.get("functions")) {
            (Some(_), None) => (SINGLE_TOOL_KEYS, vec![root]),
            (None, Some(functions)) if functions.elements().next().is_some() => {
                get_required_string(root, "name", report);
                (FUNCTION_KEYS, functions.elements().collect())
            }
            _ => {
                let help = "a spec is an object with either a `tool_id`, or a `name` and a list of `functions`";
                report.add("this describes no tool", help);
                return invalid_spec;
            }
        };
        let group = root.get_str("name");
        let mut names: Vec<_> = group.iter().map(|name| name.to_string()).collect();
        for alias in get_array(root, "aliases", report) {
            match alias.as_str() {
                Some(alias) => names.push(alias.into_owned()),
                None => report.add("an alias is not a string", "quote it"),
            }
        }
        let read_tool = |entry: &Node<'_>| ToolSpec::parse(*entry, &spec_keys, group.as_deref(), report);
        let tools: Vec<_> = entries.iter().filter_map(read_tool).collect();
        Self { names, is_incomplete: tools.len() < entries.len(), tools }
    }
}

impl ToolSpec {
    fn parse(
        entry: Node<'_>,
        spec_keys: &SpecKeys,
        group: Option<&str>,
        report: &mut DiagnosticSink<'_>,
    ) -> Option<Self> {
        let name = get_required_string(entry, spec_keys.name, report)?;
        let report = &mut report.with_subject(&format!("tool `{name}`"));
        report_misspelt_keys(entry, &[spec_keys.input, spec_keys.output, "description", "errors"], report);
        let errors =
            get_array(entry, "errors", report).filter_map(|error| DeclaredError::parse(error, report)).collect();
        let input = schemas::convert_input_schema(
            entry.get_non_null(spec_keys.input),
            &mut report.with_subject(spec_keys.input),
        );
        let output = schemas::convert_output_schema(
            entry.get_non_null(spec_keys.output),
            &mut report.with_subject(spec_keys.output),
        );
        let input = input?;
        let (returns, output) = output?;

        let mut members = vec![format!(r#""name":{}"#, quote_string(&name))];
        for (mcp_key, key) in [("title", spec_keys.title), ("description", "description")] {
            let Some(value) = entry.get_non_null(key) else { continue };
            match value.as_str() {
                Some(text) => members.push(format!(r#""{mcp_key}":{}"#, quote_string(&text))),
                None => report.add(format!("`{key}` is not a string"), "write it as one string"),
            }
        }
        members.push(format!(r#""inputSchema":{input}"#));
        if let Some(output) = output {
            members.push(format!(r#""outputSchema":{output}"#));
        }
        if returns == ReturnType::Wrapped {
            members.push(format!(r#""_meta":{{"{META_WRAPPED}":true}}"#));
        }
        let listed = compile_definition(format!("{{{}}}", members.join(",")), report)?;
        let arguments = entry.get_non_null(spec_keys.input).map(schemas::list_declared_arguments).unwrap_or_default();
        Some(Self { group: group.unwrap_or(&name).to_owned(), name, listed, arguments, returns, errors })
    }

    pub fn find_error(&self, code: &str) -> Option<&DeclaredError> {
        self.errors.iter().find(|error| error.code == code)
    }
}

impl DeclaredError {
    fn parse(entry: Node<'_>, report: &mut DiagnosticSink<'_>) -> Option<Self> {
        let report = &mut report.with_subject("errors");
        let code = get_required_string(entry, "code", report)?;
        let keys = ["user_facing_message", "description"];
        report_misspelt_keys(entry, &keys, report);
        let message = keys.iter().filter_map(|key| entry.get_str(key)).find(|text| !text.is_empty());
        Some(Self { message: message.map_or_else(|| code.clone(), Into::into), code })
    }
}

/// Compiles `definition` immediately, so that an invalid schema is reported when the spec is loaded.
fn compile_definition(definition: String, report: &mut DiagnosticSink<'_>) -> Option<Arc<ToolDefinition>> {
    let listed = Document::parse(definition)
        .ok()
        .and_then(|document| ToolDefinition::new(document.root(), SchemaOrigin::Operator));
    let Some(listed) = listed else { return report.reject("its schemas nest too deeply", "flatten them with $ref") };
    if let Err(error) = listed.compile_tool(|_| {}) {
        return report
            .reject(error.to_string(), "write JSON Schema (2020-12 or draft-07), with no $ref to another document");
    }
    Some(Arc::new(listed))
}

fn parse_document(bytes: Bytes, report: &mut DiagnosticSink<'_>) -> Option<Document> {
    let error = match Document::parse(bytes.clone()) {
        Ok(document) => return Some(document),
        Err(error) => error,
    };
    // `error.offset` does not include a byte-order mark.
    let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
    let before = String::from_utf8_lossy(text.get(..error.offset).unwrap_or(text));
    let line = before.split('\n').count();
    let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
    let help = match error.kind {
        JsonErrorKind::Encoding => "save the file as UTF-8",
        JsonErrorKind::DuplicateKey => "keep one of the two keys",
        _ => "a spec is one plain JSON object: no comments, trailing commas, NaN or code fences",
    };
    report.reject(format!("{} at line {line}, column {column}", error.kind), help)
}

fn get_required_string(object: Node<'_>, key: &str, report: &mut DiagnosticSink<'_>) -> Option<String> {
    match object.get_str(key) {
        Some(value) if !value.is_empty() => Some(value.into_owned()),
        _ => report.reject(format!("a `{key}` is missing"), format!("set `{key}` to a non-empty string")),
    }
}

fn get_array<'a>(
    object: Node<'a>,
    key: &str,
    report: &mut DiagnosticSink<'_>,
) -> impl Iterator<Item = Node<'a>> + use<'a> {
    let value = object.get_non_null(key);
    if value.is_some_and(|value| value.kind() != Type::Array) {
        report.add(format!("`{key}` is not a list"), "put its entries in square brackets");
    }
    value.into_iter().flat_map(Node::elements)
}

/// Reports keys that resemble an absent key in `known`, because a misspelt schema key would silently disable
/// validation. Other unknown keys, such as an owner, are allowed.
fn report_misspelt_keys(object: Node<'_>, known: &[&str], report: &mut DiagnosticSink<'_>) {
    let absent = known.iter().copied().filter(|key| object.get(key).is_none());
    for key in object.members().filter_map(|(key, _)| key.as_str()) {
        if let Some(suggestion) = find_similar_names(&key, absent.clone()).first() {
            report.add(format!("unknown key `{key}`"), format!("did you mean `{suggestion}`?"));
        }
    }
}
