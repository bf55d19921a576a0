//! TLS, authentication and invalid settings.

use std::path::PathBuf;

use callward::net::ClientTls;
use callward::store::Durability::{Durable, Volatile};
use callward::store::{RedisSettings, Store, Topology};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::helpers::*;
use crate::servers::{Cluster, Redis, SentinelGroup};

/// A CA, and one certificate for 127.0.0.1 that both the client and the server use.
struct Certificates(TempDir);

impl Certificates {
    fn new() -> Self {
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, "test CA");
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let cert = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &ca).unwrap();
        let files = Self(tempfile::tempdir().unwrap());
        for (name, pem) in [("ca", ca.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())] {
            std::fs::write(files.get_path(name), pem).unwrap();
        }
        files
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn build_server_config(&self, acl_marker: &str) -> String {
        let (directory, acl) = (self.0.path().display(), read_documented_acl(acl_marker));
        format!(
            "port 0\ntls-port {{port}}\ntls-replication yes\ntls-cluster yes\ntls-ca-cert-file {directory}/ca\n\
             tls-cert-file {directory}/cert\ntls-key-file {directory}/key\n{acl}"
        )
    }

    fn create_store(&self, settings: RedisSettings) -> Store {
        let tls =
            ClientTls { ca: Some(self.get_path("ca")), identity: Some((self.get_path("cert"), self.get_path("key"))) };
        Store::from_redis_settings(&with_acl_user(RedisSettings { tls, ..settings })).unwrap()
    }
}

fn format_tls_url(server: &Redis, login: &str) -> String {
    format!("rediss://{login}127.0.0.1:{}", server.port())
}

async fn use_every_operation(store: &Store) {
    let large = vec![7; 1 << 20];
    assert_limiting_resumes(store).await;
    store.check_health().await.unwrap();
    assert!(claim_key(store, 1, "owner").await.unwrap());
    assert!(store.compare_and_swap(&derive_key(1), Durable, Some(b"owner"), None).await.unwrap());
    store.insert_volatile(&derive_key(1), &large, HOUR).await.unwrap();
    assert!(store.get(&derive_key(1), Volatile).await.unwrap().unwrap() == large);
}

fn has_acl_user_connection(server: &Redis) -> bool {
    server.query::<String>(&["CLIENT", "LIST"]).contains("user=callward")
}

#[tokio::test]
async fn one_server_works_with_tls_and_the_documented_acl() {
    let certificates = Certificates::new();
    let redis = Redis::start_with(&certificates.build_server_config("~callward:*"));
    let store =
        certificates.create_store(build_single_settings(&format!("{}/2", format_tls_url(&redis, "overridden:too@"))));
    use_every_operation(&store).await;
    assert!(has_acl_user_connection(&redis));
    assert!(redis.get_info_field("db2").starts_with("keys=") && redis.get_info_field("db0").is_empty());
}

#[tokio::test]
async fn sentinel_works_with_tls_and_the_documented_acls() {
    let certificates = Certificates::new();
    let sentinel_config = certificates.build_server_config("+sentinel").replace("PASSWORD", "other");
    let group = SentinelGroup::start_with(&certificates.build_server_config("~callward:*"), &sentinel_config);
    let urls = group.sentinels.each_ref().map(|sentinel| format_tls_url(sentinel, "callward:other@"));
    let store = certificates.create_store(build_sentinel_settings(&urls));
    use_every_operation(&store).await;
    assert!(has_acl_user_connection(group.primary()) && group.sentinels.iter().any(has_acl_user_connection));
}

#[tokio::test]
async fn cluster_works_with_tls_and_the_documented_acl() {
    let certificates = Certificates::new();
    let cluster = Cluster::start_with(&certificates.build_server_config("~callward:*"));
    let store = certificates
        .create_store(build_settings(Topology::Cluster(parse_urls(&[format_tls_url(&cluster.replica, "")]))));
    use_every_operation(&store).await;
    assert!(cluster.primaries.iter().any(has_acl_user_connection));
}

#[tokio::test]
async fn untrusted_server_is_rejected_until_the_tls_files_change() {
    let (server_files, client_files) = (Certificates::new(), Certificates::new());
    let redis = Redis::start_with(&server_files.build_server_config("~callward:*"));
    let store = client_files.create_store(build_single_settings(&format_tls_url(&redis, "")));
    let has_expected_error =
        async || store.check_health().await.unwrap_err().to_string().contains("invalid peer certificate");
    wait_until("the certificate is refused", has_expected_error).await;
    for name in ["ca", "cert", "key"] {
        std::fs::copy(server_files.get_path(name), client_files.get_path(name)).unwrap();
    }
    // A file that was rewritten in place is loaded only after its content has stayed the same between two checks.
    wait_until("the new files are loaded", async || {
        store.run_maintenance();
        store.check_health().await.is_ok()
    })
    .await;
    assert_limiting_resumes(&store).await;
}

#[tokio::test]
async fn url_credentials_are_percent_decoded_and_absent_from_errors() {
    let redis = Redis::start_with("user app on >p@ss/word ~* +@all");
    let without_auth = Redis::start_with("rename-command AUTH \"\"");
    let ping = async |server: &Redis, password: &str| {
        Store::from_redis_settings(&build_single_settings(&format!(
            "redis://app:{password}@127.0.0.1:{}",
            server.port()
        )))
        .unwrap()
        .check_health()
        .await
    };
    ping(&redis, "p%40ss%2Fword").await.unwrap();
    for (server, code) in [(&redis, "WRONGPASS"), (&without_auth, "ERR")] {
        let error = ping(server, "hunter2").await.unwrap_err().to_string();
        assert_eq!(error, format!("Redis at 127.0.0.1:{}: authentication failed ({code})", server.port()));
    }
}

#[test]
fn invalid_settings_are_rejected_without_quoting_a_password() {
    let with_ca = |url| RedisSettings {
        tls: ClientTls { ca: Some("missing.pem".into()), identity: None },
        ..build_single_settings(url)
    };
    let cluster = |texts: &[&str]| build_settings(Topology::Cluster(parse_urls(texts)));
    let cases = [
        (build_single_settings("https://:hunter2@a"), "looks like"),
        (build_single_settings("redis:hunter2"), "looks like"),
        (build_single_settings("rediss://:hunter2@a/#insecure"), "takes no"),
        (build_single_settings("redis://a/hunter2"), "database number"),
        (with_ca("redis://:hunter2@a"), "not encrypted"),
        (with_ca("rediss://:hunter2@a"), "missing.pem"),
        (cluster(&[]), "at least one"),
        (cluster(&["rediss://a", "redis://b"]), "for all"),
        (cluster(&["redis://a/1"]), "leave the database number out"),
        (cluster(&["redis://:hunter2@a", "redis://b"]), "the same credentials"),
        (build_settings(Topology::Sentinel { urls: parse_urls(&["redis://a"]), master: String::new() }), "`master`"),
    ];
    for (settings, expected_message) in cases {
        let message = settings.validate().unwrap_err().to_string();
        assert!(message.contains(expected_message) && !message.contains("hunter2"), "{message}");
        assert!(Store::from_redis_settings(&settings).is_err());
    }
    build_single_settings("redis://user:hunter2@[::1]:7000/3").validate().unwrap();
}
