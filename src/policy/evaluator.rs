//! The individual checks of a policy, for one caller.

use std::sync::Arc;

use super::{Policy, Rule, TargetKind, canonicalize_uri, plain_text};
use crate::catalog::{Tool, build_violation_error};
use crate::protocol::json::{Node, empty_object};
use crate::protocol::mcp::ClientFeature;
use crate::protocol::rpc::has_case_variant_key;
use crate::types::{Caller, Check, ErrorType, Malformed, Peer, RequestError, find_similar_names};

/// A longer name is refused before it is matched, which bounds the cost of patterns and suggestions.
const MAX_NAME_BYTES: usize = 4096;
const MAX_SUGGESTIONS: usize = 3;
/// The requests that a server may send a client under any `client_features`.
const UNRESTRICTED_SERVER_METHODS: [&str; 5] = ["ping", "tasks/get", "tasks/result", "tasks/list", "tasks/cancel"];

pub struct PolicyEvaluator<'a> {
    policy: &'a Policy,
    caller: &'a Caller,
    peer: &'a Peer,
    /// The errors that `monitor` did not enforce.
    pub would_block: Vec<RequestError>,
}

impl<'a> PolicyEvaluator<'a> {
    pub fn new(policy: &'a Policy, caller: &'a Caller, peer: &'a Peer) -> Self {
        Self { policy, caller, peer, would_block: Vec::new() }
    }

    /// Returns `outcome`, unless the policy monitors `check`. An error is then moved to `would_block`.
    pub fn enforce_check(&mut self, check: Check, outcome: Result<(), RequestError>) -> Result<(), RequestError> {
        match outcome {
            Err(error) if self.policy.is_monitored(check) => {
                self.would_block.push(error);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Whether a list shows `name` to this caller.
    pub fn is_visible(&self, kind: TargetKind, name: &str) -> bool {
        self.policy.is_monitored(Check::Access) || self.is_allowed(kind, name)
    }

    fn is_allowed(&self, kind: TargetKind, name: &str) -> bool {
        self.policy.find_rule(kind, name).is_some_and(|rule| rule.access.allows_caller(self.caller, self.peer))
    }

    /// Returns the rule under which this caller may use `name`. If `monitor` allows a name with no rule, that is the
    /// policy's defaults.
    pub fn check_access(&mut self, kind: TargetKind, name: &str) -> Result<&'a Arc<Rule>, RequestError> {
        if name.len() > MAX_NAME_BYTES {
            return Err(Malformed::Params.to_error(format!("The name is longer than {MAX_NAME_BYTES} bytes.")));
        }
        if kind == TargetKind::Resource && canonicalize_uri(name).is_none() {
            return Err(
                ErrorType::Forbidden.to_error("The URI has a dot segment, a control character or a bad encoding.")
            );
        }
        let rule = self.policy.find_rule(kind, name);
        let outcome = match rule {
            Some(rule) => rule.access.check_caller(self.caller, self.peer, kind, &rule.name),
            None if kind == TargetKind::Tool => Err(self
                .build_unknown_tool_error(name, self.policy.tools.exact_names())
                .with_reason("no rule names this tool")),
            None => Err(ErrorType::Forbidden.to_error(format!("No rule allows this {}.", kind.name()))),
        };
        self.enforce_check(Check::Access, outcome)?;
        Ok(rule.unwrap_or(&self.policy.defaults))
    }

    /// The error for the unknown tool `name`. Of `known_names` it suggests only those that this caller may use.
    pub fn build_unknown_tool_error<'n>(&self, name: &str, known_names: impl Iterator<Item = &'n str>) -> RequestError {
        let mut suggestions = find_similar_names(name, known_names);
        suggestions.retain(|similar| *similar != name && self.is_allowed(TargetKind::Tool, similar));
        suggestions.truncate(MAX_SUGGESTIONS);
        if suggestions.is_empty() {
            return ErrorType::ToolNotFound.to_error("There is no such tool.");
        }
        let message = format!("There is no such tool. Did you mean {}?", suggestions.join(" or "));
        let suggestions = suggestions.into_iter().map(str::to_owned).collect();
        ErrorType::ToolIdTypo.to_error(message).with_details(|details| details.did_you_mean = suggestions)
    }

    /// Checks `arguments` against the schema of `tool`, and the `input_schema`, `plain_text` and `when` of `rule`.
    pub fn check_arguments(
        &mut self,
        rule: &Rule,
        tool: Option<&Tool>,
        arguments: Option<Node<'_>>,
    ) -> Result<(), RequestError> {
        let Some(arguments) = arguments.or_else(empty_object) else {
            return Err(ErrorType::InternalError.to_error("The arguments cannot be read."));
        };
        let mut has_case_variant = false;
        let mut undeclared_key = None;
        if let Some(tool) = tool {
            let keys = tool.input.check_keys(arguments);
            has_case_variant = keys.has_case_variant_key;
            undeclared_key = keys.undeclared_key_error;
        }
        let outcome = match undeclared_key {
            Some(error) if !rule.controls.allow_extra_arguments => Err(error),
            _ => validate_arguments(rule, tool, arguments),
        };
        self.enforce_check(Check::Schema, outcome)?;

        // A server that matches keys case-insensitively would read a value that was not checked.
        let referenced: Vec<_> = rule.referenced_arguments.iter().map(String::as_str).collect();
        if has_case_variant
            || rule.input_schema.as_ref().is_some_and(|schema| schema.check_keys(arguments).has_case_variant_key)
            || (!referenced.is_empty() && has_case_variant_key(arguments, &referenced))
        {
            return Err(Malformed::Params.to_error("An argument's name differs only by case from a declared one."));
        }
        self.check_condition(rule, Some(arguments))
    }

    pub fn check_condition(&mut self, rule: &Rule, arguments: Option<Node<'_>>) -> Result<(), RequestError> {
        let Some(condition) = &rule.when else { return Ok(()) };
        let reason = match condition.evaluate(arguments, self.caller, self.peer) {
            Ok(true) => return Ok(()),
            Ok(false) => format!("the condition is false: {}", condition.source()),
            Err(error) => format!("the condition failed: {error}"),
        };
        let error = ErrorType::Forbidden.to_error("The policy does not allow these arguments for this caller.");
        self.enforce_check(Check::Access, Err(error.with_reason(reason)))
    }

    /// Checks that a server may send a client the request `method`.
    pub fn check_server_request(&mut self, method: Node<'_>) -> Result<(), RequestError> {
        match ClientFeature::ALL.into_iter().find(|feature| method.eq_str(feature.method())) {
            Some(feature) => self.check_client_feature(feature),
            None if UNRESTRICTED_SERVER_METHODS.iter().any(|name| method.eq_str(name)) => Ok(()),
            None => Err(ErrorType::Forbidden.to_error("The server sent the client a request with an unknown method.")),
        }
    }

    /// Checks that a client may send a server `result`. A client can send one that the server did not request.
    pub fn check_client_result(&mut self, result: Node<'_>) -> Result<(), RequestError> {
        for feature in ClientFeature::ALL {
            let feature_key = feature.result_key();
            if result.members().any(|(key, _)| key.eq_str(feature_key) || key.is_case_variant_of(feature_key)) {
                self.check_client_feature(feature)?;
            }
        }
        Ok(())
    }

    pub fn check_client_feature(&mut self, feature: ClientFeature) -> Result<(), RequestError> {
        if self.policy.client_features.contains(&feature) {
            return Ok(());
        }
        let message = format!("The policy's client_features do not include {}.", feature.name());
        self.enforce_check(Check::Access, Err(ErrorType::Forbidden.to_error(message)))
    }
}

fn validate_arguments(rule: &Rule, tool: Option<&Tool>, arguments: Node<'_>) -> Result<(), RequestError> {
    if let Some(tool) = tool {
        tool.input.validate(arguments)?;
    }
    if let Some(schema) = &rule.input_schema {
        schema.validate(arguments)?;
    }
    for name in &rule.plain_text {
        if arguments.get(name).is_some_and(|value| !plain_text::is_plain_text(value)) {
            return Err(build_violation_error(name, "plain_text", plain_text::ACCEPTED_VALUES));
        }
    }
    Ok(())
}
