//! Templates such as `{/merchant}.{header:Region}`, which build a key from parts of an event.

use std::{borrow::Cow, fmt};

use http::HeaderName;

use super::subject::{Reading, Source, Subject, TABLE_PARTS};
use crate::{
    json::{self, Pointers},
    model::{RequestError, reject, suggest},
};

#[derive(Clone, Debug)]
pub(super) enum Part {
    Text(String),
    FirstOf(Vec<Source>),
}

#[derive(Clone, Debug)]
pub struct Template(pub(super) Vec<Part>);

/// A key before `key_encoding` is applied.
#[derive(Clone, Debug)]
pub struct KeyText<'a> {
    pub text: Cow<'a, [u8]>,
    pub kind: KeyKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyKind {
    String,
    /// A JSON number, boolean or document, which `key_encoding: json` puts no quotes around.
    Literal,
    /// The very bytes to store, whatever the encoding.
    Bytes,
}

impl<'a> KeyText<'a> {
    pub fn string(text: impl Into<Cow<'a, [u8]>>) -> Self {
        Self {
            text: text.into(),
            kind: KeyKind::String,
        }
    }

    pub fn literal(text: impl Into<Cow<'a, [u8]>>) -> Self {
        Self {
            text: text.into(),
            kind: KeyKind::Literal,
        }
    }

    pub fn bytes(text: impl Into<Cow<'a, [u8]>>) -> Self {
        Self {
            text: text.into(),
            kind: KeyKind::Bytes,
        }
    }

    /// `None` unless `raw` is a string, a number or a boolean.
    pub fn from_json(raw: &'a [u8]) -> Option<Self> {
        let text = json::scalar(raw)?;
        Some(if raw.starts_with(b"\"") {
            Self::string(text)
        } else {
            Self::literal(text)
        })
    }
}

impl Template {
    pub fn parse(text: &str, pointers: &mut Pointers) -> Result<Self, String> {
        let template = Self::parse_key(text, pointers)?;
        if template.reads_caller() {
            return Err("only `key`, `destination`, `pace.by` and rules can read `caller:`".into());
        }
        Ok(template)
    }

    pub fn parse_key(text: &str, pointers: &mut Pointers) -> Result<Self, String> {
        let template = Self::parse_destination(text, pointers)?;
        if template.reads_table_name() {
            return Err("only an entrance's `destination` can read `cdc:`".into());
        }
        Ok(template)
    }

    pub fn reads_table_name(&self) -> bool {
        let is_table_part = |source: &Source| matches!(source, Source::Attribute(name) if TABLE_PARTS.contains(&name.as_str()));
        self.0
            .iter()
            .any(|part| matches!(part, Part::FirstOf(sources) if sources.iter().any(is_table_part)))
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.0.iter().flat_map(|part| match part {
            Part::FirstOf(sources) => sources.as_slice(),
            Part::Text(_) => &[],
        })
    }

    pub fn headers(&self) -> impl Iterator<Item = &HeaderName> {
        self.sources().filter_map(|source| match source {
            Source::Header(name) => Some(name),
            _ => None,
        })
    }

    /// Whether it gives this text for some event.
    pub fn could_give(&self, text: &str) -> bool {
        let pattern = String::from_iter(self.0.iter().map(|part| match part {
            Part::Text(text) => text.as_str(),
            Part::FirstOf(_) => "*",
        }));
        crate::text::matches_pattern(&pattern, text)
    }

    /// The text that stands before the first part, and the text between and after the parts.
    pub fn fixed_texts(&self) -> (&str, impl Iterator<Item = &str>) {
        let prefix = match self.0.first() {
            Some(Part::Text(text)) => text.as_str(),
            _ => "",
        };
        let texts = self.0.iter().filter_map(|part| match part {
            Part::Text(text) => Some(text.as_str()),
            Part::FirstOf(_) => None,
        });
        (prefix, texts)
    }

    pub fn parse_destination(mut rest: &str, pointers: &mut Pointers) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut text = String::new();
        while let Some(brace) = rest.find(['{', '}']) {
            text.push_str(&rest[..brace]);
            rest = &rest[brace..];
            if rest.starts_with("{{") || rest.starts_with("}}") {
                text.push_str(&rest[..1]);
                rest = &rest[2..];
                continue;
            }
            let enclosed = rest.strip_prefix('{').and_then(|open| open.split_once('}'));
            let (inside, after) =
                enclosed.ok_or("a brace has no partner; write `{{` or `}}` for a brace itself")?;
            parts.extend((!text.is_empty()).then(|| Part::Text(std::mem::take(&mut text))));
            parts.push(Part::FirstOf(
                inside
                    .split('|')
                    .map(|name| source(name.trim(), pointers))
                    .collect::<Result<_, _>>()?,
            ));
            rest = after;
        }
        if parts.is_empty() {
            let name = rest.trim_start_matches('/');
            return Err(format!(
                "this template is the same for every event; to read a field, write \"{{/{name}}}\""
            ));
        }
        text.push_str(rest);
        parts.extend((!text.is_empty()).then_some(Part::Text(text)));
        let template = Self(parts);
        template.check_place_of_caller()?;
        Ok(template)
    }

    /// Whether the key fixes the value at `source`. One of several alternatives does not count.
    pub fn depends_on(&self, source: &Source) -> bool {
        self.0.iter().any(|part| matches!(part, Part::FirstOf(sources) if sources == std::slice::from_ref(source)))
    }

    /// Whether the key is exactly the value at `source`.
    pub fn is_only(&self, source: &Source) -> bool {
        self.0.len() == 1 && self.depends_on(source)
    }

    /// Whether two parts touch, so that nothing in the key says where the first one ends.
    pub fn has_adjacent_parts(&self) -> bool {
        self.0
            .windows(2)
            .any(|pair| matches!(pair, [Part::FirstOf(_), Part::FirstOf(_)]))
    }

    /// The value at `source` if the key is cut at the first occurrence of each separator.
    /// Parts are not escaped, so `x.y.z` can come from `x` and `y.z`, and also from `x.y` and `z`.
    pub fn first_reading<'a>(&self, key: &'a [u8], source: &Source) -> Option<&'a [u8]> {
        let is_source = |part: &Part| matches!(part, Part::FirstOf(sources) if sources == std::slice::from_ref(source));
        self.part_of(key, self.0.iter().position(is_source)?)
    }

    /// For each part of `other` that reads the event, the place of the same part here.
    pub(super) fn places_of(&self, other: &Template) -> Option<Vec<usize>> {
        let text = |part: &Part| match part {
            Part::FirstOf(sources) => Some(alternatives(sources)),
            Part::Text(_) => None,
        };
        let place = |wanted: String| {
            self.0
                .iter()
                .position(|own| text(own).as_ref() == Some(&wanted))
        };
        other.0.iter().filter_map(text).map(place).collect()
    }

    /// The value of the part at this place, by the same reading.
    pub(super) fn part_of<'a>(&self, key: &'a [u8], place: usize) -> Option<&'a [u8]> {
        let mut rest = key;
        for (index, part) in self.0.iter().enumerate() {
            if let Part::Text(text) = part {
                rest = rest.strip_prefix(text.as_bytes())?;
                continue;
            }
            let length = match &self.0[index + 1..] {
                [] => rest.len(),
                [Part::Text(ending)] => rest.len().checked_sub(ending.len())?,
                [Part::Text(separator), ..] if let &[byte] = separator.as_bytes() => {
                    1 + rest.get(1..)?.iter().position(|&own| own == byte)?
                }
                [Part::Text(separator), ..] => {
                    1 + memchr::memmem::find(rest.get(1..)?, separator.as_bytes())?
                }
                [Part::FirstOf(_), ..] => return None,
            };
            let value = rest.split_off(..length)?;
            if index == place {
                return Some(value);
            }
        }
        None
    }

    /// For each part that reads only fields, the top-level member that each of its alternatives is in.
    pub fn top_level_fields(&self) -> impl Iterator<Item = Vec<String>> {
        let member = |source: &Source| match source {
            Source::Field(_, pointer) => Some(
                pointer
                    .split('/')
                    .nth(1)?
                    .replace("~1", "/")
                    .replace("~0", "~"),
            ),
            Source::Header(_) | Source::Attribute(_) | Source::Caller(_) => None,
        };
        self.0.iter().filter_map(move |part| match part {
            Part::FirstOf(sources) => sources.iter().map(member).collect(),
            Part::Text(_) => None,
        })
    }

    /// A key of one plain part borrows from the event; others are joined in `joined`.
    pub fn render<'a>(
        &self,
        subject: &Subject<'a>,
        joined: &'a mut Vec<u8>,
    ) -> Result<KeyText<'a>, RequestError> {
        if let [Part::FirstOf(sources)] = self.0.as_slice() {
            return first_present(sources, subject);
        }
        joined.clear();
        for part in &self.0 {
            match part {
                Part::Text(text) => joined.extend_from_slice(text.as_bytes()),
                Part::FirstOf(sources) => {
                    joined.extend_from_slice(&first_present(sources, subject)?.text)
                }
            }
        }
        Ok(KeyText::string(joined.as_slice()))
    }
}

fn source(name: &str, pointers: &mut Pointers) -> Result<Source, String> {
    match name.split_once(':') {
        Some(("header", header)) => Source::header(header),
        Some(("caller", claim)) => Source::caller(claim),
        Some(("ce", attribute)) => Source::attribute(attribute),
        Some(("cdc", _)) if TABLE_PARTS.contains(&name) => Ok(Source::Attribute(name.to_owned())),
        Some(("cdc", _)) => Err(format!(
            "`{name}` is unknown; {}",
            suggest(name, &TABLE_PARTS)
        )),
        _ => Source::field(name, pointers),
    }
}

fn first_present<'a>(
    sources: &[Source],
    subject: &Subject<'a>,
) -> Result<KeyText<'a>, RequestError> {
    for source in sources {
        let key = match source.read(subject) {
            Reading::Absent => continue,
            Reading::Text(text) => KeyText::string(text),
            Reading::Json(raw) => match KeyText::from_json(raw) {
                Some(key) => key,
                None => reject!(
                    InvalidKey,
                    "{source} is {}; it must be a string, number or boolean",
                    json::kind(raw)
                ),
            },
        };
        if key.text.is_empty() {
            reject!(MissingKey, "{source} is empty");
        }
        return Ok(key);
    }
    reject!(MissingKey, "{} is missing or null", alternatives(sources))
}

fn alternatives(sources: &[Source]) -> String {
    sources
        .iter()
        .map(Source::to_string)
        .collect::<Vec<_>>()
        .join("|")
}

// Fingerprints hold this text, so it must not change.
impl fmt::Display for Template {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            Part::Text(text) => out.write_str(&text.replace('{', "{{").replace('}', "}}")),
            Part::FirstOf(sources) => write!(out, "{{{}}}", alternatives(sources)),
        })
    }
}
