//! The device flow and the stored login, against a scripted server that is both callward and the identity provider.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::helpers::RESOURCE;
use super::process::{HomeDirectory, Process};
use super::scripted_server::{Request, ScriptedServer};

fn start_login(server: &ScriptedServer, home: &HomeDirectory, options: &[&str], issuers: Value) -> Process {
    let login = home.start(&[&["login", &server.url(), "--client-id", "desk"], options].concat());
    let metadata = json!({"resource": RESOURCE, "authorization_servers": issuers, "scopes_supported": ["read"]});
    server.expect_request("GET /.well-known/oauth-protected-resource/mcp").send_json(200, metadata);
    login
}

fn build_provider_metadata(server: &ScriptedServer) -> Value {
    let build_url = |path| format!("{}{path}", server.origin);
    json!({"issuer": build_url(""), "device_authorization_endpoint": build_url("/device"), "token_endpoint": build_url("/token"),
        "scopes_supported": ["openid", "offline_access"]})
}

/// Runs a login up to its device authorization request.
fn complete_discovery(server: &ScriptedServer, home: &HomeDirectory, options: &[&str]) -> (Process, Request) {
    let login = start_login(server, home, options, json!([server.origin]));
    server.expect_request("GET /.well-known/openid-configuration").send_json(200, build_provider_metadata(server));
    (login, server.expect_request("POST /device"))
}

fn build_device_response(lifetime: u32) -> Value {
    json!({"device_code": "device", "user_code": "AB\u{1b}[2J\u{202e}CD", "verification_uri": "https://idp.example.com/",
        "interval": 1, "expires_in": lifetime})
}

fn build_token_response(name: &str) -> Value {
    json!({"token_type": "Bearer", "access_token": name, "refresh_token": format!("after-{name}"), "expires_in": "3600"})
}

fn complete_login() -> (ScriptedServer, HomeDirectory) {
    let (server, home) = (ScriptedServer::start_plaintext(), HomeDirectory::new());
    let (login, device) = complete_discovery(&server, &home, &[]);
    device.send_json(200, build_device_response(600));
    server.expect_request("POST /token").send_json(200, build_token_response("first"));
    assert_eq!(login.wait_for_exit().code, Some(0));
    (server, home)
}

#[track_caller]
fn expect_ping(server: &ScriptedServer, token: &str) -> Request {
    let ping = server.expect_message("ping");
    assert_eq!(ping.get_header("authorization"), Some(format!("Bearer {token}").as_str()));
    ping
}

#[test]
fn login_polls_until_approval_and_stores_tokens_with_owner_only_permissions() {
    let (server, home) = (ScriptedServer::start_plaintext(), HomeDirectory::new());
    let (login, device) = complete_discovery(&server, &home, &[]);
    assert_eq!(device.get_form_field("scope").as_deref(), Some("read offline_access"));
    assert_eq!(device.get_form_field("resource").as_deref(), Some(RESOURCE));
    device.send_json(200, build_device_response(600));
    server.expect_request("POST /token").send_json(400, json!({"error": "authorization_pending"}));
    let early_poll = server.expect_request("POST /token");
    let slowed_at = Instant::now();
    early_poll.send_json(400, json!({"error": "slow_down"}));
    let last = server.expect_request("POST /token");
    // This is a lower bound, so a slow machine cannot fail it.
    assert!(slowed_at.elapsed() >= Duration::from_secs(6));
    let sent = ["client_id", "resource", "device_code"].map(|name| last.get_form_field(name).unwrap());
    assert_eq!(sent, ["desk", RESOURCE, "device"]);
    last.send_json(200, build_token_response("first"));

    let exit = login.wait_for_exit();
    assert!(exit.stderr.contains("Your code is AB\\u{1b}[2J\\u{202e}CD\n"), "{}", exit.stderr);
    assert!(exit.stderr.contains(&format!("The token will go to {}", server.url())), "{}", exit.stderr);
    assert!(!(exit.stderr + &exit.stdout).contains("first"));
    let get_mode = |path| std::fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let files =
        std::fs::read_dir(home.get_path("state/callward")).unwrap().map(|entry| get_mode(entry.unwrap().path()));
    assert_eq!((get_mode(home.get_path("state/callward")), files.collect()), (0o700, vec![0o600, 0o600]));
}

#[test]
fn denied_or_expired_login_stores_nothing() {
    let (server, home) = (ScriptedServer::start_plaintext(), HomeDirectory::new());
    for (error, expected_text) in
        [("access_denied", "denied"), ("expired_token", "expired"), ("\u{1b}[1modd", "\\u{1b}[1modd")]
    {
        let (login, device) = complete_discovery(&server, &home, &["--scope", "a", "--scope", "b", "--no-resource"]);
        assert_eq!((device.get_form_field("scope").as_deref(), device.get_form_field("resource")), (Some("a b"), None));
        device.send_json(200, build_device_response(600));
        server.expect_request("POST /token").send_json(400, json!({"error": error}));
        let exit = login.wait_for_exit();
        exit.assert_failed(expected_text);
        assert!(!exit.stderr.contains('\u{1b}'));
    }
    let (login, device) = complete_discovery(&server, &home, &[]);
    device.send_json(200, build_device_response(0));
    login.wait_for_exit().assert_failed("expired");
    assert!(!home.get_path("state").exists());
}

#[test]
fn insecure_or_inconsistent_metadata_is_rejected() {
    let (server, home) = (ScriptedServer::start_plaintext(), HomeDirectory::new());
    start_login(&server, &home, &[], json!([server.non_loopback_origin()]))
        .wait_for_exit()
        .assert_failed("loopback only");
    let issuers = json!([server.url(), server.origin]);
    start_login(&server, &home, &[], issuers.clone()).wait_for_exit().assert_failed("--issuer");
    for (key, value, expected_text) in [
        ("issuer", json!(server.url()), "another issuer"),
        ("token_endpoint", json!(server.non_loopback_origin()), "loopback only"),
        ("device_authorization_endpoint", json!(null), "device authorization grant"),
    ] {
        let login = start_login(&server, &home, &["--issuer", &server.origin], issuers.clone());
        let mut metadata = build_provider_metadata(&server);
        metadata[key] = value;
        server.expect_request("GET /.well-known/openid-configuration").send_raw_response(404, "", "");
        server.expect_request("GET /.well-known/oauth-authorization-server").send_json(200, metadata);
        login.wait_for_exit().assert_failed(expected_text);
    }
}

#[test]
fn rejected_token_is_renewed_once() {
    let (server, home) = complete_login();
    let mut bridge = home.start(&["connect", &server.url()]);
    bridge.send_request(1, "ping", json!({}));
    expect_ping(&server, "first").send_raw_response(401, "", "");
    let refresh = server.expect_request("POST /token");
    assert_eq!(
        ["refresh_token", "resource"].map(|name| refresh.get_form_field(name).unwrap()),
        ["after-first", RESOURCE]
    );
    refresh.send_json(200, json!({"access_token": "second"}));
    expect_ping(&server, "second").send_raw_response(401, "", "");
    bridge.expect_error(1, &["401", "did not run"]);
    assert_eq!(home.stored_login()["tokens"]["refresh_token"], "after-first");
}

#[test]
fn token_is_used_during_a_provider_outage_until_it_expires() {
    let (server, home) = complete_login();
    let mut bridge = home.start(&["connect", &server.url()]);
    home.edit_tokens(json!({"renew_at": 0}));
    bridge.send_request(1, "ping", json!({}));
    server.expect_request("POST /token").send_raw_response(503, "", "");
    expect_ping(&server, "first").send_result(json!({}));
    assert!(bridge.receive_message()["result"].is_object());

    home.edit_tokens(json!({"renew_at": 0, "expires_at": 0}));
    bridge.send_request(2, "ping", json!({}));
    server.expect_request("POST /token").send_json(400, json!({"error": "invalid_grant"}));
    bridge.expect_error(2, &["invalid_grant", "callward login", "did not run"]);
}

#[test]
fn renewal_is_saved_even_if_its_request_is_aborted() {
    let (server, home) = complete_login();
    home.edit_tokens(json!({"renew_at": 0}));
    let mut bridge = home.start(&["connect", &server.url()]);
    bridge.send_request(1, "ping", json!({}));
    let refresh = server.expect_request("POST /token");
    bridge.terminate();
    // A bridge that did not wait for the renewal would exit during this delay.
    std::thread::sleep(Duration::from_millis(500));
    refresh.send_json(200, build_token_response("second"));
    assert_eq!(bridge.wait_for_exit().code, Some(0));
    assert_eq!(home.stored_login()["tokens"]["refresh_token"], "after-second");
}

#[test]
fn unusable_login_error_names_the_login_command() {
    let (server, home) = complete_login();
    let (file, mut bridge) = (home.login_file(), home.start(&["connect", &server.url()]));
    let mut assert_ping_fails = |expected_text| {
        bridge.send_request(1, "ping", json!({}));
        bridge.expect_error(1, &[expected_text, &format!("callward login {}", server.url())]);
    };
    home.edit_tokens(json!({"renew_at": 0, "expires_at": 0, "refresh_token": null}));
    assert_ping_fails("has expired");
    std::fs::write(&file, r#"{"version": 2}"#).unwrap();
    assert_ping_fails("another version");
    std::fs::write(&file, "{").unwrap();
    assert_ping_fails("corrupt");
    std::fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    assert_ping_fails("open to other users");
    std::fs::remove_file(&file).unwrap();
    assert_ping_fails("not signed in");
    server.assert_no_request();
}
