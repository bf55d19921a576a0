//! The errors of store operations. No message contains a credential.

use std::path::PathBuf;
use std::sync::Arc;

use super::embedded::DatabaseError;
use super::redis::{Address, NodeError, TopologyError};

/// The reason that a store operation failed. A write that failed may still have taken effect.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("a counter requires at least one key")]
    MissingKey,
    #[error("the embedded store's memory is full (limit: {capacity_mib} MiB)")]
    MemoryFull { capacity_mib: usize },
    #[error("cannot use {}: {cause}", path.display())]
    Database { path: PathBuf, cause: Arc<DatabaseError> },
    #[error("Redis at {address}: {cause}")]
    Node { address: Address, cause: Arc<NodeError> },
    #[error(transparent)]
    Topology(#[from] TopologyError),
    #[error("the store's reply to {operation} has an unexpected type")]
    UnexpectedReply { operation: &'static str },
}
