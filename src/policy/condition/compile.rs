//! Compiles CEL source to an [`Expression`], and reports every error that does not depend on a call.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, MapExpr, operators};
use cel::{Env, IdedExpr, ParseErrors};
use regex::{Regex, RegexBuilder};

use super::ast::{BinaryOperator, ClientField, ComprehensionKind, Expression};
use super::functions::{FUNCTIONS, Function};
use super::number::{ArithmeticOperator, Number};
use super::{CompileError, Condition};
use crate::types::{find_similar_names, format_regex_error};

pub const MAX_SOURCE_BYTES: usize = 4096;
pub const MAX_DEPTH: u16 = 32;
const PARSER_STACK_BYTES: usize = 64 << 20;
const MAX_COMPILED_PATTERN_BYTES: usize = 1 << 20;

const VARIABLES: [&str; 3] = ["args", "token", "client"];

const CLIENT_FIELDS: [(&str, ClientField); 4] = [
    ("name", ClientField::Name),
    ("names", ClientField::Names),
    ("thumbprint", ClientField::Thumbprint),
    ("address", ClientField::Address),
];

const COMPREHENSIONS: [(&str, ComprehensionKind); 5] = [
    ("all", ComprehensionKind::All),
    ("exists", ComprehensionKind::Exists),
    ("exists_one", ComprehensionKind::ExistsOne),
    ("filter", ComprehensionKind::Filter),
    ("map", ComprehensionKind::Map),
];

const BINARY_OPERATORS: [(&str, BinaryOperator); 11] = [
    (operators::EQUALS, BinaryOperator::Equal),
    (operators::NOT_EQUALS, BinaryOperator::NotEqual),
    (operators::LESS, BinaryOperator::Relational(Ordering::is_lt)),
    (operators::LESS_EQUALS, BinaryOperator::Relational(Ordering::is_le)),
    (operators::GREATER, BinaryOperator::Relational(Ordering::is_gt)),
    (operators::GREATER_EQUALS, BinaryOperator::Relational(Ordering::is_ge)),
    (operators::IN, BinaryOperator::In),
    (operators::ADD, BinaryOperator::Arithmetic(ArithmeticOperator::Add)),
    (operators::SUBSTRACT, BinaryOperator::Arithmetic(ArithmeticOperator::Subtract)),
    (operators::MULTIPLY, BinaryOperator::Arithmetic(ArithmeticOperator::Multiply)),
    (operators::MODULO, BinaryOperator::Arithmetic(ArithmeticOperator::Remainder)),
];

type CompileResult<T = Expression> = Result<T, CompileError>;

pub fn compile_condition(source: &str) -> CompileResult<Condition> {
    if source.trim().is_empty() {
        return Err(CompileError::Empty);
    }
    if source.len() > MAX_SOURCE_BYTES {
        return Err(CompileError::TooLong { length: source.len() });
    }
    // The generated parser runs on its own thread, because it needs more stack than the calling thread may have.
    std::thread::scope(|scope| {
        let parser_thread = std::thread::Builder::new()
            .stack_size(PARSER_STACK_BYTES)
            .spawn_scoped(scope, || parse_and_compile(source))
            .map_err(CompileError::SpawnFailed)?;
        parser_thread.join().map_err(|_| CompileError::ParserFailed)?
    })
}

fn parse_and_compile(source: &str) -> CompileResult<Condition> {
    // An empty environment has no macros, so the parser returns `has` and the comprehensions as ordinary calls.
    let parser = Env::default().parser().enable_optional_syntax(false).max_recursion_depth(MAX_DEPTH);
    let parsed = parser.parse(source).map_err(convert_parse_errors)?;
    let mut compiler = Compiler::default();
    let root = compiler.compile_expression(&parsed)?;
    Ok(Condition { source: source.to_owned(), root, argument_names: compiler.argument_names.into_iter().collect() })
}

#[derive(Default)]
struct Compiler<'s> {
    /// The variables of the enclosing comprehensions, outermost first.
    loop_variables: Vec<&'s str>,
    /// The top-level arguments that the condition reads by name.
    argument_names: BTreeSet<String>,
    depth: u16,
}

impl<'s> Compiler<'s> {
    fn compile_expression(&mut self, parsed: &'s IdedExpr) -> CompileResult {
        if self.depth == MAX_DEPTH {
            return Err(CompileError::TooDeep);
        }
        self.depth += 1;
        let expression = match &parsed.expr {
            Expr::Literal(value) => compile_literal(value),
            Expr::Ident(name) => self.resolve_variable(name),
            Expr::Select(select) if self.is_client_variable(&select.operand) => resolve_client_field(&select.field),
            Expr::Select(select) => {
                self.compile_member(&select.operand, Expression::String(select.field.clone()), format_path(parsed))
            }
            Expr::List(list) => self.compile_list(&list.elements),
            Expr::Map(map) => self.compile_map(map),
            Expr::Call(call) => self.compile_call(call, parsed),
            _ => Err(CompileError::MessageType),
        };
        self.depth -= 1;
        expression
    }

    fn compile_operand(&mut self, parsed: &'s IdedExpr) -> CompileResult<Box<Expression>> {
        self.compile_expression(parsed).map(Box::new)
    }

    fn compile_pair(&mut self, left: &'s IdedExpr, right: &'s IdedExpr) -> CompileResult<Box<[Expression; 2]>> {
        Ok(Box::new([self.compile_expression(left)?, self.compile_expression(right)?]))
    }

    /// Returns whether `parsed` is the variable `client`, and no loop variable shadows it.
    fn is_client_variable(&self, parsed: &IdedExpr) -> bool {
        matches!(&parsed.expr, Expr::Ident(name) if name == "client") && !self.loop_variables.contains(&"client")
    }

    fn resolve_variable(&self, name: &str) -> CompileResult {
        if let Some(index) = self.loop_variables.iter().rposition(|variable| *variable == name) {
            return Ok(Expression::LoopVariable(index));
        }
        match name {
            "args" => Ok(Expression::Arguments),
            "token" => Ok(Expression::Token),
            "client" => Err(CompileError::ClientWithoutField),
            _ => Err(report_unknown_name("variable", name, &[&VARIABLES, self.loop_variables.as_slice()].concat())),
        }
    }

    /// Adds `key` to `argument_names` if `container` is `args` and `key` is a string literal.
    fn record_argument_name(&mut self, container: &Expression, key: &Expression) {
        if let (Expression::Arguments, Expression::String(name)) = (container, key) {
            self.argument_names.insert(name.clone());
        }
    }

    fn compile_member(&mut self, container: &'s IdedExpr, key: Expression, path: String) -> CompileResult {
        let container = self.compile_operand(container)?;
        self.record_argument_name(&container, &key);
        Ok(Expression::Member { container, key: Box::new(key), path })
    }

    fn compile_list(&mut self, elements: &'s [IdedExpr]) -> CompileResult {
        let elements = elements.iter().map(|element| self.compile_expression(element));
        Ok(Expression::List(elements.collect::<CompileResult<_>>()?))
    }

    fn compile_map(&mut self, map: &'s MapExpr) -> CompileResult {
        let mut entries: Vec<(String, Expression)> = Vec::new();
        for entry in &map.entries {
            let EntryExpr::MapEntry(entry) = &entry.expr else { return Err(CompileError::InvalidMapKey) };
            let key = as_string_literal(&entry.key).ok_or(CompileError::InvalidMapKey)?;
            if entries.iter().any(|(existing_key, _)| existing_key == key) {
                return Err(CompileError::InvalidMapKey);
            }
            entries.push((key.to_owned(), self.compile_expression(&entry.value)?));
        }
        Ok(Expression::Map(entries))
    }

    /// Compiles an operator, a comprehension or a function call. `parsed` is the expression that wraps `call`.
    fn compile_call(&mut self, call: &'s CallExpr, parsed: &IdedExpr) -> CompileResult {
        let name = call.func_name.as_str();
        // The receiver of a method call is its first operand.
        let operands: Vec<_> = call.target.as_deref().into_iter().chain(&call.args).collect();
        if let Some((_, kind)) = find_by_name(&COMPREHENSIONS, name) {
            return self.compile_comprehension(kind, name, &operands);
        }
        if let Some((_, operator)) = find_by_name(&BINARY_OPERATORS, name)
            && let &[left, right] = operands.as_slice()
        {
            let left = self.compile_operand(left)?;
            let right = self.compile_operand(right)?;
            if matches!(operator, BinaryOperator::In) {
                self.record_argument_name(&right, &left);
            }
            return Ok(Expression::Binary { operator, left, right });
        }
        match (name, operands.as_slice()) {
            (operators::LOGICAL_NOT, &[operand]) => Ok(Expression::Not(self.compile_operand(operand)?)),
            (operators::LOGICAL_AND, &[left, right]) => Ok(Expression::And(self.compile_pair(left, right)?)),
            (operators::LOGICAL_OR, &[left, right]) => Ok(Expression::Or(self.compile_pair(left, right)?)),
            (operators::CONDITIONAL, &[test, if_true, if_false]) => Ok(Expression::Conditional {
                test: self.compile_operand(test)?,
                if_true: self.compile_operand(if_true)?,
                if_false: self.compile_operand(if_false)?,
            }),
            (operators::NEGATE, &[operand]) => Ok(Expression::Binary {
                operator: BinaryOperator::Arithmetic(ArithmeticOperator::Subtract),
                left: Box::new(Expression::Number(Number::from_integer(0))),
                right: self.compile_operand(operand)?,
            }),
            (operators::INDEX, &[container, key]) => {
                let key = self.compile_expression(key)?;
                self.compile_member(container, key, format_path(parsed))
            }
            (operators::DIVIDE, _) => Err(CompileError::Division),
            ("has", &[IdedExpr { expr: Expr::Select(select), .. }]) => {
                let map = self.compile_operand(&select.operand)?;
                self.record_argument_name(&map, &Expression::String(select.field.clone()));
                Ok(Expression::Has { map, key: select.field.clone() })
            }
            ("has", _) => Err(CompileError::InvalidHasCall),
            ("matches", &[receiver, pattern]) => Ok(Expression::Matches {
                receiver: self.compile_operand(receiver)?,
                pattern: compile_pattern(pattern)?,
            }),
            ("matches", _) => Err(CompileError::InvalidMatchesCall),
            _ => self.compile_function_call(name, &operands),
        }
    }

    fn compile_comprehension(
        &mut self,
        kind: ComprehensionKind,
        name: &str,
        operands: &[&'s IdedExpr],
    ) -> CompileResult {
        let &[collection, IdedExpr { expr: Expr::Ident(variable), .. }, body] = operands else {
            return Err(CompileError::InvalidComprehension { name: name.to_owned() });
        };
        let collection = self.compile_operand(collection)?;
        self.loop_variables.push(variable);
        let body = self.compile_operand(body)?;
        self.loop_variables.pop();
        Ok(Expression::Comprehension { kind, collection, body })
    }

    fn compile_function_call(&mut self, name: &str, operands: &[&'s IdedExpr]) -> CompileResult {
        let Some((name, function)) = find_by_name(&FUNCTIONS, name) else {
            let mut known_names = FUNCTIONS.map(|(name, _)| name).to_vec();
            known_names.extend(["matches", "has"]);
            known_names.extend(COMPREHENSIONS.map(|(name, _)| name));
            return Err(report_unknown_name("function", name, &known_names));
        };
        match (function, operands) {
            (Function::Unary(function), &[receiver]) => {
                Ok(Expression::UnaryCall { name, function, receiver: self.compile_operand(receiver)? })
            }
            (Function::Binary(function), &[receiver, operand]) => Ok(Expression::BinaryCall {
                name,
                function,
                receiver: self.compile_operand(receiver)?,
                operand: self.compile_operand(operand)?,
            }),
            (Function::Unary(_), _) => Err(CompileError::WrongOperandCount { name, example_operand: "" }),
            (Function::Binary(_), _) => Err(CompileError::WrongOperandCount { name, example_operand: "\"text\"" }),
        }
    }
}

fn find_by_name<T: Copy>(table: &[(&'static str, T)], name: &str) -> Option<(&'static str, T)> {
    table.iter().find(|(entry_name, _)| *entry_name == name).copied()
}

fn resolve_client_field(name: &str) -> CompileResult {
    match find_by_name(&CLIENT_FIELDS, name) {
        Some((_, field)) => Ok(Expression::Client(field)),
        None => Err(report_unknown_name("field of `client`", name, &CLIENT_FIELDS.map(|(name, _)| name))),
    }
}

fn compile_literal(value: &LiteralValue) -> CompileResult {
    Ok(match value {
        LiteralValue::Null => Expression::Null,
        LiteralValue::Boolean(boolean) => Expression::Boolean(**boolean),
        LiteralValue::Int(integer) => Expression::Number(Number::from_integer((**integer).into())),
        LiteralValue::UInt(integer) => Expression::Number(Number::from_integer((**integer).into())),
        LiteralValue::Double(double) => {
            Expression::Number(Number::parse(&format!("{:e}", **double)).ok_or(CompileError::NumberOutOfRange)?)
        }
        LiteralValue::String(string) => Expression::String(string.inner().to_owned()),
        LiteralValue::Bytes(_) => return Err(CompileError::BytesLiteral),
    })
}

fn as_string_literal(parsed: &IdedExpr) -> Option<&str> {
    match &parsed.expr {
        Expr::Literal(LiteralValue::String(string)) => Some(string.inner()),
        _ => None,
    }
}

fn compile_pattern(parsed: &IdedExpr) -> CompileResult<Regex> {
    let pattern = as_string_literal(parsed).ok_or(CompileError::NonLiteralPattern)?;
    RegexBuilder::new(pattern).size_limit(MAX_COMPILED_PATTERN_BYTES).build().map_err(|error| {
        CompileError::InvalidPattern { pattern: pattern.to_owned(), reason: format_regex_error(&error) }
    })
}

/// Formats a member access for error messages, from the source only. Any other expression becomes an ellipsis.
fn format_path(parsed: &IdedExpr) -> String {
    match &parsed.expr {
        Expr::Ident(name) => name.clone(),
        Expr::Literal(LiteralValue::String(string)) => format!("{:?}", string.inner()),
        Expr::Literal(LiteralValue::Int(integer)) => integer.inner().to_string(),
        Expr::Select(select) => format!("{}.{}", format_path(&select.operand), select.field),
        Expr::Call(call) => match (call.func_name.as_str(), call.args.as_slice()) {
            (operators::INDEX, [container, key]) => format!("{}[{}]", format_path(container), format_path(key)),
            _ => "…".into(),
        },
        _ => "…".into(),
    }
}

/// Returns an error that suggests the most similar of `known_names`, or lists them all if none is similar.
fn report_unknown_name(kind: &'static str, name: &str, known_names: &[&str]) -> CompileError {
    match find_similar_names(name, known_names.iter().copied()).first() {
        Some(&suggestion) => CompileError::MisspelledName { kind, name: name.into(), suggestion: suggestion.into() },
        None => {
            let known_names = known_names.iter().map(ToString::to_string).collect();
            CompileError::UnknownName { kind, name: name.into(), known_names }
        }
    }
}

/// Reduces the parser's diagnostics to the first one, on one line.
fn convert_parse_errors(errors: ParseErrors) -> CompileError {
    let Some(first_error) = errors.errors.first() else { return CompileError::ParserFailed };
    let mut reason = first_error.msg.trim_start_matches("Syntax error: ");
    // The text after "expecting" is a long list of the grammar's token names.
    if let Some((summary, _)) = reason.split_once(" expecting") {
        reason = summary;
    }
    CompileError::Syntax { column: first_error.pos.1, reason: reason.replace(char::is_control, " ") }
}
