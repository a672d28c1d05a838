//! The `keyway-once` record header: `1;t=SECONDS[;i=ID;c=CHECKSUM][;p=POSITION]`.
//!
//! Every later release must read version 1. A field that a reader does not know is passed over.

use std::io::Write;

use crate::model::EventIdentity;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OnceHeader {
    /// When the record was written, in epoch seconds. The record's own timestamp is the caller's to set.
    pub written: u32,
    pub mark: EventIdentity,
}

impl OnceHeader {
    pub fn encode(&self) -> Vec<u8> {
        let mut text = Vec::with_capacity(96);
        write!(text, "1;t={}", self.written).ok();
        if let Some(([high, low], content)) = self.mark.id {
            write!(text, ";i={high:016x}{low:016x};c={content:08x}").ok();
        }
        if let Some(position) = self.mark.position {
            write!(text, ";p={position}").ok();
        }
        text
    }

    /// `Ok(None)` for a header that is not Keyway's. A later version is an error: ids would be missed.
    pub fn decode(header: &[u8]) -> anyhow::Result<Option<Self>> {
        let Some((version, fields)) = std::str::from_utf8(header)
            .ok()
            .and_then(|text| text.split_once(';'))
        else {
            return Ok(None);
        };
        if version != "1" {
            anyhow::ensure!(
                version.parse::<u8>().is_err(),
                "the log has a keyway-once header of version {version}; upgrade this replica"
            );
            return Ok(None);
        }
        let (mut written, mut id, mut content, mut position) = (None, None, None, None);
        for (name, value) in fields.split(';').filter_map(|field| field.split_once('=')) {
            match name {
                "t" => written = value.parse().ok(),
                "i" => {
                    id = u128::from_str_radix(value, 16)
                        .ok()
                        .map(|id| [(id >> 64) as u64, id as u64])
                }
                "c" => content = u32::from_str_radix(value, 16).ok(),
                "p" => position = value.parse().ok(),
                _ => {}
            }
        }
        Ok(written.map(|written| Self {
            written,
            mark: EventIdentity {
                id: id.zip(content),
                position,
            },
        }))
    }
}
