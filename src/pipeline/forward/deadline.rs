//! The timeout of a call, and the periodic tick on which an open request is checked again.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, Sleep};

const TICK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Deadline {
    sleep: Pin<Box<Sleep>>,
    last_tick: Instant,
    /// `None` for a stream that has no final response.
    expires_at: Option<Instant>,
}

impl Deadline {
    pub fn new(timeout: Duration) -> Self {
        let now = Instant::now();
        let sleep = Box::pin(tokio::time::sleep_until(now + timeout.min(TICK_INTERVAL)));
        Self { sleep, last_tick: now, expires_at: Some(now + timeout) }
    }

    /// Leaves only the ticks.
    pub fn disable_timeout(&mut self) {
        self.expires_at = None;
    }

    /// Waits for the next tick, and returns the time of the previous one.
    pub async fn wait_for_tick(&mut self) -> Instant {
        self.sleep.as_mut().await;
        std::mem::replace(&mut self.last_tick, Instant::now())
    }

    /// Extends the deadline by `pause` and schedules the next tick. Returns false if the deadline has passed.
    pub fn schedule_tick(&mut self, pause: Duration) -> bool {
        let mut next_tick = self.last_tick + TICK_INTERVAL;
        if let Some(expires_at) = &mut self.expires_at {
            *expires_at += pause;
            next_tick = next_tick.min(*expires_at);
        }
        self.sleep.as_mut().reset(next_tick);
        next_tick > self.last_tick
    }
}
