//! Marks the audit log unavailable while a file operation hangs. This thread does no I/O.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use super::shared::Shared;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// Work counts as stalled after this many intervals: 1.6 to 1.8 s after it began.
const MAX_PENDING_SAMPLES: usize = 8;

#[derive(Default)]
pub struct OperationCounter {
    started_count: AtomicU64,
    finished_count: AtomicU64,
}

impl OperationCounter {
    /// Runs `operation` under the watchdog's observation.
    pub fn track<T>(&self, operation: impl FnOnce() -> T) -> T {
        self.started_count.fetch_add(1, SeqCst);
        let result = operation();
        self.finished_count.fetch_add(1, SeqCst);
        result
    }
}

/// Counts samples and not elapsed time, so that a process that was suspended does not see a stall.
#[derive(Default)]
struct StallDetector {
    started_counts: VecDeque<u64>,
}

impl StallDetector {
    /// Returns whether work that had started `MAX_PENDING_SAMPLES` samples ago is unfinished.
    fn sample(&mut self, started_count: u64, finished_count: u64) -> bool {
        self.started_counts.push_back(started_count);
        if self.started_counts.len() <= MAX_PENDING_SAMPLES {
            return false;
        }
        self.started_counts.pop_front().is_some_and(|oldest| finished_count < oldest)
    }

    fn sample_counter(&mut self, counter: &OperationCounter) -> bool {
        self.sample(counter.started_count.load(SeqCst), counter.finished_count.load(SeqCst))
    }
}

pub fn spawn(shared: Arc<Shared>) -> io::Result<()> {
    std::thread::Builder::new().name("audit-watchdog".into()).spawn(move || run_watchdog(&shared))?;
    Ok(())
}

fn run_watchdog(shared: &Shared) {
    let mut records = StallDetector::default();
    let mut write_cycles = StallDetector::default();
    let mut syncs = StallDetector::default();
    loop {
        std::thread::sleep(SAMPLE_INTERVAL);
        let is_record_late = records.sample(shared.get_last_seq(), shared.written_seq.load(SeqCst));
        // This finds a `stat` or an `open` that hangs while there are no records to write.
        let is_cycle_late = write_cycles.sample_counter(&shared.write_cycles);
        // Records are also late after an error, which the writer thread has reported.
        let is_write_stalled = is_cycle_late || (is_record_late && !shared.has_error.load(SeqCst));
        update_flag(&shared.is_write_stalled, is_write_stalled, "writing");
        update_flag(&shared.is_sync_stalled, syncs.sample_counter(&shared.syncs), "syncing");
        if is_write_stalled {
            shared.changed.notify_waiters();
        }
    }
}

fn update_flag(flag: &AtomicBool, is_stalled: bool, operation: &str) {
    match (flag.swap(is_stalled, SeqCst), is_stalled) {
        (false, true) => {
            let timeout = SAMPLE_INTERVAL * MAX_PENDING_SAMPLES as u32;
            tracing::error!("{operation} the audit log has not finished within {timeout:?}, so nothing is forwarded");
        }
        (true, false) => tracing::info!("{operation} the audit log is no longer stalled"),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_first_stall(samples: impl Iterator<Item = (u64, u64)>) -> Option<usize> {
        let mut detector = StallDetector::default();
        samples.take(100).position(|(started, finished)| detector.sample(started, finished))
    }

    #[test]
    fn work_that_never_finishes_is_a_stall() {
        assert_eq!(find_first_stall(std::iter::repeat((1, 0))), Some(MAX_PENDING_SAMPLES));
    }

    #[test]
    fn a_constant_short_backlog_is_no_stall() {
        assert_eq!(find_first_stall((0..).map(|index| (index + 3, index))), None);
    }

    #[test]
    fn a_growing_backlog_is_a_stall_although_work_finishes() {
        assert!(find_first_stall((0..).map(|index| (index * 2, index))).is_some());
    }
}
