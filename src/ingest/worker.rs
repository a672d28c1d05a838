//! A thread that drives a share of the lanes through rounds on its own producer.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use parking_lot::Mutex;
use prometheus::IntCounter;

use super::{
    LaneStats, Topic,
    inbox::{Crowd, Inbox},
    lane::{Lane, Parcel},
    observer::Observer,
    producers::{Producers, Spare},
};
use crate::{kafka::Report, refusal::Code};

/// The longest that a stalled wave holds up its round. Waiting for a round also gathers the next one.
const ROUND_TIMEOUT: Duration = Duration::from_millis(25);
/// How often new events are looked for while only stalled waves or held lanes remain.
const STALLED_TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// A wave this old makes the observer look for a lost leader.
const SUSPICIOUS: Duration = Duration::from_secs(1);
/// After a refusal, a lane waits for the topic's limits to be read again.
const REFUSAL_PAUSE: Duration = Duration::from_millis(100);
/// An unused lane is forgotten, so that it starts carefully again: the broker may have forgotten its producer.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// What all workers share.
pub struct Common {
    pub observer: Arc<Observer>,
    pub spare: Spare,
    pub abandon_after: Mutex<Duration>,
    pub replacements: IntCounter,
    pub stopping: AtomicBool,
}

struct Track {
    lane: Lane,
    topic: Arc<Topic>,
    stats: Arc<LaneStats>,
    /// When the outstanding wave left, and with which generation of producer.
    outstanding: Option<(Instant, u64)>,
    /// The generation of producer whose sequence numbers the broker is known to check.
    proven: u64,
    not_before: Instant,
    last_used: Instant,
}

pub struct Worker {
    common: Arc<Common>,
    inbox: Arc<Inbox>,
    producers: Producers,
    /// By the address of the lane's statistics, which is also its waves' id.
    tracks: HashMap<usize, Track>,
    /// The tracks that hold anything.
    busy: Vec<usize>,
    next_chores: Instant,
    crowd: Option<Crowd>,
}

impl Worker {
    pub fn new(common: Arc<Common>, inbox: Arc<Inbox>, producers: Producers) -> Self {
        Self {
            common,
            inbox,
            producers,
            tracks: HashMap::new(),
            busy: Vec::new(),
            next_chores: Instant::now(),
            crowd: None,
        }
    }

    pub fn run(mut self) {
        let (mut arrivals, mut progressed) = (Vec::new(), false);
        while !self.common.stopping.load(Relaxed) {
            let patience = if self.busy.is_empty() { IDLE_TICK } else { STALLED_TICK };
            let is_idle = self.producers.is_idle() && (self.busy.is_empty() || !progressed);
            self.inbox.take(&mut arrivals, if is_idle { patience } else { Duration::ZERO }, self.crowd.take());
            let now = Instant::now();
            arrivals.drain(..).for_each(|(topic, parcel)| self.enqueue(topic, parcel, now));
            progressed = self.round(now);
            if now >= self.next_chores {
                self.chores(now);
            }
        }
        self.producers.discard();
    }

    fn enqueue(&mut self, topic: Arc<Topic>, parcel: Parcel, now: Instant) {
        let id = Arc::as_ptr(&parcel.stats).addr();
        let track = self.tracks.entry(id).or_insert_with(|| {
            let (lane, stats) = (Lane::default(), parcel.stats.clone());
            Track { lane, topic, stats, outstanding: None, proven: 0, not_before: now, last_used: now }
        });
        if track.lane.oldest().is_none() {
            self.busy.push(id);
        }
        track.lane.push(parcel);
        track.last_used = now;
    }

    /// Says whether any wave ended.
    fn round(&mut self, now: Instant) -> bool {
        let abandoned = self.renew_producer(now);
        let (generation, producer) = (self.producers.generation, &mut self.producers.active.producer);
        let mut timeout = STALLED_TICK;
        for id in &self.busy {
            let Some(track) = self.tracks.get_mut(id) else { continue };
            track.lane.expire(now);
            let view = track.topic.view.load();
            // A lane that waits here ends `not_written` at worst, where a wave would end `unknown`.
            let is_open = now >= track.not_before && view.is_writable(track.stats.partition);
            // The broker cannot check a producer's first batch against an earlier one, and one event cannot split.
            let max_events = if track.proven == generation { usize::MAX } else { 1 };
            if is_open
                && !producer.has_failed()
                && track.lane.start_wave(now, view.limits.max_message_bytes, max_events)
            {
                track.topic.waves.inc();
                producer.hand(*id, &track.topic.name, track.stats.partition, track.lane.wave());
                (track.outstanding, timeout) = (Some((now, generation)), ROUND_TIMEOUT);
            }
        }
        let reports = self.producers.settle(timeout, &abandoned);
        let (began, now) = (now, Instant::now());
        let ended: usize = reports.iter().map(|(id, report)| self.end_wave(*id, report, now)).sum();
        // Only several callers put two parcels in one wave, so a lone one is never waited for.
        self.crowd = (ended > reports.len()).then(|| Crowd::after_round(ended, began..now));
        self.busy.retain(|id| {
            let Some(track) = self.tracks.get(id) else { return false };
            *track.stats.oldest.lock() = track.lane.oldest();
            track.lane.oldest().is_some()
        });
        !reports.is_empty()
    }

    /// Replaces the producer if need be, and returns the generations that hold a wave past `abandon_after`.
    fn renew_producer(&mut self, now: Instant) -> Vec<u64> {
        let abandon_after = *self.common.abandon_after.lock();
        let older_than = |age: Duration| {
            let waves = self.busy.iter().filter_map(|id| self.tracks.get(id)?.outstanding);
            waves.filter(move |(since, _)| now >= *since + age).map(|(_, generation)| generation)
        };
        // Giving up purges the whole producer, so it stops taking waves a little earlier and the healthy ones finish.
        let is_doomed =
            older_than(abandon_after - abandon_after / 8).any(|generation| generation == self.producers.generation);
        let abandoned = older_than(abandon_after).collect();
        let connection = self.common.observer.connection.load();
        if (is_doomed || self.producers.needs_replacing(&connection))
            && self.producers.replace(&self.common.spare, &connection, now)
        {
            self.common.replacements.inc();
            tracing::warn!(stalled = is_doomed, "replaced a producer");
        }
        abandoned
    }

    /// Returns how many parcels ended with the wave.
    fn end_wave(&mut self, id: usize, report: &Report, now: Instant) -> usize {
        let Some(track) = self.tracks.get_mut(&id) else { return 0 };
        let generation = track.outstanding.take().map_or(0, |(_, generation)| generation);
        if let Report::Written(_) = report {
            track.proven = generation;
        } else {
            if let Report::Refused(Code::TopicUnavailable) | Report::Unknown { denied: true } = report {
                let refusal = track.topic.unavailable("the gateway's Kafka user lacks the Write right on it");
                track.topic.update(|view| view.facts = Err(refusal));
            }
            if *report != Report::Returned {
                track.not_before = now + REFUSAL_PAUSE;
                self.common.observer.poke(true);
            }
        }
        let before = track.lane.parcels();
        track.lane.end_wave(now, report);
        before - track.lane.parcels()
    }

    fn chores(&mut self, now: Instant) {
        self.next_chores = now + IDLE_TICK / 2;
        self.common.spare.tend();
        self.tracks.retain(|_, track| track.lane.oldest().is_some() || now < track.last_used + FORGET_AFTER);
        if self.tracks.values().any(|track| track.outstanding.is_some_and(|(since, _)| now >= since + SUSPICIOUS)) {
            self.common.observer.poke(false);
        }
    }
}
