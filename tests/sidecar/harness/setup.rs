//! A temporary directory with new certificates, a JWKS, a policy and a configuration file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use callward::dev::{CertificateAuthority, IssuedCertificate, TokenSigner};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Sidecar;

pub const ISSUER: &str = "https://idp.test";
pub const AUDIENCE: &str = "https://tools.test/mcp";

/// Returns the Unix time in seconds.
pub fn get_unix_time() -> u64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs()
}

/// The files and settings of one callward process. Clones share the directory, to test replicas and restarts.
#[derive(Clone)]
pub struct Setup {
    directory: Arc<TempDir>,
    pub authority: Arc<CertificateAuthority>,
    pub signer: Arc<TokenSigner>,
    /// The default client certificate, which is also in `client.pem` and `client.key`.
    pub identity: IssuedCertificate,
    /// The configuration. By default, it has one server, `bank`.
    pub config: Value,
    /// The file name of the configuration.
    pub config_file: String,
    pub env: Vec<(String, String)>,
}

impl Setup {
    pub fn new(upstream_url: &str, policy: &str) -> Self {
        let (authority, signer) = (CertificateAuthority::new("test CA").unwrap(), TokenSigner::generate().unwrap());
        let config = json!({
            "listen": "127.0.0.1:0",
            "workers": 2,
            "secret_file": "secret.key",
            "tls": {"cert": "server.pem", "key": "server.key", "client_ca": "ca.pem"},
            "issuers": [{"issuer": ISSUER, "jwks": "jwks.json"}],
            "audit": {"path": "audit.jsonl"},
            "admin": {"listen": "127.0.0.1:0"},
            "servers": {"bank": {"public_url": AUDIENCE, "upstream": {"url": upstream_url}, "policy": "policy.yaml"}},
        });
        let setup = Self {
            directory: Arc::new(tempfile::tempdir().unwrap()),
            identity: authority.issue_certificate(&["agent.test"], |_| {}).unwrap(),
            authority: Arc::new(authority),
            signer: Arc::new(signer),
            config,
            config_file: "callward.yaml".into(),
            env: Vec::new(),
        };
        setup
            .write_identity("server", &setup.authority.issue_certificate(&["localhost", "127.0.0.1"], |_| {}).unwrap());
        setup.write_identity("client", &setup.identity);
        setup.write("ca.pem", setup.authority.pem());
        setup.write("jwks.json", json!({"keys": [setup.signer.jwk()]}).to_string());
        setup.write("secret.key", hex::encode(rand::random::<[u8; 32]>()));
        setup.write("policy.yaml", policy);
        setup
    }

    /// Sets the configuration's value at a dotted path, such as `servers.bank.upstream`. A null `value` removes it.
    pub fn with_config(mut self, path: &str, value: Value) -> Self {
        let (parents, key) = path.rsplit_once('.').unwrap_or(("", path));
        let mut parent = &mut self.config;
        for segment in parents.split('.').filter(|segment| !segment.is_empty()) {
            parent = match segment.parse::<usize>() {
                Ok(index) => &mut parent[index],
                Err(_) => &mut parent[segment],
            };
        }
        match value {
            Value::Null => drop(parent.as_object_mut().unwrap().remove(key)),
            value => parent[key] = value,
        }
        self
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Returns the setup of a replica that has the same secret, and its own configuration file, audit log and state.
    pub fn create_replica(&self, name: &str) -> Self {
        let replica = Self { config_file: format!("{name}.yaml"), ..self.clone() };
        replica
            .with_config("audit.path", json!(format!("{name}.jsonl")))
            .with_config("state_dir", json!(format!("{name}-state")))
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory().join(name)
    }

    /// Replaces the file `name` atomically, as a deployment tool would.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.get_path(name).parent().unwrap()).unwrap();
        let temporary_file = tempfile::NamedTempFile::new_in(self.directory()).unwrap();
        std::fs::write(&temporary_file, contents).unwrap();
        // `serve` waits at start-up for a file that was modified within the last second.
        temporary_file.as_file().set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
        temporary_file.persist(self.get_path(name)).unwrap();
    }

    /// Returns the contents of the file `name`, or an empty string if it cannot be read.
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.get_path(name)).unwrap_or_default()
    }

    /// Writes `issued` to the files `{name}.pem` and `{name}.key`.
    pub fn write_identity(&self, name: &str, issued: &IssuedCertificate) {
        self.write(&format!("{name}.pem"), &issued.certificate);
        self.write(&format!("{name}.key"), &issued.key);
    }

    /// Writes the configuration, and returns its path.
    pub fn save_config(&self) -> String {
        self.write(&self.config_file, format!("{:#}", self.config));
        self.get_path(&self.config_file).to_str().unwrap().to_owned()
    }

    pub fn build_claims(&self, user: &str, scopes: &str) -> Value {
        TokenSigner::build_claims(ISSUER, AUDIENCE, user, scopes, Duration::from_secs(3600))
    }

    pub fn issue_token(&self, user: &str, scopes: &str) -> String {
        self.issue_token_with_claims(user, scopes, json!({}))
    }

    /// Returns a token whose default claims are overridden by `changes`. A null value removes a claim.
    pub fn issue_token_with_claims(&self, user: &str, scopes: &str, changes: Value) -> String {
        let mut claims = self.build_claims(user, scopes).as_object().unwrap().clone();
        claims.extend(changes.as_object().unwrap().clone());
        claims.retain(|_, value| !value.is_null());
        self.signer.sign(&claims.into()).unwrap()
    }

    pub async fn start(self) -> Sidecar {
        Sidecar::start(self, &[]).await
    }
}
