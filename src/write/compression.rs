//! Decompresses a body, taking memory from the budget before it is used.

use std::io::{self, Read};

use bytes::Bytes;
use http::{HeaderMap, header};

use crate::{
    model::{ErrorCode, RequestError, quote, reject},
    write::budget::Permit,
};

/// Twice the 8 MiB that RFC 9659 allows a zstd window in HTTP.
const ZSTD_WINDOW_LOG: u32 = 24;
const INFLATE_STEP: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of(headers: &HeaderMap) -> Result<Self, RequestError> {
        let values: Vec<_> = headers
            .get_all(header::CONTENT_ENCODING)
            .iter()
            .map(|value| value.as_bytes().to_ascii_lowercase())
            .collect();
        match &*values.join(&b',') {
            b"" | b"identity" => Ok(Self::None),
            b"gzip" | b"x-gzip" => Ok(Self::Gzip),
            b"zstd" => Ok(Self::Zstd),
            other => {
                reject!(
                    UnsupportedEncoding,
                    "`Content-Encoding` is {}; gzip and zstd are supported",
                    quote(other)
                )
            }
        }
    }

    pub fn undo(
        self,
        sent: Bytes,
        limit: usize,
        permit: &mut Permit,
    ) -> Result<Bytes, RequestError> {
        let (name, reader): (_, io::Result<Box<dyn Read>>) = match self {
            Self::None => return Ok(sent),
            Self::Gzip => (
                "gzip",
                Ok(Box::new(flate2::bufread::MultiGzDecoder::new(&sent[..]))),
            ),
            Self::Zstd => ("zstd", zstd_reader(&sent)),
        };
        let broken = |error| {
            RequestError::new(
                ErrorCode::Malformed,
                format!("the body is not valid {name}: {error}"),
            )
        };
        let mut reader = reader.map_err(broken)?;
        let mut body = Vec::new();
        loop {
            permit.cover_body(body.len() + INFLATE_STEP)?;
            let read = reader
                .by_ref()
                .take(INFLATE_STEP as u64)
                .read_to_end(&mut body)
                .map_err(broken)?;
            if body.len() > limit {
                reject!(
                    BodyTooLarge,
                    "after decompression the body is over limits.body of {limit} bytes"
                );
            }
            if read < INFLATE_STEP {
                body.shrink_to_fit();
                return Ok(body.into());
            }
        }
    }
}

fn zstd_reader(sent: &[u8]) -> io::Result<Box<dyn Read + '_>> {
    let mut decoder = zstd::Decoder::with_buffer(sent)?;
    decoder.window_log_max(ZSTD_WINDOW_LOG)?;
    Ok(Box::new(decoder))
}
