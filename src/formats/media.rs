//! What `Content-Type` says about a body.

use http::{HeaderMap, header::CONTENT_TYPE};

use crate::{
    model::{RequestError, quote, reject},
    text,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Json,
    Ndjson,
    /// No type, or the form type that curl and syslog-ng send by default.
    Unstated,
    Other,
}

pub struct Media<'a> {
    /// The type without parameters, in the sender's letter case.
    essence: &'a str,
    charset: Option<&'a str>,
}

impl<'a> Media<'a> {
    pub fn of(headers: &'a HeaderMap) -> Self {
        Self::parse(
            headers
                .get(CONTENT_TYPE)
                .map_or("", |value| value.to_str().unwrap_or("?")),
        )
    }

    pub fn parse(content_type: &'a str) -> Self {
        let mut parts = content_type.split(';').map(str::trim);
        let essence = parts.next().unwrap_or_default();
        let charset = parts
            .filter_map(|part| part.split_once('='))
            .find(|(name, _)| name.eq_ignore_ascii_case("charset"));
        Self {
            essence,
            charset: charset.map(|(_, value)| value.trim_matches('"')),
        }
    }

    pub fn essence(&self) -> &'a str {
        self.essence
    }

    pub fn starts_with(&self, prefix: &str) -> bool {
        self.essence
            .get(..prefix.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    }

    pub fn kind(&self) -> Kind {
        let suffix = self.essence.rsplit(['/', '+']).next().unwrap_or_default();
        let is = |names: &[&str]| names.iter().any(|name| suffix.eq_ignore_ascii_case(name));
        if is(&["json"]) {
            Kind::Json
        } else if is(&[
            "x-ndjson",
            "ndjson",
            "jsonl",
            "x-jsonl",
            "jsonlines",
            "x-jsonlines",
        ]) {
            Kind::Ndjson
        } else if is(&["", "x-www-form-urlencoded"]) {
            Kind::Unstated
        } else {
            Kind::Other
        }
    }

    /// The body without a byte-order mark, if it is UTF-8.
    pub fn text<'b>(&self, body: &'b [u8]) -> Result<&'b [u8], RequestError> {
        let is_utf8 = |charset: &str| {
            ["utf-8", "utf8"]
                .iter()
                .any(|name| charset.eq_ignore_ascii_case(name))
        };
        // Some clients label everything ISO-8859-1. That is harmless while the bytes are ASCII.
        if let Some(charset) = self
            .charset
            .filter(|charset| !is_utf8(charset) && !text::without_bom(body).is_ascii())
        {
            reject!(
                UnsupportedEncoding,
                "the body's charset is {}; it must be UTF-8",
                quote(charset)
            );
        }
        match text::utf8(body) {
            Ok(text) => Ok(text.as_bytes()),
            Err(why) => {
                refuse_unannounced_compression(body)?;
                reject!(UnsupportedEncoding, "the body {why}")
            }
        }
    }
}

/// GitHub by default, and Slack for interactions, send their JSON as the one field of a form.
pub fn form_payload(headers: &HeaderMap, body: &[u8]) -> Option<Vec<u8>> {
    if !Media::of(headers).starts_with("application/x-www-form-urlencoded") || body.contains(&b'&')
    {
        return None;
    }
    let encoded = body.strip_prefix(b"payload=")?;
    let spaced = Vec::from_iter(
        encoded
            .iter()
            .map(|&byte| if byte == b'+' { b' ' } else { byte }),
    );
    Some(percent_encoding::percent_decode(&spaced).collect())
}

/// Compressed bytes that are cut at their line feeds would be stored as junk.
pub fn refuse_unannounced_compression(body: &[u8]) -> Result<(), RequestError> {
    let magic_numbers: [(&[u8], &str); 4] = [
        (b"\x1f\x8b", "gzip"),
        (b"\x28\xb5\x2f\xfd", "zstd"),
        (b"\x04\x22\x4d\x18", "lz4"),
        (b"\xff\x06\0\0sNaPpY", "snappy"),
    ];
    let is_zlib = matches!(body, [0x78, 0x01 | 0x9c | 0xda, ..]) && str::from_utf8(body).is_err();
    let found = magic_numbers
        .iter()
        .find(|(magic, _)| body.starts_with(magic))
        .map(|(_, name)| *name);
    if let Some(name) = found.or(is_zlib.then_some("deflate")) {
        reject!(
            UnsupportedEncoding,
            "the body is {name}, but `Content-Encoding` does not say so"
        );
    }
    Ok(())
}
