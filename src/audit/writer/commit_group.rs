//! Group commit: the requests that finish together on one worker share one handoff to the writer thread.
//!
//! Waking a task from another thread costs a system call. So the writer thread wakes one task for each group, and
//! that task wakes the requests from the worker's own thread. It is a task of its own because a request may be
//! dropped or left unpolled at any time.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::shared::Shared;

/// The longest that a group stays open on a busy worker. A handoff costs about 10 µs of CPU, and in this time a
/// saturated worker finishes some 15 small calls that share it.
const MAX_OPEN_TIME: Duration = Duration::from_micros(500);
/// A yield that returns sooner ran no other task.
const MIN_BUSY_YIELD_TIME: Duration = Duration::from_micros(4);

thread_local! {
    static LATEST_GROUP: RefCell<Weak<CommitGroup>> = const { RefCell::new(Weak::new()) };
}

pub struct CommitGroup {
    shared: Arc<Shared>,
    is_open: AtomicBool,
    is_complete: AtomicBool,
    completed: Notify,
}

/// Returns a group that covers every record appended so far.
pub fn join(shared: &Arc<Shared>) -> Arc<CommitGroup> {
    if let Some(group) = LATEST_GROUP.with_borrow(Weak::upgrade)
        && group.is_open.load(SeqCst)
        && Arc::ptr_eq(&group.shared, shared)
    {
        return group;
    }
    let group = Arc::new(CommitGroup {
        shared: shared.clone(),
        is_open: AtomicBool::new(true),
        is_complete: AtomicBool::new(false),
        completed: Notify::new(),
    });
    LATEST_GROUP.set(Arc::downgrade(&group));
    tokio::spawn(group.clone().commit());
    group
}

impl CommitGroup {
    /// Waits until the group's records are written, or the log is blocked.
    pub async fn wait(&self) {
        let completed = self.completed.notified();
        if !self.is_complete.load(SeqCst) {
            completed.await;
        }
    }

    async fn commit(self: Arc<Self>) {
        let shared = &self.shared;
        yield_while_worker_is_busy().await;
        self.is_open.store(false, SeqCst);
        let last_seq = shared.get_last_seq();
        if !shared.is_written(last_seq) {
            shared.wake_writer();
            // The watchdog ends this wait after a stall, so no timer is needed.
            shared.wait_until(|| shared.is_written(last_seq) || shared.is_write_blocked()).await;
        }
        self.is_complete.store(true, SeqCst);
        self.completed.notify_waiters();
    }
}

/// Lets the worker poll for I/O and run its other tasks, which may join the group. It never leaves the worker idle.
async fn yield_while_worker_is_busy() {
    let opened_at = Instant::now();
    let mut yielded_at = opened_at;
    loop {
        tokio::task::yield_now().await;
        let now = Instant::now();
        if now - yielded_at < MIN_BUSY_YIELD_TIME || now - opened_at >= MAX_OPEN_TIME {
            return;
        }
        yielded_at = now;
    }
}
