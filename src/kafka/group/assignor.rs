//! The range assignor, in the consumer protocol's encoding. Replicas that use librdkafka can share the group.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::{
    messages::{
        ConsumerProtocolAssignment, ConsumerProtocolSubscription,
        consumer_protocol_assignment::TopicPartition, join_group_response::JoinGroupResponseMember,
        sync_group_request::SyncGroupRequestAssignment,
    },
    protocol::{Decodable, Encodable},
};

use super::{Assignment, Subscription};
use crate::kafka::{KafkaError, metadata::topic_name};

pub const NAME: &str = "range";
/// Later versions only add fields at the end, so every version can be read as this one.
const VERSION: i16 = 0;

fn encode(message: &impl Encodable) -> Result<Bytes, KafkaError> {
    let mut out = BytesMut::new();
    out.put_i16(VERSION);
    message
        .encode(&mut out, VERSION)
        .map_err(KafkaError::malformed)?;
    Ok(out.freeze())
}

/// A member without partitions may be sent no bytes at all.
fn decode<M: Decodable + Default>(mut bytes: Bytes) -> Result<M, KafkaError> {
    match bytes.try_get_i16() {
        Ok(_) => M::decode(&mut bytes, VERSION).map_err(KafkaError::malformed),
        Err(_) => Ok(M::default()),
    }
}

/// The partition counts travel as user data. A member that has seen a topic grow thereby starts a rebalance, which
/// an unchanged subscription would not, and the leader need not have seen the growth itself.
pub fn encode_subscription(subscription: &Subscription) -> Result<Bytes, KafkaError> {
    let topics = subscription
        .keys()
        .map(|name| name.clone().into())
        .collect();
    let counts = subscription
        .values()
        .flat_map(|count| count.to_be_bytes())
        .collect();
    encode(
        &ConsumerProtocolSubscription::default()
            .with_topics(topics)
            .with_user_data(Some(counts)),
    )
}

pub fn decode_assignment(bytes: Bytes) -> Result<Assignment, KafkaError> {
    let mut assignment = Assignment::new();
    for topic in decode::<ConsumerProtocolAssignment>(bytes)?.assigned_partitions {
        assignment.insert(
            topic.topic.to_string(),
            topic
                .partitions
                .iter()
                .map(|&partition| partition as u32)
                .collect(),
        );
    }
    Ok(assignment)
}

pub fn assign(
    members: &[JoinGroupResponseMember],
) -> Result<Vec<SyncGroupRequestAssignment>, KafkaError> {
    let mut subscriptions = BTreeMap::new();
    for member in members {
        let message: ConsumerProtocolSubscription = decode(member.metadata.clone())?;
        let mut counts = message.user_data.unwrap_or_default();
        let topics = message
            .topics
            .iter()
            .map(|name| (name.to_string(), counts.try_get_u32().unwrap_or(0)));
        subscriptions.insert(member.member_id.to_string(), topics.collect());
    }
    let mut encoded = Vec::new();
    for (member_id, assignment) in assign_ranges(&subscriptions) {
        let entry = |(name, partitions): (String, Vec<u32>)| {
            TopicPartition::default()
                .with_topic(topic_name(&name))
                .with_partitions(
                    partitions
                        .into_iter()
                        .map(|partition| partition as i32)
                        .collect(),
                )
        };
        let message = ConsumerProtocolAssignment::default()
            .with_assigned_partitions(assignment.into_iter().map(entry).collect());
        encoded.push(
            SyncGroupRequestAssignment::default()
                .with_member_id(member_id.into())
                .with_assignment(encode(&message)?),
        );
    }
    Ok(encoded)
}

/// Gives each subscriber of a topic one range of its partitions.
fn assign_ranges(subscriptions: &BTreeMap<String, Subscription>) -> BTreeMap<String, Assignment> {
    let mut topics = BTreeMap::<&String, (u32, Vec<&String>)>::new();
    let mut assignments = BTreeMap::new();
    for (member_id, subscription) in subscriptions {
        assignments.insert(member_id.clone(), Assignment::new());
        for (topic, &count) in subscription {
            let (highest_count, subscribers) = topics.entry(topic).or_default();
            *highest_count = count.max(*highest_count);
            subscribers.push(member_id);
        }
    }
    let is_shared_group = topics.len() > 1;
    for (topic, (count, mut subscribers)) in topics {
        let members = subscribers.len() as u32;
        if is_shared_group {
            // Otherwise the first member would own every topic that has only one partition.
            subscribers.rotate_left((crc32fast::hash(topic.as_bytes()) % members) as usize);
        }
        let mut start = 0;
        for (place, member_id) in (0..).zip(subscribers) {
            let end = start + count / members + u32::from(place < count % members);
            assignments
                .entry(member_id.clone())
                .or_default()
                .insert(topic.clone(), (start..end).collect());
            start = end;
        }
    }
    assignments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_known_count_is_shared_out_in_ranges() {
        let member = |name: &str, count| {
            (
                name.to_owned(),
                Subscription::from([("t".to_owned(), count)]),
            )
        };
        let assignments = assign_ranges(&BTreeMap::from([member("a", 3), member("b", 5)]));
        assert_eq!(assignments["a"]["t"], [0, 1, 2]);
        assert_eq!(assignments["b"]["t"], [3, 4]);
    }

    #[test]
    fn small_topics_are_spread_over_the_members() {
        let subscription: Subscription = (0..90).map(|number| (format!("t{number}"), 1)).collect();
        let members = ["a", "b", "c"].map(|name| (name.to_owned(), subscription.clone()));
        for assignment in assign_ranges(&BTreeMap::from(members)).values() {
            assert!((20..=40).contains(&assignment.values().flatten().count()));
        }
    }
}
