//! Runs `fdatasync` beside the writer thread, so that requests do not wait for the disk.

use std::fs::File;
use std::io;
use std::sync::{Arc, mpsc};

use super::shared::Shared;

/// One sync runs at a time. The kernel reports a writeback error only once, so its result is never discarded.
pub struct SyncThread {
    jobs: mpsc::Sender<Arc<File>>,
    results: mpsc::Receiver<io::Result<()>>,
    /// The last record that the running sync covers.
    running_seq: Option<u64>,
}

impl SyncThread {
    pub fn spawn(shared: Arc<Shared>) -> io::Result<Self> {
        let (jobs, job_receiver) = mpsc::channel::<Arc<File>>();
        let (result_sender, results) = mpsc::channel();
        std::thread::Builder::new().name("audit-sync".into()).spawn(move || {
            for file in job_receiver {
                drop(result_sender.send(shared.syncs.track(|| file.sync_data())));
                shared.wake_writer();
            }
        })?;
        Ok(Self { jobs, results, running_seq: None })
    }

    pub fn is_running(&self) -> bool {
        self.running_seq.is_some()
    }

    /// Starts a sync of `file`, whose last record is `seq`. No other may be running.
    pub fn start_sync(&mut self, file: Arc<File>, seq: u64) {
        // If the thread has ended, the result is an error.
        drop(self.jobs.send(file));
        self.running_seq = Some(seq);
    }

    /// Returns the `seq` that was synced, or the error, if a sync has finished.
    pub fn poll_result(&mut self) -> Option<io::Result<u64>> {
        let seq = self.running_seq?;
        let result = match self.results.try_recv() {
            Ok(result) => result,
            Err(mpsc::TryRecvError::Empty) => return None,
            Err(error) => Err(io::Error::other(error)),
        };
        self.running_seq = None;
        Some(result.map(|()| seq))
    }

    /// As `poll_result`, but waits for a running sync.
    pub fn wait_for_result(&mut self) -> Option<io::Result<u64>> {
        let seq = self.running_seq.take()?;
        Some(self.results.recv().map_err(io::Error::other).flatten().map(|()| seq))
    }
}
