//! One transaction: a wave for each partition that has something to write, and the notes that fence it.

use std::collections::BTreeMap;

use anyhow::bail;

use super::{
    Fate, directory,
    owner::{Owner, clock},
    sequencer::{Clock, Plan, Room, Write},
    stamp::Stamp,
};
use crate::{
    event::{LATE_HEADER, Outcome, STAMP_HEADER},
    kafka::{Note, Record, Report},
    refusal::Code,
};

impl Owner {
    /// With `announce`, writes no event, but tells the other replicas where every partition is.
    pub fn round(&mut self, announce: bool) -> anyhow::Result<()> {
        let (clock, view) = (clock(), self.shared.topic.view.load_full());
        let mut window_bytes = self.promises.memory.saturating_sub(self.window_bytes());
        let mut room = Room { max_message_bytes: view.limits.max_message_bytes, window_bytes: &mut window_bytes };
        let mut plans = BTreeMap::new();
        for (&partition, shard) in &mut self.shards {
            let Some(window) = &mut shard.window else { continue };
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
        let (mut reports, mut is_in_doubt) = (BTreeMap::new(), false);
        let result = self.transact(&plans, clock, &mut reports, &mut is_in_doubt);
        for (partition, plan) in plans {
            let Some(shard) = self.shards.get_mut(&partition) else { continue };
            match (&result, reports.get(&partition), &mut shard.window) {
                (Ok(()), Some(Report::Written(offsets)), Some(window)) => {
                    if let Some(lane) = view.lanes.get(partition as usize) {
                        lane.events.inc_by(offsets.len() as u64);
                        lane.bytes.inc_by(
                            plan.writes.iter().map(|write| u64::from(write.work.batch.events[write.index].size)).sum(),
                        );
                    }
                    shard.sequencer.commit(plan, offsets, window, clock);
                }
                (Ok(()), ..) => {}
                (Err(_), report, _) => shard.sequencer.fail(&plan, fate(report, is_in_doubt)),
            }
        }
        if announce && result.is_ok() {
            (self.announced, self.shared.condition.lock().0) = (Some(clock.now), None);
        }
        result
    }

    fn transact(
        &mut self,
        plans: &BTreeMap<u32, Plan>,
        clock: Clock,
        reports: &mut BTreeMap<u32, Report>,
        is_in_doubt: &mut bool,
    ) -> anyhow::Result<()> {
        let (Some(transactions), Some(assignment)) = (&mut self.transactions, &self.assignment) else {
            bail!("no partition is owned")
        };
        if plans.is_empty() {
            transactions.flush();
            return Ok(());
        }
        let topic = &self.shared.topic.name;
        transactions.begin()?;
        for (&partition, plan) in plans.iter().filter(|(_, plan)| !plan.writes.is_empty()) {
            let headers = |write: &Write| {
                let stamp = Stamp { written: clock.epoch_seconds, mark: write.work.batch.marks[write.index] };
                [(STAMP_HEADER, stamp.encode()), (LATE_HEADER, if write.is_late { b"true".into() } else { Vec::new() })]
            };
            let added: Vec<_> = plan.writes.iter().map(headers).collect();
            let records = plan.writes.iter().zip(&added).map(|(Write { work, index, is_late, .. }, added)| Record {
                batch: &work.batch,
                event: &work.batch.events[*index],
                added: &added[..1 + usize::from(*is_late)],
            });
            transactions.producer.hand(partition as usize, topic, partition, records);
        }
        reports.extend(transactions.flush().into_iter().map(|(partition, report)| (partition as u32, report)));
        let mut notes = Vec::new();
        for (&partition, plan) in plans {
            let Some(window) = self.shards.get(&partition).and_then(|shard| shard.window.as_ref()) else { continue };
            let offset = match reports.get(&partition) {
                Some(Report::Written(offsets)) => offsets.last().map_or(window.next, |last| last + 1),
                _ if plan.writes.is_empty() => window.next,
                _ => bail!("partition {partition} did not take its part of a transaction"),
            };
            notes.push(Note { partition, offset, text: directory::note(window.start(), &self.shared.peers.address) });
        }
        transactions.fence(topic, &notes, assignment)?;
        *is_in_doubt = true;
        transactions.commit()
    }
}

/// A transaction that was never asked to commit cannot be in the log, so its events may be tried again.
fn fate(report: Option<&Report>, is_in_doubt: bool) -> Fate {
    match report {
        _ if is_in_doubt => Some(Outcome::Unknown(Code::DeliveryInterrupted)),
        // A lowered size limit is read again before the next round, which then knows which event is over it.
        Some(Report::Refused(code)) if *code != Code::EventTooLarge => Some(Outcome::NotWritten(*code)),
        _ => None,
    }
}
