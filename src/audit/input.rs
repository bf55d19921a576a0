//! Reads a file or standard input as numbered lines.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;

use indicatif::{ProgressBar, ProgressBarIter, ProgressFinish, ProgressStyle};

use super::Error;
use super::entry::{Entry, parse_version};
use crate::audit::chain::FORMAT_VERSION;
use crate::types::escape_control_characters;

/// The maximum line length, far above that of any record. It bounds the memory used for a file that is not a log.
const MAX_LINE_BYTES: u64 = 4 << 20;
const BUFFER_BYTES: usize = 256 << 10;

pub struct Input {
    pub name: String,
    reader: BufReader<ProgressBarIter<File>>,
    is_stdout_terminal: bool,
    text: Vec<u8>,
    number: u64,
}

/// A line that is not blank, without its line ending.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub file: &'a str,
    pub number: u64,
    pub text: &'a [u8],
    is_complete: bool,
}

impl Input {
    /// Opens `path`, or standard input if `path` is `-`.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let (name, file) = match path.to_str() {
            Some("-") => ("standard input".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
            _ => (escape_control_characters(&path.to_string_lossy()), File::open(path)),
        };
        let file = file.map_err(|cause| Error::Read { file: name.clone(), cause })?;
        let metadata = file.metadata().map_err(|cause| Error::Read { file: name.clone(), cause })?;
        let progress_bar = create_progress_bar(&name, &metadata)?;
        let reader = BufReader::with_capacity(BUFFER_BYTES, progress_bar.wrap_read(file));
        Ok(Self { name, reader, is_stdout_terminal: io::stdout().is_terminal(), text: Vec::new(), number: 0 })
    }

    pub fn next_line(&mut self) -> Result<Option<Line<'_>>, Error> {
        loop {
            let is_complete = self.read_line().map_err(|cause| Error::Read { file: self.name.clone(), cause })?;
            if self.text.is_empty() {
                return Ok(None);
            }
            self.number += 1;
            if !is_complete || !trim_line(&self.text).is_empty() {
                return Ok(Some(Line {
                    file: &self.name,
                    number: self.number,
                    text: trim_line(&self.text),
                    is_complete,
                }));
            }
        }
    }

    /// Reads the next line into `text`. Returns false if it was cut at `MAX_LINE_BYTES`.
    fn read_line(&mut self) -> io::Result<bool> {
        self.text.clear();
        let length = self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.text)?;
        let is_complete = (length as u64) < MAX_LINE_BYTES || self.text.ends_with(b"\n");
        if !is_complete {
            self.reader.skip_until(b'\n')?;
        }
        Ok(is_complete)
    }

    /// Runs `write_output` with the progress bar hidden, if standard output is a terminal and could overwrite it.
    pub fn suspend_progress<T>(&self, write_output: impl FnOnce() -> T) -> T {
        if self.is_stdout_terminal { self.reader.get_ref().progress.suspend(write_output) } else { write_output() }
    }
}

/// The bar is drawn on standard error only if that is a terminal, and is cleared when it is dropped.
fn create_progress_bar(name: &str, metadata: &Metadata) -> Result<ProgressBar, Error> {
    let (progress_bar, template) = if metadata.is_file() {
        (ProgressBar::new(metadata.len()), "{decimal_bytes:>10} {percent:>3}% {wide_msg}")
    } else {
        (ProgressBar::no_length(), "{decimal_bytes:>10} {wide_msg}")
    };
    let style = ProgressStyle::with_template(template)?;
    Ok(progress_bar.with_style(style).with_message(name.to_owned()).with_finish(ProgressFinish::AndClear))
}

/// Removes white space and a byte-order mark, which any line may have if the input is several concatenated files.
fn trim_line(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(line).trim_ascii()
}

impl<'a> Line<'a> {
    /// Returns `None` if the line is not a record, and an error if its format is newer than `FORMAT_VERSION`.
    pub fn parse_entry(&self) -> Result<Option<Entry<'a>>, Error> {
        match parse_version(self.text) {
            Some(FORMAT_VERSION) if self.is_complete => Ok(Entry::parse(self.text)),
            Some(version) if version > FORMAT_VERSION => {
                Err(Error::NewerFormat { location: format!("{}:{}", self.file, self.number), version })
            }
            _ => Ok(None),
        }
    }
}
