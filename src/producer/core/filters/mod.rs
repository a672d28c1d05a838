//! The duplicate and reorder filters, which every event of an owned partition passes on its way into a batch.
//!
//! They run only while the partition has no batch in flight. All that they have to consider is therefore the log,
//! as the window remembers it, and the batch that is being filled. A batch that fails leaves nothing to undo.

mod id_index;
mod id_log;
mod inherited;
mod reorder;
mod window;

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use self::{
    id_index::shorten,
    id_log::IdLog,
    reorder::{Turn, WaitEnd, turn},
    window::{POSITION_BYTES, StoredId},
};
pub use self::{
    inherited::Inherited,
    reorder::ReorderBuffer,
    window::{DedupWindow, ID_BYTES},
};
use super::{Now, partition::QueuedEvent};
use crate::{
    config::{Late, OnIdConflict, OrderBy},
    model::{ErrorCode, EventId, KeyHash, Outcome, Position, UNKNOWN_OFFSET},
};

/// What a topic with `exactly_once` or `order_by` asks of its filters.
#[derive(Clone, Debug, PartialEq)]
pub struct FilterSettings {
    pub order_by: Option<OrderBy>,
    pub window: Duration,
    /// The most that the topic's windows may take together on this replica.
    pub window_memory: usize,
    pub on_id_conflict: OnIdConflict,
}

/// What becomes of an event when its turn in the queue comes.
#[derive(Debug, PartialEq)]
pub enum Decision {
    Write {
        is_late: bool,
    },
    /// It repeats the id of this record of the batch, and shares that record's outcome.
    RepeatOf {
        record: u32,
    },
    Finish(Outcome),
    /// The reorder buffer has taken it.
    Held,
    /// It is certainly not written, and goes back to its request to be placed again.
    HandBack,
    /// The window would decide it, but may describe a topic that has since been deleted and made again.
    CheckLogFirst,
}

/// The filters while one batch is filled.
pub struct Filters<'a> {
    order_by: Option<&'a OrderBy>,
    on_id_conflict: OnIdConflict,
    window: &'a DedupWindow,
    inherited: &'a Inherited,
    reorder: &'a mut ReorderBuffer,
    now: Now,
    /// When the broker was last asked something whose answer showed that the log is still the window's.
    log_checked_at: Instant,
    window_room: usize,
    /// The checksum and record of each id in the batch, and each key's last position in it.
    batch_ids: IdLog,
    batch_positions: HashMap<KeyHash, Position>,
    /// What the window will take on once the batch is written.
    reserved_bytes: usize,
    /// Held events whose turn has come, lowest first.
    released: Vec<QueuedEvent>,
}

/// The room for one batch.
pub struct Room {
    /// What is left of the topic's `window_memory`.
    pub window_bytes: usize,
    /// About how many records the batch will have.
    pub records: usize,
}

/// What the filters need to know of an event.
pub struct Candidate {
    pub queued: QueuedEvent,
    pub arrived: Instant,
    pub id: Option<EventId>,
    /// With its key, under `order_by`.
    pub position: Option<(KeyHash, Position)>,
    /// The place that it would have in the batch.
    pub record: u32,
    /// Whether a move holds its key. The event before it may then be waiting at a gate, where this one must wait too.
    pub is_key_held: bool,
}

impl<'a> Filters<'a> {
    pub fn new(
        settings: &'a FilterSettings,
        window: &'a DedupWindow,
        inherited: &'a Inherited,
        reorder: &'a mut ReorderBuffer,
        log_checked_at: Instant,
        room: Room,
        now: Now,
    ) -> Self {
        Self {
            order_by: settings.order_by.as_ref(),
            on_id_conflict: settings.on_id_conflict,
            window,
            inherited,
            reorder,
            now,
            log_checked_at,
            window_room: room.window_bytes,
            batch_ids: IdLog::with_capacity(room.records),
            batch_positions: HashMap::new(),
            reserved_bytes: 0,
            released: Vec::new(),
        }
    }

    pub fn reserved_bytes(&self) -> usize {
        self.reserved_bytes
    }

    /// The events that must go to the front of the queue, the last one first.
    pub fn take_released(&mut self) -> impl Iterator<Item = QueuedEvent> {
        self.released.drain(..).rev()
    }

    /// Prepares for the events that come next, of which these are the ids' hashes.
    pub fn prefetch(&self, hashes: &[u128]) {
        self.window.prefetch(hashes.iter().copied());
    }

    /// The decision for an event whose id has been seen before.
    pub fn find_duplicate(&self, event: &Candidate) -> Option<Decision> {
        let id = event.id?;
        let is_repeat =
            |checksum| checksum == id.checksum || self.on_id_conflict == OnIdConflict::KeepFirst;
        let conflict = Decision::Finish(Outcome::NotWritten(ErrorCode::IdConflict));
        if let Some(stored) = self.find_id(id.hash) {
            if event.arrived > self.log_checked_at {
                return Some(Decision::CheckLogFirst);
            }
            let duplicate = Decision::Finish(Outcome::Written {
                offset: stored.offset,
                duplicate: true,
            });
            return Some(if is_repeat(stored.checksum) {
                duplicate
            } else {
                conflict
            });
        }
        let (_, [checksum, record]) = self.batch_ids.find(shorten(id.hash))?;
        Some(if is_repeat(checksum) {
            Decision::RepeatOf { record }
        } else {
            conflict
        })
    }

    /// The decision for an event that is no duplicate.
    pub fn admit(&mut self, event: &Candidate) -> Decision {
        if !self.window.is_complete() {
            return Decision::Finish(Outcome::NotWritten(ErrorCode::WindowFull));
        }
        let mut cost = if event.id.is_some() { ID_BYTES } else { 0 };
        let mut is_late = false;
        if let (Some(order_by), Some((key, position))) = (self.order_by, event.position) {
            let last = self.last_position(key);
            // In a counted sequence, the wait can only settle where a new key begins. It never excuses a hole.
            let may_go = event.queued.wait_is_over && (last.is_none() || !order_by.contiguous);
            match turn(order_by, last, position) {
                Turn::Late if event.arrived > self.log_checked_at => {
                    return Decision::CheckLogFirst;
                }
                Turn::Late if order_by.late == Late::Reject => {
                    return Decision::Finish(Outcome::NotWritten(ErrorCode::Late));
                }
                Turn::Late => is_late = true,
                Turn::Early if !may_go && event.is_key_held => return Decision::HandBack,
                Turn::Early if !may_go => {
                    self.reorder.hold(
                        event.queued,
                        key,
                        position,
                        self.now.instant + order_by.wait.0,
                    );
                    return Decision::Held;
                }
                Turn::Early | Turn::Next => {}
            }
            if last.is_none() {
                cost += POSITION_BYTES;
            }
        }
        if self.reserved_bytes + cost > self.window_room {
            return Decision::Finish(Outcome::NotWritten(ErrorCode::WindowFull));
        }
        self.reserved_bytes += cost;
        self.add_to_batch(event, is_late);
        Decision::Write { is_late }
    }

    fn add_to_batch(&mut self, event: &Candidate, is_late: bool) {
        if let Some(id) = event.id {
            self.batch_ids
                .push(shorten(id.hash), [id.checksum, event.record]);
        }
        if let (Some(order_by), Some((key, position)), false) =
            (self.order_by, event.position, is_late)
        {
            self.batch_positions.insert(key, position);
            if order_by.contiguous {
                self.reorder
                    .release_up_to(key, position.successor(), false, &mut self.released);
            }
        }
    }

    fn last_position(&self, key: KeyHash) -> Option<Position> {
        if let Some(&position) = self.batch_positions.get(&key) {
            return Some(position);
        }
        // A key that has moved away and back has a position in this window that is not its last.
        let now_seconds = self.now.epoch_seconds();
        let inherited = self.inherited.position(key, now_seconds);
        self.window.position(key, now_seconds).max(inherited)
    }

    fn find_id(&self, hash: u128) -> Option<StoredId> {
        let now_seconds = self.now.epoch_seconds();
        if let Some(stored) = self.window.find(hash, now_seconds) {
            return Some(stored);
        }
        // Its offset is one of another partition than the answer names.
        Some(StoredId {
            offset: UNKNOWN_OFFSET,
            checksum: self.inherited.checksum(hash, now_seconds)?,
        })
    }

    /// Ends waits that are over, until one releases events or fails one. Returns the event that failed.
    pub fn end_next_wait(&mut self) -> Option<(QueuedEvent, Outcome)> {
        let order_by = self.order_by?;
        while self.released.is_empty() {
            let key = self.reorder.next_due(self.now.instant)?;
            let last = self.last_position(key);
            if let WaitEnd::Failed(event, outcome) =
                self.reorder.end_wait(order_by, last, &mut self.released)
            {
                return Some((event, outcome));
            }
        }
        None
    }
}
