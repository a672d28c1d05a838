//! `keyway init`

use anyhow::{Context, ensure};
use serde_json::json;

use super::{Cluster, print};
use crate::{
    config::{self, At, ConfigErrors, KeyEncoding},
    formats::Decoder,
    kafka::Client,
};

#[derive(clap::Args)]
pub struct Init {
    #[command(flatten)]
    cluster: Cluster,
    /// Place keys, and take keyless records and partitions, as REST Proxy and the Strimzi bridge do
    #[arg(long)]
    rest_proxy: bool,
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
        ensure!(
            !topics.is_empty(),
            "the cluster shows no topic; create one first, since Keyway never does"
        );

        let example = topics.keys().next().cloned().unwrap_or_default();
        let mut file = format!(
            "listen: 127.0.0.1:8080\nadmin_listen: 127.0.0.1:8081\nkafka:\n  brokers: {}\n",
            json!(self.cluster.brokers)
        );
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
                 # and pin the new fingerprint that `keyway check` then prints.\ntopics:\n";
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

    fn topic(&self, name: &str, partitions: u32) -> String {
        let key_encoding = self.rest_proxy.then_some(KeyEncoding::Json);
        let topic = config::Topic {
            partitions: Some(partitions),
            key_encoding,
            ..config::Topic::default()
        };
        let fingerprint =
            Decoder::build(&topic, &At::default(), &mut ConfigErrors::default()).fingerprint;
        let compatible = if self.rest_proxy {
            "    key_encoding: json\n    allow_partition: true\n    keyless: round_robin\n"
        } else {
            ""
        };
        let name = if name == "null" { "\"null\"" } else { name };
        format!(
            "  {name}:\n    partitions: {partitions}\n{compatible}    fingerprint: \"{fingerprint}\"\n"
        )
    }
}

/// Topics in which Kafka and the programs around it keep their own state. A stray event could break those.
fn is_internal(name: &str) -> bool {
    const PATTERNS: [&str; 9] = [
        "_*",
        "keyway.*",
        "*connect-configs",
        "*connect-offsets",
        "*connect-status",
        "*-changelog",
        "*-repartition",
        "mm2-*",
        "*.internal",
    ];
    PATTERNS
        .iter()
        .any(|pattern| crate::text::matches_pattern(pattern, name))
}
