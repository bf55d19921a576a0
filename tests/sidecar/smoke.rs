//! Smoke tests of the demo and of one allowed call.

use crate::harness::*;

#[tokio::test]
async fn demo_shows_each_control_and_prints_no_sensitive_value() {
    let demo = run_binary(&["demo"]).await;
    assert_eq!(demo.code, 0, "{}{}", demo.stdout, demo.stderr);
    for outcome in [
        "allowed",
        "unauthenticated",
        "insufficient_scope",
        "rate_limit_exceeded",
        "masked",
        "output_sanitization_failed",
    ] {
        assert!(demo.stdout.contains(&format!("\"{outcome}\"")), "{outcome} is not shown");
    }
    assert!(demo.stdout.contains("138****8000") && !demo.stdout.contains(MOBILE) && !demo.stdout.contains(RESIDENT_ID));
    assert!(!demo.stdout.contains('\u{1b}'), "colour goes to a terminal only");
}

#[tokio::test]
async fn allowed_call_is_forwarded_and_recorded_over_http1_and_http2() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    for client in [client.clone(), client.with_http2()] {
        let reply = client.call_tool("echo", json!({"city": "Harbin"})).await;
        assert_eq!(reply.content(), r#"{"city":"Harbin"}"#);
        let record = sidecar.get_record(reply.request_id());
        assert_eq!(
            (&record["decision"], &record["user"], &record["client"]),
            (&json!("allowed"), &json!("user-1"), &json!("agent.test"))
        );
    }
    assert_eq!(mock.calls().len(), 2);
}
