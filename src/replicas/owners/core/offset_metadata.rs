//! What an owner writes into the metadata of its group's committed offset: `1 START ADDRESS`.

use crate::kafka::CommittedOffset;

/// The address of an owner that has stopped sending. Nothing can listen there, so a release that does not know
/// its meaning finds no owner, which is right.
const NOBODY: &str = "0.0.0.0:0";

#[derive(Debug, PartialEq)]
pub struct OffsetMetadata<'a> {
    /// The offset from which the next owner must read to rebuild the window.
    pub window_start: i64,
    /// The owner's `peers.advertise`, which is empty without `peers`. `None` once it has stopped sending.
    pub owner: Option<&'a str>,
}

impl<'a> OffsetMetadata<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (start, address) = text.strip_prefix("1 ")?.split_once(' ')?;
        Some(Self {
            window_start: start.parse().ok()?,
            owner: (address != NOBODY).then_some(address),
        })
    }

    pub fn at(&self, offset: i64) -> CommittedOffset {
        CommittedOffset {
            offset,
            metadata: format!("1 {} {}", self.window_start, self.owner.unwrap_or(NOBODY)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_is_read_and_written() {
        for (text, owner) in [
            ("1 42 10.0.0.7:8082", Some("10.0.0.7:8082")),
            ("1 42 ", Some("")),
            ("1 42 0.0.0.0:0", None),
        ] {
            let metadata = OffsetMetadata {
                window_start: 42,
                owner,
            };
            assert_eq!(metadata.at(50).metadata, text);
            assert_eq!(OffsetMetadata::parse(text), Some(metadata));
        }
        assert_eq!(OffsetMetadata::parse(""), None);
    }
}
