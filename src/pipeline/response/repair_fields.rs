//! Keeps a masked message valid. A mask would turn a number into a string, and would corrupt a value that the client
//! sends back. A protocol field with a finding is therefore sealed, replaced or omitted.

use super::edits::MessageEdits;
use crate::pipeline::RequestContext;
use crate::protocol::json::{Node, Type, quote_string};
use crate::protocol::mcp::{META_SUBSCRIPTION, Method};
use crate::protocol::rpc;
use crate::scan::PendingMasks;

/// The parameters of a notification that are of no use once masked.
const NOTIFICATION_KEYS: &[&str] =
    &["progress", "total", "progressToken", "requestId", "uri", "elicitationId", "level"];
/// Optional members of a result that clients parse as a number, a timestamp, a regular expression or a URI.
const OPTIONAL_KEYS: &[&str] =
    &["size", "total", "priority", "pollInterval", "pollIntervalMs", "lastModified", "pattern", "$schema"];
/// Required numbers in a result, each with a replacement that is always valid.
const REQUIRED_NUMBERS: &[(&str, &str)] = &[("ttlMs", "0"), ("ttl", "null")];
/// Members that hold the tool's own data, where a mask is the expected outcome.
const DATA_KEYS: &[&str] = &["structuredContent", "_meta", "data"];

/// Adds to `edits` what keeps the message `root` valid under `masking`. `method` is that of the request, if `root` is
/// a response. Returns false if the message is a notification that must be omitted.
#[must_use]
pub fn repair_protocol_fields(
    context: &RequestContext,
    method: Option<Method>,
    root: Node<'_>,
    masking: &PendingMasks,
    edits: &mut MessageEdits,
) -> bool {
    let mut repair = Repair { masking, edits, is_description: method.is_some_and(Method::is_descriptive) };
    if let Some(notification_method) = root.get_non_null("method") {
        let Some(params) = root.get("params") else { return !repair.is_masked(notification_method) };
        let values = NOTIFICATION_KEYS.iter().filter_map(|key| params.get(key));
        let mut values = values.chain(params.get_path(&["_meta", META_SUBSCRIPTION])).chain([notification_method]);
        if values.any(|value| repair.is_masked(value)) {
            return false;
        }
        repair.repair_node(params);
        return true;
    }
    repair.repair_error(root);
    let Some(result) = root.get_non_null("result") else { return true };
    if let Some(keys) = method.and_then(Method::list_keys) {
        if let Some(cursor) = result.get("nextCursor")
            && repair.is_masked(cursor)
        {
            repair.edits.replace_value(cursor, quote_string(&context.id_sealer().seal_cursor(cursor.raw())));
        }
        if let Some(list) = result.get(keys.list_key) {
            let has_masked_name =
                |entry: Node<'_>| entry.get(keys.name_key).is_some_and(|name| masking.overlaps(name.span()));
            repair.edits.edits.retain_elements(list, |entry| !has_masked_name(entry));
        }
    }
    repair.repair_node(result);
    true
}

struct Repair<'a> {
    masking: &'a PendingMasks,
    edits: &'a mut MessageEdits,
    /// The result describes the server, so every number in it is a protocol field or part of a schema.
    is_description: bool,
}

impl Repair<'_> {
    fn is_masked(&self, node: Node<'_>) -> bool {
        self.masking.overlaps(node.span())
    }

    /// `owner` is a response or a task's state.
    fn repair_error(&mut self, owner: Node<'_>) {
        if let Some(code) = owner.get_path(&["error", "code"])
            && self.is_masked(code)
        {
            self.edits.replace_value(code, rpc::INTERNAL_ERROR.to_string());
        }
    }

    fn repair_node(&mut self, node: Node<'_>) {
        if !self.is_masked(node) {
            return;
        }
        let masking = self.masking;
        let is_description = self.is_description;
        let is_masked_number = |value: Node<'_>| value.kind() == Type::Number && masking.overlaps(value.span());
        if is_description && node.elements().any(is_masked_number) {
            self.edits.edits.retain_elements(node, |element| !is_masked_number(element));
        }
        for element in node.elements() {
            self.repair_node(element);
        }
        if node.get("taskId").is_some() {
            self.repair_error(node);
        }
        let mut omitted_keys = Vec::new();
        for (key, value) in node.members() {
            if !self.is_masked(value) || (!is_description && DATA_KEYS.iter().any(|name| key.eq_str(name))) {
                continue;
            }
            if matches!(value.kind(), Type::Object | Type::Array) {
                self.repair_node(value);
            } else if let Some((_, replacement)) = REQUIRED_NUMBERS.iter().find(|(name, _)| key.eq_str(name)) {
                self.edits.replace_value(value, *replacement);
            } else if OPTIONAL_KEYS.iter().any(|name| key.eq_str(name)) || (is_description && is_masked_number(value)) {
                omitted_keys.push(key.span().start);
            }
        }
        if !omitted_keys.is_empty() {
            self.edits.edits.retain_members(node, |key| omitted_keys.binary_search(&key.span().start).is_err());
        }
    }
}
