//! The events route: a body that is one event, or a list of them.

use super::{
    assemble::{Assembler, Draft},
    media::{Kind, Media},
};
use crate::{
    config::Split,
    json::{self, Found, Scanner},
    model::{RequestError, reject},
    text,
};

pub fn decode(body: &[u8], media: &Media, out: &mut Assembler) -> Result<(), RequestError> {
    let kind = media.kind();
    match (out.decoder.split, kind) {
        (Split::Lines | Split::Auto, Kind::Ndjson) => ndjson(media.text(body)?, out),
        (Split::Lines, _) => {
            if let Some(encoding) = text::wide_encoding(body) {
                reject!(
                    UnsupportedEncoding,
                    "the body is {encoding}; lines must be UTF-8"
                );
            }
            text::lines(text::without_bom(body)).try_for_each(|line| opaque(line, out))
        }
        (Split::None, Kind::Json) => {
            let (text, mut fields) = (media.text(body)?, Found::default());
            out.message(text, |out| {
                out.read_fields(text, &mut fields)
                    .and_then(|_| out.push_read(draft(text), &fields))
            })
        }
        (Split::Auto, Kind::Json) => list(media.text(body)?, out),
        (Split::Auto, Kind::Unstated) if looks_like_json(body) => list(media.text(body)?, out),
        _ if media.starts_with("text/") => opaque(text::without_bom(body), out),
        _ => opaque(body, out),
    }
}

fn draft(value: &[u8]) -> Draft<'_> {
    Draft {
        value: Some(value),
        ..Draft::default()
    }
}

fn opaque(value: &[u8], out: &mut Assembler) -> Result<(), RequestError> {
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

fn ndjson(text: &[u8], out: &mut Assembler) -> Result<(), RequestError> {
    let (decoder, depth, mut fields) = (out.decoder, out.context.limits.depth, Found::default());
    text::lines(text).try_for_each(|line| {
        out.message(line, |out| {
            decoder.pointers.read_whole(line, depth, &mut fields)?;
            out.push_read(draft(line), &fields)
        })
    })
}

/// A JSON array, or values back to back.
fn list(text: &[u8], out: &mut Assembler) -> Result<(), RequestError> {
    let (decoder, mut fields) = (out.decoder, Found::default());
    each_value(out.scanner(text), |scanner| {
        let value = decoder
            .pointers
            .read(scanner, &mut fields)
            .map_err(|error| out.here(error))?;
        out.message(value, |out| out.push_read(draft(value), &fields))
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
