//! Writes the demo's files, and starts the sample bank and callward.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::net::TcpListener;

use super::bank::Bank;
use crate::app::App;
use crate::config::{DEVELOPMENT_ISSUER, Loader};
use crate::dev::{Failure, TokenSigner, write_credentials};

const POLICY: &str = include_str!("../../../policies/bank.yaml");
const AUDIENCE: &str = "https://localhost/mcp";
const TOKEN_LIFETIME: Duration = Duration::from_secs(8 * 3600);

/// The demo's files and servers. Dropping this deletes the files.
pub struct Environment {
    directory: TempDir,
    signer: TokenSigner,
    pub bank: Arc<Bank>,
    pub url: String,
    /// False if the `OTEL_*` variables export traces to another collector.
    pub collects_traces: bool,
}

impl Environment {
    pub async fn start() -> Result<(Self, App), Failure> {
        let directory = tempfile::Builder::new().prefix("callward-demo-").tempdir()?;
        let bank = Arc::<Bank>::default();
        let signer = write_credentials(directory.path())?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let upstream = format!("http://{}", listener.local_addr()?);
        tokio::spawn(bank.clone().serve(listener));

        let collects_traces =
            !std::env::vars_os().any(|(name, _)| name.to_str().is_some_and(|name| name.starts_with("OTEL_")));
        let tracing_section =
            if collects_traces { format!("tracing: {{otlp_endpoint: \"{upstream}\"}}") } else { String::new() };
        let configuration = format!(
            "listen: 127.0.0.1:0
secret_file: secret.key
tls: {{cert: certs/server.pem, key: certs/server.key, client_ca: certs/ca.pem}}
issuers: [{{issuer: \"{DEVELOPMENT_ISSUER}\", jwks: certs/jwks.json}}]
audit: {{path: audit.jsonl}}
{tracing_section}
servers:
  bank: {{public_url: \"{AUDIENCE}\", upstream: {{url: \"{upstream}/mcp\"}}, policy: bank.yaml}}
"
        );
        let path = directory.path().join("callward.yaml");
        std::fs::write(&path, configuration)?;
        std::fs::write(directory.path().join("bank.yaml"), POLICY)?;
        let loader = Loader::default();
        let app = App::start(&path, loader.load_config(&path)?, loader.into_fingerprint()).await?;
        let url = format!("https://{}/mcp", app.address);
        Ok((Self { directory, signer, bank, url, collects_traces }, app))
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory().join(name)
    }

    pub fn issue_token(&self, scopes: &str) -> Result<String, Failure> {
        Ok(self.signer.sign(&TokenSigner::build_claims(
            DEVELOPMENT_ISSUER,
            AUDIENCE,
            "demo-user",
            scopes,
            TOKEN_LIFETIME,
        ))?)
    }
}
