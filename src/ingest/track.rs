//! A lane on its way to Kafka: where its wave is, and what follows from each verdict.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    LaneStats, Topic,
    lane::{Lane, Parcel},
};
use crate::{
    kafka::{Address, Producer, ProducerIdAndEpoch, Report, Sequence, Shipment, Verdict},
    model::ErrorCode,
};

/// After a failure, a lane waits for the topic's limits to be read again.
const FAILURE_PAUSE: Duration = Duration::from_millis(100);
/// A broker that takes this long is suspected of being lost.
const SUSPICIOUS: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
pub enum Place {
    /// Empty, pausing, or without a leader. Its events end `not_written` at worst, where a wave's end `unknown`.
    Parked,
    /// In its leader's queue.
    Waiting,
    Flying {
        number: u64,
        since: Instant,
        broker: Address,
    },
}

pub struct Track {
    pub place: Place,
    /// Whether the worker looks at it on each tick.
    pub is_watched: bool,
    pub last_used: Instant,
    lane: Lane,
    topic: Arc<Topic>,
    stats: Arc<LaneStats>,
    sequence: Sequence,
    /// When the outstanding wave is given up.
    abandon_at: Option<Instant>,
    not_before: Instant,
}

/// What a worker must know of a verdict or a tick.
#[derive(Default)]
pub struct Effects {
    pub answered: usize,
    pub restarts: u64,
    /// Whether the leaders, and whether the topics' settings, should be read again.
    pub doubts_leaders: bool,
    pub doubts_settings: bool,
}

impl Track {
    pub fn new(topic: Arc<Topic>, stats: Arc<LaneStats>, now: Instant) -> Self {
        let (lane, sequence, abandon_at, is_watched) = Default::default();
        Self {
            place: Place::Parked,
            is_watched,
            last_used: now,
            lane,
            topic,
            stats,
            sequence,
            abandon_at,
            not_before: now,
        }
    }

    pub fn push(&mut self, parcel: Parcel, now: Instant) {
        self.lane.push(parcel);
        self.last_used = now;
    }

    pub fn is_empty(&self) -> bool {
        self.lane.oldest().is_none()
    }

    pub fn is_retry(&self) -> bool {
        self.abandon_at.is_some()
    }

    /// The broker to queue for, if it is parked and can go on.
    pub fn destination(&self, source: u64, now: Instant) -> Option<Address> {
        let is_due = self.place == Place::Parked && now >= self.not_before && !self.is_empty();
        let is_wanted = self.abandon_at.is_none_or(|abandon_at| now < abandon_at);
        (is_due && is_wanted).then(|| {
            self.topic
                .view
                .load()
                .leader(self.stats.partition, source)
                .cloned()
        })?
    }

    /// Adds its wave, which is a new one unless one is undecided. Says whether the shipment had room.
    pub fn board(
        &mut self,
        id: usize,
        shipment: &mut Shipment,
        identity: ProducerIdAndEpoch,
        times: std::ops::Range<Instant>,
    ) -> bool {
        if !self.is_retry() {
            let limit = self.topic.view.load().limits.max_message_bytes;
            if !self.lane.start_wave(times.start, limit, shipment.room()) {
                return self.is_empty();
            }
            self.topic.waves.inc();
            self.abandon_at = Some(times.end);
        } else if !shipment.fits(self.lane.wave()) {
            return false;
        }
        let attempt = (self.sequence.attempt(identity), self.sequence.attempts());
        shipment.add(
            id,
            (&self.topic.name, self.stats.partition),
            attempt,
            self.lane.wave(),
        );
        true
    }

    pub fn land(
        &mut self,
        verdict: Verdict,
        producer: &mut Producer,
        now: Instant,
        effects: &mut Effects,
    ) {
        self.place = Place::Parked;
        if verdict == Verdict::Refused(ErrorCode::TopicUnavailable) {
            let error = self
                .topic
                .unavailable("the gateway's Kafka user lacks the Write right on it");
            self.topic.update(|view| view.facts = Err(error));
        }
        let events = self.lane.wave().len();
        match self.sequence.judge(verdict, events, &mut producer.identity) {
            Some(report) => self.end_wave(report, now, effects),
            None => {
                self.not_before = now + producer.pause_after(self.sequence.attempts());
                effects.doubts_leaders = true;
            }
        }
    }

    fn end_wave(&mut self, report: Report, now: Instant, effects: &mut Effects) {
        self.abandon_at = None;
        effects.answered += self.lane.end_wave(now, report);
        effects.restarts += u64::from(matches!(report, Report::Returned | Report::Unknown));
        if !matches!(report, Report::Written(_)) {
            (self.not_before, effects.doubts_settings) = (now + FAILURE_PAUSE, true);
        }
    }

    /// Does what only the passing of time asks for.
    pub fn tick(&mut self, producer: &mut Producer, now: Instant, effects: &mut Effects) {
        let is_overdue = self.abandon_at.is_some_and(|abandon_at| now >= abandon_at);
        if let Place::Flying { since, broker, .. } = &self.place
            && now >= *since + SUSPICIOUS
        {
            effects.doubts_leaders = true;
            // The flight is left to itself. Its copy has the same numbers as the next attempt, or an older epoch.
            let view = self.topic.view.load();
            if is_overdue
                || view
                    .leader(self.stats.partition, producer.source())
                    .is_some_and(|new| new != broker)
            {
                self.place = Place::Parked;
            }
        }
        if is_overdue && self.place == Place::Parked {
            self.sequence.restart(&mut producer.identity);
            self.end_wave(Report::Unknown, now, effects);
        }
        self.lane.expire(now);
        *self.stats.oldest.lock() = self.lane.oldest();
    }

    /// The attempt that is under way, if any, is the last.
    pub fn stop_retrying(&mut self, now: Instant) {
        self.abandon_at = self.abandon_at.map(|_| now);
    }

    pub fn topic(&self) -> Arc<Topic> {
        self.topic.clone()
    }

    /// Gives up the undecided wave, if any, and the numbers.
    pub fn start_afresh(&mut self, producer: &mut Producer, now: Instant, effects: &mut Effects) {
        self.sequence.restart(&mut producer.identity);
        if self.is_retry() {
            self.place = Place::Parked;
            self.end_wave(Report::Unknown, now, effects);
        }
    }

    /// A later track for this partition starts at 0 again, which needs an epoch that it has not seen.
    pub fn forget(mut self, producer: &mut Producer) {
        self.sequence.restart(&mut producer.identity);
    }
}
