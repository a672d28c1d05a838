//! A topic's overflow topic, and the rights that copying from it needs.

use std::sync::Arc;

use super::{ClusterCheck, fleet::LACKS, note};
use crate::{
    config::{At, Topic},
    kafka::{
        CreateError, KafkaError, NewTopic, ResponseError, TopicDescription, TopicError, TopicState,
        fencing::Fence,
    },
    replicas::{overflow::core::misfit, owners::probe_transactional_id},
};

impl ClusterCheck<'_> {
    pub(super) async fn check_overflow(
        &mut self,
        name: &str,
        description: &TopicDescription,
        settings: &Topic,
    ) -> Result<(), KafkaError> {
        let Some(overflow) = settings.overflow_topic(name) else {
            return Ok(());
        };
        let at = At::topic(self.loaded.config.entry_name(name).unwrap_or(name)).to("overflow");
        let fence = Fence::new(self.client.clone(), &probe_transactional_id(name, "check"));
        if let Err(KafkaError::Broker(ResponseError::TransactionalIdAuthorizationFailed)) =
            fence.next_epoch().await
        {
            self.errors.add(&at, format!("{LACKS} the Write right on the transactional ids that begin with `keyway.{name}.`, without which no deferred event can be copied"));
        }
        let names = [name.to_owned(), overflow.clone()];
        let described = self
            .client
            .metadata(Some(&names))
            .await?
            .topics
            .remove(&overflow);
        let described = match described
            .unwrap_or(Err(TopicError::Missing))
            .and_then(TopicDescription::require_write)
        {
            Ok(described) => described,
            Err(TopicError::Missing) => {
                let new = NewTopic {
                    name: &overflow,
                    partitions: Some(1),
                    replicas: None,
                    configs: Vec::new(),
                };
                match self.client.try_creating(&new).await {
                    Err(CreateError::Denied) => self.errors.add(
                        &at,
                        format!("`{overflow}` does not exist, and {LACKS} the Create right on it"),
                    ),
                    _ => note(name, format_args!("`{overflow}` will be created")),
                }
                return Ok(());
            }
            Err(error) => {
                self.errors.add(&at, format!("`{overflow}`: {error}"));
                return Ok(());
            }
        };
        for (has, right) in [
            (described.may_read(), "Read"),
            (described.may_delete(), "Delete"),
        ] {
            if !has {
                self.errors
                    .add(&at, format!("{LACKS} the {right} right on `{overflow}`"));
            }
        }
        if settings.needs_owner() {
            self.check_ownership(&overflow, &described).await;
        }
        let mut configs = self.client.topic_configs(&names).await.unwrap_or_default();
        if !configs.contains_key(&overflow) {
            note(
                &overflow,
                "its settings cannot be read without the DescribeConfigs right; make sure that its retention has no limit",
            );
        }
        let mut state = |name: &str, description| {
            TopicState::new(
                Ok(description),
                Arc::new(configs.remove(name).unwrap_or_default()),
                settings.assume.for_overflow(),
            )
        };
        if let Some(cause) = misfit(
            &overflow,
            &state(&overflow, described),
            &state(name, description.clone()),
        ) {
            self.errors.add(&at, cause);
        }
        Ok(())
    }
}
