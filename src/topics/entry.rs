//! One entry of the file's `topics`, built.

use std::sync::Arc;

use crate::{
    config::{self, At, ConfigErrors, Partitions},
    routing::MAX_PARTITIONS,
    write::pipeline::Pipeline,
};

pub struct TopicEntry {
    /// As the file has it, so it may be a pattern.
    pub name: String,
    pub settings: config::Topic,
    pub pipeline: Arc<Pipeline>,
}

impl TopicEntry {
    /// It is only fit for use while `errors` stays empty. One that follows Kafka's count is checked as if the
    /// topic had all the partitions that it could have, and serves only through [`Self::with_count`].
    pub fn build(name: &str, settings: &config::Topic, errors: &mut ConfigErrors) -> Arc<Self> {
        let mut routed = settings.clone();
        if settings.follows_kafka() {
            routed.partitions = Some(Partitions::Count(MAX_PARTITIONS));
        }
        Arc::new(Self {
            name: name.to_owned(),
            settings: settings.clone(),
            pipeline: Arc::new(Pipeline::build(&routed, &At::topic(name), errors)),
        })
    }

    /// The entry for one topic that has `count` partitions. `files` has read the lookup tables.
    pub fn with_count(
        self: &Arc<Self>,
        count: u32,
        files: &ConfigErrors,
    ) -> Result<Arc<Self>, String> {
        if !self.settings.follows_kafka() {
            return Ok(self.clone());
        }
        let settings = config::Topic {
            partitions: Some(Partitions::Count(count)),
            ..self.settings.clone()
        };
        self.rebuilt(&settings, files)
    }

    /// The entry with the schema that the registry has for its `schema.key`.
    pub fn with_key_schema(
        &self,
        schema: config::RegisteredSchema,
        files: &ConfigErrors,
    ) -> Result<Arc<Self>, String> {
        let mut settings = self.settings.clone();
        settings.schema.key_schema = Some(schema);
        self.rebuilt(&settings, files)
    }

    /// A balanced entry with this table in place of its first.
    pub fn with_slices(&self, table: config::SliceTable) -> Arc<Self> {
        let mut settings = self.settings.clone();
        settings.routing.slices = Some(table);
        Self::build(&self.name, &settings, &mut ConfigErrors::default())
    }

    fn rebuilt(&self, settings: &config::Topic, files: &ConfigErrors) -> Result<Arc<Self>, String> {
        let mut errors = files.clone();
        let entry = Self::build(&self.name, settings, &mut errors);
        if errors.is_empty() {
            Ok(entry)
        } else {
            Err(errors.to_string())
        }
    }

    pub fn is_pattern(&self) -> bool {
        config::is_pattern(&self.name)
    }

    /// The `topic` label of this topic's metrics.
    pub fn label<'a>(&'a self, topic: &'a str) -> &'a str {
        if self.settings.series_by_topic {
            topic
        } else {
            &self.name
        }
    }
}
