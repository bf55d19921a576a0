//! `audit search`: finds records without verifying them.

mod chain_keys;
mod filter;
mod listing;
mod value;

use std::io::Write;
use std::path::PathBuf;

pub use filter::Query;
use indicatif::HumanCount;

use self::chain_keys::ChainKeys;
use self::filter::Filter;
use super::duplicates::SeenRecords;
use super::input::Input;
use super::{Error, format_count};
use crate::crypto::Secret;

#[derive(Clone, Copy)]
pub enum Format {
    /// The unchanged lines of the log.
    JsonLines,
    /// A summary of each record, for a terminal.
    Listing,
}

#[derive(Debug, Default)]
pub struct SearchResult {
    pub record_count: u64,
    pub match_count: u64,
    /// One warning for each file that has unreadable lines.
    pub warnings: Vec<String>,
}

impl SearchResult {
    pub fn summary(&self) -> String {
        format!("Found {} of {}.", HumanCount(self.match_count), format_count(self.record_count, "record"))
    }
}

/// Writes the records of `logs` that match `query` to `output`. `secrets` are needed to find masked values.
pub fn search_logs(
    logs: &[PathBuf],
    secrets: &[Secret],
    query: &Query,
    format: Format,
    output: &mut impl Write,
) -> Result<SearchResult, Error> {
    let mut searcher = Searcher {
        filter: Filter::new(query, secrets)?,
        chain_keys: if query.value.is_some() { Some(ChainKeys::new(secrets)) } else { None },
        format,
        seen_records: SeenRecords::default(),
        result: SearchResult::default(),
    };
    for path in logs {
        searcher.search_file(Input::open(path)?, output)?;
    }
    Ok(searcher.result)
}

struct Searcher<'a> {
    filter: Filter<'a>,
    /// Present only for a search by value, which needs the secret of every chain.
    chain_keys: Option<ChainKeys>,
    format: Format,
    seen_records: SeenRecords,
    result: SearchResult,
}

impl Searcher<'_> {
    fn search_file(&mut self, mut input: Input, output: &mut impl Write) -> Result<(), Error> {
        let mut has_records = false;
        let mut skipped_count = 0;
        let mut first_skipped_line = None;
        let mut buffer = Vec::new();
        while let Some(line) = input.next_line()? {
            let Some(entry) = line.parse_entry()? else {
                skipped_count += 1;
                first_skipped_line.get_or_insert(line.number);
                continue;
            };
            if self.chain_keys.as_ref().is_some_and(|keys| keys.lack_signing_key(&entry, line.text)) {
                return Err(Error::UnknownSecret(format!("{}:{}", line.file, line.number)));
            }
            has_records = true;
            if !self.seen_records.insert(&entry) {
                continue;
            }
            self.result.record_count += 1;
            if self.filter.matches_record(&entry, line.text) {
                self.result.match_count += 1;
                buffer.clear();
                match self.format {
                    Format::JsonLines => buffer.extend_from_slice(line.text),
                    Format::Listing => buffer.extend(listing::format_record(&entry, line.text).bytes()),
                }
                buffer.push(b'\n');
                input.suspend_progress(|| output.write_all(&buffer))?;
            }
        }
        self.seen_records.end_file();
        let Some(line_number) = first_skipped_line else { return Ok(()) };
        // An empty result would be misleading for a file in which no line could be parsed.
        if !has_records {
            return Err(Error::NotALog(input.name));
        }
        let lines = format_count(skipped_count, "unreadable line");
        let warning = format!("{}:{line_number}: skipped {lines}; run `callward audit verify` for details", input.name);
        self.result.warnings.push(warning);
        Ok(())
    }
}
