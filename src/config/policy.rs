//! Reads a policy file.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;

use super::tls::read_client_patterns;
use super::{Field, Table, output, policy_lint};
use crate::catalog::{Catalog, Schema, SchemaOrigin, find_unknown_keyword};
use crate::policy::{Access, Condition, Controls, Idempotency, Policy, Rule, RuleSet, TargetKind, canonicalize_uri};
use crate::protocol::mcp::ClientFeature;
use crate::scan::ScanSettings;
use crate::types::Rate;

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ExtraArguments {
    Refuse,
    Allow,
}

/// The settings that a rule inherits from `defaults`, and `defaults` from the built-in values.
#[derive(Default)]
struct InheritedSettings {
    controls: Controls,
    /// The source of `controls.scanner`. A rule can override single keys of it.
    scan: ScanSettings,
}

/// One item of a rule's `aliases`.
struct Alias<'a> {
    field: Field<'a>,
    tool_name: &'a str,
}

/// Reads the rules of one policy.
struct RuleReader<'a, 'settings> {
    defaults: &'settings InheritedSettings,
    catalog: Option<&'settings Catalog>,
    aliases: Vec<Alias<'a>>,
}

/// Reads the policy in `root`. `catalog` has the server's tools, if they are known offline.
pub fn read_policy(root: &Table<'_>, catalog: Option<&Catalog>) -> Policy {
    let client_features = match root.get("client_features") {
        Some(field) => field.read_list(Field::read_enum),
        None => vec![ClientFeature::Elicitation],
    };
    let monitor = root.read_optional_list("monitor", Field::read_enum);
    if !monitor.is_empty()
        && let Some(field) = root.get("monitor")
    {
        field.report_warning(
            "the checks under `monitor` are recorded, but not enforced",
            "empty the list once `audit report` shows no call that must keep working",
        );
    }
    let mut defaults = InheritedSettings::default();
    if let Some(table) = root.get("defaults").and_then(Field::read_table) {
        defaults = read_controls(&table, &defaults);
        table.reject_unknown_keys();
    }

    let mut reader = RuleReader { defaults: &defaults, catalog, aliases: Vec::new() };
    let tools = reader.read_rules(root.get("tools"), TargetKind::Tool);
    let resources = reader.read_rules(root.get("resources"), TargetKind::Resource);
    let prompts = reader.read_rules(root.get("prompts"), TargetKind::Prompt);
    let aliases = reader.resolve_aliases(&tools);
    root.reject_unknown_keys();
    let policy = Policy {
        client_features,
        monitor,
        defaults: Arc::new(Rule { controls: defaults.controls, ..Rule::default() }),
        aliases,
        tools,
        resources,
        prompts,
        hash: hex::encode(root.field.file.compute_hash()),
    };
    if policy.rules().next().is_none() && policy.monitor.is_empty() {
        root.field.report_warning("this policy has no rule, so it allows nothing", "add one under `tools`");
    }
    policy
}

impl<'a> RuleReader<'a, '_> {
    fn read_rules(&mut self, section: Option<Field<'a>>, kind: TargetKind) -> RuleSet {
        let mut rules = RuleSet::default();
        // Commenting out the last rule leaves a null section, which must remove that rule. An error would keep the
        // previous policy in force.
        let entries = match section {
            Some(section) if !section.is_null() => section.read_entries(),
            _ => return rules,
        };
        let mut located_rules = Vec::new();
        for field in entries {
            let Some(table) = field.read_table() else { continue };
            let rule = Arc::new(self.read_rule(&table, kind));
            table.reject_unknown_keys();
            add_rule(&mut rules, field, kind, rule.clone());
            located_rules.push((field, rule));
        }
        if kind == TargetKind::Tool
            && let Some(catalog) = self.catalog
        {
            for (field, rule) in located_rules {
                policy_lint::check_tool_rule(field, &rule, &rules, catalog);
            }
        }
        rules
    }

    fn read_rule(&mut self, table: &Table<'a>, kind: TargetKind) -> Rule {
        let name = table.field.name;
        let mut rule = Rule {
            name: name.into(),
            when: table.get("when").and_then(read_condition),
            access: read_access(table),
            controls: read_controls(table, self.defaults).controls,
            ..Rule::default()
        };
        if kind != TargetKind::Resource {
            rule.input_schema = table.get("input_schema").and_then(read_input_schema);
            rule.plain_text = read_argument_names(table, "plain_text");
            rule.hidden_in_log = read_argument_names(table, "log");
        }
        if kind == TargetKind::Tool {
            rule.read_only = table.read_flag("read_only");
            rule.coerce = table.read_flag("coerce");
            rule.idempotency = table.get("idempotency").and_then(read_idempotency).unwrap_or_default();
            if let Some(aliases) = table.get("aliases") {
                self.aliases.extend(aliases.read_items().into_iter().map(|field| Alias { field, tool_name: name }));
            }
        }
        if let Some(condition) = &rule.when {
            rule.referenced_arguments.extend(condition.argument_names());
        }
        rule.referenced_arguments.extend(rule.plain_text.iter().cloned());
        if let Idempotency::Argument(name) = &rule.idempotency {
            rule.referenced_arguments.push(name.clone());
        }
        rule
    }

    /// Returns the tool name of each alias. Reports aliases that collide with a tool or with each other.
    fn resolve_aliases(self, tools: &RuleSet) -> HashMap<String, String> {
        let mut tool_names = HashMap::new();
        for Alias { field, tool_name } in self.aliases {
            let Some(alias) = field.read_non_empty_string() else { continue };
            let is_tool_name = tools.exact_names().any(|name| name == alias)
                || self.catalog.is_some_and(|catalog| catalog.contains_key(&alias));
            if tool_name.contains('*') {
                let message = format!("the pattern `{tool_name}` cannot have aliases");
                field.report_error::<()>(message, "give the tool a rule under its exact name");
            } else if is_tool_name || tool_names.insert(alias.clone(), tool_name.to_owned()).is_some() {
                field.report_error::<()>(format!("`{alias}` already names a tool or an alias"), "choose another name");
            }
        }
        tool_names
    }
}

fn add_rule(rules: &mut RuleSet, field: Field<'_>, kind: TargetKind, rule: Arc<Rule>) {
    let name = if kind == TargetKind::Resource { canonicalize_uri(field.name) } else { Some(field.name.to_owned()) };
    let Some(name) = name else {
        let message = "this URI has a dot segment or a control character, so no request can match it";
        field.reject_key(message, "write the normalized path");
        return;
    };
    if let Err(other_pattern) = rules.add(&name, rule) {
        field.reject_key(
            format!("`{}` ties with `{other_pattern}`: a name can match both, and neither is longer", field.name),
            "make one of them longer or more specific",
        );
    }
}

fn read_condition(field: Field<'_>) -> Option<Condition> {
    field.check_result(Condition::compile(&field.read_non_empty_string()?), "see docs/conditions.md")
}

fn read_input_schema(field: Field<'_>) -> Option<Schema> {
    let schema = field.to_json();
    if let Some(keyword) = find_unknown_keyword(&schema) {
        let message = format!("JSON Schema has no keyword or format `{keyword}`, so it would check nothing");
        return field.report_error(message, "correct its spelling; an argument's schema belongs under `properties`");
    }
    field.check_result(
        Schema::compile(&schema, SchemaOrigin::Operator),
        "write a JSON Schema, with no $ref to another file",
    )
}

fn read_argument_names(table: &Table<'_>, key: &'static str) -> Vec<String> {
    let Some(field) = table.get(key) else { return Vec::new() };
    if field.is_boolean() || field.is_table() {
        field.report_type_error::<()>("a list of argument names", "[note, memo]");
        return Vec::new();
    }
    // Other lists get a warning for `a, b`. Here it is an error, because it would leave each argument unprotected.
    if field.to_json().as_str().is_some_and(|value| value.contains(',')) {
        let message = format!("`{key}` has no brackets, so it names one argument, including its commas");
        field.report_error::<()>(message, "write a list, such as [note, memo]");
        return Vec::new();
    }
    field.read_list(Field::read_non_empty_string)
}

fn read_access(table: &Table<'_>) -> Access {
    let (scopes, roles) = (table.get("scopes"), table.get("roles"));
    let allows_anyone = table.read_flag("anyone");
    match scopes.or(roles) {
        None if !allows_anyone => table.field.reject_key(
            format!("the rule `{}` has none of `scopes`, `roles` and `anyone: true`", table.field.name),
            "add `scopes: [...]`, `roles: [...]`, or `anyone: true` for every authenticated caller",
        ),
        Some(field) if allows_anyone => {
            field.reject_key(format!("`{}` contradicts `anyone: true`", field.name), "remove one of them");
        }
        _ => {}
    }
    Access {
        scopes: scopes.map(|field| field.read_non_empty_list(read_scope)).unwrap_or_default(),
        roles: roles.map(|field| field.read_non_empty_list(Field::read_non_empty_string)).unwrap_or_default(),
        clients: read_client_patterns(table, "clients"),
    }
}

/// Reads an OAuth scope, which consists of printable ASCII characters other than space, `"` and `\`.
pub fn read_scope(field: Field<'_>) -> Option<String> {
    let value = field.read_non_empty_string()?;
    if !value.bytes().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\')) {
        return field.report_error(
            format!("`{value}` is not a valid OAuth scope"),
            "write each scope as its own item, in ASCII with no spaces: [read, write]",
        );
    }
    Some(value)
}

fn read_idempotency(field: Field<'_>) -> Option<Idempotency> {
    if field.is_table() {
        let argument_name = field
            .read_section(|table| table.get_required("argument", "argument: order_ref")?.read_non_empty_string())?;
        return Some(Idempotency::Argument(argument_name));
    }
    if field.as_raw_str() == Some("required") {
        return Some(Idempotency::Required);
    }
    field.report_error(
        "`idempotency`: expected `required` or a mapping with `argument`",
        "write `required` or `{argument: order_ref}`",
    )
}

/// Returns `inherited`, with each key that `table` sets overridden.
fn read_controls(table: &Table<'_>, inherited: &InheritedSettings) -> InheritedSettings {
    let mut controls = inherited.controls.clone();
    if let Some(field) = table.get("rate_limit") {
        controls.rates =
            if field.as_raw_str() == Some("none") { Vec::new() } else { field.read_non_empty_list(read_rate) };
    }
    if let Some(timeout) = table.get("timeout").and_then(Field::read_duration) {
        controls.timeout = timeout;
    }
    if let Some(extra_arguments) = table.get("extra_arguments").and_then(Field::read_enum::<ExtraArguments>) {
        controls.allow_extra_arguments = extra_arguments == ExtraArguments::Allow;
    }
    let (controls, scan) = output::read_output(table, controls, &inherited.scan);
    InheritedSettings { controls, scan }
}

fn read_rate(field: Field<'_>) -> Option<Rate> {
    match field.read_string()?.parse::<Rate>() {
        Ok(rate) => Some(rate),
        Err(error) => field.report_error("`rate_limit`: invalid rate", format!("{error}, or `none`")),
    }
}
