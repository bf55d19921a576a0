//! Development certificates and tokens, for `init`, `token`, `demo` and the tests. They are not for production.

mod certificate_authority;
mod signer;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub use certificate_authority::{CertificateAuthority, IssuedCertificate};
pub use signer::TokenSigner;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The name of the development issuer's private key file, which is in the same directory as its JWKS file.
pub const SIGNING_KEY_FILE: &str = "signing.key";

#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("cannot generate a key or certificate: {0}")]
    Generate(#[from] rcgen::Error),
    #[error("cannot write {}: {source}", path.display())]
    Write { path: PathBuf, source: std::io::Error },
}

/// Writes `secret.key` into `directory`. Under `certs/` it writes a CA certificate, a server and a client certificate
/// with their keys, and a token signing key with its JWKS. Returns the signer for that key.
pub fn write_credentials(directory: &Path) -> Result<TokenSigner, CredentialError> {
    let certs = directory.join("certs");
    std::fs::create_dir_all(&certs).map_err(|source| CredentialError::Write { path: certs.clone(), source })?;
    let authority = CertificateAuthority::new("callward development CA")?;
    write_public_file(certs.join("ca.pem"), &authority.pem())?;
    for (stem, names) in [("server", &["localhost", "127.0.0.1", "::1"][..]), ("client", &["client.localhost"])] {
        let issued = authority.issue_certificate(names, |_| {})?;
        write_public_file(certs.join(format!("{stem}.pem")), &issued.certificate)?;
        write_private_file(certs.join(format!("{stem}.key")), &issued.key)?;
    }
    let signer = TokenSigner::generate()?;
    write_public_file(certs.join("jwks.json"), &format!("{:#}\n", serde_json::json!({"keys": [signer.jwk()]})))?;
    write_private_file(certs.join(SIGNING_KEY_FILE), &signer.pem())?;
    write_private_file(directory.join("secret.key"), &(hex::encode(rand::random::<[u8; 32]>()) + "\n"))?;
    Ok(signer)
}

fn generate_key_pair() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn write_public_file(path: PathBuf, contents: &str) -> Result<(), CredentialError> {
    std::fs::write(&path, contents).map_err(|source| CredentialError::Write { path, source })
}

/// Creates a file with mode 0600. It fails if `path` exists.
fn write_private_file(path: PathBuf, contents: &str) -> Result<(), CredentialError> {
    let file = std::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
    let result = file.and_then(|mut file| file.write_all(contents.as_bytes()));
    result.map_err(|source| CredentialError::Write { path, source })
}
