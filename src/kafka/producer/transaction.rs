//! Rounds that are written whole or not at all, and only while the writer still owns its partitions.
//!
//! Each transaction also commits offsets for the owners' group. Kafka refuses those from a member of an
//! earlier generation, so an owner that was stalled or cut off cannot commit.
//!
//! Every call blocks. After an error the value is spent, and its successor aborts what it left open.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Context;
use futures_util::future::join_all;
use hashbrown::HashMap;
use kafka_protocol::{
    messages::{
        add_partitions_to_txn_request::AddPartitionsToTxnTopic,
        txn_offset_commit_request::{TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic},
        *,
    },
    protocol::StrBytes,
};
use tokio::runtime::{self, Runtime};

use super::{
    BaseSequence, ProducerIdAndEpoch, Record, Shipment, Verdict,
    coordinator::{Coordinator, Role, STEP},
};
use crate::kafka::{
    Address, Assignment, ClientSettings, TopicFacts,
    connection::{BrokerConnection, Connector, within},
};

/// A crashed owner's open transaction holds up its successor for this long.
const TIMEOUT_MS: i32 = 8000;

/// What is committed for one partition.
pub struct Note {
    pub partition: u32,
    pub offset: i64,
    pub text: String,
}

pub struct Transactions {
    transactions: Coordinator,
    group: Coordinator,
    waves: Waves,
    // Declared last, since it must outlive the connections.
    runtime: Runtime,
}

/// What is needed to write to the partitions' leaders.
struct Waves {
    connector: Arc<Connector>,
    id: TransactionalId,
    topic: TopicName,
    identity: ProducerIdAndEpoch,
    links: HashMap<Address, BrokerConnection>,
    next: HashMap<u32, BaseSequence>,
}

impl Transactions {
    /// Also ends whatever transaction an earlier producer of this `id` left open.
    pub fn open(
        connection: &ClientSettings,
        topic: &str,
        facts: &TopicFacts,
        group: &str,
        id: &str,
    ) -> anyhow::Result<Self> {
        let (connector, runtime) = (
            connection.connector()?,
            runtime::Builder::new_current_thread()
                .enable_all()
                .build()?,
        );
        let coordinator = |role, key: &str| {
            Coordinator::new(connector.clone(), role, key, facts.brokers.values())
        };
        let (mut transactions, group) = (
            coordinator(Role::Transactions, id),
            coordinator(Role::Group, group),
        );
        let (id, topic) = (
            TransactionalId(transactions.key.clone()),
            StrBytes::from(topic.to_owned()).into(),
        );
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(id.clone()))
            .with_transaction_timeout_ms(TIMEOUT_MS);
        let answer = runtime.block_on(transactions.ask(&request, |answer| vec![answer.error_code]));
        let answer = answer.context("cannot start transactions")?;
        let identity = ProducerIdAndEpoch {
            source: connector.source,
            id: answer.producer_id.0,
            epoch: answer.producer_epoch,
        };
        let waves = Waves {
            connector,
            id,
            topic,
            identity,
            links: HashMap::new(),
            next: HashMap::new(),
        };
        Ok(Self {
            transactions,
            group,
            waves,
            runtime,
        })
    }

    /// Begins a transaction with one wave for each partition, and returns their verdicts.
    /// `leader` is asked before each attempt, and told whether it is a retry.
    pub fn write(
        &mut self,
        waves: &BTreeMap<u32, Vec<Record>>,
        leader: impl Fn(u32, bool) -> Option<Address>,
    ) -> anyhow::Result<BTreeMap<u32, Verdict>> {
        let (
            id,
            ProducerIdAndEpoch {
                id: producer,
                epoch,
                ..
            },
        ) = (self.waves.id.clone(), self.waves.identity);
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(self.waves.topic.clone())
            .with_partitions(waves.keys().map(|&partition| partition as i32).collect());
        let add_partitions = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(id.clone())
            .with_v3_and_below_producer_id(producer.into())
            .with_v3_and_below_producer_epoch(epoch)
            .with_v3_and_below_topics(vec![topic]);
        let add_group = AddOffsetsToTxnRequest::default()
            .with_transactional_id(id)
            .with_producer_id(producer.into())
            .with_producer_epoch(epoch)
            .with_group_id(self.group.key.clone().into());
        self.runtime.block_on(async {
            if !waves.is_empty() {
                let errors = |answer: &AddPartitionsToTxnResponse| {
                    let partitions = answer
                        .results_by_topic_v3_and_below
                        .iter()
                        .flat_map(|it| &it.results_by_partition);
                    partitions
                        .map(|partition| partition.partition_error_code)
                        .collect()
                };
                self.transactions
                    .ask(&add_partitions, errors)
                    .await
                    .context("cannot begin a transaction")?;
            }
            let add_group = self
                .transactions
                .ask(&add_group, |answer| vec![answer.error_code]);
            let (added, verdicts) = tokio::join!(add_group, self.waves.write(waves, leader));
            added
                .context("cannot add the group to a transaction")
                .map(|_| verdicts)
        })
    }

    /// Must follow the write: a successor relies on finding the records of any transaction that got past this.
    pub fn fence(&mut self, notes: Vec<Note>, assignment: &Assignment) -> anyhow::Result<()> {
        let entry = |Note {
                         partition,
                         offset,
                         text,
                     }| {
            TxnOffsetCommitRequestPartition::default()
                .with_partition_index(partition as i32)
                .with_committed_offset(offset)
                .with_committed_metadata(Some(StrBytes::from_string(text)))
        };
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(self.waves.topic.clone())
            .with_partitions(notes.into_iter().map(entry).collect());
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.waves.id.clone())
            .with_producer_id(self.waves.identity.id.into())
            .with_producer_epoch(self.waves.identity.epoch)
            .with_group_id(self.group.key.clone().into())
            .with_generation_id(assignment.generation)
            .with_member_id(assignment.member.clone().into())
            .with_group_instance_id(assignment.instance.clone().map(Into::into))
            .with_topics(vec![topic]);
        let errors = |answer: &TxnOffsetCommitResponse| {
            answer
                .topics
                .iter()
                .flat_map(|topic| &topic.partitions)
                .map(|partition| partition.error_code)
                .collect()
        };
        self.runtime
            .block_on(self.group.ask(&request, errors))
            .map(drop)
            .context("the group refuses a transaction")
    }

    /// Kafka would apply a stray copy of a commit to whichever transaction is open. A successor's epoch shuts it out.
    pub fn needs_successor(&self) -> bool {
        self.transactions.has_strays || self.group.has_strays
    }

    /// After an error here, the transaction may or may not be committed.
    pub fn commit(&mut self) -> anyhow::Result<()> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.waves.id.clone())
            .with_producer_id(self.waves.identity.id.into())
            .with_producer_epoch(self.waves.identity.epoch)
            .with_committed(true);
        let committed = self
            .transactions
            .ask(&request, |answer| vec![answer.error_code]);
        self.runtime
            .block_on(committed)
            .map(drop)
            .context("cannot commit a transaction")
    }
}

impl Waves {
    /// A wave that is still `Passing` after one step's time is returned as such.
    async fn write(
        &mut self,
        waves: &BTreeMap<u32, Vec<Record<'_>>>,
        leader: impl Fn(u32, bool) -> Option<Address>,
    ) -> BTreeMap<u32, Verdict> {
        let mut verdicts: BTreeMap<_, _> = waves
            .keys()
            .map(|&partition| (partition, Verdict::Passing))
            .collect();
        let attempts = async {
            for attempt in 1.. {
                let open = verdicts
                    .iter()
                    .filter(|(_, verdict)| **verdict == Verdict::Passing);
                let open = open.filter_map(|(partition, _)| {
                    Some((
                        leader(*partition, attempt > 1)?,
                        *partition,
                        &waves[partition][..],
                    ))
                });
                let answered = self.attempt(open, attempt).await;
                verdicts.extend(answered);
                if !verdicts
                    .values()
                    .any(|verdict| *verdict == Verdict::Passing)
                {
                    break;
                }
                tokio::time::sleep(self.connector.retry.after(attempt)).await;
            }
            Ok(())
        };
        within(STEP, attempts).await.ok();
        for (partition, next) in &mut self.next {
            *next = next.after(waves.get(partition).map_or(0, Vec::len));
        }
        verdicts
    }

    async fn attempt<'a>(
        &mut self,
        waves: impl Iterator<Item = (Address, u32, &'a [Record<'a>])>,
        attempt: u32,
    ) -> Vec<(u32, Verdict)> {
        let mut shipments = HashMap::<_, Vec<Shipment>>::new();
        for (leader, partition, records) in waves {
            let numbering = *self.next.entry(partition).or_insert(BaseSequence {
                identity: self.identity,
                first: 0,
            });
            let list = shipments.entry(leader).or_default();
            let mut shipment = list
                .pop_if(|last| last.fits(records.iter().copied()))
                .unwrap_or_default();
            shipment.add(
                partition as usize,
                (&self.topic, partition),
                (numbering, attempt),
                records.iter().copied(),
            );
            list.push(shipment);
        }
        let (connector, id) = (&self.connector, &self.id);
        let send =
            async |broker: Address, kept: Option<BrokerConnection>, shipments: Vec<Shipment>| {
                let (mut link, mut verdicts) = (kept, Vec::new());
                for shipment in shipments {
                    match BrokerConnection::revive(&mut link, connector, &broker).await {
                        Ok(link) => verdicts.extend(shipment.send(link, Some(id.clone())).await.0),
                        Err(error) => connector
                            .health
                            .note(format!("cannot write to {broker}: {error:#}"), false),
                    }
                }
                (link.map(|link| (broker, link)), verdicts)
            };
        let sends = shipments
            .into_iter()
            .map(|(broker, list)| send(broker.clone(), self.links.remove(&broker), list));
        let (links, verdicts): (Vec<_>, Vec<_>) = join_all(sends).await.into_iter().unzip();
        self.links.extend(links.into_iter().flatten());
        verdicts
            .into_iter()
            .flatten()
            .map(|(partition, verdict)| (partition as u32, verdict))
            .collect()
    }
}
