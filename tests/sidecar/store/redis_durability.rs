//! A call with an idempotency key runs only if Redis can keep its record.

use super::*;
use crate::harness::redis::{Cluster, Redis, SentinelGroup, wait_until_blocking};

const POLICY: &str = "tools: {echo: {anyone: true}, limited: {anyone: true, rate_limit: 10000/day}}";

async fn start_sidecar_on_redis(redis: Value) -> (Mock, Sidecar) {
    let mock = start_upstream().await;
    let sidecar = Setup::new(&mock.url, POLICY).with_config("redis", redis).start().await;
    wait_until("the first call", async || get_outcome(&sidecar, "limited").await == ALLOWED).await;
    (mock, sidecar)
}

fn build_sentinel_config(group: &SentinelGroup) -> Value {
    json!({"sentinel": {"urls": group.urls(), "master": SentinelGroup::MASTER}})
}

/// Asserts that `key` is refused with `expected_reason`, that the tool did not run, and that rate limits still work.
async fn assert_key_is_refused(sidecar: &Sidecar, mock: &Mock, key: &str, expected_reason: &str) {
    let reply = call_with_key(sidecar, key).await;
    assert_eq!((reply.outcome(), &reply.refusal()["executed"]), ("store_unavailable", &json!("no")));
    let record = sidecar.get_record(reply.request_id());
    let reason = record["reason"].as_str().unwrap();
    assert!(reason.contains(expected_reason) && reason.contains("unsafe_volatile"), "{reason}");
    assert_eq!(count_runs(mock, key), 0);
    assert_eq!(get_outcome(sidecar, "limited").await, ALLOWED);
}

/// Repeats the call until the store is available, and asserts that the tool has run once in total.
async fn assert_key_runs_once(sidecar: &Sidecar, mock: &Mock, key: &str) {
    wait_until("the store to be available", async || call_with_key(sidecar, key).await.outcome() == ALLOWED).await;
    assert_eq!(count_runs(mock, key), 1, "{key}");
}

/// Leaves `replica` running and promotable, but unable to replicate.
fn disconnect_replica(replica: &Redis) {
    replica.run_command(&["CONFIG", "SET", "masterauth", "wrong"]);
    replica.run_command(&["CLIENT", "KILL", "TYPE", "master"]);
}

#[tokio::test]
async fn every_eviction_policy_is_refused_until_it_is_changed() {
    let redis = Redis::start_with("maxmemory 64mb");
    let (mock, sidecar) = start_sidecar_on_redis(json!({"url": redis.url()})).await;
    for policy in [
        "allkeys-lru",
        "allkeys-lfu",
        "allkeys-random",
        "volatile-lru",
        "volatile-lfu",
        "volatile-random",
        "volatile-ttl",
    ] {
        redis.run_command(&["CONFIG", "SET", "maxmemory-policy", policy]);
        let reason = format!("is {policy}, which evicts records; set it to noeviction");
        assert_key_is_refused(&sidecar, &mock, policy, &reason).await;
        redis.run_command(&["CONFIG", "SET", "maxmemory-policy", "noeviction"]);
        assert_key_runs_once(&sidecar, &mock, policy).await;
    }
    sidecar.wait_for_log("is allkeys-lru, which evicts records; set it to noeviction").await;
}

#[tokio::test]
async fn server_without_an_append_only_file_is_refused_unless_unsafe_volatile_is_set() {
    let redis = Redis::start_with("appendonly no\nsave 60 1");
    let (mock, sidecar) = start_sidecar_on_redis(json!({"url": redis.url()})).await;
    assert_key_is_refused(&sidecar, &mock, "k", "set `appendonly yes`").await;
    sidecar.wait_for_log("set `appendonly yes`").await;
    assert_eq!(sidecar.fetch_admin("/readyz").await.0, 200);

    let setup = sidecar.setup.create_replica("volatile").with_config("redis.unsafe_volatile", json!(true));
    let output = run_binary(&["check", "-c", &setup.save_config()]).await;
    assert!(output.code == 0 && (output.stdout + &output.stderr).contains("remove `unsafe_volatile`"));
    let volatile = setup.start().await;
    assert_key_runs_once(&volatile, &mock, "k").await;
    redis.restart();
    wait_until("the store to be available", async || call_with_key(&volatile, "k").await.outcome() == ALLOWED).await;
    assert_eq!(count_runs(&mock, "k"), 2, "the restart should have lost the record");
}

#[tokio::test]
async fn record_survives_a_restart_on_a_server_without_the_config_command() {
    let redis = Redis::start_with("rename-command CONFIG \"\"");
    let (mock, sidecar) = start_sidecar_on_redis(json!({"url": redis.url()})).await;
    assert_key_runs_once(&sidecar, &mock, "k").await;
    redis.restart();
    assert_key_runs_once(&sidecar, &mock, "k").await;
}

#[tokio::test]
async fn acl_without_info_is_named_as_the_cause() {
    let redis = Redis::start_with("user callward on >PASSWORD ~callward:* +@all -info");
    let (mock, sidecar) =
        start_sidecar_on_redis(json!({"url": redis.url(), "username": "callward", "password": "PASSWORD"})).await;
    assert_key_is_refused(&sidecar, &mock, "k", "INFO failed (NOPERM").await;
}

#[tokio::test]
async fn single_address_with_a_replica_needs_its_acknowledgement() {
    for persistence in ["appendonly no", "appendonly yes"] {
        let primary = Redis::start_with(persistence);
        let replica = Redis::start_with(&format!("replicaof 127.0.0.1 {}", primary.port()));
        replica.wait_for_replication(&primary);
        let (mock, sidecar) = start_sidecar_on_redis(json!({"url": primary.url()})).await;
        assert_key_runs_once(&sidecar, &mock, "replicated").await;

        replica.pause();
        assert_key_is_refused(&sidecar, &mock, "lagging", "0 of 1 required replicas acknowledged").await;
        replica.resume();
        assert_key_runs_once(&sidecar, &mock, "lagging").await;

        replica.kill();
        wait_until_blocking("the replica is disconnected", || primary.get_info_field("connected_slaves") == "0");
        assert_key_is_refused(&sidecar, &mock, "disconnected", "its replica is disconnected").await;
        if persistence == "appendonly yes" {
            primary.run_command(&["CONFIG", "SET", "repl-backlog-ttl", "1"]);
            assert_key_runs_once(&sidecar, &mock, "disconnected").await;
        }
    }
}

#[tokio::test]
async fn sentinel_failover_to_a_disconnected_replica_runs_no_call_twice() {
    let group = SentinelGroup::start();
    let [primary, replica] = &group.servers;
    let (mock, sidecar) = start_sidecar_on_redis(build_sentinel_config(&group)).await;
    assert_key_runs_once(&sidecar, &mock, "before").await;
    disconnect_replica(replica);
    let during = call_with_key(&sidecar, "during").await;

    primary.kill();
    wait_until_blocking("the replica is promoted", || group.primary().port() == replica.port());
    primary.restart();
    primary.run_command(&["REPLICAOF", "127.0.0.1", &replica.port().to_string()]);
    primary.wait_for_replication(replica);
    for key in ["before", "during"] {
        assert_key_runs_once(&sidecar, &mock, key).await;
    }
    assert_eq!(during.outcome(), "store_unavailable");
}

#[tokio::test]
async fn every_replica_that_sentinel_could_promote_must_acknowledge() {
    let primary = Redis::start();
    let start_replica =
        |priority| Redis::start_with(&format!("replicaof 127.0.0.1 {}\nreplica-priority {priority}", primary.port()));
    let (preferred, other) = (start_replica(10), start_replica(100));
    preferred.wait_for_replication(&primary);
    other.wait_for_replication(&primary);
    let sentinel = Redis::start_sentinel(&primary, 1);
    let wait_for_field = |name: &str, value: &str, expected: bool| {
        wait_until_blocking(&format!("the sentinel reports {name} {value}: {expected}"), || {
            let fields = sentinel.query::<Vec<Vec<String>>>(&["SENTINEL", "REPLICAS", SentinelGroup::MASTER]).concat();
            fields.array_windows().any(|[key, text]| key == name && text.contains(value)) == expected
        });
    };
    wait_for_field("port", &preferred.port().to_string(), true);
    wait_for_field("port", &other.port().to_string(), true);
    wait_for_field("master-link-status", "err", false);
    let (mock, sidecar) =
        start_sidecar_on_redis(json!({"sentinel": {"urls": [sentinel.url()], "master": SentinelGroup::MASTER}})).await;
    other.pause();
    assert_key_is_refused(&sidecar, &mock, "first", "of 2 required replicas").await;
    sentinel.run_command(&["SENTINEL", "SET", SentinelGroup::MASTER, "down-after-milliseconds", "1500"]);
    assert_key_runs_once(&sidecar, &mock, "first").await;

    other.resume();
    wait_for_field("flags", "s_down", false);
    preferred.pause();
    wait_for_field("flags", "s_down", true);
    assert_key_is_refused(&sidecar, &mock, "second", "of 2 required replicas").await;
    preferred.resume();
    assert_key_runs_once(&sidecar, &mock, "second").await;
}

#[tokio::test]
async fn cluster_failover_to_a_disconnected_replica_runs_no_call_twice() {
    let cluster = Cluster::start();
    let (mock, sidecar) = start_sidecar_on_redis(json!({"cluster": cluster.urls()})).await;
    // A third of the keys are on the primary that has the replica.
    let keys: Vec<_> = (0..60).map(|number| format!("k{number}")).collect();
    let (keys_before, keys_during) = keys.split_at(20);
    for key in keys_before {
        assert_key_runs_once(&sidecar, &mock, key).await;
    }
    disconnect_replica(&cluster.replica);
    let mut refusal_count = 0;
    for key in keys_during {
        refusal_count += usize::from(call_with_key(&sidecar, key).await.outcome() == "store_unavailable");
    }

    cluster.primaries[0].kill();
    wait_until_blocking("the replica is promoted", || cluster.replica.is_primary());
    // The promoted replica inherited no replica, so its append-only file is enough.
    for key in &keys {
        assert_key_runs_once(&sidecar, &mock, key).await;
    }
    assert!((1..keys_during.len()).contains(&refusal_count), "{refusal_count}");
}
