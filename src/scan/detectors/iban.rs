//! Detects an IBAN, with or without separators.

use std::sync::LazyLock;

use ::iban::{Iban, ParseIbanError};

use super::{Candidate, Confidence, SearchOptions, ends_word, slice_from, slice_to, starts_word};
use crate::scan::Detector;

const MAX_LENGTH: usize = 34;
/// The countries of the SWIFT registry, release 101, with their lengths. They reject most hashes and UUIDs.
const LENGTHS: &str = "\
    AD24 AE23 AL28 AT20 AZ28 BA20 BE16 BG22 BH22 BI27 BR29 BY28 CH21 CR22 CY28 CZ24 DE22 DJ27 DK18 DO28 EE20 EG29 ES24 \
    FI18 FK18 FO18 FR27 GB22 GE22 GI23 GL18 GR27 GT28 HN28 HR21 HU28 IE22 IL23 IQ23 IS26 IT27 JO30 KW30 KZ20 LB28 LC32 \
    LI21 LT20 LU20 LV21 LY25 MC27 MD24 ME22 MK19 MN20 MR27 MT31 MU30 NI28 NL18 NO15 OM23 PK24 PL28 PS29 PT25 QA29 RO24 \
    RS22 RU33 SA24 SC31 SD18 SE24 SI19 SK24 SM27 SO23 ST25 SV28 TL23 TN24 TR26 UA29 VA22 VG24 XK20 YE30";

/// Returns the IBAN that begins at `start` in `text`, if there is one.
#[inline(never)]
pub fn detect_iban(text: &[u8], start: usize, search: SearchOptions) -> Option<Candidate> {
    let length = get_country_length(slice_from(text, start))?;
    if !search.detectors.contains(Detector::Iban) || !(search.inside_words || starts_word(text, start)) {
        return None;
    }
    let (mut compact, mut position) = ([0; MAX_LENGTH], start);
    for (index, slot) in compact.iter_mut().enumerate().take(length) {
        // Dashes count only between groups of four.
        let is_separator = |byte: &u8| matches!(byte, b' ' | b'+') || matches!(byte, b'-' | b'.') && index % 4 == 0;
        position += usize::from(text.get(position).is_some_and(is_separator));
        *slot = text.get(position).filter(|byte| byte.is_ascii_alphanumeric())?.to_ascii_uppercase();
        position += 1;
    }
    let is_iban = (search.inside_words || ends_word(text, position)) && is_valid(slice_to(&compact, length));
    is_iban.then_some(Candidate { kind: Detector::Iban, confidence: Confidence::Certain, span: start..position })
}

/// Returns the IBAN length of the country whose code `text` begins with.
fn get_country_length(text: &[u8]) -> Option<usize> {
    fn get_country_index(text: &[u8]) -> Option<usize> {
        text.first_chunk().map(|[first, second]| usize::from(first & 31) << 5 | usize::from(second & 31))
    }
    static BY_COUNTRY: LazyLock<[u8; 1 << 10]> = LazyLock::new(|| {
        let mut lengths = [0; 1 << 10];
        for entry in LENGTHS.split(' ').map(str::as_bytes) {
            if let Some(length) = get_country_index(entry).and_then(|country| lengths.get_mut(country)) {
                *length = super::checksums::parse_digits(entry, 2..4) as u8;
            }
        }
        lengths
    });
    BY_COUNTRY.get(get_country_index(text)?).map(|length| usize::from(*length)).filter(|length| *length > 0)
}

/// Checks mod 97, and the country's format if the validator has it, which it lacks for Honduras and Pakistan.
fn is_valid(compact: &[u8]) -> bool {
    str::from_utf8(compact)
        .is_ok_and(|compact| matches!(compact.parse::<Iban>(), Ok(_) | Err(ParseIbanError::UnknownCountry(_))))
}

#[cfg(test)]
mod tests {
    use ::iban::{Iban, ParseIbanError};

    fn parse_iban(country: &str, account: &str) -> Result<Iban, ParseIbanError> {
        let values =
            format!("{account}{country}00").chars().filter_map(|character| character.to_digit(36)).collect::<Vec<_>>();
        let rest = values.iter().fold(0, |rest, value| (rest * if *value > 9 { 100 } else { 10 } + value) % 97);
        format!("{country}{:02}{account}", 98 - rest).parse()
    }

    #[test]
    fn every_country_that_the_validator_knows_is_listed_with_its_length() {
        for country in ('A'..='Z').flat_map(|first| ('A'..='Z').map(move |second| format!("{first}{second}"))) {
            let Some(length) = super::get_country_length(country.as_bytes()) else {
                assert!(
                    matches!(parse_iban(&country, "12345678901"), Err(ParseIbanError::UnknownCountry(_))),
                    "{country}"
                );
                continue;
            };
            // An account number has its letters, if any, at the two ends.
            let account =
                |head, tail| ["A".repeat(head), "1".repeat(length - 4 - head - tail), "A".repeat(tail)].concat();
            let is_accepted =
                (0..=4).any(|head| (0..=3).any(|tail| parse_iban(&country, &account(head, tail)).is_ok()));
            assert!(is_accepted || ["HN", "PK"].contains(&country.as_str()), "{country}");
        }
    }
}
