//! A stdio server must not be given access to callward's own files.

use std::os::unix::fs::symlink;

use callward::config::Loader;
use callward::own_secrets::OwnSecrets;

use super::helpers::*;
use crate::harness::*;

const HELP: &str = "give the server a directory of its own";

/// Each kind of file is in a directory of its own. The child runs in `share`, and its home is `keys`.
fn create_setup() -> Setup {
    let setup = Setup::new(UPSTREAM, OPEN_POLICY)
        .with_config("servers.bank.policy", json!("links/policy.yaml"))
        .with_config("secret_file", json!("keys/secret.key"))
        .with_config("audit.path", json!("logs/audit.jsonl"))
        .with_config("state_dir", json!("var/state"));
    setup.write("keys/secret.key", setup.read("secret.key"));
    setup.write("policies/policy.yaml", OPEN_POLICY);
    for name in ["share/data", "links", "logs", "my share"] {
        std::fs::create_dir_all(setup.get_path(name)).unwrap();
    }
    symlink("../policies/policy.yaml", setup.get_path("links/policy.yaml")).unwrap();
    symlink("../keys", setup.get_path("share/shortcut")).unwrap();
    let home = setup.get_path("keys");
    setup.with_env("HOME", home.to_str().unwrap())
}

fn with_command(setup: &Setup, command: &Value) -> Setup {
    setup
        .clone()
        .with_config("servers.bank.upstream", json!({"command": command, "directory": "share", "process": "shared"}))
}

#[tokio::test]
async fn check_rejects_arguments_that_expose_protected_paths() {
    let setup = create_setup();
    let root = setup.directory().to_str().unwrap();
    let arguments = [
        "/",
        "..",
        "data/../..",
        root,
        &format!("{root}/"),
        "~",
        "$HOME",
        "shortcut",
        "../policies",
        "../links",
        "../logs",
        "../var",
        "../var/state",
        "../var/state/specs",
        "../keys/secret.key",
        "../logs/audit.jsonl",
        "--root=..",
        "-d..",
        "data,../keys",
        &format!("{root}:/data:ro"),
        &format!("type=bind,src={root},dst=/data"),
        &format!("file://{root}"),
        &format!("--root=file://{root}/%6Beys"),
        r#"{"roots":["../keys"]}"#,
        "../**",
    ];
    let commands = arguments.iter().map(|argument| json!(["server", "data", argument]));
    for command in commands.chain([json!(["/bin/sh", "-c", "exec server '..'"])]) {
        let setup = with_command(&setup, &command);
        setup.save_config();
        let diagnostics = run_check(&setup).await;
        assert_eq!(diagnostics.len(), 1, "{command}");
        assert_contains_all(
            &diagnostics[0],
            &["error callward.yaml", "argument 2 of `command` gives the server", HELP],
        );
    }
    let setup =
        with_command(&setup, &json!(["server"])).with_config("servers.bank.upstream.env", json!({"ALLOWED_DIRS": "/"}));
    setup.save_config();
    assert_contains_all(&run_check(&setup).await.concat(), &["the variable ALLOWED_DIRS in `env`", HELP]);
}

#[tokio::test]
async fn check_accepts_arguments_that_expose_no_protected_path() {
    let setup = create_setup();
    for command in [
        json!(["server", ".", "data", "../my share", "../key", "", "-v", "--", "../ca.pem", "@scope/package@1"]),
        json!(["server", "https://example.test/", "--url=postgres://db:5432/", "--title", "this / that"]),
        json!(["sh", "-c", "cd data && . ../env && exec server"]),
    ] {
        let setup =
            with_command(&setup, &command).with_config("servers.bank.upstream.env", json!({"PYTHONPATH": ".."}));
        setup.save_config();
        assert_eq!(run_check(&setup).await, [""; 0], "{command}");
    }
}

#[tokio::test]
async fn init_refuses_before_it_starts_the_server_or_writes_a_file() {
    let home = tempfile::tempdir().unwrap();
    for argument in [".", "guard", "guard/certs", "--root=/"] {
        let script = format!("callward init guard -- sh -c 'touch started' {argument}");
        let output = CommandOutput::from_command(&mut build_shell_command(home.path(), &script)).await;
        assert_eq!(output.code, 2);
        assert_contains_all(&output.stderr, &["argument 3 of `command`", HELP]);
        assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn serve_and_reload_reject_command_that_exposes_protected_paths() {
    let mock = Mock::start_default().await;
    let setup = create_setup().with_config("servers.bank.upstream.url", json!(mock.url));
    let exposed = with_command(&setup, &json!(["true", "../logs"]));
    exposed.save_config();
    let output = run_callward(&exposed, &["serve"]).await;
    assert_eq!(output.code, 2);
    assert_contains_all(&output.stderr, &[HELP]);

    // The log keeps its path until a restart, regardless of the new configuration.
    let sidecar = setup.start().await;
    exposed.with_config("audit.path", json!("audit.jsonl")).save_config();
    let failure = sidecar.wait_for_record(|record| record["event"] == "reload_failed").await;
    assert_contains_all(&failure["reason"].to_string(), &[HELP]);
    assert_eq!(sidecar.create_client("u", "").call_tool("echo", json!({})).await.outcome(), "allowed");
}

#[test]
fn own_secrets_are_those_of_every_section_and_nothing_public() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    callward::dev::write_credentials(directory.path()).unwrap();
    std::fs::write(path("policy.yaml"), OPEN_POLICY).unwrap();
    std::fs::write(path("old.key"), "previous-".repeat(4)).unwrap();
    std::fs::write(path("token"), "header-from-file\n").unwrap();
    let upstream = json!({
        "url": UPSTREAM,
        "headers": {"Authorization": "Bearer literal-token", "X-Key": {"file": "token"}, "X-Tenant": "acme-production"},
        "token_exchange": {"url": UPSTREAM, "client_id": "callward", "client_secret": "exchange-secret"},
    });
    let config = json!({
        "listen": "127.0.0.1:0", "secret_file": "secret.key", "previous_secret_files": "old.key",
        "tls": {"cert": "certs/server.pem", "key": "certs/server.key", "client_ca": "certs/ca.pem"},
        "issuers": [{"issuer": ISSUER, "jwks": "certs/jwks.json"}], "redis": {"url": "redis://:redis%2Fsecret@127.0.0.1"},
        "servers": {"bank": {"public_url": AUDIENCE, "upstream": upstream, "policy": "policy.yaml"}},
    });
    std::fs::write(path("callward.yaml"), config.to_string()).unwrap();
    let secrets = OwnSecrets::new(Loader::default().load_config(&path("callward.yaml")).unwrap().own_secrets);

    let literals = ["header-from-file", "literal-token", "exchange-secret", "redis/secret", "redis%2Fsecret"];
    let mut expected = std::collections::BTreeSet::from(literals.map(str::to_owned));
    for name in ["secret.key", "old.key", "certs/server.key", "certs/client.key", "certs/signing.key"] {
        let text = std::fs::read_to_string(path(name)).unwrap();
        expected.extend(text.lines().filter(|line| line.len() >= 16 && !line.starts_with('-')).map(str::to_owned));
    }
    assert_eq!(secrets.list_texts(), Vec::from_iter(expected));
}
