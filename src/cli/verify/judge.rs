//! Compares a history with the log. Pure.

use std::{collections::BTreeMap, time::Duration};

use hashbrown::{HashMap, HashSet};
use serde::Serialize;

use super::history::{Exchange, History, Landed, Sent, Told};

const EXAMPLES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Anomaly {
    Lost,
    Duplicated,
    Reordered,
    Misplaced,
    Altered,
    Gap,
    NotWrittenInLog,
    WrongOffset,
    FalseSuccess,
    LateAnswer,
    /// These two are judged only where a consumer group has read along.
    Skipped,
    ProcessedOutOfOrder,
}

use Anomaly::*;

const ANOMALIES: [Anomaly; 10] = [
    Lost,
    Duplicated,
    Reordered,
    Misplaced,
    Altered,
    Gap,
    NotWrittenInLog,
    WrongOffset,
    FalseSuccess,
    LateAnswer,
];

#[derive(Default, Serialize)]
pub struct Report {
    pub passed: bool,
    pub requests: u64,
    pub failed_requests: u64,
    pub sent: u64,
    pub written: u64,
    pub deferred: u64,
    pub not_written: u64,
    pub unknown: u64,
    pub unknown_in_log: u64,
    /// No anomaly: the promises allow it where a caller goes on after `unknown`.
    pub unknown_behind_later: u64,
    pub anomalies: BTreeMap<Anomaly, u64>,
    pub examples: Vec<String>,
    pub slowest_answer_seconds: f64,
    /// Events acknowledged in each second of the run.
    pub written_by_second: Vec<u64>,
}

/// A sent event, and whether the log has it.
struct Entry {
    exchange: u32,
    told: Told,
    landed: bool,
}

type Entries = HashMap<(u32, u32), Entry>;

pub fn judge(history: &History, log: &[Landed], deadline: Duration) -> Report {
    let mut report = Report {
        anomalies: ANOMALIES.map(|anomaly| (anomaly, 0)).into(),
        ..Report::default()
    };
    let mut entries = Entries::new();
    for (exchange, Exchange { events, .. }) in (0..).zip(&history.exchanges) {
        entries.extend(events.iter().map(|sent| {
            (
                (sent.key, sent.number),
                Entry {
                    exchange,
                    told: sent.told,
                    landed: false,
                },
            )
        }));
    }
    report.read_log(history, log, &mut entries);
    for exchange in history.exchanges.iter() {
        report.read_exchange(exchange, &entries, deadline);
    }
    report.passed = report.written > 0 && report.anomalies.values().all(|&count| count == 0);
    report
}

impl Report {
    fn find(&mut self, anomaly: Anomaly, (key, number): (u32, u32), detail: std::fmt::Arguments) {
        let count = self.anomalies.entry(anomaly).or_default();
        *count += 1;
        if *count <= EXAMPLES as u64 {
            self.examples.push(format!(
                "{}: event {number} of key {key} {detail}",
                crate::config::word(anomaly)
            ));
        }
    }

    /// Judges the order in which a consumer group first processed each event. A replay after a rebalance is no
    /// anomaly, and neither is an `unknown` event behind later ones.
    pub fn judge_processing(&mut self, history: &History, log: &[Landed], processed: &[Landed]) {
        self.anomalies
            .extend([(Skipped, 0), (ProcessedOutOfOrder, 0)]);
        let sent = history
            .exchanges
            .iter()
            .flat_map(|exchange| &exchange.events);
        let unknown: HashSet<_> = sent
            .filter(|sent| sent.told == Told::Unknown)
            .map(|sent| (sent.key, sent.number))
            .collect();
        let mut seen = HashSet::new();
        let mut highest = HashMap::new();
        for record in processed {
            let id = (record.key, record.number);
            if !seen.insert(id) || unknown.contains(&id) {
                continue;
            }
            let overtaker = highest.entry(record.key).or_insert(record.number);
            if record.number < *overtaker {
                self.find(
                    ProcessedOutOfOrder,
                    id,
                    format_args!("was processed after event {overtaker}"),
                );
            } else {
                *overtaker = record.number;
            }
        }
        for record in log
            .iter()
            .filter(|record| !seen.contains(&(record.key, record.number)))
        {
            let place = format_args!(
                "at offset {} of partition {}",
                record.offset, record.partition
            );
            self.find(
                Skipped,
                (record.key, record.number),
                format_args!("is {place}, but was never processed"),
            );
        }
        self.passed &= self.anomalies.values().all(|&count| count == 0);
    }

    fn read_log(&mut self, history: &History, log: &[Landed], entries: &mut Entries) {
        // For each key and partition the highest number so far, and the same within each request.
        let mut highest = HashMap::new();
        let mut highest_in_request = HashMap::new();
        for &Landed {
            key,
            number,
            partition,
            offset,
            is_intact,
        } in log
        {
            let id = (key, number);
            let place = format_args!("at offset {offset} of partition {partition}");
            let Some(entry) = entries.get_mut(&id) else {
                self.find(Altered, id, format_args!("was never sent, but is {place}"));
                continue;
            };
            if std::mem::replace(&mut entry.landed, true) {
                self.find(Duplicated, id, format_args!("is in the log again {place}"));
                continue;
            }
            if !is_intact {
                self.find(
                    Altered,
                    id,
                    format_args!("has other bytes than were sent, {place}"),
                );
            }
            if !history.homes.is_empty() && history.homes.get(key as usize) != Some(&partition) {
                self.find(
                    Misplaced,
                    id,
                    format_args!("is {place}, away from its key's partition"),
                );
            }
            let is_unknown = entry.told == Told::Unknown;
            let overtaker = highest.entry((key, partition)).or_insert(number);
            let is_behind_own = is_unknown
                && number
                    < std::mem::replace(
                        highest_in_request
                            .entry((key, entry.exchange))
                            .or_insert(number),
                        number,
                    );
            match (number < *overtaker, is_unknown && !is_behind_own) {
                (true, true) => self.unknown_behind_later += 1,
                (true, false) => self.find(
                    Reordered,
                    id,
                    format_args!("is {place}, behind event {overtaker}"),
                ),
                (false, _) => *overtaker = number,
            }
            match entry.told {
                Told::Written {
                    partition: told_partition,
                    offset: told,
                } if (told_partition, told) != (partition, offset) => {
                    self.find(
                        WrongOffset,
                        id,
                        format_args!(
                            "is {place}, not at offset {told} of partition {told_partition}"
                        ),
                    );
                }
                Told::Written { .. } | Told::WrittenSomewhere => {}
                Told::NotWritten => self.find(
                    NotWrittenInLog,
                    id,
                    format_args!("was answered not_written, but is {place}"),
                ),
                Told::Unknown => self.unknown_in_log += 1,
            }
        }
    }

    fn read_exchange(&mut self, exchange: &Exchange, entries: &Entries, deadline: Duration) {
        let Some(first) = exchange.events.first().map(|sent| (sent.key, sent.number)) else {
            return;
        };
        self.requests += 1;
        self.deferred += exchange.deferred as u64;
        self.failed_requests += u64::from(exchange.failed);
        self.slowest_answer_seconds = self.slowest_answer_seconds.max(exchange.took.as_secs_f64());
        if exchange.took > deadline {
            self.find(
                LateAnswer,
                first,
                format_args!("waited {:.1?} for its answer", exchange.took),
            );
        }
        if exchange.false_success {
            self.find(
                FalseSuccess,
                first,
                format_args!("is in a request that got 200 with an event that was not written"),
            );
        }
        if let Some(sent) = exchange.disputed.map(|index| exchange.events[index]) {
            self.find(
                WrongOffset,
                (sent.key, sent.number),
                format_args!("was acknowledged at two places"),
            );
        }
        let second = exchange.ended.as_secs() as usize;
        self.written_by_second
            .resize(self.written_by_second.len().max(second + 1), 0);
        let mut keys_with_a_hole = HashSet::new();
        for &Sent { key, number, told } in &exchange.events {
            let landed = entries[&(key, number)].landed;
            if !landed {
                keys_with_a_hole.insert(key);
            } else if keys_with_a_hole.remove(&key) {
                self.find(
                    Gap,
                    (key, number),
                    format_args!("is in the log, but an earlier one of its request is not"),
                );
            }
            self.sent += 1;
            match told {
                Told::Written { .. } | Told::WrittenSomewhere => {
                    self.written += 1;
                    self.written_by_second[second] += 1;
                    if !landed {
                        self.find(
                            Lost,
                            (key, number),
                            format_args!("was acknowledged, but is not in the log"),
                        );
                    }
                }
                Told::NotWritten => self.not_written += 1,
                Told::Unknown => self.unknown += 1,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two requests of two events of one key, all written in order.
    fn clean() -> (History, Vec<Landed>) {
        let sent = |number: u32| Sent {
            key: 0,
            number,
            told: Told::Written {
                partition: 3,
                offset: number.into(),
            },
        };
        let exchanges = [[0, 1], [2, 3]].map(|numbers| Exchange {
            events: numbers.map(sent).into(),
            ..Exchange::default()
        });
        let log = (0..4).map(|number| Landed {
            key: 0,
            number,
            partition: 3,
            offset: number.into(),
            is_intact: true,
        });
        (
            History {
                homes: vec![3],
                exchanges: exchanges.into(),
            },
            log.collect(),
        )
    }

    fn judged(spoil: impl FnOnce(&mut History, &mut Vec<Landed>)) -> Report {
        let (mut history, mut log) = clean();
        spoil(&mut history, &mut log);
        judge(&history, &log, Duration::from_secs(10))
    }

    fn forget_first_request(history: &mut History) {
        for sent in history.exchanges[0].events.iter_mut() {
            sent.told = Told::Unknown;
        }
    }

    #[test]
    fn each_anomaly_is_found_alone_and_named() {
        type Spoil = fn(&mut History, &mut Vec<Landed>);
        let bad: [(Anomaly, Spoil); 12] = [
            (Lost, |_, log| log.truncate(3)),
            (Duplicated, |_, log| {
                log.push(Landed {
                    offset: 4,
                    ..log[1]
                })
            }),
            (Reordered, |_, log| log.swap(1, 2)),
            (Reordered, |history, log| {
                forget_first_request(history);
                log.swap(0, 1);
            }),
            (Misplaced, |history, _| history.homes[0] = 4),
            (Altered, |_, log| log[2].is_intact = false),
            (Gap, |history, log| {
                forget_first_request(history);
                log.remove(0);
            }),
            (NotWrittenInLog, |history, _| {
                history.exchanges[1].events[1].told = Told::NotWritten
            }),
            (WrongOffset, |_, log| log[3].offset = 9),
            (WrongOffset, |history, _| {
                history.exchanges[0].disputed = Some(1)
            }),
            (FalseSuccess, |history, _| {
                history.exchanges[0].false_success = true
            }),
            (LateAnswer, |history, _| {
                history.exchanges[0].took = Duration::from_secs(11)
            }),
        ];
        assert!(
            ANOMALIES
                .iter()
                .all(|anomaly| bad.iter().any(|(covered, _)| covered == anomaly))
        );
        for (anomaly, spoil) in bad {
            let report = judged(spoil);
            let found: Vec<_> = report
                .anomalies
                .iter()
                .filter(|(_, count)| **count > 0)
                .map(|(found, _)| *found)
                .collect();
            assert_eq!((report.passed, found), (false, vec![anomaly]));
            assert!(report.examples[0].contains("of key 0"));
        }
    }

    #[test]
    fn a_stale_unknown_event_is_counted_and_passes() {
        assert!(judged(|_, _| {}).passed);
        let report = judged(|history, log| {
            forget_first_request(history);
            log.rotate_left(2);
        });
        assert_eq!((report.passed, report.unknown_behind_later), (true, 2));
    }

    #[test]
    fn a_run_without_acknowledged_writes_fails() {
        let report = judged(|history, log| {
            history.exchanges.truncate(1);
            forget_first_request(history);
            log.clear();
        });
        assert!(!report.passed && report.anomalies.values().all(|&count| count == 0));
    }
}
