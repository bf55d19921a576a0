//! The ID that identifies one request in responses, audit records and traces.

use std::fmt;

/// A random version 4 UUID, formatted without hyphens so that it is also a valid trace ID.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RequestId {
    uuid: uuid::Uuid,
    hex: [u8; 32],
}

impl RequestId {
    pub fn random() -> Self {
        let uuid = uuid::Builder::from_random_bytes(rand::random()).into_uuid();
        let mut hex = [0; 32];
        uuid.simple().encode_lower(&mut hex);
        Self { uuid, hex }
    }

    #[expect(clippy::expect_used, reason = "`hex` contains only ASCII digits and letters")]
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.hex).expect("hexadecimal digits are UTF-8")
    }

    pub fn to_bytes(self) -> [u8; 16] {
        self.uuid.into_bytes()
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}
