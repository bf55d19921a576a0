//! Errors at startup and on a reload.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use super::recording::RecordingError;
use super::store::OpenStoreError;
use crate::authn::JwksError;
use crate::config::Diagnostic;
use crate::listener::ServerTlsError;
use crate::upstream::LoadError;

/// The maximum number of diagnostics that one reload writes to the logs.
pub const MAX_LOGGED_DIAGNOSTICS: usize = 5;

/// A failure to build the running components from valid settings.
#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error(transparent)]
    Tls(#[from] ServerTlsError),
    #[error(transparent)]
    Authenticator(#[from] JwksError),
    #[error("cannot create the upstream of server `{server}`: {cause}")]
    Upstream { server: Arc<str>, cause: LoadError },
    #[error("the path {0} still belongs to a server that keeps its last good state")]
    PathInUse(String),
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot install the SIGHUP handler: {0}")]
    SignalHandler(io::Error),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    Recording(#[from] RecordingError),
    #[error(transparent)]
    Store(#[from] OpenStoreError),
    #[error(transparent)]
    Build(#[from] BuildError),
    #[error("cannot write the audit log")]
    AuditLog,
    #[error("cannot start the worker threads: {0}")]
    Workers(io::Error),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ReloadError {
    #[error("{}", summarize_diagnostics(.0))]
    Invalid(Vec<Diagnostic>),
    #[error("the development issuer works on loopback only, but the listener is on {0}")]
    DevelopmentIssuer(SocketAddr),
    #[error(transparent)]
    Build(#[from] BuildError),
}

fn summarize_diagnostics(diagnostics: &[Diagnostic]) -> String {
    let messages: Vec<_> = diagnostics.iter().take(MAX_LOGGED_DIAGNOSTICS).map(ToString::to_string).collect();
    messages.join(" | ")
}
