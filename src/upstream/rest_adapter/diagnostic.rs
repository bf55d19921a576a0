//! Diagnostics for specs and routes, each with its path in the configuration and a suggested fix.

use crate::types::find_similar_names;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SpecDiagnostic {
    /// The keys and indexes of the value, relative to `upstream`.
    pub path: Vec<String>,
    pub message: String,
    pub help: String,
}

/// Collects diagnostics for one path in the configuration.
pub struct DiagnosticSink<'a> {
    path: Vec<String>,
    /// The start of each message, such as the file name of a spec.
    prefix: String,
    diagnostics: &'a mut Vec<SpecDiagnostic>,
}

impl<'a> DiagnosticSink<'a> {
    pub fn new(diagnostics: &'a mut Vec<SpecDiagnostic>) -> Self {
        Self { path: Vec::new(), prefix: String::new(), diagnostics }
    }

    pub fn at_key(&mut self, key: impl ToString) -> DiagnosticSink<'_> {
        let path = self.path.iter().cloned().chain([key.to_string()]).collect();
        DiagnosticSink { path, prefix: self.prefix.clone(), diagnostics: self.diagnostics }
    }

    pub fn with_subject(&mut self, subject: &str) -> DiagnosticSink<'_> {
        DiagnosticSink {
            path: self.path.clone(),
            prefix: format!("{}{subject}: ", self.prefix),
            diagnostics: self.diagnostics,
        }
    }

    pub fn add(&mut self, message: impl AsRef<str>, help: impl Into<String>) {
        let message = [&self.prefix, message.as_ref()].concat();
        self.diagnostics.push(SpecDiagnostic { path: self.path.clone(), message, help: help.into() });
    }

    /// Adds a diagnostic and returns `None` as the value that could not be parsed.
    pub fn reject<T>(&mut self, message: impl AsRef<str>, help: impl Into<String>) -> Option<T> {
        self.add(message, help);
        None
    }
}

/// Returns the help text for a `name` that is not in `known`.
pub fn suggest_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match find_similar_names(name, known.iter().copied()).first() {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None if known.is_empty() => "declare it in the spec, or remove it here".to_owned(),
        None => format!("use one of: {}", known.join(", ")),
    }
}

/// Formats `diagnostics` as one log line.
pub fn format_diagnostics(diagnostics: &[SpecDiagnostic]) -> String {
    let lines: Vec<_> = diagnostics
        .iter()
        .map(|diagnostic| format!("{}: {} ({})", diagnostic.path.join("."), diagnostic.message, diagnostic.help))
        .collect();
    lines.join("; ")
}
