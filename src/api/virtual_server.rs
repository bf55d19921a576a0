//! One configured server as clients see it: its URL, the tokens that it accepts, and its OAuth metadata.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use crate::authn::{Audience, Authenticator};
use crate::pipeline::Server;

pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

#[derive(Clone)]
pub struct VirtualServerSettings {
    pub public_url: Url,
    /// `public_url` exactly as configured, which is the value that a token has in `aud`.
    pub resource: String,
    pub audience: Audience,
    pub allowed_origins: Vec<String>,
    pub scope_refusal: ScopeRefusal,
    pub advertised_scopes: Vec<String>,
}

/// How a `tools/call` without the right scopes is refused.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScopeRefusal {
    /// 403, which lets a client ask for more scopes.
    #[default]
    Challenge,
    /// A tool result, for clients that lose their session on an HTTP error.
    Result,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BodyLimits {
    pub request_bytes: usize,
    pub body_timeout: Duration,
}

pub struct VirtualServer {
    pub server: Arc<Server>,
    pub authenticator: Arc<Authenticator>,
    pub settings: VirtualServerSettings,
    pub limits: BodyLimits,
}

impl VirtualServerSettings {
    /// The path of `public_url`, without a trailing slash.
    pub fn path(&self) -> &str {
        self.public_url.path().trim_end_matches('/')
    }

    pub fn is_origin_allowed(&self, origin: &HeaderValue) -> bool {
        self.allowed_origins.iter().any(|allowed| allowed == origin)
    }

    /// Renders the protected-resource metadata of RFC 9728.
    pub fn render_metadata(&self) -> String {
        let metadata = json!({
            "resource": self.resource,
            "authorization_servers": self.audience.issuers,
            "scopes_supported": self.advertised_scopes,
            "bearer_methods_supported": ["header"],
            "tls_client_certificate_bound_access_tokens": true,
        });
        metadata.to_string()
    }

    /// Builds a `WWW-Authenticate` value. If `scopes` is too long for a header, the client finds it in the metadata.
    pub fn build_challenge(&self, error_code: Option<&str>, scopes: &[String]) -> Option<HeaderValue> {
        const MAX_SCOPE_BYTES: usize = 2048;
        let mut parameters = Vec::new();
        if let Some(error_code) = error_code {
            parameters.push(format!(r#"error="{error_code}""#));
        }
        let scope = scopes.join(" ");
        if (1..MAX_SCOPE_BYTES).contains(&scope.len()) {
            parameters.push(format!(r#"scope="{scope}""#));
        }
        let origin = self.public_url.origin().ascii_serialization();
        parameters.push(format!(r#"resource_metadata="{origin}{METADATA_PATH}{}""#, self.path()));
        HeaderValue::try_from(format!("Bearer {}", parameters.join(", "))).ok()
    }
}
