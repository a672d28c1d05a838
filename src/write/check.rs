//! The last checks before a request is queued.
//!
//! A batch that the broker refuses costs its partition a pause, and the other requests in it a second try. So
//! whatever the broker would refuse is rejected here.

use std::{
    cell::{OnceCell, RefCell},
    sync::Arc,
};

use arc_swap::Guard;

use crate::{
    kafka::TopicState,
    model::{
        BATCH_OVERHEAD, DEFERRED_HEADER_BYTES, Event, Events, RequestError, Target, Via, reject,
    },
    system,
    topics::{ServedTopic, Topic},
    write::{budget::Permit, pipeline::Admission},
};

/// Checks each event against its topic in Kafka. A dry run checks what it can while Kafka is away.
pub fn against_kafka(
    served: &ServedTopic,
    events: &Events,
    is_dry_run: bool,
) -> Result<(), RequestError> {
    for run in events.list.chunk_by(|a, b| a.target == b.target) {
        let check = Check::new(served, run[0].target);
        match &check.state.description {
            Err(_) if is_dry_run => {}
            Err(error) => return Err(error.clone()),
            Ok(_) if run[0].target == Target::Own => served.check_available(&check.state)?,
            Ok(_) => {}
        }
        for event in run {
            check
                .event(event)
                .map_err(|error| error.at_event(event.message))?;
        }
    }
    Ok(())
}

/// The memory budget and the topic's limits, as decoding meets them.
pub struct WhileDecoding<'a> {
    check: Check<'a>,
    permit: RefCell<&'a mut Permit>,
}

impl<'a> WhileDecoding<'a> {
    pub fn new(served: &'a ServedTopic, permit: &'a mut Permit) -> Self {
        Self {
            check: Check::new(served, Target::Own),
            permit: RefCell::new(permit),
        }
    }

    pub fn writable(&self) -> &[bool] {
        &self.check.state.writable
    }
}

impl Drop for WhileDecoding<'_> {
    fn drop(&mut self) {
        self.permit.get_mut().release_working_memory();
    }
}

impl Admission for WhileDecoding<'_> {
    fn reserve(&self, events: &Events, record_bytes: usize) -> Result<(), RequestError> {
        self.permit.borrow_mut().cover_decoded(events, record_bytes)
    }

    fn reserve_working_memory(&self, bytes: usize) -> Result<(), RequestError> {
        self.permit.borrow_mut().cover_working_memory(bytes)
    }

    fn check(&self, event: &Event) -> Result<(), RequestError> {
        self.check.event(event)
    }
}

struct Check<'a> {
    topic: &'a Topic,
    state: Guard<Arc<TopicState>>,
    /// Read at the first event that has a timestamp. Most requests have none.
    now_ms: OnceCell<i64>,
    /// On a topic with a window, how much longer than the window Kafka keeps a record.
    spare_retention_ms: Option<i64>,
    /// An event that fits only without the header of a deferred one could be accepted and then never be copied.
    reserved_bytes: usize,
}

impl<'a> Check<'a> {
    fn new(served: &'a ServedTopic, target: Target) -> Self {
        let topic = served.targets.get(target);
        let state = topic.cached().borrow_state();
        let owner_settings = served.owner_settings().filter(|_| target == Target::Own);
        let spare_retention_ms =
            owner_settings.and_then(|settings| settings.spare_retention_ms(&state.limits).ok());
        Self {
            topic,
            state,
            now_ms: OnceCell::new(),
            spare_retention_ms,
            reserved_bytes: if target == Target::Own && served.overflow.is_some() {
                DEFERRED_HEADER_BYTES
            } else {
                0
            },
        }
    }

    fn event(&self, event: &Event) -> Result<(), RequestError> {
        let name = self.topic.name();
        let limit = self.state.limits.max_message_bytes;
        let size = BATCH_OVERHEAD + event.wire_size() + self.reserved_bytes;
        if size > limit {
            reject!(
                EventTooLarge,
                "it has {} bytes, {size} with Kafka's framing, over max.message.bytes of {limit} on `{name}`",
                event.size
            );
        }
        if self.state.limits.compacted && event.key.is_none() {
            reject!(
                MissingKey,
                "it has no key, which the compacted topic `{name}` requires"
            );
        }
        if event.timestamp != 0 {
            self.timestamp(event.timestamp)?;
        }
        if event.via == Via::Caller
            && let Some(count) = self.state.partition_count()
            && event.partition >= count
        {
            reject!(
                InvalidPartition,
                "`partition` is {}, but `{name}` has {count} partitions",
                event.partition
            );
        }
        Ok(())
    }

    fn timestamp(&self, timestamp: i64) -> Result<(), RequestError> {
        let limits = &self.state.limits;
        let age = self.now_ms.get_or_init(system::epoch_ms) - timestamp;
        for (distance, side, limit) in [
            (age, "before", limits.timestamp_before_ms),
            (-age, "after", limits.timestamp_after_ms),
        ] {
            if distance > limit {
                reject!(
                    InvalidTimestamp,
                    "`timestamp` is {distance} ms {side} now, over message.timestamp.{side}.max.ms of {limit}"
                );
            }
        }
        // Kafka deletes a segment by its newest timestamp, so it would acknowledge this event and could drop it at once.
        if let Some(retention_ms) = limits.retention_ms
            && !limits.uses_log_append_time
            && age > retention_ms
        {
            reject!(
                InvalidTimestamp,
                "`timestamp` is {age} ms old, over the topic's retention.ms of {retention_ms}, so Kafka could delete it at once; raise that, or leave the timestamp out"
            );
        }
        if let Some(spare_ms) = self.spare_retention_ms.filter(|&spare_ms| age > spare_ms) {
            reject!(
                InvalidTimestamp,
                "`timestamp` is over {spare_ms} ms old, so Kafka could erase it within `window`"
            );
        }
        Ok(())
    }
}
