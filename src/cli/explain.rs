//! `callward explain`

use std::process::ExitCode;

use serde_json::{Value, json};

use super::cases::{Case, CaseResult};
use super::claims::ClaimOptions;
use super::{ConfigFile, EXIT_FINDINGS, Failure, print_line, select_server};
use crate::config::Loader;
use crate::policy::{Action, Idempotency, Rule, TargetKind};
use crate::types::escape_control_characters;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  callward explain -c callward.yaml --tool get_bank_balance --scope accounts:read \
    --arguments '{\"account_id\":\"A-1\"}'\n\nExits 1 if the request would be refused.")]
#[group(id = "subject", required = true, multiple = false, args = ["tool", "resource", "prompt"])]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// The tool to call.
    #[arg(long)]
    tool: Option<String>,
    /// The resource to read.
    #[arg(long, value_name = "URI")]
    resource: Option<String>,
    /// The prompt to get.
    #[arg(long)]
    prompt: Option<String>,
    /// The arguments, as a JSON object.
    #[arg(long, visible_alias = "args", value_name = "JSON")]
    arguments: Option<String>,
    /// The token's subject.
    #[arg(long, default_value = "user")]
    user: String,
    #[command(flatten)]
    token: ClaimOptions,
    /// A name in the client's certificate.
    #[arg(long)]
    client: Vec<String>,
    /// The server, if there are several.
    #[arg(long)]
    server: Option<String>,
    /// Print the decision as JSON.
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let servers = Loader::default().load_rules(&args.config.path)?;
    let server = select_server(&servers, |server| &server.name, args.server.as_deref())?;
    let targets =
        [(TargetKind::Tool, args.tool), (TargetKind::Resource, args.resource), (TargetKind::Prompt, args.prompt)];
    let (kind, name) = targets
        .into_iter()
        .find_map(|(kind, name)| Some((kind, name?)))
        .ok_or("name a tool, a resource or a prompt")?;
    let scopes = args.token.scopes().map(str::to_owned).collect();
    let claims = args.token.claim.into_iter().collect();
    let clients = args.client;
    let case = Case {
        user: args.user,
        scopes,
        roles: args.token.role,
        claims,
        clients,
        kind,
        name,
        arguments: args.arguments,
    };
    let verdict = case.evaluate_case(server)?;
    let mut lines = describe_decision(&verdict);
    if kind == TargetKind::Tool && server.catalog.is_none() {
        lines.push(("note", "there is no lock file, so the tool's own schema was not checked".into()));
    }
    if args.json {
        print_line(
            &Value::Object(lines.into_iter().map(|(key, text)| (key.to_owned(), json!(text))).collect()).to_string(),
        )?;
    } else {
        print_line(
            &lines
                .iter()
                .map(|(key, text)| format!("{key:<12}{}\n", escape_control_characters(text)))
                .collect::<String>(),
        )?;
    }
    Ok(if verdict.error.is_some() { EXIT_FINDINGS.into() } else { ExitCode::SUCCESS })
}

/// The output, as keys and values.
fn describe_decision(verdict: &CaseResult<'_>) -> Vec<(&'static str, String)> {
    let mut lines = match &verdict.error {
        Some(error) => vec![
            ("decision", "blocked".to_owned()),
            ("error_type", error.kind.name().to_owned()),
            ("reason", error.to_string()),
        ],
        None => vec![("decision", "allowed".to_owned())],
    };
    let would_block: Vec<_> =
        verdict.would_block.iter().map(|error| format!("{}: {error}", error.kind.name())).collect();
    lines.push(("would_block", would_block.join("; ")));
    if let Some(rule) = verdict.rule {
        lines.extend(describe_rule(rule));
    }
    lines.retain(|(_, value)| !value.is_empty());
    lines
}

fn describe_rule(rule: &Rule) -> [(&'static str, String); 8] {
    let rates: Vec<_> = rule.controls.rates.iter().map(ToString::to_string).collect();
    let output = match rule.controls.action {
        Action::Block => "block",
        Action::Mask => "mask",
        Action::Allow => "allow",
    };
    let idempotency = match &rule.idempotency {
        Idempotency::Optional => String::new(),
        Idempotency::Required => "a key is required".into(),
        Idempotency::Argument(name) => format!("the key is the argument {name}"),
    };
    [
        ("rule", rule.name.to_string()),
        ("scopes", rule.access.scopes.join(" ")),
        ("roles", rule.access.roles.join(" or ")),
        ("when", rule.when.as_ref().map(|when| when.source().to_owned()).unwrap_or_default()),
        ("rate_limit", if rates.is_empty() { "none".into() } else { rates.join(" and ") }),
        ("timeout", humantime::format_duration(rule.controls.timeout).to_string()),
        ("output", output.into()),
        ("idempotency", idempotency),
    ]
}
