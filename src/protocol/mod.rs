//! The wire formats: strict JSON, JSON-RPC, MCP constants and server-sent events. This module does no I/O.

pub mod handshake;
pub mod headers;
pub mod json;
pub mod mcp;
pub mod rpc;
pub mod sse;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// Returns the capacity to reserve for a growing buffer of `length` bytes. Above an eighth of `max_bytes`, it is all of
/// `max_bytes`: pages that are never written use no physical memory, whereas the copies from repeated doubling do.
pub fn get_buffer_capacity(length: usize, max_bytes: usize) -> usize {
    if length > max_bytes / 8 { max_bytes.max(length) } else { length }
}
