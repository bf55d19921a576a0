//! `monitor` mode, and configuration reloads under load.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::harness::*;

#[tokio::test]
async fn monitor_mode_records_would_block_and_enforces_all_other_checks() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "unruled"]);
    let rule = "{scopes: [write], rate_limit: 1/hour, input_schema: {required: [a]}}";
    let (sidecar, client) =
        start_sidecar(&mock, &format!("monitor: [access, schema, rate_limit, output]\ntools: {{echo: {rule}}}")).await;
    assert_eq!(client.with_header("authorization", "").call_tool("echo", json!({})).await.status, 401);
    assert_eq!(client.post(r#"{"jsonrpc":"2.0","id":1,"id":2,"method":"ping"}"#).await.status, 400);
    assert_eq!(client.with_header("mcp-session-id", "guessed").call_tool("echo", json!({})).await.status, 404);
    mock.assert_nothing_forwarded();
    assert_eq!(
        sidecar.get_record(client.call_tool("unruled", json!({})).await.request_id())["would_block"],
        json!(["tool_not_found"])
    );
    client.call_tool("echo", json!({})).await;
    let reply = client.call_tool("echo", json!({"card": CARD})).await;
    let record = sidecar.get_record(reply.request_id());
    assert!(reply.text.contains(CARD) && !record.to_string().contains(CARD) && record["decision"] == "allowed");
    assert_eq!(
        record["would_block"],
        json!(["insufficient_scope", "schema_validation_failed", "rate_limit_exceeded", "output_sanitization_failed"])
    );
    assert_eq!(client.list_tool_names().await, ["echo", "unruled"]);

    sidecar.reload(|setup| setup.write("policy.yaml", format!("monitor: [schema]\ntools: {{echo: {rule}}}"))).await;
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "insufficient_scope");
}

#[tokio::test]
async fn reload_fails_no_call_and_invalid_file_keeps_the_previous_configuration() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "new"]);
    let base_policy = "defaults: {rate_limit: none}\ntools:\n  echo: {anyone: true}\n";
    let (sidecar, client) = start_sidecar(&mock, base_policy).await;
    let (load_client, probe_client, is_finished) =
        (client.with_keep_alive().await, client.with_keep_alive().await, AtomicBool::new(false));
    let load = async {
        while !is_finished.load(Relaxed) {
            assert_eq!(load_client.call_tool("echo", json!({})).await.outcome(), "allowed");
            sleep_ms(10).await;
        }
    };
    let change = async {
        assert_eq!(probe_client.call_tool("new", json!({})).await.outcome(), "tool_not_found");
        sidecar.reload(|setup| setup.write("policy.yaml", format!("{base_policy}  new: {{anyone: true}}"))).await;
        assert_eq!(probe_client.call_tool("new", json!({})).await.outcome(), "allowed");
        let reload = sidecar.wait_for_record(|record| record["event"] == "reload").await;
        assert_eq!(
            reload["policies"]["bank"],
            hex::encode(callward::crypto::sha256(sidecar.setup.read("policy.yaml").as_bytes()))
        );

        sidecar.setup.write("policy.yaml", "tools: {echo: {scoeps: [a]}}");
        sidecar.wait_for_log("policy.yaml:1:16: unknown key `scoeps`; did you mean `scopes`?").await;
        assert_eq!(sidecar.sum_metric(&["reload_failures", "configuration"]).await, 1.0);
        assert_eq!(probe_client.call_tool("new", json!({})).await.outcome(), "allowed");
        sidecar.reload(|setup| setup.write("policy.yaml", base_policy)).await;

        let new_upstream = Mock::start_default().await;
        let changed = sidecar
            .setup
            .clone()
            .with_config("workers", json!(1))
            .with_config("servers.bank.upstream.url", json!(new_upstream.url));
        sidecar.reload(|_| drop(changed.save_config())).await;
        assert!(sidecar.log().contains("a restart is needed for the change to: workers"));
        wait_until("calls at the new upstream", async || new_upstream.calls().len() > 3).await;
        is_finished.store(true, Relaxed);
        new_upstream
    };
    tokio::join!(load, change);
}
