//! Our reader accepts what serde_json accepts and reads the same value, except that it refuses duplicate keys.
#![no_main]

use std::collections::HashSet;
use std::fmt;

use callward::protocol::json::{Document, JsonErrorKind, Node};
use callward::protocol::rpc::Envelope;
use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = data.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(data);
    let theirs = serde_json::from_slice::<Distinct>(text);
    // serde_json stops one level before our default.
    match Document::parse_with_max_depth(data.to_vec().into(), 127) {
        Ok(document) if document.has_lone_surrogate() => {
            assert!(theirs.is_err());
            serde_json::from_slice::<IgnoredAny>(text).unwrap();
            check_spans(document.root());
        }
        // The two round differently at the very edge of a double's range.
        Ok(_) if theirs.as_ref().is_err_and(|error| error.to_string().contains("out of range")) => {}
        Ok(document) => {
            theirs.unwrap();
            let value: Value = serde_json::from_slice(text).unwrap();
            assert_eq!(document.root().to_value(), value);
            assert_eq!(document.root().raw(), text.trim_ascii());
            check_spans(document.root());
            if let Ok(Envelope::Request { method, .. }) = Envelope::parse(document.root()) {
                assert_eq!(method.to_value(), value["method"]);
            }
        }
        Err(error) => {
            assert!(theirs.is_err() || error.kind == JsonErrorKind::NumberRange, "{error}");
            assert!(error.offset <= text.len());
        }
    }
});

/// Each value's own bytes mean that value, and each key finds its own value.
fn check_spans(node: Node<'_>) {
    let sorted = |node: Node<'_>| {
        let mut text = Vec::new();
        node.write_canonical(&mut text);
        text
    };
    assert_eq!(sorted(Document::parse(node.raw().to_vec()).unwrap().root()), sorted(node));
    for (key, value) in node.members() {
        assert_eq!(node.get(&key.as_str().unwrap()).unwrap().span(), value.span());
        check_spans(value);
    }
    node.elements().for_each(check_spans);
}

/// Any JSON value without a duplicate key.
struct Distinct;

impl<'de> Deserialize<'de> for Distinct {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($scalar:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $scalar)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Distinct {
    type Value = Self;

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((key, Self)) = members.next_entry::<String, Self>()? {
            if !seen.insert(key) {
                return Err(A::Error::custom("duplicate key"));
            }
        }
        Ok(self)
    }
}
