//! Trace export to a real Jaeger instance.

use callward::net::HttpClient;

use crate::harness::*;

/// Returns the traces from Jaeger's query API at `path`.
async fn query_traces(port: u16, path: &str) -> Vec<Value> {
    let url = url::Url::parse(&format!("http://127.0.0.1:{port}/api/traces{path}")).unwrap();
    let client = HttpClient::new(url.into()).unwrap();
    let reply = client.fetch(client.build_request(http::Method::GET, "".into()), 1 << 24, TEST_TIMEOUT).await.unwrap();
    serde_json::from_slice::<Value>(reply.body()).unwrap()["data"].as_array().cloned().unwrap_or_default()
}

fn find_span<'a>(trace: &'a Value, service: &str, name: &str) -> Option<&'a Value> {
    trace["spans"].as_array()?.iter().find(|span| {
        span["operationName"] == name
            && trace["processes"][span["processID"].as_str().unwrap()]["serviceName"] == service
    })
}

#[tokio::test]
async fn blocked_call_is_searchable_by_request_id_and_decision_and_has_upstream_span() {
    let mut jaeger = Peer::start("python", "jaeger.py", &[]).await;
    let query = jaeger.next_port().await;
    let bank =
        Peer::start_with_env("python", "bank.py", &[], &[("OTEL_EXPORTER_OTLP_ENDPOINT", &jaeger.base_url())]).await;
    let sidecar = Setup::new(&bank.url(), OPEN_POLICY)
        .with_config("tracing.otlp_endpoint", json!(jaeger.base_url()))
        .start()
        .await;
    let client = sidecar.create_client("user-1", "");
    let allowed = client.send(to_stateless(build_call("get_stock_price", json!({"symbol": "ACME"})))).await;
    let blocked = client.send(to_stateless(build_call("get_customer", json!({"customer_id": "C-1"})))).await;
    assert_eq!([allowed.outcome(), blocked.outcome()], ["allowed", "output_sanitization_failed"]);

    let (id, name) = (blocked.refusal()["request_id"].as_str().unwrap(), "tools/call get_customer");
    let spans = [("callward", name), ("callward", "upstream"), ("bank", name)];
    let trace = wait_for_value("both services' spans in Jaeger", async || {
        let is_complete = |trace: &Value| spans.iter().all(|(service, name)| find_span(trace, service, name).is_some());
        query_traces(query, &format!("/{id}")).await.pop().filter(is_complete)
    })
    .await;
    let [server_span, upstream, tool_span] = spans.map(|(service, name)| find_span(&trace, service, name).unwrap());
    assert_eq!(upstream["references"][0]["spanID"], server_span["spanID"]);
    assert_eq!(tool_span["references"][0]["spanID"], upstream["spanID"]);
    assert!([CARD, MOBILE, RESIDENT_ID].iter().all(|value| !trace.to_string().contains(value)), "{trace}");

    wait_until("the allowed call in Jaeger", async || {
        !query_traces(query, &format!("/{}", allowed.request_id())).await.is_empty()
    })
    .await;
    for tags in [json!({"callward.decision": "blocked"}), json!({"request_id": id}), json!({"error": "true"})] {
        let found = query_traces(query, &format!("?service=callward&tags={tags}")).await;
        assert_eq!(Vec::from_iter(found.iter().map(|trace| &trace["traceID"])), [&trace["traceID"]], "{tags}");
    }
}
