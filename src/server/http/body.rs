//! Reads a body, taking memory from the budget before it is used.

use std::{pin::pin, time::Duration};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, header};
use http_body_util::BodyExt;

use crate::{
    model::{RequestError, reject},
    write,
    write::budget::Permit,
};

/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(10);

/// A body that is read to its end even if the request is refused: closing a socket with unread bytes resets
/// it, and a caller that is still sending would never see the answer.
pub struct Incoming {
    body: Option<Body>,
    /// The caller sends nothing until it is told to continue.
    is_waiting: bool,
}

impl Incoming {
    /// For a route that reads the body as a stream.
    pub fn take(&mut self) -> Body {
        self.body.take().unwrap_or_default()
    }

    pub fn new(body: Body, headers: &HeaderMap) -> Self {
        Self {
            body: Some(body),
            is_waiting: headers.contains_key(header::EXPECT),
        }
    }
}

impl write::Body for Incoming {
    fn announced(&self, limit: usize) -> Result<usize, RequestError> {
        match self
            .body
            .as_ref()
            .map_or(0, |body| body.size_hint().lower())
        {
            length if length > limit as u64 => {
                reject!(
                    BodyTooLarge,
                    "the body has {length} bytes, over limits.body of {limit}"
                )
            }
            length => Ok(length as usize),
        }
    }

    async fn read(
        &mut self,
        limit: usize,
        timeout: Duration,
        permit: &mut Permit,
    ) -> Result<Bytes, RequestError> {
        // Copying lets the connection reuse its buffer, which a slice would pin beyond the budget.
        let mut bytes = Vec::with_capacity(self.announced(limit)?);
        let Some(body) = &mut self.body else {
            return Ok(Bytes::new());
        };
        self.is_waiting = false;
        let collect = async {
            while let Some(frame) = body.frame().await {
                let Ok(frame) = frame else {
                    reject!(Malformed, "the body broke off after {} bytes", bytes.len())
                };
                let Some(data) = frame.data_ref() else {
                    continue;
                };
                if bytes.len() + data.len() > limit {
                    reject!(
                        BodyTooLarge,
                        "the body is over limits.body of {limit} bytes"
                    );
                }
                permit.cover_body(bytes.len() + data.len())?;
                bytes.extend_from_slice(data);
            }
            Ok(())
        };
        let Some(collected) = within(timeout, collect).await else {
            self.body = None;
            reject!(
                SlowBody,
                "only {} bytes arrived within body_timeout of {timeout:?}",
                bytes.len()
            )
        };
        collected?;
        self.body = None;
        bytes.shrink_to_fit();
        Ok(bytes.into())
    }
}

/// A small body has usually come with its headers, and then needs no timer.
async fn within<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    if let Some(result) = work.as_mut().now_or_never() {
        return Some(result);
    }
    tokio::time::timeout(timeout, work).await.ok()
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(mut body) = self
            .body
            .take()
            .filter(|body| !self.is_waiting && !body.is_end_stream())
        {
            tokio::spawn(tokio::time::timeout(DISCARD_TIME, async move {
                while let Some(Ok(_)) = body.frame().await {}
            }));
        }
    }
}
