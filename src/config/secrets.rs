//! Registers the secrets that a configuration gives access to. TLS keys and upstream credentials are registered by
//! their readers.

use std::path::Path;

use percent_encoding::percent_decode_str;

use super::{Field, Loader, StaticConfig, Table};
use crate::authn::{IssuerSettings, KeyLocation};
use crate::dev::SIGNING_KEY_FILE;
use crate::own_secrets::OwnSecretSource;
use crate::store::{RedisSettings, Topology};

/// The private keys that `callward init` writes to `certs/`. The configuration references only the server's.
const DEVELOPMENT_KEY_FILES: [&str; 3] = ["server.key", "client.key", SIGNING_KEY_FILE];

/// Adds the secrets of the sections outside `servers`.
pub fn add_shared_secrets(root: &Table<'_>, config: &StaticConfig, issuers: &[IssuerSettings]) {
    let loader = root.field.file.loader;
    let secret_files = ["secret_file", "previous_secret_files"].into_iter().filter_map(|key| root.get(key));
    for path in secret_files.flat_map(Field::read_items).filter_map(Field::read_path) {
        loader.add_secret(OwnSecretSource::SecretFile(path));
    }
    if let Some(redis) = &config.redis {
        for password in list_redis_passwords(redis) {
            loader.add_secret(OwnSecretSource::Text(password));
        }
    }
    // The `OTEL_*` variables can also reference a key.
    if let Some(tracing) = &config.tracing
        && let Some((_, key)) = &tracing.collector.tls.identity
    {
        loader.add_secret(OwnSecretSource::KeyFile(key.clone()));
    }
    add_development_keys(loader, &root.field.file.directory().join("certs"));
    for issuer in issuers {
        if let KeyLocation::File(jwks_path) = &issuer.keys
            && let Some(directory) = jwks_path.parent()
        {
            add_development_keys(loader, directory);
        }
    }
}

fn add_development_keys(loader: &Loader, directory: &Path) {
    for path in DEVELOPMENT_KEY_FILES.map(|name| directory.join(name)) {
        if path.exists() {
            loader.add_secret(OwnSecretSource::KeyFile(path));
        }
    }
}

/// Returns `password` and the password of each URL, both percent-encoded and decoded.
fn list_redis_passwords(redis: &RedisSettings) -> Vec<String> {
    let urls = match &redis.topology {
        Topology::Single(url) => std::slice::from_ref(url),
        Topology::Sentinel { urls, .. } | Topology::Cluster(urls) => urls,
    };
    let mut passwords: Vec<String> = redis.password.iter().cloned().collect();
    for encoded in urls.iter().filter_map(|url| url.password()) {
        passwords.extend([encoded.to_owned(), percent_decode_str(encoded).decode_utf8_lossy().into_owned()]);
    }
    passwords
}
