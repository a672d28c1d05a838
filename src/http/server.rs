//! Accepts connections on one port, up to a cap, until it is told to close.

use std::{io, net::SocketAddr, time::Duration};

use axum::Router;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use super::{Shared, connection};
use crate::metrics::UNLABELLED;

const ADMIN_CONNECTIONS: usize = 256;
const BACKLOG: i32 = 4096;
/// Well below the four idle minutes after which cloud load balancers drop a connection silently.
const KEEPALIVE: Duration = Duration::from_secs(60);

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

/// Returns once `closing` is true and every connection has finished its requests.
pub async fn serve(
    listener: std::net::TcpListener,
    port: Port,
    router: Router,
    gateway: Shared,
    mut closing: watch::Receiver<bool>,
) -> io::Result<()> {
    let (listener, mut connections) = (TcpListener::from_std(listener)?, JoinSet::new());
    let gauge = gateway.metrics.connections.with_label_values(UNLABELLED);
    while !*closing.borrow() {
        let cap = if port == Port::Admin {
            ADMIN_CONNECTIONS
        } else {
            gateway.current.load().setup.config.limits.connections
        };
        tokio::select! {
            _ = closing.changed() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < cap => match accepted {
                Ok((stream, _)) => drop(connections.spawn(greet(stream, port, router.clone(), gateway.clone(), closing.clone()))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
        }
        if port == Port::Events {
            gauge.set(connections.len() as f64);
        }
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
    Ok(())
}

async fn greet(
    stream: TcpStream,
    port: Port,
    router: Router,
    gateway: Shared,
    closing: watch::Receiver<bool>,
) {
    stream.set_nodelay(true).ok();
    socket2::SockRef::from(&stream)
        .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE))
        .ok();
    let (tls, timeout) = {
        let setup = &gateway.current.load().setup;
        let tls = match port {
            Port::Events => setup.tls.clone(),
            Port::Admin => setup.admin_tls.clone(),
            Port::Peers => None,
        };
        (tls, setup.config.header_timeout.0)
    };
    let Some(tls) = tls else {
        return connection::serve(stream, router, gateway, closing).await;
    };
    // Boxed, so that a plain connection's task does not carry room for TLS.
    let secured = Box::pin(async move {
        match tokio::time::timeout(timeout, TlsAcceptor::from(tls).accept(stream)).await {
            Ok(Ok(stream)) => connection::serve(stream, router, gateway, closing).await,
            Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
            Err(_) => tracing::debug!("a TLS handshake timed out"),
        }
    });
    secured.await;
}
