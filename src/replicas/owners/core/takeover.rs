//! Takes a partition over: fences its former writers, and then reads what they wrote.
//!
//! The same steps settle a batch that is in doubt. After the marker, no copy of it can land, so the log is final.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use super::{OffsetMetadata, membership::LEASE};
use crate::{
    kafka::{CommittedOffset, Fetched, ProducerIdAndEpoch, TopicId},
    model::{ONCE_HEADER, OnceHeader, UnknownHeaderVersion},
    producer::core::{DedupWindow, Recovered, Recovery},
};

/// By this time a former owner's lease has run out, and what it sent last has had a second to arrive.
const PREDECESSOR_STOPS_WITHIN: Duration = LEASE.saturating_add(Duration::from_secs(1));
/// How often the end of the log is asked for when the marker is not before it.
const LOOKS_FOR_MARKER: usize = 3;

/// Each step but the last two is reported with the method of its name. After an error, begin with a new survey.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Commit the window's start and next offset. Kafka takes that only from a current member, so an owner that was
    /// fenced does not fence back unless the group still gives it the partition.
    Commit(Range<i64>),
    NextEpoch,
    WriteMarker(ProducerIdAndEpoch),
    /// Read from this offset to the end of the log, and report each Fetch with `on_fetched`.
    Read {
        from: i64,
        not_before: Instant,
    },
    /// The leader that was read cannot be the real one.
    Fail,
    Finish,
}

/// What Kafka says of a partition before it is fenced.
pub struct Survey {
    pub topic_id: Option<TopicId>,
    pub offsets: Range<i64>,
    pub committed: Option<CommittedOffset>,
}

/// What the group's offset metadata said before this takeover replaced it.
#[derive(Clone, Copy, PartialEq)]
enum Predecessor {
    Unknown,
    None,
    SaidGoodbye,
    MayBeSending,
}

/// What is learnt is kept from one attempt to the next, since the first attempt destroys some of the evidence.
pub struct Takeover {
    request: Recovery,
    window_length: Duration,
    started: Instant,
    log_start: i64,
    predecessor: Predecessor,
    /// Whether the producer id is new, so that its marker does not fence the predecessor's.
    has_new_producer_id: bool,
    /// The epoch of the present attempt, once it has one.
    producer: Option<ProducerIdAndEpoch>,
    looks: usize,
    has_seen_marker: bool,
    batch_offset: Option<i64>,
}

/// Where the records of the last window begin, by the offset that their owners have committed.
pub fn window_start(committed: Option<&CommittedOffset>, offsets: &Range<i64>) -> i64 {
    match committed.and_then(|committed| OffsetMetadata::parse(&committed.metadata)) {
        Some(metadata) if metadata.window_start <= offsets.end => {
            metadata.window_start.max(offsets.start)
        }
        // The offset was reset by hand, or belongs to a topic of the same name that was deleted.
        _ => offsets.start,
    }
}

impl Takeover {
    pub fn new(request: Recovery, window_length: Duration, now: Instant) -> Self {
        Self {
            request,
            window_length,
            started: now,
            log_start: 0,
            predecessor: Predecessor::Unknown,
            has_new_producer_id: false,
            producer: None,
            looks: 0,
            has_seen_marker: false,
            batch_offset: None,
        }
    }

    pub fn window(&mut self) -> &mut DedupWindow {
        let empty = || DedupWindow::new(self.window_length, self.log_start);
        self.request.window.get_or_insert_with(empty)
    }

    pub fn on_survey(&mut self, survey: Survey) -> Step {
        self.producer = None;
        self.log_start = survey.offsets.start;
        if self.predecessor == Predecessor::Unknown {
            let committed = survey.committed.as_ref();
            self.predecessor = match committed.map(|last| OffsetMetadata::parse(&last.metadata)) {
                None => Predecessor::None,
                Some(Some(OffsetMetadata { owner: None, .. })) => Predecessor::SaidGoodbye,
                Some(_) => Predecessor::MayBeSending,
            };
        }
        let known_id = std::mem::replace(&mut self.request.topic_id, survey.topic_id);
        let is_beyond_end = |window: &DedupWindow| window.next_offset() > survey.offsets.end;
        if known_id.is_some_and(|known| Some(known) != survey.topic_id)
            || self.request.window.as_ref().is_some_and(is_beyond_end)
        {
            self.request.window = None;
            self.request.is_new_log = true;
            self.batch_offset = None;
        }
        if self.request.window.is_none() {
            let start = match &survey.committed {
                _ if self.request.is_new_log => survey.offsets.start,
                // An owner commits before its first write, so without an offset no record has a header yet.
                None => survey.offsets.end,
                Some(committed) => window_start(Some(committed), &survey.offsets),
            };
            self.window().advance_to(start);
        }
        self.window().advance_to(survey.offsets.start);
        self.commit()
    }

    fn commit(&mut self) -> Step {
        let window = self.window();
        Step::Commit(window.start_offset()..window.next_offset())
    }

    pub fn on_committed(&self) -> Step {
        self.producer.map_or(Step::NextEpoch, Step::WriteMarker)
    }

    pub fn on_next_epoch(&mut self, producer: ProducerIdAndEpoch) -> Step {
        self.producer = Some(producer);
        self.has_new_producer_id |= producer.epoch == 0;
        if self.predecessor == Predecessor::None && !self.has_new_producer_id {
            // There have been owners, though the group has no offset: it was deleted, or they were in another group.
            self.predecessor = Predecessor::MayBeSending;
            self.request.window = None;
            return self.commit();
        }
        Step::WriteMarker(producer)
    }

    pub fn on_marker_written(&mut self) -> Step {
        self.looks = 0;
        self.has_seen_marker = false;
        self.read()
    }

    fn read(&mut self) -> Step {
        let unfenced_until = self
            .predecessor_stops_at()
            .filter(|_| self.has_new_producer_id);
        Step::Read {
            from: self.window().next_offset(),
            not_before: unfenced_until.unwrap_or(self.started),
        }
    }

    fn predecessor_stops_at(&self) -> Option<Instant> {
        (self.predecessor == Predecessor::MayBeSending)
            .then_some(self.started + PREDECESSOR_STOPS_WITHIN)
    }

    pub fn on_fetched(
        &mut self,
        fetched: &Fetched,
        now_seconds: u32,
    ) -> Result<(), UnknownHeaderVersion> {
        for batch in fetched.batches() {
            if batch.is_marker() {
                self.has_seen_marker |= Some(batch.base_sequence.producer) == self.producer;
            } else if Some(batch.base_sequence) == self.request.batch_in_doubt {
                self.batch_offset = Some(batch.base_offset);
            }
        }
        let window = self.window();
        for record in fetched.records() {
            if let Some(header) = record.header(ONCE_HEADER)
                && let Some(header) = OnceHeader::decode(header)?
            {
                window.remember(record.key, header, record.offset, now_seconds);
            }
        }
        window.advance_to(fetched.offsets.end);
        Ok(())
    }

    pub fn has_seen_marker(&self) -> bool {
        self.has_seen_marker
    }

    /// A broker that no longer leads the partition, and does not know it, reports an end that is too early. Only the
    /// marker shows that nothing lies beyond, so a window without it could lack ids.
    pub fn on_read(&mut self, broker_hides_markers: bool) -> Step {
        self.looks += 1;
        if self.has_seen_marker {
            Step::Finish
        } else if self.looks < LOOKS_FOR_MARKER {
            self.read()
        } else if broker_hides_markers {
            Step::Finish
        } else {
            Step::Fail
        }
    }

    /// Only after [`Step::Finish`].
    pub fn finish(self) -> Recovered {
        Recovered {
            predecessor_stops_at: self
                .predecessor_stops_at()
                .filter(|_| self.request.is_takeover),
            producer: self.producer.expect("a marker has been written"),
            window: self.request.window.expect("the log has been read"),
            topic_id: self.request.topic_id,
            is_new_log: self.request.is_new_log,
            batch_offset: self.batch_offset,
        }
    }
}
