//! Diagnostics on standard error. They quote text from servers, which must not be able to control the terminal.

use std::io::Write;

const MAX_CHARACTERS: usize = 2000;

/// Truncates `text` to `MAX_CHARACTERS`, and escapes its control characters.
pub fn sanitize_for_terminal(text: &str) -> String {
    crate::types::escape_control_characters(&String::from_iter(text.chars().take(MAX_CHARACTERS)))
}

/// Writes `text` to standard error as one sanitized line.
pub fn print_to_stderr(text: &str) {
    // Write errors are ignored, because a desktop client may close standard error.
    let _ = writeln!(std::io::stderr(), "{}", sanitize_for_terminal(text));
}
