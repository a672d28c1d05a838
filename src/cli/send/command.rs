//! `keyway send`.

use std::{fs::File, io, num::NonZeroU32, path::PathBuf, time::Duration};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Content, Journal, Run, Source, Topic};
use crate::{
    cli::{Credentials, Usage, print},
    text::counted,
};

/// Longer than any `request_timeout` that makes sense, so that the gateway's answer comes first.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const STANDARD_INPUT: &str = "-";

#[derive(clap::Args)]
pub struct Command {
    /// The gateway, such as http://localhost:8080
    #[arg(long, env = "KEYWAY_URL")]
    url: reqwest::Url,
    /// The topic
    #[arg(long)]
    topic: String,
    /// Each line is a record with its key and headers, as the records route takes it or `kcat -J` prints it
    #[arg(long)]
    records: bool,
    /// Send at most this many lines a second
    #[arg(long, value_name = "LINES")]
    rate: Option<NonZeroU32>,
    /// Keep track in this file, and go on from where it says
    #[arg(long, value_name = "STATE_FILE")]
    resume: Option<PathBuf>,
    /// How long to retry one request
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = humantime::parse_duration)]
    give_up_after: Duration,
    #[command(flatten)]
    credentials: Credentials,
    /// Files with one JSON event on each line, plain or gzip; - is standard input
    #[arg(value_name = "FILE", default_value = STANDARD_INPUT)]
    files: Vec<String>,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let bar = progress_bar(self.total_bytes()?);
        let client = self.credentials.client(&self.url, REQUEST_TIMEOUT)?;
        let content = if self.records {
            Content::Records
        } else {
            Content::Events
        };
        let topic = Topic::open(client, &self.url, &self.topic, content).await?;
        let journal = match &self.resume {
            Some(path) => Journal::open(path, &self.topic, &self.files)
                .map_err(|error| Usage(format!("{}: {error:#}", path.display())))?,
            None => Journal::none(),
        };
        let warn = |line: &str| bar.suspend(|| eprintln!("keyway: {line}"));
        let mut run = Run::new(topic, journal, self.give_up_after, self.rate, &warn);
        for (index, name) in self.files.iter().enumerate() {
            let (name, source): (&str, Source) = match name.as_str() {
                STANDARD_INPUT => ("standard input", Box::new(bar.wrap_read(io::stdin()))),
                path => (path, Box::new(bar.wrap_read(File::open(path)?))),
            };
            run.send_file(index, name, source)
                .await
                .inspect_err(|_| bar.finish_and_clear())?;
        }
        bar.finish_and_clear();

        let counts = run.counts;
        let mut summary = format!(
            "{} written to `{}`",
            counted(counts.written, "line"),
            self.topic
        );
        for (count, what) in [
            (counts.duplicates, "of them already there"),
            (counts.skipped, "skipped by the topic's settings"),
            (run.sent_earlier, "sent by an earlier run"),
        ] {
            if count > 0 {
                summary += &format!(", {count} {what}");
            }
        }
        print(summary + "\n");
        Ok(())
    }

    /// Also finds a misspelt name before the first file is sent. A pipe has no size.
    fn total_bytes(&self) -> Result<Option<u64>, Usage> {
        let mut sizes = Vec::new();
        for name in &self.files {
            if name == STANDARD_INPUT {
                sizes.push(None);
                continue;
            }
            let file = std::fs::metadata(name)
                .map_err(|error| Usage(format!("cannot read {name}: {error}")))?;
            if file.is_dir() {
                return Err(Usage(format!("{name} is a folder; name the files in it")));
            }
            sizes.push(file.is_file().then_some(file.len()));
        }
        Ok(sizes.into_iter().sum())
    }
}

/// It is drawn only where standard error is a terminal.
fn progress_bar(total_bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match total_bytes {
        Some(total) => (
            ProgressBar::new(total),
            "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
        ),
        None => (
            ProgressBar::no_length(),
            "{spinner} {bytes}, {bytes_per_sec}",
        ),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
