//! The `plain_text` check, which accepts prose in any script but no syntax that a shell, a template engine or a
//! browser interprets.

use std::sync::LazyLock;

use regex::Regex;

use crate::protocol::json::{Node, Type};

/// Describes the accepted values in a refusal.
pub const ACCEPTED_VALUES: &str = "letters, digits, spaces and ordinary punctuation only";

/// Apostrophes and parentheses are shell syntax, but names and sentences need them. An apostrophe is accepted only
/// between two letters. `$`, `"`, `;` and backticks are never accepted.
static PLAIN_TEXT_PATTERN: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    Regex::new(
        r"\A(?:\p{L}'\p{L}|[\p{L}\p{M}\p{Nd} \u{3000}.,:!?()/@%+_\-，。、；：！？（）《》〈〉「」『』【】“”‘’…—–·・～％¿¡،؛؟।])*\z",
    )
});

/// Returns whether every string and key in `value`, at any depth, is plain text.
pub fn is_plain_text(value: Node<'_>) -> bool {
    if value.kind() == Type::String {
        // The pattern is a constant that compiles. If it did not, every string would be refused.
        return PLAIN_TEXT_PATTERN.as_ref().is_ok_and(|pattern| pattern.is_match(&value.to_text()));
    }
    value.elements().all(is_plain_text)
        && value.members().all(|(key, value)| is_plain_text(key) && is_plain_text(value))
}
