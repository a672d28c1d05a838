//! The thread that owns this replica's share of one topic's partitions.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Promises, Shared,
    replay::Replay,
    sequencer::{Clock, Sequencer},
    window::Window,
};
use crate::kafka::{Assignment, ClientSettings, Group, Reader, Transactions};

/// How often the group, the timers and the deadlines are looked at while nothing arrives.
const TICK: Duration = Duration::from_millis(25);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(200);
/// Notes are written again this often, so that an idle partition's does not go stale.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(30);

pub struct Shard {
    pub sequencer: Sequencer,
    /// `None` until it is known where the window begins.
    pub window: Option<Window>,
    /// Set while the log may hold records that the window lacks.
    pub behind_since: Option<Instant>,
}

pub struct Owner {
    pub shared: Arc<Shared>,
    pub promises: Promises,
    pub shards: BTreeMap<u32, Shard>,
    pub assignment: Option<Assignment>,
    pub transactions: Option<Transactions>,
    pub reader: Arc<Reader>,
    pub replay: Option<Replay>,
    pub announced: Option<Instant>,
    /// A window is void once its topic has been deleted and made again.
    topic_id: Option<String>,
    pub connection: Arc<ClientSettings>,
    group: Group,
}

pub fn spawn(shared: Arc<Shared>, promises: Promises) {
    let run = move || {
        while shared.inbox.lock().is_some() {
            let served = Owner::join(&shared, &promises).and_then(Owner::serve);
            shared.inbox.lock().iter_mut().for_each(Vec::clear);
            served.unwrap_or_else(|error| shared.complain(&error));
        }
        shared.has_left.send_replace(true);
    };
    std::thread::Builder::new()
        .name("owner".into())
        .spawn(run)
        .expect("a thread can be started");
}

pub fn clock() -> Clock {
    Clock {
        now: Instant::now(),
        epoch_seconds: jiff::Timestamp::now().as_second() as u32,
    }
}

impl Shared {
    fn open_reader(&self, connection: &ClientSettings) -> anyhow::Result<Arc<Reader>> {
        let reader = Arc::new(Reader::new(connection, &self.topic.name, &self.group())?);
        self.directory.reader.store(Some(reader.clone()));
        Ok(reader)
    }

    fn complain(&self, error: &anyhow::Error) {
        let error = format!("{error:#}");
        if self.condition.lock().0.replace(error.clone()).as_ref() != Some(&error) {
            tracing::warn!(
                topic = self.topic.name,
                error,
                "the owner of partitions starts over"
            );
        }
        std::thread::sleep(PAUSE_AFTER_ERROR);
    }
}

impl Owner {
    fn join(shared: &Arc<Shared>, promises: &Promises) -> anyhow::Result<Self> {
        let (connection, topic) = (shared.observer.connection.load_full(), &shared.topic.name);
        let reader = shared.open_reader(&connection)?;
        let group = Group::join(&connection, &shared.group(), topic, &shared.peers.identity)?;
        let (shards, assignment, transactions, replay, announced, topic_id) = Default::default();
        Ok(Self {
            shared: shared.clone(),
            promises: promises.clone(),
            shards,
            assignment,
            transactions,
            reader,
            replay,
            announced,
            topic_id,
            connection,
            group,
        })
    }

    /// Returns when told to leave, or when the settings for Kafka change.
    fn serve(mut self) -> anyhow::Result<()> {
        while Arc::ptr_eq(&self.connection, &self.shared.observer.connection.load())
            && self.receive()
        {
            if let Some(assignment) = self.group.poll()? {
                self.reassign(assignment);
            }
            if let Err(error) = self.work() {
                // Whatever was in doubt is settled by a new producer, and then read back from the log.
                self.transactions = None;
                self.fall_behind();
                // The old reader may still believe in a dead leader or coordinator, and closing it can wait for them.
                let stale =
                    std::mem::replace(&mut self.reader, self.shared.open_reader(&self.connection)?);
                std::thread::spawn(|| drop(stale));
                self.shared.observer.poke(true);
                self.shared.complain(&error);
            }
            self.report();
        }
        Ok(())
    }

    /// Takes in new jobs, waiting for some if there is nothing else to do. Says whether to go on.
    fn receive(&mut self) -> bool {
        let view = self.shared.topic.view.load_full();
        let can_write = |(&partition, shard): (&u32, &Shard)| {
            shard.behind_since.is_none()
                && shard.sequencer.has_ready()
                && view.is_writable(partition)
        };
        let mut inbox = self.shared.inbox.lock();
        if inbox.as_ref().is_some_and(Vec::is_empty)
            && self.replay.is_none()
            && !self.shards.iter().any(can_write)
        {
            self.shared.arrived.wait_for(&mut inbox, TICK);
        }
        let (Some(jobs), now) = (inbox.as_mut().map(std::mem::take), Instant::now()) else {
            return false;
        };
        drop(inbox);
        for job in jobs {
            if let Some(shard) = self
                .shards
                .get_mut(&job.partition)
                .filter(|_| self.assignment.is_some())
            {
                shard.sequencer.push(job, now);
            }
        }
        self.shards
            .values_mut()
            .for_each(|shard| shard.sequencer.expire(now));
        true
    }

    /// Windows and waiting jobs outlive a rebalance, for the partitions that come back.
    fn reassign(&mut self, assignment: Option<Assignment>) {
        let mut partitions = assignment
            .as_ref()
            .map_or(Vec::new(), |given| given.partitions.clone());
        partitions.sort_unstable();
        if assignment.is_some() {
            tracing::info!(
                topic = self.shared.topic.name,
                ?partitions,
                "owns partitions"
            );
            self.shards
                .retain(|partition, _| partitions.contains(partition));
            for &partition in &partitions {
                let new = || Shard {
                    sequencer: Sequencer::new(self.promises.order.clone()),
                    window: None,
                    behind_since: None,
                };
                self.shards
                    .entry(partition)
                    .or_insert_with(new)
                    .behind_since = Some(Instant::now());
            }
        }
        self.shared.assigned.store(Arc::new(partitions));
        self.assignment = assignment;
        self.fall_behind();
    }

    fn fall_behind(&mut self) {
        (self.replay, self.announced) = (None, None);
        self.shards
            .values_mut()
            .for_each(|shard| shard.behind_since = shard.behind_since.or(Some(Instant::now())));
    }

    fn work(&mut self) -> anyhow::Result<()> {
        let view = self.shared.topic.view.load_full();
        let Some(facts) = view
            .facts
            .as_ref()
            .ok()
            .filter(|facts| facts.source == self.connection.identity)
        else {
            self.replay = None;
            return Ok(());
        };
        if self
            .topic_id
            .replace(facts.id.clone())
            .is_some_and(|known| known != facts.id)
        {
            self.shards
                .values_mut()
                .for_each(|shard| shard.window = None);
            anyhow::bail!("the topic was deleted and made again");
        }
        // Made ahead of any assignment, since that takes a while and a takeover should not.
        if self
            .transactions
            .as_ref()
            .is_none_or(Transactions::needs_successor)
        {
            let (topic, group) = (&self.shared.topic.name, self.shared.group());
            let id = format!("{group}.{}", self.shared.peers.identity);
            self.transactions = Some(Transactions::open(
                &self.connection,
                topic,
                facts,
                &group,
                &id,
            )?);
        }
        if self.assignment.is_some() {
            self.catch_up()?;
            self.round(
                self.announced
                    .is_none_or(|announced| announced.elapsed() >= ANNOUNCE_EVERY),
            )?;
        }
        Ok(())
    }

    fn report(&mut self) {
        let (meters, view) = (&self.shared.meters, self.shared.topic.view.load());
        for (&partition, shard) in &mut self.shards {
            let tally = std::mem::take(&mut shard.sequencer.tally);
            meters.duplicates.inc_by(tally.duplicates);
            meters.late.inc_by(tally.late);
            view.lanes
                .get(partition as usize)
                .into_iter()
                .for_each(|lane| *lane.oldest.lock() = shard.sequencer.oldest());
        }
        meters.held.set(
            self.shards
                .values()
                .map(|shard| shard.sequencer.held())
                .sum::<usize>() as f64,
        );
        meters.owned.set(
            self.shards
                .values()
                .filter(|shard| shard.behind_since.is_none())
                .count() as f64,
        );
        meters.window_bytes.set(self.window_bytes() as f64);
        // A partition that has gone to another replica no longer waits here.
        view.lanes
            .iter()
            .filter(|lane| !self.shards.contains_key(&lane.partition))
            .for_each(|lane| *lane.oldest.lock() = None);
    }

    pub fn window_bytes(&self) -> usize {
        self.shards
            .values()
            .filter_map(|shard| shard.window.as_ref())
            .map(Window::bytes)
            .sum()
    }
}

impl Drop for Owner {
    /// Jobs go back before the group is left, which can take a while if Kafka is down.
    fn drop(&mut self) {
        self.shared.assigned.store(Arc::default());
        self.shards.clear();
    }
}
