//! Decimal numbers of any length, compared without a float.

use std::cmp::Ordering;

use num_bigint::BigInt;

/// The number `0.digits` times ten to the power of `exponent`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decimal {
    sign: i8,
    exponent: i64,
    /// Without zeros at either end.
    digits: Vec<u8>,
}

impl Decimal {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = std::str::from_utf8(text).ok()?;
        let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = whole.bytes().chain(fraction.bytes());
        if whole.is_empty() || !all.clone().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let zeros = all.clone().take_while(|&byte| byte == b'0').count();
        let mut digits: Vec<u8> = all.skip(zeros).collect();
        digits.truncate(
            digits
                .iter()
                .rposition(|&byte| byte != b'0')
                .map_or(0, |last| last + 1),
        );
        let exponent = i64::from(exponent.parse::<i32>().ok()?) + whole.len() as i64 - zeros as i64;
        Some(if digits.is_empty() {
            Self {
                sign: 0,
                exponent: 0,
                digits,
            }
        } else {
            Self {
                sign,
                exponent,
                digits,
            }
        })
    }

    /// How many digits it has after the point. It is negative for a number such as 1200.
    pub fn decimal_places(&self) -> i64 {
        self.digits.len() as i64 - self.exponent
    }

    /// The number itself, if it is whole and fits.
    pub fn whole(&self) -> Option<i128> {
        (self.decimal_places() <= 0)
            .then(|| self.scaled(0))
            .flatten()
    }

    /// This number times ten to the power of `scale`, if that is whole and has at most `max_digits`.
    pub fn unscaled(&self, scale: i64, max_digits: usize) -> Option<BigInt> {
        if self.sign == 0 {
            return Some(BigInt::ZERO);
        }
        let length = usize::try_from(self.exponent + scale).ok()?;
        if !(self.digits.len()..=max_digits).contains(&length) {
            return None;
        }
        let mut digits = self.digits.clone();
        digits.resize(length, b'0');
        Some(BigInt::parse_bytes(&digits, 10)? * self.sign)
    }

    /// The whole part of this number times ten to the power of `shift`, if it fits.
    pub fn scaled(&self, shift: i64) -> Option<i128> {
        let mut digits = self
            .digits
            .iter()
            .map(|digit| i128::from(digit - b'0'))
            .chain(std::iter::repeat(0));
        let places = if self.sign == 0 {
            0
        } else {
            self.exponent + shift
        };
        let magnitude = (0..places).try_fold(0i128, |sum, _| {
            sum.checked_mul(10)?.checked_add(digits.next()?)
        })?;
        Some(magnitude * i128::from(self.sign))
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let magnitude = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        self.sign.cmp(&other.sign).then(if self.sign < 0 {
            magnitude.reverse()
        } else {
            magnitude
        })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(text: &str) -> Decimal {
        Decimal::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn order_is_exact_beyond_the_reach_of_a_float() {
        let rising = [
            "-1e3",
            "-10.5",
            "-0.001",
            "0",
            "0.05",
            "007",
            "9007199254740992",
            "9007199254740993",
            "1e999",
        ];
        assert!(rising.map(number).is_sorted_by(|a, b| a < b));
        assert_eq!(number("10.50"), number("1.05e1"));
        assert_eq!(number("-0.0"), number("0"));
        assert_eq!(Decimal::parse(b"12a"), None);
    }

    #[test]
    fn scaling_cuts_the_fraction_and_notices_overflow() {
        assert_eq!(number("1700000000.1239").scaled(3), Some(1_700_000_000_123));
        assert_eq!(number("1e2000000000").scaled(0), None);
    }
}
