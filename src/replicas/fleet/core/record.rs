//! The records of the fleet topic. Each key starts with the version of the format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Decision;
use crate::topics::skew::Summary;

const FORMAT: &str = "1";

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Heartbeat {
        replica: String,
        heartbeat: Heartbeat,
    },
    /// The lease of this heartbeat, and of every earlier one, has ended.
    Gone { replica: String, heartbeat: u64 },
    /// With its writer in the key, since compaction would keep the last of two with one key, and the first wins.
    Decision {
        topic: String,
        writer: String,
        decision: Box<Decision>,
    },
    RoutingPart {
        topic: String,
        version: u64,
        writer: String,
        part: u32,
        text: String,
    },
    Load {
        replica: String,
        topic: String,
        summary: Summary,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub number: u64,
    pub name: String,
    pub version: String,
    pub lease_ms: u64,
    /// Its file's topics.
    pub wanted: BTreeMap<String, Wanted>,
    /// For each topic with a move, the latest decision before which it has routed nothing that is still undecided.
    pub confirmed: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wanted {
    pub fingerprint: String,
    pub key_fingerprint: String,
    /// `None` on a topic without `moves`.
    pub groups: Option<Vec<String>>,
    /// Paused, with no request under way.
    pub paused: bool,
}

impl Record {
    pub fn key(&self) -> String {
        match self {
            Self::Heartbeat { replica, .. } => format!("{FORMAT}/replica/{replica}"),
            Self::Gone { replica, .. } => format!("{FORMAT}/gone/{replica}"),
            Self::Decision {
                topic,
                writer,
                decision,
            } => {
                format!("{FORMAT}/decision/{topic}/{}/{writer}", decision.version)
            }
            Self::RoutingPart {
                topic,
                version,
                writer,
                part,
                ..
            } => {
                format!("{FORMAT}/routing/{topic}/{version}/{writer}/{part}")
            }
            Self::Load { replica, topic, .. } => format!("{FORMAT}/load/{replica}/{topic}"),
        }
    }

    pub fn value(&self) -> Vec<u8> {
        let encoded = match self {
            Self::Heartbeat { heartbeat, .. } => serde_json::to_vec(heartbeat),
            Self::Gone { heartbeat, .. } => serde_json::to_vec(heartbeat),
            Self::Decision { decision, .. } => serde_json::to_vec(decision),
            Self::RoutingPart { text, .. } => Ok(text.clone().into_bytes()),
            Self::Load { summary, .. } => serde_json::to_vec(summary),
        };
        encoded.expect("records have only text and numbers as keys")
    }

    /// `None` for a kind of record that a later release has added, and that this one may ignore.
    pub fn parse(key: &str, value: &[u8]) -> Result<Option<Self>, Box<dyn std::error::Error>> {
        let parts: Vec<_> = key.split('/').collect();
        Ok(Some(match parts[..] {
            [FORMAT, "replica", replica] => Self::Heartbeat {
                replica: replica.into(),
                heartbeat: serde_json::from_slice(value)?,
            },
            [FORMAT, "gone", replica] => Self::Gone {
                replica: replica.into(),
                heartbeat: serde_json::from_slice(value)?,
            },
            [FORMAT, "decision", topic, _, writer] => Self::Decision {
                topic: topic.into(),
                writer: writer.into(),
                decision: serde_json::from_slice(value)?,
            },
            [FORMAT, "routing", topic, version, writer, part] => Self::RoutingPart {
                topic: topic.into(),
                version: version.parse()?,
                writer: writer.into(),
                part: part.parse()?,
                text: str::from_utf8(value)?.into(),
            },
            [FORMAT, "load", replica, topic] => Self::Load {
                replica: replica.into(),
                topic: topic.into(),
                summary: serde_json::from_slice(value)?,
            },
            [FORMAT, ..] => return Ok(None),
            _ => return Err("it is not in version 1 of the format".into()),
        }))
    }
}
