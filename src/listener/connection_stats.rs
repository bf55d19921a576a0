//! Counters for one connection. The monitor enforces the timeouts from them, so a request needs no timer of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use axum::response::Response;
use bytes::{Buf, Bytes};
use http_body::Body;

use crate::net::MapData;

#[derive(Default)]
pub struct ConnectionStats {
    pub requests_started: AtomicU64,
    pub requests_finished: AtomicU64,
    /// The requests that the client cancelled before their response started, since the previous check.
    pub requests_reset: AtomicU64,
    /// Whether bytes have arrived since the last request finished.
    pub has_received_bytes: AtomicBool,
    /// Whether the last write to the socket returned `Pending`.
    pub is_write_blocked: AtomicBool,
    /// The number of response body bytes that hyper has written.
    pub bytes_sent: AtomicU64,
    unsent_chunk_count: AtomicU64,
}

impl ConnectionStats {
    /// Also counts unsent chunks, because HTTP/2 flow control can block a response while the socket is writable.
    pub fn has_pending_writes(&self) -> bool {
        self.is_write_blocked.load(Relaxed) || self.unsent_chunk_count.load(Relaxed) > 0
    }

    pub fn is_idle(&self) -> bool {
        self.requests_started.load(Relaxed) == self.requests_finished.load(Relaxed) && !self.has_pending_writes()
    }
}

/// Counts a request as open until it is dropped.
pub struct RequestGuard {
    stats: Arc<ConnectionStats>,
    has_response: bool,
}

impl RequestGuard {
    pub fn new(stats: &Arc<ConnectionStats>) -> Self {
        stats.requests_started.fetch_add(1, Relaxed);
        Self { stats: stats.clone(), has_response: false }
    }

    /// Moves the guard into the body of `response`, so that the request is open until that body is dropped.
    pub fn attach_to(mut self, response: Response) -> Response<impl Body<Data = TrackedChunk, Error = axum::Error>> {
        self.has_response = true;
        response.map(|body| MapData::new(body, move |bytes| self.track_chunk(bytes)))
    }

    fn track_chunk(&self, bytes: Bytes) -> TrackedChunk {
        self.stats.unsent_chunk_count.fetch_add(1, Relaxed);
        TrackedChunk { bytes, stats: self.stats.clone() }
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.stats.requests_finished.fetch_add(1, Relaxed);
        self.stats.has_received_bytes.store(false, Relaxed);
        if !self.has_response {
            self.stats.requests_reset.fetch_add(1, Relaxed);
        }
    }
}

/// A chunk of a response body. hyper holds it until it is sent, which can be long after the body is dropped.
pub struct TrackedChunk {
    bytes: Bytes,
    stats: Arc<ConnectionStats>,
}

impl Buf for TrackedChunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.stats.bytes_sent.fetch_add(count as u64, Relaxed);
        self.bytes.advance(count);
    }
}

impl Drop for TrackedChunk {
    fn drop(&mut self) {
        self.stats.unsent_chunk_count.fetch_sub(1, Relaxed);
    }
}
