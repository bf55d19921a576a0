//! The `limits` section.

use std::time::Duration;

use super::{Field, Table};
use crate::api::BodyLimits;
use crate::listener::ConnectionLimits;
use crate::protocol::json::DEFAULT_MAX_DEPTH;
use crate::upstream::ReplyLimits;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub body: BodyLimits,
    pub reply: ReplyLimits,
    pub connection: ConnectionLimits,
    pub buffered_bytes: usize,
    pub shutdown_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self::from_table(None)
    }
}

impl Limits {
    pub(super) fn read(root: &Table<'_>) -> Self {
        let Some(table) = root.get("limits").and_then(Field::read_table) else { return Self::default() };
        let limits = Self::from_table(Some(&table));
        table.reject_unknown_keys();
        if limits.max_message_bytes() > limits.buffered_bytes {
            table.field.report_warning(
                format!(
                    "`buffered_bytes` ({}) is less than the maximum message size ({})",
                    limits.buffered_bytes,
                    limits.max_message_bytes()
                ),
                "raise it, or lower `request_bytes` and `response_bytes`",
            );
        }
        limits
    }

    /// Reads each limit from `table`, with its default for an absent key.
    fn from_table(table: Option<&Table<'_>>) -> Self {
        let get = |key| table?.get(key);
        let read_size = |key, max_gib, default| get(key).and_then(|field| field.read_size(max_gib)).unwrap_or(default);
        let read_integer =
            |key, range, default| get(key).and_then(|field| field.read_integer(range)).unwrap_or(default);
        let read_timeout = |key, default_seconds| {
            get(key).and_then(Field::read_duration).unwrap_or(Duration::from_secs(default_seconds))
        };
        let body = BodyLimits {
            request_bytes: read_size("request_bytes", 1, 4 << 20),
            body_timeout: read_timeout("body_timeout", 30),
        };
        Self {
            body,
            reply: ReplyLimits {
                response_bytes: read_size("response_bytes", 1, 32 << 20),
                json_depth: read_integer("json_depth", 8..=512, DEFAULT_MAX_DEPTH),
            },
            connection: ConnectionLimits {
                connections: read_integer("connections", 1..=1_000_000, 10_000),
                handshake_timeout: read_timeout("handshake_timeout", 10),
                header_timeout: read_timeout("header_timeout", 10),
                write_timeout: body.body_timeout,
            },
            buffered_bytes: read_size("buffered_bytes", 1024, 512 << 20),
            // The default is below Kubernetes' default termination grace period of 30 s.
            shutdown_timeout: read_timeout("shutdown_timeout", 25),
        }
    }

    pub fn max_message_bytes(&self) -> usize {
        self.body.request_bytes.max(self.reply.response_bytes)
    }
}
