//! Confirms that a write to Redis survives memory pressure, a restart and a failover.
//!
//! The settings are read with `INFO`, because managed services disable `CONFIG`. They are read after each write and on
//! its connection, so they describe the process that received the write.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use redis::{Cmd, FromRedisValue, InfoDict, Value, cmd};

use super::connection::Connection;
use super::error::format_server_error;
use super::sentinel::Sentinels;

/// The timeout of `WAIT`. Redis runs no other command of that connection meanwhile.
pub const REPLICA_TIMEOUT: Duration = Duration::from_secs(1);
/// This allows for the `WAIT` of a confirmation in progress, the `WAIT` of this write, and their other commands.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum DurabilityError {
    #[error("`maxmemory-policy` is {0}, which evicts records; set it to noeviction")]
    Eviction(String),
    #[error("it has no append-only file and no replica, so a restart loses records; set `appendonly yes`")]
    NoPersistence,
    #[error(
        "{acknowledged} of {required} required replicas acknowledged the write, so a failover could lose it; \
         restore replication"
    )]
    NotReplicated { acknowledged: usize, required: usize },
    #[error(
        "its replica is disconnected, so a failover could lose the write; reconnect it, or if it was removed, \
         set `repl-backlog-ttl 1`"
    )]
    ReplicaDisconnected,
    #[error("{command} failed ({cause}); the Redis user needs the ACL in docs/store.md")]
    CommandRejected { command: &'static str, cause: String },
    #[error("INFO does not report `{0}`; use a server that does")]
    MissingField(&'static str),
    #[error("the reply to {0} has an unexpected format")]
    InvalidReply(&'static str),
    #[error("the write was not confirmed within {CONFIRMATION_TIMEOUT:?}")]
    Timeout,
    #[error("the write was not confirmed: {0}")]
    Connection(String),
}

/// The component that decides whether a replica can be promoted.
pub enum FailoverSource<'a> {
    /// A single address, behind which a managed service or an operator may switch servers.
    External,
    Sentinel(&'a Sentinels),
    Cluster,
}

/// The confirmation state of one connection. Concurrent writes share a confirmation, because `WAIT` covers all earlier
/// writes of its connection.
#[derive(Default)]
pub struct Confirmations {
    write_count: AtomicU64,
    latest: tokio::sync::Mutex<Option<Confirmation>>,
}

struct Confirmation {
    /// The value of `write_count` when the check started. Later writes need another check.
    covered_count: u64,
    result: Result<(), DurabilityError>,
}

impl Confirmations {
    /// Registers a write that Redis has replied to, and returns the result of a `check` that started afterwards.
    async fn confirm_write(
        &self,
        check: impl Future<Output = Result<(), DurabilityError>>,
    ) -> Result<(), DurabilityError> {
        let write_number = self.write_count.fetch_add(1, Ordering::SeqCst) + 1;
        let mut latest = self.latest.lock().await;
        if let Some(Confirmation { covered_count, result }) = &*latest
            && *covered_count >= write_number
        {
            return result.clone();
        }
        let covered_count = self.write_count.load(Ordering::SeqCst);
        let result = check.await;
        *latest = Some(Confirmation { covered_count, result: result.clone() });
        result
    }
}

/// Confirms the writes that Redis has replied to on `connection`.
pub async fn confirm_writes(connection: &Connection, source: FailoverSource<'_>) -> Result<(), DurabilityError> {
    let confirmation = connection.confirmations.confirm_write(check_server(connection, source));
    let Ok(result) = tokio::time::timeout(CONFIRMATION_TIMEOUT, confirmation).await else {
        connection.close();
        return Err(DurabilityError::Timeout);
    };
    result
}

async fn check_server(connection: &Connection, source: FailoverSource<'_>) -> Result<(), DurabilityError> {
    let info: InfoDict = run_query(connection, "INFO", &cmd("INFO")).await?;
    let eviction_policy: String = get_field(&info, "maxmemory_policy")?;
    if eviction_policy != "noeviction" {
        return Err(DurabilityError::Eviction(eviction_policy));
    }
    let required = count_required_replicas(connection, &info, source).await?;
    if required == 0 {
        let has_append_only_file: bool = get_field(&info, "aof_enabled")?;
        return if has_append_only_file { Ok(()) } else { Err(DurabilityError::NoPersistence) };
    }
    if get_field::<usize>(&info, "connected_slaves")? == 0 {
        return Err(DurabilityError::NotReplicated { acknowledged: 0, required });
    }
    let mut wait_command = cmd("WAIT");
    wait_command.arg(required).arg(REPLICA_TIMEOUT.as_millis() as u64);
    let acknowledged: usize = run_query(connection, "WAIT", &wait_command).await?;
    if acknowledged < required {
        return Err(DurabilityError::NotReplicated { acknowledged, required });
    }
    Ok(())
}

/// Returns how many replicas must acknowledge a write, which is 0 if no failover is possible. `WAIT` does not say
/// which replicas acknowledged, so the count includes every replica that could be promoted.
async fn count_required_replicas(
    connection: &Connection,
    info: &InfoDict,
    source: FailoverSource<'_>,
) -> Result<usize, DurabilityError> {
    match source {
        FailoverSource::Sentinel(sentinels) => sentinels.get_required_replicas().await.map_err(|error| {
            DurabilityError::CommandRejected { command: "SENTINEL REPLICAS", cause: error.to_string() }
        }),
        // Unlike `CLUSTER SLOTS`, `CLUSTER NODES` also lists replicas that are unreachable.
        FailoverSource::Cluster => {
            let nodes: String = run_query(connection, "CLUSTER NODES", cmd("CLUSTER").arg("NODES")).await?;
            count_cluster_replicas(&nodes).ok_or(DurabilityError::InvalidReply("CLUSTER NODES"))
        }
        FailoverSource::External => {
            let connected_count: usize = get_field(info, "connected_slaves")?;
            if connected_count > 0 {
                // A replica in its first synchronization cannot acknowledge, and will receive the write.
                let is_online = |index: &usize| {
                    info.get::<String>(&format!("slave{index}")).is_some_and(|fields| fields.contains("state=online"))
                };
                return Ok((0..connected_count).filter(is_online).count().max(1));
            }
            // Redis keeps its backlog for `repl-backlog-ttl` after the last replica disconnects.
            if get_field(info, "repl_backlog_active")? { Err(DurabilityError::ReplicaDisconnected) } else { Ok(0) }
        }
    }
}

/// Counts the replicas of the node that sent `nodes`, a reply to `CLUSTER NODES`, without those that the cluster has
/// marked as failed. If all have failed the count is 1, because one may return and be promoted.
fn count_cluster_replicas(nodes: &str) -> Option<usize> {
    // Each line starts with the node's ID, address, flags and primary.
    let has_flag =
        |line: &str, flag: &str| line.split(' ').nth(2).is_some_and(|flags| flags.split(',').any(|name| name == flag));
    let own_id = nodes.lines().find(|line| has_flag(line, "myself"))?.split(' ').next()?;
    let replicas: Vec<_> = nodes.lines().filter(|line| line.split(' ').nth(3) == Some(own_id)).collect();
    if replicas.is_empty() {
        return Some(0);
    }
    Some(replicas.iter().filter(|line| !has_flag(line, "fail")).count().max(1))
}

fn get_field<T: FromRedisValue>(info: &InfoDict, name: &'static str) -> Result<T, DurabilityError> {
    info.get(name).ok_or(DurabilityError::MissingField(name))
}

async fn run_query<T: FromRedisValue>(
    connection: &Connection,
    name: &'static str,
    command: &Cmd,
) -> Result<T, DurabilityError> {
    match connection.send_command(command, false).await {
        Ok(Value::ServerError(error)) => {
            Err(DurabilityError::CommandRejected { command: name, cause: format_server_error(&error) })
        }
        Ok(reply) => T::from_redis_value(reply).map_err(|_| DurabilityError::InvalidReply(name)),
        Err(error) => Err(DurabilityError::Connection(error.to_string())),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn writes_during_a_check_share_the_next_check() {
        let confirmations = Confirmations::default();
        let check_count = AtomicU64::new(0);
        let check = async || {
            tokio::task::yield_now().await;
            match check_count.fetch_add(1, Ordering::SeqCst) {
                0 => Ok(()),
                _ => Err(DurabilityError::NoPersistence),
            }
        };
        let results = join_all((0..3).map(|_| confirmations.confirm_write(check()))).await;
        assert_eq!(results, [Ok(()), Err(DurabilityError::NoPersistence), Err(DurabilityError::NoPersistence)]);
        assert_eq!(check_count.load(Ordering::SeqCst), 2);
    }

    #[test]
    fn cluster_replicas_are_counted_unless_marked_as_failed() {
        for (other_nodes, expected) in [
            ("b :2 master -\nc :3 slave b", 0),
            ("b :2 slave a\nc :3 slave,fail? a", 2),
            ("b :2 slave a\nc :3 slave,fail a", 1),
            ("b :2 slave,fail a", 1),
        ] {
            assert_eq!(count_cluster_replicas(&format!("a :1 myself,master -\n{other_nodes}")), Some(expected));
        }
        assert_eq!(count_cluster_replicas("b :2 master -"), None);
    }
}
