//! One transaction: a wave for each partition that has something to write, and the notes that fence it.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};

use super::{
    Fate, directory,
    owner::{Owner, clock},
    sequencer::{Clock, Plan, Room, Write},
    stamp::OnceHeader,
};
use crate::{
    kafka::{Note, Record, Verdict},
    model::{ErrorCode, LATE_HEADER, ONCE_HEADER, Outcome},
};

type Plans = BTreeMap<u32, Plan>;
type Verdicts = BTreeMap<u32, Verdict>;

impl Owner {
    /// With `announce`, writes no event, but tells the other replicas where every partition is.
    pub fn round(&mut self, announce: bool) -> anyhow::Result<()> {
        let (clock, view) = (clock(), self.shared.topic.view.load_full());
        let mut window_bytes = self.promises.memory.saturating_sub(self.window_bytes());
        let mut room = Room {
            max_message_bytes: view.limits.max_message_bytes,
            window_bytes: &mut window_bytes,
        };
        let mut plans = BTreeMap::new();
        for (&partition, shard) in &mut self.shards {
            let Some(window) = &mut shard.window else {
                continue;
            };
            window.sweep(clock.epoch_seconds);
            if announce {
                plans.insert(partition, Plan::default());
            } else if shard.behind_since.is_none() && view.is_writable(partition) {
                plans.extend(
                    Some((partition, shard.sequencer.plan(window, clock, &mut room)))
                        .filter(|(_, plan)| !plan.writes.is_empty()),
                );
            }
        }
        if plans.is_empty() {
            return Ok(());
        }
        let (verdicts, result) = match self.write(&plans, clock) {
            Ok(verdicts) => {
                let committed = self.commit(&plans, &verdicts);
                (verdicts, committed)
            }
            Err(error) => (BTreeMap::new(), Err(Failure::from(error))),
        };
        for (partition, plan) in plans {
            let Some(shard) = self.shards.get_mut(&partition) else {
                continue;
            };
            match (&result, verdicts.get(&partition), &mut shard.window) {
                (Ok(()), Some(&Verdict::Written(first_offset)), Some(window)) => {
                    if let Some(lane) = view.lanes.get(partition as usize) {
                        lane.events.inc_by(plan.writes.len() as u64);
                        lane.bytes.inc_by(
                            plan.writes
                                .iter()
                                .map(|write| u64::from(write.work.batch.list[write.index].size))
                                .sum(),
                        );
                    }
                    shard.sequencer.commit(plan, first_offset, window, clock);
                }
                (Ok(()), ..) => {}
                (Err(failure), verdict, _) => shard.sequencer.fail(&plan, failure.fate(verdict)),
            }
        }
        if announce && result.is_ok() {
            (self.announced, self.shared.condition.lock().0) = (Some(clock.now), None);
        }
        result.map_err(|failure| failure.error)
    }

    fn write(&mut self, plans: &Plans, clock: Clock) -> anyhow::Result<Verdicts> {
        let transactions = self
            .transactions
            .as_mut()
            .context("transactions are not open")?;
        let headers = |write: &Write| {
            let stamp = OnceHeader {
                written: clock.epoch_seconds,
                mark: write.work.batch.identities[write.index],
            };
            [
                (ONCE_HEADER, stamp.encode()),
                (
                    LATE_HEADER,
                    if write.is_late {
                        b"true".into()
                    } else {
                        Vec::new()
                    },
                ),
            ]
        };
        let added: Vec<Vec<_>> = plans
            .values()
            .map(|plan| plan.writes.iter().map(headers).collect())
            .collect();
        let mut waves = BTreeMap::new();
        for ((&partition, plan), added) in plans
            .iter()
            .zip(&added)
            .filter(|(_, added)| !added.is_empty())
        {
            let records = plan.writes.iter().zip(added).map(
                |(
                    Write {
                        work,
                        index,
                        is_late,
                        ..
                    },
                    added,
                )| Record {
                    batch: &work.batch,
                    event: &work.batch.list[*index],
                    added: &added[..1 + usize::from(*is_late)],
                },
            );
            waves.insert(partition, records.collect());
        }
        let (shared, source) = (&self.shared, self.connection.identity);
        transactions.write(&waves, |partition, is_retry| {
            if is_retry {
                shared.observer.poke(false);
            }
            shared.topic.view.load().leader(partition, source).cloned()
        })
    }

    fn commit(&mut self, plans: &Plans, verdicts: &Verdicts) -> Result<(), Failure> {
        let (transactions, assignment) = self
            .transactions
            .as_mut()
            .zip(self.assignment.as_ref())
            .context("no partition is owned")?;
        let mut notes = Vec::new();
        for (&partition, plan) in plans {
            let Some(window) = self
                .shards
                .get(&partition)
                .and_then(|shard| shard.window.as_ref())
            else {
                continue;
            };
            let offset = match verdicts.get(&partition) {
                Some(Verdict::Written(first)) => first + plan.writes.len() as i64,
                _ if plan.writes.is_empty() => window.next,
                _ => Err(anyhow!(
                    "partition {partition} did not take its part of a transaction"
                ))?,
            };
            notes.push(Note {
                partition,
                offset,
                text: directory::note(window.start(), &self.shared.peers.address),
            });
        }
        transactions.fence(notes, assignment)?;
        transactions.commit().map_err(|error| Failure {
            error,
            may_be_committed: true,
        })
    }
}

struct Failure {
    error: anyhow::Error,
    may_be_committed: bool,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self {
            error,
            may_be_committed: false,
        }
    }
}

impl Failure {
    /// A transaction that was never asked to commit cannot be in the log, so its events may be tried again.
    fn fate(&self, verdict: Option<&Verdict>) -> Fate {
        match verdict {
            _ if self.may_be_committed => Some(Outcome::Unknown(ErrorCode::DeliveryInterrupted)),
            // A lowered size limit is read again before the next round, which then knows which event is over it.
            Some(Verdict::Refused(code)) if *code != ErrorCode::EventTooLarge => {
                Some(Outcome::NotWritten(*code))
            }
            _ => None,
        }
    }
}
