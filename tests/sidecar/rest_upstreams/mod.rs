//! Upstreams of kind `invoke`, `call` and `rest`.

mod adapter;
mod backend;
mod examples;
mod helpers;
mod kinds;
mod placeholders;
mod protocol;
mod routes;
mod specs;
