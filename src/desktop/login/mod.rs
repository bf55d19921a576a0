//! `callward login`: discovers the identity provider, runs the device flow and stores the tokens.

mod device_flow;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use self::device_flow::{DeviceFlowError, authorize_device};
use super::discovery::{DeviceFlowMetadata, MetadataError, ResourceMetadata};
use super::endpoint::Endpoint;
use super::login_store::{Login, LoginStore, LoginStoreError, STATE_HOME_VARIABLE, get_state_home_override};
use super::provider::Provider;
use super::terminal::print_to_stderr;

const OFFLINE_ACCESS: &str = "offline_access";

pub struct LoginSettings {
    pub endpoint: Endpoint,
    pub client_id: String,
    /// If empty, the login requests the scopes that callward advertises.
    pub scopes: Vec<String>,
    pub issuer: Option<String>,
    pub issuer_ca: Option<PathBuf>,
    pub send_resource: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    #[error(transparent)]
    DeviceFlow(#[from] DeviceFlowError),
    #[error(transparent)]
    Store(#[from] LoginStoreError),
    #[error("cannot find the path of this executable: {0}")]
    ExecutablePath(io::Error),
    #[error("cannot resolve {} to an absolute UTF-8 path", .0.display())]
    InvalidPath(PathBuf),
    #[error("cannot write to standard output: {0}")]
    Output(io::Error),
}

/// Writes instructions to standard error. Standard output receives only the MCP client's configuration.
pub async fn run_login(settings: LoginSettings) -> Result<(), LoginError> {
    let LoginSettings { endpoint, client_id, mut scopes, issuer, issuer_ca, send_resource } = settings;
    let store = LoginStore::new(&endpoint.url)?;
    let client_configuration = build_client_configuration(&endpoint)?;

    let server = ResourceMetadata::fetch(&endpoint).await?;
    let issuer = server.select_issuer(issuer.as_deref())?;
    let mut tls = endpoint.tls();
    tls.ca = match issuer_ca {
        Some(path) => Some(to_absolute_path(&path)?.into()),
        None => None,
    };
    let metadata = DeviceFlowMetadata::fetch(issuer, &tls).await?;

    print_to_stderr(&format!("Signing in to {} with {issuer}", server.resource));
    if server.resource != endpoint.url.as_str() {
        print_to_stderr(&format!("The token will go to {}. Continue only if that is the same service.", endpoint.url));
    }
    if scopes.is_empty() {
        scopes = list_default_scopes(&server, &metadata);
    }
    let provider = Provider {
        token_endpoint: metadata.token_endpoint,
        client_id,
        resource: if send_resource { Some(server.resource) } else { None },
        ca: tls.ca.clone(),
    };
    let tokens = authorize_device(&provider, &metadata.device_endpoint, &tls, &scopes.join(" ")).await?;
    if tokens.refresh_token.is_none() {
        print_to_stderr(&format!(
            "There is no refresh token, so this login ends when its access token expires. Add `--scope {OFFLINE_ACCESS}`."
        ));
    }

    store.lock().await?.save(&Login { provider, tokens })?;
    print_to_stderr("Signed in. Add this to your MCP client's configuration:");
    writeln!(io::stdout(), "{client_configuration:#}").map_err(LoginError::Output)
}

/// Returns the scopes of `server`, and `offline_access` if either side supports it. Most providers issue a refresh
/// token only for that scope.
fn list_default_scopes(server: &ResourceMetadata, provider: &DeviceFlowMetadata) -> Vec<String> {
    let mut scopes = server.scopes.clone();
    scopes.retain(|scope| scope != OFFLINE_ACCESS);
    if server.scopes.iter().chain(&provider.scopes).any(|scope| scope == OFFLINE_ACCESS) {
        scopes.push(OFFLINE_ACCESS.to_owned());
    }
    scopes
}

/// Builds the `mcpServers` entry that starts `callward connect`. It has absolute paths and an explicit environment,
/// because desktop clients start their servers in another directory and with few environment variables.
fn build_client_configuration(endpoint: &Endpoint) -> Result<Value, LoginError> {
    let executable = std::env::current_exe().map_err(LoginError::ExecutablePath)?;
    let mut arguments = vec!["connect".to_owned(), endpoint.url.to_string()];
    for (option, path) in [("--cert", &endpoint.cert), ("--key", &endpoint.key), ("--ca", &endpoint.ca)] {
        if let Some(path) = path {
            arguments.extend([option.to_owned(), to_absolute_path(path)?]);
        }
    }
    let mut server = Map::new();
    server.insert("command".into(), to_absolute_path(&executable)?.into());
    server.insert("args".into(), arguments.into());
    if let Some(state_home) = get_state_home_override() {
        server.insert("env".into(), json!({STATE_HOME_VARIABLE: to_absolute_path(&state_home)?}));
    }
    Ok(json!({"mcpServers": {endpoint.url.host_str().unwrap_or("callward"): server}}))
}

/// Does not resolve symbolic links, because certificates are often renewed by replacing a link.
fn to_absolute_path(path: &Path) -> Result<String, LoginError> {
    if let Ok(absolute) = std::path::absolute(path)
        && let Some(absolute) = absolute.to_str()
    {
        return Ok(absolute.to_owned());
    }
    Err(LoginError::InvalidPath(path.to_owned()))
}
