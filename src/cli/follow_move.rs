//! `keyway move`

use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use super::{Credentials, print};
use crate::replicas::fleet::{MoveState, MoveStatus};

const ASK_EVERY: Duration = Duration::from_millis(250);
const REPEAT_AFTER: Duration = Duration::from_secs(30);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A rolling restart can take the replica away for a moment.
const UNREACHABLE_FOR: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct FollowMove {
    /// A replica's admin port, such as http://127.0.0.1:8081
    #[arg(long)]
    url: reqwest::Url,
    /// The topic
    #[arg(long)]
    topic: String,
    /// Wait for this routing, even if the replica has not read the new file yet
    #[arg(long, value_name = "FINGERPRINT")]
    to: Option<String>,
    /// Exit 1 if the move has not settled in this time
    #[arg(long, default_value = "1h")]
    timeout: humantime::Duration,
    #[command(flatten)]
    credentials: Credentials,
}

impl FollowMove {
    pub async fn run(self) -> anyhow::Result<bool> {
        let client = self.credentials.client(&self.url, ANSWER_TIMEOUT)?;
        let url = format!(
            "{}/v1/topics/{}/move",
            self.url.as_str().trim_end_matches('/'),
            self.topic
        );
        let style =
            indicatif::ProgressStyle::with_template("{bar:30} {pos}/{len} partitions switched");
        let bar = indicatif::ProgressBar::new(0).with_style(style.expect("the template is valid"));
        let started = Instant::now();
        let mut answered_at = None::<Instant>;
        let mut last_line = String::new();
        let mut printed_at = started;
        while started.elapsed() < *self.timeout {
            let response = match client.get(&url).send().await {
                Err(_) if answered_at.is_some_and(|at| at.elapsed() < UNREACHABLE_FOR) => {
                    tokio::time::sleep(ASK_EVERY).await;
                    continue;
                }
                result => result.context("cannot reach the gateway")?,
            };
            answered_at = Some(Instant::now());
            let status = read(response).await?;
            let line = self.describe(&status);
            if self.has_settled(&status) {
                bar.finish_and_clear();
                print(line + "\n");
                return Ok(true);
            }
            // A count of records changes with every answer, and is not worth a line each time.
            let words = |line: &str| line.replace(|character: char| character.is_ascii_digit(), "");
            if words(&line) != words(&last_line) || printed_at.elapsed() >= REPEAT_AFTER {
                printed_at = Instant::now();
                bar.suspend(|| print(format!("{line}\n")));
            }
            last_line = line;
            bar.set_length(status.partitions.len() as u64);
            bar.set_position(
                status
                    .partitions
                    .iter()
                    .filter(|source| source.state == "switched")
                    .count() as u64,
            );
            tokio::time::sleep(ASK_EVERY).await;
        }
        bar.finish_and_clear();
        eprintln!(
            "keyway: the move has not settled in {}, and goes on without this command",
            self.timeout
        );
        Ok(false)
    }

    fn has_settled(&self, status: &MoveStatus) -> bool {
        status.state == MoveState::Settled
            && status.reload_error.is_none()
            && self.to.as_ref().is_none_or(|to| *to == status.to)
    }

    fn describe(&self, status: &MoveStatus) -> String {
        let topic = &self.topic;
        let reason = status
            .reason
            .as_ref()
            .map(|reason| format!(": {reason}"))
            .unwrap_or_default();
        match status.state {
            MoveState::Settled if self.has_settled(status) => {
                let mut lines = vec![format!("{topic} has settled on the routing {}.", status.to)];
                lines.extend(
                    status
                        .rounds
                        .iter()
                        .map(|round| format!("Balanced at {}: {}.", round.at, round.account)),
                );
                lines.extend(
                    status
                        .next_round
                        .iter()
                        .map(|account| format!("A round is due: {account}.")),
                );
                lines.join("\n")
            }
            MoveState::Settled if let Some(error) = &status.reload_error => {
                format!("{topic} waits, since the replica has not taken its file:\n{error}")
            }
            MoveState::Settled => format!(
                "{topic} waits: the replica's file still has the routing {}",
                status.to
            ),
            MoveState::Waiting => format!("{topic} waits{reason}"),
            MoveState::Moving => match &status.deferred {
                Some(queue) => {
                    let left = queue
                        .seconds_left
                        .map(|seconds| format!(", and about {seconds} s are left"))
                        .unwrap_or_default();
                    format!(
                        "{topic} has deferred {} events, the oldest for {:.0} s{left}{reason}",
                        queue.events, queue.oldest_seconds
                    )
                }
                None => format!("{topic} holds the moving keys{reason}"),
            },
        }
    }
}

async fn read(response: reqwest::Response) -> anyhow::Result<MoveStatus> {
    let status = response.status();
    let body: serde_json::Value = serde_json::from_slice(&response.bytes().await?)
        .context("the URL is not a Keyway's admin port")?;
    if !status.is_success() {
        bail!(
            "the gateway answers {status}: {}",
            body["detail"].as_str().unwrap_or_default()
        );
    }
    Ok(serde_json::from_value(body)?)
}
