//! The errors of compiling and of evaluating a condition.

use super::budget::MAX_STEPS;
use super::compile::{MAX_DEPTH, MAX_SOURCE_BYTES};

/// Why a condition does not compile. Each message is one line that states the error and how to correct it.
#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    #[error("the condition is empty; write an expression, or remove `when`")]
    Empty,
    #[error("the condition has {length} bytes, above the limit of {MAX_SOURCE_BYTES}; move long lists into a claim")]
    TooLong { length: usize },
    #[error("the condition nests deeper than {MAX_DEPTH} levels; simplify it")]
    TooDeep,
    #[error("cannot start the parser thread: {0}")]
    SpawnFailed(std::io::Error),
    /// The parser panicked, or failed without a diagnostic.
    #[error("the condition is not valid CEL")]
    ParserFailed,
    #[error("not valid CEL at column {column}: {reason}; write it like `args.id == token.sub`")]
    Syntax { column: isize, reason: String },
    #[error("`{name}` is not a known {kind}; did you mean `{suggestion}`?")]
    MisspelledName { kind: &'static str, name: String, suggestion: String },
    #[error("`{name}` is not a known {kind}; use one of: {}", known_names.join(", "))]
    UnknownName { kind: &'static str, name: String, known_names: Vec<String> },
    #[error("`client` can only be read by field, as in `client.name`")]
    ClientWithoutField,
    #[error("message types are not supported; write a map as {{\"key\": value}}")]
    MessageType,
    #[error("bytes literals are not supported, because JSON has no such type; remove the `b` before the quotes")]
    BytesLiteral,
    #[error("`/` is not supported, because it rounds; multiply the other side instead")]
    Division,
    #[error("a number literal is outside the range of a double; use a smaller number")]
    NumberOutOfRange,
    #[error("the keys of a map must be unique string literals")]
    InvalidMapKey,
    #[error("`has` takes one field, as in `has(args.note)`")]
    InvalidHasCall,
    #[error("`matches` takes one pattern, as in `args.id.matches(\"^[a-z]+$\")`")]
    InvalidMatchesCall,
    #[error("`{name}` takes a variable name and an expression, as in `args.items.{name}(item, item > 0)`")]
    InvalidComprehension { name: String },
    #[error("`{name}` has the wrong number of operands; write `value.{name}({example_operand})`")]
    WrongOperandCount { name: &'static str, example_operand: &'static str },
    #[error("the pattern of `matches` must be one string literal")]
    NonLiteralPattern,
    #[error("the pattern {pattern:?} is not a valid regular expression: {reason}")]
    InvalidPattern { pattern: String, reason: String },
}

/// Why an evaluation has no result. The message goes into the audit log, so it contains only parts of the condition's
/// source and type names, never the value of an argument or a claim.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EvalError {
    #[error("`{path}` is missing")]
    Missing { path: String },
    /// An error in the member access or the function that `location` names.
    #[error("`{location}`: {cause}")]
    Located { location: String, cause: Box<Self> },
    #[error("expected {expected}, found {found}")]
    TypeMismatch { expected: &'static str, found: &'static str },
    #[error("cannot compare {left} with {right}")]
    NotComparable { left: &'static str, right: &'static str },
    #[error("expected an integer of at most 64 bits")]
    NotAnInteger,
    #[error("the string is not a number")]
    NotANumber,
    #[error("the separator is empty")]
    EmptySeparator,
    #[error("ambiguous comparison: the exact decimal and double-precision results may differ")]
    AmbiguousComparison,
    #[error("arithmetic has no exact result: a number has too many digits, or a divisor is zero")]
    InexactArithmetic,
    #[error("an argument has a key that differs from the requested key only by case")]
    CaseVariantKey,
    #[error("the input is too large: the evaluation exceeds the limit of {MAX_STEPS} steps")]
    BudgetExceeded,
    /// Unreachable, because the JSON reader validates every value.
    #[error("a JSON value cannot be converted")]
    InvalidJsonValue,
    /// Unreachable, because the compiler resolves every variable.
    #[error("a loop variable is not bound")]
    UnboundLoopVariable,
}

impl EvalError {
    /// Prefixes the error with `location`, which is a member path or a function name.
    pub(super) fn with_location(self, location: &str) -> Self {
        Self::Located { location: location.to_owned(), cause: Box::new(self) }
    }
}
