//! Reads certificates, keys and CRLs from PEM files. Each error names the file.

use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};

use super::TlsError;
use crate::file_watch::read_text_file;

fn read_items<T: PemObject>(path: &Path, item_name: &'static str) -> Result<Vec<T>, TlsError> {
    match T::pem_slice_iter(read_text_file(path)?.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        Ok(_) => Err(TlsError::MissingPemItem { path: path.to_owned(), item_name }),
        Err(_) => Err(TlsError::InvalidPem(path.to_owned())),
    }
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    read_items(path, "certificate")
}

pub fn read_private_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    read_items(path, "unencrypted private key").map(|mut keys| keys.swap_remove(0))
}

/// Reads any number of CRLs in PEM format, or one in DER format, which is how CAs publish them.
pub fn read_crls(path: &Path) -> Result<Vec<CertificateRevocationListDer<'static>>, TlsError> {
    match std::fs::read(path) {
        Ok(der) if x509_parser::parse_x509_crl(&der).is_ok_and(|(rest, _)| rest.is_empty()) => Ok(vec![der.into()]),
        _ => read_items(path, "revocation list"),
    }
}

pub fn read_root_store(path: &Path) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    for certificate in read_certificates(path)? {
        roots
            .add(certificate)
            .map_err(|cause| TlsError::UnusableCa { path: path.to_owned(), cause: Box::new(cause) })?;
    }
    Ok(roots)
}
