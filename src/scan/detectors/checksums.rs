//! Validates numbers. Every function takes ASCII digits without separators.

use std::ops::RangeInclusive;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x16};

/// The plausible birth years of an ID. The range is wide, so that no clock is needed.
const BIRTH_YEARS: RangeInclusive<u32> = 1900..=2060;

#[inline]
pub fn parse_digits(digits: &[u8], span: std::ops::Range<usize>) -> u32 {
    super::slice_range(digits, span).iter().fold(0, |value, digit| value * 10 + u32::from(digit & 0x0F))
}

/// Validates an 18-character resident ID: province, birth date and ISO 7064 MOD 11-2. County codes change, so any is
/// accepted.
#[inline(always)]
pub fn is_resident_id(id: &[u8]) -> bool {
    let digit_value = |digit: &u8| if digit.is_ascii_digit() { u32::from(digit - b'0') } else { 10 };
    has_id_form(id) && id.iter().fold(0, |sum, digit| (sum * 2 + digit_value(digit)) % 11) == 1
}

/// Returns whether `id` is an 18-character resident ID, disregarding its check digit.
#[inline(always)]
pub fn has_id_form(id: &[u8]) -> bool {
    id.len() == 18
        && matches!(id.get(6..8), Some(b"19" | b"20"))
        && is_province(parse_digits(id, 0..2))
        && is_date(parse_digits(id, 6..10), parse_digits(id, 10..12), parse_digits(id, 12..14))
}

/// Validates a 15-digit resident ID, which has no century and no check digit.
#[inline(always)]
pub fn is_old_resident_id(id: &[u8]) -> bool {
    id.len() == 15
        && is_province(parse_digits(id, 0..2))
        && is_date(1900 + parse_digits(id, 6..8), parse_digits(id, 8..10), parse_digits(id, 10..12))
}

/// Returns whether the prefecture and county of `id` are in the ranges that have been in use.
pub fn has_usual_county(id: &[u8]) -> bool {
    matches!((parse_digits(id, 2..4), parse_digits(id, 4..6)), (0..=35 | 90, 0..=43 | 81..=89))
}

fn is_province(code: u32) -> bool {
    matches!(code, 11..=15 | 21..=23 | 31..=37 | 41..=46 | 50..=54 | 61..=65 | 71 | 81..=83)
}

fn is_date(year: u32, month: u32, day: u32) -> bool {
    let days = match month {
        2 if year.is_multiple_of(4) && year != 1900 => 29,
        2 => 28,
        4 | 6 | 9 | 11 => 30,
        1..=12 => 31,
        _ => 0,
    };
    BIRTH_YEARS.contains(&year) && (1..=days).contains(&day)
}

/// Runs the Luhn check on 8 to 19 `digits`. It is vectorized, since it dominates the scan of tables of order numbers.
#[inline(always)]
pub fn passes_luhn(digits: &[u8]) -> bool {
    let (head, tail) = match (digits.split_last_chunk::<16>(), digits.first_chunk::<8>(), digits.last_chunk::<8>()) {
        (Some((head, tail)), ..) => (head, *tail),
        // Leading zeros do not change the checksum.
        (None, Some(first), Some(last)) => {
            let first = u64::from_le_bytes(*first).unbounded_shl(8 * (16 - digits.len() as u32));
            (&[][..], (u128::from(u64::from_le_bytes(*last)) << 64 | u128::from(first)).to_le_bytes())
        }
        _ => return false,
    };
    let halves = dispatch!(Level::baseline(), simd => {
        let values = u8x16::from_slice(simd, &tail) & 0x0F;
        let doubled = values & u8x16::from_slice(simd, &[!0, 0, !0, 0, !0, 0, !0, 0, !0, 0, !0, 0, !0, 0, !0, 0]);
        let carries = doubled.simd_gt(4).select(u8x16::splat(simd, 9), u8x16::splat(simd, 0));
        u128::from_le_bytes((values + doubled - carries).to_array())
    });
    // The multiplication sums all bytes into the highest byte.
    let sum = ((halves as u64 + (halves >> 64) as u64).wrapping_mul(0x0101_0101_0101_0101) >> 56) as u8;
    let (once, twice) = (|digit: &u8| digit & 0x0F, |digit: &u8| (digit & 0x0F) * 2 - u8::from(digit & 0x0F > 4) * 9);
    let rest = match head {
        [] => 0,
        [first] => once(first),
        [first, second] => twice(first) + once(second),
        [first, second, third] => once(first) + twice(second) + once(third),
        _ => return false,
    };
    sum.wrapping_add(rest).is_multiple_of(10)
}

/// Returns whether a card network issues numbers with the prefix and length of `card`.
pub fn has_known_issuer(card: &[u8]) -> bool {
    match (parse_digits(card, 0..4), card.len()) {
        (4000..=4999, 13 | 16 | 19) => true,                                      // Visa
        (5100..=5599 | 2221..=2720, 16) => true,                                  // Mastercard
        (6000..=6099 | 6440..=6599 | 6700..=6799, 16) => true,                    // Discover, RuPay, Maestro
        (3400..=3499 | 3700..=3799, 15) => true,                                  // American Express
        (3000..=3059 | 3600..=3699 | 3800..=3999, 14 | 16) => true,               // Diners Club
        (6200..=6299 | 8100..=8171 | 3528..=3589 | 2200..=2204, 16..=19) => true, // UnionPay, JCB, Mir
        (9550..=9559, 16 | 19) => true,                                           // Chinese banks before UnionPay
        _ => false,
    }
}

/// Returns whether the 15-digit `number`, whose prefix is also a province code, passes Luhn as an IMEI or Amex card
/// does.
pub fn is_imei_or_amex(number: &[u8]) -> bool {
    matches!(parse_digits(number, 0..2), 34 | 35 | 37) && passes_luhn(number)
}

/// Returns whether `number` is a valid EAN-13. German and Japanese ones begin with 4, like retired 13-digit Visa cards.
pub fn is_barcode(number: &[u8]) -> bool {
    let weighted =
        number.iter().zip([1, 3].into_iter().cycle()).map(|(digit, weight)| u32::from(digit & 0x0F) * weight);
    number.len() == 13 && weighted.sum::<u32>().is_multiple_of(10)
}

/// Returns whether `number` has eleven digits in the range reserved for Chinese mobile numbers.
#[inline]
pub fn is_mobile(number: &[u8]) -> bool {
    number.len() == 11 && matches!(number, [b'1', b'3'..=b'9', ..])
}

/// Returns whether a carrier assigns the prefix of `mobile` to people, as opposed to devices or nobody.
pub fn has_assigned_prefix(mobile: &[u8]) -> bool {
    matches!(parse_digits(mobile, 0..3), 130..=139 | 145..=153 | 155..=159 | 162 | 165..=167 | 170..=178 | 180..=193 | 195..=199)
}

/// Returns whether `number` is a whole number of mebibytes, such as 17179869184. One mobile in a million is.
pub fn is_byte_size(number: &[u8]) -> bool {
    number.iter().fold(0, |value, digit| value * 10 + u64::from(digit & 0x0F)).is_multiple_of(1 << 20)
}

#[inline(always)]
pub fn is_ssn(number: &[u8]) -> bool {
    number.len() == 9
        && !matches!(
            number,
            [b'9', ..]
                | [b'0', b'0', b'0', ..]
                | [b'6', b'6', b'6', ..]
                | [_, _, _, b'0', b'0', ..]
                | [.., b'0', b'0', b'0', b'0']
        )
}
