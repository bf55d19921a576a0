//! Hides the body of a PEM private key that is logged one line at a time.

use super::HIDDEN;

/// A run of base64 characters of this length is taken for a line of the key, whatever else is on the line.
const MIN_BODY_RUN_BYTES: usize = 32;
/// The same for a run that is the whole line.
const MIN_BODY_LINE_BYTES: usize = 16;
/// After this many consecutive lines without key material, the header is taken for a mere mention.
const MAX_LINES_WITHOUT_BODY: usize = 64;

/// Tracks whether a stream of lines is inside a private key. No line is dropped: only base64 is replaced.
#[derive(Default)]
pub struct PemBodyFilter {
    /// The number of further lines that are searched for key material.
    remaining_lines: usize,
    /// Whether the previous line was a full line of the key, so that this one may be its short last line.
    follows_body_line: bool,
}

impl PemBodyFilter {
    /// Returns `line` with any key material replaced. It must be called for each line of the stream, in order.
    pub fn filter_line(&mut self, line: &str) -> String {
        let mut filtered = line.to_owned();
        if self.remaining_lines > 0 {
            self.remaining_lines -= 1;
            let (body, rest) = line.split_at(line.find("-----END").unwrap_or(line.len()));
            filtered = self.hide_body(body) + rest;
        }
        match line.rsplit_once("-----BEGIN") {
            Some((_, header)) if header.contains("PRIVATE KEY") && !header.contains("-----END") => {
                *self = Self { remaining_lines: MAX_LINES_WITHOUT_BODY, follows_body_line: false };
            }
            _ if line.contains("-----END") => *self = Self::default(),
            _ => {}
        }
        filtered
    }

    fn hide_body(&mut self, line: &str) -> String {
        let is_base64 = |character: char| character.is_ascii_alphanumeric() || matches!(character, '+' | '/' | '=');
        let (mut filtered, mut is_body_line) = (String::new(), false);
        for piece in line.split_inclusive(|character| !is_base64(character)) {
            let run = piece.trim_end_matches(|character| !is_base64(character));
            let is_full_line =
                run.len() >= MIN_BODY_RUN_BYTES || run.len() >= MIN_BODY_LINE_BYTES && run.len() == line.trim().len();
            let is_ordinary_word = run.bytes().skip(1).all(|byte| byte.is_ascii_lowercase());
            if is_full_line || self.follows_body_line && !is_ordinary_word {
                filtered.push_str(HIDDEN);
                filtered.push_str(piece.split_at(run.len()).1);
            } else {
                filtered.push_str(piece);
            }
            is_body_line |= is_full_line;
        }
        if is_body_line {
            self.remaining_lines = MAX_LINES_WITHOUT_BODY;
        }
        self.follows_body_line = is_body_line;
        filtered
    }
}
