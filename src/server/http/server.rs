//! Accepts connections on one port, up to a cap, until it is told to stop.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use openssl::ssl::{Ssl, SslAcceptor};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
};
use tokio_openssl::SslStream;
use tokio_util::sync::CancellationToken;

use super::{
    Shared,
    connection::{self, Routes},
    observe::RequestMetrics,
};
use crate::{tasks, telemetry::metrics::UNLABELLED};

const ADMIN_CONNECTIONS: usize = 256;
const BACKLOG: i32 = 4096;
/// Well below the four idle minutes after which cloud load balancers drop a connection silently.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// Callers may not take these descriptors, or the probes could not be answered and Kafka could not be reached.
const RESERVED_DESCRIPTORS: usize = 512;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
const LOG_ERRORS_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    Events,
    Admin,
    /// Where replicas forward to each other. Its messages are sealed, so it has no TLS.
    Peers,
}

pub fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = socket2::Socket::new(
        socket2::Domain::for_address(address),
        socket2::Type::STREAM,
        None,
    )?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub struct Server {
    closing: CancellationToken,
    task: JoinHandle<()>,
}

impl Server {
    pub fn start(listener: std::net::TcpListener, port: Port, gateway: Shared) -> io::Result<Self> {
        let closing = CancellationToken::new();
        let mut write_metrics = None;
        let router = match port {
            Port::Events => {
                let metrics = write_metrics.insert(Arc::new(RequestMetrics::new(&gateway.metrics)));
                super::router(gateway.clone(), metrics.clone())
            }
            Port::Admin => super::admin::router(gateway.clone()),
            Port::Peers => super::peers::router(gateway.clone()),
        };
        let acceptor = Acceptor {
            port,
            routes: Routes {
                router,
                gateway,
                write_metrics,
            },
            closing: closing.clone(),
        };
        let task = tokio::spawn(tasks::supervised(
            "listener",
            acceptor.run(TcpListener::from_std(listener)?),
        ));
        Ok(Self { closing, task })
    }

    /// Stops accepting, and returns once every connection has finished its requests.
    pub async fn stop(self) {
        self.closing.cancel();
        self.task.await.ok();
    }
}

/// The admin port has a thread of its own, so that probes are answered while the events port is saturated.
pub fn serve_admin(listener: std::net::TcpListener, gateway: Shared) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let server = {
        let _entered = runtime.enter();
        Server::start(listener, Port::Admin, gateway)?
    };
    std::thread::Builder::new()
        .name("admin".into())
        .spawn(move || {
            runtime.block_on(server.task).ok();
        })?;
    Ok(())
}

#[derive(Clone)]
struct Acceptor {
    port: Port,
    routes: Routes,
    closing: CancellationToken,
}

impl Acceptor {
    async fn run(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        let gauge = self
            .routes
            .gateway
            .metrics
            .connections
            .with_label_values(UNLABELLED);
        let descriptors = descriptors_for_callers();
        if self.port == Port::Events && descriptors < self.cap(usize::MAX) {
            tracing::warn!(
                connections = descriptors,
                "the limit on open files allows fewer connections than limits.connections"
            );
        }
        let mut logged_at: Option<Instant> = None;
        while !self.closing.is_cancelled() {
            let has_room = connections.len() < self.cap(descriptors);
            tokio::select! {
                () = self.closing.cancelled() => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if has_room => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(self.clone().serve(stream))),
                    Err(error) => {
                        if logged_at.is_none_or(|last| last.elapsed() >= LOG_ERRORS_EVERY) {
                            logged_at = Some(Instant::now());
                            tracing::warn!(%error, "cannot accept connections");
                        }
                        tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                    }
                },
            }
            if self.port == Port::Events {
                gauge.set(connections.len() as f64);
            }
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
    }

    fn cap(&self, descriptors: usize) -> usize {
        match self.port {
            Port::Admin => ADMIN_CONNECTIONS,
            Port::Events | Port::Peers => self
                .routes
                .gateway
                .snapshot()
                .loaded
                .config
                .limits
                .connections
                .min(descriptors),
        }
    }

    async fn serve(self, stream: TcpStream) {
        stream.set_nodelay(true).ok();
        socket2::SockRef::from(&stream)
            .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE))
            .ok();
        let snapshot = self.routes.gateway.snapshot();
        let tls = match self.port {
            Port::Events => snapshot.loaded.tls.clone(),
            Port::Admin => snapshot.loaded.admin_tls.clone(),
            Port::Peers => None,
        };
        let timeout = snapshot.loaded.config.header_timeout.0;
        // A connection can stay for days, and must not keep a whole old configuration alive.
        drop(snapshot);
        match tls {
            // Boxed, so that a plain connection's task does not carry room for TLS.
            Some(tls) => Box::pin(self.serve_tls(stream, tls, timeout)).await,
            None => connection::serve(stream, self.routes, self.closing).await,
        }
    }

    async fn serve_tls(self, stream: TcpStream, tls: SslAcceptor, timeout: Duration) {
        match tokio::time::timeout(timeout, handshake(stream, tls)).await {
            Ok(Ok(stream)) => connection::serve(stream, self.routes, self.closing).await,
            Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
            Err(_) => tracing::debug!("a TLS handshake timed out"),
        }
    }
}

async fn handshake(stream: TcpStream, tls: SslAcceptor) -> anyhow::Result<SslStream<TcpStream>> {
    let mut stream = SslStream::new(Ssl::new(tls.context())?, stream)?;
    Pin::new(&mut stream).accept().await?;
    Ok(stream)
}

/// Raises the limit on open files as far as the system allows, and says how much of it callers may use.
fn descriptors_for_callers() -> usize {
    let limit = rlimit::increase_nofile_limit(u64::MAX).map_or(usize::MAX, |limit| limit as usize);
    limit.saturating_sub(RESERVED_DESCRIPTORS).max(limit / 2)
}
