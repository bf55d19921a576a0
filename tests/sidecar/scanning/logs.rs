//! What the audit log and the process log keep of arguments and of a child's standard error.

use crate::harness::*;

/// Calls a tool once with each of `calls`, and returns the `arguments` of each audit record.
async fn record_arguments(calls: &[Value]) -> Vec<Value> {
    let mock = Mock::start_with_call_script(|request| reply_with_result(request, build_text_result("done"))).await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let mut recorded = Vec::new();
    for arguments in calls {
        let response = client.call_tool("echo", arguments.clone()).await;
        assert_eq!(response.outcome(), "allowed");
        recorded.push(sidecar.get_record(response.request_id())["arguments"].clone());
    }
    recorded
}

#[tokio::test]
async fn the_whole_of_a_secret_is_hidden_in_the_audit_log() {
    let values = [
        json!({"Key": "password", "Value": "quince"}),
        json!(["--password", "quince"]),
        json!([["Authorization", "Basic quince"]]),
        json!(json!({"Key": "password", "Value": "quince"}).to_string()),
        json!("password: two quince"),
        json!("CREATE USER li WITH PASSWORD 'quince'"),
        json!("postgres://u:a/quince@db"),
        json!("cvv 123"),
    ];
    for arguments in record_arguments(&values.map(|value| json!({"input": value}))).await {
        let line = arguments.to_string();
        assert!(line.contains('*') && !line.contains("quince") && !line.contains("123"), "{line}");
    }
}

#[tokio::test]
async fn a_short_argument_after_a_long_one_is_recorded() {
    let recorded = record_arguments(&[json!({"content": "text ".repeat(2000), "path": "notes.txt"})]).await;
    assert_eq!(recorded[0]["path"], "notes.txt");
    assert!(recorded[0]["content"].as_str().unwrap().ends_with("…[cut]"));
}

#[tokio::test]
async fn an_iban_argument_has_the_documented_mask() {
    let recorded = record_arguments(&[json!({"to": "DE89370400440532013000"})]).await;
    let parts: Vec<_> = recorded[0]["to"].as_str().unwrap().split(" #").collect();
    assert_eq!((parts[0], parts.len()), ("DE89**************3000", 2), "{parts:?}");
}

#[tokio::test]
async fn standard_error_is_still_logged_after_a_pem_header() {
    let [begin, end] = ["BEGIN", "END"].map(|word| format!("-----{word} {} KEY-----", "PRIVATE"));
    let body = "QZx/".repeat(16);
    let lines = [&format!("expected {begin}"), "retrying", &begin, &body, "QZx=", &end, "finished"];
    let command = [&["sh", "-c", r#"printf '%s\n' "$@" >&2"#, "sh"], &lines[..]].concat();
    let upstream = json!({"kind": "stdio", "command": command, "process": "shared"});
    let sidecar = Setup::new("", OPEN_POLICY).with_config("servers.bank.upstream", upstream).start().await;
    sidecar.create_client("user-1", "").call_tool("echo", json!({})).await;
    sidecar.wait_for_log("stderr: finished").await;
    let log = sidecar.log();
    assert!(log.contains("stderr: retrying") && !log.contains("QZx"), "{log}");
}
