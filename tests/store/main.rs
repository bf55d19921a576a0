//! The store against real files and real `redis-server` processes.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic, reason = "test code")]

mod cluster;
mod contract;
mod counter_properties;
mod embedded;
mod helpers;
mod outages;
mod sentinel;
#[path = "../support/redis.rs"]
mod servers;
mod tls_and_authentication;
