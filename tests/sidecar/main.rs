//! Black-box tests of the `callward` binary, against mocks and real peers on loopback. Run them with `tests/run`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing, clippy::string_slice)]

mod harness;
#[path = "../support/json_texts.rs"]
mod json_texts;
mod over_tls;

mod audit_tools;
mod controls;
mod deploy;
mod desktop;
mod faults;
mod identity;
mod operators;
mod protocol;
mod rest_api;
mod rest_upstreams;
mod scanning;
mod smoke;
mod store;
mod stored_formats;
