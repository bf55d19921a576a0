//! Validates a client's certificate path against `tls.client_ca` and `tls.crl`.
//!
//! webpki builds the path and checks its signatures and constraints. It checks nothing about a trust anchor, so only
//! the topmost certificates of `client_ca` are anchors, and their validity and all revocation are checked here.

mod certificate;
mod crl;

use std::cell::Cell;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use rustls::{CertificateError, OtherError};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath, anchor_from_trusted_cert};

use self::certificate::Certificate;
pub use self::crl::{Crl, UnusableCrl};
use self::crl::{RevocationStatus, Role, get_revocation_status};
use crate::net::get_crypto_provider;

const EXPIRY_WARNING_DAYS: i64 = 30;
const SECONDS_PER_DAY: i64 = 86_400;

#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    #[error("it contains a certificate that cannot be parsed")]
    Unparsable,
    #[error("its CAs sign each other in a cycle; add the self-signed root")]
    NoRoot,
}

/// The causes of a refusal that rustls has no variant for. Each names the CA's subject.
#[derive(Debug, thiserror::Error)]
enum AuthorityError {
    #[error("its CA {0} has expired; put the renewed CA in tls.client_ca")]
    Expired(String),
    #[error("its CA {0} is not valid yet; check the clocks")]
    NotYetValid(String),
    #[error("it is revoked, because its CA {0} is revoked")]
    Revoked(String),
    #[error("the basicConstraints or keyUsage of {0} does not allow this chain")]
    NotPermitted(String),
    #[error("the CRL in tls.crl is not valid yet, before its thisUpdate; check the clocks")]
    CrlNotYetValid,
}

impl From<AuthorityError> for CertificateError {
    fn from(error: AuthorityError) -> Self {
        Self::Other(OtherError(Arc::new(error)))
    }
}

/// A warning about `tls.client_ca` or `tls.crl`.
#[derive(Clone, PartialEq, Eq)]
pub struct TrustWarning {
    pub message: String,
    pub help: &'static str,
}

#[derive(Debug)]
struct Root {
    certificate: Certificate,
    is_self_signed: bool,
}

#[derive(Debug)]
pub struct ClientTrust {
    /// The certificates that no other key in `client_ca` has signed. `anchors` has the same order.
    roots: Vec<Root>,
    anchors: Vec<TrustAnchor<'static>>,
    intermediates: Vec<Certificate>,
    crls: Vec<Crl>,
}

impl ClientTrust {
    pub fn new(bundle: &[CertificateDer<'_>], crls: Vec<Crl>) -> Result<Self, BundleError> {
        let certificates: Option<Vec<_>> = bundle.iter().map(Certificate::parse).collect();
        let certificates = certificates.ok_or(BundleError::Unparsable)?;
        let has_issuer = |certificate: &Certificate| {
            certificates
                .iter()
                .any(|other| other.public_key != certificate.public_key && certificate.is_issued_by(other))
        };
        let issuer_flags: Vec<bool> = certificates.iter().map(has_issuer).collect();
        let mut trust = Self { roots: Vec::new(), anchors: Vec::new(), intermediates: Vec::new(), crls };
        for (certificate, has_issuer) in certificates.into_iter().zip(issuer_flags) {
            if has_issuer {
                trust.intermediates.push(certificate);
            } else {
                let anchor = anchor_from_trusted_cert(&certificate.der).map_err(|_| BundleError::Unparsable)?;
                trust.anchors.push(anchor.to_owned());
                trust.roots.push(Root { is_self_signed: certificate.is_issued_by(&certificate), certificate });
            }
        }
        if trust.roots.is_empty() { Err(BundleError::NoRoot) } else { Ok(trust) }
    }

    /// Accepts `leaf` if any one path, through `presented` or the configured intermediates, passes every check.
    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        presented: &[CertificateDer<'_>],
        time: UnixTime,
    ) -> Result<(), CertificateError> {
        let now = time.as_secs().cast_signed();
        let end_entity = EndEntityCert::try_from(leaf).map_err(convert_error)?;
        let configured = self.intermediates.iter().map(|certificate| &certificate.der);
        let mut intermediates: Vec<CertificateDer<'_>> = Vec::new();
        for der in configured.chain(presented) {
            if !intermediates.contains(der) {
                intermediates.push(der.as_ref().into());
            }
        }
        // The callback can return only webpki's errors, so `path_error` stores the actual cause.
        let path_error = Cell::new(None);
        let check_path = |path: &VerifiedPath<'_>| {
            self.check_path(path, now).map_err(|error| {
                path_error.set(Some(error));
                webpki::Error::UnknownIssuer
            })
        };
        let algorithms = get_crypto_provider().signature_verification_algorithms.all;
        let usage = KeyUsage::client_auth();
        let result = end_entity.verify_for_usage(
            algorithms,
            &self.anchors,
            &intermediates,
            time,
            usage,
            None,
            Some(&check_path),
        );
        match result {
            Ok(_) => Ok(()),
            Err(_) if let Some(error) = path_error.take() => Err(error),
            Err(error) => {
                Err(explain_validity_error(&error, leaf, &intermediates, now).unwrap_or(convert_error(error)))
            }
        }
    }

    fn check_path(&self, path: &VerifiedPath<'_>, now: i64) -> Result<(), CertificateError> {
        let mut ders = vec![path.end_entity().der()];
        ders.extend(path.intermediate_certificates().map(webpki::Cert::der));
        let chain: Option<Vec<_>> = ders.iter().map(Certificate::parse).collect();
        let chain = chain.ok_or(CertificateError::BadEncoding)?;
        // A renewed root has the same anchor as the one that it replaces, and either may be the valid one.
        let mut result = Err(CertificateError::UnknownIssuer);
        for (root, anchor) in self.roots.iter().zip(&self.anchors) {
            if anchor == path.anchor() && result.is_err() {
                result = self.check_root(root, &chain, now);
            }
        }
        result
    }

    /// `chain` runs from the client's certificate to the one that `root` has signed.
    fn check_root(&self, root: &Root, chain: &[Certificate], now: i64) -> Result<(), CertificateError> {
        let authority = &root.certificate;
        check_authority_validity(authority, now)?;
        let is_pinned_client = matches!(chain, [client] if client.der == authority.der);
        let path_length = chain.iter().skip(1).filter(|ca| ca.subject != ca.issuer).count();
        let is_too_long = authority.max_path_length.is_some_and(|limit| path_length > limit as usize);
        if is_too_long || !(authority.may_sign_certificates || is_pinned_client) {
            return Err(AuthorityError::NotPermitted(authority.name.clone()).into());
        }
        if self.crls.is_empty() {
            return Ok(());
        }
        let root_issuer = root.is_self_signed.then_some(authority);
        if get_revocation_status(&self.crls, authority, Role::Authority, root_issuer, now) == RevocationStatus::Revoked
        {
            return Err(AuthorityError::Revoked(authority.name.clone()).into());
        }
        let issuers = chain.iter().skip(1).chain([authority]);
        for (index, (certificate, issuer)) in chain.iter().zip(issuers).enumerate() {
            let role = if index == 0 { Role::Client } else { Role::Authority };
            match (get_revocation_status(&self.crls, certificate, role, Some(issuer), now), role) {
                // The client's issuer must have a CRL. A CA above it may have none, as with an offline root.
                (RevocationStatus::Good, _) | (RevocationStatus::Unknown, Role::Authority) => {}
                (RevocationStatus::Unknown, Role::Client) => return Err(CertificateError::UnknownRevocationStatus),
                (RevocationStatus::Revoked, Role::Client) => return Err(CertificateError::Revoked),
                (RevocationStatus::Revoked, Role::Authority) => {
                    return Err(AuthorityError::Revoked(certificate.name.clone()).into());
                }
                (RevocationStatus::Stale, _) => return Err(CertificateError::ExpiredRevocationList),
                (RevocationStatus::NotYetValid, _) => return Err(AuthorityError::CrlNotYetValid.into()),
            }
        }
        Ok(())
    }

    fn list_authorities(&self) -> impl Iterator<Item = &Certificate> {
        self.roots.iter().map(|root| &root.certificate).chain(&self.intermediates)
    }

    /// Returns the first time after `now` at which a CA or CRL can change the result of `verify`.
    pub fn get_next_transition(&self, presented: &[CertificateDer<'_>], now: i64) -> Option<i64> {
        let presented: Vec<_> = presented.iter().filter_map(Certificate::parse).collect();
        let expiries = self.list_authorities().chain(&presented).map(|authority| authority.not_after + 1);
        let updates = self.crls.iter().flat_map(|crl| [crl.this_update, crl.next_update]);
        expiries.chain(updates).filter(|time| *time > now).min()
    }

    /// A CA or CRL that a valid one replaces gets no warning.
    pub fn list_warnings(&self, now: i64) -> Vec<TrustWarning> {
        let mut warnings = Vec::new();
        let mut add_warning = |message, help| warnings.push(TrustWarning { message, help });
        let warning_deadline = now + EXPIRY_WARNING_DAYS * SECONDS_PER_DAY;
        for authority in self.list_authorities() {
            let is_replacement = |other: &Certificate| {
                other.public_key == authority.public_key
                    && other.is_valid_at(now)
                    && other.is_valid_at(warning_deadline)
            };
            if self.list_authorities().any(is_replacement) {
                continue;
            }
            let subject = format!("the CA {} in tls.client_ca", authority.name);
            if now > authority.not_after {
                add_warning(format!("{subject} has expired, so its clients are refused"), "renew it, or remove it");
            } else if now < authority.not_before {
                add_warning(format!("{subject} is not valid yet, so its clients are refused"), "check the clocks");
            } else {
                add_warning(
                    format!("{subject} expires within {EXPIRY_WARNING_DAYS} days"),
                    "add the renewed CA before then",
                );
            }
        }
        for crl in &self.crls {
            if self.crls.iter().any(|other| other.is_current(now) && other.has_same_source(crl)) {
                continue;
            }
            let subject = format!("the CRL of {} in tls.crl", crl.issuer_name);
            if now < crl.this_update {
                add_warning(
                    format!("{subject} is not valid yet, so that CA's clients are refused"),
                    "check the clocks",
                );
            } else {
                add_warning(format!("{subject} is stale, so that CA's clients are refused"), "publish a new one");
            }
        }
        warnings
    }
}

fn check_authority_validity(authority: &Certificate, now: i64) -> Result<(), AuthorityError> {
    if now > authority.not_after {
        Err(AuthorityError::Expired(authority.name.clone()))
    } else if now < authority.not_before {
        Err(AuthorityError::NotYetValid(authority.name.clone()))
    } else {
        Ok(())
    }
}

/// webpki does not say which certificate is outside its validity period. Names the CA if it is not `leaf`.
fn explain_validity_error(
    error: &webpki::Error,
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    now: i64,
) -> Option<CertificateError> {
    let (webpki::Error::CertExpired { not_after: limit, .. }
    | webpki::Error::CertNotValidYet { not_before: limit, .. }) = error
    else {
        return None;
    };
    if !Certificate::parse(leaf)?.is_valid_at(now) {
        return None;
    }
    let has_limit = |ca: &Certificate| [ca.not_before, ca.not_after].contains(&limit.as_secs().cast_signed());
    let mut candidates = intermediates.iter().filter_map(Certificate::parse).filter(has_limit);
    candidates.find_map(|authority| check_authority_validity(&authority, now).err()).map(Into::into)
}

/// Keeps the TLS alerts that rustls's own verifier sends.
fn convert_error(error: webpki::Error) -> CertificateError {
    match error {
        webpki::Error::BadDer | webpki::Error::BadDerTime | webpki::Error::TrailingData(_) => {
            CertificateError::BadEncoding
        }
        webpki::Error::CertExpired { .. } | webpki::Error::InvalidCertValidity => CertificateError::Expired,
        webpki::Error::CertNotValidYet { .. } => CertificateError::NotValidYet,
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
        webpki::Error::InvalidSignatureForPublicKey => CertificateError::BadSignature,
        webpki::Error::RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        other => CertificateError::Other(OtherError(Arc::new(other))),
    }
}
