//! The embedded store's file and memory.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use callward::store::Durability::{Durable, Volatile};
use callward::store::{Key, Store};
use futures_util::future::join_all;
use redb::{Database, ReadableDatabase, ReadableTableMetadata, TableDefinition};

use crate::helpers::*;

// The tables of format 1 are repeated here, so that a change to them fails a test.
const FORMAT: TableDefinition<&str, u64> = TableDefinition::new("format");
const RECORDS: TableDefinition<Key, (u64, &[u8])> = TableDefinition::new("records");
const BY_EXPIRY: TableDefinition<(u64, Key), ()> = TableDefinition::new("by_expiry");

const WRITER_DIRECTORY: &str = "CALLWARD_TEST_WRITER_DIRECTORY";

fn write_file(directory: &Path, version: u64) {
    let database = Database::create(directory.join("store.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(FORMAT).unwrap().insert("version", version).unwrap();
    transaction.open_table(RECORDS).unwrap().insert(derive_key(1), (u64::MAX, b"record".as_slice())).unwrap();
    transaction.open_table(BY_EXPIRY).unwrap().insert((u64::MAX, derive_key(1)), ()).unwrap();
    transaction.commit().unwrap();
}

#[tokio::test]
async fn database_is_created_on_first_durable_use_with_private_permissions() {
    let directory = tempfile::tempdir().unwrap();
    let state = directory.path().join("state");
    let store = Store::from_state_dir(state.clone());
    assert_eq!(store.admit_call(&[derive_key(1)], &[parse_rate("1/minute")]).await.unwrap(), None);
    assert_eq!(store.admit_volatile_call(&[derive_key(2)], &[parse_rate("1/hour")]).await.unwrap(), None);
    store.insert_volatile(&derive_key(1), b"value", HOUR).await.unwrap();
    store.check_health().await.unwrap();
    store.run_maintenance();
    drop(store);
    assert!(!state.exists());

    assert!(claim_key(&Store::from_state_dir(state.clone()), 1, "owner").await.unwrap());
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&state), mode(&state.join("store.redb"))), (0o700, 0o600));
}

#[tokio::test]
async fn unusable_state_dir_fails_only_durable_operations_until_it_is_fixed() {
    let directory = tempfile::tempdir().unwrap();
    let regular_file = directory.path().join("regular_file");
    std::fs::write(&regular_file, "").unwrap();
    let store = Store::from_state_dir(regular_file.join("state"));
    let error = store.open_database().await.unwrap_err().to_string();
    assert!(error.contains("regular_file/state/store.redb: Not a directory"), "{error}");
    assert!(claim_key(&store, 1, "owner").await.is_err() && admit_hourly_call(&store, 1).await.is_err());
    assert_eq!(store.admit_call(&[derive_key(1)], &[parse_rate("1/minute")]).await.unwrap(), None);
    std::fs::remove_file(regular_file).unwrap();
    assert!(claim_key(&store, 1, "owner").await.unwrap());
}

#[tokio::test]
async fn format_1_opens_and_a_newer_or_foreign_file_is_rejected() {
    let [current, newer, foreign] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    write_file(current.path(), 1);
    assert_eq!(
        Store::from_state_dir(current.path().into()).get(&derive_key(1), Durable).await.unwrap().unwrap(),
        b"record"
    );

    write_file(newer.path(), 2);
    let store = Store::from_state_dir(newer.path().into());
    for _ in 0..2 {
        let has_expected_error = async || store.open_database().await.unwrap_err().to_string().contains("in format 2");
        wait_until("the version is refused", has_expected_error).await;
    }

    let (path, contents) = (foreign.path().join("store.redb"), "not a database".repeat(1000));
    std::fs::write(&path, &contents).unwrap();
    assert!(claim_key(&Store::from_state_dir(foreign.path().into()), 1, "owner").await.is_err());
    assert_eq!(std::fs::read_to_string(path).unwrap(), contents);
}

/// The test runs itself as a child process, which writes records until it is killed.
#[tokio::test]
async fn confirmed_records_survive_kill_9_and_the_file_is_locked_until_then() {
    if let Some(directory) = std::env::var_os(WRITER_DIRECTORY) {
        let store = &Store::from_state_dir(directory.into());
        let write = async |writer| {
            for number in (writer..100_000).step_by(8) {
                assert!(claim_key(store, number, "child").await.unwrap());
                println!("\nconfirmed {number}");
            }
        };
        join_all((0..8).map(write)).await;
        return;
    }

    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["confirmed_records_survive_kill_9", "--nocapture"]).env(WRITER_DIRECTORY, directory.path());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut reports = lines.filter_map(|line| line.strip_prefix("confirmed ")?.parse::<u32>().ok());
    let mut confirmed: Vec<_> = reports.by_ref().take(200).collect();

    let store = Store::from_state_dir(directory.path().into());
    let while_running = store.open_database().await;
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(while_running.unwrap_err().to_string().contains("locked by another process"));
    confirmed.extend(reports);
    assert!(confirmed.len() >= 200);
    store.open_database().await.unwrap();
    for number in confirmed {
        assert_eq!(store.get(&derive_key(number), Durable).await.unwrap().unwrap(), b"child");
    }
}

#[tokio::test]
async fn expired_records_are_removed_from_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::from_state_dir(directory.path().into());
    let write = async |number| {
        store.compare_and_swap(&derive_key(number), Durable, None, Some((b"brief", Duration::ZERO))).await.unwrap()
    };
    join_all((1..1500).map(write)).await;
    assert!(claim_key(&store, 0, "lasting").await.unwrap());
    tokio::time::sleep(Duration::from_millis(5)).await;
    store.run_maintenance();
    // A cleanup removes 1,000 records, and continues in the next transaction.
    for _ in 0..2 {
        assert!(store.get(&derive_key(0), Durable).await.unwrap().is_some());
    }
    drop(store);

    let database = Database::open(directory.path().join("store.redb")).unwrap();
    let transaction = database.begin_read().unwrap();
    assert_eq!(transaction.open_table(RECORDS).unwrap().len().unwrap(), 1);
    assert_eq!(transaction.open_table(BY_EXPIRY).unwrap().len().unwrap(), 1);
}

#[tokio::test]
async fn full_memory_rejects_large_values_evicts_nothing_and_is_freed_by_expiry() {
    let store = Store::from_state_dir("unused".into());
    let large = vec![1; 30 << 20];
    for number in 0..7 {
        store.insert_volatile(&derive_key(number), &large, HOUR).await.unwrap();
    }
    assert!(store.insert_volatile(&derive_key(7), &large, HOUR).await.unwrap_err().to_string().contains("full"));
    store.insert_volatile(&derive_key(7), &large[..large.len() - 8 * 192], HOUR).await.unwrap();
    assert!(store.insert_volatile(&derive_key(8), &large[..1000], HOUR).await.is_err());
    assert!(store.compare_and_swap(&derive_key(8), Volatile, None, Some((b"lease", HOUR))).await.unwrap());
    assert!(store.get(&derive_key(0), Volatile).await.unwrap().is_some());

    store.insert_volatile(&derive_key(0), &large[..20 << 20], Duration::ZERO).await.unwrap();
    wait_until("memory is freed", async || {
        store.insert_volatile(&derive_key(9), &large[..20 << 20], HOUR).await.is_ok()
    })
    .await;
}
