//! Numbers in both representations that an upstream may parse them to: the exact decimal and the nearest double.
//!
//! A comparison has a result only if both representations give the same one.

use std::cmp::Ordering;

use super::EvalError;

/// 2^53. A double represents every integer up to this magnitude exactly.
const MAX_SAFE_INTEGER: f64 = 9_007_199_254_740_992.0;

#[derive(Debug, Clone, Copy)]
pub struct Number {
    double: f64,
    /// `None` for a literal that neither a 64-bit integer nor a double can represent.
    exact: Option<Decimal>,
    /// Whether this is the result of arithmetic, after which `double` need not be the double nearest to `exact`.
    is_computed: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum ArithmeticOperator {
    Add,
    Subtract,
    Multiply,
    Remainder,
}

impl Number {
    pub fn from_integer(value: i128) -> Self {
        Self { double: value as f64, exact: Some(Decimal { coefficient: value, exponent: 0 }), is_computed: false }
    }

    /// Parses a decimal literal such as `100`, `-2.5` or `1e2`. Returns `None` unless it is a finite number.
    pub fn parse(literal: &str) -> Option<Self> {
        if let Ok(integer) = literal.parse::<i64>() {
            return Some(Self::from_integer(integer.into()));
        }
        if let Ok(integer) = literal.parse::<u64>() {
            return Some(Self::from_integer(integer.into()));
        }
        let double = literal.parse::<f64>().ok()?;
        if !double.is_finite() {
            return None;
        }
        // The exact value is kept only if a round trip through `double` preserves it.
        let exact = Decimal::parse(literal);
        let is_preserved = double.abs() <= MAX_SAFE_INTEGER && Decimal::parse(&format!("{double:e}")) == exact;
        Some(Self { double, exact: if is_preserved { exact } else { None }, is_computed: false })
    }

    /// Returns the value if both representations are the same integer.
    pub fn as_integer(self) -> Option<i128> {
        let AlignedPair { left: dividend, right: divisor, .. } = self.exact?.align_with(Decimal::ONE)?;
        let integer = dividend / divisor;
        if dividend % divisor == 0 && integer as f64 == self.double { Some(integer) } else { None }
    }

    pub fn try_cmp(self, other: Self) -> Result<Ordering, EvalError> {
        let double_ordering = self.double.partial_cmp(&other.double).ok_or(EvalError::AmbiguousComparison)?;
        let is_unambiguous = match self.align_with(other) {
            Some(pair) => double_ordering == pair.left.cmp(&pair.right),
            // Rounding a literal never reverses the order of two numbers, but it can make them equal.
            None => double_ordering.is_ne() && !self.is_computed && !other.is_computed,
        };
        if is_unambiguous { Ok(double_ordering) } else { Err(EvalError::AmbiguousComparison) }
    }

    pub fn apply_operator(self, operator: ArithmeticOperator, other: Self) -> Result<Self, EvalError> {
        let (Some(left), Some(right)) = (self.exact, other.exact) else { return Err(EvalError::InexactArithmetic) };
        let (double, exact) = match operator {
            ArithmeticOperator::Add => (self.double + other.double, left.apply_aligned(right, i128::checked_add)),
            ArithmeticOperator::Subtract => (self.double - other.double, left.apply_aligned(right, i128::checked_sub)),
            ArithmeticOperator::Remainder => (self.double % other.double, left.apply_aligned(right, i128::checked_rem)),
            ArithmeticOperator::Multiply => (self.double * other.double, left.checked_mul(right)),
        };
        if exact.is_none() {
            return Err(EvalError::InexactArithmetic);
        }
        Ok(Self { double, exact, is_computed: true })
    }

    fn align_with(self, other: Self) -> Option<AlignedPair> {
        self.exact?.align_with(other.exact?)
    }
}

/// The value `coefficient` × 10 ^ `exponent`. Operations return `None` on overflow.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Decimal {
    coefficient: i128,
    exponent: i32,
}

/// The coefficients of two decimals, scaled to a common `exponent`.
struct AlignedPair {
    left: i128,
    right: i128,
    exponent: i32,
}

impl Decimal {
    const ZERO: Self = Self { coefficient: 0, exponent: 0 };
    const ONE: Self = Self { coefficient: 1, exponent: 0 };

    /// Parses `literal` and moves trailing zeros into the exponent, so that all literals of one value compare equal.
    fn parse(literal: &str) -> Option<Self> {
        let (mantissa, exponent) = literal.split_once(['e', 'E']).unwrap_or((literal, "0"));
        let (integer_part, fraction_part) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = [integer_part, fraction_part].concat();
        let significant_digits = digits.trim_end_matches('0');
        if !significant_digits.bytes().any(|byte| byte.is_ascii_digit()) {
            return Some(Self::ZERO);
        }
        let trailing_zero_count = i32::try_from(digits.len() - significant_digits.len()).ok()?;
        let exponent_offset = trailing_zero_count - i32::try_from(fraction_part.len()).ok()?;
        Some(Self {
            coefficient: significant_digits.parse().ok()?,
            exponent: exponent.parse::<i32>().ok()?.checked_add(exponent_offset)?,
        })
    }

    fn align_with(self, other: Self) -> Option<AlignedPair> {
        let exponent = self.exponent.min(other.exponent);
        let rescale =
            |value: Self| value.coefficient.checked_mul(10_i128.checked_pow(value.exponent.abs_diff(exponent))?);
        Some(AlignedPair { left: rescale(self)?, right: rescale(other)?, exponent })
    }

    /// Applies `operation` to the coefficients of `self` and `other` at a common exponent.
    fn apply_aligned(self, other: Self, operation: fn(i128, i128) -> Option<i128>) -> Option<Self> {
        let AlignedPair { left, right, exponent } = self.align_with(other)?;
        Some(Self { coefficient: operation(left, right)?, exponent })
    }

    fn checked_mul(self, other: Self) -> Option<Self> {
        let coefficient = self.coefficient.checked_mul(other.coefficient)?;
        Some(Self { coefficient, exponent: self.exponent.checked_add(other.exponent)? })
    }
}
