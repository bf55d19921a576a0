//! A response passes the policy that is in force when it is delivered, also if it was stored or was in flight.

use super::configure_store;
use crate::harness::redis::Redis;
use crate::harness::*;

fn build_policy(action: &str) -> String {
    format!("tools: {{echo: {{anyone: true, output: {{action: {action}}}}}}}")
}

const OTHER_TOOL_POLICY: &str = "tools: {other: {anyone: true}}";

#[tokio::test]
async fn stored_outcome_is_filtered_by_the_current_output_policy() {
    for redis in [None, Some(Redis::start())] {
        let mock = Mock::start_with_call_script(|received| {
            reply_with_result(received, build_text_result(&format!("card {CARD}")))
        })
        .await;
        let sidecar = configure_store(Setup::new(&mock.url, &build_policy("allow")), redis.as_ref()).start().await;
        let client = sidecar.create_client("u", "").with_header("idempotency-key", "k");
        assert!(client.call_tool("echo", json!({})).await.content().contains(CARD));

        sidecar.reload(|setup| setup.write("policy.yaml", build_policy("block"))).await;
        for blocked in [client.call_tool("echo", json!({})).await, client.invoke_tool("echo", json!({})).await] {
            assert_eq!(
                (blocked.outcome(), &blocked.refusal()["executed"]),
                ("output_sanitization_failed", &json!("yes"))
            );
            assert!(!blocked.text.contains(CARD));
            assert_eq!(sidecar.get_record(blocked.request_id())["findings"][0]["kind"], "payment_card");
        }

        sidecar.reload(|setup| setup.write("policy.yaml", build_policy("mask"))).await;
        let masked = client.call_tool("echo", json!({})).await;
        assert_eq!(masked.content(), "card 411111******1111");
        assert_eq!(sidecar.get_record(masked.request_id())["decision"], "masked");
        assert_eq!(mock.calls().len(), 1);
    }
}

#[tokio::test]
async fn withheld_result_is_delivered_after_the_policy_allows_it() {
    let mock = Mock::start_with_call_script(|received| reply_with_result(received, build_text_result(CARD))).await;
    let sidecar = Setup::new(&mock.url, &build_policy("block")).start().await;
    let client = sidecar.create_client("u", "").with_header("idempotency-key", "k");
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "output_sanitization_failed");
    sidecar.reload(|setup| setup.write("policy.yaml", build_policy("allow"))).await;
    assert_eq!((client.call_tool("echo", json!({})).await.content(), mock.calls().len()), (CARD, 1));
}

#[tokio::test]
async fn rule_removal_ends_a_keyed_stream_and_its_outcome_is_still_stored() {
    let mock = Mock::start_with_call_script(|_| Mock::open_manual_stream()).await;
    let sidecar = Setup::new(&mock.url, &build_policy("block")).start().await;
    let client = sidecar.create_client("u", "").with_header("idempotency-key", "k");
    let mut events = client.open_stream(build_call("echo", json!({}))).await;
    let upstream = mock.wait_for_stream().await;
    sidecar.reload(|setup| setup.write("policy.yaml", OTHER_TOOL_POLICY)).await;

    let error = events.next_message().await.unwrap();
    assert_eq!(error["error"]["data"]["error_type"], "tool_not_found");
    assert_eq!(error["error"]["data"]["executed"], "unknown");
    assert_eq!(events.next_message().await, None);
    assert_eq!(sidecar.get_record(&events.request_id())["decision"], "blocked");

    assert!(!upstream.is_closed());
    upstream.finish(build_text_result("paid")).await;
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "tool_not_found");
    sidecar.reload(|setup| setup.write("policy.yaml", build_policy("block"))).await;
    assert_eq!((client.call_tool("echo", json!({})).await.content(), mock.calls().len()), ("paid", 1));
}

#[tokio::test]
async fn in_flight_json_response_is_filtered_by_the_reloaded_policy() {
    let cases = [
        (OTHER_TOOL_POLICY.to_owned(), "tool_not_found"),
        ("tools: {echo: {anyone: true, when: 'false', output: {action: allow}}}".to_owned(), "forbidden"),
        (build_policy("block"), "output_sanitization_failed"),
    ];
    for (policy, expected_error) in cases {
        // The mock sends the response headers immediately, and the body only after the reload.
        let mock = Mock::start_with_call_script(|_| {
            let mut response = Mock::open_manual_stream()?;
            response.headers_mut().insert("content-type", "application/json".parse().unwrap());
            Some(response)
        })
        .await;
        let (sidecar, client) = start_sidecar(&mock, &build_policy("allow")).await;
        let respond = async {
            let upstream = mock.wait_for_stream().await;
            sidecar.reload(|setup| setup.write("policy.yaml", &policy)).await;
            upstream.send_bytes(upstream.request.build_response(build_text_result(CARD)).to_string()).await;
        };
        let (reply, ()) = tokio::join!(client.call_tool("echo", json!({})), respond);
        assert_eq!((reply.outcome(), &reply.refusal()["executed"]), (expected_error, &json!("yes")));
        assert!(!reply.text.contains(CARD));
    }
}
