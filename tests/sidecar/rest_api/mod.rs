//! The REST API.

mod chained_calls;
mod envelopes;
mod parity;
