//! The errors of the `audit` commands.

use std::io;

use crate::audit::chain::FORMAT_VERSION;

/// The reason why a command failed. A modified log is not an error: it is reported in the `Verification`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {file}: {cause}")]
    Read { file: String, cause: io::Error },
    #[error("cannot write the output: {0}")]
    Write(#[from] io::Error),
    #[error("cannot encode the result as JSON: {0}")]
    Json(#[from] serde_json::Error),
    #[error("cannot render the report: {0}")]
    Template(#[from] askama::Error),
    #[error("invalid progress bar template: {0}")]
    ProgressBar(#[from] indicatif::style::TemplateError),
    #[error("the configuration has no `audit.path`: name a log file, or pipe one to standard input")]
    NoLog,
    #[error(
        "{location}: this record is in format {version}, and this callward reads format {FORMAT_VERSION}. \
         Use the release that wrote it; if there is none, the line was edited"
    )]
    NewerFormat { location: String, version: u64 },
    #[error(
        "{0} contains no audit records. They must be as callward wrote them: UTF-8, one per line, not reformatted. \
         Pass a compressed log as <(zcat FILE)"
    )]
    NotALog(String),
    #[error(
        "{0} contains no checkpoints. They are the lines of callward's standard error that begin with {{\"chain\"; \
         remove any prefix that a log collector added"
    )]
    NoCheckpoints(String),
    #[error(
        "{0}: cannot search for a value from this record on: the record was edited, or its secret is neither \
         `secret_file` nor one of `previous_secret_files`"
    )]
    UnknownSecret(String),
    #[error("--value is empty")]
    EmptyValue,
    #[error("--value is too long to search for ({byte_count} bytes); pass a shorter part of it")]
    ValueTooLong { byte_count: usize },
}
