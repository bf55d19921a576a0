//! IDs and state that clients hold across an upgrade. Each opens for its user, and for no other.

use super::{create_setup, read_fixture};
use crate::harness::*;

pub const UPSTREAM_SESSION_ID: &str = "upstream-session";

pub async fn start_upstream() -> Mock {
    let mock = Mock::start(|seen| match (seen.method(), seen.tool()) {
        ("initialize", _) => {
            let server_info = json!({"name": "mock", "version": "1"});
            let body =
                json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": server_info});
            let mut response = reply_with_result(seen, body)?;
            response.headers_mut().insert("mcp-session-id", UPSTREAM_SESSION_ID.parse().unwrap());
            Some(response)
        }
        ("GET", _) if !seen.get_header("last-event-id").is_empty() => Mock::open_manual_stream(),
        ("tasks/get", _) => {
            reply_with_result(seen, json!({"taskId": seen.json["params"]["taskId"], "status": "working"}))
        }
        (_, "stream") => Mock::open_manual_stream(),
        (_, "task") => reply_with_result(seen, json!({"task": {"taskId": seen.arguments()["id"]}})),
        (_, "confirm") if seen.json["params"]["requestState"].is_null() => {
            reply_with_result(seen, json!({"resultType": "input_required", "requestState": "upstream-state"}))
        }
        _ => None,
    });
    mock.await.with_tool_names(&["echo", "stream", "task", "confirm"])
}

fn get_sealed_value(name: &str) -> String {
    serde_json::from_str::<Value>(&read_fixture("sealed.json")).unwrap()[name].as_str().unwrap().to_owned()
}

/// Also returns the clients of the user whom the values were sealed for, and of another user.
async fn start_sidecar_and_clients() -> (Mock, Sidecar, Client, Client) {
    let mock = start_upstream().await;
    let sidecar = create_setup(&mock.url).start().await;
    let (owner, other_user) = (sidecar.create_client("user-1", "read"), sidecar.create_client("user-2", "read"));
    (mock, sidecar, owner, other_user)
}

fn join_session(client: &Client) -> Client {
    client
        .with_header("mcp-session-id", &get_sealed_value("session_id"))
        .with_header("mcp-protocol-version", "2025-11-25")
}

#[tokio::test]
async fn a_session_id_opens() {
    let (mock, _sidecar, owner, other_user) = start_sidecar_and_clients().await;
    assert_eq!(join_session(&other_user).call_tool("echo", json!({})).await.status, 404);
    mock.assert_nothing_forwarded();
    assert_eq!(join_session(&owner).call_tool("echo", json!({})).await.outcome(), "allowed");
    assert_eq!(mock.calls()[0].get_header("mcp-session-id"), UPSTREAM_SESSION_ID);
}

#[tokio::test]
async fn an_event_id_resumes_its_call() {
    let (mock, sidecar, owner, other_user) = start_sidecar_and_clients().await;
    let event_id = get_sealed_value("event_id");
    assert_eq!(other_user.with_header("last-event-id", &event_id).send_empty_request("GET").await.status, 400);
    mock.assert_nothing_forwarded();
    let mut events = join_session(&owner).with_header("last-event-id", &event_id).open_get_stream().await;
    let stream = mock.wait_for_stream().await;
    assert_eq!(stream.request.get_header("last-event-id"), "upstream-event");
    let upstream_id: Value = serde_json::from_str(&get_sealed_value("resumed_upstream_request_id")).unwrap();
    stream.send(json!({"jsonrpc": "2.0", "id": upstream_id, "result": build_text_result("done")})).await;
    assert_eq!(
        events.next_message().await.unwrap(),
        json!({"jsonrpc": "2.0", "id": 1, "result": build_text_result("done")})
    );
    assert_eq!(sidecar.get_record(&events.request_id())["tool"], "stream");
}

#[tokio::test]
async fn task_ids_open() {
    let (mock, _sidecar, owner, other_user) = start_sidecar_and_clients().await;
    for (name, client, upstream_id) in
        [("task_id", owner.clone(), "upstream-task-with-a-long-id"), ("session_task_id", join_session(&owner), "7")]
    {
        let message = build_request("tasks/get", json!({"taskId": get_sealed_value(name)}));
        let request_count = mock.forwarded_requests().len();
        assert_eq!(other_user.send(message.clone()).await.outcome(), "invalid_request");
        assert_eq!(mock.forwarded_requests().len(), request_count);
        assert_eq!(client.send(message).await.json["result"]["taskId"], get_sealed_value(name));
        assert_eq!(mock.get_requests_by_method("tasks/get").pop().unwrap().json["params"]["taskId"], upstream_id);
    }
}

#[tokio::test]
async fn a_request_state_opens() {
    let (mock, _sidecar, owner, other_user) = start_sidecar_and_clients().await;
    let mut message = to_stateless(build_call("confirm", json!({"amount": 5})));
    message["params"]["requestState"] = json!(get_sealed_value("request_state"));
    assert_eq!(other_user.send(message.clone()).await.outcome(), "invalid_request");
    mock.assert_nothing_forwarded();
    assert_eq!(owner.send(message).await.outcome(), "allowed");
    assert_eq!(mock.calls()[0].json["params"]["requestState"], "upstream-state");
}

#[tokio::test]
async fn a_server_request_id_opens() {
    let (mock, _sidecar, owner, other_user) = start_sidecar_and_clients().await;
    let response =
        json!({"jsonrpc": "2.0", "id": get_sealed_value("server_request_id"), "result": {"action": "accept"}});
    assert_eq!(other_user.send(response.clone()).await.status, 400);
    mock.assert_nothing_forwarded();
    assert_eq!(owner.send(response).await.status, 202);
    assert_eq!(mock.get_requests_by_method("POST")[0].json["id"], "upstream-request");
}
