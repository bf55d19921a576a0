//! A JSON value with placeholders in its strings: a route's `body` or `result`.

use std::convert::Infallible;

use serde_json::Value;

use super::template::{Reference, Template, TemplateScope, TemplateValues};
use crate::protocol::json::quote_string;
use crate::upstream::rest_adapter::diagnostic::DiagnosticSink;

pub enum JsonTemplate {
    Constant(String),
    /// A string that consists of one placeholder. The value keeps its type and its raw JSON.
    Value(Reference),
    Text(Template),
    /// An object or array. Each entry has a prefix: its key and a colon, or an empty string in an array.
    Container {
        brackets: (char, char),
        entries: Vec<(String, JsonTemplate)>,
    },
}

impl JsonTemplate {
    pub fn parse(raw: &Value, scope: &mut TemplateScope<'_>, report: &mut DiagnosticSink<'_>) -> Option<Self> {
        let (brackets, entries): (_, Vec<_>) = match raw {
            Value::String(text) => {
                let template = Template::parse(text, scope, report)?;
                return Some(template.sole_reference().cloned().map_or(Self::Text(template), Self::Value));
            }
            Value::Array(items) => {
                let item = |(index, item)| Some((String::new(), Self::parse(item, scope, &mut report.at_key(index))?));
                (('[', ']'), items.iter().enumerate().map(item).collect())
            }
            Value::Object(members) => {
                let member =
                    |(key, value): (&String, _)| Self::parse_member(key, value, scope, &mut report.at_key(key));
                (('{', '}'), members.iter().map(member).collect())
            }
            constant => return Some(Self::Constant(constant.to_string())),
        };
        Some(Self::Container { brackets, entries: entries.into_iter().collect::<Option<_>>()? })
    }

    fn parse_member(
        key: &str,
        value: &Value,
        scope: &mut TemplateScope<'_>,
        report: &mut DiagnosticSink<'_>,
    ) -> Option<(String, Self)> {
        // YAML reads an unquoted {args.x} as a mapping with one key and no value.
        let is_placeholder = key == "now" || ["args.", "token.", "body."].iter().any(|start| key.starts_with(start));
        if is_placeholder && value.is_null() {
            return report.reject("a placeholder is not in quotes", format!("write \"{{{key}}}\""));
        }
        if key.contains('{') {
            return report.reject("a key cannot hold a placeholder", "write the key in full");
        }
        Some((quote_string(key) + ":", Self::parse(value, scope, report)?))
    }

    /// Returns the rendered JSON, or `None` if the whole template is an absent value.
    pub fn render(&self, values: &TemplateValues<'_>) -> Option<String> {
        let mut json = String::with_capacity(256);
        self.write(values, &mut json)?;
        Some(json)
    }

    fn write(&self, values: &TemplateValues<'_>, json: &mut String) -> Option<()> {
        match self {
            Self::Constant(constant) => json.push_str(constant),
            Self::Value(reference) => json.push_str(values.get(reference)?.raw_json()),
            Self::Text(template) => {
                let Ok(text) = template.render::<Infallible>(values, |text, _, value| {
                    text.push_str(&value.to_text());
                    Ok(())
                });
                json.push_str(&quote_string(&text?));
            }
            Self::Container { brackets: (open, close), entries } => {
                json.push(*open);
                let first = json.len();
                for (key, value) in entries {
                    let start = json.len();
                    json.extend([if start == first { "" } else { "," }, key]);
                    if value.write(values, json).is_none() {
                        json.truncate(start);
                    }
                }
                json.push(*close);
            }
        }
        Some(())
    }
}
