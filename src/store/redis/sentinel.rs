//! Queries the sentinels for the address of the primary, and for the replicas that they may promote.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::cmd;

use super::connection::Address;
use super::error::{NodeError, TopologyError};
use super::node::Node;
use crate::store::StoreError;

const REPLICA_COUNT_TTL: Duration = Duration::from_secs(1);

/// The fields of one server in the reply to `SENTINEL MASTER` or `SENTINEL REPLICAS`.
type ServerFields = HashMap<String, String>;

pub struct Sentinels {
    nodes: Vec<Node>,
    master_name: String,
    /// The configuration epoch of the primary in use. Each failover increases it.
    current_epoch: AtomicU64,
    required_replicas: Mutex<Option<CachedCount>>,
}

#[derive(Clone, Copy)]
struct CachedCount {
    count: usize,
    query_time: Instant,
}

/// The primary according to one sentinel.
struct PrimaryReport {
    epoch: u64,
    address: Address,
}

impl Sentinels {
    pub fn new(nodes: Vec<Node>, master_name: String) -> Self {
        Self { nodes, master_name, current_epoch: AtomicU64::new(0), required_replicas: Mutex::default() }
    }

    pub async fn query_primary(&self) -> Result<Address, StoreError> {
        let reports = join_all(self.nodes.iter().map(|sentinel| query_sentinel(sentinel, &self.master_name))).await;
        let PrimaryReport { epoch, address } = select_primary(reports, self.current_epoch.load(Ordering::Relaxed))?;
        self.current_epoch.store(epoch, Ordering::Relaxed);
        Ok(address)
    }

    /// Returns how many replicas must acknowledge a write. Any sentinel may lead a failover and choose from the replicas
    /// that it can reach, so the highest of their counts applies. If no sentinel replies, the last known count applies.
    pub async fn get_required_replicas(&self) -> Result<usize, StoreError> {
        let cached = *self.required_replicas.lock();
        if let Some(CachedCount { count, query_time }) = cached
            && query_time.elapsed() < REPLICA_COUNT_TTL
        {
            return Ok(count);
        }
        let mut command = cmd("SENTINEL");
        command.arg("REPLICAS").arg(&self.master_name);
        let queries = self.nodes.iter().map(|sentinel| sentinel.query_topology::<Vec<ServerFields>>(&command));
        let mut counts = Vec::new();
        let mut last_error = TopologyError::NoNodes.into();
        for reply in join_all(queries).await {
            match reply {
                Ok(replicas) => counts.push(count_required_replicas(&replicas)),
                Err(error) => last_error = error,
            }
        }
        let count = match (counts.into_iter().max(), cached) {
            (Some(count), _) | (None, Some(CachedCount { count, .. })) => count,
            (None, None) => return Err(last_error),
        };
        *self.required_replicas.lock() = Some(CachedCount { count, query_time: Instant::now() });
        Ok(count)
    }

    pub fn close_idle_connections(&self) {
        for node in &self.nodes {
            node.close_idle_connections();
        }
    }
}

/// Returns the report with the highest epoch, because a partitioned sentinel still reports the old primary. An epoch
/// below `current_epoch` is accepted only if every sentinel replied, which means that the group was recreated.
fn select_primary(
    reports: Vec<Result<PrimaryReport, StoreError>>,
    current_epoch: u64,
) -> Result<PrimaryReport, StoreError> {
    let mut latest: Option<PrimaryReport> = None;
    let mut last_error = None;
    for report in reports {
        match report {
            Ok(report) if latest.as_ref().is_some_and(|latest| latest.epoch > report.epoch) => {}
            Ok(report) => latest = Some(report),
            Err(error) => last_error = Some(error),
        }
    }
    match (latest, last_error) {
        (Some(latest), Some(_)) if latest.epoch < current_epoch => {
            Err(TopologyError::StaleSentinels { reported: latest.epoch, expected: current_epoch }.into())
        }
        (Some(latest), _) => Ok(latest),
        (None, Some(error)) => Err(error),
        (None, None) => Err(TopologyError::NoNodes.into()),
    }
}

/// Every replica that is not down can be promoted, so each must acknowledge. So must a replica that is down and has a
/// better `replica-priority` than those, because Sentinel would prefer it on its return, whatever writes it has missed.
fn count_required_replicas(replicas: &[ServerFields]) -> usize {
    let is_down = |replica: &&ServerFields| replica.get("flags").is_some_and(|flags| flags.contains("s_down"));
    let (down, reachable): (Vec<_>, Vec<_>) = replicas.iter().partition(is_down);
    let Some(best_rank) = reachable.iter().copied().map(get_promotion_rank).min() else { return 1 };
    reachable.len() + down.into_iter().filter(|replica| get_promotion_rank(replica) < best_rank).count()
}

/// Returns a lower rank for a replica that Sentinel prefers. A replica with priority 0 is never promoted.
fn get_promotion_rank(replica: &ServerFields) -> u32 {
    match replica.get("slave-priority").map(|priority| priority.parse()) {
        Some(Ok(priority @ 1..)) => priority,
        _ => u32::MAX,
    }
}

async fn query_sentinel(sentinel: &Node, master_name: &str) -> Result<PrimaryReport, StoreError> {
    let fields: ServerFields = sentinel.query_topology(cmd("SENTINEL").arg("MASTER").arg(master_name)).await?;
    let Some(Ok(epoch)) = fields.get("config-epoch").map(|epoch| epoch.parse()) else {
        return Err(sentinel.build_error(NodeError::InvalidTopologyReply));
    };
    // The address in `fields` lags during a failover. This one changes as soon as a replica is promoted.
    let (host, port): (String, u16) =
        sentinel.query_topology(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(master_name)).await?;
    Ok(PrimaryReport { epoch, address: sentinel.address.resolve_peer_address(&host, port) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn highest_epoch_is_selected_and_a_lower_one_requires_every_sentinel() {
        // `None` is a sentinel that did not reply.
        for (epochs, current_epoch, expected) in [
            ([Some(1), Some(3), Some(2)], 0, Some(3)),
            ([None, Some(3), None], 3, Some(3)),
            ([Some(2), Some(2), None], 3, None),
            ([Some(0), Some(0), Some(0)], 3, Some(0)),
            ([None, None, None], 0, None),
        ] {
            let reports = epochs.map(|epoch| match epoch {
                Some(epoch) => Ok(PrimaryReport { epoch, address: Address::new("primary", 6379) }),
                None => Err(TopologyError::LookupTimeout.into()),
            });
            let selected = select_primary(reports.into(), current_epoch).ok();
            assert_eq!(selected.map(|report| report.epoch), expected, "{epochs:?}");
        }
    }

    #[test]
    fn reachable_and_preferred_replicas_are_required() {
        let cases: [(&[(&str, &str)], usize); 6] = [
            (&[], 1),
            (&[("s_down,slave", "100")], 1),
            (&[("slave", "100"), ("slave", "100")], 2),
            (&[("slave", "100"), ("s_down,slave", "100")], 1),
            (&[("slave", "100"), ("s_down,slave", "10")], 2),
            (&[("slave", "100"), ("s_down,slave", "0")], 1),
        ];
        for (replicas, expected) in cases {
            let to_fields = |(flags, priority): &(&str, &str)| {
                ServerFields::from([("flags".into(), (*flags).into()), ("slave-priority".into(), (*priority).into())])
            };
            let fields: Vec<_> = replicas.iter().map(to_fields).collect();
            assert_eq!(count_required_replicas(&fields), expected, "{replicas:?}");
        }
    }
}
