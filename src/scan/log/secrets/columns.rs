//! Finds rows whose secrets are named only by a column: in an SQL `INSERT`, or in a table with a header line.

use std::ops::Range;

use regex::bytes::Regex;

use super::value::{ValueSyntax, find_value};
use crate::scan::detectors::patterns::compile_ascii_regex;
use crate::scan::detectors::slice_from;

/// The delimiters of CSV, TSV and Markdown tables.
const DELIMITERS: [u8; 4] = *b",\t;|";
/// A longer cell is prose, not the name of a column.
const MAX_COLUMN_NAME_WORDS: usize = 4;

#[derive(Clone)]
pub struct ColumnMatcher {
    /// `(name, password) VALUES`, with the column names as the first capture group.
    column_list: Regex,
    secret_name: Regex,
}

impl ColumnMatcher {
    pub fn new(secret_name: Regex) -> Option<Self> {
        let column_list = compile_ascii_regex(r"\(([^()]*)\)\s*(?i:values?|select|from\s+stdin)\b\s*")?;
        Some(Self { column_list, secret_name })
    }

    /// Returns the spans of all rows in `text` that have a secret column. The other columns are included.
    pub fn find_rows(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut spans = Vec::from_iter(self.find_table_rows(text));
        let mut offset = 0;
        while let Some(captures) = self.column_list.captures_at(text, offset) {
            offset = captures.get_match().end();
            if captures.get(1).is_some_and(|columns| self.secret_name.is_match(columns.as_bytes()))
                && let Some(rows) = find_value(text, offset, ValueSyntax::SqlRows)
            {
                offset = rows.end;
                spans.push(rows);
            }
        }
        spans
    }

    /// Returns the span of everything after the first header line, since a quoted cell may contain empty lines.
    fn find_table_rows(&self, text: &[u8]) -> Option<Range<usize>> {
        let mut previous_line: &[u8] = b"";
        let mut offset = 0;
        for line in text.split(|byte| matches!(byte, b'\n' | b'\r')) {
            if !line.trim_ascii().is_empty() {
                if self.is_secret_header(previous_line, line) {
                    return Some(offset..offset + slice_from(text, offset).trim_ascii_end().len());
                }
                previous_line = line;
            }
            offset += line.len() + 1;
        }
        None
    }

    /// Returns whether `header` has a cell that names a secret, and `row` has the same delimiter.
    fn is_secret_header(&self, header: &[u8], row: &[u8]) -> bool {
        for delimiter in DELIMITERS {
            if header.contains(&delimiter)
                && row.contains(&delimiter)
                && header.split(|byte| *byte == delimiter).any(|cell| self.is_secret_column(cell))
            {
                return true;
            }
        }
        false
    }

    fn is_secret_column(&self, cell: &[u8]) -> bool {
        let word_count = cell.trim_ascii().split(|byte| *byte == b' ').count();
        // An assignment has its own value, which `SecretMatcher` finds.
        let is_assignment = cell.contains(&b':') || cell.contains(&b'=');
        word_count <= MAX_COLUMN_NAME_WORDS && !is_assignment && self.secret_name.is_match(cell)
    }
}
