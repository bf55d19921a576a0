//! The detectors that are regular expressions: the opt-in detectors and the configured `patterns`.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use regex::bytes::Regex;

use super::{canonicalize, ends_word, starts_word};
use crate::scan::{Detector, InvalidSetting};

const EMAIL: &str = r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}@(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}";
const HK_ID: &str = r"[A-Z]{1,2} ?[0-9]{6} ?(?:\([0-9A]\)|[0-9A])";
const TW_ID: &str = r"[A-Z][1289][0-9]{8}";
const CN_PASSPORT: &str = r"[EG][0-9]{8}|E[A-HJ-NP-Z][0-9]{7}|[DSP]E[0-9]{7}";
/// This is separate from `CREDENTIAL`. In one expression, each credential match could restart a long JWT search.
const JWT: &str = r"eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]*(?:\.[\w-]+\.[\w-]+)?";
const CREDENTIAL: &str = concat!(
    r"-{5}BEGIN [A-Z0-9 ]{0,20}PRIVATE\sKEY[A-Z ]{0,6}-{5}(?:[A-Za-z0-9+/=\s:,\\]|-[A-Za-z0-9])*",
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}",                  // AWS
    r"|LTAI[A-Za-z0-9]{12,20}|AKID[A-Za-z0-9]{32}", // Alibaba Cloud, Tencent Cloud
    r"|AIza[\w-]{35}|ya29\.[\w-]{20,}",             // Google
    r"|gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{22,}|glpat-[\w-]{20,}",
    r"|xox[abeprs]-[A-Za-z0-9-]{10,}",        // Slack
    r"|[sr]k_(?:live|test)_[A-Za-z0-9]{16,}", // Stripe
    r"|sk-(?:(?:proj|ant|svcacct|admin)-[\w-]{20,}|[A-Za-z0-9]{20,})",
    r"|npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{50,}|hf_[A-Za-z0-9]{34,}|SG\.[\w-]{22}\.[\w-]{43}",
);

/// A regular expression and the kind under which its matches are reported.
#[derive(Clone, Debug)]
pub struct Pattern {
    pub kind: Cow<'static, str>,
    /// The built-in detector, or `None` for a configured pattern.
    pub detector: Option<Detector>,
    regex: Arc<Regex>,
}

impl Pattern {
    /// Compiles the configured pattern `source`, whose findings have the kind `name`.
    pub fn from_source(name: &str, source: &str) -> Result<Self, InvalidSetting> {
        let name = name.to_owned();
        if name.is_empty() {
            return Err(InvalidSetting::UnnamedPattern);
        }
        let regex = match Regex::new(source) {
            Ok(regex) => regex,
            Err(error) => {
                return Err(InvalidSetting::PatternSyntax { name, reason: crate::types::format_regex_error(&error) });
            }
        };
        if regex.is_match(b"") {
            return Err(InvalidSetting::PatternMatchesEmpty { name });
        }
        Ok(Self { kind: name.into(), detector: None, regex: Arc::new(regex) })
    }

    /// Returns the patterns of `detector`, each compiled once, or `None` if one does not compile.
    pub fn built_in(detector: Detector) -> Option<Vec<Self>> {
        static REGEXES: [(Detector, LazyLock<Option<Arc<Regex>>>); 6] = [
            (Detector::Email, LazyLock::new(|| compile_ascii_regex(EMAIL).map(Arc::new))),
            (Detector::HkId, LazyLock::new(|| compile_ascii_regex(HK_ID).map(Arc::new))),
            (Detector::TwId, LazyLock::new(|| compile_ascii_regex(TW_ID).map(Arc::new))),
            (Detector::CnPassport, LazyLock::new(|| compile_ascii_regex(CN_PASSPORT).map(Arc::new))),
            (Detector::Credential, LazyLock::new(|| compile_ascii_regex(JWT).map(Arc::new))),
            (Detector::Credential, LazyLock::new(|| compile_ascii_regex(CREDENTIAL).map(Arc::new))),
        ];
        let pattern = |regex| Self { kind: detector.name().into(), detector: Some(detector), regex };
        REGEXES
            .iter()
            .filter(|(owner, _)| *owner == detector)
            .map(|(_, regex)| Option::clone(regex).map(pattern))
            .collect()
    }

    /// Returns the source text of the regular expression.
    pub fn source(&self) -> &str {
        self.regex.as_str()
    }

    pub fn may_be_in(&self, text: &[u8]) -> bool {
        self.regex.is_match(text)
    }

    pub fn find_matches(&self, text: &[u8], inside_words: bool) -> impl Iterator<Item = Range<usize>> {
        let is_hit = move |found: &regex::bytes::Match<'_>| {
            let is_word = inside_words || starts_word(text, found.start()) && ends_word(text, found.end());
            let value = found.as_bytes();
            match self.detector {
                Some(Detector::HkId) => is_word && is_hk_id(&canonicalize(value)),
                Some(Detector::TwId) => is_word && is_tw_id(value),
                Some(Detector::CnPassport) => is_word,
                Some(Detector::Email) => !is_file_name(value),
                Some(_) => inside_words || starts_word(text, found.start()),
                // A pattern such as `\S{20}` also matches its own mask.
                None => !value.iter().all(|byte| *byte == b'*' || byte.is_ascii_whitespace()),
            }
        };
        self.regex.find_iter(text).filter(is_hit).map(|found| found.range())
    }
}

/// Compiles a built-in `source` in ASCII mode, which keeps it small and fast. `(?u:…)` enables Unicode locally.
pub fn compile_ascii_regex(source: &str) -> Option<Regex> {
    Regex::new(&format!("(?-u){source}")).ok()
}

/// Returns whether `address` is a file name such as `logo@2x.png`.
fn is_file_name(address: &[u8]) -> bool {
    [".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".js", ".css"]
        .iter()
        .any(|end| address.ends_with(end.as_bytes()))
}

fn is_hk_id(id: &[u8]) -> bool {
    // A missing first letter counts as 36.
    let missing = if id.len() == 8 { 36 * 9 } else { 0 };
    let digit_value = id.iter().rev().filter_map(|character| char::from(*character).to_digit(36));
    (missing + digit_value.zip(1..).map(|(digit_value, weight)| digit_value * weight).sum::<u32>()).is_multiple_of(11)
}

fn is_tw_id(id: &[u8]) -> bool {
    let [letter, digits @ ..] = id else { return false };
    let Some((_, region)) = b"ABCDEFGHJKLMNPQRSTUVXYWZIO".iter().zip(10u32..).find(|(known, _)| *known == letter)
    else {
        return false;
    };
    let weighted =
        digits.iter().zip([8, 7, 6, 5, 4, 3, 2, 1, 1]).map(|(digit, weight)| u32::from(digit & 0x0F) * weight);
    (region / 10 + region % 10 * 9 + weighted.sum::<u32>()).is_multiple_of(10)
}
