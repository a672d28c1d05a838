//! `keyway top`

mod render;
mod sample;

use std::{
    io::IsTerminal,
    time::{Duration, Instant},
};

use anyhow::Context;
use serde::Serialize;

use self::sample::{Bounds, Sample};
use super::{Cluster, open_topic, plan::recognise::Producer, print};
use crate::{
    kafka::{Client, ClientSettings, MetadataCache},
    replicas::{
        fleet::ROUTING_GROUP,
        moves::{
            GroupWatcher,
            core::{GroupLag, GroupQuestion},
        },
        owners,
    },
    text::printable,
    topics::skew::Report,
};

const LOOK_EVERY: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Top {
    #[command(flatten)]
    cluster: Cluster,
    /// The topic
    #[arg(long, short)]
    topic: String,
    /// How far back to read
    #[arg(long, value_name = "TIME", default_value = "5m")]
    since: humantime::Duration,
    /// Of more records than this, only the newest are read, from each partition the same share
    #[arg(long, value_name = "RECORDS", default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    max_records: u64,
    /// Give up if reading takes longer
    #[arg(long, value_name = "TIME", default_value = "60s")]
    timeout: humantime::Duration,
    /// Print JSON, once
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct View {
    topic: String,
    /// How many offsets are within `--since`. The skew's `events` says how many records were read.
    offsets: u64,
    producer: Option<Producer>,
    skew: Report,
}

impl Top {
    pub async fn run(self) -> anyhow::Result<()> {
        let settings = self.cluster.settings()?;
        let metadata = MetadataCache::start(Client::new(&settings)?);
        let cached = metadata.add_topic(&self.topic);
        cached.do_not_warn();
        let keeps_updating = !self.json && std::io::stdout().is_terminal();
        loop {
            let started = Instant::now();
            let view = tokio::time::timeout(*self.timeout, self.look(&settings)).await;
            let mut view = view.with_context(|| {
                format!(
                    "`{}` was not read within {}; lower --max-records",
                    self.topic, self.timeout
                )
            })??;
            metadata.refresh().await;
            let question = GroupQuestion {
                named: [].into(),
                ignored: vec![
                    ROUTING_GROUP.to_owned(),
                    owners::group_name(None, &self.topic),
                ],
                partitions: view
                    .skew
                    .partitions
                    .iter()
                    .map(|load| load.partition)
                    .collect(),
                cuts: None,
                tells_markers: true,
            };
            let lag = GroupWatcher::new(metadata.clone(), cached.clone(), question)
                .look()
                .await
                .and_then(GroupLag::of);
            GroupLag::add_to(&mut view.skew, &lag);
            let text = if self.json {
                format!("{:#}\n", serde_json::json!(view))
            } else {
                render::render(&view)
            };
            if !keeps_updating {
                print(printable(&text));
                return Ok(());
            }
            print(format!("{CLEAR_SCREEN}{}", printable(&text)));
            // Each look reads the whole time again, which must not keep the brokers busy.
            tokio::time::sleep(LOOK_EVERY.max(4 * started.elapsed())).await;
        }
    }

    async fn look(&self, settings: &ClientSettings) -> anyhow::Result<View> {
        let reader = open_topic(settings, &self.topic).await?;
        let bounds = Bounds {
            since: *self.since,
            max_records: self.max_records,
        };
        let sample = Sample::read(&reader, &bounds)
            .await
            .with_context(|| format!("cannot read `{}`", self.topic))?;
        let (producer, mut skew) = sample.judge(reader.partition_count());
        skew.window_seconds = self.since.as_secs();
        Ok(View {
            topic: self.topic.clone(),
            offsets: sample.offsets,
            producer,
            skew,
        })
    }
}
