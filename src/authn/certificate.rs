//! Reads the names and the expiry of a certificate that rustls has already verified.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rustls::pki_types::CertificateDer;
use x509_parser::extensions::GeneralName;
use x509_parser::parse_x509_certificate;

use crate::crypto::sha256;
use crate::types::Peer;

/// Returns the client that the first certificate of `chain` identifies.
pub fn parse_peer(chain: &[CertificateDer<'_>], address: SocketAddr) -> Option<Peer> {
    let leaf = chain.first()?;
    let thumbprint = URL_SAFE_NO_PAD.encode(sha256(leaf));
    Some(Peer {
        names: parse_names(leaf),
        thumbprint,
        expires_at: parse_expiry(leaf)?,
        ..Peer::without_certificate(address)
    })
}

/// Returns the DNS and URI names of `certificate`, or its common names if it has no `subjectAltName` extension. A
/// certificate that cannot be parsed has no names, so it matches no pattern.
pub fn parse_names(certificate: &CertificateDer<'_>) -> Vec<String> {
    let mut names = Vec::new();
    let Ok((_, certificate)) = parse_x509_certificate(certificate) else { return names };
    let Ok(extension) = certificate.subject_alternative_name() else { return names };
    if let Some(extension) = extension {
        for name in &extension.value.general_names {
            match name {
                GeneralName::DNSName(name) => names.push(name.to_ascii_lowercase()),
                GeneralName::URI(name) => names.push((*name).to_owned()),
                _ => {}
            }
        }
        return names;
    }
    for attribute in certificate.subject().iter_common_name() {
        // Name constraints do not apply to a common name, so it must not match a URI pattern.
        if let Ok(name) = attribute.as_str()
            && !name.contains("://")
        {
            names.push(name.to_owned());
        }
    }
    names
}

/// Returns the first time at which `certificate` is no longer valid, which is one second after its `notAfter`.
pub fn parse_expiry(certificate: &CertificateDer<'_>) -> Option<SystemTime> {
    let not_after = parse_x509_certificate(certificate).ok()?.1.validity().not_after.timestamp();
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(u64::try_from(not_after).ok()? + 1))
}
