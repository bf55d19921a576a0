//! The syntax tree of a compiled condition, with every name resolved and every regular expression compiled.

use std::cmp::Ordering;

use regex::Regex;

use super::functions::{BinaryFunction, UnaryFunction};
use super::number::{ArithmeticOperator, Number};

#[derive(Debug)]
pub enum Expression {
    Null,
    Boolean(bool),
    Number(Number),
    String(String),
    List(Vec<Self>),
    Map(Vec<(String, Self)>),
    Arguments,
    Token,
    Client(ClientField),
    /// The variable of an enclosing comprehension. The outermost one has index 0.
    LoopVariable(usize),
    /// `container.key` or `container[key]`. `path` identifies the expression in error messages.
    Member {
        container: Box<Self>,
        key: Box<Self>,
        path: String,
    },
    /// `has(map.key)`.
    Has {
        map: Box<Self>,
        key: String,
    },
    Not(Box<Self>),
    And(Box<[Self; 2]>),
    Or(Box<[Self; 2]>),
    /// `test ? if_true : if_false`.
    Conditional {
        test: Box<Self>,
        if_true: Box<Self>,
        if_false: Box<Self>,
    },
    Binary {
        operator: BinaryOperator,
        left: Box<Self>,
        right: Box<Self>,
    },
    /// `receiver.name()` or `name(receiver)`.
    UnaryCall {
        name: &'static str,
        function: UnaryFunction,
        receiver: Box<Self>,
    },
    /// `receiver.name(operand)` or `name(receiver, operand)`.
    BinaryCall {
        name: &'static str,
        function: BinaryFunction,
        receiver: Box<Self>,
        operand: Box<Self>,
    },
    /// `receiver.matches("pattern")`.
    Matches {
        receiver: Box<Self>,
        pattern: Regex,
    },
    /// `collection.all(variable, body)`, or another [`ComprehensionKind`].
    Comprehension {
        kind: ComprehensionKind,
        collection: Box<Self>,
        body: Box<Self>,
    },
}

#[derive(Debug, Clone, Copy)]
pub enum ClientField {
    Name,
    Names,
    Thumbprint,
    Address,
}

#[derive(Debug, Clone, Copy)]
pub enum BinaryOperator {
    Equal,
    NotEqual,
    /// `<`, `<=`, `>` or `>=`, as a predicate on the ordering of the operands.
    Relational(fn(Ordering) -> bool),
    In,
    Arithmetic(ArithmeticOperator),
}

#[derive(Debug, Clone, Copy)]
pub enum ComprehensionKind {
    All,
    Exists,
    ExistsOne,
    Filter,
    Map,
}
