//! Creates certificates and starts the programs in `tests/peers`, for the desktop tests.

use std::process::Command;
use std::sync::Arc;

use callward::dev;
use callward::net::{get_crypto_provider, pem};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use serde_json::Value;

use super::process::{HomeDirectory, Process};
use crate::harness::{get_launcher_path, get_peer_script_path};

pub const RESOURCE: &str = "https://tools.example.com/mcp";
pub const CLIENT_TLS_OPTIONS: [&str; 6] = ["--cert", "laptop.pem", "--key", "laptop.key", "--ca", "ca.pem"];

/// A CA, written to `ca.pem` in a home directory together with `server.pem` and `server.key`.
pub struct TestAuthority<'a>(dev::CertificateAuthority, &'a HomeDirectory);

impl<'a> TestAuthority<'a> {
    pub fn new(home: &'a HomeDirectory) -> Self {
        let authority = Self(dev::CertificateAuthority::new("test CA").unwrap(), home);
        home.write("ca.pem", &authority.0.pem());
        authority.issue_certificate("server");
        authority
    }

    /// Writes `NAME.pem` and `NAME.key`, and returns the certificate's DER.
    pub fn issue_certificate(&self, name: &str) -> Vec<u8> {
        let issued = self.0.issue_certificate(&[&format!("{name}.example.com"), "127.0.0.1"], |_| {}).unwrap();
        self.1.write(&format!("{name}.key"), &issued.key);
        let path = self.1.write(&format!("{name}.pem"), &issued.certificate);
        pem::read_certificates(path.as_ref()).unwrap()[0].to_vec()
    }

    /// The TLS configuration of a server that requires a client certificate.
    pub fn server_config(&self) -> Arc<ServerConfig> {
        let roots = pem::read_root_store(&self.1.get_path("ca.pem")).unwrap();
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), get_crypto_provider()).build().unwrap();
        let config =
            ServerConfig::builder_with_provider(get_crypto_provider()).with_safe_default_protocol_versions().unwrap();
        let chain = pem::read_certificates(&self.1.get_path("server.pem")).unwrap();
        let key = pem::read_private_key(&self.1.get_path("server.key")).unwrap();
        config.with_client_cert_verifier(verifier).with_single_cert(chain, key).unwrap().into()
    }
}

/// `command` is a launcher, a file in `tests/peers`, and its arguments.
pub fn spawn_peer(command: &[&str]) -> Process {
    Process::spawn(
        Command::new(get_launcher_path(command[0])).arg(get_peer_script_path(command[1])).args(&command[2..]),
    )
}

/// Starts a server from `tests/peers`, and returns its process and its origin.
pub fn start_peer_server(command: &[&str]) -> (Process, String) {
    let server = spawn_peer(command);
    let origin = server.read_line().replace("listening on ", "http://127.0.0.1:");
    (server, origin)
}

pub fn start_provider(token_seconds: &str) -> (Process, String) {
    start_peer_server(&["node", "oidc.mjs", "--resource", RESOURCE, "--scope", "quotes:read", "--ttl", token_seconds])
}

/// Approves the code that `login` shows, and returns the one server in the configuration that it prints.
pub fn approve_login(login: Process, issuer: &str) -> Value {
    let approval = spawn_peer(&["node", "oidc_approve.mjs", issuer, &login.wait_for_log("Your code is "), "user-1"])
        .wait_for_exit();
    assert_eq!(approval.code, Some(0), "{}", approval.stderr);
    let exit = login.wait_for_exit();
    assert_eq!(exit.code, Some(0), "{}", exit.stderr);
    serde_json::from_str::<Value>(&exit.stdout).unwrap()["mcpServers"]["127.0.0.1"].take()
}

/// Runs an SDK client's plan, and returns one outcome for each step.
pub fn run_plan(client: &[&str], plan: Value) -> Vec<Value> {
    let mut client = spawn_peer(client);
    client.send(plan);
    let exit = client.wait_for_exit();
    serde_json::from_str(&exit.stdout).unwrap_or_else(|_| panic!("{}", exit.stderr))
}
