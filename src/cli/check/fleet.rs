//! The fleet topic, and the rights that moves need.

use super::{ClusterCheck, fewest_replicas, note};
use crate::{
    config::{At, Moves},
    kafka::{
        CreateError, GroupOffsets, KafkaError, Members, NewTopic, ResponseError, TopicDescription,
        TopicError, fencing::Fence,
    },
    replicas::{
        fleet::{RIGHTS_REMEDY, ROUTING_GROUP, check_configs},
        owners::probe_transactional_id,
    },
};

pub(super) const LACKS: &str = "the gateway's Kafka user lacks";

impl ClusterCheck<'_> {
    pub(super) async fn check_fleet_topic(&mut self) -> Result<(), KafkaError> {
        let Some(fleet) = &self.loaded.config.fleet else {
            return Ok(());
        };
        let name = &fleet.topic;
        let names = [name.clone()];
        let described = self
            .client
            .metadata(Some(&names))
            .await?
            .topics
            .remove(name);
        let lack = match described
            .unwrap_or(Err(TopicError::Missing))
            .and_then(TopicDescription::require_write)
        {
            Err(TopicError::Missing) => {
                let new = NewTopic {
                    name,
                    partitions: Some(1),
                    replicas: None,
                    configs: Vec::new(),
                };
                let is_denied = matches!(
                    self.client.try_creating(&new).await,
                    Err(CreateError::Denied)
                );
                is_denied.then(|| format!("it does not exist, and {LACKS} the Create right on it"))
            }
            Err(error) => Some(error.to_string()),
            Ok(description) => {
                fewest_replicas(name, &description);
                (!description.may_read()).then(|| format!("{LACKS} the Read right on it"))
            }
        };
        let at = At::top("fleet").to("topic");
        if let Some(lack) = lack {
            self.errors
                .add(&at, format!("`{name}`: {lack}; {RIGHTS_REMEDY}"));
        }
        for configs in self
            .client
            .topic_configs(&names)
            .await
            .unwrap_or_default()
            .values()
        {
            self.errors.ok(&at, check_configs(configs));
        }
        if !GroupOffsets::new(self.client.clone(), ROUTING_GROUP)
            .may_join()
            .await
            .unwrap_or(true)
        {
            note(
                "fleet",
                format_args!(
                    "{LACKS} the Read right on the group `{ROUTING_GROUP}`, so a deleted fleet topic cannot be told from a first start"
                ),
            );
        }
        Ok(())
    }

    pub(super) async fn check_moves(
        &mut self,
        name: &str,
        description: &TopicDescription,
        moves: &Moves,
    ) -> Result<(), KafkaError> {
        let at = At::topic(self.loaded.config.entry_name(name).unwrap_or(name)).to("moves");
        if moves.groups.is_none() && !self.client.may_describe_all_groups().await? {
            self.errors.add(&at, format!("{LACKS} the Describe right on all groups, so Kafka may hide one that reads the topic; grant it, or list them as `groups`"));
        }
        for group in moves.group_names() {
            match self
                .client
                .group_progress(group, name, description.partitions.len() as u32)
                .await
            {
                Ok(progress) if progress.members == Members::Hidden => {
                    note(
                        name,
                        format_args!(
                            "{LACKS} the Describe right on another topic that the group `{group}` reads, so only its commits can show that it reads a new partition"
                        ),
                    );
                }
                Ok(progress) if !progress.reads_topic() => {
                    note(
                        name,
                        format_args!(
                            "the group `{group}` has neither members nor offsets on it, and a move would wait for it; is its name right?"
                        ),
                    );
                }
                Ok(_) => {}
                Err(error)
                    if error.response_error() == Some(ResponseError::GroupAuthorizationFailed) =>
                {
                    self.errors.add(
                        &at.to("groups"),
                        format!("{LACKS} the Describe right on the group `{group}`"),
                    );
                }
                Err(error) => self.errors.add(
                    &at.to("groups"),
                    format!("the group `{group}` cannot be described: {error}"),
                ),
            }
        }
        if !description.may_read() {
            self.errors.add(&at, format!("{LACKS} the Read right on `{name}`, without which a move cannot tell a transaction's marker from an unread record"));
        }
        let fence = Fence::new(self.client.clone(), &probe_transactional_id(name, "check"));
        if let Err(KafkaError::Broker(ResponseError::TransactionalIdAuthorizationFailed)) =
            fence.next_epoch().await
        {
            note(
                name,
                format_args!(
                    "{LACKS} the Write right on the transactional ids that begin with `keyway.{name}.`, so growing waits five minutes for a librdkafka group that is not listed with `reset: earliest`, and Flink needs a longer `hold`"
                ),
            );
        }
        Ok(())
    }
}
