//! A keyed call in a session that has ended does not run, so its key stays free.

use crate::harness::*;

#[tokio::test]
async fn a_key_that_was_sent_in_an_ended_stdio_session_runs_in_the_next_session() {
    let upstream = json!({"command": [get_launcher_path("server-everything")], "process": "shared"});
    let sidecar = Setup::new("", OPEN_POLICY).with_config("servers.bank.upstream", upstream).start().await;
    let client = sidecar.create_client("u", "").with_header("idempotency-key", "k");
    let ended_session = client.initialize().await;
    ended_session.send_empty_request("DELETE").await;
    let refused = ended_session.call_tool("echo", json!({"message": "paid"})).await;
    assert_eq!((refused.status, &sidecar.get_record(refused.request_id())["executed"]), (404, &json!("no")));
    assert_eq!(client.initialize().await.call_tool("echo", json!({"message": "paid"})).await.content(), "Echo: paid");
}
