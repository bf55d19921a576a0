//! Finds the inline icons in a message. An icon is binary content that MCP defines as decoration, not as data.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;

use super::edits::MessageEdits;
use crate::protocol::json::Node;
use crate::protocol::mcp::{META_SERVER_INFO, Method};
use crate::scan::is_text;

/// The longest data URI that passes as an icon.
const MAX_ICON_BYTES: usize = 2 << 20;
const MAX_SUBTYPE_BYTES: usize = 32;

/// What happens to an icon, by its `src`.
#[derive(PartialEq, Eq)]
enum IconAction {
    /// A link, or inline text such as an SVG, is scanned like all text.
    Scan,
    /// An inline binary image has nothing to scan.
    Exempt,
    /// Any other inline icon would block the whole result.
    Omit,
}

/// Applies an [`IconAction`] to each icon of `body`, which is the result of `method` or a message's `params`.
pub fn exempt_icons(method: Option<Method>, body: Node<'_>, edits: &mut MessageEdits) {
    let mut exempt_owner = |owner: Node<'_>| {
        let Some(icons) = owner.get("icons") else { return };
        let mut exempt_nodes = Vec::new();
        edits.edits.retain_elements(icons, |icon| {
            let Some(source) = icon.get("src") else { return true };
            let action = classify_icon(&source.to_text());
            if action != IconAction::Scan {
                exempt_nodes.push(source);
            }
            action != IconAction::Omit
        });
        for node in exempt_nodes {
            edits.exempt_value(node);
        }
    };
    if let Some(keys) = method.and_then(Method::list_keys) {
        body.get(keys.list_key).into_iter().flat_map(Node::elements).for_each(&mut exempt_owner);
    } else if method == Some(Method::Initialize) || method == Some(Method::Discover) {
        body.get("serverInfo").into_iter().for_each(&mut exempt_owner);
    }
    visit_icon_owners(body, &mut exempt_owner);
}

/// Calls `visit` with each `serverInfo`, `resource_link` and sampling tool that MCP's own keys lead to from `body`.
/// The tool's data, in `structuredContent`, is not visited.
fn visit_icon_owners<'a>(body: Node<'a>, visit: &mut impl FnMut(Node<'a>)) {
    for element in body.elements() {
        visit_icon_owners(element, visit);
    }
    for (key, value) in body.members() {
        match key.raw_string_contents() {
            Some(b"type") if value.eq_str("resource_link") => visit(body),
            Some(b"_meta") => value.get(META_SERVER_INFO).into_iter().for_each(&mut *visit),
            Some(b"tools") if body.get("messages").is_some() => value.elements().for_each(&mut *visit),
            Some(b"content" | b"messages" | b"result" | b"params") => visit_icon_owners(value, visit),
            Some(b"inputRequests") => value.members().for_each(|(_, request)| visit_icon_owners(request, visit)),
            _ => {}
        }
    }
}

fn classify_icon(uri: &str) -> IconAction {
    let Some((header, payload)) = uri.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) else {
        return IconAction::Scan;
    };
    if uri.len() > MAX_ICON_BYTES {
        return IconAction::Omit;
    }
    let Ok(bytes) = STANDARD_PAD_INDIFFERENT.decode(payload) else { return IconAction::Omit };
    let is_subtype = |subtype: &str| {
        subtype.len() <= MAX_SUBTYPE_BYTES
            && subtype.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-.+".contains(&byte))
    };
    if is_text(&bytes) {
        IconAction::Scan
    } else if header.strip_prefix("image/").is_some_and(is_subtype) {
        IconAction::Exempt
    } else {
        IconAction::Omit
    }
}
