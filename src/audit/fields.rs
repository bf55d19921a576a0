//! The members of one audit line. Empty values are left out, and no field can grow without bound.

use crate::protocol::json::write_quoted;
use crate::scan::{LogMasker, mask_and_truncate};

const MAX_LIST_ITEMS: usize = 64;
/// A sequence of `,"key":value`.
pub struct Fields<'a> {
    masker: &'a LogMasker,
    bytes: Vec<u8>,
}

impl<'a> Fields<'a> {
    pub fn new(masker: &'a LogMasker) -> Self {
        Self { masker, bytes: Vec::with_capacity(768) }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn add_key(&mut self, key: &str) -> &mut Vec<u8> {
        for part in [b",\"", key.as_bytes(), b"\":"] {
            self.bytes.extend_from_slice(part);
        }
        &mut self.bytes
    }

    /// Appends `members`, which another `Fields` wrote.
    pub fn append_members(&mut self, members: &[u8]) {
        self.bytes.extend_from_slice(members);
    }

    /// `value` must be JSON text that is already masked.
    pub fn add_json(&mut self, key: &str, value: &[u8]) {
        if !value.is_empty() {
            self.add_key(key).extend_from_slice(value);
        }
    }

    pub fn add_number(&mut self, key: &str, value: impl itoa::Integer) {
        self.add_json(key, itoa::Buffer::new().format(value).as_bytes());
    }

    /// `text` must come from callward or the operator, or be already masked.
    pub fn add_trusted(&mut self, key: &str, text: &str) {
        if !text.is_empty() {
            write_quoted(self.add_key(key), text);
        }
    }

    /// Masks `text`, which comes from an issuer, a certificate or a server.
    pub fn add_masked(&mut self, key: &str, text: &str) {
        self.add_trusted(key, &mask_and_truncate(self.masker, text));
    }

    pub fn add_masked_list<T: AsRef<str>>(&mut self, key: &str, items: impl IntoIterator<Item = T>) {
        let items = items
            .into_iter()
            .take(MAX_LIST_ITEMS)
            .map(|item| mask_and_truncate(self.masker, item.as_ref()).into_owned());
        let items: Vec<_> = items.collect();
        if !items.is_empty() {
            self.add_json(key, serde_json::Value::from(items).to_string().as_bytes());
        }
    }
}
