//! The options of `audit search`, and the filter that applies them to a record.

use super::value::ValueFinder;
use crate::audit::create_log_masker;
use crate::audit::entry::Entry;
use crate::audit::{Error, TimeRange};
use crate::crypto::Secret;
use crate::scan::LogMasker;

/// A record must meet every condition that is given.
#[derive(clap::Args, Default)]
pub struct Query {
    /// The request ID from a response or a trace, with or without dashes
    #[arg(long, value_name = "ID", value_parser = parse_request_id)]
    pub request_id: Option<String>,
    /// The user name from the token
    #[arg(long)]
    pub user: Option<String>,
    /// The tool or prompt by its name, or the resource by its URI
    #[arg(long, value_name = "NAME")]
    pub tool: Option<String>,
    /// The server, by its name in the configuration
    #[arg(long, value_name = "NAME")]
    pub server: Option<String>,
    /// The decision on the request; may be repeated
    #[arg(long, value_parser = ["allowed", "masked", "blocked", "failed"], value_delimiter = ',')]
    pub decision: Vec<String>,
    /// Only requests that `monitor` allowed and enforcement would block
    #[arg(long)]
    pub would_block: bool,
    /// A value in the request, such as a customer's ID number, whether it was logged masked or as plain text
    #[arg(long)]
    pub value: Option<String>,
    #[command(flatten)]
    pub time_range: TimeRange,
}

#[derive(Debug, thiserror::Error)]
#[error("expected 32 hexadecimal digits, with or without dashes")]
struct InvalidRequestId;

fn parse_request_id(text: &str) -> Result<String, InvalidRequestId> {
    let id = text.trim().replace('-', "").to_ascii_lowercase();
    if id.len() != 32 || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(InvalidRequestId);
    }
    Ok(id)
}

pub struct Filter<'a> {
    query: &'a Query,
    user: Option<NameMatcher>,
    tool: Option<NameMatcher>,
    value: Option<ValueFinder>,
}

/// Matches a name in each form in which it may have been logged.
struct NameMatcher {
    /// The name itself, and the name as the built-in detectors mask it under each secret.
    forms: Vec<String>,
    /// The digest of the whole name under each secret, which ends a name that a policy's pattern has masked.
    digests: Vec<String>,
}

impl NameMatcher {
    fn new(name: &str, maskers: &[LogMasker]) -> Self {
        let mut matcher = Self { forms: vec![name.to_owned()], digests: Vec::new() };
        for masker in maskers {
            matcher.forms.push(masker.mask_text(name).into_owned());
            if let Some(digest) = masker.get_search_tags(name).pop() {
                matcher.digests.push(digest);
            }
        }
        matcher
    }

    fn matches_form(&self, logged_name: &str) -> bool {
        self.forms.iter().any(|form| form == logged_name)
    }

    fn matches_form_or_digest(&self, logged_name: &str) -> bool {
        self.matches_form(logged_name) || self.digests.iter().any(|digest| logged_name.ends_with(digest))
    }
}

impl<'a> Filter<'a> {
    pub fn new(query: &'a Query, secrets: &[Secret]) -> Result<Self, Error> {
        let maskers: Vec<_> = secrets.iter().map(create_log_masker).collect();
        Ok(Self {
            query,
            user: query.user.as_deref().map(|name| NameMatcher::new(name, &maskers)),
            tool: query.tool.as_deref().map(|name| NameMatcher::new(name, &maskers)),
            value: query.value.as_deref().map(|value| ValueFinder::new(value, &maskers)).transpose()?,
        })
    }

    /// Returns whether `entry`, which was parsed from `line`, meets every condition of the query.
    pub fn matches_record(&self, entry: &Entry<'_>, line: &[u8]) -> bool {
        let Query { request_id, server, decision, would_block, time_range, .. } = self.query;
        time_range.contains(entry.time)
            && request_id.as_ref().is_none_or(|id| id == entry.request_id)
            && server.as_ref().is_none_or(|server| *server == entry.server)
            && (decision.is_empty() || decision.iter().any(|decision| decision == entry.decision))
            && !(*would_block && entry.would_block.is_empty())
            && self.user.as_ref().is_none_or(|user| user.matches_form(&entry.user))
            && self.tool.as_ref().is_none_or(|tool| tool.matches_form_or_digest(entry.subject()))
            && self.value.as_ref().is_none_or(|value| value.matches_line(line))
    }
}
