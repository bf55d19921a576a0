//! The server's TLS configuration, and the verification of client certificates.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, ServerConfig, SignatureScheme,
};

use super::trust::{BundleError, ClientTrust, Crl, TrustWarning, UnusableCrl};
use crate::authn::{parse_expiry, parse_names};
use crate::file_watch::{OpenForWriting, Watched};
use crate::net::{TlsError, get_crypto_provider, pem};
use crate::policy::Pattern;

#[derive(Clone, PartialEq)]
pub struct TlsSettings {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: PathBuf,
    pub crls: Vec<PathBuf>,
    /// If it is empty, every client with a valid certificate is allowed.
    pub allow_clients: Vec<Pattern>,
}

#[derive(Debug, thiserror::Error)]
pub enum ServerTlsError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    OpenForWriting(#[from] OpenForWriting),
    #[error("{} is not a valid X.509 certificate", .0.display())]
    InvalidCertificate(PathBuf),
    #[error("{}: {cause}", path.display())]
    UnusableCrl { path: PathBuf, cause: UnusableCrl },
    #[error("{} cannot be used: {cause}", path.display())]
    UnusableClientCa { path: PathBuf, cause: BundleError },
}

pub struct Tls {
    pub(super) config: Arc<ServerConfig>,
    verifier: Arc<ClientVerifier>,
    /// The expiry of the server's certificate.
    pub expires: SystemTime,
}

impl TlsSettings {
    pub fn watch(&self) -> Result<Watched<Tls, ServerTlsError>, ServerTlsError> {
        let files = [&self.cert, &self.key, &self.client_ca].into_iter().chain(&self.crls).cloned();
        let settings = self.clone();
        Watched::new(files, move || settings.load())
    }

    pub fn load(&self) -> Result<Tls, ServerTlsError> {
        let chain = pem::read_certificates(&self.cert)?;
        let verifier = Arc::new(self.build_verifier()?);
        let expires = chain
            .first()
            .and_then(parse_expiry)
            .ok_or_else(|| ServerTlsError::InvalidCertificate(self.cert.clone()))?;
        let mut config = ServerConfig::builder_with_provider(get_crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(TlsError::ProtocolVersions)?
            .with_client_cert_verifier(verifier.clone())
            .with_single_cert(chain, pem::read_private_key(&self.key)?)
            .map_err(|cause| TlsError::from_key_pair(&self.cert, &self.key, cause))?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        // A resumed session would skip the checks of expiry and revocation.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Tls { config: Arc::new(config), verifier, expires })
    }

    fn build_verifier(&self) -> Result<ClientVerifier, ServerTlsError> {
        let mut crls = Vec::new();
        for path in &self.crls {
            for der in pem::read_crls(path)? {
                crls.push(Crl::parse(&der).map_err(|cause| ServerTlsError::UnusableCrl { path: path.clone(), cause })?);
            }
        }
        let subjects = pem::read_root_store(&self.client_ca)?.subjects();
        let trust = ClientTrust::new(&pem::read_certificates(&self.client_ca)?, crls)
            .map_err(|cause| ServerTlsError::UnusableClientCa { path: self.client_ca.clone(), cause })?;
        let algorithms = get_crypto_provider().signature_verification_algorithms;
        Ok(ClientVerifier { trust, subjects, algorithms, allow_clients: self.allow_clients.clone() })
    }
}

impl Tls {
    /// Verifies the `chain` of an open connection against the current CAs and CRLs.
    pub(super) fn reverify_chain(&self, chain: &[CertificateDer<'_>]) -> Result<(), Error> {
        let (leaf, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
        self.verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).map(drop)
    }

    /// Returns the first time after `since` at which a CA or a CRL can change the result of `reverify_chain`.
    pub(super) fn get_next_trust_change(&self, chain: &[CertificateDer<'_>], since: SystemTime) -> Option<SystemTime> {
        let (_, intermediates) = chain.split_first()?;
        let seconds = self.verifier.trust.get_next_transition(intermediates, to_unix_seconds(since))?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.try_into().ok()?))
    }

    pub fn list_warnings(&self, now: SystemTime) -> Vec<TrustWarning> {
        self.verifier.trust.list_warnings(to_unix_seconds(now))
    }
}

fn to_unix_seconds(time: SystemTime) -> i64 {
    time::OffsetDateTime::from(time).unix_timestamp()
}

/// Checks a client's certificate path, then its names.
#[derive(Debug)]
struct ClientVerifier {
    trust: ClientTrust,
    /// The CA subjects that the handshake sends to the client as hints.
    subjects: Vec<DistinguishedName>,
    algorithms: WebPkiSupportedAlgorithms,
    allow_clients: Vec<Pattern>,
}

#[derive(Debug, thiserror::Error)]
#[error("its names [{0}] are not in tls.allow_clients")]
struct NameNotAllowed(String);

impl ClientCertVerifier for ClientVerifier {
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.trust.verify(leaf, intermediates, now)?;
        if !self.allow_clients.is_empty() {
            let names = parse_names(leaf);
            if !Pattern::matches_any(&self.allow_clients, &names) {
                return Err(CertificateError::Other(OtherError(Arc::new(NameNotAllowed(names.join(", "))))).into());
            }
        }
        Ok(ClientCertVerified::assertion())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, cert, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, cert, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Returns the cause of `error` and its fix, for the audit record.
pub(super) fn describe_tls_error(error: &Error) -> String {
    use CertificateError::*;
    let certificate_error = match error {
        Error::NoCertificatesPresented => {
            return "the client sent no certificate; give it one from tls.client_ca".into();
        }
        Error::InvalidMessage(_) => return "the client did not send a TLS handshake; use https".into(),
        Error::AlertReceived(alert) => {
            return format!("the client aborted the handshake ({alert:?}); it may not trust the server's certificate");
        }
        Error::InvalidCertificate(certificate_error) => certificate_error,
        other => return other.to_string(),
    };
    let cause = match certificate_error {
        UnknownIssuer | BadSignature => {
            "its issuer is unknown; add that CA to tls.client_ca, or have the client send its whole chain".into()
        }
        Expired | ExpiredContext { .. } => "it has expired; renew it".into(),
        NotValidYet | NotValidYetContext { .. } => "it is not valid yet; check the clocks".into(),
        Revoked => "it is revoked".into(),
        UnknownRevocationStatus => "tls.crl has no CRL of its issuer; add one".into(),
        ExpiredRevocationList | ExpiredRevocationListContext { .. } => {
            "the CRL in tls.crl is stale, past its nextUpdate; publish a new one".into()
        }
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "it is not valid for client authentication; issue it with extendedKeyUsage=clientAuth".into()
        }
        Other(other) => match other.to_string() {
            message if message.contains("UnsupportedCertVersion") => {
                "it is X.509 version 1; issue it as version 3, with an extension such as subjectAltName".into()
            }
            message if message.contains("CaUsedAsEndEntity") => {
                "it is a CA certificate; issue one with basicConstraints=CA:FALSE".into()
            }
            message => message,
        },
        other => other.to_string(),
    };
    format!("the client certificate is refused: {cause}")
}
