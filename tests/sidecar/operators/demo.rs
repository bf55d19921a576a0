//! The output of `callward demo`.

use super::helpers::*;
use crate::harness::*;

#[tokio::test]
async fn demo_prints_its_card_and_password_only_masked() {
    let demo = run_binary(&["demo"]).await;
    let printed = demo.stdout + &demo.stderr;
    assert_contains_all(&printed, &[r#""card_number":"411111******1111"#, r#""password":"***"#]);
    assert!(!printed.contains(CARD) && !printed.contains("correct horse"), "{printed}");
}

#[tokio::test]
async fn commands_printed_by_demo_serve_run_unchanged() {
    let home = tempfile::tempdir().unwrap();
    let _demo = build_shell_command(home.path(), "exec callward demo --serve > printed 2> log")
        .env("TMPDIR", home.path())
        .spawn()
        .unwrap();
    let script = wait_for_value("the demo's lines", async || {
        let printed = std::fs::read_to_string(home.path().join("printed")).ok()?;
        Some(printed[printed.find("TOKEN=")?..printed.find("The policy reloads")?].to_owned())
    })
    .await;
    let output = CommandOutput::from_command(&mut build_shell_command(home.path(), &script)).await;
    assert_eq!(output.code, 0, "{}", output.stderr);
    assert_contains_all(
        &output.stdout,
        &["capabilities", "187.44", "138****8000", "was withheld", r#""decision":"blocked""#],
    );
}
