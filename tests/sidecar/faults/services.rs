//! A collector or an identity provider that is down or slow blocks no call, and is visible in the metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use callward::dev::TokenSigner;

use super::helpers::*;
use crate::harness::*;

/// The queue's capacity is ten traces, and an export never times out.
async fn start_with_tracing(mock: &Mock, collector_port: u16) -> (Sidecar, Client) {
    let setup = Setup::new(&mock.url, UNLIMITED_POLICY)
        .with_config("tracing", json!({"otlp_endpoint": format!("http://127.0.0.1:{collector_port}")}))
        .with_env("OTEL_BSP_MAX_QUEUE_SIZE", "50")
        .with_env("OTEL_EXPORTER_OTLP_TIMEOUT", &FOREVER_MS.to_string());
    let sidecar = setup.start().await;
    let client = sidecar.create_client("user-1", "read").with_keep_alive().await;
    (sidecar, client)
}

async fn overflow_span_queue(sidecar: &Sidecar, client: &Client) {
    for _ in 0..40 {
        assert_serves(client).await;
    }
    assert!(sidecar.sum_metric(&["callward_dropped_spans_total"]).await > 0.0);
    assert_eq!(sidecar.fetch_admin("/readyz").await.0, 200);
}

#[tokio::test]
async fn while_the_collector_is_down_allowed_calls_are_dropped_and_refused_ones_kept() {
    let (mock, port) = (Mock::start_default().await, find_free_port());
    let (sidecar, client) = start_with_tracing(&mock, port).await;
    assert_serves(&client).await;
    wait_until("a failed export", async || sidecar.sum_metric(&["callward_export_failures_total"]).await > 0.0).await;
    let refused = client.call_tool("no_such_tool", json!({})).await;
    overflow_span_queue(&sidecar, &client).await;

    let (span, _) = Collector::start_on_port(port).await.wait_for_trace(refused.request_id()).await;
    assert_eq!(span.attributes["callward.decision"], "blocked");
}

#[tokio::test]
async fn unresponsive_collector_blocks_neither_calls_nor_shutdown() {
    let collector =
        Mock::start(|_| Some(Mock::delay_response(FOREVER_MS, build_raw_reply(200, "text/plain", "")))).await;
    let mock = Mock::start_default().await;
    let (mut sidecar, client) = start_with_tracing(&mock, collector.port).await;
    assert_serves(&client).await;
    wait_until("an export", async || !collector.requests().is_empty()).await;
    overflow_span_queue(&sidecar, &client).await;
    sidecar.stop().await;
}

/// Starts callward with a JWKS endpoint that does not respond while `is_silent` is set.
async fn start_with_identity_provider(mock: &Mock, is_silent: &Arc<AtomicBool>) -> (Mock, Sidecar) {
    let (setup, is_silent) = (Setup::new(&mock.url, UNLIMITED_POLICY), is_silent.clone());
    let keys = json!({"keys": [setup.signer.jwk()]});
    let delay = move || if is_silent.load(SeqCst) { FOREVER_MS } else { 0 };
    let provider = Mock::start(move |_| Some(Mock::delay_response(delay(), build_json_reply(200, &keys)))).await;
    let sidecar = setup.with_config("issuers.0.jwks", json!(provider.url)).start().await;
    (provider, sidecar)
}

async fn wait_for_failed_key_fetch(sidecar: &Sidecar) {
    wait_until("a failed fetch", async || sidecar.sum_metric(&["callward_reload_failures_total", "keys"]).await > 0.0)
        .await;
}

#[tokio::test]
async fn provider_outage_keeps_cached_keys_and_coalesces_fetches() {
    const UNKNOWN_KEY_COUNT: usize = 30;
    let (mock, is_silent) = (Mock::start_default().await, Arc::default());
    let (provider, sidecar) = start_with_identity_provider(&mock, &is_silent).await;
    wait_until_serving(&sidecar.create_client("user-1", "read")).await;
    is_silent.store(true, SeqCst);

    let (fetches, mut unknown_key_calls) = (provider.requests().len(), tokio::task::JoinSet::new());
    let client = sidecar.create_client("user-1", "read").with_http2().with_keep_alive().await;
    for _ in 0..UNKNOWN_KEY_COUNT {
        let token = TokenSigner::generate().unwrap().sign(&sidecar.setup.build_claims("stranger", "read")).unwrap();
        spawn_call(&mut unknown_key_calls, &client.with_token(&token), "echo");
    }
    assert_serves(&sidecar.create_client("user-2", "read")).await;
    assert!(unknown_key_calls.join_all().await.into_iter().all(|reply| reply.unwrap().status == 401));
    assert!(provider.requests().len() - fetches < UNKNOWN_KEY_COUNT / 5);
    assert_eq!((mock.calls().len(), sidecar.fetch_admin("/readyz").await.0), (2, 200));
}

#[tokio::test]
async fn calls_and_readiness_fail_until_the_first_key_fetch() {
    let (mock, is_silent) = (Mock::start_default().await, Arc::new(AtomicBool::new(true)));
    let (_provider, sidecar) = start_with_identity_provider(&mock, &is_silent).await;
    let client = sidecar.create_client("user-1", "read");
    let (reply, ()) = tokio::join!(call_echo(&client), wait_for_failed_key_fetch(&sidecar));
    assert_eq!((reply.outcome(), sidecar.fetch_admin("/readyz").await.0), ("unauthenticated", 503));
    mock.assert_nothing_forwarded();

    is_silent.store(false, SeqCst);
    wait_until("readiness", async || sidecar.fetch_admin("/readyz").await.0 == 200).await;
    assert_serves(&client).await;
}
