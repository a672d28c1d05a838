//! Writes to a topic under a producer id and epoch that a fence has given, beside whatever else writes to it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Producer,
    core::{DedupWindow, FilterSettings, Recovered, Recovery, TopicKey},
};
use crate::{
    config::OnIdConflict,
    kafka::{CachedTopic, ProducerIdAndEpoch},
    tasks,
};

/// Each submission has a lease of its own, so the partitions need none.
const FOR_GOOD: Duration = Duration::from_secs(365 * 86_400);

pub struct FencedWriter {
    producer: Producer,
    pub key: TopicKey,
    in_doubt: watch::Receiver<bool>,
}

impl FencedWriter {
    /// `fenced_as` has written a marker to each of `partitions`.
    pub async fn start(
        producer: &Producer,
        topic: &Arc<CachedTopic>,
        label: &str,
        partitions: Vec<u32>,
        fenced_as: ProducerIdAndEpoch,
    ) -> Self {
        let (doubt, in_doubt) = watch::channel(false);
        let writer = Self {
            producer: producer.clone(),
            key: producer.add_topic(topic.clone(), label).await,
            in_doubt,
        };
        let key = writer.key;
        producer.tell(|partitions, _| partitions.count_fenced_writer(1));
        let started = Mutex::new(BTreeSet::new());
        let handle = producer.clone();
        let on_recovery = move |request: Recovery| {
            // Starting the same epoch's sequence again would have new batches taken for old ones.
            if !started.lock().insert(request.partition) {
                doubt.send_replace(true);
                return;
            }
            let recovered = Recovered {
                producer: fenced_as,
                window: DedupWindow::new(Duration::ZERO, 0),
                topic_id: request.topic_id,
                is_new_log: false,
                batch_offset: None,
                predecessor_stops_at: None,
            };
            handle.tell(move |partitions, now| {
                partitions.on_recovered(key, request.partition, request.id, recovered, now)
            });
        };
        producer
            .set_recovery(key, Some(Box::new(on_recovery)))
            .await;
        producer.tell(move |queues, now| {
            let no_filters = FilterSettings {
                order_by: None,
                window: Duration::ZERO,
                window_memory: 0,
                on_id_conflict: OnIdConflict::Reject,
            };
            queues.set_filters(key, Some(no_filters));
            queues.assign(key, &partitions, true, now);
            queues.extend_lease(key, now.instant + FOR_GOOD, now);
        });
        writer
    }

    /// Ends once only a new fence can settle what has been written.
    pub async fn falls_in_doubt(&mut self) {
        self.in_doubt
            .wait_for(|is_in_doubt| *is_in_doubt)
            .await
            .ok();
    }
}

impl Drop for FencedWriter {
    fn drop(&mut self) {
        let producer = self.producer.clone();
        let key = self.key;
        tasks::spawn_supervised("fenced writer", async move {
            producer.remove_topic(key).await;
            producer.tell(|partitions, _| partitions.count_fenced_writer(-1));
        });
    }
}
