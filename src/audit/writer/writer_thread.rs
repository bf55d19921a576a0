//! The writer thread. Each cycle checks the file at `audit.path`, repairs it if needed, and writes one batch.

use std::collections::VecDeque;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::file::{AppendResult, FileChange, LogFile};
use super::queue::Batch;
use super::recovery::{self, Cause};
use super::retained::{RetainedBatches, WrittenBatch};
use super::shared::Shared;
use super::sync_thread::SyncThread;

/// The time between cycles when nothing wakes the thread, and so between retries after an error.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
const SYNC_INTERVAL: Duration = Duration::from_millis(250);
/// Above this many unsynced bytes a sync starts before `SYNC_INTERVAL` has elapsed, to limit the retained memory.
const EARLY_SYNC_BYTES: usize = 2 << 20;
/// Above this many unsynced bytes nothing is written until the running sync completes.
const MAX_UNSYNCED_BYTES: usize = 16 << 20;

struct Writer {
    shared: Arc<Shared>,
    file: LogFile,
    unwritten: VecDeque<Batch>,
    /// How many bytes of the first batch in `unwritten` are in the file.
    sent_count: usize,
    /// The last record in the file. Callers see it only after a cycle that succeeded.
    written_seq: u64,
    retained: RetainedBatches,
    sync_thread: SyncThread,
    sync_started_at: Instant,
    /// Whether a sync failed, so that the unsynced batches must be written again.
    has_sync_failed: bool,
}

pub fn spawn(shared: Arc<Shared>, file: LogFile) -> io::Result<()> {
    let mut writer = Writer::new(shared.clone(), file)?;
    let handle = std::thread::Builder::new().name("audit".into()).spawn(move || writer.run())?;
    shared.writer.get_or_init(|| handle.thread().clone());
    Ok(())
}

impl Writer {
    fn new(shared: Arc<Shared>, file: LogFile) -> io::Result<Self> {
        Ok(Self {
            sync_thread: SyncThread::spawn(shared.clone())?,
            shared,
            file,
            unwritten: VecDeque::new(),
            sent_count: 0,
            written_seq: 0,
            retained: RetainedBatches::default(),
            sync_started_at: Instant::now(),
            has_sync_failed: false,
        })
    }

    fn run(&mut self) {
        let shared = self.shared.clone();
        loop {
            std::thread::park_timeout(IDLE_INTERVAL);
            let result = shared.write_cycles.track(|| self.run_cycle());
            self.publish_result(result);
            let now = Instant::now();
            self.retained.evict(now);
            self.start_sync_if_due(now);
        }
    }

    fn run_cycle(&mut self) -> io::Result<()> {
        let sync_result = self.sync_thread.poll_result();
        self.handle_sync_result(sync_result);
        let reopen_reply = self.shared.reopen_reply.lock().take();
        let path_result = self.follow_path();
        if let Some(reply) = reopen_reply {
            let copy_error = |error: &io::Error| io::Error::new(error.kind(), error.to_string());
            drop(reply.send(path_result.as_ref().copied().map_err(copy_error)));
        }
        path_result?;
        if self.has_sync_failed {
            self.overwrite_unsynced()?;
        }
        // The remainder of a failed write goes first. If that fails again, no batch is added, which bounds the memory.
        self.write_unwritten()?;
        if self.retained.get_unsynced_bytes() <= MAX_UNSYNCED_BYTES {
            self.take_queued_records();
            self.write_unwritten()?;
        }
        Ok(())
    }

    fn take_queued_records(&mut self) {
        if let Some(batch) = self.shared.queue.lock().take_batch() {
            self.unwritten.push_back(batch);
        }
    }

    fn publish_result(&self, result: io::Result<()>) {
        let shared = &self.shared;
        if result.is_ok() {
            shared.written_seq.fetch_max(self.written_seq, SeqCst);
        } else {
            shared.failed_cycle_count.fetch_add(1, SeqCst);
        }
        match (shared.has_error.swap(result.is_err(), SeqCst), result) {
            (false, Err(error)) => tracing::error!("cannot write the audit log, so nothing is forwarded: {error}"),
            (true, Ok(())) => tracing::info!("the audit log can be written again"),
            _ => {}
        }
        shared.changed.notify_waiters();
    }

    /// After a partial write the batch stays in `unwritten`, so that a later cycle completes the line.
    fn write_unwritten(&mut self) -> io::Result<()> {
        while let Some(batch) = self.unwritten.pop_front() {
            match self.file.append(&batch.lines, &mut self.sent_count) {
                Ok(AppendResult::Written { end_offset }) => {
                    self.sent_count = 0;
                    self.retain_batch(batch, end_offset);
                }
                Ok(AppendResult::Streamed) => {
                    self.sent_count = 0;
                    self.written_seq = batch.last_seq;
                    self.mark_synced(batch.last_seq);
                }
                Ok(AppendResult::Truncated) => {
                    self.unwritten.push_front(batch);
                    self.requeue_truncated()?;
                }
                Err(error) => {
                    self.unwritten.push_front(batch);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn retain_batch(&mut self, batch: Batch, end_offset: u64) {
        self.written_seq = batch.last_seq;
        self.retained.push(WrittenBatch { batch, end_offset, written_at: Instant::now() });
    }

    fn start_sync_if_due(&mut self, now: Instant) {
        let unsynced_bytes = self.retained.get_unsynced_bytes();
        if unsynced_bytes == 0 || self.has_sync_failed || self.sync_thread.is_running() {
            return;
        }
        let is_requested = self.shared.requested_sync_seq.load(SeqCst) > self.shared.synced_seq.load(SeqCst);
        if is_requested || unsynced_bytes >= EARLY_SYNC_BYTES || now - self.sync_started_at >= SYNC_INTERVAL {
            self.sync_started_at = now;
            self.sync_thread.start_sync(self.file.file.clone(), self.written_seq);
        }
    }

    fn handle_sync_result(&mut self, result: Option<io::Result<u64>>) {
        match result {
            Some(Ok(seq)) => self.mark_synced(seq),
            Some(Err(error)) => {
                tracing::error!("cannot sync the audit log, so its unsynced records are written again: {error}");
                self.has_sync_failed = true;
            }
            None => {}
        }
    }

    fn mark_synced(&mut self, seq: u64) {
        self.retained.mark_synced(seq);
        self.shared.synced_seq.fetch_max(seq, SeqCst);
    }

    /// After a writeback error Linux marks the pages clean, and a second `fdatasync` succeeds without writing them.
    /// So the same bytes are written to the same offsets first.
    fn overwrite_unsynced(&mut self) -> io::Result<()> {
        let file = self.file.open_for_overwrite()?;
        for written in self.retained.get_unsynced() {
            file.write_all_at(&written.batch.lines, written.get_start_offset())?;
        }
        if let Some(sent) = self.unwritten.front().and_then(|batch| batch.lines.get(..self.sent_count)) {
            file.write_all_at(sent, self.file.expected_length.saturating_sub(sent.len() as u64))?;
        }
        self.file.file.sync_data()?;
        self.has_sync_failed = false;
        self.mark_synced(self.written_seq);
        Ok(())
    }

    /// Ensures that the open file is the one at `audit.path`, and contains what was written to it.
    fn follow_path(&mut self) -> io::Result<()> {
        match self.file.detect_change()? {
            FileChange::None => Ok(()),
            FileChange::Truncated => self.requeue_truncated(),
            FileChange::Detached => {
                self.wait_for_sync();
                if self.file.is_truncated()? {
                    self.requeue_truncated()?;
                }
                self.replace_file()
            }
        }
    }

    fn wait_for_sync(&mut self) {
        let sync_result = self.sync_thread.wait_for_result();
        self.handle_sync_result(sync_result);
    }

    /// Moves the retained batches that a truncation removed to the front of `unwritten`.
    fn requeue_truncated(&mut self) -> io::Result<()> {
        self.wait_for_sync();
        let unwritten_offset = self.file.expected_length.saturating_sub(self.sent_count as u64);
        self.file.seek_to_end()?;
        let length = self.file.expected_length;
        self.sent_count = self.sent_count.min(length.saturating_sub(unwritten_offset) as usize);
        let mut previous = None;
        while let Some(written) = self.retained.pop_after(length) {
            self.sent_count = length.saturating_sub(written.get_start_offset()) as usize;
            // A sync must not count these records as durable until they are in the file again.
            self.written_seq = written.batch.previous.seq;
            previous = Some(written.batch.previous);
            self.unwritten.push_front(written.batch);
        }
        tracing::warn!("the audit log was truncated to {length} bytes; the records still in memory are written again");
        recovery::record_restoration(&mut self.shared.queue.lock(), Cause::Truncated, previous);
        if self.sent_count == 0 {
            self.file.terminate_last_line()?;
        }
        Ok(())
    }

    fn replace_file(&mut self) -> io::Result<()> {
        let Some(path) = self.file.path.clone() else {
            return Err(io::Error::other("the file on standard output was deleted; set `audit.path` and restart"));
        };
        let mut new_file = recovery::open_with_directory(&path)?;
        if !self.file.is_deleted()? {
            return self.rotate_file(new_file, &path);
        }
        // A deleted file is never closed before it has a copy.
        if recovery::complete_copy(&self.file, &mut new_file)? {
            tracing::warn!("the audit log was deleted, and is restored from its open descriptor");
            self.file = new_file;
        } else {
            let copy_path = recovery::copy_beside(&self.file, &path)?;
            tracing::warn!("the audit log was replaced; its earlier content is now in {}", copy_path.display());
            self.rotate_file(new_file, &path)?;
        }
        recovery::record_restoration(&mut self.shared.queue.lock(), Cause::Deleted, None);
        Ok(())
    }

    /// Ends the open file with the queued records, and continues in `new_file` with a `reopen` record.
    fn rotate_file(&mut self, mut new_file: LogFile, path: &Path) -> io::Result<()> {
        let had_truncated_line = new_file.terminate_last_line()?;
        {
            let mut queue = self.shared.queue.lock();
            if let Some(batch) = queue.take_batch() {
                self.unwritten.push_back(batch);
            }
            queue.append_reopen(had_truncated_line);
        }
        // Records that cannot be written to the old file stay in `unwritten`, and go to the new one.
        if self.write_unwritten().is_err()
            && let Err(error) = self.remove_unfinished_line()
        {
            tracing::error!("cannot remove the incomplete last line of the rotated audit log: {error}");
        }
        self.sent_count = 0;
        if !self.has_sync_failed {
            self.handle_sync_result(Some(recovery::persist_old_file(&self.file, path).map(|()| self.written_seq)));
        }
        let unsynced = self.retained.take_unsynced();
        if let Some(first) = unsynced.front() {
            recovery::record_restoration(&mut self.shared.queue.lock(), Cause::SyncFailed, Some(first.batch.previous));
        }
        for written in unsynced.into_iter().rev() {
            self.unwritten.push_front(written.batch);
        }
        self.has_sync_failed = false;
        self.file = new_file;
        Ok(())
    }

    /// Removes a partly written line from the file, and leaves that line at the front of `unwritten`.
    /// The complete lines before it are retained like any other batch, since the sync can still fail.
    fn remove_unfinished_line(&mut self) -> io::Result<()> {
        let Some(batch) = self.unwritten.front_mut() else { return Ok(()) };
        let start_offset = self.file.expected_length.saturating_sub(self.sent_count as u64);
        let complete = batch.take_complete_lines(self.sent_count);
        let fragment = batch.lines.iter().take(self.sent_count - complete.lines.len()).copied().collect::<Vec<_>>();
        if !complete.lines.is_empty() {
            let end_offset = start_offset + complete.lines.len() as u64;
            self.retain_batch(complete, end_offset);
        }
        self.file.remove_suffix(&fragment)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;
    use std::time::SystemTime;

    use super::*;
    use crate::audit::chain::Chain;
    use crate::crypto::{Purpose, Secret};

    fn create_writer(path: &Path, record_count: usize) -> Writer {
        let chain = Chain::new(Secret::new(&[b'k'; 32]).unwrap().derive_hmac_key(Purpose::AuditChain));
        let writer = Writer::new(Arc::new(Shared::new(chain)), LogFile::open(path).unwrap()).unwrap();
        for _ in 0..record_count {
            writer.shared.queue.lock().append(SystemTime::now(), b"");
        }
        writer
    }

    #[test]
    fn complete_lines_of_a_partial_write_move_to_the_new_file_after_a_failed_sync() {
        let directory = tempfile::tempdir().unwrap();
        let (path, old_path) = (directory.path().join("log"), directory.path().join("old"));
        let mut writer = create_writer(&path, 3);
        let batch = writer.shared.queue.lock().take_batch().unwrap();
        let expected_lines = batch.lines.clone();
        writer.sent_count = batch.lines.len() - 10;
        (&*writer.file.file).write_all(&batch.lines[..writer.sent_count]).unwrap();
        writer.file.seek_to_end().unwrap();
        writer.unwritten.push_back(batch);
        writer.has_sync_failed = true;
        fs::rename(&path, &old_path).unwrap();
        // With a read-only descriptor, every further write to the old file fails.
        writer.file.file = Arc::new(File::open(&old_path).unwrap());

        writer.run_cycle().unwrap();
        assert!(fs::read(&path).unwrap().starts_with(&expected_lines));
    }

    #[test]
    fn truncated_records_do_not_count_as_synced_before_they_are_written_again() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let mut writer = create_writer(&path, 3);
        writer.run_cycle().unwrap();
        writer.has_sync_failed = true;
        writer.file.file.set_len(0).unwrap();

        writer.follow_path().unwrap();
        writer.overwrite_unsynced().unwrap();
        assert_eq!(writer.shared.synced_seq.load(SeqCst), 0);
    }
}
