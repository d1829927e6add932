//! Exact decimal numbers.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use compact_str::{CompactString, ToCompactString};
use num_bigint::{BigInt, Sign};

use super::number_text::{format_shortest, measure_number_prefix};

/// A bound on a parsed exponent, beyond the range of a DOUBLE.
const MAX_EXPONENT: i32 = 400;
/// The powers of ten that fit an `i128`.
const POWERS_OF_TEN: [i128; 39] = {
    let mut powers = [1; 39];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// The number `unscaled / 10^scale`. Numbers of different scales can be equal.
#[derive(Clone, Debug)]
pub struct Decimal(Representation);

#[derive(Clone, Debug)]
enum Representation {
    Small {
        unscaled: i128,
        scale: u32,
    },
    /// A number whose `unscaled` value does not fit an `i128`.
    Large {
        unscaled: Arc<BigInt>,
        scale: u32,
    },
}

fn get_large_power_of_ten(exponent: u32) -> BigInt {
    BigInt::from(10).pow(exponent)
}

impl Decimal {
    #[inline]
    pub fn new(unscaled: i128, scale: u32) -> Self {
        Self(Representation::Small { unscaled, scale })
    }

    fn from_large(unscaled: BigInt, scale: u32) -> Self {
        match i128::try_from(&unscaled) {
            Ok(small) => Self::new(small, scale),
            Err(_) => Self(Representation::Large { unscaled: Arc::new(unscaled), scale }),
        }
    }

    /// Parses a number with an optional sign, point and exponent. The scale is that of the text.
    pub fn parse(text: &str) -> Option<Self> {
        if text.is_empty() || measure_number_prefix(text) != text.len() {
            return None;
        }
        let (mantissa, exponent) = match text.split_once(['e', 'E']) {
            Some((mantissa, exponent)) => {
                let limit = if exponent.starts_with('-') { -MAX_EXPONENT } else { MAX_EXPONENT };
                (mantissa, exponent.parse().unwrap_or(limit).clamp(-MAX_EXPONENT, MAX_EXPONENT))
            }
            None => (text, 0),
        };
        let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let mut digits = CompactString::new(integer_part);
        digits.push_str(fraction);
        let scale = i32::try_from(fraction.len()).ok()? - exponent;
        digits.extend((scale..0).map(|_| '0'));
        let scale = scale.max(0).unsigned_abs();
        match digits.parse() {
            Ok(unscaled) => Some(Self::new(unscaled, scale)),
            Err(_) => Some(Self::from_large(digits.parse().ok()?, scale)),
        }
    }

    /// Returns the shortest decimal that converts to `value`, or 0 if `value` is not finite.
    pub fn from_double_shortest(value: f64) -> Self {
        Self::parse(&format_shortest(value)).unwrap_or(Self::new(0, 0))
    }

    /// Converts `value` without rounding. Returns `None` unless it is finite.
    pub fn from_double_exact(value: f64) -> Option<Self> {
        const MANTISSA_BITS: u32 = 52;
        const EXPONENT_BIAS: i32 = 1075;
        if value == 0.0 || !value.is_finite() {
            return value.is_finite().then(|| Self::new(0, 0));
        }
        let biased_exponent = i32::try_from(value.abs().to_bits() >> MANTISSA_BITS).ok()?;
        let implicit_bit = u64::from(biased_exponent > 0) << MANTISSA_BITS;
        let mantissa = value.to_bits() & ((1 << MANTISSA_BITS) - 1) | implicit_bit;
        let exponent = biased_exponent.max(1) - EXPONENT_BIAS + mantissa.trailing_zeros().cast_signed();
        let sign = if value < 0.0 { Sign::Minus } else { Sign::Plus };
        let odd_factor = BigInt::from_biguint(sign, (mantissa >> mantissa.trailing_zeros()).into());
        let shift = exponent.unsigned_abs();
        // Dividing by 2^n is multiplying by 5^n and dividing by 10^n.
        Some(if exponent < 0 {
            Self::from_large(odd_factor * BigInt::from(5).pow(shift), shift)
        } else {
            Self::from_large(odd_factor << shift, 0)
        })
    }

    pub fn strip_trailing_zeros(&self) -> Self {
        let text = self.to_compact_string();
        let trimmed =
            if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { &text };
        Self::parse(trimmed).unwrap_or_else(|| self.clone())
    }

    #[inline]
    pub fn get_scale(&self) -> u32 {
        let (Representation::Small { scale, .. } | Representation::Large { scale, .. }) = self.0;
        scale
    }

    pub fn is_negative(&self) -> bool {
        match &self.0 {
            Representation::Small { unscaled, .. } => *unscaled < 0,
            Representation::Large { unscaled, .. } => unscaled.sign() == Sign::Minus,
        }
    }

    pub fn is_zero(&self) -> bool {
        matches!(self.0, Representation::Small { unscaled: 0, .. })
    }

    /// The number of digits before the point, which is 0 for a magnitude below 1.
    pub fn count_integer_digits(&self) -> u32 {
        let digit_count = match &self.0 {
            Representation::Small { unscaled, .. } => {
                unscaled.unsigned_abs().checked_ilog10().map_or(0, |log| log + 1)
            }
            Representation::Large { .. } => u32::try_from(self.format_magnitude().len()).unwrap_or(u32::MAX),
        };
        digit_count.saturating_sub(self.get_scale())
    }

    /// The digits of the unscaled value, without a sign.
    fn format_magnitude(&self) -> CompactString {
        match &self.0 {
            Representation::Small { unscaled, .. } => unscaled.unsigned_abs().to_compact_string(),
            Representation::Large { unscaled, .. } => unscaled.magnitude().to_compact_string(),
        }
    }

    /// Returns the unscaled value at `new_scale`, which is at least the number's scale, if it fits.
    #[inline]
    fn widen_small(&self, new_scale: u32) -> Option<i128> {
        match self.0 {
            Representation::Small { unscaled, scale } if scale == new_scale => Some(unscaled),
            Representation::Small { unscaled, scale } => {
                unscaled.checked_mul(*POWERS_OF_TEN.get((new_scale - scale) as usize)?)
            }
            Representation::Large { .. } => None,
        }
    }

    fn widen_large(&self, new_scale: u32) -> BigInt {
        let factor = get_large_power_of_ten(new_scale - self.get_scale());
        match &self.0 {
            Representation::Small { unscaled, .. } => factor * unscaled,
            Representation::Large { unscaled, .. } => factor * unscaled.as_ref(),
        }
    }

    /// Combines the unscaled values of `self` and `other` at `operand_scales` into one of `result_scale`.
    #[inline]
    fn combine(
        &self,
        other: &Self,
        operand_scales: [u32; 2],
        result_scale: u32,
        combine_small: fn(i128, i128) -> Option<i128>,
        combine_large: fn(BigInt, BigInt) -> BigInt,
    ) -> Self {
        let [left_scale, right_scale] = operand_scales;
        if let (Some(left), Some(right)) = (self.widen_small(left_scale), other.widen_small(right_scale))
            && let Some(unscaled) = combine_small(left, right)
        {
            return Self::new(unscaled, result_scale);
        }
        Self::from_large(
            combine_large(self.widen_large(left_scale), other.widen_large(right_scale)),
            result_scale,
        )
    }

    #[inline]
    pub fn add_exact(&self, other: &Self) -> Self {
        let scale = self.get_scale().max(other.get_scale());
        self.combine(other, [scale; 2], scale, i128::checked_add, |left, right| left + right)
    }

    #[inline]
    pub fn subtract_exact(&self, other: &Self) -> Self {
        let scale = self.get_scale().max(other.get_scale());
        self.combine(other, [scale; 2], scale, i128::checked_sub, |left, right| left - right)
    }

    #[inline]
    pub fn multiply_exact(&self, other: &Self) -> Self {
        let scales = [self.get_scale(), other.get_scale()];
        self.combine(other, scales, scales[0] + scales[1], i128::checked_mul, |left, right| left * right)
    }

    /// Divides, and truncates the quotient to `scale` digits. Returns `None` if `divisor` is zero.
    pub fn divide(&self, divisor: &Self, scale: u32) -> Option<Self> {
        let dividend_scale = self.get_scale().max(divisor.get_scale() + scale);
        let scales = [dividend_scale, dividend_scale - scale];
        (!divisor.is_zero())
            .then(|| self.combine(divisor, scales, scale, i128::checked_div, |left, right| left / right))
    }

    /// Returns the remainder, which has the sign of `self`, or `None` if `divisor` is zero.
    pub fn get_remainder(&self, divisor: &Self) -> Option<Self> {
        let scale = self.get_scale().max(divisor.get_scale());
        (!divisor.is_zero())
            .then(|| self.combine(divisor, [scale; 2], scale, i128::checked_rem, |left, right| left % right))
    }

    pub fn negate(&self) -> Self {
        Self::new(0, 0).subtract_exact(self)
    }

    /// Drops the digits after `scale`, or pads with zeros. A negative `scale` zeroes digits before the point.
    pub fn truncate(&self, scale: i32) -> Self {
        let scale = scale.clamp(-MAX_EXPONENT, MAX_EXPONENT);
        let one = Self::new(1, 0);
        let unit =
            if scale < 0 { Self::from_large(get_large_power_of_ten(scale.unsigned_abs()), 0) } else { one };
        let unit_count = self.divide(&unit, scale.max(0).unsigned_abs()).unwrap_or(Self::new(0, 0));
        unit_count.multiply_exact(&unit)
    }

    /// Rounds half away from zero to `scale` digits, or pads with zeros.
    pub fn round(&self, scale: i32) -> Self {
        match i64::from(scale).cmp(&self.get_scale().into()) {
            Ordering::Equal => self.clone(),
            Ordering::Greater => self.truncate(scale),
            Ordering::Less => {
                let five = if self.is_negative() { -5 } else { 5 };
                let half_unit = match u32::try_from(scale.max(-MAX_EXPONENT) + 1) {
                    Ok(half_scale) => Self::new(five, half_scale),
                    Err(_) => Self::from_large(
                        get_large_power_of_ten(scale.max(-MAX_EXPONENT).unsigned_abs() - 1) * five,
                        0,
                    ),
                };
                self.add_exact(&half_unit).truncate(scale)
            }
        }
    }

    /// Returns `self * 10^scale`, rounded, if it fits.
    pub fn to_unscaled(&self, scale: u32) -> Option<i128> {
        self.round(i32::try_from(scale).ok()?).widen_small(scale)
    }

    pub fn to_double(&self) -> f64 {
        match self.0 {
            // Both operands are exact as doubles, so the quotient is correctly rounded.
            Representation::Small { unscaled, scale } if unscaled.unsigned_abs() < 1 << 53 && scale <= 22 => {
                unscaled as f64 / POWERS_OF_TEN[scale as usize] as f64
            }
            _ => self.to_compact_string().parse().unwrap_or_default(),
        }
    }

    /// Appends a prefix-free key that preserves order, and is equal for equal numbers of any scale.
    pub fn write_sort_key(&self, out: &mut Vec<u8>) {
        if self.is_zero() {
            return out.push(1);
        }
        let (sign_byte, mask) = if self.is_negative() { (0, 0xFF) } else { (2, 0) };
        let digits = self.format_magnitude();
        let exponent = i64::try_from(digits.len()).unwrap_or(i64::MAX) - i64::from(self.get_scale());
        let biased_exponent = u16::try_from(exponent.max(-0x8000) + 0x8000).unwrap_or(u16::MAX);
        let magnitude = biased_exponent.to_be_bytes().into_iter().chain(digits.trim_end_matches('0').bytes());
        out.push(sign_byte);
        out.extend(magnitude.chain([0]).map(|byte| byte ^ mask));
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = self.format_magnitude();
        let scale = self.get_scale() as usize;
        let (integer_part, fraction) = digits.split_at(digits.len().saturating_sub(scale));
        let sign = if self.is_negative() { "-" } else { "" };
        write!(formatter, "{sign}{integer_part:0>1}")?;
        if scale > 0 {
            formatter.write_str(".")?;
            (fraction.len()..scale).try_for_each(|_| formatter.write_str("0"))?;
        }
        formatter.write_str(fraction)
    }
}

impl From<i64> for Decimal {
    fn from(integer: i64) -> Self {
        Self::new(integer.into(), 0)
    }
}

impl From<u64> for Decimal {
    fn from(integer: u64) -> Self {
        Self::new(integer.into(), 0)
    }
}

impl Ord for Decimal {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let scale = self.get_scale().max(other.get_scale());
        match (self.widen_small(scale), other.widen_small(scale)) {
            (Some(left), Some(right)) => left.cmp(&right),
            _ => self.widen_large(scale).cmp(&other.widen_large(scale)),
        }
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Decimal {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Decimal {}
