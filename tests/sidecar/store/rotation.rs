//! Replicas on one Redis in adjacent phases of a secret rotation.

use futures_util::future::join_all;

use super::Phase::*;
use super::*;
use crate::harness::redis::{Cluster, Redis};

const PHASES: [Phase; 4] = [OldOnly, OldThenNew, NewThenOld, NewOnly];
const POLICY: &str = "tools: {echo: {anyone: true, rate_limit: none}, limited: {anyone: true, rate_limit: 13/day}}";

fn configure_replica(setup: &Setup, phase: Phase) -> Setup {
    configure_phase(setup.create_replica(&format!("{phase:?}")), phase)
}

async fn start_all_phases(mock: &Mock, policy: &str, redis: Value) -> Vec<Sidecar> {
    let setup = Setup::new(&mock.url, policy).with_config("redis", redis);
    join_all(PHASES.map(|phase| configure_replica(&setup, phase)).map(Setup::start)).await
}

/// Sends each of 40 new keys to both replicas at once, and once more afterwards.
async fn assert_keys_run_once(mock: &Mock, replicas: [&Sidecar; 2]) {
    let clients =
        join_all(replicas.map(async |replica| replica.create_client("u", "").with_http2().with_keep_alive().await))
            .await;
    let prefix = rand::random::<u16>();
    let keys: Vec<_> = (0..40).map(|number| format!("k{prefix}-{number}")).collect();
    for _ in 0..2 {
        for batch in keys.chunks(10) {
            let requests = batch.iter().flat_map(|key| clients.iter().map(move |client| (client, key)));
            join_all(requests.map(async |(client, key)| {
                let reply = client.with_header("idempotency-key", key).call_tool("echo", json!({"key": key})).await;
                assert_eq!(&reply.json["result"]["structuredContent"]["key"], key, "{}", reply.text);
            }))
            .await;
        }
    }
    assert_eq!(keys.iter().map(|key| count_runs(mock, key)).collect::<Vec<_>>(), [1; 40]);
}

async fn assert_limit_is_shared(mock: &Mock, replicas: [&Sidecar; 2]) {
    let (user, initial_count) = (format!("u{}", rand::random::<u32>()), mock.calls().len());
    let clients =
        join_all(replicas.map(async |replica| replica.create_client(&user, "").with_http2().with_keep_alive().await))
            .await;
    let replies = join_all((0..40).map(|number| clients[number % 2].call_tool("limited", json!({})))).await;
    let refusal_count = replies.iter().filter(|reply| reply.outcome() == LIMITED).count();
    assert_eq!((mock.calls().len() - initial_count, refusal_count), (13, 27));
}

#[tokio::test]
async fn key_sent_to_two_phases_at_once_runs_once() {
    let (mock, redis) = (start_upstream().await, Redis::start());
    let replicas = start_all_phases(&mock, POLICY, json!({"url": redis.url()})).await;
    for pair in replicas.array_windows::<2>() {
        assert_keys_run_once(&mock, pair.each_ref()).await;
    }
}

#[tokio::test]
async fn two_phases_admit_exactly_the_limit_together() {
    let (mock, redis) = (start_upstream().await, Redis::start());
    let replicas = start_all_phases(&mock, POLICY, json!({"url": redis.url()})).await;
    for pair in replicas.array_windows::<2>() {
        assert_limit_is_shared(&mock, pair.each_ref()).await;
    }
}

#[tokio::test]
async fn keys_and_limits_are_shared_when_the_copies_are_on_different_cluster_nodes() {
    let (mock, cluster) = (start_upstream().await, Cluster::start());
    let replicas = start_all_phases(&mock, POLICY, json!({"cluster": cluster.urls()})).await;
    assert_keys_run_once(&mock, [&replicas[1], &replicas[2]]).await;
    assert_limit_is_shared(&mock, [&replicas[1], &replicas[2]]).await;
}

#[tokio::test]
async fn count_from_before_the_rotation_is_carried_over_to_the_new_secret() {
    let (mock, redis) = (start_upstream().await, Redis::start());
    let replicas = start_all_phases(&mock, &POLICY.replace("13/day", "2/day"), json!({"url": redis.url()})).await;
    let mut outcomes = Vec::new();
    for replica in &replicas {
        outcomes.push(get_outcome(replica, "limited").await);
    }
    assert_eq!(outcomes, [ALLOWED, ALLOWED, LIMITED, LIMITED]);
    assert_eq!(mock.calls().len(), 2);
}

#[tokio::test]
async fn all_rounds_of_a_call_send_one_upstream_key() {
    let mock = Mock::start_with_call_script(|request| match request.json["params"].get("requestState") {
        Some(_) => reply_with_result(request, build_text_result("paid")),
        None => reply_with_result(request, json!({"resultType": "input_required", "requestState": "step-1"})),
    })
    .await;
    let redis = Redis::start();
    let replicas = start_all_phases(&mock, POLICY, json!({"url": redis.url()})).await;
    for (index, pair) in replicas.array_windows::<2>().enumerate() {
        let clients = pair
            .each_ref()
            .map(|replica| replica.create_client("u", "").with_header("idempotency-key", &index.to_string()));
        let mut message = to_stateless(build_call("echo", json!({})));
        let input_request = clients[0].send(message.clone()).await;
        message["params"]["requestState"] = input_request.json["result"]["requestState"].clone();
        for client in clients.iter().rev() {
            assert_eq!(client.send(message.clone()).await.content(), "paid");
        }
        let requests = mock.calls().split_off(2 * index);
        assert_eq!(requests.len(), 2);
        assert_eq!(requests[0].get_header("idempotency-key"), requests[1].get_header("idempotency-key"));
    }
}

#[tokio::test]
async fn latest_saved_result_is_read_in_every_phase_that_shares_a_secret() {
    let (mock, redis) = (start_upstream().await, Redis::start());
    let replicas = start_all_phases(&mock, POLICY, json!({"url": redis.url()})).await;
    let steps: [(usize, &[usize]); 5] =
        [(0, &[0, 1, 2]), (1, &[0, 1, 2, 3]), (0, &[0, 1, 2]), (2, &[0, 1, 2, 3]), (3, &[1, 2, 3])];
    for (step, (writer, readers)) in steps.into_iter().enumerate() {
        save_result(&replicas[writer], &format!("step {step}")).await;
        for reader in readers {
            assert_eq!(load_result(&replicas[*reader]).await, format!("step {step}"), "{:?}", PHASES[*reader]);
        }
    }
}
