//! What the fleet topic says so far. Replicas that have read equally far agree on the members and the decisions.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    leases::long_lease,
    record::{Heartbeat, Record},
    tables::Tables,
};
use crate::{
    model::quote,
    replicas::{
        balance::core::{PERIOD_MS, SliceHistory},
        moves::core::{Decision, RoutingRef},
        overflow::core::Copied,
    },
    routing::TenantId,
    topics::{Counts, RecentError, skew::Summary},
};

/// A silent replica is counted out after its lease and this share of it, in case clocks run at different rates.
const LEASE_MARGIN: f64 = 0.1;
/// A replica's records are removed only this long after it has gone. A tombstone that met a new heartbeat of the
/// same replica could otherwise hide that lease from a later reader.
const FORGET_REPLICA_AFTER: Duration = Duration::from_secs(600);
/// An idle topic has no load records, so an older one no longer describes the last minute.
const LOAD_LASTS: Duration = Duration::from_secs(15);

/// A replica that may hold a lease.
pub struct Member {
    pub heartbeat: Heartbeat,
    pub read_at: Instant,
    /// Set once its short lease has ended.
    pub is_gone: bool,
    loads: BTreeMap<String, (Summary, Instant)>,
    tenants: BTreeMap<String, BTreeMap<TenantId, Counts>>,
    pub errors: Vec<RecentError>,
}

struct InForce {
    decision: Decision,
    writer: String,
    /// How many records had been read before it.
    position: u64,
}

/// What a record in the log belongs to, which says when it can be removed.
enum Belonging {
    Replica {
        replica: String,
        read_at: Instant,
    },
    Decision {
        topic: String,
        version: u64,
        writer: String,
    },
    RoutingPart {
        topic: String,
        version: u64,
        writer: String,
        text: String,
    },
    TablePart {
        hash: String,
        part: u32,
    },
    Pause,
    Copied {
        topic: String,
        deferral: u64,
    },
}

#[derive(Default)]
pub struct FleetLog {
    /// By their id.
    pub members: BTreeMap<String, Member>,
    decisions: BTreeMap<String, InForce>,
    /// By entry, the position of the last record that says that all replicas have paused it.
    pauses: BTreeMap<String, u64>,
    /// For each balanced topic that has had events lately, with when the last report was read.
    slices: BTreeMap<String, (SliceHistory, Option<Instant>)>,
    /// By topic and deferral.
    copied: BTreeMap<String, BTreeMap<u64, Copied>>,
    /// By key, every record that has no tombstone yet.
    records: BTreeMap<String, Belonging>,
    unreadable: BTreeMap<String, String>,
    pub tables: Tables,
    /// How many records have been read.
    pub position: u64,
}

impl FleetLog {
    /// Takes in the next record. A `value` of `None` is a tombstone, and `timestamp` is in epoch milliseconds.
    pub fn apply(&mut self, key: &str, value: Option<&[u8]>, timestamp: i64, now: Instant) {
        self.position += 1;
        self.unreadable.remove(key);
        let Some(value) = value else {
            match self.records.remove(key) {
                Some(Belonging::TablePart { hash, part }) => self.tables.on_tombstone(&hash, part),
                Some(Belonging::Copied { topic, deferral }) => {
                    drop(self.copied.entry(topic).or_default().remove(&deferral))
                }
                _ => {}
            }
            return;
        };
        match Record::parse(key, value) {
            Ok(Some(record)) => {
                let belonging = self.apply_record(record, timestamp, now);
                self.records.insert(key.to_owned(), belonging);
            }
            Ok(None) => {}
            Err(cause) => drop(self.unreadable.insert(key.to_owned(), cause.to_string())),
        }
    }

    fn apply_record(&mut self, record: Record, timestamp: i64, now: Instant) -> Belonging {
        let replica = match record {
            Record::Heartbeat { replica, heartbeat } => {
                self.on_heartbeat(&replica, heartbeat, now);
                replica
            }
            Record::Gone {
                replica,
                heartbeat: u64::MAX,
            } => {
                self.members.remove(&replica);
                replica
            }
            Record::Gone { replica, heartbeat } => {
                if let Some(member) = self.unless_renewed(&replica, heartbeat) {
                    member.is_gone = true;
                }
                replica
            }
            Record::Lapsed { replica, heartbeat } => {
                if self.unless_renewed(&replica, heartbeat).is_some() {
                    self.members.remove(&replica);
                }
                replica
            }
            Record::Load {
                replica,
                topic,
                summary,
            } => {
                if let Some(member) = self.members.get_mut(&replica) {
                    member.loads.insert(topic, (summary, now));
                }
                replica
            }
            Record::Slices {
                replica,
                topic,
                report: (period, loads),
            } => {
                let (history, read_at) = self.slices.entry(topic).or_default();
                history.add(period, &loads);
                *read_at = Some(now);
                replica
            }
            Record::Errors { replica, errors } => {
                if let Some(member) = self.members.get_mut(&replica) {
                    member.errors = errors;
                }
                replica
            }
            Record::Tenants {
                replica,
                topic,
                counts,
            } => {
                if let Some(member) = self.members.get_mut(&replica) {
                    member.tenants.insert(topic, counts);
                }
                replica
            }
            Record::Copied {
                topic,
                deferral,
                copied,
            } => {
                let reports = self.copied.entry(topic.clone()).or_default();
                if reports
                    .get(&deferral)
                    .is_none_or(|known| !copied.is_behind(known))
                {
                    reports.insert(deferral, copied);
                }
                return Belonging::Copied { topic, deferral };
            }
            Record::TablePart { hash, part, bytes } => {
                self.tables.on_part(hash.clone(), part, bytes, now);
                return Belonging::TablePart { hash, part };
            }
            Record::Paused { entry } => {
                self.pauses.insert(entry, self.position);
                return Belonging::Pause;
            }
            Record::Decision {
                topic,
                writer,
                decision,
            } => {
                let version = decision.version;
                self.on_decision(&topic, &writer, *decision, timestamp);
                return Belonging::Decision {
                    topic,
                    version,
                    writer,
                };
            }
            Record::RoutingPart {
                topic,
                version,
                writer,
                text,
                ..
            } => {
                return Belonging::RoutingPart {
                    topic,
                    version,
                    writer,
                    text,
                };
            }
        };
        Belonging::Replica {
            replica,
            read_at: now,
        }
    }

    /// A heartbeat that came in between has renewed the lease.
    fn unless_renewed(&mut self, replica: &str, heartbeat: u64) -> Option<&mut Member> {
        let member = self.members.get_mut(replica)?;
        (member.heartbeat.number <= heartbeat).then_some(member)
    }

    fn on_heartbeat(&mut self, replica: &str, heartbeat: Heartbeat, now: Instant) {
        let member = self
            .members
            .entry(replica.to_owned())
            .or_insert_with(|| Member {
                heartbeat: Heartbeat::default(),
                read_at: now,
                is_gone: false,
                loads: BTreeMap::new(),
                tenants: BTreeMap::new(),
                errors: Vec::new(),
            });
        // A heartbeat whose outcome was unknown can land behind a later one.
        if heartbeat.number >= member.heartbeat.number {
            member.heartbeat = heartbeat;
            member.read_at = now;
            member.is_gone = false;
        }
    }

    fn on_decision(&mut self, topic: &str, writer: &str, mut decision: Decision, timestamp: i64) {
        if self
            .decision(topic)
            .is_some_and(|current| decision.version <= current.version)
        {
            return;
        }
        // Version 0.1 does not say when keys left. It was no later than this.
        for &partition in decision.left_at.keys() {
            decision
                .left_when
                .entry(partition)
                .or_insert(timestamp / 1000);
        }
        let in_force = InForce {
            decision,
            writer: writer.to_owned(),
            position: self.position,
        };
        self.decisions.insert(topic.to_owned(), in_force);
    }

    pub fn decision(&self, topic: &str) -> Option<&Decision> {
        self.decisions.get(topic).map(|in_force| &in_force.decision)
    }

    pub fn decisions(&self) -> impl Iterator<Item = (&String, &Decision)> {
        let decisions = self.decisions.iter();
        decisions.map(|(topic, in_force)| (topic, &in_force.decision))
    }

    /// The position of the last record that says that all replicas have paused this entry.
    pub fn paused_at(&self, entry: &str) -> Option<u64> {
        self.pauses.get(entry).copied()
    }

    /// Whether all replicas have paused the topic's entry since the topic's last decision.
    pub fn was_paused(&self, entry: &str, topic: &str) -> bool {
        let decided_at = self.decisions.get(topic).map(|in_force| in_force.position);
        self.paused_at(entry) > decided_at
    }

    /// A record that cannot be read might be a decision, so nothing that follows it can be trusted.
    pub fn error(&self) -> Option<String> {
        let (key, cause) = self.unreadable.first_key_value()?;
        Some(format!("its record {} cannot be read: {cause}", quote(key)))
    }

    fn part(&self, topic: &str, routing: &RoutingRef, part: u32) -> Option<Record> {
        let mut record = Record::RoutingPart {
            topic: topic.to_owned(),
            version: routing.version,
            writer: routing.writer.clone(),
            part,
            text: String::new(),
        };
        match (self.records.get(&record.key())?, &mut record) {
            (Belonging::RoutingPart { text: stored, .. }, Record::RoutingPart { text, .. }) => {
                text.clone_from(stored)
            }
            _ => return None,
        }
        Some(record)
    }

    /// `None` if a part is missing.
    pub fn routing_text(&self, topic: &str, routing: &RoutingRef) -> Option<String> {
        let mut text = Vec::new();
        for part in 0..routing.parts {
            text.extend(self.part(topic, routing, part)?.value());
        }
        String::from_utf8(text).ok()
    }

    pub fn slice_history(&self, topic: &str) -> Option<&SliceHistory> {
        self.slices.get(topic).map(|(history, _)| history)
    }

    pub fn copied(&self, topic: &str, deferral: u64) -> Option<&Copied> {
        self.copied.get(topic)?.get(&deferral)
    }

    /// The sums of all replicas' last reports.
    pub fn tenants(&self, topic: &str) -> BTreeMap<TenantId, Counts> {
        let mut sums = BTreeMap::<_, Counts>::new();
        for (&id, counts) in self
            .members
            .values()
            .filter_map(|member| member.tenants.get(topic))
            .flatten()
        {
            sums.entry(id).or_default().add(counts);
        }
        sums
    }

    /// The other replicas' recent loads.
    pub fn loads(&self, topic: &str, own_id: &str, now: Instant) -> Vec<Summary> {
        let mut summaries = Vec::new();
        for (_, member) in self.members.iter().filter(|(id, _)| *id != own_id) {
            if let Some((summary, read_at)) = member.loads.get(topic)
                && now < *read_at + LOAD_LASTS
            {
                summaries.push(summary.clone());
            }
        }
        summaries
    }

    /// For each member, the record that will end its present lease, and when that may be written.
    /// `unbroken_since` is the start of the reader's own short lease.
    pub fn expiries(&self, unbroken_since: Instant) -> impl Iterator<Item = (Instant, Record)> {
        self.members.iter().map(move |(replica, member)| {
            let replica = replica.clone();
            let heartbeat = member.heartbeat.number;
            let lease = Duration::from_millis(member.heartbeat.lease_ms);
            if !member.is_gone {
                let end = member.read_at + lease.mul_f64(1.0 + LEASE_MARGIN);
                return (end, Record::Gone { replica, heartbeat });
            }
            // The member may have extended its long lease until the fleet topic's last outage ended.
            let start = member.read_at.max(unbroken_since);
            let end = start + long_lease(lease).mul_f64(1.0 + LEASE_MARGIN);
            (end, Record::Lapsed { replica, heartbeat })
        })
    }

    /// What a fleet topic that has been made again must be told. The members come first, or a new replica could
    /// go on with a move that they have not confirmed.
    pub fn restore(&mut self, now: Instant) -> Vec<Record> {
        self.pauses.clear();
        self.unreadable.clear();
        let mut records = Vec::new();
        for (replica, member) in &mut self.members {
            member.read_at = now;
            records.push(Record::Heartbeat {
                replica: replica.clone(),
                heartbeat: member.heartbeat.clone(),
            });
        }
        records.extend(self.tables.records());
        for (
            topic,
            InForce {
                decision, writer, ..
            },
        ) in &self.decisions
        {
            for routing in decision.routings().chain(&decision.earlier) {
                records
                    .extend((0..routing.parts).filter_map(|part| self.part(topic, routing, part)));
            }
            records.push(Record::Decision {
                topic: topic.clone(),
                writer: writer.clone(),
                decision: Box::new(decision.clone()),
            });
            for (&deferral, copied) in self.copied.get(topic).into_iter().flatten() {
                records.push(Record::Copied {
                    topic: topic.clone(),
                    deferral,
                    copied: copied.clone(),
                });
            }
        }
        records
    }

    /// The keys of records that no reader will ever need again.
    pub fn garbage(&mut self, now: Instant) -> Vec<String> {
        self.slices.retain(|_, (_, read_at)| {
            read_at.is_some_and(|at| now < at + Duration::from_millis(12 * PERIOD_MS as u64))
        });
        let is_named = |hash: &str| {
            let mut records = self.records.values();
            records.any(|record| matches!(record, Belonging::RoutingPart { text, .. } if text.contains(hash)))
        };
        self.tables.note_uses(is_named, now);
        let records = self.records.iter();
        let garbage = records.filter(|(_, belonging)| self.is_garbage(belonging, now));
        garbage.map(|(key, _)| key.clone()).collect()
    }

    fn is_garbage(&self, belonging: &Belonging, now: Instant) -> bool {
        match belonging {
            Belonging::Replica { replica, read_at } => {
                !self.members.contains_key(replica) && now > *read_at + FORGET_REPLICA_AFTER
            }
            Belonging::Decision {
                topic,
                version,
                writer,
            } => self.decisions.get(topic).is_some_and(|current| {
                (current.decision.version, &current.writer) != (*version, writer)
            }),
            // A routing is stored before its decision, which can still win while its version is ahead.
            Belonging::RoutingPart {
                topic,
                version,
                writer,
                ..
            } => self.decision(topic).is_some_and(|current| {
                let mut used = current.routings().chain(&current.earlier);
                *version <= current.version
                    && !used.any(|used| used.version == *version && used.writer == *writer)
            }),
            Belonging::TablePart { hash, .. } => self.tables.is_garbage(hash, now),
            // It has one key for good, and a tombstone could meet the record of the next pause.
            Belonging::Pause => false,
            Belonging::Copied { topic, deferral } => self.decision(topic).is_some_and(|current| {
                *deferral <= current.version
                    && current.deferrals().all(|(_, used)| used.id != *deferral)
            }),
        }
    }
}
