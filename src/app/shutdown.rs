//! The control loop of a running process, and the shutdown sequence.

use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval, timeout};

use super::App;
use super::health::AppState;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// The timeout for each of the three steps after draining: closing upstreams, stopping workers and flushing traces.
const SHUTDOWN_STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// This timeout and that of the process log's flush add up to `SHUTDOWN_STEP_TIMEOUT`.
const LAST_CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(2);
/// The maximum duration of a shutdown after `shutdown_timeout`: three steps, and the last checkpoint and flush.
pub const MAX_SHUTDOWN_OVERHEAD: Duration = SHUTDOWN_STEP_TIMEOUT.saturating_mul(4);

impl App {
    /// Serves until `stop` completes, then shuts down gracefully.
    pub async fn run_until(mut self, stop: impl Future<Output = ()>) {
        let mut ticks = interval(MAINTENANCE_INTERVAL);
        let mut checkpoints = interval(CHECKPOINT_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        checkpoints.set_missed_tick_behavior(MissedTickBehavior::Delay);
        checkpoints.reset();
        let mut stop = std::pin::pin!(stop);
        loop {
            tokio::select! {
                () = &mut stop => return self.shut_down().await,
                _ = ticks.tick() => self.maintain(false),
                _ = self.hangups.recv() => self.maintain(true),
                // A checkpoint waits for the disk, which must delay neither a reload nor SIGTERM.
                _ = checkpoints.tick() => drop(tokio::spawn(self.write_checkpoint())),
            }
        }
    }

    /// The future returns false if the audit log cannot be written and synced.
    fn write_checkpoint(&self) -> impl Future<Output = bool> + use<> {
        let (audit, log) = (self.status.services.recorder.audit.clone(), self.log.clone());
        async move {
            let Some(line) = audit.create_checkpoint().await else { return false };
            log.write_line(line);
            true
        }
    }

    async fn shut_down(self) {
        let AppState { services, api, listener, .. } = &*self.status;
        tracing::info!("shutting down");
        api.begin_shutdown();
        self.accepting.abort();
        if timeout(self.static_config.limits.shutdown_timeout, services.shutdown_barrier.closed()).await.is_err() {
            tracing::warn!("calls are still in flight after `limits.shutdown_timeout`, and are cancelled");
        }
        drop(timeout(SHUTDOWN_STEP_TIMEOUT, self.registry.close()).await);
        drop(timeout(SHUTDOWN_STEP_TIMEOUT, self.workers.stop()).await);
        if let Some(traces) = &services.recorder.traces {
            drop(timeout(SHUTDOWN_STEP_TIMEOUT, traces.flush()).await);
        }
        listener.maintain().ok();
        services.recorder.write_event("stop", |_| {});
        if timeout(LAST_CHECKPOINT_TIMEOUT, self.write_checkpoint()).await != Ok(true) {
            tracing::error!("the audit log cannot be written, so the last audit records are lost");
        }
        self.log.flush();
    }
}
