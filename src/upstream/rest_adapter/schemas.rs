//! Converts the schemas of a spec to the form that MCP requires, with `"type": "object"` at the root.

use super::diagnostic::DiagnosticSink;
use crate::protocol::json::{Edits, Node, Type, quote_string};

const EMPTY_INPUT_SCHEMA: &str = r#"{"type":"object","properties":{}}"#;
const DEFINITION_KEYS: [&str; 2] = ["$defs", "definitions"];

/// The result type that a spec declares.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReturnType {
    Undeclared,
    Object,
    /// Any other type, which is wrapped in an object under the key `result`.
    Wrapped,
}

pub fn convert_input_schema(schema: Option<Node<'_>>, report: &mut DiagnosticSink<'_>) -> Option<String> {
    let Some(schema) = schema else { return Some(EMPTY_INPUT_SCHEMA.to_owned()) };
    if schema.kind() != Type::Object || schema.get("type").is_some_and(|kind| !kind.eq_str("object")) {
        return report.reject("its `type` is not exactly \"object\"", r#"write {"type": "object", "properties": {…}}"#);
    }
    Some(set_object_type(schema))
}

/// Returns the result type and the MCP output schema. An absent or empty `schema` declares no result.
pub fn convert_output_schema(
    schema: Option<Node<'_>>,
    report: &mut DiagnosticSink<'_>,
) -> Option<(ReturnType, Option<String>)> {
    let Some(schema) = schema else { return Some((ReturnType::Undeclared, None)) };
    if schema.kind() != Type::Object {
        return report.reject("this is not a schema", r#"write an object, such as {"type": "string"}"#);
    }
    if schema.members().next().is_none() {
        return Some((ReturnType::Undeclared, None));
    }
    let is_object = match schema.get("type") {
        Some(kind) => kind.eq_str("object"),
        None => schema.get("properties").is_some(),
    };
    Some(if is_object {
        (ReturnType::Object, Some(set_object_type(schema)))
    } else {
        (ReturnType::Wrapped, Some(wrap_schema(schema)))
    })
}

fn set_object_type(schema: Node<'_>) -> String {
    let mut edits = Edits::default();
    edits.set(schema, &["type"], r#""object""#);
    apply_edits(schema, edits)
}

/// Nests `schema` under the key `result`. Definitions are copied to the new root instead of moved, so that the REST API
/// can publish the inner schema alone.
fn wrap_schema(schema: Node<'_>) -> String {
    let mut edits = Edits::default();
    edits.retain_members(schema, |key| !key.eq_str("$schema"));
    rebase_references(schema, &mut edits);
    let copied_keys: &[&str] = if has_base_id(schema) { &["$schema"] } else { &["$defs", "definitions", "$schema"] };
    let mut copies = String::new();
    for key in copied_keys {
        let Some(value) = schema.get(key) else { continue };
        let mut value_edits = Edits::default();
        rebase_references(value, &mut value_edits);
        copies.push_str(&format!(r#""{key}":{},"#, apply_edits(value, value_edits)));
    }
    let inner = apply_edits(schema, edits);
    format!(r#"{{{copies}"type":"object","properties":{{"result":{inner}}},"required":["result"]}}"#)
}

/// Prefixes each local `$ref` with the new location of the schema, unless it points to a definition.
fn rebase_references(node: Node<'_>, edits: &mut Edits) {
    if has_base_id(node) {
        return;
    }
    if let Some(reference) = node.get("$ref")
        && let Some(pointer) = get_local_pointer(node)
        && pointer.split('/').nth(1).is_none_or(|first| !DEFINITION_KEYS.contains(&first))
    {
        edits.replace(reference, quote_string(&format!("#/properties/result{pointer}")));
    }
    for child in node.elements().chain(node.members().map(|(_, value)| value)) {
        rebase_references(child, edits);
    }
}

/// Returns true if `schema` has an `$id` that makes it the base of the pointers inside it.
fn has_base_id(schema: Node<'_>) -> bool {
    schema.get_str("$id").is_some_and(|id| !id.starts_with('#'))
}

fn get_local_pointer(schema: Node<'_>) -> Option<String> {
    let pointer = schema.get_str("$ref")?.strip_prefix('#')?.to_owned();
    if pointer.is_empty() || pointer.starts_with('/') { Some(pointer) } else { None }
}

/// Returns the JSON of `node` after `edits`, which must all be inside it.
fn apply_edits(node: Node<'_>, mut edits: Edits) -> String {
    let document_bytes = node.document().bytes();
    edits.splice(0..node.span().start, []);
    edits.splice(node.span().end..document_bytes.len(), []);
    String::from_utf8_lossy(&edits.apply(document_bytes)).into_owned()
}

/// Returns the names of the top-level properties, including those behind a `$ref` or in a conditional branch.
pub fn list_declared_arguments(root: Node<'_>) -> Vec<String> {
    let mut names = Vec::new();
    let mut pending = vec![root];
    let mut visited = Vec::new();
    while let Some(schema) = pending.pop() {
        if visited.contains(&schema.span()) {
            continue;
        }
        visited.push(schema.span());
        for name in schema.get("properties").into_iter().flat_map(Node::members).filter_map(|(key, _)| key.as_str()) {
            if !names.iter().any(|known| *known == name) {
                names.push(name.into_owned());
            }
        }
        pending.extend(["allOf", "anyOf", "oneOf"].iter().filter_map(|key| schema.get(key)).flat_map(Node::elements));
        pending.extend(["then", "else"].iter().filter_map(|key| schema.get(key)));
        if let Some(pointer) = get_local_pointer(schema)
            && let Some(target) = root.get_path(&pointer.split('/').skip(1).collect::<Vec<_>>())
        {
            pending.push(target);
        }
    }
    names
}
