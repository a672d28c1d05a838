//! `keyway init`

use anyhow::{Context, ensure};
use serde_json::json;

use super::{Cluster, Usage, print};
use crate::{config, kafka::Client};

#[derive(clap::Args)]
pub struct Init {
    #[command(flatten)]
    cluster: Cluster,
    /// Place keys, and take keyless records and partitions, as REST Proxy and the Strimzi bridge do
    #[arg(long)]
    rest_proxy: bool,
    /// Print one entry for all topics that match, such as '*', in place of one for each
    #[arg(long, value_name = "PATTERN", num_args = 0..=1, default_missing_value = "*")]
    pattern: Option<String>,
}

impl Init {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = Client::new(&self.cluster.settings()?)?;
        let mut topics = client
            .metadata(None)
            .await
            .context("cannot use Kafka")?
            .topics;
        topics.retain(|name, _| !is_internal(name));
        if let Some(pattern) = &self.pattern {
            if !config::is_pattern(pattern)
                || !config::is_legal_topic_name(&pattern.replace('*', "x"))
            {
                return Err(Usage(
                    "a pattern is a topic's name with `*` in it, such as 'tenant-*'".into(),
                )
                .into());
            }
            topics.retain(|name, _| crate::text::matches_pattern(pattern, name));
        }
        ensure!(
            !topics.is_empty() || self.pattern.is_some(),
            "the cluster shows no topic; create one first, or print a pattern with --pattern"
        );

        let example = topics
            .keys()
            .next()
            .cloned()
            .unwrap_or_else(|| "TOPIC".into());
        let mut file = format!(
            "listen: 127.0.0.1:8080\nadmin_listen: 127.0.0.1:8081\nkafka:\n  brokers: {}\n",
            json!(self.cluster.brokers)
        );
        if let Some(region) = &self.cluster.aws_iam {
            file += &format!("  aws_iam: {{region: {region}}}\n");
        }
        if !self.cluster.properties.is_empty() {
            file += "  properties:\n";
        }
        for (name, value) in &self.cluster.properties {
            let reference = format!("${{KAFKA_{}}}", name.to_uppercase().replace('.', "_"));
            let is_secret = config::is_sensitive(name) && !value.starts_with("${");
            file += &format!(
                "    {name}: {}\n",
                json!(if is_secret { &reference } else { value })
            );
        }
        file += "# Callers give each event's key. To read it from the event, add a template such as key: \"{/order_id}\",\n\
                 # before the topic's first event. With `moves`, a later edit of `partitions` or `routing` moves keys live.\ntopics:\n";
        if let Some(pattern) = &self.pattern {
            file += &format!(
                "  {}:\n    partitions: follow\n    moves: {{}}\n{}",
                json!(pattern),
                self.compatible_settings()
            );
            topics.clear();
        }
        for (name, description) in topics {
            file += &match description {
                Ok(description) => self.topic(&name, description.partitions.len() as u32),
                Err(cause) => format!("  # {name} is left out: {cause}\n"),
            };
        }
        print(file);
        eprintln!(
            "Once `keyway serve` runs with this file, try:\n  curl 'localhost:8080/v1/topics/{example}/events?key=key-1' -d '{{\"hello\":\"world\"}}'"
        );
        Ok(())
    }

    fn compatible_settings(&self) -> &'static str {
        if self.rest_proxy {
            "    key_encoding: json\n    allow_partition: true\n    keyless: round_robin\n"
        } else {
            ""
        }
    }

    fn topic(&self, name: &str, partitions: u32) -> String {
        let compatible = self.compatible_settings();
        let name = if name == "null" { "\"null\"" } else { name };
        format!("  {name}:\n    partitions: {partitions}\n    moves: {{}}\n{compatible}")
    }
}

/// Besides the topics that no pattern reaches, those of Keyway and MirrorMaker.
fn is_internal(name: &str) -> bool {
    let is_like = |pattern| crate::text::matches_pattern(pattern, name);
    crate::config::has_reserved_name(name)
        || ["keyway.*", "mm2-*", "*.internal"].into_iter().any(is_like)
}
