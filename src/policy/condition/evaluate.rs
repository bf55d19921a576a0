//! Evaluates a compiled condition for one call.

use std::rc::Rc;

use super::EvalError;
use super::ast::{BinaryOperator, ClientField, ComprehensionKind, Expression};
use super::budget::Budget;
use super::number::ArithmeticOperator;
use super::value::{EvalResult, Value};
use crate::protocol::json::Node;
use crate::types::Peer;

/// Matching one byte against a regular expression costs as much as comparing this many bytes.
const PATTERN_COST_FACTOR: usize = 16;

/// The current values of the loop variables of the enclosing comprehensions, outermost first.
type Scope<'s, 'a> = &'s [&'s Value<'a>];

pub struct Evaluator<'a> {
    arguments: Option<Node<'a>>,
    token: Node<'a>,
    peer: &'a Peer,
    budget: Budget,
}

impl<'a> Evaluator<'a> {
    pub fn new(arguments: Option<Node<'a>>, token: Node<'a>, peer: &'a Peer) -> Self {
        Self { arguments, token, peer, budget: Budget::default() }
    }

    pub fn evaluate_bool(&self, expression: &'a Expression, scope: Scope<'_, 'a>) -> Result<bool, EvalError> {
        self.evaluate_expression(expression, scope)?.as_bool()
    }

    fn evaluate_expression(&self, expression: &'a Expression, scope: Scope<'_, 'a>) -> EvalResult<'a> {
        let budget = &self.budget;
        let evaluate = |expression| self.evaluate_expression(expression, scope);
        let evaluate_bool = |expression| self.evaluate_bool(expression, scope);
        let value = match expression {
            Expression::Null => Value::Null,
            Expression::Boolean(boolean) => Value::Boolean(*boolean),
            Expression::Number(number) => Value::Number(*number),
            Expression::String(string) => Value::String(string.into()),
            Expression::List(elements) => Value::List(elements.iter().map(evaluate).collect::<Result<_, _>>()?),
            Expression::Map(entries) => {
                let entries = entries.iter().map(|(key, value)| Ok((key.as_str(), evaluate(value)?)));
                Value::Map(entries.collect::<Result<_, EvalError>>()?)
            }
            Expression::Arguments => match self.arguments {
                Some(arguments) => Value::from_json(arguments, budget)?,
                None => Value::Map(Rc::new([])),
            },
            Expression::Token => Value::from_json(self.token, budget)?,
            Expression::Client(field) => self.get_client_field(*field)?,
            Expression::LoopVariable(index) => Value::clone(scope.get(*index).ok_or(EvalError::UnboundLoopVariable)?),
            Expression::Member { container, key, path } => {
                match self.get_member(&evaluate(container)?, &evaluate(key)?) {
                    Ok(Some(member)) => member,
                    Ok(None) => return Err(EvalError::Missing { path: path.clone() }),
                    Err(error) => return Err(error.with_location(path)),
                }
            }
            Expression::Has { map, key } => Value::Boolean(self.get_map_value(&evaluate(map)?, key)?.is_some()),
            Expression::Not(operand) => Value::Boolean(!evaluate_bool(operand)?),
            Expression::And(operands) => Value::Boolean(budget.evaluate_all(operands.iter().map(evaluate_bool))?),
            Expression::Or(operands) => Value::Boolean(budget.evaluate_any(operands.iter().map(evaluate_bool))?),
            Expression::Conditional { test, if_true, if_false } => {
                evaluate(if evaluate_bool(test)? { if_true } else { if_false })?
            }
            Expression::Binary { operator, left, right } => {
                self.apply_operator(*operator, &evaluate(left)?, &evaluate(right)?)?
            }
            Expression::UnaryCall { name, function, receiver } => {
                function(&evaluate(receiver)?, budget).map_err(|error| error.with_location(name))?
            }
            Expression::BinaryCall { name, function, receiver, operand } => {
                function(&evaluate(receiver)?, &evaluate(operand)?, budget)
                    .map_err(|error| error.with_location(name))?
            }
            Expression::Matches { receiver, pattern } => {
                let receiver = evaluate(receiver)?;
                let string = receiver.as_str()?;
                budget.charge_step(string.len().saturating_mul(PATTERN_COST_FACTOR))?;
                Value::Boolean(pattern.is_match(string))
            }
            Expression::Comprehension { kind, collection, body } => {
                self.evaluate_comprehension(*kind, &evaluate(collection)?, body, scope)?
            }
        };
        value.charge_budget(budget)
    }

    fn get_client_field(&self, field: ClientField) -> EvalResult<'a> {
        Ok(match field {
            ClientField::Name => match self.peer.names.first() {
                Some(name) => Value::String(name.into()),
                None => return Err(EvalError::Missing { path: "client.name".into() }),
            },
            ClientField::Names => {
                let names = self.peer.names.iter().map(|name| Value::String(name.into()).charge_budget(&self.budget));
                Value::List(names.collect::<Result<_, _>>()?)
            }
            ClientField::Thumbprint => Value::String(self.peer.thumbprint.as_str().into()),
            // A dual-stack listener reports an IPv4 client as `::ffff:a.b.c.d`.
            ClientField::Address => Value::String(self.peer.address.ip().to_canonical().to_string().into()),
        })
    }

    /// Evaluates `container[key]`, for a list and an index or for a map and a string.
    fn get_member(&self, container: &Value<'a>, key: &Value<'a>) -> Result<Option<Value<'a>>, EvalError> {
        if container.is_list() && matches!(key, Value::Number(_)) {
            return self.get_list_item(container, key.as_integer()?);
        }
        self.get_map_value(container, key.as_str()?)
    }

    fn get_list_item(&self, list: &Value<'a>, index: i128) -> Result<Option<Value<'a>>, EvalError> {
        for (item_index, item) in (0..).zip(list.iter_items(&self.budget)?) {
            let item = item?;
            if item_index == index {
                return Ok(Some(item));
            }
        }
        Ok(None)
    }

    fn get_map_value(&self, map: &Value<'a>, key: &str) -> Result<Option<Value<'a>>, EvalError> {
        match map {
            Value::JsonObject(object) => self.get_object_value(*object, key),
            Value::Map(entries) => Ok(entries.iter().find(|(name, _)| *name == key).map(|(_, value)| value.clone())),
            other => Err(other.report_type_mismatch("a map")),
        }
    }

    fn get_object_value(&self, object: Node<'a>, key: &str) -> Result<Option<Value<'a>>, EvalError> {
        let is_in_arguments = !std::ptr::eq(object.document(), self.token.document());
        let mut matching_value = None;
        for (name, value) in object.members() {
            self.budget.charge_step(name.raw().len())?;
            if name.eq_str(key) {
                matching_value = Some(value);
            } else if is_in_arguments && name.is_case_variant_of(key) {
                // An upstream that matches keys case-insensitively could read a value that the condition did not check.
                return Err(EvalError::CaseVariantKey);
            }
        }
        let Some(value) = matching_value else { return Ok(None) };
        Ok(Some(Value::from_json(value, &self.budget)?))
    }

    fn apply_operator(&self, operator: BinaryOperator, left: &Value<'a>, right: &Value<'a>) -> EvalResult<'a> {
        let budget = &self.budget;
        Ok(match operator {
            BinaryOperator::Equal => Value::Boolean(left.is_equal_to(right, budget)?),
            BinaryOperator::NotEqual => Value::Boolean(!left.is_equal_to(right, budget)?),
            BinaryOperator::Relational(predicate) => Value::Boolean(predicate(left.try_cmp(right)?)),
            BinaryOperator::In if right.is_map() => {
                Value::Boolean(self.get_map_value(right, left.as_str()?)?.is_some())
            }
            BinaryOperator::In => {
                let comparisons = right.iter_items(budget)?.map(|item| left.is_equal_to(&item?, budget));
                Value::Boolean(budget.evaluate_any(comparisons)?)
            }
            BinaryOperator::Arithmetic(ArithmeticOperator::Add) if matches!(left, Value::String(_)) => {
                Value::String([left.as_str()?, right.as_str()?].concat().into())
            }
            BinaryOperator::Arithmetic(ArithmeticOperator::Add) if left.is_list() && right.is_list() => {
                Value::List(left.iter_items(budget)?.chain(right.iter_items(budget)?).collect::<Result<_, _>>()?)
            }
            BinaryOperator::Arithmetic(operator) => {
                Value::Number(left.as_number()?.apply_operator(operator, right.as_number()?)?)
            }
        })
    }

    fn evaluate_comprehension(
        &self,
        kind: ComprehensionKind,
        collection: &Value<'a>,
        body: &'a Expression,
        outer_scope: Scope<'_, 'a>,
    ) -> EvalResult<'a> {
        let budget = &self.budget;
        let items = collection.iter_items(budget)?;
        let evaluate_body = |item: &Value<'a>| self.evaluate_expression(body, &[outer_scope, &[item]].concat());
        let predicate = |item: &Value<'a>| evaluate_body(item)?.as_bool();
        Ok(match kind {
            ComprehensionKind::All => Value::Boolean(budget.evaluate_all(items.map(|item| predicate(&item?)))?),
            ComprehensionKind::Exists => Value::Boolean(budget.evaluate_any(items.map(|item| predicate(&item?)))?),
            ComprehensionKind::ExistsOne => {
                let mut match_count = 0;
                for item in items {
                    match_count += usize::from(predicate(&item?)?);
                }
                Value::Boolean(match_count == 1)
            }
            ComprehensionKind::Filter => {
                let mut matching_items = Vec::new();
                for item in items {
                    let item = item?;
                    if predicate(&item)? {
                        matching_items.push(item);
                    }
                }
                Value::List(matching_items.into())
            }
            ComprehensionKind::Map => Value::List(items.map(|item| evaluate_body(&item?)).collect::<Result<_, _>>()?),
        })
    }
}
