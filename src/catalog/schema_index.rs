//! An index of what a schema declares at each location in a value, across all of its branches.
//!
//! Validation cannot provide this, because it accepts keys that the schema does not mention.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::Value;

use super::build_violation_error;
use crate::protocol::json::{Node, Type};
use crate::types::RequestError;

/// An index into [`SchemaIndex::subschemas`].
type SubschemaId = usize;

const ROOT_ID: SubschemaId = 0;

// The subschemas of these keywords apply to the same location as their parent: "in place", in JSON Schema's terms.
const COMBINATOR_KEYWORDS: [&str; 3] = ["anyOf", "oneOf", "allOf"];
const CONDITIONAL_KEYWORDS: [&str; 3] = ["if", "then", "else"];
const DEPENDENCY_KEYWORDS: [&str; 2] = ["dependentSchemas", "dependencies"];

pub struct SchemaIndex {
    subschemas: Vec<Subschema>,
}

#[derive(Default)]
struct Subschema {
    /// `None` if the subschema has no `properties` keyword.
    properties: Option<Vec<(String, SubschemaId)>>,
    /// A required key counts as declared, even if `properties` omits it.
    required_keys: Vec<String>,
    /// The regex is `None` for a pattern that needs a backtracking engine.
    pattern_properties: Vec<(Option<Regex>, SubschemaId)>,
    /// The subschema for all other keys, if there is one and it is not `false`.
    additional_properties: Option<SubschemaId>,
    prefix_items: Vec<SubschemaId>,
    items: Option<SubschemaId>,
    /// The subschemas that apply to the same location. In a finished index, this is the transitive closure and includes
    /// the subschema itself.
    in_place_ids: Vec<SubschemaId>,
    /// Whether every key counts as declared, because a branch accepts any object or a reference cannot be resolved.
    is_open: bool,
    allowed_types: Vec<String>,
    is_date_time: bool,
}

/// The result of comparing the keys in a value with the keys that a schema declares.
#[derive(Default)]
pub struct KeyCheck {
    /// The refusal for the first undeclared key.
    pub undeclared_key_error: Option<RequestError>,
    /// Whether a key differs from a declared key only by case.
    pub has_case_variant_key: bool,
}

/// The subschemas that apply to one location in a value.
pub(super) struct SchemaCursor<'a> {
    index: &'a SchemaIndex,
    subschema_ids: Cow<'a, [SubschemaId]>,
}

enum PathSegment<'a> {
    Key(Node<'a>),
    Index(usize),
}

impl SchemaIndex {
    pub fn from_schema(schema: &Value) -> Self {
        let mut builder = IndexBuilder { root: schema, ids_by_address: HashMap::new(), schemas_by_id: Vec::new() };
        builder.assign_id(schema);
        let mut subschemas = Vec::new();
        // Building one subschema assigns IDs to its children, which extends `schemas_by_id`.
        while let Some(&next_schema) = builder.schemas_by_id.get(subschemas.len()) {
            subschemas.push(builder.build_subschema(next_schema));
        }
        let closures: Vec<_> = (0..subschemas.len()).map(|id| compute_in_place_closure(&subschemas, id)).collect();
        for (subschema, closure) in subschemas.iter_mut().zip(closures) {
            subschema.in_place_ids = closure;
        }
        Self { subschemas }
    }

    pub(super) fn root(&self) -> SchemaCursor<'_> {
        self.create_cursor([ROOT_ID].into_iter())
    }

    /// Returns a cursor on the subschemas `ids` and on all that apply in place with them.
    fn create_cursor(&self, ids: impl Iterator<Item = SubschemaId>) -> SchemaCursor<'_> {
        let mut closures = ids.filter_map(|id| self.subschemas.get(id)).map(|subschema| &subschema.in_place_ids);
        let subschema_ids = match (closures.next(), closures.next()) {
            (None, _) => Cow::Borrowed([].as_slice()),
            (Some(only), None) => Cow::Borrowed(only.as_slice()),
            (Some(first), Some(second)) => {
                let union: BTreeSet<_> = [first, second].into_iter().chain(closures).flatten().copied().collect();
                union.into_iter().collect()
            }
        };
        SchemaCursor { index: self, subschema_ids }
    }

    pub fn check_keys(&self, value: Node<'_>) -> KeyCheck {
        let mut result = KeyCheck::default();
        self.root().check_keys(value, &mut Vec::new(), &mut result);
        result
    }
}

impl Subschema {
    /// Returns the subschemas for the member `key`: matching properties and patterns, else `additional_properties`.
    fn find_member_ids(&self, key: &str) -> impl Iterator<Item = SubschemaId> {
        let by_name = self.properties.iter().flatten().filter(move |(name, _)| name == key).map(|(_, id)| *id);
        // A pattern that needs a backtracking engine is assumed to match. Validation evaluates it exactly.
        let by_pattern = (self.pattern_properties.iter())
            .filter(|(pattern, _)| pattern.as_ref().is_none_or(|pattern| pattern.is_match(key)))
            .map(|(_, id)| *id);
        let mut declared_ids = by_name.chain(by_pattern).peekable();
        let additional_id = if declared_ids.peek().is_none() { self.additional_properties } else { None };
        declared_ids.chain(additional_id)
    }

    fn find_item_id(&self, item_index: usize) -> Option<SubschemaId> {
        self.prefix_items.get(item_index).copied().or(self.items)
    }
}

impl<'a> SchemaCursor<'a> {
    /// Returns whether the schema declares nothing for this location.
    pub fn is_empty(&self) -> bool {
        self.subschema_ids.is_empty()
    }

    pub fn enter_member(&self, key: &str) -> SchemaCursor<'a> {
        self.index.create_cursor(self.subschemas().flat_map(|subschema| subschema.find_member_ids(key)))
    }

    pub fn enter_item(&self, item_index: usize) -> SchemaCursor<'a> {
        self.index.create_cursor(self.subschemas().filter_map(|subschema| subschema.find_item_id(item_index)))
    }

    /// Returns whether a subschema lists `type_name`, which is a JSON Schema type or `any`.
    pub fn allows_type(&self, type_name: &str) -> bool {
        self.subschemas().flat_map(|subschema| &subschema.allowed_types).any(|allowed| allowed == type_name)
    }

    pub fn expects_date_time(&self) -> bool {
        self.subschemas().any(|subschema| subschema.is_date_time)
    }

    fn subschemas(&self) -> impl Iterator<Item = &'a Subschema> {
        self.subschema_ids.iter().filter_map(|id| self.index.subschemas.get(*id))
    }

    fn declared_keys(&self) -> impl Iterator<Item = &'a str> {
        let properties = self.subschemas().flat_map(|subschema| subschema.properties.iter().flatten());
        let required_keys = self.subschemas().flat_map(|subschema| &subschema.required_keys);
        properties.map(|(name, _)| name).chain(required_keys).map(String::as_str)
    }

    /// Returns whether a key that no subschema describes counts as undeclared at this location.
    fn is_closed(&self) -> bool {
        self.subschemas().any(|subschema| subschema.properties.is_some())
            && !self.subschemas().any(|subschema| subschema.is_open)
    }

    /// Checks the keys of `value`, which is at `path`, and of its descendants, and updates `result`.
    fn check_keys<'v>(&self, value: Node<'v>, path: &mut Vec<PathSegment<'v>>, result: &mut KeyCheck) {
        if self.is_empty() {
            return;
        }
        for (item_index, item) in value.elements().enumerate() {
            if is_container(item) {
                path.push(PathSegment::Index(item_index));
                self.enter_item(item_index).check_keys(item, path, result);
                path.pop();
            }
        }
        for (key, member) in value.members() {
            let name = key.to_text();
            let member_cursor = self.enter_member(&name);
            if !self.declared_keys().any(|declared| declared == name) {
                result.has_case_variant_key |= self.declared_keys().any(|declared| key.is_case_variant_of(declared));
                if member_cursor.is_empty() && result.undeclared_key_error.is_none() && self.is_closed() {
                    result.undeclared_key_error = Some(self.refuse_undeclared_key(path, &name));
                }
            }
            if is_container(member) {
                path.push(PathSegment::Key(key));
                member_cursor.check_keys(member, path, result);
                path.pop();
            }
        }
    }

    fn refuse_undeclared_key(&self, parent_path: &[PathSegment<'_>], name: &str) -> RequestError {
        let mut field = String::new();
        for segment in parent_path {
            match segment {
                PathSegment::Key(key) => field.push_str(&key.to_text()),
                PathSegment::Index(item_index) => field.push_str(&item_index.to_string()),
            }
            field.push('.');
        }
        field.push_str(name);
        let sorted_keys = Vec::from_iter(self.declared_keys().collect::<BTreeSet<_>>());
        if sorted_keys.is_empty() {
            return build_violation_error(&field, "extra_arguments", "no fields");
        }
        build_violation_error(&field, "extra_arguments", &format!("only the fields {}", sorted_keys.join(", ")))
    }
}

fn is_container(value: Node<'_>) -> bool {
    matches!(value.kind(), Type::Object | Type::Array)
}

/// Returns `start_id` and every subschema that is reachable from it through `in_place_ids`, sorted.
fn compute_in_place_closure(subschemas: &[Subschema], start_id: SubschemaId) -> Vec<SubschemaId> {
    let mut visited_ids = BTreeSet::new();
    let mut pending_ids = vec![start_id];
    while let Some(id) = pending_ids.pop() {
        if visited_ids.insert(id)
            && let Some(subschema) = subschemas.get(id)
        {
            pending_ids.extend(&subschema.in_place_ids);
        }
    }
    visited_ids.into_iter().collect()
}

struct IndexBuilder<'a> {
    root: &'a Value,
    ids_by_address: HashMap<*const Value, SubschemaId>,
    schemas_by_id: Vec<&'a Value>,
}

impl<'a> IndexBuilder<'a> {
    /// Returns the ID of `schema`. A schema that is reached again, as through a recursive `$ref`, keeps its first ID.
    fn assign_id(&mut self, schema: &'a Value) -> SubschemaId {
        *self.ids_by_address.entry(schema).or_insert_with(|| {
            self.schemas_by_id.push(schema);
            self.schemas_by_id.len() - 1
        })
    }

    /// Resolves a `reference` of the form `#/json/pointer`. Returns `None` for any other form, such as an anchor.
    fn resolve_reference(&self, reference: &Value) -> Option<&'a Value> {
        let fragment = reference.as_str()?.strip_prefix('#')?;
        self.root.pointer(&percent_decode_str(fragment).decode_utf8().ok()?)
    }

    fn build_subschema(&mut self, schema: &'a Value) -> Subschema {
        let mut subschema = Subschema {
            allowed_types: get_allowed_types(schema),
            is_date_time: schema.get("format").is_some_and(|format| format == "date-time"),
            ..Subschema::default()
        };
        self.add_object_keywords(schema, &mut subschema);
        self.add_array_keywords(schema, &mut subschema);
        self.add_in_place_keywords(schema, &mut subschema);
        subschema
    }

    fn add_object_keywords(&mut self, schema: &'a Value, subschema: &mut Subschema) {
        if schema.get("properties").is_some() {
            let properties =
                iter_object(schema, "properties").map(|(name, child)| (name.clone(), self.assign_id(child)));
            subschema.properties = Some(properties.collect());
        }
        subschema.required_keys = iter_array(schema, "required").filter_map(Value::as_str).map(str::to_owned).collect();
        for (pattern, child) in iter_object(schema, "patternProperties") {
            subschema.pattern_properties.push((Regex::new(pattern).ok(), self.assign_id(child)));
        }
        if let Some(child) = find_non_array(schema, ["additionalProperties", "unevaluatedProperties"])
            && *child != Value::Bool(false)
        {
            subschema.additional_properties = Some(self.assign_id(child));
        }
    }

    /// Before draft 2020-12, an `items` array means `prefixItems`, and `additionalItems` then means `items`.
    fn add_array_keywords(&mut self, schema: &'a Value, subschema: &mut Subschema) {
        for child in iter_array(schema, "prefixItems").chain(iter_array(schema, "items")) {
            subschema.prefix_items.push(self.assign_id(child));
        }
        if let Some(child) = find_non_array(schema, ["items", "additionalItems"]) {
            subschema.items = Some(self.assign_id(child));
        }
    }

    fn add_in_place_keywords(&mut self, schema: &'a Value, subschema: &mut Subschema) {
        let branches = COMBINATOR_KEYWORDS.into_iter().flat_map(|keyword| iter_array(schema, keyword));
        let conditionals = CONDITIONAL_KEYWORDS.into_iter().filter_map(|keyword| schema.get(keyword));
        let dependencies = DEPENDENCY_KEYWORDS.into_iter().flat_map(|keyword| iter_object(schema, keyword));
        let dependent_schemas = dependencies.map(|(_, child)| child).filter(|child| child.is_object());
        for child in branches.chain(conditionals).chain(dependent_schemas) {
            subschema.in_place_ids.push(self.assign_id(child));
        }
        if let Some(reference) = find_non_array(schema, ["$ref", "$dynamicRef"]) {
            match self.resolve_reference(reference) {
                Some(target) => subschema.in_place_ids.push(self.assign_id(target)),
                None => subschema.is_open = true,
            }
        }
        // Next to `properties`, the alternatives only constrain the declared keys.
        if schema.get("properties").is_none() {
            subschema.is_open |= iter_array(schema, "anyOf").chain(iter_array(schema, "oneOf")).any(accepts_any_object);
        }
    }
}

/// Iterates over the array under `keyword`. The iterator is empty if `schema` has no such array.
fn iter_array<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    schema.get(keyword).and_then(Value::as_array).into_iter().flatten()
}

/// Iterates over the object under `keyword`. The iterator is empty if `schema` has no such object.
fn iter_object<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
    schema.get(keyword).and_then(Value::as_object).into_iter().flatten()
}

/// Returns the value of the first of `keywords` that is present in `schema` and is not an array.
fn find_non_array<'a>(schema: &'a Value, keywords: [&str; 2]) -> Option<&'a Value> {
    keywords.into_iter().filter_map(|keyword| schema.get(keyword)).find(|value| !value.is_array())
}

/// Returns whether `schema` allows objects and has no keyword that constrains their members.
fn accepts_any_object(schema: &Value) -> bool {
    const NON_CONSTRAINING_KEYWORDS: [&str; 4] = ["type", "title", "description", "default"];
    match schema {
        Value::Bool(accepts_all) => *accepts_all,
        Value::Object(keywords) => {
            keywords.keys().all(|keyword| NON_CONSTRAINING_KEYWORDS.contains(&keyword.as_str()))
                && get_allowed_types(schema).iter().any(|type_name| type_name == "object" || type_name == "any")
        }
        _ => false,
    }
}

/// Returns the type names that `schema` itself allows. The list is empty if `schema` delegates the type to branches or
/// a reference, and is `any` if nothing constrains the type.
fn get_allowed_types(schema: &Value) -> Vec<String> {
    if let Some(type_keyword) = schema.get("type") {
        let type_names = match type_keyword {
            Value::Array(type_names) => type_names.as_slice(),
            type_name => std::slice::from_ref(type_name),
        };
        return type_names.iter().filter_map(Value::as_str).map(str::to_owned).collect();
    }
    let constants = iter_array(schema, "enum").chain(schema.get("const"));
    let constant_types: Vec<_> = constants.map(|constant| get_constant_type(constant).to_owned()).collect();
    if !constant_types.is_empty() {
        return constant_types;
    }
    if COMBINATOR_KEYWORDS.iter().chain(&["$ref"]).any(|keyword| schema.get(keyword).is_some()) {
        return Vec::new();
    }
    vec!["any".to_owned()]
}

/// Returns the type of an `enum` or `const` value. Strings and containers count as `any`, which disables coercion.
fn get_constant_type(constant: &Value) -> &'static str {
    match constant {
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
        _ => "any",
    }
}
