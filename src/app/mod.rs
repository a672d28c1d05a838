//! Runs a gateway: binds its ports, follows its file, and shuts it down in order.

mod reload;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Context;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    config::{self, LogFormat},
    gateway::{Adjust, Gateway, Setup},
    http::{
        self,
        server::{self, Port},
    },
};

/// Beyond `request_timeout`, the time that the last answers get to leave.
const DRAIN_MARGIN: Duration = Duration::from_secs(2);

pub struct App {
    pub setup: Setup,
    /// The file to follow, and what to change in it after each reading.
    pub source: Option<(PathBuf, Box<Adjust>)>,
}

impl App {
    /// `started` gets the addresses of the events port and the admin port.
    pub fn run(self, started: impl FnOnce(SocketAddr, SocketAddr)) -> anyhow::Result<()> {
        let config = &self.setup.config;
        start_logging(config.log);
        let bind =
            |address| server::bind(address).with_context(|| format!("cannot listen on {address}"));
        let (events, admin) = (bind(config.listen)?, bind(config.admin_listen)?);
        let peers = config
            .peers
            .as_ref()
            .map(|peers| bind(peers.listen))
            .transpose()?;
        let addresses = (events.local_addr()?, admin.local_addr()?);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("http")
            .enable_all()
            .build()?;
        let entered = runtime.enter();
        let (mut terminate, mut interrupt) = (
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        );
        // Without a file to reload, SIGHUP keeps its usual meaning.
        let hangup = self
            .source
            .is_some()
            .then(|| signal(SignalKind::hangup()))
            .transpose()?;
        let gateway = Gateway::start(self.setup)?;
        serve_admin(admin, gateway.clone())?;
        gateway.check_cluster()?;

        let (close_peers, closing) = watch::channel(false);
        let peers = peers.map(|peers| {
            runtime.spawn(server::serve(
                peers,
                Port::Peers,
                http::peers_router(gateway.clone()),
                gateway.clone(),
                closing,
            ))
        });
        let (close, closing) = watch::channel(false);
        let mut server = runtime.spawn(server::serve(
            events,
            Port::Events,
            http::router(gateway.clone()),
            gateway.clone(),
            closing,
        ));
        if let Some(((path, adjust), hangup)) = self.source.zip(hangup) {
            runtime.spawn(reload::follow(gateway.clone(), path, adjust.into(), hangup));
        }
        tracing::info!(listen = %addresses.0, admin_listen = %addresses.1, version = env!("CARGO_PKG_VERSION"), "serving");
        gateway.serving.store(true, Relaxed);
        started(addresses.0, addresses.1);

        runtime.block_on(async {
            // Ctrl-C comes from a person, not from an orchestrator with a load balancer to tell.
            let delay = tokio::select! {
                _ = terminate.recv() => gateway.current.load().setup.config.shutdown_delay.0,
                _ = interrupt.recv() => Duration::ZERO,
                ended = &mut server => return ended?.context("the events port failed"),
            };
            tracing::info!(?delay, "stopping: unready, and serving for the delay");
            gateway.stopping.store(true, Relaxed);
            sleep(delay).await;
            close.send_replace(true);
            let hand_over = async {
                server.await.ok();
                // Owners leave only now, since a lone replica has nobody to hand over to.
                let current = gateway.current.load_full();
                futures_util::future::join_all(
                    current
                        .topics
                        .values()
                        .filter_map(|served| Some(served.once.as_ref()?.leave())),
                )
                .await;
                close_peers.send_replace(true);
                futures_util::future::join_all(peers).await;
            };
            drain(&gateway, hand_over).await;
            Ok(())
        })?;
        drop(entered);
        runtime.shutdown_background();
        Ok(())
    }
}

/// Waits for the open requests and then for the lanes, which also hold the events of callers that hung up.
async fn drain(gateway: &Gateway, server: impl Future) {
    let deadline =
        Instant::now() + gateway.current.load().setup.config.request_timeout.0 + DRAIN_MARGIN;
    let drained = timeout_at(deadline, async {
        server.await;
        while gateway.ingest.budget.used() > 0 {
            sleep(Duration::from_millis(10)).await;
        }
    });
    match drained.await {
        Ok(()) => tracing::info!("stopped with nothing undecided"),
        Err(_) => tracing::warn!(
            "stopped with events that Kafka has not decided; none of them was answered `written`"
        ),
    }
    gateway.ingest.observer.stop();
}

/// The admin port has a thread of its own, so that probes are answered while the events port is saturated.
fn serve_admin(listener: std::net::TcpListener, gateway: Arc<Gateway>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    std::thread::Builder::new()
        .name("admin".into())
        .spawn(move || {
            let (_open, closing) = watch::channel(false);
            if let Err(error) = runtime.block_on(server::serve(
                listener,
                Port::Admin,
                http::admin_router(gateway.clone()),
                gateway,
                closing,
            )) {
                tracing::error!(%error, "the admin port failed");
            }
        })?;
    Ok(())
}

fn start_logging(log: config::Log) {
    use tracing_subscriber::{filter::Targets, fmt, prelude::*};
    // Libraries stay quiet, since theirs are the lines that could show a header or a URL.
    let filter = Targets::new().with_target(
        "keyway",
        config::word(log.level)
            .parse()
            .unwrap_or(tracing::Level::INFO),
    );
    let lines = fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(false);
    let lines = if log.format == LogFormat::Json {
        lines.json().flatten_event(true).boxed()
    } else {
        lines.boxed()
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .init();
}
