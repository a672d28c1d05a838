//! The events route: a body that is one event, or a list of them.

use super::{
    media::{Kind, Media, refuse_unannounced_compression},
    reader::{Draft, Reader},
};
use crate::{
    config::Split,
    json::{self, Found, Pointers, Scanner},
    model::{RequestError, reject},
    text,
};

pub fn decode(body: &[u8], media: &Media, out: &mut Reader) -> Result<(), RequestError> {
    match (&out.format.split, media.kind()) {
        (Split::List(pointer), _) => wrapped_list(pointer, body, media, out),
        (Split::Lines | Split::Auto, Kind::Ndjson) => ndjson(&Text::of(body, media, out)?, out),
        (Split::Lines, _) => plain_lines(body, out),
        (Split::None, Kind::Json) => {
            let text = media.text(body)?;
            let mut fields = Found::default();
            out.message(text, |out| {
                out.read_fields(text, &mut fields)?;
                out.push_read(draft(text), &fields)
            })
        }
        (Split::Auto, Kind::Json) => list_or_lines(&Text::of(body, media, out)?, out),
        (Split::Auto, Kind::Unstated) if looks_like_json(body) => {
            list_or_lines(&Text::of(body, media, out)?, out)
        }
        _ if media.starts_with("text/") => opaque(text::without_bom(body), out),
        _ => opaque(body, out),
    }
}

/// Reads one of the events that [`decode`] has cut a body into.
pub fn one_event(event: &[u8], media: &Media, out: &mut Reader) -> Result<(), RequestError> {
    let is_json = match (&out.format.split, media.kind()) {
        (Split::List(_), _)
        | (Split::Lines | Split::Auto, Kind::Ndjson)
        | (Split::None | Split::Auto, Kind::Json) => true,
        (Split::Auto, Kind::Unstated) => looks_like_json(event),
        _ => false,
    };
    if !is_json {
        return opaque(event, out);
    }
    let mut fields = Found::default();
    out.message(event, |out| {
        let text = media.text(event)?;
        out.read_fields(text, &mut fields)?;
        out.push_read(draft(text), &fields)
    })
}

/// A body that should be UTF-8.
struct Text<'a> {
    bytes: &'a [u8],
    /// Set where some of it is not, and each event must be checked by itself.
    unchecked: Option<&'a Media<'a>>,
}

impl<'a> Text<'a> {
    /// With a dead-letter topic, one event in another encoding must not take its neighbours with it.
    fn of(body: &'a [u8], media: &'a Media, out: &Reader) -> Result<Self, RequestError> {
        let error = match media.text(body) {
            Ok(bytes) => {
                return Ok(Self {
                    bytes,
                    unchecked: None,
                });
            }
            Err(error) => error,
        };
        refuse_unannounced_compression(body)?;
        if !out.format.has_dead_letters || text::wide_encoding(body).is_some() {
            return Err(error);
        }
        Ok(Self {
            bytes: text::without_bom(body),
            unchecked: Some(media),
        })
    }

    fn check(&self, event: &[u8]) -> Result<(), RequestError> {
        if let Some(media) = self.unchecked {
            media.text(event)?;
        }
        Ok(())
    }
}

fn draft(value: &[u8]) -> Draft<'_> {
    Draft {
        value: Some(value),
        ..Draft::default()
    }
}

fn opaque(value: &[u8], out: &mut Reader) -> Result<(), RequestError> {
    out.message(value, |out| out.push_unread(draft(value), Some(value)))
}

/// Broken JSON must be refused, not stored whole; but a log line such as `[warn] disk full` is no array.
fn looks_like_json(body: &[u8]) -> bool {
    match text::without_bom(body).trim_ascii_start() {
        [b'{', ..] | [0xff, 0xfe, b'{' | b'[', 0, ..] | [0xfe, 0xff, 0, b'{' | b'[', ..] => true,
        whole @ [b'[', rest @ ..] => {
            matches!(rest.trim_ascii_start(), [b'{' | b'"' | b'[', ..]) || json::is_value(whole)
        }
        _ => false,
    }
}

fn plain_lines(body: &[u8], out: &mut Reader) -> Result<(), RequestError> {
    refuse_unannounced_compression(body)?;
    if let Some(encoding) = text::wide_encoding(body) {
        reject!(
            UnsupportedEncoding,
            "the body is {encoding}; lines must be UTF-8"
        );
    }
    for line in text::lines(text::without_bom(body)) {
        opaque(line, out)?;
    }
    Ok(())
}

fn ndjson(text: &Text, out: &mut Reader) -> Result<(), RequestError> {
    let pointers = &out.format.pointers;
    let depth = out.limits.depth;
    let mut fields = Found::default();
    for line in text::lines(text.bytes) {
        out.message(line, |out| {
            text.check(line)?;
            pointers.read_whole(line, depth, &mut fields)?;
            out.push_read(draft(line), &fields)
        })?;
    }
    Ok(())
}

/// Many senders label NDJSON as JSON. With a dead-letter topic, a broken line of theirs is set aside too.
fn list_or_lines(text: &Text, out: &mut Reader) -> Result<(), RequestError> {
    let skip_value = |scanner: &mut Scanner| Ok(scanner.value().map(drop)?);
    if out.format.has_dead_letters
        && has_one_object_a_line(text.bytes)
        && each_value(out.scanner(text.bytes), skip_value).is_err()
    {
        return ndjson(text, out);
    }
    list(text, out)
}

/// An array or an indented document has lines that are no events, even if one of them is a whole object.
fn has_one_object_a_line(text: &[u8]) -> bool {
    let is_object = |line: &[u8]| line.starts_with(b"{") && json::is_value(line);
    let belongs_to_document = |line: &[u8]| matches!(line.trim_ascii(), b"{" | b"}" | b"]");
    !text.trim_ascii_start().starts_with(b"[")
        && text::lines(text).any(is_object)
        && !text::lines(text).any(belongs_to_document)
}

/// A JSON array, or values back to back.
fn list(text: &Text, out: &mut Reader) -> Result<(), RequestError> {
    let pointers = &out.format.pointers;
    let mut fields = Found::default();
    each_value(out.scanner(text.bytes), |scanner| {
        let value = pointers
            .read(scanner, &mut fields)
            .map_err(|error| out.here(error))?;
        out.message(value, |out| {
            text.check(value)?;
            out.push_read(draft(value), &fields)
        })
    })
}

/// Objects that each hold a list of events at `pointer`. What else they hold is not stored.
fn wrapped_list(
    pointer: &str,
    body: &[u8],
    media: &Media,
    out: &mut Reader,
) -> Result<(), RequestError> {
    let text = Text::of(body, media, out)?;
    let mut pointers = Pointers::default();
    let slot = pointers
        .add(pointer)
        .expect("the pointer was checked when the topic was built");
    let mut found = Found::default();
    each_value(out.scanner(text.bytes), |scanner| {
        pointers.read(scanner, &mut found)?;
        match found.get(slot) {
            _ if found.twice().is_some() => reject!(Malformed, "the body names {pointer} twice"),
            Some(bytes @ [b'[', ..]) => list(&Text { bytes, ..text }, out),
            Some(other) => reject!(
                Malformed,
                "{pointer} is {}; the topic's `split` expects the list of events there",
                json::kind(other)
            ),
            None => reject!(
                Malformed,
                "{pointer} is missing; the topic's `split` expects the list of events there"
            ),
        }
    })
}

/// Calls `read` at each element of an array, or else at each of the values that stand back to back.
pub fn each_value<'t>(
    mut scanner: Scanner<'t>,
    mut read: impl FnMut(&mut Scanner<'t>) -> Result<(), RequestError>,
) -> Result<(), RequestError> {
    match scanner.peek() {
        None => reject!(EmptyBody, "the body holds only white space"),
        Some(b'[') => scanner.elements(read)?,
        Some(_) => {
            read(&mut scanner)?;
            // Debezium's tombstones stand among its objects as the word null.
            while matches!(scanner.peek(), Some(b'{' | b'n')) {
                read(&mut scanner)?;
            }
        }
    }
    Ok(scanner.finish()?)
}
