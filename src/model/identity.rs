//! What `exactly_once` and `order_by` know an event by, and the record header that stores it.

pub const ONCE_HEADER: &str = "keyway-once";
pub const LATE_HEADER: &str = "keyway-late";
/// What the `keyway-once` header adds to a record that has only an id.
const HEADER_BYTES_WITH_ID: u32 = 73;
/// The most that both headers add to a record that has a position.
const HEADER_BYTES_WITH_POSITION: u32 = 160;

/// Each event has one, which is copied and read several times. Its parts are packed, since the alignment of their
/// 128-bit numbers would make it 80 bytes long and not 44.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EventIdentity {
    pub id: Option<EventId>,
    pub position: Option<Position>,
}

impl EventIdentity {
    /// The most that the gateway's own headers add to the record. Batches and Produce requests are cut by this, so
    /// too little would get one refused, and too much would leave them partly empty.
    pub fn header_bytes(&self) -> u32 {
        match (self.id, self.position) {
            (_, Some(_)) => HEADER_BYTES_WITH_POSITION,
            (Some(_), None) => HEADER_BYTES_WITH_ID,
            (None, None) => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(Rust, packed(4))]
pub struct EventId {
    /// Of the key and the id together, so that ids are scoped to their key.
    pub hash: u128,
    /// Of the content, to tell a repeat from another event under the same id.
    pub checksum: u32,
}

/// A value of the `order_by` field in billionths, which fits counters, decimals and nanoseconds alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed(4))]
pub struct Position(pub i128);

impl Position {
    pub const DECIMALS: u32 = 9;
    const UNIT: i128 = 10_i128.pow(Self::DECIMALS);

    pub fn from_count(count: i64) -> Self {
        Self(i128::from(count) * Self::UNIT)
    }

    /// `None` for a fraction, or for a number beyond 64 bits.
    pub fn to_count(self) -> Option<i64> {
        if self.0 % Self::UNIT != 0 {
            return None;
        }
        i64::try_from(self.0 / Self::UNIT).ok()
    }

    pub fn successor(self) -> Self {
        Self(self.0.saturating_add(Self::UNIT))
    }
}

/// Stands for a key, which may be long, in tables that outlive its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KeyHash([u8; 16]);

impl KeyHash {
    pub fn of(key: Option<&[u8]>) -> Self {
        Self(xxhash_rust::xxh3::xxh3_128(key.unwrap_or_default()).to_le_bytes())
    }
}

/// The value of the `keyway-once` header: `1;t=SECONDS[;i=ID;c=CHECKSUM][;p=POSITION]`.
///
/// Every later release must read version 1. A reader passes over the fields that it does not know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OnceHeader {
    /// In epoch seconds. The record's own timestamp cannot serve, since the caller may set it.
    pub written_at: u32,
    pub identity: EventIdentity,
}

/// Passing over a later version's header would miss its id, and so write a duplicate.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the log has a keyway-once header of version {0}; upgrade this replica")]
pub struct UnknownHeaderVersion(u8);

impl OnceHeader {
    /// Runs for every record, so it avoids the cost of `format!`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(b"1;t=");
        out.extend_from_slice(itoa::Buffer::new().format(self.written_at).as_bytes());
        if let Some(id) = self.identity.id {
            out.extend_from_slice(b";i=");
            push_hex(out, id.hash.to_be_bytes());
            out.extend_from_slice(b";c=");
            push_hex(out, id.checksum.to_be_bytes());
        }
        if let Some(position) = self.identity.position {
            out.extend_from_slice(b";p=");
            out.extend_from_slice(itoa::Buffer::new().format(position.0).as_bytes());
        }
    }

    /// `Ok(None)` for a header that is not Keyway's.
    pub fn decode(header: &[u8]) -> Result<Option<Self>, UnknownHeaderVersion> {
        let text = str::from_utf8(header).unwrap_or_default();
        let Some((version, fields)) = text.split_once(';') else {
            return Ok(None);
        };
        match version.parse() {
            Ok(1) => {}
            Ok(later) => return Err(UnknownHeaderVersion(later)),
            Err(_) => return Ok(None),
        }
        let mut written_at = None;
        let mut hash = None;
        let mut checksum = None;
        let mut position = None;
        for field in fields.split(';') {
            match field.split_once('=') {
                Some(("t", value)) => written_at = value.parse().ok(),
                Some(("i", value)) => hash = u128::from_str_radix(value, 16).ok(),
                Some(("c", value)) => checksum = u32::from_str_radix(value, 16).ok(),
                Some(("p", value)) => position = value.parse().ok().map(Position),
                _ => {}
            }
        }
        let id = hash
            .zip(checksum)
            .map(|(hash, checksum)| EventId { hash, checksum });
        Ok(written_at.map(|written_at| Self {
            written_at,
            identity: EventIdentity { id, position },
        }))
    }
}

fn push_hex<const N: usize>(out: &mut Vec<u8>, bytes: [u8; N]) {
    out.extend_from_slice(const_hex::Buffer::<N>::new().format(&bytes).as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_of_version_one_stay_readable() {
        let text = b"1;t=1766664000;i=00000000000000070000000000000000;c=0000002a;p=-7000000000";
        let id = Some(EventId {
            hash: 7 << 64,
            checksum: 42,
        });
        let identity = EventIdentity {
            id,
            position: Some(Position::from_count(-7)),
        };
        let header = OnceHeader {
            written_at: 1_766_664_000,
            identity,
        };
        let mut encoded = Vec::new();
        header.encode(&mut encoded);
        assert_eq!(encoded, text);
        assert_eq!(OnceHeader::decode(text), Ok(Some(header)));
        assert_eq!(OnceHeader::decode(b"someone else's"), Ok(None));
        assert_eq!(OnceHeader::decode(b"2;t=1"), Err(UnknownHeaderVersion(2)));
    }
}
