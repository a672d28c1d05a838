//! Reads committed records back, without joining a group or committing an offset.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Context as _, bail};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList, bindings as rd,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    message::BorrowedMessage,
};

use super::{
    ClientSettings,
    client::{Context, without_values},
};

const TIMEOUT: Duration = Duration::from_secs(6);
const SILENCE: Duration = Duration::from_secs(60);

impl ConsumerContext for Context<()> {}

pub struct Reader {
    consumer: BaseConsumer<Context<()>>,
    /// Sees the true end of a partition, where `consumer` sees only up to the first open transaction.
    offsets: BaseConsumer<Context<()>>,
    topic: String,
}

pub struct Scan {
    /// Where each partition that is not finished yet ends.
    pub ends: BTreeMap<u32, i64>,
    progressed: Instant,
}

pub struct Stored<'a>(BorrowedMessage<'a>);

impl Stored<'_> {
    pub fn partition(&self) -> u32 {
        self.0.partition() as u32
    }

    pub fn offset(&self) -> i64 {
        self.0.offset()
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.0.key()
    }

    pub fn value(&self) -> Option<&[u8]> {
        self.0.payload()
    }

    /// The value of the last header of this name.
    pub fn header(&self, name: &std::ffi::CStr) -> Option<&[u8]> {
        let (mut headers, mut value, mut size) = (std::ptr::null_mut(), std::ptr::null(), 0);
        // SAFETY: the headers belong to the message. rdkafka's own accessor panics on a name that is not UTF-8.
        unsafe {
            let is_found = rd::rd_kafka_message_headers(self.0.ptr(), &mut headers) as i32 == 0
                && rd::rd_kafka_header_get_last(headers, name.as_ptr(), &mut value, &mut size)
                    as i32
                    == 0;
            (is_found && !value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size))
        }
    }
}

pub(super) fn consumer_settings(
    connection: &ClientSettings,
    group: &str,
    isolation: &str,
) -> ClientConfig {
    let mut settings = connection.settings();
    settings
        .set("group.id", group)
        .set("isolation.level", isolation);
    for (name, value) in [
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "earliest"),
        ("coordinator.query.interval.ms", "2000"),
        ("fetch.wait.max.ms", "20"),
        ("fetch.queue.backoff.ms", "5"),
        ("fetch.error.backoff.ms", "100"),
        ("queued.max.messages.kbytes", "8192"),
        ("queued.min.messages", "20000"),
    ] {
        settings.set(name, value);
    }
    settings
}

impl Reader {
    /// `group` is only named: [`Self::committed`] reads its offsets.
    pub fn new(connection: &ClientSettings, topic: &str, group: &str) -> anyhow::Result<Self> {
        let open = |isolation| {
            let settings = consumer_settings(connection, group, isolation);
            let consumer: BaseConsumer<_> = settings
                .create_with_context(Context::new(connection, ()))
                .map_err(without_values)?;
            // The first poll fetches the OAuth token, where one is needed.
            consumer.poll(Duration::ZERO);
            anyhow::Ok(consumer)
        };
        Ok(Self {
            consumer: open("read_committed")?,
            offsets: open("read_uncommitted")?,
            topic: topic.to_owned(),
        })
    }

    fn list(
        &self,
        offsets: impl IntoIterator<Item = (u32, Offset)>,
    ) -> anyhow::Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in offsets {
            list.add_partition_offset(&self.topic, partition as i32, offset)?;
        }
        Ok(list)
    }

    /// The offsets that each partition holds now.
    pub fn extents(
        &self,
        partitions: impl IntoIterator<Item = u32>,
    ) -> anyhow::Result<BTreeMap<u32, Range<i64>>> {
        self.offsets.poll(Duration::ZERO);
        let extent = |partition: u32| {
            let ask = || {
                self.offsets
                    .fetch_watermarks(&self.topic, partition as i32, TIMEOUT)
            };
            // The first answer after a leader has moved only corrects the client's idea of where it is.
            let is_stale = |error: &KafkaError| {
                error.rdkafka_error_code() != Some(RDKafkaErrorCode::OperationTimedOut)
            };
            let identities = (1..5).fold(ask(), |identities, attempt| match identities {
                Err(error) if is_stale(&error) => {
                    std::thread::sleep(attempt * Duration::from_millis(50));
                    ask()
                }
                identities => identities,
            });
            identities
                .map(|(low, high)| (partition, low..high))
                .with_context(|| format!("cannot find the end of partition {partition}"))
        };
        partitions.into_iter().map(extent).collect()
    }

    /// The group's offset and its note, for each of the partitions where it has one.
    pub fn committed(
        &self,
        partitions: Range<u32>,
        timeout: Duration,
    ) -> anyhow::Result<BTreeMap<u32, (i64, String)>> {
        self.offsets.poll(Duration::ZERO);
        let list = self.offsets.committed_offsets(
            self.list(partitions.map(|partition| (partition, Offset::Invalid)))?,
            timeout,
        )?;
        let entry =
            |entry: &rdkafka::topic_partition_list::TopicPartitionListElem| match entry.offset() {
                Offset::Offset(offset) => Some((
                    entry.partition() as u32,
                    (offset, entry.metadata().to_owned()),
                )),
                _ => None,
            };
        Ok(list.elements().iter().filter_map(entry).collect())
    }

    /// Visits every committed record in the given ranges.
    pub fn read(
        &self,
        ranges: &BTreeMap<u32, Range<i64>>,
        mut visit: impl FnMut(Stored),
    ) -> anyhow::Result<()> {
        let mut scan = self.scan(ranges)?;
        while !scan.ends.is_empty() {
            self.next(&mut scan, Duration::from_millis(100))?
                .into_iter()
                .for_each(&mut visit);
        }
        Ok(())
    }

    /// Starts reading the given ranges, in place of any earlier scan.
    pub fn scan(&self, ranges: &BTreeMap<u32, Range<i64>>) -> anyhow::Result<Scan> {
        let ranges = ranges.iter().filter(|(_, range)| !range.is_empty());
        self.consumer.assign(
            &self.list(
                ranges
                    .clone()
                    .map(|(&partition, range)| (partition, Offset::Offset(range.start))),
            )?,
        )?;
        Ok(Scan {
            ends: ranges
                .map(|(&partition, range)| (partition, range.end))
                .collect(),
            progressed: Instant::now(),
        })
    }

    /// The scan's next record, if one comes in time. An open transaction inside a range is waited for.
    pub fn next(&self, scan: &mut Scan, timeout: Duration) -> anyhow::Result<Option<Stored<'_>>> {
        let (partition, next, message) = match self.consumer.poll(timeout) {
            Some(Ok(message)) => (message.partition(), message.offset() + 1, Some(message)),
            // Transaction markers leave offsets that no record has.
            Some(Err(KafkaError::PartitionEOF(partition))) => {
                let position = self
                    .consumer
                    .position()?
                    .find_partition(&self.topic, partition)
                    .map(|entry| entry.offset());
                (
                    partition,
                    position.and_then(Offset::to_raw).unwrap_or(-1),
                    None,
                )
            }
            Some(Err(KafkaError::MessageConsumption(
                RDKafkaErrorCode::TopicAuthorizationFailed,
            ))) => {
                bail!("the Kafka user lacks the Read right on `{}`", self.topic)
            }
            _ if scan.progressed.elapsed() > SILENCE => {
                bail!(
                    "partitions {:?} of `{}` gave nothing for a minute",
                    scan.ends.keys(),
                    self.topic
                )
            }
            _ => return Ok(None),
        };
        let Some(&end) = scan.ends.get(&(partition as u32)) else {
            return Ok(None);
        };
        scan.progressed = Instant::now();
        if next >= end {
            scan.ends.remove(&(partition as u32));
        }
        if scan.ends.is_empty() {
            self.consumer.unassign()?;
        }
        Ok(message.filter(|_| next <= end).map(Stored))
    }
}
