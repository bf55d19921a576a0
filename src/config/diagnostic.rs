//! Errors and warnings about a file, each with its source location and a suggested fix.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use serde::Serialize;

use crate::scan::LogMasker;
use crate::types::escape_control_characters;

/// Only detects whether a line has sensitive data, so its digests are unused.
static MASKER: LazyLock<LogMasker> = LazyLock::new(|| LogMasker::new(|_| [0; 32]));

#[derive(Clone, Serialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub file: String,
    /// `line` and `column` are one-based.
    pub line: usize,
    pub column: usize,
    pub message: String,
    pub help: String,
    /// The number of characters to underline.
    #[serde(skip)]
    pub(super) width: usize,
    #[serde(skip)]
    pub(super) source: Arc<str>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    /// The setting is valid, but probably unintended.
    Warning,
}

#[derive(Clone, Default, Serialize)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostic {
    /// Returns the source line and the byte range to underline. Returns `None` for a line that may contain a secret.
    fn excerpt(&self) -> Option<(&str, Range<usize>)> {
        let line = self.source.lines().nth(self.line.checked_sub(1)?)?;
        if MASKER.mask_text(line) != line {
            return None;
        }
        let get_offset = |column| line.char_indices().nth(column).map_or(line.len(), |(offset, _)| offset);
        let start = self.column.saturating_sub(1);
        Some((line, get_offset(start)..get_offset(start + self.width.max(1))))
    }

    fn render(&self) -> String {
        let level = if self.severity == Severity::Error { Level::ERROR } else { Level::WARNING };
        let group = Group::with_title(level.primary_title(escape_control_characters(&self.message)));
        let group = match self.excerpt() {
            Some((line, span)) => {
                let snippet = Snippet::source(line).line_start(self.line).path(&self.file);
                group.element(snippet.annotation(AnnotationKind::Primary.span(span)))
            }
            None => group.element(Origin::path(&self.file).line(self.line).char_column(self.column)),
        };
        Renderer::styled().render(&[group.element(Level::HELP.message(escape_control_characters(&self.help)))])
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}:{}: {}; {}", self.file, self.line, self.column, self.message, self.help)
    }
}

impl fmt::Debug for Diagnostic {
    /// Omits `source`, which may contain secrets.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl Diagnostics {
    pub fn errors(&self) -> impl Iterator<Item = &Diagnostic> {
        self.0.iter().filter(|diagnostic| diagnostic.severity == Severity::Error)
    }

    /// Renders each diagnostic with its source line and ANSI colours. Write the result through `anstream`, which removes
    /// the colours unless the output is a terminal.
    pub fn render(&self) -> String {
        self.0.iter().map(|diagnostic| diagnostic.render() + "\n\n").collect()
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for diagnostic in &self.0 {
            writeln!(formatter, "{diagnostic}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Diagnostics {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl std::error::Error for Diagnostics {}
