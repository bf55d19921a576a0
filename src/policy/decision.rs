//! The one decision function. `serve`, `test` and `explain` all call it, so they cannot disagree.

use super::{Policy, PolicyEvaluator, TargetKind};
use crate::catalog::{Catalog, Tool, ToolError};
use crate::protocol::json::{Document, Edits, Node, Type};
use crate::types::{Caller, Check, ErrorType, Malformed, Peer, RequestError};

pub struct PolicyRequest<'a> {
    pub kind: TargetKind,
    /// The tool's or prompt's name, with any alias resolved, or the resource's URI.
    pub name: &'a str,
    pub operation: Operation<'a>,
    pub tool: ToolLookup<'a>,
}

#[derive(Clone, Copy)]
pub enum Operation<'a> {
    /// Calls the tool, reads the resource or gets the prompt, with these arguments.
    Invoke(Option<Node<'a>>),
    /// Subscribes or requests a completion. Only `when` applies to these arguments, which may be incomplete.
    Query(Option<Node<'a>>),
    /// Continues an invocation whose arguments were checked earlier, as a task or a resumed stream does.
    Continue,
}

/// The result of looking up the requested tool in the server's catalog.
#[derive(Clone, Copy)]
pub enum ToolLookup<'a> {
    /// The request is not for a tool, or the command runs offline with no lock file or spec.
    Unavailable,
    Missing(&'a Catalog),
    /// The error in `compiled` says why a schema does not compile. `is_pinned` is true if there is no lock file.
    Found {
        compiled: Result<&'a Tool, &'a ToolError>,
        is_pinned: bool,
    },
}

pub struct Evaluation {
    pub outcome: Result<(), RequestError>,
    /// The arguments, if `coerce` changed them.
    pub coerced_arguments: Option<Document>,
    /// The errors that `monitor` did not enforce.
    pub would_block: Vec<RequestError>,
}

/// Checks access, then the tool's definition, then the arguments. It does no I/O.
pub fn evaluate_request(policy: &Policy, caller: &Caller, peer: &Peer, request: &PolicyRequest<'_>) -> Evaluation {
    let mut evaluator = PolicyEvaluator::new(policy, caller, peer);
    let mut coerced_arguments = None;
    let outcome = run_checks(&mut evaluator, request, &mut coerced_arguments);
    Evaluation { outcome, coerced_arguments, would_block: evaluator.would_block }
}

fn run_checks(
    evaluator: &mut PolicyEvaluator<'_>,
    request: &PolicyRequest<'_>,
    coerced_arguments: &mut Option<Document>,
) -> Result<(), RequestError> {
    let rule = evaluator.check_access(request.kind, request.name)?;
    let tool = check_tool(evaluator, request)?;
    match request.operation {
        Operation::Continue => Ok(()),
        Operation::Query(arguments) => evaluator.check_condition(rule, arguments),
        Operation::Invoke(arguments) => {
            if arguments.is_some_and(|arguments| arguments.kind() != Type::Object) {
                return Err(Malformed::Params.to_error("`arguments` must be an object."));
            }
            if let (Some(tool), Some(arguments), true) = (tool, arguments, rule.coerce) {
                *coerced_arguments = coerce_arguments(tool, arguments)?;
            }
            evaluator.check_arguments(rule, tool, coerced_arguments.as_ref().map(Document::root).or(arguments))
        }
    }
}

/// Returns `None` if no schema is known, or if `monitor` allows a call to a missing or broken tool.
fn check_tool<'a>(
    evaluator: &mut PolicyEvaluator<'_>,
    request: &PolicyRequest<'a>,
) -> Result<Option<&'a Tool>, RequestError> {
    match request.tool {
        ToolLookup::Unavailable => Ok(None),
        ToolLookup::Missing(catalog) => {
            let error = evaluator.build_unknown_tool_error(request.name, catalog.keys().map(String::as_str));
            evaluator.enforce_check(Check::Access, Err(error.with_reason("the server lists no such tool")))?;
            Ok(None)
        }
        ToolLookup::Found { compiled, is_pinned } => {
            if let Err(cause) = compiled {
                let error = ErrorType::ToolNotFound.to_error("There is no such tool.");
                evaluator
                    .enforce_check(Check::Schema, Err(error.with_reason(format!("the tool is hidden: {cause}"))))?;
            }
            if !is_pinned {
                let message = "The tool's definition has changed, and an operator must accept it first.";
                evaluator.enforce_check(Check::Access, Err(ErrorType::Forbidden.to_error(message)))?;
            }
            Ok(compiled.ok())
        }
    }
}

/// Returns `None` if no value needs coercion.
fn coerce_arguments(tool: &Tool, arguments: Node<'_>) -> Result<Option<Document>, RequestError> {
    // The request has passed its depth limit, and coercion adds no nesting.
    let parse = |bytes| {
        Document::parse_with_max_depth(bytes, usize::MAX)
            .map_err(|error| Malformed::Params.to_error(format!("After coercion, the arguments have {error}.")))
    };
    let original = parse(arguments.document().bytes().slice(arguments.span()))?;
    let mut edits = Edits::default();
    tool.input.coerce_types(original.root(), &mut edits);
    if edits.is_empty() {
        return Ok(None);
    }
    parse(edits.apply(original.bytes())).map(Some)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::catalog::SchemaOrigin;
    use crate::policy::{Access, Condition, Rule, RuleSet};
    use crate::types::Claims;

    const VALID_ARGUMENTS: &str = r#"{"amount":5}"#;

    fn create_policy(monitor: &[Check]) -> Policy {
        let rule = Rule {
            name: "pay".into(),
            access: Access { scopes: vec!["write".into()], ..Access::default() },
            when: Some(Condition::compile("args.amount < 100").unwrap()),
            coerce: true,
            ..Rule::default()
        };
        let mut tools = RuleSet::default();
        tools.add("pay", Arc::new(rule)).unwrap();
        Policy {
            client_features: Vec::new(),
            monitor: monitor.to_vec(),
            defaults: Arc::default(),
            tools,
            resources: RuleSet::default(),
            prompts: RuleSet::default(),
            aliases: Default::default(),
            hash: String::new(),
        }
    }

    /// Returns the enforced error type, and the monitored ones.
    fn evaluate_call(
        monitor: &[Check],
        scope: &str,
        name: &str,
        tool: ToolLookup<'_>,
        arguments: &str,
    ) -> (Option<ErrorType>, Vec<ErrorType>) {
        let claims =
            Claims::for_offline_evaluation("user", vec![scope.into()], Vec::new(), Document::parse("{}").unwrap());
        let peer = Peer::without_certificate("127.0.0.1:1".parse().unwrap());
        let arguments = Document::parse(arguments.to_owned()).unwrap();
        let request =
            PolicyRequest { kind: TargetKind::Tool, name, operation: Operation::Invoke(Some(arguments.root())), tool };
        let evaluation =
            evaluate_request(&create_policy(monitor), &Caller::for_offline_evaluation(claims), &peer, &request);
        (
            evaluation.outcome.err().map(|error| error.kind),
            evaluation.would_block.iter().map(|error| error.kind).collect(),
        )
    }

    #[test]
    fn each_check_is_enforced_unless_it_is_monitored() {
        let definition =
            Document::parse(r#"{"inputSchema":{"properties":{"amount":{"type":"integer","minimum":1}}}}"#).unwrap();
        let tool = Tool::compile(definition.root(), SchemaOrigin::Upstream).unwrap();
        let empty_catalog = Catalog::new();
        let pinned = ToolLookup::Found { compiled: Ok(&tool), is_pinned: true };
        let changed = ToolLookup::Found { compiled: Ok(&tool), is_pinned: false };
        let broken = ToolLookup::Found { compiled: Err(&ToolError::MissingInputSchema), is_pinned: true };
        for arguments in [VALID_ARGUMENTS, r#"{"amount":"5"}"#] {
            assert_eq!(evaluate_call(&[], "write", "pay", pinned, arguments), (None, Vec::new()));
        }
        let cases = [
            ("read", "pay", pinned, VALID_ARGUMENTS, Check::Access, ErrorType::InsufficientScope),
            ("write", "pya", pinned, VALID_ARGUMENTS, Check::Access, ErrorType::ToolIdTypo),
            (
                "write",
                "pay",
                ToolLookup::Missing(&empty_catalog),
                VALID_ARGUMENTS,
                Check::Access,
                ErrorType::ToolNotFound,
            ),
            ("write", "pay", changed, VALID_ARGUMENTS, Check::Access, ErrorType::Forbidden),
            ("write", "pay", broken, VALID_ARGUMENTS, Check::Schema, ErrorType::ToolNotFound),
            ("write", "pay", pinned, r#"{"amount":0}"#, Check::Schema, ErrorType::SchemaValidationFailed),
            ("write", "pay", pinned, r#"{"amount":5,"to":1}"#, Check::Schema, ErrorType::SchemaValidationFailed),
            ("write", "pay", pinned, r#"{"amount":"100"}"#, Check::Access, ErrorType::Forbidden),
        ];
        for (scope, name, tool, arguments, check, expected) in cases {
            assert_eq!(evaluate_call(&[], scope, name, tool, arguments), (Some(expected), Vec::new()), "{arguments}");
            assert_eq!(evaluate_call(&[check], scope, name, tool, arguments), (None, vec![expected]), "{arguments}");
        }
    }

    #[test]
    fn arguments_that_are_not_an_object_are_refused_even_under_monitor() {
        let monitor = [Check::Access, Check::Schema];
        let (error, _) = evaluate_call(&monitor, "write", "pay", ToolLookup::Unavailable, "[]");
        assert_eq!(error, Some(ErrorType::InvalidRequest(Malformed::Params)));
    }
}
