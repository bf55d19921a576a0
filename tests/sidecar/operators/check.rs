//! `callward check`, and `serve` on files that fail it.

use super::helpers::*;
use crate::harness::*;

const INVALID_CONFIG: &str = "\
listen: 8443
secret_file: short.key
tls: {cert: server.pem, key: server.key, client_ca: missing.pem}
issuers: [{issuer: https://idp.test, jwks: jwks.json}]
adimn: {listen: \"127.0.0.1:9464\"}
servers:
  bank:
    public_url: https://tools.test/mcp
    upstream:
      url: http://bank.test/mcp
      headers: {X-Api-Key: \"${CALLWARD_UNSET}\"}
    policy: policy.yaml
";

fn create_invalid_setup() -> Setup {
    let setup = Setup::new(UPSTREAM, "tools:\n  a: {scopes: [x], rate_limit: 3/min}\n  b: {read_only: true}\n");
    setup.write("callward.yaml", INVALID_CONFIG);
    setup.write("short.key", "too short");
    setup
}

#[track_caller]
fn assert_diagnostics(diagnostics: &[String], expected: &[&[&str]]) {
    assert_eq!(diagnostics.len(), expected.len(), "{diagnostics:#?}");
    diagnostics.iter().zip(expected).for_each(|(diagnostic, parts)| assert_contains_all(diagnostic, parts));
}

#[tokio::test]
async fn check_reports_all_errors_with_location_and_help() {
    assert_diagnostics(
        &run_check(&create_invalid_setup()).await,
        &[
            &["error callward.yaml:1:", "127.0.0.1:8443"],
            &["error callward.yaml:2:", "fewer than 32 bytes", "openssl rand"],
            &["error callward.yaml:3:", "cannot read missing.pem"],
            &["error callward.yaml:5:", "did you mean `admin`?"],
            &["error callward.yaml:10:", "not encrypted", "unsafe_plaintext"],
            &["error callward.yaml:11:", "CALLWARD_UNSET is not set"],
            &["error policy.yaml:2:", "10/minute"],
            &["error policy.yaml:3:", "has none of `scopes`, `roles` and `anyone: true`"],
        ],
    );
}

#[tokio::test]
async fn check_and_serve_show_the_same_snippets_and_exit_2() {
    let setup = create_invalid_setup();
    let (check, serve) = (run_callward(&setup, &["check"]).await, run_callward(&setup, &["serve"]).await);
    assert_eq!((check.code, check.stdout.as_str()), (2, "callward.yaml is not valid: 8 errors, 0 warnings\n"));
    assert_contains_all(
        &check.stderr,
        &["--> callward.yaml:5:1\n", "5 | adimn: {listen: \"127.0.0.1:9464\"}\n  | ^^^^^\n"],
    );
    assert!(!check.stderr.contains('\u{1b}'), "colour goes to a terminal only");
    assert_eq!((serve.code, serve.stderr), (2, check.stderr));
}

#[tokio::test]
async fn missing_file_and_policy_file_get_specific_errors() {
    let setup = Setup::new(UPSTREAM, OPEN_POLICY);
    assert_diagnostics(&run_check(&setup).await, &[&["cannot read callward.yaml", "callward init"]]);
    setup.write("callward.yaml", OPEN_POLICY);
    assert_diagnostics(&run_check(&setup).await, &[&["this is a policy"]]);
}

#[tokio::test]
async fn diagnostic_omits_source_line_with_password() {
    let setup = Setup::new(UPSTREAM, OPEN_POLICY);
    setup.write("callward.yaml", "redis: {url: \"redis://127.0.0.1\", password: open-sesame, on_failur: allow}");
    let stderr = run_callward(&setup, &["check"]).await.stderr;
    assert_contains_all(&stderr, &["callward.yaml:1:58", "did you mean `on_failure`?"]);
    assert!(!stderr.contains("sesame"), "{stderr}");
}

#[tokio::test]
async fn valid_but_suspicious_settings_are_warnings() {
    use std::os::unix::fs::PermissionsExt;
    let setup =
        create_bank_setup("monitor: [access]\ndefaults: {output: {action: allow}}\ntools: {retired: {anyone: true}}")
            .with_config("audit.path", json!("missing/audit.jsonl"))
            .with_config("servers.bank.upstream", json!({"command": "npx -y my-server", "process": "shared"}));
    setup.save_config();
    std::fs::set_permissions(setup.get_path("secret.key"), std::fs::Permissions::from_mode(0o644)).unwrap();
    let mut diagnostics = run_check(&setup).await;
    diagnostics.sort_by_key(|diagnostic| diagnostic.split_once(": ").unwrap().1.to_owned());
    assert_diagnostics(
        &diagnostics,
        &[
            &["warning policy.yaml:2:", "card numbers reach callers"],
            &["warning callward.yaml", "can read secret.key", "chmod 600"],
            &["warning callward.yaml", "no shell splits this"],
            &["warning policy.yaml:1:", "not enforced"],
            &["warning callward.yaml", "the directory missing does not exist"],
            &["warning policy.yaml:3:", "no tool `retired`"],
        ],
    );
    let output = run_callward(&setup, &["check"]).await;
    assert_eq!((output.code, output.stdout.as_str()), (0, "callward.yaml is valid: 1 server, 1 rule, 6 warnings\n"));
}

#[tokio::test]
async fn unknown_name_in_rule_is_an_error_with_suggestion() {
    for (rule, name, suggestion) in [
        ("get_custmer: {anyone: true}", "get_custmer", "get_customer"),
        ("get_customer: {anyone: true, when: 'args.custmer_id == token.sub'}", "custmer_id", "customer_id"),
        ("get_customer: {anyone: true, when: 'arg.customer_id == token.sub'}", "arg", "args"),
        ("get_customer: {anyone: true, when: 'token.sub.startWith(\"a\")'}", "startWith", "startsWith"),
        ("place_order: {anyone: true, log: [noet]}", "noet", "note"),
        ("place_order: {anyone: true, plain_text: [noet]}", "noet", "note"),
        ("place_order: {anyone: true, idempotency: {argument: noet}}", "noet", "note"),
        ("place_order: {anyone: true, output: {detect: [payment_cards]}}", "payment_cards", "payment_card"),
        ("place_order: {anyone: true, role: trader}", "role", "roles"),
    ] {
        let diagnostics = run_check(&create_bank_setup(&format!("tools:\n  {rule}"))).await;
        assert_diagnostics(
            &diagnostics,
            &[&["error policy.yaml:2:", &format!("`{name}`"), &format!("`{suggestion}`")]],
        );
    }
}

#[tokio::test]
async fn ineffective_control_is_an_error() {
    for (control, cause) in [
        ("plain_text: true", "a list of argument names"),
        ("log: false", "a list of argument names"),
        ("log: {hide: [a]}", "a list of argument names"),
        ("input_schema: {properties: {n: {maximun: 3}}}", "`maximun`"),
        ("input_schema: {items: {anyOf: [{format: emial}]}}", "`emial`"),
        ("input_schema: {n: {maximum: 3}}", "under `properties`"),
        ("output: {labels: [acct]}", "write one of: auto"),
        ("output: {patterns: [{name: a, regex: b}]}", "{staff_no:"),
        ("output: {ignore_paths: [/a/b]}", "with dots"),
    ] {
        let setup = Setup::new(UPSTREAM, &format!("tools: {{a: {{anyone: true, {control}}}}}"));
        setup.save_config();
        assert_diagnostics(&run_check(&setup).await, &[&["error policy.yaml:1:", cause]]);
    }
    let schema =
        "{title: t, $defs: {d: {format: email}}, if: {}, then: {}, else: {}, properties: {format: {minimum: 1}}}";
    let setup = Setup::new(UPSTREAM, &format!("tools: {{a: {{anyone: true, input_schema: {schema}}}}}"));
    setup.save_config();
    assert_diagnostics(&run_check(&setup).await, &[]);
}

#[tokio::test]
async fn argument_names_without_brackets_are_an_error() {
    for key in ["log", "plain_text"] {
        let setup = Setup::new(UPSTREAM, &format!("tools:\n  pay:\n    anyone: true\n    {key}: note, memo\n"));
        setup.save_config();
        assert_diagnostics(
            &run_check(&setup).await,
            &[&["error policy.yaml:4:", "names one argument", "[note, memo]"]],
        );
    }
}

#[tokio::test]
async fn type_errors_name_the_key_the_expected_type_and_the_found_value() {
    for (key, value, expected_message) in [
        ("state_dir", json!(["a"]), "`state_dir`: expected a string, found a list"),
        ("redis", json!({"url": "redis://127.0.0.1", "password": 1.5}), "a string, found a floating-point number"),
        ("admin", json!(true), "`admin`: expected a mapping, found a boolean"),
        ("workers", json!(0), "`workers`: expected an integer from 1 to 256, found `0`"),
        ("workers", json!("${HIDDEN}"), "found `${HIDDEN}`"),
        ("redis.url", json!("ftp://user:open-sesame@127.0.0.1"), "expected a URL that starts with rediss://"),
        ("servers.bank.scope_refusal", json!("`expected`"), "write one of: challenge, result"),
    ] {
        let setup = Setup::new(UPSTREAM, OPEN_POLICY).with_config(key, value).with_env("HIDDEN", "open-sesame");
        setup.save_config();
        let diagnostics = run_check(&setup).await;
        assert_diagnostics(&diagnostics, &[&["error callward.yaml", expected_message]]);
        assert!(!diagnostics[0].contains("sesame"), "{diagnostics:?}");
    }
}

#[tokio::test]
async fn ignored_otel_variables_are_warnings() {
    for (name, value, expected_message) in [
        ("OTEL_BSP_MAX_QUEUE_SIZE", "many", "expected a positive integer, found `many`"),
        ("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "0", "the default 10000 applies"),
        ("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "server.pem", "is ignored"),
    ] {
        let setup = Setup::new(UPSTREAM, OPEN_POLICY)
            .with_config("tracing.otlp_endpoint", json!(UPSTREAM))
            .with_env(name, value);
        setup.save_config();
        assert_diagnostics(&run_check(&setup).await, &[&["warning callward.yaml", name, expected_message]]);
    }
}
