//! The options that set a token's claims. `token` and `explain` share them.

use serde_json::Value;

#[derive(clap::Args)]
pub struct ClaimOptions {
    /// The token's scopes.
    #[arg(long, num_args = 1..)]
    pub scope: Vec<String>,
    /// The token's roles.
    #[arg(long, num_args = 1..)]
    pub role: Vec<String>,
    /// Another claim. The value is JSON, or else a string.
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_claim)]
    pub claim: Vec<(String, Value)>,
}

impl ClaimOptions {
    /// The individual scopes. One `--scope` value can have several, separated by spaces as in the `scope` claim.
    pub fn scopes(&self) -> impl Iterator<Item = &str> {
        self.scope.iter().flat_map(|scopes| scopes.split_whitespace())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("write NAME=VALUE")]
struct InvalidClaim;

fn parse_claim(argument: &str) -> Result<(String, Value), InvalidClaim> {
    let (name, value) = argument.split_once('=').ok_or(InvalidClaim)?;
    Ok((name.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}
