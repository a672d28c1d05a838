//! What the fleet topic says so far. Replicas that have read equally far agree on the members and the decisions.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Decision, Heartbeat, Record, RoutingRef};
use crate::{model::quote, topics::skew::Summary};

/// A silent replica counts as gone after its lease and this share of it, in case clocks run at different rates.
const LEASE_MARGIN: f64 = 0.1;
/// A replica's records are removed only this long after it has gone. A tombstone that met a new heartbeat of the
/// same replica could otherwise hide that lease from a later reader.
const FORGET_REPLICA_AFTER: Duration = Duration::from_secs(600);
/// An idle topic has no load records, so an older one no longer describes the last minute.
const LOAD_LASTS: Duration = Duration::from_secs(15);

pub struct Member {
    pub heartbeat: Heartbeat,
    pub read_at: Instant,
    loads: BTreeMap<String, (Summary, Instant)>,
}

/// What a record in the log belongs to, which says when it can be removed.
enum Owner {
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
        part: u32,
    },
}

#[derive(Default)]
pub struct FleetLog {
    /// The replicas that may hold a lease, by their id.
    pub members: BTreeMap<String, Member>,
    /// Each topic's decision in force, with its writer.
    decisions: BTreeMap<String, (Decision, String)>,
    /// By key, every record that has no tombstone yet.
    records: BTreeMap<String, Owner>,
    unreadable: BTreeMap<String, String>,
}

impl FleetLog {
    /// Takes in the next record. A `value` of `None` is a tombstone.
    pub fn apply(&mut self, key: &str, value: Option<&[u8]>, now: Instant) {
        self.unreadable.remove(key);
        let Some(value) = value else {
            self.records.remove(key);
            return;
        };
        match Record::parse(key, value) {
            Ok(Some(record)) => {
                let owner = self.apply_record(record, now);
                self.records.insert(key.to_owned(), owner);
            }
            Ok(None) => {}
            Err(cause) => {
                self.unreadable.insert(key.to_owned(), cause.to_string());
            }
        }
    }

    fn apply_record(&mut self, record: Record, now: Instant) -> Owner {
        let replica = match record {
            Record::Heartbeat { replica, heartbeat } => {
                self.on_heartbeat(&replica, heartbeat, now);
                replica
            }
            Record::Gone { replica, heartbeat } => {
                // A heartbeat that came in between has renewed the lease.
                if self
                    .members
                    .get(&replica)
                    .is_some_and(|member| member.heartbeat.number <= heartbeat)
                {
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
            Record::Decision {
                topic,
                writer,
                decision,
            } => {
                let version = decision.version;
                if self
                    .decision(&topic)
                    .is_none_or(|current| version > current.version)
                {
                    self.decisions
                        .insert(topic.clone(), (*decision, writer.clone()));
                }
                return Owner::Decision {
                    topic,
                    version,
                    writer,
                };
            }
            Record::RoutingPart {
                topic,
                version,
                writer,
                part,
                text,
            } => {
                return Owner::RoutingPart {
                    topic,
                    version,
                    writer,
                    part,
                    text,
                };
            }
        };
        Owner::Replica {
            replica,
            read_at: now,
        }
    }

    fn on_heartbeat(&mut self, replica: &str, heartbeat: Heartbeat, now: Instant) {
        let member = self
            .members
            .entry(replica.to_owned())
            .or_insert_with(|| Member {
                heartbeat: Heartbeat::default(),
                read_at: now,
                loads: BTreeMap::new(),
            });
        // A heartbeat whose outcome was unknown can land behind a later one.
        if heartbeat.number >= member.heartbeat.number {
            member.heartbeat = heartbeat;
            member.read_at = now;
        }
    }

    pub fn decision(&self, topic: &str) -> Option<&Decision> {
        self.decisions.get(topic).map(|(decision, _)| decision)
    }

    pub fn decisions(&self) -> impl Iterator<Item = (&String, &Decision)> {
        self.decisions
            .iter()
            .map(|(topic, (decision, _))| (topic, decision))
    }

    /// A record that cannot be read might be a decision, so nothing that follows it can be trusted.
    pub fn error(&self) -> Option<String> {
        let (key, cause) = self.unreadable.first_key_value()?;
        Some(format!("its record {} cannot be read: {cause}", quote(key)))
    }

    /// `None` if a part is missing.
    pub fn routing_text(&self, wanted_topic: &str, routing: &RoutingRef) -> Option<String> {
        let mut parts = BTreeMap::new();
        for owner in self.records.values() {
            if let Owner::RoutingPart {
                topic,
                version,
                writer,
                part,
                text,
            } = owner
                && topic == wanted_topic
                && *version == routing.version
                && *writer == routing.writer
            {
                parts.insert(*part, text.as_str());
            }
        }
        (0..routing.parts).map(|part| parts.remove(&part)).collect()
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

    /// A lease counts from when its heartbeat was sent, which is before anyone read it.
    pub fn expired(&self, now: Instant) -> Vec<Record> {
        let mut records = Vec::new();
        for (replica, member) in &self.members {
            let lease = Duration::from_millis(member.heartbeat.lease_ms);
            if now.saturating_duration_since(member.read_at) > lease.mul_f64(1.0 + LEASE_MARGIN) {
                records.push(Record::Gone {
                    replica: replica.clone(),
                    heartbeat: member.heartbeat.number,
                });
            }
        }
        records
    }

    /// The keys of records that no reader will ever need again.
    pub fn garbage(&self, now: Instant) -> Vec<String> {
        let is_garbage = |owner: &Owner| match owner {
            Owner::Replica { replica, read_at } => {
                !self.members.contains_key(replica) && now > *read_at + FORGET_REPLICA_AFTER
            }
            Owner::Decision {
                topic,
                version,
                writer,
            } => self
                .decisions
                .get(topic)
                .is_some_and(|(current, winner)| (current.version, winner) != (*version, writer)),
            // A routing is stored before its decision, which can still win while its version is ahead.
            Owner::RoutingPart {
                topic,
                version,
                writer,
                ..
            } => self.decision(topic).is_some_and(|current| {
                *version <= current.version
                    && !current
                        .routings()
                        .chain(&current.earlier)
                        .any(|used| used.version == *version && used.writer == *writer)
            }),
        };
        self.records
            .iter()
            .filter(|(_, owner)| is_garbage(owner))
            .map(|(key, _)| key.clone())
            .collect()
    }
}
