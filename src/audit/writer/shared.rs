//! The state that callers share with the audit log's threads.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{OnceLock, mpsc};
use std::thread::Thread;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::queue::Queue;
use super::watchdog::OperationCounter;
use crate::audit::chain::Chain;

pub struct Shared {
    /// No thread does I/O while it holds this lock.
    pub queue: Mutex<Queue>,
    /// The last record that the operating system has.
    pub written_seq: AtomicU64,
    /// The last record that is on disk.
    pub synced_seq: AtomicU64,
    /// The last record that a checkpoint needs on disk.
    pub requested_sync_seq: AtomicU64,
    /// Whether the writer thread's last cycle failed.
    pub has_error: AtomicBool,
    pub failed_cycle_count: AtomicU64,
    pub is_write_stalled: AtomicBool,
    pub is_sync_stalled: AtomicBool,
    pub write_cycles: OperationCounter,
    pub syncs: OperationCounter,
    /// Receives the result of the writer thread's next check of `audit.path`.
    pub reopen_reply: Mutex<Option<mpsc::Sender<io::Result<()>>>>,
    /// Notified after a change to a `seq` or a flag above.
    pub changed: Notify,
    pub writer: OnceLock<Thread>,
}

impl Shared {
    pub fn new(chain: Chain) -> Self {
        Self {
            queue: Mutex::new(Queue::new(chain)),
            written_seq: AtomicU64::new(0),
            synced_seq: AtomicU64::new(0),
            requested_sync_seq: AtomicU64::new(0),
            has_error: AtomicBool::new(false),
            failed_cycle_count: AtomicU64::new(0),
            is_write_stalled: AtomicBool::new(false),
            is_sync_stalled: AtomicBool::new(false),
            write_cycles: OperationCounter::default(),
            syncs: OperationCounter::default(),
            reopen_reply: Mutex::new(None),
            changed: Notify::new(),
            writer: OnceLock::new(),
        }
    }

    pub fn get_last_seq(&self) -> u64 {
        self.queue.lock().get_last_seq()
    }

    pub fn is_written(&self, seq: u64) -> bool {
        self.written_seq.load(SeqCst) >= seq
    }

    pub fn is_write_blocked(&self) -> bool {
        self.has_error.load(SeqCst) || self.is_write_stalled.load(SeqCst)
    }

    pub fn wake_writer(&self) {
        if let Some(writer) = self.writer.get() {
            writer.unpark();
        }
    }

    pub async fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition() {
                return;
            }
            changed.await;
        }
    }
}
