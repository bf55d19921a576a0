//! Adapts [`Node`] to the `jsonschema` crate, so that it validates the bytes that are forwarded and builds no tree.

use std::borrow::Cow;
use std::cell::Cell;

use jsonschema::JsonType;
use jsonschema::json::{Array, Json, JsonNumber, NodeIdentity, Object};
use serde_json::{Number, Value};

use crate::protocol::json::{Document, Elements, Members, Node, Type, parse_double, quote_string};

thread_local! {
    /// How many more errors `jsonschema` may create. At zero every container appears empty, which ends its traversal.
    static REMAINING_ERROR_COUNT: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Limits the errors that validation creates on this thread, until the guard is dropped.
///
/// A validation that reaches the limit skips values. Use the guard only on a value that is known to be invalid.
pub struct ErrorLimitGuard(());

impl ErrorLimitGuard {
    pub fn new(max_errors: usize) -> Self {
        REMAINING_ERROR_COUNT.set(max_errors);
        Self(())
    }

    pub fn is_limit_reached(&self) -> bool {
        is_error_limit_reached()
    }
}

impl Drop for ErrorLimitGuard {
    fn drop(&mut self) {
        REMAINING_ERROR_COUNT.set(usize::MAX);
    }
}

fn is_error_limit_reached() -> bool {
    REMAINING_ERROR_COUNT.get() == 0
}

/// The type parameter that makes a `jsonschema` validator accept an [`Instance`].
pub struct IndexedJson;

/// A value under validation.
#[derive(Clone, Copy)]
pub struct Instance<'a>(pub Node<'a>);

impl Json for IndexedJson {
    type Node<'a> = Instance<'a>;
    type PreparedKey = String;
    type StringBuffer = ();

    const KEYS_PER_LOOKUP: usize = 16;
    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.to_owned()
    }

    /// Passes the property name `string` to `validate` as a value, for the `propertyNames` keyword.
    #[expect(clippy::expect_used, reason = "a quoted key is valid JSON, and no longer than the document it came from")]
    fn with_string_node<T>((): &mut (), string: &str, validate: impl FnOnce(Instance<'_>) -> T) -> T {
        let document = Document::parse(quote_string(string)).expect("a quoted string is valid JSON");
        validate(Instance(document.root()))
    }
}

impl<'a> jsonschema::json::Node<'a, IndexedJson> for Instance<'a> {
    type Object = Container<'a>;
    type Array = Container<'a>;
    type Number = NumberLiteral<'a>;

    fn as_object(&self) -> Option<Container<'a>> {
        if self.0.kind() == Type::Object { Some(Container(self.0)) } else { None }
    }

    fn as_array(&self) -> Option<Container<'a>> {
        if self.0.kind() == Type::Array { Some(Container(self.0)) } else { None }
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        self.0.as_str()
    }

    fn as_number(&self) -> Option<NumberLiteral<'a>> {
        self.0.as_number_literal().map(NumberLiteral)
    }

    fn as_boolean(&self) -> Option<bool> {
        self.0.as_bool()
    }

    fn is_null(&self) -> bool {
        self.0.kind() == Type::Null
    }

    fn json_type(&self) -> JsonType {
        match self.0.kind() {
            Type::Null => JsonType::Null,
            Type::Boolean => JsonType::Boolean,
            Type::Number => JsonType::Number,
            Type::String => JsonType::String,
            Type::Array => JsonType::Array,
            Type::Object => JsonType::Object,
        }
    }

    fn to_value(&self) -> Cow<'a, Value> {
        Cow::Owned(self.0.to_value())
    }

    /// `jsonschema` calls this once for each error, so it counts the errors. It returns `null` instead of a copy of the
    /// value, because a refusal never contains the value.
    fn lazy_value(&self) -> jsonschema_value::LazyInstance<'a> {
        REMAINING_ERROR_COUNT.set(REMAINING_ERROR_COUNT.get().saturating_sub(1));
        jsonschema_value::LazyInstance::Ready(Cow::Owned(Value::Null))
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Some(NodeIdentity::new(self.0.raw().as_ptr().addr()))
    }
}

/// An object or an array.
pub struct Container<'a>(Node<'a>);

/// Iterates over the children of a container until the error limit is reached.
pub struct Children<I>(I);

impl<'a> Iterator for Children<Members<'a>> {
    type Item = (Cow<'a, str>, Instance<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        if is_error_limit_reached() {
            return None;
        }
        let (key, value) = self.0.next()?;
        Some((key.to_text(), Instance(value)))
    }
}

impl<'a> Iterator for Children<Elements<'a>> {
    type Item = Instance<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        if is_error_limit_reached() {
            return None;
        }
        self.0.next().map(Instance)
    }
}

impl<'a> Object<'a, IndexedJson> for Container<'a> {
    type Node = Instance<'a>;
    type MemberName = Cow<'a, str>;
    type MembersIter = Children<Members<'a>>;

    fn len(&self) -> usize {
        self.0.members().count()
    }

    fn get(&self, key: &String) -> Option<Instance<'a>> {
        if is_error_limit_reached() {
            return None;
        }
        self.0.get(key).map(Instance)
    }

    fn members(&self) -> Self::MembersIter {
        Children(self.0.members())
    }
}

impl<'a> Array<'a, IndexedJson> for Container<'a> {
    type Node = Instance<'a>;
    type ElementsIter = Children<Elements<'a>>;

    fn len(&self) -> usize {
        self.0.elements().count()
    }

    fn elements(&self) -> Self::ElementsIter {
        Children(self.0.elements())
    }
}

/// The raw text of a number in a [`Document`]. The JSON reader has verified that it is within the range of a double.
pub struct NumberLiteral<'a>(&'a str);

impl JsonNumber for NumberLiteral<'_> {
    fn as_u64(&self) -> Option<u64> {
        self.0.parse().ok()
    }

    fn as_i64(&self) -> Option<i64> {
        self.0.parse().ok()
    }

    fn as_f64(&self) -> Option<f64> {
        self.0.parse().ok()
    }

    fn as_str(&self) -> Cow<'_, str> {
        self.0.into()
    }

    fn to_number(&self) -> Cow<'_, Number> {
        if let Some(integer) = self.as_u64() {
            return Cow::Owned(integer.into());
        }
        if let Some(integer) = self.as_i64() {
            return Cow::Owned(integer.into());
        }
        Cow::Owned(parse_double(self.0))
    }
}
