//! The HTTP client, PEM files and the memory limit for bodies. The client never follows a redirect or resends a request
//! that the server may have received.

mod body;
mod client;
mod connector;
mod memory_limit;
mod memory_waiters;
pub mod pem;
mod server_verifier;
mod sse_body;
mod tls_error;

pub use body::{BodyError, MapData, SMALL_BODY_BYTES, read_body, track_body_memory};
pub use client::{ClientError, HttpClient, ResponseBody, SendError};
pub use connector::{ClientTls, Destination, is_loopback, redact_url};
pub use memory_limit::{MemoryBudget, MemoryLimits, Reservation};
pub use sse_body::{SseBody, SseReadError};
pub use tls_error::TlsError;

/// Returns the cryptography provider for all TLS connections.
pub fn get_crypto_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

/// Returns a small index that is unique to the current thread, for sharding state by worker.
pub fn get_thread_index() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SLOT: usize = NEXT.fetch_add(1, Ordering::Relaxed));
    SLOT.with(|slot| *slot)
}
