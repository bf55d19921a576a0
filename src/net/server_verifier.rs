//! Verifies the certificate of a server that we connect to. rustls ignores the validity period of a trusted CA.

use std::path::Path;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::parse_x509_certificate;

use super::{TlsError, get_crypto_provider, pem};

/// Trusts each CA of a `ca` file only while that CA is valid.
#[derive(Debug)]
pub struct ServerVerifier {
    /// rustls's verifier with every CA in the file.
    with_all_authorities: Arc<WebPkiServerVerifier>,
    authorities: Vec<CertificateDer<'static>>,
}

impl ServerVerifier {
    pub fn load(path: &Path) -> Result<Self, TlsError> {
        let with_all_authorities = build_verifier(pem::read_root_store(path)?)?;
        Ok(Self { with_all_authorities, authorities: pem::read_certificates(path)? })
    }
}

fn build_verifier(roots: RootCertStore) -> Result<Arc<WebPkiServerVerifier>, rustls::client::VerifierBuilderError> {
    WebPkiServerVerifier::builder_with_provider(roots.into(), get_crypto_provider()).build()
}

fn is_valid_at(authority: &CertificateDer<'_>, now: UnixTime) -> bool {
    let Ok((_, authority)) = parse_x509_certificate(authority) else { return false };
    let validity = authority.validity();
    (validity.not_before.timestamp()..=validity.not_after.timestamp()).contains(&now.as_secs().cast_signed())
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verified = self.with_all_authorities.verify_server_cert(leaf, intermediates, name, ocsp_response, now)?;
        let valid: Vec<_> = self.authorities.iter().filter(|authority| is_valid_at(authority, now)).collect();
        if valid.len() == self.authorities.len() {
            return Ok(verified);
        }
        // The chain verified with all CAs, so a failure now means that it depends on a CA outside its validity period.
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(valid.into_iter().cloned());
        let verifier = build_verifier(roots).map_err(|_| CertificateError::Expired)?;
        let result = verifier.verify_server_cert(leaf, intermediates, name, ocsp_response, now);
        result.map_err(|_| CertificateError::Expired.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.with_all_authorities.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.with_all_authorities.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.with_all_authorities.supported_verify_schemes()
    }
}
