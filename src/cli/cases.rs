//! Evaluates one request offline, for `test` and `explain`.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::{Map, Value};

use crate::config::ServerRules;
use crate::dev::Failure;
use crate::policy::{Operation, PolicyRequest, Rule, TargetKind, ToolLookup, evaluate_request};
use crate::protocol::json::{Document, Type};
use crate::types::{Caller, Claims, Peer, RequestError};

pub struct Case {
    pub user: String,
    pub scopes: Vec<String>,
    pub roles: Vec<String>,
    pub claims: Map<String, Value>,
    pub clients: Vec<String>,
    pub kind: TargetKind,
    pub name: String,
    /// JSON text.
    pub arguments: Option<String>,
}

pub struct CaseResult<'a> {
    pub rule: Option<&'a Rule>,
    pub error: Option<RequestError>,
    pub would_block: Vec<RequestError>,
}

impl CaseResult<'_> {
    /// `allowed`, or the error type.
    pub fn outcome(&self) -> &'static str {
        self.error.as_ref().map_or("allowed", |refusal| refusal.kind.name())
    }
}

impl Case {
    /// Rate limits, idempotency keys and results need a running process, and are not evaluated.
    pub fn evaluate_case<'a>(&self, server: &'a ServerRules) -> Result<CaseResult<'a>, Failure> {
        let mut token = Map::from_iter([
            ("sub".to_owned(), self.user.clone().into()),
            ("scope".to_owned(), self.scopes.join(" ").into()),
            ("roles".to_owned(), self.roles.clone().into()),
        ]);
        token.extend(self.claims.clone());
        let token = Document::parse(Value::Object(token).to_string())?;
        let caller = Caller::for_offline_evaluation(Claims::for_offline_evaluation(
            &self.user,
            self.scopes.clone(),
            self.roles.clone(),
            token,
        ));
        let peer = Peer {
            names: self.clients.clone(),
            ..Peer::without_certificate(SocketAddr::new(Ipv4Addr::LOCALHOST.into(), 0))
        };
        let arguments = self
            .arguments
            .clone()
            .map(Document::parse)
            .transpose()
            .map_err(|error| format!("the arguments have {error}"))?;

        let policy = &server.policy;
        let name = policy.aliases.get(&self.name).filter(|_| self.kind == TargetKind::Tool).unwrap_or(&self.name);
        let catalog = server.catalog.as_ref().filter(|_| self.kind == TargetKind::Tool);
        let tool = match catalog.map(|catalog| (catalog, catalog.get(name))) {
            None => ToolLookup::Unavailable,
            Some((catalog, None)) => ToolLookup::Missing(catalog),
            Some((_, Some(listed))) => {
                let is_pinned =
                    server.lock.as_ref().is_none_or(|lock| lock.matches_exactly(name, listed.definition.root()));
                ToolLookup::Found { compiled: listed.compile_tool(|_| {}), is_pinned }
            }
        };
        let arguments = arguments.as_ref().map(Document::root).filter(|arguments| arguments.kind() != Type::Null);
        let request = PolicyRequest { kind: self.kind, name, operation: Operation::Invoke(arguments), tool };
        let evaluation = evaluate_request(policy, &caller, &peer, &request);
        Ok(CaseResult {
            rule: policy.find_rule(self.kind, name).map(|rule| &**rule),
            error: evaluation.outcome.err(),
            would_block: evaluation.would_block,
        })
    }
}
