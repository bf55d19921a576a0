//! Rule lookup for resource URIs. Upstreams decode and normalize a URI in different ways, so a rule applies only if it
//! applies to every interpretation.

use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::{Rule, RuleSet};

/// A URI that is still percent-encoded after this many decoding passes is refused.
const MAX_DECODING_PASSES: usize = 4;

/// Normalizes `uri` as a lenient upstream would: percent-decoded, with single forward slashes, and with the scheme and
/// host in lower case. Returns `None` if `uri` cannot be decoded or could traverse out of the path that it names.
pub fn canonicalize_uri(uri: &str) -> Option<String> {
    let decoded = percent_decode_repeatedly(uri)?;
    // URL parsers remove tabs, line breaks and surrounding spaces, which can join two dots into a dot segment.
    if decoded.contains(char::is_control) || decoded.trim() != decoded {
        return None;
    }
    let decoded = decoded.replace('\\', "/");
    if decoded.split(['/', ':', '?', '#', '=', '&']).any(is_dot_segment) {
        return None;
    }
    let (mut canonical, path) = match decoded.split_once("://") {
        Some((scheme, remainder)) => {
            let (host, path) = split_at_delimiter(remainder, &['/', '?', '#', '*']);
            (format!("{scheme}://{host}").to_ascii_lowercase(), path)
        }
        None => (String::new(), decoded.as_str()),
    };
    let mut path: Vec<char> = path.chars().collect();
    path.dedup_by(|next, previous| *next == '/' && *previous == '/');
    canonical.extend(path);
    Some(canonical)
}

/// Decodes `uri` until it no longer changes. Returns `None` for invalid UTF-8, or after [`MAX_DECODING_PASSES`].
fn percent_decode_repeatedly(uri: &str) -> Option<String> {
    let mut current = uri.to_owned();
    // The last iteration only confirms that no encoding remains.
    for _ in 0..=MAX_DECODING_PASSES {
        let decoded = percent_decode_str(&current).decode_utf8().ok()?;
        if decoded == current {
            return Some(current);
        }
        current = decoded.into_owned();
    }
    None
}

/// Returns whether `segment` is `.` or `..`, ignoring surrounding spaces and path parameters such as `;a`.
fn is_dot_segment(segment: &str) -> bool {
    let (name, _parameters) = split_at_delimiter(segment, &[';']);
    matches!(name.trim(), "." | "..")
}

/// Splits `text` before the first of `delimiters`, or at its end if it contains none.
fn split_at_delimiter<'a>(text: &'a str, delimiters: &[char]) -> (&'a str, &'a str) {
    text.split_at(text.find(delimiters).unwrap_or(text.len()))
}

/// Returns the rule for `uri`. An upstream may ignore a query, a fragment or a trailing slash, so adding one of them
/// never selects a less restrictive rule: the result is then `None`.
pub fn find_resource_rule<'a>(rules: &'a RuleSet, uri: &str) -> Option<&'a Arc<Rule>> {
    let canonical = canonicalize_uri(uri)?;
    let rule = rules.find_rule(&canonical)?;
    let (base_uri, _query_and_fragment) = split_at_delimiter(&canonical, &['?', '#']);

    // Unless the rule names a query or a fragment itself, it must also be the rule for the URI without them.
    if !rule.name.contains(['?', '#']) && !Arc::ptr_eq(rules.find_rule(base_uri)?, rule) {
        return None;
    }
    // A pattern does not apply if the URI without its trailing slash has an exact rule or a longer pattern.
    if rule.name.contains('*')
        && let Some(uri_without_slash) = base_uri.strip_suffix('/')
        && let Some(other_rule) = rules.find_rule(uri_without_slash)
        && (!other_rule.name.contains('*') || other_rule.name.len() > rule.name.len())
    {
        return None;
    }
    Some(rule)
}
