//! JSON as Jackson writes it. The REST proxies and Confluent's serializers hash those bytes, so keys must match them.

use std::borrow::Cow;

use super::{Object, elements, kind, string};
use crate::model::quote;

/// Writes a validated value again, without white space.
pub fn rewrite(raw: &[u8], out: &mut Vec<u8>) -> Result<(), String> {
    if let Some(object) = Object::parse(raw) {
        out.push(b'{');
        for (index, (name, value)) in object.0.iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            write_string(out, name);
            out.push(b':');
            rewrite(value, out)?;
        }
        out.push(b'}');
    } else if let Some(elements) = elements(raw) {
        out.push(b'[');
        for (index, element) in elements.enumerate() {
            out.extend((index > 0).then_some(b','));
            rewrite(element, out)?;
        }
        out.push(b']');
    } else if matches!(raw[0], b'"' | b'{') {
        let text = string(raw).ok_or_else(|| format!("a value is {}", kind(raw)))?;
        write_string(out, &text);
    } else if raw == b"-0" {
        out.push(b'0');
    } else if matches!(raw[0], b'-' | b'0'..=b'9') && raw.iter().any(|byte| b".eE".contains(byte)) {
        match String::from_utf8_lossy(raw).parse::<f64>() {
            Ok(fraction) if fraction.is_finite() => out.extend(java_double(fraction).bytes()),
            _ => return Err(format!("the number {} is out of range", quote(raw))),
        }
    } else {
        out.extend_from_slice(raw);
    }
    Ok(())
}

pub fn write_string(out: &mut Vec<u8>, text: &[u8]) {
    let start = out.len();
    super::write_string(out, text);
    if let Cow::Owned(escaped) = escape_surrogates(Cow::Borrowed(&out[start..])) {
        out.splice(start.., escaped);
    }
}

/// Jackson escapes each character that takes two of Java's `char`s, such as an emoji.
pub fn escape_surrogates(json: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    const FIRST_OF_FOUR_BYTES: u8 = 0xf0;
    if json.iter().all(|&byte| byte < FIRST_OF_FOUR_BYTES) {
        return json;
    }
    let Ok(text) = str::from_utf8(&json) else {
        return json;
    };
    let mut escaped = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        match character.encode_utf16(&mut [0; 2]) {
            [high, low] => escaped += &format!("\\u{high:04X}\\u{low:04X}"),
            _ => escaped.push(character),
        }
    }
    escaped.into_bytes().into()
}

/// Java's `Double.toString`.
fn java_double(number: f64) -> String {
    let with_point = |digits: &str| {
        if digits.contains('.') {
            digits.to_owned()
        } else {
            format!("{digits}.0")
        }
    };
    if number == 0.0 || (1e-3..1e7).contains(&number.abs()) {
        return with_point(&number.to_string());
    }
    let scientific = format!("{number:E}");
    let (mantissa, exponent) = scientific.split_once('E').unwrap_or((&scientific, "0"));
    format!("{}E{exponent}", with_point(mantissa))
}
