//! One Redis server. Each thread has its own connections to it, so no command crosses threads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use redis::{Cmd, FromRedisValue, Value};
use tokio::time::{Instant, timeout_at};

use super::connection::{Address, ConnectOptions, Connection};
use super::error::NodeError;
use crate::net::get_thread_index;
use crate::store::StoreError;

/// For this long after a failure, operations return the same error without reconnecting.
pub const RETRY_BACKOFF: Duration = Duration::from_millis(100);
/// This is half of a request's timeout, so that a request can succeed despite one unresponsive sentinel or seed node.
const TOPOLOGY_QUERY_TIMEOUT: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Commands with different timeouts use separate connections, because a timeout closes the connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConnectionClass {
    Small,
    Large,
    /// Durable writes are followed by `WAIT`, which blocks the connection, so no rate-limit check may share it.
    SmallDurable,
    LargeDurable,
    Topology,
}

pub struct Node {
    pub address: Address,
    options: ConnectOptions,
    /// The key is a thread's index and a connection class.
    pool: RwLock<BTreeMap<(usize, ConnectionClass), Arc<PoolEntry>>>,
}

#[derive(Default)]
struct PoolEntry {
    state: Mutex<ConnectionState>,
    /// The task that is connecting holds this lock.
    connect_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
enum ConnectionState {
    #[default]
    Unused,
    Connected(Arc<Connection>),
    Failed {
        error: StoreError,
        retry_time: Instant,
    },
}

impl Node {
    pub fn new(address: Address, options: ConnectOptions) -> Self {
        Self { address, options, pool: RwLock::default() }
    }

    /// Sends `command` at most once. Returns the reply, which may be a [`Value::ServerError`], and its connection.
    pub async fn send_command(
        &self,
        class: ConnectionClass,
        command: &Cmd,
        is_asking: bool,
        deadline: Instant,
    ) -> Result<(Value, Arc<Connection>), StoreError> {
        let entry = self.get_pool_entry(class);
        let connection = match entry.get_connection(Instant::now)? {
            Some(connection) => connection,
            None => Box::pin(self.open_connection(&entry, deadline)).await?,
        };
        let cause = match timeout_at(deadline, connection.send_command(command, is_asking)).await {
            // The server is a demoted primary. A new connection to its host name may reach the new primary.
            Ok(Ok(Value::ServerError(error))) if error.code() == "READONLY" => NodeError::Server(error),
            Ok(Ok(reply)) => return Ok((reply, connection)),
            Ok(Err(error)) => NodeError::Protocol(error),
            Err(_) => NodeError::Timeout,
        };
        Err(entry.close_failed_connection(&connection, self.build_error(cause), Instant::now()))
    }

    pub async fn query_topology<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        let deadline = Instant::now() + TOPOLOGY_QUERY_TIMEOUT;
        let (reply, _) = self.send_command(ConnectionClass::Topology, command, false, deadline).await?;
        match reply {
            Value::ServerError(error) => Err(self.build_error(NodeError::Server(error))),
            reply => T::from_redis_value(reply).map_err(|_| self.build_error(NodeError::InvalidTopologyReply)),
        }
    }

    /// Removes closed connections from the pool. Also closes idle connections for large values, because their buffers
    /// never shrink.
    pub fn close_idle_connections(&self) {
        self.pool.write().retain(|(_, class), entry| {
            let is_in_use = Arc::strong_count(entry) > 1;
            if is_in_use {
                return true;
            }
            match entry.get_connection(Instant::now) {
                Ok(Some(_)) => !matches!(class, ConnectionClass::Large | ConnectionClass::LargeDurable),
                Ok(None) => false,
                // The entry remains until its backoff ends.
                Err(_) => true,
            }
        });
    }

    pub fn build_error(&self, cause: NodeError) -> StoreError {
        StoreError::Node { address: self.address.clone(), cause: Arc::new(cause) }
    }

    fn get_pool_entry(&self, class: ConnectionClass) -> Arc<PoolEntry> {
        let pool_key = (get_thread_index(), class);
        if let Some(entry) = self.pool.read().get(&pool_key) {
            return Arc::clone(entry);
        }
        Arc::clone(self.pool.write().entry(pool_key).or_default())
    }

    async fn open_connection(&self, entry: &PoolEntry, deadline: Instant) -> Result<Arc<Connection>, StoreError> {
        let deadline = deadline.min(Instant::now() + CONNECT_TIMEOUT);
        // During an outage only one task waits for the server. The others return the last error after `RETRY_BACKOFF`.
        let (lock_deadline, lock_error) = match &*entry.state.lock() {
            ConnectionState::Failed { error, .. } => (deadline.min(Instant::now() + RETRY_BACKOFF), error.clone()),
            _ => (deadline, self.build_error(NodeError::Timeout)),
        };
        let Ok(_guard) = timeout_at(lock_deadline, entry.connect_lock.lock()).await else { return Err(lock_error) };
        if let Some(connection) = entry.get_connection(Instant::now)? {
            return Ok(connection);
        }
        let result = match timeout_at(deadline, Connection::open(&self.address, &self.options)).await {
            Ok(Ok(connection)) => Ok(Arc::new(connection)),
            Ok(Err(cause)) => Err(self.build_error(cause)),
            Err(_) => Err(self.build_error(NodeError::Timeout)),
        };
        *entry.state.lock() = match &result {
            Ok(connection) => ConnectionState::Connected(Arc::clone(connection)),
            Err(error) => ConnectionState::from_error(error.clone(), Instant::now()),
        };
        result
    }
}

impl PoolEntry {
    /// Returns the open connection, `None` if one must be opened, or the last error during its backoff. `read_clock` is
    /// called only after a failure, so that a healthy connection costs no clock read.
    fn get_connection(&self, read_clock: impl FnOnce() -> Instant) -> Result<Option<Arc<Connection>>, StoreError> {
        match &*self.state.lock() {
            ConnectionState::Connected(connection) if connection.is_open() => Ok(Some(Arc::clone(connection))),
            ConnectionState::Failed { error, retry_time } if read_clock() < *retry_time => Err(error.clone()),
            _ => Ok(None),
        }
    }

    /// Closes `connection` after `error`, and returns the first error that occurred on it. The other pending commands
    /// fail with a broken pipe, which would hide the cause.
    fn close_failed_connection(&self, connection: &Arc<Connection>, error: StoreError, now: Instant) -> StoreError {
        connection.close();
        let mut state = self.state.lock();
        match &*state {
            ConnectionState::Failed { error: first_error, .. } => return first_error.clone(),
            ConnectionState::Connected(current) if Arc::ptr_eq(current, connection) => {
                *state = ConnectionState::from_error(error.clone(), now);
            }
            _ => {}
        }
        error
    }
}

impl ConnectionState {
    fn from_error(error: StoreError, now: Instant) -> Self {
        Self::Failed { error, retry_time: now + RETRY_BACKOFF }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_is_returned_until_the_backoff_ends() {
        let (entry, start) = (PoolEntry::default(), Instant::now());
        assert!(matches!(entry.get_connection(|| start), Ok(None)));
        *entry.state.lock() = ConnectionState::from_error(StoreError::MissingKey, start);
        for (elapsed, is_error) in [(Duration::ZERO, true), (RETRY_BACKOFF / 2, true), (RETRY_BACKOFF, false)] {
            assert_eq!(entry.get_connection(|| start + elapsed).is_err(), is_error, "{elapsed:?}");
        }
    }
}
