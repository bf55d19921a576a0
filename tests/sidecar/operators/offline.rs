//! `callward test` and `callward explain`.

use super::helpers::*;
use crate::harness::*;

#[tokio::test]
async fn example_policies_pass_their_cases_by_the_commands_in_their_readme() {
    let readme = read_repository_file("policies/README.md");
    let commands: Vec<_> = readme.split('`').filter(|code| code.starts_with("callward test ")).collect();
    assert_eq!(commands.len(), 3);
    for command in commands {
        let output =
            CommandOutput::from_command(&mut build_shell_command(&get_repository_path("policies"), command)).await;
        assert!(
            output.code == 0 && output.stdout.ends_with(" passed, 0 failed\n"),
            "{}{}",
            output.stdout,
            output.stderr
        );
    }
}

#[tokio::test]
async fn failed_case_exits_1_and_invalid_case_exits_2() {
    let setup = create_bank_setup(&read_repository_file("policies/bank.yaml"));
    let case = "tool: export_cards, expect: allowed";
    setup.write(
        "cases.yaml",
        format!("cases:\n- {{name: right, scopes: [crm:read], {case}}}\n- {{name: wrong, {case}}}"),
    );
    let output = run_callward(&setup, &["test", "cases.yaml"]).await;
    assert_eq!(output.code, 1);
    assert_contains_all(
        &output.stdout,
        &["ok      right", "FAILED  wrong: expected allowed, got insufficient_scope", "1 passed, 1 failed"],
    );
    let report: Value =
        serde_json::from_str(&run_callward(&setup, &["test", "cases.yaml", "--json"]).await.stdout).unwrap();
    assert_eq!([&report[0]["passed"], &report[1]["passed"]], [true, false]);

    // Each of these would otherwise be blocked, and so pass, for an unintended reason.
    for (invalid_entry, expected_message) in [
        ("scope: [crm:read]", "did you mean `scopes`?"),
        ("scopes: crm:read orders:write", "write each scope as its own item"),
        ("arguments: '{}'", "expected a mapping"),
        ("server: bnak", "did you mean bank?"),
        ("prompt: summarize", "exactly one thing"),
    ] {
        setup.write("cases.yaml", format!("cases:\n- tool: export_cards\n  expect: blocked\n  {invalid_entry}"));
        let output = run_callward(&setup, &["test", "cases.yaml"]).await;
        assert_eq!((output.code, output.stdout.as_str()), (2, ""), "{invalid_entry}");
        assert_contains_all(&output.stderr, &["cases.yaml:", expected_message]);
    }
}

#[tokio::test]
async fn explain_and_serve_make_the_same_decisions() {
    let schema = json!({"type": "object", "properties": {"account": {"type": "string"}, "days": {"type": "integer"}}});
    let mock = Mock::start_default()
        .await
        .with_tools([build_tool("history", schema), build_tool("unruled", json!({"type": "object"}))]);
    let rule = "{scopes: [read], roles: [teller], when: args.account in token.accounts, coerce: true, aliases: [past]}";
    let setup = Setup::new(&mock.url, &format!("tools: {{history: {rule}}}"))
        .with_config("servers.bank.lock", json!("tools.lock"));
    setup.save_config();
    assert_eq!(run_callward(&setup, &["pin", "--write"]).await.code, 0);
    let sidecar = setup.start().await;
    let own_account = json!({"account": "A-1"});
    for (name, arguments, scope, role, expected) in [
        ("history", own_account.clone(), "write", "teller", "insufficient_scope"),
        ("history", own_account.clone(), "read", "guest", "forbidden"),
        ("history", json!({"account": "A-2"}), "read", "teller", "forbidden"),
        ("history", json!({"account": "A-1", "days": "many"}), "read", "teller", "schema_validation_failed"),
        ("history", json!({"account": "A-1", "debug": true}), "read", "teller", "schema_validation_failed"),
        ("histroy", own_account.clone(), "read", "teller", "tool_id_typo"),
        ("unruled", json!({}), "read", "teller", "tool_not_found"),
        ("past", json!({"account": "A-1", "days": "3"}), "read", "teller", "allowed"),
    ] {
        mock.assert_nothing_forwarded();
        let token = sidecar.setup.issue_token_with_claims("user", scope, json!({"roles": [role], "accounts": ["A-1"]}));
        let reply = sidecar.create_client("user", "").with_token(&token).call_tool(name, arguments.clone()).await;
        let line = format!(
            r#"explain --json --tool {name} --args {arguments} --scope {scope} --role {role} --claim accounts=["A-1"]"#
        );
        let output = run_callward(&sidecar.setup, &Vec::from_iter(line.split(' '))).await;
        let explained: Value = serde_json::from_str(&output.stdout).unwrap();
        let record = sidecar.get_record(reply.request_id());
        assert_eq!((reply.outcome(), output.code), (expected, i32::from(expected != "allowed")), "{line}");
        for key in ["decision", "error_type", "rule"] {
            assert_eq!(explained[key], record[key], "{line}: {key}");
        }
    }
    assert_eq!(mock.calls().len(), 1);
    assert_eq!(run_callward(&sidecar.setup, &["explain", "--tool", "history", "--prompt", "other"]).await.code, 2);
}
