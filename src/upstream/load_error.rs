//! The errors of creating an upstream and of reloading its certificates, credentials and specs.

use super::credentials::CredentialError;
use super::rest_adapter::SpecLoadError;
use crate::net::{ClientError, TlsError};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Credential(#[from] CredentialError),
    #[error("{}", join_messages(.0))]
    Specs(Vec<SpecLoadError>),
    /// Two independent reloads failed in one call of `maintain`.
    #[error("{0}; {1}")]
    Both(Box<LoadError>, Box<LoadError>),
}

pub(super) fn join_messages(errors: &[SpecLoadError]) -> String {
    errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}
