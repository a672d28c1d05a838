//! The load and the errors that each replica reports through the fleet topic, so that any can show the whole fleet's.
//!
//! Whoever reads that topic need not be allowed to read the topics that it speaks of, so no key is written in clear.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};

use super::{Fleet, core::Record};
use crate::{
    crypto::HmacKey,
    model::ErrorCode,
    replicas::peers::seal::{Direction, Exchange, random_ticket},
    system,
    topics::{RecentError, ServedTopic, skew::Summary},
};

/// Of the topics that patterns serve, only the busiest are reported, or the reports would outweigh their events.
const MAX_REPORTED_PATTERN_TOPICS: usize = 50;
const REPORT_LOAD_EVERY: Duration = Duration::from_secs(5);
const SEALED: &str = "sealed:";

/// Encrypts one topic's keys under `peers.secret`. Without that, a key is replaced by a hash, which only a replica
/// that has met the key itself can tell. The topic's id salts it, against readers who may not even describe the topic.
struct KeyCover<'a> {
    secret: Option<&'a HmacKey>,
    topic: &'a str,
    salt: HmacKey,
}

impl<'a> KeyCover<'a> {
    fn new(secret: Option<&'a HmacKey>, served: &'a ServedTopic) -> Self {
        let id = served.topic().state().id().map_or(0, |id| id.0);
        Self {
            secret,
            topic: served.topic().name(),
            salt: HmacKey::sha256(&id.to_be_bytes()),
        }
    }

    fn hash(&self, key: &str) -> String {
        format!(
            "hash:{}",
            const_hex::encode(&self.salt.sign(&[key.as_bytes()])[..8])
        )
    }

    fn cover(&self, key: &str) -> String {
        self.secret
            .map_or_else(|| self.hash(key), |secret| seal(secret, self.topic, key))
    }

    fn open(&self, covered: &str) -> Option<String> {
        open(self.secret?, self.topic, covered)
    }
}

fn seal(secret: &HmacKey, topic: &str, text: &str) -> String {
    let ticket = random_ticket();
    let sealed = Exchange::new(secret, topic, &ticket).seal(Direction::Request, text.as_bytes());
    format!("{SEALED}{ticket}:{}", STANDARD.encode(sealed))
}

fn open(secret: &HmacKey, topic: &str, covered: &str) -> Option<String> {
    let (ticket, sealed) = covered.strip_prefix(SEALED)?.split_once(':')?;
    let sealed = STANDARD.decode(sealed).ok()?;
    String::from_utf8(Exchange::new(secret, topic, ticket).open(Direction::Request, &sealed)?).ok()
}

impl Fleet {
    pub(super) async fn keep_reporting(self: Arc<Self>) {
        let mut reported = Vec::new();
        loop {
            tokio::time::sleep(REPORT_LOAD_EVERY).await;
            if !self.has_lease() {
                continue;
            }
            let mut records = self.own_loads();
            let errors = self.registry.errors.list();
            records.extend((errors != reported).then(|| self.cover_errors(errors.clone())));
            if self.topic.write(records.iter().map(Record::pair)).await {
                reported = errors;
            }
        }
    }

    /// A message can hold a key or a value, so without `peers.secret` it is left out.
    fn cover_errors(&self, mut errors: Vec<RecentError>) -> Record {
        let state = self.state.lock();
        for error in &mut errors {
            error.message = state
                .secret
                .as_ref()
                .map(|secret| seal(secret, &error.topic, &error.message))
                .unwrap_or_default();
        }
        Record::Errors {
            replica: state.replica.id.clone(),
            errors,
        }
    }

    /// Each with the name of its replica.
    pub fn other_replicas_errors(&self) -> Vec<(String, RecentError)> {
        let state = self.state.lock();
        let mut errors = Vec::new();
        for (_, member) in state
            .replica
            .log
            .members
            .iter()
            .filter(|(id, _)| **id != state.replica.id)
        {
            for error in member.errors.iter().filter(|error| error.is_recent()) {
                let opened = state
                    .secret
                    .as_ref()
                    .and_then(|secret| open(secret, &error.topic, &error.message));
                let meaning = ErrorCode::named(&error.code).map_or("", |code| code.meaning());
                errors.push((
                    member.heartbeat.name.clone(),
                    RecentError {
                        message: opened.unwrap_or(meaning.into()),
                        ..error.clone()
                    },
                ));
            }
        }
        errors
    }

    fn own_loads(&self) -> Vec<Record> {
        let state = self.state.lock();
        let replica = state.replica.id.clone();
        let secret = state.secret.clone();
        let served = state
            .running
            .values()
            .filter_map(|running| running.gate.served());
        let (mut of_patterns, listed): (Vec<_>, Vec<_>) =
            served.partition(|served| served.entry.is_pattern());
        drop(state);
        let second = self.registry.second();
        of_patterns
            .sort_by_cached_key(|served| Reverse(served.topic().skew().busiest_load(second)));
        of_patterns.truncate(MAX_REPORTED_PATTERN_TOPICS);
        let mut records = Vec::new();
        for served in listed.into_iter().chain(of_patterns) {
            let mut summary = served.load_summary(second);
            let cover = KeyCover::new(secret.as_ref(), &served);
            summary.rename_keys(|key| Some(cover.cover(key)));
            if !summary.is_empty() {
                let topic = served.topic().name().to_owned();
                records.push(Record::Load {
                    replica: replica.clone(),
                    topic,
                    summary,
                });
            }
        }
        records
    }

    fn in_force(&self, topic: &str) -> Option<String> {
        let state = self.state.lock();
        state
            .replica
            .log
            .decision(state.name_in_fleet(topic))
            .map(|decision| decision.routing.fingerprint.clone())
    }

    pub fn other_replicas_loads(&self, served: &ServedTopic) -> Vec<Summary> {
        let state = self.state.lock();
        let replica = &state.replica;
        let mut loads = replica
            .log
            .loads(served.topic().name(), &replica.id, system::now());
        let secret = state.secret.clone();
        drop(state);
        // One that was counted before a move would show the skew that the move has cured.
        let in_force = self.in_force(served.topic().name());
        loads.retain(|load| load.routing.is_none() || load.routing == in_force);
        if loads.is_empty() {
            return loads;
        }
        let cover = KeyCover::new(secret.as_ref(), served);
        let own = served.load_summary(self.registry.second());
        let known: HashMap<_, _> = own
            .key_names()
            .map(|key| (cover.hash(key), key.to_owned()))
            .collect();
        for load in &mut loads {
            load.rename_keys(|covered| known.get(covered).cloned().or_else(|| cover.open(covered)));
        }
        loads
    }
}
