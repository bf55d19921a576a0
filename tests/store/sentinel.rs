//! A primary and its replica under three sentinels.

use callward::store::Store;

use crate::helpers::*;
use crate::servers::{Redis, SentinelGroup};

#[tokio::test]
async fn limiting_resumes_after_a_failover_which_loses_only_unreplicated_counts() {
    let group = SentinelGroup::start();
    let [primary, replica] = &group.servers;
    let store = Store::from_redis_settings(&build_sentinel_settings(&group.urls())).unwrap();
    retry_until_ok(async || store.check_health().await).await;
    assert!(
        admit_hourly_call(&store, 1).await.unwrap()
            && retry_until_ok(async || claim_key(&store, 1, "first").await).await
    );
    replica.wait_for_replication(primary);

    replica.pause();
    primary.run_command(&["CLIENT", "KILL", "TYPE", "replica"]);
    assert!(admit_hourly_call(&store, 2).await.unwrap() && claim_key(&store, 2, "first").await.is_err());
    primary.kill();
    assert!(store.check_health().await.is_err());
    replica.resume();

    assert_limiting_resumes(&store).await;
    assert!(!admit_hourly_call(&store, 1).await.unwrap() && !claim_key(&store, 1, "second").await.unwrap());
    assert!(admit_hourly_call(&store, 2).await.unwrap());
    let error = claim_key(&store, 2, "second").await.unwrap_err().to_string();
    assert!(error.contains("0 of 1 required replicas"), "{error}");
}

#[tokio::test]
async fn limiting_resumes_when_a_stalled_primary_is_replaced() {
    let group = SentinelGroup::start();
    let store = Store::from_redis_settings(&build_sentinel_settings(&group.urls())).unwrap();
    assert_limiting_resumes(&store).await;
    group.servers[0].pause();
    assert_limiting_resumes(&store).await;
}

/// The two sentinels do not discover each other, so one still reports an old primary that still accepts writes.
#[tokio::test]
async fn sentinel_with_the_latest_epoch_is_followed_before_any_error() {
    let (old, new) = (Redis::start(), Redis::start());
    let (stale, current) = (Redis::start_sentinel(&old, 1), Redis::start_sentinel(&new, 2));
    current.kill();
    let store =
        Store::from_redis_settings(&build_sentinel_settings(&[stale.url(), current.url(), stale.url()])).unwrap();
    assert_limiting_resumes(&store).await;
    assert!(!old.dump().is_empty() && new.dump().is_empty());

    current.restart();
    let is_write_target = async |server: &Redis| {
        store.run_maintenance();
        server.run_command(&["FLUSHALL"]);
        store.check_health().await.is_ok() && !server.dump().is_empty()
    };
    wait_until("writes go to the new primary", async || is_write_target(&new).await).await;

    current.kill();
    for _ in 0..5 {
        tokio::time::sleep(std::time::Duration::from_millis(110)).await;
        store.run_maintenance();
        store.insert_volatile(&derive_key(1), b"owner", HOUR).await.unwrap();
    }
    assert!(!String::from_utf8_lossy(&old.dump()).contains("owner"), "the store went back to the old primary");
}

#[tokio::test]
async fn startup_requires_one_sentinel_and_operation_requires_none() {
    let primary = Redis::start();
    let sentinels = [(); 3].map(|()| Redis::start_sentinel(&primary, 1));
    sentinels[0].kill();
    sentinels[1].pause();
    let store = Store::from_redis_settings(&build_sentinel_settings(&sentinels.each_ref().map(Redis::url))).unwrap();
    assert_limiting_resumes(&store).await;
    sentinels.iter().for_each(Redis::kill);
    for number in 0..5 {
        store.run_maintenance();
        tokio::time::sleep(std::time::Duration::from_millis(110)).await;
        assert!(admit_hourly_call(&store, number).await.unwrap());
    }
}

#[tokio::test]
async fn limiting_resumes_when_the_primary_returns_readonly_after_a_planned_failover() {
    let group = SentinelGroup::start();
    let [old, new] = &group.servers;
    let store = Store::from_redis_settings(&build_sentinel_settings(&group.urls())).unwrap();
    assert_limiting_resumes(&store).await;
    group.fail_over();
    // The sentinels would do this some seconds later, and close the store's connection too.
    old.run_command(&["REPLICAOF", "127.0.0.1", &new.port().to_string()]);
    assert_limiting_resumes(&store).await;
}

#[tokio::test]
async fn replica_must_acknowledge_while_any_sentinel_could_promote_it() {
    let primary = Redis::start();
    let replicas = [(); 2].map(|()| Redis::start_with(&format!("replicaof 127.0.0.1 {}", primary.port())));
    for replica in &replicas {
        replica.wait_for_replication(&primary);
    }
    let sentinels = [(); 2].map(|()| Redis::start_sentinel(&primary, 1));
    let list_replicas =
        |sentinel: &Redis| sentinel.query::<Vec<Vec<String>>>(&["SENTINEL", "REPLICAS", SentinelGroup::MASTER]);
    wait_until("both sentinels list both replicas", async || {
        sentinels.iter().all(|sentinel| list_replicas(sentinel).len() == 2)
    })
    .await;
    sentinels[0].run_command(&["SENTINEL", "SET", SentinelGroup::MASTER, "down-after-milliseconds", "1500"]);
    sentinels[1].run_command(&["SENTINEL", "SET", SentinelGroup::MASTER, "down-after-milliseconds", "600000"]);
    replicas[1].pause();
    wait_until("only the first sentinel marks the replica as down", async || {
        list_replicas(&sentinels[0]).concat().iter().any(|field| field.contains("s_down"))
    })
    .await;

    // A new store is used each time, because the order of the sentinels' replies varies.
    for number in 0..3 {
        let store =
            Store::from_redis_settings(&build_sentinel_settings(&sentinels.each_ref().map(Redis::url))).unwrap();
        retry_until_ok(async || store.check_health().await).await;
        let error = claim_key(&store, number, "owner").await.unwrap_err().to_string();
        assert!(error.contains("of 2 required replicas"), "{error}");
    }
}
