//! The format of the database file, and transactions on it. All functions here block.

use std::fs::{DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, SystemTimeError};

use redb::backends::FileBackend;
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};

use super::clock::Clock;
use crate::store::{Key, to_ttl_millis};

pub const FILE_NAME: &str = "store.redb";
const FORMAT_VERSION: u64 = 1;
const CACHE_BYTES: usize = 16 << 20;
const MAX_REMOVALS_PER_CLEANUP: usize = 1_000;

/// A time in milliseconds on the file's [`Clock`].
type Expiry = u64;

/// This table holds the row `version`. Its schema is the same in every release.
const FORMAT: TableDefinition<&str, u64> = TableDefinition::new("format");
const RECORDS: TableDefinition<Key, (Expiry, &[u8])> = TableDefinition::new("records");
const BY_EXPIRY: TableDefinition<(Expiry, Key), ()> = TableDefinition::new("by_expiry");
/// This table holds one row with the fields of [`Clock`] in order. In a file without it, expiry times are Unix times.
const CLOCK: TableDefinition<(), (u64, u64, u64, u64)> = TableDefinition::new("clock");

#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    #[error("it is locked by another process")]
    Locked,
    #[error("a newer callward wrote it in format {0}; this version reads format {FORMAT_VERSION}")]
    UnsupportedFormat(u64),
    #[error("a counter is corrupt or has a newer format")]
    InvalidCounter,
    #[error("the system clock is set to a time before 1970")]
    ClockBeforeEpoch(#[from] SystemTimeError),
    #[error("the queue is full with {capacity} pending operations")]
    QueueFull { capacity: usize },
    #[error("the operation timed out after {0:?}")]
    Timeout(Duration),
    #[error("the writer thread has stopped")]
    WriterStopped,
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Open(redb::DatabaseError),
    #[error(transparent)]
    Transaction(#[from] redb::TransactionError),
    #[error(transparent)]
    Table(#[from] redb::TableError),
    #[error(transparent)]
    Storage(#[from] redb::StorageError),
    #[error(transparent)]
    Commit(#[from] redb::CommitError),
}

/// The monotonic and wall-clock times at which the process started. The file may be opened much later.
#[derive(Clone, Copy)]
pub struct StartTime {
    monotonic: Instant,
    wall: SystemTime,
}

impl StartTime {
    pub fn now() -> Self {
        Self { monotonic: Instant::now(), wall: SystemTime::now() }
    }
}

/// Advances the file's [`Clock`] in this process. It outlives a [`Database`] that is closed after an error.
pub struct RunningClock {
    start_time: StartTime,
    /// The milliseconds since `start_time` that `state` includes.
    uptime: u64,
    /// This is `None` until the file has been read.
    state: Option<Clock>,
    has_unsaved_step: bool,
}

impl RunningClock {
    pub fn new(start_time: StartTime) -> Self {
        Self { start_time, uptime: 0, state: None, has_unsaved_step: false }
    }

    /// Advances the clock to the current time and returns it. The first call loads it from `transaction`.
    fn read(&mut self, transaction: &WriteTransaction) -> Result<Clock, DatabaseError> {
        let uptime = self.start_time.monotonic.elapsed().as_millis() as u64;
        let mut clock = match self.state {
            Some(clock) => clock,
            None => {
                // The clock resumes now and not at `start_time`, because another process may have advanced it since
                // then. The wall time is derived from `uptime`, so that a step since `start_time` is not downtime.
                self.uptime = uptime;
                load_clock(transaction, to_unix_millis(self.start_time.wall)? + uptime)?
            }
        };
        self.has_unsaved_step |= clock.advance_by(uptime - self.uptime, to_unix_millis(SystemTime::now())?);
        self.uptime = uptime;
        self.state = Some(clock);
        Ok(clock)
    }
}

fn load_clock(transaction: &WriteTransaction, resume_wall_time: u64) -> Result<Clock, DatabaseError> {
    let table = transaction.open_table(CLOCK)?;
    let Some(row) = table.get(())? else { return Ok(Clock::new(resume_wall_time)) };
    let (now, wall_time, provisional_downtime, confirmation_time) = row.value();
    let mut clock = Clock { now, wall_time, provisional_downtime, confirmation_time };
    clock.resume_at(resume_wall_time);
    Ok(clock)
}

fn save_clock(transaction: &WriteTransaction, clock: Clock) -> Result<(), DatabaseError> {
    let row = (clock.now, clock.wall_time, clock.provisional_downtime, clock.confirmation_time);
    transaction.open_table(CLOCK)?.insert((), row)?;
    Ok(())
}

fn to_unix_millis(time: SystemTime) -> Result<u64, SystemTimeError> {
    Ok(time.duration_since(SystemTime::UNIX_EPOCH)?.as_millis() as u64)
}

pub struct Database(redb::Database);

impl Database {
    /// Opens and locks the file in `directory`, and creates both if they are missing.
    pub fn open(directory: &Path) -> Result<Self, DatabaseError> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = directory.join(FILE_NAME);
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        // A new file survives a power failure only after its directory entry is synced.
        File::open(directory)?.sync_all()?;
        let database =
            match redb::Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(FileBackend::new(file)) {
                Ok(database) => database,
                Err(redb::DatabaseError::DatabaseAlreadyOpen | redb::DatabaseError::LockProtocolMismatch) => {
                    return Err(DatabaseError::Locked);
                }
                Err(error) => return Err(DatabaseError::Open(error)),
            };
        check_format_version(&database)?;
        Ok(Self(database))
    }

    /// Runs `operation` atomically. If this returns `Ok`, all of its changes are synced to disk.
    pub fn run_transaction<T>(
        &self,
        running_clock: &mut RunningClock,
        operation: impl FnOnce(&mut Records) -> Result<T, DatabaseError>,
    ) -> Result<T, DatabaseError> {
        let transaction = self.0.begin_write()?;
        let clock = running_clock.read(&transaction)?;
        let mut records = Records {
            by_key: transaction.open_table(RECORDS)?,
            by_expiry: transaction.open_table(BY_EXPIRY)?,
            clock,
            has_changed: false,
        };
        let output = operation(&mut records)?;
        let has_changed = records.has_changed;
        drop(records);
        if has_changed || running_clock.has_unsaved_step {
            save_clock(&transaction, clock)?;
            transaction.commit()?;
            running_clock.has_unsaved_step = false;
        } else {
            transaction.abort()?;
        }
        Ok(output)
    }
}

/// Writes [`FORMAT_VERSION`] to a new file. Returns an error, and changes nothing, if the file has another version.
fn check_format_version(database: &redb::Database) -> Result<(), DatabaseError> {
    let transaction = database.begin_write()?;
    let stored_version = transaction.open_table(FORMAT)?.insert("version", FORMAT_VERSION)?.map(|row| row.value());
    match stored_version {
        None | Some(FORMAT_VERSION) => Ok(transaction.commit()?),
        Some(version) => Err(DatabaseError::UnsupportedFormat(version)),
    }
}

/// The records of the database within one transaction.
pub struct Records<'transaction> {
    by_key: Table<'transaction, Key, (Expiry, &'static [u8])>,
    by_expiry: Table<'transaction, (Expiry, Key), ()>,
    clock: Clock,
    has_changed: bool,
}

impl Records<'_> {
    /// Returns the time on the file's [`Clock`] at which the transaction started.
    pub fn now_millis(&self) -> u64 {
        self.clock.now
    }

    pub fn get(&self, key: &Key) -> Result<Option<Vec<u8>>, DatabaseError> {
        let Some(record) = self.by_key.get(key)? else { return Ok(None) };
        let (expiry, value) = record.value();
        if expiry <= self.clock.now {
            return Ok(None);
        }
        Ok(Some(value.to_vec()))
    }

    pub fn insert(&mut self, key: &Key, value: &[u8], ttl: Duration) -> Result<(), DatabaseError> {
        self.remove(key)?;
        let expiry = self.clock.now + to_ttl_millis(ttl);
        self.by_key.insert(key, (expiry, value))?;
        self.by_expiry.insert((expiry, *key), ())?;
        self.has_changed = true;
        Ok(())
    }

    pub fn remove(&mut self, key: &Key) -> Result<(), DatabaseError> {
        if let Some(record) = self.by_key.remove(key)? {
            let (expiry, _) = record.value();
            self.by_expiry.remove((expiry, *key))?;
            self.has_changed = true;
        }
        Ok(())
    }

    /// Removes up to [`MAX_REMOVALS_PER_CLEANUP`] expired records. Returns true if more may remain.
    pub fn remove_expired(&mut self) -> Result<bool, DatabaseError> {
        for _ in 0..MAX_REMOVALS_PER_CLEANUP {
            let earliest = self.by_expiry.first()?.map(|(entry, _)| entry.value());
            match earliest {
                Some((expiry, key)) if expiry <= self.clock.get_confirmed_time() => self.remove(&key)?,
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A process starts, finds the file locked, and opens it after the other process has exited.
    #[test]
    fn time_during_which_two_processes_ran_is_counted_once() {
        let (overlap, ttl) = (Duration::from_hours(2), Duration::from_hours(1));
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let mut first_clock = RunningClock::new(StartTime::now());
        database.run_transaction(&mut first_clock, |records| records.insert(&[1; 32], b"record", ttl)).unwrap();

        let start_time = StartTime { monotonic: Instant::now() - overlap, wall: SystemTime::now() - overlap };
        let value = database.run_transaction(&mut RunningClock::new(start_time), |records| records.get(&[1; 32]));
        assert_eq!(value.unwrap().unwrap(), b"record");
    }
}
