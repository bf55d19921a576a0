use futures_util::{FutureExt, StreamExt};
use serde_json::{Value, json};

use super::*;

const SHARED: bool = true;
const PER_USER: bool = false;

/// Returns a multiplexer with two sessions.
fn build_multiplexer(is_shared: bool) -> (Multiplexer, [Arc<Session>; 2]) {
    let mut multiplexer = Multiplexer::new(is_shared, Instant::now());
    let sessions = [1, 2].map(|user| Arc::new(Session::new(Some([user; 32]), false, Instant::now())));
    for session in &sessions {
        multiplexer.add_session(session.clone());
    }
    (multiplexer, sessions)
}

/// Registers a request with the ID `"id"` and the progress token `"token"`, and returns its wire ID.
fn register_request(multiplexer: &mut Multiplexer, session: &Arc<Session>) -> Option<u64> {
    let request = PendingRequest {
        caller_id: r#""id""#.into(),
        progress_token: Some(r#""token""#.into()),
        session: Some(session.clone()),
        sender: mpsc::channel(1).0,
        memory_budget: MemoryBudget::unlimited(),
    };
    multiplexer.register_request(request, Instant::now())
}

fn build_document(mut message: Value) -> Document {
    message["jsonrpc"] = "2.0".into();
    Document::parse(message.to_string()).unwrap()
}

fn build_caller_message(message: Value) -> CallerMessage {
    let method = message["method"].as_str().map(|name| Method::from_name(name).unwrap());
    CallerMessage { document: build_document(message), method }
}

fn parse_json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap()
}

/// Routes `message` from the process, and returns the action as JSON.
fn route_message(multiplexer: &mut Multiplexer, message: Value) -> Value {
    let message = build_document(message);
    match multiplexer.route_message(&message, Envelope::parse(message.root()).unwrap(), Instant::now()) {
        Action::Nothing => Value::Null,
        Action::Respond(response) => json!({"respond": parse_json(&response)}),
        Action::Deliver { wire_id, delivery, .. } => {
            let RoutedMessage { bytes, is_response } = delivery.unwrap();
            json!({"to": wire_id, "message": parse_json(&bytes), "is_response": is_response})
        }
    }
}

/// Removes the queued messages of each session, and returns their numbers.
fn drain_queues(sessions: &[Arc<Session>; 2]) -> [usize; 2] {
    sessions.each_ref().map(|session| {
        let mut events = session.stream_events();
        std::iter::from_fn(|| events.next().now_or_never().flatten()).count()
    })
}

#[test]
fn equal_caller_ids_get_distinct_wire_ids_and_are_restored() {
    let (mut multiplexer, sessions) = build_multiplexer(SHARED);
    assert_eq!(sessions.each_ref().map(|session| register_request(&mut multiplexer, session)), [Some(1), Some(2)]);
    let progress = json!({"method": "notifications/progress", "params": {"progressToken": 2}});
    let update = json!({"method": "notifications/tools/list_changed", "params": {"_meta": {META_SUBSCRIPTION: 1}}});
    let subscription_pointer = format!("/params/_meta/{}", META_SUBSCRIPTION.replace('/', "~1"));
    for (message, wire_id, pointer, expected, is_response) in [
        (progress, 2, "/params/progressToken", "token", false),
        (update, 1, subscription_pointer.as_str(), "id", false),
        (json!({"id": 2, "result": {}}), 2, "/id", "id", true),
        (json!({"id": "1", "error": {"code": 1}}), 1, "/id", "id", true),
    ] {
        let action = route_message(&mut multiplexer, message);
        assert_eq!((&action["to"], &action["is_response"]), (&json!(wire_id), &json!(is_response)));
        assert_eq!(action["message"].pointer(pointer).unwrap(), expected);
    }
    assert!(!multiplexer.is_busy());
    assert_eq!(route_message(&mut multiplexer, json!({"id": 2, "result": {}})), Value::Null);
}

#[test]
fn shared_process_drops_messages_that_refer_to_no_pending_request() {
    let (mut multiplexer, sessions) = build_multiplexer(SHARED);
    register_request(&mut multiplexer, &sessions[0]);
    for message in [
        json!({"id": 9, "result": {}}),
        json!({"id": "id", "result": {}}),
        json!({"id": null, "error": {"code": 1}}),
        json!({"method": "notifications/progress", "params": {"progressToken": "token"}}),
        json!({"method": "notifications/message", "params": {"data": "private"}}),
    ] {
        assert_eq!(route_message(&mut multiplexer, message.clone()), Value::Null, "{message}");
    }
    let action = route_message(&mut multiplexer, json!({"id": 5, "method": "elicitation/create"}));
    assert_eq!(action["respond"]["error"]["code"], rpc::METHOD_NOT_FOUND);
    assert_eq!(drain_queues(&sessions), [0, 0]);
    assert!(multiplexer.is_busy());
}

#[test]
fn server_request_accepts_one_response_from_the_session_that_received_it() {
    let (mut multiplexer, sessions) = build_multiplexer(PER_USER);
    for session in &sessions {
        register_request(&mut multiplexer, session);
    }
    assert_eq!(route_message(&mut multiplexer, json!({"id": 4, "method": "ping"}))["respond"]["result"], json!({}));
    assert_eq!(route_message(&mut multiplexer, json!({"id": 5, "method": "elicitation/create"}))["to"], 2);
    let response = build_caller_message(json!({"id": 5, "result": {}}));
    let is_forwarded = [0, 1, 1].map(|index| multiplexer.translate_one_way(&response, &sessions[index]).is_some());
    assert_eq!(is_forwarded, [false, true, false]);
}

#[test]
fn unsolicited_message_prefers_a_session_with_a_listener() {
    let (mut multiplexer, sessions) = build_multiplexer(PER_USER);
    *sessions[1].last_used.lock() += std::time::Duration::from_secs(1);
    let log_message = json!({"method": "notifications/message"});
    route_message(&mut multiplexer, log_message.clone());
    assert_eq!(drain_queues(&sessions), [0, 1]);
    let _listener = sessions[0].stream_events();
    route_message(&mut multiplexer, log_message);
    assert_eq!(drain_queues(&sessions), [1, 0]);
}

#[test]
fn cancellation_reaches_only_a_request_of_the_same_session() {
    let (mut multiplexer, sessions) = build_multiplexer(SHARED);
    let wire_id = register_request(&mut multiplexer, &sessions[0]).unwrap();
    let cancellation =
        build_caller_message(json!({"method": "notifications/cancelled", "params": {"requestId": "id"}}));
    for is_abandoned in [false, true] {
        if is_abandoned {
            multiplexer.abandon_request(wire_id);
        }
        assert_eq!(multiplexer.translate_one_way(&cancellation, &sessions[1]), None);
        let forwarded = multiplexer.translate_one_way(&cancellation, &sessions[0]).unwrap();
        assert_eq!(parse_json(&forwarded)["params"]["requestId"], wire_id);
    }
}

#[test]
fn resource_updates_reach_subscribers_and_list_changes_reach_all_sessions() {
    let (mut multiplexer, sessions) = build_multiplexer(SHARED);
    for (params, session) in [json!({"uri": "file:///a/"}), json!({})].into_iter().zip(&sessions) {
        let request = build_caller_message(json!({"id": 1, "method": "resources/subscribe", "params": params}));
        assert!(!multiplexer.intercept_request(&request, session));
    }
    for (method, params, expected) in [
        ("notifications/resources/updated", json!({"uri": "file:///a/b"}), [1, 0]),
        ("notifications/resources/updated", json!({"uri": "file:///c"}), [0, 0]),
        ("notifications/resources/list_changed", json!({}), [1, 1]),
    ] {
        route_message(&mut multiplexer, json!({"method": method, "params": params}));
        assert_eq!(drain_queues(&sessions), expected, "{method} {params}");
    }
}

#[test]
fn only_the_last_unsubscribe_is_forwarded() {
    let (multiplexer, sessions) = build_multiplexer(SHARED);
    for (method, expected) in [("resources/subscribe", [false, false]), ("resources/unsubscribe", [true, false])] {
        let request = build_caller_message(json!({"id": 1, "method": method, "params": {"uri": "file:///a"}}));
        assert_eq!(sessions.each_ref().map(|session| multiplexer.intercept_request(&request, session)), expected);
    }
}

#[test]
fn invalid_line_fails_a_request_only_if_it_must_be_its_response() {
    for (pending_count, line, expects_failure) in [
        (1, r#"{"jsonrpc":"2.0","id":1,"res"#, true),
        (2, r#"{"jsonrpc":"2.0","id":1,"res"#, false),
        (0, r#"{"jsonrpc":"2.0","id":1,"res"#, false),
        (1, r#"log: "result" is ready"#, false),
        (1, r#"{"level":"info"}"#, false),
    ] {
        let (mut multiplexer, sessions) = build_multiplexer(SHARED);
        for session in sessions.iter().take(pending_count) {
            register_request(&mut multiplexer, session);
        }
        let action = multiplexer.fail_pending_request(line.as_bytes(), "is invalid");
        let has_failed =
            matches!(action, Action::Deliver { delivery: Err(error), .. } if error.executed == Executed::Unknown);
        assert_eq!(has_failed, expects_failure, "{pending_count} {line}");
    }
}

#[test]
fn close_ends_sessions_and_refuses_requests() {
    let (mut multiplexer, sessions) = build_multiplexer(SHARED);
    register_request(&mut multiplexer, &sessions[0]);
    multiplexer.close();
    assert_eq!(register_request(&mut multiplexer, &sessions[0]), None);
    assert!(!multiplexer.is_busy());
    assert!(matches!(sessions[0].stream_events().next().now_or_never(), Some(None)));
}
