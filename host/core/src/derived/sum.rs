//! An exact decimal sum with any number of digits.

use anyhow::{Context, Result, bail};
use num_bigint::BigInt;
use serde::{Deserialize, Serialize};

use crate::record::Value;

#[derive(Clone)]
enum Mantissa {
    Small(i128),
    Large(BigInt),
}

/// The number `mantissa / 10^scale`. It is stored as its text.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct ExactSum {
    mantissa: Mantissa,
    scale: u32,
}

/// Whether a contribution is added to its group or subtracted from it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sign {
    Plus,
    Minus,
}

impl Sign {
    pub fn to_integer(self) -> i64 {
        match self {
            Self::Plus => 1,
            Self::Minus => -1,
        }
    }
}

impl ExactSum {
    pub const ZERO: Self = Self::from_integer(0);

    const fn from_integer(integer: i128) -> Self {
        Self { mantissa: Mantissa::Small(integer), scale: 0 }
    }

    fn parse(text: &str) -> Result<Self> {
        let (integer_part, fraction) = text.split_once('.').unwrap_or((text, ""));
        let sign = if text.starts_with('-') { -1 } else { 1 };
        let mut digits = integer_part.trim_start_matches('-').chars().chain(fraction.chars());
        let magnitude = digits.try_fold(0_i128, |number, digit| {
            number.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())
        });
        let mantissa = match magnitude {
            Some(magnitude) => Mantissa::Small(sign * magnitude),
            None => Mantissa::Large(
                [integer_part, fraction].concat().parse().context("an addend is not a decimal number")?,
            ),
        };
        Ok(Self { mantissa, scale: u32::try_from(fraction.len())? })
    }

    #[inline]
    pub fn add(&mut self, value: Value<'_>, sign: Sign) -> Result<()> {
        let addend = match value {
            Value::Int(integer) => Self::from_integer(integer.into()),
            Value::Uint(integer) => Self::from_integer(integer.into()),
            Value::Decimal(text) => Self::parse(text)?,
            _ => bail!("an addend is not an integer or a decimal"),
        };
        let scale = self.scale.max(addend.scale);
        let small_sum =
            self.to_small(scale).zip(addend.to_small(scale)).and_then(|(sum, addend)| match sign {
                Sign::Plus => sum.checked_add(addend),
                Sign::Minus => sum.checked_sub(addend),
            });
        self.mantissa = match small_sum {
            Some(sum) => Mantissa::Small(sum),
            None => Mantissa::Large(self.to_large(scale) + addend.to_large(scale) * sign.to_integer()),
        };
        self.scale = scale;
        Ok(())
    }

    /// Returns the mantissa at `scale`, which is at least `self.scale`, unless it overflows.
    fn to_small(&self, scale: u32) -> Option<i128> {
        match self.mantissa {
            Mantissa::Small(mantissa) if scale == self.scale => Some(mantissa),
            Mantissa::Small(mantissa) => mantissa.checked_mul(10_i128.checked_pow(scale - self.scale)?),
            Mantissa::Large(_) => None,
        }
    }

    fn to_large(&self, scale: u32) -> BigInt {
        let factor = BigInt::from(10).pow(scale - self.scale);
        match &self.mantissa {
            Mantissa::Small(mantissa) => factor * mantissa,
            Mantissa::Large(mantissa) => factor * mantissa,
        }
    }

    /// Formats the sum without trailing zeros in its fraction, so that the text does not depend on earlier addends.
    pub fn to_text(&self) -> String {
        let mut text = match &self.mantissa {
            Mantissa::Small(mantissa) => itoa::Buffer::new().format(*mantissa).to_owned(),
            Mantissa::Large(mantissa) => mantissa.to_string(),
        };
        let scale = self.scale as usize;
        if scale > 0 {
            let sign_length = usize::from(text.starts_with('-'));
            let padding_length = (sign_length + scale + 1).saturating_sub(text.len());
            text.insert_str(sign_length, &"0".repeat(padding_length));
            text.insert(text.len() - scale, '.');
            text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
        }
        text
    }
}

impl TryFrom<String> for ExactSum {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

impl From<ExactSum> for String {
    fn from(sum: ExactSum) -> Self {
        sum.to_text()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_is_exact_and_has_no_trailing_zeros() {
        let nines = "9".repeat(65);
        let power = format!("1{}", "0".repeat(65));
        let tiny = format!("0.{}1", "0".repeat(50));
        let cases: [(&[&str], &[&str], &str); 9] = [
            (&["1.50", "2.50"], &[], "4"),
            (&["100", "0.00"], &[], "100"),
            (&["0.05"], &["0.1"], "-0.05"),
            (&["-0.25", "0.250"], &[], "0"),
            (&["7", "0.001"], &["0.001"], "7"),
            (&[&nines, "1"], &[], &power),
            (&[&nines, "-1.5"], &[&nines], "-1.5"),
            (&["5", &tiny], &["5"], &tiny),
            (
                &["170141183460469231731687303715884105727", "1"],
                &[],
                "170141183460469231731687303715884105728",
            ),
        ];
        for (added, subtracted, expected) in cases {
            let mut sum = ExactSum::ZERO;
            for (addends, sign) in [(added, Sign::Plus), (subtracted, Sign::Minus)] {
                for addend in addends {
                    sum.add(Value::Decimal(addend), sign).unwrap();
                }
            }
            assert_eq!(sum.to_text(), expected);
            assert_eq!(ExactSum::parse(expected).unwrap().to_text(), expected);
        }
    }
}
