//! Byte-order marks, line endings, encodings and confusable characters in input files.

use super::helpers::*;
use crate::harness::*;

const CONFIG: &str = "\
listen: 127.0.0.1:8443   # 本机
secret_file: secret.key
tls:
  cert: server.pem
  key: server.key
  client_ca: ca.pem
issuers:
  - issuer: https://idp.test
    jwks: jwks.json
servers:
  bank:
    public_url: https://tools.test/mcp
    upstream: {url: \"http://127.0.0.1:3001/mcp\"}
    policy: policy.yaml
    lock: tools.lock
";
const FILES: [&str; 9] = [
    "callward.yaml",
    "policy.yaml",
    "cases.yaml",
    "tools.lock",
    "jwks.json",
    "server.pem",
    "server.key",
    "ca.pem",
    "secret.key",
];

fn create_clean_setup() -> Setup {
    let setup = create_bank_setup(&read_repository_file("policies/bank.yaml"));
    setup.write("callward.yaml", CONFIG);
    setup.write("cases.yaml", read_repository_file("policies/bank.cases.yaml"));
    setup
}

async fn run_check_and_test(setup: &Setup) -> [String; 2] {
    let (check, test) =
        (run_callward(setup, &["check"]).await, run_callward(setup, &["test", "cases.yaml", "--json"]).await);
    assert_eq!((check.code, test.code), (0, 0), "{}{}", check.stderr, test.stderr);
    [check.stdout, test.stdout]
}

#[tokio::test]
async fn bom_line_endings_and_blank_lines_do_not_change_results() {
    let transformations: [fn(&str) -> String; 5] = [
        |text| format!("\u{FEFF}{text}"),
        |text| format!("\u{FEFF}{text}\n").replace('\n', "\r\n"),
        |text| format!("\n\n{}\n\n", text.replace('\n', "\n\n")),
        |text| text.replace('\n', "  \n"),
        |text| text.trim_end().to_owned(),
    ];
    let expected = run_check_and_test(&create_clean_setup()).await;
    let secret = |setup: &Setup| {
        callward::config::Loader::default().load_audit_config(&setup.get_path("callward.yaml")).unwrap().secret
    };
    for (index, save) in transformations.iter().enumerate() {
        let setup = create_clean_setup();
        let before = secret(&setup);
        FILES.iter().for_each(|file| setup.write(file, save(&setup.read(file))));
        assert_eq!(run_check_and_test(&setup).await, expected, "transformation {index}");
        assert!(secret(&setup) == before, "transformation {index}");
    }
}

#[tokio::test]
async fn diagnostic_location_is_correct_with_bom_and_crlf() {
    let setup = create_clean_setup();
    setup.write("policy.yaml", "\u{FEFF}# 策略\r\n\r\ntools:\r\n  get_customer: {roles: [柜员], tiemout: 5s}\r\n");
    let stderr = run_callward(&setup, &["check"]).await.stderr;
    assert_contains_all(&stderr, &["policy.yaml:4:31\n", "tiemout: 5s}\n", "did you mean `timeout`?"]);
}

#[tokio::test]
async fn encoding_and_syntax_errors_name_the_file_and_cause() {
    let utf_16 = |text: &str| format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for file in &FILES[..4] {
        let setup = create_clean_setup();
        setup.write(file, utf_16(&setup.read(file)));
        let output = run_callward(&setup, &["test", "cases.yaml"]).await;
        assert_eq!(output.code, 2);
        assert_contains_all(&output.stderr, &[&format!("{file} is not UTF-8 text")]);
    }
    let rule = "get_customer: {anyone: true}";
    for (policy, expected_message) in [
        (format!("tools:\n\t{rule}"), "indent with spaces"),
        (format!("tools:\n  {rule}\n  {rule}"), "write each key once"),
        (format!("tools:\n  {rule}\n---\ntools: {{}}"), "document"),
        (format!("tools:\n\u{A0}\u{A0}{rule}"), "in place of a no-break space"),
        (
            "tools:\n  get_customer:\n    roles：[a]\n\n    read_only: true".into(),
            "on line 3, write `: ` in place of a full",
        ),
    ] {
        assert_contains_all(
            &run_check(&create_bank_setup(&policy)).await.concat(),
            &["error policy.yaml:", expected_message],
        );
    }
    assert_contains_all(
        &run_check(&create_bank_setup("# nothing yet\n")).await.concat(),
        &["error", "policy.yaml is empty"],
    );
}

#[tokio::test]
async fn list_parsed_as_one_item_is_a_warning() {
    let check_rule = async |keys: &str| {
        run_check(&create_bank_setup(&format!("tools:\n  get_customer:\n    {keys}"))).await.concat()
    };
    assert_contains_all(&check_rule("roles: teller, manager").await, &["warning policy.yaml:3:", "one item"]);
    assert_contains_all(&check_rule("roles: [柜员，经理]").await, &["warning policy.yaml:3:", "a full-width comma"]);
    assert_contains_all(&check_rule("roles: [“teller”]").await, &["warning policy.yaml:3:", "a curly quote"]);
    assert_eq!(
        check_rule("roles: [\"CN=tellers,OU=staff\", 柜员, 123456789012345678901234]   # 注：一个，两个").await,
        ""
    );
}

#[tokio::test]
async fn verify_distinguishes_edited_last_record_from_truncated_one() {
    let mock = Mock::start_default().await;
    let (mut sidecar, _) = start_sidecar(&mock, OPEN_POLICY).await;
    sidecar.stop().await;
    let log = sidecar.setup.read("audit.jsonl");
    let truncated_log = log.strip_suffix("}\n").unwrap();
    for (end, code, expected_message) in
        [("", 0, "torn by a crash"), ("\0\0\0", 0, "torn by a crash"), (",}\n", 1, "not an audit record")]
    {
        sidecar.setup.write("audit.jsonl", format!("{truncated_log}{end}"));
        let output = run_callward(&sidecar.setup, &["audit", "verify"]).await;
        assert_contains_all(&output.stdout, &["audit.jsonl:2", expected_message]);
        assert_eq!(output.code, code);
    }
}
