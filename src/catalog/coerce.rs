//! The lossless type coercion of `coerce: true`, for the formatting errors that language models commonly make.

use std::sync::LazyLock;

use regex::Regex;

use super::schema_index::SchemaCursor;
use crate::protocol::json::{Document, Edits, Node, Type, quote_string};

/// With more digits than this, an upstream that parses numbers as doubles may get a value other than the string's.
const MAX_EXACT_DIGITS: usize = 15;

/// Matches a date-time whose UTC offset lacks the colon, and captures the text before and after the missing colon.
static DATE_TIME_WITHOUT_COLON: LazyLock<Result<Regex, regex::Error>> =
    LazyLock::new(|| Regex::new(r"(?-u)\A(\d{4}-\d\d-\d\d[Tt]\d\d:\d\d:\d\d(?:\.\d+)?[+-]\d\d)(\d\d)\z"));

/// Adds to `edits` a replacement for each string in `value` that can be coerced to what the schema declares for it.
pub(super) fn coerce_value(cursor: &SchemaCursor<'_>, value: Node<'_>, edits: &mut Edits) {
    if cursor.is_empty() {
        return;
    }
    for (index, item) in value.elements().enumerate() {
        coerce_value(&cursor.enter_item(index), item, edits);
    }
    for (key, member) in value.members() {
        coerce_value(&cursor.enter_member(&key.to_text()), member, edits);
    }
    if let Some(string) = value.as_str()
        && let Some(replacement) = coerce_string(cursor, &string)
    {
        edits.replace(value, replacement);
    }
}

/// Returns the JSON that replaces `string`, or `None` if `string` stays as it is.
fn coerce_string(cursor: &SchemaCursor<'_>, string: &str) -> Option<String> {
    if cursor.expects_date_time() {
        let (_, [before_colon, after_colon]) = DATE_TIME_WITHOUT_COLON.as_ref().ok()?.captures(string)?.extract();
        return Some(quote_string(&format!("{before_colon}:{after_colon}")));
    }
    if cursor.allows_type("string") || cursor.allows_type("any") {
        return None;
    }
    let literal = Document::parse(string.to_owned()).ok()?;
    // White space or a byte-order mark around the literal would be lost.
    if literal.root().raw() != string.as_bytes() {
        return None;
    }
    let is_coercible = match literal.root().kind() {
        Type::Boolean => cursor.allows_type("boolean"),
        Type::Number => {
            let digit_count = string.bytes().filter(u8::is_ascii_digit).count();
            let is_exact = digit_count <= MAX_EXACT_DIGITS && !string.contains(['e', 'E']);
            is_exact && (cursor.allows_type("number") || (cursor.allows_type("integer") && !string.contains('.')))
        }
        _ => false,
    };
    if is_coercible { Some(string.to_owned()) } else { None }
}
