//! The runtime values of a condition.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::rc::Rc;

use super::EvalError;
use super::budget::Budget;
use super::number::Number;
use crate::protocol::json::{Node, Type};

/// JSON arrays and objects are references into their document. An item is converted only when the condition reads it.
#[derive(Clone)]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    Number(Number),
    String(Cow<'a, str>),
    List(Rc<[Self]>),
    Map(Rc<[(&'a str, Self)]>),
    JsonArray(Node<'a>),
    JsonObject(Node<'a>),
}

pub type EvalResult<'a> = Result<Value<'a>, EvalError>;

type Items<'a, 'b> = Box<dyn Iterator<Item = EvalResult<'a>> + 'b>;

impl<'a> Value<'a> {
    /// Converts `node`. A scalar costs `budget` in proportion to its length, and a container costs one step.
    pub fn from_json(node: Node<'a>, budget: &Budget) -> EvalResult<'a> {
        let kind = node.kind();
        budget.charge_step(if matches!(kind, Type::Array | Type::Object) { 0 } else { node.raw().len() })?;
        let value = match kind {
            Type::Null => Some(Self::Null),
            Type::Boolean => node.as_bool().map(Self::Boolean),
            Type::Number => node.as_number_literal().and_then(Number::parse).map(Self::Number),
            Type::String => node.as_str().map(Self::String),
            Type::Array => Some(Self::JsonArray(node)),
            Type::Object => Some(Self::JsonObject(node)),
        };
        value.ok_or(EvalError::InvalidJsonValue)
    }

    /// Charges `budget` for one use of this value. A string costs in proportion to its length, as operations on it do.
    pub fn charge_budget(self, budget: &Budget) -> EvalResult<'a> {
        budget.charge_step(if let Self::String(string) = &self { string.len() } else { 0 })?;
        Ok(self)
    }

    pub fn is_list(&self) -> bool {
        matches!(self, Self::List(_) | Self::JsonArray(_))
    }

    pub fn is_map(&self) -> bool {
        matches!(self, Self::Map(_) | Self::JsonObject(_))
    }

    fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean(_) => "a boolean",
            Self::Number(_) => "a number",
            Self::String(_) => "a string",
            Self::List(_) | Self::JsonArray(_) => "a list",
            Self::Map(_) | Self::JsonObject(_) => "a map",
        }
    }

    pub fn report_type_mismatch(&self, expected: &'static str) -> EvalError {
        EvalError::TypeMismatch { expected, found: self.type_name() }
    }

    pub fn as_bool(&self) -> Result<bool, EvalError> {
        match self {
            Self::Boolean(boolean) => Ok(*boolean),
            other => Err(other.report_type_mismatch("a boolean")),
        }
    }

    pub fn as_str(&self) -> Result<&str, EvalError> {
        match self {
            Self::String(string) => Ok(string),
            other => Err(other.report_type_mismatch("a string")),
        }
    }

    pub fn as_number(&self) -> Result<Number, EvalError> {
        match self {
            Self::Number(number) => Ok(*number),
            other => Err(other.report_type_mismatch("a number")),
        }
    }

    pub fn as_integer(&self) -> Result<i128, EvalError> {
        self.as_number()?.as_integer().ok_or(EvalError::NotAnInteger)
    }

    /// Iterates over the items of a list or the keys of a map, and charges `budget` for each one that is yielded.
    pub fn iter_items<'b>(&'b self, budget: &'b Budget) -> Result<Items<'a, 'b>, EvalError> {
        Ok(match self {
            Self::List(items) => Box::new(items.iter().map(|item| item.clone().charge_budget(budget))),
            Self::Map(entries) => {
                Box::new(entries.iter().map(|(key, _)| Self::String((*key).into()).charge_budget(budget)))
            }
            Self::JsonArray(array) => Box::new(array.elements().map(|item| Self::from_json(item, budget))),
            Self::JsonObject(object) => Box::new(object.members().map(|(key, _)| Self::from_json(key, budget))),
            other => return Err(other.report_type_mismatch("a list or a map")),
        })
    }

    pub fn count_items(&self, budget: &Budget) -> Result<usize, EvalError> {
        let mut item_count = 0;
        for item in self.iter_items(budget)? {
            item?;
            item_count += 1;
        }
        Ok(item_count)
    }

    /// Evaluates `self == other`. Except for `null`, operands of different types are an error rather than unequal,
    /// because an upstream may coerce `"7"` to `7`.
    pub fn is_equal_to(&self, other: &Self, budget: &Budget) -> Result<bool, EvalError> {
        match (self, other) {
            (Self::Null, other) | (other, Self::Null) => Ok(matches!(other, Self::Null)),
            (Self::Boolean(left), Self::Boolean(right)) => Ok(left == right),
            _ if self.is_list() && other.is_list() => {
                if self.count_items(budget)? != other.count_items(budget)? {
                    return Ok(false);
                }
                let pairs = self.iter_items(budget)?.zip(other.iter_items(budget)?);
                budget.evaluate_all(pairs.map(|(left, right)| left?.is_equal_to(&right?, budget)))
            }
            _ => Ok(self.try_cmp(other)?.is_eq()),
        }
    }

    /// Orders two numbers or two strings. Any other pair is an error.
    pub fn try_cmp(&self, other: &Self) -> Result<Ordering, EvalError> {
        match (self, other) {
            (Self::Number(left), Self::Number(right)) => left.try_cmp(*right),
            (Self::String(left), Self::String(right)) => Ok(left.cmp(right)),
            _ => Err(EvalError::NotComparable { left: self.type_name(), right: other.type_name() }),
        }
    }
}
