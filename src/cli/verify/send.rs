//! Sends the history, and writes down every answer.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use futures_util::future::join_all;
use serde::Deserialize;

use super::{
    Load,
    history::{Exchange, History, Sent, Told},
    payload::Payloads,
};

/// How long a request is repeated on a topic that recognises repeats.
const RETRY_FOR: Duration = Duration::from_secs(90);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
const HOT_SHARE: f64 = 0.6;
const DRY_RUN_KEYS: usize = 500;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    results: Option<Vec<EventResult>>,
    code: String,
    detail: String,
    retryable: bool,
}

#[derive(Deserialize)]
struct EventResult {
    status: String,
    partition: Option<u32>,
    offset: Option<i64>,
    #[serde(default)]
    deferred: bool,
}

pub struct Run<'a> {
    pub payloads: Payloads,
    /// The last problem that a gateway answered with.
    pub last_problem: Cell<Option<String>>,
    pub interrupted: Cell<bool>,
    load: &'a Load,
    client: reqwest::Client,
    /// The topic's address on each gateway.
    urls: Vec<String>,
    resend: bool,
    started: Instant,
    bar: indicatif::ProgressBar,
    issued: Cell<u64>,
}

impl<'a> Run<'a> {
    /// Asks a gateway which promises the topic makes.
    pub async fn new(
        load: &'a Load,
        client: reqwest::Client,
        urls: Vec<String>,
        bar: indicatif::ProgressBar,
    ) -> anyhow::Result<Self> {
        let response = client
            .get(&urls[0])
            .send()
            .await
            .context("cannot reach the gateway")?;
        let status = response.status();
        let topic: serde_json::Value = serde_json::from_slice(&response.bytes().await?)
            .context("the URL is not a Keyway's")?;
        ensure!(
            status.is_success(),
            "the gateway answers {status}: {}",
            topic["detail"].as_str().unwrap_or_default()
        );
        ensure!(
            topic["policy"] != "round_robin",
            "a round_robin topic promises no order, so there is nothing to verify"
        );
        let sequence = topic["order_by"].as_str().map(|pointer| {
            (
                pointer.to_owned(),
                topic["order_start"].as_i64().unwrap_or(1),
            )
        });
        let run = format!("{:012x}", fastrand::u64(..1 << 48));
        let payloads = Payloads {
            run,
            hot_key: load.hot_key.clone(),
            bytes: load.event_bytes,
            large_bytes: load.large_bytes,
            timestamp: load
                .backdate
                .map(|age| jiff::Timestamp::now().as_millisecond() - age.as_millis() as i64),
            sequence,
        };
        let resend = load.resend || topic["delivery"] == "exactly_once";
        Ok(Self {
            payloads,
            last_problem: Cell::default(),
            interrupted: Cell::default(),
            load,
            client,
            urls,
            resend,
            started: Instant::now(),
            bar,
            issued: Cell::default(),
        })
    }

    pub async fn send(&self, may_move: bool) -> anyhow::Result<History> {
        let homes = if may_move {
            Vec::new()
        } else {
            self.homes().await?
        };
        let exchanges = match self.payloads.sequence {
            Some(_) => self.send_shuffled().await,
            None => join_all((0..self.load.senders).map(|sender| self.send_in_order(sender)))
                .await
                .concat(),
        };
        self.bar.finish_and_clear();
        Ok(History { homes, exchanges })
    }

    /// Each key's partition, on which all gateways must agree.
    async fn homes(&self) -> anyhow::Result<Vec<u32>> {
        let keys = Vec::from_iter(0..self.load.senders * self.load.keys);
        let mut first = None;
        for url in &self.urls {
            let mut homes = Vec::new();
            for keys in keys.chunks(DRY_RUN_KEYS.min(self.load.batch as usize)) {
                let body = self.payloads.body(keys.iter().map(|&key| (key, 0)));
                let (_, answer) = self
                    .post(format!("{url}/records?dry_run=true"), body)
                    .await
                    .context("cannot reach the gateway")?;
                let Some(results) = answer.results else {
                    bail!("{url} refuses the events of a dry run: {}", answer.detail)
                };
                homes.extend(results.iter().filter_map(|result| result.partition));
            }
            ensure!(
                *first.get_or_insert(homes.clone()) == homes,
                "{url} places keys differently from {}",
                self.urls[0]
            );
        }
        Ok(first.unwrap_or_default())
    }

    /// How many of `wanted` more events may be sent.
    fn allow(&self, wanted: u32) -> u32 {
        let is_over = self.interrupted.get() || self.started.elapsed() >= *self.load.duration;
        let allowed = if is_over {
            0
        } else {
            self.load
                .events
                .saturating_sub(self.issued.get())
                .min(wanted.into())
        };
        self.issued.set(self.issued.get() + allowed);
        allowed as u32
    }

    /// Waits until `due`, and moves that on by the time that this many events take at `--rate`.
    async fn keep_rate(&self, due: &mut Instant, events: f64) {
        if let Some(rate) = self.load.rate {
            tokio::time::sleep_until((*due).into()).await;
            *due += Duration::from_secs_f64(events / f64::from(rate));
        }
    }

    /// One sender with keys of its own, one request at a time.
    async fn send_in_order(&self, sender: u32) -> Vec<Exchange> {
        let mut rng = fastrand::Rng::with_seed(self.load.seed << 16 | u64::from(sender));
        let mut next = vec![0; self.load.keys as usize];
        let mut exchanges = Vec::new();
        let is_hot = sender == 0 && self.load.hot_key.is_some();
        let share = match (&self.load.hot_key, is_hot) {
            (_, true) => HOT_SHARE,
            (Some(_), false) => (1.0 - HOT_SHARE) / f64::from(self.load.senders - 1),
            (None, false) => 1.0 / f64::from(self.load.senders),
        };
        let mut due = Instant::now();
        while let count @ 1.. = self.allow(rng.u32(self.load.batch.div_ceil(2)..=self.load.batch)) {
            self.keep_rate(&mut due, f64::from(count) / share).await;
            let event = |_| {
                let own = if is_hot { 0 } else { rng.usize(..next.len()) };
                next[own] += 1;
                (sender * self.load.keys + own as u32, next[own] - 1)
            };
            exchanges.push(
                self.exchange((0..count).map(event).collect(), rng.fork())
                    .await,
            );
        }
        exchanges
    }

    /// In each round, a key's next numbers are dealt out among all senders, which then race.
    async fn send_shuffled(&self) -> Vec<Exchange> {
        let mut rng = fastrand::Rng::with_seed(self.load.seed);
        let senders = self.load.senders;
        let mut next = vec![0; (senders * self.load.keys) as usize];
        let mut exchanges = Vec::new();
        let mut due = Instant::now();
        while let count @ 1.. = self.allow(senders * self.load.batch) {
            self.keep_rate(&mut due, count.into()).await;
            let mut hands = vec![Vec::new(); senders as usize];
            let mut key = 0;
            for dealt in 0..count {
                if dealt % senders == 0 {
                    key = rng.usize(..next.len());
                    rng.shuffle(&mut hands);
                }
                hands[(dealt % senders) as usize].push((key as u32, next[key]));
                next[key] += 1;
            }
            let racing: Vec<_> = hands
                .into_iter()
                .filter(|hand| !hand.is_empty())
                .map(|hand| self.exchange(hand, rng.fork()))
                .collect();
            exchanges.extend(join_all(racing).await);
        }
        exchanges
    }

    async fn exchange(&self, events: Vec<(u32, u32)>, mut rng: fastrand::Rng) -> Exchange {
        let body = bytes::Bytes::from(self.payloads.body(events.iter().copied()));
        let events = events
            .into_iter()
            .map(|(key, number)| Sent {
                key,
                number,
                told: Told::NotWritten,
            })
            .collect();
        let mut exchange = Exchange {
            events,
            ..Exchange::default()
        };
        let began = Instant::now();
        let mut wanted = if self.resend { rng.u32(1..=3) } else { 1 };
        while wanted > 0 && began.elapsed() < RETRY_FOR {
            let url = format!("{}/records", self.urls[rng.usize(..self.urls.len())]);
            let attempted = Instant::now();
            let hangs_up = rng.u8(..100) < self.load.hang_up;
            let patience = if hangs_up {
                Duration::from_micros(rng.u64(..5000))
            } else {
                *self.load.deadline + Duration::from_secs(1)
            };
            let answer = tokio::time::timeout(patience, self.post(url, body.clone()))
                .await
                .ok();
            exchange.took = exchange.took.max(attempted.elapsed());
            let is_settled = self.note(&mut exchange, answer);
            wanted -= u32::from(is_settled || !self.resend);
            if !is_settled && !hangs_up {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
        exchange.ended = self.started.elapsed();
        self.bar.inc(exchange.events.len() as u64);
        exchange
    }

    /// Adds one attempt's answer. Says whether trying again would be useless.
    fn note(
        &self,
        exchange: &mut Exchange,
        answer: Option<reqwest::Result<(u16, Answer)>>,
    ) -> bool {
        let count = exchange.events.len();
        let (status, answer) = match answer {
            Some(Ok(answered)) => answered,
            Some(Err(error)) if error.is_connect() => (
                0,
                Answer {
                    code: "unreachable".into(),
                    retryable: true,
                    ..Answer::default()
                },
            ),
            _ => (0, Answer::default()),
        };
        let told = |result: &EventResult| match (
            result.status.as_str(),
            result.partition,
            result.offset,
        ) {
            ("written", Some(partition), Some(offset)) => Told::Written { partition, offset },
            ("written", ..) => Told::WrittenSomewhere,
            ("not_written", ..) => Told::NotWritten,
            _ => Told::Unknown,
        };
        let deferred = answer
            .results
            .iter()
            .flatten()
            .filter(|result| result.deferred);
        exchange.deferred = exchange.deferred.max(deferred.count());
        let told: Vec<_> = match answer.results {
            Some(results) if results.len() == count => results.iter().map(told).collect(),
            // Only Keyway's own problem says that nothing was written; a proxy's error page says nothing.
            None if !answer.code.is_empty() => vec![Told::NotWritten; count],
            _ => vec![Told::Unknown; count],
        };
        for (index, (sent, told)) in exchange.events.iter_mut().zip(told).enumerate() {
            exchange.false_success |=
                status == 200 && !matches!(told, Told::Written { .. } | Told::WrittenSomewhere);
            match (sent.told, told) {
                (Told::Written { .. }, Told::Written { .. }) if sent.told != told => {
                    exchange.disputed = Some(index)
                }
                (Told::Written { .. }, _)
                | (_, Told::NotWritten)
                | (Told::WrittenSomewhere, Told::Unknown) => {}
                _ => sent.told = told,
            }
        }
        exchange.failed |= status != 200;
        // A key is unknown only until the sender of its first number gets through.
        let is_final = !matches!(answer.code.as_str(), "" | "unknown_key") && !answer.retryable;
        if !answer.code.is_empty() {
            self.last_problem
                .set(Some(format!("{}: {}", answer.code, answer.detail)));
        }
        status == 200 || is_final
    }

    async fn post(
        &self,
        url: String,
        body: impl Into<reqwest::Body>,
    ) -> reqwest::Result<(u16, Answer)> {
        let response = self
            .client
            .post(url)
            .header("content-type", "application/json")
            .body(body)
            .send()
            .await?;
        Ok((
            response.status().as_u16(),
            serde_json::from_slice(&response.bytes().await?).unwrap_or_default(),
        ))
    }
}
