//! Revocation lists, and the choice among several of one CA. webpki alone reads only the first that names the issuer.

use std::collections::HashMap;

use parking_lot::Mutex;
use webpki::{CertRevocationList, OwnedCertRevocationList};
use x509_parser::extensions::ParsedExtension;
use x509_parser::num_bigint::BigUint;
use x509_parser::oid_registry::OID_X509_EXT_ISSUER_DISTRIBUTION_POINT;
use x509_parser::parse_x509_crl;

use super::certificate::{Certificate, SignedData, find_authority_key_id, list_uris};

#[derive(Debug, thiserror::Error)]
#[error("the revocation list cannot be used ({0}); it must be a complete version 2 CRL with a nextUpdate")]
pub struct UnusableCrl(String);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Client,
    Authority,
}

#[derive(Debug, PartialEq, Eq)]
pub enum RevocationStatus {
    Good,
    Revoked,
    /// No CRL covers the certificate.
    Unknown,
    Stale,
    NotYetValid,
}

/// The `issuingDistributionPoint` extension, which limits a CRL to some of its issuer's certificates.
#[derive(Debug, PartialEq, Eq)]
struct CrlScope {
    uris: Vec<String>,
    only_clients: bool,
    only_authorities: bool,
}

#[derive(Debug)]
pub struct Crl {
    /// The issuer, for messages.
    pub issuer_name: String,
    issuer: Vec<u8>,
    authority_key_id: Option<Vec<u8>>,
    scope: Option<CrlScope>,
    number: Option<BigUint>,
    /// In Unix time. The CRL is stale from `next_update` on.
    pub this_update: i64,
    pub next_update: i64,
    entries: CertRevocationList<'static>,
    signed_data: SignedData,
    /// The result of the signature check for each issuer key. Only the keys of verified paths get here.
    verified_keys: Mutex<HashMap<Vec<u8>, bool>>,
}

impl Crl {
    pub fn parse(der: &[u8]) -> Result<Self, UnusableCrl> {
        // webpki refuses delta and indirect CRLs, and unknown critical extensions.
        let entries = OwnedCertRevocationList::from_der(der).map_err(|error| UnusableCrl(error.to_string()))?;
        let (_, parsed) = parse_x509_crl(der).map_err(|error| UnusableCrl(error.to_string()))?;
        let next_update = parsed.next_update().ok_or_else(|| UnusableCrl("no nextUpdate".into()))?;
        let scope = parsed.extensions().iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::IssuingDistributionPoint(point) => Some(CrlScope {
                uris: list_uris(point.distribution_point.as_ref()),
                only_clients: point.only_contains_user_certs,
                only_authorities: point.only_contains_ca_certs,
            }),
            _ => None,
        });
        let is_scoped = parsed.tbs_cert_list.find_extension(&OID_X509_EXT_ISSUER_DISTRIBUTION_POINT).is_some();
        if is_scoped && scope.is_none() {
            return Err(UnusableCrl("unreadable issuingDistributionPoint".into()));
        }
        Ok(Self {
            issuer_name: parsed.issuer().to_string(),
            issuer: parsed.issuer().as_raw().to_vec(),
            authority_key_id: find_authority_key_id(parsed.extensions()),
            scope,
            number: parsed.crl_number().cloned(),
            this_update: parsed.last_update().timestamp(),
            next_update: next_update.timestamp(),
            entries: entries.into(),
            signed_data: SignedData {
                message: parsed.tbs_cert_list.as_ref().to_vec(),
                signature: parsed.signature_value.data.to_vec(),
            },
            verified_keys: Mutex::default(),
        })
    }

    pub fn is_current(&self, now: i64) -> bool {
        (self.this_update..self.next_update).contains(&now)
    }

    /// Returns true if `self` and `other` are versions of the same CRL.
    pub fn has_same_source(&self, other: &Self) -> bool {
        self.issuer == other.issuer
            && self.scope == other.scope
            && self.may_have_key_id(other.authority_key_id.as_ref())
    }

    fn may_have_key_id(&self, key_id: Option<&Vec<u8>>) -> bool {
        self.authority_key_id.as_ref().zip(key_id).is_none_or(|(own, other)| own == other)
    }

    /// Checks the signature, since two CA keys can have one subject. If `issuer` is `None`, its certificate is not
    /// available, and the key identifiers decide.
    fn is_from_issuer_of(&self, certificate: &Certificate, issuer: Option<&Certificate>) -> bool {
        if self.issuer != certificate.issuer {
            return false;
        }
        let Some(issuer) = issuer else { return self.may_have_key_id(certificate.authority_key_id.as_ref()) };
        let mut verified_keys = self.verified_keys.lock();
        issuer.may_sign_crls
            && *verified_keys.entry(issuer.public_key.clone()).or_insert_with(|| self.signed_data.is_signed_by(issuer))
    }

    fn covers_certificate(&self, certificate: &Certificate, role: Role) -> bool {
        let Some(scope) = &self.scope else { return true };
        if (scope.only_clients && role != Role::Client) || (scope.only_authorities && role != Role::Authority) {
            return false;
        }
        let names_this_crl = |uris: &Vec<String>| uris.iter().any(|uri| scope.uris.contains(uri));
        scope.uris.is_empty() || certificate.crl_uris.as_ref().is_none_or(names_this_crl)
    }

    /// If the dates and the numbers disagree or are equal, neither CRL supersedes the other, and both apply.
    fn supersedes(&self, other: &Self) -> bool {
        let has_lower_number = self.number.as_ref().zip(other.number.as_ref()).is_some_and(|(own, other)| own < other);
        self.scope == other.scope
            && !has_lower_number
            && (self.this_update, &self.number) > (other.this_update, &other.number)
    }

    fn lists_certificate(&self, certificate: &Certificate) -> bool {
        !matches!(self.entries.find_serial(&certificate.serial), Ok(None))
    }
}

/// The order of `crls` has no effect. The latest current CRL decides, and a later one that is stale still revokes.
pub fn get_revocation_status(
    crls: &[Crl],
    certificate: &Certificate,
    role: Role,
    issuer: Option<&Certificate>,
    now: i64,
) -> RevocationStatus {
    let applies = |crl: &&Crl| crl.covers_certificate(certificate, role) && crl.is_from_issuer_of(certificate, issuer);
    let candidates: Vec<&Crl> = crls.iter().filter(applies).collect();
    let is_superseded = |crl: &Crl| candidates.iter().any(|other| other.is_current(now) && other.supersedes(crl));
    if candidates.iter().any(|crl| crl.this_update <= now && crl.lists_certificate(certificate) && !is_superseded(crl))
    {
        RevocationStatus::Revoked
    } else if candidates.iter().any(|crl| crl.is_current(now)) {
        RevocationStatus::Good
    } else if candidates.iter().any(|crl| crl.next_update <= now) {
        RevocationStatus::Stale
    } else if candidates.is_empty() {
        RevocationStatus::Unknown
    } else {
        RevocationStatus::NotYetValid
    }
}
