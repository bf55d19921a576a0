//! The state that decides whether and when an event stream is resumed.

use std::time::{Duration, Instant};

use http::HeaderValue;

use crate::protocol::sse::Event;

const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A request fails once its stream has had more consecutive connection failures than this.
const MAX_FAILURES: u32 = 4;

/// The position of one stream, across all of its connections.
pub struct ResumeState {
    pub last_event_id: Option<HeaderValue>,
    /// When the stream started or last received an event ID.
    last_progress: Instant,
    /// The delay that the server requested in a `retry` field.
    requested_delay: Duration,
    failure_count: u32,
}

impl ResumeState {
    pub fn new(now: Instant) -> Self {
        Self { last_event_id: None, last_progress: now, requested_delay: Duration::ZERO, failure_count: 0 }
    }

    /// Records the `retry` and `id` fields of `event`. An ID that is empty or not a valid header value makes the
    /// stream non-resumable.
    pub fn record_event(&mut self, event: &Event, now: Instant) {
        if let Some(milliseconds) = event.retry {
            self.requested_delay = Duration::from_millis(milliseconds);
        }
        if let Some(id) = &event.id {
            self.last_event_id = match HeaderValue::try_from(id) {
                Ok(id) if !id.is_empty() => Some(id),
                _ => None,
            };
            self.last_progress = now;
            self.reset_failures();
        }
    }

    pub fn record_failure(&mut self) {
        self.failure_count = self.failure_count.saturating_add(1);
    }

    pub fn reset_failures(&mut self) {
        self.failure_count = 0;
    }

    /// Whether a request's stream should be resumed. `timeout` limits the time since the last event ID.
    pub fn can_resume(&self, timeout: Duration, now: Instant) -> bool {
        self.last_event_id.is_some() && self.failure_count <= MAX_FAILURES && now - self.last_progress < timeout
    }

    pub fn reconnect_delay(&self) -> Duration {
        let backoff = INITIAL_BACKOFF.saturating_mul(2_u32.saturating_pow(self.failure_count));
        backoff.max(self.requested_delay).min(MAX_BACKOFF)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_doubles_and_respects_retry_up_to_the_maximum() {
        for (failure_count, retry, expected_ms) in
            [(0, None, 500), (3, None, 4000), (40, None, 60_000), (0, Some(3000), 3000), (0, Some(u64::MAX), 60_000)]
        {
            let now = Instant::now();
            let mut state = ResumeState { failure_count, ..ResumeState::new(now) };
            state.record_event(&Event { retry, ..Event::default() }, now);
            assert_eq!(state.reconnect_delay(), Duration::from_millis(expected_ms));
        }
    }

    #[test]
    fn resuming_needs_an_event_id_few_failures_and_recent_progress() {
        for (id, failure_count, elapsed_seconds, expected) in [
            (Some("7"), 4, 9, true),
            (Some("7"), 5, 0, false),
            (Some("7"), 0, 10, false),
            (Some(""), 0, 0, false),
            (None, 0, 0, false),
        ] {
            let start = Instant::now();
            let mut state = ResumeState::new(start);
            state.record_event(&Event { id: id.map(Into::into), ..Event::default() }, start);
            for _ in 0..failure_count {
                state.record_failure();
            }
            let now = start + Duration::from_secs(elapsed_seconds);
            assert_eq!(state.can_resume(Duration::from_secs(10), now), expected, "{id:?} {failure_count}");
        }
    }
}
