//! The behaviour that both backends guarantee. Each test runs on the embedded store and on Redis.

use std::sync::Arc;
use std::time::{Duration, Instant};

use callward::store::Durability::{Durable, Volatile};
use callward::store::{Key, Store};
use callward::types::Rate;
use futures_util::future::join_all;

use crate::helpers::{HOUR, create_redis_store, derive_key, parse_rate, run_on_workers, wait_until};
use crate::servers::Redis;

/// Two replicas on one Redis, or one embedded store twice.
type Replicas = [Arc<Store>; 2];

macro_rules! on_both_stores {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn embedded() {
                let directory = tempfile::tempdir().unwrap();
                let store = Arc::new(Store::from_state_dir(directory.path().join("state")));
                $test([Arc::clone(&store), store]).await;
            }

            #[tokio::test]
            async fn redis() {
                let redis = Redis::start();
                $test([(); 2].map(|()| Arc::new(create_redis_store(&redis)))).await;
            }
        }
    )*};
}

on_both_stores!(
    concurrent_calls_are_admitted_exactly_up_to_the_limit,
    refused_call_counts_against_no_rate,
    short_and_long_windows_count_a_call_together_or_not_at_all,
    call_refused_under_one_secret_counts_under_none,
    call_is_admitted_after_retry_after_and_not_within_the_window,
    changed_rates_keep_the_count_of_their_window,
    swap_compares_first_and_is_idempotent,
    exactly_one_concurrent_claim_succeeds,
    values_expire_unless_renewed,
    counters_and_the_two_kinds_of_value_do_not_share_keys,
    values_of_32_mib_round_trip,
);

async fn count_admitted_calls(store: &Store, rates: &[Rate], calls: usize) -> usize {
    let keys = [derive_key(1)];
    let results = join_all((0..calls).map(|_| store.admit_call(&keys, rates))).await;
    results.into_iter().filter(|answer| answer.as_ref().unwrap().is_none()).count()
}

async fn concurrent_calls_are_admitted_exactly_up_to_the_limit(replicas: Replicas) {
    let rates = [parse_rate("250/hour")];
    assert_eq!(run_on_workers(&replicas, async |store, _| count_admitted_calls(store, &rates, 100).await), 250);
    assert_eq!(replicas[0].admit_call(&[derive_key(2)], &rates).await.unwrap(), None, "another key has its own count");
}

async fn refused_call_counts_against_no_rate([store, _]: Replicas) {
    assert_eq!(count_admitted_calls(&store, &[parse_rate("5/day"), parse_rate("2/hour")], 10).await, 2);
    assert_eq!(count_admitted_calls(&store, &[parse_rate("5/day")], 10).await, 3);
    let wait = store.admit_call(&[derive_key(1)], &[parse_rate("2/hour"), parse_rate("5/day")]).await.unwrap().unwrap();
    assert!(wait > 23 * HOUR && wait <= 24 * HOUR, "expected the longest retry time: {wait:?}");
}

async fn short_and_long_windows_count_a_call_together_or_not_at_all([store, _]: Replicas) {
    assert_eq!(count_admitted_calls(&store, &[parse_rate("2/minute"), parse_rate("5/day")], 10).await, 2);
    assert_eq!(count_admitted_calls(&store, &[parse_rate("9/minute"), parse_rate("5/day")], 10).await, 3);
    assert_eq!(count_admitted_calls(&store, &[parse_rate("9/minute")], 10).await, 4);
    let wait =
        store.admit_call(&[derive_key(1)], &[parse_rate("2/minute"), parse_rate("5/day")]).await.unwrap().unwrap();
    assert!(wait > 23 * HOUR, "{wait:?}");
}

async fn call_refused_under_one_secret_counts_under_none([store, _]: Replicas) {
    let is_admitted = async |keys: &[Key]| store.admit_call(keys, &[parse_rate("2/day")]).await.unwrap().is_none();
    let (mut first_pair, mut second_pair) = ([derive_key(1), derive_key(2)], [derive_key(3), derive_key(4)]);
    first_pair.sort();
    second_pair.sort_by(|left, right| right.cmp(left));
    for [full, other] in [first_pair, second_pair] {
        assert!(is_admitted(&[full, other]).await && is_admitted(&[full]).await);
        assert!(!is_admitted(&[other, full]).await);
        assert!(is_admitted(&[other]).await && !is_admitted(&[other]).await);
    }
}

async fn call_is_admitted_after_retry_after_and_not_within_the_window([store, _]: Replicas) {
    let rates = [Rate { max_calls: 1, window: Duration::from_millis(300) }];
    let started = Instant::now();
    assert_eq!(count_admitted_calls(&store, &rates, 1).await, 1);
    if let Some(wait) = store.admit_call(&[derive_key(1)], &rates).await.unwrap() {
        tokio::time::sleep(wait + Duration::from_millis(1)).await;
        assert_eq!(count_admitted_calls(&store, &rates, 1).await, 1);
    }
    assert!(started.elapsed() >= rates[0].window);
}

async fn changed_rates_keep_the_count_of_their_window([old, new]: Replicas) {
    assert_eq!(count_admitted_calls(&old, &[parse_rate("3/hour")], 10).await, 3);
    assert_eq!(count_admitted_calls(&new, &[parse_rate("2/hour")], 10).await, 0);
    assert_eq!(
        count_admitted_calls(&new, &[parse_rate("9/hour"), parse_rate("5/hour"), parse_rate("5/hour")], 10).await,
        2
    );
    assert_eq!(count_admitted_calls(&new, &[parse_rate("4/day")], 10).await, 4);
    assert_eq!(count_admitted_calls(&old, &[parse_rate("6/hour")], 10).await, 1);
    assert_eq!(count_admitted_calls(&new, &[], 10).await, 10);
}

async fn swap_compares_first_and_is_idempotent([one, other]: Replicas) {
    for durability in [Durable, Volatile] {
        let swap = async |expected: Option<&[u8]>, new: Option<&[u8]>| {
            let swapped = one
                .compare_and_swap(&derive_key(1), durability, expected, new.map(|value| (value, HOUR)))
                .await
                .unwrap();
            (swapped, other.get(&derive_key(1), durability).await.unwrap())
        };
        assert_eq!(swap(Some(b""), Some(b"a")).await, (false, None), "absent is not empty");
        assert_eq!(swap(None, Some(b"a\0\xff")).await, (true, Some(b"a\0\xff".into())));
        assert_eq!(swap(None, Some(b"a\0\xff")).await, (true, Some(b"a\0\xff".into())));
        assert_eq!(swap(None, Some(b"b")).await, (false, Some(b"a\0\xff".into())));
        assert_eq!(swap(Some(b"b"), None).await, (false, Some(b"a\0\xff".into())));
        assert_eq!(swap(Some(b"a\0\xff"), Some(b"")).await, (true, Some(vec![])));
        assert_eq!(swap(None, None).await, (false, Some(vec![])), "empty is not absent");
        assert_eq!(swap(Some(b""), None).await, (true, None));
        assert_eq!(swap(Some(b""), None).await, (true, None));
    }
}

async fn exactly_one_concurrent_claim_succeeds(replicas: Replicas) {
    for durability in [Durable, Volatile] {
        let wins = run_on_workers(&replicas, async |store, worker| {
            let try_claim = async |number| {
                store.compare_and_swap(&derive_key(number), durability, None, Some((&[worker], HOUR))).await
            };
            join_all((0..50).map(try_claim)).await.into_iter().filter(|won| *won.as_ref().unwrap()).count()
        });
        assert_eq!(wins, 50);
    }
}

async fn values_expire_unless_renewed([store, _]: Replicas) {
    let (value, short_ttl) = (b"value".as_slice(), Duration::from_millis(200));
    for durability in [Durable, Volatile] {
        assert!(store.compare_and_swap(&derive_key(1), durability, None, Some((value, short_ttl))).await.unwrap());
        assert!(store.compare_and_swap(&derive_key(1), durability, None, Some((value, Duration::MAX))).await.unwrap());
        assert!(store.compare_and_swap(&derive_key(2), durability, None, Some((value, short_ttl))).await.unwrap());
        wait_until("the value expires", async || store.get(&derive_key(2), durability).await.unwrap().is_none()).await;
        assert!(store.compare_and_swap(&derive_key(2), durability, None, Some((b"next", HOUR))).await.unwrap());
        store.run_maintenance();
        assert_eq!(store.get(&derive_key(1), durability).await.unwrap().unwrap(), value);
        assert_eq!(store.get(&derive_key(2), durability).await.unwrap().unwrap(), b"next");
    }
    store.insert_volatile(&derive_key(1), value, Duration::ZERO).await.unwrap();
    wait_until("the value expires", async || store.get(&derive_key(1), Volatile).await.unwrap().is_none()).await;
}

async fn counters_and_the_two_kinds_of_value_do_not_share_keys([store, _]: Replicas) {
    store.open_database().await.unwrap();
    store.check_health().await.unwrap();
    store.insert_volatile(&derive_key(1), b"first", HOUR).await.unwrap();
    store.insert_volatile(&derive_key(1), b"volatile", HOUR).await.unwrap();
    assert!(store.compare_and_swap(&derive_key(1), Durable, None, Some((b"durable", HOUR))).await.unwrap());
    assert_eq!(count_admitted_calls(&store, &[parse_rate("1/hour")], 2).await, 1);
    assert_eq!(store.get(&derive_key(1), Volatile).await.unwrap().unwrap(), b"volatile");
    assert_eq!(store.get(&derive_key(1), Durable).await.unwrap().unwrap(), b"durable");
}

async fn values_of_32_mib_round_trip([one, other]: Replicas) {
    let value = derive_key(7).repeat(1 << 20);
    assert!(one.compare_and_swap(&derive_key(1), Durable, None, Some((&value, HOUR))).await.unwrap());
    assert!(other.get(&derive_key(1), Durable).await.unwrap().unwrap() == value);
    one.insert_volatile(&derive_key(1), &value, HOUR).await.unwrap();
    assert!(other.get(&derive_key(1), Volatile).await.unwrap().unwrap() == value);
}

#[test]
fn future_of_admit_is_small_and_send() {
    fn size(future: impl Future + Send) -> usize {
        size_of_val(&future)
    }
    assert!(size(Store::from_state_dir("unused".into()).admit_call(&[derive_key(1)], &[])) <= 64);
}
