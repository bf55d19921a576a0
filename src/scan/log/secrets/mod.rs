//! Finds passwords, tokens and keys in text by the name or the syntax that precedes them.

mod columns;
mod value;

use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::scan::Detector;
use crate::scan::detectors::patterns::{Pattern, compile_ascii_regex};
use crate::scan::detectors::{slice_from, slice_range, slice_to};
use columns::ColumnMatcher;
use value::{ValueSyntax, find_value};

/// Names of secrets that count anywhere in a key.
const LONG_NAMES: &str = concat!(
    r"pass[_ -]?(?:word|wd|phrase|code)|pwd|secret|token|credential|authorization|cookie|signature|mnemonic|cvv|cvc",
    r"|(?:api|access|private|signing|encryption|master|app|client|auth|session|licen[cs]e|ssh|account)[_ -]?key",
    r"|(?:security|verification|verify|auth|sms|recovery|backup|access|mfa|2fa|pin)[_ -]?code",
    r"|session[_ -]?id|seed[_ -]?phrase|connection[_ -]?string|security[_ -]?answer|kouling",
    r"|(?u:密码|密碼|口令|密钥|密鑰|秘钥|金鑰|私钥|私鑰|令牌|權杖|验证码|驗證碼|安全码|安全碼|助记词|助記詞)",
);
/// Names of secrets that count only as whole words: `pin`, but not `shipping`.
const SHORT_NAMES: [&str; 12] =
    ["Pin", "Otp", "Totp", "Pass", "Pw", "Auth", "Jwt", "Bearer", "Csc", "Cvn", "Mima", "Sig"];
/// Names of secrets that may contain spaces.
const PHRASE_NAMES: &str = concat!(
    r"^(?i:pass|pwd|mnemonic|seed|connection|security.?answer|(?:secret|authorization|credentials?)$)",
    r"|^(?u:密码|密碼|口令|助记词|助記詞)",
);
/// Names that a numeric code follows without a separator, as in `cvv 123`.
const CODE_NAMES: &str = r"(?i:cvv|cvc|csc|cvn|pin|otp|code|pass|pwd)|(?u:码|碼|口令)";
/// The maximum length of the rest of a key after a long name, as `_confirmation` in `password_confirmation`.
const MAX_SUFFIX_BYTES: usize = 24;

/// Syntax that introduces a secret without a name from the lists. The value starts where the match ends.
const INTRODUCERS: [(&str, ValueSyntax); 5] = [
    (r"(?i:cookie): *", ValueSyntax::Line),
    (r"(?i:identified\s+(?:with\s+\S{1,40}\s+)?(?:by|as)\s+(?:password\s+)?)", ValueSyntax::Word),
    (r#"(?:^|\s)(?:-u|--user|--proxy-user)[ =]*["']?[\w.@-]+:"#, ValueSyntax::Word),
    (r"\b(?:mysql[a-z]{0,6}|mariadb)\b[^\r\n]*? -p", ValueSyntax::Word),
    (r"\b(?:sshpass|(?:docker|podman|oc|az) login)\b[^\r\n]*? -p *", ValueSyntax::Word),
];
/// The password of a URL. It may contain `/` and `@` unescaped, so it runs to the last `@`.
const URL_PASSWORD: &str = r#"(?i:(https?))?://[^\s/:]*:([^\s"]+|[^\s/]+)@"#;
/// Secrets that are the first capture group: a bearer token, and the user of a URL that has no password.
const CAPTURED_SECRETS: [&str; 2] = [r"(?i:bearer) +([\w.~+/=-]{6,})", r"://([^\s/:@]+)@"];

/// Returns whether `key` names a secret. If the expressions did not compile, every key does.
pub fn is_secret_name(key: &str) -> bool {
    SecretMatcher::get().is_none_or(|matcher| matcher.any_name.is_match(key.as_bytes()))
}

/// The compiled expressions for what logs hide besides numbers.
#[derive(Clone)]
pub struct SecretMatcher {
    /// The detectors that logs apply although a policy has to opt in to them.
    pub patterns: Vec<Pattern>,
    any_name: Regex,
    long_name: Regex,
    /// Includes the character before the name, if there is one.
    short_name: Regex,
    phrase_name: Regex,
    code_name: Regex,
    separators: Separators,
    introducers: Vec<(Regex, ValueSyntax)>,
    columns: ColumnMatcher,
    url_password: Regex,
    captured_secrets: Vec<Regex>,
    /// Matches any text in which the other expressions find a secret, so that clean text costs one search.
    prefilter: Regex,
}

/// What can stand between a name and its value. Each expression is anchored at the end of the name.
#[derive(Clone)]
struct Separators {
    /// `password: x`, `"password" => x`, `<password>x`
    assignment: Regex,
    /// `name="password" value="x"`
    value_attribute: Regex,
    /// `PASSWORD 'x'`, `setPassword("x")`, `("password", "x")`. The match includes the opening quote.
    quoted_operand: Regex,
    /// `the password is x`
    copula: Regex,
    /// `cvv 123`. The match includes the first digit.
    numeric_code: Regex,
}

impl SecretMatcher {
    /// Returns this thread's matcher, or `None` if an expression did not compile or the thread is exiting.
    pub fn get() -> Option<Rc<Self>> {
        static MATCHER: LazyLock<Option<SecretMatcher>> = LazyLock::new(SecretMatcher::new);
        // A `Regex` takes a lock for its search cache on every thread but the first that uses it. A clone has its own cache.
        thread_local!(static THREAD_MATCHER: Option<Rc<SecretMatcher>> = MATCHER.clone().map(Rc::new));
        THREAD_MATCHER.try_with(Option::clone).ok()?
    }

    fn new() -> Option<Self> {
        let short = SHORT_NAMES.join("|");
        let short_name = format!("(?:(?:^|[^A-Za-z])(?i:{short})|[a-z](?:{short}|{}))", short.to_uppercase());
        let long_name = format!("(?i:{LONG_NAMES})");
        let any_name = format!("{long_name}|{short_name}(?:[^a-z]|$)");
        let mut patterns = Vec::new();
        for detector in [Detector::HkId, Detector::TwId, Detector::CnPassport, Detector::Credential] {
            patterns.extend(Pattern::built_in(detector)?);
        }
        let mut sources = vec![&any_name, URL_PASSWORD];
        sources.extend(CAPTURED_SECRETS);
        sources.extend(patterns.iter().map(Pattern::source));
        let mut introducers = Vec::new();
        for (source, syntax) in INTRODUCERS {
            sources.push(source);
            introducers.push((compile_ascii_regex(source)?, syntax));
        }
        Some(Self {
            prefilter: compile_ascii_regex(&sources.join("|"))?,
            any_name: compile_ascii_regex(&any_name)?,
            long_name: compile_ascii_regex(&long_name)?,
            short_name: compile_ascii_regex(&format!("{short_name}[0-9]?"))?,
            phrase_name: compile_ascii_regex(PHRASE_NAMES)?,
            code_name: compile_ascii_regex(CODE_NAMES)?,
            separators: Separators {
                assignment: compile_ascii_regex(
                    r#"^["'`]?(?:\]|\*\*)?[ \t]*(?:=>|:=|==|[:=>]|(?u:：|是|为|為))(?:\*\* )?[ \t]*"#,
                )?,
                value_attribute: compile_ascii_regex(r#"^["']?[\s,;]*["']?(?i:[a-z]{0,9}value)["']?[ \t]*[:=][ \t]*"#)?,
                quoted_operand: compile_ascii_regex(r#"^(?:\s+(?i:for \S+ *= *|to +)?[EN]?|\(|["'][ \t]*,\s*)["']"#)?,
                copula: compile_ascii_regex(r"^ +(?i:is|was):? +")?,
                numeric_code: compile_ascii_regex(r"^(?: +(?i:code|number|no\.?|is|was))*[ \t#:(-]*[0-9]")?,
            },
            columns: ColumnMatcher::new(compile_ascii_regex(&any_name)?)?,
            url_password: compile_ascii_regex(URL_PASSWORD)?,
            captured_secrets: CAPTURED_SECRETS.into_iter().map(compile_ascii_regex).collect::<Option<_>>()?,
            introducers,
            patterns,
        })
    }

    /// Returns false if neither [`SecretMatcher::find_named_values`] nor a pattern finds anything in `text`.
    pub fn may_match(&self, text: &[u8]) -> bool {
        self.prefilter.is_match(text)
    }

    /// Returns the spans of the secrets in `text` that follow a name or a known syntax. They may overlap.
    pub fn find_named_values(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut spans = Vec::new();
        if !self.may_match(text) {
            return spans;
        }
        collect_spans(&self.long_name, text, &mut spans, |name| {
            let suffix = slice_from(text, name.end).iter().take(MAX_SUFFIX_BYTES).take_while(|byte| is_key_byte(byte));
            // In `cvv123` the digits are the value, not a part of the key.
            self.find_value_after(text, name.start..name.end + suffix.count())
                .or_else(|| self.find_numeric_code(text, name))
        });
        collect_spans(&self.short_name, text, &mut spans, |name| {
            let has_prefix = text.get(name.start).is_some_and(|byte| !byte.is_ascii_alphabetic());
            self.find_value_after(text, name.start + usize::from(has_prefix)..name.end)
        });
        for (introducer, syntax) in &self.introducers {
            collect_spans(introducer, text, &mut spans, |matched| find_value(text, matched.end, *syntax));
        }
        spans.extend(self.columns.find_rows(text));
        for captures in self.url_password.captures_iter(text) {
            if let Some(password) = captures.get(2)
                && !(captures.get(1).is_some() && is_port_and_path(password.as_bytes()))
            {
                spans.push(password.range());
            }
        }
        for regex in &self.captured_secrets {
            spans.extend(regex.captures_iter(text).filter_map(|captures| Some(captures.get(1)?.range())));
        }
        spans
    }

    /// Returns the span of the value that follows the secret's name at `name_span`, if a separator introduces one.
    fn find_value_after(&self, text: &[u8], name_span: Range<usize>) -> Option<Range<usize>> {
        let (name, rest) = (slice_range(text, name_span.clone()), slice_from(text, name_span.end));
        let find_end = |separator: &Regex| Some(name_span.end + separator.find(rest)?.end());
        if let Some(start) = find_end(&self.separators.value_attribute) {
            return find_value(text, start, ValueSyntax::Phrase);
        }
        if let Some(start) = find_end(&self.separators.assignment) {
            let syntax = match rest {
                [b'>', ..] => ValueSyntax::ElementText,
                [b'"' | b'\'', ..] => ValueSyntax::Literal,
                _ if self.phrase_name.is_match(name) || is_first_key_of_line(text, name_span.clone()) => {
                    ValueSyntax::Phrase
                }
                _ => ValueSyntax::Word,
            };
            return find_value(text, start, syntax);
        }
        if let Some(end) = find_end(&self.separators.quoted_operand) {
            return find_value(text, end - 1, ValueSyntax::Word);
        }
        if let Some(code) = self.find_numeric_code(text, name_span.clone()) {
            return Some(code);
        }
        let copula_end = find_end(&self.separators.copula);
        if let Some(start) = copula_end
            && name.get(..4).is_some_and(|prefix| prefix.eq_ignore_ascii_case(b"pass"))
        {
            return find_value(text, start, ValueSyntax::Phrase);
        }
        let space_count = rest.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
        if space_count == 0 {
            return None;
        }
        let value = find_value(text, copula_end.unwrap_or(name_span.end + space_count), ValueSyntax::Word)?;
        let is_option = text.get(find_key_start(text, name_span.start)) == Some(&b'-');
        (is_option || looks_generated(slice_range(text, value.clone()))).then_some(value)
    }

    fn find_numeric_code(&self, text: &[u8], name_span: Range<usize>) -> Option<Range<usize>> {
        if !self.code_name.is_match(slice_range(text, name_span.clone())) {
            return None;
        }
        let separator = self.separators.numeric_code.find(slice_from(text, name_span.end))?;
        let code = find_value(text, name_span.end + separator.end() - 1, ValueSyntax::Digits)?;
        (code.len() >= 3).then_some(code)
    }
}

/// Adds to `spans` the value that `find_span` returns for each match of `regex`, and resumes after that value.
fn collect_spans(
    regex: &Regex,
    text: &[u8],
    spans: &mut Vec<Range<usize>>,
    find_span: impl Fn(Range<usize>) -> Option<Range<usize>>,
) {
    let mut offset = 0;
    while let Some(matched) = regex.find_at(text, offset) {
        offset = matched.end();
        if let Some(span) = find_span(matched.range()) {
            // The value may itself end in a name, as in `token: password: x`.
            offset = offset.max(span.end.saturating_sub(2 * MAX_SUFFIX_BYTES));
            spans.push(span);
        }
    }
}

fn is_key_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

/// Returns the offset at which the key that contains `offset` starts. The search is bounded.
fn find_key_start(text: &[u8], offset: usize) -> usize {
    let earlier = slice_to(text, offset).iter().rev().take(4 * MAX_SUFFIX_BYTES);
    offset - earlier.take_while(|byte| is_key_byte(byte) || **byte == b'.').count()
}

/// Returns whether the key around `name_span` opens its line, as in a header or a configuration file.
fn is_first_key_of_line(text: &[u8], name_span: Range<usize>) -> bool {
    // Diagnostics start with keys such as `secret_file`, whose value is a location and not a secret.
    let name = slice_range(text, name_span.clone());
    if ["file", "path", "url", "endpoint"].iter().any(|suffix| name.ends_with(suffix.as_bytes())) {
        return false;
    }
    let earlier = slice_to(text, find_key_start(text, name_span.start));
    matches!(earlier.iter().rev().find(|byte| !matches!(byte, b' ' | b'\t' | b'-')), None | Some(b'\n' | b'\r'))
}

/// Returns whether `word` mixes letters and digits as a password does, and is neither a path nor a URL.
fn looks_generated(word: &[u8]) -> bool {
    word.len() >= 6
        && word.iter().any(u8::is_ascii_digit)
        && word.iter().any(u8::is_ascii_alphabetic)
        && !matches!(word, [b'/' | b'.' | b'(' | b'`' | b'#', ..])
        && !word.starts_with(b"http")
}

/// Returns whether `text`, which follows the colon in an HTTP URL, is a port and a path with no further URL in it.
fn is_port_and_path(text: &[u8]) -> bool {
    let digit_count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (1..=5).contains(&digit_count)
        && text.get(digit_count) == Some(&b'/')
        && memchr::memmem::find(text, b"://").is_none()
}
