//! Steps of the wall clock under the embedded store.

use super::*;

const POLICY: &str = "tools: {echo: {anyone: true}, limited: {anyone: true, rate_limit: 1/hour}}";
const TWO_HOURS: u64 = 7200;

/// Returns a setup whose wall clock follows [`set_clock_offset`].
fn configure_fake_clock(mock: &Mock) -> Setup {
    // `faketime` itself would run the binary as a child, which would outlive the test.
    let library = std::process::Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output();
    let library = String::from_utf8(library.expect("faketime is not installed").stdout).unwrap();
    let setup = Setup::new(&mock.url, POLICY);
    set_clock_offset(&setup, 0);
    let offset_path = setup.get_path("clock-offset");
    setup
        .with_env("LD_PRELOAD", library.trim())
        .with_env("FAKETIME_TIMESTAMP_FILE", offset_path.to_str().unwrap())
        .with_env("FAKETIME_NO_CACHE", "1")
        .with_env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
}

fn set_clock_offset(setup: &Setup, seconds: u64) {
    setup.write("clock-offset", format!("+{seconds}\n"));
}

/// Makes a keyed call and a limited call, with a token that is valid only at `clock_offset`. Returns the upstream's total
/// number of runs of each.
async fn call_both_tools(sidecar: &Sidecar, mock: &Mock, clock_offset: u64) -> (usize, usize) {
    let issue_time = get_unix_time() + clock_offset;
    let claims = json!({"iat": issue_time, "nbf": issue_time, "exp": issue_time + 600});
    let client = sidecar.create_client("u", "").with_token(&sidecar.setup.issue_token_with_claims("u", "", claims));
    assert_eq!(
        client.with_header("idempotency-key", "k").call_tool("echo", json!({"key": "k"})).await.outcome(),
        ALLOWED
    );
    assert!([ALLOWED, LIMITED].contains(&client.call_tool("limited", json!({})).await.outcome()));
    (count_runs(mock, "k"), mock.calls().iter().filter(|request| request.tool() == "limited").count())
}

#[tokio::test]
async fn step_forward_and_back_expires_nothing_even_with_a_restart_in_between() {
    let mock = start_upstream().await;
    let setup = configure_fake_clock(&mock);
    let mut sidecar = setup.clone().start().await;
    assert_eq!(call_both_tools(&sidecar, &mock, 0).await, (1, 1));
    for clock_offset in [TWO_HOURS, 0] {
        set_clock_offset(&setup, clock_offset);
        assert_eq!(call_both_tools(&sidecar, &mock, clock_offset).await, (1, 1));
        sidecar.kill();
        sidecar = setup.clone().start().await;
        assert_eq!(call_both_tools(&sidecar, &mock, clock_offset).await, (1, 1));
    }
}

#[tokio::test]
async fn start_with_the_clock_ahead_deletes_nothing() {
    let mock = start_upstream().await;
    let setup = configure_fake_clock(&mock);
    assert_eq!(call_both_tools(&setup.clone().start().await, &mock, 0).await, (1, 1));
    set_clock_offset(&setup, TWO_HOURS);
    // With required keys, the store is opened and cleaned up before the listener starts.
    setup.write("policy.yaml", POLICY.replace("{anyone: true}", "{anyone: true, idempotency: required}"));
    let sidecar = setup.clone().start().await;
    set_clock_offset(&setup, 0);
    assert_eq!(call_both_tools(&sidecar, &mock, 0).await, (1, 1));
}

#[tokio::test]
async fn records_and_counts_expire_during_downtime() {
    let mock = start_upstream().await;
    let setup = configure_fake_clock(&mock);
    assert_eq!(call_both_tools(&setup.clone().start().await, &mock, 0).await, (1, 1));
    set_clock_offset(&setup, TWO_HOURS);
    assert_eq!(call_both_tools(&setup.clone().start().await, &mock, TWO_HOURS).await, (2, 2));
}

#[tokio::test]
async fn call_counted_before_a_backward_step_expires_one_window_after_the_step() {
    let mock = start_upstream().await;
    let setup = configure_fake_clock(&mock);
    assert_eq!(call_both_tools(&setup.clone().start().await, &mock, 0).await, (1, 1));
    for (clock_offset, expected_count) in [(5 * TWO_HOURS, 2), (0, 2), (TWO_HOURS, 3)] {
        set_clock_offset(&setup, clock_offset);
        let (_, limited_count) = call_both_tools(&setup.clone().start().await, &mock, clock_offset).await;
        assert_eq!(limited_count, expected_count, "{clock_offset}");
    }
}
