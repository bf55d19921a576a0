//! The functions that a condition can call.

use super::EvalError;
use super::budget::Budget;
use super::number::Number;
use super::value::{EvalResult, Value};

pub type UnaryFunction = for<'a> fn(&Value<'a>, &Budget) -> EvalResult<'a>;
pub type BinaryFunction = for<'a> fn(&Value<'a>, &Value<'a>, &Budget) -> EvalResult<'a>;

/// The receiver counts as an operand: `receiver.name(operand)` and `name(receiver, operand)` are the same binary call.
#[derive(Clone, Copy)]
pub enum Function {
    Unary(UnaryFunction),
    Binary(BinaryFunction),
}

pub const FUNCTIONS: [(&str, Function); 9] = [
    ("size", Function::Unary(get_size)),
    ("int", Function::Unary(convert_to_int)),
    ("double", Function::Unary(convert_to_double)),
    ("string", Function::Unary(convert_to_string)),
    ("lowerAscii", Function::Unary(convert_to_lowercase)),
    ("contains", Function::Binary(contains_substring)),
    ("startsWith", Function::Binary(has_prefix)),
    ("endsWith", Function::Binary(has_suffix)),
    ("split", Function::Binary(split_string)),
];

/// Returns the number of characters in a string, of items in a list, or of keys in a map.
fn get_size<'a>(value: &Value<'a>, budget: &Budget) -> EvalResult<'a> {
    let size = match value {
        Value::String(string) => string.chars().count(),
        other => other.count_items(budget)?,
    };
    Ok(Value::Number(Number::from_integer(size as i128)))
}

/// A fractional `value` is an error, because truncation would let 100.9 pass a limit of 100.
fn convert_to_int<'a>(value: &Value<'a>, budget: &Budget) -> EvalResult<'a> {
    let integer = convert_to_double(value, budget)?.as_integer()?;
    Ok(Value::Number(Number::from_integer(integer)))
}

fn convert_to_double<'a>(value: &Value<'a>, _: &Budget) -> EvalResult<'a> {
    Ok(Value::Number(match value {
        Value::String(string) => Number::parse(string).ok_or(EvalError::NotANumber)?,
        other => other.as_number()?,
    }))
}

fn convert_to_string<'a>(value: &Value<'a>, _: &Budget) -> EvalResult<'a> {
    Ok(Value::String(match value {
        Value::String(string) => string.clone(),
        Value::Boolean(boolean) => boolean.to_string().into(),
        other => other.as_integer()?.to_string().into(),
    }))
}

fn convert_to_lowercase<'a>(string: &Value<'a>, _: &Budget) -> EvalResult<'a> {
    Ok(Value::String(string.as_str()?.to_ascii_lowercase().into()))
}

fn contains_substring<'a>(string: &Value<'a>, substring: &Value<'a>, _: &Budget) -> EvalResult<'a> {
    Ok(Value::Boolean(string.as_str()?.contains(substring.as_str()?)))
}

fn has_prefix<'a>(string: &Value<'a>, prefix: &Value<'a>, _: &Budget) -> EvalResult<'a> {
    Ok(Value::Boolean(string.as_str()?.starts_with(prefix.as_str()?)))
}

fn has_suffix<'a>(string: &Value<'a>, suffix: &Value<'a>, _: &Budget) -> EvalResult<'a> {
    Ok(Value::Boolean(string.as_str()?.ends_with(suffix.as_str()?)))
}

fn split_string<'a>(string: &Value<'a>, separator: &Value<'a>, budget: &Budget) -> EvalResult<'a> {
    let separator = separator.as_str()?;
    if separator.is_empty() {
        return Err(EvalError::EmptySeparator);
    }
    let substrings = string.as_str()?.split(separator);
    let items = substrings.map(|substring| Value::String(substring.to_owned().into()).charge_budget(budget));
    Ok(Value::List(items.collect::<Result<_, _>>()?))
}
