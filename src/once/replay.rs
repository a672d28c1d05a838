//! Brings windows up to date from the log, a little at a time, while partitions that are ready are served.
//!
//! Reading to the very end of a partition waits out a predecessor's open transaction. One that is opened
//! later can never commit, since its writer has lost its place in the group.

use std::{collections::BTreeMap, ffi::CString, time::Duration};

use super::{
    directory,
    owner::{Owner, clock},
    stamp::OnceHeader,
    window::Window,
};
use crate::{kafka::Scan, model::ONCE_HEADER};

const SLICE: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Replay {
    scan: Scan,
    ends: BTreeMap<u32, i64>,
}

impl Owner {
    pub fn catch_up(&mut self) -> anyhow::Result<()> {
        if self.replay.is_none() {
            self.replay = self.begin_replay()?;
        }
        let Some(Replay { scan, ends }) = &mut self.replay else {
            return Ok(());
        };
        let (started, unfinished) = (clock(), scan.ends.len());
        let stamp_name = CString::new(ONCE_HEADER)?;
        while scan.ends.len() == unfinished && unfinished > 0 && started.now.elapsed() < SLICE {
            let Some(record) = self.reader.next(scan, Duration::from_millis(5))? else {
                break;
            };
            let stamp = record
                .header(&stamp_name)
                .map(OnceHeader::decode)
                .transpose()?
                .flatten();
            if let Some((stamp, window)) = stamp.zip(
                self.shards
                    .get_mut(&record.partition())
                    .and_then(|shard| shard.window.as_mut()),
            ) {
                window.remember(record.key(), stamp, record.offset(), started.epoch_seconds);
            }
        }
        for (partition, end) in
            ends.extract_if(.., |partition, _| !scan.ends.contains_key(partition))
        {
            let Some(shard) = self.shards.get_mut(&partition) else {
                continue;
            };
            shard.window.iter_mut().for_each(|window| window.next = end);
            let took = shard
                .behind_since
                .take()
                .map_or(Duration::ZERO, |since| since.elapsed());
            self.shared
                .meters
                .rebuild_seconds
                .observe(took.as_secs_f64());
            self.shared.condition.lock().1 = took;
        }
        self.replay.take_if(|replay| replay.ends.is_empty());
        Ok(())
    }

    /// Partitions without a leader are left for later, so that they hold up no other.
    fn begin_replay(&mut self) -> anyhow::Result<Option<Replay>> {
        let view = self.shared.topic.view.load_full();
        let behind = self
            .shards
            .iter()
            .filter(|(_, shard)| shard.behind_since.is_some())
            .map(|(&partition, _)| partition);
        let behind: Vec<_> = behind
            .filter(|&partition| view.is_writable(partition))
            .collect();
        let Some(&highest) = behind.last() else {
            return Ok(None);
        };
        // The ends come first: if a transaction commits between the two questions, its note is then seen.
        let mut ranges = self.reader.extents(behind)?;
        let notes = self.reader.committed(0..highest + 1, TIMEOUT)?;
        for (partition, range) in &mut ranges {
            let Some(shard) = self.shards.get_mut(partition) else {
                continue;
            };
            // An owner commits a note before its first write, so without an offset nothing was ever stamped.
            let start = notes.get(partition).map_or(range.end, |(_, note)| {
                directory::read_note(note).map_or(range.start, |(start, _)| start)
            });
            let window = shard
                .window
                .get_or_insert_with(|| Window::new(self.promises.window.0, start.min(range.end)));
            range.start = range.start.max(window.next);
        }
        self.announced = None;
        let ends = ranges
            .iter()
            .map(|(&partition, range)| (partition, range.end))
            .collect();
        tracing::debug!(topic = self.shared.topic.name, ?ranges, "reads the log");
        Ok(Some(Replay {
            scan: self.reader.scan(&ranges)?,
            ends,
        }))
    }
}
