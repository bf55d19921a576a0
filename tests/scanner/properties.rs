//! Seeded random tests. Check digits are computed here, independently of the scanner.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::logs::{create_masker, log_arguments};
use super::*;

fn parse_digits(text: &str) -> impl DoubleEndedIterator<Item = u32> {
    text.chars().filter_map(|character| character.to_digit(36))
}

pub fn build_card(body: String) -> String {
    let sum: u32 = parse_digits(&body)
        .rev()
        .zip([2, 1].into_iter().cycle())
        .map(|(digit, by)| digit * by / 10 + digit * by % 10)
        .sum();
    format!("{body}{}", (10 - sum % 10) % 10)
}

fn build_resident_id(body: String) -> String {
    let sum: u32 = parse_digits(&body)
        .zip([7, 9, 10, 5, 8, 4, 2, 1, 6, 3, 7, 9, 10, 5, 8, 4, 2])
        .map(|(digit, by)| digit * by)
        .sum();
    format!("{body}{}", char::from(b"10X98765432"[sum as usize % 11]))
}

fn build_british_iban(account: String) -> String {
    let rest = parse_digits(&format!("{account}GB00"))
        .fold(0, |rest, value| (rest * if value > 9 { 100 } else { 10 } + value) % 97);
    format!("GB{:02}{account}", 98 - rest)
}

/// A valid number, its printed groups, and how many characters its mask shows at the start.
#[derive(Clone, Debug)]
struct Number {
    kind: &'static str,
    value: String,
    groups: &'static [usize],
    shown: usize,
}

fn arbitrary_number() -> impl Strategy<Value = Number> {
    let of = |kind, groups: &'static [usize], shown| move |value| Number { kind, value, groups, shown };
    prop_oneof![
        "(4[0-9]|5[1-5]|62)[0-9]{13}".prop_map(build_card).prop_map(of("payment_card", &[4; 4], 6)),
        "62[0-9]{16}".prop_map(build_card).prop_map(of("payment_card", &[4, 4, 4, 4, 3], 6)),
        "3[47][0-9]{12}".prop_map(build_card).prop_map(of("payment_card", &[4, 6, 5], 6)),
        "[1-6][1-3][0-9]{4}19[0-9]{2}0[1-9]1[0-9]{4}".prop_map(build_resident_id).prop_map(of(
            "cn_resident_id",
            &[6, 8, 4],
            3
        )),
        "1[38][0-9]{9}".prop_map(of("cn_mobile", &[3, 4, 4], 3)),
        "[1-5][0-9]{2}[1-9][0-9][1-9][0-9]{3}".prop_map(of("us_ssn", &[3, 2, 4], 0)),
        "[A-Z]{4}[0-9]{14}".prop_map(build_british_iban).prop_map(of("iban", &[4, 4, 4, 4, 4, 2], 4)),
    ]
}

impl Number {
    fn masked(&self) -> String {
        let hidden = self.shown..self.value.len() - 4;
        self.value.char_indices().map(|(at, character)| if hidden.contains(&at) { '*' } else { character }).collect()
    }

    /// `value`, which is this number or its mask, as it is printed. Stars are always plain.
    fn format_number(&self, value: &str, separator: &str, alphabet: usize) -> String {
        let spell = |character: char| match (character, alphabet) {
            ('*', _) | (_, 0 | 1) => character.to_string(),
            (_, 2) => char::from_u32(character as u32 + 0xFEE0).unwrap().to_string(),
            (_, 3) => format!("\\u{:04x}", character as u32),
            (_, 4) => format!("\\x{:02x}", character as u32),
            (_, 5) => format!("%{:02X}", character as u32),
            _ => format!("&#{};", character as u32),
        };
        let mut characters = value.chars().map(spell);
        let groups: Vec<String> = self.groups.iter().map(|size| characters.by_ref().take(*size).collect()).collect();
        groups.join(if self.kind == "us_ssn" { "-" } else { separator })
    }
}

fn embed_in_layout(layout_index: usize, text: &str) -> String {
    match layout_index {
        0 => text.to_owned(),
        1 => format!("查询结果{text}已核对"),
        2 => format!("first line\n{text}\tlast"),
        3 => format!("n,x,m\r\n1,{text},2\r\n"),
        4 => format!("| n | x |\n|---|---|\n| 1 | {text} |"),
        5 => format!("[{{'n': 1, 'x': '{text}'}}]"),
        _ => format!("https://example.com/?x={text}&n=1"),
    }
}

fn wrap_in_layer(text: String, layer: &usize) -> String {
    match layer {
        0 => format!(r#"{{"n": 1.50, "x": [{}]}}"#, quote_string(&text)),
        1 => format!(r#"{{{}: 9007199254740993}}"#, quote_string(&text)),
        _ => base64(format!("the text: {text}")),
    }
}

/// Generates concatenations of tokens that are significant to some part of the scanner.
fn arbitrary_noise() -> impl Strategy<Value = String> {
    let fixed = "4111|1111|138|5678|+86|536-22-8174|536228174|DE89|X|n|u0031| |-|.|,|\n|\t|\\|\"|/|%|%31|&#49;|：|１|\u{A0}|\u{200B}|\0|号|order|ssn|pwd=|[|]|{|}|), (|<td>|<tr>|MTM4MTIzNDU2Nzg=|=";
    let piece = prop_oneof![6 => select(fixed.split('|').map(str::to_owned).collect::<Vec<_>>()), 1 => arbitrary_number().prop_map(|number| number.value)];
    prop::collection::vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_valid_number_is_masked_in_any_encoding_and_layout_and_nothing_else_changes(
        number in arbitrary_number(),
        separator in select(&["", "", " ", "-", ".", "\u{A0}", "\u{2013}"][..]),
        alphabet in 0..7usize,
        layout_index in 0..7usize,
        layers in prop::collection::vec(0..3usize, 0..3),
        padding in 0..70usize,
    ) {
        let document = |value: &str| {
            let text = layers.iter().fold(embed_in_layout(layout_index, &number.format_number(value, separator, alphabet)), wrap_in_layer);
            format!("[{}{}]", " ".repeat(padding), quote_string(&text))
        };
        let scanned = scan(&document(&number.value));
        prop_assert_eq!(scanned.kinds(), [number.kind], "{}", document(&number.value));
        prop_assert_eq!(scanned.masked.unwrap(), document(&number.masked()));
    }

    #[test]
    fn masked_noise_is_valid_json_with_no_finding(key in arbitrary_noise(), value in arbitrary_noise()) {
        let json = format!("{{{}: {}}}", quote_string(&key), quote_string(&value));
        let scanned = scan(&json);
        if let Some(masked) = scanned.masked {
            prop_assert!(scan(&masked).report.is_clean());
            prop_assert_eq!(masked == json, scanned.report.is_clean());
        }
    }

    /// With a pattern set, every value is decoded and read, whatever the prefilter reports for its raw bytes.
    #[test]
    fn the_prefilter_skips_no_finding(text in arbitrary_noise(), escape_all in any::<bool>()) {
        let escape = |character: char| if character.is_ascii() { character.to_string() } else { format!("\\u{:04x}", character as u32) };
        let json = if escape_all { quote_string(&text).chars().map(escape).collect() } else { quote_string(&text) };
        let without_prefilter = ScanSettings { patterns: vec![("never".into(), "☃☃".into())], ..ScanSettings::default() };
        prop_assert_eq!(scan(&json).report.findings, scan_with(without_prefilter, &json).report.findings, "{}", json);
    }

    #[test]
    fn a_log_never_holds_a_number_whatever_stands_around_it(
        number in arbitrary_number(), left in "[a-z0-9 ]{0,6}", right in "[a-z0-9 ]{0,6}", key in arbitrary_noise(), max_bytes in 0..400usize,
    ) {
        prop_assume!(number.kind != "us_ssn");
        let text = format!("{left}{}{right}", number.value);
        let masked = create_masker().mask_text(&text);
        prop_assert!(!masked.contains(&number.value), "{}", masked);
        let line = log_arguments(&format!("{{{}: {}}}", quote_string(&key), quote_string(&text)), &[], None, max_bytes);
        prop_assert!(!line.contains(&number.value), "{}", line);
    }
}
