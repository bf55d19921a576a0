//! The `issuers` section.

use std::net::SocketAddr;

use super::tls::read_certificate_path;
use super::{Field, Table};
use crate::authn::{IssuerSettings, KeyLocation, KeySet};
use crate::net::{ClientTls, Destination};

/// The issuer that `callward init` configures. Its signing key is in the same directory as its JWKS file.
pub const DEVELOPMENT_ISSUER: &str = "https://development.callward.invalid";

#[derive(Default)]
pub struct Issuers {
    pub settings: Vec<IssuerSettings>,
    /// Includes the issuers that have errors, so that a server that references one gets no second error.
    pub names: Vec<String>,
}

pub fn read_issuers(root: &Table<'_>, listen: Option<SocketAddr>) -> Issuers {
    let Some(field) = root.get_required("issuers", "issuers: [{issuer: \"https://idp.example.com\"}]") else {
        return Issuers::default();
    };
    let mut names = Vec::new();
    let settings = field.read_non_empty_list(|item| item.read_section(|table| read_issuer(table, listen, &mut names)));
    Issuers { settings, names }
}

/// Reads one issuer, and appends its name to `names`.
fn read_issuer(table: &Table<'_>, listen: Option<SocketAddr>, names: &mut Vec<String>) -> Option<IssuerSettings> {
    let name_field = table.get_required("issuer", "issuer: https://idp.example.com");
    let name = name_field.and_then(|field| read_issuer_name(field, listen, names));
    let keys = read_key_location(table, name_field);
    let read_claim_names =
        |key, default: [&str; 2]| table.read_strings(key).unwrap_or_else(|| default.map(str::to_owned).into());
    let user_claim = table.get("user_claim").and_then(Field::read_non_empty_string).unwrap_or_else(|| "sub".into());
    let scope_claims = read_claim_names("scope_claims", ["scope", "scp"]);
    let role_claims = read_claim_names("role_claims", ["roles", "realm_access.roles"]);
    let users_only = table.read_flag("users_only");
    let require_bound_tokens = table.read_flag("require_bound_tokens");
    Some(IssuerSettings {
        issuer: name?,
        keys: keys?,
        user_claim,
        scope_claims,
        role_claims,
        users_only,
        require_bound_tokens,
    })
}

fn read_issuer_name(field: Field<'_>, listen: Option<SocketAddr>, names: &mut Vec<String>) -> Option<String> {
    let name = field.read_non_empty_string()?;
    if names.contains(&name) {
        field.report_error::<()>(format!("the issuer `{name}` is listed twice"), "remove one entry");
    }
    if name == DEVELOPMENT_ISSUER
        && let Some(listen) = listen
        && !listen.ip().is_loopback()
    {
        field.report_error::<()>(
            format!("the development issuer works on loopback only, but `listen` is {listen}"),
            "configure your identity provider here, or listen on 127.0.0.1",
        );
    }
    names.push(name.clone());
    Some(name)
}

/// Reads `jwks`, which is a URL or a path. If it is absent, the keys are discovered from the URL in `name_field`.
fn read_key_location(table: &Table<'_>, name_field: Option<Field<'_>>) -> Option<KeyLocation> {
    let allow_plaintext =
        table.read_unsafe_flag("unsafe_plaintext", "anyone on the network path can replace this issuer's keys");
    let tls = ClientTls { ca: table.get("ca").and_then(read_certificate_path), identity: None };
    let proxy = table.get("proxy").and_then(|field| field.read_url(["http"]));
    let Some(jwks) = table.get("jwks") else {
        let issuer = Destination { tls, proxy, ..name_field?.read_http_url(allow_plaintext)?.into() };
        return Some(KeyLocation::Discovery { issuer, allow_plaintext });
    };
    if jwks.read_non_empty_string()?.contains("://") {
        return Some(KeyLocation::Url(Destination { tls, proxy, ..jwks.read_http_url(allow_plaintext)?.into() }));
    }
    let help = "save the provider's jwks_uri document there, or write its URL here";
    let (path, keys) = jwks.read_file(help, KeySet::read)?;
    if keys.is_empty() {
        return jwks.report_error(format!("{} has no RSA, ECDSA or Ed25519 signing key", path.display()), help);
    }
    Some(KeyLocation::File(path))
}
