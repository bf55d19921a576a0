//! Data that version 0.1.0 wrote, from `tests/fixtures/store-0.1.0/`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use callward::store::Key;
use redb::{Database, ReadableTable, TableDefinition};

use super::*;
use crate::harness::redis::Redis;

const SECRET: &str = "not a secret: it only opens the test fixtures";
const POLICY: &str = "tools: {echo: {anyone: true, rate_limit: none}, limited: {anyone: true, rate_limit: 2/day}}";

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-0.1.0").join(name)
}

fn configure_sidecar(mock: &Mock, redis: Option<&Redis>) -> Setup {
    let setup = Setup::new(&mock.url, POLICY);
    setup.write("secret.key", SECRET);
    setup.with_config("redis", redis.map_or(Value::Null, |redis| json!({"url": redis.url()})))
}

/// Restores every key. Each slice of a counter gets a whole window to live, and keeps its count.
fn restore_redis(redis: &Redis) {
    const RENEW_SLICES: &str = "local slices = cmsgpack.unpack(redis.call('GET', KEYS[1]))
        for i = 1, #slices, 3 do slices[i + 1] = redis.call('TIME')[1] * 1e6 + slices[i] end
        redis.call('SET', KEYS[1], cmsgpack.pack(slices))";
    let values: BTreeMap<String, String> =
        serde_json::from_slice(&std::fs::read(get_fixture_path("redis.json")).unwrap()).unwrap();
    let mut connection = redis.connect().unwrap();
    for (key, value) in values {
        ::redis::cmd("SET").arg(&key).arg(hex::decode(value).unwrap()).exec(&mut connection).unwrap();
        if key.starts_with("callward:1:rate:") {
            redis.run_command(&["EVAL", RENEW_SLICES, "1", &key]);
        }
    }
}

/// Copies the file to `setup`, and sets each record's expiry to an hour from now.
fn restore_database(setup: &Setup) {
    setup.write("state/store.redb", std::fs::read(get_fixture_path("store.redb")).unwrap());
    let database = Database::open(setup.get_path("state/store.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    let mut records = transaction.open_table(TableDefinition::<Key, (u64, &[u8])>::new("records")).unwrap();
    let mut by_expiry = transaction.open_table(TableDefinition::<(u64, Key), ()>::new("by_expiry")).unwrap();
    let expiry = (get_unix_time() + 3600) * 1000;
    let index: Vec<_> = by_expiry.iter().unwrap().map(|entry| entry.unwrap().0.value()).collect();
    for (old_expiry, key) in index {
        let value = records.get(key).unwrap().unwrap().value().1.to_vec();
        records.insert(key, (expiry, value.as_slice())).unwrap();
        by_expiry.remove((old_expiry, key)).unwrap();
        by_expiry.insert((expiry, key), ()).unwrap();
    }
    drop((records, by_expiry));
    transaction.commit().unwrap();
}

async fn assert_records_are_honoured(sidecar: &Sidecar) {
    assert_eq!(call_with_key(sidecar, "settled").await.json["result"]["structuredContent"], json!({"key": "settled"}));
    assert_eq!(call_with_key(sidecar, "unknown").await.outcome(), "outcome_unknown");
    let conflict =
        sidecar.create_client("u", "").with_header("idempotency-key", "settled").call_tool("echo", json!({})).await;
    assert_eq!(conflict.outcome(), "idempotency_conflict");
}

#[tokio::test]
async fn released_records_counters_and_saved_results_in_redis_are_honoured() {
    for phase in [Phase::OldOnly, Phase::NewThenOld] {
        let (mock, redis) = (start_upstream().await, Redis::start());
        restore_redis(&redis);
        let sidecar = configure_phase(configure_sidecar(&mock, Some(&redis)), phase).start().await;
        assert_records_are_honoured(&sidecar).await;
        assert_eq!((get_outcome(&sidecar, "limited").await.as_str(), mock.calls().len()), (LIMITED, 0));
        assert_eq!(load_result(&sidecar).await, "from 0.1.0");
    }
}

#[tokio::test]
async fn released_records_in_the_database_file_are_honoured_also_after_it_is_written_to() {
    let mock = start_upstream().await;
    let setup = configure_sidecar(&mock, None);
    restore_database(&setup);
    for phase in [Phase::OldOnly, Phase::NewThenOld] {
        let sidecar = configure_phase(setup.clone(), phase).start().await;
        assert_records_are_honoured(&sidecar).await;
        assert_eq!(get_outcome(&sidecar, "limited").await, ALLOWED);
    }
    assert!(mock.calls().iter().all(|request| request.tool() == "limited"));
}
