//! The errors of loading certificates, keys and CRLs into a TLS configuration.

use std::path::{Path, PathBuf};

use rustls::client::VerifierBuilderError;

use crate::file_watch::{OpenForWriting, ReadError};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    OpenForWriting(#[from] OpenForWriting),
    #[error("{} contains no {item_name} in PEM format", path.display())]
    MissingPemItem { path: PathBuf, item_name: &'static str },
    #[error("{} is not valid PEM; it may be truncated", .0.display())]
    InvalidPem(PathBuf),
    #[error("{} contains an unusable CA: {cause}", path.display())]
    UnusableCa { path: PathBuf, cause: Box<rustls::Error> },
    #[error("the certificate {} cannot be used with the key {}: {cause}", certificate.display(), key.display())]
    UnusableKeyPair { certificate: PathBuf, key: PathBuf, cause: Box<rustls::Error> },
    #[error(transparent)]
    Verifier(#[from] VerifierBuilderError),
    #[error(transparent)]
    ProtocolVersions(rustls::Error),
}

impl TlsError {
    pub(crate) fn from_key_pair(certificate: &Path, key: &Path, cause: rustls::Error) -> Self {
        Self::UnusableKeyPair { certificate: certificate.to_owned(), key: key.to_owned(), cause: Box::new(cause) }
    }
}
