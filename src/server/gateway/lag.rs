//! Asks Kafka for the consumer groups' lag, for as long as a scraper or the status page wants it.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Gateway, Snapshot};
use crate::{
    kafka::TopicDescription,
    replicas::{
        fleet,
        moves::{
            GroupWatcher,
            core::{GroupLag, GroupQuestion},
        },
        owners,
    },
    system,
    topics::ServedTopic,
};

const LOOK_EVERY: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(3);
const WANTED_FOR: Duration = Duration::from_secs(300);
/// An older figure is not shown.
const LASTS: Duration = Duration::from_secs(120);
/// Finding a topic's groups asks about every group of the cluster.
const MAX_TOPICS: usize = 50;
const MAX_GROUPS: usize = 10;

pub type Lag = Result<Vec<GroupLag>, String>;

#[derive(Default)]
pub struct Lags {
    asked: Notify,
    asked_at: Mutex<Option<Instant>>,
    by_topic: Mutex<BTreeMap<String, (Instant, Lag)>>,
}

fn question(snapshot: &Snapshot, served: &ServedTopic) -> GroupQuestion {
    let moves = served.entry.settings.moves.clone().unwrap_or_default();
    let state = served.topic().state();
    let mut ignored = fleet::own_groups(&snapshot.loaded.config);
    ignored.push(owners::group_name(None, served.topic().name()));
    ignored.extend(moves.ignore.clone());
    GroupQuestion {
        named: moves.group_names().map(str::to_owned).collect(),
        ignored,
        partitions: (0..state.partition_count().unwrap_or(0)).collect(),
        cuts: None,
        tells_markers: state
            .description
            .as_ref()
            .is_ok_and(TopicDescription::may_read),
    }
}

async fn look(watcher: &mut GroupWatcher) -> Lag {
    let survey = tokio::time::timeout(TIMEOUT, watcher.look()).await;
    GroupLag::of(survey.map_err(|_| "Kafka does not answer")??)
}

impl Gateway {
    fn watcher(&self, served: &ServedTopic, question: GroupQuestion) -> GroupWatcher {
        GroupWatcher::new(
            self.registry.metadata.clone(),
            served.topic().cached().clone(),
            question,
        )
    }

    pub async fn lag_now(&self, snapshot: &Snapshot, served: &ServedTopic) -> Lag {
        look(&mut self.watcher(served, question(snapshot, served))).await
    }

    /// By topic, as of the last look, with only the groups that are furthest behind.
    pub fn recent_lags(&self) -> BTreeMap<String, Lag> {
        *self.lags.asked_at.lock() = Some(system::now());
        self.lags.asked.notify_one();
        let by_topic = self.lags.by_topic.lock();
        let recent = by_topic
            .iter()
            .filter(|(_, (at, _))| system::elapsed(*at) < LASTS);
        recent
            .map(|(name, (_, lag))| (name.clone(), lag.clone()))
            .collect()
    }

    pub(super) async fn watch_lags(self: Arc<Self>) {
        let mut watchers = BTreeMap::<String, (GroupQuestion, GroupWatcher)>::new();
        loop {
            if self
                .lags
                .asked_at
                .lock()
                .is_none_or(|at| system::elapsed(at) > WANTED_FOR)
            {
                watchers.clear();
                self.lags.asked.notified().await;
            }
            let started = system::now();
            let snapshot = self.snapshot();
            let mut topics = Vec::from_iter(
                snapshot
                    .topics
                    .values()
                    .filter(|served| !served.entry.settings.is_entrance()),
            );
            topics.sort_by_cached_key(|served| {
                Reverse((
                    !served.entry.is_pattern(),
                    served.topic().skew().busiest_load(self.second()),
                ))
            });
            topics.truncate(MAX_TOPICS);
            let mut earlier = std::mem::take(&mut watchers);
            for served in topics
                .into_iter()
                .filter(|served| served.topic().state().description.is_ok())
            {
                let name = served.topic().name().to_owned();
                let question = question(&snapshot, served);
                let known = earlier
                    .remove(&name)
                    .filter(|(asked, _)| *asked == question);
                let mut watcher = known.map_or_else(
                    || self.watcher(served, question.clone()),
                    |(_, watcher)| watcher,
                );
                let lag = look(&mut watcher)
                    .await
                    .map(|groups| groups.into_iter().take(MAX_GROUPS).collect::<Vec<_>>());
                // After a failure the groups are looked for anew, since a coordinator may have moved.
                watchers.extend(lag.is_ok().then(|| (name.clone(), (question, watcher))));
                self.lags.by_topic.lock().insert(name, (system::now(), lag));
            }
            self.lags
                .by_topic
                .lock()
                .retain(|name, (at, _)| *at >= started && snapshot.topics.contains_key(name));
            drop(snapshot);
            tokio::time::sleep(LOOK_EVERY.max(5 * system::elapsed(started)).min(LASTS / 2)).await;
        }
    }
}
