//! `callward connect` on the wire, against a scripted server that takes the role of callward.

use std::time::Duration;

use serde_json::{Value, json};

use super::process::{HomeDirectory, Process};
use super::scripted_server::{Request, ScriptedServer};

const VERSION: &str = "2025-11-25";

/// This exceeds the bridge's initial reconnect delay, so that an unexpected request has time to arrive.
const RECONNECT_WAIT: Duration = Duration::from_millis(1200);

fn start_bridge(options: &[&str]) -> (ScriptedServer, Process, HomeDirectory) {
    let (callward, home) = (ScriptedServer::start_plaintext(), HomeDirectory::new());
    let token = home.write("token", "first\n");
    let bridge = home.start(&[&["connect", &callward.url(), "--token-file", &token], options].concat());
    (callward, bridge, home)
}

fn begin_handshake(bridge: &mut Process) {
    bridge.send_request(0, "initialize", json!({"protocolVersion": VERSION, "clientInfo": {"name": "desk"}}));
    bridge.send_notification("notifications/initialized", json!({}));
}

fn grant_session(callward: &ScriptedServer, session: &str) {
    let initialize = callward.expect_message("initialize");
    assert_eq!(initialize.get_header("mcp-session-id"), None);
    assert_eq!(initialize.json()["params"]["clientInfo"]["name"], "desk");
    let response = json!({"jsonrpc": "2.0", "id": 0, "result": {"protocolVersion": VERSION}});
    initialize.send_raw_response(200, &format!("mcp-session-id: {session}\r\n"), &response.to_string());
    assert_in_session(callward.expect_message("notifications/initialized"), session).send_raw_response(202, "", "");
}

/// Opens session `one`, and returns its listening request.
fn open_session(callward: &ScriptedServer, bridge: &mut Process) -> Request {
    begin_handshake(bridge);
    grant_session(callward, "one");
    assert_eq!(bridge.receive_message()["id"], 0);
    assert_in_session(callward.expect_request("GET /mcp"), "one")
}

#[track_caller]
fn assert_in_session(request: Request, session: &str) -> Request {
    assert_eq!(request.get_header("mcp-session-id"), Some(session));
    assert_eq!(request.get_header("mcp-protocol-version"), Some(VERSION));
    request
}

/// Returns the next `count` POST requests. It rejects the GET for the listening stream, which races with them.
fn receive_posts(callward: &ScriptedServer, count: usize) -> Vec<Request> {
    let post = |request: Request| {
        if request.line.starts_with("GET") {
            request.send_raw_response(405, "", "");
            return None;
        }
        Some(request)
    };
    std::iter::repeat_with(|| callward.receive_request()).filter_map(post).take(count).collect()
}

fn send_tool_call(callward: &ScriptedServer, bridge: &mut Process, id: u32) -> Request {
    bridge.send_request(id, "tools/call", json!({"name": "pay"}));
    callward.expect_message("tools/call")
}

fn add_stateless_meta(mut params: Value) -> Value {
    params["_meta"] = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
    params
}

fn build_callward_error(code: i32, executed: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": null, "error": {"code": code, "message": "No.", "data": {"executed": executed}}})
}

/// An upstream's error, which callward forwards without `data.executed`.
fn build_upstream_error(code: i32) -> Value {
    json!({"jsonrpc": "2.0", "id": null, "error": {"code": code, "message": "From the upstream."}})
}

fn format_event(fields: &str, mut message: Value) -> String {
    message["jsonrpc"] = "2.0".into();
    format!("{fields}data: {message}\n\n")
}

#[test]
fn calls_wait_for_the_handshake_then_run_concurrently() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    begin_handshake(&mut bridge);
    (1..=3).for_each(|id| bridge.send_request(id, "tools/call", json!({"name": "pay"})));
    grant_session(&callward, "one");
    assert_eq!(bridge.receive_message()["id"], 0);
    for request in receive_posts(&callward, 3).into_iter().rev() {
        let id = request.json()["id"].clone();
        assert_in_session(request, "one").send_result(json!({}));
        assert_eq!(bridge.receive_message()["id"], id);
    }
}

#[test]
fn end_of_input_finishes_calls_rejects_server_requests_and_deletes_the_session() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    open_session(&callward, &mut bridge).send_raw_response(405, "", "");
    let server_request = format_event("", json!({"id": "q", "method": "elicitation/create"}));
    let mut stream = send_tool_call(&callward, &mut bridge, 1).start_stream(&server_request);
    assert_eq!(bridge.receive_message()["id"], "q");
    // A 405 must not be followed by another GET.
    std::thread::sleep(RECONNECT_WAIT);
    bridge.close_input();
    let declined = assert_in_session(callward.expect_request("POST /mcp"), "one");
    assert!(declined.json()["id"] == "q" && declined.json()["error"].is_object());
    declined.send_raw_response(202, "", "");
    stream.write(&format_event("", json!({"id": 1, "result": {}})));
    assert_eq!(bridge.receive_message()["id"], 1);
    assert_in_session(callward.expect_request("DELETE /mcp"), "one").send_raw_response(200, "", "");
    bridge.assert_clean_exit();
}

#[test]
fn sigterm_aborts_calls_and_deletes_the_session() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    open_session(&callward, &mut bridge).send_raw_response(405, "", "");
    let open_call = send_tool_call(&callward, &mut bridge, 1);
    bridge.terminate();
    open_call.wait_for_disconnect();
    callward.expect_request("DELETE /mcp").send_raw_response(200, "", "");
    bridge.assert_clean_exit();
}

#[test]
fn interrupted_stream_is_resumed_without_resending_the_call() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    open_session(&callward, &mut bridge)
        .start_stream(&format_event("id: heard\n", json!({"method": "notifications/message"})));
    assert_eq!(bridge.receive_message()["method"], "notifications/message");
    let listening = callward.expect_request("GET /mcp").start_stream("");
    assert_eq!(listening.get_header("last-event-id"), Some("heard"));

    send_tool_call(&callward, &mut bridge, 1).start_stream("id: primed\nretry: 10\ndata: \n\n");
    callward.expect_request("GET /mcp").send_raw_response(503, "", "");
    let resumed = assert_in_session(callward.expect_request("GET /mcp"), "one");
    assert_eq!(resumed.get_header("last-event-id"), Some("primed"));
    resumed.start_stream(
        &(format_event("", json!({"id": 9, "result": {}})) + &format_event("", json!({"id": 1, "result": {}}))),
    );
    assert_eq!(bridge.receive_message()["id"], 1);

    send_tool_call(&callward, &mut bridge, 2).start_stream("id: primed\n\n");
    callward.expect_request("GET /mcp").send_raw_response(404, "", "");
    bridge.expect_error(2, &["cannot be resumed", "may have run"]);
}

#[test]
fn concurrent_calls_in_a_lost_session_share_one_new_session() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    open_session(&callward, &mut bridge).send_raw_response(405, "", "");
    send_tool_call(&callward, &mut bridge, 1).send_json(404, build_callward_error(-32601, "no"));
    assert_eq!(bridge.expect_error(1, &[])["code"], -32601);
    send_tool_call(&callward, &mut bridge, 2).send_json(404, build_callward_error(-31000, "unknown"));
    bridge.expect_error(2, &["No."]);

    for lost in [3, 4].map(|id| send_tool_call(&callward, &mut bridge, id)) {
        lost.send_json(404, build_callward_error(-31000, "no"));
    }
    grant_session(&callward, "two");
    for request in receive_posts(&callward, 2) {
        let id = request.json()["id"].clone();
        assert_in_session(request, "two").send_result(json!({}));
        assert_eq!(bridge.receive_message()["id"], id);
    }
}

#[test]
fn every_failure_gets_an_error_response_and_no_retry() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    type InjectFailure = fn(Request);
    let failures: [(InjectFailure, &str, &str); 7] = [
        (drop, "connection closed", "unknown"),
        (|request| request.send_raw_response(502, "", "<html>"), "502", "unknown"),
        (|request| request.send_raw_response(307, "location: /other\r\n", ""), "307", "unknown"),
        (|request| request.send_raw_response(202, "", ""), "no MCP response", "unknown"),
        (|request| drop(request.start_stream("data: not JSON\n\n")), "ended before the response", "unknown"),
        (|request| request.send_raw_response(413, "", ""), "413", "no"),
        (|request| request.send_json(429, build_callward_error(-31000, "no")), "No.", "no"),
    ];
    for (id, (inject_failure, expected_text, executed)) in (1..).zip(failures) {
        let request = send_tool_call(&callward, &mut bridge, id);
        assert_eq!(request.json()["id"], id);
        inject_failure(request);
        assert_eq!(bridge.expect_error(id, &[expected_text])["data"]["executed"], executed);
    }
    bridge.assert_clean_exit();
    callward.assert_no_request();
}

#[test]
fn request_without_a_response_times_out() {
    let (_gateway, mut bridge, _home) = start_bridge(&["--timeout", "1s"]);
    bridge.send_request(1, "tools/call", json!({"name": "pay"}));
    bridge.expect_error(1, &["no data arrived for 1s"]);
}

#[test]
fn invalid_input_line_gets_an_error_response() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    bridge.send("\nnot JSON");
    assert_eq!(bridge.receive_message()["error"]["code"], -32700);
    bridge.send(r#"{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":1,"a":2}}"#);
    bridge.expect_error(1, &["JSON"]);
    bridge.send(r#"[{"jsonrpc":"2.0","id":2,"method":"ping"}]"#);
    assert_eq!(bridge.receive_message()[0]["id"], 2);
    bridge.assert_clean_exit();
    callward.assert_no_request();
}

#[test]
fn token_file_is_read_for_every_request() {
    let (callward, mut bridge, home) = start_bridge(&[]);
    let refused = send_tool_call(&callward, &mut bridge, 1);
    assert_eq!(refused.get_header("authorization"), Some("Bearer first"));
    home.write("token", "second");
    refused.send_json(401, build_callward_error(-31000, "no"));
    let repeated = callward.expect_message("tools/call");
    assert_eq!(repeated.get_header("authorization"), Some("Bearer second"));
    repeated.send_json(401, build_callward_error(-31000, "no"));
    bridge.expect_error(1, &["No.", "Check the token in"]);

    let executed_call = send_tool_call(&callward, &mut bridge, 2);
    home.write("token", "third");
    executed_call.send_json(401, build_callward_error(-31000, "unknown"));
    bridge.expect_error(2, &["No."]);

    home.write("token", "Bearer fourth");
    bridge.send_request(3, "ping", json!({}));
    bridge.expect_error(3, &["bare token", "did not run"]);
}

#[test]
fn cancellation_closes_the_connection_and_notifies_only_a_session_based_server() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    let session_call = send_tool_call(&callward, &mut bridge, 1);
    bridge.send_notification("notifications/cancelled", json!({"requestId": 1}));
    callward.expect_message("notifications/cancelled").send_raw_response(202, "", "");
    session_call.wait_for_disconnect();

    bridge.send_request(2, "tools/call", add_stateless_meta(json!({"name": "pay"})));
    let open_call = callward.expect_message("tools/call").start_stream("");
    bridge.send_notification("notifications/cancelled", json!({"requestId": 2}));
    open_call.wait_for_disconnect();

    bridge.send_request(3, "subscriptions/listen", add_stateless_meta(json!({})));
    let _subscription = callward.expect_message("subscriptions/listen").start_stream("");
    bridge.assert_clean_exit();
    callward.assert_no_request();
}

#[test]
fn stateless_request_has_mcp_headers_that_match_its_body() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    let build_tool_list = |header: &str| {
        let destination = json!({"type": "object", "properties": {"city": {"type": "string", "x-mcp-header": header}}});
        json!({"tools": [{"name": "pay", "inputSchema": {"type": "object", "properties": {"to": destination}}}]})
    };
    bridge.send_request(1, "tools/list", add_stateless_meta(json!({})));
    callward.expect_message("tools/list").send_result(build_tool_list("City"));
    bridge.receive_message();

    bridge.send_request(
        2,
        "tools/call",
        add_stateless_meta(json!({"name": "pay", "arguments": {"to": {"city": "北京"}}})),
    );
    let stale = callward.expect_message("tools/call");
    let sent = ["mcp-protocol-version", "mcp-method", "mcp-name", "mcp-param-city"].map(|name| stale.get_header(name));
    assert_eq!(sent, ["2026-07-28", "tools/call", "pay", "=?base64?5YyX5Lqs?="].map(Some));

    stale.send_json(400, build_callward_error(-32020, "no"));
    callward.expect_message("tools/list").send_result(json!({"tools": [], "nextCursor": ""}));
    let second_page = callward.expect_message("tools/list");
    assert_eq!(second_page.json()["params"]["cursor"], "");
    second_page.send_result(build_tool_list("Town"));
    let corrected = callward.expect_message("tools/call");
    assert!(corrected.get_header("mcp-param-town").is_some() && corrected.get_header("mcp-param-city").is_none());
    corrected.send_result(json!({"content": []}));
    assert_eq!(bridge.receive_message(), json!({"jsonrpc": "2.0", "id": 2, "result": {"content": []}}));
}

#[test]
fn header_mismatch_from_a_tool_handler_is_not_resent() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    let params = add_stateless_meta(json!({"name": "pay", "arguments": {"city": "Oslo"}}));
    bridge.send_request(1, "tools/call", params.clone());
    callward.expect_message("tools/call").send_json(400, build_upstream_error(-32020));
    let schema = json!({"type": "object", "properties": {"city": {"type": "string", "x-mcp-header": "City"}}});
    callward.expect_message("tools/list").send_result(json!({"tools": [{"name": "pay", "inputSchema": schema}]}));

    assert_eq!(bridge.expect_error(1, &["From the upstream."])["code"], -32020);

    // The client's own next call has the header.
    bridge.send_request(2, "tools/call", params);
    let next_call = callward.expect_message("tools/call");
    assert_eq!((&next_call.json()["id"], next_call.get_header("mcp-param-city")), (&json!(2), Some("Oslo")));
}

#[test]
fn upstream_404_is_resent_only_if_a_ping_gets_the_same_error() {
    let (callward, mut bridge, _home) = start_bridge(&[]);
    open_session(&callward, &mut bridge).send_raw_response(405, "", "");
    type Respond = fn(Request);
    let ping_responses: [Respond; 3] =
        [|ping| ping.send_result(json!({})), |ping| ping.send_json(404, build_upstream_error(-32600)), drop];
    for (id, respond) in (1..).zip(ping_responses) {
        send_tool_call(&callward, &mut bridge, id).send_json(404, build_upstream_error(-32001));
        respond(assert_in_session(callward.expect_message("ping"), "one"));
        bridge.expect_error(id, &["From the upstream."]);
    }

    send_tool_call(&callward, &mut bridge, 4).send_json(404, build_upstream_error(-32001));
    callward.expect_message("ping").send_json(404, build_upstream_error(-32001));
    grant_session(&callward, "two");
    assert_in_session(receive_posts(&callward, 1).remove(0), "two").send_result(json!({}));
    assert_eq!(bridge.receive_message(), json!({"jsonrpc": "2.0", "id": 4, "result": {}}));
}

#[test]
fn json_rpc_error_with_401_is_not_resent_unless_marked_unexecuted() {
    let (callward, mut bridge, home) = start_bridge(&[]);
    let request = send_tool_call(&callward, &mut bridge, 1);
    home.write("token", "second");
    request.send_json(401, build_upstream_error(-32000));
    bridge.expect_error(1, &["From the upstream."]);
    bridge.assert_clean_exit();
    callward.assert_no_request();
}

#[test]
fn plain_http_is_for_loopback_only() {
    HomeDirectory::new()
        .start(&["connect", &ScriptedServer::start_plaintext().non_loopback_origin()])
        .wait_for_exit()
        .assert_failed("loopback only");
}
