//! Keeps the keys of an object distinct when they are masked.

use std::collections::{HashMap, HashSet};

use crate::protocol::json::{Node, unescape_string};
use crate::scan::detectors::slice_range;
use crate::scan::mask::Masks;

/// Adds the masks of `keys` of `object` to `masks`. A key that would equal another gets `~2`, `~3` and so on.
pub fn mask_keys_distinctly(object: Node<'_>, keys: Vec<(Node<'_>, Masks)>, masks: &mut Masks) {
    let mut taken: HashSet<String> = object.members().filter_map(|(key, _)| Some(key.as_str()?.into_owned())).collect();
    let mut last_suffix = HashMap::new();
    for (key, key_masks) in keys {
        let inside = key.span().start + 1..key.span().end - 1;
        let mut raw = key_masks.relative_to(inside.start).apply_to(slice_range(key.document().bytes(), inside.clone()));
        let name = unescape_string(&raw);
        let (count, mut suffix) = (last_suffix.entry(name.clone()).or_insert(1u64), String::new());
        while !taken.insert(format!("{name}{suffix}")) {
            *count += 1;
            suffix = format!("~{count}");
        }
        raw.extend(suffix.bytes());
        masks.add_replacement(inside, raw);
    }
}
