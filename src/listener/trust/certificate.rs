//! The fields of a certificate that path validation and revocation need.

use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use webpki::RawPublicKeyEntity;
use x509_parser::extensions::{DistributionPointName, GeneralName, ParsedExtension, X509Extension};
use x509_parser::parse_x509_certificate;

use crate::net::get_crypto_provider;

/// The signed bytes of a certificate or CRL, and their signature.
#[derive(Debug)]
pub struct SignedData {
    pub message: Vec<u8>,
    pub signature: Vec<u8>,
}

impl SignedData {
    pub fn is_signed_by(&self, issuer: &Certificate) -> bool {
        let public_key = SubjectPublicKeyInfoDer::from(issuer.public_key.as_slice());
        let Ok(key) = RawPublicKeyEntity::try_from(&public_key) else { return false };
        let algorithms = get_crypto_provider().signature_verification_algorithms.all;
        algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, &self.message, &self.signature).is_ok())
    }
}

#[derive(Debug)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    /// The subject, for messages.
    pub name: String,
    pub subject: Vec<u8>,
    pub issuer: Vec<u8>,
    pub serial: Vec<u8>,
    pub public_key: Vec<u8>,
    /// The first and the last second of validity, in Unix time.
    pub not_before: i64,
    pub not_after: i64,
    /// False if `basicConstraints` or `keyUsage` forbids it. A version 1 root has neither.
    pub may_sign_certificates: bool,
    pub may_sign_crls: bool,
    pub max_path_length: Option<u32>,
    pub authority_key_id: Option<Vec<u8>>,
    /// The URIs of the CRL distribution points. `None` without that extension.
    pub crl_uris: Option<Vec<String>>,
    signed_data: SignedData,
}

impl Certificate {
    pub fn parse(der: &CertificateDer<'_>) -> Option<Self> {
        let (_, parsed) = parse_x509_certificate(der).ok()?;
        let constraints = parsed.basic_constraints().ok()?.map(|extension| extension.value);
        let key_usage = parsed.key_usage().ok()?.map(|extension| extension.value);
        Some(Self {
            der: der.clone().into_owned(),
            name: parsed.subject().to_string(),
            subject: parsed.subject().as_raw().to_vec(),
            issuer: parsed.issuer().as_raw().to_vec(),
            serial: parsed.raw_serial().to_vec(),
            public_key: parsed.public_key().raw.to_vec(),
            not_before: parsed.validity().not_before.timestamp(),
            not_after: parsed.validity().not_after.timestamp(),
            may_sign_certificates: constraints.is_none_or(|constraints| constraints.ca)
                && key_usage.is_none_or(|usage| usage.key_cert_sign()),
            may_sign_crls: key_usage.is_none_or(|usage| usage.crl_sign()),
            max_path_length: constraints.and_then(|constraints| constraints.path_len_constraint),
            authority_key_id: find_authority_key_id(parsed.extensions()),
            crl_uris: find_crl_uris(parsed.extensions()),
            signed_data: SignedData {
                message: parsed.tbs_certificate.as_ref().to_vec(),
                signature: parsed.signature_value.data.to_vec(),
            },
        })
    }

    pub fn is_issued_by(&self, issuer: &Self) -> bool {
        self.issuer == issuer.subject && self.signed_data.is_signed_by(issuer)
    }

    pub fn is_valid_at(&self, now: i64) -> bool {
        (self.not_before..=self.not_after).contains(&now)
    }
}

pub fn find_authority_key_id(extensions: &[X509Extension<'_>]) -> Option<Vec<u8>> {
    extensions.iter().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::AuthorityKeyIdentifier(identifier) => Some(identifier.key_identifier.as_ref()?.0.to_vec()),
        _ => None,
    })
}

/// Skips the points whose CRL has another issuer or covers only some reasons.
fn find_crl_uris(extensions: &[X509Extension<'_>]) -> Option<Vec<String>> {
    let points = extensions.iter().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::CRLDistributionPoints(points) => Some(points),
        _ => None,
    })?;
    let complete = points.iter().filter(|point| point.crl_issuer.is_none() && point.reasons.is_none());
    Some(complete.flat_map(|point| list_uris(point.distribution_point.as_ref())).collect())
}

pub fn list_uris(point: Option<&DistributionPointName<'_>>) -> Vec<String> {
    let Some(DistributionPointName::FullName(names)) = point else { return Vec::new() };
    names
        .iter()
        .filter_map(|name| if let GeneralName::URI(uri) = name { Some((*uri).to_owned()) } else { None })
        .collect()
}
