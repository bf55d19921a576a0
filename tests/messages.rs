//! Property tests of the JSON reader, JSON edits and the SSE reader, with a fixed seed.
#![allow(clippy::unwrap_used, clippy::panic, clippy::indexing_slicing)]

#[path = "support/json_texts.rs"]
mod json_texts;

use bytes::Bytes;
use callward::protocol::json::{Document, Edits, JsonErrorKind};
use callward::protocol::sse::{Event, Reader};
use json_texts::any_json_text;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

/// Parses `text` with both parsers. They may differ only on unpaired surrogates, a byte-order mark and duplicate keys.
fn compare_with_serde_json(text: &[u8]) {
    match (Document::parse(text.to_vec()), serde_json::from_slice::<Value>(text)) {
        (Ok(actual), Ok(expected)) => assert_eq!(actual.root().to_value(), expected),
        (Ok(actual), Err(_)) => assert!(actual.has_lone_surrogate() || text.starts_with("\u{FEFF}".as_bytes())),
        (Err(error), Ok(_)) => assert_eq!(error.kind, JsonErrorKind::DuplicateKey),
        (Err(_), Err(_)) => {}
    }
}

fn parse_events(chunks: impl IntoIterator<Item = Vec<u8>>) -> Vec<Event> {
    let (mut reader, mut events) = (Reader::new(1 << 20), Vec::new());
    for chunk in chunks {
        reader.push(chunk.into());
        events.extend(std::iter::from_fn(|| reader.next_event().unwrap()));
    }
    events
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn valid_json_parses_like_serde_json_and_keeps_its_bytes(text in any_json_text()) {
        compare_with_serde_json(text.as_bytes());
        let document = Document::parse(text.clone()).unwrap();
        prop_assert_eq!(document.root().raw_json(), text.as_str());
        prop_assert_eq!(Edits::default().apply(document.bytes()), text.as_bytes());
    }

    #[test]
    fn mutated_json_is_accepted_only_if_serde_json_accepts_it(text in any_json_text(), index: Index) {
        let (text, offset) = (text.as_bytes(), index.index(text.len()));
        compare_with_serde_json(&text[..offset]);
        for byte in b"\"\\{}[],:.-+e09u \n\0\x7f\x80\xff" {
            compare_with_serde_json(&[&text[..offset], &[*byte], &text[offset + 1..]].concat());
            compare_with_serde_json(&[&text[..offset], &[*byte], &text[offset..]].concat());
        }
    }

    #[test]
    fn edits_change_only_the_targeted_values(items in prop::collection::vec((any_json_text(), any::<bool>()), 0..6), other in any_json_text()) {
        let list: Vec<_> = items.iter().map(|(item, _)| item.as_str()).collect();
        let document = Document::parse(format!("{{\"list\":[ {} ],\"other\":{other} }}", list.join(" , "))).unwrap();
        let (mut edits, mut keep_flags) = (Edits::default(), items.iter().map(|(_, keep)| *keep));
        edits.retain_elements(document.root().get("list").unwrap(), |_| keep_flags.next().unwrap());
        edits.set(document.root(), &["new", "inner"], "1");
        let edited = Document::parse(edits.apply(document.bytes())).unwrap();
        let expected_items = items.iter().filter(|(_, keep)| *keep).map(|(item, _)| item.as_str());
        prop_assert!(edited.root().get("list").unwrap().elements().map(|item| item.raw_json()).eq(expected_items));
        prop_assert_eq!(edited.root().get("other").unwrap().raw_json(), other);
        prop_assert_eq!(edited.root().get("new").unwrap().to_value(), json!({"inner": 1}));
    }

    #[test]
    fn sse_events_do_not_depend_on_chunk_boundaries(stream in "\u{FEFF}?((data|id|event|retry|x|)(: ?|)[a1é]{0,3}(\n|\r|\r\n){1,2}){0,12}") {
        let (bytes, expected_events) = (stream.as_bytes(), parse_events([stream.clone().into_bytes()]));
        prop_assert_eq!(&parse_events(bytes.iter().map(|byte| vec![*byte])), &expected_events);
        for offset in 0..bytes.len() {
            prop_assert_eq!(&parse_events([bytes[..offset].to_vec(), bytes[offset..].to_vec()]), &expected_events);
        }
    }

    #[test]
    fn sse_event_round_trips_through_encode_and_parse(text in any_json_text()) {
        let event = Event { id: Some("a".into()), retry: Some(5), name: None, data: Some(Bytes::from(text.replace('\r', "\n"))) };
        prop_assert_eq!(parse_events(event.clone().encode().map(Vec::from)), [event]);
    }
}

#[test]
fn excessive_nesting_and_out_of_range_numbers_are_rejected() {
    let parse_nested =
        |depth: usize| Document::parse("[".repeat(depth) + &"]".repeat(depth)).map(drop).map_err(|error| error.kind);
    assert_eq!(
        (parse_nested(128), parse_nested(129), parse_nested(1_000_000)),
        (Ok(()), Err(JsonErrorKind::TooDeep), Err(JsonErrorKind::TooDeep))
    );
    assert_eq!(Document::parse("1e999").err().map(|error| error.kind), Some(JsonErrorKind::NumberRange));
}

#[test]
fn number_close_to_the_largest_double_converts_to_a_number() {
    // These round to `f64::MAX`, but `serde_json` does not parse all of them.
    for literal in ["1.7976931348623157e308", "1.7976931348623158e308", "1.797693134862315807e308"] {
        assert_eq!(Document::parse(literal).unwrap().root().to_value(), json!(f64::MAX), "{literal}");
    }
}

#[test]
fn canonical_form_of_stored_fingerprints_is_stable() {
    let document = Document::parse(r#"{"b": [1.0, "\u0041", null, []], "\u0061": {"d": true, "c": {}}}"#).unwrap();
    let mut canonical_form = Vec::new();
    document.root().write_canonical(&mut canonical_form);
    assert_eq!(str::from_utf8(&canonical_form), Ok(r#"{"a",{"c",{},"d",true,},"b",[1.0,"A",null,[],],}"#));
}

#[test]
fn removal_overrides_replacement_of_the_same_item() {
    let (document, mut edits) = (Document::parse("[1,2]").unwrap(), Edits::default());
    edits.replace(document.root().elements().next().unwrap(), "0");
    edits.retain_elements(document.root(), |item| item.raw() == b"2");
    assert_eq!(edits.apply(document.bytes()), "[2]");
}
