//! The ids and positions that moved keys have left in their old partitions.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::{
    id_index::shorten,
    id_log::IdLog,
    window::{ID_BYTES, POSITION_BYTES},
};
use crate::model::{KeyHash, OnceHeader, Position};

/// What a replica knows of one life of a topic. All its partitions share it, so an event costs one look however many
/// moves there have been. Records may be added in any order, and more than once.
#[derive(Default)]
pub struct Inherited {
    /// Each id's checksum, and the second in which it leaves the window.
    ids: IdLog,
    /// For each `add`, the number after its last id, and the second in which the last of them leaves the window.
    additions: VecDeque<(u64, u32)>,
    positions: HashMap<KeyHash, (Position, u32)>,
}

impl Inherited {
    pub fn bytes(&self) -> usize {
        self.ids.len() * ID_BYTES + self.positions.len() * POSITION_BYTES
    }

    pub fn add(&mut self, records: &[(KeyHash, OnceHeader)], window_seconds: u32) {
        let mut last_second = 0;
        for (key, header) in records {
            let until = header.written_at.saturating_add(window_seconds);
            last_second = last_second.max(until);
            if let Some(id) = header.identity.id
                && self.checksum(id.hash, until).is_none()
            {
                self.ids.push(shorten(id.hash), [id.checksum, until]);
            }
            if let Some(position) = header.identity.position {
                let known = self.positions.entry(*key).or_insert((position, until));
                *known = (known.0.max(position), known.1.max(until));
            }
        }
        self.additions.push_back((self.ids.end(), last_second));
    }

    pub fn checksum(&self, hash: u128, now_seconds: u32) -> Option<u32> {
        if self.additions.is_empty() {
            return None;
        }
        let (_, [checksum, until]) = self.ids.find(shorten(hash))?;
        (until >= now_seconds).then_some(checksum)
    }

    pub fn position(&self, key: KeyHash, now_seconds: u32) -> Option<Position> {
        let &(position, until) = self.positions.get(&key)?;
        (until >= now_seconds).then_some(position)
    }

    /// Frees what has left the window. All that one move has added is gone within a window of that move.
    pub fn expire(&mut self, now_seconds: u32) {
        let mut end = None;
        while let Some((after, _)) = self
            .additions
            .pop_front_if(|(_, until)| *until < now_seconds)
        {
            end = Some(after);
        }
        match end {
            None => {}
            Some(_) if self.additions.is_empty() => *self = Self::default(),
            Some(end) => {
                self.ids.forget_before(end);
                self.positions.retain(|_, (_, until)| *until >= now_seconds);
            }
        }
    }
}
