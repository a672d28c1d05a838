//! Avro's binary form of a JSON number, string, boolean or null.

use jiff::{civil, fmt::temporal::Pieces};
use num_bigint::{BigInt, Sign};

use super::{Kind, MILLISECOND, encode::Notation};
use crate::{
    json::{self, Decimal},
    model::quote,
    schema::{Dialect, Misfit},
    text,
};

/// Far above any database's. The work for a decimal grows with the square of its digits.
const MAX_DECIMAL_DIGITS: usize = 2000;

pub fn write_long(number: i64, out: &mut Vec<u8>) {
    let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

pub fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    write_long(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}

/// What the schema asks for, as a message says it.
pub(super) fn expected(kind: &Kind) -> &'static str {
    match kind {
        Kind::Null => "null",
        Kind::Boolean => "a boolean",
        Kind::Int => "an int",
        Kind::Long => "a long",
        Kind::Float => "a float",
        Kind::Double => "a double",
        Kind::String => "a string",
        Kind::Bytes(_) => "bytes in a string",
        Kind::Enum(_) => "a symbol in a string",
        Kind::Array(_) => "an array",
        Kind::Map(_) | Kind::Record(_) => "an object",
        Kind::Union(_) => "a value of its union",
        Kind::Decimal { .. } => "a decimal",
        Kind::UuidString | Kind::UuidBytes(_) => "a UUID",
        Kind::Date => "a date such as \"2026-01-31\", or a count of days",
        Kind::Time(_) => "a time such as \"23:59:59.5\", or a whole number",
        Kind::Timestamp(_) => "an RFC 3339 time with an offset, or a whole number",
        Kind::LocalTimestamp(_) => "a time without an offset, or a whole number",
    }
}

/// `raw` is one validated JSON value.
pub(super) fn encode(
    kind: &Kind,
    raw: &[u8],
    notation: Notation,
    out: &mut Vec<u8>,
) -> Result<(), Misfit> {
    let is_plain = notation == Notation::Sent(Dialect::Plain);
    let misfit = || {
        let found = match raw {
            [b'{' | b'[' | b'n', ..] => json::kind(raw).to_owned(),
            [b'"', ..] => json::string(raw).map_or_else(|| json::kind(raw).to_owned(), quote),
            _ => String::from_utf8_lossy(&raw[..raw.len().min(80)]).into_owned(),
        };
        Misfit::new(format!("expected {}, found {found}", expected(kind)))
    };
    let string = json::string(raw);
    match (kind, string.as_deref()) {
        (Kind::Null, _) if json::is_null(raw) => {}
        (Kind::Boolean, _) if matches!(raw, b"true" | b"false") => {
            out.push(u8::from(raw == b"true"))
        }
        (Kind::Int | Kind::Date | Kind::Time(MILLISECOND), None) => {
            write_long(
                whole(raw)
                    .filter(|number| i32::try_from(*number).is_ok())
                    .ok_or_else(misfit)?,
                out,
            );
        }
        (Kind::Long | Kind::Time(_) | Kind::Timestamp(_) | Kind::LocalTimestamp(_), None) => {
            write_long(whole(raw).ok_or_else(misfit)?, out);
        }
        (Kind::Float, _) => out.extend(float::<f32>(raw).ok_or_else(misfit)?.to_le_bytes()),
        (Kind::Double, _) => out.extend(float::<f64>(raw).ok_or_else(misfit)?.to_le_bytes()),
        (Kind::String, Some(text)) => write_bytes(text, out),
        (Kind::Enum(symbols), Some(text)) => {
            let Some(&index) = symbols.places.get(text) else {
                let cause = format!("{} is no symbol of the enum", quote(text));
                return Err(Misfit::unknown(
                    cause,
                    &String::from_utf8_lossy(text),
                    &symbols.list,
                ));
            };
            write_long(index as i64, out);
        }
        (Kind::Bytes(size), Some(text)) => write_sized(&bytes(text, is_plain)?, *size, out)?,
        (Kind::UuidBytes(size), Some(text)) if !is_plain => {
            write_sized(&bytes(text, is_plain)?, *size, out)?
        }
        (
            Kind::Decimal {
                precision, size, ..
            },
            Some(text),
        ) if !is_plain => {
            let bytes = bytes(text, is_plain)?;
            if notation != Notation::Default {
                check_decimal_bytes(&bytes, *precision)?;
            }
            write_sized(&bytes, *size, out)?;
        }
        (
            Kind::Decimal {
                precision,
                scale,
                size,
            },
            text,
        ) => {
            let number = Decimal::parse(text.unwrap_or(raw)).ok_or_else(misfit)?;
            write_sized(&decimal(&number, *precision, *scale, *size)?, *size, out)?;
        }
        (Kind::UuidString, Some(text)) if !is_plain || uuid(text).is_some() => {
            write_bytes(text, out)
        }
        (Kind::UuidBytes(size), Some(text)) => {
            write_sized(&uuid(text).ok_or_else(misfit)?, *size, out)?
        }
        (Kind::Date | Kind::Time(_) | Kind::Timestamp(_) | Kind::LocalTimestamp(_), Some(text)) => {
            write_long(
                time(kind, &String::from_utf8_lossy(text)).ok_or_else(misfit)?,
                out,
            );
        }
        _ => return Err(misfit()),
    }
    Ok(())
}

fn whole(raw: &[u8]) -> Option<i64> {
    match str::from_utf8(raw).ok()?.parse() {
        Ok(number) => Some(number),
        Err(_) => Decimal::parse(raw)?.whole()?.try_into().ok(),
    }
}

/// JSON has no numbers that are not finite, so those come as strings.
fn float<F: std::str::FromStr + Into<f64> + Copy>(raw: &[u8]) -> Option<F> {
    let text = str::from_utf8(raw).ok()?;
    match text {
        "\"NaN\"" | "\"Infinity\"" | "\"-Infinity\"" => text.trim_matches('"').parse().ok(),
        _ => text
            .parse()
            .ok()
            .filter(|&number: &F| number.into().is_finite()),
    }
}

/// In Avro's JSON encoding and in a schema's defaults, each byte is the character with its number.
fn bytes(text: &[u8], is_base64: bool) -> Result<Vec<u8>, Misfit> {
    if is_base64 {
        let misfit = || Misfit::new(format!("expected bytes in base64, found {}", quote(text)));
        return text::base64(text).ok_or_else(misfit);
    }
    let bytes: Result<_, _> = String::from_utf8_lossy(text)
        .chars()
        .map(u8::try_from)
        .collect();
    bytes.map_err(|_| Misfit::new("Avro's JSON has each byte as a character up to \\u00ff"))
}

/// Senders put a decimal's digits, or its base64, where Avro's JSON has its bytes. `"19.99"` would then be stored as
/// 2,114,127,281.21. Up to three digits are let through, since real amounts too often have just those bytes.
fn check_decimal_bytes(bytes: &[u8], precision: usize) -> Result<(), Misfit> {
    let is_number = (bytes.len() > 3 || bytes.contains(&b'.'))
        && bytes.last().is_some_and(u8::is_ascii_digit)
        && bytes.len() > 2
        && Decimal::parse(bytes).is_some();
    let is_base64 =
        bytes.len().is_multiple_of(4) && bytes.ends_with(b"=") && text::base64(bytes).is_some();
    let digits = || {
        BigInt::from_signed_bytes_be(bytes)
            .magnitude()
            .to_string()
            .len()
    };
    let cause = if bytes.is_empty() {
        "is no number".into()
    } else if bytes.len() > MAX_DECIMAL_DIGITS || digits() > precision {
        format!("has more digits than the precision of {precision}")
    } else if is_number || is_base64 {
        "is another number than it looks like".into()
    } else {
        return Ok(());
    };
    Err(Misfit::new(format!(
        "on this route a string holds a decimal's bytes, and read so, {} {cause}; send the decimal as a JSON number",
        quote(bytes)
    )))
}

fn write_sized(bytes: &[u8], size: Option<usize>, out: &mut Vec<u8>) -> Result<(), Misfit> {
    match size {
        None => write_bytes(bytes, out),
        Some(size) if size == bytes.len() => out.extend_from_slice(bytes),
        Some(size) => {
            return Err(Misfit::new(format!(
                "expected {size} bytes, found {}",
                bytes.len()
            )));
        }
    }
    Ok(())
}

/// It is never rounded: an amount that does not fit is refused.
fn decimal(
    number: &Decimal,
    precision: usize,
    scale: usize,
    size: Option<usize>,
) -> Result<Vec<u8>, Misfit> {
    let Some(unscaled) = number.unscaled(scale as i64, precision.min(MAX_DECIMAL_DIGITS)) else {
        return Err(Misfit::new(format!(
            "the decimal may have {} digits before its point and {scale} after it",
            precision.saturating_sub(scale)
        )));
    };
    let bytes = unscaled.to_signed_bytes_be();
    let filler = if unscaled.sign() == Sign::Minus {
        0xff
    } else {
        0
    };
    let padding = size
        .unwrap_or(0)
        .min(MAX_DECIMAL_DIGITS)
        .saturating_sub(bytes.len());
    Ok([vec![filler; padding], bytes].concat())
}

fn uuid(text: &[u8]) -> Option<[u8; 16]> {
    let groups: Vec<_> = text.splitn(5, |&byte| byte == b'-').collect();
    let is_grouped = groups.iter().map(|group| group.len()).eq([8, 4, 4, 4, 12]);
    const_hex::decode_to_array(groups.concat())
        .ok()
        .filter(|_| is_grouped)
}

/// Digits that are finer than the unit are cut off, as Avro's own conversions do.
fn time(kind: &Kind, text: &str) -> Option<i64> {
    const DAY: i128 = 86_400 * 1000 * MILLISECOND;
    // jiff would pass over an offset here, or a date's time, and the value would change without a word.
    let offset = Pieces::parse(text)
        .ok()
        .and_then(|pieces| pieces.to_numeric_offset());
    let has_offset = offset.is_some();
    // jiff's own timestamps end before 9999-12-31, which is the usual open end.
    let since_epoch = |local: civil::DateTime| {
        local
            .duration_since(civil::date(1970, 1, 1).into())
            .as_nanos()
    };
    let (nanoseconds, unit) = match *kind {
        Kind::Timestamp(unit) => {
            let pieces = Pieces::parse(text).ok()?;
            let local = since_epoch(pieces.date().to_datetime(pieces.time()?));
            (
                local - i128::from(offset?.seconds()) * 1000 * MILLISECOND,
                unit,
            )
        }
        Kind::LocalTimestamp(unit) if !has_offset => (since_epoch(text.parse().ok()?), unit),
        Kind::Date if !text.contains(':') => {
            (since_epoch(text.parse::<civil::Date>().ok()?.into()), DAY)
        }
        Kind::Time(unit) if !text.contains(['-', '+']) => (
            text.parse::<civil::Time>()
                .ok()?
                .duration_since(civil::Time::midnight())
                .as_nanos(),
            unit,
        ),
        _ => return None,
    };
    nanoseconds.div_euclid(unit).try_into().ok()
}
