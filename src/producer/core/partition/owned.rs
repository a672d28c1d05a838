//! What it takes to be the only writer of a partition: a fence, a window that matches the log, and a lease.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Context, QueuedEvent, batch::ProducerBatch};
use crate::{
    kafka::{BaseSequence, ProducerIdAndEpoch, TopicId},
    producer::core::{
        Now, TopicKey,
        broker::BatchKind,
        filters::{DedupWindow, FilterSettings, Filters, Inherited, ReorderBuffer, Room},
    },
};

/// Kafka drops a transactional id after seven days without a transaction, and then gives out another producer id,
/// whose marker would not fence this one. So the fence is renewed after between one and two times this long.
const RENEW_FENCE_AFTER: Duration = Duration::from_secs(12 * 3600);

/// An incomplete window does not know how many keys it has, so it may turn out not to fit after all.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecoveryId(pub(in crate::producer::core) u64);

/// A request to fence a partition, and then to bring its window up to the marker.
pub struct Recovery {
    pub id: RecoveryId,
    pub topic: TopicKey,
    pub partition: u32,
    /// The life of the topic that the window describes.
    pub topic_id: Option<TopicId>,
    /// `None` if it must be rebuilt from its start.
    pub window: Option<DedupWindow>,
    /// Whether the topic has been deleted and made again, so that the group's offsets describe another log.
    pub is_new_log: bool,
    /// The numbers of a batch that may or may not be in the log.
    pub batch_in_doubt: Option<BaseSequence>,
    /// Whether this is the first recovery since another replica may have owned the partition.
    pub is_takeover: bool,
}

pub struct Recovered {
    pub producer: ProducerIdAndEpoch,
    pub window: DedupWindow,
    /// As the leader knows it.
    pub topic_id: Option<TopicId>,
    /// Whether the log is another than the one that this replica had read before.
    pub is_new_log: bool,
    /// Where the batch in doubt is, if it is in the log.
    pub batch_offset: Option<i64>,
    /// When the former owner must have stopped sending, unless it has said that it has.
    pub predecessor_stops_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    NeedsRecovery,
    Recovering(RecoveryId),
    Fenced,
}

pub struct OwnedPartition {
    settings: Arc<FilterSettings>,
    phase: Phase,
    /// `None` while a recovery has it, or before the first.
    window: Option<DedupWindow>,
    /// What the window took when a recovery took it away, so that it stays charged.
    lent_window_bytes: usize,
    /// What the window that a recovery is building has stored so far.
    read_bytes: usize,
    recovered_at: Instant,
    reorder: ReorderBuffer,
    batch_in_doubt: Option<BaseSequence>,
    is_new_log: bool,
    is_takeover: bool,
    /// A fence can be forgotten by the broker, so an owner also stops by its own clock unless the group confirms it.
    lease_until: Option<Instant>,
    /// Set while the group rebalances: the undecided batch is finished, and no new one is begun.
    is_draining: bool,
    predecessor_stops_at: Option<Instant>,
    log_checked_at: Instant,
    renew_at: Instant,
}

impl OwnedPartition {
    pub fn new(settings: Arc<FilterSettings>, now: Instant) -> Self {
        Self {
            settings,
            phase: Phase::NeedsRecovery,
            window: None,
            lent_window_bytes: 0,
            read_bytes: 0,
            recovered_at: now,
            reorder: ReorderBuffer::default(),
            batch_in_doubt: None,
            is_new_log: false,
            is_takeover: true,
            lease_until: None,
            is_draining: false,
            predecessor_stops_at: None,
            log_checked_at: now,
            renew_at: now,
        }
    }

    pub fn set_settings(&mut self, settings: Arc<FilterSettings>) {
        self.settings = settings;
    }

    /// The window, while it matches the log.
    pub fn window(&self) -> Option<&DedupWindow> {
        self.window.as_ref().filter(|_| self.phase == Phase::Fenced)
    }

    pub fn window_bytes(&self) -> usize {
        self.window.as_ref().map_or(
            self.lent_window_bytes.max(self.read_bytes),
            DedupWindow::bytes,
        )
    }

    /// The memory that the window really takes, which is less than its charge if it is incomplete.
    pub fn stored_bytes(&self) -> usize {
        self.window
            .as_ref()
            .map_or(self.read_bytes, DedupWindow::stored_bytes)
    }

    pub fn set_read_bytes(&mut self, id: RecoveryId, bytes: usize) {
        if self.phase == Phase::Recovering(id) {
            self.read_bytes = bytes;
        }
    }

    /// Whether this replica is known to be the only one that can write to the partition just now.
    pub fn is_only_writer(&self, now: Instant) -> bool {
        self.phase == Phase::Fenced && self.lease_until.is_some_and(|until| now < until)
    }

    pub fn awaits(&self, id: RecoveryId) -> bool {
        self.phase == Phase::Recovering(id)
    }

    pub(super) fn take_out_waiting(
        &mut self,
        is_wanted: impl Fn(&QueuedEvent) -> bool,
    ) -> Vec<QueuedEvent> {
        self.reorder.take_out(is_wanted)
    }

    pub fn held_events(&self) -> impl Iterator<Item = &QueuedEvent> {
        self.reorder.events()
    }

    pub fn holds_events(&self) -> bool {
        !self.reorder.is_empty()
    }

    pub fn has_wait_ended(&self, now: Instant) -> bool {
        self.reorder.next_due(now).is_some()
    }

    pub fn has_predecessor_stopped(&self, now: Instant) -> bool {
        self.predecessor_stops_at
            .is_none_or(|stops_at| now >= stops_at)
    }

    pub fn extend_lease(&mut self, until: Instant) {
        self.lease_until = Some(until);
        self.is_draining = false;
    }

    pub fn drain(&mut self) {
        self.is_draining = true;
    }

    pub fn end_lease(&mut self) {
        self.lease_until = None;
    }

    pub fn may_send(&self, kind: BatchKind, now: Instant) -> bool {
        self.is_only_writer(now) && !(self.is_draining && kind == BatchKind::New)
    }

    /// A batch of old events can make the broker forget the producer, and with it the fence.
    pub(super) fn must_wait_for_predecessor(
        &self,
        batch: &ProducerBatch,
        context: &Context,
    ) -> Option<Instant> {
        self.predecessor_stops_at
            .filter(|&stops_at| context.now.instant < stops_at && batch.may_be_forgotten(context))
    }

    pub(super) fn filters<'a>(
        &'a mut self,
        inherited: &'a Inherited,
        room: Room,
        now: Now,
    ) -> Option<Filters<'a>> {
        let window = self.window.as_ref()?;
        Some(Filters::new(
            &self.settings,
            window,
            inherited,
            &mut self.reorder,
            self.log_checked_at,
            room,
            now,
        ))
    }

    pub(super) fn on_written(&mut self, batch: &ProducerBatch, first_offset: i64, now: Now) {
        self.batch_in_doubt = None;
        // A recovery that is due will read these records from the log.
        let Some(window) = self.window.as_mut().filter(|_| self.phase == Phase::Fenced) else {
            return;
        };
        if first_offset < window.next_offset() {
            // Offsets only grow, so this is not the log that the window was built from.
            self.forget_window();
            self.request_recovery(None);
            return;
        }
        self.log_checked_at = batch.created_at();
        window.prefetch(batch.records().id_hashes());
        for (record, offset) in batch.records().iter().zip(first_offset..) {
            if let Some(header) = batch.records().once_header(&record) {
                // Only a position is remembered by its key, which has left the CPU's cache by now.
                let key = header
                    .identity
                    .position
                    .and_then(|_| record.events.key(record.event));
                window.remember(key, header, offset, now.epoch_seconds());
            }
        }
    }

    /// A recovery that is under way is started again, since its marker may be older than the reason for this one.
    pub fn request_recovery(&mut self, batch_in_doubt: Option<BaseSequence>) {
        self.phase = Phase::NeedsRecovery;
        self.batch_in_doubt = batch_in_doubt.or(self.batch_in_doubt);
    }

    pub fn mark_takeover(&mut self) {
        self.is_takeover = true;
    }

    pub(super) fn forget_window(&mut self) {
        self.window = None;
        self.lent_window_bytes = 0;
        self.read_bytes = 0;
        self.is_new_log = true;
    }

    /// The caller fills in the topic and the partition.
    pub(super) fn start_recovery(&mut self, id: RecoveryId, now: Instant) -> Option<Recovery> {
        if self.phase != Phase::NeedsRecovery {
            return None;
        }
        self.phase = Phase::Recovering(id);
        self.log_checked_at = now;
        self.lent_window_bytes = self.window_bytes();
        // An incomplete window is read anew. It stays charged, or other partitions would take the room that it needs.
        self.window.take_if(|window| !window.is_complete());
        self.read_bytes = self.window.as_ref().map_or(0, DedupWindow::stored_bytes);
        Some(Recovery {
            id,
            topic: TopicKey::default(),
            partition: 0,
            topic_id: None,
            window: self.window.take(),
            is_new_log: self.is_new_log,
            batch_in_doubt: self.batch_in_doubt,
            is_takeover: self.is_takeover,
        })
    }

    /// Says whether this is the recovery that is awaited.
    pub(super) fn on_recovered(
        &mut self,
        id: RecoveryId,
        recovered: Recovered,
        now: Instant,
    ) -> bool {
        if self.phase != Phase::Recovering(id) {
            return false;
        }
        self.phase = Phase::Fenced;
        self.window = Some(recovered.window);
        self.recovered_at = now;
        self.batch_in_doubt = None;
        self.is_new_log = false;
        self.is_takeover = false;
        self.predecessor_stops_at = self
            .predecessor_stops_at
            .max(recovered.predecessor_stops_at);
        // Spread out, so that the partitions of a replica do not all pause at once.
        self.renew_at = now + RENEW_FENCE_AFTER.mul_f32(1.0 + fastrand::f32());
        true
    }

    /// Frees what has left the window. Says whether a recovery is due: to renew the fence, or to read an incomplete
    /// window that would now fit.
    pub fn tidy(&mut self, has_room: bool, now: Now) -> bool {
        if let Some(window) = &mut self.window {
            window.expire(now.epoch_seconds());
        }
        if self.reorder.is_empty() {
            // Only the timers of events that have been released are left.
            self.reorder = ReorderBuffer::default();
        }
        let could_be_completed = has_room
            && self.window().is_some_and(|window| !window.is_complete())
            && now.instant >= self.recovered_at + READ_AGAIN_AFTER;
        self.phase == Phase::Fenced && (now.instant >= self.renew_at || could_be_completed)
    }
}
