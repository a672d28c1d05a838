//! The records route: `{"records":[...]}`, where each record spells out its parts.

use std::borrow::Cow;

use super::reader::{Draft, Reader};
use crate::{
    json::{self, Found, Scanner},
    model::{RequestError, quote, reject, suggest},
    routing::{KeyText, Named},
    text,
};

pub const MEMBERS: [&str; 10] = [
    "key",
    "key_base64",
    "value",
    "value_text",
    "value_base64",
    "tombstone",
    "headers",
    "timestamp",
    "partition",
    "id",
];

/// Bounds the work and memory that one record's headers can ask for.
const MAX_HEADERS: usize = 1000;

pub fn decode(text: &[u8], out: &mut Reader) -> Result<(), RequestError> {
    let mut fields = Found::default();
    each_record(text, &[], out, |scanner, out| {
        let (original, members) = read_members(scanner, &MEMBERS, out, &mut fields)?;
        out.message(original, |out| push(members?, &fields, out))
    })
}

fn push(
    members: [Option<&[u8]>; 10],
    fields: &Found,
    out: &mut Reader,
) -> Result<(), RequestError> {
    let value = members[2];
    let [
        key,
        key_base64,
        _,
        text,
        base64,
        tombstone,
        headers,
        timestamp,
        partition,
        id,
    ] = members.map(present);
    let key = match (key, key_base64) {
        (Some(_), Some(_)) => reject!(Malformed, "give `key` or `key_base64`, not both"),
        (Some(raw @ [b'{', ..]), _) if out.format.has_key_schema => Some(KeyText::literal(raw)),
        (Some(raw), _) => Some(scalar_key(raw)?),
        (_, raw) => raw
            .map(|raw| binary(raw, "key_base64").map(KeyText::bytes))
            .transpose()?,
    };
    let tombstone = match tombstone {
        None | Some(b"false") => false,
        Some(b"true") => true,
        Some(other) => reject!(
            Malformed,
            "`tombstone` is {}; it must be true or false",
            json::kind(other)
        ),
    };
    let id = id
        .map(|raw| json::scalar(raw).map_or_else(|| string(raw, "id"), Ok))
        .transpose()?;
    let id = id
        .as_deref()
        .filter(|id| !id.is_empty())
        .map(|id| [id, b""]);
    let headers = header_list(
        headers,
        &["name", "value", "value_base64"],
        |name, [_, text, base64]| match (text, base64) {
            (Some(_), Some(_)) => reject!(
                Malformed,
                "the header {} has both `value` and `value_base64`",
                quote(name)
            ),
            (Some(text), _) => string(text, "headers.value").map(Some),
            (_, base64) => base64
                .map(|raw| binary(raw, "headers.value_base64").map(Cow::Owned))
                .transpose(),
        },
    )?;
    let timestamp = number(timestamp, "timestamp")?;
    let partition = number(partition, "partition")?;
    let draft = Draft {
        key,
        id,
        headers: &headers,
        timestamp,
        partition,
        ..Draft::default()
    };
    // Generated Java clients write `"value":null` beside whichever other member is set.
    let value = if text.or(base64).is_some() || tombstone {
        present(value)
    } else {
        value
    };
    let bytes = match (value, text, base64, tombstone) {
        (Some(_), None, None, false) | (None, None, None, true) => {
            return out.push_read(Draft { value, ..draft }, fields);
        }
        (None, Some(raw), None, false) => string(raw, "value_text")?,
        (None, None, Some(raw), false) => binary(raw, "value_base64")?.into(),
        _ => reject!(
            Malformed,
            "a record has exactly one of `value`, `value_text`, `value_base64` and `\"tombstone\":true`"
        ),
    };
    out.push_unread(
        Draft {
            value: Some(&bytes),
            ..draft
        },
        Some(&bytes),
    )
}

/// Calls `read` at each element of the body's `records`. Members in `ignored` may stand beside it.
pub fn each_record<'t>(
    text: &'t [u8],
    ignored: &[&str],
    out: &mut Reader,
    mut read: impl FnMut(&mut Scanner<'t>, &mut Reader) -> Result<(), RequestError>,
) -> Result<(), RequestError> {
    let mut scanner = out.scanner(text);
    let mut seen = false;
    scanner.members(|scanner, name| match &*name {
        b"records" if std::mem::replace(&mut seen, true) => {
            reject!(Malformed, "the member `records` is named twice")
        }
        b"records" => scanner.elements(|scanner| read(scanner, out)),
        name if ignored.iter().any(|ignored| ignored.as_bytes() == name) => {
            Ok(scanner.value().map(drop)?)
        }
        name => reject!(
            Malformed,
            "unknown member {}; the body is {{\"records\":[...]}}",
            quote(name)
        ),
    })?;
    scanner.finish()?;
    if !seen {
        reject!(EmptyBody, "the body has no `records`");
    }
    Ok(())
}

/// The raw value of each known member, or what is wrong with the names.
pub type Members<'t, const N: usize> = Result<[Option<&'t [u8]>; N], RequestError>;

/// Reads one record, and fills `fields` from its `value` in the same pass. Returns the record's text too.
pub fn read_members<'t, const N: usize>(
    scanner: &mut Scanner<'t>,
    known: &[&str; N],
    out: &Reader,
    fields: &mut Found<'t>,
) -> Result<(&'t [u8], Members<'t, N>), RequestError> {
    let mut members = Ok([None; N]);
    fields.clear();
    let original = scanner.capture(|scanner| {
        scanner.members(|scanner, name| {
            let raw = if *name == *b"value" {
                out.format.pointers.read(scanner, fields)
            } else {
                scanner.value()
            }?;
            note(&mut members, known, &name, raw);
            Ok::<_, json::Error>(())
        })
    });
    Ok((original.map_err(|error| out.here(error))?, members))
}

/// The raw value of each known member of a validated object. `what` names it in an error.
pub fn known_members<'t, const N: usize>(
    raw: &'t [u8],
    known: &[&str; N],
    what: &str,
) -> Members<'t, N> {
    let Some(object) = json::Object::parse(raw) else {
        reject!(
            Malformed,
            "{what} must be an object, not {}",
            json::kind(raw)
        )
    };
    let mut members = Ok([None; N]);
    for (name, raw) in &object.0 {
        note(&mut members, known, name, raw);
    }
    members.map_err(|error| error.within(what))
}

fn note<'t, const N: usize>(
    members: &mut Members<'t, N>,
    known: &[&str; N],
    name: &[u8],
    raw: &'t [u8],
) {
    let Ok(values) = members else { return };
    let error = match known.iter().position(|known| known.as_bytes() == name) {
        Some(index) if values[index].replace(raw).is_none() => return,
        Some(index) => format!("the member `{}` is named twice", known[index]),
        None => format!(
            "unknown member {}; {}",
            quote(name),
            suggest(&String::from_utf8_lossy(name), known)
        ),
    };
    *members = Err(RequestError::new(crate::model::ErrorCode::Malformed, error));
}

/// Reads a list of header objects whose first known member is the name. `value` decodes the rest.
pub fn header_list<'t, const N: usize>(
    list: Option<&'t [u8]>,
    known: &[&str; N],
    value: impl Fn(&[u8], [Option<&'t [u8]>; N]) -> Result<Option<Cow<'t, [u8]>>, RequestError>,
) -> Result<Vec<Named<'t>>, RequestError> {
    let Some(list) = list else {
        return Ok(Vec::new());
    };
    let Some(items) = json::elements(list) else {
        reject!(
            Malformed,
            "`headers` is {}; it must be a list",
            json::kind(list)
        )
    };
    let header = |(index, raw)| {
        if index == MAX_HEADERS {
            reject!(
                EventTooLarge,
                "`headers` has more than the limit of {MAX_HEADERS}"
            );
        }
        let members = known_members(raw, known, &format!("header {index}"))?.map(present);
        let Some(name) = members[0].and_then(json::string) else {
            reject!(Malformed, "header {index} needs `{}` as a string", known[0])
        };
        Ok((name.clone(), value(&name, members)?))
    };
    items.enumerate().map(header).collect()
}

/// An optional member that is null counts as absent.
pub fn present(raw: Option<&[u8]>) -> Option<&[u8]> {
    raw.filter(|raw| !json::is_null(raw))
}

pub fn scalar_key(raw: &[u8]) -> Result<KeyText<'_>, RequestError> {
    let Some(key) = KeyText::from_json(raw) else {
        reject!(
            InvalidKey,
            "`key` is {}; it must be a string, number or boolean",
            json::kind(raw)
        )
    };
    Ok(key)
}

pub fn string<'t>(raw: &'t [u8], member: &str) -> Result<Cow<'t, [u8]>, RequestError> {
    let Some(text) = json::string(raw) else {
        reject!(
            Malformed,
            "`{member}` is {}; it must be a string",
            json::kind(raw)
        )
    };
    Ok(text)
}

pub fn binary(raw: &[u8], member: &str) -> Result<Vec<u8>, RequestError> {
    let Some(bytes) = text::base64(&string(raw, member)?) else {
        reject!(Malformed, "`{member}` is not standard base64")
    };
    Ok(bytes)
}

pub fn number<T: std::str::FromStr>(
    raw: Option<&[u8]>,
    member: &str,
) -> Result<Option<T>, RequestError> {
    let Some(raw) = raw else { return Ok(None) };
    match std::str::from_utf8(raw)
        .ok()
        .and_then(|text| text.parse().ok())
    {
        None => reject!(
            Malformed,
            "`{member}` is {}; it must be a whole number in its range",
            quote(raw)
        ),
        number => Ok(number),
    }
}
