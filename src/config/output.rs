//! The `output` section of a rule or of `defaults`.

use std::sync::Arc;

use super::field::suggest_names;
use super::{Field, Table};
use crate::policy::{Action, Controls};
use crate::scan::{Detector, ScanSettings, Scanner, names_only_envelope};

/// The entry of `detect` that stands for [`Detector::DEFAULT`].
const DEFAULT_DETECTORS: &str = "default";
/// The name of each pattern that is written in a list.
const UNNAMED_PATTERN: &str = "pattern";

/// Applies the `output` section of `table` to `controls`. Keys that it omits keep their value in `inherited`.
pub fn read_output(table: &Table<'_>, mut controls: Controls, inherited: &ScanSettings) -> (Controls, ScanSettings) {
    let mut scan = inherited.clone();
    let Some(output) = table.get("output").and_then(Field::read_table) else { return (controls, scan) };
    controls.action = output.get("action").and_then(Field::read_enum).unwrap_or(controls.action);
    if controls.action == Action::Allow
        && table.field.name == "defaults"
        && let Some(field) = output.get("action")
    {
        field.report_warning(
            "by default, ID and card numbers reach callers",
            "set `action: allow` on the rules that need it",
        );
    }
    if let Some(field) = output.get("detect") {
        scan.detect = read_detectors(field, &inherited.detect);
    }
    scan.binary = output.get("binary").and_then(Field::read_enum).unwrap_or(scan.binary);
    scan.labels = output.get("labels").and_then(Field::read_enum).unwrap_or(scan.labels);
    if let Some(field) = output.get("ignore_paths") {
        scan.ignore_paths = field.read_list(read_ignored_path);
    }
    scan.ignore_labels = output.read_strings("ignore_labels").unwrap_or(scan.ignore_labels);
    scan.ignore_values = output.read_strings("ignore_values").unwrap_or(scan.ignore_values);
    let pattern_fields = match output.get("patterns") {
        Some(field) => merge_patterns(field, &mut scan.patterns),
        None => Vec::new(),
    };
    output.reject_unknown_keys();
    if scan == *inherited {
        return (controls, scan);
    }
    match Scanner::new(scan.clone()) {
        Ok(scanner) => controls.scanner = Arc::new(scanner),
        Err(errors) => {
            for error in errors {
                let field = match pattern_fields.iter().find(|(index, _)| *index == error.index) {
                    Some((_, field)) if error.key == "patterns" => *field,
                    _ => output.field.find_descendant(&[error.key.into(), error.index.to_string()]),
                };
                field.report_error::<()>(error.cause.to_string(), "see docs/scanning.md");
            }
            scan = inherited.clone();
        }
    }
    (controls, scan)
}

/// Reads `detect`, and warns about the detectors of `inherited` that it turns off.
fn read_detectors(field: Field<'_>, inherited: &[Detector]) -> Vec<Detector> {
    let entries = field.read_list(|entry| Some(read_detector_entry(entry)));
    let mut detectors = Vec::new();
    for detector in entries.iter().flatten().flatten() {
        if !detectors.contains(detector) {
            detectors.push(*detector);
        }
    }
    let omitted: Vec<_> =
        inherited.iter().filter(|detector| !detectors.contains(detector)).map(|detector| detector.name()).collect();
    // After an error in an entry, the operator's intent is unknown.
    if !omitted.is_empty() && entries.iter().all(Option::is_some) {
        field.report_warning(
            format!("`detect` turns off these detectors, which are on by default: {}", omitted.join(", ")),
            "to keep them, list them too; `default` stands for the built-in defaults, as in [default, email]",
        );
    }
    detectors
}

fn read_detector_entry(entry: Field<'_>) -> Option<Vec<Detector>> {
    let name = entry.read_string()?;
    if name == DEFAULT_DETECTORS {
        return Some(Detector::DEFAULT.to_vec());
    }
    let detectors = || Detector::DEFAULT.into_iter().chain(Detector::OPT_IN);
    if let Some(detector) = detectors().find(|detector| detector.name() == name) {
        return Some(vec![detector]);
    }
    let choices: Vec<_> = detectors().map(Detector::name).chain([DEFAULT_DETECTORS]).collect();
    entry.report_error(format!("`{name}` is not a choice for `detect`"), suggest_names(&name, choices))
}

fn read_ignored_path(entry: Field<'_>) -> Option<String> {
    let path = entry.read_non_empty_string()?;
    if names_only_envelope(&path) {
        entry.report_warning(
            format!("`{path}` names only keys of the MCP envelope, so it does not exempt the whole result"),
            "name a field, such as rows[*].locker; for plain text use `ignore_labels` or `ignore_values`",
        );
    }
    Some(path)
}

/// Adds the patterns of `field` to `patterns`, and returns the field of each with its index in `patterns`.
///
/// `field` is `{name: regex}`, whose entries replace inherited patterns of the same name, or a list of expressions.
fn merge_patterns<'a>(field: Field<'a>, patterns: &mut Vec<(String, String)>) -> Vec<(usize, Field<'a>)> {
    let is_named = field.is_table();
    let entries = if is_named { field.read_entries() } else { field.read_items() };
    if entries.iter().any(|entry| entry.is_table()) {
        field.report_error::<()>(
            "`patterns`: expected a regular expression for each name, found a mapping",
            "write {staff_no: 'E[0-9]{6}'}",
        );
        return Vec::new();
    }
    if entries.is_empty() && !patterns.is_empty() {
        field.report_warning(
            "an empty `patterns` does not remove the patterns of `defaults`",
            "move those patterns from `defaults` to the rules that need them",
        );
    }
    if is_named {
        patterns.retain(|(name, _)| entries.iter().all(|entry| entry.name != name));
    }
    let mut fields = Vec::new();
    for entry in entries {
        let Some(source) = entry.read_non_empty_string() else { continue };
        let pattern = (if is_named { entry.name } else { UNNAMED_PATTERN }.to_owned(), source);
        if !patterns.contains(&pattern) {
            fields.push((patterns.len(), entry));
            patterns.push(pattern);
        }
    }
    fields
}
