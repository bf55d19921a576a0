//! Patterns match as a plain glob does, and a URI that wins a rule stays under it however a server tidies it.
#![no_main]

use std::sync::{Arc, LazyLock};

use callward::policy::{Pattern, Rule, RuleSet, canonicalize_uri, find_resource_rule};
use callward_fuzz::input::lines;
use percent_encoding::percent_decode_str;
use url::Url;

const ORIGINS: [&str; 3] = ["file://", "https://host.test", "notes://host"];

/// At each origin, an open folder with a closed one inside.
static RULES: LazyLock<RuleSet> = LazyLock::new(|| {
    let mut rules = RuleSet::default();
    for name in ORIGINS.iter().flat_map(|origin| [format!("{origin}/a/*"), format!("{origin}/a/b/*")]) {
        rules.add(&name, Arc::new(Rule { name: name.as_str().into(), ..Rule::default() })).unwrap();
    }
    rules
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [pattern, name, tail] = lines(text);
    assert_eq!(Pattern::new(pattern).matches(name), glob(pattern.as_bytes(), name.as_bytes()));
    if let Some(canonical) = canonicalize_uri(tail) {
        assert_eq!(canonicalize_uri(&canonical), Some(canonical));
    }
    for origin in ORIGINS {
        let uri = format!("{origin}/a/{tail}");
        let Some(rule) = find_resource_rule(&RULES, &uri).map(|rule| &*rule.name) else { continue };
        for url in [&uri, &*percent_decode_str(&uri).decode_utf8_lossy()].into_iter().flat_map(Url::parse) {
            let path = percent_decode_str(url.path()).decode_utf8_lossy();
            let parts: Vec<_> = path.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect();
            assert!(parts.first() == Some(&"a") && !parts.contains(&".."), "{uri:?}");
            assert!(rule.ends_with("/b/*") || !matches!(parts[..], [_, "b", _, ..]), "{uri:?}");
        }
    }
});

/// The textbook table: which beginnings of `name` the pattern so far can match.
fn glob(pattern: &[u8], name: &[u8]) -> bool {
    let mut matched: Vec<bool> = (0..=name.len()).map(|length| length == 0).collect();
    for &symbol in pattern {
        let Some(shortest) = matched.iter().position(|is_matched| *is_matched) else { return false };
        let extends = |length: usize| match symbol {
            b'*' => length >= shortest,
            _ => length > 0 && matched[length - 1] && name[length - 1] == symbol,
        };
        matched = (0..=name.len()).map(extends).collect();
    }
    matched[name.len()]
}
