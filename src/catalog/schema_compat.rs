//! Handles schemas that depart from JSON Schema: Python regular expressions from upstreams, and typos in policies.

use jsonschema::Draft;
use serde_json::{Value, json};

use super::instance::IndexedJson;

/// The contents of a character class that matches what Python's `\w` matches.
const UNICODE_WORD_CLASS: &str = r"\p{L}_\p{M}\p{N}";

const ANNOTATION_KEYWORDS: [&str; 9] =
    ["$comment", "$defs", "default", "deprecated", "description", "examples", "readOnly", "title", "writeOnly"];

/// Rewrites each `pattern` in `schema` so that it also accepts what it accepts in the Python SDKs.
/// Returns whether any pattern changed.
pub(super) fn translate_python_patterns(schema: &mut Value) -> bool {
    let mut is_changed = false;
    match schema {
        Value::Object(members) => {
            for (keyword, value) in members {
                match (keyword.as_str(), value) {
                    ("pattern", Value::String(pattern)) => {
                        let translated = translate_pattern(pattern);
                        is_changed |= translated != *pattern;
                        *pattern = translated;
                    }
                    // These keywords contain data, not subschemas.
                    ("const" | "enum", _) => {}
                    (_, value) => is_changed |= translate_python_patterns(value),
                }
            }
        }
        Value::Array(items) => {
            for item in items {
                is_changed |= translate_python_patterns(item);
            }
        }
        _ => {}
    }
    is_changed
}

/// Replaces `\w` with a class of word characters in any script, `\A` with `^`, and `\Z` with `$`.
fn translate_pattern(pattern: &str) -> String {
    let mut translated = String::new();
    let mut characters = pattern.chars().peekable();
    let mut is_in_class = false;
    while let Some(character) = characters.next() {
        if character != '\\' {
            is_in_class = character == '[' || (is_in_class && character != ']');
            translated.push(character);
            continue;
        }
        match characters.next() {
            Some('w') if is_in_class => {
                translated.push_str(UNICODE_WORD_CLASS);
                // A hyphen after `\w` is a literal, and must not become a range.
                if characters.next_if_eq(&'-').is_some() {
                    translated.push_str(r"\-");
                }
            }
            Some('w') => translated.extend(["[", UNICODE_WORD_CLASS, "]"]),
            Some('A') if !is_in_class => translated.push('^'),
            Some('Z') if !is_in_class => translated.push('$'),
            Some(escaped) => translated.extend(['\\', escaped]),
            None => translated.push('\\'),
        }
    }
    translated
}

/// Returns the first keyword or format name in `schema` or its subschemas that validation would silently ignore.
pub fn find_unknown_keyword(schema: &Value) -> Option<&str> {
    if let Some(keyword) = schema.as_object()?.keys().find(|keyword| !is_known_keyword(keyword)) {
        return Some(keyword);
    }
    if let Some(Value::String(format)) = schema.get("format")
        && !is_known_format(format)
    {
        return Some(format);
    }
    Draft::default().detect(schema).subresources_of(schema).find_map(find_unknown_keyword)
}

fn is_known_keyword(keyword: &str) -> bool {
    ANNOTATION_KEYWORDS.contains(&keyword)
        || keyword.starts_with("x-")
        || Draft::Draft7.is_known_keyword(keyword)
        || Draft::Draft202012.is_known_keyword(keyword)
}

fn is_known_format(format: &str) -> bool {
    jsonschema::options_for::<IndexedJson>()
        .should_validate_formats(true)
        .should_ignore_unknown_formats(false)
        .build(&json!({"format": format}))
        .is_ok()
}
