//! The adapter without the pipeline, so that tests exercise only its own validation and wait for no timer.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use callward::net::MemoryBudget;
use callward::protocol::json::Document;
use callward::protocol::mcp::Method;
use callward::protocol::rpc;
use callward::types::{Caller, Claims, RequestError};
use callward::upstream::credentials::{CredentialSettings, SecretSource};
use callward::upstream::http_transport::HttpTransportSettings;
use callward::upstream::rest_adapter::{BackendKind, RestAdapter, RestAdapterSettings, SpecSource};
use callward::upstream::{Payload, ReplyBody, ReplyLimits, SessionState, Upstream, UpstreamAction, UpstreamRequest};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::backend::{Backend, runtime};

pub const API_KEY: &str = "key-for-the-back-end";
const CLAIMS: &str = r#"{"sub":"E-7","level":3,"blank":"","https://example.com/unit":"r&d"}"#;

/// Returns settings that read the specs from `directory/specs`.
pub fn create_settings(directory: &Path, url: &str, dialect: BackendKind) -> RestAdapterSettings {
    std::fs::create_dir_all(directory.join("specs")).unwrap();
    let headers = vec![("x-api-key".parse().unwrap(), SecretSource::Text(API_KEY.into()))];
    let remote = HttpTransportSettings {
        destination: url::Url::parse(url).unwrap().into(),
        credentials: CredentialSettings { headers, per_user: None },
        limits: ReplyLimits { response_bytes: 1 << 20, json_depth: 128 },
    };
    let specs = vec![SpecSource::Path(directory.join("specs"))];
    RestAdapterSettings { remote, dialect, specs, cache_dir: directory.join("cache") }
}

/// Returns the spec of a tool `t` that accepts `arguments` of any type and declares the error `refused`.
pub fn build_spec(arguments: &[&str]) -> Value {
    let properties: Value = arguments.iter().map(|name| (*name, json!({}))).collect();
    let errors = json!([{"code": "refused", "description": "It was refused."}]);
    json!({"tool_id": "t", "input_schema": {"properties": properties}, "errors": errors})
}

pub struct TestAdapter {
    pub upstream: RestAdapter,
    runtime: tokio::runtime::Runtime,
}

impl TestAdapter {
    pub fn new(settings: RestAdapterSettings) -> Self {
        Self { upstream: RestAdapter::new(settings).unwrap(), runtime: runtime() }
    }

    /// Serves the tool `t` with `route`. The base URL has the path `/v1`.
    pub fn with_route(arguments: &[&str], route: Value) -> (Self, Backend) {
        let (directory, backend) = (TempDir::new().unwrap(), Backend::start());
        let settings =
            create_settings(directory.path(), &format!("{}/v1/", backend.url), BackendKind::Rest(json!({"t": route})));
        std::fs::write(directory.path().join("specs/t.json"), build_spec(arguments).to_string()).unwrap();
        (Self::new(settings), backend)
    }

    pub fn maintain(&self) -> Result<(), String> {
        let _entered = self.runtime.enter();
        self.upstream.maintain().map_err(|error| error.to_string())
    }

    /// Returns the status and the body of the response.
    pub fn send(&self, verb: UpstreamAction, conversation: SessionState) -> Result<(u16, String), RequestError> {
        let claims = Claims {
            issuer: "https://idp.example.com".into(),
            user: "E-7".into(),
            scopes: Vec::new(),
            roles: Vec::new(),
            token_id: None,
            expires_at: SystemTime::now(),
            payload: Document::parse(CLAIMS).unwrap(),
        };
        let outbound = UpstreamRequest::new(
            verb,
            conversation,
            Some(Arc::new(Caller::for_offline_evaluation(claims))),
            MemoryBudget::unlimited(),
        );
        let reply = self.runtime.block_on(self.upstream.send(&outbound))?;
        let body = if let ReplyBody::Buffered(bytes) = reply.body { bytes.into() } else { Vec::new() };
        Ok((reply.status.as_u16(), String::from_utf8(body).unwrap()))
    }

    pub fn request(
        &self,
        conversation: SessionState,
        method: Method,
        params: &str,
    ) -> Result<(u16, Value), RequestError> {
        let payload = Payload { method: Some(method), body: rpc::build_request("1", method.name(), params) };
        self.send(UpstreamAction::Post(payload), conversation)
            .map(|(status, body)| (status, serde_json::from_str(&body).unwrap()))
    }

    /// Calls the tool `t` with the JSON `arguments`, and returns its result.
    pub fn call(&self, arguments: impl std::fmt::Display) -> Result<Value, RequestError> {
        let params = format!(r#"{{"name":"t","arguments":{arguments}}}"#);
        self.request(SessionState::Stateless, Method::CallTool, &params).map(|(_, reply)| reply["result"].clone())
    }

    pub fn tools(&self) -> Result<Vec<Value>, RequestError> {
        let (_, reply) = self.request(SessionState::Stateless, Method::ListTools, "{}")?;
        Ok(reply["result"]["tools"].as_array().unwrap().clone())
    }

    pub fn tool_names(&self) -> Vec<String> {
        self.tools().unwrap().iter().map(|tool| tool["name"].as_str().unwrap().to_owned()).collect()
    }
}
