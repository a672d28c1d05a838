//! A note of each topic's routing outside the fleet topic: `1 FLEET_TOPIC FINGERPRINT`, in the metadata of an offset.
//! The offset is that of partition 0, and `*` stands for no fleet.
//!
//! It tells a first start from one after the fleet topic was lost, and shows that a topic has since been served with
//! no fleet or by another.

/// In place of the fleet topic's name, which cannot have this character.
const NO_FLEET: &str = "*";

#[derive(Clone, Debug, PartialEq)]
pub struct LastRouting {
    pub fleet_topic: Option<String>,
    /// During a move it has both fingerprints, and so equals that of no file.
    pub fingerprint: String,
}

impl LastRouting {
    pub fn parse(text: &str) -> Option<Self> {
        let (fleet_topic, fingerprint) = text.strip_prefix("1 ")?.split_once(' ')?;
        Some(Self {
            fleet_topic: (fleet_topic != NO_FLEET).then(|| fleet_topic.to_owned()),
            fingerprint: fingerprint.to_owned(),
        })
    }

    pub fn text(&self) -> String {
        let fleet_topic = self.fleet_topic.as_deref().unwrap_or(NO_FLEET);
        format!("1 {fleet_topic} {}", self.fingerprint)
    }
}
