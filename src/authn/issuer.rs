//! Verifies the signature and the claims of one issuer's tokens.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::Header;

use super::Audience;
use super::claims::{collect_strings, detect_service_account, find_claim, parse_time};
use super::error::{JwksError, TokenError};
use super::jwks::KeyFingerprint;
use super::jwks_cache::{JwksCache, KeyLocation};
use crate::protocol::json::{Document, Node};
use crate::types::{Claims, Peer};

/// The tolerance for an issuer's clock that is ahead. It applies to `nbf` and `iat`, but not to `exp`.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);

const ACCESS_TOKEN_TYPES: [&str; 5] = ["jwt", "at+jwt", "application/at+jwt", "application/jwt", "jose"];
/// Keycloak identifies its other token types by the `typ` claim, not by the header.
const KEYCLOAK_NON_ACCESS_TYPES: [&str; 4] = ["ID", "Refresh", "Offline", "Logout"];

#[derive(Clone, PartialEq)]
pub struct IssuerSettings {
    pub issuer: String,
    pub keys: KeyLocation,
    pub user_claim: String,
    pub scope_claims: Vec<String>,
    pub role_claims: Vec<String>,
    pub users_only: bool,
    pub require_bound_tokens: bool,
}

pub(super) struct Issuer {
    settings: IssuerSettings,
    jwks: JwksCache,
}

/// A parsed token whose signature is not checked yet.
pub(super) struct UnverifiedToken {
    header: Header,
    claims: Document,
}

/// The properties of a verified token that are checked again on each request.
pub(super) struct TokenConstraints {
    issuer: String,
    signing_key: KeyFingerprint,
    audiences: Vec<String>,
    valid_from: Option<ValidityStart>,
    /// The thumbprint of the certificate that the token is bound to.
    bound_thumbprint: Option<String>,
}

/// The later of the claims `nbf` and `iat`.
#[derive(Clone, Copy)]
struct ValidityStart {
    claim: &'static str,
    time: SystemTime,
}

impl UnverifiedToken {
    pub fn parse(token: &[u8]) -> Result<Self, TokenError> {
        let [_, payload, _] = token.split(|byte| *byte == b'.').take(4).collect::<Vec<_>>()[..] else {
            return Err(TokenError::NotJwt);
        };
        let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::InvalidHeader)?;
        if let Some(token_type) = &header.typ
            && !ACCESS_TOKEN_TYPES.contains(&token_type.to_lowercase().as_str())
        {
            return Err(TokenError::WrongHeaderType(token_type.clone()));
        }
        let payload = URL_SAFE_NO_PAD.decode(payload).map_err(|_| TokenError::InvalidBase64)?;
        Ok(Self { header, claims: Document::parse(payload).map_err(TokenError::InvalidJson)? })
    }

    pub fn issuer(&self) -> Result<String, TokenError> {
        self.claims.root().get_str("iss").map(String::from).ok_or(TokenError::MissingIssuer)
    }
}

impl Issuer {
    pub fn new(settings: IssuerSettings) -> Result<Self, JwksError> {
        Ok(Self { jwks: JwksCache::new(&settings.issuer, settings.keys.clone())?, settings })
    }

    pub fn name(&self) -> &str {
        &self.settings.issuer
    }

    pub fn maintain(&self) -> Result<(), Arc<JwksError>> {
        self.jwks.maintain()
    }

    pub fn has_keys(&self) -> bool {
        !self.jwks.keys().is_empty()
    }

    /// Returns true if `token` is from this issuer and its signing key is still published.
    pub fn has_signing_key(&self, token: &TokenConstraints) -> bool {
        token.issuer == self.name() && self.jwks.keys().contains(&token.signing_key)
    }

    /// Verifies `raw_token`, whose parsed form is `token`. If no key verifies it, the keys are refreshed once.
    pub async fn verify(
        &self,
        raw_token: &[u8],
        token: UnverifiedToken,
    ) -> Result<(Claims, TokenConstraints), TokenError> {
        let mut result = self.jwks.keys().verify_signature(raw_token, &token.header);
        let mut refresh_error = None;
        if result.is_err() {
            refresh_error = self.jwks.refresh_on_unknown_key().await.err();
            result = self.jwks.keys().verify_signature(raw_token, &token.header);
        }
        match (result, refresh_error) {
            (Ok(signing_key), _) => self.parse_claims(token.claims, signing_key),
            (Err(error), Some(refresh_error)) => Err(TokenError::StaleKeys { error: Box::new(error), refresh_error }),
            (Err(error), None) => Err(error),
        }
    }

    fn parse_claims(
        &self,
        payload: Document,
        signing_key: KeyFingerprint,
    ) -> Result<(Claims, TokenConstraints), TokenError> {
        let settings = &self.settings;
        let root = payload.root();
        let user = match find_claim(root, &settings.user_claim).and_then(Node::as_str_or_number) {
            Some(user) if !user.is_empty() => user.into_owned(),
            _ => return Err(TokenError::MissingUser(settings.user_claim.clone())),
        };
        if settings.users_only
            && let Some(evidence) = detect_service_account(root)
        {
            return Err(TokenError::ServiceAccount(evidence));
        }
        if let Some(token_type) = root.get_str("typ")
            && KEYCLOAK_NON_ACCESS_TYPES.contains(&&*token_type)
        {
            return Err(TokenError::WrongClaimType(token_type.into_owned()));
        }
        let bound_thumbprint = match root.get("cnf") {
            Some(confirmation) => Some(confirmation.get_str("x5t#S256").ok_or(TokenError::UnsupportedBinding)?.into()),
            None if settings.require_bound_tokens => return Err(TokenError::MissingBinding),
            None => None,
        };
        let constraints = TokenConstraints {
            issuer: settings.issuer.clone(),
            signing_key,
            audiences: collect_strings(root, &["aud"]),
            valid_from: parse_validity_start(root)?,
            bound_thumbprint,
        };
        let scope_lists = collect_strings(root, &settings.scope_claims);
        let claims = Claims {
            issuer: settings.issuer.clone(),
            user,
            scopes: scope_lists.iter().flat_map(|list| list.split_whitespace()).map(String::from).collect(),
            roles: collect_strings(root, &settings.role_claims),
            token_id: root.get_str("jti").or(root.get_str("uti")).map(String::from),
            expires_at: parse_time(root, "exp")?.ok_or(TokenError::MissingExpiry)?,
            payload: payload.clone(),
        };
        Ok((claims, constraints))
    }
}

fn parse_validity_start(claims: Node<'_>) -> Result<Option<ValidityStart>, TokenError> {
    let mut latest: Option<ValidityStart> = None;
    for claim in ["nbf", "iat"] {
        if let Some(time) = parse_time(claims, claim)?
            && latest.is_none_or(|start| time >= start.time)
        {
            latest = Some(ValidityStart { claim, time });
        }
    }
    Ok(latest)
}

impl TokenConstraints {
    /// Checks that the token is valid at `now`, for the server's `audience` and on the connection of `peer`.
    pub fn validate(
        &self,
        claims: &Claims,
        audience: &Audience,
        peer: &Peer,
        now: SystemTime,
    ) -> Result<(), TokenError> {
        if !audience.issuers.contains(&self.issuer) {
            return Err(TokenError::WrongIssuer { actual: self.issuer.clone(), expected: audience.issuers.clone() });
        }
        if !self.audiences.iter().any(|name| audience.names.contains(name)) {
            return Err(TokenError::WrongAudience { actual: self.audiences.clone(), expected: audience.names.clone() });
        }
        if now >= claims.expires_at {
            return Err(TokenError::Expired(claims.expires_at));
        }
        if let Some(ValidityStart { claim, time }) = self.valid_from
            && time > now + MAX_CLOCK_SKEW
        {
            return Err(TokenError::NotYetValid { claim, time });
        }
        if self.bound_thumbprint.as_ref().is_some_and(|thumbprint| *thumbprint != peer.thumbprint) {
            return Err(TokenError::WrongCertificate);
        }
        Ok(())
    }
}
