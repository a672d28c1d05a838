//! The rights that `exactly_once` and `order_by` need, and whether the brokers fence an owner.

use super::{ClusterCheck, note};
use crate::{
    config::At,
    kafka::{
        GroupOffsets, KafkaError, PartitionLog, ResponseError, TopicDescription,
        fencing::{self, Fence, FenceSupport},
    },
    replicas::{
        owners::{self, FENCE_UNKNOWN, FENCE_WARNING},
        peers::Peers,
    },
};

impl ClusterCheck<'_> {
    /// Tries what an owner does, under a transactional id that no owner uses.
    pub(super) async fn check_ownership(&mut self, name: &str, description: &TopicDescription) {
        let at = At::topic(name);
        let lacks = |right: String| {
            format!(
                "the gateway's Kafka user lacks the {right}, which `exactly_once` and `order_by` need"
            )
        };
        if !description.may_read() {
            self.errors.add(&at, lacks("Read right on it".into()));
        }
        let group = owners::group_name(self.loaded.config.kafka.owner_group.as_deref(), name);
        if !GroupOffsets::new(self.client.clone(), &group)
            .may_join()
            .await
            .unwrap_or(true)
        {
            self.errors
                .add(&at, lacks(format!("Read right on the group `{group}`")));
        }
        let replica = format!("check.{}", Peers::new(&self.loaded.config).replica_name());
        let transactional_id = owners::probe_transactional_id(name, &replica);
        match Fence::new(self.client.clone(), &transactional_id)
            .next_epoch()
            .await
        {
            Ok(_) => self.probe_fence(name, description, &transactional_id).await,
            Err(KafkaError::Broker(ResponseError::TransactionalIdAuthorizationFailed)) => {
                self.errors.add(
                    &at,
                    lacks(format!(
                        "Write right on the transactional ids that begin with `keyway.{name}.`"
                    )),
                );
            }
            Err(error) => self.errors.add(
                &at,
                format!("an owner could not fence its predecessor: {error}"),
            ),
        }
    }

    async fn probe_fence(
        &mut self,
        name: &str,
        description: &TopicDescription,
        transactional_id: &str,
    ) {
        let Some((_, leader)) = description
            .partitions
            .first()
            .and_then(|partition| partition.leader.clone())
        else {
            return;
        };
        if std::mem::replace(&mut self.has_probed, true) {
            return;
        }
        let log = PartitionLog {
            client: self.client.clone(),
            leader,
            topic: name.into(),
            partition: 0,
        };
        match fencing::probe(&log, transactional_id).await {
            Ok(FenceSupport::Enforced) => {}
            Ok(FenceSupport::NotEnforced) => note("kafka", FENCE_WARNING),
            Ok(FenceSupport::Unknown) => note("kafka", FENCE_UNKNOWN),
            Err(error) => note(
                "kafka",
                format_args!("it could not be tried whether the brokers fence an owner: {error}"),
            ),
        }
    }
}
