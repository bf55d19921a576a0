//! A running callward process, and one response parser for all four call styles.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use callward::net::HttpClient;
use callward::protocol::json::{Document, Node};
use callward::protocol::mcp::{
    META_CAPABILITIES, META_ERROR, META_REFUSAL, META_VERSION, META_WRAPPED, STATELESS_VERSION,
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::backend::runtime;
use crate::harness::{AUDIENCE, Client, OPEN_POLICY, Peer, Sdk, Setup, Sidecar, TEST_TIMEOUT, wait_until};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CallStyle {
    Legacy,
    Modern,
    Invoke,
    Call,
}

pub const CALL_STYLES: [CallStyle; 4] = [CallStyle::Legacy, CallStyle::Modern, CallStyle::Invoke, CallStyle::Call];

#[derive(Debug, Clone, PartialEq)]
pub enum CallOutcome {
    /// The structured result as raw JSON.
    Json(String),
    Text(Vec<String>),
    Declared {
        code: String,
        message: String,
    },
    Failed(String),
    Refused {
        kind: String,
        executed: String,
    },
}

pub struct Reply {
    style: CallStyle,
    status: u16,
    pub request_id: String,
    pub body: String,
}

impl CallStyle {
    pub fn body(self, server: &str, tool: &str, arguments: &str) -> String {
        let meta = json!({META_VERSION: STATELESS_VERSION, META_CAPABILITIES: {}});
        let call = r#""jsonrpc":"2.0","id":1,"method":"tools/call""#;
        match self {
            Self::Legacy => format!(r#"{{{call},"params":{{"name":"{tool}","arguments":{arguments}}}}}"#),
            Self::Modern => {
                format!(r#"{{{call},"params":{{"name":"{tool}","arguments":{arguments},"_meta":{meta}}}}}"#)
            }
            Self::Invoke => format!(r#"{{"tool_id":"{tool}","arguments":{arguments}}}"#),
            Self::Call => format!(r#"{{"tool":"{server}","function":"{tool}","parameters":{arguments}}}"#),
        }
    }
}

impl Reply {
    pub fn parse_outcome(&self) -> CallOutcome {
        let document = Document::parse(self.body.clone()).unwrap();
        let root = document.root();
        let actual = match (self.style, self.status) {
            (CallStyle::Legacy | CallStyle::Modern, _) => read_mcp(root),
            (CallStyle::Invoke, 200) => root.get("result").map(read_rest_result),
            (CallStyle::Call, 200) => Some(read_rest_result(root)),
            (CallStyle::Invoke, _) => {
                read_rest_error(root, root.get_path(&["details", "code"]).or(root.get("error_type")))
            }
            (CallStyle::Call, _) => root.get("detail").and_then(|detail| read_rest_error(detail, detail.get("code"))),
        };
        actual.unwrap_or_else(|| panic!("{} {}", self.status, self.body))
    }
}

fn get_string(node: Option<Node<'_>>) -> Option<String> {
    node?.as_str().map(Into::into)
}

fn list_text_blocks(content: Node<'_>) -> Vec<String> {
    content.elements().filter_map(|block| get_string(block.get("text"))).collect()
}

fn read_mcp(root: Node<'_>) -> Option<CallOutcome> {
    if let Some(refusal) = root.get_path(&["result", "_meta", META_REFUSAL]).or(root.get_path(&["error", "data"])) {
        return Some(CallOutcome::Refused {
            kind: get_string(refusal.get("error_type"))?,
            executed: get_string(refusal.get("executed"))?,
        });
    }
    let result = root.get("result")?;
    let texts = list_text_blocks(result.get("content")?);
    Some(match (result.get("isError"), result.get("structuredContent")) {
        (Some(_), _) => match get_string(result.get_path(&["_meta", META_ERROR, "code"])) {
            Some(code) => CallOutcome::Declared { code, message: texts.concat() },
            None => CallOutcome::Failed(texts.concat()),
        },
        (None, Some(json)) => {
            assert_eq!(texts, [json.raw_json()]);
            let is_wrapped = result.get_path(&["_meta", META_WRAPPED]).is_some();
            CallOutcome::Json(if is_wrapped { json.get("result")? } else { json }.raw_json().into())
        }
        (None, None) => CallOutcome::Text(texts),
    })
}

fn read_rest_result(result: Node<'_>) -> CallOutcome {
    result.get("content").map_or_else(
        || CallOutcome::Json(result.raw_json().into()),
        |content| CallOutcome::Text(list_text_blocks(content)),
    )
}

fn read_rest_error(error: Node<'_>, code: Option<Node<'_>>) -> Option<CallOutcome> {
    let (code, message, executed) =
        (get_string(code)?, get_string(error.get("message"))?, get_string(error.get("executed"))?);
    Some(match code.trim_start_matches("mcp_") {
        "tool_execution_failed" => CallOutcome::Failed(message),
        "invalid_parameter" => CallOutcome::Refused { kind: "schema_validation_failed".into(), executed },
        // Only callward's own refusals say whether the tool ran.
        kind if message.contains(" The tool ") => CallOutcome::Refused { kind: kind.into(), executed },
        _ => CallOutcome::Declared { code, message },
    })
}

pub struct TestSidecar {
    pub sidecar: Sidecar,
    server: String,
    token: String,
    runtime: Runtime,
}

impl TestSidecar {
    /// Starts one server that allows all callers, with `spec` in the directory `specs`.
    pub fn start(upstream: Value, spec: &str) -> Self {
        let setup = Setup::new("", OPEN_POLICY).with_config("servers.bank.upstream", upstream);
        setup.write("specs/spec.json", spec);
        Self::serve(setup, "bank")
    }

    /// Starts the example `name` with only its public URL and backend URL changed.
    pub fn example(name: &str, backend_url: &str) -> Self {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("policies").join(name);
        let read = |file: &str| fs::read_to_string(source.join(file)).unwrap();
        let text = read("callward.yaml").replace("http://127.0.0.1:8080", backend_url);
        let configuration: Value =
            serde_saphyr::from_str(&text.replace("https://tools.example.com/mcp", AUDIENCE)).unwrap();
        let setup = Setup::new("", "").with_config("servers", configuration["servers"].clone());
        let specs = fs::read_dir(source.join("specs"))
            .unwrap()
            .map(|entry| format!("specs/{}", entry.unwrap().file_name().display()));
        specs.chain(["policy.yaml".into()]).for_each(|file| setup.write(&file, read(&file)));
        Self::serve(setup, name)
    }

    fn serve(setup: Setup, server: &str) -> Self {
        let (runtime, token) = (runtime(), setup.issue_token("u-1", ""));
        Self { sidecar: runtime.block_on(setup.start()), server: server.into(), token, runtime }
    }

    pub fn wait_until(&self, description: &str, condition: impl Fn() -> bool) {
        // `condition` may block on a runtime, which is allowed only outside of an async context.
        self.runtime.block_on(wait_until(description, async || tokio::task::block_in_place(&condition)));
    }

    pub fn set_token(&mut self, user: &str, scopes: &str, roles: &[&str]) {
        self.token = self.sidecar.setup.issue_token_with_claims(user, scopes, json!({"roles": roles}));
    }

    pub fn call(&self, style: CallStyle, tool: &str, arguments: impl Display) -> CallOutcome {
        self.post(style, tool, &style.body(&self.server, tool, &arguments.to_string()), &[]).parse_outcome()
    }

    pub fn post(&self, style: CallStyle, tool: &str, body: &str, headers: &[(&'static str, &str)]) -> Reply {
        let (path, own): (_, &[_]) = match style {
            CallStyle::Legacy => ("/mcp", &[("mcp-protocol-version", "2025-11-25")]),
            CallStyle::Modern => (
                "/mcp",
                &[("mcp-protocol-version", STATELESS_VERSION), ("mcp-method", "tools/call"), ("mcp-name", tool)],
            ),
            CallStyle::Invoke => ("/mcp/invoke", &[]),
            CallStyle::Call => ("/mcp/call", &[]),
        };
        let client = Client::new(&self.sidecar.setup, self.sidecar.port).with_token(&self.token).with_path(path);
        let client = own.iter().chain(headers).fold(client, |client, (name, value)| client.with_header(name, value));
        let reply = self.runtime.block_on(client.post(body.to_owned()));
        Reply { style, status: reply.status, request_id: reply.request_id().into(), body: reply.text }
    }

    /// Runs `steps` with `sdk`, and returns the outcome of each.
    pub fn run_client(&self, sdk: Sdk, steps: Value) -> Value {
        self.runtime.block_on(sdk.run(&self.sidecar, &self.token, steps)).into()
    }
}

/// The FastAPI application.
pub struct ExpensesApi {
    pub url: String,
    _peer: Peer,
    runtime: Runtime,
}

impl ExpensesApi {
    pub fn start() -> Self {
        let runtime = runtime();
        let peer = runtime.block_on(Peer::start("python", "expenses.py", &[]));
        Self { url: peer.base_url(), _peer: peer, runtime }
    }

    pub fn seen(&self) -> Vec<Value> {
        let client = HttpClient::new(url::Url::parse(&format!("{}/seen", self.url)).unwrap().into()).unwrap();
        let reply = client.fetch(client.build_request(http::Method::GET, "".into()), 1 << 20, TEST_TIMEOUT);
        serde_json::from_slice(self.runtime.block_on(reply).unwrap().body()).unwrap()
    }
}
