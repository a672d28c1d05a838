//! One replica's part in the fleet: its heartbeats, the end of others' leases, and a step for each of its topics.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Action, Answer, FleetLog, FollowedTopic, Observed, Purpose, Record, TopicAction,
    followed_topic::Context,
    leases::{Claim, Leases},
    record::{Heartbeat, Wanted},
};
use crate::{
    config::ConfigErrors,
    producer::core::Now,
    replicas::{moves::core::Decision, owners},
    topics::TopicEntry,
};

const HEARTBEATS_PER_LEASE: u32 = 10;
/// How long a record that was not read back is left before it is written again.
const WRITE_AGAIN_AFTER: Duration = Duration::from_millis(500);
const WRITE_TABLE_AGAIN_AFTER: Duration = Duration::from_secs(5);
const COLLECT_GARBAGE_EVERY: Duration = Duration::from_secs(5);
/// A heartbeat must fit one record.
const MAX_LISTED_TOPICS: usize = 2500;

/// What a replica needs of its file, besides the topics that run.
#[derive(Default)]
pub struct File {
    /// In the order in which they are tried.
    patterns: Vec<Pattern>,
    /// Whether the file leaves the fleet to its defaults, as other deployments on the cluster may.
    pub is_fleet_implied: bool,
    /// Has read the lookup tables.
    pub tables: ConfigErrors,
    /// Patterns of the consumer groups that no move waits for.
    pub own_groups: Vec<String>,
    /// How long after it was placed a forwarded event can still be taken.
    pub forward_lasts: Duration,
}

struct Pattern {
    entry: Arc<TopicEntry>,
    wanted: Wanted,
    claim: Claim,
}

impl File {
    /// Patterns of the groups that a move of this topic does not wait for.
    pub fn ignored_groups(&self, topic: &str, entry: &TopicEntry) -> Vec<String> {
        let mut ignored = self.own_groups.clone();
        ignored.push(owners::group_name(None, topic));
        ignored.extend(
            entry
                .settings
                .moves
                .iter()
                .flat_map(|moves| moves.ignore.clone()),
        );
        ignored
    }

    pub(super) fn pattern(&self, name: &str) -> Option<&Wanted> {
        self.find(name).map(|pattern| &pattern.wanted)
    }

    fn find(&self, name: &str) -> Option<&Pattern> {
        self.patterns
            .iter()
            .find(|pattern| pattern.entry.name == name)
    }
}

#[derive(PartialEq)]
enum Phase {
    Running,
    /// The fleet topic has been made again, and is written at this time unless it has been by then.
    Restoring(Option<Instant>),
    Left,
}

pub struct Replica {
    /// New for each process, so that a restarted replica never answers for what its former self placed.
    pub id: String,
    fleet_topic: String,
    pub log: FleetLog,
    pub topics: BTreeMap<String, FollowedTopic>,
    pub file: File,
    leases: Leases,
    phase: Phase,
    /// Why the fleet topic cannot be read or written just now.
    pub read_error: Option<String>,
    /// The last one that was sent.
    heartbeat: Heartbeat,
    /// `None` while one is being written.
    heartbeat_due_at: Option<Instant>,
    /// For each entry that this replica has paused, the log's position when it did.
    paused_since: BTreeMap<String, u64>,
    /// When each kind of upkeep may next be written, by its key.
    written: BTreeMap<String, Instant>,
    collected_at: Instant,
}

impl Replica {
    pub fn new(id: String, name: String, fleet_topic: &str, lease: Duration, now: Instant) -> Self {
        Self {
            id,
            fleet_topic: fleet_topic.to_owned(),
            log: FleetLog::default(),
            topics: BTreeMap::new(),
            file: File::default(),
            leases: Leases::new(lease),
            phase: Phase::Running,
            read_error: None,
            heartbeat: Heartbeat {
                name,
                version: env!("CARGO_PKG_VERSION").into(),
                lease_ms: lease.as_millis() as u64,
                ..Heartbeat::default()
            },
            heartbeat_due_at: Some(now),
            paused_since: BTreeMap::new(),
            written: BTreeMap::new(),
            collected_at: now,
        }
    }

    pub fn has_caught_up(&self) -> bool {
        self.leases.has_caught_up()
    }

    pub fn has_lease(&self, now: Instant) -> bool {
        self.leases.unbroken_since(now).is_some()
    }

    pub fn error(&self) -> Option<String> {
        self.log
            .error()
            .or_else(|| self.read_error.clone())
            .map(|cause| self.explain(&cause))
    }

    pub fn explain(&self, cause: &str) -> String {
        format!(
            "the fleet topic `{}` cannot be used: {cause}",
            self.fleet_topic
        )
    }

    fn claim(&self, earlier: Option<Claim>, entry: &TopicEntry) -> Claim {
        Claim::new(
            earlier,
            entry.settings.moves.is_some(),
            self.heartbeat.number + 1,
        )
    }

    /// Takes a new file's patterns. Every topic counts as removed until it is set again.
    pub fn set_patterns(&mut self, entries: Vec<Arc<TopicEntry>>) {
        let pattern = |entry: Arc<TopicEntry>| Pattern {
            claim: self.claim(
                self.file.find(&entry.name).map(|earlier| earlier.claim),
                &entry,
            ),
            wanted: Wanted::of(&entry.name, &entry),
            entry,
        };
        let mut patterns: Vec<_> = entries.into_iter().map(pattern).collect();
        // Which pattern serves a topic may have changed, and with it the lease that the others wait for.
        if !patterns.iter().map(|new| &new.entry.name).eq(self
            .file
            .patterns
            .iter()
            .map(|old| &old.entry.name))
        {
            for pattern in &mut patterns {
                pattern.claim = self.claim(None, &pattern.entry);
            }
        }
        self.file.patterns = patterns;
        for topic in self.topics.values_mut() {
            topic.is_removed = true;
        }
    }

    pub fn set_topic(&mut self, name: &str, entry: Arc<TopicEntry>, is_same_producer: bool) {
        let of_pattern = self.file.find(&entry.name).map(|pattern| pattern.claim);
        let earlier = self.topics.get(name).map(|topic| topic.claim);
        let claim = self.claim(earlier.or(of_pattern), &entry);
        match self.topics.get_mut(name) {
            Some(topic) => topic.set_entry(entry, claim, is_same_producer),
            None => drop(
                self.topics
                    .insert(name.to_owned(), FollowedTopic::new(name, entry, claim)),
            ),
        }
    }

    pub fn remove_topic(&mut self, name: &str) {
        if let Some(topic) = self.topics.get_mut(name) {
            topic.is_removed = true;
        }
    }

    pub fn observe(&mut self, name: &str, observed: Observed) {
        if let Some(topic) = self.topics.get_mut(name) {
            topic.observed = Some(observed);
        }
    }

    pub fn on_answer(&mut self, name: &str, number: u64, answer: Answer, now: Instant) {
        if let Some(topic) = self.topics.get_mut(name) {
            topic.on_answer(number, answer, now);
        }
    }

    /// To be called after each Fetch has been applied to the log.
    pub fn on_read(&mut self, now: Instant) {
        if let Some(own) = self.log.members.get(&self.id).filter(|own| !own.is_gone) {
            self.leases.on_read_back(own.heartbeat.number, now);
        }
    }

    /// `asked_at` is when Kafka was asked, if it has answered that nobody can write to the fleet topic.
    pub fn on_outage(&mut self, asked_at: Option<Instant>, now: Instant) {
        self.leases.on_outage(asked_at, now);
    }

    /// What is read from now on comes from a fleet topic that has been made again.
    pub fn on_new_log(&mut self, now: Instant) {
        self.leases.on_new_log();
        // A replica without a lease may have missed decisions, so it lets the others go first.
        let delay = if self.has_lease(now) {
            Duration::ZERO
        } else {
            6 * WRITE_AGAIN_AFTER
        };
        if self.phase != Phase::Left {
            self.phase = Phase::Restoring(Some(now + delay));
        }
    }

    pub fn on_written(&mut self, purpose: Purpose, is_written: bool, now: Instant) {
        match purpose {
            Purpose::Heartbeat if is_written => {
                self.heartbeat_due_at = Some(now + self.leases.length / HEARTBEATS_PER_LEASE)
            }
            Purpose::Heartbeat => self.heartbeat_due_at = Some(now + WRITE_AGAIN_AFTER / 10),
            Purpose::Restoration if self.phase == Phase::Restoring(None) => {
                self.phase = if is_written {
                    Phase::Running
                } else {
                    Phase::Restoring(Some(now + WRITE_AGAIN_AFTER))
                }
            }
            Purpose::Restoration | Purpose::Proposal | Purpose::Upkeep => {}
        }
    }

    /// The record that spares the others the wait for this replica's leases. It must have nothing undecided.
    pub fn leave(&mut self) -> Record {
        self.phase = Phase::Left;
        for topic in self.topics.values_mut() {
            topic.is_removed = true;
        }
        Record::Gone {
            replica: self.id.clone(),
            heartbeat: u64::MAX,
        }
    }

    /// Does all that can be done at this time. `can_write` says whether Kafka's topic is fit to be the fleet's.
    pub fn advance(&mut self, can_write: bool, now: Now) -> Vec<Action> {
        let mut actions = Vec::new();
        self.advance_topics(now, &mut actions);
        if !can_write {
            return actions;
        }
        match self.phase {
            Phase::Running => {
                self.send_heartbeat(now, &mut actions);
                self.keep_up(now.instant, &mut actions);
            }
            Phase::Restoring(Some(due_at)) if now.instant >= due_at => {
                self.phase = Phase::Restoring(None);
                actions.push(write(Purpose::Restoration, &self.log.restore(now.instant)));
            }
            Phase::Restoring(_) | Phase::Left => {}
        }
        actions
    }

    fn advance_topics(&mut self, now: Now, actions: &mut Vec<Action>) {
        let read_error = self.read_error.as_ref().map(|cause| self.explain(cause));
        let log_error = self.log.error().map(|cause| self.explain(&cause));
        let context = Context {
            log: &self.log,
            leases: &self.leases,
            file: &self.file,
            replica: &self.id,
            fleet_topic: &self.fleet_topic,
            read_error: read_error.as_deref(),
            log_error: log_error.as_deref(),
            may_propose: self.phase == Phase::Running
                && self.leases.unbroken_since(now.instant).is_some(),
            now,
        };
        self.topics.retain(|name, topic| {
            let mut proposal = topic.advance(&context);
            // All the topics of a pattern ask for the same table.
            proposal.retain(|record| match record {
                Record::TablePart { .. } if self.written.contains_key(&record.key()) => false,
                Record::TablePart { .. } => self
                    .written
                    .insert(record.key(), now.instant + WRITE_TABLE_AGAIN_AFTER)
                    .is_none(),
                _ => true,
            });
            if !proposal.is_empty() {
                actions.push(write(Purpose::Proposal, &proposal));
            }
            if !topic.reports.is_empty() {
                actions.push(write(Purpose::Upkeep, &std::mem::take(&mut topic.reports)));
            }
            // Only an observation from after the gate has closed shows that no request can come any more.
            let is_finished = topic.is_removed
                && topic.actions.is_empty()
                && topic
                    .observed
                    .as_ref()
                    .is_some_and(|observed| !observed.has_requests);
            topic
                .actions
                .extend(is_finished.then_some(TopicAction::Remove));
            for action in topic.actions.drain(..) {
                actions.push(Action::Topic {
                    name: name.clone(),
                    action,
                });
            }
            !is_finished
        });
    }

    /// One is written at once whenever it would say something new.
    fn send_heartbeat(&mut self, now: Now, actions: &mut Vec<Action>) {
        let Some(due_at) = self.heartbeat_due_at else {
            return;
        };
        let mut heartbeat = self.next_heartbeat(now);
        if heartbeat == self.heartbeat && now.instant < due_at && !self.has_unsent_claim() {
            return;
        }
        heartbeat.number += 1;
        self.leases.on_sent(heartbeat.number, now.instant);
        self.heartbeat = heartbeat.clone();
        self.heartbeat_due_at = None;
        let replica = self.id.clone();
        actions.push(write(
            Purpose::Heartbeat,
            &[Record::Heartbeat { replica, heartbeat }],
        ));
    }

    fn has_unsent_claim(&self) -> bool {
        let of_patterns = self.file.patterns.iter().map(|pattern| pattern.claim);
        let mut claims = self
            .topics
            .values()
            .map(|topic| topic.claim)
            .chain(of_patterns);
        claims.any(|claim| claim.awaits_heartbeat_after(self.heartbeat.number))
    }

    fn next_heartbeat(&self, now: Now) -> Heartbeat {
        let mut heartbeat = Heartbeat {
            wanted: self.listed_topics(),
            patterns: Some(
                self.file
                    .patterns
                    .iter()
                    .map(|pattern| self.wanted_by(pattern))
                    .collect(),
            ),
            confirmed: BTreeMap::new(),
            owns: BTreeMap::new(),
            waits: BTreeMap::new(),
            name: self.heartbeat.name.clone(),
            version: self.heartbeat.version.clone(),
            ..self.heartbeat
        };
        if self.log.error().is_some() {
            return heartbeat;
        }
        for (name, decision) in self.log.decisions() {
            match (&decision.moving, self.topics.get(name)) {
                (None, _) => {}
                (Some(decided), Some(topic)) => {
                    topic.confirm(decision, decided, now, &mut heartbeat)
                }
                // If it starts here later, it does so under this decision or a later one.
                (Some(_), None) => drop(heartbeat.confirmed.insert(name.clone(), decision.version)),
            }
        }
        heartbeat
    }

    /// A pattern speaks for those of its topics that are settled, except to version 0.1, which knows no patterns.
    fn listed_topics(&self) -> BTreeMap<String, Wanted> {
        let has_version_0_1 = self
            .log
            .members
            .values()
            .any(|member| member.heartbeat.patterns.is_none());
        let mut listed = BTreeMap::new();
        for (name, topic) in &self.topics {
            let is_settled = self.log.decision(name).is_none_or(|decision| {
                decision.is_at_rest() && topic.wanted.wish().is(&decision.routing)
            });
            let has_pattern = self.file.find(&topic.entry.name).is_some() && !topic.is_removed;
            if !has_pattern || !is_settled || (has_version_0_1 && listed.len() < MAX_LISTED_TOPICS)
            {
                listed.insert(name.clone(), topic.wanted.clone());
            }
        }
        listed
    }

    fn wanted_by(&self, pattern: &Pattern) -> (String, Wanted) {
        let name = &pattern.entry.name;
        let is_drained = |topic: &FollowedTopic| topic.entry.name != *name || topic.wanted.paused;
        let wanted = Wanted {
            paused: pattern.entry.settings.paused && self.topics.values().all(is_drained),
            ..pattern.wanted.clone()
        };
        (name.clone(), wanted)
    }

    /// Ends the leases of silent replicas, records pauses, and removes what nobody needs.
    fn keep_up(&mut self, now: Instant, actions: &mut Vec<Action>) {
        let Some(unbroken_since) = self.leases.unbroken_since(now) else {
            return;
        };
        let expiries = self.log.expiries(unbroken_since);
        let mut records: Vec<_> = expiries
            .filter(|(end, _)| now >= *end)
            .map(|(_, record)| record)
            .collect();
        records.extend(self.unrecorded_pauses());
        self.written.retain(|_, again_at| now < *again_at);
        records.retain(|record| !self.written.contains_key(&record.key()));
        self.written.extend(
            records
                .iter()
                .map(|record| (record.key(), now + WRITE_AGAIN_AFTER)),
        );
        let mut records: Vec<_> = records.iter().map(Record::pair).collect();
        if now >= self.collected_at + COLLECT_GARBAGE_EVERY {
            self.collected_at = now;
            records.extend(self.log.garbage(now).into_iter().map(|key| (key, None)));
        }
        if !records.is_empty() {
            actions.push(Action::Write {
                purpose: Purpose::Upkeep,
                records,
            });
        }
    }

    /// A pause is put on record, so that a change can still use it after a restart, or when an idle topic starts.
    fn unrecorded_pauses(&mut self) -> Vec<Record> {
        let patterns = self
            .heartbeat
            .patterns
            .iter()
            .flatten()
            .map(|(name, wanted)| (name, wanted));
        let is_entry = |name: &String| {
            self.topics
                .get(name)
                .is_some_and(|topic| !topic.entry.is_pattern())
        };
        let listed = self
            .heartbeat
            .wanted
            .iter()
            .filter(|(name, _)| is_entry(name));
        let mut paused_since = BTreeMap::new();
        let mut records = Vec::new();
        for (entry, _) in listed.chain(patterns).filter(|(_, wanted)| wanted.paused) {
            let since = self
                .paused_since
                .get(entry)
                .copied()
                .unwrap_or(self.log.position);
            paused_since.insert(entry.clone(), since);
            let is_decided_since = |(name, topic): (&String, &FollowedTopic)| {
                let is_at_rest = self.log.decision(name).is_some_and(Decision::is_at_rest);
                topic.entry_name() == entry && is_at_rest && !self.log.was_paused(entry, name)
            };
            let is_due = self.log.paused_at(entry) <= Some(since)
                || self.topics.iter().any(is_decided_since);
            if is_due && self.log.all_have_paused(entry) {
                records.push(Record::Paused {
                    entry: entry.clone(),
                });
            }
        }
        self.paused_since = paused_since;
        records
    }

    /// When only the passing of time gives [`Self::advance`] something to do.
    pub fn next_wake_up(&self, now: Instant) -> Instant {
        let mut times = vec![self.heartbeat_due_at, self.written.values().min().copied()];
        if let Phase::Restoring(due_at) = self.phase {
            times.push(due_at);
        }
        if let Some(unbroken_since) = self.leases.unbroken_since(now) {
            times.extend(self.log.expiries(unbroken_since).map(|(end, _)| Some(end)));
        }
        for (name, topic) in &self.topics {
            times.extend(topic.next_wake_up(self.log.decision(name), now).map(Some));
        }
        // An outage has to be seen again before the long lease ends.
        let latest = now + self.leases.length / HEARTBEATS_PER_LEASE;
        times
            .into_iter()
            .flatten()
            .filter(|&time| time > now)
            .fold(latest, Instant::min)
    }
}

fn write(purpose: Purpose, records: &[Record]) -> Action {
    Action::Write {
        purpose,
        records: records.iter().map(Record::pair).collect(),
    }
}
