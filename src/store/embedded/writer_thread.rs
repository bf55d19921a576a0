//! Runs operations on durable values and counters. One thread owns the database file, so no runtime blocks on disk I/O.
//! Jobs that arrive during one commit share the next commit.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, TrySendError, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::database::{Database, DatabaseError, FILE_NAME, Records, RunningClock, StartTime};
use super::memory_counters::MemoryCounters;
use super::{durable_counters, is_swap_allowed};
use crate::store::{Key, StoreError};
use crate::types::Rate;

const QUEUE_CAPACITY: usize = 16_384;
const MAX_JOBS_PER_COMMIT: usize = 512;
const OPERATION_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends operations to the writer thread, which it starts on first use.
pub struct DatabaseHandle {
    directory: PathBuf,
    start_time: StartTime,
    memory_counters: Arc<MemoryCounters>,
    writer: Mutex<Option<WriterThread>>,
}

struct WriterThread {
    sender: SyncSender<Job>,
    thread: JoinHandle<()>,
}

struct Job {
    operation: Operation,
    reply_sender: oneshot::Sender<Result<Output, StoreError>>,
}

enum Operation {
    Get(Key),
    Swap { key: Key, expected: Option<Vec<u8>>, new: Option<(Vec<u8>, Duration)> },
    Admit { current_key: Key, keys: Vec<Key>, rates: Vec<Rate>, memory_counters: Arc<MemoryCounters> },
    RemoveExpired,
}

/// The result of the [`Operation`] with the same name.
enum Output {
    Get(Option<Vec<u8>>),
    Swap { is_swapped: bool },
    Admit { retry_after: Option<Duration> },
    RemoveExpired { has_more: bool },
}

impl DatabaseHandle {
    pub fn new(directory: PathBuf, memory_counters: Arc<MemoryCounters>) -> Self {
        Self { directory, start_time: StartTime::now(), memory_counters, writer: Mutex::new(None) }
    }

    /// Opens the file. There is no timeout, because checking a large file after a crash can take long.
    pub async fn open(&self) -> Result<(), StoreError> {
        self.run_operation(Operation::RemoveExpired, Duration::MAX).await?;
        Ok(())
    }

    pub async fn get(&self, key: &Key) -> Result<Option<Vec<u8>>, StoreError> {
        match self.run_operation(Operation::Get(*key), OPERATION_TIMEOUT).await? {
            Output::Get(value) => Ok(value),
            _ => Err(StoreError::UnexpectedReply { operation: "a read" }),
        }
    }

    pub async fn compare_and_swap(
        &self,
        key: &Key,
        expected: Option<&[u8]>,
        new: Option<(&[u8], Duration)>,
    ) -> Result<bool, StoreError> {
        let expected = expected.map(<[u8]>::to_vec);
        let new = new.map(|(value, ttl)| (value.to_vec(), ttl));
        match self.run_operation(Operation::Swap { key: *key, expected, new }, OPERATION_TIMEOUT).await? {
            Output::Swap { is_swapped } => Ok(is_swapped),
            _ => Err(StoreError::UnexpectedReply { operation: "a compare-and-swap" }),
        }
    }

    pub async fn admit_call(&self, keys: &[Key], rates: &[Rate]) -> Result<Option<Duration>, StoreError> {
        let operation = Operation::Admit {
            current_key: *keys.first().ok_or(StoreError::MissingKey)?,
            keys: keys.to_vec(),
            rates: rates.to_vec(),
            memory_counters: Arc::clone(&self.memory_counters),
        };
        match self.run_operation(operation, OPERATION_TIMEOUT).await? {
            Output::Admit { retry_after } => Ok(retry_after),
            _ => Err(StoreError::UnexpectedReply { operation: "a rate-limit check" }),
        }
    }

    /// Queues the removal of expired records, if the writer thread has been started.
    pub fn schedule_cleanup(&self) {
        if let Some(writer) = &*self.writer.lock() {
            // If the queue is full, a later cleanup removes the records.
            let _ = writer.sender.try_send(Job::new_cleanup());
        }
    }

    async fn run_operation(&self, operation: Operation, timeout: Duration) -> Result<Output, StoreError> {
        let (reply_sender, reply_receiver) = oneshot::channel();
        let cause = match self.submit_job(Job { operation, reply_sender }) {
            Ok(()) => match tokio::time::timeout(timeout, reply_receiver).await {
                Ok(Ok(result)) => return result,
                Ok(Err(_)) => DatabaseError::WriterStopped,
                Err(_) => DatabaseError::Timeout(timeout),
            },
            Err(cause) => cause,
        };
        Err(build_error(&self.directory, cause))
    }

    /// Queues `job`, and first starts the writer thread if it is not running.
    fn submit_job(&self, job: Job) -> Result<(), DatabaseError> {
        let mut writer = self.writer.lock();
        let running_writer = match writer.take() {
            Some(existing) if !existing.thread.is_finished() => existing,
            _ => WriterThread::spawn(self.directory.clone(), self.start_time)?,
        };
        match writer.insert(running_writer).sender.try_send(job) {
            Ok(()) => Ok(()),
            Err(TrySendError::Full(_)) => Err(DatabaseError::QueueFull { capacity: QUEUE_CAPACITY }),
            Err(TrySendError::Disconnected(_)) => Err(DatabaseError::WriterStopped),
        }
    }
}

impl Drop for DatabaseHandle {
    /// Waits until the queued jobs have run and the file is unlocked.
    fn drop(&mut self) {
        if let Some(WriterThread { sender, thread }) = self.writer.get_mut().take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

impl WriterThread {
    fn spawn(directory: PathBuf, start_time: StartTime) -> std::io::Result<Self> {
        let (sender, receiver) = sync_channel(QUEUE_CAPACITY);
        let builder = std::thread::Builder::new().name("store".into());
        let thread = builder.spawn(move || run_writer(&directory, start_time, &receiver))?;
        Ok(Self { sender, thread })
    }
}

fn run_writer(directory: &Path, start_time: StartTime, receiver: &Receiver<Job>) {
    let mut clock = RunningClock::new(start_time);
    let mut database = None;
    let mut needs_cleanup = false;
    while let Some(batch) = receive_batch(receiver, needs_cleanup) {
        needs_cleanup = false;
        match commit_batch(directory, &mut database, &mut clock, &batch) {
            Ok(outputs) => {
                for (job, output) in batch.into_iter().zip(outputs) {
                    needs_cleanup |= matches!(output, Output::RemoveExpired { has_more: true });
                    job.send_reply(Ok(output));
                }
            }
            Err(cause) => {
                let error = build_error(directory, cause);
                for job in batch {
                    job.send_reply(Err(error.clone()));
                }
            }
        }
    }
}

/// Returns the jobs for one transaction, starting with a cleanup if `needs_cleanup`. Blocks while there are none.
/// Returns `None` once the sender is dropped and the queue is empty.
fn receive_batch(receiver: &Receiver<Job>, needs_cleanup: bool) -> Option<Vec<Job>> {
    let mut batch = Vec::new();
    if needs_cleanup {
        batch.push(Job::new_cleanup());
    }
    match receiver.try_recv() {
        Ok(job) => batch.push(job),
        Err(TryRecvError::Empty) if needs_cleanup => {}
        Err(_) => batch.push(receiver.recv().ok()?),
    }
    batch.extend(receiver.try_iter().take(MAX_JOBS_PER_COMMIT - batch.len()));
    Some(batch)
}

/// Runs `batch` in one transaction. An error leaves `open_database` as `None`, because after an I/O error redb rejects
/// all operations until the file is reopened.
fn commit_batch(
    directory: &Path,
    open_database: &mut Option<Database>,
    clock: &mut RunningClock,
    batch: &[Job],
) -> Result<Vec<Output>, DatabaseError> {
    let database = match open_database.take() {
        Some(database) => database,
        None => Database::open(directory)?,
    };
    let outputs = database
        .run_transaction(clock, |records| batch.iter().map(|job| apply_operation(&job.operation, records)).collect())?;
    *open_database = Some(database);
    Ok(outputs)
}

fn apply_operation(operation: &Operation, records: &mut Records) -> Result<Output, DatabaseError> {
    match operation {
        Operation::Get(key) => Ok(Output::Get(records.get(key)?)),
        Operation::RemoveExpired => Ok(Output::RemoveExpired { has_more: records.remove_expired()? }),
        Operation::Admit { current_key, keys, rates, memory_counters } => {
            let retry_after = durable_counters::admit_call(records, memory_counters, current_key, keys, rates)?;
            Ok(Output::Admit { retry_after })
        }
        Operation::Swap { key, expected, new } => {
            let new_value = new.as_ref().map(|(value, _)| value.as_slice());
            if !is_swap_allowed(records.get(key)?.as_deref(), expected.as_deref(), new_value) {
                return Ok(Output::Swap { is_swapped: false });
            }
            match new {
                Some((value, ttl)) => records.insert(key, value, *ttl)?,
                None => records.remove(key)?,
            }
            Ok(Output::Swap { is_swapped: true })
        }
    }
}

impl Job {
    /// Creates a job that removes expired records, and whose reply is discarded.
    fn new_cleanup() -> Self {
        Self { operation: Operation::RemoveExpired, reply_sender: oneshot::channel().0 }
    }

    fn send_reply(self, result: Result<Output, StoreError>) {
        // The receiver is dropped if the operation timed out or was cancelled.
        let _ = self.reply_sender.send(result);
    }
}

fn build_error(directory: &Path, cause: DatabaseError) -> StoreError {
    StoreError::Database { path: directory.join(FILE_NAME), cause: Arc::new(cause) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_are_bounded_and_include_a_pending_cleanup() {
        for (queued_count, needs_cleanup, expected_size) in
            [(0, true, 1), (3, false, 3), (3, true, 4), (600, true, MAX_JOBS_PER_COMMIT)]
        {
            let (sender, receiver) = sync_channel(QUEUE_CAPACITY);
            for _ in 0..queued_count {
                sender.send(Job::new_cleanup()).unwrap();
            }
            assert_eq!(receive_batch(&receiver, needs_cleanup).unwrap().len(), expected_size);
            assert_eq!(receiver.try_iter().count(), queued_count + usize::from(needs_cleanup) - expected_size);
            drop(sender);
            assert!(receive_batch(&receiver, needs_cleanup).is_none());
        }
    }
}
