//! Whether a connection is serving, idle or waiting for headers, and since when.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use http::Version;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Times count from the first of the connection's regular checks that sees a state, so that no request reads the clock.
pub struct Activity {
    requests: usize,
    idle_since: Option<Instant>,
    /// Whether a request has begun to arrive whose headers are not complete yet.
    awaits_headers: bool,
    headers_since: Option<Instant>,
    /// HTTP/2 also sends frames that begin no request.
    is_http2: bool,
}

impl Activity {
    /// A new connection is waiting for its first headers.
    pub fn new() -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            requests: 0,
            idle_since: None,
            awaits_headers: true,
            headers_since: None,
            is_http2: false,
        }))
    }

    pub fn idle_for(&mut self) -> Duration {
        if self.requests > 0 {
            return Duration::ZERO;
        }
        self.idle_since.get_or_insert_with(Instant::now).elapsed()
    }

    pub fn awaiting_headers_for(&mut self) -> Duration {
        if !self.awaits_headers {
            return Duration::ZERO;
        }
        self.headers_since
            .get_or_insert_with(Instant::now)
            .elapsed()
    }
}

/// Counts a request as running for as long as it lives.
pub struct Running(Arc<Mutex<Activity>>);

impl Running {
    pub fn start(activity: &Arc<Mutex<Activity>>, version: Version) -> Self {
        let mut state = activity.lock();
        state.requests += 1;
        state.idle_since = None;
        state.awaits_headers = false;
        state.headers_since = None;
        state.is_http2 = version == Version::HTTP_2;
        Self(activity.clone())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.lock().requests -= 1;
    }
}

/// Notes when a request's first byte arrives. hyper's own timer cannot tell slow headers from an idle caller.
pub struct Watched<Io> {
    pub io: Io,
    pub activity: Arc<Mutex<Activity>>,
}

impl<Io: AsyncRead + Unpin> AsyncRead for Watched<Io> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = Pin::new(&mut self.io).poll_read(context, buffer);
        if buffer.filled().len() > before {
            let mut state = self.activity.lock();
            if state.requests == 0 && !state.is_http2 {
                state.awaits_headers = true;
            }
        }
        result
    }
}

impl<Io: AsyncWrite + Unpin> AsyncWrite for Watched<Io> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
