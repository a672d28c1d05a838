//! JSON without a tree: values stay the slices that were sent, so no digit or byte changes.

mod decimal;
pub mod jackson;
mod pointers;
mod scan;

use std::borrow::Cow;

pub use decimal::Decimal;
pub use pointers::{Found, Pointers, Slot};
pub use scan::{Error, Scanner};

/// Of an object that is taken apart, such as a CloudEvent or a row. Each member takes memory that no budget counts.
pub const MAX_MEMBERS: usize = 16_384;

/// The text of a validated string without its quotes, or of a number or boolean as sent.
/// `None` for null, objects, arrays and strings that hold half a surrogate pair.
pub fn scalar(raw: &[u8]) -> Option<Cow<'_, [u8]>> {
    match raw {
        [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => Some(Cow::Borrowed(inner)),
        [b'"', ..] => serde_json::from_slice::<String>(raw)
            .ok()
            .map(|text| Cow::Owned(text.into_bytes())),
        [b'{' | b'[' | b'n', ..] => None,
        _ => Some(Cow::Borrowed(raw)),
    }
}

/// Like [`scalar`], for strings only.
pub fn string(raw: &[u8]) -> Option<Cow<'_, [u8]>> {
    raw.starts_with(b"\"").then(|| scalar(raw)).flatten()
}

/// Whether UTF-8 text of unknown origin is exactly one value, and not a very deep one.
pub fn is_value(text: &[u8]) -> bool {
    let mut scanner = Scanner::new(text, 64);
    scanner.value().is_ok() && scanner.finish().is_ok()
}

pub fn is_null(raw: &[u8]) -> bool {
    raw == b"null"
}

/// The kind of a validated value, for messages.
pub fn kind(raw: &[u8]) -> &'static str {
    match raw.first() {
        Some(b'{') if Object::parse(raw).is_none() => "one over the limit of 16,384 members",
        Some(b'{') => "an object",
        Some(b'[') => "an array",
        Some(b'"') if scalar(raw).is_none() => "a string that is not valid Unicode",
        Some(b'"') => "a string",
        Some(b'n') => "null",
        Some(b't' | b'f') => "a boolean",
        _ => "a number",
    }
}

/// Appends `text` as a JSON string. Keys are written with it, so its escapes must not change.
pub fn write_string(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    let (plain, rest) = text.split_at(
        text.iter()
            .take_while(|byte| !matches!(byte, b'"' | b'\\' | 0..0x20))
            .count(),
    );
    out.extend_from_slice(plain);
    for &byte in rest {
        match byte {
            b'"' | b'\\' => out.extend([b'\\', byte]),
            0x08 => out.extend(b"\\b"),
            b'\t' => out.extend(b"\\t"),
            b'\n' => out.extend(b"\\n"),
            0x0c => out.extend(b"\\f"),
            b'\r' => out.extend(b"\\r"),
            0..0x20 => out.extend(format!("\\u{byte:04X}").bytes()),
            _ => out.push(byte),
        }
    }
    out.push(b'"');
}

/// The members of a validated object, in the order sent, with names unescaped.
#[derive(Clone, Debug, Default)]
pub struct Object<'a>(pub Vec<(Cow<'a, [u8]>, &'a [u8])>);

impl<'a> Object<'a> {
    /// `None` unless `raw` is an object within [`MAX_MEMBERS`].
    pub fn parse(raw: &'a [u8]) -> Option<Self> {
        let mut members = Vec::with_capacity(16);
        let read = Scanner::new(raw, usize::MAX).members(|scanner, name| {
            if members.len() == MAX_MEMBERS {
                return Err(scanner.expected("fewer members"));
            }
            members.push((name, scanner.value()?));
            Ok::<_, Error>(())
        });
        read.ok().map(|()| Self(members))
    }

    /// The member's value, null included.
    pub fn raw(&self, name: &[u8]) -> Option<&'a [u8]> {
        self.0
            .iter()
            .find(|(member, _)| **member == *name)
            .map(|(_, value)| *value)
    }

    /// The member's value, unless it is absent or null.
    pub fn get(&self, name: &str) -> Option<&'a [u8]> {
        self.raw(name.as_bytes()).filter(|raw| !is_null(raw))
    }

    pub fn text(&self, name: &str) -> Option<Cow<'a, [u8]>> {
        self.get(name).and_then(scalar)
    }

    pub fn names_twice(&self, name: &[u8]) -> bool {
        self.0
            .iter()
            .filter(|(member, _)| **member == *name)
            .count()
            > 1
    }

    /// Writes the object with some members replaced or added; all other values keep their text.
    pub fn write_with(&self, changes: &[(&str, &[u8])]) -> Vec<u8> {
        let changed = |name: &[u8]| {
            changes
                .iter()
                .find(|change| change.0.as_bytes() == name)
                .map(|change| change.1)
        };
        let kept = self
            .0
            .iter()
            .map(|(name, value)| (&**name, changed(name).unwrap_or(value)));
        let added = changes
            .iter()
            .map(|(name, value)| (name.as_bytes(), *value));
        let size: usize = kept
            .clone()
            .chain(added.clone())
            .map(|(name, value)| name.len() + value.len() + 4)
            .sum();
        let mut out = Vec::with_capacity(size + 2);
        out.push(b'{');
        for (name, value) in
            kept.chain(added.filter(|(name, value)| self.raw(name).is_none() && !is_null(value)))
        {
            if out.len() > 1 {
                out.push(b',');
            }
            write_string(&mut out, name);
            out.push(b':');
            out.extend_from_slice(value);
        }
        out.push(b'}');
        out
    }
}

/// The elements of a validated array, one at a time; `None` unless `raw` is an array.
pub fn elements(raw: &[u8]) -> Option<impl Iterator<Item = &[u8]> + Clone> {
    let mut scanner = Scanner::new(raw.strip_prefix(b"[")?, usize::MAX);
    Some(std::iter::from_fn(move || {
        let element = scanner.value().ok()?;
        scanner.eat(b',');
        Some(element)
    }))
}
