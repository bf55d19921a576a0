//! One rule: who may use a tool, resource or prompt, and the controls that apply.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Deserialize;

use super::{Condition, Pattern, TargetKind};
use crate::catalog::Schema;
use crate::scan::{RedactionRules, Scanner};
use crate::types::{Caller, ErrorType, Peer, Rate, RequestError};

#[derive(Default)]
pub struct Rule {
    /// The name or pattern that the policy lists it under.
    pub name: Arc<str>,
    pub access: Access,
    pub when: Option<Condition>,
    pub controls: Controls,
    /// The tool changes nothing, so no `dispatch` record precedes a call.
    pub read_only: bool,
    pub input_schema: Option<Schema>,
    /// Arguments that `when` and `plain_text` read. A key that differs from one only by case is refused.
    pub referenced_arguments: Vec<String>,
    pub coerce: bool,
    pub plain_text: Vec<String>,
    pub hidden_in_log: Vec<String>,
    pub idempotency: Idempotency,
    /// The cache of [`super::Policy::get_redaction_rules`].
    pub redaction: OnceLock<Arc<RedactionRules>>,
}

/// With nothing set, any authenticated caller passes.
#[derive(Default)]
pub struct Access {
    /// The token needs all of these.
    pub scopes: Vec<String>,
    /// The token needs one of these.
    pub roles: Vec<String>,
    /// A name in the client certificate must match one of these.
    pub clients: Vec<Pattern>,
}

/// What `defaults` sets and a rule may override.
#[derive(Clone)]
pub struct Controls {
    pub rates: Vec<Rate>,
    pub timeout: Duration,
    pub allow_extra_arguments: bool,
    pub action: Action,
    pub scanner: Arc<Scanner>,
}

impl Controls {
    /// Returns true only if `other` filters every result in the same way.
    pub fn has_same_output_rule(&self, other: &Self) -> bool {
        self.action == other.action && Arc::ptr_eq(&self.scanner, &other.scanner)
    }
}

impl Default for Controls {
    fn default() -> Self {
        Self {
            rates: vec![Rate { max_calls: 600, window: Duration::from_secs(60) }],
            timeout: Duration::from_secs(30),
            allow_extra_arguments: false,
            action: Action::Block,
            scanner: Arc::default(),
        }
    }
}

/// The action on a result that has a finding.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Block,
    Mask,
    Allow,
}

#[derive(Default, Clone, PartialEq, Eq)]
pub enum Idempotency {
    /// A key is honoured if the caller sends one.
    #[default]
    Optional,
    Required,
    /// The key is this argument's value.
    Argument(String),
}

impl Access {
    pub fn allows_caller(&self, caller: &Caller, peer: &Peer) -> bool {
        self.allows_client(peer) && self.has_role(caller) && self.has_scopes(caller)
    }

    /// Scopes are checked last: their 403 makes a client request more scopes, which cannot replace a client name or a
    /// role. `kind` and `rule_name` go into the error.
    pub fn check_caller(
        &self,
        caller: &Caller,
        peer: &Peer,
        kind: TargetKind,
        rule_name: &str,
    ) -> Result<(), RequestError> {
        let kind = kind.name();
        if !self.allows_client(peer) {
            let names = peer.names.join(", ");
            let reason = format!("client certificate names [{names}] do not match `clients` of rule {rule_name}");
            return Err(ErrorType::Forbidden
                .to_error(format!("This client may not use this {kind}."))
                .with_reason(reason));
        }
        if !self.has_role(caller) {
            let required = self.roles.join(", ");
            let actual = caller.claims.roles.join(", ");
            let reason = format!("rule {rule_name} requires one of the roles [{required}]; the token has [{actual}]");
            let message = format!("The token has none of the roles required for this {kind}.");
            return Err(ErrorType::Forbidden.to_error(message).with_reason(reason));
        }
        if !self.has_scopes(caller) {
            let message = format!("The token lacks a scope. It needs: {}.", self.scopes.join(" "));
            let error = ErrorType::InsufficientScope.to_error(message);
            return Err(error.with_details(|details| details.required_scopes = self.scopes.clone()));
        }
        Ok(())
    }

    fn allows_client(&self, peer: &Peer) -> bool {
        self.clients.is_empty() || Pattern::matches_any(&self.clients, &peer.names)
    }

    fn has_role(&self, caller: &Caller) -> bool {
        self.roles.is_empty() || self.roles.iter().any(|role| caller.claims.roles.contains(role))
    }

    fn has_scopes(&self, caller: &Caller) -> bool {
        self.scopes.iter().all(|scope| caller.claims.scopes.contains(scope))
    }
}
