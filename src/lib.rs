//! callward: a policy sidecar for MCP tool servers. `docs/architecture.md` is the map of these modules.

pub mod api;
pub mod app;
pub mod audit;
pub mod authn;
pub mod catalog;
pub mod cli;
pub mod config;
pub mod crypto;
pub mod desktop;
pub mod dev;
pub mod file_watch;
pub mod listener;
pub mod net;
mod oauth;
pub mod own_secrets;
pub mod pipeline;
pub mod policy;
pub mod protocol;
pub mod scan;
mod simd;
pub mod store;
pub mod telemetry;
pub mod types;
pub mod upstream;
