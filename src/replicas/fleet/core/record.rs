//! The records of the fleet topic. Each key starts with the version of the format, and every later release reads these.
//!
//! A replica ignores fields and kinds of record that it does not know, and records that are not Keyway's.
//!
//! | Key | Value |
//! |---|---|
//! | `1/replica/ID` | A heartbeat as JSON: its `number`, the replica's `name`, `version` and `lease_ms`, what its file has `wanted` and its `patterns`, the decisions that it has `confirmed`, the partitions that it `owns` during a hold, and what it `waits` for |
//! | `1/gone/ID`, `1/lapsed/ID` | The number of the heartbeat whose shorter or longer lease has ended |
//! | `1/paused/ENTRY` | `true`, once every replica has paused that entry |
//! | `1/decision/TOPIC/VERSION/WRITER` | The topic's whole state as JSON: the `routing` in force, any `move`, the offsets that keys `left_at`, and up to four `earlier` routings. The first record of a version wins. |
//! | `2/decision/TOPIC/VERSION/WRITER` | The same with `overflow`, which has each queue's deferral: `who` waits, and its `phase`. It is used until the window of the last deferral has passed, and a replica that knows only version 1 refuses to serve. |
//! | `1/copied/TOPIC/DEFERRAL` | A copier's `next` offset in its queue, the `ends` from which a successor reads the partitions, and what is `waiting` |
//! | `1/tenants/ID/TOPIC` | The replica's events by second for each tenant that could be over its `pace`. A tenant is named by the first 16 bytes of its SHA-256. |
//! | `1/routing/TOPIC/VERSION/WRITER/PART` | One part of a JSON text with a routing's `settings`, its lookup `tables`, the hashes of its `shared_tables`, and the `slices` of a balanced topic |
//! | `1/table/HASH/PART` | One part of a lookup table of over 64 KiB, in zstd. All routings with that table share it. |
//! | `1/slices/ID/TOPIC` | The number of a period of 5 s, and the replica's events and bytes by slice in it |
//! | `1/errors/ID` | The replica's last error of each code on each topic |
//! | `1/load/ID/TOPIC` | The replica's load by partition and its hottest keys, as JSON |

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    replicas::{
        moves::core::{Balance, Decision, Wish},
        overflow::core::Copied,
    },
    routing::TenantId,
    topics::{Counts, RecentError, SliceLoads, skew::Summary},
};

const FORMAT: &str = "1";
/// A replica that knew only version 1 would write a deferred key's events past those that wait. It refuses this one.
const FORMAT_WITH_OVERFLOW: &str = "2";
/// The kinds that every version of the format has.
const KINDS: [&str; 4] = ["replica", "gone", "decision", "routing"];

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Heartbeat {
        replica: String,
        heartbeat: Heartbeat,
    },
    /// The short lease of this heartbeat, and of every earlier one, has ended. With `u64::MAX`, the replica has left.
    Gone { replica: String, heartbeat: u64 },
    /// The long lease has ended too.
    Lapsed { replica: String, heartbeat: u64 },
    /// Every replica has this entry of the file paused. It holds for each topic until that topic's next decision.
    Paused { entry: String },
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
    /// A part of a large lookup table in zstd, which all routings with that table share.
    TablePart {
        hash: String,
        part: u32,
        bytes: Vec<u8>,
    },
    Load {
        replica: String,
        topic: String,
        summary: Summary,
    },
    /// One replica's counts of the tenants that could be above their rate.
    Tenants {
        replica: String,
        topic: String,
        counts: BTreeMap<TenantId, Counts>,
    },
    /// One replica's load on a balanced topic, in the period with this number.
    Slices {
        replica: String,
        topic: String,
        report: (i64, SliceLoads),
    },
    Errors {
        replica: String,
        errors: Vec<RecentError>,
    },
    /// How far the copier of the deferral with this id has come.
    Copied {
        topic: String,
        deferral: u64,
        copied: Copied,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub number: u64,
    pub name: String,
    pub version: String,
    pub lease_ms: u64,
    /// The topics that its file lists, and those of its patterns that are changing.
    pub wanted: BTreeMap<String, Wanted>,
    /// For each topic with a move, the latest decision before which it has routed nothing that is still undecided.
    pub confirmed: BTreeMap<String, u64>,
    /// Its file's patterns, in their order. Version 0.1 leaves this out, and may start any topic unannounced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patterns: Option<Vec<(String, Wanted)>>,
    /// For each topic whose hold is draining, the partitions that it has fenced and that no other replica writes to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub owns: BTreeMap<String, Vec<u32>>,
    /// For each topic with a move, why it cannot confirm yet.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub waits: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wanted {
    pub fingerprint: String,
    pub key_fingerprint: String,
    /// `None` on a topic without `moves`.
    pub groups: Option<Vec<String>>,
    /// Paused, with no request under way.
    pub paused: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delivery: Option<String>,
    /// The overflow topic. A pattern has its name with the `*`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overflow: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pace: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub balance: Option<Balance>,
}

impl Wanted {
    pub fn wish(&self) -> Wish<'_> {
        Wish {
            fingerprint: &self.fingerprint,
            delivery: self.delivery.as_deref(),
            has_moves: self.groups.is_some(),
            is_paused: self.paused,
            overflow: self.overflow.as_deref(),
            pace: self.pace.as_deref(),
            balance: self.balance,
        }
    }
}

impl Record {
    pub fn pair(&self) -> (String, Option<Vec<u8>>) {
        (self.key(), Some(self.value()))
    }

    pub fn key(&self) -> String {
        match self {
            Self::Heartbeat { replica, .. } => format!("{FORMAT}/replica/{replica}"),
            Self::Gone { replica, .. } => format!("{FORMAT}/gone/{replica}"),
            Self::Lapsed { replica, .. } => format!("{FORMAT}/lapsed/{replica}"),
            Self::Paused { entry } => format!("{FORMAT}/paused/{entry}"),
            Self::Decision {
                topic,
                writer,
                decision,
            } => {
                let format = if decision.overflow.is_some() {
                    FORMAT_WITH_OVERFLOW
                } else {
                    FORMAT
                };
                format!("{format}/decision/{topic}/{}/{writer}", decision.version)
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
            Self::TablePart { hash, part, .. } => format!("{FORMAT}/table/{hash}/{part}"),
            Self::Slices { replica, topic, .. } => format!("{FORMAT}/slices/{replica}/{topic}"),
            Self::Errors { replica, .. } => format!("{FORMAT}/errors/{replica}"),
            Self::Tenants { replica, topic, .. } => format!("{FORMAT}/tenants/{replica}/{topic}"),
            Self::Copied {
                topic, deferral, ..
            } => format!("{FORMAT}/copied/{topic}/{deferral}"),
            Self::Load { replica, topic, .. } => format!("{FORMAT}/load/{replica}/{topic}"),
        }
    }

    pub fn value(&self) -> Vec<u8> {
        let encoded = match self {
            Self::Heartbeat { heartbeat, .. } => serde_json::to_vec(heartbeat),
            Self::Gone { heartbeat, .. } | Self::Lapsed { heartbeat, .. } => {
                serde_json::to_vec(heartbeat)
            }
            Self::Paused { .. } => serde_json::to_vec(&true),
            Self::Decision { decision, .. } => serde_json::to_vec(decision),
            Self::RoutingPart { text, .. } => Ok(text.clone().into_bytes()),
            Self::TablePart { bytes, .. } => Ok(bytes.clone()),
            Self::Slices { report, .. } => serde_json::to_vec(report),
            Self::Errors { errors, .. } => serde_json::to_vec(errors),
            Self::Tenants { counts, .. } => serde_json::to_vec(counts),
            Self::Copied { copied, .. } => serde_json::to_vec(copied),
            Self::Load { summary, .. } => serde_json::to_vec(summary),
        };
        encoded.expect("records have only text and numbers as keys")
    }

    /// `None` for a kind of record that a later release has added, and for one that is not Keyway's.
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
            [FORMAT, "lapsed", replica] => Self::Lapsed {
                replica: replica.into(),
                heartbeat: serde_json::from_slice(value)?,
            },
            [FORMAT, "paused", entry] => Self::Paused {
                entry: entry.into(),
            },
            [FORMAT | FORMAT_WITH_OVERFLOW, "decision", topic, _, writer] => Self::Decision {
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
            [FORMAT, "table", hash, part] => Self::TablePart {
                hash: hash.into(),
                part: part.parse()?,
                bytes: value.to_vec(),
            },
            [FORMAT, "slices", replica, topic] => Self::Slices {
                replica: replica.into(),
                topic: topic.into(),
                report: serde_json::from_slice(value)?,
            },
            [FORMAT, "errors", replica] => Self::Errors {
                replica: replica.into(),
                errors: serde_json::from_slice(value)?,
            },
            [FORMAT, "tenants", replica, topic] => Self::Tenants {
                replica: replica.into(),
                topic: topic.into(),
                counts: serde_json::from_slice(value)?,
            },
            [FORMAT, "copied", topic, deferral] => Self::Copied {
                topic: topic.into(),
                deferral: deferral.parse()?,
                copied: serde_json::from_slice(value)?,
            },
            [FORMAT, "load", replica, topic] => Self::Load {
                replica: replica.into(),
                topic: topic.into(),
                summary: serde_json::from_slice(value)?,
            },
            [format, kind, _, ..]
                if format != FORMAT && format.parse::<u8>().is_ok() && KINDS.contains(&kind) =>
            {
                return Err("it is in a later version of the format; upgrade this replica".into());
            }
            _ => return Ok(None),
        }))
    }
}
