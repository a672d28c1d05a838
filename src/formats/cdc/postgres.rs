//! What Debezium writes where PostgreSQL has given it no value, and its form of `numeric`.
//!
//! The old image of a row holds only the columns of the table's replica identity. Debezium fills each other column
//! that is NOT NULL with the column's default, or else with the zero of its type. Nothing in the message says so.

use crate::{
    json::{self, Object},
    routing::Decimal,
    text,
};

/// Stands for a large value that an update did not change, as text and as the base64 of a binary column.
const UNAVAILABLE: [&[u8]; 2] = [
    b"__debezium_unavailable_value",
    b"X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
];
/// The zeros that are sent as text: of uuid, date, json, interval and money, and of a binary number.
const ZERO_TEXTS: [&[u8]; 9] = [
    b"",
    b"false",
    b"00000000-0000-0000-0000-000000000000",
    b"{}",
    b"[]",
    b"P0Y0M0DT0H0M0S",
    b"PT0S",
    b"AA==",
    b"<?xml version=\"1.0\"?>",
];
/// A key of more digits than this is no key, and converting it takes time in the square of its length.
const MAX_NUMERIC_BYTES: usize = 128;

/// PostgreSQL's own limit. Each step of scale is one more digit.
const MAX_SCALE: u16 = 1000;

pub fn has_unavailable(key: &[u8]) -> bool {
    UNAVAILABLE.iter().any(|placeholder| {
        key.len() >= placeholder.len() && memchr::memmem::find(key, placeholder).is_some()
    })
}

/// Whether a JSON value is the zero of any of Debezium's types.
pub fn is_zero(raw: &[u8]) -> bool {
    let Some(value) = numeric(raw).map(Into::into).or_else(|| json::scalar(raw)) else {
        return false;
    };
    let is_midnight =
        |time: &[u8]| time.starts_with(b"00:00") && time.iter().all(|byte| b"0:.Z+".contains(byte));
    let is_epoch = match value.strip_prefix(b"1970-01-01") {
        Some([] | [b'Z']) => true,
        Some([b'T' | b' ', time @ ..]) => is_midnight(time),
        _ => false,
    };
    ZERO_TEXTS.contains(&&*value)
        || is_epoch
        || is_midnight(&value)
        || Decimal::parse(&value).is_some_and(|number| Some(number) == Decimal::parse(b"0"))
}

/// The default of a column, which only a message with its `schema` states.
pub fn column_default<'t>(schema: &'t [u8], column: &[u8]) -> Option<&'t [u8]> {
    let field_named = |parent: &Object<'t>, name: &[u8]| {
        super::debezium::fields_of(parent)?
            .find(|field| field.text("field").as_deref() == Some(name))
    };
    let before = field_named(&Object::parse(schema)?, b"before")?;
    field_named(&before, column)?.get("default")
}

/// The digits of `{"scale": 2, "value": "BASE64"}`, without the trailing zeros that do not change the number.
pub fn numeric(raw: &[u8]) -> Option<Vec<u8>> {
    let object = Object::parse(raw).filter(|object| object.0.len() == 2)?;
    let scale: i16 = str::from_utf8(object.get("scale")?).ok()?.parse().ok()?;
    scaled(&object.text("value")?, scale)
}

/// The same for the base64 of an unscaled number.
pub fn scaled(unscaled: &[u8], scale: i16) -> Option<Vec<u8>> {
    let mut magnitude = text::base64(unscaled).filter(|bytes| bytes.len() <= MAX_NUMERIC_BYTES)?;
    if scale.unsigned_abs() > MAX_SCALE {
        return None;
    }
    let is_negative = *magnitude.first()? >= 0x80;
    if is_negative {
        negate(&mut magnitude);
    }
    let mut digits = Vec::new();
    while magnitude.iter().any(|&byte| byte != 0) {
        digits.push(b'0' + divide_by_ten(&mut magnitude));
    }
    if digits.is_empty() {
        return Some(b"0".to_vec());
    }
    // The digits are in reverse until the end.
    let fraction = usize::try_from(scale).unwrap_or(0);
    digits.splice(
        ..0,
        vec![b'0'; usize::try_from(-i32::from(scale)).unwrap_or(0)],
    );
    digits.resize(digits.len().max(fraction + 1), b'0');
    let zeros = digits[..fraction]
        .iter()
        .take_while(|&&digit| digit == b'0')
        .count();
    if zeros < fraction {
        digits.insert(fraction, b'.');
    }
    digits.drain(..zeros);
    digits.extend(is_negative.then_some(b'-'));
    digits.reverse();
    Some(digits)
}

/// Two's complement, most significant byte first.
fn negate(bytes: &mut [u8]) {
    let mut carry = true;
    for byte in bytes.iter_mut().rev() {
        (*byte, carry) = (!*byte).overflowing_add(carry.into());
    }
}

/// Returns the remainder.
fn divide_by_ten(bytes: &mut [u8]) -> u8 {
    let mut remainder = 0;
    for byte in bytes {
        let value = remainder << 8 | u16::from(*byte);
        *byte = (value / 10) as u8;
        remainder = value % 10;
    }
    remainder as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_numerics_have_the_same_digits() {
        for (scale, value, digits) in [
            (0, "A+k=", "1001"),
            (2, "AYcE", "1001"),
            (2, "A+k=", "10.01"),
            (5, "A+k=", "0.01001"),
            (-2, "A+k=", "100100"),
            (1, "/Bc=", "-100.1"),
            (3, "AA==", "0"),
            (
                0,
                "AQAAAAAAAAAAAAAAAAAAAAA=",
                "340282366920938463463374607431768211456",
            ),
        ] {
            let raw = format!(r#"{{"scale":{scale},"value":"{value}"}}"#);
            assert_eq!(
                numeric(raw.as_bytes()).as_deref(),
                Some(digits.as_bytes()),
                "{raw}"
            );
        }
    }
}
