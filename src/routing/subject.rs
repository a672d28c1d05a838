//! What templates and conditions can read of an event.

use std::{borrow::Cow, fmt};

use http::{HeaderMap, HeaderName};

use crate::{
    json::{Found, Pointers, Slot},
    model::Claims,
};

pub type Named<'a> = (Cow<'a, [u8]>, Option<Cow<'a, [u8]>>);

/// What an entrance's `destination` calls the parts of a changed table's name. They are kept among the attributes,
/// whose own names cannot hold a colon.
pub const TABLE_PARTS: [&str; 3] = ["cdc:database", "cdc:schema", "cdc:table"];

#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub fields: &'a Found<'a>,
    /// `None` for a tombstone.
    pub value: Option<&'a [u8]>,
    pub record_headers: &'a [Named<'a>],
    pub request_headers: &'a HeaderMap,
    /// CloudEvents attributes, named without a prefix.
    pub attributes: &'a [Named<'a>],
    /// `None` where nobody sends the event, as in `keyway plan` or an admin's dry run.
    pub caller: Option<&'a Claims>,
}

/// One place in an event.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Field(Slot, String),
    Header(HeaderName),
    Attribute(String),
    Caller(String),
}

/// What an event has at a [`Source`].
#[derive(Clone, Copy)]
pub enum Reading<'a> {
    Absent,
    Json(&'a [u8]),
    Text(&'a [u8]),
}

impl Source {
    pub fn field(pointer: &str, pointers: &mut Pointers) -> Result<Self, String> {
        Ok(Self::Field(pointers.add(pointer)?, pointer.to_owned()))
    }

    pub fn header(name: &str) -> Result<Self, String> {
        readable_header(name).map(Self::Header)
    }

    pub fn attribute(name: &str) -> Result<Self, String> {
        let valid = is_attribute_name(name.as_bytes()).then(|| Self::Attribute(name.to_owned()));
        valid.ok_or_else(|| {
            format!("`{name}` is not a CloudEvents attribute name, which has only a-z and 0-9")
        })
    }

    pub fn caller(claim: &str) -> Result<Self, String> {
        if claim.is_empty() {
            return Err("name a claim, as in `caller:name` or `caller:tenant`".into());
        }
        Ok(Self::Caller(claim.to_owned()))
    }

    /// Null counts as absent. A record's own header hides the request's.
    pub fn read<'a>(&self, subject: &Subject<'a>) -> Reading<'a> {
        let named = |list: &'a [Named<'a>], name: &str| {
            list.iter()
                .find(|(own, _)| own.eq_ignore_ascii_case(name.as_bytes()))
        };
        let reading = match self {
            Self::Field(slot, _) => subject
                .fields
                .get(*slot)
                .filter(|raw| *raw != b"null")
                .map(Reading::Json),
            Self::Header(name) => match named(subject.record_headers, name.as_str()) {
                Some((_, value)) => value.as_deref().map(Reading::Text),
                None => subject
                    .request_headers
                    .get(name)
                    .map(|value| Reading::Text(value.as_bytes())),
            },
            Self::Attribute(name) => named(subject.attributes, name)
                .and_then(|(_, value)| value.as_deref())
                .map(Reading::Text),
            Self::Caller(claim) => subject
                .caller
                .and_then(|caller| caller.get(claim))
                .map(|value| Reading::Text(value.as_bytes())),
        };
        reading.unwrap_or(Reading::Absent)
    }
}

/// What is read from a header ends up in records, reports or the fleet topic, so it must be no credential.
pub fn readable_header(name: &str) -> Result<HeaderName, String> {
    let header: HeaderName = name
        .parse()
        .map_err(|_| format!("`{name}` is not a header name"))?;
    match header.as_str() {
        "authorization" | "proxy-authorization" | "cookie" => Err(format!(
            "`{name}` carries credentials, which do not belong in a record; use another header"
        )),
        _ => Ok(header),
    }
}

pub fn is_attribute_name(name: &[u8]) -> bool {
    !name.is_empty()
        && name
            .iter()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

// Fingerprints hold this text, so it must not change.
impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(_, pointer) => out.write_str(pointer),
            Self::Header(name) => write!(out, "header:{name}"),
            Self::Attribute(name) if TABLE_PARTS.contains(&name.as_str()) => out.write_str(name),
            Self::Attribute(name) => write!(out, "ce:{name}"),
            Self::Caller(claim) => write!(out, "caller:{claim}"),
        }
    }
}

impl<'a> Reading<'a> {
    pub fn text(self) -> Option<Cow<'a, [u8]>> {
        match self {
            Reading::Absent => None,
            Reading::Json(raw) => crate::json::scalar(raw),
            Reading::Text(text) => Some(Cow::Borrowed(text)),
        }
    }
}
