//! `keyway redrive`: dead letters, sent again one at a time, which is what keeps their order.

mod letter;
mod post;
mod progress;
mod run;
mod topics;

use std::{path::PathBuf, time::Duration};

use self::{
    letter::SentAs,
    post::Gateway,
    run::{Counts, Run},
    topics::Topics,
};
use super::{Credentials, Usage, load, print, topic_url};
use crate::{kafka::Client, text::counted};

#[derive(clap::Args)]
pub struct Redrive {
    /// The gateway's configuration file
    #[arg(long, value_name = "FILE", env = "KEYWAY_CONFIG")]
    config: PathBuf,
    /// The gateway, such as http://localhost:8080
    #[arg(long, env = "KEYWAY_URL")]
    url: reqwest::Url,
    /// The topic or entrance that the events were sent to
    #[arg(long)]
    topic: String,
    /// Keep track in this file, so that a run after a kill need not read the whole topic
    #[arg(long, value_name = "STATE_FILE")]
    resume: Option<PathBuf>,
    /// Count what would now pass, by cause, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// How the dead letters of version 0.1.0 were sent, where they do not show it
    #[arg(long, value_name = "ROUTE")]
    old_as: Option<SentAs>,
    /// How long to retry one letter
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = humantime::parse_duration)]
    give_up_after: Duration,
    #[command(flatten)]
    credentials: Credentials,
}

impl Redrive {
    /// Says whether every letter has passed.
    pub async fn run(self) -> anyhow::Result<bool> {
        let topics = Topics::of(load(&self.config)?, &self.topic)?;
        let client = Client::new(&topics.loaded.kafka)?;
        let sources = topics.dead_letter_topics(client.metadata(None).await?.topics.keys());
        if sources.is_empty() {
            return Err(Usage(format!(
                "`{}` has no dead-letter topic; see its `on_invalid`",
                self.topic
            ))
            .into());
        }
        let gateway = Gateway {
            client: self.credentials.client(
                &self.url,
                2 * topics.loaded.config.request_timeout.0 + Duration::from_secs(10),
            )?,
            url: topic_url(&self.url, &self.topic, &["redrive"])?,
            is_dry_run: self.dry_run,
        };
        let mut counts = Counts::default();
        for dead_letter_topic in &sources {
            let run = Run {
                command: &self,
                topics: &topics,
                client: &client,
                gateway: &gateway,
                dead_letter_topic,
            };
            if let Err(error) = run.send_all(&mut counts).await {
                print(self.summary(&counts));
                return Err(error);
            }
        }
        print(self.summary(&counts));
        Ok(counts.by_cause.values().all(|count| count.failed == 0))
    }

    fn summary(&self, counts: &Counts) -> String {
        let (pass, fail) = if self.dry_run {
            ("would pass", "would fail")
        } else {
            ("passed", "failed again")
        };
        let passed: u64 = counts.by_cause.values().map(|count| count.passed).sum();
        let failed: u64 = counts.by_cause.values().map(|count| count.failed).sum();
        let mut text = format!(
            "Of {} for `{}`, {passed} {pass} and {failed} {fail}.\n",
            counted(passed + failed, "dead letter"),
            self.topic
        );
        for (cause, count) in &counts.by_cause {
            text += &format!(
                "  {}: {} {pass}, {} {fail}\n",
                crate::text::printable(cause),
                count.passed,
                count.failed
            );
        }
        if counts.copies > 0 {
            text += &format!(
                "Left out as left by a sender's retry: {}.\n",
                counted(counts.copies, "repeated letter")
            );
        }
        if failed > 0 && !self.dry_run {
            text += "Those that failed are at the end of the dead-letter topic, with their new cause, for the next run.\n";
        }
        text
    }
}
