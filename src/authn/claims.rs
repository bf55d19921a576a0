//! Reads token claims in the forms that identity providers use.

use std::time::{Duration, SystemTime};

use super::error::TokenError;
use crate::protocol::json::Node;

/// The end of the year 9999. A larger value is an error, such as a time in milliseconds.
const MAX_TIMESTAMP: f64 = 253_402_300_799.0;

/// Looks up `name` as one key, which may be a URL that contains dots, and then as a dotted path.
pub fn find_claim<'a>(object: Node<'a>, name: &str) -> Option<Node<'a>> {
    if let Some(value) = object.get(name) {
        return Some(value);
    }
    object.members().find_map(|(key, value)| {
        let remaining_path = name.strip_prefix(&*key.as_str()?)?.strip_prefix('.')?;
        find_claim(value, remaining_path)
    })
}

/// Returns the strings in the claims `names`, each of which may be absent, a string or an array.
pub fn collect_strings(claims: Node<'_>, names: &[impl AsRef<str>]) -> Vec<String> {
    let mut strings = Vec::new();
    for name in names {
        let Some(value) = find_claim(claims, name.as_ref()) else { continue };
        match value.as_str() {
            Some(string) => strings.push(string.into_owned()),
            None => strings.extend(value.elements().filter_map(Node::as_str).map(String::from)),
        }
    }
    strings
}

/// Parses the claim `name` as Unix time in seconds. Returns `None` if it is absent or `null`.
pub fn parse_time(claims: Node<'_>, name: &'static str) -> Result<Option<SystemTime>, TokenError> {
    let Some(value) = claims.get_non_null(name) else { return Ok(None) };
    match value.as_number_literal().and_then(|seconds| seconds.parse().ok()) {
        Some(seconds @ 0.0..=MAX_TIMESTAMP) => Ok(Some(SystemTime::UNIX_EPOCH + Duration::from_secs_f64(seconds))),
        _ => Err(TokenError::InvalidTime(name)),
    }
}

/// Returns the evidence that `claims` belong to a service account. No standard claim states it, so each check is for
/// the convention of one provider.
pub fn detect_service_account(claims: Node<'_>) -> Option<&'static str> {
    let has_claim = |name| claims.get(name).is_some();
    let get_string = |name| claims.get_str(name).unwrap_or_default();
    let subject = get_string("sub");
    if ["client_id", "azp", "cid", "appid"].into_iter().any(|name| has_claim(name) && get_string(name) == subject) {
        Some("sub is the client's ID")
    } else if get_string("preferred_username").starts_with("service-account-") {
        Some("preferred_username names a service account")
    } else if has_claim("clientHost") || has_claim("clientAddress") {
        Some("it has a service account's clientHost or clientAddress")
    } else if get_string("idtyp") == "app" {
        Some("idtyp is app")
    } else if has_claim("tid") && has_claim("oid") && !has_claim("scp") {
        Some("it has tid and oid but no scp")
    } else if has_claim("cid") && !has_claim("uid") {
        Some("it has cid but no uid")
    } else if subject.ends_with("@clients") || get_string("gty") == "client-credentials" {
        Some("it comes from the client credentials grant")
    } else {
        None
    }
}
