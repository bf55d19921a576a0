//! CRLs and the validity of CAs. Each verdict is compared with `openssl verify` on the same files.

use callward::dev::{CertificateAuthority, IssuedCertificate};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, CrlDistributionPoint,
    CrlIssuingDistributionPoint, IsCa, KeyIdMethod, KeyPair, RevokedCertParams,
};
use time::{Duration, OffsetDateTime};

use crate::harness::*;

const CLIENT_SERIAL: u64 = 7;
const INTERMEDIATE_SERIAL: u64 = 0x9000;

fn hours_from_now(hours: i64) -> OffsetDateTime {
    // One base time, so that the order of CRLs depends only on `hours`.
    static NOW: std::sync::LazyLock<OffsetDateTime> = std::sync::LazyLock::new(OffsetDateTime::now_utc);
    *NOW + Duration::hours(hours)
}

fn create_ca(
    name: &str,
    issuer: Option<&CertificateAuthority>,
    adjust: impl FnOnce(&mut CertificateParams),
) -> CertificateAuthority {
    create_ca_with_key(name, issuer, KeyPair::generate().unwrap(), adjust)
}

fn create_ca_with_key(
    name: &str,
    issuer: Option<&CertificateAuthority>,
    key: KeyPair,
    adjust: impl FnOnce(&mut CertificateParams),
) -> CertificateAuthority {
    let mut params = CertificateAuthority::build_ca_params(name);
    params.not_before = hours_from_now(-48);
    params.serial_number = issuer.map(|_| INTERMEDIATE_SERIAL.into());
    adjust(&mut params);
    CertificateAuthority(match issuer {
        Some(issuer) => CertifiedIssuer::signed_by(params, key, &issuer.0).unwrap(),
        None => CertifiedIssuer::self_signed(params, key).unwrap(),
    })
}

fn issue_client(authority: &CertificateAuthority) -> IssuedCertificate {
    authority.issue_certificate(&["agent.test"], |params| params.serial_number = Some(CLIENT_SERIAL.into())).unwrap()
}

/// A higher `number` is issued later. It is current unless `adjust` changes that.
fn create_crl_with(
    authority: &CertificateAuthority,
    number: u8,
    serials: &[u64],
    adjust: impl FnOnce(&mut CertificateRevocationListParams),
) -> String {
    let revoke = |serial: &u64| RevokedCertParams {
        serial_number: (*serial).into(),
        revocation_time: hours_from_now(-24),
        reason_code: None,
        invalidity_date: None,
    };
    let mut params = CertificateRevocationListParams {
        this_update: hours_from_now(i64::from(number) - 24),
        next_update: hours_from_now(24),
        crl_number: u64::from(number).into(),
        issuing_distribution_point: None,
        revoked_certs: serials.iter().map(revoke).collect(),
        key_identifier_method: KeyIdMethod::Sha256,
    };
    adjust(&mut params);
    params.signed_by(&authority.0).unwrap().pem().unwrap()
}

fn create_crl(authority: &CertificateAuthority, number: u8, serials: &[u64]) -> String {
    create_crl_with(authority, number, serials, |_| {})
}

fn create_stale_crl(authority: &CertificateAuthority, number: u8, serials: &[u64]) -> String {
    create_crl_with(authority, number, serials, |params| params.next_update = hours_from_now(-1))
}

/// The contents of `client_ca`, and of the two files in `crl`.
struct TrustFiles {
    bundle: String,
    crls: [String; 2],
}

impl TrustFiles {
    fn new(authorities: &[&CertificateAuthority], first_crl: &str, second_crl: &str) -> Self {
        let bundle = authorities.iter().map(|authority| authority.pem()).collect();
        Self { bundle, crls: [first_crl.into(), second_crl.into()] }
    }

    fn write(&self, setup: &Setup) {
        setup.write("clients.pem", &self.bundle);
        setup.write("first.crl", &self.crls[0]);
        setup.write("second.crl", &self.crls[1]);
    }

    fn create_setup(&self, mock: &Mock) -> Setup {
        let setup = Setup::new(&mock.url, "tools: {echo: {anyone: true, rate_limit: none}}");
        self.write(&setup);
        setup
            .with_config("tls.client_ca", json!("clients.pem"))
            .with_config("tls.crl", json!(["first.crl", "second.crl"]))
    }
}

async fn is_accepted_by_openssl(setup: &Setup, identity: &IssuedCertificate) -> bool {
    setup.write("leaf.pem", &identity.certificate);
    let arguments = "verify -crl_check_all -purpose sslclient -no-CApath -no-CAstore -CAfile clients.pem \
        -CRLfile first.crl -CRLfile second.crl -untrusted leaf.pem leaf.pem";
    let mut command = tokio::process::Command::new("openssl");
    let output = CommandOutput::from_command(command.args(arguments.split(' ')).current_dir(setup.directory())).await;
    assert!(output.code == 0 || output.stderr.contains("verification failed"), "{}", output.stderr);
    output.code == 0
}

async fn is_accepted(client: &Client) -> bool {
    client.try_post(build_call("echo", json!({})).to_string()).await.is_ok_and(|reply| reply.status == 200)
}

/// `expected_cause` is `None` for a client that must be accepted.
type Case<'a> = (&'a str, TrustFiles, &'a IssuedCertificate, Option<&'a str>);

/// Checks each case on a new connection. Reports all the cases that differ.
async fn assert_cases(cases: Vec<Case<'_>>) {
    let mut differences = Vec::new();
    for (name, files, identity, expected_cause) in cases {
        let mock = Mock::start_default().await;
        let sidecar = files.create_setup(&mock).start().await;
        assert_eq!(is_accepted_by_openssl(&sidecar.setup, identity).await, expected_cause.is_none(), "openssl: {name}");
        if is_accepted(&sidecar.create_client("u", "").with_identity(Some(identity.clone()))).await
            != expected_cause.is_none()
        {
            differences.push(name.to_owned());
        } else if let Some(cause) = expected_cause {
            mock.assert_nothing_forwarded();
            let record = sidecar.wait_for_record(|record| record["method"] == "tls/handshake").await;
            if !record["reason"].to_string().contains(cause) {
                differences.push(format!("{name}: {}", record["reason"]));
            }
        }
    }
    assert_eq!(differences, [""; 0]);
}

#[tokio::test]
async fn latest_crl_of_the_issuing_key_decides_in_any_order() {
    let (ca, twin) = (create_ca("clients", None, |_| {}), create_ca("clients", None, |_| {}));
    let (client, twin_client) = (issue_client(&ca), issue_client(&twin));
    let (old, revoking, releasing) =
        (create_crl(&ca, 1, &[]), create_crl(&ca, 2, &[CLIENT_SERIAL]), create_crl(&ca, 3, &[]));
    let (stale, twin_crl) = (create_stale_crl(&ca, 1, &[]), create_crl(&twin, 9, &[]));
    let future = create_crl_with(&ca, 4, &[], |params| params.this_update = hours_from_now(1));
    let one = |first: &str, second: &str| TrustFiles::new(&[&ca], first, second);
    let both = |first: &str, second: &str| TrustFiles::new(&[&ca, &twin], first, second);
    assert_cases(vec![
        ("old, new", one(&old, &revoking), &client, Some("revoked")),
        ("new, old", one(&revoking, &old), &client, Some("revoked")),
        ("in one file", one(&(old.clone() + &revoking), &old), &client, Some("revoked")),
        ("a released hold", one(&revoking, &releasing), &client, None),
        ("stale, current", one(&stale, &releasing), &client, None),
        ("only stale", one(&stale, &stale), &client, Some("stale")),
        ("future, revoking", one(&future, &revoking), &client, Some("revoked")),
        ("only future", one(&future, &future), &client, Some("not valid yet")),
        ("twin's CRL first", both(&twin_crl, &revoking), &client, Some("revoked")),
        ("twin's own client", both(&revoking, &twin_crl), &twin_client, None),
        ("twin has no CRL", both(&old, &old), &twin_client, Some("no CRL")),
    ])
    .await;
}

#[tokio::test]
async fn later_crl_of_another_partition_does_not_hide_a_revocation() {
    let point = |name: &str| CrlDistributionPoint { uris: vec![format!("http://crl.test/{name}")] };
    // openssl needs a CRL that covers the root too.
    let ca = create_ca("clients", None, |params| params.crl_distribution_points = vec![point("b")]);
    let partition = |name, number, serials: &[u64]| {
        let scope = CrlIssuingDistributionPoint { distribution_point: point(name), scope: None };
        create_crl_with(&ca, number, serials, |params| params.issuing_distribution_point = Some(scope))
    };
    let adjust = |params: &mut CertificateParams| {
        params.serial_number = Some(CLIENT_SERIAL.into());
        params.crl_distribution_points = vec![point("a")];
    };
    let client = ca.issue_certificate(&["agent.test"], adjust).unwrap();
    let (other, older) = (partition("b", 5, &[]), partition("a", 1, &[]));
    let files = |first: &str, second: &str| TrustFiles::new(&[&ca], first, second);
    assert_cases(vec![
        ("revoked", files(&(older.clone() + &other), &partition("a", 2, &[CLIENT_SERIAL])), &client, Some("revoked")),
        ("good", files(&other, &older), &client, None),
        ("not covered", files(&other, &other), &client, Some("no CRL")),
    ])
    .await;
}

#[tokio::test]
async fn every_ca_of_the_chain_must_be_valid_and_not_revoked() {
    type Adjust = fn(&mut CertificateParams);
    /// A name, the changes to the root and to the intermediate, the serials that the root revokes, and the cause.
    type Variant = (&'static str, Adjust, Adjust, &'static [u64], Option<&'static str>);
    let keep: Adjust = |_| {};
    let expire: Adjust = |params| params.not_after = hours_from_now(-1);
    let postdate: Adjust = |params| params.not_before = hours_from_now(1);
    let forbid_intermediates: Adjust = |params| params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let remove_ca_flag: Adjust = |params| params.is_ca = IsCa::ExplicitNoCa;
    let variants: [Variant; 9] = [
        ("valid", keep, keep, &[], None),
        ("revoked intermediate", keep, keep, &[INTERMEDIATE_SERIAL], Some("CN=issuing is revoked")),
        ("revoked root", |params| params.serial_number = Some(1.into()), keep, &[1], Some("CN=root is revoked")),
        ("expired intermediate", keep, expire, &[], Some("CN=issuing has expired")),
        ("future intermediate", keep, postdate, &[], Some("CN=issuing is not valid yet")),
        ("expired root", expire, keep, &[], Some("CN=root has expired")),
        ("future root", postdate, keep, &[], Some("CN=root is not valid yet")),
        ("path length", forbid_intermediates, keep, &[], Some("basicConstraints")),
        ("root is no CA", remove_ca_flag, keep, &[], Some("basicConstraints")),
    ];
    for (name, adjust_root, adjust_issuing, revoked_by_root, cause) in variants {
        let root = create_ca("root", None, adjust_root);
        let issuing = create_ca("issuing", Some(&root), adjust_issuing);
        let (root_crl, issuing_crl) = (create_crl(&root, 1, revoked_by_root), create_crl(&issuing, 1, &[]));
        let client = issue_client(&issuing);
        let with_chain =
            IssuedCertificate { certificate: client.certificate.clone() + &issuing.pem(), key: client.key.clone() };
        let files = |authorities: &[&CertificateAuthority]| TrustFiles::new(authorities, &root_crl, &issuing_crl);
        assert_cases(vec![
            (name, files(&[&issuing, &root]), &client, cause),
            (name, files(&[&root, &issuing]), &with_chain, cause),
            (name, files(&[&root]), &with_chain, cause),
        ])
        .await;
    }
}

#[tokio::test]
async fn renewed_root_replaces_its_expired_certificate() {
    let expired = create_ca("root", None, |params| params.not_after = hours_from_now(-1));
    let key = KeyPair::from_pem(&expired.0.key().serialize_pem()).unwrap();
    let renewed = create_ca_with_key("root", None, key, |params| params.serial_number = Some(2.into()));
    let (crl, client) = (create_crl(&renewed, 1, &[]), issue_client(&expired));
    assert_cases(vec![
        ("expired first", TrustFiles::new(&[&expired, &renewed], &crl, &crl), &client, None),
        ("renewed first", TrustFiles::new(&[&renewed, &expired], &crl, &crl), &client, None),
    ])
    .await;
}

/// Opens a connection under `before`, writes `after` if there is one, and expects the connection to be closed.
async fn assert_open_connection_ends(
    before: TrustFiles,
    after: Option<TrustFiles>,
    identity: IssuedCertificate,
    cause: &str,
) -> Sidecar {
    let mock = Mock::start_default().await;
    let sidecar = before.create_setup(&mock).start().await;
    let client = sidecar.create_client("u", "").with_identity(Some(identity.clone()));
    let open = client.with_http2().with_keep_alive().await;
    assert!(is_accepted(&open).await && is_accepted_by_openssl(&sidecar.setup, &identity).await);
    if let Some(after) = after {
        after.write(&sidecar.setup);
    }
    sidecar
        .wait_for_record(|record| record["method"] == "tls/review" && record["reason"].to_string().contains(cause))
        .await;
    let call_count = mock.calls().len();
    assert!(!is_accepted(&open).await && !is_accepted(&client).await);
    assert!(!is_accepted_by_openssl(&sidecar.setup, &identity).await);
    assert_eq!(mock.calls().len(), call_count);
    sidecar
}

#[tokio::test]
async fn newer_crl_closes_the_connections_of_a_revoked_client_or_intermediate() {
    let root = create_ca("root", None, |_| {});
    let issuing = create_ca("issuing", Some(&root), |_| {});
    let old = create_crl(&root, 1, &[]) + &create_crl(&issuing, 1, &[]);
    let files = |second: &str| TrustFiles::new(&[&root, &issuing], &old, second);
    for newer in [create_crl(&issuing, 2, &[CLIENT_SERIAL]), create_crl(&root, 2, &[INTERMEDIATE_SERIAL])] {
        assert_open_connection_ends(files(&old), Some(files(&newer)), issue_client(&issuing), "revoked").await;
    }
}

#[tokio::test]
async fn ca_or_crl_that_expires_while_running_closes_connections_and_is_logged() {
    let deadline = OffsetDateTime::now_utc() + Duration::seconds(10);
    let expiring_ca = async {
        let ca = create_ca("root", None, |params| params.not_after = deadline);
        let crl = create_crl(&ca, 1, &[]);
        let files = TrustFiles::new(&[&ca], &crl, &crl);
        let sidecar = assert_open_connection_ends(files, None, issue_client(&ca), "CN=root has expired").await;
        sidecar.wait_for_log("the CA CN=root in tls.client_ca has expired").await;
    };
    let expiring_crl = async {
        let ca = create_ca("root", None, |_| {});
        let crl = create_crl_with(&ca, 1, &[], |params| params.next_update = deadline);
        let sidecar =
            assert_open_connection_ends(TrustFiles::new(&[&ca], &crl, &crl), None, issue_client(&ca), "stale").await;
        sidecar.wait_for_log("the CRL of CN=root in tls.crl is stale").await;
    };
    tokio::join!(expiring_ca, expiring_crl);
}

#[tokio::test]
async fn check_warns_of_a_stale_crl_and_an_expiring_ca_but_not_of_a_replaced_crl() {
    let mock = Mock::start_default().await;
    let healthy = create_ca("healthy", None, |_| {});
    let expiring = create_ca("expiring", None, |params| params.not_after = hours_from_now(48));
    let expired = create_ca("expired", None, |params| params.not_after = hours_from_now(-1));
    let stale = create_stale_crl(&healthy, 1, &[]) + &create_stale_crl(&expiring, 1, &[]);
    let files = TrustFiles::new(&[&healthy, &expiring, &expired], &stale, &create_crl(&healthy, 2, &[]));
    let output = run_binary(&["check", "--json", "-c", &files.create_setup(&mock).save_config()]).await;
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let messages: Vec<_> = report["problems"].as_array().unwrap().iter().map(|problem| &problem["message"]).collect();
    let expected = [
        "the CA CN=expired in tls.client_ca has expired, so its clients are refused",
        "the CA CN=expiring in tls.client_ca expires within 30 days",
        "the CRL of CN=expiring in tls.crl is stale, so that CA's clients are refused",
    ];
    assert_eq!((output.code, json!(messages)), (0, json!(expected)));
}

#[tokio::test]
async fn upstream_whose_ca_has_expired_gets_no_call() {
    let mock = Mock::start_default().await;
    let expired = create_ca("upstream", None, |params| params.not_after = hours_from_now(-1));
    let upstream_setup = Setup::new(&mock.url, OPEN_POLICY);
    upstream_setup.write_identity("server", &expired.issue_certificate(&["localhost"], |_| {}).unwrap());
    let url = format!("https://localhost:{}/mcp", crate::over_tls::serve_tls(&mock, &upstream_setup).await);
    let setup = Setup::new(&url, OPEN_POLICY).with_config("servers.bank.upstream.tls", json!({"ca": "upstream.pem"}));
    setup.write("upstream.pem", expired.pem() + &setup.authority.pem());
    let sidecar = setup.start().await;
    assert_eq!(sidecar.create_client("u", "").call_tool("echo", json!({})).await.outcome(), "upstream_error");
    assert!(mock.requests().is_empty());
}
