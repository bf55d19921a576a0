//! One command on one key, with its timeout and connection class.

use std::time::Duration;

use redis::{Arg, Cmd};

use super::durability::REPLICA_TIMEOUT;
use super::node::ConnectionClass;

/// Larger payloads use a separate connection, so that no rate-limit check is queued behind them.
pub const MAX_SMALL_PAYLOAD_BYTES: usize = 256 << 10;
const BASE_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout allows for transferring the payload at this rate.
const MIN_BYTES_PER_MILLISECOND: usize = 8 << 10;

pub struct Script {
    source: &'static str,
    hash: String,
}

impl Script {
    pub fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }
}

pub struct Request {
    pub key: Vec<u8>,
    pub command: Cmd,
    script: Option<&'static Script>,
    payload_size: usize,
    /// This is true if `WAIT` may follow on the connection.
    pub is_durable: bool,
}

impl Request {
    pub fn from_command(command_name: &str, key: Vec<u8>) -> Self {
        let mut command = redis::cmd(command_name);
        command.arg(key.as_slice());
        Self { key, command, script: None, payload_size: 0, is_durable: false }
    }

    pub fn from_script(script: &'static Script, key: Vec<u8>) -> Self {
        let mut command = Cmd::with_capacity(8, 192);
        command.arg("EVALSHA").arg(script.hash.as_str()).arg("1").arg(key.as_slice());
        Self { key, command, script: Some(script), payload_size: 0, is_durable: false }
    }

    /// Sets the total size in bytes of the values in the command and its reply.
    pub fn with_payload_size(self, payload_size: usize) -> Self {
        Self { payload_size, ..self }
    }

    pub fn connection_class(&self) -> ConnectionClass {
        let is_large = self.payload_size > MAX_SMALL_PAYLOAD_BYTES;
        if self.is_durable {
            if is_large { ConnectionClass::LargeDurable } else { ConnectionClass::SmallDurable }
        } else if is_large {
            ConnectionClass::Large
        } else {
            ConnectionClass::Small
        }
    }

    pub fn timeout(&self) -> Duration {
        // A durable write may be queued behind the `WAIT` of an earlier one.
        let queueing_time = if self.is_durable { REPLICA_TIMEOUT } else { Duration::ZERO };
        let transfer_time = Duration::from_millis((self.payload_size / MIN_BYTES_PER_MILLISECOND) as u64);
        BASE_TIMEOUT + queueing_time + transfer_time
    }

    /// Converts `EVALSHA` to `EVAL`, for a server that has not cached the script. Returns `None` for other commands.
    pub fn to_eval_command(&self) -> Option<Cmd> {
        let mut command = redis::cmd("EVAL");
        command.arg(self.script?.source);
        for argument in self.command.args_iter().skip(2) {
            if let Arg::Simple(bytes) = argument {
                command.arg(bytes);
            }
        }
        Some(command)
    }
}
