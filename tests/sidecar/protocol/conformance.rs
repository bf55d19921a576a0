//! The official conformance suite gives the same counts with and without callward.

use crate::harness::*;

const POLICY: &str = "
client_features: [elicitation, sampling, roots]
defaults: {rate_limit: none, output: {binary: allow}}
tools: {'*': {anyone: true}}
resources: {'*': {anyone: true}}
prompts: {'*': {anyone: true}}";

async fn run_suite(url: &str, revision: &str) -> Value {
    serde_json::from_str(&Peer::run("node", "conformance_run.mjs", &[url, revision], "").await).unwrap()
}

/// Runs the suite up to three times, until `is_expected` accepts the counts. Two checks have a 500 ms deadline, which a
/// busy machine can miss.
async fn run_suite_with_retries(url: &str, revision: &str, is_expected: impl Fn(&Value) -> bool) -> Value {
    for _ in 0..2 {
        let run = run_suite(url, revision).await;
        if is_expected(&run) {
            return run;
        }
    }
    run_suite(url, revision).await
}

#[tokio::test]
async fn conformance_counts_are_equal_with_and_without_callward() {
    let fixture = Peer::start("python", "conformance_server", &[]).await;
    let sidecar = Setup::new(&fixture.url(), POLICY)
        .with_config("servers.bank.allowed_origins", json!(["http://suite.test"]))
        .start()
        .await;
    let (url, token) = (sidecar.url(), sidecar.setup.issue_token("suite", ""));
    let [ca, cert, key] =
        ["ca.pem", "client.pem", "client.key"].map(|name| sidecar.setup.get_path(name).display().to_string());
    let arguments = [
        "--url",
        &url,
        "--ca",
        &ca,
        "--cert",
        &cert,
        "--key",
        &key,
        "--token",
        &token,
        "--origin",
        "http://suite.test",
    ];
    let bridge = Peer::start("node", "conformance_bridge.mjs", &arguments).await;
    let passes_all_scored = |run: &Value| run["totals"]["scored_scenarios_passed"] == run["totals"]["scored_scenarios"];
    for revision in ["2025-11-25", "2026-07-28"] {
        let direct = run_suite_with_retries(&fixture.url(), revision, passes_all_scored).await;
        assert!(passes_all_scored(&direct) && direct["totals"]["scored_scenarios"].as_u64() >= Some(30), "{direct:#}");
        let proxied =
            run_suite_with_retries(&bridge.url(), revision, |run| run["scenarios"] == direct["scenarios"]).await;
        for (scenario, expected) in direct["scenarios"].as_object().unwrap() {
            let problems: Vec<_> = proxied["problems"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|problem| problem["scenario"] == *scenario)
                .collect();
            assert_eq!(&proxied["scenarios"][scenario], expected, "{revision} {scenario}: {problems:#?}");
        }
        println!("{revision}: {}", proxied["totals"]);
    }
}
