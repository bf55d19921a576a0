//! Redacts the parts of an error that quote a caller's field name or a server's schema, before the caller gets it.

use super::redacted::Redactor;
use crate::types::RequestError;

const SCHEMA_PLACEHOLDER: &str = "what the tool's schema says";

pub fn redact_error_details(error: &mut RequestError, redactor: Redactor<'_>) {
    if let Some(field) = error.details.field.take() {
        let redacted = redactor.redact_text(&field).into_string();
        error.message = error.message.replacen(&format!("`{field}`"), &format!("`{redacted}`"), 1);
        error.details.field = Some(redacted);
    }
    // `accepted` is replaced and not masked, since the digest of a mask would let a caller test guesses.
    if let Some(accepted) = error.details.accepted.take_if(|accepted| redactor.is_sensitive(accepted)) {
        error.message = error.message.replace(&accepted, SCHEMA_PLACEHOLDER);
        error.details.accepted = Some(SCHEMA_PLACEHOLDER.to_owned());
    }
}
