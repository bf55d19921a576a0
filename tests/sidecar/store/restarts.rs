//! Long rate-limit windows on the embedded store.

use super::Phase::*;
use super::*;

const POLICY: &str = "tools: {echo: {anyone: true}, limited: {anyone: true, rate_limit: [100/minute, 2/day]}}";

#[tokio::test]
async fn hourly_and_daily_counts_survive_kill_9() {
    for policy in [POLICY.to_owned(), POLICY.replace("day", "hour")] {
        let mock = start_upstream().await;
        let setup = Setup::new(&mock.url, &policy);
        for expected in [ALLOWED, ALLOWED, LIMITED] {
            let mut sidecar = setup.clone().start().await;
            assert_eq!(get_outcome(&sidecar, "limited").await, expected);
            sidecar.kill();
        }
        assert_eq!(mock.calls().len(), 2);
    }
}

#[tokio::test]
async fn daily_count_survives_a_secret_rotation() {
    let mock = start_upstream().await;
    let setup = Setup::new(&mock.url, POLICY);
    for (phase, expected) in [(OldOnly, ALLOWED), (OldOnly, ALLOWED), (NewThenOld, LIMITED), (NewOnly, LIMITED)] {
        let sidecar = configure_phase(setup.clone(), phase).start().await;
        assert_eq!(get_outcome(&sidecar, "limited").await, expected, "{phase:?}");
    }
    assert_eq!(mock.calls().len(), 2);
}

#[tokio::test]
async fn long_window_needs_a_writable_state_dir_at_start_and_after_a_reload() {
    let mock = start_upstream().await;
    // A path below a regular file is unwritable even for root.
    let setup = Setup::new(&mock.url, OPEN_POLICY).with_config("state_dir", json!("ca.pem/state"));
    let sidecar = setup.clone().start().await;
    assert_eq!(get_outcome(&sidecar, "limited").await, ALLOWED);
    save_result(&sidecar, "needs no disk").await;

    sidecar.reload(|setup| setup.write("policy.yaml", POLICY)).await;
    let reply = sidecar.create_client("u", "").call_tool("limited", json!({})).await;
    assert_eq!((reply.outcome(), mock.calls().len()), ("store_unavailable", 2));
    assert!(sidecar.get_record(reply.request_id())["reason"].as_str().unwrap().contains("store.redb"));
    assert_eq!(get_outcome(&sidecar, "echo").await, ALLOWED);
    drop(sidecar);

    let output = run_binary(&["serve", "-c", &setup.save_config()]).await;
    assert_ne!(output.code, 0);
    for expected in ["`rate_limit: 2/day` of server `bank`", "writable `state_dir`", "`redis`"] {
        assert!(output.stderr.contains(expected), "{}", output.stderr);
    }
}
