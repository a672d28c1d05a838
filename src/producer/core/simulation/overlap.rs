//! When a partition with a distant leader may have several batches in flight, and when it must not.

use std::{sync::Arc, time::Duration};

use super::world::{settings, start_time, topic_state};
use crate::{
    kafka::{PartitionResponse, ProduceResult, ProducerIdAndEpoch},
    model::{Event, Events},
    producer::core::{Action, Now, PendingEvents, ProduceId, Sender, TopicKey},
};

const DISTANT: Duration = Duration::from_millis(20);
const DEADLINE: Duration = Duration::from_millis(500);

struct Sent {
    id: ProduceId,
    producer: ProducerIdAndEpoch,
    records: usize,
}

/// A topic whose one leader answers only when the test says so.
struct Script {
    sender: Sender,
    topic: TopicKey,
    now: Now,
    round_trip: Duration,
    last_producer_id: i64,
}

impl Script {
    fn new(round_trip: Duration) -> Self {
        Self::with_topic(round_trip, 1, 1000)
    }

    fn with_topic(round_trip: Duration, partitions: usize, max_message_bytes: usize) -> Self {
        let now = start_time();
        let mut sender = Sender::new(settings(), now);
        let topic = sender.partitions().add_topic(
            "t".into(),
            topic_state(vec![0; partitions].into_iter(), max_message_bytes),
        );
        Self {
            sender,
            topic,
            now,
            round_trip,
            last_producer_id: 0,
        }
    }

    /// Submits a request whose events take 300 bytes each, and gives the batches that leave in the next 200 ms.
    fn request(&mut self, count: u32) -> Vec<Sent> {
        self.submit(count, 1);
        self.wait(200)
    }

    fn submit(&mut self, count: u32, partitions: u32) {
        let mut events = Events::default();
        for number in 0..count {
            let value = Some(events.intern(&[b'x'; 300]));
            events.push(Event {
                value,
                partition: number % partitions,
                ..Event::default()
            });
        }
        let pending = PendingEvents {
            lease: None,
            events: Arc::new(events),
            indexes: (0..count).collect(),
            topics: [self.topic; 3],
            deadline: self.now.instant + DEADLINE,
            memory: 1,
            free_memory: 1 << 30,
        };
        self.sender.submit(pending, self.now).unwrap();
    }

    fn respond(&mut self, sent: &Sent, response: PartitionResponse) -> Vec<Sent> {
        let result = ProduceResult {
            responses: vec![response],
            throttle: Duration::ZERO,
        };
        self.sender.on_response(sent.id, result, self.now);
        self.wait(120)
    }

    fn wait(&mut self, milliseconds: u32) -> Vec<Sent> {
        let mut sent = Vec::new();
        for _ in 0..milliseconds {
            self.sender.advance(self.now);
            while let Some(action) = self.sender.next_action() {
                match action {
                    Action::Connect {
                        broker,
                        needs_producer_id,
                        ..
                    } => {
                        self.last_producer_id += 1;
                        let producer = ProducerIdAndEpoch {
                            id: self.last_producer_id,
                            epoch: 0,
                        };
                        self.sender.on_connected(
                            broker,
                            self.round_trip,
                            needs_producer_id.then_some(producer),
                        );
                    }
                    Action::Produce { id, produce, .. } => sent.push(Sent {
                        id,
                        producer: produce.batches[0].base_sequence.producer,
                        records: produce
                            .batches
                            .iter()
                            .map(|batch| batch.records.len())
                            .sum(),
                    }),
                    _ => {}
                }
            }
            self.now = self.now.plus(Duration::from_millis(1));
        }
        sent
    }
}

#[test]
fn only_a_distant_leader_gets_a_second_batch_and_under_another_id() {
    let mut near = Script::new(Duration::from_micros(200));
    assert_eq!((near.request(1).len(), near.request(1).len()), (1, 0));

    let mut distant = Script::new(DISTANT);
    let (first, second) = (distant.request(1), distant.request(1));
    assert_ne!(first[0].producer.id, second[0].producer.id);
}

#[test]
fn the_rest_of_a_request_waits_for_its_first_batch() {
    let mut script = Script::new(DISTANT);
    let first = script.request(5);
    assert_eq!(first.len(), 1);
    assert_eq!(
        script
            .respond(&first[0], PartitionResponse::Written(0))
            .len(),
        1
    );
}

#[test]
fn a_full_produce_request_holds_up_none_of_its_partitions() {
    let mut script = Script::with_topic(DISTANT, 12, 1_000_000);
    for _ in 0..70 {
        script.submit(100, 12);
    }
    let sent = script.wait(200);
    assert_eq!(sent.iter().map(|sent| sent.records).sum::<usize>(), 7000);
}

#[test]
fn nothing_overtakes_a_batch_whose_caller_was_told_unknown() {
    let mut script = Script::new(DISTANT);
    let first = script.request(1);
    script.wait(DEADLINE.as_millis() as u32);
    assert_eq!(script.request(1).len(), 0);
    assert_eq!(
        script
            .respond(&first[0], PartitionResponse::Written(0))
            .len(),
        1
    );
}

#[test]
fn the_batch_after_an_abandoned_one_goes_alone_under_its_next_epoch() {
    let mut script = Script::new(DISTANT);
    let (first, second) = (script.request(1), script.request(1));
    script.respond(&first[0], PartitionResponse::Written(0));
    script.respond(&second[0], PartitionResponse::Indeterminate);
    let next = script.request(1);
    assert_eq!(
        next[0].producer,
        ProducerIdAndEpoch {
            epoch: 1,
            ..second[0].producer
        }
    );
    assert_eq!(script.request(1).len(), 0);
}
