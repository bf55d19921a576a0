//! The demo's scenarios. Each one prints the response and audit record that it received, and checks the outcome.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anstyle::{AnsiColor, Style};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use serde_json::{Map, Value, json};

use super::environment::Environment;
use crate::cli::{Failure, print_line};
use crate::net::{ClientTls, Destination, HttpClient};
use crate::protocol::headers::{JSON, JSON_OR_EVENT_STREAM, REQUEST_ID};

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const TITLE: Style = Style::new().bold();
const LABEL: Style = Style::new().dimmed();
const PRINTED_FIELDS: [&str; 7] = ["decision", "error_type", "user", "tool", "executed", "arguments", "findings"];

type AuditRecord = Map<String, Value>;

struct ScenarioRunner<'a> {
    environment: &'a Environment,
    client: HttpClient,
    scenario_count: usize,
    /// The printed request IDs, as the bytes that appear in OTLP.
    trace_ids: Vec<Vec<u8>>,
}

pub async fn run_scenarios(environment: &Environment) -> Result<(), Failure> {
    let identity = (environment.get_path("certs/client.pem"), environment.get_path("certs/client.key"));
    let client = build_client(environment, Some(identity))?;
    let mut runner = ScenarioRunner { environment, client, scenario_count: 0, trace_ids: Vec::new() };
    let token = environment.issue_token("accounts:read orders:write crm:read")?;
    let read_token = environment.issue_token("accounts:read")?;
    let url = &environment.url;
    print_line(&format!("\nA sample bank's MCP server runs behind callward at {url}, under policies/bank.yaml."))?;
    print_line("The lines that begin with a time or with a `chain` are callward's own log, on standard error.")?;

    runner.print_title("A permitted call")?;
    runner.call_tool(&token, "get_stock_price", json!({"symbol": "ACME"}), "allowed").await?;
    runner.print_title("mTLS: a client with no certificate fails the handshake")?;
    runner.connect_without_certificate().await?;
    runner.print_title("JWT: a token that the issuer did not sign")?;
    runner.call_tool(&format!("{token}x"), "get_stock_price", json!({"symbol": "ACME"}), "unauthenticated").await?;
    runner.print_title("Whitelist: a token with only accounts:read sees and calls only what that allows")?;
    runner.run_request(&read_token, "tools/list", json!({}), "tools/list", "allowed").await?;
    runner
        .call_tool(&read_token, "place_order", json!({"symbol": "ACME", "quantity": 10}), "insufficient_scope")
        .await?;
    runner.print_title("Schema: the rule caps an order at 1,000 shares")?;
    runner
        .call_tool(&token, "place_order", json!({"symbol": "ACME", "quantity": 50_000}), "schema_validation_failed")
        .await?;
    runner.print_title("Rate limit: 3 a minute; this is the fourth call")?;
    let balance = json!({"name": "get_bank_balance", "arguments": {"account_id": "A-1042"}});
    for _ in 0..3 {
        post_request(&runner.client, &token, "tools/call", &balance).await?;
    }
    runner.call_tool(&token, "get_bank_balance", json!({"account_id": "A-1042"}), "rate_limit_exceeded").await?;
    runner.print_title("Output scan: one rule masks, and the default blocks")?;
    runner.call_tool(&token, "get_customer", json!({"customer_id": "C-1"}), "masked").await?;
    runner.call_tool(&token, "export_cards", json!({}), "output_sanitization_failed").await?;
    runner.print_title(
        "Audit log: sensitive arguments are masked (and an order number is not mistaken for a card number)",
    )?;
    let order =
        json!({"symbol": "ACME", "quantity": 10, "card_number": "4111111111111111", "password": "correct horse"});
    let description = "place_order for 10 ACME, with a full card number and a password among its arguments";
    runner
        .run_request(&token, "tools/call", json!({"name": "place_order", "arguments": order}), description, "allowed")
        .await?;
    runner.print_title("Traces: each request_id is a trace ID")?;
    runner.check_traces().await?;

    let mut executed_tools = environment.bank.calls.lock().clone();
    executed_tools.dedup();
    print_line(&format!("\nThe bank received calls only to: {}.", executed_tools.join(", ")))?;
    print_line(
        "Next: `callward demo --serve` keeps running for your own calls, and `callward init` protects your own server.",
    )?;
    Ok(())
}

fn print_row(label: &str, text: impl Display) -> io::Result<()> {
    print_line(&format!("   {LABEL}{label:<11}{LABEL:#}{text}"))
}

/// Builds a client for callward. `identity` is the paths of a client certificate and its key.
fn build_client(environment: &Environment, identity: Option<(PathBuf, PathBuf)>) -> Result<HttpClient, Failure> {
    let tls = ClientTls { ca: Some(environment.get_path("certs/ca.pem")), identity };
    Ok(HttpClient::new(Destination { tls, ..url::Url::parse(&environment.url)?.into() })?)
}

async fn post_request(
    client: &HttpClient,
    token: &str,
    method: &str,
    params: &Value,
) -> Result<http::Response<bytes::Bytes>, Failure> {
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let mut request = client.build_request(http::Method::POST, message.to_string().into());
    request.headers_mut().extend([
        (CONTENT_TYPE, JSON),
        (ACCEPT, JSON_OR_EVENT_STREAM),
        (AUTHORIZATION, format!("Bearer {token}").try_into()?),
    ]);
    Ok(client.fetch(request, MAX_RESPONSE_BYTES, TIMEOUT).await?)
}

/// Calls `poll` until it returns a value. `description` names that value in the timeout error.
async fn poll_until<T>(description: &str, poll: impl Fn() -> Option<T>) -> Result<T, Failure> {
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        if let Some(value) = poll() {
            return Ok(value);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Err(format!("{description} did not arrive within {TIMEOUT:?}").into())
}

/// Returns the text of a tool result or an error without its request ID, or else the names in a tool list.
fn summarize_response(response: &Value) -> String {
    for pointer in ["/result/content/0/text", "/error/message"] {
        if let Some(text) = response.pointer(pointer).and_then(Value::as_str) {
            return text.split_once(" (request_id").map_or(text, |(summary, _)| summary).to_owned();
        }
    }
    let Some(Value::Array(tools)) = response.pointer("/result/tools") else { return response.to_string() };
    let names: Vec<_> = tools.iter().filter_map(|tool| tool.get("name")?.as_str()).collect();
    names.join(", ")
}

/// Returns the first request record in the audit log at `path` whose field `key` is `value`.
fn find_audit_record(path: &Path, key: &str, value: &str) -> Option<AuditRecord> {
    for line in std::fs::read_to_string(path).ok()?.lines() {
        if let Ok(record) = serde_json::from_str::<AuditRecord>(line)
            && record.contains_key("decision")
            && record.get(key).is_some_and(|actual| actual == value)
        {
            return Some(record);
        }
    }
    None
}

impl ScenarioRunner<'_> {
    fn print_title(&mut self, title: &str) -> io::Result<()> {
        self.scenario_count += 1;
        print_line(&format!("\n{TITLE}{}. {title}{TITLE:#}", self.scenario_count))
    }

    async fn wait_for_record(&self, key: &str, value: &str) -> Result<AuditRecord, Failure> {
        let path = self.environment.get_path("audit.jsonl");
        poll_until("the audit record", || find_audit_record(&path, key, value)).await
    }

    async fn call_tool(&mut self, token: &str, tool: &str, arguments: Value, expected: &str) -> Result<(), Failure> {
        let description = format!("{tool} {arguments}");
        self.run_request(token, "tools/call", json!({"name": tool, "arguments": arguments}), &description, expected)
            .await
    }

    /// Sends one request, and prints its `description`, response and audit record. `expected` is the record's
    /// `error_type`, or its `decision` if it has no error.
    async fn run_request(
        &mut self,
        token: &str,
        method: &str,
        params: Value,
        description: &str,
        expected: &str,
    ) -> Result<(), Failure> {
        let response = post_request(&self.client, token, method, &params).await?;
        let request_id = response.headers().get(REQUEST_ID).ok_or("the response has no request ID")?.to_str()?;
        let summary = summarize_response(&serde_json::from_slice(response.body())?);
        print_row("call", description)?;
        print_row("outcome", format_args!("HTTP {}: {summary}", response.status().as_u16()))?;
        let record = self.wait_for_record("request_id", request_id).await?;
        self.check_record(&record, &PRINTED_FIELDS, expected)
    }

    /// Prints `fields` of `record`, and fails unless its `error_type`, or else its `decision`, is `expected`.
    fn check_record(&mut self, record: &AuditRecord, fields: &[&str], expected: &str) -> Result<(), Failure> {
        let get_string = |key| record.get(key).and_then(Value::as_str);
        let request_id = get_string("request_id").ok_or("the audit record has no request_id")?;
        let (outcome, colour) = match get_string("error_type") {
            Some(error_type) => (error_type, AnsiColor::Red.on_default()),
            None => (get_string("decision").ok_or("the audit record has no decision")?, AnsiColor::Green.on_default()),
        };
        let mut members = Vec::new();
        for field in fields {
            if let Some(value) = record.get(*field) {
                members.push(format!("\"{field}\":{value}"));
            }
        }
        print_row("audit", format_args!("{colour}{{{}, …}}{colour:#}", members.join(",")))?;
        print_row("request_id", request_id)?;
        self.trace_ids.push(hex::decode(request_id)?);
        if outcome != expected {
            return Err(format!("this scenario ended as {outcome}; expected {expected}").into());
        }
        Ok(())
    }

    async fn connect_without_certificate(&mut self) -> Result<(), Failure> {
        let client = build_client(self.environment, None)?;
        match post_request(&client, "none", "tools/list", &json!({})).await {
            Ok(_) => return Err("a client without a certificate was accepted".into()),
            Err(error) => print_row("outcome", error)?,
        }
        let record = self.wait_for_record("method", "tls/handshake").await?;
        self.check_record(&record, &["decision", "error_type", "reason"], "unauthenticated")
    }

    async fn check_traces(&self) -> Result<(), Failure> {
        if !self.environment.collects_traces {
            let text =
                "the OTEL_* variables are set, so the traces go to your collector; search it for a request_id above";
            return Ok(print_row("outcome", text)?);
        }
        let span_batches = &self.environment.bank.span_batches;
        for trace_id in &self.trace_ids {
            let find_trace = || span_batches.lock().iter().find_map(|batch| memchr::memmem::find(batch, trace_id));
            poll_until("a trace", find_trace).await?;
        }
        let count = self.trace_ids.len();
        print_row("outcome", format_args!("an OTLP collector got a trace for each of the {count} IDs above"))?;
        let hint = "set OTEL_EXPORTER_OTLP_ENDPOINT, run this again, and paste a request_id into its search box";
        Ok(print_row("in Jaeger", hint)?)
    }
}
