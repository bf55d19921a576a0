//! Recognises the fields in which MCP carries binary content.

use super::node_cursor::{NodeCursor, Step};
use crate::protocol::json::Node;

/// Returns the offset of the base64 in `text`, if the string at `cursor` is a media `data`, a `blob` or a data URI.
pub fn find_payload_start(cursor: &NodeCursor<'_>, text: &[u8]) -> Option<usize> {
    find_data_uri_payload(text).or_else(|| is_payload_field(cursor).then_some(0))
}

/// A fast prefilter that is true for every string for which [`find_payload_start`] returns an offset.
#[inline]
pub fn may_be_payload(cursor: &NodeCursor<'_>, raw: &[u8]) -> bool {
    matches!(raw, [b'd' | b'D', b'a' | b'A', _, _, b':', ..])
        || matches!(cursor.step, Step::Member(key) if key.has_escapes() || key.span().len() == r#""data""#.len())
            && is_payload_field(cursor)
}

fn find_data_uri_payload(text: &[u8]) -> Option<usize> {
    text.first_chunk::<5>().filter(|scheme| scheme.eq_ignore_ascii_case(b"data:"))?;
    let header = text.get(..text.iter().take(256).position(|byte| *byte == b',')?)?;
    header.last_chunk::<7>()?.eq_ignore_ascii_case(b";base64").then_some(header.len() + 1)
}

/// Returns whether `cursor` is at a `data` or `blob` field. Keys match in any case, as they do in some clients.
fn is_payload_field(cursor: &NodeCursor<'_>) -> bool {
    let (Step::Member(key), Some(parent)) = (cursor.step, cursor.parent) else { return false };
    let is = |node: Node<'_>, text: &str| match node.raw_string_contents() {
        Some(raw) if !node.has_escapes() => raw.eq_ignore_ascii_case(text.as_bytes()),
        _ => node.eq_str(text) || node.is_case_variant_of(text),
    };
    let mut members = parent.node.members();
    if is(key, "data") {
        members.any(|(key, value)| is(key, "type") && ["image", "audio", "video"].iter().any(|kind| is(value, kind)))
    } else {
        // Without these siblings, a `blob` is as likely to be a Git hash.
        is(key, "blob") && members.any(|(key, _)| is(key, "uri") || is(key, "mimeType"))
    }
}
