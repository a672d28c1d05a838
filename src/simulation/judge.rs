//! Keeps what was sent, answered, appended and processed, and holds it against the promises.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    callers::Told,
    consumers::GROUPS,
    places::Places,
    scenario::{FLEET_TOPIC, Kind, OVERFLOW_TOPIC, Scenario, TOPIC},
    world::World,
};
use crate::{
    kafka::{StoredBatch, StoredRecord},
    model::{DEFERRED_HEADER, DeferredHeader, ErrorCode, Outcome, Queue, UNKNOWN_OFFSET},
    replicas::{
        fleet::core::{FleetLog, stored_routing},
        moves::core::{Decision, RoutingRef},
    },
    routing::Home,
    system,
    write::pipeline::Pipeline,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventId {
    pub key: usize,
    pub number: u64,
}

impl std::fmt::Debug for EventId {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "key-{}#{}", self.key, self.number)
    }
}

impl EventId {
    fn parse(value: &[u8]) -> Self {
        let value: serde_json::Value = serde_json::from_slice(value).unwrap();
        Self {
            key: value["k"].as_str().unwrap()["key-".len()..]
                .parse()
                .unwrap(),
            number: value["n"].as_u64().unwrap(),
        }
    }
}

/// Counts everything that happens, so that any two things have an order.
type Moment = u64;

#[derive(Debug)]
struct Appended {
    event: EventId,
    partition: u32,
    offset: i64,
    at: Moment,
    /// Why its key did not belong on this partition at that moment.
    misplaced: Option<String>,
    is_acknowledged: bool,
    processed_at: [Option<Moment>; GROUPS.len()],
}

/// A record of the overflow topic. Its partition is its queue's number.
struct Deferred {
    record: Appended,
    /// Where its copy is among the topic's records.
    copy: Option<usize>,
}

/// The topic from its creation to its deletion.
#[derive(Default)]
struct Life {
    began: Moment,
    records: Vec<Appended>,
    by_offset: BTreeMap<(u32, i64), usize>,
    copies: BTreeMap<EventId, usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    written: u64,
    duplicates: u64,
    failed: u64,
    /// How often a key's record was on another partition than the one before it.
    changes_of_partition: u64,
    copies: u64,
    moments: u64,
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.written += other.written;
        self.duplicates += other.duplicates;
        self.failed += other.failed;
        self.changes_of_partition += other.changes_of_partition;
        self.copies += other.copies;
        self.moments += other.moments;
    }

    pub fn is_substantial(&self) -> bool {
        self.written > 5000
            && self.duplicates > 200
            && self.failed > 200
            && self.changes_of_partition > 100
            && self.copies > 200
    }
}

#[derive(Default)]
pub struct History {
    now: Moment,
    lives: Vec<Life>,
    /// By deferral and offset.
    deferred: BTreeMap<(u64, i64), Deferred>,
    first_sent: BTreeMap<EventId, Moment>,
    /// For each event, how many of its sendings may have written it.
    may_be_written: BTreeMap<EventId, usize>,
    /// The fleet topic as it stands in Kafka, and every routing that a file has had.
    fleet: FleetLog,
    routings: BTreeMap<String, Arc<Pipeline>>,
    /// A move starts over if the topic is made again too small for it. What it had placed may land until the next cut.
    abandoned: Option<Decision>,
    totals: Totals,
}

impl History {
    fn tick(&mut self) -> Moment {
        self.now += 1;
        self.now
    }

    pub fn learn_routing(&mut self, pipeline: &Arc<Pipeline>) {
        self.routings
            .insert(pipeline.fingerprint.clone(), pipeline.clone());
    }

    /// A balanced routing is in no file.
    fn learn_tables(&mut self) {
        for routing in self
            .fleet
            .decision(TOPIC)
            .into_iter()
            .flat_map(Decision::routings)
            .filter(|routing| routing.balances.is_some())
        {
            let load =
                || stored_routing::load(&self.fleet, TOPIC, routing, &Default::default()).unwrap();
            self.routings
                .entry(routing.fingerprint.clone())
                .or_insert_with(load);
        }
    }

    pub fn on_topic_created(&mut self) {
        let began = self.tick();
        self.lives.push(Life {
            began,
            ..Life::default()
        });
    }

    /// Its versions start again.
    pub fn forget_fleet_topic(&mut self) {
        self.fleet = FleetLog::default();
    }

    pub fn decision(&self) -> Option<&Decision> {
        self.fleet.decision(TOPIC)
    }

    fn compare_decisions(&mut self, world: &World, before: Decision) {
        let Some(now) = self.fleet.decision(TOPIC) else {
            return;
        };
        // Replicas confirm a version, so each must mean the same by it.
        if before.version == now.version && before != *now {
            world.fail(format!("decision {} is replaced by another", now.version));
        }
        match now.held_move().filter(|moving| moving.cuts().is_none()) {
            None => self.abandoned = None,
            Some(moving)
                if before
                    .held_move()
                    .is_some_and(|old| old.id() != moving.id()) =>
            {
                self.abandoned = Some(before)
            }
            Some(_) => {}
        }
    }

    /// Why a record of the batch must not go to this partition now: its key lives elsewhere, or has been cut off here.
    pub fn misplaced(&self, partition: u32, batch: &StoredBatch) -> Option<String> {
        // A copier relies on its fence, so what it sends counts only if it is appended.
        let mut records = batch.records().filter(|record| header_of(record).is_none());
        records.find_map(|record| self.misplaced_record(partition, &record))
    }

    fn misplaced_record(&self, partition: u32, record: &StoredRecord) -> Option<String> {
        let decision = self.decision()?;
        let home = |routing: &RoutingRef| match self.routings[&routing.fingerprint]
            .router
            .home(record.key)
        {
            Home::At(partition, _) => partition,
            other => panic!("a key is {other:?}"),
        };
        let key = record.key?;
        let place = |decision| {
            Places {
                decision,
                key,
                home,
            }
            .of_record(header_of(record))
        };
        if self.abandoned.as_ref().and_then(place) == Some(partition) {
            return None;
        }
        let allowed = place(decision);
        let event = EventId::parse(record.value?);
        (allowed != Some(partition)).then(|| {
            format!(
                "{event:?} to partition {partition}, where decision {} allows {allowed:?}",
                decision.version
            )
        })
    }

    pub fn on_appended(
        &mut self,
        world: &World,
        topic: &str,
        partition: u32,
        offset: i64,
        batch: &StoredBatch,
    ) {
        for (offset, record) in (offset..).zip(batch.records()) {
            let key = record.key.unwrap();
            if topic == FLEET_TOPIC {
                let key = str::from_utf8(key).unwrap();
                if record.value.is_some()
                    && ![
                        "1/replica",
                        "1/load",
                        "1/routing",
                        "1/tenants",
                        "1/slices",
                        "1/errors",
                    ]
                    .iter()
                    .any(|kind| key.starts_with(kind))
                {
                    world.trace(|| {
                        format!("{key} {}", String::from_utf8_lossy(record.value.unwrap()))
                    });
                }
                let before = self
                    .decision()
                    .filter(|_| key.starts_with("1/decision"))
                    .cloned();
                self.fleet
                    .apply(key, record.value, record.timestamp, system::now());
                if let Some(before) = before {
                    self.compare_decisions(world, before);
                }
                self.learn_tables();
                continue;
            }
            let partition = if topic == OVERFLOW_TOPIC {
                Queue::FOR_MOVES.number() + partition
            } else {
                partition
            };
            let mut appended = Appended {
                event: EventId::parse(record.value.unwrap()),
                partition,
                offset,
                at: self.tick(),
                misplaced: self.misplaced_record(partition, &record),
                is_acknowledged: false,
                processed_at: Default::default(),
            };
            world.trace(|| format!("{:?} is at {partition}@{offset}", appended.event));
            if let Some(cause) = appended
                .misplaced
                .as_ref()
                .filter(|_| world.scenario.has_owners())
            {
                world.fail(format!("an owner writes {cause}"));
            }
            let life = self.lives.last_mut().unwrap();
            match header_of(&record).map(|header| (header.deferral, header.offset)) {
                Some((deferral, None)) => {
                    self.deferred.insert(
                        (deferral, offset),
                        Deferred {
                            record: appended,
                            copy: None,
                        },
                    );
                    continue;
                }
                Some((deferral, Some(offset))) => {
                    let deferred = self.deferred.get_mut(&(deferral, offset)).unwrap();
                    if deferred.copy.replace(life.records.len()).is_some() {
                        world.fail(format!("{:?} is copied twice", appended.event));
                    }
                    appended.is_acknowledged = deferred.record.is_acknowledged;
                    self.totals.copies += 1;
                }
                None => {}
            }
            let copies = life.copies.entry(appended.event).or_default();
            *copies += 1;
            if *copies > 1 && world.scenario.has_ids() {
                world.fail(format!("{:?} is written twice", appended.event));
            }
            life.by_offset
                .insert((partition, offset), life.records.len());
            life.records.push(appended);
        }
    }

    pub fn on_processed(&mut self, group: usize, partition: u32, offset: i64) {
        let now = self.tick();
        let life = self.lives.last_mut().unwrap();
        if let Some(&index) = life.by_offset.get(&(partition, offset)) {
            life.records[index].processed_at[group] = Some(now);
        }
    }

    pub fn on_sent(&mut self, events: &[EventId]) -> Moment {
        let now = self.tick();
        for &event in events {
            self.first_sent.entry(event).or_insert(now);
        }
        now
    }

    pub fn on_told(&mut self, world: &World, sent: Moment, events: &[EventId], told: &[Told]) {
        for (&event, &(outcome, partition)) in events.iter().zip(told) {
            if !matches!(outcome, Outcome::NotWritten(_) | Outcome::Early { .. }) {
                *self.may_be_written.entry(event).or_default() += 1;
            }
            let Outcome::Written { offset, duplicate } = outcome else {
                self.totals.failed += 1;
                if world.scenario.refuses_nobody()
                    && outcome != Outcome::NotWritten(ErrorCode::RateLimited)
                {
                    world.fail(format!(
                        "{event:?} gets {outcome:?} though nothing has gone wrong"
                    ));
                }
                continue;
            };
            self.totals.written += 1;
            self.totals.duplicates += u64::from(duplicate);
            if let Err(anomaly) = self.acknowledge(sent, event, partition, offset) {
                world.fail(anomaly);
            }
        }
    }

    /// The event must be where the answer says, in a life of the topic that its request has seen.
    fn acknowledge(
        &mut self,
        sent: Moment,
        event: EventId,
        partition: u32,
        offset: i64,
    ) -> Result<(), String> {
        let first_life = self
            .lives
            .iter()
            .rposition(|life| life.began < sent)
            .unwrap_or(0);
        let is_meant = |record: &Appended| {
            record.event == event
                && (offset == UNKNOWN_OFFSET
                    || (record.partition, record.offset) == (partition, offset))
        };
        let deferred = self
            .deferred
            .values_mut()
            .rev()
            .find(|deferred| is_meant(&deferred.record));
        if let Some(copy) = deferred.as_ref().and_then(|deferred| deferred.copy) {
            self.lives.last_mut().unwrap().records[copy].is_acknowledged = true;
        }
        let mut records = self.lives[first_life..]
            .iter_mut()
            .flat_map(|life| &mut life.records)
            .rev();
        let record = deferred
            .map(|deferred| &mut deferred.record)
            .or_else(|| records.find(|record| is_meant(record)));
        let record = record.ok_or_else(|| {
            format!("{event:?} is answered `written` at {partition}@{offset}, and is not there")
        })?;
        record.is_acknowledged = true;
        match &record.misplaced {
            Some(cause) => Err(format!("a replica answers `written` after writing {cause}")),
            None => Ok(()),
        }
    }

    pub fn judge(&self, scenario: &Scenario) -> Result<Totals, String> {
        let mut totals = Totals {
            moments: self.now,
            ..self.totals.clone()
        };
        if let Some(lost) = self
            .deferred
            .values()
            .find(|deferred| deferred.record.is_acknowledged && deferred.copy.is_none())
        {
            return Err(format!("{:?} is never copied", lost.record));
        }
        let mut copies = BTreeMap::<EventId, usize>::new();
        for (index, life) in self.lives.iter().enumerate() {
            // On a plain topic, only a copy that was acknowledged has an order.
            let mut records = Vec::from_iter(&life.records);
            records.retain(|record| record.is_acknowledged || scenario.has_owners());
            let mut last_of_key = BTreeMap::new();
            for &record in &records {
                if let Some(cause) = &record.misplaced {
                    return Err(format!("a copier writes {cause}"));
                }
                if let Some(earlier) = last_of_key.insert(record.event.key, record) {
                    totals.changes_of_partition += u64::from(earlier.partition != record.partition);
                    judge_processing(earlier, record)?;
                }
                if index + 1 == self.lives.len() && record.processed_at.contains(&None) {
                    return Err(format!("a group skips {record:?}"));
                }
            }
            self.judge_order(life, &records, scenario)?;
            for (&event, &count) in &life.copies {
                *copies.entry(event).or_default() += count;
            }
        }
        // A new life forgets every id, so one sending can be in two of them.
        let lives = if scenario.has_ids() {
            self.lives.len()
        } else {
            1
        };
        for (event, count) in copies {
            if count > lives * self.may_be_written.get(&event).copied().unwrap_or(0) {
                return Err(format!(
                    "{event:?} is in the log though it was answered `not_written`"
                ));
            }
        }
        Ok(totals)
    }

    fn judge_order(
        &self,
        life: &Life,
        records: &[&Appended],
        scenario: &Scenario,
    ) -> Result<(), String> {
        let mut highest = BTreeMap::new();
        let mut seen = BTreeSet::new();
        for record in records {
            let EventId { key, number } = record.event;
            // An old event that comes again is new to a new topic. So is a plain one whose key's earlier event is sent again.
            let is_replay =
                scenario.kind == Kind::ExactlyOnce && self.first_sent[&record.event] < life.began;
            if is_replay || (!seen.insert(record.event) && scenario.kind == Kind::Plain) {
                continue;
            }
            let last = highest.insert(key, number).unwrap_or(0);
            if number < last || (scenario.kind == Kind::Counted && number != last + 1) {
                return Err(format!(
                    "{:?} follows number {last} of its key",
                    record.event
                ));
            }
        }
        Ok(())
    }
}

fn header_of(record: &StoredRecord) -> Option<DeferredHeader> {
    DeferredHeader::decode(record.header(DEFERRED_HEADER)?)
}

/// A group may process partitions in any order. So a key's record in another partition must not even be written
/// until every group has processed the one before it.
fn judge_processing(earlier: &Appended, later: &Appended) -> Result<(), String> {
    for (group, processed_at) in GROUPS.iter().zip(earlier.processed_at) {
        if earlier.partition != later.partition && processed_at.is_none_or(|at| at > later.at) {
            return Err(format!(
                "the group `{group}` could process {later:?} before {earlier:?}"
            ));
        }
    }
    Ok(())
}
