//! Helpers that the store's tests share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use callward::net::ClientTls;
use callward::store::Durability::Durable;
use callward::store::{Key, RedisSettings, Store, StoreError, Topology};
use callward::types::Rate;
use url::Url;

use crate::servers::{Redis, SentinelGroup};

pub const HOUR: Duration = Duration::from_secs(3600);
/// Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub fn derive_key(number: u32) -> Key {
    callward::crypto::sha256(&number.to_le_bytes())
}

pub fn parse_rate(text: &str) -> Rate {
    text.parse().unwrap()
}

pub fn parse_urls(texts: &[impl AsRef<str>]) -> Vec<Url> {
    texts.iter().map(|text| text.as_ref().parse().unwrap()).collect()
}

pub fn build_settings(topology: Topology) -> RedisSettings {
    RedisSettings { topology, tls: ClientTls::default(), username: None, password: None, unsafe_volatile: false }
}

pub fn build_single_settings(url: &str) -> RedisSettings {
    build_settings(Topology::Single(url.parse().unwrap()))
}

pub fn create_redis_store(redis: &Redis) -> Store {
    Store::from_redis_settings(&build_single_settings(&redis.url())).unwrap()
}

pub fn build_sentinel_settings(sentinels: &[impl AsRef<str>]) -> RedisSettings {
    build_settings(Topology::Sentinel { urls: parse_urls(sentinels), master: SentinelGroup::MASTER.into() })
}

/// Returns true if a call under key `number` is admitted by the limit `1/hour`.
pub async fn admit_hourly_call(store: &Store, number: u32) -> Result<bool, StoreError> {
    store.admit_call(&[derive_key(number)], &[parse_rate("1/hour")]).await.map(|retry_after| retry_after.is_none())
}

/// Writes `owner` as the durable value of key `number`. Returns false if the key has another owner.
pub async fn claim_key(store: &Store, number: u32, owner: &str) -> Result<bool, StoreError> {
    store.compare_and_swap(&derive_key(number), Durable, None, Some((owner.as_bytes(), HOUR))).await
}

/// Waits until `store` is available, and asserts that it admits one call under a new key and refuses the next.
pub async fn assert_limiting_resumes(store: &Store) {
    let results = retry_until_ok(async || {
        let number = rand::random();
        Ok((admit_hourly_call(store, number).await?, admit_hourly_call(store, number).await?))
    });
    assert_eq!(results.await, (true, false));
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < TEST_TIMEOUT, "timed out waiting until {description}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Repeats `operation` until it succeeds, and returns its value.
pub async fn retry_until_ok<T>(mut operation: impl AsyncFnMut() -> Result<T, StoreError>) -> T {
    let started = Instant::now();
    loop {
        match operation().await {
            Ok(value) => return value,
            Err(error) => assert!(started.elapsed() < TEST_TIMEOUT, "the store still fails: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Runs `work` on four threads, each with its own runtime like a worker, and returns the sum of the results.
pub fn run_on_workers(replicas: &[Arc<Store>], work: impl AsyncFn(&Store, u8) -> usize + Sync) -> usize {
    std::thread::scope(|scope| {
        let work = &work;
        let start = |(worker, store): (u8, &Arc<Store>)| {
            let store = Arc::clone(store);
            scope.spawn(move || {
                tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build()
                    .unwrap()
                    .block_on(work(&store, worker))
            })
        };
        let threads: Vec<_> = (0..4).zip(replicas.iter().cycle()).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// Returns the ACL line in `docs/store.md` that contains `marker`. Its password is `PASSWORD`.
pub fn read_documented_acl(marker: &str) -> String {
    let mut lines = include_str!("../../docs/store.md").lines();
    lines.find(|line| line.starts_with("user callward ") && line.contains(marker)).unwrap().to_owned()
}

pub fn with_acl_user(settings: RedisSettings) -> RedisSettings {
    RedisSettings { username: Some("callward".into()), password: Some("PASSWORD".into()), ..settings }
}
