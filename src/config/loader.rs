//! Parses YAML files, and collects their diagnostics, dependencies and secrets.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use serde_saphyr::{Options, Spanned, UserMessageFormatter};

use super::diagnostic::{Diagnostic, Diagnostics, Severity};
use super::yaml::{SourceFile, SpannedYaml, Yaml};
use super::{Field, Table, confusables};
use crate::file_watch::{Fingerprint, ReadError, read_text_file};
use crate::own_secrets::OwnSecretSource;

const SYNTAX_HELP: &str =
    "indent with spaces, write each key once, and put quotes around a value with `: `, `#`, `*`, `!` or `{`";

/// The state of one load of a file and of the files that it references.
#[derive(Default)]
pub struct Loader {
    pub(super) diagnostics: RefCell<Vec<Diagnostic>>,
    /// The version of each file, taken before the file was read.
    fingerprint: RefCell<Fingerprint>,
    /// The same files in order of reference, including duplicates.
    pub(super) dependencies: RefCell<Vec<PathBuf>>,
    pub(super) secrets: RefCell<Vec<OwnSecretSource>>,
}

/// An error that has no location in the file, so it is reported where the file is referenced.
#[derive(Debug, thiserror::Error)]
pub(super) enum SourceError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("{} is empty", .0.display())]
    Empty(PathBuf),
}

impl Loader {
    /// Calls `read` on the top-level mapping of the file at `path`. Fails if any error has been reported.
    pub fn read<T>(&self, path: &Path, read: impl FnOnce(&Table<'_>) -> Option<T>) -> Result<T, Diagnostics> {
        let value = match self.parse_file(path, read) {
            Ok(value) => value,
            Err(error) => {
                let help = if path.is_file() {
                    "check the file's contents and permissions"
                } else {
                    "check the path; `-c FILE` selects the configuration, and `callward init` writes one"
                };
                SourceFile::new(self, path, "").add_diagnostic(Severity::Error, None, error.to_string(), help);
                None
            }
        };
        let diagnostics = self.diagnostics();
        let has_errors = diagnostics.errors().next().is_some();
        match value {
            Some(value) if !has_errors => Ok(value),
            _ => Err(diagnostics),
        }
    }

    /// Parses the file at `path`, and calls `read` on its top-level mapping. `Ok(None)` follows a reported error.
    pub(super) fn parse_file<T>(
        &self,
        path: &Path,
        read: impl FnOnce(&Table<'_>) -> Option<T>,
    ) -> Result<Option<T>, SourceError> {
        self.add_dependency(path);
        let file = SourceFile::new(self, path, &read_text_file(path)?);
        let mut options = Options::default();
        options.strict_booleans = true;
        options.reject_unsupported_tags = true;
        options.leading_zero_numbers_as_strings = true;
        match serde_saphyr::from_str_with_options::<SpannedYaml>(&file.text, options) {
            Ok(Spanned { value: Yaml::Null, .. }) => Err(SourceError::Empty(path.to_owned())),
            Ok(root) => Ok(Field::from_root(&file, &root).read_table().and_then(|root| read(&root))),
            Err(error) => {
                report_syntax_error(&file, &error);
                Ok(None)
            }
        }
    }

    /// Registers `path`, so that a change to it triggers a reload. Call this before reading the file.
    pub(super) fn add_dependency(&self, path: &Path) {
        self.fingerprint.borrow_mut().add(path.to_owned());
        self.dependencies.borrow_mut().push(path.to_owned());
    }

    pub(super) fn add_secret(&self, source: OwnSecretSource) {
        self.secrets.borrow_mut().push(source);
    }

    /// Returns the errors and warnings so far, sorted by location and without duplicates.
    pub fn diagnostics(&self) -> Diagnostics {
        let mut diagnostics = self.diagnostics.borrow().clone();
        let get_key = |entry: &Diagnostic| (entry.file.clone(), entry.line, entry.column, entry.message.clone());
        diagnostics.sort_by_cached_key(get_key);
        diagnostics.dedup_by_key(|entry| get_key(entry));
        Diagnostics(diagnostics)
    }

    pub fn into_fingerprint(self) -> Fingerprint {
        self.fingerprint.into_inner()
    }
}

fn report_syntax_error(file: &SourceFile<'_>, error: &serde_saphyr::Error) {
    let cause = error.without_snippet().render_with_formatter(&UserMessageFormatter);
    let mut help = SYNTAX_HELP.to_owned();
    if let Some(location) = error.location()
        && let Some(replacement) = confusables::suggest_replacement_near(&file.text, location.line() as usize)
    {
        help = replacement;
    }
    file.add_diagnostic(Severity::Error, error.location(), format!("invalid YAML: {cause}"), help);
}
