//! Callers that follow the manual: they send a key's events in order, and send again what is not known to be written.

use std::{rc::Rc, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join;
use http::HeaderMap;
use tokio::time::{sleep, timeout};

use super::{
    judge::EventId,
    scenario::{Kind, REPLICAS, REQUEST_TIMEOUT, TOPIC, Trouble, key_name},
    world::{World, millis, one_in},
};
use crate::{
    formats::Form,
    model::{ErrorCode, Outcome, Queue},
    server::gateway::Gateway,
    system,
    write::{self, Options, Request},
};

/// What a caller learns of one event, with the partition that the answer names, or the number of its queue.
pub type Told = (Outcome, u32);

const NO_ANSWER: Told = (Outcome::Unknown(ErrorCode::DeliveryInterrupted), 0);

/// One caller has these keys to itself.
pub async fn run(world: Rc<World>, keys: [usize; 2]) {
    world.busy_callers.set(world.busy_callers.get() + 1);
    let caller = Caller { world: &world };
    let mut last = [0; 2];
    // Some keys are quiet, so that a partition can stand still from one move to the next.
    let longest_pause = || {
        // Where there is `pace`, each floods for a while.
        let shift = if world.scenario.has_overflow {
            world.elapsed().as_secs() as usize / 12
        } else {
            0
        };
        [150, 400, 2500][(keys[0] / 2 + shift) % 3]
    };
    while !world.callers_stop.get() {
        sleep(millis(1..longest_pause())).await;
        let mut next = |which: usize| {
            last[which] += 1;
            EventId {
                key: keys[which],
                number: last[which],
            }
        };
        let which = fastrand::usize(..2);
        match world.scenario.kind {
            Kind::Plain | Kind::ExactlyOnce => {
                let events = (0..fastrand::usize(1..4))
                    .map(|_| next(fastrand::usize(..2)))
                    .collect();
                caller.deliver(events).await
            }
            Kind::Counted | Kind::Timed => {
                let earlier = next(which);
                let later = vec![next(which), next(1 - which)];
                caller.deliver_out_of_order(earlier, later).await
            }
        }
        // An old event comes again, as from a queue that has lost its acknowledgement.
        if world.scenario.has_ids() && last[which] > 0 && one_in(2) {
            let number = fastrand::u64(1..=last[which]);
            caller
                .deliver(vec![EventId {
                    key: keys[which],
                    number,
                }])
                .await;
        }
    }
    world.busy_callers.set(world.busy_callers.get() - 1);
}

struct Caller<'a> {
    world: &'a Rc<World>,
}

impl Caller<'_> {
    /// The earlier event comes within `wait` of the later ones.
    async fn deliver_out_of_order(&self, earlier: EventId, later: Vec<EventId>) {
        let wait = self.world.scenario.wait.as_millis() as u64;
        let delayed = async {
            sleep(millis(0..wait * 3 / 4)).await;
            self.deliver(vec![earlier]).await
        };
        join(self.deliver(later), delayed).await;
    }

    async fn deliver(&self, mut events: Vec<EventId>) {
        let is_final =
            |outcome: Outcome| outcome.failure().is_none_or(|code| code == ErrorCode::Late);
        while !events.is_empty() {
            let mut told = self.send(&events).await.into_iter();
            events.retain(|_| !is_final(told.next().unwrap().0));
            if !events.is_empty() {
                sleep(millis(20..400)).await;
            }
        }
    }

    async fn send(&self, events: &[EventId]) -> Vec<Told> {
        let world = self.world;
        let only_replica = world.faults.only_replica.get();
        let machine = &world.machines[only_replica.unwrap_or(fastrand::usize(..REPLICAS))];
        if !machine.takes_requests.get() {
            return vec![(Outcome::NotWritten(ErrorCode::KafkaUnavailable), 0); events.len()];
        }
        let sent_at = system::now();
        let sent = world.history.borrow_mut().on_sent(events);
        let body = Vec::from(events);
        let answered = machine.call(world, move |gateway| async move {
            publish(&gateway, &body).await
        });
        let is_calm = matches!(
            world.scenario.trouble,
            Trouble::None | Trouble::StuckPartition
        );
        let patience = if !is_calm && one_in(3) {
            millis(500..2500)
        } else {
            REQUEST_TIMEOUT + Duration::from_millis(200)
        };
        let answer = timeout(patience, answered).await;
        let was_frozen = machine.thawed_at.get() > sent_at;
        if answer.is_err() && patience > REQUEST_TIMEOUT && !was_frozen {
            world.fail(format!(
                "replica {} does not answer for {events:?} in time",
                machine.number
            ));
        }
        let is_lost = world.faults.loses_answers.get() && one_in(20);
        let told = answer.ok().and_then(Result::ok).filter(|_| !is_lost);
        let told = told.unwrap_or_else(|| vec![NO_ANSWER; events.len()]);
        world.trace(|| {
            format!(
                "replica {} answers {events:?} with {told:?} after {:?}",
                machine.number,
                system::elapsed(sent_at)
            )
        });
        world
            .history
            .borrow_mut()
            .on_told(world, sent, events, &told);
        told
    }
}

async fn publish(gateway: &Arc<Gateway>, events: &[EventId]) -> Vec<Told> {
    let line = |event: &EventId| {
        format!(
            "{{\"k\":\"{}\",\"n\":{}}}\n",
            key_name(event.key),
            event.number
        )
    };
    let request = Request {
        topic: TOPIC,
        headers: HeaderMap::new(),
        options: Ok(Options::of(Form::Events)),
        access: None,
    };
    let body = Bytes::from(String::from_iter(events.iter().map(line)));
    match write::publish(gateway, request, body).await {
        Ok(published) => {
            let partitions = published.parts[0]
                .events
                .list
                .iter()
                .map(|event| event.queue.map_or(event.partition, Queue::number));
            published.outcomes().zip(partitions).collect()
        }
        Err(error) => vec![(Outcome::NotWritten(error.code), 0); events.len()],
    }
}
