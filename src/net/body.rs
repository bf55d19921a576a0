//! Reads a complete body within its limits, and accounts for the memory of response bodies.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

use super::MemoryBudget;
use crate::protocol::get_buffer_capacity;
use crate::types::{RequestError, format_error_chain};

/// A body of up to this size is covered by the fixed reservation of its request.
pub const SMALL_BODY_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the body is larger than {0} bytes")]
    TooLarge(usize),
    #[error("the body is truncated: {0}")]
    Truncated(String),
    #[error(transparent)]
    Overloaded(RequestError),
}

/// Reads `body` to its end. Memory is reserved from `budget` as bytes arrive, so a `Content-Length` header alone
/// reserves nothing.
pub async fn read_body<B>(mut body: B, max_bytes: usize, budget: &MemoryBudget) -> Result<Bytes, BodyError>
where
    B: Body<Data = Bytes, Error: std::error::Error> + Unpin,
{
    let declared_length = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if declared_length > max_bytes {
        return Err(BodyError::TooLarge(max_bytes));
    }
    let mut first_chunk = Bytes::new();
    let mut buffer = Vec::new();
    let mut reservation = None;
    while !body.is_end_stream() {
        let Some(frame) =
            body.frame().await.transpose().map_err(|error| BodyError::Truncated(format_error_chain(&error)))?
        else {
            break;
        };
        let Ok(chunk) = frame.into_data() else { continue };
        let length = first_chunk.len() + buffer.len() + chunk.len();
        if length > max_bytes {
            return Err(BodyError::TooLarge(max_bytes));
        }
        if length > SMALL_BODY_BYTES {
            let reservation = reservation.get_or_insert_with(|| budget.create_reservation());
            reservation.grow_to(length).await.map_err(BodyError::Overloaded)?;
        }
        // A body of one chunk is not copied.
        if length == chunk.len() {
            first_chunk = chunk;
        } else {
            let capacity = if declared_length > 0 { declared_length } else { get_buffer_capacity(length, max_bytes) };
            buffer.reserve(capacity.saturating_sub(buffer.len()));
            buffer.extend_from_slice(&std::mem::take(&mut first_chunk));
            buffer.extend_from_slice(&chunk);
        }
    }
    let bytes = if buffer.is_empty() { first_chunk } else { buffer.into() };
    Ok(match reservation {
        Some(reservation) => reservation.attach_to(bytes),
        None => bytes,
    })
}

/// Counts `body` against the memory limit until the client has read it, even if it is a masked or rewrapped copy.
pub fn track_body_memory(body: axum::body::Body, get_budget: impl FnOnce() -> MemoryBudget) -> axum::body::Body {
    if body.size_hint().upper().is_some_and(|length| length <= SMALL_BODY_BYTES as u64) {
        return body;
    }
    let budget = get_budget();
    // Bytes that already have a reservation are never unique.
    let reserve_chunk = move |bytes: Bytes| {
        if bytes.len() > SMALL_BODY_BYTES && bytes.is_unique() {
            budget.force_reserve(bytes.len()).attach_to(bytes)
        } else {
            bytes
        }
    };
    axum::body::Body::new(MapData::new(body, reserve_chunk))
}

/// Like `BodyExt::map_frame`, but it preserves the size hint, so `transform` must not change the length.
pub struct MapData<B, F> {
    body: B,
    transform: F,
}

impl<B, F> MapData<B, F> {
    pub fn new(body: B, transform: F) -> Self {
        Self { body, transform }
    }
}

impl<B: Body + Unpin, D: Buf, F: FnMut(B::Data) -> D + Unpin> Body for MapData<B, F> {
    type Data = D;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<D>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(context).map_ok(|frame| frame.map_data(&mut self.transform))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
