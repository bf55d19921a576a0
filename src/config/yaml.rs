//! A YAML tree in which every key and value has its source location.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Location, Spanned};

use super::Loader;
use super::diagnostic::{Diagnostic, Severity};
use crate::crypto::sha256;

pub type SpannedYaml = Spanned<Yaml>;

pub enum Yaml {
    Null,
    Boolean(bool),
    Number(serde_json::Number),
    String(String),
    List(Vec<SpannedYaml>),
    Map(Vec<(Spanned<String>, SpannedYaml)>),
}

impl Yaml {
    /// Describes the type for an error message.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "no value",
            Self::Boolean(_) => "a boolean",
            Self::Number(number) if number.is_f64() => "a floating-point number",
            Self::Number(_) => "an integer",
            Self::String(_) => "a string",
            Self::List(_) => "a list",
            Self::Map(_) => "a mapping",
        }
    }
}

/// One YAML file that `loader` is reading.
pub struct SourceFile<'a> {
    pub loader: &'a Loader,
    path: PathBuf,
    pub text: Arc<str>,
    /// The environment variables that have been expanded in this file.
    pub variables: RefCell<BTreeMap<String, String>>,
}

impl<'a> SourceFile<'a> {
    pub(super) fn new(loader: &'a Loader, path: &Path, text: &str) -> Self {
        Self { loader, path: path.to_owned(), text: text.into(), variables: RefCell::default() }
    }

    /// Returns the base directory for relative paths in this file.
    pub(super) fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Returns the SHA-256 of the text, followed by the name and value of each expanded variable.
    pub(super) fn compute_hash(&self) -> [u8; 32] {
        // YAML and the environment cannot contain a NUL, so no two inputs give the same bytes.
        let mut input = self.text.to_string();
        for (name, value) in self.variables.borrow().iter() {
            input.extend(["\0", name, "\0", value]);
        }
        sha256(input.as_bytes())
    }

    /// Records a diagnostic. If `location` is `None`, it points at the start of the file.
    pub(super) fn add_diagnostic(
        &self,
        severity: Severity,
        location: Option<Location>,
        message: impl Into<String>,
        help: impl Into<String>,
    ) {
        let (line, column, width) = match location {
            Some(location) => (location.line().max(1), location.column().max(1), location.span().len()),
            None => (1, 1, 1),
        };
        self.loader.diagnostics.borrow_mut().push(Diagnostic {
            severity,
            file: self.path.display().to_string(),
            line: line as usize,
            column: column as usize,
            width: width as usize,
            message: message.into(),
            help: help.into(),
            source: self.text.clone(),
        });
    }
}

impl<'de> Deserialize<'de> for Yaml {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(YamlVisitor)
    }
}

struct YamlVisitor;

impl<'de> Visitor<'de> for YamlVisitor {
    type Value = Yaml;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Yaml, E> {
        Ok(Yaml::Null)
    }

    fn visit_none<E>(self) -> Result<Yaml, E> {
        Ok(Yaml::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Yaml, E> {
        Ok(Yaml::Boolean(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Yaml, E> {
        Ok(Yaml::Number(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Yaml, E> {
        Ok(Yaml::Number(value.into()))
    }

    /// An integer that exceeds 64 bits is an identifier, so it is kept as a string.
    fn visit_u128<E>(self, value: u128) -> Result<Yaml, E> {
        Ok(Yaml::String(value.to_string()))
    }

    fn visit_f64<E: serde::de::Error>(self, value: f64) -> Result<Yaml, E> {
        serde_json::Number::from_f64(value).map(Yaml::Number).ok_or_else(|| E::custom("a number that is not finite"))
    }

    fn visit_str<E>(self, value: &str) -> Result<Yaml, E> {
        Ok(Yaml::String(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Yaml, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            list.push(item);
        }
        Ok(Yaml::List(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Yaml, A::Error> {
        let mut map = Vec::new();
        while let Some(entry) = entries.next_entry()? {
            map.push(entry);
        }
        Ok(Yaml::Map(map))
    }
}
