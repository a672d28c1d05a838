//! `keyway verify`

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::Context;
use hashbrown::HashSet;

use super::{
    Landed, Load, Payloads, Report, Run,
    group::{GroupOptions, Processing},
    history::{History, Told},
};
use crate::{
    cli::{Cluster, Credentials, open_topic, print, progress},
    kafka::{ClientSettings, Consumer},
};

/// How often reading the topic back is tried.
const LOOKS: usize = 5;

#[derive(clap::Args)]
pub struct Command {
    /// The gateways, such as http://127.0.0.1:8080
    #[arg(long = "url", value_name = "URL", num_args = 1.., value_delimiter = ',', required = true)]
    urls: Vec<reqwest::Url>,
    /// A scratch topic that the gateways serve; nothing else is written to
    #[arg(long)]
    topic: String,
    #[command(flatten)]
    cluster: Cluster,
    #[command(flatten)]
    credentials: Credentials,
    #[command(flatten)]
    load: Load,
    /// How long to wait before reading, so that unknown events can land
    #[arg(long, default_value = "1s")]
    settle: humantime::Duration,
    /// Deferred events count as lost once no record has arrived for this long
    #[arg(long, default_value = "5m")]
    wait_for_deferred: humantime::Duration,
    /// How the topic is read back
    #[arg(long, default_value = "read_committed", value_parser = ["read_committed", "read_uncommitted"])]
    isolation: String,
    #[command(flatten)]
    consumers: GroupOptions,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<bool> {
        let report = self.write_and_judge().await?;
        print(if self.json {
            format!("{}\n", serde_json::json!(report))
        } else {
            report.table()
        });
        Ok(report.passed)
    }

    async fn write_and_judge(&self) -> anyhow::Result<Report> {
        let settings = self.cluster.settings()?;
        let before = self.offsets(&settings).await?;

        let urls = self.urls.iter().map(|url| {
            format!(
                "{}/v1/topics/{}",
                url.as_str().trim_end_matches('/'),
                self.topic
            )
        });
        let run = Run::new(
            &self.load,
            self.client()?,
            urls.collect(),
            progress(self.load.events, "writing"),
        )
        .await?;
        let processing = match &self.consumers.group {
            Some(group) => Some(
                Processing::start(
                    &settings,
                    group,
                    &self.topic,
                    &self.consumers,
                    &before,
                    run.payloads.clone(),
                )
                .await?,
            ),
            None => None,
        };
        let interrupt = async {
            tokio::signal::ctrl_c().await.ok();
            run.interrupted.set(true);
            std::future::pending().await
        };
        let history = tokio::select! { history = run.send(processing.is_some()) => history?, never = interrupt => never };
        tokio::time::sleep(*self.settle).await;

        let log = self
            .read_back(&settings, before, &history, &run.payloads)
            .await?;
        let processed = match processing {
            Some(processing) => Some(processing.finish(&log).await?),
            None => None,
        };
        let mut report = super::judge(&history, &log, *self.load.deadline);
        if let Some(processed) = processed {
            report.judge_processing(&history, &log, &processed);
        }
        if report.written == 0 {
            report.examples.extend(run.last_problem.take());
        }
        Ok(report)
    }

    /// Reads on for as long as deferred events are missing and records still arrive.
    async fn read_back(
        &self,
        settings: &ClientSettings,
        mut read_to: BTreeMap<u32, Range<i64>>,
        history: &History,
        payloads: &Payloads,
    ) -> anyhow::Result<Vec<Landed>> {
        let mut missing = HashSet::new();
        for exchange in history
            .exchanges
            .iter()
            .filter(|exchange| exchange.deferred > 0)
        {
            let written = exchange
                .events
                .iter()
                .filter(|sent| sent.told == Told::WrittenSomewhere);
            missing.extend(written.map(|sent| (sent.key, sent.number)));
        }
        let bar = progress(
            history
                .exchanges
                .iter()
                .map(|exchange| exchange.events.len() as u64)
                .sum(),
            "reading",
        );
        let mut log = Vec::<Landed>::new();
        let mut arrived_at = Instant::now();
        loop {
            let mut ranges = self.offsets_patiently(settings).await?;
            for (partition, range) in &mut ranges {
                range.start = read_to.get(partition).map_or(0, |earlier| earlier.end);
            }
            let mut consumer = Consumer::new(settings, &self.isolation)?;
            let read = consumer.read(&self.topic, &ranges, |record| {
                if let Some(landed) =
                    payloads.landed(record.key, record.value, record.partition, record.offset)
                {
                    missing.remove(&(landed.key, landed.number));
                    log.push(landed);
                    arrived_at = Instant::now();
                    bar.inc(1);
                }
            });
            read.await
                .with_context(|| format!("cannot read `{}` back", self.topic))?;
            if missing.is_empty() || arrived_at.elapsed() >= *self.wait_for_deferred {
                return Ok(log);
            }
            read_to = ranges;
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
    }

    async fn offsets(
        &self,
        settings: &ClientSettings,
    ) -> anyhow::Result<BTreeMap<u32, Range<i64>>> {
        Ok(open_topic(settings, &self.topic).await?.offsets().await?)
    }

    /// A whole run is not thrown away because the cluster needs a moment after the last fault.
    async fn offsets_patiently(
        &self,
        settings: &ClientSettings,
    ) -> anyhow::Result<BTreeMap<u32, Range<i64>>> {
        for _ in 1..LOOKS {
            match self.offsets(settings).await {
                Ok(offsets) => return Ok(offsets),
                Err(_) => tokio::time::sleep(Duration::from_secs(2)).await,
            }
        }
        self.offsets(settings).await
    }

    fn client(&self) -> anyhow::Result<reqwest::Client> {
        let strictest = self
            .urls
            .iter()
            .find(|url| url.scheme() == "https")
            .unwrap_or(&self.urls[0]);
        self.credentials
            .client(strictest, *self.load.deadline + Duration::from_secs(2))
    }
}
