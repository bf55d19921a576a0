//! The `connections` limit and the file descriptor limit. No single client can exhaust either.

use futures_util::future::select_all;
use tokio::net::TcpStream;

use super::helpers::*;
use crate::harness::*;

fn create_connection_limits(count: usize) -> Value {
    json!({"connections": count, "header_timeout": "10m", "handshake_timeout": "10m"})
}

#[tokio::test]
async fn connection_past_the_limit_gets_503() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_with_limits(&mock, create_connection_limits(2)).await;
    let held = (client.with_keep_alive().await, client.with_keep_alive().await);
    wait_for_gauge(&sidecar, "connections", 2).await;
    let http2 = client.with_http2();
    let (one, two) = tokio::join!(call_echo(&client), call_echo(&http2));
    for reply in [one, two] {
        assert_eq!((reply.status, reply.outcome()), (503, "overloaded"));
        assert_eq!(sidecar.get_record(reply.request_id())["error_type"], "overloaded");
    }
    mock.assert_nothing_forwarded();
    drop(held);
    wait_until_serving(&client).await;
}

#[tokio::test]
async fn idle_connection_is_evicted_for_another_client() {
    let mock = start_upstream().await;
    let (sidecar, client) = start_with_limits(&mock, create_connection_limits(3)).await;
    let idle = [client.connect_tls().await.unwrap(), client.connect_tls().await.unwrap()];
    let (busy, stream) = (client.open_stream(build_call("stream", json!({}))).await, mock.wait_for_stream().await);
    wait_for_gauge(&sidecar, "connections", 3).await;
    let other_client = create_other_client(&sidecar).with_keep_alive().await;
    assert_serves(&other_client).await;
    select_all(idle.map(|socket| Box::pin(read_until_closed(socket)))).await;
    stream.finish(build_text_result("done")).await;
    assert_eq!(busy.try_collect().await.unwrap().content(), "done");
}

#[tokio::test]
async fn busy_connection_is_evicted_for_another_client() {
    let mock = start_upstream().await;
    let (sidecar, client) = start_with_limits(&mock, create_connection_limits(3)).await;
    let mut busy = Vec::new();
    for _ in 0..3 {
        busy.push(client.open_stream(build_call("stream", json!({}))).await);
    }
    let other_client = create_other_client(&sidecar).with_keep_alive().await;
    assert_serves(&other_client).await;
    wait_for_gauge(&sidecar, "connections", 3).await;
    // The clients now have two connections and one, so no further connection is evicted.
    assert_eq!(call_echo(&client).await.outcome(), "overloaded");
    assert_serves(&other_client).await;
}

#[tokio::test]
async fn idle_sockets_cannot_use_up_the_descriptors() {
    let mock = Mock::start_default().await;
    let setup = Setup::new(&mock.url, UNLIMITED_POLICY).with_config("limits", create_connection_limits(10_000));
    let sidecar = Sidecar::start(setup, &["prlimit", "--nofile=256"]).await;
    let mut idle = Vec::new();
    for _ in 0..300 {
        idle.push(TcpStream::connect(("127.0.0.1", sidecar.port)).await.unwrap());
    }
    assert_serves(&sidecar.create_client("user-1", "read")).await;
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", sidecar.child.id())).unwrap().count();
    wait_until("half of the descriptors to be free", async || descriptors() <= 128).await;
}

#[tokio::test]
async fn one_clients_connections_cannot_use_up_the_descriptors() {
    let mock = Mock::start_default().await;
    let setup = Setup::new(&mock.url, UNLIMITED_POLICY).with_config("limits", create_connection_limits(10_000));
    let sidecar = Sidecar::start(setup, &["prlimit", "--nofile=128"]).await;
    let (client, mut held) = (sidecar.create_client("user-1", "read"), Vec::new());
    for _ in 0..140 {
        held.push(tokio::time::timeout(TEST_TIMEOUT, client.connect_tls()).await.expect("no handshake"));
    }
    wait_until_serving(&create_other_client(&sidecar)).await;
    assert!(sidecar.log().contains("file descriptors"), "{}", sidecar.log());
}

#[tokio::test]
async fn listener_recovers_from_descriptor_exhaustion() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_with_limits(&mock, create_connection_limits(100)).await;
    let kept = client.with_keep_alive().await;
    assert_serves(&kept).await;
    set_resource_limit(&sidecar, "--nofile=3:");
    let _waiting = TcpStream::connect(("127.0.0.1", sidecar.port)).await.unwrap();
    sidecar.wait_for_log("cannot accept connections").await;
    // By now the pooled connection to the upstream is too old to be used.
    sleep_ms(1100).await;
    assert_refused(&sidecar, &call_echo(&kept).await, "upstream_error", "no");
    assert_eq!(mock.calls().len(), 1);

    set_resource_limit(&sidecar, "--nofile=1024:");
    wait_until_serving(&client).await;
}
