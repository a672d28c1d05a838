//! A librdkafka consumer group for `keyway verify`, which shows in which order its members process a topic.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use super::{ClientSettings, Consumer, KafkaError, consumer::ConsumedRecord};

/// Each member takes this much longer over a record than the one before it.
const WORK_STEP: Duration = Duration::from_micros(150);

pub struct ProcessingGroup {
    members: Vec<JoinHandle<Result<(), KafkaError>>>,
    is_stopped: Arc<AtomicBool>,
}

impl ProcessingGroup {
    /// `process` is called on the members' threads.
    pub fn start(
        settings: &ClientSettings,
        group: &str,
        topic: &str,
        members: u32,
        commit_interval: Duration,
        process: impl Fn(ConsumedRecord) + Clone + Send + 'static,
    ) -> Result<Self, KafkaError> {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let mut threads = Vec::new();
        for member in 0..members {
            let mut consumer = Consumer::in_group(settings, group, topic, commit_interval)?;
            let is_stopped = is_stopped.clone();
            let process = process.clone();
            // Only renewing an OAuth token needs the runtime.
            let runtime = tokio::runtime::Handle::current();
            threads.push(std::thread::spawn(move || {
                while !is_stopped.load(Relaxed) {
                    runtime.block_on(consumer.process_next(|record| {
                        std::thread::sleep(WORK_STEP * member);
                        process(record);
                    }))?;
                }
                Ok(())
            }));
        }
        Ok(Self {
            members: threads,
            is_stopped,
        })
    }

    pub async fn stop(self) -> Result<(), KafkaError> {
        self.is_stopped.store(true, Relaxed);
        for member in self.members {
            while !member.is_finished() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            member.join().expect("a member does not panic")?;
        }
        Ok(())
    }
}
