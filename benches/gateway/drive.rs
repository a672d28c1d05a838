//! A load generator that takes as little of the machine as it can: requests are built beforehand.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use openssl::ssl::{Ssl, SslContext, SslMethod};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use crate::{contestant::Contestant, loads::Load};

/// Enough different events to touch nearly every key.
pub const EVENTS: usize = 100_000;
const BYTES: usize = 32 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
const ID_HEADER: &str = "idempotency-key: ";

#[derive(Default)]
pub struct Connections(Vec<Box<dyn Stream>>);

pub struct Requests {
    address: String,
    /// Each with where its id begins.
    prepared: Vec<(Vec<u8>, usize)>,
}

impl Requests {
    pub fn new(contestant: &Contestant, load: &Load) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut bytes = 0;
        let media_type = if contestant.is_rest_proxy {
            "application/vnd.kafka.json.v2+json"
        } else {
            "application/x-ndjson"
        };
        let request = |topic: String| {
            let path = contestant.path.replace("{topic}", &topic);
            let body = load.body(contestant.is_rest_proxy, &mut rng);
            let head = format!(
                "POST {path} HTTP/1.1\r\nhost: {}\r\ncontent-type: {media_type}\r\ncontent-length: {}\r\n{}{ID_HEADER}",
                contestant.address,
                body.len(),
                load.header
            );
            bytes += body.len();
            (bytes < BYTES).then(|| {
                (
                    format!("{head}{:016}\r\n\r\n{body}", 0).into_bytes(),
                    head.len(),
                )
            })
        };
        let topics = load
            .topic_names()
            .into_iter()
            .cycle()
            .take((EVENTS / load.events).min(20_000));
        Self {
            address: contestant.address.clone(),
            prepared: topics.map_while(request).collect(),
        }
    }

    /// Asks for `/healthz`, which shows what HTTP alone costs.
    pub fn probes(address: &str) -> Self {
        let head = format!("GET /healthz HTTP/1.1\r\nhost: {address}\r\n{ID_HEADER}");
        let request = format!("{head}{:016}\r\n\r\n", 0);
        Self {
            address: address.into(),
            prepared: vec![(request.into_bytes(), head.len())],
        }
    }

    pub async fn connect(&self, load: &Load) -> anyhow::Result<Connections> {
        let mut streams = Vec::new();
        for _ in 0..load.connections {
            streams.push(connect(&self.address, load.is_tls).await?);
        }
        Ok(Connections(streams))
    }

    /// Every request's latency, and how long it all took. Any answer but 200 ends the benchmark.
    pub async fn send(
        &self,
        connections: &mut Connections,
        load: &Load,
        length: Duration,
    ) -> anyhow::Result<(Vec<Duration>, Duration)> {
        // Or every turn would send the same first few requests.
        let first = fastrand::usize(..self.prepared.len());
        let started = Instant::now();
        let issued = Cell::new(0);
        let connection = async |stream: &mut Box<dyn Stream>| {
            let mut latencies = Vec::new();
            let mut request = Vec::new();
            let mut answer = Vec::with_capacity(16 << 10);

            loop {
                let number: u32 = issued.replace(issued.get() + 1);
                let mut due = load.rate.map_or(started.elapsed(), |rate| {
                    Duration::from_secs(1) * number / rate
                });
                if due >= length {
                    return anyhow::Ok(latencies);
                }
                // The timer wakes up to two milliseconds late, which is not the gateway's doing. A request that is late
                // because every connection was busy still counts from when it was due.
                if started.elapsed() < due {
                    tokio::time::sleep_until((started + due).into()).await;
                    due = started.elapsed();
                }
                let (prepared, id) =
                    &self.prepared[(first + number as usize) % self.prepared.len()];
                request.clone_from(prepared);
                request[*id..id + 16].fill_with(|| fastrand::alphanumeric() as u8);
                stream.write_all(&request).await?;
                read_answer(stream, &mut answer).await?;
                latencies.push(started.elapsed() - due);
            }
        };
        let sending: futures_util::stream::FuturesUnordered<_> =
            connections.0.iter_mut().map(connection).collect();
        let latencies = tokio::time::timeout(
            length + PATIENCE,
            futures_util::TryStreamExt::try_concat(sending),
        );
        Ok((latencies.await??, started.elapsed()))
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

async fn connect(address: &str, is_tls: bool) -> anyhow::Result<Box<dyn Stream>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    if !is_tls {
        return Ok(Box::new(stream));
    }
    // The gateway is this benchmark's own child, so its certificate is not checked.
    let context = SslContext::builder(SslMethod::tls_client())?.build();
    let mut stream = tokio_openssl::SslStream::new(Ssl::new(&context)?, stream)?;
    std::pin::Pin::new(&mut stream).connect().await?;
    Ok(Box::new(stream))
}

async fn read_answer(stream: &mut Box<dyn Stream>, answer: &mut Vec<u8>) -> anyhow::Result<()> {
    answer.clear();
    let mut length = None;
    while length.is_none_or(|length| answer.len() < length) {
        ensure!(
            stream.read_buf(answer).await? > 0,
            "the gateway closed a connection"
        );
        if let Some(end) = length
            .is_none()
            .then(|| memchr::memmem::find(answer, b"\r\n\r\n"))
            .flatten()
        {
            let head = String::from_utf8_lossy(&answer[..end]).to_lowercase();
            let declared = head
                .lines()
                .find_map(|line| line.strip_prefix("content-length:"))
                .context("an answer has no length")?;
            length = Some(end + 4 + declared.trim().parse::<usize>()?);
        }
    }
    ensure!(
        answer.starts_with(b"HTTP/1.1 200"),
        "the gateway answered {}",
        String::from_utf8_lossy(&answer[..answer.len().min(600)])
    );
    Ok(())
}
