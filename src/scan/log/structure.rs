//! Decides from the structure of a JSON value which of its members and elements a log hides whole.

use std::ops::Range;

use bytes::Bytes;

use super::RedactionRules;
use super::secrets::is_secret_name;
use crate::protocol::json::{DEFAULT_MAX_DEPTH, Document, Node, Type};
use crate::scan::decode::{MAX_DEPTH, looks_like_json};

/// A longer string is content, not the name of another value.
const MAX_NAME_BYTES: usize = 128;
/// The endings of keys whose value names a sibling, as `ParameterKey` does for `ParameterValue`.
const NAME_KEY_SUFFIXES: [&str; 17] = [
    "name",
    "key",
    "field",
    "label",
    "header",
    "param",
    "parameter",
    "attribute",
    "property",
    "option",
    "variable",
    "column",
    "element",
    "selector",
    "type",
    "id",
    "名称",
];
/// The keys, other than those that contain `value`, under which a named value stands.
const VALUE_KEYS: [&str; 7] = ["v", "val", "data", "text", "content", "default", "值"];
/// The keys under which rows or an SQL statement's bound parameters stand.
const ROW_KEYS: [&str; 8] = ["rows", "records", "values", "data", "params", "parameters", "args", "bindings"];
/// The keys under which the columns of those rows are named, in a list or in a statement.
const COLUMN_KEYS: [&str; 7] = ["columns", "fields", "header", "headers", "sql", "query", "statement"];
/// The operators that can stand between a name and its value, as in `["password", "=", "x"]`.
const OPERATORS: [&str; 8] = ["=", "==", "!=", ":", "eq", "is", "in", "like"];

/// Finds the hidden members of one object.
pub struct MemberFilter<'a> {
    object: Node<'a>,
    rules: Option<&'a RedactionRules>,
    /// Computed when the first member with a value key is seen.
    sibling_name: Option<SiblingName>,
}

/// Whether a member of an object names a secret, as in `{"Key": "password", "Value": "x"}`.
#[derive(Clone, Copy, PartialEq)]
enum SiblingName {
    Secret,
    /// A JSON Patch `path` names a secret. A file's `path` does not name its `content`, so only `value` is hidden.
    SecretPath,
    Ordinary,
}

impl<'a> MemberFilter<'a> {
    pub fn new(object: Node<'a>, rules: Option<&'a RedactionRules>) -> Self {
        Self { object, rules, sibling_name: None }
    }

    /// Returns whether the value under `key` is a secret, according to `key` or to a sibling member.
    pub fn is_hidden(&mut self, key: &str) -> bool {
        if is_secret_name(key) || (ROW_KEYS.contains(&key) && has_secret_column(self.object)) {
            return true;
        }
        let contains_value = key.as_bytes().array_windows::<5>().any(|word| word.eq_ignore_ascii_case(b"value"));
        if !contains_value && !VALUE_KEYS.iter().any(|value_key| key.eq_ignore_ascii_case(value_key)) {
            return false;
        }
        match *self.sibling_name.get_or_insert_with(|| classify_siblings(self.object, self.rules)) {
            SiblingName::Secret => true,
            SiblingName::SecretPath => contains_value,
            SiblingName::Ordinary => false,
        }
    }
}

/// Returns whether a member of `object` names a secret column, as in `{"columns": ["user", "password"]}`.
fn has_secret_column(object: Node<'_>) -> bool {
    let is_secret_text = |node: Node<'_>| node.as_str().is_some_and(|text| is_secret_name(&text));
    let mut members = COLUMN_KEYS.iter().filter_map(|key| object.get(key));
    members.any(|member| is_secret_text(member) || member.elements().any(is_secret_text))
}

fn classify_siblings(object: Node<'_>, rules: Option<&RedactionRules>) -> SiblingName {
    let mut result = SiblingName::Ordinary;
    for (key, value) in object.members() {
        if value.raw().len() > 6 * MAX_NAME_BYTES {
            continue;
        }
        if let Some(name) = value.as_str()
            && is_hidden_name(&name, rules)
        {
            let key = key.to_text().to_ascii_lowercase();
            if key == "k" || NAME_KEY_SUFFIXES.iter().any(|suffix| key.ends_with(suffix)) {
                return SiblingName::Secret;
            }
            if key.ends_with("path") {
                result = SiblingName::SecretPath;
            }
        }
    }
    result
}

fn is_hidden_name(name: &str, rules: Option<&RedactionRules>) -> bool {
    match rules {
        Some(rules) if rules.has_hidden_paths() => rules.hides_argument(name),
        _ => is_secret_name(name),
    }
}

/// Finds the hidden elements of one array: those after a secret's name, as in `["--password", "x"]`, and
/// the rows after a header row that names a secret.
pub struct ElementFilter<'a> {
    rules: Option<&'a RedactionRules>,
    expected: ExpectedElement,
    /// Whether an earlier element is a program whose `-p` option takes a password.
    has_password_option: bool,
    /// Whether the first element is a header row with a secret column. `None` before the first element.
    has_secret_header: Option<bool>,
}

#[derive(Clone, Copy)]
enum ExpectedElement {
    Ordinary,
    Secret,
    /// The operand of `-u` or `--user`, which is a secret in the form `user:password`.
    User,
}

impl<'a> ElementFilter<'a> {
    pub fn new(rules: Option<&'a RedactionRules>) -> Self {
        Self { rules, expected: ExpectedElement::Ordinary, has_password_option: false, has_secret_header: None }
    }

    /// Returns whether `element` is a secret. It must be called for each element of the array, in order.
    pub fn is_hidden(&mut self, element: Node<'_>) -> bool {
        match self.has_secret_header {
            None => self.has_secret_header = Some(self.is_secret_header(element)),
            Some(true) if element.kind() == Type::Array => return true,
            Some(_) => {}
        }
        let text = if element.raw().len() <= 6 * MAX_NAME_BYTES { element.as_str() } else { None };
        let is_hidden = match (self.expected, text.as_deref()) {
            (ExpectedElement::Secret, Some(text)) if OPERATORS.contains(&text) => return false,
            (ExpectedElement::Secret, _) => true,
            (ExpectedElement::User, _) => element.raw().contains(&b':'),
            (ExpectedElement::Ordinary, Some(text)) => self.has_attached_secret(text),
            (ExpectedElement::Ordinary, None) => false,
        };
        self.expected = match text.as_deref() {
            Some("-u" | "--user" | "--proxy-user") => ExpectedElement::User,
            Some("-p") if self.has_password_option => ExpectedElement::Secret,
            // A secret such as `my-password` does not name the next element, but another option does.
            Some(text) if (!is_hidden || text.starts_with('-')) && self.is_hidden_value_name(text) => {
                ExpectedElement::Secret
            }
            _ => ExpectedElement::Ordinary,
        };
        if let Some(text) = text {
            self.has_password_option |= matches!(&*text, "mysql" | "mysqldump" | "mariadb" | "sshpass" | "login");
        }
        is_hidden
    }

    fn is_secret_header(&self, row: Node<'_>) -> bool {
        row.elements().any(|cell| cell.as_str().is_some_and(|name| self.is_hidden_value_name(&name)))
    }

    /// Returns whether `text` is an option with its secret attached, such as `-psecret`.
    fn has_attached_secret(&self, text: &str) -> bool {
        self.has_password_option && text.len() > 2 && text.starts_with("-p")
    }

    fn is_hidden_value_name(&self, text: &str) -> bool {
        let name = text.trim_end_matches([':', '=', ' ']);
        let is_name = name.len() <= MAX_NAME_BYTES && !name.contains(['=', ':', '/']) && name.matches(' ').count() <= 2;
        // `db.password` names a secret, but the file `token.rs` does not.
        let last_segment = name.rsplit_once('.').map_or(name, |(_, last_segment)| last_segment);
        is_name && is_hidden_name(last_segment.trim_start_matches('-'), self.rules)
    }
}

/// Returns the spans of the strings and numbers that a log hides whole, without their quotes, if `text` is JSON.
///
/// `depth` is the number of JSON strings that `text` is nested in.
pub fn find_hidden_values(text: &[u8], rules: Option<&RedactionRules>, depth: usize) -> Vec<Range<usize>> {
    let mut finder = HiddenValueFinder { rules, depth, path: KeyPath::default(), spans: Vec::new() };
    if looks_like_json(text)
        && let Ok(document) = Document::parse_with_max_depth(Bytes::copy_from_slice(text), DEFAULT_MAX_DEPTH)
    {
        finder.visit_node(document.root(), depth >= MAX_DEPTH);
    }
    finder.spans
}

struct HiddenValueFinder<'a> {
    rules: Option<&'a RedactionRules>,
    depth: usize,
    path: KeyPath,
    spans: Vec<Range<usize>>,
}

impl HiddenValueFinder<'_> {
    fn visit_node(&mut self, node: Node<'_>, is_hidden: bool) {
        let span = node.span();
        match node.kind() {
            Type::Object => {
                let mut filter = MemberFilter::new(node, self.rules);
                for (key, value) in node.members() {
                    let (key, parent_length) = (key.to_text(), self.path.len());
                    let is_listed = self.rules.is_some_and(|rules| self.path.push_and_match(&key, rules));
                    self.visit_node(value, is_hidden || is_listed || filter.is_hidden(&key));
                    self.path.truncate(parent_length);
                }
            }
            Type::Array => {
                let mut filter = ElementFilter::new(self.rules);
                for element in node.elements() {
                    self.visit_node(element, filter.is_hidden(element) || is_hidden);
                }
            }
            Type::String if is_hidden || self.has_nested_secret(node) => self.spans.push(span.start + 1..span.end - 1),
            Type::Number if is_hidden => self.spans.push(span),
            _ => {}
        }
    }

    /// Returns whether `string` contains a JSON document with a hidden value. Such a string is hidden whole.
    fn has_nested_secret(&self, string: Node<'_>) -> bool {
        !find_hidden_values(string.to_text().as_bytes(), self.rules, self.depth + 1).is_empty()
    }
}

/// The keys that lead to a value, in lower case, each after a dot.
#[derive(Default)]
pub struct KeyPath(String);

impl KeyPath {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Appends `key` if `rules` has paths to match, and returns whether one of them matches the result.
    pub fn push_and_match(&mut self, key: &str, rules: &RedactionRules) -> bool {
        if !rules.has_hidden_paths() {
            return false;
        }
        self.0.push('.');
        self.0.push_str(&key.to_lowercase());
        rules.hides_path(&self.0)
    }

    pub fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }
}
