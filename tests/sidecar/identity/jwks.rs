//! JWKS filtering, discovery, rotation and provider outages.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use callward::dev::TokenSigner;
use futures_util::future::join_all;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use rcgen::KeyPair;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

fn sign_token(algorithm: Algorithm, id: &str, key: &EncodingKey, claims: &Value) -> String {
    let mut header = Header::new(algorithm);
    header.kid = Some(id.into());
    jsonwebtoken::encode(&header, claims, key).unwrap()
}

/// Returns the JWK of `key` without `alg`, as many providers publish it, merged with `overrides`.
fn build_jwk(key: &EncodingKey, algorithm: Algorithm, overrides: Value) -> Value {
    let mut jwk = serde_json::to_value(Jwk::from_encoding_key(key, algorithm).unwrap()).unwrap();
    jwk.as_object_mut().unwrap().remove("alg");
    jwk.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    jwk
}

#[tokio::test]
async fn only_signing_keys_of_a_mixed_jwks_verify_tokens() {
    use Algorithm::*;
    let generate = |algorithm| KeyPair::generate_for(algorithm).unwrap();
    let rsa = EncodingKey::from_rsa_pem(generate(&rcgen::PKCS_RSA_SHA256).serialize_pem().as_bytes()).unwrap();
    let p384 = EncodingKey::from_ec_der(&generate(&rcgen::PKCS_ECDSA_P384_SHA384).serialize_der());
    let (edwards, secret) = (generate(&rcgen::PKCS_ED25519), [7; 32]);
    let keys = json!({"keys": [
        {"kty": "future", "kid": "rsa"},
        {"kty": "oct", "kid": "oct", "k": URL_SAFE_NO_PAD.encode(secret)},
        build_jwk(&rsa, RS256, json!({"kid": "enc", "use": "enc"})),
        build_jwk(&rsa, RS256, json!({"kid": "wrap", "key_ops": ["wrapKey"]})),
        build_jwk(&rsa, RS256, json!({"kid": "oaep", "alg": "RSA-OAEP"})),
        build_jwk(&rsa, RS256, json!({"kid": "fixed", "alg": "RS256"})),
        build_jwk(&rsa, RS256, json!({"kid": "rsa"})),
        build_jwk(&p384, ES384, json!({"kid": "p384"})),
        {"kty": "OKP", "crv": "Ed25519", "kid": "ed", "x": URL_SAFE_NO_PAD.encode(edwards.public_key_raw())},
    ]});
    let mock = Mock::start_default().await;
    let setup = Setup::new(&mock.url, OPEN_POLICY);
    setup.write("jwks.json", keys.to_string());
    let sidecar = setup.start().await;
    let status = async |algorithm, id, key: &EncodingKey| {
        let token = sign_token(algorithm, id, key, &sidecar.setup.build_claims("u", ""));
        sidecar.create_client("", "").with_token(&token).call_tool("echo", json!({})).await.status
    };
    let (hmac, edwards) =
        (EncodingKey::from_secret(&secret).unwrap(), EncodingKey::from_ed_der(&edwards.serialize_der()));
    for (algorithm, id, key) in [
        (HS256, "oct", &hmac),
        (HS256, "rsa", &hmac),
        (RS256, "enc", &rsa),
        (RS256, "wrap", &rsa),
        (RS256, "oaep", &rsa),
        (PS256, "fixed", &rsa),
    ] {
        assert_eq!(status(algorithm, id, key).await, 401, "{algorithm:?} {id}");
    }
    mock.assert_nothing_forwarded();
    for (algorithm, id, key) in [
        (RS256, "rsa", &rsa),
        (RS512, "rsa", &rsa),
        (PS256, "rsa", &rsa),
        (ES384, "p384", &p384),
        (EdDSA, "ed", &edwards),
    ] {
        assert_eq!(status(algorithm, id, key).await, 200, "{algorithm:?} {id}");
    }
}

/// Starts a provider that publishes `keys`, and returns 503 while that list is empty.
async fn start_provider(keys: &Arc<Mutex<Vec<Value>>>) -> Mock {
    let keys = keys.clone();
    Mock::start(move |seen| {
        let base = format!("https://{}", seen.get_header("host"));
        Some(match (seen.path.as_str(), keys.lock().clone()) {
            ("/realm/.well-known/openid-configuration", _) => {
                build_json_reply(200, &json!({"issuer": format!("{base}/realm"), "jwks_uri": format!("{base}/keys")}))
            }
            (_, keys) if keys.is_empty() => build_raw_reply(503, "text/plain", ""),
            (_, keys) => build_json_reply(200, &json!({"keys": keys})),
        })
    })
    .await
}

#[tokio::test]
async fn unknown_keys_cause_rate_limited_fetches_and_an_outage_keeps_cached_keys() {
    let (mock, keys) = (Mock::start_default().await, Arc::default());
    let (idp, setup) = (start_provider(&keys).await, Setup::new(&mock.url, OPEN_POLICY));
    keys.lock().push(setup.signer.jwk());
    let sidecar = setup.with_config("issuers.0.jwks", json!(idp.url)).start().await;
    wait_until("the first fetch", async || sidecar.fetch_admin("/readyz").await.0 == 200).await;
    let (old, claims) =
        (sidecar.create_client("u", "").with_http2().with_keep_alive().await, sidecar.setup.build_claims("u", ""));
    assert_eq!((old.call_tool("echo", json!({})).await.status, idp.requests().len()), (200, 1));

    let next = TokenSigner::generate().unwrap();
    *keys.lock() = vec![next.jwk()];
    let new = old.with_token(&next.sign(&claims).unwrap());
    assert_eq!((new.call_tool("echo", json!({})).await.status, idp.requests().len()), (200, 2));
    assert_eq!(
        old.call_tool("echo", json!({})).await.status,
        401,
        "a cached token is rejected once its key is removed"
    );

    keys.lock().clear();
    let (unknown_key, started) =
        (EncodingKey::from_ec_pem(TokenSigner::generate().unwrap().pem().as_bytes()).unwrap(), get_unix_time());
    let flood =
        (0..1000).map(|id| old.with_token(&sign_token(Algorithm::ES256, &id.to_string(), &unknown_key, &claims)));
    assert!(
        join_all(flood.map(async |client| client.call_tool("echo", json!({})).await.status))
            .await
            .iter()
            .all(|status| *status == 401)
    );
    assert!(
        idp.requests().len() as u64 <= 3 + 2 * (get_unix_time() - started).div_ceil(5),
        "{} fetches",
        idp.requests().len()
    );

    let unknown_key = old.with_token(&sign_token(Algorithm::ES256, "stray", &unknown_key, &claims));
    wait_until("a failed fetch", async || {
        sidecar.get_record(unknown_key.call_tool("echo", json!({})).await.request_id())["reason"]
            .to_string()
            .contains("503")
    })
    .await;
    let unseen = old.with_token(&next.sign(&sidecar.setup.build_claims("another", "")).unwrap());
    assert_eq!(unseen.call_tool("echo", json!({})).await.status, 200);
    wait_until("the metric", async || sidecar.sum_metric(&["reload_failures", "keys"]).await > 0.0).await;
}

/// Starts an HTTP proxy that tunnels only to `port` and appends each request header to `proxy_requests`.
async fn start_proxy(port: u16, proxy_requests: Arc<Mutex<String>>) -> u16 {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy_port = socket.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
            proxy_requests.lock().push_str(&head);
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut target = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move { drop(tokio::io::copy_bidirectional(&mut stream, &mut target).await) });
        }
    });
    proxy_port
}

#[tokio::test]
async fn keys_are_discovered_over_tls_with_a_private_ca_and_through_a_proxy() {
    let (mock, keys, proxy_requests) = (Mock::start_default().await, Arc::default(), Arc::<Mutex<String>>::default());
    let (idp, setup) = (start_provider(&keys).await, Setup::new(&mock.url, OPEN_POLICY));
    keys.lock().push(setup.signer.jwk());
    let port = crate::over_tls::serve_tls(&idp, &setup).await;
    let (issuer, proxy) = (format!("https://localhost:{port}/realm"), start_proxy(port, proxy_requests.clone()).await);
    let settings = json!([{"issuer": issuer, "ca": "ca.pem", "proxy": format!("http://agent:word@127.0.0.1:{proxy}")}]);
    let token = setup.issue_token_with_claims("u", "", json!({"iss": issuer}));

    let untrusting =
        setup.create_replica("untrusting").with_config("issuers", json!([{"issuer": issuer}])).start().await;
    let refused = untrusting.create_client("", "").with_token(&token).call_tool("echo", json!({})).await;
    assert!(untrusting.get_record(refused.request_id())["reason"].to_string().contains("UnknownIssuer"));
    assert!(proxy_requests.lock().is_empty());

    let sidecar = setup.with_config("issuers", settings).start().await;
    assert_eq!(
        sidecar.create_client("", "").with_token(&token).call_tool("echo", json!({})).await.outcome(),
        "allowed"
    );
    assert!(
        proxy_requests.lock().contains(&format!("CONNECT localhost:{port} "))
            && proxy_requests.lock().contains("Basic YWdlbnQ6d29yZA==")
    );
}
