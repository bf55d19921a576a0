//! `when` conditions: the subset of CEL that access rules need, over the variables `args`, `token` and `client`.
//!
//! The `cel` crate parses the source. This module evaluates the syntax tree directly on the JSON bytes, because that
//! crate's interpreter limits loop iterations but not the work in one iteration, rounds numbers, and quotes values in
//! its errors.

mod ast;
mod budget;
mod compile;
mod error;
mod evaluate;
mod functions;
mod number;
mod value;

use crate::protocol::json::Node;
use crate::types::{Caller, Peer};

use error::{CompileError, EvalError};
use evaluate::Evaluator;

/// A compiled `when` condition.
#[derive(Debug)]
pub struct Condition {
    source: String,
    root: ast::Expression,
    argument_names: Vec<String>,
}

impl Condition {
    /// Parses `source`, resolves its variables and functions, and compiles its regular expressions.
    pub fn compile(source: &str) -> Result<Self, CompileError> {
        compile::compile_condition(source)
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Returns the top-level arguments that the condition reads by name, sorted.
    pub fn argument_names(&self) -> Vec<String> {
        self.argument_names.clone()
    }

    /// Evaluates the condition for one call. Only `Ok(true)` allows the call.
    /// If `arguments` is `None`, `args` is an empty map.
    pub fn evaluate(&self, arguments: Option<Node<'_>>, caller: &Caller, peer: &Peer) -> Result<bool, EvalError> {
        Evaluator::new(arguments, caller.claims.payload.root(), peer).evaluate_bool(&self.root, &[])
    }
}
