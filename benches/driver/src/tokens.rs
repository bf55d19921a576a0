//! Generates one JWT for each of many users, signed with the key in `ALGORITHM.key`.

use std::io::{BufWriter, Write};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use ring::signature::{Ed25519KeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use serde_json::{Value, json};
use tokio_rustls::rustls::pki_types::{PrivatePkcs8KeyDer, pem::PemObject};

use crate::Result;

type Signer = Box<dyn Fn(&[u8]) -> Vec<u8>>;

/// Prints `count` tokens, one on each line, with `claims` and the subjects `user-0`, `user-1` and so on.
pub fn print_tokens(algorithm: &str, count: usize, mut claims: Value) -> Result<()> {
    let sign = load_signer(algorithm)?;
    let mut output = BufWriter::new(std::io::stdout());
    let header = BASE64.encode(json!({"alg": algorithm, "typ": "JWT", "kid": algorithm}).to_string());
    for user_index in 0..count {
        claims["sub"] = format!("user-{user_index}").into();
        let signing_input = format!("{header}.{}", BASE64.encode(claims.to_string()));
        writeln!(output, "{signing_input}.{}", BASE64.encode(sign(signing_input.as_bytes())))?;
    }
    Ok(output.flush()?)
}

fn load_signer(algorithm: &str) -> Result<Signer> {
    let key = PrivatePkcs8KeyDer::from_pem_file(format!("{algorithm}.key"))?;
    if algorithm == "EdDSA" {
        let key_pair =
            Ed25519KeyPair::from_pkcs8_maybe_unchecked(key.secret_pkcs8_der()).map_err(|error| error.to_string())?;
        return Ok(Box::new(move |message| key_pair.sign(message).as_ref().to_vec()));
    }
    let key_pair = RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).map_err(|error| error.to_string())?;
    Ok(Box::new(move |message| {
        let mut signature = vec![0; key_pair.public().modulus_len()];
        key_pair
            .sign(&RSA_PKCS1_SHA256, &ring::rand::SystemRandom::new(), message, &mut signature)
            .expect("RSA signing failed");
        signature
    }))
}
