//! The errors of Redis operations. No message contains a credential or the arguments of a command.

use redis::ServerError;

use super::durability::DurabilityError;

/// A failure of one server or of the connection to it.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("the operation timed out")]
    Timeout,
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Protocol(#[from] redis::RedisError),
    #[error("the host is not a valid TLS server name")]
    InvalidServerName,
    /// Only the error code is reported, because the rest of the server's message may quote the password.
    #[error("authentication failed ({code})")]
    Authentication { code: String },
    #[error("{}", format_server_error(.0))]
    Server(ServerError),
    #[error("its reply to a topology query has an unexpected format")]
    InvalidTopologyReply,
    #[error("it is not part of a cluster with assigned slots")]
    NoSlots,
    #[error("it is part of a cluster; list it under `cluster`")]
    UnexpectedRedirection,
    #[error("the command was still redirected after {attempt_count} attempts")]
    TooManyRedirections { attempt_count: usize },
    #[error("{0} (`redis.unsafe_volatile: true` skips this check)")]
    Durability(DurabilityError),
}

/// A failure to find the primary for a key.
#[derive(Debug, Clone, thiserror::Error)]
pub enum TopologyError {
    #[error("no sentinel or cluster node is configured")]
    NoNodes,
    #[error("the reachable sentinels report epoch {reported}, but a failover with epoch {expected} has occurred")]
    StaleSentinels { reported: u64, expected: u64 },
    #[error("no Redis server is assigned the hash slot of this key")]
    UnassignedSlot,
    #[error("the lookup of the Redis primary timed out")]
    LookupTimeout,
}

/// Returns the code and message of `error`, without the part that quotes the command's arguments.
pub fn format_server_error(error: &ServerError) -> String {
    let Some(details) = error.details() else { return error.code().to_owned() };
    match details.split_once(", with args") {
        Some((message, _)) => format!("{} {message}", error.code()),
        None => format!("{} {details}", error.code()),
    }
}
