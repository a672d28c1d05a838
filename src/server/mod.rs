//! Runs a gateway: binds its ports, follows its file, and shuts it down in order.

pub mod auth;
pub mod find;
mod follow_file;
pub mod gateway;
pub mod http;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout_at},
};

use crate::{
    server::{
        gateway::{Adjust, CreateInMemory, Gateway, LoadedConfig},
        http::server::{self, Port, Server},
    },
    telemetry::{logging, traces},
};

/// Beyond `request_timeout`, the time that the last answers get to leave.
const ANSWER_MARGIN: Duration = Duration::from_millis(300);
/// Beyond `request_timeout`, the time by which the process ends, with the handover included.
const EXIT_MARGIN: Duration = Duration::from_secs(2);

pub struct App {
    pub loaded: LoadedConfig,
    /// The file to follow, and what to change in it after each reading.
    pub source: Option<(PathBuf, Box<Adjust>)>,
    pub create_in_memory: Option<CreateInMemory>,
}

impl App {
    /// `started` gets the addresses of the events port and the admin port.
    pub fn run(self, started: impl FnOnce(SocketAddr, SocketAddr)) -> anyhow::Result<()> {
        logging::start(self.loaded.config.log);
        let exporter = traces::Exporter::start_if_asked()?;
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("http")
            .enable_all()
            .build()?;
        let result = runtime.block_on(self.serve(started));
        runtime.shutdown_background();
        if let Some(exporter) = exporter {
            exporter.stop();
        }
        result
    }

    async fn serve(self, started: impl FnOnce(SocketAddr, SocketAddr)) -> anyhow::Result<()> {
        let config = &self.loaded.config;
        let bind =
            |address| server::bind(address).with_context(|| format!("cannot listen on {address}"));
        let events_listener = bind(config.listen)?;
        let admin_listener = bind(config.admin_listen)?;
        let peers_listener = config
            .peers
            .as_ref()
            .map(|peers| bind(peers.listen))
            .transpose()?;
        let events_address = events_listener.local_addr()?;
        let admin_address = admin_listener.local_addr()?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        // Without a file to reload, SIGHUP keeps its usual meaning.
        let hangup = self
            .source
            .is_some()
            .then(|| signal(SignalKind::hangup()))
            .transpose()?;

        let gateway = Gateway::start(self.loaded, self.create_in_memory).await?;
        server::serve_admin(admin_listener, gateway.clone())?;
        gateway.check_cluster().await?;
        let peers = peers_listener
            .map(|listener| Server::start(listener, Port::Peers, gateway.clone()))
            .transpose()?;
        let events = Server::start(events_listener, Port::Events, gateway.clone())?;
        if let (Some((path, adjust)), Some(hangup)) = (self.source, hangup) {
            follow_file::follow_file(gateway.clone(), path, adjust.into(), hangup);
        }
        tracing::info!(listen = %events_address, admin_listen = %admin_address, version = env!("CARGO_PKG_VERSION"), "serving");
        gateway.mark_serving();
        started(events_address, admin_address);

        // Ctrl-C comes from a person, not from an orchestrator with a load balancer to tell.
        let delay = tokio::select! {
            _ = terminate.recv() => gateway.snapshot().loaded.config.shutdown_delay.0,
            _ = interrupt.recv() => Duration::ZERO,
        };
        tracing::info!(?delay, "stopping: unready, and serving for the delay");
        gateway.mark_stopping();
        sleep(delay).await;
        stop(&gateway, events, peers).await;
        Ok(())
    }
}

async fn stop(gateway: &Arc<Gateway>, events: Server, peers: Option<Server>) {
    let requests_end = Instant::now() + gateway.snapshot().loaded.config.request_timeout.0;
    timeout_at(requests_end + ANSWER_MARGIN, events.stop())
        .await
        .ok();
    timeout_at(requests_end + ANSWER_MARGIN, gateway.deliveries.drained())
        .await
        .ok();
    gateway.deliveries.give_up().await;
    // Owners leave only now, since a lone replica has nobody to hand over to. They leave even if a slow upload has
    // used up all the time, or the other replicas would have to wait for the group's session timeout.
    gateway.registry.hand_over().await;
    let left = timeout_at(requests_end + EXIT_MARGIN, async {
        if let Some(peers) = peers {
            peers.stop().await;
        }
        gateway.leave_fleet().await;
    });
    match left.await {
        Ok(()) => tracing::info!("stopped with nothing undecided"),
        Err(_) if gateway.registry.budget.used() == 0 => {
            tracing::info!("stopped with nothing undecided, but could not tell the fleet")
        }
        Err(_) => tracing::warn!(
            "stopped with events that Kafka has not decided; none of them was answered `written`"
        ),
    }
}
