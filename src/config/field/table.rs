//! Readers for mappings. A key that no reader requests is reported as unknown.

use std::cell::RefCell;

use serde_saphyr::Spanned;

use super::{Field, suggest_names};
use crate::config::confusables;
use crate::config::yaml::{SpannedYaml, Yaml};

pub struct Table<'a> {
    pub field: Field<'a>,
    entries: &'a [(Spanned<String>, SpannedYaml)],
    /// The keys that have been requested, whether or not they are present.
    known_keys: RefCell<Vec<&'static str>>,
}

impl<'a> Field<'a> {
    /// Reads a mapping. The caller must check it for unknown keys.
    pub fn read_table(self) -> Option<Table<'a>> {
        match &self.node.value {
            Yaml::Map(entries) => Some(Table { field: self, entries, known_keys: RefCell::default() }),
            _ => self.report_type_error("a mapping", "{key: value}"),
        }
    }

    /// Reads a mapping with `read`, then rejects each key that `read` did not request.
    pub fn read_section<T>(self, read: impl FnOnce(&Table<'a>) -> Option<T>) -> Option<T> {
        let table = self.read_table()?;
        let value = read(&table);
        table.reject_unknown_keys();
        value
    }

    /// Returns the entries of a mapping with arbitrary keys.
    pub fn read_entries(self) -> Vec<Self> {
        let Some(table) = self.read_table() else { return Vec::new() };
        table.fields().collect()
    }
}

impl<'a> Table<'a> {
    fn fields(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let file = self.field.file;
        self.entries.iter().map(move |(key, node)| Field { file, node, name: &key.value, key_location: key.referenced })
    }

    /// Returns the value of `key`, and registers `key` as known.
    pub fn get(&self, key: &'static str) -> Option<Field<'a>> {
        let mut known_keys = self.known_keys.borrow_mut();
        if !known_keys.contains(&key) {
            known_keys.push(key);
        }
        self.fields().find(|field| field.name == key)
    }

    /// Returns whether `key` is present, without registering it as known.
    pub(crate) fn contains_key(&self, key: &str) -> bool {
        self.fields().any(|field| field.name == key)
    }

    /// Returns the value of `key`, or reports that it is missing and suggests `example`.
    pub fn get_required(&self, key: &'static str, example: &str) -> Option<Field<'a>> {
        match self.get(key) {
            Some(field) => Some(field),
            None => self.field.report_error(format!("`{key}` is missing"), format!("add `{example}`")),
        }
    }

    /// Reads a boolean that defaults to false.
    pub(crate) fn read_flag(&self, key: &'static str) -> bool {
        self.get(key).and_then(Field::read_boolean) == Some(true)
    }

    /// Reads a flag that disables a protection, and warns with `consequence` if it is set.
    pub(crate) fn read_unsafe_flag(&self, key: &'static str, consequence: &str) -> bool {
        let Some(field) = self.get(key) else { return false };
        let is_set = field.read_boolean() == Some(true);
        if is_set {
            field.report_warning(consequence, format!("remove `{key}` when possible"));
        }
        is_set
    }

    /// Reads a list of non-empty strings. Returns `None` if `key` is absent.
    pub fn read_strings(&self, key: &'static str) -> Option<Vec<String>> {
        Some(self.get(key)?.read_list(Field::read_non_empty_string))
    }

    /// Reads a list with `read_item`. Returns an empty list if `key` is absent.
    pub(crate) fn read_optional_list<T>(
        &self,
        key: &'static str,
        read_item: impl FnMut(Field<'a>) -> Option<T>,
    ) -> Vec<T> {
        let Some(field) = self.get(key) else { return Vec::new() };
        field.read_list(read_item)
    }

    /// Returns the entries of the mapping under `key`, or none if `key` is absent.
    pub(crate) fn read_optional_entries(&self, key: &'static str) -> Vec<Field<'a>> {
        let Some(field) = self.get(key) else { return Vec::new() };
        field.read_entries()
    }

    /// Reports each key that has not been requested, except `$schema`, which editors use.
    pub fn reject_unknown_keys(&self) {
        let known_keys = self.known_keys.borrow();
        for field in self.fields() {
            if known_keys.contains(&field.name) || field.name == "$schema" {
                continue;
            }
            let help = match confusables::suggest_replacement(field.name) {
                Some(help) => help,
                None => suggest_names(field.name, known_keys.iter().copied()),
            };
            field.reject_key(format!("unknown key `{}`", field.name), help);
        }
    }
}
