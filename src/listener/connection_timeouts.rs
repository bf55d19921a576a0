//! The state machine for the header, write and idle timeouts of one connection, and for its stream reset limit.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::connection_stats::ConnectionStats;
use super::{ConnectionLimits, MAX_STREAMS};

/// Longer than the idle timeout of common clients, so that the client closes the connection first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// Each reset stream writes an audit record and costs the client nothing. A client may reset `MAX_STREAMS` streams at
/// once, and after that this many per check.
const RESETS_PER_CHECK: u64 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionAction {
    Continue,
    /// Completes the open requests and accepts no new ones.
    Drain,
    Close,
}

pub struct ConnectionTimeouts {
    limits: ConnectionLimits,
    is_http2: bool,
    /// The values of the counters in [`ConnectionStats`] at the previous check.
    last_requests_started: u64,
    last_bytes_sent: u64,
    idle_since: Instant,
    /// The last check at which the client had read response bytes, or none were pending.
    stalled_since: Instant,
    /// The start of the request header that is still incomplete, if there is one.
    header_started_at: Option<Instant>,
    recent_reset_count: u64,
}

impl ConnectionTimeouts {
    /// The header timeout of the first request starts at `now`.
    pub fn new(limits: ConnectionLimits, is_http2: bool, now: Instant) -> Self {
        Self {
            limits,
            is_http2,
            last_requests_started: 0,
            last_bytes_sent: 0,
            idle_since: now,
            stalled_since: now,
            header_started_at: Some(now),
            recent_reset_count: 0,
        }
    }

    /// Advances the state to `now`, and returns the action that the timeouts or a shutdown require.
    pub fn check_timeouts(
        &mut self,
        stats: &ConnectionStats,
        is_shutting_down: bool,
        now: Instant,
    ) -> ConnectionAction {
        self.update_state(stats, now);
        let idle_time = now - self.idle_since;
        if now - self.stalled_since >= self.limits.write_timeout
            || self.header_started_at.is_some_and(|start| now - start >= self.limits.header_timeout)
            || idle_time >= IDLE_TIMEOUT + self.limits.header_timeout
            || self.recent_reset_count > u64::from(MAX_STREAMS)
            // A connection that was idle for a whole check interval has nothing to drain.
            || (is_shutting_down && !idle_time.is_zero())
        {
            ConnectionAction::Close
        } else if is_shutting_down || idle_time >= IDLE_TIMEOUT {
            ConnectionAction::Drain
        } else {
            ConnectionAction::Continue
        }
    }

    fn update_state(&mut self, stats: &ConnectionStats, now: Instant) {
        let requests_started = stats.requests_started.load(Relaxed);
        let is_idle = stats.is_idle();
        if requests_started != self.last_requests_started || !is_idle {
            self.last_requests_started = requests_started;
            self.idle_since = now;
            self.header_started_at = None;
        }
        // On HTTP/2, the bytes between requests are mostly pings, so they do not start the header timeout.
        if is_idle && !self.is_http2 && stats.has_received_bytes.load(Relaxed) {
            self.header_started_at.get_or_insert(now);
        }
        let bytes_sent = stats.bytes_sent.load(Relaxed);
        if bytes_sent != self.last_bytes_sent || !stats.has_pending_writes() {
            self.last_bytes_sent = bytes_sent;
            self.stalled_since = now;
        }
        let new_reset_count = stats.requests_reset.swap(0, Relaxed);
        self.recent_reset_count = self.recent_reset_count.saturating_sub(RESETS_PER_CHECK) + new_reset_count;
    }
}

#[cfg(test)]
mod tests {
    use super::ConnectionAction::{Close, Continue, Drain};
    use super::*;

    const LIMITS: ConnectionLimits = ConnectionLimits {
        connections: 1,
        handshake_timeout: Duration::from_secs(5),
        header_timeout: Duration::from_secs(10),
        write_timeout: Duration::from_secs(30),
    };

    #[derive(Debug, Clone, Copy)]
    enum Event {
        StartRequest,
        FinishRequest,
        ReceiveBytes,
        BlockWrite,
        SendBytes,
        ResetStreams(u64),
        ShutDown,
    }
    use Event::*;

    /// Each step has the seconds since the connection opened, the events before the check, and the expected action.
    #[track_caller]
    fn assert_actions(is_http2: bool, steps: &[(u64, &[Event], ConnectionAction)]) {
        let (stats, start) = (ConnectionStats::default(), Instant::now());
        let mut timeouts = ConnectionTimeouts::new(LIMITS, is_http2, start);
        let mut is_shutting_down = false;
        for (seconds, events, expected) in steps {
            for event in *events {
                match event {
                    StartRequest => _ = stats.requests_started.fetch_add(1, Relaxed),
                    FinishRequest => _ = stats.requests_finished.fetch_add(1, Relaxed),
                    ReceiveBytes => stats.has_received_bytes.store(true, Relaxed),
                    BlockWrite => stats.is_write_blocked.store(true, Relaxed),
                    SendBytes => _ = stats.bytes_sent.fetch_add(1, Relaxed),
                    ResetStreams(count) => _ = stats.requests_reset.fetch_add(*count, Relaxed),
                    ShutDown => is_shutting_down = true,
                }
            }
            let action = timeouts.check_timeouts(&stats, is_shutting_down, start + Duration::from_secs(*seconds));
            assert_eq!(action, *expected, "after {seconds} s");
        }
    }

    const FIRST_REQUEST: (u64, &[Event], ConnectionAction) = (1, &[StartRequest, FinishRequest], Continue);

    #[test]
    fn connection_without_a_request_closes_at_the_header_timeout() {
        for is_http2 in [false, true] {
            assert_actions(is_http2, &[(9, &[], Continue), (10, &[], Close)]);
        }
    }

    #[test]
    fn idle_connection_drains_and_then_closes() {
        let steps = [FIRST_REQUEST, (120, &[], Continue), (121, &[], Drain), (130, &[], Drain), (131, &[], Close)];
        assert_actions(false, &steps);
    }

    #[test]
    fn open_request_suspends_the_idle_timeout() {
        assert_actions(false, &[(1, &[StartRequest], Continue), (3600, &[], Continue)]);
    }

    #[test]
    fn partial_header_times_out_only_on_http1() {
        for (is_http2, expected) in [(false, Close), (true, Continue)] {
            let steps = [FIRST_REQUEST, (50, &[ReceiveBytes], Continue), (59, &[], Continue), (60, &[], expected)];
            assert_actions(is_http2, &steps);
        }
    }

    #[test]
    fn write_timeout_restarts_when_the_client_reads() {
        assert_actions(
            false,
            &[
                (1, &[StartRequest, BlockWrite], Continue),
                (29, &[SendBytes], Continue),
                (58, &[], Continue),
                (59, &[], Close),
            ],
        );
    }

    #[test]
    fn resets_above_the_refill_rate_close_the_connection() {
        assert_actions(
            true,
            &[
                (1, &[ResetStreams(1024)], Continue),
                (2, &[ResetStreams(20)], Continue),
                (3, &[ResetStreams(21)], Close),
            ],
        );
    }

    #[test]
    fn shutdown_drains_a_busy_connection_and_closes_an_idle_one() {
        assert_actions(false, &[(1, &[StartRequest, ShutDown], Drain), (2, &[], Drain), (3, &[FinishRequest], Close)]);
    }
}
