//! Rules, and the decisions that follow from them. No I/O: `serve`, `test` and `explain` share all of it.

mod condition;
mod decision;
mod evaluator;
mod pattern;
mod plain_text;
mod resource_uri;
mod rule;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use condition::Condition;
pub use decision::{Evaluation, Operation, PolicyRequest, ToolLookup, evaluate_request};
pub use evaluator::PolicyEvaluator;
pub use pattern::{Pattern, RuleSet};
pub use resource_uri::{canonicalize_uri, find_resource_rule};
pub use rule::{Access, Action, Controls, Idempotency, Rule};

use crate::protocol::mcp::ClientFeature;
use crate::scan::RedactionRules;
use crate::types::Check;

/// The kind of target that a rule is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TargetKind {
    Tool,
    Resource,
    Prompt,
}

impl TargetKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tool => "tool",
            Self::Resource => "resource",
            Self::Prompt => "prompt",
        }
    }
}

/// One server's policy, compiled.
pub struct Policy {
    pub client_features: Vec<ClientFeature>,
    pub monitor: Vec<Check>,
    /// The controls for a request that has no rule. They grant no access.
    pub defaults: Arc<Rule>,
    pub tools: RuleSet,
    pub resources: RuleSet,
    pub prompts: RuleSet,
    /// Each alias with its tool's real name.
    pub aliases: HashMap<String, String>,
    /// SHA-256 of the file, in hex.
    pub hash: String,
}

impl Policy {
    pub fn is_monitored(&self, check: Check) -> bool {
        self.monitor.contains(&check)
    }

    /// Returns the one rule that applies to `name`.
    pub fn find_rule(&self, kind: TargetKind, name: &str) -> Option<&Arc<Rule>> {
        match kind {
            TargetKind::Tool => self.tools.find_rule(name),
            TargetKind::Prompt => self.prompts.find_rule(name),
            TargetKind::Resource => resource_uri::find_resource_rule(&self.resources, name),
        }
    }

    pub fn rules(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.tools.iter().chain(self.resources.iter()).chain(self.prompts.iter())
    }

    /// The log redaction for a request that matches `rule`. With no rule it is the union of all rules, since a typo
    /// in a tool's name must not expose an argument that the tool's rule hides.
    pub fn get_redaction_rules<'a>(&'a self, rule: Option<&'a Rule>) -> &'a Arc<RedactionRules> {
        let Some(rule) = rule else {
            return self.defaults.redaction.get_or_init(|| {
                let hidden_arguments = self.rules().flat_map(|rule| &rule.hidden_in_log).map(String::as_str);
                let scanners = self.rules().chain([&self.defaults]).map(|rule| &*rule.controls.scanner);
                Arc::new(RedactionRules::new(hidden_arguments, scanners))
            });
        };
        rule.redaction.get_or_init(|| {
            Arc::new(RedactionRules::new(rule.hidden_in_log.iter().map(String::as_str), [&*rule.controls.scanner]))
        })
    }

    /// Every scope that a rule names, sorted.
    pub fn scopes(&self) -> Vec<String> {
        self.rules().flat_map(|rule| &rule.access.scopes).cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }
}
