//! The benchmark. `scripts/bench` runs it on real Kafka, and docs/performance.md explains its output.

mod baseline;
mod cluster;
mod contestant;
mod drive;
mod loads;

use std::time::Duration;

use clap::Parser;

use crate::{
    cluster::Cluster,
    contestant::{Contestant, Peer},
    loads::Load,
};

#[derive(Parser)]
struct Options {
    /// Loads by name, or the groups `main` and `scale`
    #[arg(default_value = "main")]
    loads: Vec<String>,
    /// A running gateway that writes to the topic `bench`, keyed by the field `k`
    #[arg(long = "peer", value_name = "NAME,ndjson|rest-proxy,PID,URL")]
    peers: Vec<Peer>,
    /// Runs of each contestant, taken in turn
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// The length of a run
    #[arg(long, default_value_t = 4.0)]
    seconds: f64,
    /// Seconds of load before anything is measured; cold brokers are up to ten times slower
    #[arg(long, default_value_t = 60.0)]
    warm_up: f64,
    /// This many connections, in place of each load's own
    #[arg(long)]
    connections: Option<usize>,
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

/// One run's figures, in the order of the table's columns.
type Figures = [f64; 6];

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let cluster = Cluster::find()?;
    if let Some(port) = options.baseline {
        return std::thread::spawn(move || baseline::serve(&cluster.brokers, port))
            .join()
            .expect("the baseline panicked");
    }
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
        run(
            &cluster,
            &Contestant::keyway(&cluster, load).await?,
            load,
            options.warm_up / 2.0,
        )
        .await?;
    }
    println!(
        "| Load | Gateway | Events/s | Median ms | p99 ms | Gateway µs/event | Brokers µs/event | Peak MiB |\n|---|---|---|---|---|---|---|---|"
    );
    for load in chosen {
        let mut load = load.clone();
        load.connections = options.connections.unwrap_or(load.connections);
        compare(&cluster, &load, &options).await?;
    }
    Ok(())
}

async fn compare(cluster: &Cluster, load: &Load, options: &Options) -> anyhow::Result<()> {
    cluster.prepare(load).await?;
    let mut contestants = vec![Contestant::keyway(cluster, load).await?];
    if load.connections == 0 {
        return report_idle(&contestants[0], load).await;
    }
    if load.is_common() {
        contestants.extend(if options.no_baseline {
            None
        } else {
            Some(Contestant::baseline().await?)
        });
        contestants.extend(options.peers.iter().map(Contestant::from));
    }
    let mut runs = vec![Vec::new(); contestants.len()];
    // The first round is short and not counted: it opens connections and fills caches.
    for round in 0..=options.rounds {
        for (contestant, runs) in contestants.iter().zip(&mut runs) {
            let figures = run(
                cluster,
                contestant,
                load,
                if round == 0 {
                    options.seconds.min(1.5)
                } else {
                    options.seconds
                },
            )
            .await?;
            runs.extend((round > 0).then_some(figures));
        }
    }
    for (contestant, runs) in contestants.iter().zip(runs) {
        let cells: Vec<_> = (0..6)
            .map(|column| spread(runs.iter().map(|figures| figures[column]).collect()))
            .collect();
        println!(
            "| {} | {} | {} |",
            load.name,
            contestant.name,
            cells.join(" | ")
        );
    }
    if load.is_transactional() {
        let (ids, resident) = (cluster.count(load)?, contestants[0].memory_mib("VmRSS")?);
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
    seconds: f64,
) -> anyhow::Result<Figures> {
    let requests = drive::Requests::new(contestant, load);
    contestant.forget_peak();
    let (records, own_cpu, brokers_cpu) = (
        cluster.count(load)?,
        contestant::cpu_seconds(contestant.pid)?,
        cluster.cpu_seconds()?,
    );
    let (mut latencies, elapsed) = requests
        .send(load, Duration::from_secs_f64(seconds))
        .await?;
    let (own_cpu, brokers_cpu) = (
        contestant::cpu_seconds(contestant.pid)? - own_cpu,
        cluster.cpu_seconds()? - brokers_cpu,
    );
    let (events, stored) = (
        (latencies.len() * load.events) as i64,
        cluster.count(load)? - records,
    );
    // Each transaction also leaves a marker in the partitions that it wrote to.
    let agrees = stored == events
        || (load.is_transactional() && stored > events && stored < events + events / 10);
    anyhow::ensure!(
        agrees,
        "{} acknowledged {events} events under `{}`, but the topic gained {stored}",
        contestant.name,
        load.name
    );
    latencies.sort();
    let (events, percentile) = (events as f64, |share: usize| {
        latencies[latencies.len() * share / 100].as_secs_f64() * 1e3
    });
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

/// The median, and half the range as a share of it.
fn spread(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let median = values[values.len() / 2];
    let decimals = if median < 10.0 {
        2
    } else {
        usize::from(median < 100.0)
    };
    format!(
        "{median:.decimals$} ±{:.0}%",
        50.0 * (values[values.len() - 1] - values[0]) / median
    )
}
