//! Checks a rule against the tool definitions in the specs or the lock file. A misspelled name would otherwise load,
//! and then refuse every call or hide nothing.

use serde_json::Value;

use super::{Field, suggest_names};
use crate::catalog::Catalog;
use crate::policy::{Action, Pattern, Rule, RuleSet};
use crate::protocol::json::Node;
use crate::types::find_similar_names;

/// The keywords with which an input schema can accept arguments that are not under `properties`.
const OPEN_SCHEMA_KEYWORDS: [&str; 7] =
    ["additionalProperties", "anyOf", "oneOf", "allOf", "$ref", "patternProperties", "then"];
/// Substrings of the names of properties that usually hold personal data.
const PERSONAL_DATA_NAMES: [&str; 10] =
    ["card", "pan", "phone", "mobile", "ssn", "iban", "id_n", "resident", "卡号", "手机"];

/// Checks `rule`, which is one of `rules` and was read from `field`, against `catalog`.
pub fn check_tool_rule(field: Field<'_>, rule: &Rule, rules: &RuleSet, catalog: &Catalog) {
    let Some(tool) = catalog.get(field.name) else {
        check_rule_matches_tool(field, rules, catalog);
        return;
    };
    let definition = tool.definition.root();
    if let Some(properties) = definition.get_path(&["inputSchema", "properties"])
        && declares_all_arguments(definition, rule)
    {
        check_argument_names(field, rule, properties);
    }
    if rule.controls.action == Action::Mask
        && let Some(output_schema) = definition.get("outputSchema")
        && let Some(property) = find_unmaskable_property(&output_schema.to_value(), "")
    {
        field.report_warning(
            format!("a masked `{property}` would violate this tool's output schema, so such a result is withheld"),
            "change the server to declare it as a string without a pattern",
        );
    }
}

/// Reports a rule that matches no tool. It is an error if a tool without a rule has a similar name.
fn check_rule_matches_tool(field: Field<'_>, rules: &RuleSet, catalog: &Catalog) {
    let pattern = Pattern::new(field.name);
    if catalog.keys().any(|name| pattern.matches(name)) {
        return;
    }
    let message = format!("the server's lock file or specs define no tool `{}`", field.name);
    let tools_without_rule = catalog.keys().map(String::as_str).filter(|name| rules.find_rule(name).is_none());
    match find_similar_names(field.name, tools_without_rule).first() {
        Some(similar_name) => field.reject_key(message, format!("did you mean `{similar_name}`?")),
        None => field.report_warning(message, "remove the rule, or run `callward pin --write` if the tool is new"),
    }
}

/// Reports each argument that `rule` references and `properties` does not declare.
fn check_argument_names(field: Field<'_>, rule: &Rule, properties: Node<'_>) {
    let mut referenced_names: Vec<&str> = rule.referenced_arguments.iter().map(String::as_str).collect();
    for path in &rule.hidden_in_log {
        if path.contains('*') || properties.get(path).is_some() {
            continue;
        }
        let name = path.split_once(['.', '[']).map_or(path.as_str(), |(first_segment, _)| first_segment);
        // A name under `log` also matches at any depth.
        if !may_contain_key(properties, name) {
            referenced_names.push(name);
        }
    }
    let declared_names: Vec<_> = properties.members().filter_map(|(name, _)| name.as_str()).collect();
    for name in referenced_names {
        if properties.get(name).is_none() {
            let help = suggest_names(name, declared_names.iter().map(|name| &**name));
            field.reject_key(format!("the tool `{}` has no argument `{name}`", field.name), help);
        }
    }
}

/// Returns whether `inputSchema.properties` of `definition` lists every argument that `rule` allows.
fn declares_all_arguments(definition: Node<'_>, rule: &Rule) -> bool {
    let has_keyword =
        |keyword| definition.get_path(&["inputSchema", keyword]).is_some_and(|value| value.as_bool() != Some(false));
    !rule.controls.allow_extra_arguments && !OPEN_SCHEMA_KEYWORDS.into_iter().any(has_keyword)
}

/// Returns whether `schema` has the key `name` at any depth, or a `$ref` whose target could have it.
fn may_contain_key(schema: Node<'_>, name: &str) -> bool {
    schema.members().any(|(key, value)| key.eq_str(name) || key.eq_str("$ref") || may_contain_key(value, name))
        || schema.elements().any(|item| may_contain_key(item, name))
}

/// Returns a property whose name suggests personal data and whose schema rejects a masked value. `name` is the
/// property that `schema` describes.
fn find_unmaskable_property(schema: &Value, name: &str) -> Option<String> {
    let is_numeric = matches!(schema.get("type").and_then(Value::as_str), Some("integer" | "number"));
    let rejects_mask = is_numeric || schema.get("pattern").is_some();
    if rejects_mask && PERSONAL_DATA_NAMES.iter().any(|substring| name.to_lowercase().contains(substring)) {
        return Some(name.to_owned());
    }
    let mut subschemas = Vec::new();
    for keyword in ["properties", "$defs"] {
        if let Some(Value::Object(members)) = schema.get(keyword) {
            subschemas.extend(members.iter().map(|(key, subschema)| (subschema, key.as_str())));
        }
    }
    if let Some(Value::Array(alternatives)) = schema.get("anyOf") {
        subschemas.extend(alternatives.iter().map(|subschema| (subschema, name)));
    }
    if let Some(items) = schema.get("items") {
        subschemas.push((items, name));
    }
    subschemas.into_iter().find_map(|(subschema, name)| find_unmaskable_property(subschema, name))
}
