//! A request's record as the members of an audit line.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::Record;
use super::redacted::Redacted;
use crate::audit::fields::Fields;
use crate::policy::TargetKind;
use crate::scan::Finding;
use crate::scan::mask_and_truncate;
use crate::types::{Caller, ErrorType, Executed};

/// The names that a request used, which the record and the trace share.
pub(super) struct RedactedNames<'a> {
    pub method: Redacted<'a>,
    pub target: Option<(TargetKind, Redacted<'a>)>,
}

impl Fields<'_> {
    fn add_redacted(&mut self, key: &str, text: &Redacted<'_>) {
        self.add_trusted(key, text.as_str());
    }
}

impl Record {
    pub(super) fn redact_names(&self) -> RedactedNames<'_> {
        let redactor = self.redactor();
        let method = match &self.method {
            Cow::Borrowed(known) => Redacted::from_static(known),
            Cow::Owned(unknown) => redactor.redact_text(unknown),
        };
        RedactedNames { method, target: self.target.as_ref().map(|(kind, name)| (*kind, redactor.redact_name(name))) }
    }

    /// The fields that identify the caller and the request.
    pub(super) fn build_request_fields(&self, names: &RedactedNames<'_>) -> Fields<'_> {
        let mut fields = Fields::new(&self.recorder.masker);
        fields.add_trusted("request_id", self.id.as_str());
        fields.add_trusted("server", self.server.as_deref().unwrap_or_default());
        fields.add_redacted("method", &names.method);
        if let Some((kind, name)) = &names.target {
            fields.add_redacted(kind.name(), name);
        }
        fields.append_members(self.get_caller_fields().map_or(&[], |(_, members)| members));
        fields.append_members(self.get_peer_fields().unwrap_or_default());
        fields.add_trusted("rule", self.rule.as_deref().unwrap_or_default());
        fields.add_json("arguments", &self.arguments);
        if let Some(key) = &self.idempotency_key {
            fields.add_redacted("idempotency_key", key);
        }
        fields
    }

    pub(super) fn build_line(&self, names: &RedactedNames<'_>, duration: Duration) -> Fields<'_> {
        let redactor = self.redactor();
        let mut fields = self.build_request_fields(names);
        fields.add_trusted("decision", self.decision.name());
        fields.add_trusted("error_type", self.error_type.map_or("", ErrorType::name));
        if let Some(code) = &self.error_code {
            fields.add_redacted("error_code", &redactor.redact_text(code));
        }
        if !self.reason.is_empty() {
            fields.add_redacted("reason", &redactor.redact_text(&self.reason));
        }
        fields.add_masked_list("would_block", self.would_block.iter().map(|error| error.kind.name()));
        fields.add_trusted("executed", self.executed.map_or("", Executed::name));
        if !self.findings.is_empty() {
            let masked = |finding: &Finding| Finding {
                kind: finding.kind.clone(),
                path: redactor.redact_text(&finding.path).into_string(),
            };
            let findings: Vec<_> = self.findings.iter().map(masked).collect();
            fields.add_json("findings", serde_json::json!(findings).to_string().as_bytes());
        }
        if let Some(status) = self.upstream_status {
            fields.add_number("upstream_status", status);
        }
        let micros = duration.as_micros() as u64;
        fields.add_number("duration_ms", micros / 1000);
        fields.append_members(&[b'.', b'0' + (micros / 100 % 10) as u8, b'0' + (micros / 10 % 10) as u8]);
        fields
    }

    pub(super) fn get_caller_fields(&self) -> Option<&(Arc<str>, Vec<u8>)> {
        let Caller { claims, audit_fields: recorded, .. } = self.caller.as_deref()?;
        Some(recorded.get_or_init(|| {
            let user = mask_and_truncate(&self.recorder.masker, &claims.user);
            let mut fields = Fields::new(&self.recorder.masker);
            fields.add_trusted("user", &user);
            fields.add_trusted("issuer", &claims.issuer);
            fields.add_masked_list("scopes", &claims.scopes);
            fields.add_masked("token_id", claims.token_id.as_deref().unwrap_or_default());
            (user.into(), fields.as_bytes().to_vec())
        }))
    }

    fn get_peer_fields(&self) -> Option<&[u8]> {
        let peer = self.peer.as_deref()?;
        Some(peer.audit_fields.get_or_init(|| {
            let mut fields = Fields::new(&self.recorder.masker);
            fields.add_masked("client", peer.names.first().map_or("", String::as_str));
            fields.add_trusted("address", &peer.address.to_string());
            fields.as_bytes().to_vec()
        }))
    }
}
