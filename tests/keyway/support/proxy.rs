//! A TCP proxy before the brokers that spoils Produce requests. Killed and frozen brokers alone are too mild
//! to catch a plain idempotent producer.

use std::{collections::HashSet, io, sync::Arc};

use bytes::{Buf, BufMut};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
};

use super::cluster::Cluster;

const NOT_LEADER: i16 = 6;
const TIMED_OUT: i16 = 7;
pub const TOO_LARGE: i16 = 10;
const TOO_FEW_REPLICAS: i16 = 19;
const INVALID_RECORD: i16 = 87;

#[derive(Default)]
pub struct Plan {
    /// Of a thousand batches, how many meet a passing fault, and how many are refused for good.
    pub spoiled: u32,
    pub refused: u32,
    /// A partition whose every batch is turned away as short of replicas.
    pub stalled: Option<i32>,
    /// The error for the next batch.
    pub next_error: Option<i16>,
    /// Each batch seen, by producer, partition and first sequence number. A retry adds none.
    pub batches: HashSet<(i64, i16, i32, i32)>,
    pub faults: u64,
    rng: Option<fastrand::Rng>,
}

enum Fate {
    Pass,
    Cut,
    /// The broker gets the batch; the producer gets this error, or with `None` a cut connection.
    WriteThen(Option<i16>),
    Answer(i16),
}

pub struct Proxy {
    pub plan: Arc<Mutex<Plan>>,
    runtime: Option<Runtime>,
}

impl Proxy {
    /// Gateways reach it through the cluster's listener 20.
    pub fn start(cluster: &Cluster, seed: u64) -> Self {
        let plan = Arc::new(Mutex::new(Plan { rng: Some(fastrand::Rng::with_seed(seed)), ..Plan::default() }));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        for (front, back) in cluster.ports(20).into_iter().zip(cluster.ports(10)) {
            let plan = plan.clone();
            runtime.spawn(async move {
                let listener = TcpListener::bind(("127.0.0.1", front)).await.unwrap();
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(relay(client, back, plan.clone()));
                }
            });
        }
        Self { plan, runtime: Some(runtime) }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let runtime = self.runtime.take();
        std::thread::spawn(|| drop(runtime)).join().unwrap();
    }
}

async fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut frame).await.map(|_| frame)
}

async fn write_frame(stream: &mut TcpStream, frame: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat()).await
}

/// One request at a time, as a broker serves them.
async fn relay(mut client: TcpStream, port: u16, plan: Arc<Mutex<Plan>>) -> io::Result<()> {
    let mut broker = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(broker.set_nodelay(true))?;
    loop {
        let request = read_frame(&mut client).await?;
        let produce = Produce::parse(&request);
        let fate = produce.as_ref().map_or(Fate::Pass, |produce| plan.lock().decide(produce));
        let mut answer = Vec::new();
        if matches!(fate, Fate::Pass | Fate::WriteThen(_)) {
            write_frame(&mut broker, &request).await?;
            answer = read_frame(&mut broker).await?;
        }
        match (fate, produce) {
            (Fate::Cut | Fate::WriteThen(None), _) => return Ok(()),
            (Fate::Answer(code) | Fate::WriteThen(Some(code)), Some(produce)) => answer = produce.error(code),
            _ => {}
        }
        write_frame(&mut client, &answer).await?;
    }
}

impl Plan {
    fn decide(&mut self, produce: &Produce) -> Fate {
        self.batches.insert(produce.batch);
        let (rng, partition) = (self.rng.as_mut().unwrap(), produce.batch.2);
        let draw = rng.u32(..1000);
        let fate = match (self.next_error.take(), rng.u8(..6)) {
            (Some(code), _) => Fate::Answer(code),
            _ if self.stalled == Some(partition) => Fate::Answer(TOO_FEW_REPLICAS),
            (_, kind) if draw < self.refused => Fate::Answer(if kind < 3 { TOO_LARGE } else { INVALID_RECORD }),
            _ if draw >= self.refused + self.spoiled => return Fate::Pass,
            (_, 0) => Fate::Cut,
            (_, 1) => Fate::WriteThen(None),
            (_, 2) => Fate::WriteThen(Some(NOT_LEADER)),
            (_, 3) => Fate::WriteThen(Some(TIMED_OUT)),
            (_, 4) => Fate::Answer(NOT_LEADER),
            _ => Fate::Answer(TOO_FEW_REPLICAS),
        };
        self.faults += 1;
        fate
    }
}

struct Produce {
    correlation: i32,
    /// With its length in front, as the answer needs it.
    topic: Vec<u8>,
    batch: (i64, i16, i32, i32),
}

fn varint(bytes: &mut &[u8]) -> usize {
    let length = bytes.iter().take_while(|&&byte| byte >= 0x80).count() + 1;
    bytes.split_off(..length).unwrap().iter().rev().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f))
}

impl Produce {
    /// librdkafka puts one partition in a request.
    fn parse(mut frame: &[u8]) -> Option<Self> {
        let (api, version, correlation) = (frame.get_i16(), frame.get_i16(), frame.get_i32());
        if api != 0 {
            return None;
        }
        assert!((9..=12).contains(&version), "the proxy cannot read Produce v{version}");
        let client_id = frame.get_i16().max(0) as usize;
        frame.advance(client_id + 1);
        let transactional_id = varint(&mut frame).saturating_sub(1);
        frame.advance(transactional_id + 2 + 4 + 1);
        let topic = frame.split_off(..usize::from(frame[0]))?.to_vec();
        assert_eq!(varint(&mut frame), 2, "one partition a request");
        let partition = frame.get_i32();
        varint(&mut frame);
        frame.advance(43);
        let (producer, epoch, sequence) = (frame.get_i64(), frame.get_i16(), frame.get_i32());
        Some(Self { correlation, topic, batch: (producer, epoch, partition, sequence) })
    }

    fn error(&self, code: i16) -> Vec<u8> {
        let mut answer = self.correlation.to_be_bytes().to_vec();
        answer.put_slice(&[0, 2]);
        answer.put_slice(&self.topic);
        answer.put_u8(2);
        answer.put_i32(self.batch.2);
        answer.put_i16(code);
        // No offset, time or log start; no record errors, message or tags; no throttling.
        answer.put_bytes(0xff, 24);
        answer.put_slice(&[1, 0, 0, 0, 0, 0, 0, 0, 0]);
        answer
    }
}
