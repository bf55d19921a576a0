//! A certificate authority for development and tests.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, SanType,
};
use time::{Duration, OffsetDateTime};

const LIFETIME: Duration = Duration::days(90);

pub struct CertificateAuthority(pub CertifiedIssuer<'static, KeyPair>);

/// A certificate and its private key, both PEM-encoded.
#[derive(Clone)]
pub struct IssuedCertificate {
    pub certificate: String,
    pub key: String,
}

impl CertificateAuthority {
    pub fn new(name: &str) -> Result<Self, rcgen::Error> {
        CertifiedIssuer::self_signed(Self::build_ca_params(name), super::generate_key_pair()?).map(Self)
    }

    /// Returns the parameters of a CA certificate with the common name `name`.
    pub fn build_ca_params(name: &str) -> CertificateParams {
        let mut params = build_base_params(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Issues a certificate for both server and client authentication. `names` are DNS names, IP addresses or URIs.
    /// The first is also the common name, which is empty if there are none. `adjust` runs before signing.
    pub fn issue_certificate(
        &self,
        names: &[&str],
        adjust: impl FnOnce(&mut CertificateParams),
    ) -> Result<IssuedCertificate, rcgen::Error> {
        let mut params = build_base_params(names.first().copied().unwrap_or_default());
        for name in names {
            params.subject_alt_names.push(match name.parse() {
                Ok(address) => SanType::IpAddress(address),
                Err(_) if name.contains("://") => SanType::URI((*name).try_into()?),
                Err(_) => SanType::DnsName((*name).try_into()?),
            });
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        adjust(&mut params);
        let key = super::generate_key_pair()?;
        Ok(IssuedCertificate { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}

fn build_base_params(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    let now = OffsetDateTime::now_utc();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = now - Duration::hours(1);
    params.not_after = now + LIFETIME;
    // Python's `ssl` module rejects a certificate without this extension.
    params.use_authority_key_identifier_extension = true;
    params
}
