//! The admin listener, and the log output of a reload.

use super::helpers::*;
use crate::harness::*;

#[tokio::test]
async fn admin_listener_counts_each_decision_and_has_the_metrics_in_the_manual() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "masked", "limited"]);
    let policy = "monitor: [schema]\ntools:
      echo: {anyone: true, input_schema: {maxProperties: 1}}
      masked: {anyone: true, output: {action: mask}}
      limited: {scopes: [write]}";
    let (sidecar, client) = start_sidecar(&mock, policy).await;
    for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/mcp", 404)] {
        assert_eq!(sidecar.fetch_admin(path).await.0, status, "{path}");
    }
    assert_eq!(
        client.with_path("/metrics").send_empty_request("GET").await.status,
        404,
        "callers do not get the metrics"
    );
    assert_eq!(client.call_tool("limited", json!({})).await.outcome(), "insufficient_scope");
    mock.assert_nothing_forwarded();
    client.call_tool("echo", json!({})).await;
    client.call_tool("echo", json!({"a": 1, "b": 2})).await;
    client.call_tool("masked", json!({"mobile": MOBILE})).await;
    let withheld = client.call_tool("echo", json!({"card": CARD})).await;
    sidecar.wait_for_log(withheld.request_id()).await;
    assert!(sidecar.log().lines().any(|line| line.contains("WARN") && line.contains(withheld.request_id())));

    for (parts, count) in [
        (&["requests_total", r#"rule="echo",decision="allowed""#], 2.0),
        (&["requests_total", r#"rule="masked",decision="masked""#], 1.0),
        (&["requests_total", r#"decision="blocked",error_type="insufficient_scope""#], 1.0),
        (&["requests_total", r#"decision="blocked",error_type="output_sanitization_failed""#], 1.0),
        (&["would_block_total", "schema_validation_failed"], 1.0),
        (&["findings_total", "payment_card"], 1.0),
        (&["findings_total", "cn_mobile"], 1.0),
        (&["request_duration_seconds_count", r#"server="bank""#], 5.0),
        // Four rate limits, and the readiness probe.
        (&["store_duration_seconds_count", ""], 5.0),
        (&["audit_writable", ""], 1.0),
    ] {
        assert_eq!(sidecar.sum_metric(parts).await, count, "{parts:?}");
    }
    let days_left = (sidecar.sum_metric(&["certificate_expiry"]).await - get_unix_time() as f64) / 86_400.0;
    assert_eq!(days_left.round(), 90.0);

    let (manual, (_, metrics)) = (read_repository_file("docs/operating.md"), sidecar.fetch_admin("/metrics").await);
    let table = manual.split_once("| metric |").unwrap().1.split_once("\n\n").unwrap().0;
    let mut documented: Vec<_> = table
        .lines()
        .filter_map(|row| row.split('|').nth(1))
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .collect();
    let mut exported: Vec<_> =
        (metrics.lines().filter_map(|line| line.strip_prefix("# TYPE callward_")?.split_once(' ')))
            .map(|(name, kind)| format!("{name}{}", if kind == "counter" { "_total" } else { "" }))
            .collect();
    documented.sort();
    exported.sort();
    assert_eq!(documented, exported);
}

#[tokio::test]
async fn documented_restart_keys_are_logged_and_not_applied() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    sidecar.setup.write("other.key", hex::encode(rand::random::<[u8; 32]>()));
    let changes = json!({
        "listen": "127.0.0.1:1", "secret_file": "other.key", "previous_secret_files": ["secret.key"],
        "audit": {"path": "other.jsonl"}, "redis": {"url": mock.url.replace("http", "redis").replace("mcp", "0")},
        "state_dir": "other", "tracing": {"otlp_endpoint": mock.url}, "admin": null, "workers": 1,
        "limits": {"request_bytes": 1},
    });
    let mut changed = sidecar.setup.clone();
    let manual = read_repository_file("docs/configuration.md");
    let mut marked: Vec<_> =
        manual.lines().filter(|row| row.ends_with("*Restart* |")).filter_map(|row| row.split('`').nth(1)).collect();
    for key in &marked {
        changed = changed.with_config(key, changes[key].clone());
    }
    sidecar.reload(|_| drop(changed.save_config())).await;
    let log = sidecar.log();
    let named = log.split_once("a restart is needed for the change to: ").unwrap().1.lines().next().unwrap();
    let mut named: Vec<_> = named.split(", ").collect();
    named.sort();
    marked.sort();
    assert_eq!((named, marked.len()), (marked.clone(), changes.as_object().unwrap().len()));
    assert_eq!(sidecar.get_record(client.call_tool("echo", json!({})).await.request_id())["decision"], "allowed");
    assert_eq!(sidecar.fetch_admin("/readyz").await.0, 200);
}

#[tokio::test]
async fn commenting_out_the_last_rule_removes_it() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, "tools:\n  echo: {anyone: true}").await;
    sidecar.reload(|setup| setup.write("policy.yaml", "tools:\n  # echo: {anyone: true}")).await;
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "tool_not_found");
    mock.assert_nothing_forwarded();
}
