//! Producers that link a Kafka client, and so have no HTTP to speak and no JSON to read.
//!
//! Each is a process with as many callers as the load has connections. A caller writes one request's events, and waits
//! until all are acknowledged. The process reads the length of a turn from a line, and answers with a line of JSON:
//! how long the turn took, and the list of the callers' latencies. All times are in microseconds.

use std::{
    cell::RefCell,
    fs,
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{ChildStdin, ChildStdout, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, ensure};

use crate::{
    cluster::Cluster,
    contestant::Contestant,
    drive::EVENTS,
    loads::Load,
    round::{self, Entry},
};

/// The linger is the only setting that is tried at several values.
const LINGERS_US: [u32; 5] = [0, 100, 300, 1000, 5000];
const TRIAL_SECONDS: f64 = 1.0;

#[derive(Clone, Copy, Debug)]
pub enum Client {
    FranzGo,
    Librdkafka,
}

/// What both programs take.
#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long)]
    pub brokers: String,
    #[arg(long)]
    pub topic: String,
    #[arg(long)]
    pub file: PathBuf,
    #[arg(long)]
    pub callers: usize,
    #[arg(long)]
    pub events: usize,
    #[arg(long)]
    pub linger_us: u32,
}

pub struct Pipes(RefCell<(ChildStdin, BufReader<ChildStdout>)>);

impl Pipes {
    /// Every latency, and how long it all took.
    pub fn take_turn(&self, length: Duration) -> anyhow::Result<(Vec<Duration>, Duration)> {
        let (input, output) = &mut *self.0.borrow_mut();
        writeln!(input, "{}", length.as_micros())?;
        let mut line = String::new();
        output.read_line(&mut line)?;
        let (elapsed, latencies): (u64, Vec<u64>) =
            serde_json::from_str(&line).context("the producer has failed")?;
        let latencies = latencies.into_iter().map(Duration::from_micros).collect();
        Ok((latencies, Duration::from_micros(elapsed)))
    }
}

impl Client {
    /// With the linger that gives it the highest rate under this load.
    pub async fn at_its_best<'a>(
        self,
        cluster: &Cluster,
        load: &'a Load,
    ) -> anyhow::Result<Entry<'a>> {
        let file = scratch("events.ndjson");
        let mut rng = fastrand::Rng::with_seed(1);
        let bodies: Vec<_> = (0..EVENTS / load.events)
            .map(|_| load.body(false, &mut rng))
            .collect();
        fs::write(&file, bodies.join("\n"))?;
        let program = self.build()?;
        let mut entries = Vec::new();
        for linger_us in LINGERS_US {
            let mut command = Command::new(&program);
            if matches!(self, Self::Librdkafka) {
                command.arg("librdkafka");
            }
            command
                .args([
                    "--brokers",
                    &cluster.brokers,
                    "--topic",
                    &load.topic_names()[0],
                ])
                .args([
                    "--callers",
                    &load.connections.to_string(),
                    "--events",
                    &load.events.to_string(),
                ])
                .args(["--linger-us", &linger_us.to_string(), "--file"])
                .arg(&file);
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            let input = child.stdin.take().context("the pipe was asked for")?;
            let output = child.stdout.take().context("the pipe was asked for")?;
            let name = format!("{}, linger {} ms", self.name(), f64::from(linger_us) / 1e3);
            let pipes = Pipes(RefCell::new((input, BufReader::new(output))));
            entries.push(Entry::native(
                Contestant::of_child(&name, child),
                pipes,
                load,
            ));
        }
        round::run(cluster, &entries, load.turn_seconds(), 1).await?;
        let figures = round::run(
            cluster,
            &entries,
            TRIAL_SECONDS,
            load.turns_in(TRIAL_SECONDS),
        )
        .await?;
        let rates = figures.iter().map(|[rate, ..]| rate);
        let best = entries
            .into_iter()
            .zip(rates)
            .max_by(|one, other| one.1.total_cmp(other.1));
        Ok(best.context("there are lingers to try")?.0)
    }

    fn name(self) -> &'static str {
        match self {
            Self::FranzGo => "franz-go",
            Self::Librdkafka => "librdkafka",
        }
    }

    fn build(self) -> anyhow::Result<PathBuf> {
        if matches!(self, Self::Librdkafka) {
            return Ok(std::env::current_exe()?);
        }
        let program = scratch("franz-go");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/gateway/franz-go");
        let built = Command::new("go")
            .args(["build", "-C", source, "-o"])
            .arg(&program)
            .status();
        ensure!(
            built
                .context("the producer on franz-go needs Go")?
                .success(),
            "cannot build {source}"
        );
        Ok(program)
    }
}

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}
