//! The request headers that a route defines.

use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use super::template::{Template, TemplatePart, TemplateScope, TemplateValues};
use crate::protocol::headers::is_reserved_header;
use crate::types::{Malformed, RequestError};
use crate::upstream::credentials::CredentialSettings;
use crate::upstream::rest_adapter::diagnostic::DiagnosticSink;

/// Headers that control routing or framing, or identify the sender. A route cannot set them, because its values can
/// come from callers.
const RESERVED: &[&str] =
    &["authorization", "content-encoding", "expect", "forwarded", "host", "keep-alive", "te", "trailer", "upgrade"];
const RESERVED_PREFIXES: &[&str] = &["proxy-", "x-forwarded-"];
/// A placeholder in these headers could add a cookie or change how the body is parsed.
const CONSTANT_ONLY: &[&str] = &["content-type", "cookie"];

#[derive(Default)]
pub struct Headers(Vec<(HeaderName, Template)>);

impl Headers {
    pub fn parse(
        raw: &Value,
        credentials: &CredentialSettings,
        scope: &mut TemplateScope<'_>,
        report: &mut DiagnosticSink<'_>,
    ) -> Option<Self> {
        let Some(raw) = raw.as_object() else {
            return report.reject("`headers` is not a mapping", "write it as {X-Tenant: \"{token.tenant}\"}");
        };
        let header = |(name, value): (&String, &Value)| {
            let report = &mut report.at_key(name);
            let name = parse_name(name, credentials, report);
            let value = parse_value(value, scope, report)?;
            let name = name?;
            if CONSTANT_ONLY.contains(&name.as_str()) && value.references().next().is_some() {
                return report.reject(format!("`{name}` cannot hold a placeholder"), "write its value in full");
            }
            Some((name, value))
        };
        // Collects into a `Vec` first, so that every header is validated even after an invalid one.
        let headers: Vec<_> = raw.iter().map(header).collect();
        headers.into_iter().collect::<Option<_>>().map(Self)
    }

    /// Adds the rendered headers to `headers`. A header is omitted if one of its values is absent.
    pub fn render_into(&self, values: &TemplateValues<'_>, headers: &mut HeaderMap) -> Result<(), RequestError> {
        for (name, template) in &self.0 {
            let filled = template.render(values, |text, reference, value| {
                let value = reference.format_scalar(value)?;
                // The backend would trim leading and trailing spaces, and so read a different value than the policy
                // evaluated.
                if value.contains(char::is_control) || value.trim() != value {
                    return Err(reference.refuse("header_value", "text without control characters or outer spaces"));
                }
                text.push_str(&value);
                Ok(())
            })?;
            if let Some(text) = filled {
                let to_refusal =
                    |_| Malformed::Params.to_error(format!("The arguments do not fit in the {name} header."));
                headers.insert(name, HeaderValue::from_bytes(text.as_bytes()).map_err(to_refusal)?);
            }
        }
        Ok(())
    }
}

fn parse_name(raw: &str, credentials: &CredentialSettings, report: &mut DiagnosticSink<'_>) -> Option<HeaderName> {
    let Ok(name) = HeaderName::try_from(raw) else {
        return report.reject(format!("`{raw}` is not a header name"), "use letters, digits and dashes");
    };
    // CGI and WSGI servers read an underscore as a dash.
    let normalize_name = |name: &HeaderName| name.as_str().replace('_', "-");
    let normalized = normalize_name(&name);
    if is_reserved_header(&normalized)
        || RESERVED.contains(&normalized.as_str())
        || RESERVED_PREFIXES.iter().any(|prefix| normalized.starts_with(prefix))
        || credentials.headers.iter().any(|(other, _)| normalize_name(other) == normalized)
    {
        let help = "remove it; credentials belong in `upstream.headers` or `token_exchange`";
        return report.reject(format!("a route cannot set `{raw}`"), help);
    }
    Some(name)
}

fn parse_value(raw: &Value, scope: &mut TemplateScope<'_>, report: &mut DiagnosticSink<'_>) -> Option<Template> {
    match raw {
        Value::String(text) if !text.contains(char::is_control) => Template::parse(text, scope, report),
        Value::Number(_) | Value::Bool(_) => Some(Template(vec![TemplatePart::Literal(raw.to_string())])),
        _ => report.reject("a header value must be a single-line string, a number or a boolean", "put it in quotes"),
    }
}
