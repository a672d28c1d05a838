//! `keyway verify`

use std::{collections::BTreeMap, ops::Range, path::PathBuf, time::Duration};

use anyhow::Context;
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};

use super::{Cluster, Usage, partition_count, print, progress};
use crate::{
    fetch,
    kafka::{ClientSettings, Reader},
    verify::{self, Landed, Load, Run, Verdict},
};

/// How often reading the topic back is tried.
const LOOKS: usize = 5;

#[derive(clap::Args)]
pub struct Verify {
    /// The gateways, such as http://127.0.0.1:8080
    #[arg(long = "url", value_name = "URL", num_args = 1.., value_delimiter = ',', required = true)]
    urls: Vec<reqwest::Url>,
    /// A scratch topic that the gateways serve; nothing else is written to
    #[arg(long)]
    topic: String,
    #[command(flatten)]
    cluster: Cluster,
    /// A token for the gateways
    #[arg(long, env = "KEYWAY_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A PEM file with the authority of the gateways' certificates
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    #[command(flatten)]
    load: Load,
    /// How long to wait before reading, so that unknown events can land
    #[arg(long, default_value = "1s")]
    settle: humantime::Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn run(self) -> anyhow::Result<bool> {
        let verdict = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(self.write_and_judge())?;
        print(if self.json {
            format!("{}\n", serde_json::json!(verdict))
        } else {
            verdict.table()
        });
        Ok(verdict.passed)
    }

    async fn write_and_judge(&self) -> anyhow::Result<Verdict> {
        let connection = self.cluster.connect()?;
        let (_, before) = self.look(&connection)?;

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
        let interrupt = async {
            tokio::signal::ctrl_c().await.ok();
            run.interrupted.set(true);
            std::future::pending().await
        };
        let history =
            tokio::select! { history = run.send() => history?, never = interrupt => never };
        tokio::time::sleep(*self.settle).await;

        // A whole run is not thrown away because the cluster needs a moment after the last fault.
        let looked = (1..LOOKS).fold(self.look(&connection), |looked, _| {
            looked.or_else(|_| {
                std::thread::sleep(Duration::from_secs(2));
                self.look(&connection)
            })
        });
        let (reader, mut ranges) = looked?;
        ranges.iter_mut().for_each(|(partition, range)| {
            range.start = before.get(partition).map_or(0, |before| before.end)
        });
        let bar = progress(
            ranges
                .values()
                .map(|range| (range.end - range.start).max(0) as u64)
                .sum(),
            "reading",
        );
        let mut log = Vec::<Landed>::new();
        reader.read(&ranges, |record| {
            let (key, value) = (
                record.key().unwrap_or_default(),
                record.value().unwrap_or_default(),
            );
            log.extend(
                run.payloads
                    .landed(key, value, record.partition(), record.offset()),
            );
            bar.inc(1);
        })?;
        let mut verdict = verify::judge(&history, &log, *self.load.deadline);
        verdict
            .examples
            .extend(run.last_problem.take().filter(|_| verdict.written == 0));
        Ok(verdict)
    }

    /// The topic's offsets now, by new clients: it may have grown, and old ones may remember dead leaders.
    fn look(
        &self,
        connection: &ClientSettings,
    ) -> anyhow::Result<(Reader, BTreeMap<u32, Range<i64>>)> {
        let partitions = partition_count(connection, &self.topic)?;
        let reader = Reader::new(connection, &self.topic, "keyway-verify")?;
        let extents = reader.extents(0..partitions)?;
        Ok((reader, extents))
    }

    fn client(&self) -> anyhow::Result<reqwest::Client> {
        let strictest = self
            .urls
            .iter()
            .find(|url| url.scheme() == "https")
            .unwrap_or(&self.urls[0]);
        let mut client = fetch::client_for(
            strictest.as_str(),
            *self.load.deadline + Duration::from_secs(2),
        );
        if let Some(token) = &self.token {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Usage("the token cannot go in a header".into()))?;
            value.set_sensitive(true);
            client = client.default_headers(HeaderMap::from_iter([(AUTHORIZATION, value)]));
        }
        if let Some(path) = &self.ca {
            let pem =
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
        }
        Ok(client.build()?)
    }
}
