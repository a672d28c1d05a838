//! Model consumer groups. Neither is listed in any file, and both have the default `auto.offset.reset=latest`.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{
    scenario::{TOPIC, Trouble},
    world::{World, millis, one_in},
};
use crate::system;

pub const GROUPS: [&str; 2] = ["billing", "search"];
/// The longest that a consumer leaves a partition alone.
pub const LONGEST_LAG: Duration = Duration::from_secs(12);
const POLL: Duration = Duration::from_millis(150);
const COMMIT_EVERY: Duration = Duration::from_millis(750);

/// A partition that the group has been given.
struct Reading {
    /// When the application takes it up, at a later poll. Whatever is there by then is skipped.
    begins_at: Instant,
    position: Option<i64>,
    /// What it would commit. It has nothing until it has met something in the partition.
    processed: Option<i64>,
    busy_until: Instant,
}

struct Consumer {
    world: Rc<World>,
    group: usize,
    topic_id: u64,
    partitions: Vec<Reading>,
    refreshes_at: Instant,
    commits_at: Instant,
}

pub fn start(world: &Rc<World>) {
    for group in 0..GROUPS.len() {
        let mut consumer = Consumer {
            world: world.clone(),
            group,
            topic_id: 0,
            partitions: Vec::new(),
            refreshes_at: system::now(),
            commits_at: system::now(),
        };
        consumer.poll();
        world.spawn(async move {
            loop {
                sleep(POLL).await;
                consumer.poll();
            }
        });
    }
}

impl Consumer {
    fn poll(&mut self) {
        self.follow_topic();
        for index in 0..self.partitions.len() {
            self.read(index as u32);
        }
        if system::now() >= self.commits_at {
            self.commits_at = system::now() + COMMIT_EVERY;
            self.commit();
        }
    }

    /// A topic that is new is read from its start, as if its operator had set the group's offsets.
    fn follow_topic(&mut self) {
        let now = system::now();
        let mut cluster = self.world.cluster.borrow_mut();
        let Some(topic) = cluster.topics.get(TOPIC) else {
            return self.partitions.clear();
        };
        let count = topic.partitions.len();
        let reading = |begins_at, position| Reading {
            begins_at,
            position,
            processed: position,
            busy_until: now,
        };
        if std::mem::replace(&mut self.topic_id, topic.id) != topic.id {
            self.partitions = (0..count).map(|_| reading(now, Some(0))).collect();
            self.commits_at = now;
        } else if now >= self.refreshes_at {
            self.refreshes_at = now + millis(500..3000);
            self.partitions
                .resize_with(count, || reading(now + millis(0..5000), None));
        }
        let group = cluster.groups.entry(GROUPS[self.group].into()).or_default();
        group.assigned = Some(self.partitions.len() as u32);
    }

    fn read(&mut self, index: u32) {
        let now = system::now();
        let mut cluster = self.world.cluster.borrow_mut();
        let is_stuck = self.group == 0 && cluster.stuck_partition == Some(index);
        let reading = &mut self.partitions[index as usize];
        let Some(partition) = cluster.partition(TOPIC, index) else {
            return;
        };
        if is_stuck || now < reading.begins_at.max(reading.busy_until) {
            return;
        }
        let position = reading.position.get_or_insert(partition.end());
        let unread = &partition.state.log[*position as usize..];
        for (offset, record) in (*position..).zip(unread) {
            self.world
                .history
                .borrow_mut()
                .on_processed(self.group, index, offset);
            // The second group commits past a marker only while it has no offset yet.
            if record.is_some() || self.group == 0 || reading.processed.is_none() {
                reading.processed = Some(offset + 1);
            }
        }
        *position = partition.end();
        let scenario = &self.world.scenario;
        let keeps_up = (scenario.trouble == Trouble::None && !scenario.has_overflow)
            || self.world.callers_stop.get();
        if !keeps_up && one_in(40) {
            let longest = if scenario.has_overflow && one_in(6) {
                LONGEST_LAG.as_millis() as u64
            } else {
                3000
            };
            reading.busy_until = now + millis(300..longest);
        }
    }

    fn commit(&self) {
        let mut cluster = self.world.cluster.borrow_mut();
        let group = cluster.groups.entry(GROUPS[self.group].into()).or_default();
        for (index, reading) in (0..).zip(&self.partitions) {
            if let Some(offset) = reading.processed {
                group
                    .offsets
                    .insert((TOPIC.into(), index), (offset, Default::default()));
            }
        }
    }
}
