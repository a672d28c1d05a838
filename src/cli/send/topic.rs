//! A topic as a gateway's HTTP API offers it.

use std::time::Duration;

use anyhow::bail;
use http::{StatusCode, header};
use reqwest::Url;
use serde::Deserialize;

use super::{Content, batch::Batch};
use crate::{
    cli::{MAX_ANSWER_BYTES, topic_url},
    fetch,
};

pub struct Topic {
    client: reqwest::Client,
    write_url: Url,
    pub content: Content,
    /// For how long a repeated id is recognised, on a topic with `exactly_once`.
    pub window: Option<Duration>,
}

/// What one attempt came to.
pub enum Attempt {
    Done(Counts),
    /// One result for each line, of which at least one has failed.
    Partly {
        results: Vec<LineResult>,
        detail: String,
    },
    TooLarge(String),
    /// Nothing was written, and sending again would not help.
    Refused(String),
    /// Nothing was written.
    Later {
        cause: String,
        wait: Option<Duration>,
    },
    /// What was written is not these lines.
    Miscounted(String),
    /// Any of the lines may have been written.
    Unanswered(String),
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Counts {
    pub written: u64,
    pub duplicates: u64,
    pub skipped: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LineResult {
    pub status: String,
    pub code: String,
    pub retryable: bool,
    pub duplicate: bool,
}

impl Counts {
    pub fn add(&mut self, other: Self) {
        self.written += other.written;
        self.duplicates += other.duplicates;
        self.skipped += other.skipped;
    }

    /// `None` for a line that has failed.
    pub fn of(result: &LineResult) -> Option<Self> {
        match result.status.as_str() {
            "written" => Some(Self {
                written: 1,
                duplicates: result.duplicate.into(),
                skipped: 0,
            }),
            "skipped" => Some(Self {
                skipped: 1,
                ..Self::default()
            }),
            _ => None,
        }
    }
}

/// The fields of every answer that matter here. A proxy's own error page has none of them.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    results: Vec<LineResult>,
    counts: Option<Counts>,
    code: Option<String>,
    detail: String,
    retryable: bool,
    delivery: Option<String>,
    split: Option<String>,
    window_seconds: Option<u64>,
}

impl Answer {
    async fn read(response: reqwest::Response) -> anyhow::Result<Self> {
        let status = response.status();
        let body = fetch::body_within(response, MAX_ANSWER_BYTES).await?;
        let mut answer: Self = serde_json::from_slice(&body).unwrap_or_default();
        answer.detail = match &answer.code {
            Some(code) => format!("{} ({code})", answer.detail),
            None => format!("the answer, {status}, is not a gateway's"),
        };
        Ok(answer)
    }
}

impl Topic {
    pub async fn open(
        client: reqwest::Client,
        gateway: &Url,
        name: &str,
        content: Content,
    ) -> anyhow::Result<Self> {
        let route = if content == Content::Records {
            "records"
        } else {
            "events"
        };
        let write_url = topic_url(gateway, name, &[route])?;
        let response = client.get(topic_url(gateway, name, &[])?).send().await;
        let response = response.map_err(|error| {
            anyhow::anyhow!("cannot reach the gateway: {}", fetch::describe(error))
        })?;
        let answer = Answer::read(response).await?;
        let Some(delivery) = answer.delivery else {
            bail!("{}", answer.detail);
        };
        if let Some(split) = answer
            .split
            .filter(|split| split != "lines" && content == Content::Events)
        {
            bail!(
                "the topic has `split: {split}`, so its records would not be the lines of the file; nothing was sent"
            );
        }
        // A gateway that does not state the window promises nothing about a repeat that comes late.
        let window = (delivery == "exactly_once")
            .then(|| Duration::from_secs(answer.window_seconds.unwrap_or(0)));
        Ok(Self {
            client,
            write_url,
            content,
            window,
        })
    }

    /// Whether the gateway, or a proxy before it, refuses a request of this size. It asks with a dry run.
    pub async fn is_too_large(&self, batch: &Batch) -> bool {
        let mut url = self.write_url.clone();
        url.set_query(Some("dry_run=true"));
        let response = self.request(url, batch, "dry-run").send().await;
        response.is_ok_and(|response| response.status() == StatusCode::PAYLOAD_TOO_LARGE)
    }

    fn request(
        &self,
        url: reqwest::Url,
        batch: &Batch,
        idempotency_key: &str,
    ) -> reqwest::RequestBuilder {
        let (media_type, body) = match self.content {
            Content::Events => ("application/x-ndjson", batch.body.clone()),
            Content::Records => ("application/json", batch.as_records().into()),
        };
        self.client
            .post(url)
            .header(header::CONTENT_TYPE, media_type)
            .header("prefer", "return=minimal")
            .header("idempotency-key", idempotency_key)
            .body(body)
    }

    pub async fn post(&self, batch: &Batch, idempotency_key: &str) -> Attempt {
        let request = self.request(self.write_url.clone(), batch, idempotency_key);
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() => {
                return Attempt::Later {
                    cause: fetch::describe(error),
                    wait: None,
                };
            }
            Err(error) => return Attempt::Unanswered(fetch::describe(error)),
        };
        let status = response.status();
        let wait = response.headers().get(header::RETRY_AFTER);
        let wait = wait
            .and_then(|seconds| seconds.to_str().ok()?.parse().ok())
            .map(Duration::from_secs);
        match Answer::read(response).await {
            Ok(answer) => judge(status, answer, wait, batch.lines.len()),
            Err(error) => Attempt::Unanswered(format!("{error:#}")),
        }
    }
}

fn judge(status: StatusCode, answer: Answer, wait: Option<Duration>, lines: usize) -> Attempt {
    let Answer {
        results, detail, ..
    } = answer;
    if let Some(counts) = answer.counts {
        match counts.written + counts.skipped {
            stored if stored == lines as u64 => Attempt::Done(counts),
            stored => Attempt::Miscounted(format!(
                "the gateway made {stored} records of {lines} lines; see the topic's `split`"
            )),
        }
    } else if results.len() == lines {
        Attempt::Partly { results, detail }
    } else if !results.is_empty() || status.is_success() {
        Attempt::Unanswered(format!(
            "the answer has {} results for {lines} lines",
            results.len()
        ))
    } else if status == StatusCode::PAYLOAD_TOO_LARGE {
        Attempt::TooLarge(detail)
    } else if status == StatusCode::INTERNAL_SERVER_ERROR
        || (answer.code.is_none() && status.is_server_error())
    {
        Attempt::Unanswered(detail)
    } else if answer.retryable || status == StatusCode::TOO_MANY_REQUESTS {
        Attempt::Later {
            cause: detail,
            wait,
        }
    } else {
        Attempt::Refused(detail)
    }
}
