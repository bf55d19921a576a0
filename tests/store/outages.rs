//! Failures of a single Redis server.

use std::time::{Duration, Instant};

use callward::store::Durability::{Durable, Volatile};
use callward::store::{RedisSettings, Store, StoreError};
use futures_util::future::join_all;

use crate::helpers::*;
use crate::servers::Redis;

/// Returns the error of the rate-limit check.
async fn assert_every_operation_fails(store: &Store) -> StoreError {
    let (key, large) = (derive_key(0), vec![0; 1 << 20]);
    let all = async {
        tokio::join!(
            admit_hourly_call(store, 0),
            claim_key(store, 0, "owner"),
            store.get(&key, Durable),
            store.insert_volatile(&key, &large, HOUR),
            store.check_health()
        )
    };
    let (admit, swap, get, put, ping) = tokio::time::timeout(TEST_TIMEOUT / 4, all).await.expect("an operation hangs");
    assert!(swap.is_err() && get.is_err() && put.is_err() && ping.is_err());
    admit.unwrap_err()
}

#[tokio::test]
async fn stalled_server_fails_every_operation_and_work_resumes() {
    let redis = Redis::start();
    let store = create_redis_store(&redis);
    assert_limiting_resumes(&store).await;
    redis.pause();
    let error = assert_every_operation_fails(&store).await;
    assert_eq!(error.to_string(), format!("Redis at 127.0.0.1:{}: the operation timed out", redis.port()));
    redis.resume();
    assert_limiting_resumes(&store).await;
}

#[tokio::test]
async fn stall_causes_no_reconnect_storm_and_leaves_no_backlog() {
    let redis = Redis::start();
    let store = create_redis_store(&redis);
    let count_connections = || redis.get_info_field("total_connections_received").parse::<u128>().unwrap();
    let (before, started) = (count_connections(), Instant::now());
    redis.pause();
    for _ in 0..2 {
        let results = join_all((0..1000).map(|number| admit_hourly_call(&store, number))).await;
        assert!(results.iter().all(Result::is_err));
        tokio::time::sleep(Duration::from_millis(150)).await;
    }
    redis.resume();
    retry_until_ok(async || store.get(&derive_key(0), Durable).await).await;
    assert!(count_connections() - before <= 3 + started.elapsed().as_millis() / 100);
    assert_eq!(redis.dump(), b"", "a refused call was counted later");
}

#[tokio::test]
async fn call_whose_reply_is_lost_counts_at_most_once() {
    let redis = Redis::start();
    let (store, rates) = (create_redis_store(&redis), [parse_rate("2/hour")]);
    assert_limiting_resumes(&store).await;
    redis.pause();
    store.admit_call(&[derive_key(1)], &rates).await.unwrap_err();
    redis.resume();
    assert_limiting_resumes(&store).await;
    assert_eq!(store.admit_call(&[derive_key(1)], &rates).await.unwrap(), None);
}

#[tokio::test]
async fn restart_without_persistence_loses_all_state_and_limiting_resumes() {
    let redis = Redis::start_with("appendonly no");
    let store =
        Store::from_redis_settings(&RedisSettings { unsafe_volatile: true, ..build_single_settings(&redis.url()) })
            .unwrap();
    assert!(admit_hourly_call(&store, 1).await.unwrap() && claim_key(&store, 1, "first").await.unwrap());
    redis.kill();
    assert_every_operation_fails(&store).await;
    redis.restart();
    assert_limiting_resumes(&store).await;
    assert!(admit_hourly_call(&store, 1).await.unwrap() && claim_key(&store, 1, "second").await.unwrap());
}

#[tokio::test]
async fn restart_with_an_append_only_file_loses_no_state() {
    let redis = Redis::start_with("appendonly yes\nappendfsync always");
    let store = create_redis_store(&redis);
    retry_until_ok(async || admit_hourly_call(&store, 1).await).await;
    assert!(retry_until_ok(async || claim_key(&store, 1, "first").await).await);
    redis.restart();
    assert!(!retry_until_ok(async || admit_hourly_call(&store, 1).await).await);
    assert!(!claim_key(&store, 1, "second").await.unwrap());
}

#[tokio::test]
async fn server_that_is_down_at_start_is_used_once_it_is_up() {
    let redis = Redis::start();
    redis.kill();
    let store = create_redis_store(&redis);
    store.open_database().await.unwrap();
    assert_every_operation_fails(&store).await;
    redis.restart();
    assert_limiting_resumes(&store).await;
}

#[tokio::test]
async fn script_flush_fails_no_call_and_loses_no_count() {
    let redis = Redis::start();
    let store = create_redis_store(&redis);
    assert!(admit_hourly_call(&store, 1).await.unwrap() && claim_key(&store, 1, "first").await.unwrap());
    redis.run_command(&["SCRIPT", "FLUSH"]);
    assert!(!admit_hourly_call(&store, 1).await.unwrap() && !claim_key(&store, 1, "second").await.unwrap());
    redis.run_command(&["SCRIPT", "FLUSH"]);
    let results = join_all((0..20).map(|_| admit_hourly_call(&store, 2))).await;
    assert_eq!(results.into_iter().filter(|admitted| *admitted.as_ref().unwrap()).count(), 1);
}

#[tokio::test]
async fn connection_closed_while_idle_fails_no_call() {
    let redis = Redis::start();
    let store = create_redis_store(&redis);
    assert!(admit_hourly_call(&store, 1).await.unwrap());
    redis.run_command(&["CLIENT", "KILL", "TYPE", "normal"]);
    let runtime = tokio::runtime::Handle::current();
    wait_until("the connection's task ends", async || runtime.metrics().num_alive_tasks() == 0).await;
    assert!(!admit_hourly_call(&store, 1).await.unwrap());
}

#[tokio::test]
async fn server_out_of_memory_admits_nothing_and_keeps_its_records() {
    let redis = Redis::start();
    let store = create_redis_store(&redis);
    assert!(claim_key(&store, 1, "first").await.unwrap());
    redis.run_command(&["CONFIG", "SET", "maxmemory", "1"]);
    assert!(admit_hourly_call(&store, 2).await.unwrap_err().to_string().contains("OOM"));
    assert!(claim_key(&store, 2, "first").await.is_err() && store.check_health().await.is_err());
    assert_eq!(store.get(&derive_key(1), Durable).await.unwrap().unwrap(), b"first");
    redis.run_command(&["CONFIG", "SET", "maxmemory", "0"]);
    assert!(admit_hourly_call(&store, 2).await.unwrap());
}

#[tokio::test]
async fn demoted_primary_admits_nothing_and_is_reconnected() {
    let (redis, successor) = (Redis::start(), Redis::start());
    let store = create_redis_store(&redis);
    assert_limiting_resumes(&store).await;
    redis.run_command(&["REPLICAOF", "127.0.0.1", &successor.port().to_string()]);
    redis.wait_for_replication(&successor);
    assert!(admit_hourly_call(&store, 1).await.unwrap_err().to_string().contains("READONLY"));
    wait_until("the store disconnects", async || !redis.query::<String>(&["CLIENT", "LIST"]).contains("cmd=eval"))
        .await;
    assert!(store.check_health().await.is_err());
    redis.run_command(&["REPLICAOF", "NO", "ONE"]);
    assert_limiting_resumes(&store).await;
}

#[tokio::test]
async fn waiting_for_a_replica_blocks_no_rate_check_and_concurrent_writes_share_the_wait() {
    let primary = Redis::start();
    let replica = Redis::start_with(&format!("replicaof 127.0.0.1 {}", primary.port()));
    replica.wait_for_replication(&primary);
    let store = create_redis_store(&primary);
    assert!(retry_until_ok(async || claim_key(&store, 0, "owner").await).await);
    primary.run_command(&["CONFIG", "RESETSTAT"]);
    replica.pause();
    let check_rate = async {
        wait_until("WAIT blocks", async || primary.get_info_field("blocked_clients") == "1").await;
        assert!(admit_hourly_call(&store, 1).await.unwrap());
        assert_eq!(primary.get_info_field("blocked_clients"), "1");
    };
    let (claims, ()) = tokio::join!(join_all((1..100).map(|number| claim_key(&store, number, "owner"))), check_rate);
    assert!(claims.iter().all(Result::is_err));
    let statistics = primary.get_info_field("cmdstat_wait");
    assert!(["calls=1,", "calls=2,", "calls=3,"].iter().any(|count| statistics.starts_with(count)), "{statistics}");
}

#[tokio::test]
async fn each_worker_has_one_connection_and_large_values_use_a_temporary_one() {
    let redis = Redis::start();
    let store = create_redis_store(&redis);
    let count_connections = || redis.query::<String>(&["CLIENT", "LIST"]).matches(" addr=127.0.0.1").count();
    assert!(join_all((0..200).map(|number| admit_hourly_call(&store, number))).await.iter().all(Result::is_ok));
    assert_eq!(count_connections(), 1);
    store.insert_volatile(&derive_key(1), &vec![0; 1 << 20], HOUR).await.unwrap();
    assert_eq!(count_connections(), 2);
    store.run_maintenance();
    wait_until("the second connection closes", async || count_connections() == 1).await;
    assert_eq!(store.get(&derive_key(1), Volatile).await.unwrap().unwrap().len(), 1 << 20);
}

#[tokio::test]
async fn format_1_in_redis_stays_readable_and_a_corrupt_counter_admits_nothing() {
    let redis = Redis::start();
    let store = create_redis_store(&redis);
    let format_redis_key = |kind: &str, number| format!("callward:1:{kind}:{}", hex::encode(derive_key(number)));
    redis.run_command(&["SET", &format_redis_key("durable", 1), "record"]);
    redis.run_command(&["SET", &format_redis_key("volatile", 1), "lease"]);
    let one_call = "redis.call('SET', KEYS[1], cmsgpack.pack({3600e6, (redis.call('TIME')[1] + 3000) * 1e6, 1}))";
    redis.run_command(&["EVAL", one_call, "1", &format_redis_key("rate", 1)]);
    redis.run_command(&["SET", &format_redis_key("rate", 2), "damaged"]);
    assert_eq!(store.get(&derive_key(1), Durable).await.unwrap().unwrap(), b"record");
    assert_eq!(store.get(&derive_key(1), Volatile).await.unwrap().unwrap(), b"lease");
    assert!(!admit_hourly_call(&store, 1).await.unwrap());
    assert!(admit_hourly_call(&store, 2).await.is_err());
}

#[tokio::test]
async fn counter_copied_to_a_new_secret_keeps_the_ttl_of_its_longest_window() {
    let redis = Redis::start();
    let store = create_redis_store(&redis);
    let hourly_rate = parse_rate("1/hour");
    assert_eq!(store.admit_call(&[derive_key(1)], &[hourly_rate, parse_rate("1/day")]).await.unwrap(), None);
    assert!(store.admit_call(&[derive_key(2), derive_key(1)], &[hourly_rate]).await.unwrap().is_some());
    let ttl: u64 = redis.query(&["TTL", &format!("callward:1:rate:{}", hex::encode(derive_key(2)))]);
    assert!(ttl > 23 * HOUR.as_secs(), "{ttl}");
}
