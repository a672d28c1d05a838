//! A model broker's end of one connection. It speaks Kafka's protocol, and is where the network's faults happen.

use std::{rc::Rc, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::StreamExt;
use kafka_protocol::{
    ResponseError,
    messages::{
        add_partitions_to_txn_response::*, api_versions_response::ApiVersion,
        create_topics_response::*, delete_records_response::*, describe_configs_response::*,
        fetch_response::*, list_offsets_response::*, metadata_response::*, produce_response::*, *,
    },
    protocol::{Decodable, Encodable, decode_request_header_from_buffer},
};
use tokio::{
    io::{AsyncWriteExt, DuplexStream},
    time::{sleep, timeout},
};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use super::{
    cluster::{BROKERS, Partition},
    coordinator::code,
    replica::Link,
    scenario::{FLEET_TOPIC, OVERFLOW_TOPIC, TOPIC},
    world::{World, millis, one_in},
};
use crate::kafka::{PartitionResponse, StoredBatch};

const OFFERED: [ApiKey; 21] = {
    use ApiKey::*;
    [
        ApiVersions,
        Metadata,
        DescribeConfigs,
        CreateTopics,
        InitProducerId,
        Produce,
        ListOffsets,
        Fetch,
        FindCoordinator,
        AddPartitionsToTxn,
        EndTxn,
        WriteTxnMarkers,
        JoinGroup,
        SyncGroup,
        Heartbeat,
        LeaveGroup,
        OffsetCommit,
        OffsetFetch,
        ListGroups,
        DescribeGroups,
        DeleteRecords,
    ]
};
const EARLIEST: i64 = -2;

pub struct Connection {
    pub world: Rc<World>,
    pub replica: usize,
    pub broker: usize,
}

/// A request that has arrived is carried out even if its sender has died.
pub async fn serve(world: Rc<World>, replica: usize, broker: usize, stream: DuplexStream) {
    let connection = Connection {
        world,
        replica,
        broker,
    };
    let mut frames = FramedRead::new(stream, LengthDelimitedCodec::new());
    while let Some(Ok(frame)) = frames.next().await {
        let Some(response) = connection.answer(frame.freeze()).await else {
            return;
        };
        let is_lost = connection.world.faults.loses_answers.get() && one_in(40);
        if is_lost || frames.get_mut().write_all(&response).await.is_err() {
            return;
        }
    }
}

fn batch_of(records: &Option<Bytes>) -> StoredBatch {
    StoredBatch::take_from(&mut records.clone().unwrap())
        .unwrap()
        .unwrap()
}

impl Connection {
    fn link(&self) -> Link {
        self.world.machines[self.replica].link.get()
    }

    /// `None` if the connection has broken meanwhile.
    async fn travel(&self, is_write_to_topic: bool) -> Option<()> {
        sleep(millis(1..5)).await;
        while self.link() == Link::Stalled
            || (is_write_to_topic && self.link() == Link::WritesStalled)
        {
            sleep(Duration::from_millis(50)).await;
        }
        (self.link() != Link::Down && self.world.cluster.borrow().is_up(self.broker)).then_some(())
    }

    async fn answer(&self, mut frame: Bytes) -> Option<BytesMut> {
        let header = decode_request_header_from_buffer(&mut frame).unwrap();
        let key = ApiKey::try_from(header.request_api_key).unwrap();
        let version = header.request_api_version;
        let mut out = BytesMut::new();
        out.put_u32(0);
        let response_header = ResponseHeader::default().with_correlation_id(header.correlation_id);
        response_header
            .encode(&mut out, key.response_header_version(version))
            .unwrap();
        let was_just_sent = self.link() == Link::Up;
        // An idle connection costs no time, so that a broker next door is taken for one.
        if !matches!(key, ApiKey::Produce | ApiKey::ApiVersions) || !was_just_sent {
            self.travel(false).await?;
        }
        macro_rules! request {
            () => {
                Decodable::decode(&mut frame, version).unwrap()
            };
        }
        let encoded = match key {
            ApiKey::ApiVersions => api_versions().encode(&mut out, version),
            ApiKey::Metadata => self.metadata(request!()).encode(&mut out, version),
            ApiKey::DescribeConfigs => self.describe_configs(request!()).encode(&mut out, version),
            ApiKey::CreateTopics => self.create_topics(request!()).encode(&mut out, version),
            ApiKey::InitProducerId => self.init_producer_id(request!()).encode(&mut out, version),
            ApiKey::Produce => self
                .produce(request!(), was_just_sent)
                .await?
                .encode(&mut out, version),
            ApiKey::ListOffsets => self.list_offsets(request!()).encode(&mut out, version),
            ApiKey::Fetch => self.fetch(request!()).await.encode(&mut out, version),
            ApiKey::FindCoordinator => self.find_coordinator(request!()).encode(&mut out, version),
            ApiKey::AddPartitionsToTxn => self.add_partitions(request!()).encode(&mut out, version),
            ApiKey::EndTxn => self.end_txn(request!()).encode(&mut out, version),
            ApiKey::JoinGroup => self.join_group(request!()).await.encode(&mut out, version),
            ApiKey::SyncGroup => self.sync_group(request!()).await.encode(&mut out, version),
            ApiKey::Heartbeat => self.heartbeat(request!()).encode(&mut out, version),
            ApiKey::LeaveGroup => self.leave_group(request!()).encode(&mut out, version),
            ApiKey::OffsetCommit => self.offset_commit(request!()).encode(&mut out, version),
            ApiKey::OffsetFetch => self.offset_fetch(request!()).encode(&mut out, version),
            ApiKey::ListGroups => self.list_groups(request!()).encode(&mut out, version),
            ApiKey::DescribeGroups => self.describe_groups(request!()).encode(&mut out, version),
            ApiKey::DeleteRecords => self.delete_records(request!()).encode(&mut out, version),
            other => panic!("the model does not offer {other:?}"),
        };
        encoded.unwrap();
        let length = out.len() as u32 - 4;
        out[..4].copy_from_slice(&length.to_be_bytes());
        Some(out)
    }

    fn with_partition<T>(
        &self,
        topic: &str,
        index: i32,
        work: impl FnOnce(&mut Partition) -> T,
    ) -> Result<T, ResponseError> {
        let mut cluster = self.world.cluster.borrow_mut();
        let partition = cluster
            .partition(topic, index as u32)
            .ok_or(ResponseError::UnknownTopicOrPartition)?;
        if partition.state.leader != self.broker
            || (topic == FLEET_TOPIC && self.link() == Link::FleetDown)
        {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        Ok(work(partition))
    }

    fn metadata(&self, request: MetadataRequest) -> MetadataResponse {
        let cluster = self.world.cluster.borrow();
        let mut response = MetadataResponse::default();
        for broker in (0..BROKERS).filter(|&broker| cluster.is_up(broker)) {
            let described = MetadataResponseBroker::default().with_node_id((broker as i32).into());
            response.brokers.push(
                described
                    .with_host("broker".into())
                    .with_port(broker as i32),
            );
        }
        for name in request
            .topics
            .unwrap()
            .into_iter()
            .filter_map(|topic| topic.name)
        {
            let mut described = MetadataResponseTopic::default().with_name(Some(name.clone()));
            match cluster.topics.get(name.as_str()) {
                None => described.error_code = ResponseError::UnknownTopicOrPartition.code(),
                Some(topic) => {
                    described.topic_id = format!("{:032x}", topic.id).parse().unwrap();
                    for (index, partition) in (0..).zip(&topic.partitions) {
                        let leader = BrokerId(partition.state.leader as i32);
                        let entry = MetadataResponsePartition::default()
                            .with_partition_index(index)
                            .with_leader_id(leader)
                            .with_leader_epoch(partition.leader_epoch);
                        described.partitions.push(
                            entry
                                .with_replica_nodes(vec![leader])
                                .with_isr_nodes(vec![leader]),
                        );
                    }
                }
            }
            response.topics.push(described);
        }
        response
    }

    fn describe_configs(&self, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
        let cluster = self.world.cluster.borrow();
        let mut response = DescribeConfigsResponse::default();
        for resource in request.resources {
            let mut result =
                DescribeConfigsResult::default().with_resource_name(resource.resource_name.clone());
            let topic = cluster.topics.get(resource.resource_name.as_str());
            for (name, value) in topic.into_iter().flat_map(|topic| topic.configs.clone()) {
                let entry = DescribeConfigsResourceResult::default().with_name(name.into());
                result.configs.push(entry.with_value(Some(value.into())));
            }
            response.results.push(result);
        }
        response
    }

    fn create_topics(&self, request: CreateTopicsRequest) -> CreateTopicsResponse {
        let mut cluster = self.world.cluster.borrow_mut();
        let topic = &request.topics[0];
        let mut result = CreatableTopicResult::default().with_name(topic.name.clone());
        if cluster.topics.contains_key(topic.name.as_str()) {
            result.error_code = ResponseError::TopicAlreadyExists.code();
        } else {
            let configs = topic.configs.iter();
            let configs = configs.map(|config| {
                (
                    config.name.to_string(),
                    config.value.as_deref().unwrap().to_owned(),
                )
            });
            cluster.create(&topic.name, topic.num_partitions as u32, configs.collect());
        }
        CreateTopicsResponse::default().with_topics(vec![result])
    }

    fn init_producer_id(&self, request: InitProducerIdRequest) -> InitProducerIdResponse {
        let name = request.transactional_id.as_ref().map(|name| name.as_str());
        let producer = self.world.cluster.borrow_mut().next_producer(name);
        let response = InitProducerIdResponse::default().with_producer_id(producer.id.into());
        response.with_producer_epoch(producer.epoch)
    }

    /// A request that a stalled link has held up was placed rightly when it left, and its caller is told `unknown`.
    async fn produce(
        &self,
        request: ProduceRequest,
        was_just_sent: bool,
    ) -> Option<ProduceResponse> {
        let world = &self.world;
        let of_topic = request
            .topic_data
            .iter()
            .find(|topic| topic.name.as_str() == TOPIC);
        for data in of_topic.iter().flat_map(|topic| &topic.partition_data) {
            let misplaced = world
                .history
                .borrow()
                .misplaced(data.index as u32, &batch_of(&data.records));
            if let Some(cause) = misplaced.filter(|_| was_just_sent && !world.scenario.has_owners())
            {
                world.fail(format!("replica {} sends {cause}", self.replica));
            }
        }
        let is_deferring = request
            .topic_data
            .iter()
            .any(|topic| topic.name.as_str() == OVERFLOW_TOPIC);
        self.travel(of_topic.is_some() || is_deferring).await?;
        if world.faults.loses_writes.get() && one_in(15) {
            return None;
        }
        let mut response = ProduceResponse::default();
        for topic in &request.topic_data {
            let mut answered = TopicProduceResponse::default().with_name(topic.name.clone());
            for data in &topic.partition_data {
                let appended = self.append(&topic.name, data.index, &data.records);
                let entry = PartitionProduceResponse::default().with_index(data.index);
                let entry = entry.with_error_code(code(&appended));
                answered
                    .partition_responses
                    .push(entry.with_base_offset(appended.unwrap_or(-1)));
            }
            response.responses.push(answered);
        }
        Some(response)
    }

    fn append(
        &self,
        topic: &str,
        index: i32,
        records: &Option<Bytes>,
    ) -> Result<i64, ResponseError> {
        let batch = batch_of(records);
        let bytes = records.as_ref().unwrap();
        let (response, is_new) =
            self.with_partition(topic, index, |partition| partition.append(&batch, bytes))?;
        let PartitionResponse::Written(offset) = response else {
            return Err(ResponseError::OutOfOrderSequenceNumber);
        };
        if is_new {
            let world = &self.world;
            world
                .history
                .borrow_mut()
                .on_appended(world, topic, index as u32, offset, &batch);
            world.appended.notify_waiters();
        }
        Ok(offset)
    }

    fn list_offsets(&self, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let mut response = ListOffsetsResponse::default();
        for topic in request.topics {
            let mut answered = ListOffsetsTopicResponse::default().with_name(topic.name.clone());
            for wanted in topic.partitions {
                let offset =
                    self.with_partition(&topic.name, wanted.partition_index, |partition| {
                        if wanted.timestamp == EARLIEST {
                            partition.start
                        } else {
                            partition.end()
                        }
                    });
                let entry = ListOffsetsPartitionResponse::default()
                    .with_partition_index(wanted.partition_index);
                answered.partitions.push(
                    entry
                        .with_error_code(code(&offset))
                        .with_offset(offset.unwrap_or(-1)),
                );
            }
            response.topics.push(answered);
        }
        response
    }

    fn delete_records(&self, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
        let topic = &request.topics[0];
        let wanted = &topic.partitions[0];
        let deleted = self.with_partition(&topic.name, wanted.partition_index, |partition| {
            partition.start = wanted.offset.max(partition.start)
        });
        let partition = DeleteRecordsPartitionResult::default().with_error_code(code(&deleted));
        DeleteRecordsResponse::default().with_topics(vec![
            DeleteRecordsTopicResult::default().with_partitions(vec![partition]),
        ])
    }

    async fn fetch(&self, request: FetchRequest) -> FetchResponse {
        let topic = &request.topics[0].topic;
        let wanted = &request.topics[0].partitions[0];
        let id = || Some(self.world.cluster.borrow().topics.get(topic.as_str())?.id);
        let first_id = id();
        let read = || {
            self.with_partition(topic, wanted.partition, |partition| {
                let is_in_range =
                    (partition.start..=partition.end()).contains(&wanted.fetch_offset);
                let records = is_in_range.then(|| partition.read_from(wanted.fetch_offset));
                records.ok_or(ResponseError::OffsetOutOfRange)
            })?
        };
        let wait = async {
            while id() == first_id && read().is_ok_and(|records| records.is_empty()) {
                self.world.appended.notified().await;
            }
        };
        timeout(Duration::from_millis(request.max_wait_ms as u64), wait)
            .await
            .ok();
        let records = if id() == first_id {
            read()
        } else {
            Err(ResponseError::UnknownTopicOrPartition)
        };
        let faults = &self.world.faults;
        match topic.as_str() {
            FLEET_TOPIC if self.link() == Link::ReadsFleetLate => sleep(millis(100..700)).await,
            OVERFLOW_TOPIC if faults.slows_queues.get() => sleep(millis(100..900)).await,
            TOPIC if faults.slow_partition.get() == Some(wanted.partition as u32) => {
                sleep(millis(3000..6000)).await
            }
            _ => {}
        }
        let end = self.with_partition(topic, wanted.partition, |partition| partition.end());
        let data = PartitionData::default()
            .with_high_watermark(end.unwrap_or(-1))
            .with_error_code(code(&records))
            .with_records(records.ok());
        let answered = FetchableTopicResponse::default().with_topic(topic.clone());
        FetchResponse::default().with_responses(vec![answered.with_partitions(vec![data])])
    }

    fn find_coordinator(&self, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
        let broker = self.world.cluster.borrow().coordinator(&request.key);
        FindCoordinatorResponse::default()
            .with_host("broker".into())
            .with_port(broker as i32)
    }

    fn add_partitions(&self, request: AddPartitionsToTxnRequest) -> AddPartitionsToTxnResponse {
        let mut cluster = self.world.cluster.borrow_mut();
        let topic = &request.v3_and_below_topics[0];
        let mut result = AddPartitionsToTxnTopicResult::default().with_name(topic.name.clone());
        for &index in &topic.partitions {
            let exists = cluster.partition(&topic.name, index as u32).is_some();
            let known = cluster
                .transactional_ids
                .get_mut(request.v3_and_below_transactional_id.as_str())
                .unwrap();
            let mut entry =
                AddPartitionsToTxnPartitionResult::default().with_partition_index(index);
            if known.producer.epoch != request.v3_and_below_producer_epoch {
                entry.partition_error_code = ResponseError::ProducerFenced.code();
            } else if !exists {
                entry.partition_error_code = ResponseError::UnknownTopicOrPartition.code();
            } else {
                known
                    .partitions
                    .push((topic.name.to_string(), index as u32));
            }
            result.results_by_partition.push(entry);
        }
        AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(vec![result])
    }

    fn end_txn(&self, request: EndTxnRequest) -> EndTxnResponse {
        let mut cluster = self.world.cluster.borrow_mut();
        let known = cluster
            .transactional_ids
            .get_mut(request.transactional_id.as_str())
            .unwrap();
        let producer = known.producer;
        if producer.epoch != request.producer_epoch {
            return EndTxnResponse::default().with_error_code(ResponseError::ProducerFenced.code());
        }
        for (topic, index) in std::mem::take(&mut known.partitions) {
            if let Some(partition) = cluster.partition(&topic, index) {
                partition.write_marker(producer, self.world.epoch_ms());
            }
        }
        self.world.appended.notify_waiters();
        EndTxnResponse::default()
    }
}

fn api_versions() -> ApiVersionsResponse {
    let offer = |key: &ApiKey| {
        let versions = key.valid_versions();
        ApiVersion::default()
            .with_api_key(*key as i16)
            .with_min_version(versions.min)
            .with_max_version(versions.max)
    };
    ApiVersionsResponse::default().with_api_keys(OFFERED.iter().map(offer).collect())
}
