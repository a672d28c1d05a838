//! Rounds that are written whole or not at all, and only while the writer still owns its partitions.
//!
//! Each transaction also commits offsets for the owners' group. Kafka refuses those from a member of an
//! earlier generation, so an owner that was stalled or cut off cannot commit.

use std::{
    ffi::c_int,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::anyhow;
use rdkafka::{Offset, TopicPartitionList, bindings as rd};

use super::{Assignment, Connection, Producer, Report, client::take_error};

/// The longest that one step of a transaction may take.
const STEP: Duration = Duration::from_secs(5);
const STEP_MS: c_int = STEP.as_millis() as c_int;

/// What is committed for one partition.
pub struct Note {
    pub partition: u32,
    pub offset: i64,
    pub text: String,
}

pub struct Transactions {
    pub producer: Producer,
}

impl Transactions {
    /// Also ends whatever transaction an earlier producer of this `id` left open.
    pub fn open(connection: &Connection, id: &str) -> anyhow::Result<Self> {
        let mut settings = connection.producer_settings();
        // A crashed owner's open transaction holds up its successor until this timeout.
        settings.set("transactional.id", id).set("transaction.timeout.ms", "8000").set("socket.timeout.ms", "5000");
        // A transaction that follows another at once is often asked to try again.
        settings
            .set("enable.gapless.guarantee", "false")
            .set("retry.backoff.ms", "1")
            .set("retry.backoff.max.ms", "100");
        let opened = Self { producer: Producer::with_settings(connection, &settings)? };
        // SAFETY: the client is live, and the error is ours to free.
        match unsafe { take_error(rd::rd_kafka_init_transactions(opened.client(), STEP_MS)) } {
            Ok(()) => Ok(opened),
            Err(why) => {
                opened.producer.discard();
                Err(anyhow!("cannot start transactions: {why}"))
            }
        }
    }

    fn client(&self) -> *mut rd::rd_kafka_t {
        self.producer.client.native_ptr()
    }

    pub fn begin(&self) -> anyhow::Result<()> {
        // SAFETY: the client is live, and the error is ours to free.
        unsafe { take_error(rd::rd_kafka_begin_transaction(self.client())) }.map_err(|why| anyhow!(why))
    }

    /// The reports of the waves that were handed over, as far as they come in time.
    pub fn flush(&mut self) -> Vec<(usize, Report)> {
        let (started, mut reports) = (Instant::now(), self.producer.settle(STEP));
        while !self.producer.is_idle() && started.elapsed() < STEP {
            reports.extend(self.producer.settle(Duration::from_millis(10)));
        }
        reports
    }

    /// Must follow the flush: a successor relies on finding the records of any transaction that got past this.
    pub fn fence(&self, topic: &str, notes: &[Note], assignment: &Arc<Assignment>) -> anyhow::Result<()> {
        let mut offsets = TopicPartitionList::new();
        for note in notes {
            let mut entry = offsets.add_partition(topic, note.partition as i32);
            entry.set_offset(Offset::Offset(note.offset))?;
            entry.set_metadata(&note.text);
        }
        // librdkafka can overrun this call's timeout without end when the group's coordinator dies, so it is left
        // behind on a thread. That is safe: its transaction is then never asked to commit.
        let (client, assignment, (done, finished)) =
            (self.producer.client.clone(), assignment.clone(), mpsc::channel());
        std::thread::Builder::new().name("fence".into()).spawn(move || {
            let (handle, proof) = (client.native_ptr(), assignment.proof.as_ptr());
            // SAFETY: the client, the list and the proof are live, and the error is ours to free.
            done.send(unsafe {
                take_error(rd::rd_kafka_send_offsets_to_transaction(handle, offsets.ptr(), proof, STEP_MS))
            })
            .ok();
        })?;
        finished
            .recv_timeout(STEP)
            .unwrap_or(Err("the group's coordinator does not answer".into()))
            .map_err(|why| anyhow!(why))
    }

    /// After an error here, the transaction may or may not be committed.
    pub fn commit(&self) -> anyhow::Result<()> {
        // SAFETY: the client is live, and the error is ours to free. rdkafka's own commit would wait 100 ms.
        unsafe { take_error(rd::rd_kafka_commit_transaction(self.client(), STEP_MS)) }.map_err(|why| anyhow!(why))
    }
}
