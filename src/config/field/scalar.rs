//! Readers for scalars that have a syntax: booleans, integers, durations, sizes, addresses, URLs and enum variants.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::de::value::StrDeserializer;
use url::Url;

use super::{Field, suggest_names};
use crate::config::yaml::Yaml;
use crate::net::is_loopback;

const MAX_DURATION: Duration = Duration::from_secs(365 * 86_400);
/// Each unit with its size in bytes. Units are case-insensitive.
const SIZE_UNITS: [(&str, usize); 8] = [
    ("", 1),
    ("b", 1),
    ("kib", 1 << 10),
    ("mib", 1 << 20),
    ("gib", 1 << 30),
    ("kb", 1_000),
    ("mb", 1_000_000),
    ("gb", 1_000_000_000),
];

/// A deserialization error that retains the variant names, which serde passes to `unknown_variant`.
#[derive(Debug, thiserror::Error)]
enum VariantError {
    #[error("unknown variant")]
    Unknown { variants: &'static [&'static str] },
    #[error("{0}")]
    Other(String),
}

impl serde::de::Error for VariantError {
    fn custom<T: Display>(message: T) -> Self {
        Self::Other(message.to_string())
    }

    fn unknown_variant(_: &str, variants: &'static [&'static str]) -> Self {
        Self::Unknown { variants }
    }
}

impl Field<'_> {
    /// Parses the value with `parse`. An error quotes the value without expanding variables, which may be secrets.
    fn parse_scalar<T>(self, parse: impl FnOnce(&str) -> Option<T>, expected: &str, example: &str) -> Option<T> {
        let raw = match &self.node.value {
            Yaml::String(raw) => raw.clone(),
            Yaml::Boolean(value) => value.to_string(),
            Yaml::Number(number) if !number.is_f64() => number.to_string(),
            _ => return self.report_type_error(expected, example),
        };
        match parse(self.read_string()?.trim()) {
            Some(value) => Some(value),
            None => self.report_mismatch(expected, &format!("`{raw}`"), example),
        }
    }

    pub(crate) fn read_boolean(self) -> Option<bool> {
        self.parse_scalar(|value| value.parse().ok(), "true or false", "true")
    }

    pub(crate) fn read_integer(self, range: RangeInclusive<usize>) -> Option<usize> {
        let expected = format!("an integer from {} to {}", range.start(), range.end());
        let parse = |value: &str| value.parse().ok().filter(|integer| range.contains(integer));
        self.parse_scalar(parse, &expected, &range.start().to_string())
    }

    pub(crate) fn read_duration(self) -> Option<Duration> {
        let is_in_range = |duration: &Duration| !duration.is_zero() && *duration <= MAX_DURATION;
        let parse = |value: &str| humantime::parse_duration(value).ok().filter(is_in_range);
        self.parse_scalar(parse, "a duration with a unit, above zero and at most 365 days", "30s, 500ms or 10m")
    }

    /// Reads a size from one byte to `max_gib` GiB, and returns it in bytes.
    pub(crate) fn read_size(self, max_gib: usize) -> Option<usize> {
        let expected = format!("an integer number of bytes, KiB or MiB, from 1 byte to {max_gib} GiB");
        let parse = |value: &str| parse_size(value).filter(|bytes| (1..=max_gib << 30).contains(bytes));
        self.parse_scalar(parse, &expected, "65536 or 4MiB")
    }

    pub(crate) fn read_address(self) -> Option<SocketAddr> {
        let parse = |value: &str| value.replacen("localhost:", "127.0.0.1:", 1).parse().ok();
        self.parse_scalar(parse, "an IP address and a port", "127.0.0.1:8443 or \"[::]:8443\"")
    }

    /// Reads a URL that has a host and one of `schemes`. An error omits the value, which may contain a password.
    pub(crate) fn read_url<const N: usize>(self, schemes: [&str; N]) -> Option<Url> {
        let expected = format!("a URL that starts with {}://", schemes.join(":// or "));
        let example = schemes.map(|scheme| format!("{scheme}://host.example.com")).join(" or ");
        if self.as_raw_str().is_none() {
            return self.report_type_error(&expected, &example);
        }
        match Url::parse(self.read_string()?.trim()) {
            Ok(url) if url.has_host() && schemes.contains(&url.scheme()) => Some(url),
            Ok(_) => self.report_mismatch(&expected, "another scheme or no host", &example),
            Err(error) => self.report_mismatch(&expected, &format!("an invalid URL ({error})"), &example),
        }
    }

    /// Reads an HTTP or HTTPS URL. Unless `allow_plaintext` is set, an HTTP URL must have a loopback host.
    pub(crate) fn read_http_url(self, allow_plaintext: bool) -> Option<Url> {
        if self.as_raw_str().is_some_and(|raw| raw.starts_with("unix:")) {
            let message = format!("`{}` does not accept a Unix socket", self.name);
            return self.report_error(message, "write `socket: PATH` and `url: http://localhost/mcp`");
        }
        let url = self.read_url(["https", "http"])?;
        if !url.username().is_empty() || url.password().is_some() {
            let message = format!("`{}` must not contain a user name or a password", self.name);
            return self.report_error(message, "put credentials under `headers`");
        }
        self.check_encryption(url, "http", allow_plaintext)
    }

    /// Rejects `url` if it has `plaintext_scheme` and a host other than loopback, unless `allow_plaintext` is set.
    pub(crate) fn check_encryption(self, url: Url, plaintext_scheme: &str, allow_plaintext: bool) -> Option<Url> {
        if url.scheme() == plaintext_scheme && !allow_plaintext && !is_loopback(&url) {
            return self.report_error(
                format!("`{}`: {plaintext_scheme}:// to a host other than loopback is not encrypted", self.name),
                format!("use {plaintext_scheme}s://, or accept the risk with `unsafe_plaintext: true` in this section"),
            );
        }
        Some(url)
    }

    /// Reads the name of a unit variant of the enum `T`.
    pub(crate) fn read_enum<T: DeserializeOwned>(self) -> Option<T> {
        // A collection is treated as an unknown name, so that its error also lists the variants.
        let name = match self.node.value {
            Yaml::List(_) | Yaml::Map(_) => self.to_json().to_string(),
            _ => self.read_string()?,
        };
        let help = match T::deserialize(StrDeserializer::<VariantError>::new(&name)) {
            Ok(variant) => return Some(variant),
            Err(VariantError::Unknown { variants }) => suggest_names(&name, variants.iter().copied()),
            Err(VariantError::Other(message)) => message,
        };
        self.report_error(format!("`{name}` is not a choice for `{}`", self.name), help)
    }
}

/// Parses an integer with an optional unit. Returns `None` for an unknown unit and on overflow.
fn parse_size(value: &str) -> Option<usize> {
    let digit_count = value.bytes().take_while(u8::is_ascii_digit).count();
    let (digits, unit) = value.split_at(digit_count);
    let (_, unit_bytes) = SIZE_UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))?;
    digits.parse::<usize>().ok()?.checked_mul(*unit_bytes)
}
