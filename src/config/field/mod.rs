//! Typed access to one YAML value.
//!
//! A reader that finds an invalid value reports an error at its location and returns `None` or an empty list. Any
//! reported error fails the load, so a caller may continue with a default in order to find further errors.

mod scalar;
mod table;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::Value;
use serde_saphyr::Location;

pub use table::Table;

use super::confusables;
use super::diagnostic::Severity;
use super::yaml::{SourceFile, SpannedYaml, Yaml};
use crate::types::find_similar_names;

const MAX_LISTED_NAMES: usize = 40;

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub(super) file: &'a SourceFile<'a>,
    node: &'a SpannedYaml,
    /// The key of this value. A list item has the key of its list.
    pub name: &'a str,
    key_location: Location,
}

/// Returns the help text for an unknown `name`: the most similar of `known_names`, or a list of them if none is similar.
pub fn suggest_names<'a>(name: &str, known_names: impl IntoIterator<Item = &'a str> + Clone) -> String {
    if let Some(similar_name) = find_similar_names(name, known_names.clone()).first() {
        return format!("did you mean `{similar_name}`?");
    }
    let listed_names: Vec<_> = known_names.into_iter().take(MAX_LISTED_NAMES).collect();
    format!("write one of: {}", listed_names.join(", "))
}

impl<'a> Field<'a> {
    pub(super) fn from_root(file: &'a SourceFile<'a>, node: &'a SpannedYaml) -> Self {
        Self { file, node, name: "top level", key_location: node.referenced }
    }

    /// Returns the location of a scalar, or that of the key for a collection or a null, which has no single token.
    fn value_location(self) -> Location {
        match self.node.value {
            Yaml::Map(_) | Yaml::List(_) | Yaml::Null => self.key_location,
            Yaml::Boolean(_) | Yaml::Number(_) | Yaml::String(_) => self.node.referenced,
        }
    }

    /// Reports an error at the value, and returns `None` for the caller to pass on.
    pub fn report_error<T>(self, message: impl Into<String>, help: impl Into<String>) -> Option<T> {
        self.file.add_diagnostic(Severity::Error, Some(self.value_location()), message, help);
        None
    }

    /// Reports an error at the key.
    pub(super) fn reject_key(self, message: impl Into<String>, help: impl Into<String>) {
        self.file.add_diagnostic(Severity::Error, Some(self.key_location), message, help);
    }

    /// Reports a warning at the key.
    pub(super) fn report_warning(self, message: impl Into<String>, help: impl Into<String>) {
        self.file.add_diagnostic(Severity::Warning, Some(self.key_location), message, help);
    }

    /// Returns the value of `result`, or reports its error with `help`.
    pub fn check_result<T>(self, result: Result<T, impl Display>, help: &str) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => self.report_error(error.to_string(), help),
        }
    }

    /// Reports that the value has the wrong type. The message omits the value, which may be a secret.
    pub(super) fn report_type_error<T>(self, expected: &str, example: &str) -> Option<T> {
        self.report_mismatch(expected, self.node.value.type_name(), example)
    }

    fn report_mismatch<T>(self, expected: &str, found: &str, example: &str) -> Option<T> {
        self.report_error(
            format!("`{}`: expected {expected}, found {found}", self.name),
            format!("for example, {example}"),
        )
    }

    pub(super) fn is_table(self) -> bool {
        matches!(self.node.value, Yaml::Map(_))
    }

    pub(super) fn is_boolean(self) -> bool {
        matches!(self.node.value, Yaml::Boolean(_))
    }

    pub(super) fn is_null(self) -> bool {
        matches!(self.node.value, Yaml::Null)
    }

    /// Returns a string value without expanding variables. Returns `None` for other types, and reports nothing.
    pub(super) fn as_raw_str(self) -> Option<&'a str> {
        match &self.node.value {
            Yaml::String(raw) => Some(raw),
            _ => None,
        }
    }

    /// Reads a string and expands its variables. An integer or a boolean is converted to a string.
    pub(super) fn read_string(self) -> Option<String> {
        match &self.node.value {
            Yaml::String(raw) => self.expand_variables(raw),
            Yaml::Number(number) if !number.is_f64() => Some(number.to_string()),
            Yaml::Boolean(value) => Some(value.to_string()),
            _ => self.report_type_error("a string", "\"a value in quotes\""),
        }
    }

    /// Replaces each `${NAME}` in `raw` with the value of that environment variable, and each `$${` with `${`.
    fn expand_variables(self, raw: &str) -> Option<String> {
        let mut expanded = String::new();
        let mut remaining = raw;
        while let Some((before, after)) = remaining.split_once("${") {
            expanded.push_str(before);
            if before.ends_with('$') {
                expanded.push('{');
                remaining = after;
                continue;
            }
            let Some((name, after_variable)) = after.split_once('}') else {
                let message = format!("`{}`: `${{` has no closing `}}`", self.name);
                return self.report_error(message, "add `}`, or write `$${` for a literal `${`");
            };
            let Ok(value) = std::env::var(name) else {
                let message = format!("the environment variable {name} is not set");
                return self.report_error(message, format!("set {name}, or write the value here"));
            };
            expanded.push_str(&value);
            self.file.variables.borrow_mut().insert(name.to_owned(), value);
            remaining = after_variable;
        }
        Some(expanded + remaining)
    }

    /// Reads a string that has at least one character other than whitespace.
    pub fn read_non_empty_string(self) -> Option<String> {
        let value = self.read_string()?;
        if value.trim().is_empty() {
            return self.report_error(format!("`{}` is empty", self.name), "write a value, or remove the key");
        }
        Some(value)
    }

    /// Reads a path, and resolves it against the directory of the source file.
    pub(super) fn read_path(self) -> Option<PathBuf> {
        Some(self.file.directory().join(self.read_non_empty_string()?))
    }

    /// Reads a path and calls `read` on it. The file is watched, so a change to it triggers a reload.
    pub(super) fn read_file<T, E: Display>(
        self,
        help: &str,
        read: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Option<(PathBuf, T)> {
        let path = self.read_path()?;
        self.file.loader.add_dependency(&path);
        let contents = self.check_result(read(&path), help)?;
        Some((path, contents))
    }

    /// Returns the items of a list. Any other value, except null, is treated as a list of one item.
    pub(super) fn read_items(self) -> Vec<Self> {
        match &self.node.value {
            Yaml::List(items) => {
                items.iter().map(|node| Self { node, key_location: node.referenced, ..self }).collect()
            }
            Yaml::Null => {
                self.report_type_error::<()>("a list", "[first, second]");
                Vec::new()
            }
            _ => vec![self],
        }
    }

    /// Calls `read_item` on each item, and returns the valid ones. Warns about text that was probably meant as a list.
    pub fn read_list<T>(self, mut read_item: impl FnMut(Self) -> Option<T>) -> Vec<T> {
        if self.is_unbracketed_list() {
            let message = format!("`{}` has no brackets, so it is one item, including its commas", self.name);
            self.report_warning(message, "write a list: [first, second]");
        }
        let mut values = Vec::new();
        for item in self.read_items() {
            if let Some(help) = item.as_raw_str().and_then(confusables::suggest_replacement) {
                item.report_warning("this item contains a character that is confusable with YAML punctuation", help);
            }
            if let Some(value) = read_item(item) {
                values.push(value);
            }
        }
        values
    }

    /// Returns whether the value is a string such as `a, b`, which YAML does not parse as a list.
    pub(super) fn is_unbracketed_list(self) -> bool {
        self.as_raw_str().is_some_and(|raw| raw.contains(','))
    }

    /// Reads a list, and rejects an empty one. Use it for keys where an empty list would remove a restriction.
    pub fn read_non_empty_list<T>(self, read_item: impl FnMut(Self) -> Option<T>) -> Vec<T> {
        if matches!(&self.node.value, Yaml::List(items) if items.is_empty()) {
            self.report_error::<()>(format!("`{}` is empty", self.name), "list at least one item, or remove the key");
        }
        self.read_list(read_item)
    }

    /// Follows `path`, a sequence of keys and list indexes, and returns the deepest field that exists. Reports nothing.
    pub(super) fn find_descendant(self, path: &[String]) -> Self {
        let mut field = self;
        for segment in path {
            let child = match &field.node.value {
                Yaml::Map(_) => field.read_entries().into_iter().find(|entry| entry.name == segment),
                Yaml::List(_) if let Ok(index) = segment.parse::<usize>() => field.read_items().get(index).copied(),
                _ => None,
            };
            let Some(child) = child else { break };
            field = child;
        }
        field
    }

    /// Converts the value to JSON, and expands the variables in its strings.
    pub fn to_json(self) -> Value {
        match &self.node.value {
            Yaml::Null => Value::Null,
            Yaml::Boolean(value) => (*value).into(),
            Yaml::Number(number) => number.clone().into(),
            Yaml::String(raw) => self.expand_variables(raw).into(),
            Yaml::List(_) => self.read_items().into_iter().map(Self::to_json).collect(),
            Yaml::Map(_) => Value::Object(
                self.read_entries().into_iter().map(|entry| (entry.name.to_owned(), entry.to_json())).collect(),
            ),
        }
    }
}
