//! OAuth client requests: issuer metadata discovery and the token endpoint.
//!
//! This module does not check URL schemes. Each caller decides where it allows plaintext HTTP.

mod discovery;
mod token;

pub use discovery::{DiscoveryError, IssuerMetadata, build_well_known_url, fetch_document, get_string_array};
pub use token::{InvalidBearerToken, OAuthClient, OAuthError, TokenResponse, build_bearer_header, get_seconds};
