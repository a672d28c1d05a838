//! Whether an overflow topic, as Kafka has it, can be trusted with its topic's events.

use crate::kafka::{TopicDescription, TopicState};

/// Why it cannot. A deferred event has been answered 200, so it must be as safe there as in its own topic.
pub fn misfit(name: &str, overflow: &TopicState, own: &TopicState) -> Option<String> {
    let (partitions, replicas) = match &overflow.description {
        Ok(description) => description.shape(),
        Err(error) => {
            return Some(format!(
                "the overflow topic cannot be used: {}",
                error.detail
            ));
        }
    };
    let own_replicas = match &own.description {
        Ok(description) => description.shape().1,
        Err(error) => return Some(error.detail.clone()),
    };
    let limits = &overflow.limits;
    let is_unclean = |state: &TopicState| {
        state
            .configs
            .get("unclean.leader.election.enable")
            .is_some_and(|value| value == "true")
    };
    let is_readable = |state: &TopicState| {
        state
            .description
            .as_ref()
            .is_ok_and(TopicDescription::may_read)
    };
    let lack = if !is_readable(overflow) || !is_readable(own) {
        "cannot be copied, since the gateway's Kafka user lacks the Read right on it or on its topic".to_owned()
    } else if limits.compacted {
        "is compacted; set `cleanup.policy=delete`".to_owned()
    } else if let Some(erasure) = limits.earliest_erasure {
        format!("could drop events that wait; set `{}=-1`", erasure.setting)
    } else if limits.max_message_bytes < own.limits.max_message_bytes {
        format!(
            "takes smaller records than its topic; set `max.message.bytes={}`",
            own.limits.max_message_bytes
        )
    } else if replicas < own_replicas {
        format!("has fewer replicas than its topic, which has {own_replicas}")
    } else if limits.min_in_sync < own.limits.min_in_sync {
        format!(
            "is less durable than its topic; set `min.insync.replicas={}`",
            own.limits.min_in_sync
        )
    } else if is_unclean(overflow) && !is_unclean(own) {
        "is less durable than its topic; set `unclean.leader.election.enable=false`".to_owned()
    } else if limits.uses_log_append_time && !own.limits.uses_log_append_time {
        "would replace the events' timestamps; set `message.timestamp.type=CreateTime`".to_owned()
    } else if partitions < 2 {
        "needs at least two partitions, one for moves and one for a tenant".to_owned()
    } else {
        return None;
    };
    Some(format!("the overflow topic `{name}` {lack}"))
}
