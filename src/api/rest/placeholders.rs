//! Replaces each `{{name.path}}` in the arguments of a chained call with a value from the saved result `name`.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use super::saved_results::{SavedResult, SavedResults};
use crate::pipeline::CREDENTIAL_REMOVED;
use crate::protocol::json::{Document, Edits, Node, Type, quote_string};
use crate::types::{ErrorType, Malformed, RequestError};

const MAX_NAMES_PER_CALL: usize = 16;
const MAX_EXPANDED_BYTES: usize = 1 << 20;

static PLACEHOLDER: LazyLock<Result<Regex, regex::Error>> =
    LazyLock::new(|| Regex::new(r"\{\{\s*([\w-]+)([^{}]*?)\s*\}\}"));

/// A string that may contain placeholders.
struct Template<'a> {
    /// The key of the top-level argument that contains it.
    argument: Option<Node<'a>>,
    node: Node<'a>,
}

struct Expander<'a> {
    saved_results: &'a SavedResults,
    loaded: HashMap<String, Option<SavedResult>>,
    expanded_bytes: usize,
}

/// Returns the JSON text of `arguments` with its placeholders expanded once. Braces in a saved value stay text.
pub async fn expand_placeholders(saved_results: &SavedResults, arguments: Node<'_>) -> Result<String, RequestError> {
    // The body has passed its depth limit.
    let arguments = Document::parse_with_max_depth(arguments.raw().to_vec().into(), usize::MAX)
        .map_err(|_| Malformed::Params.to_error("The arguments cannot be read."))?;
    let mut templates = Vec::new();
    collect_templates(arguments.root(), None, &mut templates);
    let mut expander = Expander { saved_results, loaded: HashMap::new(), expanded_bytes: 0 };
    let mut edits = Edits::default();
    for Template { argument, node } in templates {
        match (expander.expand_string(&node.to_text()).await, argument) {
            (Ok(json), _) => edits.replace(node, json),
            (Err(error), Some(key)) if !error.kind.is_failure() => return Err(error.with_field(key.to_text())),
            (Err(error), _) => return Err(error),
        }
    }
    Ok(String::from_utf8_lossy(&edits.apply(arguments.bytes())).into_owned())
}

fn collect_templates<'a>(node: Node<'a>, argument: Option<Node<'a>>, templates: &mut Vec<Template<'a>>) {
    for (key, value) in node.members() {
        collect_templates(value, argument.or(Some(key)), templates);
    }
    for element in node.elements() {
        collect_templates(element, argument, templates);
    }
    if node.as_str().is_some_and(|text| text.contains("{{")) {
        templates.push(Template { argument, node });
    }
}

impl Expander<'_> {
    /// Returns JSON text. If `text` is exactly one placeholder, the value keeps its type.
    async fn expand_string(&mut self, text: &str) -> Result<String, RequestError> {
        let Ok(placeholder) = &*PLACEHOLDER else {
            return Err(ErrorType::InternalError.to_error("The placeholder pattern does not compile."));
        };
        let mut literals = placeholder.split(text);
        let mut expanded = String::from_iter(literals.next());
        for captures in placeholder.captures_iter(text) {
            let (matched, [name, path]) = captures.extract();
            if !self.loaded.contains_key(name) && self.loaded.len() < MAX_NAMES_PER_CALL {
                self.loaded.insert(name.to_owned(), self.saved_results.load_result(name).await?);
            }
            let value = resolve_path(self.loaded.get(name).and_then(Option::as_ref), path)?;
            self.expanded_bytes += value.raw().len();
            if self.expanded_bytes > MAX_EXPANDED_BYTES {
                return Err(Malformed::Params.to_error("The placeholders add up to more than 1 MiB."));
            }
            if matched == text {
                return Ok(value.raw_json().to_owned());
            }
            expanded += &value.to_text();
            expanded.extend(literals.next());
        }
        Ok(quote_string(&expanded))
    }
}

/// `path` is empty, or like `.rows[0].id` or `.rows.0.id`.
fn resolve_path<'a>(saved: Option<&'a SavedResult>, path: &str) -> Result<Node<'a>, RequestError> {
    let not_found = || Malformed::Params.to_error("A placeholder names a value that this context does not have.");
    let saved = saved.ok_or_else(not_found)?;
    let mut value = saved.document.root();
    for segment in path.split(['.', '[', ']']).filter(|segment| !segment.is_empty()) {
        let child = match value.kind() {
            Type::Array => segment.parse().ok().and_then(|index| value.elements().nth(index)),
            _ => value.get(segment),
        };
        value = child.ok_or_else(not_found)?;
    }
    if saved.is_masked && (value.raw().contains(&b'*') || value.raw_json().contains(CREDENTIAL_REMOVED)) {
        return Err(Malformed::Params.to_error("A placeholder names a value that is masked."));
    }
    Ok(value)
}
