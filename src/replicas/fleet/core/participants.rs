//! Which replicas have a say in a topic. One that cannot serve it has none, so deployments with different topics
//! can share a fleet topic without holding up each other's moves.

use super::{FleetLog, log::Member, record::Wanted};
use crate::{
    replicas::moves::core::{Participant, Wish},
    text::matches_pattern,
};

impl Member {
    /// The first of its patterns that could start the topic.
    pub fn pattern_for(&self, topic: &str) -> Option<&Wanted> {
        let mut patterns = self.heartbeat.patterns.iter().flatten();
        let (_, wanted) = patterns.find(|(pattern, _)| matches_pattern(pattern, topic))?;
        Some(wanted)
    }

    /// Whether one of its leases on a topic with these settings may still be running.
    fn may_write(&self, wanted: Option<&Wanted>) -> bool {
        match wanted {
            Some(wanted) => !self.is_gone || wanted.groups.is_none(),
            None => !self.is_gone && self.heartbeat.patterns.is_none(),
        }
    }
}

impl FleetLog {
    /// `own` is this replica's wish for the topic, and `own_pattern` that of the entry which it comes from.
    pub fn participants<'a>(
        &'a self,
        topic: &str,
        own: Wish<'a>,
        own_pattern: Option<&Wanted>,
    ) -> Vec<Participant<'a>> {
        let mut participants = Vec::new();
        for member in self.members.values() {
            let heartbeat = &member.heartbeat;
            let listed = heartbeat.wanted.get(topic);
            let wanted = listed.or_else(|| member.pattern_for(topic));
            if !member.may_write(wanted) {
                continue;
            }
            let mut wish = wanted.map(Wanted::wish);
            // A pattern's fingerprint leaves out what Kafka and the registry fill in. An equal pattern would make of
            // the topic what this replica makes of it.
            if let (None, Some(wish), Some(pattern)) = (listed, &mut wish, own_pattern)
                && wish.fingerprint == pattern.fingerprint
            {
                wish.fingerprint = own.fingerprint;
            }
            if let (None, Some(wish), Some(pattern)) = (listed, &mut wish, own_pattern)
                && wish.overflow == pattern.overflow.as_deref()
            {
                wish.overflow = own.overflow;
            }
            participants.push(Participant {
                name: &heartbeat.name,
                wish,
                is_version_0_1: heartbeat.patterns.is_none(),
                is_silent: member.is_gone,
                groups: wanted
                    .and_then(|wanted| wanted.groups.as_deref())
                    .unwrap_or_default(),
                confirmed: heartbeat.confirmed.get(topic).copied().unwrap_or(0),
                owns: heartbeat.owns.get(topic).map_or(&[], Vec::as_slice),
                waits_for: heartbeat.waits.get(topic).map(String::as_str),
            });
        }
        participants
    }

    /// The live replicas that run the topic and have this overflow topic, by id. They share the work that one is enough for.
    pub fn running<'a>(
        &'a self,
        topic: &'a str,
        overflow: Option<&'a str>,
    ) -> impl Iterator<Item = &'a str> {
        let is_fit = move |wanted: &Wanted| wanted.overflow.as_deref() == overflow;
        let members = self.members.iter().filter(move |(_, member)| {
            !member.is_gone && member.heartbeat.wanted.get(topic).is_some_and(is_fit)
        });
        members.map(|(id, _)| id.as_str())
    }

    /// Whether every replica that could serve this entry has paused it. `entry` is a topic's name or a pattern.
    pub fn all_have_paused(&self, entry: &str) -> bool {
        self.members.values().all(|member| {
            let heartbeat = &member.heartbeat;
            let mut patterns = heartbeat.patterns.iter().flatten();
            let of_pattern = patterns
                .find(|(pattern, _)| pattern == entry)
                .map(|(_, wanted)| wanted);
            let wanted = of_pattern
                .or(heartbeat.wanted.get(entry))
                .or_else(|| member.pattern_for(entry));
            !member.may_write(wanted) || wanted.is_none_or(|wanted| wanted.paused)
        })
    }
}
