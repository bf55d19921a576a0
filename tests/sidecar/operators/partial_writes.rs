//! A file that is still being written is not loaded.

use std::fs::File;
use std::io::Write;

use callward::dev::TokenSigner;
use rustix::process::Signal;

use crate::harness::*;

/// Valid by itself, and then it lets anyone with the scope transfer.
const FIRST_HALF: &str = "tools:\n  echo: {anyone: true}\n  transfer:\n    rate_limit: none\n    scopes: [read]\n";
const SECOND_HALF: &str = "    roles: [treasurer]\n";
const INITIAL_POLICY: &str = "tools: {echo: {anyone: true}}";
const WRITER_WARNING: &str = "is open for writing";

/// Calls `transfer` for long enough that several polls have seen the partial file.
async fn assert_transfer_stays_refused(client: &Client) {
    for _ in 0..15 {
        assert_ne!(client.call_tool("transfer", json!({})).await.outcome(), "allowed");
        sleep_ms(200).await;
    }
}

#[tokio::test]
async fn policy_waits_for_its_writer_even_on_sighup() {
    for is_recreated in [false, true] {
        let mock = Mock::start_default().await.with_tool_names(&["echo", "transfer"]);
        let (sidecar, client) = start_sidecar(&mock, INITIAL_POLICY).await;
        let path = sidecar.setup.get_path("policy.yaml");
        if is_recreated {
            std::fs::remove_file(&path).unwrap();
        }
        let mut writer = File::create(&path).unwrap();
        writer.write_all(FIRST_HALF.as_bytes()).unwrap();
        assert_transfer_stays_refused(&client).await;
        sidecar.wait_for_log(WRITER_WARNING).await;
        sidecar.send_signal(Signal::HUP);
        assert_transfer_stays_refused(&client).await;

        writer.write_all(SECOND_HALF.as_bytes()).unwrap();
        drop(writer);
        wait_until("the whole policy", async || client.call_tool("transfer", json!({})).await.outcome() == "forbidden")
            .await;
        assert!(
            mock.calls().is_empty() && !sidecar.audit_records().iter().any(|record| record["event"] == "reload_failed")
        );
    }
}

#[tokio::test]
async fn policy_that_is_closed_between_appends_waits_until_it_is_stable() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "transfer"]);
    let (sidecar, client) = start_sidecar(&mock, INITIAL_POLICY).await;
    let path = sidecar.setup.get_path("policy.yaml");
    let append = move || {
        std::fs::write(&path, FIRST_HALF).unwrap();
        for line in ["    # a comment\n"; 60].into_iter().chain([SECOND_HALF]) {
            std::thread::sleep(std::time::Duration::from_millis(50));
            File::options().append(true).open(&path).unwrap().write_all(line.as_bytes()).unwrap();
        }
    };
    let writer = tokio::task::spawn_blocking(append);
    assert_transfer_stays_refused(&client).await;
    writer.await.unwrap();
    wait_until("the whole policy", async || client.call_tool("transfer", json!({})).await.outcome() == "forbidden")
        .await;
    assert!(mock.calls().is_empty());
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn start_up_waits_for_a_writer_that_opened_the_policy_earlier() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "transfer"]);
    let setup = Setup::new(&mock.url, INITIAL_POLICY);
    let mut writer = File::create(setup.get_path("policy.yaml")).unwrap();
    writer.write_all(FIRST_HALF.as_bytes()).unwrap();
    let mut starting = std::pin::pin!(setup.clone().start());
    let has_reported_writer = async || {
        let names = std::fs::read_dir(setup.directory()).unwrap().map(|entry| entry.unwrap().file_name());
        names.into_iter().any(|name| setup.read(name.to_str().unwrap()).contains(WRITER_WARNING))
    };
    tokio::select! {
        _ = &mut starting => panic!("it started with half of the policy"),
        () = wait_until("the message about the writer", has_reported_writer) => {}
    }
    writer.write_all(SECOND_HALF.as_bytes()).unwrap();
    drop(writer);
    assert_eq!(starting.await.create_client("u", "read").call_tool("transfer", json!({})).await.outcome(), "forbidden");
    assert!(mock.calls().is_empty());
}

#[tokio::test]
async fn ca_bundle_a_key_set_and_a_credential_wait_for_their_writers() {
    let mock = Mock::start_default().await;
    let setup = Setup::new(&mock.url, "tools: {echo: {anyone: true, rate_limit: none}}")
        .with_config("servers.bank.upstream.headers", json!({"X-Api-Key": {"file": "token"}}));
    setup.write("token", "first-credential");
    let sidecar = setup.start().await;
    let (setup, client) = (&sidecar.setup, sidecar.create_client("u", ""));
    let other_keys = json!({"keys": [TokenSigner::generate().unwrap().jwk()]}).to_string();
    let other_ca = callward::dev::CertificateAuthority::new("other CA").unwrap().pem();
    let mut writers = Vec::new();
    for (name, partial_content) in [("ca.pem", other_ca.as_str()), ("jwks.json", &other_keys), ("token", "second-cre")]
    {
        let mut writer = File::create(setup.get_path(name)).unwrap();
        writer.write_all(partial_content.as_bytes()).unwrap();
        writers.push(writer);
    }
    for _ in 0..15 {
        assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
        sleep_ms(200).await;
    }
    assert!(mock.calls().iter().all(|call| call.get_header("x-api-key") == "first-credential"));

    writers.pop().unwrap().write_all(b"dential").unwrap();
    wait_until("the whole credential", async || {
        client.call_tool("echo", json!({})).await;
        mock.calls().last().unwrap().get_header("x-api-key") == "second-credential"
    })
    .await;
}
