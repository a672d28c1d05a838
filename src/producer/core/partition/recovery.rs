//! How an owned partition's queue goes through a fence and a reading of the log.

use super::{
    Context, OwnedPartition, PartitionQueue, QueuedEvent, Recovered, Recovery, RecoveryId,
    batch::ProducerBatch,
};
use crate::{kafka::BaseSequence, producer::core::Action};

/// An owner writes with the one producer that its transactional id gives it.
const OWNER: usize = 0;

impl PartitionQueue {
    pub fn owned(&self) -> Option<&OwnedPartition> {
        self.owned.as_ref()
    }

    pub fn owned_mut(&mut self) -> Option<&mut OwnedPartition> {
        self.owned.as_mut()
    }

    /// What the window takes, with what the undecided batch will add to it.
    pub fn window_bytes(&self) -> usize {
        let Some(owned) = &self.owned else { return 0 };
        owned.window_bytes()
            + self.producers[OWNER]
                .batch
                .as_ref()
                .map_or(0, ProducerBatch::reserved_window_bytes)
    }

    pub fn take_ownership(&mut self, owned: OwnedPartition, context: &mut Context) {
        self.give_up(context);
        self.owned = Some(owned);
    }

    /// Fences and reads again, since someone else may have written. The window may be kept unless the log is new.
    pub fn recover(&mut self, keeps_window: bool) {
        let Some(owned) = &mut self.owned else { return };
        owned.request_recovery(self.producers[OWNER].batch_in_doubt());
        if !keeps_window {
            owned.forget_window();
        }
    }

    /// Hands back the events of leaving keys that wait for their turn under `order_by`.
    pub fn hand_back_waiting(&mut self, context: &mut Context) {
        let Some(owned) = &mut self.owned else { return };
        let is_leaving = |queued: &QueuedEvent| {
            let request = context.requests.if_queued(queued.event);
            request.is_some_and(|request| request.event(queued.event.slot).is_leaving)
        };
        for queued in owned.take_out_waiting(is_leaving) {
            context.requests.hand_back(queued.event);
        }
    }

    /// Starts the recovery that was asked for, once no response is awaited.
    pub fn start_recovery(&mut self, id: RecoveryId, context: &mut Context) {
        if self.producers[OWNER].in_flight.is_some() {
            return;
        }
        if let Some(recovery) = self
            .owned
            .as_mut()
            .and_then(|owned| owned.start_recovery(id, context.now.instant))
        {
            self.producers[OWNER].sequence = None;
            context.actions.push_back(Action::Recover(Recovery {
                topic: self.topic_key,
                partition: self.index,
                topic_id: context.topic_id,
                ..recovery
            }));
        }
    }

    pub fn on_recovered(&mut self, id: RecoveryId, recovered: Recovered, context: &mut Context) {
        let producer = recovered.producer;
        let batch_offset = recovered.batch_offset;
        if !self
            .owned
            .as_mut()
            .is_some_and(|owned| owned.on_recovered(id, recovered, context.now.instant))
        {
            return;
        }
        self.producers[OWNER].sequence = Some(BaseSequence::start(producer));
        match (self.producers[OWNER].batch.take(), batch_offset) {
            (Some(batch), Some(offset)) => {
                batch.finish_written(offset, &mut self.counts, context.requests)
            }
            (Some(batch), None) => batch.requeue(&mut self.queue, context.requests),
            (None, _) => {}
        }
    }
}
