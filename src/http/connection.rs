//! One connection: HTTP/1.1 or HTTP/2, a request id on every answer, and deadlines for slow or idle callers.

use std::{
    convert::Infallible,
    io,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use axum::Router;
use http::{HeaderName, HeaderValue, Version, header};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::watch,
};
use tower::ServiceExt;

use super::Shared;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Bounds a request's headers, and what a connection holds outside the memory budget.
const BUFFER_BYTES: u32 = 32 << 10;
const HTTP2_WINDOW_BYTES: u32 = 256 << 10;

struct Activity {
    requests: usize,
    /// When the last request ended.
    idle_since: Instant,
    /// When the first byte of a request arrived whose headers are not complete yet.
    headers_since: Option<Instant>,
    /// HTTP/2 also sends frames that begin no request.
    is_http2: bool,
}

/// Counts a request as running for as long as it lives.
struct Running(Arc<Mutex<Activity>>);

impl Running {
    fn start(activity: &Arc<Mutex<Activity>>, version: Version) -> Self {
        let mut state = activity.lock();
        (state.requests, state.headers_since, state.is_http2) = (state.requests + 1, None, version == Version::HTTP_2);
        Self(activity.clone())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        (state.requests, state.idle_since) = (state.requests - 1, Instant::now());
    }
}

pub async fn serve<Io>(io: Io, router: Router, gateway: Shared, mut closing: watch::Receiver<bool>)
where
    Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let (header_timeout, idle_timeout) = {
        let config = &gateway.current.load().setup.config;
        (config.header_timeout.0, config.idle_timeout.0)
    };
    let now = Instant::now();
    let activity =
        Arc::new(Mutex::new(Activity { requests: 0, idle_since: now, headers_since: Some(now), is_http2: false }));
    let io = TokioIo::new(Watched { io, activity: activity.clone() });
    let service = hyper::service::service_fn({
        let activity = activity.clone();
        move |request| answer(request, router.clone(), gateway.clone(), &activity)
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(BUFFER_BYTES as usize).header_read_timeout(None);
    builder
        .http2()
        .max_header_list_size(BUFFER_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES)
        .initial_stream_window_size(HTTP2_WINDOW_BYTES);

    let mut connection = pin!(builder.serve_connection(io, service));
    let mut checks = tokio::time::interval((header_timeout.min(idle_timeout) / 8).max(Duration::from_millis(10)));
    let mut stop = pin!(closing.wait_for(|closing| *closing));
    let mut is_closing = false;
    loop {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = &mut stop, if !is_closing => {}
            _ = checks.tick() => {
                let state = activity.lock();
                let idle = if state.requests == 0 { state.idle_since.elapsed() } else { Duration::ZERO };
                if state.headers_since.is_some_and(|since| since.elapsed() >= header_timeout) || idle >= idle_timeout + header_timeout {
                    return;
                }
                if idle < idle_timeout || is_closing {
                    continue;
                }
            }
        }
        is_closing = true;
        connection.as_mut().graceful_shutdown();
    }
}

fn answer(
    mut request: http::Request<hyper::body::Incoming>,
    router: Router,
    gateway: Shared,
    activity: &Arc<Mutex<Activity>>,
) -> impl Future<Output = Result<axum::response::Response, Infallible>> + use<> {
    let (running, is_http1) = (Running::start(activity, request.version()), request.version() < Version::HTTP_2);
    let id = request_id(request.headers().get(REQUEST_ID));
    request.headers_mut().insert(REQUEST_ID, id.clone());
    async move {
        let mut response = router.oneshot(request).await?;
        response.headers_mut().insert(REQUEST_ID, id);
        // Callers then reconnect elsewhere by themselves, and none has a request cut by the close.
        if is_http1 && gateway.stopping.load(Relaxed) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        drop(running);
        Ok(response)
    }
}

/// The caller's id if it is safe to log, or a new one.
fn request_id(given: Option<&HeaderValue>) -> HeaderValue {
    let is_plain = |id: &[u8]| {
        (1..=128).contains(&id.len())
            && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/+=@".contains(byte))
    };
    let new = || HeaderValue::try_from(format!("{:016x}", fastrand::u64(..))).expect("hex is a valid header value");
    given.filter(|id| is_plain(id.as_bytes())).cloned().unwrap_or_else(new)
}

/// Notes when a request's first byte arrives. hyper's own timer cannot tell slow headers from an idle caller.
struct Watched<Io> {
    io: Io,
    activity: Arc<Mutex<Activity>>,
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
                state.headers_since.get_or_insert_with(Instant::now);
            }
        }
        result
    }
}

impl<Io: AsyncWrite + Unpin> AsyncWrite for Watched<Io> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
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
