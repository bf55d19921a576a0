//! Certificates, tokens and key sets, and their rotation.

mod certificates;
mod client_trust;
mod jwks;
mod tokens;
mod upstream_credentials;
