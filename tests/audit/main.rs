//! `verify`, `search` and `report`, on logs built with `Chain`. `tests/sidecar/audit_tools.rs` tests the CLI.
#![cfg(test)]

mod helpers;
mod report;
mod search;
mod stored;
mod verify;
