//! Servers reload separately, restart-only keys wait, and the audit log identifies what is in force.

use std::io::Write;

use callward::crypto::sha256;

use super::helpers::*;
use crate::harness::*;

const CLOSED_POLICY: &str = "tools: {other: {anyone: true}}";
const SPEC: &str = r#"{"tool_id": "echo", "input_schema": {"type": "object"}}"#;

fn hash_text(text: &str) -> String {
    hex::encode(sha256(text.as_bytes()))
}

/// Adds the server `crm`, which has a policy, a lock file and a spec.
fn add_second_server(setup: Setup, mock: &Mock) -> Setup {
    setup.write("crm.yaml", "tools: {echo: {anyone: true}}");
    setup.write("crm.lock", r#"{"v": 1, "tools": {}}"#);
    setup.write("specs/echo.json", SPEC);
    let upstream = json!({"kind": "invoke", "url": mock.url, "specs": "specs"});
    let server =
        json!({"public_url": "https://tools.test/crm", "upstream": upstream, "policy": "crm.yaml", "lock": "crm.lock"});
    setup.with_config("servers.crm", server)
}

fn get_last_event(sidecar: &Sidecar, event: &str) -> Value {
    sidecar.audit_records().into_iter().rfind(|record| record["event"] == event).unwrap_or_default()
}

#[tokio::test]
async fn invalid_file_of_one_server_does_not_block_reload_of_another() {
    let mock = Mock::start_default().await;
    for (name, broken_content) in [
        ("crm.yaml", format!("tools: {{echo: {{'{CARD}': 1}}}}")),
        ("crm.lock", "{".into()),
        ("specs/echo.json", "{".into()),
    ] {
        let sidecar = add_second_server(Setup::new(&mock.url, OPEN_POLICY), &mock).start().await;
        let (setup, start) = (&sidecar.setup, get_last_event(&sidecar, "start"));
        let good_content = setup.read(name);
        setup.write(name, broken_content);
        let is_failure = |record: &Value| record["event"] == "reload_failed" && record["part"] == "configuration";
        let failure = sidecar.wait_for_record(is_failure).await;
        assert_eq!(failure["server"], "crm");
        assert!(failure["reason"].to_string().contains(name) && !failure.to_string().contains(CARD), "{failure}");
        assert_eq!(get_last_event(&sidecar, "reload"), Value::Null);

        sidecar.reload(|setup| setup.write("policy.yaml", CLOSED_POLICY)).await;
        assert_eq!(sidecar.create_client("u", "").call_tool("echo", json!({})).await.outcome(), "tool_not_found");
        let reload = sidecar.wait_for_record(|record| record["event"] == "reload").await;
        assert_eq!(reload["policies"], json!({"bank": hash_text(CLOSED_POLICY), "crm": start["policies"]["crm"]}));
        assert_eq!(reload["locks"], start["locks"]);
        let crm_token = setup.issue_token_with_claims("u", "", json!({"aud": "https://tools.test/crm"}));
        let crm_client = sidecar.create_client("u", "").with_path("/crm").with_token(&crm_token);
        assert_eq!(crm_client.send(build_request("ping", json!({}))).await.status, 200);
        sidecar.reload(|setup| setup.write(name, good_content)).await;
    }
    assert!(mock.calls().is_empty());
}

#[tokio::test]
async fn invalid_jwks_or_incomplete_file_does_not_block_policy_reload() {
    let mock = Mock::start_default().await;
    let sidecar = add_second_server(Setup::new(&mock.url, OPEN_POLICY), &mock).start().await;
    let mut writer = std::fs::File::create(sidecar.setup.get_path("crm.yaml")).unwrap();
    writer.write_all(OPEN_POLICY.as_bytes()).unwrap();
    sidecar.setup.write("jwks.json", "{");
    sidecar.reload(|setup| setup.write("policy.yaml", CLOSED_POLICY)).await;
    assert_eq!(sidecar.create_client("u", "").call_tool("echo", json!({})).await.outcome(), "tool_not_found");
    let reload = sidecar.wait_for_record(|record| record["event"] == "reload").await;
    assert_eq!(reload["policies"]["crm"], get_last_event(&sidecar, "start")["policies"]["crm"]);
    assert!(get_last_event(&sidecar, "reload_failed")["reason"].to_string().contains("jwks.json"));

    drop(writer);
    sidecar.wait_for_record(|record| record["policies"]["crm"] == hash_text(OPEN_POLICY)).await;
}

#[tokio::test]
async fn invalid_configuration_is_recorded_and_not_applied() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    sidecar.setup.write("closed.yaml", CLOSED_POLICY);
    sidecar
        .setup
        .clone()
        .with_config("tls.alow_clients", json!("a"))
        .with_config("servers.bank.policy", json!("closed.yaml"))
        .save_config();
    let failure = sidecar.wait_for_record(|record| record["event"] == "reload_failed").await;
    assert!(failure["server"].is_null() && failure["reason"].to_string().contains("alow_clients"), "{failure}");
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
}

#[tokio::test]
async fn policy_hash_covers_variables_under_the_secret_and_the_lock_has_a_hash() {
    let setup = create_bank_setup("tools: {'*': {anyone: true, output: {action: '${ACTION}'}}}");
    let get_start_record = async |setup: Setup, action: &str| {
        let mut sidecar = setup.with_env("ACTION", action).start().await;
        sidecar.stop().await;
        get_last_event(&sidecar, "start")
    };
    let blocking = get_start_record(setup.clone(), "block").await;
    assert_ne!(blocking["policies"], get_start_record(setup.clone(), "allow").await["policies"]);
    let replica = get_start_record(setup.create_replica("replica").with_env("UNUSED", "1"), "block").await;
    assert_eq!(blocking["policies"], replica["policies"]);
    assert_eq!(blocking["locks"], json!({"bank": hash_text(&setup.read("tools.lock"))}));

    // Without the secret, a reader of the log cannot confirm a guess of the value.
    let other_secret = create_bank_setup(&setup.read("policy.yaml"));
    assert_ne!(blocking["policies"], get_start_record(other_secret, "block").await["policies"]);
}

#[tokio::test]
async fn no_restart_key_takes_effect_on_a_reload() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, "tools: {echo: {anyone: true}}").await;
    let session = client.initialize().await;
    let (other_port, other_admin_port) = (find_free_port(), find_free_port());
    let unused_service = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let unused_address = unused_service.local_addr().unwrap();
    sidecar.setup.write("other.key", "0123456789abcdef".repeat(4));
    let changes = json!({
        "listen": format!("127.0.0.1:{other_port}"), "admin": {"listen": format!("127.0.0.1:{other_admin_port}")},
        "secret_file": "other.key", "previous_secret_files": ["server.key"], "audit": {"path": "other.jsonl"},
        "redis": {"url": format!("redis://{unused_address}")}, "state_dir": "other-state", "workers": 1,
        "tracing": {"otlp_endpoint": format!("http://{unused_address}")},
        "limits": {
            "request_bytes": 1, "response_bytes": 1, "json_depth": 8, "connections": 1, "buffered_bytes": 1,
            "handshake_timeout": "1ns", "header_timeout": "1ns", "body_timeout": "1ns", "shutdown_timeout": "1ns",
        },
    });
    let mut changed = sidecar.setup.clone();
    for (key, value) in changes.as_object().unwrap() {
        changed = changed.with_config(key, value.clone());
    }
    sidecar.reload(|_| drop(changed.save_config())).await;

    let _other_connection = client.with_keep_alive().await;
    let deep_arguments = (0..20).fold(json!(1), |inner, _| json!({"a": inner}));
    let reply = session.with_header("idempotency-key", "order-1").call_tool("echo", deep_arguments).await;
    assert_eq!(sidecar.get_record(reply.request_id())["decision"], "allowed");
    assert_eq!(sidecar.fetch_admin("/readyz").await.0, 200);
    assert!(!sidecar.setup.get_path("other.jsonl").exists() && !sidecar.setup.get_path("other-state").exists());
    assert!(futures_util::FutureExt::now_or_never(unused_service.accept()).is_none());
    assert_eq!(sidecar.log().matches("listening address=").count(), 2);
}

#[tokio::test]
async fn change_of_limits_keeps_stdio_sessions() {
    let command = json!([get_launcher_path("python"), "-S", get_peer_script_path("faulty_stdio_server.py")]);
    let setup = Setup::new(UPSTREAM, OPEN_POLICY)
        .with_config("servers.bank.upstream", json!({"command": command, "process": "per_session"}));
    let sidecar = setup.start().await;
    let session = sidecar.create_client("u", "").initialize().await;
    let tool_names = session.list_tool_names().await;
    sidecar
        .reload(|setup| drop(setup.clone().with_config("limits.response_bytes", json!("16MiB")).save_config()))
        .await;
    assert_eq!(session.list_tool_names().await, tool_names);
}

#[tokio::test]
async fn fetched_specs_stay_in_the_running_state_directory() {
    let spec_host = Mock::start(|_| Some(build_raw_reply(200, "application/json", SPEC))).await;
    let upstream =
        |version| json!({"kind": "invoke", "url": spec_host.url, "specs": format!("{}/{version}", spec_host.url)});
    let sidecar = Setup::new(UPSTREAM, OPEN_POLICY).with_config("servers.bank.upstream", upstream("v1")).start().await;
    let count_specs = |name| std::fs::read_dir(sidecar.setup.get_path(name).join("specs")).map_or(0, Iterator::count);
    wait_until("the first spec", async || count_specs("state") == 1).await;
    let changed = sidecar
        .setup
        .clone()
        .with_config("state_dir", json!("other"))
        .with_config("servers.bank.upstream", upstream("v2"));
    sidecar.reload(|_| drop(changed.save_config())).await;
    wait_until("the second spec", async || count_specs("state") + count_specs("other") == 2).await;
    assert_eq!(count_specs("other"), 0);
}
