//! Carries out the steps of one topic's move. Every replica runs one while the topic is not settled.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::timeout;

use super::{
    Fleet,
    core::{Decision, Move, Record, RoutingRef, Stage, Step},
    followed_topic::FileTopic,
    groups::{self, Groups, Unread},
};
use crate::write::pipeline::Pipeline;

/// A frozen broker must not keep a hold from being released in time.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(1);
const ASK_GROUPS_EVERY: Duration = Duration::from_millis(200);
const LOOK_AT_LOG_EVERY: Duration = Duration::from_millis(15);
/// A proposal that has not been read back in this time is made again.
const PROPOSE_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// What this replica last found, for the status routes.
#[derive(Default)]
pub struct Progress {
    /// What the move waits for.
    pub reason: Option<String>,
    /// What the groups had left at the last look during a hold.
    pub unread: Option<Vec<Unread>>,
}

/// All that one step needs, taken from the log at one moment.
struct Situation {
    step: Step,
    file: Arc<FileTopic>,
    decision: Option<Decision>,
    /// The routing in force, and the one that a move leads to.
    from: Option<Arc<Pipeline>>,
    to: Option<Arc<Pipeline>>,
}

struct Mover {
    fleet: Arc<Fleet>,
    topic: String,
    groups: Groups,
}

/// Ends once the topic has settled.
pub async fn run(fleet: Arc<Fleet>, topic: String) {
    let Some(first) = situation(&fleet, &topic) else {
        return;
    };
    let groups = Groups::new(
        fleet.registry.metadata.clone(),
        first.file.served.topic().cached().clone(),
    );
    let mut mover = Mover {
        fleet,
        topic,
        groups,
    };
    while let Some(situation) = situation(&mover.fleet, &mover.topic) {
        let asks_groups = matches!(
            situation.step,
            Step::HoldIfReady { .. } | Step::SwitchIfRead { .. } | Step::Begin
        );
        let pause = if asks_groups {
            ASK_GROUPS_EVERY
        } else {
            LOOK_AT_LOG_EVERY
        };
        let version = situation.decision.as_ref().map(|decision| decision.version);
        match mover.take_step(situation).await {
            Ok(records) if mover.fleet.has_lease() => {
                mover.propose(records).await;
                mover.wait_for_decision_after(version).await;
            }
            Ok(_) => tokio::time::sleep(pause).await,
            Err(reason) => {
                mover.update(|progress| progress.reason = Some(reason));
                tokio::time::sleep(pause).await;
            }
        }
    }
    mover.update(|progress| *progress = Progress::default());
}

fn situation(fleet: &Fleet, topic: &str) -> Option<Situation> {
    let state = fleet.state.lock();
    let followed = state.topics.get(topic)?;
    let step = followed.step(topic, &state.log);
    if step == Step::Settled || state.lasting_error().is_some() {
        return None;
    }
    let decision = state.log.decision(topic);
    Some(Situation {
        step,
        file: followed.file.clone()?,
        from: decision.and_then(|decision| followed.pipeline(&decision.routing)),
        to: decision.and_then(|decision| followed.pipeline(&decision.moving.as_ref()?.to)),
        decision: decision.cloned(),
    })
}

async fn in_time<T>(question: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    timeout(QUESTION_TIMEOUT, question)
        .await
        .unwrap_or_else(|_| Err("Kafka does not answer".into()))
}

impl Mover {
    fn update<T: Default>(&self, change: impl FnOnce(&mut Progress) -> T) -> T {
        let mut state = self.fleet.state.lock();
        state
            .topics
            .get_mut(&self.topic)
            .map(|followed| change(&mut followed.progress))
            .unwrap_or_default()
    }

    /// The records to write, of which the last is a decision, or else what the move waits for.
    async fn take_step(&mut self, situation: Situation) -> Result<Vec<Record>, String> {
        let Situation {
            step,
            file,
            decision,
            from,
            to,
        } = situation;
        let next_version = decision.as_ref().map_or(1, |decision| decision.version + 1);
        let actual = file.served.topic().state().partition_count().unwrap_or(0);
        let moving = decision
            .as_ref()
            .and_then(|decision| decision.moving.as_ref());
        let mut records = Vec::new();
        let next = match (step, &decision, moving, from, to) {
            (Step::Wait(reason), ..) => return Err(reason),
            (Step::Propose(next), ..) => *next,
            (Step::Adopt, previous, ..) => Decision::adopt(
                self.store(&file, next_version, &mut records),
                previous.as_ref(),
            ),
            (Step::Begin, Some(decision), _, Some(from), _) => {
                check_topic(&file, &file.served.pipeline)?;
                let to = self.store(&file, next_version, &mut records);
                decision.begin(to, from.router.reach(actual).into_iter().collect())
            }
            (Step::HoldIfReady { groups, is_due }, Some(decision), _, _, Some(to)) => {
                check_topic(&file, &to)?;
                in_time(self.groups.check_known(&groups, &to.router.reach(actual))).await?;
                if !is_due {
                    let reason = self.update(|progress| progress.reason.clone());
                    return Err(reason.unwrap_or_else(|| "the last hold ran out".into()));
                }
                self.update(|progress| progress.unread = None);
                decision.enter(Stage::Holding)
            }
            (Step::Cut, Some(decision), Some(moving), ..) => {
                let cuts = in_time(self.groups.end_offsets(moving.pending.iter().copied())).await?;
                decision.enter(Stage::Cut(cuts))
            }
            (Step::SwitchIfRead { groups }, Some(decision), Some(moving), ..) => {
                decision.switch(&self.read_to_cut(&groups, moving).await?)
            }
            (Step::Release, Some(decision), ..) => {
                let total = |unread: &Vec<Unread>| unread.iter().map(|unread| unread.records).sum();
                decision.release(self.update(|progress| progress.unread.as_ref().map(total)))
            }
            _ => return Err("this replica cannot use the fleet's routing".into()),
        };
        records.push(Record::Decision {
            topic: self.topic.clone(),
            writer: self.fleet.id.clone(),
            decision: Box::new(next),
        });
        Ok(records)
    }

    fn store(&self, file: &FileTopic, version: u64, records: &mut Vec<Record>) -> RoutingRef {
        let pipeline = &file.served.pipeline;
        // The file can change between two proposals for one version, and their parts must not mix.
        let writer = format!("{}-{:08x}", self.fleet.id, fastrand::u32(..));
        for (part, text) in (0..).zip(&file.routing_parts) {
            records.push(Record::RoutingPart {
                topic: self.topic.clone(),
                version,
                writer: writer.clone(),
                part,
                text: text.clone(),
            });
        }
        RoutingRef {
            fingerprint: pipeline.fingerprint.clone(),
            key_fingerprint: pipeline.key_fingerprint.clone(),
            version,
            writer,
            parts: file.routing_parts.len() as u32,
        }
    }

    /// The pending partitions that every group has read to their cut, if there are any.
    async fn read_to_cut(
        &mut self,
        groups: &BTreeSet<String>,
        moving: &Move,
    ) -> Result<Vec<u32>, String> {
        let mut cuts: BTreeMap<_, _> = moving.cuts().cloned().unwrap_or_default();
        cuts.retain(|partition, _| moving.pending.contains(partition));
        let unread = in_time(self.groups.unread(groups, &cuts)).await?;
        let reason = groups::describe(&unread);
        cuts.retain(|partition, _| !unread.iter().any(|unread| unread.partition == *partition));
        self.update(|progress| progress.unread = Some(unread));
        match reason {
            Some(reason) if cuts.is_empty() => Err(reason),
            _ => Ok(cuts.into_keys().collect()),
        }
    }

    /// One at a time, so that a decision is never in the log without the routing that it names.
    async fn propose(&self, mut records: Vec<Record>) {
        // Two proposals of one replica for one version need two keys, or compaction would keep the later.
        if let Some(Record::Decision { writer, .. }) = records.last_mut() {
            *writer = format!("{writer}-{:08x}", fastrand::u32(..));
        }
        for record in records {
            if !self.fleet.write(&[record]).await {
                return;
            }
        }
    }

    async fn wait_for_decision_after(&self, version: Option<u64>) {
        let mut changes = self.fleet.gates_changed.subscribe();
        let current = || {
            self.fleet
                .state
                .lock()
                .log
                .decision(&self.topic)
                .map(|decision| decision.version)
        };
        let decided = async {
            while current() == version {
                changes.changed().await.ok();
            }
        };
        timeout(PROPOSE_AGAIN_AFTER, decided).await.ok();
    }
}

/// Whether the topic, as Kafka has it, allows a move to this routing.
fn check_topic(file: &FileTopic, to: &Pipeline) -> Result<(), String> {
    let state = file.served.topic().state();
    let actual = state
        .description
        .as_ref()
        .map_err(|error| error.detail.clone())?
        .partitions
        .len() as u32;
    let needed = to.router.needed_partitions();
    if actual < needed {
        return Err(format!(
            "the new routing needs {needed} partitions, and Kafka has {actual}; add the others"
        ));
    }
    let allows_compacted = file
        .settings()
        .moves
        .as_ref()
        .is_some_and(|moves| moves.allow_compacted);
    if state.limits.compacted && !allows_compacted {
        return Err("the topic is compacted, so a moved key would leave its old value behind; `moves.allow_compacted: true` accepts that".into());
    }
    Ok(())
}
