//! Compares what callers were told with the logs.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use super::{
    cluster::LogRecord,
    world::{Kind, SentRequest, TIMEOUT, World},
};
use crate::model::{Attempt, Outcome, Position};

/// The `Sender` looks at deadlines once a tick.
const ANSWER_SLACK: Duration = Duration::from_millis(15);

#[derive(Debug, Default)]
pub struct Totals {
    pub by_status: [u64; 3],
    pub duplicates: u64,
    pub handed_back: u64,
}

/// The offset of each record, by its request's number and its index in that request.
type Offsets = HashMap<(usize, u32), i64>;

macro_rules! require {
    ($holds:expr, $($anomaly:tt)*) => {
        if !$holds {
            return Err(format!($($anomaly)*));
        }
    };
}

fn origin(record: &LogRecord) -> (usize, u32) {
    let mut words = str::from_utf8(&record.value).unwrap().split(' ');
    (
        words.next().unwrap().parse().unwrap(),
        words.next().unwrap().parse().unwrap(),
    )
}

pub fn judge(world: &World, totals: &mut Totals) -> Result<(), String> {
    let mut offsets = Offsets::new();
    for (&(kind, _), partition) in &world.partitions {
        judge_log(kind, &partition.log, &mut offsets)?;
    }
    for (number, request) in world.requests.iter().enumerate() {
        judge_answer(world, number, &offsets, totals)
            .map_err(|anomaly| format!("request {number} ({:?}): {anomaly}", request.kind))?;
        if request.kind != Kind::Counted {
            judge_key_order(world, number, &offsets)
                .map_err(|anomaly| format!("request {number} ({:?}): {anomaly}", request.kind))?;
        }
    }
    judge_order_across_requests(world)
}

fn judge_log(kind: Kind, log: &[Option<LogRecord>], offsets: &mut Offsets) -> Result<(), String> {
    let mut ids = HashSet::new();
    let mut counts = HashMap::new();
    for (offset, record) in (0..).zip(log) {
        let Some(record) = record else { continue };
        require!(
            offsets.insert(origin(record), offset).is_none(),
            "event {:?} was written twice",
            origin(record)
        );
        let identity = record
            .header
            .map(|header| header.identity)
            .unwrap_or_default();
        require!(
            identity.id.is_none_or(|id| ids.insert(id.hash)),
            "the id of {:?} was written twice",
            origin(record)
        );
        let count = counts.entry(&record.key).or_insert(0);
        *count += 1;
        require!(
            kind != Kind::Counted || identity.position == Some(Position::from_count(*count)),
            "{:?} is out of sequence",
            origin(record)
        );
    }
    Ok(())
}

/// Where the event is, or on an `exactly_once` topic any event with its id.
fn stored_offset(world: &World, number: usize, index: u32, offsets: &Offsets) -> Option<i64> {
    let request = &world.requests[number];
    let Some(id) = request.events.identity(index).id else {
        return offsets.get(&(number, index)).copied();
    };
    let log = &world.partitions[&(request.kind, request.events.get(index).partition)].log;
    let has_id = |record: &Option<LogRecord>| {
        record
            .as_ref()
            .and_then(|record| record.header?.identity.id)
            == Some(id)
    };
    log.iter().position(has_id).map(|offset| offset as i64)
}

fn judge_answer(
    world: &World,
    number: usize,
    offsets: &Offsets,
    totals: &mut Totals,
) -> Result<(), String> {
    let request = &world.requests[number];
    let Some((answered_at, attempts)) = &request.answer else {
        return Err("it was never answered".into());
    };
    require!(
        answered_at.instant <= request.sent_at.instant + TIMEOUT + ANSWER_SLACK,
        "it was answered late"
    );
    require!(request.is_released, "its memory is still held");
    for (index, attempt) in (0..).zip(attempts) {
        let own_offset = offsets.get(&(number, index)).copied();
        let is_true = match *attempt {
            Attempt::Finished(Outcome::Written {
                offset,
                duplicate: false,
            }) => own_offset == Some(offset),
            Attempt::Finished(Outcome::Written {
                offset,
                duplicate: true,
            }) => {
                totals.duplicates += 1;
                own_offset.is_none() && stored_offset(world, number, index, offsets) == Some(offset)
            }
            Attempt::Finished(Outcome::NotWritten(_) | Outcome::Early { .. })
            | Attempt::NotTaken => own_offset.is_none(),
            Attempt::Finished(Outcome::Unknown(_)) => true,
        };
        require!(
            is_true,
            "event {index} was answered {attempt:?}, and is at {own_offset:?}"
        );
        match attempt {
            Attempt::Finished(outcome) => totals.by_status[outcome.rank()] += 1,
            Attempt::NotTaken => totals.handed_back += 1,
        }
    }
    Ok(())
}

/// Whatever this request wrote must come after all its earlier events of the same key.
fn judge_key_order(world: &World, number: usize, offsets: &Offsets) -> Result<(), String> {
    let events = &world.requests[number].events;
    for index in 0..events.list.len() as u32 {
        let Some(&offset) = offsets.get(&(number, index)) else {
            continue;
        };
        for earlier in (0..index)
            .filter(|&earlier| events.key(events.get(earlier)) == events.key(events.get(index)))
        {
            let earlier_offset = stored_offset(world, number, earlier, offsets);
            require!(earlier_offset.is_some(), "event {index} follows a gap");
            require!(
                earlier_offset < Some(offset),
                "event {index} has overtaken event {earlier}"
            );
        }
    }
    Ok(())
}

/// An event that was acknowledged precedes every event that is sent later.
fn judge_order_across_requests(world: &World) -> Result<(), String> {
    let mut by_partition = BTreeMap::<_, Vec<(i64, &SentRequest)>>::new();
    for request in &world.requests {
        for (event, attempt) in request
            .events
            .list
            .iter()
            .zip(request.answer.iter().flat_map(|(_, attempts)| attempts))
        {
            if let Attempt::Finished(Outcome::Written {
                offset,
                duplicate: false,
            }) = attempt
            {
                by_partition
                    .entry((request.kind, event.partition))
                    .or_default()
                    .push((*offset, request));
            }
        }
    }
    for written in by_partition.values_mut() {
        written.sort_by_key(|(offset, _)| *offset);
        let mut latest_sent_ms = 0;
        for (offset, request) in written {
            let answered_ms = request.answer.as_ref().map_or(0, |(at, _)| at.epoch_ms);
            require!(
                latest_sent_ms <= answered_ms,
                "offset {offset} is behind an event that was sent after its answer"
            );
            latest_sent_ms = latest_sent_ms.max(request.sent_at.epoch_ms);
        }
    }
    Ok(())
}
