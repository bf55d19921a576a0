//! The `tls` sections of the listener and of outbound connections.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{Field, Table};
use crate::listener::TlsSettings;
use crate::net::{ClientTls, pem};
use crate::own_secrets::OwnSecretSource;
use crate::policy::Pattern;

const PATH_HELP: &str = "paths are relative to this file; certs/README.md describes how to obtain each file";
/// The permission bit that allows all users to read a file.
const OTHERS_READ: u32 = 0o004;

pub fn warn_if_world_readable(field: Field<'_>, path: &Path) {
    if let Ok(metadata) = path.metadata()
        && metadata.permissions().mode() & OTHERS_READ != 0
    {
        field
            .report_warning(format!("every user of this machine can read {}", path.display()), "run `chmod 600` on it");
    }
}

pub fn read_certificate_path(field: Field<'_>) -> Option<PathBuf> {
    let (path, _) = field.read_file(PATH_HELP, pem::read_certificates)?;
    Some(path)
}

fn read_crl_path(field: Field<'_>) -> Option<PathBuf> {
    let (path, _) = field.read_file(PATH_HELP, pem::read_crls)?;
    Some(path)
}

fn read_key_path(field: Field<'_>) -> Option<PathBuf> {
    let (path, _) = field.read_file(PATH_HELP, pem::read_private_key)?;
    warn_if_world_readable(field, &path);
    field.file.loader.add_secret(OwnSecretSource::KeyFile(path.clone()));
    Some(path)
}

/// Reads the top-level `tls` section, and loads its files to check that they are consistent.
pub fn read_listener_tls(field: Field<'_>) -> Option<TlsSettings> {
    let settings = field.read_section(|table| {
        let cert = table.get_required("cert", "cert: certs/server.pem").and_then(read_certificate_path);
        let key = table.get_required("key", "key: certs/server.key").and_then(read_key_path);
        let client_ca = table.get_required("client_ca", "client_ca: certs/ca.pem").and_then(read_certificate_path);
        let crls = table.read_optional_list("crl", read_crl_path);
        let allow_clients = read_client_patterns(table, "allow_clients");
        Some(TlsSettings { cert: cert?, key: key?, client_ca: client_ca?, crls, allow_clients })
    })?;
    let tls = field.check_result(settings.load(), PATH_HELP)?;
    let now = SystemTime::now();
    for warning in tls.list_warnings(now) {
        field.report_warning(warning.message, warning.help);
    }
    if tls.expires < now {
        field.report_warning("the server's certificate has expired", "renew it; it is reloaded without a restart");
    }
    Some(settings)
}

/// Reads the patterns for client certificate names under `key`. An absent key gives none, which allows every client.
pub fn read_client_patterns(table: &Table<'_>, key: &'static str) -> Vec<Pattern> {
    let Some(field) = table.get(key) else { return Vec::new() };
    field.read_non_empty_list(|item| Some(Pattern::new(&item.read_non_empty_string()?)))
}

/// Reads `{ca, cert, key}` for an outbound connection. The default is the system's roots and no client certificate.
pub fn read_client_tls(field: Option<Field<'_>>) -> ClientTls {
    let Some(field) = field else { return ClientTls::default() };
    field.read_section(read_client_tls_keys).unwrap_or_default()
}

fn read_client_tls_keys(table: &Table<'_>) -> Option<ClientTls> {
    let ca = table.get("ca").and_then(read_certificate_path);
    let identity = match (table.get("cert"), table.get("key")) {
        (Some(cert), Some(key)) => {
            let (cert_path, key_path) = (read_certificate_path(cert), read_key_path(key));
            Some((cert_path?, key_path?))
        }
        (None, None) => None,
        _ => table.field.report_error("only one of `cert` and `key` is set", "set both or neither"),
    };
    let settings = ClientTls { ca, identity };
    table.field.check_result(settings.load(), PATH_HELP)?;
    Some(settings)
}
