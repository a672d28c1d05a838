//! One connection: HTTP/1.1 or HTTP/2, a request id on every answer, and deadlines for slow or idle callers.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderName, HeaderValue, StatusCode, Version, header};
use http_body_util::BodyExt;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{
    Shared,
    activity::{Activity, Running, Watched},
    gathered::Gathered,
    observe::RequestMetrics,
    shortcut,
};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Bounds a request's headers, and what a connection holds outside the memory budget.
const BUFFER_BYTES: u32 = 32 << 10;
const HTTP2_WINDOW_BYTES: u32 = 256 << 10;

/// What one port serves.
#[derive(Clone)]
pub struct Routes {
    pub router: Router,
    pub gateway: Shared,
    /// Set on the events port, whose writes take the shortcut.
    pub write_metrics: Option<Arc<RequestMetrics>>,
}

impl Routes {
    fn call(&self, request: Request) -> BoxFuture<'_, Response> {
        if let Some(metrics) = &self.write_metrics
            && let Some(write) = shortcut::Write::of(&request)
        {
            return write.answer(request, &self.gateway, metrics).boxed();
        }
        self.router
            .clone()
            .oneshot(request)
            .map(IntoResponse::into_response)
            .boxed()
    }
}

pub async fn serve<Io>(io: Io, routes: Routes, closing: CancellationToken)
where
    Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let header_timeout = routes.gateway.snapshot().loaded.config.header_timeout.0;
    let idle_timeout = routes.gateway.snapshot().loaded.config.idle_timeout.0;
    let activity = Activity::new();
    let io = TokioIo::new(Watched {
        io: Gathered(io),
        activity: activity.clone(),
    });
    let service = hyper::service::service_fn({
        let activity = activity.clone();
        // Each request clones this, and not its parts, whose counts all connections' threads would contend for.
        let routes = Arc::new(routes);
        move |request| answer(request, routes.clone(), &activity)
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .max_buf_size(BUFFER_BYTES as usize)
        .header_read_timeout(None);
    builder
        .http2()
        .max_header_list_size(BUFFER_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES)
        .initial_stream_window_size(HTTP2_WINDOW_BYTES);

    let mut connection = pin!(builder.serve_connection(io, service));
    let mut checks = tokio::time::interval(
        (header_timeout.min(idle_timeout) / 16).max(Duration::from_millis(10)),
    );
    // It is polled several times a request, and takes a lock each time. With a child, that lock is not shared.
    let mut stop = pin!(closing.child_token().cancelled_owned());
    let mut is_closing = false;
    loop {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = &mut stop, if !is_closing => {}
            _ = checks.tick() => {
                let mut state = activity.lock();
                let idle = state.idle_for();
                if state.awaiting_headers_for() >= header_timeout || idle >= idle_timeout + header_timeout {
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
    routes: Arc<Routes>,
    activity: &Arc<Mutex<Activity>>,
) -> impl Future<Output = Result<Response, Infallible>> + use<> {
    let running = Running::start(activity, request.version());
    let is_http1 = request.version() < Version::HTTP_2;
    let id = request_id(request.headers().get(REQUEST_ID));
    // hyper checks its limit only between two reads, so headers that arrive in one piece can pass it.
    let header_bytes: usize = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum();
    request.headers_mut().insert(REQUEST_ID, id.clone());
    // The rest of a refused body is still read after the answer. Its bytes must not count as the next request's.
    let reading = Running::start(activity, request.version());
    let request = request.map(|body| {
        Body::new(body.map_err(move |error| {
            let _lives_as_long_as_the_body = &reading;
            error
        }))
    });
    async move {
        let mut response = if header_bytes > BUFFER_BYTES as usize {
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE.into_response()
        } else {
            routes.call(request).await
        };
        response.headers_mut().insert(REQUEST_ID, id);
        // Callers then reconnect elsewhere by themselves, and none has a request cut by the close.
        if is_http1 && routes.gateway.is_stopping() {
            response
                .headers_mut()
                .insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        drop(running);
        Ok(response)
    }
}

/// The caller's id if it is safe to log, or a new one.
fn request_id(given: Option<&HeaderValue>) -> HeaderValue {
    let is_plain = |id: &[u8]| {
        (1..=128).contains(&id.len())
            && id
                .iter()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/+=@".contains(byte))
    };
    let new = || {
        let random = fastrand::u64(..).to_be_bytes();
        HeaderValue::from_str(const_hex::Buffer::<8>::new().format(&random))
            .expect("hex is a valid header value")
    };
    given
        .filter(|id| is_plain(id.as_bytes()))
        .cloned()
        .unwrap_or_else(new)
}
