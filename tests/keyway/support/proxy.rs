//! A TCP proxy before the brokers that spoils Produce requests. Killed and frozen brokers alone are too mild
//! to catch a plain idempotent producer.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::Arc,
    time::Duration,
};

use bytes::{Buf, Bytes};
use kafka_protocol::{
    messages::{
        ApiKey, ProduceRequest, ProduceResponse, RequestHeader, ResponseHeader,
        produce_request::PartitionProduceData,
        produce_response::{PartitionProduceResponse, TopicProduceResponse},
    },
    protocol::{Decodable, Encodable, HeaderVersion},
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
};

use super::cluster::Cluster;

/// Where in a record batch the producer's id, epoch and first sequence number are.
const PRODUCER_ID_AT: usize = 43;
/// Larger requests are not searched, which takes a debug build longer than all else that it does with them.
const MAX_PROBE_BYTES: usize = 1024;

pub const NOT_LEADER: i16 = 6;
const TIMED_OUT: i16 = 7;
pub const TOO_LARGE: i16 = 10;
const TOO_FEW_REPLICAS: i16 = 19;
pub const OUT_OF_SEQUENCE: i16 = 45;
pub const OLD_EPOCH: i16 = 47;
const INVALID_RECORD: i16 = 87;

#[derive(Default)]
pub struct Plan {
    /// Of a thousand batches, how many meet a passing fault, and how many are refused for good.
    pub spoiled: u32,
    pub refused: u32,
    /// How long every request takes to reach its broker.
    pub distance: Duration,
    /// A partition whose every batch is turned away as short of replicas.
    pub stalled: Option<i32>,
    /// A larger batch is always refused as too large.
    pub max_batch_bytes: Option<usize>,
    /// On this port, every Metadata request gets the answer that it got the first time.
    pub stale_metadata_port: Option<u16>,
    stale_metadata: HashMap<Bytes, Bytes>,
    pub largest_request: usize,
    /// What becomes of the next batches.
    pub script: Vec<Treatment>,
    /// Each batch seen, by producer, partition, first sequence number and topic. A retry adds none.
    pub batches: HashSet<(i64, i16, i32, i32, String)>,
    pub requests: u64,
    pub faults: u64,
    /// What the brokers said to late copies.
    pub late_errors: Vec<i16>,
    rng: Option<fastrand::Rng>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Treatment {
    Pass,
    Cut,
    /// The connection is cut, and the broker gets the whole request this much later.
    Late(Duration),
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
        let plan = Arc::new(Mutex::new(Plan {
            rng: Some(fastrand::Rng::with_seed(seed)),
            ..Plan::default()
        }));
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        for (front, back) in cluster.ports(20).into_iter().zip(cluster.ports(10)) {
            let plan = plan.clone();
            runtime.spawn(async move {
                let listener = TcpListener::bind(("127.0.0.1", front)).await.unwrap();
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(relay(client, front, back, plan.clone()));
                }
            });
        }
        Self {
            plan,
            runtime: Some(runtime),
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let runtime = self.runtime.take();
        std::thread::spawn(|| drop(runtime)).join().unwrap();
    }
}

async fn read_frame(stream: &mut TcpStream) -> io::Result<Bytes> {
    let mut frame = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut frame).await.map(|_| frame.into())
}

async fn write_frame(stream: &mut TcpStream, frame: &[u8]) -> io::Result<()> {
    stream
        .write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
        .await
}

/// One request at a time, as a broker serves them.
async fn relay(
    mut client: TcpStream,
    front: u16,
    port: u16,
    plan: Arc<Mutex<Plan>>,
) -> anyhow::Result<()> {
    let mut broker = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(broker.set_nodelay(true))?;
    loop {
        let frame = read_frame(&mut client).await?;
        let distance = plan.lock().distance;
        if !distance.is_zero() {
            tokio::time::sleep(distance).await;
        }
        // The gateway's probe of the fence is no event, and must not use up a scripted fault.
        let is_probe = frame.len() < MAX_PROBE_BYTES
            && memchr::memmem::find(&frame, b"keyway-probe").is_some();
        let Some(mut produce) = Produce::decode(frame.clone()).filter(|_| !is_probe) else {
            write_frame(&mut broker, &frame).await?;
            let answer = read_frame(&mut broker).await?;
            let answer = plan.lock().maybe_stale(front, &frame, answer);
            write_frame(&mut client, &answer).await?;
            continue;
        };
        // Nor is a heartbeat. It still meets the random faults of a run that has them.
        let is_fleets = produce
            .request
            .topic_data
            .iter()
            .all(|topic| topic.name.contains("fleet"));
        if is_fleets && plan.lock().spoiled == 0 {
            write_frame(&mut broker, &frame).await?;
            write_frame(&mut client, &read_frame(&mut broker).await?).await?;
            continue;
        }
        let fates = plan.lock().decide(&produce.request, frame.len());
        if let Some(Treatment::Late(delay)) = fates
            .iter()
            .map(|(.., treatment)| treatment)
            .find(|treatment| matches!(treatment, Treatment::Late(_)))
        {
            drop(client);
            tokio::time::sleep(*delay).await;
            let answer = produce.forward(&mut broker).await?;
            let errors = answer
                .responses
                .iter()
                .flat_map(|topic| &topic.partition_responses)
                .map(|part| part.error_code);
            plan.lock().late_errors.extend(errors);
            return Ok(());
        }
        let befalls = |wanted| fates.iter().any(|(.., treatment)| *treatment == wanted);
        if befalls(Treatment::Cut) {
            return Ok(());
        }
        let mut reaches_broker = fates
            .iter()
            .map(|(.., treatment)| !matches!(treatment, Treatment::Answer(_)));
        for topic in produce.request.topic_data.iter_mut() {
            topic
                .partition_data
                .retain(|_| reaches_broker.next().unwrap());
        }
        let mut answer = produce.forward(&mut broker).await?;
        if befalls(Treatment::WriteThen(None)) {
            return Ok(());
        }
        for (topic, partition, treatment) in fates {
            let (Treatment::Answer(code) | Treatment::WriteThen(Some(code))) = treatment else {
                continue;
            };
            let name = &produce.request.topic_data[topic].name;
            let true_answers = answer
                .responses
                .iter_mut()
                .filter(|topic| topic.name == *name);
            for topic in true_answers {
                topic
                    .partition_responses
                    .retain(|part| part.index != partition);
            }
            let lie = PartitionProduceResponse::default()
                .with_index(partition)
                .with_error_code(code)
                .with_base_offset(-1);
            answer.responses.push(
                TopicProduceResponse::default()
                    .with_name(name.clone())
                    .with_partition_responses(vec![lie]),
            );
        }
        write_frame(&mut client, &produce.encode_answer(&answer)?).await?;
    }
}

impl Plan {
    /// Each batch's place among the request's topics, its partition and its fate.
    fn decide(&mut self, request: &ProduceRequest, size: usize) -> Vec<(usize, i32, Treatment)> {
        self.requests += 1;
        self.largest_request = self.largest_request.max(size);
        let topics = request.topic_data.iter().enumerate();
        let batches = topics.flat_map(|(place, topic)| {
            topic.partition_data.iter().map(move |batch| (place, batch))
        });
        let decide = |(place, batch): (usize, &PartitionProduceData)| {
            let mut numbers = &batch.records.as_ref().unwrap()[PRODUCER_ID_AT..];
            self.batches.insert((
                numbers.get_i64(),
                numbers.get_i16(),
                batch.index,
                numbers.get_i32(),
                request.topic_data[place].name.to_string(),
            ));
            let is_too_large = self
                .max_batch_bytes
                .is_some_and(|most| batch.records.as_ref().unwrap().len() > most);
            let treatment = if is_too_large {
                Treatment::Answer(TOO_LARGE)
            } else {
                self.draw(batch.index)
            };
            self.faults += u64::from(treatment != Treatment::Pass);
            (place, batch.index, treatment)
        };
        batches.map(decide).collect()
    }

    fn maybe_stale(&mut self, port: u16, request: &Bytes, answer: Bytes) -> Bytes {
        if self.stale_metadata_port != Some(port)
            || (&request[..]).get_i16() != ApiKey::Metadata as i16
        {
            return answer;
        }
        // Both start with a correlation id, in the request after its key and version.
        let first = self
            .stale_metadata
            .entry(request.slice(8..))
            .or_insert_with(|| answer.slice(4..));
        [&answer[..4], first].concat().into()
    }

    fn draw(&mut self, partition: i32) -> Treatment {
        let rng = self.rng.as_mut().unwrap();
        let draw = rng.u32(..1000);
        match rng.u8(..7) {
            _ if !self.script.is_empty() => self.script.remove(0),
            _ if self.stalled == Some(partition) => Treatment::Answer(TOO_FEW_REPLICAS),
            kind if draw < self.refused => {
                Treatment::Answer(if kind < 3 { TOO_LARGE } else { INVALID_RECORD })
            }
            _ if draw >= self.refused + self.spoiled => Treatment::Pass,
            0 => Treatment::Cut,
            1 => Treatment::WriteThen(None),
            2 => Treatment::WriteThen(Some(NOT_LEADER)),
            3 => Treatment::WriteThen(Some(TIMED_OUT)),
            4 => Treatment::Answer(NOT_LEADER),
            5 => Treatment::Late(Duration::from_millis(rng.u64(..500))),
            _ => Treatment::Answer(TOO_FEW_REPLICAS),
        }
    }
}

struct Produce {
    header: RequestHeader,
    request: ProduceRequest,
}

impl Produce {
    fn decode(mut frame: Bytes) -> Option<Self> {
        let mut start = &frame[..];
        let api = start.get_i16();
        let version = start.get_i16();
        (api == ApiKey::Produce as i16).then(|| Self {
            header: RequestHeader::decode(&mut frame, ProduceRequest::header_version(version))
                .unwrap(),
            request: ProduceRequest::decode(&mut frame, version).unwrap(),
        })
    }

    async fn forward(&self, broker: &mut TcpStream) -> anyhow::Result<ProduceResponse> {
        let mut frame = Vec::new();
        let version = self.header.request_api_version;
        self.header
            .encode(&mut frame, ProduceRequest::header_version(version))?;
        self.request.encode(&mut frame, version)?;
        write_frame(broker, &frame).await?;
        let mut answer = read_frame(broker).await?;
        ResponseHeader::decode(&mut answer, ProduceResponse::header_version(version))?;
        ProduceResponse::decode(&mut answer, version)
    }

    fn encode_answer(&self, answer: &ProduceResponse) -> anyhow::Result<Vec<u8>> {
        let mut frame = Vec::new();
        let version = self.header.request_api_version;
        let header = ResponseHeader::default().with_correlation_id(self.header.correlation_id);
        header.encode(&mut frame, ProduceResponse::header_version(version))?;
        answer.encode(&mut frame, version).map(|()| frame)
    }
}
