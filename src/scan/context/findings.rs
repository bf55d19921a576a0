//! Collects the findings of one text. A finding that no label confirms is dropped if its column is mostly benign.

use std::ops::{ControlFlow, Range};

use super::table::{Cell, Table};
use super::{ColumnStats, JsonContext, clause};
use crate::scan::Detector;
use crate::scan::detectors::{Candidate, SearchOptions, find_long_numbers, slice_from};
use crate::scan::hash::{self, BoundedMap};

/// The check that may still suppress a finding.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PendingCheck {
    None,
    /// The statistics of its column in the current table, and then those of its field.
    Column {
        index: u16,
        is_mixed: bool,
    },
    /// The statistics of the values with the same key, in `key: value` text or in the enclosing JSON.
    Field,
}

/// A column of the current table.
#[derive(Default)]
struct Column {
    /// The number of its values that look like findings.
    candidates: u32,
    /// The statistics, which are collected only for a column with a pending finding.
    stats: Option<Box<ColumnStats>>,
}

#[derive(Default)]
pub struct Findings {
    list: Vec<(Candidate, PendingCheck)>,
    /// The index in `list` of the first finding that is pending until the current table ends.
    first_pending_index: Option<usize>,
    columns: Vec<Column>,
    /// Upper bounds on the values that statistics can count as personal: those with no known column, and all. Counting
    /// stops once the benign numbers exceed the bound.
    without_cell: u32,
    candidates: u32,
}

impl Findings {
    pub fn new(search: SearchOptions) -> Self {
        // Statistics also count the detectors that are turned off, which produce no candidates, so there is no bound.
        let uncounted =
            if Detector::DEFAULT.iter().all(|kind| search.detectors.contains(*kind)) { 0 } else { u32::MAX / 2 };
        Self { without_cell: uncounted, candidates: uncounted, ..Self::default() }
    }

    /// Counts `candidate` towards the upper bounds, whether or not it becomes a finding.
    #[inline(always)]
    pub fn count_candidate(&mut self, candidate: &Candidate, cell: Option<&Cell>) {
        if !ColumnStats::looks_personal(candidate) {
            return;
        }
        self.candidates += 1;
        let Some(cell) = cell else {
            self.without_cell += 1;
            return;
        };
        if self.columns.len() <= cell.column {
            self.columns.resize_with(cell.column + 1, Column::default);
        }
        if let Some(column) = self.columns.get_mut(cell.column) {
            column.candidates += 1;
        }
    }

    pub fn add(&mut self, finding: &Candidate) {
        self.list.push((finding.clone(), PendingCheck::None));
    }

    /// Adds `finding` subject to column statistics. `exclusive_cell` is its cell, if that contains nothing else.
    pub fn add_pending(&mut self, finding: &Candidate, exclusive_cell: Option<&Cell>) {
        let mut pending_check = PendingCheck::Field;
        if let Some(cell) = exclusive_cell
            && let Ok(index) = u16::try_from(cell.column)
        {
            pending_check = PendingCheck::Column { index, is_mixed: cell.is_mixed };
            self.first_pending_index.get_or_insert(self.list.len());
        }
        self.list.push((finding.clone(), pending_check));
    }

    #[inline]
    pub fn has_pending_columns(&self) -> bool {
        self.first_pending_index.is_some()
    }

    /// Drops the pending findings in mostly benign columns of `table`, which has ended. `layout` is the table's text.
    #[inline]
    pub fn end_table(&mut self, table: Option<&Table>, layout: &[u8]) {
        if let (Some(first), Some(table)) = (self.first_pending_index.take(), table) {
            self.collect_column_stats(first, table, layout);
            let is_in_benign_column = |(finding, pending_check): &mut (Candidate, PendingCheck)| {
                let PendingCheck::Column { index, is_mixed } = *pending_check else { return false };
                let stats = self.columns.get(usize::from(index)).and_then(|column| column.stats.as_ref());
                stats.is_some_and(|stats| stats.is_mostly_benign(finding.span.len(), is_mixed))
            };
            self.list.extract_if(first.., is_in_benign_column).for_each(drop);
        }
        self.columns.clear();
    }

    #[inline(never)]
    fn collect_column_stats(&mut self, first: usize, table: &Table, layout: &[u8]) {
        for (_, pending_check) in self.list.iter().skip(first) {
            if let PendingCheck::Column { index, .. } = pending_check
                && let Some(column) = self.columns.get_mut(usize::from(*index))
            {
                column.stats.get_or_insert_default();
            }
        }
        let mut scratch = Vec::new();
        table.for_each_row(layout, |cells| {
            let mut is_decided = true;
            for (column, cell) in self.columns.iter_mut().zip(cells) {
                if let Some(stats) = &mut column.stats {
                    stats.add_cell(layout, cell.clone(), &mut scratch);
                    is_decided &= stats.invalid_count() > (column.candidates + self.without_cell).max(1);
                }
            }
            if is_decided { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
    }

    /// Returns the findings whose field is not mostly benign, sorted and without overlaps.
    pub fn into_confirmed(self, text: &[u8], json_context: &dyn JsonContext) -> Vec<Candidate> {
        let fields = self.collect_field_stats(text);
        let is_in_benign_column = |span: &Range<usize>| match clause::find_field_name(text, span.start) {
            Some(name) => fields.get(name).is_some_and(|stats| stats.is_mostly_benign(span.len(), is_mixed(name))),
            None => text.len() <= span.len() + 4 && json_context.is_mostly_benign(span.len()),
        };
        let mut found_to = 0;
        let kept = self.list.into_iter().filter(|(Candidate { span, .. }, pending_check)| {
            let is_kept =
                span.start >= found_to && (*pending_check == PendingCheck::None || !is_in_benign_column(span));
            found_to = if is_kept { span.end } else { found_to };
            is_kept
        });
        kept.map(|(finding, _)| finding).collect()
    }

    /// Returns the statistics of each key in `text` that has a pending finding.
    fn collect_field_stats<'a>(&self, text: &'a [u8]) -> BoundedMap<&'a [u8], ColumnStats> {
        let (mut stats_by_column, mut scratch) = (BoundedMap::<_, ColumnStats>::default(), Vec::new());
        for (finding, _) in self.list.iter().filter(|(_, pending_check)| *pending_check != PendingCheck::None) {
            if let Some(name) = clause::find_field_name(text, finding.span.start) {
                hash::get_or_insert(&mut stats_by_column, name);
            }
        }
        let (mut undecided, mut numbers) = (stats_by_column.len(), find_long_numbers(text));
        while undecided > 0
            && let Some(start) = numbers.next()
        {
            if let Some(name) = clause::find_field_name(text, start)
                && let Some(stats) = stats_by_column.get_mut(name)
            {
                let is_decided =
                    |stats: &ColumnStats| stats.invalid_count() > self.candidates.max(1) && !is_mixed(name);
                if !is_decided(stats) {
                    stats.add(slice_from(text, start), &mut scratch);
                    undecided -= usize::from(is_decided(stats));
                }
            }
        }
        stats_by_column
    }
}

fn is_mixed(field: &[u8]) -> bool {
    field == b"value"
}
