//! Idempotence for one partition. The broker drops a batch whose numbers it has seen, and one of an older epoch.
//!
//! Pure. A partition has one wave at a time, so a wave is sent again with the same numbers until it is decided.

use crate::model::ErrorCode;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProducerIdAndEpoch {
    /// The settings by which the id was got. Others may lead to another cluster, where it is somebody else's.
    pub source: u64,
    pub id: i64,
    pub epoch: i16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BaseSequence {
    pub identity: ProducerIdAndEpoch,
    pub first: i32,
}

impl BaseSequence {
    /// Kafka's sequence numbers start again at 0 after the largest.
    pub fn after(self, events: usize) -> Self {
        Self {
            first: self.first.wrapping_add(events as i32) & i32::MAX,
            ..self
        }
    }
}

/// What came of one attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// With the first event's offset.
    Written(i64),
    /// No answer, or an error that passes. Even after NOT_LEADER the batch can be in the log (KAFKA-13574).
    Passing,
    Refused(ErrorCode),
    /// The broker expects other numbers, and has not stored this copy.
    OutOfSequence,
    Unclear,
}

/// What became of a wave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    /// With the first event's offset.
    Written(i64),
    /// The broker refused the only copy that was ever sent.
    Refused(ErrorCode),
    /// It is not in the log, through no fault of its own.
    Returned,
    /// It may be in the log, or land there before the next wave.
    Unknown,
}

#[derive(Default)]
pub struct Sequence {
    next: Option<BaseSequence>,
    /// Of the wave that is undecided.
    attempts: u32,
}

impl Sequence {
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// The numbers for a wave's next attempt. `current` is the identity that a sequence starts with.
    pub fn attempt(&mut self, current: ProducerIdAndEpoch) -> BaseSequence {
        self.next
            .take_if(|next| self.attempts == 0 && next.identity.source != current.source);
        self.attempts += 1;
        *self.next.get_or_insert(BaseSequence {
            identity: current,
            first: 0,
        })
    }

    /// `None` asks for another attempt.
    pub fn judge(
        &mut self,
        verdict: Verdict,
        events: usize,
        current: &mut Option<ProducerIdAndEpoch>,
    ) -> Option<Report> {
        let is_only_copy = self.attempts == 1;
        let report = match verdict {
            Verdict::Passing => return None,
            Verdict::Written(offset) => Report::Written(offset),
            Verdict::Refused(code) if is_only_copy => Report::Refused(code),
            Verdict::OutOfSequence if is_only_copy => Report::Returned,
            _ => Report::Unknown,
        };
        match report {
            Report::Written(_) => {
                *self = Self {
                    next: self.next.map(|next| next.after(events)),
                    attempts: 0,
                }
            }
            Report::Refused(_) => self.attempts = 0,
            Report::Returned | Report::Unknown => self.restart(current),
        }
        Some(report)
    }

    /// Goes on under a later epoch, whose first batch shuts out any copy that is still on its way.
    /// When the epochs are used up, `current` becomes `None`, and a new id is needed.
    pub fn restart(&mut self, current: &mut Option<ProducerIdAndEpoch>) {
        if let Some(used) = std::mem::take(self)
            .next
            .map(|next| next.identity)
            .filter(|used| *current == Some(*used))
        {
            // Brokers keep the very last epoch for themselves.
            *current = (used.epoch < i16::MAX - 1).then(|| ProducerIdAndEpoch {
                epoch: used.epoch + 1,
                ..used
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDENTITY: ProducerIdAndEpoch = ProducerIdAndEpoch {
        source: 1,
        id: 5,
        epoch: i16::MAX - 2,
    };

    #[test]
    fn numbers_wrap_and_epochs_run_out() {
        assert_eq!(
            BaseSequence {
                identity: IDENTITY,
                first: i32::MAX - 1
            }
            .after(3)
            .first,
            1
        );
        let (mut sequence, mut current) = (Sequence::default(), Some(IDENTITY));
        for left in [Some(i16::MAX - 1), None] {
            sequence.attempt(current.unwrap());
            assert_eq!(
                sequence.judge(Verdict::Unclear, 1, &mut current),
                Some(Report::Unknown)
            );
            assert_eq!(current.map(|identity| identity.epoch), left);
        }
    }

    #[test]
    fn other_settings_start_a_new_sequence_with_the_next_wave() {
        let (mut sequence, other) = (
            Sequence::default(),
            ProducerIdAndEpoch {
                source: 2,
                ..IDENTITY
            },
        );
        let first = sequence.attempt(IDENTITY);
        assert_eq!(sequence.attempt(other), first);
        sequence.judge(Verdict::Written(0), 4, &mut Some(other));
        assert_eq!(
            sequence.attempt(other),
            BaseSequence {
                identity: other,
                first: 0
            }
        );
    }
}
