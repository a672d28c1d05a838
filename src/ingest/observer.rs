//! Keeps every topic's view of Kafka fresh, on a thread of its own.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};

use super::Topic;
use crate::{
    kafka::{Admin, ClientSettings},
    model::{ErrorCode, RequestError},
};

const CALM_INTERVAL: Duration = Duration::from_secs(5);
const TROUBLED_INTERVAL: Duration = Duration::from_millis(500);
/// However often it is asked, the cluster gets this much rest.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
const SETTINGS_INTERVAL: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct ClusterState {
    /// Whether the last question was answered.
    pub is_up: bool,
    pub was_ever_up: bool,
    pub brokers: Vec<i32>,
}

#[derive(Default)]
struct Schedule {
    wanted: bool,
    settings_wanted: bool,
    started: u64,
    finished: u64,
    stopping: bool,
}

pub struct Observer {
    /// The settings in force. Writers follow them.
    pub connection: ArcSwap<ClientSettings>,
    /// What the file says, which comes into force once clients can be made from it.
    pub wanted: ArcSwap<ClientSettings>,
    pub topics: Mutex<BTreeMap<String, Weak<Topic>>>,
    pub state: Mutex<ClusterState>,
    schedule: Mutex<Schedule>,
    changed: Condvar,
}

impl Observer {
    pub fn start(connection: ClientSettings) -> anyhow::Result<Arc<Self>> {
        let connection = Arc::new(connection);
        let admin = Admin::new(&connection, TIMEOUT)?;
        let (topics, state, schedule, changed) = Default::default();
        let [wanted, connection] = [connection.clone(), connection].map(ArcSwap::new);
        let observer = Arc::new(Self {
            connection,
            wanted,
            topics,
            state,
            schedule,
            changed,
        });
        let shared = observer.clone();
        std::thread::Builder::new()
            .name("observer".into())
            .spawn(move || shared.run(admin))?;
        Ok(observer)
    }

    /// Asks for a refresh soon. Returns its number.
    pub fn poke(&self, settings_too: bool) -> u64 {
        let mut schedule = self.schedule.lock();
        schedule.wanted = true;
        schedule.settings_wanted |= settings_too;
        self.changed.notify_all();
        schedule.started + 1
    }

    /// Waits for a refresh that begins after this call.
    pub fn refresh(&self, timeout: Duration) {
        let number = self.poke(true);
        self.changed.wait_while_for(
            &mut self.schedule.lock(),
            |schedule| schedule.finished < number,
            timeout,
        );
    }

    pub fn stop(&self) {
        self.schedule.lock().stopping = true;
        self.changed.notify_all();
    }

    fn run(&self, mut admin: Admin) {
        let (mut interval, mut settings_due) = (CALM_INTERVAL, Instant::now());
        loop {
            let mut schedule = self.schedule.lock();
            self.changed.wait_while_for(
                &mut schedule,
                |schedule| !schedule.wanted && !schedule.stopping,
                interval,
            );
            if schedule.stopping {
                return;
            }
            if std::mem::take(&mut schedule.settings_wanted) {
                settings_due = Instant::now();
            }
            (schedule.wanted, schedule.started) = (false, schedule.started + 1);
            drop(schedule);

            admin = self.renewed().unwrap_or(admin);
            interval = if self.observe(&admin, &mut settings_due) {
                CALM_INTERVAL
            } else {
                TROUBLED_INTERVAL
            };
            self.schedule.lock().finished += 1;
            self.changed.notify_all();
            std::thread::sleep(MIN_INTERVAL);
        }
    }

    fn renewed(&self) -> Option<Admin> {
        let (wanted, old) = (self.wanted.load_full(), self.connection.load());
        if *wanted == **old {
            return None;
        }
        let admin =
            Admin::new(&wanted, TIMEOUT).and_then(|admin| wanted.connector().map(|_| admin));
        let complain = |error: &_| {
            old.health.note(
                format!("the new settings for Kafka cannot be used: {error:#}"),
                true,
            )
        };
        admin
            .inspect(|_| self.connection.store(wanted))
            .inspect_err(complain)
            .ok()
    }

    /// Says whether every partition can be written to.
    fn observe(&self, admin: &Admin, settings_due: &mut Instant) -> bool {
        self.topics
            .lock()
            .retain(|_, topic| topic.strong_count() > 0);
        let topics: Vec<_> = self
            .topics
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        let names: Vec<_> = topics.iter().map(|topic| topic.name.clone()).collect();
        let mut described = match admin.topics(&names, true) {
            Ok(described) => described,
            Err(cause) => return self.note_failure(&topics, &cause),
        };
        let is_new = |topic: &Arc<Topic>| {
            let id = described
                .get(&topic.name)
                .and_then(|facts| facts.as_ref().ok())
                .map(|facts| &facts.id);
            id.is_some() && id != topic.view.load().facts.as_ref().ok().map(|facts| &facts.id)
        };
        let mut settings = BTreeMap::new();
        if Instant::now() >= *settings_due || topics.iter().any(is_new) {
            let read = admin.settings(&names);
            *settings_due = Instant::now()
                + if read.is_ok() {
                    SETTINGS_INTERVAL
                } else {
                    CALM_INTERVAL
                };
            settings = read.unwrap_or_default();
            if let Ok(brokers) = admin.brokers() {
                self.state.lock().brokers = brokers;
            }
        }
        for topic in &topics {
            let Some(facts) = described.remove(&topic.name) else {
                continue;
            };
            let (facts, settings) = (
                facts.map_err(|cause| topic.unavailable(&cause)),
                settings.remove(&topic.name),
            );
            if facts == topic.view.load().facts && settings.is_none() {
                continue;
            }
            topic.update(|view| {
                if let Some(error) = facts.as_ref().err().filter(|_| facts != view.facts) {
                    tracing::warn!(
                        cause = error.detail,
                        "a topic answers 503 until this is mended"
                    );
                }
                view.facts = facts;
                view.settings = settings.unwrap_or(std::mem::take(&mut view.settings));
            });
        }
        let mut state = self.state.lock();
        (state.is_up, state.was_ever_up) = (true, true);
        topics
            .iter()
            .map(|topic| topic.view.load())
            .all(|view| view.facts.is_ok() && !view.writable.contains(&false))
    }

    /// Views that exist are kept: an outage moves no key and takes no replica out of service.
    fn note_failure(&self, topics: &[Arc<Topic>], cause: &str) -> bool {
        self.state.lock().is_up = false;
        let unseen = |topic: &&Arc<Topic>| {
            topic
                .view
                .load()
                .facts
                .as_ref()
                .is_err_and(|error| error.code == ErrorCode::KafkaUnavailable)
        };
        for topic in topics.iter().filter(unseen) {
            topic.update(|view| {
                view.facts = Err(RequestError::new(
                    ErrorCode::KafkaUnavailable,
                    format!("Kafka has not answered yet: {cause}"),
                ))
            });
        }
        false
    }
}
