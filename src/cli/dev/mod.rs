//! `keyway dev`

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use parking_lot::Mutex;

use super::print;
use crate::{
    config::{self, Config, ConfigErrors, Kafka, Time},
    kafka::MockBroker,
    server::{
        App,
        gateway::{Adjust, CreateInMemory, LoadedConfig},
        http::dev_registry,
    },
    topics::cluster_topics::OVERFLOW_PARTITIONS,
};

const DEMO: &str = include_str!("demo.yaml");
const DEMO_SCHEMA: &str = include_str!("demo_invoice.avsc");
/// For a topic whose settings name no count.
const DEFAULT_PARTITIONS: u32 = 12;

#[derive(clap::Args)]
pub struct Dev {
    /// Serve this file's topics in place of the demo's; its `kafka` section is ignored
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The port for events, on loopback; 0 takes a free one
    #[arg(long)]
    port: Option<u16>,
    /// The admin port, on loopback; 0 takes a free one
    #[arg(long)]
    admin_port: Option<u16>,
    /// The port of the in-memory schema registry, on loopback; 0 takes a free one
    #[arg(long, default_value_t = 0)]
    registry_port: u16,
}

impl Dev {
    pub fn run(self) -> anyhow::Result<()> {
        let broker = MockBroker::start()?;
        let address = broker.address();
        let broker = Arc::new(Mutex::new(broker));
        let ports = [self.port, self.admin_port];
        let demo_schemas = [("invoices-value", DEMO_SCHEMA)];
        let preloaded = if self.config.is_none() {
            &demo_schemas[..]
        } else {
            &[]
        };
        let registry = dev_registry::start(self.registry_port, preloaded)
            .context("cannot start the schema registry")?;
        let creator = broker.clone();
        let create: CreateInMemory = Box::new(move |name, partitions| {
            creator
                .lock()
                .ensure_topic(name, partitions.unwrap_or(DEFAULT_PARTITIONS));
        });
        let adjust: Box<Adjust> = Box::new(move |config| {
            adapt(config, &mut broker.lock(), ports);
            config
                .schema_registry
                .get_or_insert_with(|| config::SchemaRegistry {
                    url: format!("http://{registry}"),
                    username: None,
                    password: None,
                    token: None,
                    ca: None,
                    identity: None,
                    refresh: Time::seconds(1),
                    ignore_rules: Vec::new(),
                });
        });
        let loaded = match &self.config {
            Some(path) => LoadedConfig::load(path, &adjust)?,
            None => LoadedConfig::build(
                DEMO.as_bytes(),
                ConfigErrors::new(Path::new("demo.yaml")),
                &adjust,
            )?,
        };
        let scheme = |tls: bool| if tls { "https" } else { "http" };
        let schemes = (
            scheme(loaded.tls.is_some()),
            scheme(loaded.admin_tls.is_some()),
        );
        let topics = loaded
            .config
            .topics
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .join(", ");
        let example = example(&loaded, self.config.is_none());
        let source = self.config.map(|path| (path, adjust));
        let app = App {
            loaded,
            source,
            create_in_memory: Some(create),
        };
        app.run(|events, admin| {
            let events = format!("{}://{events}", schemes.0);
            let admin = format!("{}://{admin}", schemes.1);
            print(format!(
                "Keyway is running on an in-memory broker. Nothing is kept.\n\n  {}\n\n\
                 Topics:       {topics}\nAPI page:     {events}/docs/\nStatus page:  {admin}/\nKafka broker: {address}\nRegistry:     http://{registry}\n",
                example.replace("{url}", &events)
            ));
        })
    }
}

fn adapt(config: &mut Config, broker: &mut MockBroker, ports: [Option<u16>; 2]) {
    for (address, port) in [&mut config.listen, &mut config.admin_listen]
        .into_iter()
        .zip(ports)
    {
        let ip = if address.ip().is_loopback() {
            address.ip()
        } else {
            Ipv4Addr::LOCALHOST.into()
        };
        *address = SocketAddr::new(ip, port.unwrap_or(address.port()));
    }
    config.kafka = Kafka {
        brokers: vec![broker.address()],
        ..Kafka::default()
    };
    config.peers = None;
    // The in-memory broker lists no groups, so a move waits only for those that the file names.
    for moves in config
        .topics
        .values_mut()
        .filter_map(|topic| topic.moves.as_mut())
    {
        moves.groups.get_or_insert_default();
    }
    config.shutdown_delay = Time::seconds(0);
    for (name, topic) in &config.topics {
        if config::is_pattern(name) || topic.is_entrance() || topic.create.is_some() {
            continue;
        }
        let count = topic.partition_count().unwrap_or(
            DEFAULT_PARTITIONS.max(topic.routing.partition.unwrap_or(0).saturating_add(1)),
        );
        // The in-memory broker cannot add partitions later, so a topic with `moves` gets some to grow into.
        broker.ensure_topic(
            name,
            if topic.moves.is_some() {
                count.saturating_mul(2)
            } else {
                count
            },
        );
        if let Some(overflow) = topic.overflow_topic(name) {
            broker.ensure_topic(&overflow, OVERFLOW_PARTITIONS);
        }
    }
    if let Some(fleet) = &config.fleet {
        broker.ensure_topic(&fleet.topic, 1);
    }
    for (_, name) in config.topics.values().flat_map(|topic| topic.side_topics()) {
        broker.ensure_topic(name, 1);
    }
}

/// A command that works, with `{url}` for the gateway's address.
fn example(loaded: &LoadedConfig, is_demo: bool) -> String {
    let token = if loaded.auth.is_some() {
        r#" -H "Authorization: Bearer $TOKEN""#
    } else {
        ""
    };
    if is_demo {
        return r#"curl {url}/v1/topics/orders/events -d '{"order_id":"order-1","state":"paid"}'"#
            .into();
    }
    let plain = |topic: &crate::config::Topic| {
        topic.format == crate::config::Format::Plain
            && !topic.needs_owner()
            && topic.routing.rules.is_empty()
    };
    match loaded.config.topics.iter().find(|(name, topic)| {
        !config::is_pattern(name)
            && !topic.is_entrance()
            && plain(topic)
            && topic.key_regex.is_none()
            && !topic.paused
    }) {
        Some((name, _)) => {
            format!(
                r#"curl{token} '{{url}}/v1/topics/{name}/events?key=key-1' -d '{{"hello":"world"}}'"#
            )
        }
        None => format!("curl{token} {{url}}/v1/topics"),
    }
}
