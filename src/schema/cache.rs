//! The schemas that the registry has given. One that is known is served at once, also while the registry is down.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use super::{RegistryClient, RegistryError, Serializer, subject_list::SubjectList};
use crate::{
    config::{RegisteredSchema, SchemaType, Version},
    tasks,
};

/// For this long after a failure, requests get that failure without asking again.
const REMEMBER_FAILURE: Duration = Duration::from_secs(1);
/// For a schema with all its references, including the wait for a turn.
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_FETCHES_AT_ONCE: usize = 8;
/// Callers choose ids, texts and topics, so what no running topic names is bounded. The longest unused goes first.
const MAX_CALLERS_SCHEMAS: usize = 1000;
const MAX_CALLERS_BYTES: usize = 64 << 20;

/// A schema, and where the registry has it.
#[derive(Debug)]
pub struct Versioned {
    pub serializer: Arc<Serializer>,
    pub subject: Option<String>,
    pub version: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Question {
    Version {
        subject: String,
        version: Version,
        message: Option<String>,
    },
    /// For reading a record back. The subject only says which context the id is in.
    AnyId { id: u32, subject: String },
    /// It must be a version of one of the subjects.
    Id {
        id: u32,
        subjects: Vec<String>,
        message: Option<String>,
    },
    Text {
        subject: String,
        schema_type: SchemaType,
        text: String,
        may_register: bool,
        message: Option<String>,
    },
}

struct Slot {
    answer: Option<Result<Arc<Versioned>, RegistryError>>,
    asked_at: Instant,
    used_at: Instant,
    /// Whether a running topic names it, so that it must outlast an outage of the registry.
    is_pinned: bool,
    /// Held while the registry is being asked, so that requests that come together share one answer.
    asking: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
pub struct Schemas {
    pub client: Arc<RegistryClient>,
    slots: Arc<Mutex<HashMap<Question, Slot>>>,
    fetches: Arc<Semaphore>,
    pinned: Arc<Mutex<HashSet<Question>>>,
    subjects: Arc<SubjectList>,
}

impl Schemas {
    pub fn new(client: RegistryClient) -> Self {
        Self {
            client: Arc::new(client),
            slots: Arc::default(),
            pinned: Arc::default(),
            subjects: Arc::default(),
            fetches: Arc::new(Semaphore::new(MAX_FETCHES_AT_ONCE)),
        }
    }

    /// Keeps what was fetched before a reload, in case the registry is down now.
    pub fn inherit(&mut self, earlier: &Self) {
        if self.client.ignored_rules() == earlier.client.ignored_rules() {
            self.slots = earlier.slots.clone();
            self.pinned = earlier.pinned.clone();
        }
    }

    /// Keeps the answers to these for good, and forgets those that were kept so before.
    pub(super) fn pin(&self, questions: HashSet<Question>) {
        let mut slots = self.slots.lock();
        slots.retain(|question, slot| {
            let was_pinned = std::mem::replace(&mut slot.is_pinned, questions.contains(question));
            slot.is_pinned || !was_pinned
        });
        *self.pinned.lock() = questions;
    }

    pub(super) async fn get(&self, question: Question) -> Result<Arc<Versioned>, RegistryError> {
        let asking = {
            let mut slots = self.slots.lock();
            if let Some(answer) = self.known(&mut slots, &question) {
                return answer;
            }
            if !slots.contains_key(&question) {
                make_room(&mut slots);
            }
            let now = Instant::now();
            let new = || Slot {
                answer: None,
                asked_at: now,
                used_at: now,
                is_pinned: self.pinned.lock().contains(&question),
                asking: Arc::default(),
            };
            slots
                .entry(question.clone())
                .or_insert_with(new)
                .asking
                .clone()
        };
        let _asking = asking.lock().await;
        if let Some(answer) = self.known(&mut self.slots.lock(), &question) {
            return answer;
        }
        self.ask(&question).await
    }

    fn known(
        &self,
        slots: &mut HashMap<Question, Slot>,
        question: &Question,
    ) -> Option<Result<Arc<Versioned>, RegistryError>> {
        let slot = slots.get_mut(question)?;
        slot.used_at = Instant::now();

        let age = slot.used_at - slot.asked_at;
        let answer = slot
            .answer
            .clone()
            .filter(|answer| answer.is_ok() || age < REMEMBER_FAILURE)?;
        let follows_latest = matches!(
            question,
            Question::Version {
                version: Version::Latest,
                ..
            }
        );
        // No request waits for the refresh, so a slow registry delays none.
        if answer.is_ok() && follows_latest && age >= self.client.refresh_interval() {
            slot.asked_at = slot.used_at;
            let schemas = self.clone();
            let question = question.clone();
            tasks::spawn_supervised("schema", async move {
                match schemas.ask(&question).await {
                    Ok(_) => {}
                    Err(error @ RegistryError::HasRule(_)) => {
                        tracing::warn!(?question, %error, "a schema's new version is refused")
                    }
                    Err(error) => {
                        tracing::warn!(?question, %error, "the last known version of a schema stays in use")
                    }
                }
            });
        }
        Some(answer)
    }

    async fn ask(&self, question: &Question) -> Result<Arc<Versioned>, RegistryError> {
        let fetch = async {
            let _turn = self.fetches.acquire().await;
            self.fetch(question).await
        };
        let too_slow = || Err(RegistryError::Unreachable("it does not answer".into()));
        let answer = timeout(FETCH_TIMEOUT, fetch)
            .await
            .unwrap_or_else(|_| too_slow())
            .map(Arc::new);
        if let Some(slot) = self.slots.lock().get_mut(question) {
            slot.asked_at = Instant::now();
            // Going on with the last version would go on storing in clear what is now to be encrypted.
            let has_rule = matches!(answer, Err(RegistryError::HasRule(_)));
            if answer.is_ok() || has_rule || !matches!(slot.answer, Some(Ok(_))) {
                slot.answer = Some(answer.clone());
            }
        }
        answer
    }

    async fn fetch(&self, question: &Question) -> Result<Versioned, RegistryError> {
        let client = &self.client;
        let (registered, subject, version, message) = match question {
            Question::Version {
                subject,
                version,
                message,
            } => {
                self.subjects.check(client, subject).await?;
                let found = client.version(subject, *version).await;
                if matches!(found, Err(RegistryError::NotFound(_))) {
                    self.subjects.count_miss();
                }
                let (registered, number) = found?;
                (registered, Some(subject), number, message)
            }
            Question::AnyId { id, subject } => {
                (client.by_id(*id, subject).await?, None, None, &None)
            }
            Question::Id {
                id,
                subjects,
                message,
            } => {
                let (subject, version) = self.find_version(*id, subjects).await?;
                (
                    client.by_id(*id, subject).await?,
                    Some(subject),
                    Some(version),
                    message,
                )
            }
            Question::Text {
                subject,
                schema_type,
                text,
                may_register,
                message,
            } => {
                let (id, version) = match client.look_up(subject, *schema_type, text).await {
                    Err(RegistryError::NotFound(_)) if *may_register => {
                        // What the gateway could not use must not become the subject's latest version.
                        let unregistered = RegisteredSchema {
                            id: 0,
                            schema_type: *schema_type,
                            text: text.clone(),
                            references: Vec::new(),
                        };
                        compile(unregistered, None).await?;
                        client.register(subject, *schema_type, text).await?
                    }
                    Err(RegistryError::NotFound(_)) => {
                        let cause = format!(
                            "it is no version of `{subject}`, and the topic does not say `schema: {{register: true}}`"
                        );
                        return Err(RegistryError::NotFound(cause));
                    }
                    found => found?,
                };
                (
                    client.by_id(id, subject).await?,
                    Some(subject),
                    version,
                    message,
                )
            }
        };
        Ok(Versioned {
            serializer: compile(registered, message.clone()).await?,
            subject: subject.cloned(),
            version,
        })
    }

    async fn find_version<'a>(
        &self,
        id: u32,
        subjects: &'a [String],
    ) -> Result<(&'a String, u32), RegistryError> {
        for subject in subjects {
            match self.client.version_of(id, subject).await {
                Ok(Some(version)) => return Ok((subject, version)),
                Ok(None) | Err(RegistryError::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Err(RegistryError::NotFound(format!(
            "schema {id} is no version of the subject `{}`",
            subjects[0]
        )))
    }
}

/// A large schema takes long enough to hold up the requests that share its thread.
pub(super) async fn compile(
    registered: RegisteredSchema,
    message: Option<String>,
) -> Result<Arc<Serializer>, RegistryError> {
    let compiled =
        tokio::task::spawn_blocking(move || Serializer::compile(&registered, message.as_deref()));
    let compiled = compiled
        .await
        .unwrap_or_else(|_| Err("its parser gave up".into()));
    compiled.map_err(|cause| {
        RegistryError::Unusable(
            cause
                .chars()
                .filter(|c| !c.is_control())
                .take(300)
                .collect(),
        )
    })
}

fn make_room(slots: &mut HashMap<Question, Slot>) {
    let size = |question: &Question, slot: &Slot| {
        let asked = match question {
            Question::Text { text, .. } => text.len(),
            _ => 0,
        };
        let known = slot.answer.iter().flatten();
        asked + known.map(|known| known.serializer.memory()).sum::<usize>()
    };
    loop {
        let callers = || slots.iter().filter(|(_, slot)| !slot.is_pinned);
        let bytes: usize = callers().map(|(question, slot)| size(question, slot)).sum();
        if callers().count() < MAX_CALLERS_SCHEMAS && bytes < MAX_CALLERS_BYTES {
            return;
        }
        // Failures go first, so that a flood of unknown ids does not push out the schemas in use.
        let oldest =
            callers().min_by_key(|(_, slot)| (matches!(slot.answer, Some(Ok(_))), slot.used_at));
        let Some(question) = oldest.map(|(question, _)| question.clone()) else {
            return;
        };
        slots.remove(&question);
    }
}
