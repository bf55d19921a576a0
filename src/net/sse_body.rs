//! Reads a response body as server-sent events.

use http_body_util::BodyExt;

use super::ResponseBody;
use crate::protocol::sse::{Event, EventTooLarge, Reader};
use crate::types::format_error_chain;

#[derive(Debug, thiserror::Error)]
#[error("reading the event stream failed: {}", format_error_chain(.0))]
pub struct SseReadError(hyper::Error);

/// Parsing an event and waiting for bytes are separate calls, so that the wait can have its own timeout.
pub struct SseBody {
    body: ResponseBody,
    reader: Reader,
}

impl SseBody {
    pub fn new(body: ResponseBody, max_event_bytes: usize) -> Self {
        Self { body, reader: Reader::new(max_event_bytes) }
    }

    /// Returns the next complete event in the buffer.
    pub fn next_buffered_event(&mut self) -> Result<Option<Event>, EventTooLarge> {
        self.reader.next_event()
    }

    /// Returns the number of buffered bytes of an incomplete event.
    pub fn buffered_bytes(&self) -> usize {
        self.reader.buffered_bytes()
    }

    /// Reads the next frame into the buffer. Returns false at the end of the body.
    pub async fn read_frame(&mut self) -> Result<bool, SseReadError> {
        let Some(frame) = self.body.frame().await else { return Ok(false) };
        let frame = frame.map_err(SseReadError)?;
        // A frame without data contains trailers, which are ignored.
        if let Ok(data) = frame.into_data() {
            self.reader.push(data);
        }
        Ok(true)
    }
}
