//! Access rules, schema validation, rate limits, idempotency, output rules, audit records and traces.

mod access_rules;
mod audit_and_traces;
mod coercion;
mod idempotency;
mod in_flight_reloads;
mod rate_limits;
mod record_redaction;
mod rollout;
mod schemas;
mod user_schemas;

use crate::harness::redis::Redis;
use crate::harness::{Setup, json};

/// Configures `setup` to use `redis`, or the embedded store if `redis` is `None`.
fn configure_store(setup: Setup, redis: Option<&Redis>) -> Setup {
    match redis {
        Some(redis) => setup.with_config("redis", json!({"url": redis.url()})),
        None => setup,
    }
}
