//! Client certificate validation, and the effect of rotation, expiry and revocation on open connections.

use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use callward::dev::{CertificateAuthority, IssuedCertificate, TokenSigner};
use parking_lot::Mutex;
use rcgen::{CertificateRevocationListParams, CertifiedIssuer, KeyIdMethod, KeyPair, RevokedCertParams};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use time::{Duration, OffsetDateTime};

use crate::harness::*;

fn issue_with_serial(authority: &CertificateAuthority, serial: u64) -> IssuedCertificate {
    authority.issue_certificate(&["agent.test"], |params| params.serial_number = Some(serial.into())).unwrap()
}

fn create_crl(authority: &CertificateAuthority, serials: &[u64], valid_for: Duration) -> String {
    let now = OffsetDateTime::now_utc();
    let revoked = |serial: &u64| RevokedCertParams {
        serial_number: (*serial).into(),
        revocation_time: now,
        reason_code: None,
        invalidity_date: None,
    };
    let list = CertificateRevocationListParams {
        this_update: now - Duration::days(2),
        next_update: now + valid_for,
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: serials.iter().map(revoked).collect(),
        key_identifier_method: KeyIdMethod::Sha256,
    };
    list.signed_by(&authority.0).unwrap().pem().unwrap()
}

async fn is_accepted(client: &Client) -> bool {
    client.try_post(build_call("echo", json!({})).to_string()).await.is_ok_and(|reply| reply.status == 200)
}

async fn assert_handshake_fails(sidecar: &Sidecar, client: &Client, cause: &str) {
    // Handshake records are rate limited, so this retries until one is written.
    wait_until(cause, async || {
        assert!(client.try_post("{}").await.is_err(), "a handler was reached despite: {cause}");
        sleep_ms(100).await;
        sidecar
            .audit_records()
            .iter()
            .any(|record| record["method"] == "tls/handshake" && record["reason"].to_string().contains(cause))
    })
    .await;
}

async fn start_streaming_mock() -> Mock {
    Mock::start(|seen| (seen.http_method == "GET").then(Mock::open_manual_stream)?).await
}

#[tokio::test]
async fn invalid_client_certificate_fails_the_handshake() {
    let mock = Mock::start_default().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let issue_identity = |adjust: fn(&mut rcgen::CertificateParams)| {
        Some(sidecar.setup.authority.issue_certificate(&["agent.test"], adjust).unwrap())
    };
    for (identity, cause) in [
        (None, "sent no certificate"),
        (
            Some(issue_with_serial(&CertificateAuthority::new("another CA").unwrap(), 1)),
            "its issuer is unknown; add that CA",
        ),
        (
            issue_identity(|params| params.not_after = OffsetDateTime::now_utc() - Duration::minutes(1)),
            "it has expired; renew it",
        ),
        (
            issue_identity(|params| params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth]),
            "extendedKeyUsage=clientAuth",
        ),
    ] {
        assert_handshake_fails(&sidecar, &client.with_identity(identity.clone()), cause).await;
        assert!(client.with_identity(identity).with_http2().try_post("{}").await.is_err());
    }
    assert!(mock.requests().is_empty());
}

#[tokio::test]
async fn version_1_certificate_gets_a_record_with_the_cause_and_the_fix() {
    let mock = Mock::start_default().await;
    let (sidecar, _) = start_sidecar(&mock, OPEN_POLICY).await;
    sidecar.setup.write("ca.key", sidecar.setup.authority.0.key().serialize_pem());
    // Python's cryptography and newer OpenSSL make only version 3, so the version field is taken out by hand.
    let script = format!("{}/tests/peers/version_1_client.py", env!("CARGO_MANIFEST_DIR"));
    let mut command = tokio::process::Command::new(get_launcher_path("python"));
    let output = command.arg(script).arg(sidecar.url()).current_dir(sidecar.setup.directory()).output().await.unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout).trim(),
        "refused",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    sidecar
        .wait_for_record(|record| record["reason"].to_string().contains("X.509 version 1; issue it as version 3"))
        .await;
    assert!(mock.requests().is_empty());
}

#[tokio::test]
async fn certificate_names_are_matched_by_allow_clients_and_rules() {
    let mock = Mock::start_default().await.with_tool_names(&["echo", "pay"]);
    let policy = "tools: {echo: {anyone: true}, pay: {anyone: true, clients: ['spiffe://bank.test/payments/*']}}";
    let sidecar = Setup::new(&mock.url, policy)
        .with_config("tls.allow_clients", json!(["agent.test", "spiffe://bank.test/*"]))
        .start()
        .await;
    let create_client = |name| {
        sidecar
            .create_client("u", "")
            .with_identity(Some(sidecar.setup.authority.issue_certificate(&[name], |_| {}).unwrap()))
    };
    assert_handshake_fails(
        &sidecar,
        &create_client("agent.test.example"),
        "[agent.test.example] are not in tls.allow_clients",
    )
    .await;
    assert_eq!(create_client("agent.test").list_tool_names().await, ["echo"]);
    assert_eq!(create_client("spiffe://bank.test/crm/1").call_tool("pay", json!({})).await.outcome(), "forbidden");
    assert!(mock.calls().is_empty());
    assert_eq!(create_client("spiffe://bank.test/payments/1").call_tool("pay", json!({})).await.outcome(), "allowed");
}

#[tokio::test]
async fn bound_token_is_accepted_only_with_its_certificate() {
    let mock = Mock::start_default().await;
    let sidecar =
        Setup::new(&mock.url, OPEN_POLICY).with_config("issuers.0.require_bound_tokens", json!(true)).start().await;
    let certificate = CertificateDer::from_pem_slice(sidecar.setup.identity.certificate.as_bytes()).unwrap();
    let bound = json!({"cnf": {"x5t#S256": URL_SAFE_NO_PAD.encode(callward::crypto::sha256(&certificate))}});
    let unbound = sidecar.create_client("u", "");
    let client = unbound.with_token(&sidecar.setup.issue_token_with_claims("u", "", bound));
    assert!(is_accepted(&client).await);
    assert!(
        !is_accepted(&unbound).await
            && !is_accepted(&client.with_identity(Some(issue_with_serial(&sidecar.setup.authority, 2)))).await
    );
    assert_eq!(mock.calls().len(), 1);
}

#[tokio::test]
async fn symlink_swap_replaces_the_client_ca() {
    let (mock, next) = (Mock::start_default().await, CertificateAuthority::new("next CA").unwrap());
    let setup = Setup::new(&mock.url, OPEN_POLICY).with_config("tls.client_ca", json!("mounted.pem"));
    setup.write("first/ca.pem", setup.authority.pem());
    setup.write("second/ca.pem", next.pem());
    symlink("first", setup.get_path("..data")).unwrap();
    symlink("..data/ca.pem", setup.get_path("mounted.pem")).unwrap();
    let sidecar = setup.start().await;
    let old = sidecar.create_client("u", "");
    let (new, open) = (old.with_identity(Some(issue_with_serial(&next, 1))), old.with_keep_alive().await);
    assert!(is_accepted(&open).await && !is_accepted(&new).await);

    symlink("second", sidecar.setup.get_path("..data_tmp")).unwrap();
    std::fs::rename(sidecar.setup.get_path("..data_tmp"), sidecar.setup.get_path("..data")).unwrap();
    wait_until("the new CA", async || is_accepted(&new).await).await;
    assert!(!is_accepted(&old).await);
    wait_until("the open connection to end", async || !is_accepted(&open).await).await;
}

#[tokio::test]
async fn revocation_applies_to_all_connections_while_the_policy_is_invalid() {
    let mock = start_streaming_mock().await;
    let setup = Setup::new(&mock.url, OPEN_POLICY).with_config("tls.crl", json!("ca.crl"));
    setup.write("ca.crl", create_crl(&setup.authority, &[], Duration::days(1)));
    let sidecar = setup.start().await;
    let (other, authority) = (sidecar.create_client("u", ""), &sidecar.setup.authority);
    let client = other.with_identity(Some(issue_with_serial(authority, 7)));
    let (open, mut stream, mut others_stream) =
        (client.with_http2().with_keep_alive().await, client.open_get_stream().await, other.open_get_stream().await);
    let (upstream, others_upstream) = (mock.wait_for_stream().await, mock.wait_for_stream().await);

    // This client supports resumption: it reuses one configuration and reads any session tickets.
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(client.tls_config()));
    for _ in 0..2 {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let socket = tokio::net::TcpStream::connect(("127.0.0.1", sidecar.port)).await.unwrap();
        let mut socket = connector.connect("localhost".try_into().unwrap(), socket).await.unwrap();
        socket.write_all(client.format_request_head(0).as_bytes()).await.unwrap();
        socket.read_exact(&mut [0; 12]).await.unwrap();
        assert_ne!(socket.get_ref().1.handshake_kind(), Some(rustls::HandshakeKind::Resumed));
    }

    sidecar.setup.write("policy.yaml", "tools: [broken");
    sidecar.setup.write("ca.crl", create_crl(authority, &[7], Duration::days(1)));
    assert!(stream.next_message().await.is_none());
    wait_until("the open connections to end", async || !is_accepted(&open).await && upstream.is_closed()).await;
    assert_handshake_fails(&sidecar, &client, "it is revoked").await;
    sidecar.wait_for_record(|record| record["method"] == "tls/review" && record["client"] == "agent.test").await;
    others_upstream.send_notification("notifications/tools/list_changed", json!({})).await;
    assert!(others_stream.next_message().await.is_some() && is_accepted(&other).await);
}

#[tokio::test]
async fn open_stream_ends_when_its_certificate_or_token_expires() {
    let mock = start_streaming_mock().await;
    let (sidecar, client) = start_sidecar(&mock, OPEN_POLICY).await;
    let shorten_validity =
        |params: &mut rcgen::CertificateParams| params.not_after = OffsetDateTime::now_utc() + Duration::seconds(8);
    let by_certificate = client
        .with_identity(Some(sidecar.setup.authority.issue_certificate(&["agent.test"], shorten_validity).unwrap()))
        .open_get_stream()
        .await;
    let by_token = client
        .with_token(&sidecar.setup.issue_token_with_claims("u", "", json!({"exp": get_unix_time() + 8})))
        .open_get_stream()
        .await;
    for mut stream in [by_certificate, by_token] {
        assert_eq!(stream.status, 200);
        assert!(stream.next_message().await.is_none());
    }
    for cause in ["it has expired", "the token expired"] {
        sidecar.wait_for_record(|record| record["reason"].to_string().contains(cause)).await;
    }
}

#[tokio::test]
async fn intermediate_ca_needs_only_its_own_crl_and_a_stale_one_is_explained() {
    let mock = Mock::start_default().await;
    let setup = Setup::new(&mock.url, OPEN_POLICY).with_config("tls.crl", json!("issuing.crl"));
    let issuing = CertificateAuthority(
        CertifiedIssuer::signed_by(
            CertificateAuthority::build_ca_params("issuing CA"),
            KeyPair::generate().unwrap(),
            &setup.authority.0,
        )
        .unwrap(),
    );
    setup.write("issuing.pem", issuing.pem());
    let with_chain = |serial| {
        Some(issue_with_serial(&issuing, serial))
            .map(|leaf| IssuedCertificate { certificate: leaf.certificate + &issuing.pem(), key: leaf.key })
    };
    for anchor in ["issuing.pem", "ca.pem"] {
        setup.write("issuing.crl", create_crl(&issuing, &[2], Duration::days(1)));
        let sidecar =
            setup.create_replica(&anchor.replace('.', "-")).with_config("tls.client_ca", json!(anchor)).start().await;
        let client = sidecar.create_client("u", "").with_identity(with_chain(1));
        assert!(is_accepted(&client).await, "{anchor}");
        assert_handshake_fails(&sidecar, &client.with_identity(with_chain(2)), "it is revoked").await;
        setup.write("issuing.crl", create_crl(&issuing, &[], -Duration::hours(1)));
        wait_until("the stale CRL", async || !is_accepted(&client).await).await;
        assert_handshake_fails(&sidecar, &client, "stale, past its nextUpdate; publish a new one").await;
    }
}

#[tokio::test]
async fn certificates_and_keys_rotate_under_load_with_no_failed_call() {
    let mock = Mock::start_default().await;
    let (sidecar, mut first) = start_sidecar(&mock, "tools: {echo: {anyone: true, rate_limit: none}}").await;
    let (setup, next_ca, next_signer) =
        (&sidecar.setup, CertificateAuthority::new("next CA").unwrap(), TokenSigner::generate().unwrap());
    first.trusted_ca_pem += &next_ca.pem();
    let (current, is_finished) = (Mutex::new(first.clone()), AtomicBool::new(false));
    let load = async || {
        let mut calls = 0;
        while !is_finished.load(Relaxed) {
            let client = current.lock().clone();
            assert_eq!(client.call_tool("echo", json!({})).await.outcome(), "allowed");
            calls += 1;
            sleep_ms(20).await;
        }
        calls
    };
    let rotate = async {
        setup.write_identity("server", &next_ca.issue_certificate(&["localhost"], |_| {}).unwrap());
        let mut trusts_only_next = first.clone();
        trusts_only_next.trusted_ca_pem = next_ca.pem();
        wait_until("the new server certificate", async || is_accepted(&trusts_only_next).await).await;

        setup.write("ca.pem", setup.authority.pem() + &next_ca.pem());
        let rotated_client = first.with_identity(Some(issue_with_serial(&next_ca, 1)));
        wait_until("the new CA", async || is_accepted(&rotated_client).await).await;
        setup.write("jwks.json", json!({"keys": [setup.signer.jwk(), next_signer.jwk()]}).to_string());
        *current.lock() = rotated_client.with_token(&next_signer.sign(&setup.build_claims("u", "")).unwrap());

        let call_count = mock.calls().len();
        wait_until("calls under the old credentials to end", async || mock.calls().len() > call_count + 20).await;
        setup.write("ca.pem", next_ca.pem());
        setup.write("jwks.json", json!({"keys": [next_signer.jwk()]}).to_string());
        wait_until("the old credentials to go", async || {
            !is_accepted(&rotated_client).await && first.try_post("{}").await.is_err()
        })
        .await;
        is_finished.store(true, Relaxed);
    };
    let (one, other, ()) = tokio::join!(load(), load(), rotate);
    assert!(one > 5 && other > 5);
}

#[tokio::test]
async fn der_encoded_crl_revokes_a_client() {
    use rustls::pki_types::{CertificateRevocationListDer, pem::PemObject};
    let mock = Mock::start_default().await;
    let setup = Setup::new(&mock.url, OPEN_POLICY).with_config("tls.crl", json!("ca.crl"));
    let pem = create_crl(&setup.authority, &[7], Duration::days(1));
    setup.write("ca.crl", CertificateRevocationListDer::from_pem_slice(pem.as_bytes()).unwrap());
    let sidecar = setup.start().await;
    let client = sidecar.create_client("u", "");
    assert_handshake_fails(
        &sidecar,
        &client.with_identity(Some(issue_with_serial(&sidecar.setup.authority, 7))),
        "revoked",
    )
    .await;
    mock.assert_nothing_forwarded();
    assert!(is_accepted(&client).await);
}
