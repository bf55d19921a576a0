//! Maps keys to Redis Cluster hash slots, and slots to primaries.

use std::ops::RangeInclusive;
use std::sync::Arc;

use redis::{ServerError, Value};

use super::connection::Address;
use super::error::{NodeError, TopologyError};
use super::node::Node;
use crate::store::StoreError;

pub type SlotRange = RangeInclusive<u16>;

const SLOT_COUNT: u16 = 16_384;
pub const ALL_SLOTS: SlotRange = 0..=SLOT_COUNT - 1;

/// Returns the hash slot of `key`, which is its CRC-16/XMODEM modulo [`SLOT_COUNT`]. Hash tags are not supported,
/// because callward's keys contain no braces.
pub fn compute_slot(key: &[u8]) -> u16 {
    let mut crc = 0_u16;
    for byte in key {
        let high_byte = (crc >> 8) ^ u16::from(*byte);
        let quotient = high_byte ^ (high_byte >> 4);
        crc = (crc << 8) ^ (quotient << 12) ^ (quotient << 5) ^ quotient;
    }
    crc % SLOT_COUNT
}

/// Returns the primary of each slot range, according to the first of `nodes` that reports any.
pub async fn query_primaries(nodes: &[Arc<Node>]) -> Result<Vec<(SlotRange, Address)>, StoreError> {
    let mut last_error = TopologyError::NoNodes.into();
    for node in nodes {
        match node.query_topology::<Vec<Value>>(redis::cmd("CLUSTER").arg("SLOTS")).await {
            Ok(entries) if entries.is_empty() => last_error = node.build_error(NodeError::NoSlots),
            // The slots of an entry that cannot be parsed have no primary, so only their keys fail.
            Ok(entries) => return Ok(entries.iter().filter_map(|entry| parse_slots(entry, &node.address)).collect()),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

/// Parses one `entry` of the reply to `CLUSTER SLOTS` from the node at `sender`.
fn parse_slots(entry: &Value, sender: &Address) -> Option<(SlotRange, Address)> {
    let [Value::Int(first), Value::Int(last), primary, ..] = entry.as_sequence()? else { return None };
    let [host, Value::Int(port), ..] = primary.as_sequence()? else { return None };
    let host = if let Value::BulkString(host) = host { str::from_utf8(host).ok()? } else { "" };
    let to_u16 = |number: &i64| u16::try_from(*number).ok();
    Some((to_u16(first)?..=to_u16(last)?, sender.resolve_peer_address(host, to_u16(port)?)))
}

/// Returns the target of a `MOVED` or `ASK` error from the node at `sender`. Its details are `SLOT HOST:PORT`.
pub fn parse_redirection(error: &ServerError, sender: &Address) -> Option<Address> {
    let (_, target) = error.details()?.split_once(' ')?;
    let (host, port) = target.rsplit_once(':')?;
    Some(sender.resolve_peer_address(host, port.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_of_the_crc_check_string_is_the_xmodem_check_value() {
        assert_eq!(compute_slot(b"123456789"), 0x31C3);
    }
}
