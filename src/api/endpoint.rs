//! The paths that a server has below its `public_url`.

use super::error_response::ApiStyle;
use super::virtual_server::{METADATA_PATH, VirtualServerSettings};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Mcp,
    Capabilities,
    Invoke,
    Call,
    Metadata,
}

impl Endpoint {
    /// The value of the `Allow` header.
    pub fn allowed_methods(self) -> &'static str {
        match self {
            Self::Mcp => "POST, GET, DELETE",
            Self::Capabilities | Self::Metadata => "GET",
            Self::Invoke | Self::Call => "POST",
        }
    }

    pub fn api_style(self) -> ApiStyle {
        match self {
            Self::Mcp | Self::Metadata => ApiStyle::Mcp,
            Self::Capabilities | Self::Invoke => ApiStyle::Invoke,
            Self::Call => ApiStyle::Call,
        }
    }
}

/// If `is_only_server`, the server's metadata is also served at the root.
pub fn list_routes(settings: &VirtualServerSettings, is_only_server: bool) -> Vec<(String, Endpoint)> {
    let path = settings.path();
    let mut routes = vec![
        (format!("{path}/"), Endpoint::Mcp),
        (format!("{path}/capabilities"), Endpoint::Capabilities),
        (format!("{path}/invoke"), Endpoint::Invoke),
        (format!("{path}/call"), Endpoint::Call),
        (format!("{METADATA_PATH}{path}"), Endpoint::Metadata),
    ];
    if !path.is_empty() {
        routes.push((path.to_owned(), Endpoint::Mcp));
        if is_only_server {
            routes.push((METADATA_PATH.to_owned(), Endpoint::Metadata));
        }
    }
    routes
}

/// The paths that a server with `settings` occupies, whatever other servers there are.
pub fn list_paths(settings: &VirtualServerSettings) -> Vec<String> {
    list_routes(settings, false).into_iter().map(|(path, _)| path).collect()
}
