//! The benchmark. `scripts/bench` runs it on real Kafka, and docs/performance.md explains its output.

mod baseline;
mod cluster;
mod contestant;
mod distance;
mod drive;
mod loads;
mod table;

use std::{path::PathBuf, time::Duration};

use clap::Parser;

use crate::{
    cluster::Cluster,
    contestant::{Contestant, Peer},
    drive::Requests,
    loads::Load,
    table::Figures,
};

#[derive(Parser)]
struct Options {
    /// Loads by name, or the groups `main`, `distance`, `features` and `scale`
    #[arg(default_value = "main")]
    loads: Vec<String>,
    /// A running gateway that keys by the field `k`, and writes to the topic that replaces {topic} in its URL
    #[arg(long = "peer", value_name = "NAME,ndjson|rest-proxy,PID,URL")]
    peers: Vec<Peer>,
    /// The same for the group `distance`, with each broker's port plus 20 as its bootstrap list
    #[arg(long = "distant-peer", value_name = "NAME,ndjson|rest-proxy,PID,URL")]
    distant_peers: Vec<Peer>,
    /// Runs of each contestant, taken in turn
    #[arg(long, default_value_t = 12)]
    rounds: usize,
    /// The length of a run
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Seconds of load before anything is measured; cold brokers are up to ten times slower
    #[arg(long, default_value_t = 60.0)]
    warm_up: f64,
    /// This many connections, in place of each load's own
    #[arg(long)]
    connections: Option<usize>,
    /// Another build of Keyway, which takes turns with this one
    #[arg(long, value_name = "BINARY")]
    against: Option<PathBuf>,
    /// Leave the bare baseline out
    #[arg(long)]
    no_baseline: bool,
    /// Be the baseline, on this port
    #[arg(long, hide = true)]
    baseline: Option<u16>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let cluster = Cluster::find()?;
    if let Some(port) = options.baseline {
        return std::thread::spawn(move || baseline::serve(&cluster.brokers, port))
            .join()
            .expect("the baseline panicked");
    }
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
        let requests = Requests::new(&keyway, load);
        run(&cluster, &keyway, load, &requests, options.warm_up / 2.0).await?;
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
    } else if let Some(binary) = &options.against {
        entries.push((Contestant::keyway(cluster, load, Some(binary)).await?, load));
    }
    if load.is_common() {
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
    let requests: Vec<_> = entries
        .iter()
        .map(|(contestant, load)| Requests::new(contestant, load))
        .collect();
    // This round is not counted: it opens connections and fills caches.
    let first_seconds = options.seconds.min(1.5) + load.distance_ms as f64 / 30.0;
    for ((contestant, load), requests) in entries.iter().zip(&requests) {
        run(cluster, contestant, load, requests, first_seconds).await?;
    }
    let mut runs = vec![Vec::new(); entries.len()];
    let mut order: Vec<_> = (0..entries.len()).collect();
    for _ in 0..options.rounds {
        for &turn in &order {
            let (contestant, load) = &entries[turn];
            let figures = run(cluster, contestant, load, &requests[turn], options.seconds).await?;
            runs[turn].push(figures);
        }
        // Brokers get faster as they warm up, which would always favour whoever runs last.
        order.reverse();
    }
    for ((contestant, _), runs) in entries.iter().zip(&runs) {
        table::print_runs(load.name, &contestant.name, runs);
    }
    for ((other, _), other_runs) in entries.iter().zip(&runs).skip(1) {
        table::print_ratios(load.name, &other.name, &runs[0], other_runs);
    }
    if load.is_exactly_once() {
        let ids = cluster.count(load)?;
        let resident = entries[0].0.memory_mib("VmRSS")?;
        println!(
            "| {} | Keyway: {ids} ids held, {resident:.0} MiB resident | | | | | | |",
            load.name
        );
    }
    cluster.clean(load).await
}

async fn run(
    cluster: &Cluster,
    contestant: &Contestant,
    load: &Load,
    requests: &Requests,
    seconds: f64,
) -> anyhow::Result<Figures> {
    contestant.forget_peak();
    let records = cluster.count(load)?;
    let own_cpu = contestant::cpu_seconds(contestant.pid)?;
    let brokers_cpu = cluster.cpu_seconds()?;
    let (mut latencies, elapsed) = requests
        .send(load, Duration::from_secs_f64(seconds))
        .await?;
    let own_cpu = contestant::cpu_seconds(contestant.pid)? - own_cpu;
    let brokers_cpu = cluster.cpu_seconds()? - brokers_cpu;
    let events = (latencies.len() * load.events) as i64;
    let stored = cluster.count(load)? - records;
    // An owner leaves a marker when it takes a partition over, and a release that writes in transactions leaves many.
    let agrees = stored == events
        || (load.is_exactly_once() && stored > events && stored <= 2 * events + 100);
    anyhow::ensure!(
        agrees,
        "{} acknowledged {events} events under `{}`, but the topic gained {stored}",
        contestant.name,
        load.name
    );
    latencies.sort();
    let events = events as f64;
    let percentile = |share: usize| latencies[latencies.len() * share / 100].as_secs_f64() * 1e3;
    Ok([
        events / elapsed.as_secs_f64(),
        percentile(50),
        percentile(99),
        own_cpu * 1e6 / events,
        brokers_cpu * 1e6 / events,
        contestant.memory_mib("VmHWM")?,
    ])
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
