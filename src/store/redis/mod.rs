//! The store that replicas share. Each write is one command on one key, so it is also atomic in a cluster.
//!
//! The `redis` crate is used only for the wire protocol. Its cluster client resends a command after an I/O error, which
//! could count a call twice, and its connection manager keeps using an unresponsive or demoted server. This module
//! therefore does its own routing.

mod cluster;
mod connection;
mod counters;
mod durability;
mod error;
mod node;
mod request;
mod router;
mod sentinel;
mod settings;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::Value;

pub use self::connection::Address;
pub use self::error::{NodeError, TopologyError};
use self::request::{MAX_SMALL_PAYLOAD_BYTES, Request, Script};
use self::router::Router;
pub use self::settings::{RedisSettings, SettingsError, Topology};
use super::{Durability, Key, StoreError, to_ttl_millis};

/// The number is the version of the stored formats.
const KEY_PREFIX: &str = "callward:1:";

static GET: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("get.lua")));
static SWAP: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("swap.lua")));

pub(super) struct RedisStore {
    router: Arc<Router>,
    unsafe_volatile: bool,
}

impl RedisStore {
    pub fn new(settings: &RedisSettings) -> Result<Self, SettingsError> {
        let router = Arc::new(Router::new(settings.build_router_config()?));
        Ok(Self { router, unsafe_volatile: settings.unsafe_volatile })
    }

    /// Reads a small value in one round trip. A large value is read with a second command on a separate connection.
    pub async fn get(&self, key: &Key, durability: Durability) -> Result<Option<Vec<u8>>, StoreError> {
        let mut request = Request::from_script(&GET, format_value_key(key, durability));
        request.command.arg(MAX_SMALL_PAYLOAD_BYTES);
        let mut reply = self.router.send_request(&request).await?;
        if let Value::Int(length) = reply {
            let request = Request::from_command("GET", request.key).with_payload_size(length.unsigned_abs() as usize);
            reply = self.router.send_request(&request).await?;
        }
        match reply {
            Value::Nil => Ok(None),
            Value::BulkString(value) => Ok(Some(value)),
            _ => Err(StoreError::UnexpectedReply { operation: "GET" }),
        }
    }

    pub async fn compare_and_swap(
        &self,
        key: &Key,
        durability: Durability,
        expected: Option<&[u8]>,
        new: Option<(&[u8], Duration)>,
    ) -> Result<bool, StoreError> {
        let request = build_swap_request(format_value_key(key, durability), expected, new);
        // A deletion needs no confirmation: if Redis loses it, an idempotency key stays claimed and no call runs twice.
        let reply = if durability == Durability::Durable && new.is_some() && !self.unsafe_volatile {
            self.router.send_durable_swap(request).await?
        } else {
            self.router.send_request(&request).await?
        };
        match reply {
            Value::Int(is_swapped) => Ok(is_swapped == 1),
            _ => Err(StoreError::UnexpectedReply { operation: "swap.lua" }),
        }
    }

    pub async fn insert_volatile(&self, key: &Key, value: &[u8], ttl: Duration) -> Result<(), StoreError> {
        self.set_value(format_value_key(key, Durability::Volatile), value, ttl).await
    }

    /// Writes a key, because a server that is out of memory or read-only still replies to `PING`.
    pub async fn check_writable(&self) -> Result<(), StoreError> {
        self.set_value(format!("{KEY_PREFIX}ping").into_bytes(), b"", Duration::from_secs(1)).await
    }

    pub fn run_maintenance(&self) {
        self.router.run_maintenance();
    }

    async fn set_value(&self, redis_key: Vec<u8>, value: &[u8], ttl: Duration) -> Result<(), StoreError> {
        let mut request = Request::from_command("SET", redis_key).with_payload_size(value.len());
        request.command.arg(value).arg("PX").arg(to_ttl_millis(ttl));
        match self.router.send_request(&request).await? {
            Value::Okay => Ok(()),
            _ => Err(StoreError::UnexpectedReply { operation: "SET" }),
        }
    }
}

/// Builds a call of `swap.lua`, which documents the arguments.
fn build_swap_request(redis_key: Vec<u8>, expected: Option<&[u8]>, new: Option<(&[u8], Duration)>) -> Request {
    let (is_value_expected, expected_value): (u32, &[u8]) = match expected {
        Some(value) => (1, value),
        None => (0, b""),
    };
    let (ttl_millis, new_value): (u64, &[u8]) = match new {
        Some((value, ttl)) => (to_ttl_millis(ttl), value),
        None => (0, b""),
    };
    let mut request = Request::from_script(&SWAP, redis_key).with_payload_size(expected_value.len() + new_value.len());
    request.command.arg(is_value_expected).arg(expected_value).arg(ttl_millis).arg(new_value);
    request
}

fn format_value_key(key: &Key, durability: Durability) -> Vec<u8> {
    match durability {
        Durability::Durable => format_key("durable:", key),
        Durability::Volatile => format_key("volatile:", key),
    }
}

/// Returns the Redis key for `key` in `namespace`.
#[expect(clippy::expect_used, reason = "the length of the buffer is derived from the type of `key`")]
fn format_key(namespace: &str, key: &Key) -> Vec<u8> {
    let mut hex_digits = [0; 2 * size_of::<Key>()];
    hex::encode_to_slice(key, &mut hex_digits).expect("the buffer has two digits for each byte");
    [KEY_PREFIX.as_bytes(), namespace.as_bytes(), &hex_digits].concat()
}
