//! One round, in which the contestants take short turns.
//!
//! A shared machine can change its speed severalfold within a second. With many short turns, all contestants meet
//! the same machine.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    cluster::Cluster,
    contestant::{Contestant, cpu_seconds},
    drive::{Connections, Requests},
    loads::Load,
    native::Pipes,
    table::Figures,
};

pub struct Entry<'a> {
    pub contestant: Contestant,
    load: &'a Load,
    work: Work,
}

enum Work {
    Writes(Requests),
    Probes(Requests),
    Native(Pipes),
}

impl<'a> Entry<'a> {
    pub fn new(contestant: Contestant, load: &'a Load) -> Self {
        Self {
            work: Work::Writes(Requests::new(&contestant, load)),
            contestant,
            load,
        }
    }

    pub fn native(contestant: Contestant, pipes: Pipes, load: &'a Load) -> Self {
        Self {
            work: Work::Native(pipes),
            contestant,
            load,
        }
    }

    pub fn probes_of(keyway: &Contestant, load: &'a Load) -> Self {
        Self {
            work: Work::Probes(Requests::probes(&keyway.admin_address)),
            contestant: Contestant::of_process("Its /healthz", keyway.pid),
            load,
        }
    }
}

/// One contestant's turns so far.
struct Run<'a> {
    entry: &'a Entry<'a>,
    connections: Connections,
    latencies: Vec<Duration>,
    elapsed: Duration,
    own_cpu: f64,
    brokers_cpu: f64,
}

impl<'a> Run<'a> {
    async fn start(entry: &'a Entry<'a>) -> anyhow::Result<Self> {
        let connections = match &entry.work {
            Work::Writes(requests) | Work::Probes(requests) => requests.connect(entry.load).await?,
            Work::Native(_) => Connections::default(),
        };
        entry.contestant.forget_peak();
        Ok(Self {
            entry,
            connections,
            latencies: Vec::new(),
            elapsed: Duration::ZERO,
            own_cpu: 0.0,
            brokers_cpu: 0.0,
        })
    }

    async fn take_turn(&mut self, cluster: &Cluster, length: Duration) -> anyhow::Result<()> {
        let Entry {
            contestant,
            load,
            work,
        } = self.entry;
        let own_cpu_before = cpu_seconds(contestant.pid)?;
        let brokers_cpu_before = cluster.cpu_seconds()?;
        let (latencies, elapsed) = match work {
            Work::Writes(requests) | Work::Probes(requests) => {
                requests.send(&mut self.connections, load, length).await?
            }
            Work::Native(pipes) => pipes.take_turn(length)?,
        };
        self.own_cpu += cpu_seconds(contestant.pid)? - own_cpu_before;
        self.brokers_cpu += cluster.cpu_seconds()? - brokers_cpu_before;
        self.latencies.extend(latencies);
        self.elapsed += elapsed;
        Ok(())
    }

    fn events(&self) -> i64 {
        (self.latencies.len() * self.entry.load.events) as i64
    }

    fn figures(mut self) -> anyhow::Result<Figures> {
        let events = self.events() as f64;
        self.latencies.sort();
        let percentile =
            |share: usize| self.latencies[self.latencies.len() * share / 100].as_secs_f64() * 1e3;
        Ok([
            events / self.elapsed.as_secs_f64(),
            percentile(50),
            percentile(99),
            self.own_cpu * 1e6 / events,
            self.brokers_cpu * 1e6 / events,
            self.entry.contestant.memory_mib("VmHWM")?,
        ])
    }
}

/// Loads each contestant for `seconds` in all, and returns their figures in the order of `entries`.
pub async fn run(
    cluster: &Cluster,
    entries: &[Entry<'_>],
    seconds: f64,
    turns: usize,
) -> anyhow::Result<Vec<Figures>> {
    let loads_by_topics: BTreeMap<_, _> = entries
        .iter()
        .map(|entry| (entry.load.topic_names(), entry.load))
        .collect();
    let mut records_before = Vec::new();
    for load in loads_by_topics.into_values() {
        records_before.push((load, cluster.count(load)?));
    }
    let mut runs = Vec::new();
    for entry in entries {
        runs.push(Run::start(entry).await?);
    }
    let length = Duration::from_secs_f64(seconds / turns as f64);
    let mut order: Vec<_> = (0..runs.len()).collect();
    for _ in 0..turns {
        // In a fixed order, one contestant would always inherit the work that the same other one left to the brokers.
        fastrand::shuffle(&mut order);
        for &next in &order {
            runs[next].take_turn(cluster, length).await?;
        }
    }
    for (load, before) in records_before {
        check_stored(load, cluster.count(load)? - before, &runs)?;
    }
    runs.into_iter().map(Run::figures).collect()
}

/// The load's topics must have gained exactly the events that their writers acknowledged.
fn check_stored(load: &Load, stored: i64, runs: &[Run]) -> anyhow::Result<()> {
    let writers = runs
        .iter()
        .filter(|run| run.entry.load.topic_names() == load.topic_names())
        .filter(|run| !matches!(run.entry.work, Work::Probes(_)));
    let events: i64 = writers.map(Run::events).sum();
    // An owner leaves a marker when it takes a partition over, and a release that writes in transactions leaves many.
    let has_markers = load.is_exactly_once() && stored > events && stored <= 2 * events + 100;
    anyhow::ensure!(
        stored == events || has_markers,
        "the gateways acknowledged {events} events under `{}`, but the topic gained {stored}",
        load.name
    );
    Ok(())
}
