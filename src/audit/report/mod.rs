//! `audit report`: one self-contained HTML page, with no script and no external resource.

mod page;
mod statistics;
mod timeline;
mod top_k;

use std::path::PathBuf;

use askama::Template;
use url::Url;

use self::page::Page;
use self::statistics::Statistics;
use super::verify::verify_and_visit;
use super::{Error, TimeRange};
use crate::crypto::Secret;

#[derive(clap::Args, Default)]
pub struct Options {
    /// Link each request to its trace in this Jaeger, such as http://localhost:16686
    #[arg(long, value_name = "URL", value_parser = parse_http_url)]
    pub jaeger: Option<Url>,
    #[command(flatten)]
    pub time_range: TimeRange,
}

#[derive(Debug, thiserror::Error)]
#[error("expected the URL of Jaeger's web interface, beginning with http:// or https://")]
struct InvalidJaegerUrl;

fn parse_http_url(text: &str) -> Result<Url, InvalidJaegerUrl> {
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(InvalidJaegerUrl),
    }
}

/// Verifies `logs` and collects their statistics in one pass, and returns the page.
pub fn render_report(
    logs: &[PathBuf],
    secrets: &[Secret],
    checkpoint_files: &[PathBuf],
    options: &Options,
) -> Result<String, Error> {
    let mut statistics = Statistics::default();
    let verification = verify_and_visit(logs, secrets, checkpoint_files, |entry, line| {
        if options.time_range.contains(entry.time) {
            statistics.add(entry, line);
        }
    })?;
    if verification.records == 0 {
        return Err(Error::NotALog(verification.files.join(", ")));
    }
    Ok(Page::new(&statistics, &verification, options.jaeger.as_ref()).render()?)
}
