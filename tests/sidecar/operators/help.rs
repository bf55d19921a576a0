//! Help texts and shell completions.

use super::helpers::*;
use crate::harness::*;

#[tokio::test]
async fn every_command_has_an_example_a_completion_and_a_line_in_the_manual() {
    let (help, completions) = (run_binary(&["--help"]).await.stdout, run_binary(&["completions", "bash"]).await.stdout);
    let listed = regex::Regex::new(r"(?m)^  ([a-z]+)  ").unwrap();
    let commands: Vec<_> = listed.captures_iter(&help).map(|found| found[1].to_owned()).collect();
    assert!(commands.len() > 10, "{help}");
    for command in commands.iter().filter(|command| *command != "help") {
        let help = run_binary(&[command, "--help"]).await.stdout;
        assert_contains_all(help.split_once("Example").map_or("", |(_, rest)| rest), &[&format!("callward {command}")]);
        assert!(!help.contains('\u{1b}'), "colour goes to a terminal only");
        assert_contains_all(&completions, &[&format!("callward,{command})")]);
        assert_contains_all(&read_repository_file("docs/operating.md"), &[&format!("`{command}`")]);
    }
}
