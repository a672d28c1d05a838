//! The last checks before a request is queued. A refused batch costs its lane a pause and its requests a second
//! try, so whatever the broker would refuse is refused here.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use tokio::sync::oneshot;

use super::{Permit, Topic, View, lane::Parcel, request::Request, worker::Arrival};
use crate::model::{BATCH_OVERHEAD, Event, Events, Outcome, RequestError, Target, Via, reject};

/// The topics that one request can write to.
#[derive(Clone)]
pub struct Targets {
    pub own: Arc<Topic>,
    pub dead_letter: Option<Arc<Topic>>,
    pub schema_changes: Option<Arc<Topic>>,
}

impl Targets {
    pub fn get(&self, target: Target) -> &Arc<Topic> {
        let side = match target {
            Target::Own => &None,
            Target::DeadLetter => &self.dead_letter,
            Target::SchemaChanges => &self.schema_changes,
        };
        side.as_ref().unwrap_or(&self.own)
    }

    /// Checks each event against its topic in Kafka. A dry run checks what it can while Kafka is away.
    pub fn check(&self, batch: &Events, is_dry_run: bool) -> Result<(), RequestError> {
        let now_ms = jiff::Timestamp::now().as_millisecond();
        for run in batch.list.chunk_by(|a, b| a.target == b.target) {
            let topic = self.get(run[0].target);
            let view = topic.view.load();
            if let (Err(error), false) = (&view.facts, is_dry_run) {
                return Err(error.clone());
            }
            run.iter().try_for_each(|event| {
                check(event, topic, &view, now_ms).map_err(|error| error.at_event(event.message))
            })?;
        }
        Ok(())
    }

    /// Cuts a checked batch into one parcel for each lane, unless one of those lanes holds too much.
    pub(super) fn pack(
        &self,
        batch: Events,
        permit: Permit,
        times: Range<Instant>,
    ) -> Result<Packed, RequestError> {
        let (request, answered) = Request::new(self.own.clone(), batch, permit, times);
        let (request, free) = (Arc::new(request), self.own.account.budget.free());
        let lane_of = |index: &u32| {
            let event = &request.batch.list[*index as usize];
            (event.target, event.partition)
        };
        let (mut parcels, mut start) = (Vec::new(), 0);
        for indexes in request.by_lane.chunk_by(|a, b| lane_of(a) == lane_of(b)) {
            let (target, partition) = lane_of(&indexes[0]);
            let topic = self.get(target);
            let stats = topic.view.load().lanes[partition as usize].clone();
            // A lane may pin no more than is left free, so a dead partition leaves room for the others.
            let pinned = stats.pinned.load(Relaxed);
            if pinned > 0 && pinned + request.permit.bytes() > free {
                reject!(
                    Overloaded,
                    "partition {partition} has used its share of limits.memory; nothing was written"
                );
            }
            parcels.push((
                topic.clone(),
                Parcel::new(request.clone(), start..start + indexes.len(), stats),
            ));
            start += indexes.len();
        }
        Ok(Packed {
            request,
            parcels,
            answered,
        })
    }
}

pub(super) struct Packed {
    pub request: Arc<Request>,
    pub parcels: Arrival,
    pub answered: oneshot::Receiver<Vec<Outcome>>,
}

fn check(event: &Event, topic: &Topic, view: &View, now_ms: i64) -> Result<(), RequestError> {
    let (limits, name, partition) = (&view.limits, &topic.name, event.partition);
    let size = BATCH_OVERHEAD + event.wire_size();
    if size > limits.max_message_bytes {
        let (own, limit) = (event.size, limits.max_message_bytes);
        reject!(
            EventTooLarge,
            "it has {own} bytes, {size} with Kafka's framing, over max.message.bytes of {limit} on `{name}`"
        );
    }
    if limits.compacted && event.key.is_none() {
        reject!(
            MissingKey,
            "it has no key, which the compacted topic `{name}` requires"
        );
    }
    let ahead = if event.timestamp == 0 {
        0
    } else {
        event.timestamp - now_ms
    };
    for (distance, side, limit) in [
        (-ahead, "before", limits.timestamp_before_ms),
        (ahead, "after", limits.timestamp_after_ms),
    ] {
        if distance > limit {
            reject!(
                InvalidTimestamp,
                "`timestamp` is {distance} ms {side} now, over message.timestamp.{side}.max.ms of {limit}"
            );
        }
    }
    match view.actual_partitions() {
        Some(count) if partition >= count && event.via == Via::Caller => {
            reject!(
                InvalidPartition,
                "`partition` is {partition}, but `{name}` has {count} partitions"
            )
        }
        Some(count) if partition >= count => Err(topic.unavailable(&format!(
            "it has {count} partitions, and the routing needs partition {partition}"
        ))),
        _ => Ok(()),
    }
}
