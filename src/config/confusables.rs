//! Detects Unicode characters that are confusable with YAML punctuation. Web pages, word processors and Chinese input
//! methods insert them.

/// Each character, its description, and its ASCII replacement.
const CONFUSABLES: [(char, &str, &str); 6] = [
    ('\u{A0}', "a no-break space", "a plain space"),
    ('\u{3000}', "a full-width space", "plain spaces"),
    ('：', "a full-width colon", "`: `"),
    ('，', "a full-width comma", "`, `"),
    ('“', "a curly quote", "`\"`"),
    ('‘', "a curly quote", "`'`"),
];

/// Returns the help text for a confusable character in `text`, if it contains one.
pub fn suggest_replacement(text: &str) -> Option<String> {
    let (_, description, replacement) = CONFUSABLES.iter().find(|(character, ..)| text.contains(*character))?;
    Some(format!("write {replacement} in place of {description}"))
}

/// Returns the help text for a confusable character that may have caused a syntax error at `error_line` of `source`.
///
/// The parser may report the line after the cause, so the last two non-blank lines are searched, without comments.
pub fn suggest_replacement_near(source: &str, error_line: usize) -> Option<String> {
    let mut code_lines = Vec::new();
    for (index, line) in source.lines().enumerate().take(error_line) {
        let code = line.split_once('#').map_or(line, |(code, _comment)| code);
        if !code.trim().is_empty() {
            code_lines.push((index + 1, code));
        }
    }
    for (line_number, code) in code_lines.into_iter().rev().take(2) {
        if let Some(help) = suggest_replacement(code) {
            return Some(format!("on line {line_number}, {help}"));
        }
    }
    None
}
