//! Refusals for schema violations. They name the field and the rule, but never contain the value.

use jsonschema::ValidationError;
use jsonschema::error::{TypeKind, ValidationErrorKind as ErrorKind};

use crate::types::{ErrorType, RequestError};

const MAX_MESSAGE_CHARACTERS: usize = 300;

/// Describes the accepted values if nothing more specific is known.
pub(super) const ANY_VALID_VALUE: &str = "a value that matches the schema";

/// Returns the refusal for a `field` that violates `rule`. An empty `field` is the root value, and `accepted` describes
/// the valid values.
pub fn build_violation_error(field: &str, rule: &str, accepted: &str) -> RequestError {
    let field = truncate_message(field);
    let accepted = truncate_message(accepted);
    let subject = if field.is_empty() { "The value".to_owned() } else { format!("The field `{field}`") };
    ErrorType::SchemaValidationFailed
        .to_error(format!("{subject} violates the rule `{rule}`. Accepted: {accepted}."))
        .with_field(field)
        .with_details(|details| {
            details.rule = Some(rule.to_owned());
            details.accepted = Some(accepted.to_owned());
        })
}

/// Truncates `message` to [`MAX_MESSAGE_CHARACTERS`], and also removes any words and digit groups at the end of the
/// remainder. Log masking would not detect a number that was truncated in the middle.
pub(super) fn truncate_message(message: &str) -> String {
    if message.chars().nth(MAX_MESSAGE_CHARACTERS).is_none() {
        return message.to_owned();
    }
    let prefix: String = message.chars().take(MAX_MESSAGE_CHARACTERS).collect();
    format!("{}…", prefix.trim_end_matches(|character: char| character.is_alphanumeric() || " -_.".contains(character)))
}

/// Returns a refusal with only the field and the keyword of `error`, for a validation that stopped at its error limit.
pub(super) fn summarize_error(error: &ValidationError<'_>) -> RequestError {
    build_violation_error(&get_path_segments(error).join("."), error.kind().keyword(), ANY_VALID_VALUE)
}

/// Returns a refusal that names the most specific field of `error` and describes the values that the field accepts.
pub(super) fn explain_error(error: &ValidationError<'_>) -> RequestError {
    let mut path = get_path_segments(error);
    let mut accepted = describe_accepted_values(error.kind());
    match error.kind() {
        ErrorKind::AnyOf { context } | ErrorKind::OneOfNotValid { context } => {
            let branch_errors = context.iter().filter_map(|errors| errors.first());
            // An optional field is `anyOf: [its schema, null]`. If only one branch has the right type, its error is
            // the relevant one.
            let is_type_mismatch = |branch_error: &ValidationError<'_>| {
                matches!(branch_error.kind(), ErrorKind::Type { .. })
                    && branch_error.instance_path() == error.instance_path()
            };
            let relevant_errors: Vec<_> = branch_errors.clone().filter(|error| !is_type_mismatch(error)).collect();
            if let [relevant_error] = relevant_errors.as_slice() {
                return explain_error(relevant_error);
            }
            let alternatives: Vec<_> = branch_errors.map(|error| describe_accepted_values(error.kind())).collect();
            accepted = alternatives.join(", or ");
        }
        ErrorKind::Required { property } => {
            if let Some(name) = property.as_str() {
                path.push(name.to_owned());
            }
        }
        ErrorKind::AdditionalProperties { unexpected } | ErrorKind::UnevaluatedProperties { unexpected } => {
            if let Some(name) = unexpected.first() {
                path.push(name.clone());
            }
        }
        _ => {}
    }
    build_violation_error(&path.join("."), error.kind().keyword(), &accepted)
}

/// Splits the JSON Pointer of the invalid value into unescaped keys and indices.
fn get_path_segments(error: &ValidationError<'_>) -> Vec<String> {
    let segments = error.instance_path().as_str().split('/').skip(1);
    segments.map(|segment| segment.replace("~1", "/").replace("~0", "~")).collect()
}

fn describe_accepted_values(kind: &ErrorKind) -> String {
    match kind {
        ErrorKind::Type { kind: TypeKind::Single(kind) } => format!("a value of type {kind}"),
        ErrorKind::Type { kind: TypeKind::Multiple(kinds) } => {
            format!("a value of type {}", kinds.iter().map(|kind| kind.to_string()).collect::<Vec<_>>().join(" or "))
        }
        ErrorKind::Required { property } => format!("an object that has {property}"),
        ErrorKind::AdditionalProperties { .. } | ErrorKind::UnevaluatedProperties { .. } => {
            "declared fields only".into()
        }
        ErrorKind::Constant { expected_value } => format!("exactly {expected_value}"),
        ErrorKind::Enum { options } => format!("one of {options}"),
        ErrorKind::Format { format } => format!("a string in the format {format}"),
        ErrorKind::Pattern { pattern } => format!("a string that matches {pattern}"),
        ErrorKind::BacktrackLimitExceeded { .. } => "a string that its pattern can check within the step limit".into(),
        ErrorKind::Minimum { limit } => format!("at least {limit}"),
        ErrorKind::Maximum { limit } => format!("at most {limit}"),
        ErrorKind::ExclusiveMinimum { limit } => format!("more than {limit}"),
        ErrorKind::ExclusiveMaximum { limit } => format!("less than {limit}"),
        ErrorKind::MultipleOf { multiple_of } => format!("a multiple of {multiple_of}"),
        ErrorKind::MinLength { limit } => format!("at least {limit} characters"),
        ErrorKind::MaxLength { limit } => format!("at most {limit} characters"),
        ErrorKind::MinItems { limit } => format!("at least {limit} items"),
        ErrorKind::MaxItems { limit } => format!("at most {limit} items"),
        ErrorKind::MinProperties { limit } => format!("at least {limit} fields"),
        ErrorKind::MaxProperties { limit } => format!("at most {limit} fields"),
        ErrorKind::UniqueItems => "unique items".into(),
        ErrorKind::FalseSchema => "no value at this path".into(),
        _ => ANY_VALID_VALUE.into(),
    }
}
