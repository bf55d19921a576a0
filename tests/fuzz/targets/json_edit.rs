//! Splicing edits into the bytes gives the value that the same edits give on a tree.
#![no_main]

use callward::protocol::json::{Document, Edits, Node, Type};
use serde_json::{Value, json};

const KEYS: [&str; 4] = ["a", "b", "_meta", "\"é"];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((choices, text)) = data.split_first_chunk::<16>() else { return };
    let Ok(document) = Document::parse_with_max_depth(text.to_vec().into(), 100) else { return };
    let (mut edits, mut choices) = (Edits::default(), choices.iter().cycle());
    let expected = edit(document.root(), &mut edits, &mut || usize::from(*choices.next().unwrap()));
    let edited = Document::parse(edits.apply(document.bytes())).unwrap();
    assert_eq!(edited.root().to_value(), expected);
});

/// Chooses edits at and below `node`, and returns what it should become.
fn edit(node: Node<'_>, edits: &mut Edits, choose: &mut impl FnMut() -> usize) -> Value {
    let choice = choose();
    match (choice % 8, node.kind()) {
        (0, _) => {
            // Edits inside a replaced value must be dropped.
            node.elements().for_each(|item| drop(edit(item, edits, choose)));
            edits.replace(node, "[0]");
            json!([0])
        }
        (1, _) => {
            let path: Vec<_> = (0..choice / 8 % 3).map(|_| KEYS[choose() % KEYS.len()]).collect();
            edits.set_members(node, &path, &[("a", "1"), ("b", "2")]);
            let mut value = node.to_value();
            let object = path.iter().fold(&mut value, |value, key| &mut as_object(value)[key]);
            as_object(object)["a"] = json!(1);
            object["b"] = json!(2);
            value
        }
        (_, Type::Array) => {
            let mut kept = Vec::new();
            let items: Vec<_> = node.elements().map(|item| edit(item, edits, choose)).collect();
            let mut items = items.into_iter();
            edits.retain_elements(node, |_| {
                let keep = !choose().is_multiple_of(3);
                kept.extend(items.next().filter(|_| keep));
                keep
            });
            kept.into()
        }
        (_, Type::Object) => {
            let mut kept: serde_json::Map<_, _> =
                node.members().map(|(key, value)| (key.as_str().unwrap().into(), edit(value, edits, choose))).collect();
            edits.retain_members(node, |key| {
                !choose().is_multiple_of(3) || kept.remove(&*key.as_str().unwrap()).is_none()
            });
            kept.into()
        }
        _ => node.to_value(),
    }
}

fn as_object(value: &mut Value) -> &mut Value {
    if !value.is_object() {
        *value = json!({});
    }
    value
}
