//! Decides, for one partition, which events are repeats, which wait, and which go into the next transaction.
//!
//! Pure: jobs and the time go in, writes come out. A plan is followed by its commit or its failure before the
//! next one, so a repeat of an event in flight simply finds it decided.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use hashbrown::{HashMap, HashSet};

use super::{
    Fate, Work,
    job::{Job, Open},
    stamp::OnceHeader,
    window::{ID_BYTES, KeyHash, POSITION_BYTES, Window, key_hash},
};
use crate::{
    config::{Late, OrderBy, UnknownKey},
    ingest::WAVE_BYTES,
    model::{BATCH_OVERHEAD, ErrorCode, Event, EventIdentity, Outcome, POSITION_UNIT},
};

/// A job's number, and an event's place in it.
type Ticket = (u64, usize);

#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Instant,
    pub epoch_seconds: u32,
}

pub struct Write {
    pub work: Arc<Work>,
    pub index: usize,
    pub is_late: bool,
    ticket: Ticket,
}

/// The next transaction's part for one partition.
#[derive(Default)]
pub struct Plan {
    pub writes: Vec<Write>,
    bytes: usize,
    /// Each id's checksum and place among the writes.
    ids: HashMap<[u64; 2], (u32, usize)>,
    positions: HashMap<KeyHash, i128>,
    /// Repeats of the writes, which share their fate.
    echoes: Vec<(Ticket, usize)>,
}

/// What a plan may use.
pub struct Room<'a> {
    pub max_message_bytes: usize,
    pub window_bytes: &'a mut usize,
}

#[derive(Default)]
pub struct Tally {
    pub duplicates: u64,
    pub late: u64,
}

pub struct Sequencer {
    order: Option<OrderBy>,
    jobs: BTreeMap<u64, Open>,
    next_job: u64,
    /// Events to look at, each with whether its wait is over.
    ready: VecDeque<(Ticket, bool)>,
    held: HashMap<KeyHash, BTreeSet<(i128, Ticket)>>,
    /// When each held event's wait ends, soonest first.
    timers: VecDeque<(Instant, KeyHash, i128, Ticket)>,
    pub tally: Tally,
}

impl Sequencer {
    pub fn new(order: Option<OrderBy>) -> Self {
        let (jobs, next_job, ready, held, timers, tally) = Default::default();
        Self {
            order,
            jobs,
            next_job,
            ready,
            held,
            timers,
            tally,
        }
    }

    pub fn push(&mut self, job: Job, now: Instant) {
        self.ready
            .extend((0..job.indexes.len()).map(|place| ((self.next_job, place), false)));
        self.jobs.insert(self.next_job, Open::new(job, now));
        self.next_job += 1;
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn held(&self) -> usize {
        self.held.values().map(BTreeSet::len).sum()
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.jobs.values().next().map(|open| open.arrived)
    }

    /// Answers the jobs whose time is up. What is undecided in them has not been written.
    pub fn expire(&mut self, now: Instant) {
        let expired: Vec<_> = self
            .jobs
            .extract_if(.., |_, open| now >= open.job.deadline)
            .collect();
        if !expired.is_empty() {
            self.ready
                .retain(|((job, _), _)| self.jobs.contains_key(job));
            self.held.retain(|_, held| {
                held.retain(|(_, (job, _))| self.jobs.contains_key(job));
                !held.is_empty()
            });
        }
        expired.into_iter().for_each(|(_, open)| {
            open.finish(Some(Outcome::NotWritten(ErrorCode::DeadlineExceeded)))
        });
    }

    /// Hands back everything that is undecided.
    pub fn release(&mut self) {
        std::mem::take(&mut self.jobs)
            .into_values()
            .for_each(|open| open.finish(None));
        (self.ready, self.held, self.timers) = Default::default();
    }

    pub fn plan(&mut self, window: &Window, clock: Clock, room: &mut Room) -> Plan {
        let mut plan = Plan {
            bytes: BATCH_OVERHEAD,
            ..Plan::default()
        };
        loop {
            while let Some((ticket, is_due)) = self.ready.pop_front() {
                let Some((event, ..)) = self.event(ticket) else {
                    continue;
                };
                if !plan.writes.is_empty()
                    && plan.bytes + event.wire_size() > room.max_message_bytes.min(WAVE_BYTES)
                {
                    self.ready.push_front((ticket, is_due));
                    return plan;
                }
                self.examine(ticket, is_due, &mut plan, window, clock, room);
            }
            let Some(timer) = self.timers.pop_front_if(|(due, ..)| *due <= clock.now) else {
                return plan;
            };
            let last = plan
                .positions
                .get(&timer.1)
                .copied()
                .or_else(|| window.position(&timer.1, clock.epoch_seconds));
            self.end_wait(timer, last);
        }
    }

    fn event(&self, (job, place): Ticket) -> Option<(Event, EventIdentity, &Open)> {
        let open = self.jobs.get(&job)?;
        let (batch, index) = (&open.job.work.batch, open.job.indexes[place] as usize);
        Some((batch.list[index], batch.identities[index], open))
    }

    fn examine(
        &mut self,
        ticket: Ticket,
        is_due: bool,
        plan: &mut Plan,
        window: &Window,
        clock: Clock,
        room: &mut Room,
    ) {
        let Some((event, mark, open)) = self.event(ticket) else {
            return;
        };
        let (work, index) = (&open.job.work, open.job.indexes[ticket.1] as usize);
        let key = key_hash(work.batch.key(&event));
        if let Some((id, content)) = mark.id {
            match (window.seen(&id, clock.epoch_seconds), plan.ids.get(&id)) {
                (Some(seen), _) if seen.content == content => {
                    return self.repeat(ticket, seen.offset);
                }
                (None, Some(&(planned, write))) if planned == content => {
                    return plan.echoes.push((ticket, write));
                }
                (None, None) => {}
                _ => return self.refuse(ticket, key, ErrorCode::IdConflict),
            }
        }
        if let Some(&code) = open.failed_keys.get(&key) {
            return self.decide(ticket, Outcome::NotWritten(code));
        }
        let mut write = Write {
            work: work.clone(),
            index,
            is_late: false,
            ticket,
        };
        let mut cost = if mark.id.is_some() { ID_BYTES } else { 0 };
        let mut reached = None;
        if let (Some(order), Some(position)) = (&self.order, mark.position) {
            let last = plan
                .positions
                .get(&key)
                .copied()
                .or_else(|| window.position(&key, clock.epoch_seconds));
            let next = last.map_or(
                order.first().map(|first| i128::from(first) * POSITION_UNIT),
                |last| order.contiguous.then(|| last.saturating_add(POSITION_UNIT)),
            );
            write.is_late =
                last.is_some_and(|last| position < last || (order.contiguous && position == last));
            self.tally.late += u64::from(write.is_late);
            if write.is_late && order.late == Late::Reject {
                return self.refuse(ticket, key, ErrorCode::Late);
            }
            if !write.is_late && !is_due && next != Some(position) {
                self.held.entry(key).or_default().insert((position, ticket));
                return self
                    .timers
                    .push_back((clock.now + order.wait.0, key, position, ticket));
            }
            cost += if last.is_none() { POSITION_BYTES } else { 0 };
            reached = (!write.is_late).then_some(position);
        }
        if BATCH_OVERHEAD + event.wire_size() > room.max_message_bytes {
            return self.refuse(ticket, key, ErrorCode::EventTooLarge);
        }
        let Some(left) = room.window_bytes.checked_sub(cost) else {
            return self.refuse(ticket, key, ErrorCode::WindowFull);
        };
        (*room.window_bytes, plan.bytes) = (left, plan.bytes + event.wire_size());
        plan.ids.extend(
            mark.id
                .map(|(id, content)| (id, (content, plan.writes.len()))),
        );
        plan.writes.push(write);
        if let Some(position) = reached {
            plan.positions.insert(key, position);
            if self.order.as_ref().is_some_and(|order| order.contiguous) {
                self.wake(key, position + POSITION_UNIT, false);
            }
        }
    }

    /// Puts the key's held events up to `position` next in line, lowest first.
    fn wake(&mut self, key: KeyHash, position: i128, is_due: bool) {
        let Some(held) = self.held.get_mut(&key) else {
            return;
        };
        let woken: Vec<_> = held
            .extract_if(..=(position, (u64::MAX, usize::MAX)), |_| true)
            .collect();
        woken
            .into_iter()
            .rev()
            .for_each(|(_, ticket)| self.ready.push_front((ticket, is_due)));
        if held.is_empty() {
            self.held.remove(&key);
        }
    }

    fn end_wait(
        &mut self,
        timer @ (_, key, position, ticket): (Instant, KeyHash, i128, Ticket),
        last: Option<i128>,
    ) {
        let (Some(order), Some(held)) = (
            &self.order,
            self.held
                .get_mut(&key)
                .filter(|held| held.contains(&(position, ticket))),
        ) else {
            return;
        };
        let outcome = match (last, order.contiguous) {
            (None, _) if order.unknown_key == UnknownKey::Reject => {
                Outcome::NotWritten(ErrorCode::UnknownKey)
            }
            (_, false) => return self.wake(key, position, true),
            (Some(last), true) => Outcome::Early {
                missing: (last / POSITION_UNIT + 1) as i64,
            },
            // The lowest number held becomes the key's beginning, and this event is then looked at again.
            (None, true) => {
                let lowest = held.first().map_or(position, |(lowest, _)| *lowest);
                self.timers.push_front(timer);
                return self.wake(key, lowest, true);
            }
        };
        held.remove(&(position, ticket));
        if held.is_empty() {
            self.held.remove(&key);
        }
        self.decide(ticket, outcome);
    }

    /// The plan is in the log, from this offset on.
    pub fn commit(&mut self, plan: Plan, first_offset: i64, window: &mut Window, clock: Clock) {
        for (
            Write {
                work,
                index,
                ticket,
                ..
            },
            offset,
        ) in plan.writes.iter().zip(first_offset..)
        {
            let (batch, written) = (&work.batch, clock.epoch_seconds);
            window.remember(
                batch.key(&batch.list[*index]),
                OnceHeader {
                    written,
                    mark: batch.identities[*index],
                },
                offset,
                written,
            );
            self.decide(
                *ticket,
                Outcome::Written {
                    offset,
                    duplicate: false,
                },
            );
        }
        plan.echoes
            .into_iter()
            .for_each(|(ticket, write)| self.repeat(ticket, first_offset + write as i64));
    }

    /// The plan failed. Its jobs end in `fate`, or in a retryable failure where several could be to blame.
    pub fn fail(&mut self, plan: &Plan, fate: Fate) {
        let tickets = plan
            .writes
            .iter()
            .map(|write| write.ticket)
            .chain(plan.echoes.iter().map(|(ticket, _)| *ticket));
        let jobs: HashSet<_> = tickets.map(|(job, _)| job).collect();
        let fate = match fate {
            Some(Outcome::NotWritten(_)) if jobs.len() > 1 => {
                Some(Outcome::NotWritten(ErrorCode::DeliveryInterrupted))
            }
            fate => fate,
        };
        jobs.into_iter()
            .filter_map(|job| self.jobs.remove(&job))
            .for_each(|open| open.finish(fate));
        self.release();
    }

    fn repeat(&mut self, ticket: Ticket, offset: i64) {
        self.tally.duplicates += 1;
        self.decide(
            ticket,
            Outcome::Written {
                offset,
                duplicate: true,
            },
        );
    }

    /// Under `order_by` the field says what follows what, so only the order sent makes followers fail.
    fn refuse(&mut self, ticket: Ticket, key: KeyHash, code: ErrorCode) {
        if let Some(open) = self
            .jobs
            .get_mut(&ticket.0)
            .filter(|_| self.order.is_none())
        {
            // A full window turns away the followers for the same reason, which keeps the answer a 429.
            open.failed_keys.insert(
                key,
                if code.retryable() {
                    code
                } else {
                    ErrorCode::EarlierEventRefused
                },
            );
        }
        self.decide(ticket, Outcome::NotWritten(code));
    }

    fn decide(&mut self, (job, place): Ticket, outcome: Outcome) {
        if self
            .jobs
            .get_mut(&job)
            .is_some_and(|open| open.decide(place, outcome))
        {
            self.jobs
                .remove(&job)
                .into_iter()
                .for_each(|open| open.finish(None));
        }
    }
}

impl Drop for Sequencer {
    /// What was already decided must reach the caller, or a written event would be tried again.
    fn drop(&mut self) {
        self.release();
    }
}
