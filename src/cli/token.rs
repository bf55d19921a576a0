//! `callward token`: prints an access token that is signed with the development key.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use super::claims::ClaimOptions;
use super::{ConfigFile, Failure, print_result, select_server};
use crate::authn::KeyLocation;
use crate::config::{DEVELOPMENT_ISSUER, Loader, suggest_names};
use crate::dev::{SIGNING_KEY_FILE, TokenSigner};
use crate::file_watch::read_text_file;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  TOKEN=$(callward token -c callward.yaml --user tester --scope accounts:read --claim 'accounts=[\"A-1\"]')"
)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// The token's subject.
    #[arg(long)]
    user: String,
    #[command(flatten)]
    claims: ClaimOptions,
    /// How long the token is valid.
    #[arg(long, default_value = "1h", value_parser = parse_lifetime)]
    ttl: Duration,
    /// The server that the token is for, if there are several.
    #[arg(long)]
    server: Option<String>,
}

/// Parses a duration such as `1h`. A number without a unit is in seconds.
fn parse_lifetime(argument: &str) -> Result<Duration, humantime::DurationError> {
    match argument.parse() {
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => humantime::parse_duration(argument),
    }
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let config = Loader::default().load_config(&args.config.path)?;
    let server = select_server(&config.servers, |server| &server.rules.name, args.server.as_deref())?;
    let issuer = config.issuers.iter().find(|issuer| issuer.issuer == DEVELOPMENT_ISSUER);
    let Some(KeyLocation::File(jwks_path)) = issuer.map(|issuer| &issuer.keys) else {
        return Err("this configuration has no development issuer; get a token from your identity provider".into());
    };
    let key_path = jwks_path.with_file_name(SIGNING_KEY_FILE);
    let signer = TokenSigner::from_pem(&read_text_file(&key_path)?)
        .map_err(|error| format!("{}: {error}", key_path.display()))?;
    warn_about_unused_scopes(&args.claims, &server.rules.policy.scopes())?;

    let ClaimOptions { scope: scopes, role: roles, claim: extra_claims } = args.claims;
    let mut claims = TokenSigner::build_claims(
        DEVELOPMENT_ISSUER,
        &server.virtual_server.resource,
        &args.user,
        &scopes.join(" "),
        args.ttl,
    );
    let members = claims.as_object_mut().ok_or("the claims are not a JSON object")?;
    if !roles.is_empty() {
        members.insert("roles".into(), roles.into());
    }
    members.extend(extra_claims);
    print_result(&signer.sign(&claims)?)
}

/// Warns about each scope in `claims` that is not in `policy_scopes`, unless the policy has no scopes.
fn warn_about_unused_scopes(claims: &ClaimOptions, policy_scopes: &[String]) -> std::io::Result<()> {
    if policy_scopes.is_empty() {
        return Ok(());
    }
    for scope in claims.scopes() {
        if !policy_scopes.iter().any(|known| known == scope) {
            let suggestion = suggest_names(scope, policy_scopes.iter().map(String::as_str));
            writeln!(std::io::stderr(), "warning: no rule requires the scope `{scope}`; {suggestion}")?;
        }
    }
    Ok(())
}
