//! What a partition makes of a broker's response to a batch, or of its silence.
//!
//! | What happens | On a plain topic |
//! |---|---|
//! | A retriable error or a lost response | The batch goes again with the same numbers. |
//! | The same, for a batch whose newest timestamp is over 30 minutes old | Its events are `unknown`. A broker may have forgotten its producer, and would write a retry twice. |
//! | The deadline passes | Queued events are `not_written`, and those in a batch are `unknown`. |
//! | The broker refuses a batch | Its requests go again in batches of their own, and one that was too large is halved. Only the guilty request fails. |
//! | The broker refuses a retry | The events are `unknown`, since the earlier attempt may be in the log. The partition takes a new epoch. |
//! | The broker expects other numbers | The partition takes a new epoch. The batch goes again if no copy of it can be in the log. |
//! | A batch reaches `abandon_after` | Its events are `unknown`. Once a batch is written under the next epoch, the broker refuses any stale copy. |
//! | The cluster may be another | The producer id is dropped, since that cluster may have given it to someone else. |
//! | A leader moves while a request waits for it | After a second, the batch goes to the new leader too. |
//! | There is no leader, or too few replicas | The partition keeps its events, which end `not_written` and not `unknown`. |
//!
//! An owner leaves no batch in doubt. It fences the partition again, and reads the log.

use std::time::Duration;

use super::{Context, PartitionQueue};
use crate::{
    kafka::PartitionResponse,
    model::{ErrorCode, Outcome, UNKNOWN_OFFSET},
    producer::core::ProduceId,
};

/// After a refusal, the partition gives the metadata cache this long to read the topic's limits again.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// A broker that has not answered in this time may no longer be the leader.
const SUSPECT_LEADER_AFTER: Duration = Duration::from_secs(1);

const INTERRUPTED: Outcome = Outcome::Unknown(ErrorCode::DeliveryInterrupted);

/// Each `number` is that of the producer whose batch is meant.
impl PartitionQueue {
    pub fn on_response(
        &mut self,
        id: ProduceId,
        response: PartitionResponse,
        context: &mut Context,
    ) {
        // The batch may have been given up, or sent to a new leader, while this request was under way.
        let awaiting = self.producers.iter().position(|producer| {
            producer
                .in_flight
                .as_ref()
                .is_some_and(|sent| sent.id == id)
        });
        let Some(number) = awaiting else { return };
        let producer = &mut self.producers[number];
        producer.in_flight = None;
        let Some(batch) = &mut producer.batch else {
            return;
        };

        // A broker's refusal speaks only of the copy that it refuses. An earlier one may be in the log all the same.
        let is_only_copy = !batch.may_be_in_log();
        let is_first_attempt = batch.attempts() == 1;
        if is_first_attempt && response != PartitionResponse::NotSent && !batch.records().is_empty()
        {
            self.counts.batches += 1;
        }
        match response {
            PartitionResponse::Written(offset) => self.on_written(number, offset, context),
            PartitionResponse::AlreadyWritten if self.owned.is_none() => {
                self.on_written(number, UNKNOWN_OFFSET, context)
            }
            PartitionResponse::NotSent if is_first_attempt => self.requeue_batch(number, context),
            PartitionResponse::NotSent => {
                batch.cancel_attempt();
                self.retry_later(number, context);
            }
            PartitionResponse::NotAppended => self.retry_later(number, context),
            PartitionResponse::Retriable => {
                batch.mark_may_be_in_log();
                self.retry_later(number, context);
            }
            PartitionResponse::Refused(code) if is_only_copy => {
                self.on_refused(number, code, context)
            }
            PartitionResponse::OutOfSequence | PartitionResponse::UnknownProducer => {
                if let (PartitionResponse::UnknownProducer, Some(used)) =
                    (response, producer.sequence)
                {
                    context.producer_ids.retire_id(used.producer);
                }
                if is_only_copy {
                    self.requeue_batch(number, context);
                }
                self.start_over(number, context);
            }
            PartitionResponse::Refused(_)
            | PartitionResponse::AlreadyWritten
            | PartitionResponse::Indeterminate => self.start_over(number, context),
        }
    }

    fn on_written(&mut self, number: usize, first_offset: i64, context: &mut Context) {
        let producer = &mut self.producers[number];
        let Some(batch) = producer.batch.take() else {
            return;
        };
        producer.sequence = producer
            .sequence
            .map(|sequence| sequence.after(batch.records().len()));
        producer.has_abandoned_batch = false;
        if let Some(owned) = &mut self.owned {
            owned.on_written(&batch, first_offset, context.now);
        }
        batch.finish_written(first_offset, &mut self.counts, context.requests);
    }

    /// A broker refuses a batch whole, so the guilty request has to be found before anything fails.
    fn on_refused(&mut self, number: usize, code: ErrorCode, context: &mut Context) {
        self.pause_after_failure(context);
        let Some(batch) = &self.producers[number].batch else {
            return;
        };
        let count = batch.records().len();
        let batch_limit = if code.retryable() {
            None
        } else if batch.has_several_requests() {
            Some(usize::MAX)
        } else if code == ErrorCode::EventTooLarge && count > 1 {
            Some(count / 2)
        } else {
            None
        };
        match batch_limit {
            Some(most) => {
                batch.limit_its_requests(most, context.requests);
                self.requeue_batch(number, context);
            }
            None => self.fail_batch(number, Outcome::NotWritten(code), context),
        }
    }

    fn retry_later(&mut self, number: usize, context: &mut Context) {
        let producer = &self.producers[number];
        let Some(batch) = &producer.batch else { return };
        context.doubts.leaders = true;
        self.not_before = context.now.instant + context.settings.retry.after(batch.attempts());
        if batch.records().is_empty() {
            self.requeue_batch(number, context);
        } else if batch.may_be_in_log()
            && (producer.sequence.is_none() || batch.may_be_forgotten(context))
        {
            // A retry is safe only while the broker still knows the batch's numbers. Otherwise it is stored twice.
            self.start_over(number, context);
        }
    }

    /// For a batch that must not be sent again.
    pub(super) fn withdraw_batch(&mut self, number: usize, context: &mut Context) {
        match &self.producers[number].batch {
            Some(batch) if batch.may_be_in_log() => self.start_over(number, context),
            _ => self.requeue_batch(number, context),
        }
    }

    /// Gives up the current numbers. If there is a batch, nothing that a broker could answer would settle it.
    fn start_over(&mut self, number: usize, context: &mut Context) {
        self.counts.new_epochs += 1;
        let producer = &mut self.producers[number];
        let batch_in_doubt = producer.batch_in_doubt();
        let used = producer.sequence.take();
        if let Some(owned) = &mut self.owned {
            // The batch stays: once the partition is fenced, the log says whether it was written.
            owned.request_recovery(batch_in_doubt);
            return;
        }
        if let Some(used) = used {
            context.producer_ids.retire_epoch(used.producer);
        }
        producer.has_abandoned_batch |= producer.batch.is_some();
        self.fail_batch(number, INTERRUPTED, context);
        self.pause_after_failure(context);
    }

    fn pause_after_failure(&mut self, context: &mut Context) {
        self.not_before = context.now.instant + PAUSE_AFTER_FAILURE;
        context.doubts.configs = true;
    }

    fn fail_batch(&mut self, number: usize, outcome: Outcome, context: &mut Context) {
        if let Some(batch) = self.producers[number].batch.take() {
            batch.finish_failed(outcome, context.requests);
        }
    }

    /// Only for a batch that is certainly not in the log.
    pub(super) fn requeue_batch(&mut self, number: usize, context: &mut Context) {
        if let Some(batch) = self.producers[number].batch.take() {
            batch.requeue(&mut self.queue, context.requests);
        }
    }

    /// Does what only the passing of time asks for.
    pub fn on_tick(&mut self, context: &mut Context) {
        for number in 0..self.producers.len() {
            self.abandon_if_overdue(number, context);
            self.retry_if_leader_moved(number, context);
        }
        // A stalled queue must let go of the requests whose deadline has passed.
        while self
            .queue
            .pop_front_if(|queued| context.requests.is_decided(queued.event))
            .is_some()
        {}
        self.waiting.forget_decided(context.requests);
    }

    fn abandon_if_overdue(&mut self, number: usize, context: &mut Context) {
        let producer = &mut self.producers[number];
        let Some(batch) = &producer.batch else { return };
        if context.now.instant < batch.created_at() + context.settings.abandon_after {
            return;
        }
        producer.in_flight = None;
        if producer.sequence.is_some() {
            self.start_over(number, context);
        }
        self.fail_batch(number, INTERRUPTED, context);
    }

    fn retry_if_leader_moved(&mut self, number: usize, context: &mut Context) {
        let Some(sent) = &self.producers[number].in_flight else {
            return;
        };
        if context.now.instant < sent.sent_at + SUSPECT_LEADER_AFTER {
            return;
        }
        context.doubts.leaders = true;
        if context
            .topic
            .leader(self.index)
            .is_some_and(|leader| *leader != sent.broker)
        {
            // The old leader may never answer. Its copy has the same numbers as the retry, so both can arrive.
            self.on_response(sent.id, PartitionResponse::Retriable, context);
        }
    }

    /// The producer ids may now be other producers', so no more may be sent under them.
    pub fn on_cluster_changed(&mut self, context: &mut Context) {
        for number in 0..self.producers.len() {
            let producer = &mut self.producers[number];
            let batch_in_doubt = producer.batch_in_doubt();
            let Some(used) = producer.sequence.take() else {
                continue;
            };
            context.producer_ids.retire_id(used.producer);
            if let Some(owned) = &mut self.owned {
                owned.request_recovery(batch_in_doubt);
            } else if producer.in_flight.is_none() {
                self.fail_batch(number, INTERRUPTED, context);
            } else if let Some(batch) = &mut producer.batch {
                // Its response may still say that it was written. Any other response now ends it.
                batch.mark_may_be_in_log();
            }
        }
    }

    /// Ends every batch, and hands back every event that is certainly not written, for another owner to take.
    pub fn give_up(&mut self, context: &mut Context) {
        self.is_ready = false;
        for producer in std::mem::replace(&mut self.producers, vec![Default::default()]) {
            // Whoever writes next starts at sequence 0 again, which this epoch must not do twice.
            if let Some(used) = producer.sequence {
                context.producer_ids.retire_epoch(used.producer);
            }
            if let Some(batch) = producer.batch {
                batch.finish_failed(INTERRUPTED, context.requests);
            }
        }
        for queued in self.queue.drain(..) {
            context.requests.hand_back(queued.event);
        }
        if let Some(owned) = self.owned.take() {
            for queued in owned.held_events() {
                context.requests.hand_back(queued.event);
            }
        }
    }
}
