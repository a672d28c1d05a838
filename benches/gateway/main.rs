//! The benchmark. `scripts/bench` runs it on real Kafka, and docs/performance.md explains its output.

mod baseline;
mod bounds;
mod cluster;
mod contestant;
mod distance;
mod drive;
mod librdkafka;
mod loads;
mod native;
mod round;
mod table;

use std::{path::PathBuf, time::Duration};

use clap::Parser;

use crate::{
    cluster::Cluster,
    contestant::{Contestant, Peer},
    loads::Load,
    round::Entry,
};

#[derive(Parser)]
struct Options {
    /// Loads by name, or the groups `main`, `native`, `distance`, `features`, `scale` and its part `bounds`
    #[arg(default_value = "main")]
    loads: Vec<String>,
    /// A running gateway that keys by the field `k`, and writes to the topic that replaces {topic} in its URL.
    /// Start its cluster with `scripts/kafka`, and export that `KAFKA_DIR`
    #[arg(long = "peer", value_name = "NAME,ndjson|rest-proxy,PID,URL")]
    peers: Vec<Peer>,
    /// The same for the group `distance`, with each broker's port plus 20 as its bootstrap list
    #[arg(long = "distant-peer", value_name = "NAME,ndjson|rest-proxy,PID,URL")]
    distant_peers: Vec<Peer>,
    /// How many rounds are measured
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// How long each contestant is loaded in a round
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Seconds of load before anything is measured; cold brokers are up to ten times slower
    #[arg(long, default_value_t = 60.0)]
    warm_up: f64,
    /// This many connections, in place of each load's own
    #[arg(long)]
    connections: Option<usize>,
    /// Another build of Keyway, which takes turns with this one; may be repeated
    #[arg(long, value_name = "BINARY")]
    against: Vec<PathBuf>,
    /// Leave the bare baseline out
    #[arg(long)]
    no_baseline: bool,
    #[command(subcommand)]
    role: Option<Role>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

/// The contestants that are this same program.
#[derive(clap::Subcommand)]
enum Role {
    #[command(hide = true)]
    Baseline { port: u16 },
    #[command(hide = true)]
    Librdkafka(native::Arguments),
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let cluster = Cluster::find()?;
    match &options.role {
        Some(Role::Baseline { port }) => baseline::serve(&cluster.brokers, *port),
        Some(Role::Librdkafka(arguments)) => librdkafka::run(arguments),
        None => measure(cluster, options),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn measure(cluster: Cluster, options: Options) -> anyhow::Result<()> {
    distance::start_proxies(&cluster)?;
    let all = loads::all();
    let chosen: Vec<_> = all
        .iter()
        .filter(|load| {
            options
                .loads
                .iter()
                .any(|name| name == load.name || name == load.group)
        })
        .collect();
    let mut trials = bounds::TRIALS.to_vec();
    trials.retain(|(trial, _)| {
        options
            .loads
            .iter()
            .any(|name| [trial, "bounds", "scale"].contains(&name.as_str()))
    });
    if !trials.is_empty() {
        bounds::run(&cluster, &trials).await?;
        if chosen.is_empty() {
            return Ok(());
        }
    }
    anyhow::ensure!(
        !chosen.is_empty(),
        "the loads are {:?}",
        all.iter().map(|load| load.name).collect::<Vec<_>>()
    );
    for load in all
        .iter()
        .filter(|load| matches!(load.name, "singles" | "batches") && options.warm_up > 0.0)
    {
        cluster.prepare(load).await?;
        let keyway = Contestant::keyway(&cluster, load, None).await?;
        round::run(
            &cluster,
            &[Entry::new(keyway, load)],
            options.warm_up / 2.0,
            1,
        )
        .await?;
        cluster.clean(load).await?;
    }
    table::print_head();
    for load in chosen {
        let mut load = load.clone();
        load.connections = options.connections.unwrap_or(load.connections);
        compare(&cluster, &load, &options).await?;
    }
    Ok(())
}

async fn compare(cluster: &Cluster, load: &Load, options: &Options) -> anyhow::Result<()> {
    cluster.prepare(load).await?;
    distance::set_round_trip(load.distance_ms);
    let keyway = Contestant::keyway(cluster, load, None).await?;
    if load.connections == 0 {
        return report_idle(&keyway, load).await;
    }
    let twin = load.plain_twin();
    let mut entries = vec![(keyway, load)];
    if load.has_twin {
        cluster.prepare(&twin).await?;
        let mut plain = Contestant::keyway(cluster, &twin, None).await?;
        plain.name = "Plain topic".into();
        entries.push((plain, &twin));
    } else {
        for binary in &options.against {
            entries.push((Contestant::keyway(cluster, load, Some(binary)).await?, load));
        }
    }
    if load.is_common() && load.group != "native" {
        if !options.no_baseline && load.distance_ms == 0 && load.partitions == 12 {
            entries.push((Contestant::baseline().await?, load));
        }
        let peers = if load.distance_ms == 0 {
            &options.peers
        } else {
            &options.distant_peers
        };
        entries.extend(peers.iter().map(|peer| (Contestant::from(peer), load)));
    }
    let mut entries: Vec<_> = entries
        .into_iter()
        .map(|(contestant, load)| Entry::new(contestant, load))
        .collect();
    if load.has_probes {
        entries.push(Entry::probes_of(&entries[0].contestant, load));
    }
    if load.has_native {
        for client in [native::Client::FranzGo, native::Client::Librdkafka] {
            entries.push(client.at_its_best(cluster, load).await?);
        }
    }
    // This round is not counted: it opens connections and fills caches.
    let first_seconds = options.seconds.min(1.5) + load.distance_ms as f64 / 30.0;
    round::run(cluster, &entries, first_seconds, 1).await?;
    let turns = load.turns_in(options.seconds);
    let mut runs = vec![Vec::new(); entries.len()];
    for _ in 0..options.rounds {
        let figures = round::run(cluster, &entries, options.seconds, turns).await?;
        for (runs, figures) in runs.iter_mut().zip(figures) {
            runs.push(figures);
        }
    }
    for (entry, runs) in entries.iter().zip(&runs) {
        table::print_runs(load.name, &entry.contestant.name, runs);
    }
    for (other, other_runs) in entries.iter().zip(&runs).skip(1) {
        table::print_ratios(load.name, &other.contestant.name, &runs[0], other_runs);
    }
    if load.is_exactly_once() {
        let ids = cluster.count(load)?;
        let resident = entries[0].contestant.memory_mib("VmRSS")?;
        println!(
            "| {} | Keyway: {ids} ids held, {resident:.0} MiB resident | | | | | | |",
            load.name
        );
    }
    // Each load leaves gigabytes in the plain topic too, which would soon fill the disk.
    if load.has_twin {
        cluster.clean(&twin).await?;
    }
    cluster.clean(load).await
}

async fn report_idle(keyway: &Contestant, load: &Load) -> anyhow::Result<()> {
    const SECONDS: u64 = 30;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let before = contestant::cpu_seconds(keyway.pid)?;
    tokio::time::sleep(Duration::from_secs(SECONDS)).await;
    let share = 100.0 * (contestant::cpu_seconds(keyway.pid)? - before) / SECONDS as f64;
    println!(
        "| {} | Keyway: {share:.2}% of a core | | | | | | {:.0} |",
        load.name,
        keyway.memory_mib("VmHWM")?
    );
    Ok(())
}
