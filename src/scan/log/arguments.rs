//! Writes a call's arguments as redacted JSON of bounded size.

use super::structure::{ElementFilter, KeyPath, MemberFilter};
use super::text::{MaskedText, add_value, collect_values, mask_prefix};
use super::{HIDDEN, LogMasker, MAX_TAGS, RedactionRules, TAG_BYTES};
use crate::protocol::json::{Node, Type, write_quoted};

const TRUNCATION_MARKER: &str = "…[cut]";
/// A string that is written at all may take this many bytes, so that it can be recognised.
const MIN_STRING_BYTES: usize = 40;
/// The smallest share of a budget that one member or element gets. With less available, some are omitted.
const MIN_ENTRY_BYTES: usize = 160;
/// The maximum number of members of one object that are considered when the arguments are truncated.
const MAX_MEMBERS: usize = 2048;
/// Each pattern is run on each value, so with more patterns than this the arguments are hidden whole.
const MAX_PATTERNS: usize = 256;
/// The budget under which nothing is truncated.
const UNLIMITED: usize = usize::MAX;

/// Appends `arguments` to `out`. If they exceed `max_bytes`, the longest values are truncated.
pub fn write_arguments(
    masker: &LogMasker,
    arguments: Node<'_>,
    rules: &RedactionRules,
    max_bytes: usize,
    out: &mut Vec<u8>,
) {
    let mut writer = ArgumentWriter { masker, rules, path: KeyPath::default() };
    if rules.patterns.len() > MAX_PATTERNS || rules.hides_all && arguments.kind() != Type::Object {
        return writer.write_hidden(arguments, max_bytes, out);
    }
    if arguments.raw().len() <= max_bytes {
        let start = out.len();
        writer.write_value(arguments, UNLIMITED, out);
        if out.len() - start <= max_bytes {
            return;
        }
        // The tags made the arguments too long.
        out.truncate(start);
    }
    writer.write_value(arguments, max_bytes, out);
}

/// A member of an object or an element of an array.
struct Entry<'a> {
    index: usize,
    key: Option<Node<'a>>,
    value: Node<'a>,
    /// Whether the key or a sibling marks the value as a secret.
    is_secret: bool,
}

impl Entry<'_> {
    /// Returns the length of the entry in the request, including its comma.
    fn raw_length(&self) -> usize {
        self.key.map_or(0, |key| key.raw().len() + 1) + self.value.raw().len() + 1
    }
}

struct ArgumentWriter<'a> {
    masker: &'a LogMasker,
    rules: &'a RedactionRules,
    path: KeyPath,
}

impl ArgumentWriter<'_> {
    /// Appends `node` to `out` in about `budget` bytes at most.
    fn write_value(&mut self, node: Node<'_>, budget: usize, out: &mut Vec<u8>) {
        match node.kind() {
            Type::Object => self.write_object(node, budget, out),
            Type::Array => self.write_array(node, budget, out),
            Type::Null | Type::Boolean => out.extend_from_slice(node.raw()),
            Type::Number | Type::String => {
                let (text, budget) = (node.to_text(), budget.max(MIN_STRING_BYTES));
                match mask_prefix(&text, self.rules, budget) {
                    Some(masked) => write_quoted(out, &self.fit_string(&masked.text, &masked.values, budget)),
                    None if !node.has_escapes() && node.raw().len() <= budget => out.extend_from_slice(node.raw()),
                    None => write_quoted(out, &self.fit_string(&text, &[], budget)),
                }
            }
        }
    }

    fn write_object(&mut self, object: Node<'_>, budget: usize, out: &mut Vec<u8>) {
        let mut filter = MemberFilter::new(object, Some(self.rules));
        let mut entries = object.members().enumerate().map(|(index, (key, value))| Entry {
            index,
            key: Some(key),
            value,
            is_secret: filter.is_hidden(&key.to_text()),
        });
        out.push(b'{');
        if budget == UNLIMITED {
            self.write_all_entries(entries, out);
        } else {
            let selected: Vec<_> = entries.by_ref().take(MAX_MEMBERS).collect();
            let selected_count = selected.len();
            let mut omitted_index = entries.next().map(|entry| entry.index);
            for (index, encoded) in (0..selected_count).zip(self.encode_entries(selected, budget)) {
                match encoded {
                    Some(encoded) => append_entry(out, &encoded),
                    None => omitted_index = Some(index),
                }
            }
            if let Some(index) = omitted_index {
                append_entry(out, format!("\"{TRUNCATION_MARKER}~{index}\":true").as_bytes());
            }
        }
        out.push(b'}');
    }

    fn write_array(&mut self, array: Node<'_>, budget: usize, out: &mut Vec<u8>) {
        let mut filter = ElementFilter::new(Some(self.rules));
        let entries = array.elements().enumerate().map(|(index, value)| Entry {
            index,
            key: None,
            value,
            is_secret: filter.is_hidden(value),
        });
        out.push(b'[');
        if budget == UNLIMITED {
            self.write_all_entries(entries, out);
        } else {
            // Indexes have meaning, so an array loses only its end.
            let (mut selected, mut reserved_bytes, mut is_truncated) = (Vec::new(), 0, false);
            for entry in entries {
                if reserved_bytes >= budget {
                    is_truncated = true;
                    break;
                }
                reserved_bytes += entry.raw_length().min(MIN_ENTRY_BYTES);
                selected.push(entry);
            }
            for encoded in self.encode_elements(selected, budget) {
                let Some(encoded) = encoded else {
                    is_truncated = true;
                    break;
                };
                append_entry(out, &encoded);
            }
            if is_truncated {
                append_entry(out, format!("\"{TRUNCATION_MARKER}\"").as_bytes());
            }
        }
        out.push(b']');
    }

    fn write_all_entries<'n>(&mut self, entries: impl Iterator<Item = Entry<'n>>, out: &mut Vec<u8>) {
        for entry in entries {
            if entry.index > 0 {
                out.push(b',');
            }
            self.write_entry(&entry, UNLIMITED, out);
        }
    }

    /// Encodes the members of an object, shortest first, so that long ones share what the short ones leave.
    fn encode_entries(&mut self, mut entries: Vec<Entry<'_>>, budget: usize) -> Vec<Option<Vec<u8>>> {
        entries.sort_by_key(Entry::raw_length);
        self.encode_in_order(&entries, budget)
    }

    /// Encodes the elements of an array. The short ones keep their order, so that only the last are omitted.
    fn encode_elements(&mut self, mut entries: Vec<Entry<'_>>, budget: usize) -> Vec<Option<Vec<u8>>> {
        entries.sort_by_key(|entry| entry.raw_length().max(MIN_ENTRY_BYTES));
        self.encode_in_order(&entries, budget)
    }

    /// Gives each of `entries` in turn an equal share of what remains of `budget`.
    ///
    /// The result is ordered by [`Entry::index`], and has `None` for an entry that did not fit.
    fn encode_in_order(&mut self, entries: &[Entry<'_>], budget: usize) -> Vec<Option<Vec<u8>>> {
        let mut results = vec![None; entries.len()];
        let mut remaining_bytes = budget.saturating_sub("{}".len());
        for (encoded_count, entry) in entries.iter().enumerate() {
            if remaining_bytes == 0 {
                break;
            }
            let share = remaining_bytes / (entries.len() - encoded_count);
            let mut encoded = Vec::with_capacity(MIN_ENTRY_BYTES);
            self.write_entry(entry, share.max(MIN_ENTRY_BYTES).min(remaining_bytes), &mut encoded);
            remaining_bytes = remaining_bytes.saturating_sub(encoded.len() + 1);
            if let Some(result) = results.get_mut(entry.index) {
                *result = Some(encoded);
            }
        }
        results
    }

    fn write_entry(&mut self, entry: &Entry<'_>, budget: usize, out: &mut Vec<u8>) {
        let (start, parent_length) = (out.len(), self.path.len());
        let mut is_hidden = entry.is_secret;
        if let Some(key) = entry.key {
            self.write_key(key, entry.index, (budget / 2).max(MIN_STRING_BYTES), out);
            out.push(b':');
            is_hidden |= self.rules.hides_all || self.path.push_and_match(&key.to_text(), self.rules);
        }
        let value_budget = if budget == UNLIMITED { budget } else { budget.saturating_sub(out.len() - start) };
        if is_hidden {
            self.write_hidden(entry.value, value_budget, out);
        } else {
            self.write_value(entry.value, value_budget, out);
        }
        self.path.truncate(parent_length);
    }

    /// Appends `key`. A key that was masked or truncated gets `~index`, since it may now equal another key.
    fn write_key(&self, key: Node<'_>, index: usize, budget: usize, out: &mut Vec<u8>) {
        let name = key.to_text();
        let masked = match mask_prefix(&name, self.rules, budget) {
            Some(masked) => masked,
            None if !key.has_escapes() && key.raw().len() <= budget => return out.extend_from_slice(key.raw()),
            None => MaskedText { text: name.to_string(), values: Vec::new() },
        };
        let fitted = self.fit_string(&masked.text, &masked.values, budget);
        if fitted == name && !name.contains(char::REPLACEMENT_CHARACTER) {
            write_quoted(out, &fitted);
        } else {
            write_quoted(out, &format!("{fitted}~{index}"));
        }
    }

    /// Appends `***` and the tags of the strings and numbers in `node`.
    fn write_hidden(&self, node: Node<'_>, budget: usize, out: &mut Vec<u8>) {
        let mut values = Vec::new();
        self.collect_hidden_values(node, &mut values);
        write_quoted(out, &self.fit_string(HIDDEN, &values, budget.max(MIN_STRING_BYTES)));
    }

    fn collect_hidden_values(&self, node: Node<'_>, values: &mut Vec<Vec<u8>>) {
        if matches!(node.kind(), Type::String | Type::Number) {
            let rules = (self.rules.patterns.len() <= MAX_PATTERNS).then_some(self.rules);
            for value in collect_values(&node.to_text(), rules) {
                add_value(values, &value);
            }
        }
        for child in node.members().map(|(_, value)| value).chain(node.elements()) {
            if values.len() >= MAX_TAGS {
                break;
            }
            self.collect_hidden_values(child, values);
        }
    }

    /// Returns the masked `text` and the tags of `values`, truncated to about `budget` bytes of JSON.
    fn fit_string(&self, text: &str, values: &[Vec<u8>], budget: usize) -> String {
        let (values, _) = values.split_at(values.len().min(budget / TAG_BYTES));
        let tags = self.masker.format_tags(values);
        let max_text_bytes = budget.saturating_sub(tags.len()).max(MIN_STRING_BYTES);
        let mut encoded_bytes = 0;
        for (offset, character) in text.char_indices() {
            encoded_bytes += match character {
                '"' | '\\' => 2,
                _ if character.is_ascii_control() => r"\u0000".len(),
                _ => character.len_utf8(),
            };
            if encoded_bytes > max_text_bytes {
                return [text.split_at(offset).0, TRUNCATION_MARKER, &tags].concat();
            }
        }
        [text, &tags].concat()
    }
}

/// Appends `entry` to the open object or array at the end of `out`, after a comma unless it is the first.
fn append_entry(out: &mut Vec<u8>, entry: &[u8]) {
    if !matches!(out.last(), Some(b'{' | b'[')) {
        out.push(b',');
    }
    out.extend_from_slice(entry);
}
