//! Writes the audit log. No request is answered before its record is in a file that exists.
//!
//! Callers only append to a queue in memory. Three threads do the rest, so a disk that hangs blocks no worker: the
//! writer thread writes batches and follows `audit.path`, the sync thread calls `fdatasync`, and the watchdog marks
//! the log unavailable when either of them stalls.

mod commit_group;
mod file;
mod queue;
mod recovery;
mod retained;
mod shared;
mod sync_thread;
mod watchdog;
mod writer_thread;

use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use self::file::LogFile;
use self::shared::Shared;
use super::chain::Chain;
use crate::crypto::{Purpose, Secret};
use crate::types::{ErrorType, RequestError};

const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long `reopen` blocks its caller. The writer thread continues after this timeout.
const REOPEN_TIMEOUT: Duration = Duration::from_millis(500);

pub struct AuditLog {
    shared: Arc<Shared>,
}

/// A record's `seq`, or `None` if the queue was full.
#[derive(Clone, Copy)]
pub struct SequenceNumber(Option<u64>);

impl AuditLog {
    /// If `path` is `None`, records go to standard output. Also returns whether the file's last line was truncated.
    pub fn open(path: Option<&Path>, secret: &Secret) -> io::Result<(Arc<Self>, bool)> {
        let (file, had_truncated_line) = open_with_timeout(path)?;
        let shared = Arc::new(Shared::new(Chain::new(secret.derive_hmac_key(Purpose::AuditChain))));
        writer_thread::spawn(shared.clone(), file)?;
        watchdog::spawn(shared.clone())?;
        Ok((Arc::new(Self { shared }), had_truncated_line))
    }

    /// Returns an error while the log cannot be written or synced. Nothing may be forwarded then.
    pub fn check_writable(&self) -> Result<(), RequestError> {
        if self.shared.is_write_blocked() || self.shared.is_sync_stalled.load(SeqCst) {
            return Err(unavailable_error());
        }
        Ok(())
    }

    /// Queues a record with the given `time`. `members` is a sequence of `,"key":value`. It does no I/O.
    pub fn append(&self, time: SystemTime, members: &[u8]) -> SequenceNumber {
        SequenceNumber(self.shared.queue.lock().append(time, members))
    }

    /// Waits until the operating system has the record of `ticket`, or for at most two seconds.
    pub async fn commit(&self, ticket: SequenceNumber) -> Result<(), RequestError> {
        let seq = ticket.0.ok_or_else(unavailable_error)?;
        if !self.shared.is_written(seq) && !self.shared.is_write_blocked() {
            commit_group::join(&self.shared).wait().await;
        }
        if self.shared.is_written(seq) { Ok(()) } else { Err(unavailable_error()) }
    }

    /// Starts the write of records that no request waits for.
    pub fn flush_soon(&self) {
        // After an error the writer thread retries on its own timer, not once for each record.
        if !self.shared.is_write_blocked() {
            self.shared.wake_writer();
        }
    }

    /// Makes the writer thread check `audit.path` now, as it does before each batch, and waits for the result.
    pub fn reopen(&self) -> io::Result<()> {
        let (sender, receiver) = mpsc::channel();
        *self.shared.reopen_reply.lock() = Some(sender);
        self.shared.wake_writer();
        receiver.recv_timeout(REOPEN_TIMEOUT).unwrap_or_else(|_| Err(timeout_error("reopening", REOPEN_TIMEOUT)))
    }

    /// Returns the chain's head once all records up to it are synced, or `None` on an error or a timeout.
    pub async fn create_checkpoint(&self) -> Option<String> {
        let shared = &self.shared;
        let (seq, line) = shared.queue.lock().get_checkpoint();
        // The first cycle to fail may have begun before this call, so only the second one counts.
        let failure_limit = shared.failed_cycle_count.load(SeqCst) + 2;
        let is_synced = || shared.synced_seq.load(SeqCst) >= seq;
        shared.requested_sync_seq.fetch_max(seq, SeqCst);
        shared.wake_writer();
        let completion = shared.wait_until(|| is_synced() || shared.failed_cycle_count.load(SeqCst) >= failure_limit);
        tokio::time::timeout(CHECKPOINT_TIMEOUT, completion).await.ok()?;
        is_synced().then_some(line)
    }
}

/// Opens the log on another thread, since `open` can hang like any other file operation.
fn open_with_timeout(path: Option<&Path>) -> io::Result<(LogFile, bool)> {
    let Some(path) = path.map(Path::to_owned) else { return Ok((LogFile::open_stdout()?, false)) };
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().name("audit-open".into()).spawn(move || {
        let result = LogFile::open(&path).and_then(|mut file| {
            let had_truncated_line = file.terminate_last_line()?;
            Ok((file, had_truncated_line))
        });
        drop(sender.send(result));
    })?;
    match receiver.recv_timeout(OPEN_TIMEOUT) {
        Ok(result) => result,
        Err(_) => {
            let cause = timeout_error("opening", OPEN_TIMEOUT);
            Err(io::Error::new(cause.kind(), format!("{cause}. If it is a FIFO, start its reader first")))
        }
    }
}

fn timeout_error(operation: &str, timeout: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("{operation} the file did not finish within {timeout:?}"))
}

fn unavailable_error() -> RequestError {
    ErrorType::AuditUnavailable.to_error("The audit log cannot be written.")
}
