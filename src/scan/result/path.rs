//! Formats the paths of findings, such as `result.structuredContent.rows[3].card`, and matches `ignore_paths`.

use std::fmt;

use crate::protocol::json::quote_string;
use crate::scan::InvalidSetting;
use crate::scan::context::LabelTrust;
use crate::types::is_glob_match;

/// The members of a JSON-RPC message that hold its body.
const BODY_KEYS: [&str; 3] = ["result", "error", "params"];
/// The protocol keys whose value is defined by the tool, not by MCP.
const DATA_KEYS: [&str; 7] =
    ["structuredContent", "toolResult", "data", "_meta", "inputSchema", "outputSchema", "requestedSchema"];
/// The other protocol keys that hold all or most of a message.
const CONTAINER_KEYS: [&str; 7] = ["content", "contents", "messages", "message", "resource", "text", "blob"];

#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    /// In a pattern, `*` stands for any characters. In a finding it replaces a key that must not be shown.
    Key(String),
    /// `None` is `[*]`.
    Index(Option<usize>),
    /// `structuredContent` or `content[n].text`, where more follows: servers send the same data in both.
    Payload,
}

/// The location of a value in a message.
pub struct Path {
    segments: Vec<Segment>,
    /// The number of leading segments that belong to the protocol. The rest lead through the tool's data.
    envelope_length: usize,
}

impl Path {
    /// Creates a path. The first `message_length` of `segments` are in the message, and the rest in a string of it.
    pub fn new(segments: Vec<Segment>, message_length: usize) -> Self {
        let mut envelope_length = 0;
        if segments.first().is_some_and(|first| first.is_one_of(&BODY_KEYS)) {
            let data_key_index = segments.iter().take(message_length).position(|segment| segment.is_one_of(&DATA_KEYS));
            envelope_length = data_key_index.map_or(message_length, |index| index + 1);
        }
        Self { segments, envelope_length }
    }
}

/// An entry of `ignore_paths`.
#[derive(Clone, Debug)]
pub struct PathPattern(Vec<Segment>);

/// Returns whether the `ignore_paths` entry `source` is valid, but names no key other than those of the protocol.
pub fn names_only_envelope(source: &str) -> bool {
    let is_protocol_key = |segment: &Segment| {
        segment.is_one_of(&BODY_KEYS) || segment.is_one_of(&DATA_KEYS) || segment.is_one_of(&CONTAINER_KEYS)
    };
    PathPattern::parse(source)
        .is_ok_and(|pattern| pattern.0.iter().all(|segment| segment.name().is_none() || is_protocol_key(segment)))
}

impl PathPattern {
    pub fn parse(source: &str) -> Result<Self, InvalidSetting> {
        if source.starts_with('/') {
            return Err(InvalidSetting::PathIsJsonPointer);
        }
        let (mut segments, mut rest) = (Vec::new(), source.strip_prefix("$.").unwrap_or(source));
        while !rest.is_empty() {
            if let Some(inner) = rest.strip_prefix('[') {
                let (segment, remainder) = parse_bracketed_segment(inner).ok_or(InvalidSetting::PathBrackets)?;
                segments.push(segment);
                rest = remainder;
                continue;
            }
            if !segments.is_empty() {
                rest = rest.strip_prefix('.').ok_or(InvalidSetting::PathMissingDot)?;
            }
            let (key, remainder) = rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()));
            if key.is_empty() {
                return Err(InvalidSetting::PathEmptyKey);
            }
            segments.push(Segment::Key(key.to_owned()));
            rest = remainder;
        }
        let is_wildcard_key =
            |segment: &Segment| matches!(segment, Segment::Key(key) if key.trim_matches('*').is_empty());
        if segments.iter().all(is_wildcard_key) {
            return Err(InvalidSetting::PathMatchesEverything);
        }
        Ok(Self(segments))
    }

    /// Returns whether this pattern exempts the value at `path`. A key that `trust` rejects exempts nothing.
    pub fn covers_path(&self, path: &Path, trust: &LabelTrust<'_>) -> bool {
        let data_length = path.segments.len() - path.envelope_length;
        // The last named key identifies the field, so it is the one that must be in the data and trusted.
        let (pattern, segments) = (&self.0, &path.segments);
        if matches_data(pattern, segments, data_length)
            || matches_data(
                &merge_payload(pattern, pattern.len()),
                &merge_payload(segments, path.envelope_length),
                data_length,
            )
        {
            return pattern.iter().rev().find_map(Segment::name).is_some_and(|key| trust.accepts_key(key));
        }
        self.is_full_path(path)
    }

    /// Returns whether this pattern spells out all of `path`, as a path that was copied from an audit record does.
    fn is_full_path(&self, path: &Path) -> bool {
        // `result.content[*].text` would exempt the whole result, so a text needs its own index.
        let allows_any_index = !self.0.last().is_some_and(|last| last.is_one_of(&CONTAINER_KEYS));
        self.0.len() == path.segments.len()
            && self.0.iter().zip(&path.segments).enumerate().all(|(index, pair)| match pair {
                (Segment::Index(None), Segment::Index(_)) => allows_any_index && index < path.envelope_length,
                (expected, actual) => expected == actual,
            })
    }
}

/// Returns whether `pattern` matches consecutive `segments`, with its last named key in the last `data_length`.
fn matches_data(pattern: &[Segment], segments: &[Segment], data_length: usize) -> bool {
    let Some(key_index) = pattern.iter().rposition(|segment| segment.name().is_some()) else { return false };
    segments.windows(pattern.len()).enumerate().any(|(start, window)| {
        start + key_index + data_length >= segments.len()
            && pattern.iter().zip(window).all(|(expected, actual)| expected.matches_segment(actual))
    })
}

/// Replaces the first `structuredContent` or `content[n].text` that starts before `limit` with [`Segment::Payload`].
fn merge_payload(segments: &[Segment], limit: usize) -> Vec<Segment> {
    for index in 0..limit {
        let (head, tail) = segments.split_at(index);
        let data = match tail {
            [Segment::Key(key), data @ ..] if key == "structuredContent" => data,
            [Segment::Key(list), Segment::Index(_), Segment::Key(key), data @ ..]
                if list == "content" && key == "text" =>
            {
                data
            }
            _ => continue,
        };
        return [head, &[Segment::Payload], data].concat();
    }
    segments.to_vec()
}

/// Parses `inner`, which follows an opening bracket. Returns the segment and the text after the closing bracket.
fn parse_bracketed_segment(inner: &str) -> Option<(Segment, &str)> {
    if inner.starts_with('"') {
        let mut strings = serde_json::Deserializer::from_str(inner).into_iter::<String>();
        let key = strings.next()?.ok()?;
        return Some((Segment::Key(key), inner.get(strings.byte_offset()..)?.strip_prefix(']')?));
    }
    let (index, rest) = inner.split_once(']')?;
    Some((Segment::Index(if index == "*" { None } else { Some(index.parse().ok()?) }), rest))
}

impl Segment {
    /// Returns the key of this segment, unless it is an index or consists only of wildcards.
    fn name(&self) -> Option<&str> {
        match self {
            Self::Key(key) if key.is_empty() || key.contains(|character| character != '*') => Some(key),
            _ => None,
        }
    }

    fn is_one_of(&self, keys: &[&str]) -> bool {
        matches!(self, Self::Key(key) if keys.contains(&key.as_str()))
    }

    fn matches_segment(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Key(pattern), Self::Key(key)) => is_glob_match(pattern, key),
            (Self::Index(None), Self::Index(_)) => true,
            _ => self == other,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.segments.is_empty() {
            return out.write_str("$");
        }
        let is_plain = |key: &str| {
            !key.is_empty() && key.chars().all(|character| character.is_alphanumeric() || "_-*/@".contains(character))
        };
        self.segments.iter().enumerate().try_for_each(|(index, segment)| match segment {
            Segment::Key(key) if !is_plain(key) => write!(out, "[{}]", quote_string(key)),
            Segment::Key(key) => write!(out, "{}{key}", if index == 0 { "" } else { "." }),
            Segment::Index(Some(index)) => write!(out, "[{index}]"),
            Segment::Index(None) | Segment::Payload => out.write_str("[*]"),
        })
    }
}
