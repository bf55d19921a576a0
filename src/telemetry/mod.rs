//! Traces, metrics and the process log.

pub mod log;
pub mod metrics;
pub mod trace;
