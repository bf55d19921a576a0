//! End-to-end tests: a device login at a real provider, then calls through `callward connect` and `callward serve`.

use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::helpers::{
    CLIENT_TLS_OPTIONS, RESOURCE, TestAuthority, approve_login, run_plan, start_peer_server, start_provider,
};
use super::process::{HomeDirectory, Process};

struct Deployment {
    url: String,
    issuer: String,
    _processes: [Process; 3],
}

/// The issuer has no `jwks`, so its keys are found by discovery.
fn start_deployment(home: &HomeDirectory, token_seconds: &str, users_only: bool) -> Deployment {
    start_deployment_for(home, token_seconds, users_only, "bank.py", "get_stock_price")
}

/// Runs the Python server `script` behind callward, with a policy that allows only `tool`.
fn start_deployment_for(
    home: &HomeDirectory,
    token_seconds: &str,
    users_only: bool,
    script: &str,
    tool: &str,
) -> Deployment {
    let ((provider, issuer), (tool_server, upstream)) =
        (start_provider(token_seconds), start_peer_server(&["python", script]));
    home.write("secret.key", &hex::encode(rand::random::<[u8; 32]>()));
    home.write("bank.yaml", &json!({"tools": {tool: {"scopes": ["quotes:read"], "read_only": true}}}).to_string());
    let configuration = json!({
        "listen": "127.0.0.1:0",
        "secret_file": "secret.key",
        "tls": {"cert": "server.pem", "key": "server.key", "client_ca": "ca.pem"},
        "issuers": [{"issuer": issuer, "users_only": users_only}],
        "audit": {"path": "audit.jsonl"},
        "servers": {"bank": {"public_url": RESOURCE, "upstream": {"url": format!("{upstream}/mcp")}, "policy": "bank.yaml"}},
    });
    let callward = home.start(&["serve", "-c", &home.write("callward.yaml", &configuration.to_string())]);
    let address = callward.wait_for_log("INFO listening address=");
    Deployment { url: format!("https://{address}/mcp"), issuer, _processes: [callward, tool_server, provider] }
}

impl Deployment {
    fn request_machine_token(&self, client: &str, certificate: &[u8]) -> String {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--noproxy", "*", "--user", &format!("{client}:test-secret")]);
        curl.args(["--header", &format!("x-client-certificate: {}", STANDARD.encode(certificate))]);
        curl.args(["--data", &format!("grant_type=client_credentials&scope=quotes:read&resource={RESOURCE}")]);
        let reply = Process::spawn(curl.arg(format!("{}/token", self.issuer))).receive_message();
        reply["access_token"].as_str().unwrap().to_owned()
    }

    /// Makes one call with the certificate `holder`, and returns the response.
    fn get_stock_price(&self, home: &HomeDirectory, holder: &str, token: &str) -> Value {
        self.call_tool(home, holder, token, "get_stock_price", json!({"symbol": "X"}))
    }

    fn call_tool(&self, home: &HomeDirectory, holder: &str, token: &str, tool: &str, arguments: Value) -> Value {
        let (cert, key, token) = (format!("{holder}.pem"), format!("{holder}.key"), home.write("token", token));
        let mut bridge = home.start(&[
            "connect",
            &self.url,
            "--cert",
            &cert,
            "--key",
            &key,
            "--ca",
            "ca.pem",
            "--token-file",
            &token,
        ]);
        let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
        bridge.send_request(1, "tools/call", json!({"name": tool, "arguments": arguments, "_meta": meta}));
        bridge.receive_message()
    }
}

fn find_records(home: &HomeDirectory, key: &str, value: &Value) -> Vec<Value> {
    let log = std::fs::read_to_string(home.get_path("audit.jsonl")).unwrap();
    log.lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|record| record[key] == *value)
        .collect()
}

#[track_caller]
fn assert_unauthenticated(home: &HomeDirectory, response: Value, reason: &str) {
    let refusal = &response["error"]["data"];
    assert!(response["id"] == 1 && refusal["error_type"] == "unauthenticated", "{response}");
    let record = &find_records(home, "request_id", &refusal["request_id"])[0];
    assert!(record["reason"].as_str().unwrap().contains(reason) && !response.to_string().contains(reason), "{record}");
}

#[test]
fn stdio_client_calls_a_tool_after_a_device_login_and_after_a_refresh() {
    const TOKEN_SECONDS: u32 = 12;
    let home = HomeDirectory::new();
    TestAuthority::new(&home).issue_certificate("laptop");
    let deployment = start_deployment(&home, &TOKEN_SECONDS.to_string(), true);
    let login = home.start(&[&["login", &deployment.url, "--client-id", "device"], &CLIENT_TLS_OPTIONS[..]].concat());
    let printed = approve_login(login, &deployment.issuer);

    // The client starts exactly what `login` printed, from another directory.
    let state = format!("XDG_STATE_HOME={}", printed["env"]["XDG_STATE_HOME"].as_str().unwrap());
    let command =
        [&[json!("env"), json!(state), printed["command"].clone()], &printed["args"].as_array().unwrap()[..]].concat();
    let call = json!({"op": "call", "name": "get_stock_price", "arguments": {"symbol": "X"}});
    let steps = json!([call, {"op": "sleep", "seconds": TOKEN_SECONDS}, call]);
    let outcomes = run_plan(&["node", "client.mjs", "1"], json!({"command": command, "timeout": 100, "steps": steps}));
    for outcome in [&outcomes[0], &outcomes[2]] {
        assert_eq!(outcome["result"]["structuredContent"]["price"], 187.5, "{outcome}");
    }
    let calls = find_records(&home, "tool", &json!("get_stock_price"));
    assert!(calls.iter().all(|call| call["user"] == "user-1" && call["decision"] == "allowed"), "{calls:?}");
    assert_ne!(calls[0]["token_id"], calls[1]["token_id"]);
}

#[test]
fn rejected_client_certificate_is_reported_as_not_executed() {
    let home = HomeDirectory::new();
    TestAuthority::new(&home).issue_certificate("stranger");
    // This replaces the CA that issued the certificate.
    TestAuthority::new(&home);
    let deployment = start_deployment(&home, "3600", false);
    let token = home.write("token", "unused");
    for identity in [&[][..], &["--cert", "stranger.pem", "--key", "stranger.key"]] {
        let mut bridge =
            home.start(&[&["connect", &deployment.url, "--ca", "ca.pem", "--token-file", &token], identity].concat());
        // There are several calls, because the TLS alert may arrive before or after a request is written.
        for id in 0..5 {
            bridge.send_request(id, "tools/call", json!({"name": "get_stock_price", "arguments": {"symbol": "X"}}));
            let response = bridge.receive_message();
            assert_eq!(response["error"]["data"]["executed"], "no", "{response}");
        }
    }
}

#[test]
fn machine_token_is_refused_under_users_only() {
    let home = HomeDirectory::new();
    let laptop = TestAuthority::new(&home).issue_certificate("laptop");
    let deployment = start_deployment(&home, "3600", true);
    let response = deployment.get_stock_price(&home, "laptop", &deployment.request_machine_token("machine", &laptop));
    assert_unauthenticated(&home, response, "users_only");
}

#[test]
fn bound_token_is_accepted_only_with_its_certificate() {
    let home = HomeDirectory::new();
    let authority = TestAuthority::new(&home);
    let (laptop, _) = (authority.issue_certificate("laptop"), authority.issue_certificate("other"));
    let deployment = start_deployment(&home, "3600", false);
    let token = deployment.request_machine_token("machine-bound", &laptop);
    let response = deployment.get_stock_price(&home, "laptop", &token);
    assert_eq!(response["result"]["structuredContent"]["price"], 187.5, "{response}");
    assert_unauthenticated(&home, deployment.get_stock_price(&home, "other", &token), "another client certificate");
}

#[test]
fn call_that_callward_refuses_for_a_missing_header_is_resent_and_runs_once() {
    const TOOL: &str = "test_mirrored_header";
    let home = HomeDirectory::new();
    let laptop = TestAuthority::new(&home).issue_certificate("laptop");
    let deployment = start_deployment_for(&home, "3600", false, "conformance_server", TOOL);
    let token = deployment.request_machine_token("machine", &laptop);
    let response = deployment.call_tool(&home, "laptop", &token, TOOL, json!({"region": "north"}));
    assert!(response["result"]["content"].is_array() && response["result"]["isError"] != true, "{response}");
    let mut records = find_records(&home, "tool", &json!(TOOL));
    records.retain(|record| record["decision"].is_string());
    assert_eq!(Vec::from_iter(records.iter().map(|record| &record["executed"])), ["no", "yes"]);
}
