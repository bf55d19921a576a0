//! Classifies the candidates of one text, in order, by their labels and columns.

use std::cell::OnceCell;
use std::ops::Range;

use fearless_simd::{Level, Simd, dispatch};

use super::adjacent_labels::AdjacentLabels;
use super::findings::Findings;
use super::table::{Cell, TableReader};
use super::{JsonContext, Label, LabelCache, Verdict, clause};
use crate::scan::detectors::{Candidate, CandidateScanner, Confidence, slice_range};

/// Returns the candidates of `candidate_scanner` that are findings, sorted and without overlaps.
pub fn classify_candidates(
    text: &[u8],
    candidate_scanner: &mut CandidateScanner<'_>,
    label_cache: &LabelCache<'_>,
    json_context: &dyn JsonContext,
) -> Vec<Candidate> {
    let mut classifier = Classifier {
        text,
        label_cache,
        json_context,
        adjacent: AdjacentLabels::new(text, label_cache),
        key: OnceCell::new(),
        tables: None,
        headers: Vec::new(),
        findings: Findings::new(candidate_scanner.search),
    };
    dispatch!(Level::new(), simd => candidate_scanner.for_each_number(#[inline(always)] |candidate| classifier.classify_candidate(simd, candidate)));
    if classifier.findings.has_pending_columns()
        && let Some(tables) = &mut classifier.tables
    {
        tables.finish_table();
        classifier.findings.end_table(tables.ended(), tables.layout());
    }
    classifier.findings.into_confirmed(text, json_context)
}

struct Classifier<'a> {
    text: &'a [u8],
    label_cache: &'a LabelCache<'a>,
    json_context: &'a dyn JsonContext,
    adjacent: AdjacentLabels<'a>,
    /// The label of the JSON key that the text is stored under.
    key: OnceCell<Label>,
    tables: Option<TableReader<'a>>,
    /// The header labels of the current table that have been computed, by column index.
    headers: Vec<Option<Label>>,
    findings: Findings,
}

impl Classifier<'_> {
    /// Classifies `candidate` by its labels. If they are inconclusive, its column decides when the table ends.
    #[inline(always)]
    fn classify_candidate(&mut self, simd: impl Simd, candidate: &Candidate) {
        if candidate.confidence == Confidence::Certain && self.label_cache.trust.ignored.is_empty() {
            self.findings.count_candidate(candidate, None);
            return self.findings.add(candidate);
        }
        let span = &candidate.span;
        self.read_tables_to(span.start);
        // Only a label can confirm this candidate, and a table without a header provides none.
        if candidate.confidence == Confidence::IfLabelled
            && !self.tables.as_ref().is_some_and(TableReader::has_header)
            && self.adjacent.get_verdict(simd, candidate, false) != Verdict::Finding
            && self.get_key_label().get_verdict(candidate, false) != Verdict::Finding
        {
            return self.findings.count_candidate(candidate, None);
        }
        let cell = if let Some(tables) = &self.tables { tables.find_cell(simd, span) } else { None };
        self.findings.count_candidate(candidate, cell.as_ref());
        let header = cell.as_ref().and_then(|cell| self.get_header_label(cell.column));
        let fills = cell.as_ref().is_some_and(|cell| self.fills_cell(cell, span));
        let exclusive_cell = match &cell {
            Some(cell) if fills || clause::is_bare(simd, self.layout(), &cell.span, span) => Some(cell),
            _ => None,
        };
        // Most numbers in a table fill their cell, so there are no adjacent words to read.
        let is_isolated = cell
            .as_ref()
            .zip(header)
            .is_some_and(|(cell, header)| fills && (header.is_specific || cell.follows_row) && !cell.is_in_pair);
        let verdict = match header {
            _ if !is_isolated => self.classify_by_labels(simd, candidate, exclusive_cell, fills, header),
            Some(header) if header.is_specific => header.get_verdict(candidate, true),
            _ => self.classify_by_key(simd, candidate),
        };
        match (verdict, candidate.confidence) {
            (Verdict::Suppressed, _) | (Verdict::Inconclusive, Confidence::IfLabelled) => {}
            (Verdict::Finding, _) | (Verdict::Inconclusive, Confidence::Certain) => self.findings.add(candidate),
            (Verdict::Inconclusive, Confidence::Likely) => self.findings.add_pending(candidate, exclusive_cell),
        }
    }

    /// Reads tables up to `position`, and resolves the pending findings of each that ends. A short line has no table.
    #[inline(always)]
    fn read_tables_to(&mut self, position: usize) {
        if self.tables.is_none() && (self.text.len() >= 24 || self.text.contains(&b'\n')) {
            self.tables = Some(TableReader::new(self.text));
        }
        while let Some(tables) = &mut self.tables
            && !tables.read_to(position, self.findings.has_pending_columns())
        {
            self.findings.end_table(tables.ended(), tables.layout());
            self.headers.clear();
        }
    }

    #[inline(always)]
    fn get_header_label(&mut self, column: usize) -> Option<Label> {
        if let Some(known @ Some(_)) = self.headers.get(column) {
            return *known;
        }
        let label = self.label_cache.get_name_label(self.tables.as_ref()?.get_header(column)?);
        self.headers.resize(self.headers.len().max(column + 1), None);
        *self.headers.get_mut(column)? = Some(label);
        Some(label)
    }

    fn layout(&self) -> &[u8] {
        self.tables.as_ref().map_or(self.text, TableReader::layout)
    }

    /// Returns whether `cell` contains only `number`, padding and quotes.
    #[inline(always)]
    fn fills_cell(&self, cell: &Cell, number: &Range<usize>) -> bool {
        let is_padding = |byte: &u8| matches!(byte, b' ' | b'"' | b'\'');
        cell.span == *number
            || slice_range(self.layout(), cell.span.start..number.start).iter().rev().all(is_padding)
                && slice_range(self.layout(), number.end..cell.span.end).iter().all(is_padding)
    }

    /// Returns the verdict of the nearest conclusive label: the adjacent words, then `header`, then the JSON key.
    #[inline(always)]
    fn classify_by_labels(
        &mut self,
        simd: impl Simd,
        candidate: &Candidate,
        exclusive_cell: Option<&Cell>,
        fills: bool,
        header: Option<Label>,
    ) -> Verdict {
        let is_under_header = exclusive_cell.is_some() && header.is_some_and(|header| header.is_specific);
        // The cell to the left is data and not a label, unless the rows are name-value pairs.
        let data_cell = exclusive_cell.filter(|cell| {
            !cell.is_in_pair && (fills || !clause::has_letters(self.layout(), &cell.span, &candidate.span))
        });
        let may_suppress = data_cell.is_none_or(|cell| cell.column == 0 && !cell.follows_row);
        let adjacent = if is_under_header && data_cell.is_some() {
            Verdict::Inconclusive
        } else {
            self.adjacent.get_verdict(simd, candidate, may_suppress)
        };
        let above = match header {
            Some(header) => header.get_verdict(candidate, exclusive_cell.is_some()),
            None => Verdict::Inconclusive,
        };
        if is_under_header {
            // If the adjacent words and the header disagree, the candidate is a finding.
            return if above == Verdict::Finding { above } else { adjacent.or(above) };
        }
        match adjacent.or(above) {
            Verdict::Inconclusive => self.classify_by_key(simd, candidate),
            verdict => verdict,
        }
    }

    #[inline]
    fn get_key_label(&self) -> &Label {
        self.key.get_or_init(|| self.json_context.label())
    }

    /// Classifies `candidate` by the JSON key, which confirms any number but suppresses none inside a sentence.
    #[inline(always)]
    fn classify_by_key(&self, simd: impl Simd, candidate: &Candidate) -> Verdict {
        let key = self.get_key_label();
        let verdict = key.get_verdict(candidate, true);
        let is_suppression = verdict == Verdict::Suppressed && !key.is_ignored;
        if is_suppression && !clause::is_bare(simd, self.text, &(0..self.text.len()), &candidate.span) {
            Verdict::Inconclusive
        } else {
            verdict
        }
    }
}
