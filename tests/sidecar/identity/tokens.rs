//! Token validation, with the claim formats of real identity providers.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use callward::dev::TokenSigner;

use crate::harness::*;

const POLICY: &str = "
tools:
  echo: {scopes: [read, write]}
  approve: {roles: [finance, auditor]}
  own: {anyone: true, when: args.account in token.accounts}";

async fn start_bank_mock() -> Mock {
    Mock::start_default().await.with_tool_names(&["echo", "approve", "own"])
}

async fn call_with_claims(sidecar: &Sidecar, tool: &str, claims: Value) -> String {
    let client = sidecar.create_client("u", "").with_token(&sidecar.setup.issue_token_with_claims("u", "", claims));
    client.call_tool(tool, json!({"account": "A-1"})).await.outcome().to_owned()
}

#[tokio::test]
async fn invalid_token_is_rejected_with_401_and_an_audited_reason() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let with = |changes| sidecar.setup.issue_token_with_claims("u", "", changes);
    let claims = sidecar.setup.build_claims("u", "");
    let unsigned =
        format!("{}.{}.", URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#), URL_SAFE_NO_PAD.encode(claims.to_string()));
    let forged =
        [with(json!({"sub": "other"})).rsplit_once('.').unwrap().0, ".", with(json!({})).rsplit_once('.').unwrap().1]
            .concat();
    for (token, cause) in [
        (with(json!({"aud": ["account"]})), "aud is [account]; expected one of [https://tools.test/mcp]"),
        (with(json!({"aud": null})), "aud is []"),
        (with(json!({"iss": null})), "iss is missing"),
        (with(json!({"iss": [ISSUER]})), "iss is missing or not a string"),
        (with(json!({"iss": "https://other.test"})), "iss is https://other.test; expected"),
        (with(json!({"exp": null})), "exp is missing"),
        (with(json!({"exp": get_unix_time() - 1})), "expired"),
        (with(json!({"exp": get_unix_time() * 1000})), "exp is not a time in seconds"),
        (with(json!({"nbf": get_unix_time() + 600})), "not valid yet: the claim nbf"),
        (with(json!({"iat": get_unix_time() + 600})), "not valid yet: the claim iat"),
        (with(json!({"sub": null})), "sub is missing"),
        (with(json!({"sub": ""})), "sub is missing or empty"),
        (with(json!({"typ": "Refresh"})), "expected an access token"),
        (with(json!({"cnf": {"jkt": "x"}})), "something other than a certificate"),
        (TokenSigner::generate().unwrap().sign(&claims).unwrap(), "no ES256 signing key"),
        (forged, "signature does not verify"),
        (unsigned, "alg is not supported"),
        ("2YotnFZFEjr1zCsicMWpAA".into(), "opaque or encrypted, not a signed JWT; have the provider issue JWT"),
    ] {
        let reply = client.with_token(&token).call_tool("echo", json!({})).await;
        assert_eq!((reply.status, reply.outcome()), (401, "unauthenticated"), "{cause}");
        assert!(
            reply.get_header("www-authenticate").contains(r#"error="invalid_token""#) && !reply.text.contains("claim")
        );
        let record = sidecar.get_record(reply.request_id());
        assert!(record["reason"].as_str().unwrap().contains(cause), "{record}");
        assert!(!record.to_string().contains(&token));
    }
    assert_eq!(
        client.with_appended_header("authorization", "Bearer other").call_tool("echo", json!({})).await.status,
        401
    );
    mock.assert_nothing_forwarded();
}

#[tokio::test]
async fn www_authenticate_has_the_metadata_url_and_the_scopes() {
    let mock = start_bank_mock().await;
    let (sidecar, client) = start_sidecar(&mock, POLICY).await;
    let (anonymous, location) = (client.with_header("authorization", ""), "/.well-known/oauth-protected-resource/mcp");
    let pointer = format!(r#"resource_metadata="https://tools.test{location}""#);
    assert_eq!(
        anonymous.call_tool("echo", json!({})).await.get_header("www-authenticate"),
        format!(r#"Bearer scope="read write", {pointer}"#)
    );
    let short = client.call_tool("echo", json!({})).await;
    assert_eq!(short.status, 403);
    assert_eq!(
        short.get_header("www-authenticate"),
        format!(r#"Bearer error="insufficient_scope", scope="read write", {pointer}"#)
    );
    for path in [location, "/.well-known/oauth-protected-resource"] {
        let metadata = anonymous.with_path(path).send_empty_request("GET").await.json;
        assert_eq!((&metadata["resource"], &metadata["authorization_servers"]), (&json!(AUDIENCE), &json!([ISSUER])));
        assert_eq!(metadata["scopes_supported"], json!(["read", "write"]));
    }
    let changed = sidecar.setup.clone().with_config("servers.bank.advertised_scopes", json!(["api://bank/.default"]));
    sidecar.reload(|_| drop(changed.with_config("servers.bank.scope_refusal", json!("result")).save_config())).await;
    assert_eq!(
        anonymous.with_path(location).send_empty_request("GET").await.json["scopes_supported"],
        json!(["api://bank/.default"])
    );
    let as_result = client.call_tool("echo", json!({})).await;
    assert_eq!(
        (as_result.status, as_result.outcome(), &as_result.json["result"]["isError"]),
        (200, "insufficient_scope", &json!(true))
    );
    mock.assert_nothing_forwarded();
}

#[tokio::test]
async fn scopes_roles_and_audiences_are_read_in_each_form_that_providers_use() {
    let mock = start_bank_mock().await;
    let role_claims =
        json!(["roles", "realm_access.roles", "resource_access.tools.example.roles", "https://bank.example/roles"]);
    let setup = Setup::new(&mock.url, POLICY).with_config("issuers.0.role_claims", role_claims);
    let sidecar = setup.with_config("servers.bank.audiences", json!(["api://bank"])).start().await;
    for claims in [
        json!({"scope": "openid read write", "aud": ["account", AUDIENCE]}),
        json!({"scope": null, "scp": "read write", "aud": "api://bank"}),
        json!({"scope": null, "scp": ["write", "read"]}),
        json!({"scope": "read write", "iat": get_unix_time() + 20, "nbf": get_unix_time() + 20}),
    ] {
        assert_eq!(call_with_claims(&sidecar, "echo", claims).await, "allowed");
    }
    for claims in [
        json!({"roles": ["auditor"]}),
        json!({"realm_access": {"roles": ["offline_access", "finance"]}}),
        json!({"resource_access": {"tools.example": {"roles": ["finance"]}}}),
        json!({"https://bank.example/roles": ["finance"]}),
    ] {
        assert_eq!(call_with_claims(&sidecar, "approve", claims).await, "allowed");
    }
    assert_eq!(call_with_claims(&sidecar, "echo", json!({"scope": "read writer"})).await, "insufficient_scope");
    assert_eq!(
        call_with_claims(&sidecar, "approve", json!({"roles": ["teller"], "scope": "finance"})).await,
        "forbidden"
    );
    assert_eq!(mock.calls().len(), 8);
}

#[tokio::test]
async fn condition_restricts_a_caller_to_the_accounts_in_the_token() {
    let mock = start_bank_mock().await;
    let (sidecar, _) = start_sidecar(&mock, POLICY).await;
    assert_eq!(call_with_claims(&sidecar, "own", json!({"accounts": ["A-2"]})).await, "forbidden");
    assert_eq!(call_with_claims(&sidecar, "own", json!({})).await, "forbidden");
    let client = sidecar.create_client("u", "").with_token(&sidecar.setup.issue_token_with_claims(
        "u",
        "",
        json!({"accounts": ["A-1"]}),
    ));
    assert_eq!(client.call_tool("own", json!({"account": "A-1", "Account": "A-2"})).await.outcome(), "invalid_request");
    mock.assert_nothing_forwarded();
    assert_eq!(client.call_tool("own", json!({"account": "A-1"})).await.outcome(), "allowed");
}

#[tokio::test]
async fn users_only_rejects_the_machine_tokens_of_each_provider() {
    let mock = Mock::start_default().await;
    let sidecar = Setup::new(&mock.url, OPEN_POLICY).with_config("issuers.0.users_only", json!(true)).start().await;
    for machine in [
        json!({"client_id": "u"}),
        json!({"azp": "app", "preferred_username": "service-account-app"}),
        json!({"tid": "t", "oid": "o", "roles": ["Tools.All"]}),
        json!({"idtyp": "app"}),
        json!({"cid": "app"}),
        json!({"sub": "app@clients"}),
    ] {
        assert_eq!(call_with_claims(&sidecar, "echo", machine).await, "unauthenticated");
    }
    mock.assert_nothing_forwarded();
    for person in
        [json!({"client_id": "app"}), json!({"tid": "t", "oid": "o", "scp": "read"}), json!({"cid": "app", "uid": "1"})]
    {
        assert_eq!(call_with_claims(&sidecar, "echo", person).await, "allowed");
    }
}

#[tokio::test]
async fn user_name_in_chinese_reaches_the_upstream_percent_encoded() {
    let mock = Mock::start_default().await;
    let sidecar = Setup::new(&mock.url, OPEN_POLICY).with_config("issuers.0.user_claim", json!("name")).start().await;
    assert_eq!(call_with_claims(&sidecar, "echo", json!({"name": "测试 100%\r\nx-admin: 1"})).await, "allowed");
    assert_eq!(mock.calls()[0].get_header("x-forwarded-user"), "%E6%B5%8B%E8%AF%95%20100%25%0D%0Ax-admin:%201");
    assert_eq!(sidecar.audit_records().last().unwrap()["user"], "测试 100%\r\nx-admin: 1");
}

#[tokio::test]
async fn cached_token_is_rejected_after_expiry() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let expiry = get_unix_time() + 8;
    let client = client.with_token(&sidecar.setup.issue_token_with_claims("u", "", json!({"exp": expiry})));
    assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
    wait_until("the expiry", async || get_unix_time() >= expiry).await;
    assert_eq!(client.call_tool("echo", json!({})).await.status, 401);
    assert_eq!(mock.calls().len(), 1);
}

#[tokio::test]
async fn keys_and_users_are_isolated_by_issuer() {
    let (mock, other) = (Mock::start_default().await, TokenSigner::generate().unwrap());
    let issuers = json!([{"issuer": ISSUER, "jwks": "jwks.json"}, {"issuer": "https://b.test", "jwks": "b.json"}, {"issuer": "https://c.test", "jwks": "b.json"}]);
    let setup =
        Setup::new(&mock.url, "tools: {echo: {anyone: true, rate_limit: 1/hour}}").with_config("issuers", issuers);
    setup.write("b.json", json!({"keys": [other.jwk()]}).to_string());
    let sidecar = setup.with_config("servers.bank.issuers", json!([ISSUER, "https://b.test"])).start().await;
    let signed_by_other = async |issuer: &str| {
        let mut claims = sidecar.setup.build_claims("same", "");
        claims["iss"] = json!(issuer);
        sidecar
            .create_client("", "")
            .with_token(&other.sign(&claims).unwrap())
            .call_tool("echo", json!({}))
            .await
            .outcome()
            .to_owned()
    };
    assert_eq!(signed_by_other(ISSUER).await, "unauthenticated", "one issuer's key must not sign for another");
    assert_eq!(signed_by_other("https://c.test").await, "unauthenticated", "this server does not trust that issuer");
    mock.assert_nothing_forwarded();
    assert_eq!(signed_by_other("https://b.test").await, "allowed");
    assert_eq!(
        sidecar.create_client("same", "").call_tool("echo", json!({})).await.outcome(),
        "allowed",
        "the same subject is another user here"
    );
}

#[tokio::test]
async fn preflight_from_an_allowed_origin_needs_no_token_and_a_foreign_origin_is_refused() {
    let mock = Mock::start_default().await;
    let sidecar = Setup::new(&mock.url, OPEN_POLICY)
        .with_config("servers.bank.allowed_origins", json!(["https://app.test"]))
        .start()
        .await;
    let client = sidecar.create_client("u", "");
    let foreign = client.with_header("origin", "https://app.test.example");
    assert_eq!(
        (foreign.call_tool("echo", json!({})).await.status, foreign.send_empty_request("OPTIONS").await.status),
        (403, 403)
    );
    let own = client.with_header("origin", "https://app.test");
    let preflight = own
        .with_header("authorization", "")
        .with_header("access-control-request-headers", "authorization")
        .send_empty_request("OPTIONS")
        .await;
    assert_eq!((preflight.status, preflight.get_header("access-control-allow-origin")), (204, "https://app.test"));
    assert_eq!(preflight.get_header("access-control-allow-headers"), "authorization");
    mock.assert_nothing_forwarded();
    assert!(
        own.call_tool("echo", json!({})).await.get_header("access-control-expose-headers").contains("mcp-session-id")
    );
}
