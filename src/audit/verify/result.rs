//! The result of a verification, as text and as JSON.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::audit::format_count;
use crate::types::escape_control_characters;

/// The maximum number of problems, and of notes, that are stored. Further ones are only counted.
const MAX_DIAGNOSTICS: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Location {
    /// The index of the file among the command's arguments.
    #[serde(skip)]
    pub file_index: usize,
    pub file: Arc<str>,
    pub line: u64,
}

#[derive(Debug, Serialize)]
pub struct Diagnostic {
    #[serde(flatten)]
    pub location: Location,
    pub message: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Verification {
    pub files: Vec<String>,
    pub records: u64,
    pub chains: u64,
    pub checkpoints: u64,
    pub problem_count: u64,
    /// The first `MAX_DIAGNOSTICS` problems, sorted by file and line.
    pub problems: Vec<Diagnostic>,
    pub note_count: u64,
    /// Conditions that do not indicate tampering, but limit what was verified.
    pub notes: Vec<Diagnostic>,
}

impl Location {
    pub fn new(file_index: usize, file: &str) -> Self {
        Self { file_index, file: file.into(), line: 0 }
    }
}

impl Verification {
    /// A log with no records is not intact, because every process writes at least a `start` record.
    pub fn is_intact(&self) -> bool {
        self.problem_count == 0 && self.records > 0
    }

    pub(super) fn add_problem(&mut self, location: &Location, message: impl AsRef<str>) {
        self.problem_count += 1;
        insert_diagnostic(&mut self.problems, location, message.as_ref());
    }

    pub(super) fn add_note(&mut self, location: &Location, message: impl AsRef<str>) {
        self.note_count += 1;
        insert_diagnostic(&mut self.notes, location, message.as_ref());
    }

    pub fn summary(&self) -> String {
        let totals = format!("{} in {}", format_count(self.records, "record"), format_count(self.chains, "chain"));
        if let Some(first) = self.problems.first() {
            let problems = format_count(self.problem_count, "problem");
            format!("NOT INTACT: {problems}, starting at {}. Read {totals}.", first.location)
        } else if self.records == 0 {
            "NOT INTACT: there are no records.".to_owned()
        } else if self.checkpoints == 0 {
            format!("Intact: {totals}. Without a checkpoint, a truncated or removed chain cannot be detected.")
        } else {
            format!("Intact: {totals}, matching {}.", format_count(self.checkpoints, "checkpoint"))
        }
    }

    /// Returns one line for each problem, and then one for each note.
    pub fn details(&self) -> Vec<String> {
        let mut lines = format_diagnostics("problem", &self.problems, self.problem_count);
        lines.extend(format_diagnostics("note", &self.notes, self.note_count));
        lines
    }

    pub fn to_json(&self) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Json<'a> {
            intact: bool,
            #[serde(flatten)]
            verification: &'a Verification,
        }
        serde_json::to_string(&Json { intact: self.is_intact(), verification: self })
    }
}

fn format_diagnostics(kind: &str, diagnostics: &[Diagnostic], total_count: u64) -> Vec<String> {
    let mut lines = Vec::new();
    for Diagnostic { location, message } in diagnostics {
        lines.push(format!("{location}: {kind}: {message}"));
    }
    let omitted_count = total_count - diagnostics.len() as u64;
    if omitted_count > 0 {
        lines.push(format!("and {}", format_count(omitted_count, &format!("more {kind}"))));
    }
    lines
}

/// Keeps `diagnostics` sorted by location, and limited to the first `MAX_DIAGNOSTICS`.
fn insert_diagnostic(diagnostics: &mut Vec<Diagnostic>, location: &Location, message: &str) {
    let position = diagnostics.partition_point(|diagnostic| diagnostic.location <= *location);
    if position < MAX_DIAGNOSTICS {
        // `message` may contain a chain ID from an edited line, so control characters are escaped.
        diagnostics
            .insert(position, Diagnostic { location: location.clone(), message: escape_control_characters(message) });
        diagnostics.truncate(MAX_DIAGNOSTICS);
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.line)
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in self.details() {
            writeln!(formatter, "{line}")?;
        }
        formatter.write_str(&self.summary())
    }
}
