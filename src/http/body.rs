//! Reads and decompresses a body, taking memory from the budget before it is used.

use std::{io::Read, time::Duration};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use http::{HeaderMap, header};
use http_body_util::BodyExt;

use crate::{
    ingest::Permit,
    refusal::{Refusal, quote, refuse},
};

/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(10);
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
    pub fn of(headers: &HeaderMap) -> Result<Self, Refusal> {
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
                refuse!(UnsupportedEncoding, "`Content-Encoding` is {}; gzip and zstd are supported", quote(other))
            }
        }
    }

    pub fn undo(self, sent: Bytes, limit: usize, permit: &mut Permit) -> Result<Bytes, Refusal> {
        let (name, reader): (_, std::io::Result<Box<dyn Read>>) = match self {
            Self::None => return Ok(sent),
            Self::Gzip => ("gzip", Ok(Box::new(flate2::bufread::MultiGzDecoder::new(&sent[..])))),
            Self::Zstd => {
                let decoder = zstd::Decoder::with_buffer(&sent[..]);
                (
                    "zstd",
                    decoder.and_then(|mut decoder| {
                        decoder.window_log_max(ZSTD_WINDOW_LOG).map(|()| Box::new(decoder) as _)
                    }),
                )
            }
        };
        let broken =
            |error| Refusal::new(crate::refusal::Code::Malformed, format!("the body is not valid {name}: {error}"));
        let (mut reader, mut body) = (reader.map_err(broken)?, Vec::new());
        loop {
            permit.cover_body(body.len() + INFLATE_STEP)?;
            let read = reader.by_ref().take(INFLATE_STEP as u64).read_to_end(&mut body).map_err(broken)?;
            if body.len() > limit {
                refuse!(BodyTooLarge, "after decompression the body is over limits.body of {limit} bytes");
            }
            if read < INFLATE_STEP {
                body.shrink_to_fit();
                return Ok(body.into());
            }
        }
    }
}

/// A body that is read to its end even if the request is refused: closing a socket with unread bytes resets
/// it, and a caller that is still sending would never see the answer.
pub struct Incoming {
    body: Option<Body>,
    /// The caller sends nothing until it is told to continue.
    is_waiting: bool,
}

impl Incoming {
    pub fn new(body: Body, headers: &HeaderMap) -> Self {
        Self { body: Some(body), is_waiting: headers.contains_key(header::EXPECT) }
    }

    /// The length that the caller announced, or 0.
    pub fn announced(&self, limit: usize) -> Result<usize, Refusal> {
        match self.body.as_ref().map_or(0, |body| body.size_hint().lower()) {
            length if length > limit as u64 => {
                refuse!(BodyTooLarge, "the body has {length} bytes, over limits.body of {limit}")
            }
            length => Ok(length as usize),
        }
    }

    pub async fn read(&mut self, limit: usize, timeout: Duration, permit: &mut Permit) -> Result<Bytes, Refusal> {
        // Copying lets the connection reuse its buffer, which a slice would pin beyond the budget.
        let mut bytes = Vec::with_capacity(self.announced(limit)?);
        let Some(body) = &mut self.body else { return Ok(Bytes::new()) };
        self.is_waiting = false;
        let collect = async {
            while let Some(frame) = body.frame().await {
                let Ok(frame) = frame else { refuse!(Malformed, "the body broke off after {} bytes", bytes.len()) };
                let Some(data) = frame.data_ref() else { continue };
                if bytes.len() + data.len() > limit {
                    refuse!(BodyTooLarge, "the body is over limits.body of {limit} bytes");
                }
                permit.cover_body(bytes.len() + data.len())?;
                bytes.extend_from_slice(data);
            }
            Ok(())
        };
        let Ok(collected) = tokio::time::timeout(timeout, collect).await else {
            self.body = None;
            refuse!(SlowBody, "only {} bytes arrived within body_timeout of {timeout:?}", bytes.len())
        };
        collected?;
        self.body = None;
        bytes.shrink_to_fit();
        Ok(bytes.into())
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| !self.is_waiting && !body.is_end_stream()) {
            tokio::spawn(tokio::time::timeout(
                DISCARD_TIME,
                async move { while let Some(Ok(_)) = body.frame().await {} },
            ));
        }
    }
}
