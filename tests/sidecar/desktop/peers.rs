//! `login` and `connect` over TLS, and with real clients, servers and a real provider.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::helpers::{
    CLIENT_TLS_OPTIONS, RESOURCE, TestAuthority, approve_login, run_plan, start_peer_server, start_provider,
};
use super::process::{HomeDirectory, TEST_TIMEOUT};
use super::scripted_server::ScriptedServer;

#[test]
fn concurrent_processes_use_a_refresh_token_once() {
    let ((_provider, issuer), callward, home) =
        (start_provider("3600"), ScriptedServer::start_plaintext(), HomeDirectory::new());
    let login = home.start(&["login", &callward.url(), "--client-id", "device"]);
    let metadata =
        json!({"resource": RESOURCE, "authorization_servers": [issuer], "scopes_supported": ["quotes:read"]});
    callward.receive_request().send_json(200, metadata);
    approve_login(login, &issuer);

    let mut bridges = [(); 5].map(|()| home.start(&["connect", &callward.url()]));
    for round in 0..4 {
        let before = home.stored_login()["tokens"].clone();
        home.edit_tokens(json!({"renew_at": 0, "expires_at": 0}));
        bridges.iter_mut().for_each(|bridge| bridge.send_request(round, "ping", json!({})));
        let pings = [(); 5].map(|()| callward.expect_message("ping"));
        let after = home.stored_login()["tokens"].clone();
        assert_ne!(after["refresh_token"], before["refresh_token"]);
        for ping in pings {
            assert_eq!(
                ping.get_header("authorization").unwrap().strip_prefix("Bearer "),
                after["access_token"].as_str()
            );
            ping.send_result(json!({}));
        }
        assert!(bridges.iter().all(|bridge| bridge.receive_message()["result"].is_object()));
    }
}

#[test]
fn provider_receives_the_client_certificate_at_its_mtls_endpoint_aliases() {
    let home = HomeDirectory::new();
    let authority = TestAuthority::new(&home);
    let (laptop, server) =
        (authority.issue_certificate("laptop"), ScriptedServer::start(Some(authority.server_config())));
    let build_url = |path| format!("{}{path}", server.origin);
    let start_login = |options: &[&str]| {
        let login =
            home.start(&[&["login", &server.url(), "--client-id", "desk"], &CLIENT_TLS_OPTIONS[..], options].concat());
        server
            .receive_request()
            .send_json(200, json!({"resource": RESOURCE, "authorization_servers": [build_url("")]}));
        login
    };
    start_login(&[]).wait_for_exit().assert_failed("--issuer-ca");

    let login = start_login(&["--issuer-ca", "ca.pem"]);
    let aliases = json!({"token_endpoint": build_url("/mtls/token")});
    let metadata = json!({"issuer": build_url(""), "device_authorization_endpoint": build_url("/device"),
        "token_endpoint": build_url("/token"), "mtls_endpoint_aliases": aliases});
    server.receive_request().send_json(200, metadata);
    let code = json!({"device_code": "d", "user_code": "u", "verification_uri": build_url("/"), "interval": 1});
    server.expect_request("POST /device").send_json(200, code);
    let issue_token = |token| {
        let request = server.expect_request("POST /mtls/token");
        assert_eq!(request.certificate.as_ref(), Some(&laptop));
        request.send_json(200, json!({"access_token": token, "refresh_token": "refresh"}));
    };
    issue_token("first");
    assert_eq!(login.wait_for_exit().code, Some(0));

    home.edit_tokens(json!({"renew_at": 0}));
    let mut bridge = home.start(&[&["connect", &server.url()], &CLIENT_TLS_OPTIONS[..]].concat());
    bridge.send_request(1, "ping", json!({}));
    issue_token("second");
    assert_eq!(server.receive_request().get_header("authorization"), Some("Bearer second"));
}

#[test]
fn renewed_certificate_is_used_without_a_restart() {
    let home = HomeDirectory::new();
    let authority = TestAuthority::new(&home);
    let (first, callward) =
        (authority.issue_certificate("laptop"), ScriptedServer::start(Some(authority.server_config())));
    let token = home.write("token", "token");
    let mut bridge =
        home.start(&[&["connect", &callward.url(), "--token-file", &token], &CLIENT_TLS_OPTIONS[..]].concat());
    let mut get_presented_certificate = || {
        bridge.send_request(1, "ping", json!({}));
        let mut ping = callward.receive_request();
        let certificate = ping.certificate.take().unwrap();
        ping.send_result(json!({}));
        assert!(bridge.receive_message()["result"].is_object());
        certificate
    };
    assert_eq!(get_presented_certificate(), first);
    let (second, renewed_at) = (authority.issue_certificate("laptop"), Instant::now());
    while get_presented_certificate() != second {
        assert!(renewed_at.elapsed() < TEST_TIMEOUT);
        std::thread::sleep(Duration::from_millis(100));
    }

    let mut bridge_without_ca = home.start(&["connect", &callward.url(), "--token-file", &token]);
    bridge_without_ca.send_request(1, "ping", json!({}));
    bridge_without_ca.expect_error(1, &["cannot connect", "certificate", "did not run"]);
}

#[test]
fn session_based_and_stateless_sdk_clients_work_through_the_bridge() {
    let ((_server, origin), home) = (start_peer_server(&["python", "conformance_server"]), HomeDirectory::new());
    let token = home.write("token", "token");
    let command = json!([crate::harness::get_binary_path(), "connect", format!("{origin}/mcp"), "--token-file", token]);
    let build_call = |name, arguments: Value| json!({"op": "call", "name": name, "arguments": arguments});
    let session_steps =
        [build_call("test_elicitation", json!({"message": "Name?"})), build_call("test_reconnection", json!({}))];
    let stateless_steps = [
        build_call("test_input_required_result_elicitation", json!({})),
        build_call("test_mirrored_header", json!({"region": "北"})),
    ];
    for (client, negotiation_mode, version, [elicitation_step, second_step]) in [
        (&["node", "client.mjs", "1"][..], "legacy", "2025-11-25", &session_steps),
        (&["python-mcp1", "client.py"], "legacy", "2025-11-25", &session_steps),
        (&["node", "client.mjs", "2"], "auto", "2026-07-28", &stateless_steps),
        (&["python", "client.py"], "auto", "2026-07-28", &stateless_steps),
    ] {
        // Only callward's own header mismatch error is resent, so the bridge needs this server's schemas first.
        let steps = json!([{"op": "list_tools"}, elicitation_step, second_step, build_call("test_tool_with_progress", json!({}))]);
        let plan = json!({"command": command, "negotiation_mode": negotiation_mode, "capabilities": ["elicitation"], "timeout": 100, "steps": steps});
        let outcomes = run_plan(client, plan).split_off(1);
        for outcome in &outcomes {
            assert!(
                outcome["result"]["content"].is_array() && outcome["result"]["isError"] != true,
                "{client:?} {outcome}"
            );
            assert_eq!(outcome["protocol_version"], version);
        }
        assert_eq!(outcomes[0]["used_capabilities"], json!(["elicitation"]));
        assert!(outcomes[2]["progress"][0].is_object());
    }
}
