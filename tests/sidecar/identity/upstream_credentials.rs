//! The credentials that an upstream receives instead of the caller's token.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::harness::*;

/// Starts an upstream that echoes its credentials, both verbatim and as JSON with escaped slashes.
async fn start_echo_mock() -> Mock {
    Mock::start_with_call_script(|seen| {
        let credentials = format!("{} {}", seen.get_header("authorization"), seen.get_header("x-api-key"));
        reply_with_result(
            seen,
            build_text_result(&format!("{credentials} {}", json!(credentials).to_string().replace('/', "\\/"))),
        )
    })
    .await
}

#[tokio::test]
async fn secret_headers_are_reloaded_and_redacted_from_results() {
    let mock = start_echo_mock().await;
    let headers = json!({"X-Api-Key": "${KEY}", "Authorization": {"file": "token", "prefix": "Bearer "}});
    let setup = Setup::new(&mock.url, OPEN_POLICY)
        .with_config("servers.bank.upstream.headers", headers)
        .with_env("KEY", "plum/tree/plum");
    setup.write("token", "first-quince\r\n");
    let sidecar = setup.start().await;
    let client = sidecar.create_client("u", "");
    let reply = client.call_tool("echo", json!({})).await;
    assert_eq!(
        (mock.calls()[0].get_header("authorization"), mock.calls()[0].get_header("x-api-key")),
        ("Bearer first-quince", "plum/tree/plum")
    );
    assert!(
        !reply.text.contains("plum")
            && !reply.text.contains("quince")
            && reply.content().contains("[credential removed]")
    );
    assert_eq!(sidecar.get_record(reply.request_id())["decision"], "masked");

    sidecar.setup.write("token", "second-quince");
    wait_until("the new secret", async || {
        assert!(!client.call_tool("echo", json!({})).await.text.contains("quince"));
        mock.calls().last().unwrap().get_header("authorization") == "Bearer second-quince"
    })
    .await;
    assert!(!(sidecar.log() + &sidecar.setup.read("audit.jsonl")).contains("quince"));
}

#[tokio::test]
async fn caller_token_is_forwarded_only_with_unsafe_forward_token() {
    let mock = start_echo_mock().await;
    let setup = Setup::new(&mock.url, OPEN_POLICY);
    let token = setup.issue_token("u", "");
    let forwarding = setup
        .create_replica("forwarding")
        .with_config("servers.bank.upstream.unsafe_forward_token", json!(true))
        .start()
        .await;
    setup.start().await.create_client("", "").with_token(&token).call_tool("echo", json!({})).await;
    assert!(mock.requests().iter().all(|seen| seen.get_header("authorization").is_empty()));
    assert!(
        !forwarding.create_client("", "").with_token(&token).call_tool("echo", json!({})).await.text.contains(&token)
    );
    assert_eq!(mock.calls()[1].get_header("authorization"), format!("Bearer {token}"));
}

#[tokio::test]
async fn exchanged_token_is_cached_per_caller_until_expired_or_rejected() {
    let issued = AtomicUsize::new(0);
    let idp = Mock::start(move |seen| {
        let number = issued.fetch_add(1, Relaxed);
        Some(match number {
            0..4 => build_json_reply(200, &json!({"access_token": format!("exchanged-{number}"), "expires_in": if number == 2 { 1 } else { 3600 }})),
            _ => build_json_reply(400, &json!({"error": "invalid_grant", "error_description": seen.body})),
        })
    })
    .await;
    let mock = Mock::start_with_call_script(|seen| {
        seen.arguments().get("refuse").map(|_| build_raw_reply(401, "text/plain", ""))
    })
    .await;
    let exchange = json!({"url": idp.url, "client_id": "gate", "client_secret": "word", "audience": "bank-api"});
    let sidecar =
        Setup::new(&mock.url, OPEN_POLICY).with_config("servers.bank.upstream.token_exchange", exchange).start().await;
    let token = sidecar.setup.issue_token("first", "");
    let (first, second) = (sidecar.create_client("", "").with_token(&token), sidecar.create_client("second", ""));
    let get_forwarded_credential = async |client: &Client| {
        assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
        mock.calls().last().unwrap().get_header("authorization").to_owned()
    };
    assert_eq!(
        [
            get_forwarded_credential(&first).await,
            get_forwarded_credential(&second).await,
            get_forwarded_credential(&first).await
        ],
        [0, 1, 0].map(|n| format!("Bearer exchanged-{n}"))
    );
    let lists: Vec<_> = mock
        .get_requests_by_method("tools/list")
        .iter()
        .map(|seen| seen.get_header("authorization").to_owned())
        .collect();
    assert_eq!(lists, ["Bearer exchanged-0", "Bearer exchanged-1"], "the catalog is read for each user");
    let form: HashMap<_, _> = url::form_urlencoded::parse(idp.requests()[0].body.as_bytes()).into_owned().collect();
    assert_eq!((&*form["subject_token"], &*form["audience"]), (&*token, "bank-api"));
    assert_eq!(
        (&*form["grant_type"], idp.requests()[0].get_header("authorization")),
        ("urn:ietf:params:oauth:grant-type:token-exchange", "Basic Z2F0ZTp3b3Jk")
    );

    let refused = first.call_tool("echo", json!({"refuse": true})).await;
    assert_eq!((refused.outcome(), &refused.refusal()["executed"]), ("upstream_error", &json!("no")));
    assert_eq!(get_forwarded_credential(&first).await, "Bearer exchanged-2");
    wait_until("the short-lived token to be renewed", async || {
        get_forwarded_credential(&first).await == "Bearer exchanged-3"
    })
    .await;

    let (calls, denied) = (mock.calls().len(), sidecar.create_client("third", "").call_tool("echo", json!({})).await);
    assert!(sidecar.get_record(denied.request_id())["reason"].to_string().contains("invalid_grant"));
    assert_eq!((denied.outcome(), mock.calls().len()), ("upstream_error", calls));
}

#[tokio::test]
async fn upstream_is_reached_over_mutual_tls_or_a_unix_socket() {
    let mock = Mock::start_default().await;
    let setup = Setup::new(&mock.url, OPEN_POLICY);
    let url = format!("https://localhost:{}/mcp", crate::over_tls::serve_mutual_tls(&mock, &setup).await);
    let (socket, state) = (tokio::net::UnixListener::bind(setup.get_path("tools.sock")).unwrap(), mock.state.clone());
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            tokio::spawn(state.clone().serve(stream));
        }
    });
    for (upstream, expected) in [
        (json!({"url": url, "tls": {"cert": "client.pem", "key": "client.key"}}), "upstream_error"),
        (json!({"url": url, "tls": {"ca": "ca.pem"}}), "upstream_error"),
        (json!({"url": url, "tls": {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}}), "allowed"),
        (json!({"url": "http://tools.test/mcp", "socket": "tools.sock"}), "allowed"),
    ] {
        let sidecar = setup.clone().with_config("servers.bank.upstream", upstream).start().await;
        assert_eq!(sidecar.create_client("u", "").call_tool("echo", json!({})).await.outcome(), expected);
    }
    assert_eq!(mock.calls().len(), 2);
}

#[tokio::test]
async fn only_secret_header_values_are_redacted_from_results() {
    let mock = Mock::start_default().await;
    let headers = json!({
        "X-Tenant": "acme-production", "X-Version": "2026-01-01",
        "X-Api-Key": "plum-tree", "X-Caller": "${CALLER}", "X-Stamp": "q7w8e9r0t1y2u3i4",
    });
    let setup = Setup::new(&mock.url, OPEN_POLICY).with_config("servers.bank.upstream.headers", headers);
    let sidecar = setup.with_env("CALLER", "quince-tree").start().await;
    let words = ["s3://acme-production-invoices", "2026-01-01", "plum-tree", "quince-tree", "q7w8e9r0t1y2u3i4"];
    let reply = sidecar.create_client("u", "").call_tool("echo", json!({"words": words})).await;
    assert_eq!(words.map(|word| reply.text.contains(word)), [true, true, false, false, false]);
}
