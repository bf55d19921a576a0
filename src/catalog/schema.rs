//! A compiled JSON Schema.

use jsonschema::{PatternOptions, ValidationError, Validator};
use serde_json::Value;

use super::coerce::coerce_value;
use super::instance::{ErrorLimitGuard, IndexedJson, Instance};
use super::schema_compat::translate_python_patterns;
use super::schema_index::{KeyCheck, SchemaIndex};
use super::violation::{ANY_VALID_VALUE, build_violation_error, explain_error, summarize_error, truncate_message};
use crate::protocol::json::{Edits, Node};
use crate::types::RequestError;

/// Bounds the work of a pattern with look-around, which cannot run in linear time.
const MAX_BACKTRACKING_STEPS: usize = 100_000;

/// A failed `anyOf` or `oneOf` collects every error of every branch. Under a recursive schema, the count doubles with
/// each nesting level of the value.
const MAX_ERRORS: usize = 2000;
/// The smallest limit at which a single error is still reported in full.
const MIN_ERROR_LIMIT: usize = 2;
/// The path of one error can be as long as the value, so a large value has a lower error limit.
const MAX_TOTAL_PATH_BYTES: usize = 32 << 20;

/// The origin of a schema.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SchemaOrigin {
    /// An upstream. `format` is not asserted, because SDKs declare formats that they do not enforce.
    Upstream,
    /// The operator, in a policy or a tool spec. `format` is asserted.
    Operator,
}

/// Why a schema does not compile. The message includes the location of the error in the schema.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct SchemaError {
    message: String,
}

impl SchemaError {
    fn from_build_error(error: &ValidationError<'_>) -> Self {
        let message = match error.instance_path().as_str() {
            "" => truncate_message(&error.to_string()),
            path => truncate_message(&format!("at {path}: {error}")),
        };
        Self { message }
    }
}

pub struct Schema {
    validator: Validator<IndexedJson>,
    index: SchemaIndex,
}

impl Schema {
    /// Compiles `schema`. A `$ref` to another document is an error, and is never fetched.
    pub fn compile(schema: &Value, author: SchemaOrigin) -> Result<Self, SchemaError> {
        if author == SchemaOrigin::Upstream {
            let mut translated = schema.clone();
            // A long repetition of a Unicode class can exceed the size limit of the regex engine. The original
            // patterns are used then.
            if translate_python_patterns(&mut translated)
                && let Ok(compiled) = Self::compile_verbatim(&translated, author)
            {
                return Ok(compiled);
            }
        }
        Self::compile_verbatim(schema, author)
    }

    fn compile_verbatim(schema: &Value, author: SchemaOrigin) -> Result<Self, SchemaError> {
        let validator = jsonschema::options_for::<IndexedJson>()
            .offline()
            .should_validate_formats(author == SchemaOrigin::Operator)
            .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKING_STEPS))
            .build(schema)
            .map_err(|error| SchemaError::from_build_error(&error))?;
        Ok(Self { validator, index: SchemaIndex::from_schema(schema) })
    }

    pub fn validate(&self, value: Node<'_>) -> Result<(), RequestError> {
        if self.validator.is_valid(Instance(value)) {
            return Ok(());
        }
        // `value` is invalid. The second pass only finds the error to report, so it may stop early.
        let max_errors = (MAX_TOTAL_PATH_BYTES / value.raw().len().max(1)).clamp(MIN_ERROR_LIMIT, MAX_ERRORS);
        let error_limit = ErrorLimitGuard::new(max_errors);
        Err(match self.validator.validate(Instance(value)) {
            Err(error) if error_limit.is_limit_reached() => summarize_error(&error),
            Err(error) => explain_error(&error),
            Ok(()) => build_violation_error("", "schema", ANY_VALID_VALUE),
        })
    }

    /// Checks `value` for keys that the schema does not declare, or that differ from a declared key only by case.
    pub fn check_keys(&self, value: Node<'_>) -> KeyCheck {
        self.index.check_keys(value)
    }

    /// Adds the lossless type coercions for `value` to `edits`.
    pub fn coerce_types(&self, value: Node<'_>, edits: &mut Edits) {
        coerce_value(&self.index.root(), value, edits);
    }
}
