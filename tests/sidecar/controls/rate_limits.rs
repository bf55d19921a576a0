//! Rate limits. Each test runs on the embedded store and on Redis.

use futures_util::future::join_all;

use super::configure_store;
use crate::harness::redis::Redis;
use crate::harness::*;

#[tokio::test]
async fn rate_limit_is_per_user_and_tool_and_excludes_refused_calls() {
    for redis in [None, Some(Redis::start())] {
        let schema = json!({"type": "object", "properties": {}});
        let mock = Mock::start_default().await.with_tools([build_tool("a", schema.clone()), build_tool("b", schema)]);
        let setup = Setup::new(&mock.url, "tools: {'*': {anyone: true, rate_limit: [2/hour, 100/day]}}");
        let sidecar = configure_store(setup, redis.as_ref()).start().await;
        let get_outcome = async |user, tool, arguments| {
            sidecar.create_client(user, "").call_tool(tool, arguments).await.outcome().to_owned()
        };
        assert_eq!(get_outcome("u", "a", json!({"bad": 1})).await, "schema_validation_failed");
        assert_eq!([get_outcome("u", "a", json!({})).await, get_outcome("u", "a", json!({})).await], ["allowed"; 2]);
        let refused = sidecar.create_client("u", "another-token").call_tool("a", json!({})).await;
        assert_eq!((refused.status, refused.outcome(), mock.calls().len()), (200, "rate_limit_exceeded", 2));
        assert!((3000..=3700).contains(&refused.refusal()["details"]["retry_after"].as_u64().unwrap()));
        assert_eq!([get_outcome("u", "b", json!({})).await, get_outcome("v", "a", json!({})).await], ["allowed"; 2]);
    }
}

#[tokio::test]
async fn rate_limit_resets_after_its_window() {
    for redis in [None, Some(Redis::start())] {
        let mock = Mock::start_default().await;
        let sidecar = configure_store(
            Setup::new(&mock.url, "tools: {echo: {anyone: true, rate_limit: 1/second}}"),
            redis.as_ref(),
        )
        .start()
        .await;
        let client = sidecar.create_client("u", "").with_keep_alive().await;
        for expected in ["rate_limit_exceeded", "allowed"] {
            wait_until(expected, async || client.call_tool("echo", json!({})).await.outcome() == expected).await;
        }
    }
}

#[tokio::test]
async fn rate_limit_is_exact_under_concurrency_on_one_or_two_replicas() {
    for redis in [None, Some(Redis::start())] {
        let mock = Mock::start_default().await;
        let setup = configure_store(
            Setup::new(&mock.url, "tools: {echo: {anyone: true, rate_limit: 37/hour}}"),
            redis.as_ref(),
        );
        let replicas =
            join_all(["a", "b"].iter().take(1 + redis.iter().count()).map(|name| setup.create_replica(name).start()))
                .await;
        let clients =
            join_all((0..4).map(async |n| {
                replicas[n % replicas.len()].create_client("u", "").with_http2().with_keep_alive().await
            }))
            .await;
        let replies = join_all((0..160).map(|n| clients[n % 4].call_tool("echo", json!({})))).await;
        let count_replies = |outcome| replies.iter().filter(|reply| reply.outcome() == outcome).count();
        assert_eq!((count_replies("allowed"), count_replies("rate_limit_exceeded"), mock.calls().len()), (37, 123, 37));
    }
}
