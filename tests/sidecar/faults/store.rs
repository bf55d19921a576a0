//! Redis outages, and their effect on callers, the audit log and the metrics.

use super::helpers::*;
use crate::harness::redis::{Cluster, Redis, SentinelGroup};
use crate::harness::*;

const POLICY: &str = "tools: {echo: {anyone: true, rate_limit: 10000/hour}, once: {anyone: true, rate_limit: 1/hour}}";

async fn start_sidecar_on_redis(redis: Value) -> (Mock, Sidecar, Client) {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "once"]);
    let sidecar = Setup::new(&mock.url, POLICY).with_config("redis", redis).start().await;
    let client = sidecar.create_client("user-1", "read");
    wait_until_serving(&client).await;
    (mock, sidecar, client)
}

/// Retries, because on a busy machine a store operation can time out, and that call may or may not be counted.
async fn wait_until_rate_limited(client: &Client) {
    wait_until("the rate limit to apply", async || {
        client.call_tool("once", json!({})).await.outcome() == "rate_limit_exceeded"
    })
    .await;
}

#[tokio::test]
async fn calls_are_refused_until_a_stalled_redis_responds() {
    let redis = Redis::start();
    let (mock, sidecar, client) = start_sidecar_on_redis(json!({"url": redis.url()})).await;
    redis.pause();
    assert_refused(&sidecar, &call_echo(&client).await, "store_unavailable", "no");
    assert_eq!((mock.calls().len(), sidecar.fetch_admin("/readyz").await.0), (1, 503));
    assert!(sidecar.sum_metric(&["callward_requests_total", "store_unavailable"]).await >= 1.0);
    assert!(sidecar.sum_metric(&["callward_store_failures_total"]).await >= 1.0);

    redis.resume();
    wait_until_serving(&client).await;
    wait_until("readiness", async || sidecar.fetch_admin("/readyz").await.0 == 200).await;
}

#[tokio::test]
async fn on_failure_allow_skips_rate_limits_but_refuses_calls_with_an_idempotency_key() {
    let redis = Redis::start();
    let (mock, sidecar, client) = start_sidecar_on_redis(json!({"url": redis.url(), "on_failure": "allow"})).await;
    redis.pause();
    let record = sidecar.get_record(call_echo(&client).await.request_id());
    assert_eq!((&record["decision"], &record["would_block"]), (&json!("allowed"), &json!(["store_unavailable"])));
    assert!(sidecar.sum_metric(&["callward_would_block_total", "store_unavailable"]).await >= 1.0);
    assert!(sidecar.sum_metric(&["callward_store_failures_total"]).await >= 1.0);
    assert_refused(
        &sidecar,
        &call_echo(&client.with_header("idempotency-key", "order-1")).await,
        "store_unavailable",
        "no",
    );
    assert_eq!((mock.calls().len(), sidecar.fetch_admin("/readyz").await.0), (2, 200));

    redis.resume();
    wait_until_rate_limited(&client).await;
}

#[tokio::test]
async fn rate_limiting_resumes_after_redis_restarts() {
    let redis = Redis::start();
    let (mock, sidecar, client) = start_sidecar_on_redis(json!({"url": redis.url()})).await;
    redis.kill();
    assert_refused(&sidecar, &call_echo(&client).await, "store_unavailable", "no");
    assert_eq!(mock.calls().len(), 1);
    redis.restart();
    wait_until_rate_limited(&client).await;
}

async fn assert_replicas_share_a_limit(redis: Value) {
    let (mock, sidecar, client) = start_sidecar_on_redis(redis).await;
    let replica = sidecar.setup.create_replica("second").start().await;
    wait_until_rate_limited(&client).await;
    wait_until_rate_limited(&client.with_port(replica.port)).await;
    assert!(mock.calls().iter().filter(|request| request.tool() == "once").count() <= 1);
}

#[tokio::test]
async fn replicas_share_a_limit_through_sentinel() {
    let redis = Redis::start();
    let sentinel = Redis::start_sentinel(&redis, 1);
    assert_replicas_share_a_limit(json!({"sentinel": {"urls": [sentinel.url()], "master": SentinelGroup::MASTER}}))
        .await;
}

#[tokio::test]
async fn replicas_share_a_limit_through_a_cluster() {
    let cluster = Cluster::start();
    assert_replicas_share_a_limit(json!({"cluster": cluster.urls()})).await;
}

#[tokio::test]
async fn replica_whose_clock_is_ahead_by_more_than_the_window_enforces_the_same_limit() {
    let (redis, mock) = (Redis::start(), Mock::start_default().await.with_tool_names(&["echo", "once"]));
    let setup =
        Setup::new(&mock.url, &POLICY.replace("1/hour", "1/minute")).with_config("redis", json!({"url": redis.url()}));
    // `faketime` itself would run the binary as a child, which would outlive the test.
    let library = std::process::Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output();
    let library = String::from_utf8(library.expect("faketime is not installed").stdout).unwrap();
    let skewed = setup.create_replica("ahead").with_env("LD_PRELOAD", library.trim()).with_env("FAKETIME", "+30m");
    let (ahead, unskewed) = tokio::join!(skewed.with_env("FAKETIME_DONT_FAKE_MONOTONIC", "1").start(), setup.start());
    let started = humantime::parse_rfc3339(ahead.audit_records()[0]["time"].as_str().unwrap()).unwrap();
    assert!(started > std::time::SystemTime::now() + 10 * TEST_TIMEOUT, "the clock is not ahead");

    for replica in [&unskewed, &ahead] {
        wait_until_rate_limited(&replica.create_client("user-1", "read")).await;
    }
    assert!(mock.calls().len() <= 1);
}
