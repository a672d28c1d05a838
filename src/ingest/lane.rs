//! One partition's queue. It has at most one wave outstanding, which is what keeps order through failures.
//!
//! Pure: reports and the time go in, waves come out.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use hashbrown::HashSet;

use super::{
    LaneStats,
    request::{Progress, Request, Stage},
};
use crate::{
    kafka::{Record, Report},
    model::{BATCH_OVERHEAD, ErrorCode, Outcome},
};

/// A topic may allow larger batches, but they would only hold up the connection's other partitions.
pub const WAVE_BYTES: usize = 1 << 20;

/// One request's events for one lane.
pub struct Parcel {
    pub request: Arc<Request>,
    /// What is undecided, as positions in the request's `by_lane`.
    rest: Range<usize>,
    /// After a refusal the parcel travels alone, at most this many events a wave.
    alone: Option<usize>,
    pub stats: Arc<LaneStats>,
}

impl Parcel {
    pub fn new(request: Arc<Request>, rest: Range<usize>, stats: Arc<LaneStats>) -> Self {
        stats.pinned.fetch_add(request.permit.bytes(), Relaxed);
        Self {
            request,
            rest,
            alone: None,
            stats,
        }
    }

    fn indexes(&self) -> &[u32] {
        &self.request.by_lane[self.rest.clone()]
    }

    /// Ends `failed`, and with them every later event of the same keys, which would otherwise follow a gap.
    fn fail(&self, progress: &mut Progress, failed: &[u32], outcome: Outcome) {
        let batch = &self.request.batch;
        let key = |index: u32| batch.key(&batch.list[index as usize]);
        failed
            .iter()
            .for_each(|&index| progress.decide(index, outcome));
        let keys: HashSet<_> = failed.iter().map(|&index| key(index)).collect();
        let is_final = outcome.failure().is_some_and(|code| !code.retryable());
        let code = if is_final {
            ErrorCode::EarlierEventRefused
        } else {
            ErrorCode::EarlierEventFailed
        };
        for &index in self.indexes() {
            if progress.stage(index) == Stage::Queued && keys.contains(&key(index)) {
                progress.decide(index, Outcome::NotWritten(code));
            }
        }
    }

    fn skip_decided(&mut self, now: Instant) {
        let progress = self.request.progress(now);
        let decided = self
            .indexes()
            .iter()
            .take_while(|&&index| matches!(progress.stage(index), Stage::Decided(_)));
        self.rest.start += decided.count();
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        self.stats
            .pinned
            .fetch_sub(self.request.permit.bytes(), Relaxed);
    }
}

#[derive(Default)]
pub struct Lane {
    queue: VecDeque<Parcel>,
    /// The outstanding wave: for each event, its parcel's place in the queue and its index in the request.
    wave: Vec<(usize, u32)>,
}

impl Lane {
    pub fn push(&mut self, parcel: Parcel) {
        self.queue.push_back(parcel);
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.queue.front().map(|parcel| parcel.request.admitted)
    }

    /// Takes the oldest events that fit one batch and `room`, unless a wave is outstanding. Says whether it took any.
    pub fn start_wave(&mut self, now: Instant, max_message_bytes: usize, room: usize) -> bool {
        if !self.wave.is_empty() {
            return false;
        }
        let mut bytes = BATCH_OVERHEAD;
        for (place, parcel) in self.queue.iter().enumerate() {
            if parcel.alone.is_some() && !self.wave.is_empty() {
                break;
            }
            let mut progress = parcel.request.progress(now);
            for &index in parcel.indexes() {
                if progress.stage(index) != Stage::Queued {
                    continue;
                }
                let size = parcel.request.batch.list[index as usize].wire_size();
                // The topic's limit has been lowered since the event was admitted.
                if BATCH_OVERHEAD + size > max_message_bytes {
                    parcel.fail(
                        &mut progress,
                        &[index],
                        Outcome::NotWritten(ErrorCode::EventTooLarge),
                    );
                    continue;
                }
                let is_full = bytes + size > max_message_bytes.min(WAVE_BYTES)
                    || parcel.alone.is_some_and(|most| self.wave.len() >= most);
                if bytes + size > room || (is_full && !self.wave.is_empty()) {
                    return !self.wave.is_empty();
                }
                bytes += size;
                progress.hand(index);
                self.wave.push((place, index));
            }
            if parcel.alone.is_some() && !self.wave.is_empty() {
                break;
            }
        }
        if self.wave.is_empty() {
            self.queue.clear();
        }
        !self.wave.is_empty()
    }

    pub fn wave(&self) -> impl ExactSizeIterator<Item = Record<'_>> + Clone {
        self.wave.iter().map(|&(place, index)| {
            let batch = &self.queue[place].request.batch;
            Record {
                batch,
                event: &batch.list[index as usize],
                added: &[],
            }
        })
    }

    /// Returns how many requests it has answered.
    pub fn end_wave(&mut self, now: Instant, report: Report) -> usize {
        let (Some(&(first, _)), Some(&(last, _))) = (self.wave.first(), self.wave.last()) else {
            return 0;
        };
        if matches!(report, Report::Written(_)) {
            let stats = &self.queue[first].stats;
            stats.events.inc_by(self.wave.len() as u64);
            stats
                .bytes
                .inc_by(self.wave().map(|record| u64::from(record.event.size)).sum());
        }
        let (mut position, mut answered) = (0, 0);
        for part in self.wave.chunk_by(|a, b| a.0 == b.0) {
            let parcel = &mut self.queue[part[0].0];
            let mut progress = parcel.request.progress(now);
            let indexes = part.iter().map(|&(_, index)| index);
            let failure = match report {
                Report::Written(first) => {
                    for (index, offset) in indexes.zip(first + position..) {
                        progress.decide(
                            index,
                            Outcome::Written {
                                offset,
                                duplicate: false,
                            },
                        );
                    }
                    position += part.len() as i64;
                    answered += usize::from(progress.is_complete());
                    continue;
                }
                Report::Unknown => Some(Outcome::Unknown(ErrorCode::DeliveryInterrupted)),
                Report::Returned => None,
                Report::Refused(code) if code.retryable() => Some(Outcome::NotWritten(code)),
                // Whose fault it was is not known yet.
                Report::Refused(_) if first != last => {
                    parcel.alone = Some(usize::MAX);
                    None
                }
                Report::Refused(ErrorCode::EventTooLarge) if part.len() > 1 => {
                    parcel.alone = Some(part.len() / 2);
                    None
                }
                Report::Refused(code) => Some(Outcome::NotWritten(code)),
            };
            match failure {
                Some(outcome) => parcel.fail(&mut progress, &indexes.collect::<Vec<_>>(), outcome),
                None => indexes.for_each(|index| progress.take_back(index)),
            }
        }
        self.wave.clear();
        self.queue
            .range_mut(..=last)
            .for_each(|parcel| parcel.skip_decided(now));
        self.queue.retain(|parcel| !parcel.rest.is_empty());
        answered
    }

    /// Ends the waiting parcels whose deadline has passed, so that a stalled lane lets go of their memory.
    pub fn expire(&mut self, now: Instant) {
        let start = self.wave.last().map_or(0, |&(place, _)| place + 1);
        let count = self
            .queue
            .range(start..)
            .take_while(|parcel| now >= parcel.request.deadline)
            .count();
        self.queue
            .drain(start..start + count)
            .for_each(|parcel| drop(parcel.request.progress(now)));
        // A request that still has events with the producer is answered too, in case its caller has hung up.
        self.queue
            .range(..start)
            .take_while(|parcel| now >= parcel.request.deadline)
            .for_each(|parcel| drop(parcel.request.progress(now)));
    }
}
