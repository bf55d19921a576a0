//! Turns a fuzzer's bytes into what the targets need.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use callward::protocol::json::{Document, quote_string};

/// The number that targets plant and then look for: a resident ID, which no label or column can clear.
pub const PLANTED: &str = "440301199003074511";

/// Check digits are hard to find by chance, so one byte stands for each of these.
const NUMBERS: [&str; 6] = [
    "4111111111111111",
    "6222 0215 9083 0166 137",
    "110105198003130185",
    "13812345678",
    "536-22-8174",
    "DE89370400440532013000",
];

const MAX_EXPANDED_BYTES: usize = 8192;

/// Whether the fuzzer has learnt the number and written it itself, perhaps where it is rightly no finding.
/// Its middle is enough, since an escape such as `\u0004` can lend a text the first digits.
pub fn has_planted(data: &[u8], expanded: &str) -> bool {
    [&*String::from_utf8_lossy(data), expanded].iter().any(|text| text.contains(&PLANTED[4..10]))
}

/// The first `N` lines of `text`; the last one takes the rest.
pub fn lines<const N: usize>(text: &str) -> [&str; N] {
    let mut lines = text.splitn(N, '\n');
    std::array::from_fn(|_| lines.next().unwrap_or_default())
}

/// `data` as text. Bytes that UTF-8 never uses add a valid number, or put a layer of encoding on all before them.
pub fn expand(data: &[u8]) -> String {
    let mut text = Vec::new();
    for &byte in data {
        match byte {
            _ if text.len() > MAX_EXPANDED_BYTES => break,
            0xF5..=0xFA => text.extend(NUMBERS[usize::from(byte - 0xF5)].bytes()),
            0xFB => text = STANDARD.encode(&text).into(),
            0xFC => text = format!("[{}]", quote_string(&String::from_utf8_lossy(&text))).into(),
            0xFD => text = text.iter().flat_map(|byte| format!("%{byte:02X}").into_bytes()).collect(),
            _ => text.push(byte),
        }
    }
    String::from_utf8_lossy(&text).into_owned()
}

/// `text` as a document if it is JSON, else as one JSON string.
pub fn document(text: &str) -> Document {
    Document::parse(text.to_owned()).or_else(|_| Document::parse(quote_string(text))).expect("a quoted string is JSON")
}
