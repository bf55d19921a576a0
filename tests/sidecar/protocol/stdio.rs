//! Servers that run as child processes.

use futures_util::future::join_all;

use super::{build_notification, build_response};
use crate::harness::*;

/// Starts callward with the faulty stdio server in the process mode `mode`. `overrides` adds upstream settings.
async fn start_with_faulty_server(mode: &str, overrides: Value) -> Sidecar {
    let mut upstream = json!({"kind": "stdio", "command": [get_launcher_path("python"), "-S", get_peer_script_path("faulty_stdio_server.py")], "process": mode});
    upstream.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    let setup =
        Setup::new("", "tools: {'*': {anyone: true, output: {action: mask}}}").with_env("PARENT_ONLY", "private");
    setup.with_config("servers.bank.upstream", upstream).start().await
}

fn count_starts(sidecar: &Sidecar) -> usize {
    sidecar.setup.read("started").lines().count()
}

/// Returns the number of started child and grandchild processes that are still running.
fn count_running_processes(sidecar: &Sidecar) -> usize {
    let is_running =
        |id: &&str| std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    sidecar.setup.read("started").split_whitespace().filter(is_running).count()
}

fn build_wait_call(value: &str) -> Value {
    build_request(
        "tools/call",
        json!({"name": "wait", "arguments": {"value": value}, "_meta": {"progressToken": "own"}}),
    )
}

#[tokio::test]
async fn process_mode_determines_state_sharing_and_process_is_initialized_once() {
    for (mode, seen_by_own_session, seen_by_other_user) in
        [("per_user", "kept", ""), ("per_session", "", ""), ("shared", "kept", "kept")]
    {
        let mut sidecar = start_with_faulty_server(mode, json!({})).await;
        let (owner, other_user) = (sidecar.create_client("u", ""), sidecar.create_client("v", "").initialize().await);
        let first = owner.initialize().await;
        let stored = first.call_tool("set_value", json!({"value": "kept"})).await;
        assert_eq!(
            stored.text.contains("notifications/message"),
            mode != "shared",
            "log messages must be delivered unless the process is shared"
        );
        assert_eq!(first.call_tool("get_value", json!({})).await.content(), "kept");
        assert_eq!(
            owner.initialize().await.call_tool("get_value", json!({})).await.content(),
            seen_by_own_session,
            "{mode}"
        );
        assert_eq!(other_user.call_tool("get_value", json!({})).await.content(), seen_by_other_user, "{mode}");
        sidecar.stop().await;
        wait_until("every child process to exit", async || count_running_processes(&sidecar) == 0).await;
    }
}

#[tokio::test]
async fn shared_process_isolates_equal_ids_and_progress_tokens_across_users_and_revisions() {
    let sidecar = start_with_faulty_server("shared", json!({})).await;
    let users = join_all(
        ["u", "v"]
            .map(async |user| sidecar.create_client(user, "").initialize().await.with_http2().with_keep_alive().await),
    )
    .await;
    let replies = join_all((0..100).map(async |n| {
        let message = build_call("set_value", json!({"value": n}));
        users[n % 2]
            .with_header("mcp-protocol-version", "")
            .send(if n % 4 < 2 { message } else { to_stateless(message) })
            .await
    }));
    for (n, reply) in replies.await.iter().enumerate() {
        assert_eq!(
            (&reply.json["id"], reply.content(), reply.json["result"]["resultType"] == "complete"),
            (&json!(1), &*n.to_string(), n % 4 >= 2)
        );
    }
    let mut streams =
        [users[0].open_stream(build_wait_call("first")).await, users[1].open_stream(build_wait_call("second")).await];
    for stream in &mut streams {
        assert_eq!(stream.next_message().await.unwrap()["params"]["progressToken"], "own");
    }
    users[1].send(build_notification("notifications/cancelled", json!({"requestId": 1}))).await;
    let observer = sidecar.create_client("w", "").initialize().await;
    assert_eq!(observer.call_tool("list_cancelled", json!({})).await.content(), "second");
    drop(sidecar.create_client("w", "").open_stream(to_stateless(build_wait_call("stateless"))).await);
    wait_until("the disconnect to cancel the stateless call", async || {
        observer.call_tool("list_cancelled", json!({})).await.content() == "second,stateless"
    })
    .await;
    assert_eq!((observer.call_tool("elicit", json!({})).await.content(), count_starts(&sidecar)), ("declined", 1));
}

#[tokio::test]
async fn per_user_process_can_send_elicitation_to_its_user() {
    let sidecar = start_with_faulty_server("per_user", json!({})).await;
    let client = sidecar.create_client("u", "").initialize().await;
    let mut stream = client.open_stream(build_call("elicit", json!({}))).await;
    let id = stream.next_message().await.unwrap()["id"].clone();
    client.send(build_response(&id, json!({"action": "accept"}))).await;
    assert_eq!(stream.next_message().await.unwrap()["result"]["content"][0]["text"], "{'action': 'accept'}");
}

#[tokio::test]
async fn no_child_or_grandchild_remains_after_delete_exit_or_idle_timeout() {
    let sidecar = start_with_faulty_server("per_session", json!({"idle_timeout": "6s", "max_processes": 100})).await;
    for n in 0..100 {
        let client = sidecar.create_client(&format!("u{n}"), "").with_keep_alive().await.initialize().await;
        match n % 3 {
            0 => assert_eq!(
                (client.send_empty_request("DELETE").await.status, client.send_empty_request("DELETE").await.status),
                (200, 404)
            ),
            1 => assert_eq!(client.call_tool("exit", json!({})).await.refusal()["executed"], "unknown"),
            _ => {}
        }
    }
    assert!(count_starts(&sidecar) >= 100);
    wait_until("every process to end", async || count_running_processes(&sidecar) == 0).await;
}

#[tokio::test]
async fn max_processes_is_enforced_and_shared_fairly_between_users() {
    let sidecar = start_with_faulty_server("per_session", json!({"max_processes": 2})).await;
    let (first_user, other) = (sidecar.create_client("u", ""), sidecar.create_client("v", ""));
    let (oldest, newer) = (first_user.initialize().await, first_user.initialize().await);
    assert_eq!(
        (first_user.send(build_request("initialize", json!({}))).await.outcome(), count_starts(&sidecar)),
        ("overloaded", 2)
    );
    other.initialize().await;
    let ping = async |client: &Client| client.send(build_request("ping", json!({}))).await.status;
    assert_eq!((ping(&oldest).await, ping(&newer).await), (404, 200));
}

#[tokio::test]
async fn stderr_is_masked_invalid_lines_are_counted_and_environment_is_filtered() {
    let sidecar =
        start_with_faulty_server("per_user", json!({"env": {"API_KEY": "plum-quince-pear", "MODE": "test"}})).await;
    let client = sidecar.create_client("u", "").initialize().await;
    assert_eq!(client.call_tool("flood_output", json!({"value": CARD})).await.content(), "answered");
    sidecar.wait_for_log("bank: stderr: \\u{1b}[2Jcard 411111******1111").await;
    assert!(!sidecar.log().contains(CARD) && !sidecar.log().contains("quince") && !sidecar.log().contains('\u{1b}'));
    assert_eq!(sidecar.sum_metric(&["stray_lines"]).await, 1.0);
    assert_eq!(client.call_tool("send_malformed_response", json!({})).await.outcome(), "upstream_error");
    let environment: Value =
        serde_json::from_str(client.call_tool("get_environment", json!({})).await.content()).unwrap();
    assert_eq!(
        (&environment["MODE"], &environment["API_KEY"], environment.get("PARENT_ONLY")),
        (&json!("test"), &json!("[credential removed]"), None)
    );
}

#[tokio::test]
async fn crashing_server_is_restarted_with_backoff() {
    let sidecar = start_with_faulty_server("shared", json!({})).await;
    sidecar.setup.write("fail_on_start", "");
    let (client, started) = (sidecar.create_client("u", "").with_keep_alive().await, get_unix_time());
    for _ in 0..60 {
        assert_eq!(client.send(build_request("initialize", json!({}))).await.outcome(), "upstream_error");
        sleep_ms(30).await;
    }
    assert!(
        (2..=6 + (get_unix_time() - started) as usize / 2).contains(&count_starts(&sidecar)),
        "{} starts",
        count_starts(&sidecar)
    );
    std::fs::remove_file(sidecar.setup.get_path("fail_on_start")).unwrap();
    wait_until("the server to restart", async || client.invoke_tool("get_value", json!({})).await.status == 200).await;
}

#[tokio::test]
async fn later_client_of_a_user_has_its_own_capabilities_and_roots() {
    let sidecar = start_with_faulty_server("per_user", json!({})).await;
    sidecar.reload(|setup| setup.write("policy.yaml", format!("client_features: [roots]\n{OPEN_POLICY}"))).await;
    let client = sidecar.create_client("u", "");
    client.invoke_tool("set_value", json!({"value": "a client without capabilities"})).await;
    let first = client.initialize().await;
    assert_eq!(first.call_tool("get_value", json!({})).await.content(), "");
    first.call_tool("set_value", json!({"value": "kept"})).await;
    first.send_empty_request("DELETE").await;

    let second = client.initialize().await;
    assert_eq!(second.open_get_stream().await.next_message().await.unwrap()["method"], "roots/list");
    assert_eq!(second.call_tool("get_value", json!({})).await.content(), "kept");
}

#[tokio::test]
async fn process_can_write_to_stdout_during_shutdown() {
    let sidecar = start_with_faulty_server("per_session", json!({})).await;
    sidecar.create_client("u", "").initialize().await.send_empty_request("DELETE").await;
    assert!(sidecar.setup.get_path("exited").exists(), "{}", sidecar.log());
}
