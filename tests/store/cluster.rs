//! A cluster of three primaries, one of which has a replica.

use callward::store::Durability::Durable;
use callward::store::{Store, Topology};

use crate::helpers::*;
use crate::servers::{Cluster, Redis};

fn create_cluster_store(seeds: &[String]) -> Store {
    Store::from_redis_settings(&build_settings(Topology::Cluster(parse_urls(seeds)))).unwrap()
}

fn format_redis_key(kind: &str, number: u32) -> String {
    format!("callward:1:{kind}:{}", hex::encode(derive_key(number)))
}

/// Returns the number of a key whose counter is stored on `server`.
fn find_key_on(server: &Redis) -> u32 {
    (0..1000).find(|number| server.try_query::<bool>(&["EXISTS", &format_redis_key("rate", *number)]).is_ok()).unwrap()
}

#[tokio::test]
async fn keys_are_routed_without_redirection_given_one_seed() {
    let cluster = Cluster::start();
    let store = create_cluster_store(&[cluster.replica.url()]);
    retry_until_ok(async || store.check_health().await).await;
    for number in 0..100 {
        assert!(admit_hourly_call(&store, number).await.unwrap() && !admit_hourly_call(&store, number).await.unwrap());
        assert!(claim_key(&store, number, "owner").await.unwrap());
        assert_eq!(store.get(&derive_key(number), Durable).await.unwrap().unwrap(), b"owner");
    }
    for primary in &cluster.primaries {
        assert!(primary.query::<u32>(&["DBSIZE"]) > 30);
        assert_eq!(primary.get_info_field("errorstat_MOVED"), "");
    }

    let misconfigured = create_redis_store(&cluster.primaries[0]);
    let error = admit_hourly_call(&misconfigured, find_key_on(&cluster.primaries[1])).await.unwrap_err();
    assert!(error.to_string().contains("list it under `cluster`"), "{error}");
}

#[tokio::test]
async fn count_is_preserved_during_slot_migration() {
    let cluster = Cluster::start_with(&read_documented_acl("~callward:*"));
    let [_, source, target] = &cluster.primaries;
    let store =
        Store::from_redis_settings(&with_acl_user(build_settings(Topology::Cluster(parse_urls(&cluster.urls())))))
            .unwrap();
    let number = find_key_on(source);
    let is_admitted =
        async || store.admit_call(&[derive_key(number)], &[parse_rate("4/hour")]).await.unwrap().is_none();
    retry_until_ok(async || store.check_health().await).await;
    assert!(is_admitted().await);

    let slot = source.query::<u32>(&["CLUSTER", "KEYSLOT", &format_redis_key("rate", number)]).to_string();
    let get_node_id = |server: &Redis| server.query::<String>(&["CLUSTER", "MYID"]);
    target.run_command(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &get_node_id(source)]);
    source.run_command(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &get_node_id(target)]);
    assert!(is_admitted().await);
    source.run_command(&[
        "MIGRATE",
        "127.0.0.1",
        &target.port().to_string(),
        &format_redis_key("rate", number),
        "0",
        "30000",
    ]);
    assert!(is_admitted().await);
    assert_ne!(source.get_info_field("errorstat_ASK"), "");
    for server in [target, source] {
        server.run_command(&["CLUSTER", "SETSLOT", &slot, "NODE", &get_node_id(target)]);
    }
    assert!(is_admitted().await);
    assert!(!is_admitted().await);
}

async fn assert_failover_keeps_counts(fault: fn(&Redis)) {
    let cluster = Cluster::start();
    let [failing, healthy, _] = &cluster.primaries;
    let store = create_cluster_store(&cluster.urls());
    let (affected, unaffected) = (find_key_on(failing), find_key_on(healthy));
    assert!(retry_until_ok(async || admit_hourly_call(&store, affected).await).await);
    cluster.replica.wait_for_replication(failing);

    fault(failing);
    assert!(admit_hourly_call(&store, unaffected).await.unwrap());
    assert!(admit_hourly_call(&store, affected).await.is_err());
    assert!(!retry_until_ok(async || admit_hourly_call(&store, affected).await).await, "the count was lost");
    assert_limiting_resumes(&store).await;
    assert_limiting_resumes(&create_cluster_store(&cluster.urls())).await;
}

#[tokio::test]
async fn limiting_resumes_when_a_killed_primary_is_replaced() {
    assert_failover_keeps_counts(Redis::kill).await;
}

#[tokio::test]
async fn limiting_resumes_when_a_stalled_primary_is_replaced() {
    assert_failover_keeps_counts(Redis::pause).await;
}
