//! `callward test`

use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::cases::Case;
use super::{ConfigFile, EXIT_FINDINGS, Failure, print_line, select_server};
use crate::config::{Field, Loader, ServerRules, Table, read_scope, suggest_names};
use crate::policy::TargetKind;
use crate::types::escape_control_characters;

/// The values of `expect`: the outcomes that can be evaluated offline.
const OUTCOMES: [&str; 8] = [
    "allowed",
    "blocked",
    "insufficient_scope",
    "forbidden",
    "tool_not_found",
    "tool_id_typo",
    "schema_validation_failed",
    "invalid_request",
];

#[derive(clap::Args)]
#[command(after_help = "Example:\n  callward test -c callward.yaml cases.yaml\n\nA file of cases:\n  cases:\n    \
    - name: a teller reads a balance\n      scopes: [accounts:read]    # also: user, roles, claims, client, server\n      \
    tool: get_bank_balance     # or: resource, prompt\n      arguments: {account_id: A-1}\n      \
    expect: allowed            # or: blocked, or an error type\n\nExits 1 if a case fails.")]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Files of cases.
    #[arg(required = true)]
    cases: Vec<PathBuf>,
    /// Print the results as JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct TestResult {
    name: String,
    passed: bool,
    expected: String,
    outcome: &'static str,
    reason: Option<String>,
}

impl TestResult {
    fn format_line(&self) -> String {
        let Self { name, expected, outcome, .. } = self;
        match &self.reason {
            _ if self.passed => format!("ok      {name}"),
            Some(reason) => format!("FAILED  {name}: expected {expected}, got {outcome}: {reason}"),
            None => format!("FAILED  {name}: expected {expected}, got {outcome}"),
        }
    }
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let servers = Loader::default().load_rules(&args.config.path)?;
    let mut reports = Vec::new();
    for path in &args.cases {
        reports.extend(Loader::default().read(path, |root| {
            let cases = root.get_required("cases", "cases: [{name: a first case, tool: my_tool, expect: allowed}]");
            root.reject_unknown_keys();
            Some(cases?.read_non_empty_list(|case| case.read_section(|table| run_case(table, &servers))))
        })?);
    }
    let failed = reports.iter().filter(|report| !report.passed).count();
    if args.json {
        print_line(&serde_json::to_string(&reports)?)?;
    } else {
        let mut lines = String::new();
        for result in &reports {
            lines += &escape_control_characters(&result.format_line());
            lines.push('\n');
        }
        print_line(&format!("{lines}\n{} passed, {failed} failed", reports.len() - failed))?;
    }
    Ok(if failed > 0 { EXIT_FINDINGS.into() } else { ExitCode::SUCCESS })
}

fn run_case(table: &Table<'_>, servers: &[ServerRules]) -> Option<TestResult> {
    let get_string = |key| table.get(key).and_then(Field::read_non_empty_string);
    let get_strings = |key| table.read_strings(key).unwrap_or_default();
    let targets: Vec<_> = [TargetKind::Tool, TargetKind::Resource, TargetKind::Prompt]
        .into_iter()
        .filter_map(|kind| Some((kind, get_string(kind.name())?)))
        .collect();
    let expected =
        table.get_required("expect", "expect: allowed").and_then(|field| match field.read_non_empty_string()? {
            outcome if OUTCOMES.contains(&outcome.as_str()) => Some(outcome),
            other => field.report_error(
                format!("`{other}` is not an outcome that can be tested offline"),
                suggest_names(&other, OUTCOMES),
            ),
        });
    let claims = table
        .get("claims")
        .map(Field::read_entries)
        .into_iter()
        .flatten()
        .map(|claim| (claim.name.to_owned(), claim.to_json()))
        .collect();
    let arguments =
        table.get("arguments").filter(|field| field.read_table().is_some()).map(|field| field.to_json().to_string());
    let scopes = table.get("scopes").map(|scopes| scopes.read_list(read_scope)).unwrap_or_default();
    let title = get_string("name");
    let user = get_string("user");
    let roles = get_strings("roles");
    let clients = get_strings("client");
    let server = table
        .field
        .check_result(select_server(servers, |server| &server.name, get_string("server").as_deref()), "set `server`");
    let [(kind, name)] = <[_; 1]>::try_from(targets).ok().or_else(|| {
        table.field.report_error("a case names exactly one thing", "set one of `tool`, `resource` and `prompt`")
    })?;
    let case =
        Case { user: user.unwrap_or_else(|| "user".into()), scopes, roles, claims, clients, kind, name, arguments };
    let verdict = table.field.check_result(case.evaluate_case(server?), "correct the case")?;
    let expected = expected?;
    Some(TestResult {
        name: title.unwrap_or(case.name),
        passed: verdict.outcome() == expected || (expected == "blocked" && verdict.error.is_some()),
        expected,
        outcome: verdict.outcome(),
        reason: verdict.error.map(|refusal| refusal.to_string()),
    })
}
