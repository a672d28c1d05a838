//! A balanced topic's load by slice, over one period.

use serde::{Deserialize, Serialize};

use super::skew::Load;
use crate::config::SliceTable;

/// What one replica has counted since its last report.
#[derive(Default)]
pub struct SliceCounter {
    base: u32,
    loads: Vec<Load>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SliceLoads {
    /// The `base` and the length of the table. Loads can be compared for as long as these stay, wherever the slices move.
    pub shape: (u32, usize),
    /// Each slice that has had events, with their number and bytes.
    pub loads: Vec<(u32, u64, u64)>,
}

impl SliceCounter {
    /// Takes each event's slice and size.
    pub fn count(&mut self, table: &SliceTable, events: impl Iterator<Item = (usize, u32)>) {
        if (self.base, self.loads.len()) != (table.base, table.homes.len()) {
            *self = Self {
                base: table.base,
                loads: vec![Load::default(); table.homes.len()],
            };
        }
        for (slice, bytes) in events {
            self.loads[slice] += Load {
                events: 1,
                bytes: bytes.into(),
            };
        }
    }

    /// `None` if there has been no event.
    pub fn take(&mut self) -> Option<SliceLoads> {
        let Self { base, loads } = std::mem::take(self);
        let used = (0..).zip(&loads).filter(|(_, load)| load.events > 0);
        let used = Vec::from_iter(used.map(|(slice, load)| (slice, load.events, load.bytes)));
        (!used.is_empty()).then_some(SliceLoads {
            shape: (base, loads.len()),
            loads: used,
        })
    }
}
