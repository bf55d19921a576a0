//! Removes credentials from a message: those that the upstream was sent, and callward's own secrets and keys.

use super::parse_message;
use crate::own_secrets::Candidate;
use crate::pipeline::RequestContext;
use crate::protocol::json::{Document, Edits, Node, quote_string};
use crate::types::RequestError;

pub const CREDENTIAL_REMOVED: &str = "[credential removed]";

/// A shorter alphanumeric run is too common to identify a credential.
const MIN_UNIQUE_RUN_BYTES: usize = 12;

/// A message with no credential in it. Only [`redact_credentials`] constructs one.
pub struct RedactedMessage(Document);

impl RedactedMessage {
    pub fn document(&self) -> &Document {
        &self.0
    }

    pub fn into_document(self) -> Document {
        self.0
    }
}

pub fn redact_credentials(
    context: &mut RequestContext,
    message: Document,
    credentials: &[String],
) -> Result<RedactedMessage, RequestError> {
    let own_secrets = context.server.services.own_secrets.index();
    let mut candidates = own_secrets.find_candidates(message.bytes());
    for credential in credentials {
        let candidate = Candidate::new(credential);
        if candidate.may_be_in(message.bytes()) {
            candidates.push(candidate);
        }
    }
    let mut edits = Edits::default();
    if !candidates.is_empty() {
        redact_node(message.root(), &candidates, &mut edits);
    }
    if edits.is_empty() {
        return Ok(RedactedMessage(message));
    }
    context.record.set_masked();
    context.record.add_reason("the upstream sent a credential, which was removed");
    parse_message(context, edits.apply(message.bytes())).map(RedactedMessage)
}

fn redact_node(node: Node<'_>, candidates: &[Candidate<'_>], edits: &mut Edits) {
    for (key, value) in node.members() {
        redact_node(key, candidates, edits);
        redact_node(value, candidates, edits);
    }
    for element in node.elements() {
        redact_node(element, candidates, edits);
    }
    let Some(original) = node.as_str_or_number() else { return };
    let mut redacted = original.to_string();
    for Candidate { secret, longest_run } in candidates {
        redacted = redacted.replace(secret, CREDENTIAL_REMOVED);
        redacted = redacted.replace(&secret.replace('/', "\\/"), CREDENTIAL_REMOVED);
        // The run remains if the credential was encoded in another way, such as percent-encoding.
        if longest_run.len() >= MIN_UNIQUE_RUN_BYTES {
            redacted = redacted.replace(longest_run, CREDENTIAL_REMOVED);
        }
    }
    if redacted != original {
        edits.replace(node, quote_string(&redacted));
    }
}
