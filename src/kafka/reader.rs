//! Reads committed records back, without joining a group or committing an offset.

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, Range},
    time::{Duration, Instant},
};

use anyhow::{Context as _, bail};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    message::BorrowedMessage,
};

use super::{
    Connection,
    client::{Context, without_values},
};

const TIMEOUT: Duration = Duration::from_secs(10);

impl ConsumerContext for Context<()> {}

pub struct Reader {
    consumer: BaseConsumer<Context<()>>,
    /// Sees the true end of a partition, where `consumer` sees only up to the first open transaction.
    offsets: BaseConsumer<Context<()>>,
    topic: String,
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
}

pub(super) fn consumer_settings(connection: &Connection, group: &str, isolation: &str) -> ClientConfig {
    let mut settings = connection.settings();
    settings.set("group.id", group).set("isolation.level", isolation);
    for (name, value) in [
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "earliest"),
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
    pub fn new(connection: &Connection, topic: &str, group: &str) -> anyhow::Result<Self> {
        let open = |isolation| {
            let settings = consumer_settings(connection, group, isolation);
            let consumer: BaseConsumer<_> =
                settings.create_with_context(Context::new(connection, ())).map_err(without_values)?;
            // The first poll fetches the OAuth token, where one is needed.
            consumer.poll(Duration::ZERO);
            anyhow::Ok(consumer)
        };
        Ok(Self { consumer: open("read_committed")?, offsets: open("read_uncommitted")?, topic: topic.to_owned() })
    }

    fn list(&self, offsets: impl IntoIterator<Item = (u32, Offset)>) -> anyhow::Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in offsets {
            list.add_partition_offset(&self.topic, partition as i32, offset)?;
        }
        Ok(list)
    }

    /// The offsets that each partition holds now.
    pub fn extents(&self, partitions: impl IntoIterator<Item = u32>) -> anyhow::Result<BTreeMap<u32, Range<i64>>> {
        self.offsets.poll(Duration::ZERO);
        let extent = |partition: u32| {
            let marks = self.offsets.fetch_watermarks(&self.topic, partition as i32, TIMEOUT);
            marks
                .map(|(low, high)| (partition, low..high))
                .with_context(|| format!("cannot find the end of partition {partition}"))
        };
        partitions.into_iter().map(extent).collect()
    }

    /// The group's offset and its note, for each of the partitions where it has one.
    pub fn committed(&self, partitions: Range<u32>, timeout: Duration) -> anyhow::Result<BTreeMap<u32, (i64, String)>> {
        self.offsets.poll(Duration::ZERO);
        let list = self
            .offsets
            .committed_offsets(self.list(partitions.map(|partition| (partition, Offset::Invalid)))?, timeout)?;
        let entry = |entry: &rdkafka::topic_partition_list::TopicPartitionListElem| match entry.offset() {
            Offset::Offset(offset) => Some((entry.partition() as u32, (offset, entry.metadata().to_owned()))),
            _ => None,
        };
        Ok(list.elements().iter().filter_map(entry).collect())
    }

    /// Visits every committed record in the given ranges, waiting for open transactions among them to end.
    /// `visit` also gets `None` while nothing arrives, so that it can give up. Says whether all was read.
    pub fn read(
        &self,
        ranges: &BTreeMap<u32, Range<i64>>,
        mut visit: impl FnMut(Option<Stored>) -> ControlFlow<()>,
    ) -> anyhow::Result<bool> {
        let mut open: BTreeMap<_, _> = ranges.iter().filter(|(_, range)| !range.is_empty()).collect();
        self.consumer
            .assign(&self.list(open.iter().map(|(&&partition, range)| (partition, Offset::Offset(range.start))))?)?;
        let (mut progressed, mut flow) = (Instant::now(), ControlFlow::Continue(()));
        while !open.is_empty() && flow.is_continue() {
            match self.consumer.poll(Duration::from_millis(20)) {
                Some(Ok(message)) => {
                    let (partition, offset) = (message.partition() as u32, message.offset());
                    let Some(end) = open.get(&partition).map(|range| range.end) else { continue };
                    if offset + 1 >= end {
                        open.remove(&partition);
                    }
                    if offset < end {
                        flow = visit(Some(Stored(message)));
                    }
                    progressed = Instant::now();
                }
                Some(Err(KafkaError::MessageConsumption(RDKafkaErrorCode::TopicAuthorizationFailed))) => {
                    bail!("the Kafka user lacks the Read right on `{}`", self.topic)
                }
                _ if progressed.elapsed() > 6 * TIMEOUT => {
                    bail!("partitions {:?} of `{}` gave nothing for a minute", open.keys(), self.topic)
                }
                _ => {
                    // Transaction markers and compaction leave offsets that no record has.
                    for entry in self.consumer.position()?.elements() {
                        let passed =
                            |range: &Range<i64>| matches!(entry.offset(), Offset::Offset(next) if next >= range.end);
                        open.retain(|&&partition, range| partition != entry.partition() as u32 || !passed(range));
                    }
                    flow = visit(None);
                }
            }
        }
        self.consumer.unassign()?;
        Ok(open.is_empty())
    }
}
