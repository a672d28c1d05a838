//! Where a deferred event waits, and the header that it and its copy have.

use std::num::{NonZeroU8, TryFromIntError};

use serde::{Deserialize, Serialize};

pub const DEFERRED_HEADER: &str = "keyway-deferred";
/// The most that it adds to a record, with Kafka's framing.
pub const DEFERRED_HEADER_BYTES: usize = 112;

/// A partition of an overflow topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "u8", try_from = "u8")]
pub struct Queue(NonZeroU8);

impl Queue {
    /// The first is kept for moves, so that no flood can stand in their way.
    pub const FOR_MOVES: Self = Self(NonZeroU8::MIN);
    /// A move's partitions and the queues share one numbering, in which the queues come after every real partition.
    const FIRST_NUMBER: u32 = 1 << 16;

    /// Those of an overflow topic with this many partitions.
    pub fn all(partitions: u32) -> impl Iterator<Item = Self> {
        (0..partitions).map_while(|partition| u8::try_from(partition).ok()?.try_into().ok())
    }

    /// In the overflow topic.
    pub fn partition(self) -> u32 {
        u8::from(self).into()
    }

    /// Among a move's partitions.
    pub fn number(self) -> u32 {
        Self::FIRST_NUMBER + self.partition()
    }

    /// `None` for the number of a real partition.
    pub fn from_number(number: u32) -> Option<Self> {
        u8::try_from(number.checked_sub(Self::FIRST_NUMBER)?)
            .ok()?
            .try_into()
            .ok()
    }
}

impl From<Queue> for u8 {
    fn from(queue: Queue) -> Self {
        queue.0.get() - 1
    }
}

impl TryFrom<u8> for Queue {
    type Error = TryFromIntError;

    fn try_from(partition: u8) -> Result<Self, Self::Error> {
        partition.wrapping_add(1).try_into().map(Self)
    }
}

/// The value is `1;d=DEFERRAL;t=MILLISECONDS;p=PARTITION[;n=PARTITION][;o=OFFSET][;x]`.
///
/// Every later release must read version 1. A reader passes over the fields that it does not know.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeferredHeader {
    pub deferral: u64,
    /// When the event was accepted, in epoch milliseconds. The caller may have set the record's own timestamp.
    pub accepted_at: i64,
    /// Under the routing that was in force, and under the one that a move leads to.
    pub partition: u32,
    pub next_partition: Option<u32>,
    /// Whether the caller named the partition.
    pub is_explicit: bool,
    /// On a copy, the offset in the overflow topic that it was made from.
    pub offset: Option<i64>,
}

impl DeferredHeader {
    /// Runs for every record, so it avoids the cost of `format!`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.push(b'1');
        for (name, value) in [
            (b";d=", Some(self.deferral as i64)),
            (b";t=", Some(self.accepted_at)),
            (b";p=", Some(self.partition.into())),
            (b";n=", self.next_partition.map(i64::from)),
            (b";o=", self.offset),
        ] {
            if let Some(value) = value {
                out.extend_from_slice(name);
                out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
            }
        }
        if self.is_explicit {
            out.extend_from_slice(b";x");
        }
    }

    /// `None` unless it is of version 1.
    pub fn decode(value: &[u8]) -> Option<Self> {
        let fields = str::from_utf8(value.strip_prefix(b"1;")?).ok()?;
        let mut header = Self::default();
        for field in fields.split(';') {
            match field.split_at_checked(2).unwrap_or((field, "")) {
                ("d=", number) => header.deferral = number.parse().ok()?,
                ("t=", number) => header.accepted_at = number.parse().ok()?,
                ("p=", number) => header.partition = number.parse().ok()?,
                ("n=", number) => header.next_partition = Some(number.parse().ok()?),
                ("o=", number) => header.offset = Some(number.parse().ok()?),
                ("x", _) => header.is_explicit = true,
                _ => {}
            }
        }
        Some(header)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_of_version_one_stay_readable() {
        let text = b"1;d=7;t=1798700000000;p=10;n=12;o=41;x";
        let header = DeferredHeader {
            deferral: 7,
            accepted_at: 1_798_700_000_000,
            partition: 10,
            next_partition: Some(12),
            is_explicit: true,
            offset: Some(41),
        };
        let mut encoded = Vec::new();
        header.encode(&mut encoded);
        assert_eq!(encoded, text);
        assert_eq!(DeferredHeader::decode(text), Some(header));
        assert_eq!(DeferredHeader::decode(b"2;d=7"), None);
    }
}
