//! Detects tables in text: delimiter-separated values, Markdown, aligned columns, HTML, tuples and plain lists.

use std::borrow::Cow;
use std::ops::{ControlFlow, Range};

use fearless_simd::{Level, Simd, dispatch};

use super::line::{find_last_prose_line, is_empty_row, is_header, is_list_item};
use super::row::{Delimiter, MAX_COLUMNS, PlainRows, find_plain_cell, next_line};
use super::table_markup::normalize_table_markup;
use crate::scan::detectors::{slice_from, slice_range};

/// The number of bytes before a number that are searched for prose, above which no line needs to be read.
const LOOK_BACK: usize = 2048;

/// The location of a number in a table.
pub struct Cell {
    pub column: usize,
    pub span: Range<usize>,
    /// Whether the row has two cells, which may be a name and its value.
    pub is_in_pair: bool,
    /// Whether the column may hold different kinds of value, as a plain list or a table of pairs does.
    pub is_mixed: bool,
    /// Whether the cell starts a row below another, so that the preceding words are data and not a label.
    pub follows_row: bool,
}

pub struct Table {
    delimiter: Delimiter,
    /// The spans of the header cells, or nothing if the table has no header.
    header: Vec<Range<usize>>,
    width: usize,
    rows: Range<usize>,
    is_one_line: bool,
    /// Whether the first row starts with a digit.
    is_numbered: bool,
}

impl Table {
    fn from_first_line(
        text: &[u8],
        line: Range<usize>,
        mut delimiter: Delimiter,
        cells: &mut Vec<Range<usize>>,
    ) -> Self {
        cells.clear();
        if delimiter != Delimiter::None {
            delimiter.split_line(text, line.start, cells);
        }
        if !(2..=MAX_COLUMNS).contains(&cells.len()) {
            delimiter = Delimiter::None;
            cells.clear();
            cells.push(line.clone());
        }
        let (header, first_row) =
            if is_header(text, cells) { (cells.clone(), line.end) } else { (Vec::new(), line.start) };
        // The rows start at the header's line break, which may be two bytes long.
        let opening = || slice_from(text, first_row).iter().take(6).find(|byte| byte.is_ascii_alphanumeric());
        let is_numbered = cells.len() > 1 && opening().is_some_and(u8::is_ascii_digit);
        Self { delimiter, header, width: cells.len(), rows: first_row..line.end, is_one_line: true, is_numbered }
    }

    /// Returns whether `line`, which was split into `cells`, is a row of this table.
    #[inline]
    fn accepts_row(&self, text: &[u8], line: Range<usize>, cells: &mut Vec<Range<usize>>) -> bool {
        match self.delimiter {
            Delimiter::None => is_list_item(text, line),
            // The index column of a data frame has no header.
            Delimiter::Spaces if cells.len() == self.width + 1 => {
                cells.remove(0);
                true
            }
            Delimiter::Byte(b',') if cells.len() > self.width => {
                join_quoted(slice_range(text, line), cells);
                cells.len() == self.width
            }
            _ => cells.len() == self.width,
        }
    }

    /// Returns whether the first row precedes `row` and starts with a digit, which wrapped prose seldom does.
    #[inline]
    fn has_numbered_row_before(&self, row: usize) -> bool {
        self.is_numbered && row > self.rows.start + 2
    }

    /// Calls `visit` with the cells of each row, until it returns `Break`.
    pub fn for_each_row(&self, text: &[u8], mut visit: impl FnMut(&[Range<usize>]) -> ControlFlow<()>) {
        let (mut start, mut cells) = (self.rows.start, Vec::new());
        while start < self.rows.end {
            let line = self.delimiter.split_line(text, start, &mut cells);
            start = line.end + 1;
            if self.accepts_row(text, line, &mut cells) && visit(&cells).is_break() {
                return;
            }
        }
    }
}

/// Joins the `cells` of `line` that were split inside single quotes, as SQL and Python write them.
#[inline(never)]
fn join_quoted(line: &[u8], cells: &mut Vec<Range<usize>>) {
    let start = cells.first().map_or(0, |cell| cell.start);
    let raw = |cell: &Range<usize>| slice_range(line, cell.start - start..cell.end - start);
    let has_odd_quotes = |cell: &[u8]| cell.iter().filter(|byte| **byte == b'\'').count() % 2 == 1;
    let opens = |cell: &[u8]| cell.iter().find(|byte| !b" ([".contains(byte)) == Some(&b'\'') && has_odd_quotes(cell);
    let mut is_open = cells.first().is_some_and(|cell| opens(raw(cell)));
    cells.dedup_by(|cell, previous| {
        let is_inside = is_open;
        is_open = if is_inside { !has_odd_quotes(raw(cell)) } else { opens(raw(cell)) };
        if is_inside {
            previous.end = cell.end;
        }
        is_inside
    });
}

/// Finds the tables of one text in a single forward pass.
pub struct TableReader<'a> {
    layout: Cow<'a, [u8]>,
    current: Option<Table>,
    ended: Option<Table>,
    /// The offset of the next line to read.
    unread: usize,
    /// The delimiter of the lines that were read last, if they are plain rows. Otherwise `cells` holds the last row.
    plain: Option<u8>,
    cells: Vec<Range<usize>>,
    follows_blank: bool,
    /// The offset up to which the text has been searched for prose.
    searched_to: usize,
    /// The end of the last prose that was found. A number before it has no cell.
    prose_end: usize,
}

impl<'a> TableReader<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self {
            layout: normalize_table_markup(text),
            current: None,
            ended: None,
            unread: 0,
            plain: None,
            cells: Vec::new(),
            follows_blank: false,
            searched_to: 0,
            prose_end: 0,
        }
    }

    /// Returns the text with normalized table markup, to which the spans of headers and cells refer.
    pub fn layout(&self) -> &[u8] {
        &self.layout
    }

    /// Reads up to the line that contains `position`. Returns false if a table ends first; see [`TableReader::ended`].
    ///
    /// Unless `is_needed` requires the whole current table, lines that cannot affect that line may be skipped.
    #[inline(always)]
    pub fn read_to(&mut self, position: usize, is_needed: bool) -> bool {
        position < self.unread.max(self.prose_end) || self.read_more_lines(position, is_needed)
    }

    #[inline(never)]
    fn read_more_lines(&mut self, position: usize, is_needed: bool) -> bool {
        while self.unread <= position {
            if self.read_plain_rows() {
                continue;
            }
            let is_in_progress = self.current.as_ref().is_some_and(|table| is_needed || !table.is_one_line);
            if !is_in_progress && self.searched_to < position && self.skip_prose(position) {
                return false;
            }
            if position < self.prose_end {
                return true;
            }
            if self.unread < self.prose_end {
                // The last line of prose may be the title of a list.
                let line = self.unread..self.prose_end;
                (self.unread, self.follows_blank) = (next_line(&self.layout, line.end), false);
                self.begin_table(line, Delimiter::None);
            } else if let Some(line) = self.read_row()
                && self.begin_table(line.clone(), Delimiter::from_line(&self.layout, line))
            {
                return false;
            }
        }
        true
    }

    /// Skips to the last prose line before `position`, since no table spans one. Returns whether that ends a table.
    #[inline(always)]
    fn skip_prose(&mut self, position: usize) -> bool {
        let (text, first) = (&*self.layout, self.unread.max(self.searched_to).max(position.saturating_sub(LOOK_BACK)));
        self.searched_to = position;
        if let Some(line) =
            dispatch!(Level::new(), simd => find_last_prose_line(simd, text, self.unread, first..position))
        {
            (self.unread, self.prose_end, self.searched_to) = (line.start, line.end, position.max(line.end));
            (self.ended, self.plain) = (self.current.take(), None);
            return self.ended.is_some();
        }
        false
    }

    pub fn ended(&self) -> Option<&Table> {
        self.ended.as_ref()
    }

    /// Reads to the end of the current table, so that its column statistics cover all rows.
    pub fn finish_table(&mut self) {
        if self.read_to(self.layout.len(), true) {
            self.ended = self.current.take();
        }
    }

    /// Returns the cell that contains `number` in the lines that were read last.
    #[inline(always)]
    pub fn find_cell(&self, simd: impl Simd, number: &Range<usize>) -> Option<Cell> {
        let (table, position) = (self.current.as_ref()?, number.start);
        let (row, column, span) = match self.plain {
            Some(delimiter) => find_plain_cell(simd, &self.layout, delimiter, number),
            None => {
                let column = self.cells.partition_point(|cell| cell.end <= position);
                (
                    self.cells.first()?.start,
                    column,
                    self.cells.get(column).filter(|cell| cell.start <= position)?.clone(),
                )
            }
        };
        let is_in_pair = column > 0 && table.width <= 2 + table.delimiter.borders();
        let opens_row = column == 0 || span.start == row + 1 && table.delimiter.borders() > 0;
        let follows_row = opens_row && table.has_numbered_row_before(row);
        Some(Cell { column, span, is_in_pair, is_mixed: is_in_pair || table.width == 1, follows_row })
    }

    pub fn has_header(&self) -> bool {
        self.current.as_ref().is_some_and(|table| !table.header.is_empty())
    }

    /// Returns the header of `column` in the current table.
    pub fn get_header(&self, column: usize) -> Option<&[u8]> {
        Some(slice_range(&self.layout, self.current.as_ref()?.header.get(column)?.clone()))
    }

    /// Reads the plain rows that continue the current table, and returns whether there were any.
    #[inline(always)]
    fn read_plain_rows(&mut self) -> bool {
        let text = &*self.layout;
        if let Some(table) = &mut self.current
            && let Delimiter::Byte(delimiter) = table.delimiter
            && !(self.follows_blank || table.rows.is_empty())
            && let rows = (PlainRows { delimiter, width: table.width, has_header: !table.header.is_empty() })
            && let Some(end) = dispatch!(Level::new(), simd => rows.find_end(simd, text, self.unread))
        {
            (table.rows.end, table.is_one_line) = (end, false);
            (self.unread, self.plain) = (next_line(text, end), Some(delimiter));
            return true;
        }
        false
    }

    /// Reads one line, and returns its span if it does not continue the current table.
    #[inline(never)]
    fn read_row(&mut self) -> Option<Range<usize>> {
        self.plain = None;
        let text = &*self.layout;
        let delimiter = self.current.as_ref().map_or(Delimiter::None, |table| table.delimiter);
        let line = delimiter.split_line(text, self.unread, &mut self.cells);
        let raw = slice_range(text, line.clone());
        self.unread = next_line(text, line.end);
        if is_empty_row(raw) {
            self.follows_blank |= !raw.contains(&b'-');
            self.cells.clear();
            return None;
        }
        let follows_blank = std::mem::take(&mut self.follows_blank);
        let Some(table) = &mut self.current else { return Some(line) };
        // After a title or a blank line, a line of names is the header of a new table.
        let may_be_header = follows_blank || table.rows.is_empty() || table.header.is_empty();
        if !table.accepts_row(text, line.clone(), &mut self.cells)
            || may_be_header && is_new_header(table, text, &self.cells)
        {
            return Some(line);
        }
        (table.rows.end, table.is_one_line) = (line.end, false);
        None
    }

    /// Starts a table at `line`, and returns whether that ends another.
    #[inline(always)]
    fn begin_table(&mut self, line: Range<usize>, delimiter: Delimiter) -> bool {
        self.ended = self.current.take();
        let table = self.current.insert(Table::from_first_line(&self.layout, line, delimiter, &mut self.cells));
        if !table.header.is_empty() {
            self.cells.clear();
        }
        self.ended.is_some()
    }
}

/// Returns whether `cells` are the header of a new table. A row whose number is missing also looks like a header, but
/// it has an empty cell or a short number.
fn is_new_header(table: &Table, text: &[u8], cells: &[Range<usize>]) -> bool {
    let names = |cells: &[Range<usize>]| {
        let is_name = |cell: &[u8]| cell.first().is_some_and(|byte| !byte.is_ascii_digit());
        cells.iter().filter(|cell| is_name(strip_cell_prefix(slice_range(text, (*cell).clone())))).count()
    };
    let is_full = || names(cells) + table.delimiter.borders() >= cells.len();
    is_header(text, cells) && (names(cells) > names(&table.header) || is_full() && !table.rows.is_empty())
}

/// Removes the quotes, bullets, brackets and list number before the value in `cell`.
pub fn strip_cell_prefix(cell: &[u8]) -> &[u8] {
    let list_number = cell.iter().take(3).take_while(|byte| byte.is_ascii_digit()).count();
    let cell = slice_from(cell, list_number).strip_prefix(b". ").unwrap_or(cell);
    slice_from(cell, cell.iter().take_while(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric()).count())
}
