//! The error that a request ends with: a denial by a check, or a failure of a component.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorType {
    Unauthenticated,
    InsufficientScope,
    Forbidden,
    InvalidRequest(Malformed),
    MethodNotFound,
    SessionNotFound,
    ToolNotFound,
    ToolIdTypo,
    SchemaValidationFailed,
    RateLimitExceeded,
    IdempotencyKeyRequired,
    IdempotencyConflict,
    OutcomeUnknown,
    OutputSanitizationFailed,
    OutputValidationFailed,
    ToolExecutionFailed,
    Timeout,
    UpstreamError,
    StoreUnavailable,
    AuditUnavailable,
    Overloaded,
    InternalError,
}

/// Which part of a request is wrong. It decides the HTTP status and the JSON-RPC code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Malformed {
    Path,
    Verb,
    Origin,
    MediaType,
    TooLarge,
    TooSlow,
    Json,
    Message,
    Params,
    Header,
}

impl ErrorType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unauthenticated => "unauthenticated",
            Self::InsufficientScope => "insufficient_scope",
            Self::Forbidden => "forbidden",
            Self::InvalidRequest(_) => "invalid_request",
            Self::MethodNotFound => "method_not_found",
            Self::SessionNotFound => "session_not_found",
            Self::ToolNotFound => "tool_not_found",
            Self::ToolIdTypo => "tool_id_typo",
            Self::SchemaValidationFailed => "schema_validation_failed",
            Self::RateLimitExceeded => "rate_limit_exceeded",
            Self::IdempotencyKeyRequired => "idempotency_key_required",
            Self::IdempotencyConflict => "idempotency_conflict",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::OutputSanitizationFailed => "output_sanitization_failed",
            Self::OutputValidationFailed => "output_validation_failed",
            Self::ToolExecutionFailed => "tool_execution_failed",
            Self::Timeout => "timeout",
            Self::UpstreamError => "upstream_error",
            Self::StoreUnavailable => "store_unavailable",
            Self::AuditUnavailable => "audit_unavailable",
            Self::Overloaded => "overloaded",
            Self::InternalError => "internal_error",
        }
    }

    /// Whether a component failed, as opposed to a check that denied the request.
    pub fn is_failure(self) -> bool {
        matches!(
            self,
            Self::ToolExecutionFailed
                | Self::Timeout
                | Self::UpstreamError
                | Self::StoreUnavailable
                | Self::AuditUnavailable
                | Self::Overloaded
                | Self::InternalError
        )
    }

    pub fn to_error(self, message: impl Into<String>) -> RequestError {
        RequestError(Box::new(RequestErrorInner {
            kind: self,
            message: message.into(),
            reason: None,
            executed: Executed::No,
            details: ErrorDetails::default(),
            upstream_status: None,
        }))
    }
}

impl Malformed {
    pub fn to_error(self, message: impl Into<String>) -> RequestError {
        ErrorType::InvalidRequest(self).to_error(message)
    }
}

/// Whether the tool ran.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Executed {
    #[default]
    No,
    Yes,
    Unknown,
}

impl Executed {
    pub fn name(self) -> &'static str {
        match self {
            Self::No => "no",
            Self::Yes => "yes",
            Self::Unknown => "unknown",
        }
    }
}

/// The checks that `monitor` can record without enforcing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Access,
    Schema,
    RateLimit,
    Output,
}

/// The content is boxed, so that a `Result` on the request path stays small. It is stored in idempotency records, so
/// the serialized names of its fields and variants are fixed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RequestError(Box<RequestErrorInner>);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RequestErrorInner {
    pub kind: ErrorType,
    /// The message for the caller. It quotes no argument or result.
    pub message: String,
    /// The exact cause, for the audit log only. If it is `None`, the log gets `message`.
    pub reason: Option<String>,
    pub executed: Executed,
    pub details: ErrorDetails,
    /// The upstream's HTTP status, for the audit log only.
    #[serde(skip)]
    pub upstream_status: Option<u16>,
}

/// The `details` object of an error response.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ErrorDetails {
    /// The path of the value that is invalid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// The schema keyword that `field` violates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// A description of the values that `rule` accepts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted: Option<String>,
    /// The error code that the tool's spec declares.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub did_you_mean: Vec<String>,
    /// The kinds of the findings.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kinds: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub required_scopes: Vec<String>,
    /// In seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_reason: Option<String>,
    /// The upstream's 400, 404 or 405, which the MCP API relays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream_status: Option<u16>,
}

impl RequestError {
    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        self.reason = Some(reason.into());
        self
    }

    /// Names the argument or key that is invalid.
    pub fn with_field(mut self, field: impl Into<String>) -> Self {
        self.details.field = Some(field.into());
        self
    }

    pub fn with_details(mut self, set_details: impl FnOnce(&mut ErrorDetails)) -> Self {
        set_details(&mut self.details);
        self
    }

    pub fn with_executed(mut self, executed: Executed) -> Self {
        self.executed = executed;
        self
    }

    pub fn with_upstream_status(mut self, upstream_status: u16) -> Self {
        self.upstream_status = Some(upstream_status);
        self
    }

    /// `reason` if there is one, and else `message`.
    pub fn cause(&self) -> &str {
        self.reason.as_deref().unwrap_or(&self.message)
    }
}

impl Deref for RequestError {
    type Target = RequestErrorInner;

    fn deref(&self) -> &RequestErrorInner {
        &self.0
    }
}

impl DerefMut for RequestError {
    fn deref_mut(&mut self) -> &mut RequestErrorInner {
        &mut self.0
    }
}

impl std::fmt::Display for RequestError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.cause())
    }
}

impl std::error::Error for RequestError {}
