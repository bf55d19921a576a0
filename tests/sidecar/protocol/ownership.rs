//! A user cannot access another user's session, stream, task, request state or result.

use futures_util::future::join_all;

use super::{build_notification, build_response, build_server_request};
use crate::harness::*;

const TWO_RULES: &str = "tools: {strict: {anyone: true}, lax: {anyone: true, output: {action: allow}}}";

async fn start_streaming_mock() -> Mock {
    Mock::start(|received| ["GET", "tools/call"].contains(&received.method()).then(Mock::open_manual_stream)?)
        .await
        .with_tool_names(&["strict", "lax"])
}

#[tokio::test]
async fn session_is_bound_to_its_user_across_replicas_and_token_refresh() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let owner = client.initialize().await;
    let upstream_session_id = mock.forwarded_requests().last().unwrap().get_header("mcp-session-id").to_owned();
    assert!(upstream_session_id.starts_with("upstream-session") && !owner.session_id().contains("upstream"));

    let (other_user, previous_count) =
        (owner.with_token(&sidecar.setup.issue_token("user-2", "read")), mock.requests().len());
    let attempts = [
        other_user.call_tool("echo", json!({})).await,
        other_user.send_empty_request("GET").await,
        other_user.send_empty_request("DELETE").await,
        owner.with_header("mcp-session-id", &upstream_session_id).send_empty_request("DELETE").await,
    ];
    for reply in attempts {
        assert_eq!(
            (reply.status, &sidecar.get_record(reply.request_id())["error_type"]),
            (404, &json!("session_not_found"))
        );
    }
    assert_eq!(mock.requests().len(), previous_count);

    let replica = sidecar.setup.create_replica("second").start().await;
    let refreshed = owner.with_port(replica.port).with_token(&sidecar.setup.issue_token("user-1", "read more"));
    assert_eq!(refreshed.call_tool("echo", json!({})).await.outcome(), "allowed");
    assert_eq!(refreshed.send_empty_request("DELETE").await.status, 200);
    assert_eq!(
        (
            mock.calls()[0].get_header("mcp-session-id"),
            mock.get_requests_by_method("DELETE")[0].get_header("mcp-session-id")
        ),
        (&*upstream_session_id, &*upstream_session_id)
    );
}

#[tokio::test]
async fn concurrent_calls_with_one_id_each_receive_their_own_result() {
    let mock = Mock::start_with_call_script(|received| {
        Some(Mock::delay_response(
            200,
            reply_with_result(received, build_text_result(&received.arguments().to_string()))?,
        ))
    })
    .await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let (sessionless, in_session) =
        (client.with_http2().with_keep_alive().await, client.initialize().await.with_http2().with_keep_alive().await);
    let replies = join_all((0..100).map(async |n| {
        match n % 3 {
            0 => in_session.call_tool("echo", json!({"n": n})).await,
            1 => {
                sessionless
                    .with_token(&sidecar.setup.issue_token(&format!("u{n}"), ""))
                    .call_tool("echo", json!({"n": n}))
                    .await
            }
            _ => sessionless.send(to_stateless(build_call("echo", json!({"n": n})))).await,
        }
    }));
    for (n, reply) in replies.await.iter().enumerate() {
        assert_eq!((&reply.json["id"], reply.content()), (&json!(1), &*json!({"n": n}).to_string()));
    }
}

#[tokio::test]
async fn reused_request_id_does_not_select_a_less_restrictive_rule() {
    let mock = start_streaming_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, TWO_RULES).await;
    let client = client.initialize().await;
    drop(client.open_stream(build_call("strict", json!({}))).await);
    let first = mock.wait_for_stream().await;
    wait_until("the first call to be abandoned", async || first.is_closed()).await;
    let (mut stream, second) = (client.open_stream(build_call("lax", json!({}))).await, mock.wait_for_stream().await);
    assert_ne!(second.request.json["id"], first.request.json["id"]);
    // A server that routed by ID alone would send the first result here.
    second.send(first.request.build_response(build_text_result(CARD))).await;
    second.finish(build_text_result("own")).await;
    assert_eq!(stream.next_message().await.unwrap(), build_response(&json!(1), build_text_result("own")));
}

#[tokio::test]
async fn upstream_receives_only_allow_listed_and_generated_headers() {
    let mock = Mock::start_with_call_script(|received| {
        let mut reply = reply_with_result(received, build_text_result("fine"))?;
        reply.headers_mut().extend(
            ["set-cookie", "x-debug", "x-request-id", "mcp-session-id"]
                .map(|name| (http::HeaderName::from_static(name), CARD.parse().unwrap())),
        );
        Some(reply)
    })
    .await;
    let (_sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let forged = [
        "x-forwarded-user",
        "x-forwarded-issuer",
        "x-forwarded-for",
        "forwarded",
        "cookie",
        "x-request-id",
        "baggage",
        "x-original-url",
        "host",
        "user-agent",
        "mcp-param-x",
    ];
    let reply = forged
        .into_iter()
        .fold(client, |client, name| client.with_header(name, "forged"))
        .with_path("/mcp?url=forged")
        .call_tool("echo", json!({}))
        .await;
    let received = &mock.calls()[0];
    let mut names: Vec<_> = received.headers.keys().map(|name| name.as_str()).collect();
    names.sort();
    let expected_names = "accept accept-encoding content-length content-type host traceparent user-agent x-forwarded-issuer x-forwarded-user x-request-id";
    assert_eq!(names.join(" "), expected_names);
    assert!(!format!("{received:?}").contains("forged") && !format!("{:?}", reply.headers).contains(CARD));
    assert_eq!(
        (received.get_header("x-forwarded-user"), received.get_header("x-forwarded-issuer")),
        ("user-1", ISSUER)
    );
}

#[tokio::test]
async fn resumed_stream_is_bound_to_its_user_and_original_output_rule() {
    let mock = start_streaming_mock().await;
    let (sidecar, client) = start_sidecar(&mock, TWO_RULES).await;
    let (replica, client) = (sidecar.setup.create_replica("second").start().await, client.initialize().await);
    for (tool, is_withheld) in [("strict", true), ("lax", false)] {
        let (mut stream, upstream) =
            (client.open_stream(build_call(tool, json!({}))).await, mock.wait_for_stream().await);
        upstream.send_bytes("id: raw-7\nretry: 500\ndata: \n\n").await;
        let (priming_event, response) =
            (stream.next_event().await.unwrap(), upstream.request.build_response(build_text_result(CARD)));
        assert_eq!((priming_event.retry, priming_event.data), (Some(500), Some("".into())));
        drop(upstream);
        assert!(stream.next_message().await.is_none(), "the end of a resumable stream is no error");

        let (id, get_count) = (priming_event.id.unwrap(), mock.get_requests_by_method("GET").len());
        let other = sidecar.create_client("user-2", "").initialize().await;
        for invalid_client in [
            other.with_header("last-event-id", &id),
            client.initialize().await.with_header("last-event-id", &id),
            client.with_header("last-event-id", "raw-7"),
        ] {
            assert_eq!(invalid_client.send_empty_request("GET").await.status, 400);
        }
        assert_eq!(mock.get_requests_by_method("GET").len(), get_count);

        let (mut resumed, upstream) = (
            client.with_port(replica.port).with_header("last-event-id", &id).open_get_stream().await,
            mock.wait_for_stream().await,
        );
        assert_eq!(upstream.request.get_header("last-event-id"), "raw-7");
        upstream.send_with_id("raw-8", response).await;
        let message = resumed.next_message().await.unwrap();
        assert_eq!((&message["id"], message.to_string().contains(CARD)), (&json!(1), !is_withheld));
        assert_eq!(replica.get_record(&resumed.request_id())["tool"], tool);
    }
}

#[tokio::test]
async fn get_stream_drops_responses_and_unauthorized_updates() {
    let mock = start_streaming_mock().await;
    let (_sidecar, client) = start_sidecar(&mock, "resources: {'file:///open/*': {anyone: true}}").await;
    let (mut stream, upstream) = (client.initialize().await.open_get_stream().await, mock.wait_for_stream().await);
    upstream.send(build_response(&json!(1), json!({"tools": [build_tool("hidden", json!({}))]}))).await;
    upstream.send_notification("notifications/resources/updated", json!({"uri": "file:///closed/a"})).await;
    upstream.send_notification("notifications/tasks/status", json!({"taskId": "someone-elses"})).await;
    upstream.send_notification("notifications/resources/updated", json!({"uri": "file:///open/a"})).await;
    assert_eq!(stream.next_message().await.unwrap()["params"]["uri"], "file:///open/a");
}

#[tokio::test]
async fn task_is_bound_to_its_user_and_original_output_rule() {
    let mock = Mock::start(|received| {
        let (is_stateless, id) = (!received.get_header("mcp-method").is_empty(), &received.json["params"]["taskId"]);
        let related = json!({"io.modelcontextprotocol/related-task": {"taskId": id}});
        match received.method() {
            "tools/call" if is_stateless => {
                reply_with_result(received, json!({"resultType": "task", "taskId": format!("raw-{}", received.tool())}))
            }
            "tools/call" => {
                reply_with_result(received, json!({"task": {"taskId": format!("raw-{}", received.tool())}}))
            }
            "tasks/get" => reply_with_result(
                received,
                json!({"taskId": id, "status": "completed", "result": build_text_result(CARD)}),
            ),
            "tasks/result" => {
                reply_with_result(received, json!({"content": [{"type": "text", "text": CARD}], "_meta": related}))
            }
            "tasks/list" => {
                reply_with_result(received, json!({"tasks": [{"taskId": "raw-others"}, {"taskId": "raw-lax"}]}))
            }
            _ => None,
        }
    })
    .await
    .with_tool_names(&["strict", "lax"]);
    let (sidecar, client) = start_sidecar(&mock, TWO_RULES).await;
    let replica = sidecar.setup.create_replica("second").start().await;
    let mut lax_id = Value::Null;
    for (tool, outcome) in [("strict", "output_sanitization_failed"), ("lax", "allowed")] {
        let id = client.call_tool(tool, json!({})).await.json["result"]["task"]["taskId"].clone();
        assert_eq!(client.send(to_stateless(build_call(tool, json!({})))).await.json["result"]["taskId"], id);
        let previous_count = mock.requests().len();
        for method in ["tasks/get", "tasks/result", "tasks/cancel"] {
            assert_eq!(
                sidecar.create_client("user-2", "").send(build_request(method, json!({"taskId": id}))).await.json["error"]
                    ["code"],
                -32602
            );
            assert_eq!(
                client.send(build_request(method, json!({"taskId": "raw-lax"}))).await.outcome(),
                "invalid_request"
            );
        }
        assert_eq!(mock.requests().len(), previous_count);
        for message in [
            build_request("tasks/result", json!({"taskId": id})),
            to_stateless(build_request("tasks/get", json!({"taskId": id}))),
        ] {
            let reply = client.with_port(replica.port).send(message).await;
            assert_eq!(
                (reply.outcome(), reply.text.contains("raw-"), reply.text.contains(id.as_str().unwrap())),
                (outcome, false, tool == "lax")
            );
        }
        assert_eq!(
            mock.get_requests_by_method("tasks/get").pop().unwrap().get_header("mcp-name"),
            format!("raw-{tool}")
        );
        lax_id = id;
    }
    assert_eq!(
        client.send(build_request("tasks/list", json!({}))).await.json["result"]["tasks"],
        json!([{"taskId": lax_id}])
    );
    assert_eq!(
        sidecar.create_client("user-2", "").send(build_request("tasks/list", json!({}))).await.json["result"]["tasks"],
        json!([])
    );
}

#[tokio::test]
async fn request_state_is_bound_to_user_and_call_and_continuations_are_rate_limited() {
    let mock = Mock::start_with_call_script(|received| {
        reply_with_result(received, json!({"resultType": "input_required", "requestState": format!("card={CARD}")}))
    })
    .await
    .with_tool_names(&["a", "b"]);
    let (sidecar, client) = start_sidecar(&mock, "tools: {'*': {anyone: true, rate_limit: 2/hour}}").await;
    let first = client.send(to_stateless(build_call("a", json!({"sum": 1})))).await;
    assert!(first.outcome() == "allowed" && !first.text.contains(CARD));
    let state = first.json["result"]["requestState"].as_str().unwrap();
    let build_continuation = |tool, sum: u32, state: &str| {
        to_stateless(build_request(
            "tools/call",
            json!({"name": tool, "arguments": {"sum": sum}, "requestState": state}),
        ))
    };
    for (sender, message) in [
        (&sidecar.create_client("user-2", ""), build_continuation("a", 1, state)),
        (&client, build_continuation("b", 1, state)),
        (&client, build_continuation("a", 9, state)),
        (&client, build_continuation("a", 1, "card=1")),
    ] {
        assert_eq!(sender.send(message).await.json["error"]["code"], -32602);
    }
    assert_eq!(mock.calls().len(), 1);
    assert_eq!(client.send(build_continuation("a", 1, state)).await.outcome(), "allowed");
    assert_eq!(mock.calls()[1].json["params"]["requestState"], format!("card={CARD}"));
    assert_eq!(client.send(build_continuation("a", 1, state)).await.outcome(), "rate_limit_exceeded");
}

#[tokio::test]
async fn sessionless_cancellation_and_response_reach_only_the_same_user_call() {
    let mock = start_streaming_mock().await;
    let (sidecar, first) = start_sidecar(&mock, TWO_RULES).await;
    let (second, third) = (sidecar.create_client("user-2", ""), sidecar.create_client("user-3", ""));
    let (mut stream, upstream) = (first.open_stream(build_call("lax", json!({}))).await, mock.wait_for_stream().await);
    let (_other, other_upstream) =
        (second.open_stream(build_call("lax", json!({}))).await, mock.wait_for_stream().await);
    for client in [&third, &second] {
        assert_eq!(
            client.send(build_notification("notifications/cancelled", json!({"requestId": 1}))).await.status,
            202
        );
    }
    let cancelled: Vec<_> = mock
        .get_requests_by_method("notifications/cancelled")
        .iter()
        .map(|received| received.json["params"]["requestId"].clone())
        .collect();
    assert!(cancelled == [other_upstream.request.json["id"].clone()] && cancelled[0] != upstream.request.json["id"]);

    upstream.send(build_server_request("q", "elicitation/create", json!({"message": "Pay?"}))).await;
    let (id, accept) = (stream.next_message().await.unwrap()["id"].clone(), json!({"action": "accept"}));
    assert_eq!(
        (
            second.send(build_response(&id, accept.clone())).await.status,
            second.send(build_response(&json!("q"), accept.clone())).await.status
        ),
        (400, 400)
    );
    assert_eq!(first.send(build_response(&id, accept.clone())).await.status, 202);
    assert_eq!(
        mock.get_requests_by_method("POST").iter().map(|received| &received.json).collect::<Vec<_>>(),
        [&build_response(&json!("q"), accept)]
    );
}

#[tokio::test]
async fn colliding_request_id_on_another_replica_receives_no_foreign_result() {
    let mock = start_streaming_mock().await;
    let (sidecar, client) = start_sidecar(&mock, TWO_RULES).await;
    let (replica, client) = (sidecar.setup.create_replica("second").start().await, client.initialize().await);
    let mut open_streams = Vec::new();
    for _ in 0..2 {
        let strict = (client.open_stream(build_call("strict", json!({}))).await, mock.wait_for_stream().await);
        let mut colliding_call = build_call("lax", json!({}));
        colliding_call["id"] = strict.1.request.json["id"].clone();
        let (mut stream, lax) =
            (client.with_port(replica.port).open_stream(colliding_call.clone()).await, mock.wait_for_stream().await);
        lax.send(strict.1.request.build_response(build_text_result(CARD))).await;
        lax.finish(build_text_result("own")).await;
        assert_eq!(
            stream.next_message().await.unwrap(),
            build_response(&colliding_call["id"], build_text_result("own"))
        );
        open_streams.push(strict);
    }
    let alias = &open_streams[1].1.request.json["id"];
    client.send(json!({"jsonrpc": "2.0", "id": alias, "method": "ping"})).await;
    assert!(alias.is_string() && mock.get_requests_by_method("ping")[0].json["id"] != *alias);
}

#[tokio::test]
async fn resource_condition_applies_to_subscriptions_in_every_revision() {
    let mock = Mock::start_default().await;
    let policy = "resources: {'file:///*': {anyone: true, when: 'token.sub == \"owner\"'}}";
    let (sidecar, client) = start_sidecar(&mock, policy).await;
    let subscriptions = [
        build_request("resources/subscribe", json!({"uri": "file:///a"})),
        to_stateless(build_request(
            "subscriptions/listen",
            json!({"notifications": {"resourceSubscriptions": ["file:///a"]}}),
        )),
    ];
    for message in subscriptions.clone() {
        assert_eq!(client.send(message).await.outcome(), "forbidden");
    }
    mock.assert_nothing_forwarded();
    for message in subscriptions {
        assert_eq!(sidecar.create_client("owner", "").send(message).await.outcome(), "allowed");
    }
}

#[tokio::test]
async fn reused_task_id_does_not_retain_a_less_restrictive_rule() {
    let mock = Mock::start(|received| match received.method() {
        "tools/call" => reply_with_result(received, json!({"task": {"taskId": "1"}})),
        "tasks/result" => reply_with_result(received, build_text_result(CARD)),
        _ => None,
    })
    .await
    .with_tool_names(&["strict", "lax"]);
    let (_sidecar, client) = start_sidecar(&mock, TWO_RULES).await;
    let create_task =
        async |client: &Client, tool| client.call_tool(tool, json!({})).await.json["result"]["task"].clone();
    let fetch_result =
        async |client: &Client, task| client.send(build_request("tasks/result", task)).await.outcome().to_owned();
    for (first, second) in [(client.initialize().await, client.initialize().await), (client.clone(), client.clone())] {
        let lax = create_task(&first, "lax").await;
        assert_eq!(fetch_result(&first, lax.clone()).await, "allowed");
        let (strict, previous_count) = (create_task(&second, "strict").await, mock.requests().len());
        assert_eq!(
            (fetch_result(&second, lax).await.as_str(), mock.requests().len()),
            ("invalid_request", previous_count)
        );
        assert_eq!(fetch_result(&second, strict).await, "output_sanitization_failed");
    }
}
