//! A call with an idempotency key runs at most once across retries, concurrency, crashes and restarts.

use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;

use super::configure_store;
use crate::harness::redis::Redis;
use crate::harness::*;

const POLICY: &str =
    "tools: {echo: {scopes: [pay], idempotency: required, rate_limit: 3/hour, output: {action: mask}}}";

fn create_keyed_client(sidecar: &Sidecar, key: &str) -> Client {
    sidecar.create_client("u", "pay").with_header("idempotency-key", key)
}

#[tokio::test]
async fn retry_returns_stored_outcome_on_both_apis_without_execution_or_rate_limit_charge() {
    for redis in [None, Some(Redis::start())] {
        let mock = Mock::start_default().await;
        let mut sidecar = configure_store(Setup::new(&mock.url, POLICY), redis.as_ref()).start().await;
        let arguments = json!({"amount": 5, "card": CARD});
        assert_eq!(
            sidecar.create_client("u", "pay").call_tool("echo", arguments.clone()).await.outcome(),
            "idempotency_key_required"
        );
        let first = create_keyed_client(&sidecar, "k-1").call_tool("echo", arguments.clone()).await;
        assert!(first.content().contains("411111******1111"));
        sidecar.kill();

        let sidecar = sidecar.setup.clone().start().await;
        let reformatted = format!(
            r#"{{"jsonrpc":"2.0","id":"again","method":"tools/call","params":{{"name":"echo","arguments":{{ "card":"{CARD}", "\u0061mount":5}},"_meta":{{"callward/idempotency-key":"k-1"}}}}}}"#
        );
        for _ in 0..4 {
            let retry = sidecar.create_client("u", "pay").post(reformatted.clone()).await;
            assert_eq!((&retry.json["id"], &retry.json["result"]), (&json!("again"), &first.json["result"]));
            assert_eq!(sidecar.get_record(retry.request_id())["decision"], "masked");
        }
        assert_eq!(
            create_keyed_client(&sidecar, "k-1").invoke_tool("echo", arguments.clone()).await.json["result"]["content"],
            first.json["result"]["content"]
        );
        let conflict = create_keyed_client(&sidecar, "k-1").invoke_tool("echo", json!({"amount": 6})).await;
        assert_eq!((conflict.status, conflict.outcome()), (409, "idempotency_conflict"));
        assert_eq!(
            sidecar
                .create_client("u", "")
                .with_header("idempotency-key", "k-1")
                .call_tool("echo", arguments.clone())
                .await
                .status,
            403
        );
        assert_eq!(mock.calls().len(), 1);

        sidecar.create_client("v", "pay").with_header("idempotency-key", "k-1").call_tool("echo", arguments).await;
        let keys: Vec<_> =
            mock.calls().iter().map(|received| received.get_header("idempotency-key").to_owned()).collect();
        assert!(
            keys.len() == 2 && keys[0] != keys[1] && keys[0].len() == 64,
            "expected a different 64-character digest for each user, got {keys:?}"
        );
    }
}

#[tokio::test]
async fn concurrent_calls_with_one_key_execute_once_and_share_the_result() {
    for redis in [None, Some(Redis::start())] {
        let mock = Mock::start_with_call_script(|received| {
            Some(Mock::delay_response(
                700,
                reply_with_result(received, build_text_result(received.get_header("x-request-id")))?,
            ))
        })
        .await;
        let setup = configure_store(Setup::new(&mock.url, POLICY), redis.as_ref());
        let replicas =
            join_all(["a", "b"].iter().take(1 + redis.iter().count()).map(|name| setup.create_replica(name).start()))
                .await;
        let replies =
            join_all((0..20).map(async |n| {
                create_keyed_client(&replicas[n % replicas.len()], "k").call_tool("echo", json!({})).await
            }))
            .await;
        assert_eq!(mock.calls().len(), 1);
        assert!(replies.iter().all(|reply| reply.content() == mock.calls()[0].get_header("x-request-id")));
    }
}

#[tokio::test]
async fn retry_after_crash_or_timeout_returns_outcome_unknown_without_execution() {
    let run_scenario = async |redis: Option<Redis>| {
        let mock =
            Mock::start_with_call_script(|_| Mock::open_manual_stream()).await.with_tool_names(&["echo", "brief"]);
        let policy = "tools: {echo: {anyone: true}, brief: {anyone: true, timeout: 4s}}";
        let mut sidecar = configure_store(Setup::new(&mock.url, policy), redis.as_ref()).start().await;
        assert_eq!(create_keyed_client(&sidecar, "late").call_tool("brief", json!({})).await.outcome(), "timeout");
        let _in_flight = create_keyed_client(&sidecar, "cut").open_stream(build_call("echo", json!({}))).await;
        sidecar.kill();
        let sidecar = sidecar.setup.clone().start().await;
        for (key, tool) in [("late", "brief"), ("cut", "echo"), ("cut", "echo")] {
            let retry = create_keyed_client(&sidecar, key).call_tool(tool, json!({})).await;
            assert_eq!((retry.outcome(), &retry.refusal()["executed"]), ("outcome_unknown", &json!("unknown")));
        }
        assert_eq!(mock.calls().len(), 2);
    };
    tokio::join!(run_scenario(None), run_scenario(Some(Redis::start())));
}

#[tokio::test]
async fn keyed_call_completes_after_client_disconnect() {
    let mock = Mock::start_with_call_script(|_| Mock::open_manual_stream()).await;
    let sidecar = Setup::new(&mock.url, POLICY).start().await;
    drop(create_keyed_client(&sidecar, "k").open_stream(build_call("echo", json!({}))).await);
    let upstream = mock.wait_for_stream().await;
    wait_until("the caller's connection to close", async || sidecar.sum_metric(&["callward_connections"]).await == 0.0)
        .await;
    upstream.send_notification("notifications/progress", json!({"progressToken": 1, "progress": 1})).await;
    upstream.finish(build_text_result("paid")).await;
    assert_eq!(
        (create_keyed_client(&sidecar, "k").call_tool("echo", json!({})).await.content(), mock.calls().len()),
        ("paid", 1)
    );
}

#[tokio::test]
async fn idempotency_key_is_released_only_if_the_call_did_not_execute() {
    let mock = Mock::start_with_call_script(|received| match received.json["id"].as_u64() {
        Some(404) => Some(build_raw_reply(404, "text/plain", "")),
        Some(500) => Some(build_raw_reply(500, "text/plain", "")),
        _ => None,
    })
    .await;
    let sidecar =
        Setup::new(&mock.url, "tools: {echo: {anyone: true, idempotency: {argument: order}, rate_limit: 4/hour}}")
            .start()
            .await;
    let get_outcome = async |id: u64, arguments: Value| {
        let mut message = build_call("echo", arguments);
        message["id"] = json!(id);
        sidecar.create_client("u", "").send(message).await.outcome().to_owned()
    };
    assert_eq!(get_outcome(1, json!({})).await, "idempotency_key_required");
    assert_eq!(
        [get_outcome(404, json!({"order": 1})).await, get_outcome(1, json!({"order": 1})).await],
        ["upstream_error", "allowed"]
    );
    assert_eq!(
        [get_outcome(500, json!({"order": 2})).await, get_outcome(1, json!({"order": 2})).await],
        ["upstream_error", "outcome_unknown"]
    );
    let withheld = json!({"order": 3, "card": CARD});
    assert_eq!(
        [get_outcome(1, withheld.clone()).await, get_outcome(1, withheld).await],
        ["output_sanitization_failed"; 2]
    );
    assert_eq!((get_outcome(1, json!({"order": 4})).await.as_str(), mock.calls().len()), ("rate_limit_exceeded", 4));
    sidecar
        .reload(|setup| setup.write("policy.yaml", "tools: {echo: {anyone: true, idempotency: {argument: order}}}"))
        .await;
    assert_eq!((get_outcome(1, json!({"order": 4})).await.as_str(), mock.calls().len()), ("allowed", 5));
}

#[tokio::test]
async fn input_required_allows_one_continuation_per_key() {
    let mock = Mock::start_with_call_script(|received| match received.json["params"].get("requestState") {
        Some(_) => reply_with_result(received, build_text_result("paid")),
        None => reply_with_result(received, json!({"resultType": "input_required", "requestState": "step-1"})),
    })
    .await;
    let sidecar = Setup::new(&mock.url, POLICY).start().await;
    let (client, mut message) = (create_keyed_client(&sidecar, "k"), to_stateless(build_call("echo", json!({}))));
    let input_required = client.send(message.clone()).await;
    assert_eq!(client.send(message.clone()).await.json["result"], input_required.json["result"]);
    message["params"]["requestState"] = input_required.json["result"]["requestState"].clone();
    for _ in 0..2 {
        assert_eq!(client.send(message.clone()).await.content(), "paid");
    }
    assert_eq!(mock.calls().len(), 2);
}

#[tokio::test]
async fn idempotency_keys_and_sessions_remain_valid_after_secret_rotation() {
    let mock = Mock::start_default().await;
    let mut sidecar = Setup::new(&mock.url, POLICY).start().await;
    let client = create_keyed_client(&sidecar, "k").initialize().await;
    client.call_tool("echo", json!({})).await;
    sidecar.stop().await;
    sidecar.setup.write("next.key", "a".repeat(32));
    let rotated = sidecar
        .setup
        .clone()
        .with_config("secret_file", json!("next.key"))
        .with_config("previous_secret_files", json!(["secret.key"]))
        .start()
        .await;
    assert_eq!(
        (client.with_port(rotated.port).call_tool("echo", json!({})).await.outcome(), mock.calls().len()),
        ("allowed", 1)
    );
}

#[tokio::test]
async fn idempotency_key_is_released_only_by_a_pre_execution_status_or_code() {
    let mock = Mock::start_with_call_script(|received| {
        let (status, code) = (received.arguments()["status"].as_u64()? as u16, &received.arguments()["code"]);
        // A transport rejects a malformed request without reading its ID.
        let id = if code == -32700 { Value::Null } else { json!(1) };
        let error = json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": "no"}});
        Some(if code.is_null() {
            build_raw_reply(status, "text/plain", "no")
        } else {
            build_json_reply(status, &error)
        })
    })
    .await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let not_executed = [(429, None), (413, None), (401, None), (307, None), (400, Some(-32700)), (404, Some(-32001))];
    let execution_unknown = [
        (408, None),
        (409, None),
        (422, None),
        (400, None),
        (303, None),
        (400, Some(-32603)),
        (400, Some(-32600)),
        (404, Some(-32601)),
    ];
    for (cases, executed, expected_call_count) in
        [(not_executed.to_vec(), "no", 2), (execution_unknown.to_vec(), "unknown", 1)]
    {
        for (status, code) in cases {
            let (arguments, previous_count) = (json!({"status": status, "code": code}), mock.calls().len());
            let client = client.with_header("idempotency-key", &format!("{status}-{code:?}"));
            let record = sidecar.get_record(client.call_tool("echo", arguments.clone()).await.request_id());
            client.call_tool("echo", arguments.clone()).await;
            assert_eq!((&record["executed"], &record["upstream_status"]), (&json!(executed), &json!(status)));
            assert_eq!(mock.calls().len() - previous_count, expected_call_count, "{arguments}");
        }
    }
}

#[tokio::test]
async fn disconnect_before_dispatch_releases_the_idempotency_key() {
    let (mock, redis) = (Mock::start_default().await, Redis::start());
    let policy = "tools: {echo: {anyone: true, rate_limit: 1000/second}}";
    let sidecar = configure_store(Setup::new(&mock.url, policy), Some(&redis)).start().await;
    create_keyed_client(&sidecar, "first").call_tool("echo", json!({})).await;
    for n in 0..60 {
        let (client, body) =
            (create_keyed_client(&sidecar, &format!("k-{n}")), build_call("echo", json!({"n": n})).to_string());
        let mut socket = client.connect_tls().await.unwrap();
        socket.write_all((client.format_request_head(body.len()) + &body).as_bytes()).await.unwrap();
        // Each iteration disconnects 100 µs later, to reach a different stage of the pipeline.
        std::thread::sleep(std::time::Duration::from_micros(n * 100));
        drop(socket);
        assert_eq!(client.call_tool("echo", json!({"n": n})).await.outcome(), "allowed");
    }
    assert_eq!(mock.calls().len(), 61);
}

#[tokio::test]
async fn stored_outcomes_are_limited_per_user() {
    let mock = Mock::start_with_call_script(|received| {
        reply_with_result(received, build_text_result(&"word ".repeat(40_000)))
    })
    .await;
    let limits = json!({"response_bytes": "256KiB", "request_bytes": "256KiB"});
    let sidecar = Setup::new(&mock.url, OPEN_POLICY).with_config("limits", limits).start().await;
    let call_twice = async |user: &str, n: u32| {
        let client = sidecar.create_client(user, "").with_header("idempotency-key", &n.to_string());
        assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
        client.call_tool("echo", json!({})).await
    };
    for n in 0..10 {
        assert_eq!(call_twice("u", n).await.outcome(), "allowed");
    }
    let over_quota = call_twice("u", 10).await;
    assert_eq!((over_quota.outcome(), &over_quota.refusal()["executed"]), ("outcome_unknown", &json!("yes")));
    assert_eq!((call_twice("v", 0).await.outcome(), mock.calls().len()), ("allowed", 12));
}
