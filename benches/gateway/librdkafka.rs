//! The producer on librdkafka. One thread writes for all the callers, and another polls for acknowledgements.

use std::{
    fs,
    io::{Write, stdin, stdout},
    sync::{
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    time::{Duration, Instant},
};

use rdkafka::{
    ClientConfig, ClientContext,
    producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer},
};

use crate::{baseline::Keyed, native::Arguments};

struct Acknowledgements {
    /// For each caller, how many events it waits for.
    open_events: Vec<AtomicUsize>,
    answered: mpsc::Sender<usize>,
}

impl ClientContext for Acknowledgements {}

impl ProducerContext for Acknowledgements {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult, caller: usize) {
        if let Err((error, _)) = result {
            eprintln!("an event was not written: {error}");
            std::process::exit(1);
        }
        if self.open_events[caller].fetch_sub(1, SeqCst) == 1 {
            self.answered.send(caller).ok();
        }
    }
}

struct Callers<'a> {
    arguments: &'a Arguments,
    producer: ThreadedProducer<Acknowledgements>,
    answered: mpsc::Receiver<usize>,
    /// Keys and values.
    records: Vec<(&'a str, &'a str)>,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let content = fs::read_to_string(&arguments.file)?;
    let mut records = Vec::new();
    for line in content.lines() {
        records.push((serde_json::from_str::<Keyed>(line)?.k, line));
    }
    let (sender, answered) = mpsc::channel();
    let open_events = (0..arguments.callers)
        .map(|_| AtomicUsize::new(0))
        .collect();
    let producer = ClientConfig::new()
        .set("bootstrap.servers", &arguments.brokers)
        .set("enable.idempotence", "true")
        .set(
            "linger.ms",
            (f64::from(arguments.linger_us) / 1e3).to_string(),
        )
        .set("partitioner", "murmur2")
        .set("socket.nagle.disable", "true")
        .create_with_context(Acknowledgements {
            open_events,
            answered: sender,
        })?;
    let callers = Callers {
        arguments,
        producer,
        answered,
        records,
    };
    for line in stdin().lines() {
        let started = Instant::now();
        let latencies = callers.take_turn(started + Duration::from_micros(line?.parse()?))?;
        let answer = serde_json::to_string(&(started.elapsed().as_micros(), latencies))?;
        writeln!(stdout(), "{answer}")?;
    }
    Ok(())
}

impl Callers<'_> {
    fn take_turn(&self, end: Instant) -> anyhow::Result<Vec<u128>> {
        let mut latencies = Vec::new();
        let mut sent_at = Vec::new();
        for caller in 0..self.arguments.callers {
            sent_at.push(self.write(caller)?);
        }
        let mut open_callers = self.arguments.callers;
        while open_callers > 0 {
            let caller = self.answered.recv()?;
            latencies.push(sent_at[caller].elapsed().as_micros());
            if Instant::now() < end {
                sent_at[caller] = self.write(caller)?;
            } else {
                open_callers -= 1;
            }
        }
        Ok(latencies)
    }

    fn write(&self, caller: usize) -> anyhow::Result<Instant> {
        let sent_at = Instant::now();
        self.producer.context().open_events[caller].store(self.arguments.events, SeqCst);
        let first = fastrand::usize(..self.records.len() - self.arguments.events);
        for (key, value) in &self.records[first..][..self.arguments.events] {
            let record = BaseRecord::with_opaque_to(&self.arguments.topic, caller);
            self.producer
                .send(record.key(*key).payload(*value))
                .map_err(|(error, _)| error)?;
        }
        Ok(sent_at)
    }
}
