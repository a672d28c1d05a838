//! The task that drives every lane. A round takes the waves that wait for one broker there in one request.

use std::{
    collections::VecDeque,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::mpsc;

use super::{
    Topic,
    crowd::Crowd,
    lane::Parcel,
    observer::Observer,
    track::{Effects, Place, Track},
};
use crate::kafka::{Address, Landing, Producer, Shipment, Verdict};

/// How long a round holds up the broker's next, which then takes another connection. Waiting gathers events.
const PATIENCE: Duration = Duration::from_millis(25);
const TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// While waves fail or stall, the cluster is asked for their leaders this often at most.
const DOUBT_INTERVAL: Duration = Duration::from_millis(200);
/// An unused lane is forgotten, which lets go of a topic that is no longer served.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// One request's parcels.
pub type Arrival = Vec<(Arc<Topic>, Parcel)>;

pub struct Common {
    pub observer: Arc<Observer>,
    pub abandon_after: Mutex<Duration>,
    pub replacements: IntCounter,
}

/// The tracks that wait for one broker. Retries have a queue of their own, so that they hold up no healthy wave.
#[derive(Default)]
struct Queue {
    tracks: VecDeque<usize>,
    /// The latest round's number and start, while it is under way.
    round: Option<(u64, Instant)>,
}

pub struct Worker {
    common: Arc<Common>,
    producer: Producer,
    /// By the address of the lane's statistics, which is also its waves' id.
    tracks: HashMap<usize, Track>,
    /// The tracks that have held anything since the last tick.
    watched: Vec<usize>,
    /// By broker, and whether they are for retries.
    queues: HashMap<(Address, bool), Queue>,
    crowd: Crowd,
    last_tick: Instant,
    last_tidied: Instant,
    last_doubt: Instant,
}

impl Worker {
    pub fn new(common: Arc<Common>, max_links: usize) -> anyhow::Result<Self> {
        let (connection, now) = (common.observer.connection.load_full(), Instant::now());
        let (producer, (tracks, watched, queues, crowd)) =
            (Producer::new(&connection, max_links)?, Default::default());
        Ok(Self {
            common,
            producer,
            tracks,
            watched,
            queues,
            crowd,
            last_tick: now,
            last_tidied: now,
            last_doubt: now,
        })
    }

    /// Ends when nothing can arrive any more.
    pub async fn run(mut self, mut arrivals: mpsc::UnboundedReceiver<Arrival>) {
        let mut alarm = pin!(tokio::time::sleep(IDLE_TICK));
        loop {
            let now = Instant::now();
            if now >= self.next_tick() {
                self.tick(now);
            }
            let held = self.crowd.hold(
                self.queues.values().map(|queue| queue.tracks.len()).sum(),
                now,
            );
            if held.is_none() {
                self.start_rounds(now);
            }
            let due = held
                .map_or(self.next_tick(), |until| until.min(self.next_tick()))
                .into();
            if alarm.deadline() != due {
                alarm.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                landing = self.producer.landing() => match landing {
                    Landing::Connected => {}
                    Landing::OtherCluster => self.forget_producer_id(Instant::now()),
                    Landing::Unreachable => self.act_on(Effects { doubts_leaders: true, ..Effects::default() }, Instant::now()),
                    Landing::Answered(number, verdicts) => self.land(number, verdicts, Instant::now()),
                },
                first = arrivals.recv() => {
                    let (Some(first), now) = (first, Instant::now()) else { return };
                    self.enqueue(first, now);
                    std::iter::from_fn(|| arrivals.try_recv().ok()).take(1024).for_each(|next| self.enqueue(next, now));
                }
                () = &mut alarm => {}
            }
        }
    }

    fn next_tick(&self) -> Instant {
        self.last_tick
            + if self.watched.is_empty() {
                IDLE_TICK
            } else {
                TICK
            }
    }

    fn enqueue(&mut self, arrival: Arrival, now: Instant) {
        self.crowd.arrived(
            arrival
                .first()
                .map_or(0, |(_, parcel)| parcel.request.batch.body.len()),
        );
        for (topic, parcel) in arrival {
            let id = Arc::as_ptr(&parcel.stats).addr();
            let track = self
                .tracks
                .entry(id)
                .or_insert_with(|| Track::new(topic, parcel.stats.clone(), now));
            track.push(parcel, now);
            if !std::mem::replace(&mut track.is_watched, true) {
                self.watched.push(id);
            }
            if track.place == Place::Parked {
                self.line_up(id, now);
            }
        }
    }

    fn line_up(&mut self, id: usize, now: Instant) {
        let Some(track) = self.tracks.get_mut(&id) else {
            return;
        };
        if let Some(broker) = track.destination(self.producer.source(), now) {
            track.place = Place::Waiting;
            self.queues
                .entry((broker, track.is_retry()))
                .or_default()
                .tracks
                .push_back(id);
        }
    }

    fn start_rounds(&mut self, now: Instant) {
        for ((broker, is_retry), queue) in &mut self.queues {
            while !queue.tracks.is_empty()
                && queue.round.is_none_or(|(_, since)| now >= since + PATIENCE)
            {
                let abandon_at = now + *self.common.abandon_after.lock();
                let first = queue.tracks.front().and_then(|id| self.tracks.get(id));
                let Some(topic) = first.map(Track::topic) else {
                    break;
                };
                let load = |number, identity| {
                    let mut shipment = Shipment::default();
                    while let Some((id, track)) = queue
                        .tracks
                        .front()
                        .and_then(|id| Some((*id, self.tracks.get_mut(id)?)))
                        && track.board(id, &mut shipment, identity, now..abandon_at)
                    {
                        let flying = Place::Flying {
                            number,
                            since: now,
                            broker: broker.clone(),
                        };
                        track.place = if track.is_empty() {
                            Place::Parked
                        } else {
                            flying
                        };
                        queue.tracks.pop_front();
                    }
                    shipment
                };
                let Some(number) = self
                    .producer
                    .send(broker, &topic.name, *is_retry, now, load)
                else {
                    break;
                };
                // What did not fit gains nothing by waiting.
                queue.round = queue.tracks.is_empty().then_some((number, now));
            }
        }
    }

    fn land(&mut self, flight: u64, verdicts: Vec<(usize, Verdict)>, now: Instant) {
        self.queues
            .values_mut()
            .for_each(|queue| queue.round = queue.round.filter(|(number, _)| *number != flight));
        let (mut effects, mut began) = (Effects::default(), now);
        for (id, verdict) in verdicts {
            if let Some(track) = self.tracks.get_mut(&id)
                && let Place::Flying { number, since, .. } = track.place
                && number == flight
            {
                began = since;
                track.land(verdict, &mut self.producer, now, &mut effects);
                self.line_up(id, now);
            }
        }
        self.crowd.answered(effects.answered, began..now);
        self.act_on(effects, now);
    }

    fn act_on(&mut self, effects: Effects, now: Instant) {
        if effects.doubts_settings
            || (effects.doubts_leaders && now >= self.last_doubt + DOUBT_INTERVAL)
        {
            self.last_doubt = now;
            self.common.observer.poke(effects.doubts_settings);
        }
        if effects.restarts > 0 {
            self.common.replacements.inc_by(effects.restarts);
            tracing::warn!(
                waves = effects.restarts,
                "gave waves up; their lanes go on under a new epoch"
            );
        }
    }

    /// Lines every track up afresh, since its leader may have moved, its pause ended or its time run out.
    fn tick(&mut self, now: Instant) {
        self.last_tick = now;
        self.follow_settings(now);
        let waiting: Vec<_> = self
            .queues
            .values_mut()
            .flat_map(|queue| queue.tracks.drain(..))
            .collect();
        let (mut watched, mut effects) = (std::mem::take(&mut self.watched), Effects::default());
        watched.retain(|id| {
            let Some(track) = self.tracks.get_mut(id) else {
                return false;
            };
            if track.place == Place::Waiting {
                track.place = Place::Parked;
            }
            track.tick(&mut self.producer, now, &mut effects);
            track.is_watched = !track.is_empty();
            track.is_watched
        });
        waiting
            .iter()
            .chain(&watched)
            .for_each(|&id| self.line_up(id, now));
        self.watched = watched;
        self.act_on(effects, now);
        if now >= self.last_tidied + IDLE_TICK {
            self.tidy(now);
        }
    }

    fn follow_settings(&mut self, now: Instant) {
        if self
            .producer
            .follow(&self.common.observer.connection.load())
        {
            self.tracks
                .values_mut()
                .for_each(|track| track.stop_retrying(now));
            self.common.replacements.inc();
        }
    }

    /// No wave may be sent again, and no lane may go on, under an id that another producer may now have.
    fn forget_producer_id(&mut self, now: Instant) {
        let mut effects = Effects::default();
        for track in self.tracks.values_mut() {
            track.start_afresh(&mut self.producer, now, &mut effects);
        }
        self.act_on(effects, now);
        self.tick(now);
    }

    fn tidy(&mut self, now: Instant) {
        self.last_tidied = now;
        let unused = self
            .tracks
            .extract_if(|_, track| !track.is_watched && now >= track.last_used + FORGET_AFTER);
        unused.for_each(|(_, track)| track.forget(&mut self.producer));
        self.queues
            .retain(|_, queue| queue.round.is_some() || !queue.tracks.is_empty());
        self.producer.tidy(now);
    }
}
